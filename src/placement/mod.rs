//! Who may run where and when, with a reason for each no. Pure.
//!
//! [`plan`] is the whole decision for a queue. [`Outlook`] runs the part of it that says "never",
//! quickly enough for submission. `docs/placement.md` gives the rules.
//!
//! - When: `registry` says what a volume's name means, and `line` whose turn it is.
//! - Where: a job's `demand` meets the `terrain` as a `wish`, whose `sieve` leaves the nodes that it may
//!   have. `pick` chooses among them, with `selection`, or `shortfall` says why it cannot. `picker` does
//!   so for one job after another, and `grant` checks what the scheduler made of it.
//! - Space: the `ledger` counts it, and `layout` shares it out.

mod applicant;
mod demand;
mod grant;
mod layout;
mod ledger;
mod line;
mod outlook;
mod pick;
mod picker;
mod plan;
mod policy;
mod registry;
mod selection;
mod shortfall;
mod sieve;
mod terrain;
mod wish;

pub use applicant::{Applicant, Ask, Memory, Pick, Readiness, Seniority, Standing, Tenure, Verdict};
pub use demand::estimate;
pub use ledger::Ledger;
pub use outlook::Outlook;
pub use picker::Footing;
#[cfg(feature = "internals")]
pub use plan::Plan;
pub use plan::{Decision, World, explain, plan};
pub use policy::Policy;
pub use registry::Registry;
pub use sieve::Exclusion;
pub use terrain::Terrain;

/// The first few items, and how many more there are.
fn listed(mut items: impl Iterator<Item = String>) -> String {
    let first = items.by_ref().take(4).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
