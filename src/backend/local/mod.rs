//! The back end that needs no rabbits: a small, strict DWS on this machine. See `docs/local.md`.
//!
//! An order changes a record in a database that any number of processes share (`backend/records`).
//! Whatever touches storage is left to a detached `worker`, so that it survives its host and never waits on it.

mod controller;
mod inspect;
mod layout;
mod lease;
mod mapping_file;
mod quiesce;
mod views;
mod worker;

use std::io;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

pub use layout::{by_node_directory, variables};
pub use quiesce::quiesce;
pub use views::FIRST_NODE;
pub use worker::work;

use self::controller::Controller;
use super::records::{self, Storage, View, Watcher, locked};
use super::{Backend, Fault, NotReady, Observation, Opening, Order};
use crate::lifecycle::Reply;

pub struct Local {
    controller: Arc<Controller>,
    view: Mutex<View>,
    watcher: io::Result<Watcher>,
}

impl Local {
    /// Workers are `$WARREN_COMMAND`, or else `warren` on `PATH`.
    pub fn open(opening: Opening) -> Self {
        let program = std::env::var_os("WARREN_COMMAND").unwrap_or_else(|| "warren".into());
        Self::open_with(opening, program.into())
    }

    /// With `program` as the `warren` command.
    pub fn open_with(opening: Opening, program: PathBuf) -> Self {
        let controller = Arc::new(Controller::new(opening, program));
        let watcher = Watcher::start(controller.layout.private(), Arc::clone(&controller).watch());
        Self { controller, view: Mutex::default(), watcher }
    }
}

impl Backend for Local {
    fn observe(&self) -> Result<Observation, NotReady> {
        let controller = &*self.controller;
        self.watcher.as_ref().map_err(|error| {
            NotReady::Unavailable(format!("a restart, since the local back end got no thread: {error}"))
        })?;
        // The watcher announces a new mapping by itself.
        controller.topology()?;
        let observed = records::observe(controller, &mut locked(&self.view));
        observed.inspect_err(|_| controller.observation_failed.store(true, Relaxed))
    }

    fn apply(&self, order: &Order) -> Result<Reply, Fault> {
        records::apply(&*self.controller, order)
    }

    fn problems(&self) -> Vec<String> {
        inspect::nearly_full(&self.controller.layout)
            .into_iter()
            .chain(self.controller.records().problems())
            .collect()
    }
}
