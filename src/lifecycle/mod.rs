//! One job's way from Proposal to Teardown. Pure.
//!
//! [`Job::step`] changes the record, [`Job::action`] says what the record wants of the back end, and
//! [`Job::ruling`] what it wants of the scheduler. The record is saved before either is acted on, so
//! any process can carry on from it.

mod deadline;
mod job;
mod requeue;
mod ruling;
mod setback;
mod step;
mod workflow;

pub use deadline::Limits;
pub use job::{Cause, Ending, Failure, Job, Note, NoteKind, Phase, Stage};
pub use ruling::{Gate, Ruling};
pub use step::{Scene, Sight};
pub use workflow::{
    Action, Laggards, NODE_PLACEHOLDER, Progress, Proposal, Reply, State, Status, Trouble, Variables,
    Workflow,
};
