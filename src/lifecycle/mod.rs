//! One job's way from Proposal to Teardown. Pure.
//!
//! [`Job::step`] changes the record, [`Job::action`] says what the record wants of the back end, and
//! [`Job::decision`] what it wants of the scheduler. The record is saved before either is acted on, so
//! Warren can carry on from it after a restart. `record` is its stored form, and `reason` has the
//! wording of all that a job's owner is told.

mod adoption;
mod advice;
mod deadline;
mod decision;
mod describe;
mod failure;
mod findings;
mod format_1;
mod job;
mod lifetime;
mod reason;
mod record;
mod requeue;
mod staging;
mod step;
mod workflow;

pub use deadline::Limits;
pub use decision::{CopyOut, Decision, Desired};
pub use findings::{Entry, LISTING_KEY, Listing, USAGE_KEY, Usage};
pub use job::{Ending, Job, Phase, Stage};
pub use lifetime::{ExpiryEvent, Lifetime, Terms};
pub use reason::{Activity, Cause, CommandError, Failure, Note, Reason};
#[cfg(feature = "internals")]
pub use reason::{NoEffect, Outcome, Step};
pub use record::RecordError;
pub use step::{Context, Observed};
pub use workflow::{
    Action, Blockers, NODE_PLACEHOLDER, Progress, Proposal, Refused, Reply, State, Status, Trouble,
    Variables, Workflow,
};
