//! Who may run where and when, with a reason for each no. Pure.
//!
//! [`plan`] is the whole decision for a queue. [`Snapshot`] runs the part of it that says "never",
//! quickly enough for submission. `docs/placement.md` gives the rules.
//!
//! - When: `registry` says what a volume's name means, and `line` whose turn it is.
//! - Where: a job's `demand` meets the `node_map` as a `requirements`, whose `eligibility` leaves the nodes that it may
//!   have. `pick` chooses among them, with `selection`, or `shortfall` says why it cannot. `picker` does
//!   so for one job after another, and `grant` checks what the scheduler made of it.
//! - Space: the `ledger` counts it, and `layout` shares it out.

mod candidate;
mod demand;
mod eligibility;
mod grant;
mod layout;
mod ledger;
mod line;
mod node_map;
mod pick;
mod picker;
mod plan;
mod policy;
mod registry;
mod requirements;
mod selection;
mod shortfall;
mod snapshot;

pub use candidate::{Candidate, ClaimKind, Memory, Pick, QueueState, Readiness, Seniority, Spec, Verdict};
pub use demand::estimate;
pub use eligibility::Exclusion;
pub use ledger::Ledger;
pub use node_map::NodeMap;
pub use picker::Basis;
#[cfg(feature = "internals")]
pub use plan::Plan;
pub use plan::{Update, World, explain, plan};
pub use policy::Policy;
pub use registry::Registry;
pub use snapshot::Snapshot;

/// The first few items, and how many more there are.
fn listed(mut items: impl Iterator<Item = String>) -> String {
    let first = items.by_ref().take(4).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
