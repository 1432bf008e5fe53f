//! When each of Slurm's hooks may return, and with what. Pure.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::lifecycle::{Decision, Desired, Stage};

/// A job that has been in Proposal for this long is parked, and its hook's slot goes to another.
pub(super) const LONGEST_SETUP: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Hook {
    /// Returns once the job is parked or kept to its nodes. It never fails, since Slurm would then hold the job.
    Setup,
    /// Nodes are first known here, so it lasts from Setup to PreRun. An error makes Slurm requeue the job.
    PreRun,
    /// Lasts from PostRun to the end of the copy-out. An error becomes the job's reason in `squeue`.
    DataOut,
    /// Slurm also hurries a teardown after a restart or a failed hook, so a hurried one abandons nothing.
    Teardown,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Success,
    /// With the message for Slurm.
    Failure(String),
    /// The hook must ask again.
    Again,
}

impl Outcome {
    fn failure(why: impl ToString) -> Self {
        Self::Failure(why.to_string())
    }
}

impl Hook {
    pub fn follows_the_run(self) -> bool {
        matches!(self, Self::DataOut | Self::Teardown)
    }

    /// `None` while the hook must go on waiting. Whatever the decision changes in the job comes first.
    pub fn outcome(self, stage: &Stage, decision: &Decision, waited: Duration) -> Option<Outcome> {
        let failure = || decision.failure.as_ref().map(Outcome::failure);
        match (self, stage, &decision.desired) {
            (Self::Setup, Stage::Queued(_), Desired::Hold) if decision.waiting.is_none() => {
                (waited >= LONGEST_SETUP).then_some(Outcome::Success)
            }
            (Self::PreRun, ..) if decision.failure.is_some() => failure(),
            (Self::PreRun, Stage::Granted(_), Desired::Occupy) => None,
            (Self::PreRun, Stage::Granted(_), Desired::Run(_)) => Some(Outcome::Success),
            (Self::PreRun, _, Desired::Misplaced(reason)) => Some(Outcome::failure(reason)),
            (Self::PreRun, ..) => {
                Some(decision.waiting.as_ref().map_or(self.without_a_job(), Outcome::failure))
            }
            (Self::DataOut, Stage::Ended(_), Desired::Release(_)) => failure().or(Some(Outcome::Success)),
            (Self::Setup, ..) | (.., Desired::Release(_)) => Some(Outcome::Success),
            (_, Stage::Ended(_), _) => None,
            // The job has been queued again, and its next run waits for this one's clean-up.
            (_, Stage::Queued(_) | Stage::Granted(_), _) => Some(Outcome::Success),
        }
    }

    /// For a hook that slurmctld may be waiting for in order to stop. `pre_run` makes up for a job that is not parked.
    pub fn without_slurm(self) -> Outcome {
        match self {
            Self::PreRun => Outcome::failure("slurmctld does not answer Warren"),
            _ => Outcome::Success,
        }
    }

    pub fn without_a_job(self) -> Outcome {
        match self {
            Self::PreRun => Outcome::Failure("Warren has no storage for this job".into()),
            _ => Outcome::Success,
        }
    }
}
