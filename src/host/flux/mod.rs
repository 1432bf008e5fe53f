//! Flux: one file is both the job manager's plugin and the job shell's.
//!
//! On the job manager's thread, `callbacks` folds each job's events into a `history`, and `reactor`
//! compares that with the engine's decision and makes the next of its `operations`; `steering` and `marks` keep
//! those few in a long queue. The runtime has a thread of its own. Nothing is remembered that the
//! eventlog and the records cannot give back, so the plugin can be reloaded at any moment.

mod callbacks;
mod client;
mod ffi;
mod history;
mod jobspec;
mod jobtap;
mod marks;
mod operations;

mod reactor;
mod resources;
mod shell;
mod steering;
mod stopwatch;
mod table;
mod tracked;
mod tracker;
mod waker;

use std::ffi::{CStr, c_int};
use std::io::Write;

pub use client::ask;

use crate::runtime::guard;
use table::{Program, flux_plugin_t};

/// Where the job manager answers queries.
const QUERY_TOPIC: &CStr = c"job-manager.warren.query";

/// # Safety
/// `plugin` is the live plugin that Flux is loading.
#[unsafe(no_mangle)]
unsafe extern "C" fn flux_plugin_init(plugin: *mut flux_plugin_t) -> c_int {
    let loaded = guard(|| match table::load()? {
        // SAFETY: the plugin is live, and belongs to the program that the table was filled from.
        Program::JobManager => unsafe { jobtap::install(plugin) }.map_err(|error| error.to_string()),
        Program::Client => Err("Warren is a plugin for the job manager and the job shell only".into()),
        // SAFETY: likewise.
        Program::Shell => unsafe { shell::install(plugin) }.map_err(|error| error.to_string()),
    });
    let Err(error) = loaded.unwrap_or_else(|bug| Err(bug.to_string())) else { return 0 };
    // With no table there is no way to Flux's own log.
    let _ = writeln!(std::io::stderr(), "warren: {error}");
    -1
}
