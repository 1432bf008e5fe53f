//! The answers that change something. Each says what it affects, and can be a dry run.

use super::report::Change;
use super::{Answer, Engine, FollowUp, QueryError};
use crate::backend::{Fault, Order};
use crate::config::BackendKind;
use crate::directive::Command;
use crate::lifecycle::{Action, CommandError, Job};
use crate::model::{Claim, Health, JobId, Moment, Rabbit, RabbitName, WorkflowName, hostlist, nearest};

pub(super) fn unknown<'a>(
    kind: &'static str,
    name: &str,
    known: impl Iterator<Item = &'a str>,
) -> QueryError {
    QueryError::Unknown { kind, name: name.into(), nearest: nearest(name, known).map(String::from) }
}

impl Engine {
    fn rabbit(&self, name: &RabbitName) -> Result<&Rabbit, QueryError> {
        let rabbits = self.machine()?.topology.rabbits();
        let kind = if self.settings.config.backend == BackendKind::Nodes { "disk" } else { "rabbit" };
        let rabbit = rabbits.iter().find(|rabbit| rabbit.name == *name);
        rabbit.ok_or_else(|| unknown(kind, name, rabbits.iter().map(|rabbit| &*rabbit.name)))
    }

    pub(super) fn disable(
        &self,
        name: &RabbitName,
        reason: Option<&String>,
        dry_run: bool,
    ) -> Result<Answer, QueryError> {
        let (machine, rabbit) = (self.machine()?, self.rabbit(name)?);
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

    pub(super) fn give_up(&self, node: &RabbitName, dry_run: bool) -> Result<Answer, QueryError> {
        if self.settings.config.backend != BackendKind::Nodes {
            return Err(Fault::cannot_give_up().into());
        }
        let volumes = self
            .machine()?
            .volumes
            .iter()
            .filter(|(_, volume)| volume.kind.is_sliced() && volume.slices.contains_key(node));
        let mut affects = Vec::from_iter(volumes.map(|(name, volume)| match volume.slices.len() {
            1 => format!("persistent volume {name}: destroyed, since this is its only slice"),
            count => {
                format!("persistent volume {name}: loses 1 of its {count} slices, and is marked damaged")
            }
        }));
        // A node that is in no pool any more may still hold slices.
        match self.rabbit(node) {
            Ok(rabbit) if rabbit.health == Health::Ready => return Err(QueryError::Healthy(node.clone())),
            Err(unknown) if affects.is_empty() => return Err(unknown),
            _ => {}
        }
        let is_there = |claim: &Claim| claim.nodes.iter().any(|other| **other == **node);
        if let Some(job) = self.jobs.active().find(|job| job.claim().is_some_and(is_there)) {
            return Err(QueryError::StillUsed { job: job.spec().label.clone(), node: node.clone() });
        }
        affects.push(format!("{node}: if it comes back, those slices are deleted from its disk"));
        let report = Change { dry_run, action: format!("give up the slices on {node}"), affects, job: None };
        Ok(Answer::of(report)?.then((!dry_run).then(|| FollowUp::Apply(Order::GiveUp(node.clone())))))
    }

    pub(super) fn release(&mut self, job: Job, dry_run: bool, now: Moment) -> Result<Answer, QueryError> {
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

    /// The job then gets a new record, which adopts its storage.
    pub(super) fn discard_record(
        &mut self,
        id: JobId,
        dry_run: bool,
        now: Moment,
    ) -> Result<Answer, QueryError> {
        if !dry_run {
            self.jobs.discard_unreadable(id)?;
            self.retry_unread(now);
        }
        let affects = vec![
            "its storage: taken over if the scheduler still knows the job, and otherwise left alone".into(),
        ];
        Answer::of(Change { dry_run, action: format!("discard the record of job {id}"), affects, job: None })
    }

    pub(super) fn delete_unclaimed(&self, name: WorkflowName, dry_run: bool) -> Result<Answer, QueryError> {
        let affects =
            vec!["its jobdw storage, and any persistent volume that it was still creating: deleted".into()];
        let report = Change { dry_run, action: format!("delete workflow {name}"), affects, job: None };
        Ok(Answer::of(report)?
            .then((!dry_run).then_some(FollowUp::Apply(Order::Workflow(name, Action::Delete)))))
    }

    pub(super) fn retry_copy_out(
        &mut self,
        job: Job,
        to: Option<&String>,
        now: Moment,
    ) -> Result<Answer, QueryError> {
        if let Some(to) = to {
            self.require_own_storage("copy-out retry --to")?;
            self.check_global(to)?;
        }
        self.change(job, "retry the copy-out of", Vec::new(), false, |job| {
            job.retry_copy_out(to.cloned(), now)
        })
    }

    pub(super) fn abandon_copy_out(
        &mut self,
        job: Job,
        dry_run: bool,
        now: Moment,
    ) -> Result<Answer, QueryError> {
        let affected = |command: &Command| match command {
            Command::JobDw { name, .. } => {
                Some(format!("its volume {name}: deleted, with whatever was not copied out"))
            }
            Command::PersistentDw { name, .. } => {
                Some(format!("persistent volume {name}: keeps its data, and is free for the next job"))
            }
            _ => None,
        };
        let affects = job.spec().commands().filter_map(affected).collect();
        self.change(job, "abandon the copy-out of", affects, dry_run, |job| job.abandon_copy_out(now))
    }

    fn change(
        &mut self,
        mut job: Job,
        verb: &str,
        affects: Vec<String>,
        dry_run: bool,
        change: impl FnOnce(&mut Job) -> Result<(), CommandError>,
    ) -> Result<Answer, QueryError> {
        change(&mut job)?;
        let label = job.spec().label.clone();
        if !dry_run {
            self.jobs.edit(job.spec().id, |record| *record = job);
        }
        Answer::of(Change { dry_run, action: format!("{verb} job {label}"), affects, job: Some(label) })
    }
}
