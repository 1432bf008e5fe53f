//! One job's way from Proposal to Teardown. Pure.
//!
//! [`Job::step`] changes the record, [`Job::action`] says what the record wants of the back end, and
//! [`Job::decision`] what it wants of the scheduler. The record is saved before either is acted on, so
//! any process can carry on from it.

mod deadline;
mod decision;
mod failure;
mod job;
mod requeue;
mod step;
mod workflow;

pub use deadline::Limits;
pub use decision::{Decision, Desired};
pub use job::{Cause, Ending, Failure, Job, Note, NoteKind, Phase, Stage};
pub use step::{Context, Observed};
pub use workflow::{
    Action, Blockers, NODE_PLACEHOLDER, Progress, Proposal, Reply, State, Status, Trouble, Variables,
    Workflow,
};
