//! `job_submit/lua`. It runs inside slurmctld with the job lock held, so it calls nothing and waits for nothing.

use std::sync::Arc;

use super::command::number;
use super::constraint;
use super::marker::{Marker, PREFIX, TooLong};
use super::protocol::{self, Request};
use super::settings;
use super::snapshot::SnapshotFile;
use super::update::shows_waiting;
use super::wanted::Wanted;
use crate::config::Config;
use crate::directive::{Accepted, Source, script_warnings};
use crate::engine::Submission;
use crate::model::{JobId, Scheduler, TooDeep, VolumeName};
use crate::runtime::admission::{self, Rejection};
use crate::runtime::{OutageCause, now, operator};

/// Slurm's "unset" for a 32-bit field; one more is "unlimited".
const NO_VALUE: u32 = 0xffff_fffe;

#[derive(Debug, thiserror::Error)]
pub enum SubmitError {
    #[error(transparent)]
    Rejected(#[from] Rejection),
    #[error(transparent)]
    TooDeep(#[from] TooDeep),
    #[error(transparent)]
    TooLong(#[from] TooLong),
    #[error("remove the {PREFIX} line from the script: it is Warren's own, from an earlier job")]
    OldMarker,
    #[error("a heterogeneous job cannot have #DW directives; submit its components as separate jobs")]
    Heterogeneous,
    #[error(
        "a job with #DW directives needs a node, even to create or destroy a volume; write -N1 instead of -N0, \
         or to create xfs, gfs2 or raw, as many nodes as will use it"
    )]
    NoNodes,
    #[error("Slurm gives no burst buffer to root; submit a job with #DW directives as another user")]
    Root,
    #[error(
        "Warren chooses the nodes of a job with #DW directives; cancel it and submit it again with --nodelist or --exclude"
    )]
    ChangesNodes,
    #[error("Warren sets the start time of a job that is waiting for storage; use scontrol hold to delay it")]
    ChangesStartTime,
}

pub(super) struct Description<'a> {
    script: &'a str,
    burst_buffer: &'a str,
    uid: u32,
    heterogeneous: bool,
    is_array: bool,
    wanted: Wanted,
    /// The ids of the jobs that have ended, with spaces between. Given only on a second try, after a refusal.
    ended: &'a str,
}

