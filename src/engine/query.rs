//! What the command line may ask. Hosts only carry these and vouch for the caller.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::StoreError;
use super::submission::Awaited;
use super::volume_error::{VisitError, VolumeError};
use crate::backend::{Fault, Order};
use crate::directive::Source;
use crate::lifecycle::{CommandError, Failure, Reason};
use crate::model::{Bytes, Party, RabbitName, Share, VolumeName, WorkflowName};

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
    /// The site's own reading of directives, which costs no plan.
    Check {
        source: Source,
    },
    Environment {
        job: String,
    },
    OutputLine {
        job: String,
        node: String,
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
    GiveUp {
        node: RabbitName,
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
    RetryCopyOutTo {
        job: String,
        to: String,
    },
    /// `job` is the one that is keeping the volume.
    Visit {
        volume: VolumeName,
        job: Option<String>,
        path: String,
        visit: Visit,
    },
    StopVisit {
        job: String,
    },
    Extend {
        volume: VolumeName,
        length: Duration,
    },
    Restore {
        volume: VolumeName,
    },
    Grow {
        volume: VolumeName,
        size: Bytes,
    },
    Share {
        volume: VolumeName,
        share: Share,
    },
    Unshare {
        volume: VolumeName,
        party: Option<Party>,
    },
    AbandonCopyOut {
        job: String,
        dry_run: bool,
    },
}

/// What `warren volume` does at a path within a volume. The other paths are absolute.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Visit {
    List,
    Measure,
    Put { from: String },
    Fetch { to: String },
}

#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    #[error(transparent)]
    Volume(#[from] VolumeError),
    #[error(transparent)]
    Visit(#[from] VisitError),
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
    #[error("{0} is healthy; to give its slices up all the same, first run `warren disable {0}`")]
    Healthy(RabbitName),
    #[error("job {job} still has storage on {node}; let it end, or abandon its copy-out, and try again")]
    StillUsed { job: String, node: RabbitName },
    #[error(transparent)]
    Backend(#[from] Fault),
    #[error("job {label} has no storage mounted: {reason}")]
    NotMounted { label: String, reason: Box<Reason> },
    #[error("job {label} cannot run: {failure}; `warren why {label}` says what to do")]
    Failed { label: String, failure: Box<Failure> },
    #[error("jobs with directives are waiting for {0}")]
    Waiting(Awaited),
    #[error("Warren is waiting for {0}")]
    BackendUnavailable(String),
    #[error("Warren has not seen the storage yet; try again in a moment")]
    NoMachine,
    #[error("Warren cannot use {0}")]
    Store(#[from] StoreError),
    #[error(transparent)]
    Job(#[from] CommandError),
}

fn hint(kind: &str, nearest: &Option<String>) -> String {
    let command = if kind == "disk" { "pool" } else { kind };
    nearest
        .as_ref()
        .map_or_else(|| format!("`warren {command}s` lists them"), |known| format!("did you mean {known}?"))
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
