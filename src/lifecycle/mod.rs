//! One job's way from Proposal to Teardown. Pure.

mod workflow;

pub use workflow::{
    Action, Laggards, NODE_PLACEHOLDER, Progress, Proposal, Reply, State, Status, Trouble, Variables,
    Workflow,
};