impl<'a> Description<'a> {
    pub fn read(arguments: &[&'a str]) -> Option<Self> {
        let &[
            script,
            burst_buffer,
            uid,
            component,
            least,
            most,
            required,
            excluded,
            partitions,
            features,
            ended,
            // An earlier release's script does not give this.
            ref tasks @ ..,
        ] = arguments
        else {
            return None;
        };
        let set = |text| number(text).filter(|value| *value < NO_VALUE);
        let wanted = Wanted {
            least: set(least),
            most: set(most),
            required: required.into(),
            excluded: excluded.into(),
            partitions: partitions.into(),
            features: features.into(),
            ..Wanted::default()
        };
        Some(Self {
            script,
            burst_buffer,
            uid: number(uid)?,
            heterogeneous: set(component).is_some(),
            is_array: tasks.first().is_some_and(|tasks| tasks.contains(['-', ','])),
            wanted,
            ended,
        })
    }

    /// Whether `other` has ended, though the snapshot may not show it yet.
    fn has_seen_end(&self, other: JobId) -> bool {
        self.ended.split(' ').any(|id| id.parse() == Ok(other.0))
    }
}

/// The first line of the reply is the marker, or empty for a job without directives. The rest are warnings.
pub(super) fn submit(job: &Description) -> Result<String, SubmitError> {
    let mut warnings = script_warnings(job.script);
    let marker = match Source::of_job(Some(job.script), &[job.burst_buffer.into()]) {
        Some(source) => {
            let (excluded, any_node_count) = (job.wanted.excluded.clone(), job.wanted.least.is_none());
            let marker = Marker { source, excluded, any_node_count };
            let line = marker.line()?;
            warnings.extend(admit(job, &marker.source)?);
            line
        }
        None if has_marker(job.script) => return Err(SubmitError::OldMarker),
        None => {
            warnings.extend(
                Accepted { script: job.script, ..Accepted::default() }
                    .cautions()
                    .iter()
                    .map(ToString::to_string),
            );
            String::new()
        }
    };
    let warnings = warnings.iter().map(|warning| format!("\nwarren: {warning}"));
    Ok(std::iter::once(marker).chain(warnings).collect())
}

/// Among the lines that Slurm itself reads.
fn has_marker(script: &str) -> bool {
    script
        .lines()
        .take_while(|line| line.is_empty() || line.starts_with('#'))
        .any(|line| line.starts_with(PREFIX))
}

/// Refuses what is certain never to run. Gives what the owner should know.
fn admit(job: &Description, source: &Source) -> Result<Vec<String>, SubmitError> {
    if job.heterogeneous || job.uid == 0 {
        return Err(if job.heterogeneous { SubmitError::Heterogeneous } else { SubmitError::Root });
    }
    if job.wanted.least == Some(0) {
        return Err(SubmitError::NoNodes);
    }
    constraint::parse(&job.wanted.features, u32::MAX)?;
    let waits = |cause: OutageCause| format!("the job is accepted, and is waiting for {cause}");
    let loaded = settings::load(&Config::path()).map_err(Arc::new);
    let (config, rules) = match loaded.and_then(|settings| Ok((settings.config, settings.rules?))) {
        Ok(loaded) => loaded,
        Err(error) => return Ok(vec![waits(OutageCause::Config(error))]),
    };
    let file = SnapshotFile::in_state_dir(&config.state_dir);
    let mut draft = Submission::draft(job.uid, source.clone(), job.wanted.request());
    let spec = admission::outline(&draft, Scheduler::Slurm, Some(&rules));
    let announced: Vec<_> = spec.volumes().filter(|name| file.is_announced(name)).collect();
    let snapshot = file.read(now());
    // The partition is newer than the snapshot, or else Slurm will refuse it.
    if !snapshot.as_ref().is_some_and(|snapshot| job.wanted.has_partitions_in(&snapshot.node_map.cluster)) {
        draft.request = Wanted { partitions: String::new(), ..job.wanted.clone() }.request();
    }
    let may_have_changed = |name: &VolumeName| {
        let mut changers = snapshot.iter().flat_map(|snapshot| snapshot.changers(name));
        announced.contains(&name) || changers.any(|changer| job.has_seen_end(changer))
    };
    let notices = admission::admit(&draft, Scheduler::Slurm, &rules, snapshot.as_deref(), may_have_changed)?;
    let (directives, mut warnings) = rules.review(source).accept().unwrap_or_default();
    let accepted =
        Accepted { script: job.script, directives: &directives, inherited: &[], is_array: job.is_array };
    warnings.extend(
        accepted.cautions().iter().map(ToString::to_string).chain(notices.iter().map(ToString::to_string)),
    );

    // Slurm calls no hook for a job that is held or dependent. A new connection has room for so short a message.
    let told = protocol::connect(&config.state_dir)
        .and_then(|mut service| protocol::send(&mut service, &Request::Submitted));
    warnings.extend(told.is_err().then(|| waits(OutageCause::ServiceDown)));
    if let Some(Err(error)) = spec.creates().or(spec.destroys()).map(|name| file.announce(name, now())) {
        tracing::warn!("cannot note a volume's name in state_dir: {error}");
    }
    Ok(warnings)
}

/// Keeps an owner from undoing what Warren has done to a job.
pub(super) fn modify(
    uid: u32,
    burst_buffer: &str,
    comment: &str,
    changes_nodes: bool,
    begin_time: u32,
) -> Result<(), SubmitError> {
    if [0, operator()].contains(&uid) || !burst_buffer.starts_with(PREFIX) {
        Ok(())
    } else if changes_nodes {
        Err(SubmitError::ChangesNodes)
    } else if begin_time != 0 && shows_waiting(comment) {
        Err(SubmitError::ChangesStartTime)
    } else {
        Ok(())
    }
}
