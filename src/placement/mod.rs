//! Who may run where and when, with a reason for each no. Pure.
//!
//! [`plan`] is the whole decision for a queue. [`Snapshot`] runs the part of it that says "never",
//! quickly enough for submission. `docs/placement.md` gives the rules.
//!
//! - When: `registry` resolves a volume's name, `volume_queue` says whose turn it is, and `front` which jobs
//!   could start soon.
//! - Where: a job's `demand`, set against the `node_map`, gives its `requirements` and the `eligibility`
//!   of each node. `pick` chooses among the nodes, with `selection`, or `shortfall` finds why it cannot.
//!   `picker` does so for one job after another, and `grant` checks the nodes that the scheduler chose.
//!   `staging` chooses them beforehand for a job that copies in without them.
//! - Space: the `ledger` counts it, and `layout` shares it out.
//! - Why: `reason` has every reason, and its wording.

mod candidate;
mod clients;
mod demand;
mod eligibility;
mod front;
mod grant;
mod layout;
mod ledger;
mod node_map;
mod pick;
mod picker;
mod plan;
mod policy;
pub mod reason;
mod registry;
mod requirements;
mod selection;
mod shortfall;
mod snapshot;
mod staging;
mod view;
mod volume_queue;

pub use candidate::{
    Bindings, Candidate, ClaimKind, CopyStage, Cutoff, Pick, Pin, QueueState, Readiness, Seniority, Spec,
    Verdict,
};
pub use demand::estimate;
pub use eligibility::Exclusion;
pub use front::Front;
#[cfg(feature = "internals")]
pub use front::SPARE;
pub use ledger::Ledger;
pub use node_map::NodeMap;
pub use picker::Basis;
#[cfg(feature = "internals")]
pub use plan::Plan;
pub use plan::{Update, commonly_avoided, explain, plan};
pub use policy::Policy;
pub use reason::{Misplacement, Notice, Refusal, Wait};
pub use registry::Registry;
pub use snapshot::Snapshot;
pub use view::PlanInputs;
