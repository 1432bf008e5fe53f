//! Who may run where and when, with a reason for each no. Pure.
//!
//! [`plan`] is the whole decision for a queue. [`Outlook`] runs the part of it that says "never",
//! quickly enough for submission.

mod applicant;
mod demand;
mod layout;
mod ledger;
mod line;
mod outlook;
mod pick;
mod plan;
mod policy;
mod registry;
mod terrain;

pub use applicant::{Applicant, Ask, Memory, Pick, Readiness, Seniority, Standing, Tenure, Verdict};
pub use demand::estimate;
pub use ledger::Ledger;
pub use outlook::Outlook;
pub use pick::Exclusion;
pub use plan::{Decision, Plan, World, explain, plan};
pub use policy::Policy;
pub use registry::Registry;
pub use terrain::Terrain;
