//! Flux: one file is both the job manager's `plugin` and the job `shell`'s.
//!
//! On the job manager's thread, `callbacks` folds each job's events into a `history`, and `reactor` compares
//! that with the engine's decision and makes the next of its `operations`; `constraints` and `marks` keep those
//! few in a long queue. The runtime has a thread of its own. Nothing is remembered that the eventlog and the
//! records cannot give back, so the plugin can be reloaded at any moment.

mod attributes;
mod callbacks;
mod client;
mod constraints;
mod ffi;
mod history;
mod jobspec;
mod jobtap;
mod latency;
mod marks;
mod operations;
mod plugin;
mod reactor;
mod resources;
mod scheduling;
mod shell;
mod table;
mod tracked;
mod tracker;
mod waker;

use std::ffi::c_int;
use std::io::{self, Write};

#[cfg(feature = "internals")]
pub use {attributes::AttributeError, client::ClientError, shell::ShellError};

pub use client::ask;
use table::{Program, flux_plugin_t};

use crate::runtime::guard;

/// # Safety
/// `plugin` is the live plugin that Flux is loading.
#[unsafe(no_mangle)]
unsafe extern "C" fn flux_plugin_init(plugin: *mut flux_plugin_t) -> c_int {
    let loaded = guard(|| match table::load() {
        // SAFETY: the plugin is live, and belongs to the program that the table was filled from.
        Program::JobManager => unsafe { plugin::install(plugin) },
        Program::Shell => {
            table::check().map_err(io::Error::other)?;
            // SAFETY: likewise.
            unsafe { shell::install(plugin) }
        }
        Program::Client => {
            Err(io::Error::other("Warren is a plugin for the job manager and the job shell only"))
        }
    });
    let Err(error) = loaded.unwrap_or_else(|bug| Err(io::Error::other(bug))) else { return 0 };
    // There may be no way to Flux's own log.
    let _ = writeln!(io::stderr(), "warren: {error}");
    -1
}
