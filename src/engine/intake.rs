//! Taking in the scheduler's word on a job.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Engine;
use crate::config::ConfigError;
use crate::directive::{Directive, Source};
use crate::lifecycle::{Cause, Ending, Failure, Job, Stage, Workflow};
use crate::model::{JobId, Moment, Owner, Request, Scheduler};
use crate::placement::{Candidate, QueueState, Seniority, Spec, Verdict};

/// A job with directives, as a host reads it from its scheduler.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Submission {
    pub id: JobId,
    /// The id as its users write it, in ASCII.
    pub label: String,
    /// Begins with the time of submission, in milliseconds.
    pub seniority: Seniority,
    pub uid: u32,
    /// `None` is the user's primary group.
    pub gid: Option<u32>,
    pub source: Source,
    pub request: Request,
    /// See [`reachable`].
    pub upstream: BTreeSet<JobId>,
    pub tolerance: u32,
}

impl Submission {
    /// For a job that has no id yet.
    pub fn draft(uid: u32, source: Source, request: Request) -> Self {
        let (id, label, upstream) = (JobId(0), String::new(), BTreeSet::new());
        Self {
            id,
            label,
            seniority: Seniority::NEWEST,
            uid,
            gid: Some(uid),
            source,
            request,
            upstream,
            tolerance: 0,
        }
    }

    pub fn spec(&self, scheduler: Scheduler, directives: Vec<Directive>) -> Spec {
        Spec {
            id: self.id,
            label: self.label.clone(),
            workflow: scheduler.workflow(self.id),
            seniority: self.seniority,
            owner: Owner { uid: self.uid, gid: self.gid.unwrap_or(Owner::PRIMARY_GROUP) },
            directives,
            request: self.request.clone(),
            upstream: self.upstream.clone(),
        }
    }

    /// Brings up to date what a scheduler lets its users change while a job is queued.
    fn amend(&self, candidate: &mut Candidate) {
        if matches!(candidate.queue_state, QueueState::Queued(_)) {
            candidate.spec.label.clone_from(&self.label);
            candidate.spec.upstream.clone_from(&self.upstream);
            if candidate.spec.request != self.request {
                (candidate.spec.request, candidate.verdict) = (self.request.clone(), Verdict::Unplanned);
            }
        }
    }
}

/// A report that cannot be made into a record yet.
pub(super) struct Unread {
    pub submission: Arc<Submission>,
    pub stage: Stage,
    pub awaited: Awaited,
}

/// Each completes "waiting for ...".
#[derive(Clone, Debug, thiserror::Error)]
pub enum Awaited {
    #[error("the site's ruleset: {0}")]
    Ruleset(Arc<ConfigError>),
    #[error("an administrator, because its record cannot be read; `warren release` discards the record")]
    UnreadableRecord,
}

/// Every job that `next` leads to from `start`, however indirectly. Hosts use it to learn which users
/// of a volume depend on its destroy job, since that job must not wait for them.
pub fn reachable(start: JobId, mut next: impl FnMut(JobId) -> Vec<JobId>) -> BTreeSet<JobId> {
    let (mut found, mut frontier) = (BTreeSet::new(), vec![start]);
    while let Some(job) = frontier.pop() {
        frontier.extend(next(job).into_iter().filter(|job| found.insert(*job)));
    }
    found
}

impl Engine {
    pub(super) fn take_report(&mut self, submission: Arc<Submission>, stage: Stage, now: Moment) {
        let id = submission.id;
        self.jobs.touched.insert(id);
        self.unread.remove(&id);
        let current = self.jobs.get(id).filter(|job| !job.is_over());
        let begins_a_run = match (current, &stage) {
            (Some(job), _) => job.is_superseded_by(&stage),
            (None, Stage::Queued(_)) => true,
            // It may be a late word on a run that is over.
            (None, Stage::Granted(_)) => {
                self.jobs.recall(id).is_none_or(|job| job.spec().seniority != submission.seniority)
            }
            // It has something to clean up only if its record was lost.
            (None, Stage::Ended(_)) => self
                .workflows
                .get(&self.settings.scheduler.workflow(id))
                .is_some_and(Workflow::may_hold_results),
        };
        if begins_a_run {
            match (self.new_run(&submission, now), current) {
                (Ok(run), Some(_)) => drop(self.jobs.edit(id, |job| job.requeue(run, now))),
                (Ok(run), None) => self.jobs.insert(run),
                (Err(awaited), _) => {
                    self.unread.insert(id, Unread { submission, stage, awaited });
                    return;
                }
            }
        }
        self.jobs.edit(id, |job| {
            let run = if matches!(stage, Stage::Ended(_)) { job } else { job.latest_run() };
            run.update_stage(&stage, now);
            submission.amend(&mut run.candidate);
        });
    }

    pub(super) fn retry_unread(&mut self, now: Moment) {
        for report in std::mem::take(&mut self.unread).into_values() {
            self.take_report(report.submission, report.stage, now);
        }
    }

    fn new_run(&self, submission: &Submission, now: Moment) -> Result<Job, Awaited> {
        // A fresh record would replace it, and an administrator may yet mend it.
        if self.jobs.unreadable.contains_key(&submission.id) {
            return Err(Awaited::UnreadableRecord);
        }
        let validated = self
            .settings
            .rules
            .clone()
            .map_err(Awaited::Ruleset)?
            .validate(&submission.source)
            .map_err(|refusal| refusal.brief());
        let spec = submission.spec(self.settings.scheduler, validated.clone().unwrap_or_default());
        let mut job = Job::new(spec, submission.tolerance, now);
        if let Err(refusal) = validated {
            job.fail(Failure::new(Cause::Refused, refusal));
        }
        Ok(job)
    }

    pub(super) fn take_census(&mut self, present: &BTreeSet<JobId>, now: Moment) {
        let is_gone = |id: &JobId| !present.contains(id) && !id.is_internal();
        let gone: Vec<_> = self.jobs.active().map(|job| job.spec().id).filter(is_gone).collect();
        for id in gone {
            self.jobs.edit(id, |job| job.update_stage(&Stage::Ended(Ending::Otherwise), now));
        }
        self.unread.retain(|id, _| present.contains(id));
        self.census_taken = true;
    }
}
