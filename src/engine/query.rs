//! What the command line may ask, and who may ask it. Hosts only carry these and vouch for the caller.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::intake::Awaited;
use super::{Engine, StoreError};
use crate::backend::Order;
use crate::directive::Source;
use crate::lifecycle::{CommandError, Job, Reason};
use crate::model::{JobId, Moment, RabbitName, VolumeName, WorkflowName};

/// Sent between a command and a library that may be of different releases, so variants are only added.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "query", rename_all = "snake_case")]
pub enum Query {
    Jobs {
        finished: bool,
    },
    Why {
        job: String,
    },
    Volumes,
    Rabbits,
    /// The rabbits of a job's nodes, as a host list.
    RabbitsOf {
        job: String,
    },
    Plan {
        nodes: u32,
        source: Source,
    },
    Environment {
        job: String,
    },
    Doctor,
    Statistics,
    Disable {
        rabbit: RabbitName,
        reason: String,
        dry_run: bool,
    },
    Enable {
        rabbit: RabbitName,
        dry_run: bool,
    },
    Release {
        job: String,
        dry_run: bool,
    },
    Destroy {
        volume: VolumeName,
        dry_run: bool,
    },
    RetryCopyOut {
        job: String,
    },
    AbandonCopyOut {
        job: String,
        dry_run: bool,
    },
}

#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    #[error("only an administrator (root or the scheduler's own user) may do that")]
    NotAdministrator,
    #[error("job {0} belongs to another user")]
    NotOwner(String),
    #[error("there is no record of job {0:.40}: it has no #DW directives, or the id is wrong")]
    UnknownJob(String),
    #[error("job {0} is waiting for {awaited}", awaited = Awaited::UnreadableRecord)]
    Unreadable(String),
    #[error("there is no {kind} {name:.80}; {}", hint(kind, nearest))]
    Unknown { kind: &'static str, name: String, nearest: Option<String> },
    #[error("job {label} has no storage mounted: {reason}")]
    NotMounted { label: String, reason: Box<Reason> },
    #[error("jobs with directives are waiting for {0}")]
    Waiting(Awaited),
    #[error("Warren is waiting for {0}")]
    BackendUnavailable(String),
    #[error("Warren has not seen the rabbits yet")]
    NoMachine,
    #[error("Warren cannot use {0}")]
    Store(#[from] StoreError),
    #[error(transparent)]
    Job(#[from] CommandError),
}

fn hint(kind: &str, nearest: &Option<String>) -> String {
    nearest
        .as_ref()
        .map_or_else(|| format!("`warren {kind}s` lists them"), |known| format!("did you mean {known}?"))
}

#[derive(Clone, Debug)]
pub struct Question {
    /// The host's own number for it.
    pub ticket: u64,
    /// A uid that the host has verified.
    pub caller: u32,
    pub query: Query,
}

pub struct Answer {
    pub value: Value,
    /// What must be asked of the back end before the answer is complete.
    pub follow_up: Option<FollowUp>,
}

#[derive(Clone, PartialEq, Eq)]
pub enum FollowUp {
    /// The answer stands if this succeeds.
    Apply(Order),
    /// Add the workflow's token to `variables`. It is fetched for each asker and kept nowhere.
    Token(WorkflowName),
    /// Add the back end's own to `problems`.
    Problems,
}

impl Answer {
    pub(super) fn of(report: impl Serialize) -> Result<Self, QueryError> {
        Ok(Self { value: serde_json::json!(report), follow_up: None })
    }

    pub(super) fn then(self, follow_up: Option<FollowUp>) -> Self {
        Self { follow_up, ..self }
    }
}

impl Engine {
    pub(super) fn answer(
        &mut self,
        Question { caller, query, .. }: &Question,
        now: Moment,
    ) -> Result<Answer, QueryError> {
        let caller = *caller;
        match query {
            Query::Disable { .. } | Query::Enable { .. } | Query::Release { .. } | Query::Destroy { .. }
                if !self.settings.is_administrator(caller) =>
            {
                Err(QueryError::NotAdministrator)
            }
            Query::Jobs { finished } => Answer::of(self.list_jobs(caller, *finished, now)?),
            Query::Why { job } => Answer::of(self.describe(&self.own_job(job, caller)?, now)),
            Query::Volumes => Answer::of(self.list_volumes(caller)?),
            Query::Rabbits => Answer::of(self.list_rabbits()?),
            Query::RabbitsOf { job } => Answer::of(self.rabbits_of(&self.find_job(job)?)?),
            Query::Plan { nodes, source } => Answer::of(self.dry_run(caller, *nodes, source)),
            Query::Environment { job } => self.environment(&self.own_job(job, caller)?),
            Query::Doctor => Ok(Answer::of(self.diagnose(caller, now))?
                .then(self.not_ready.is_none().then_some(FollowUp::Problems))),
            Query::Statistics => Answer::of(self.statistics()?),
            Query::Disable { rabbit, reason, dry_run } => self.disable(rabbit, Some(reason), *dry_run),
            Query::Enable { rabbit, dry_run } => self.disable(rabbit, None, *dry_run),
            Query::Release { job, dry_run } => {
                match self.id_of(job).filter(|id| self.jobs.unreadable.contains_key(id)) {
                    Some(id) => self.discard_record(id, *dry_run, now),
                    None => self.release(self.find_job(job)?, *dry_run, now),
                }
            }
            Query::Destroy { volume, dry_run } => self.destroy(volume, *dry_run, now),
            Query::RetryCopyOut { job } => self.retry_copy_out(self.own_job(job, caller)?, now),
            Query::AbandonCopyOut { job, dry_run }
                if self.settings.is_administrator(caller)
                    && self.unclaimed().any(|(name, _)| **name == **job) =>
            {
                self.delete_unclaimed(job.as_str().into(), *dry_run)
            }
            Query::AbandonCopyOut { job, dry_run } => {
                self.abandon_copy_out(self.own_job(job, caller)?, *dry_run, now)
            }
        }
    }

    pub(super) fn may_see(&self, caller: u32, job: &Job) -> bool {
        job.spec().owner.uid == caller || self.settings.is_administrator(caller)
    }

    fn own_job(&self, name: &str, caller: u32) -> Result<Job, QueryError> {
        let job = self.find_job(name)?;
        if self.may_see(caller, &job) { Ok(job) } else { Err(QueryError::NotOwner(job.spec().label.clone())) }
    }

    /// By number, or as the scheduler shows it.
    fn id_of(&self, name: &str) -> Option<JobId> {
        let label = name.trim().replace('ƒ', "f");
        let by_label = || {
            let active = self.jobs.active().find(|job| job.spec().label == label).map(|job| job.spec().id);
            active.or_else(|| self.jobs.store.id_of(&label).ok()?)
        };
        label.parse().ok().map(JobId).or_else(by_label)
    }

    fn find_job(&self, name: &str) -> Result<Job, QueryError> {
        let id = self.id_of(name);
        id.and_then(|id| self.jobs.recall(id)).ok_or_else(|| match &self.settings.rules {
            _ if id.is_some_and(|id| self.jobs.unreadable.contains_key(&id)) => {
                QueryError::Unreadable(name.into())
            }
            Err(error) if !self.unread.is_empty() => QueryError::Waiting(Awaited::Ruleset(error.clone())),
            _ => QueryError::UnknownJob(name.into()),
        })
    }
}
