//! What a job's owner is told, as data, and its wording. A field named `job` is a job's label.
//!
//! [`Failure`], [`Note`] and [`Activity`] are stored, so their variants are only ever added to.

use std::fmt;
use std::time::Duration;

use derive_more::Display;
use serde::{Deserialize, Serialize};
use thiserror::Error;

use super::State;
use crate::model::{Span, VolumeName, WorkflowName, counted};
use crate::placement::{Misplacement, Wait};

/// Its larger parts are boxed, since every queued job has room for one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub cause: Cause,
    pub(super) detail: Detail,
    /// What the back end was doing at the time.
    pub(super) activity: Option<Box<Activity>>,
    /// The nodes and rabbits that held the job up, as a host list.
    pub(super) blockers: String,
    /// What became of data that was still to be copied out.
    pub(super) results: Option<Box<Results>>,
}

impl Failure {
    /// One that has been worded elsewhere: by a back end, a host, the directive rules or placement.
    pub fn new(cause: Cause, message: impl fmt::Display) -> Self {
        Self::of(cause, Detail::Message(message.to_string()))
    }

    pub(super) fn of(cause: Cause, detail: Detail) -> Self {
        Self { cause, detail, activity: None, blockers: String::new(), results: None }
    }

    pub(super) fn kept_results(&self) -> bool {
        matches!(self.results.as_deref(), Some(Results::Kept { .. }))
    }

    /// How it reads once the data is no longer being kept.
    pub(super) fn without_kept_results(&self) -> Self {
        Self { results: self.results.clone().filter(|_| !self.kept_results()), ..self.clone() }
    }

    fn state(&self) -> Option<State> {
        match self.detail {
            Detail::Failed(state) | Detail::Unfinished { state, .. } | Detail::NoProgress { state, .. } => {
                Some(state)
            }
            _ => None,
        }
    }

    /// The back end's own words alone, if it has any. For a job of Warren's own, whose directives nobody wrote.
    pub fn root_cause(&self) -> String {
        match self.activity.as_deref() {
            Some(Activity::Error(message) | Activity::DirectiveError { message, .. }) => message.clone(),
            _ => self.without_kept_results().to_string(),
        }
    }

    pub fn is_of_copy_in(&self) -> bool {
        self.state() == Some(State::DataIn)
    }

