//! What happens to jobs while there is no engine to decide. Pure.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::guard::Bug;
use crate::config::ConfigError;
use crate::engine::StoreError;
use crate::lifecycle::{Cause, Decision, Desired, Failure, Reason};
use crate::model::Moment;

/// How long a job may hold nodes while there is no engine to give it a deadline.
const LIMIT: Duration = Duration::from_secs(900);

/// Each completes "waiting for ...".
#[derive(Clone, Debug, thiserror::Error)]
pub enum OutageCause {
    #[error("a [rabbit] table in Flux's configuration")]
    NoTable,
    #[error("its configuration: {0}")]
    Config(Arc<ConfigError>),
    #[error("{0}")]
    Store(Arc<StoreError>),
    #[error("a restart after {0}")]
    Bug(Bug),
    #[error("its service, which is down; an administrator starts it with `systemctl start warren`")]
    ServiceDown,
}

impl From<ConfigError> for OutageCause {
    fn from(error: ConfigError) -> Self {
        Self::Config(error.into())
    }
}

impl From<StoreError> for OutageCause {
    fn from(error: StoreError) -> Self {
        Self::Store(error.into())
    }
}

#[derive(Clone, Debug)]
pub struct Outage {
    pub cause: OutageCause,
    pub since: Moment,
}

/// How far a job has got, by the scheduler's own account.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobProgress {
    Queued,
    /// It has nodes, and waits for Warren to let it start.
    Starting,
    Running,
    Ended {
        had_nodes: bool,
    },
}

impl Outage {
    /// When jobs that hold nodes stop waiting.
    pub fn deadline(&self) -> Moment {
        self.since + LIMIT
    }

    /// Jobs wait. Their records and their storage outlast them, so to stop waiting loses nothing.
    pub fn decision(&self, progress: JobProgress, now: Moment) -> Decision {
        let release = || Decision::from(Desired::Release(BTreeMap::new()));
        let overdue = || Reason::OutageOverdue(self.cause.to_string());
        match progress {
            JobProgress::Ended { had_nodes: false } => release(),
            JobProgress::Running => Desired::Occupy.into(),
            JobProgress::Starting if now >= self.deadline() => Desired::Misplaced(overdue()).into(),
            JobProgress::Ended { .. } if now >= self.deadline() => {
                Decision { failure: Some(Failure::new(Cause::PrologTimeout, overdue())), ..release() }
            }
            JobProgress::Queued => Decision::on_hold(&self.cause),
            _ => Decision { desired: Desired::Occupy, ..Decision::on_hold(&self.cause) },
        }
    }
}
