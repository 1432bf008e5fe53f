//! A job as its scheduler reports it.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::config::ConfigError;
use crate::directive::{Directive, Source, Symbols};
use crate::lifecycle::Stage;
use crate::model::{JobId, OutputFile, Owner, Request, Scheduler};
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
    /// See [`Candidate::scheduling`].
    pub scheduling: u64,
    pub tolerance: u32,
    pub symbols: Symbols,
    pub output: Option<Box<OutputFile>>,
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
            scheduling: 0,
            tolerance: 0,
            symbols: Symbols::default(),
            output: None,
        }
    }

    pub fn spec(&self, scheduler: Scheduler, directives: Vec<Directive>) -> Spec {
        Spec {
            id: self.id,
            label: self.label.clone(),
            workflow: scheduler.workflow(self.id),
            seniority: self.seniority,
            owner: Owner { uid: self.uid, gid: self.gid.unwrap_or(Owner::PRIMARY_GROUP) },
            symbols: self.symbols_for(&directives),
            directives,
            request: self.request.clone(),
            upstream: self.upstream.clone(),
        }
    }

    pub(super) fn symbols_for(&self, directives: &[Directive]) -> Option<Box<Symbols>> {
        directives.iter().any(Directive::has_symbols).then(|| self.symbols.clone().into())
    }

    /// Brings up to date what a scheduler lets its users change while a job is queued.
    pub(super) fn amend(&self, candidate: &mut Candidate) {
        if matches!(candidate.queue_state, QueueState::Queued(_)) {
            candidate.scheduling = self.scheduling;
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
