//! What runs on a compute node. It needs neither Kubernetes nor Warren's configuration.
//!
//! A kernel that misses a controller's "namespaces changed" event goes on showing the old devices.
//! `survey` gathers both views, `compare` finds where they differ, and `heal` rescans until they do
//! not. `flux` and `slurm` put that around a job.

mod compare;
mod eventlog;
pub mod flux;
mod heal;
mod identify;
mod mounts;
mod program;
pub mod slurm;
mod survey;

pub use compare::{Answer, Controller, Problem};
pub use heal::Healer;
pub use survey::Devices;

/// A line for the hook's log. A closed log is no reason to fail a job.
fn remark(text: impl std::fmt::Display) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "warren: {text}");
}