    /// Whether nothing but the copy-out went wrong, so that completing it mends all.
    pub(super) fn is_only_of_copy_out(&self) -> bool {
        self.state() == Some(State::DataOut) && self.kept_results()
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.detail, Prefixed(": ", &self.activity))?;
        if !self.blockers.is_empty() {
            write!(f, "; held up by {}", self.blockers)?;
        }
        match self.results.as_deref() {
            None => Ok(()),
            Some(Results::Deleted) => f.write_str("; what had not been copied out is deleted"),
            Some(Results::Left) => {
                f.write_str("; what had not been copied out is still in its persistent volume")
            }
            Some(Results::Kept { job, location, deleted_after }) => {
                let end = deleted_after
                    .map(|limit| format!(", and is deleted after {}", Span(limit)))
                    .unwrap_or_default();
                let location = if location.is_empty() { String::new() } else { format!(" ({location})") };
                write!(f, ". The data is kept{location}{end}: `warren copy-out retry {job}` or `abandon`")
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Refused,
    Misplaced,
    BackendError,
    WorkflowDeleted,
    Timeout(State),
    PrologTimeout,
    TeardownAfter,
    Released,
}

impl Cause {
    /// For metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Refused => "refused",
            Self::Misplaced => "misplaced",
            Self::BackendError => "backend_error",
            Self::WorkflowDeleted => "workflow_deleted",
            Self::Timeout(_) | Self::PrologTimeout | Self::TeardownAfter => "timeout",
            Self::Released => "released",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Detail {
    Message(String),
    #[display("{_0} failed")]
    Failed(State),
    /// `key` is the setting that gave the limit.
    #[display("{state} did not finish in {} ({key})", Span(*limit))]
    Unfinished {
        state: State,
        limit: Duration,
        key: String,
    },
    #[display("{state} made no progress in {} ({key})", Span(*limit))]
    NoProgress {
        state: State,
        limit: Duration,
        key: String,
    },
    #[display("{_0} could not go on without the lost nodes")]
    NotForced(State),
    #[display("the job held its nodes for {} (prolog_timeout), {waiting}", Span(*limit))]
    Stalled {
        limit: Duration,
        waiting: String,
    },
    #[display("workflow {_0} was deleted or torn down by someone else, and its storage with it")]
    WorkflowDeleted(WorkflowName),
    #[display("an administrator ended the wait for storage")]
    Released,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Results {
    Kept {
        job: String,
        location: String,
        /// `None` if it never is.
        #[serde(default)]
        deleted_after: Option<Duration>,
    },
    Deleted,
    /// In a persistent volume.
    Left,
}

/// What the back end is doing about a job. The texts are its own.
#[derive(Clone, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    #[display("waiting for {_0}")]
    NotReady(String),
    Working(String),
    #[display("retrying: {_0}")]
    Retrying(String),
    Error(String),
    #[display("{message} ({directive})")]
    DirectiveError {
        message: String,
        directive: String,
    },
}

/// Something that the owner should know, which does not fail the job.
#[derive(Clone, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Note {
    /// A host list.
    #[display("the job went on without {_0}, where its storage failed (dw_failure_tolerance)")]
    LostNodes(String),
    /// One that came after the job had failed already.
    Failure(Failure),
    #[display("{_0}. Its nodes are freed, and the clean-up goes on")]
    CleanUpOverdue(Failure),
    #[display("the data that was not copied out was deleted after {} (keep_failed_copy_out)", Span(*_0))]
    ResultsExpired(Duration),
    #[display("the copy-out was abandoned on request, and what it had not copied is deleted")]
    CopyOutAbandoned,
    #[display("the copy-out was given up, and what it had not copied is still in its persistent volume")]
    ResultsLeft,
    #[display("the copy-out has since been completed")]
    CopyOutCompleted,
    #[display("the retry was refused: {_0}")]
    RetryRefused(String),
    #[display("persistent volume {_0} was not created, because {_1}")]
    NotCreated(VolumeName, NoEffect),
    #[display("persistent volume {_0} was not destroyed, because {_1}")]
    NotDestroyed(VolumeName, NoEffect),
    #[display("in an earlier run, {_0}")]
    EarlierRun(Box<Note>),
    #[display("its record was lost, so its storage was taken over as it was found")]
    Adopted,
    #[display("{} of the copy-{} did not exist, which missing=ok allows", counted(*count, "source"), if *is_outward { "out" } else { "in" })]
    MissingSources { count: u64, is_outward: bool },
    #[display(
        "its nodes are freed, but its results are still being copied out; `warren why --watch {_0}` waits for them"
    )]
    CopyingOut(String),
    /// From a record in format 1, which kept only the words.
    Message(String),
}

impl Note {
    pub(super) fn without_kept_results(&self) -> Self {
        match self {
            Self::Failure(failure) => Self::Failure(failure.without_kept_results()),
            other => other.clone(),
        }
    }
}

/// Why a create or a destroy does not count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NoEffect {
    #[display("the job did not run and exit 0")]
    JobFailed,
    #[display("the job failed in its clean-up")]
    CleanUpFailed,
}

