//! The answers that change something. Each says what it affects, and can be a dry run.

use std::collections::BTreeSet;

use super::intake::primary_group;
use super::report::Change;
use super::{Answer, Engine, FollowUp};
use crate::backend::Order;
use crate::lifecycle::{CommandError, Job, Stage};
use crate::model::{Claim, JobId, Moment, Owner, RabbitName, Request, VolumeName, hostlist, nearest};
use crate::placement::{Readiness, Seniority, Spec};

fn unknown<'a>(what: &str, name: &str, known: impl Iterator<Item = &'a str>) -> String {
    let hint = nearest(name, known)
        .map_or_else(|| format!("`warren {what}s` lists them"), |known| format!("did you mean {known}?"));
    format!("there is no {what} {name:.80}; {hint}")
}

impl Engine {
    pub(super) fn disable(
        &self,
        name: &RabbitName,
        reason: Option<&String>,
        dry_run: bool,
    ) -> Result<Answer, String> {
        let machine = self.machine()?;
        let rabbits = machine.topology.rabbits();
        let rabbit = rabbits.iter().find(|rabbit| rabbit.name == *name);
        let rabbit =
            rabbit.ok_or_else(|| unknown("rabbit", name, rabbits.iter().map(|rabbit| &*rabbit.name)))?;
        let (verb, open, users) = match reason {
            Some(_) => ("disable", "closed", "its users wait"),
            None => ("enable", "open", "its users go on"),
        };
        let mut affects =
            vec![format!("{}: {open} to jobs with directives", hostlist::encode(&rabbit.nodes))];
        let volumes = machine.volumes.iter().filter(|(_, volume)| volume.slices.contains_key(name));
        affects.extend(volumes.map(|(volume, _)| format!("persistent volume {volume}: {users}")));
        let is_on_it = |claim: &Claim| {
            claim.nodes.iter().any(|node| rabbit.nodes.contains(node))
                || claim.allotments.iter().any(|allotment| allotment.counts.contains_key(name))
        };
        let running = self.jobs.active().filter(|job| reason.is_some() && job.claim().is_some_and(is_on_it));
        affects
            .extend(running.map(|job| format!("job {} ({}): left to finish", job.spec().label, job.state())));
        let report = Change { dry_run, action: format!("{verb} {name}"), affects, job: None };
        Ok(Answer::of(report)?
            .then((!dry_run).then(|| FollowUp::Apply(Order::Disable(name.clone(), reason.cloned())))))
    }

    pub(super) fn release(&mut self, job: Job, dry_run: bool, now: Moment) -> Result<Answer, String> {
        let mut affects = vec![format!("job {} ({}): {}", job.spec().label, job.state(), job.reason())];
        if !job.nodes.is_empty() {
            affects.push(format!(
                "{}: freed, except any that still has the storage mounted, which is drained",
                job.nodes
            ));
        }
        affects.push(if job.is_copying_out() {
            "its data: kept until the copy-out is finished, retried or abandoned".into()
        } else {
            "its space: counted as used until the clean-up, which goes on, has freed it".into()
        });
        self.change(job, "release", affects, dry_run, |job| job.release(now))
    }

    pub(super) fn retry_copy_out(&mut self, job: Job, now: Moment) -> Result<Answer, String> {
        self.change(job, "retry the copy-out of", Vec::new(), false, |job| job.retry_copy_out(now))
    }

    pub(super) fn abandon_copy_out(
        &mut self,
        job: Job,
        dry_run: bool,
        now: Moment,
    ) -> Result<Answer, String> {
        let affects = vec!["its jobdw storage: deleted, with whatever was not copied out".into()];
        self.change(job, "abandon the copy-out of", affects, dry_run, |job| job.abandon_copy_out(now))
    }

    fn change(
        &mut self,
        mut job: Job,
        verb: &str,
        affects: Vec<String>,
        dry_run: bool,
        change: impl FnOnce(&mut Job) -> Result<(), CommandError>,
    ) -> Result<Answer, String> {
        change(&mut job).map_err(|error| error.to_string())?;
        let label = job.spec().label.clone();
        if !dry_run {
            self.jobs.edit(job.spec().id, |record| *record = job);
        }
        Answer::of(Change { dry_run, action: format!("{verb} job {label}"), affects, job: Some(label) })
    }

    /// Queues a destroy job of Warren's own, under the owner's uid.
    pub(super) fn destroy(
        &mut self,
        name: &VolumeName,
        dry_run: bool,
        now: Moment,
    ) -> Result<Answer, String> {
        let volumes = &self.machine()?.volumes;
        let volume =
            volumes.get(name).ok_or_else(|| unknown("volume", name, volumes.keys().map(AsRef::as_ref)))?;
        let (uid, rabbits) = (volume.owner, hostlist::encode(volume.slices.keys()));
        let mut affects =
            vec![format!("{} of {} on {rabbits}, owned by uid {uid}: deleted", volume.bytes, volume.kind)];
        let users = self.jobs.active().filter(|job| job.spec().volumes().any(|volume| volume == name));
        affects.extend(users.map(|job| format!("job {} ({}): goes first", job.spec().label, job.state())));
        let mut report =
            Change { dry_run, action: format!("destroy persistent volume {name}"), affects, job: None };
        if !dry_run {
            let number =
                self.jobs.store.add("errands", 1).map_err(|error| format!("Warren cannot write {error}"))?;
            let spec = Spec {
                id: JobId::internal(number),
                label: format!("destroy-{number}"),
                workflow: format!("warren-destroy-{}-{number}", now.0).into(),
                seniority: Seniority([now.0, u64::MAX, number]),
                owner: Owner { uid, gid: primary_group(uid) },
                directives: vec![
                    format!("#DW destroy_persistent name={name}")
                        .parse()
                        .map_err(|error| format!("{error}"))?,
                ],
                request: Request::nodes(0),
                upstream: BTreeSet::new(),
            };
            report.job = Some(spec.label.clone());
            let mut job = Job::new(spec, 0, now);
            job.update_stage(&Stage::Queued(Readiness::Eligible), now);
            self.jobs.insert(job);
        }
        Answer::of(report)
    }
}
