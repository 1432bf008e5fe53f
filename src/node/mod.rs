//! What runs on a compute node. It needs no Kubernetes, and only `setup` reads Warren's configuration.
//!
//! A kernel that misses a controller's "namespaces changed" event goes on showing the old devices.
//! `devices` gathers both views, `compare` finds where they differ, and `heal` rescans until they do
//! not. `flux` and `slurm` put that around a job.

mod compare;
mod devices;
mod eventlog;
pub mod flux;
mod heal;
mod identify;
mod mounts;
mod program;
pub mod setup;
pub mod slurm;

pub use compare::{Answer, Controller, Problem};
pub use devices::Devices;
pub use heal::Healer;
pub use program::start_unit;

/// A line for the hook's log. A closed log is no reason to fail a job.
pub fn log_line(text: impl std::fmt::Display) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "warren: {text}");
}