/// What a job is doing or waiting for, or what became of it.
#[derive(Clone, Debug, PartialEq, Eq, Display)]
pub enum Reason {
    #[display("held in the scheduler")]
    Held,
    #[display("waiting for a dependency or its start time")]
    Dependent,
    #[display("waiting for a dependency that can never be met; cancel the job, or change its dependency")]
    Unsatisfiable,
    #[display("its queue is stopped or it has met a limit, so other jobs may go ahead of it")]
    Stopped,
    #[display("waiting behind more jobs like it than the machine can run at once")]
    Deferred,
    #[display("waiting for the storage system to accept its directives")]
    Unproposed,
    #[display("waiting for Proposal: {_0}")]
    Proposing(Activity),
    #[display("waiting for the scheduler to give it nodes")]
    Schedulable,
    /// Warren itself cannot go on.
    #[display("waiting for {_0}")]
    NotReady(String),
    #[display("Warren will see to this job's storage once it can, but has waited too long for {_0}")]
    OutageOverdue(String),
    Placement(Wait),
    Misplaced(Misplacement),
    #[display("waiting for the copy-out of its previous run: {_0}")]
    PreviousCopyOut(Box<Failure>),
    #[display(
        "waiting for the clean-up of its previous run, which is in {state}{}",
        Prefixed(": ", activity)
    )]
    PreviousCleanUp {
        state: String,
        activity: Option<Activity>,
    },
    #[display("{_0}{}", Prefixed(": ", _1))]
    InProgress(Step, Option<Activity>),
    Kept(Box<Failure>),
    #[display("{_0}{}", Prefixed("; ", _1))]
    Ended(Outcome, Option<Box<Note>>),
    #[display("{_0}; its copy-out failed at first, and has since been completed")]
    CopiedOutLate(Outcome),
    #[display("{_0}; its data was copied out and cleaned up in {}", Span(*_1))]
    CopiedOut(Outcome, Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
pub enum Step {
    #[display("making its storage")]
    Creating,
    #[display("copying data in")]
    CopyingIn,
    #[display("its data is copied in, and it is waiting for the nodes that hold it")]
    Staged,
    #[display("removing what was copied in ahead, since it cannot start on those nodes now")]
    Unstaging,
    #[display("mounting its storage")]
    Mounting,
    #[display("its storage is ready")]
    Ready,
    #[display("unmounting its storage")]
    Unmounting,
    #[display("copying data out")]
    CopyingOut,
    #[display("removing its storage")]
    Removing,
    #[display("its clean-up is overdue, and is being retried")]
    Overdue,
}

#[derive(Clone, Debug, PartialEq, Eq, Display)]
pub enum Outcome {
    #[display("finished")]
    Finished,
    #[display("ended before it ran")]
    Unstarted,
    #[display("was cancelled or did not exit 0")]
    Unsuccessful,
    #[display("reached its time limit")]
    TimedOut,
    #[display("ended (the scheduler has its exit status)")]
    Undisclosed,
    #[display("its copy-out failed")]
    CopyOutFailed,
    Failed(Box<Failure>),
}

/// Why a finished job did not do what it was for, as other jobs are told it.
#[derive(Clone, Debug, PartialEq, Eq, Display)]
#[display("job {job} {}{outcome}", if matches!(outcome, Outcome::Failed(_)) { "failed: " } else { "" })]
pub struct FailureSummary {
    pub(super) job: String,
    pub(super) outcome: Outcome,
}

/// Why a command does not apply to a job as it is now. Each holds the job's label.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
pub enum CommandError {
    #[error("job {0} is copying out now; `warren why --watch {0}` follows it")]
    CopyingOut(String),
    #[error("job {0} has no failed copy-out to retry; `warren why {0}` shows its state")]
    NothingToRetry(String),
    #[error("job {0} has no copy-out under way or kept; `warren why {0}` shows its state")]
    NothingToAbandon(String),
    #[error("job {0} holds no nodes for storage")]
    NothingToRelease(String),
    #[error("job {0} is running; cancel it with the scheduler")]
    Running(String),
    #[error("job {0} is queued and holds no nodes; cancel it with the scheduler")]
    Queued(String),
}

/// Shows a value after a prefix, or nothing if there is no value.
struct Prefixed<'a, T>(&'a str, &'a Option<T>);

impl<T: fmt::Display> fmt::Display for Prefixed<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.1.iter().try_for_each(|value| write!(f, "{}{value}", self.0))
    }
}
