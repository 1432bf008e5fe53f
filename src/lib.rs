//! Warren gives batch jobs the storage that their `#DW` lines ask for, on nodes that can reach it.
//!
//! The stable interfaces are the C ABI in `include/warren.h`, the Lua scripts and the `warren`
//! command. `docs/architecture.md` maps the modules.

#![deny(unsafe_code)]

mod agent;
mod backend;
mod cli;
mod config;
mod copy;
mod csi;
mod directive;
mod engine;
#[allow(unsafe_code)]
mod host;
mod lifecycle;
mod model;
mod node;
mod placement;
mod runtime;
mod sandbox;
mod slice;
#[allow(unsafe_code)]
mod sys;

#[doc(hidden)]
pub use cli::main;

/// The modules, for this repository's tests, benchmarks and fuzz targets. Any release may change them.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    macro_rules! expose {
        ($($module:ident),*) => { $(pub mod $module { pub use crate::$module::*; })* };
    }
    expose!(agent, backend, config, copy, csi, directive, engine, lifecycle, model, placement, runtime);
    pub use crate::cli::Finding;
    pub use crate::host::slurm::SnapshotFile;
    pub use crate::host::{flux, launch, slurm};
    pub use crate::sys::loop_device::detach_images;
}
