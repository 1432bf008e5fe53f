//! Jobs of Warren's own, which have no nodes: a destroy, and each `warren volume ls`, `du` and `cp`.
//!
//! They are ordinary jobs in all else, so they take their turn for a volume and act with their caller's rights.

use std::collections::BTreeSet;

use super::query::Visit;
use super::report::Change;
use super::submission::Awaited;
use super::volume_error::VisitError;
use super::{Answer, Engine, QueryError};
use crate::directive::{Command, Directive, Source, Symbols};
use crate::lifecycle::{Ending, Job, Phase, Stage};
use crate::model::{JobId, Moment, Owner, Request, VolumeName};
use crate::placement::{Readiness, Seniority, Spec};

/// A path as a directive has it, with no symbol in it.
fn written(path: &str, is_bare: bool) -> Result<String, VisitError> {
    let quote = ['"', '\''].into_iter().find(|quote| !path.contains(*quote));
    let path = path.replace('%', "%%");
    match quote {
        _ if is_bare && !path.contains(char::is_whitespace) => Ok(path),
        Some(quote) => Ok(format!("{quote}{path}{quote}")),
        None => Err(VisitError::Unquotable(path)),
    }
}

impl Engine {
    /// Gives the job's label. Directives are written without their `#DW`.
    pub(super) fn start_internal(
        &mut self,
        kind: &str,
        uid: u32,
        directives: &[String],
        now: Moment,
    ) -> Result<String, QueryError> {
        let parse =
            |text| format!("#DW {text}").parse().map_err(|error| VisitError::Path(format!("{error}")));
        let directives: Vec<Directive> = directives.iter().map(parse).collect::<Result<_, _>>()?;
        // The tally keeps the name that the first release stored.
        let number = self.jobs.store.add("errands", 1)?;
        let label = format!("{kind}-{number}");
        let spec = Spec {
            id: JobId::internal(number),
            label: label.clone(),
            workflow: format!("warren-{kind}-{}-{number}", now.0).into(),
            seniority: Seniority([now.0, u64::MAX, number]),
            owner: Owner { uid, gid: Owner::PRIMARY_GROUP },
            symbols: directives.iter().any(Directive::has_symbols).then(|| Symbols::default().into()),
            directives,
            request: Request::nodes(0),
            upstream: BTreeSet::new(),
        };
        let mut job = Job::new(spec, 0, now);
        job.update_stage(&Stage::Queued(Readiness::Eligible), now);
        self.jobs.insert(job);
        Ok(label)
    }

    /// Whether the site's rules let a copy reach `path`.
    pub(super) fn check_global(&self, path: &str) -> Result<(), QueryError> {
        self.check_paths("/", Some(path))
    }

    fn check_paths(&self, inside: &str, global: Option<&str>) -> Result<(), QueryError> {
        let rules = self
            .settings
            .rules
            .as_ref()
            .map_err(|error| QueryError::Waiting(Awaited::Ruleset(error.clone())))?;
        let inside = written(&format!("$DW_PERSISTENT_volume{inside}"), rules.reaches_a_shell)?;
        let outside =
            global.map_or(Ok("$DW_PERSISTENT_volume".into()), |path| written(path, rules.reaches_a_shell))?;
        let text =
            format!("#DW persistentdw name=volume\n#DW copy_out source={inside} destination={outside}");
        let review = rules.review(&Source::of_attribute(&text));
        match review.diagnostics.into_iter().find(|_| review.directives.is_empty()) {
            Some(fault) => Err(VisitError::Path(format!("{}; {}", fault.message, fault.help)).into()),
            None => Ok(()),
        }
    }

    pub(super) fn visit(
        &mut self,
        name: &VolumeName,
        job: Option<Job>,
        path: &str,
        visit: &Visit,
        caller: u32,
        now: Moment,
    ) -> Result<Answer, QueryError> {
        let path = format!("/{}", path.trim_start_matches('/'));
        let is_bare = !self.has_own_storage();
        let inside = written(&format!("$DW_PERSISTENT_{}{path}", name.replace('-', "_")), is_bare)?;
        let (kind, global, work) = match visit {
            Visit::List => ("ls", None, format!("warren_list source={inside}")),
            Visit::Measure => ("du", None, format!("warren_list source={inside} deep=true")),
            Visit::Put { from } => {
                ("cp", Some(from), format!("copy_in source={} destination={inside}", written(from, is_bare)?))
            }
            Visit::Fetch { to } => {
                ("cp", Some(to), format!("copy_out source={inside} destination={}", written(to, is_bare)?))
            }
        };
        if global.is_none() {
            self.require_own_storage(if *visit == Visit::List { "volume ls" } else { "volume du" })?;
        }
        self.check_paths(&path, global.map(String::as_str))?;
        let access = if is_bare || matches!(visit, Visit::Put { .. }) { "" } else { " access=ro" };
        let mounts = match self.keeper(name, job, caller)? {
            Some(keeper) => {
                self.require_own_storage("volume cp --job")?;
                format!("warren_kept workflow={} name={name}", keeper.workflow)
            }
            None => self.volume(name).map(|_| format!("persistentdw name={name}{access}"))?,
        };
        let job = Some(self.start_internal(kind, caller, &[mounts, work], now)?);
        Answer::of(Change {
            dry_run: false,
            action: format!("{kind} {name}:{path}"),
            affects: Vec::new(),
            job,
        })
    }

    /// The caller's job whose failed copy-out is keeping the volume `name`, if one is.
    fn keeper(&self, name: &VolumeName, named: Option<Job>, caller: u32) -> Result<Option<Spec>, VisitError> {
        let is_persistent = self.volume(name).is_ok();
        let keeps_it = |job: &&Job| {
            let mounts_it = |command: &Command| match command {
                Command::JobDw { name: own, .. } => own == name && (named.is_some() || !is_persistent),
                Command::PersistentDw { name: used } => used == name && !job.spec().only_reads(name),
                _ => false,
            };
            matches!(job.phase, Phase::Kept(_))
                && job.spec().owner.uid == caller
                && job.spec().commands().any(mounts_it)
        };
        let keepers: Vec<_> = match &named {
            Some(job) => Some(job).filter(keeps_it).into_iter().collect(),
            None => self.jobs.active().filter(keeps_it).collect(),
        };
        match (keepers.as_slice(), &named) {
            ([], Some(job)) => Err(VisitError::NotKept { job: job.spec().label.clone(), name: name.clone() }),
            ([_, _, ..], _) if !is_persistent => Err(VisitError::SeveralKept(
                Vec::from_iter(keepers.iter().take(8).map(|job| &*job.spec().label)).join(", "),
            )),
            (keepers, _) => Ok(keepers.first().map(|job| job.spec().clone())),
        }
    }

    /// Ends a visit, wherever it has got to.
    pub(super) fn stop(&mut self, job: Job, now: Moment) -> Result<Answer, QueryError> {
        let label = job.spec().label.clone();
        if !job.spec().id.is_internal() || job.spec().destroys().is_some() {
            return Err(VisitError::NotInternal(label).into());
        }
        self.jobs.edit(job.spec().id, |job| {
            job.update_stage(&Stage::Ended(Ending::Otherwise), now);
            job.abandon_copy_out(now).ok();
        });
        Answer::of(Change { dry_run: false, action: format!("stop {label}"), affects: Vec::new(), job: None })
    }
}
