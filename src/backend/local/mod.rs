//! The back end that needs no rabbits: a small, strict DWS on this machine. See `docs/local.md`.
//!
//! An order changes a record in a database that any number of processes share (`controller`, `transitions`).
//! Whatever touches storage is left to a detached `worker`, so that it survives its host and never waits on it.

mod controller;
mod copier;
mod copies;
mod inspect;
mod layout;
mod lease;
mod mapping_file;
mod quiesce;
mod record;
mod slices;
mod store;
mod transitions;
mod view;
mod watcher;
mod worker;

use std::io;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

pub use copier::copy_as_user;
pub use layout::{FIRST_NODE, variables};
pub use quiesce::quiesce;
pub use slices::backing;
pub use worker::work;

use self::controller::{Controller, locked};
use self::view::View;
use self::watcher::Watcher;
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
        let watcher = Watcher::start(Arc::clone(&controller));
        Self { controller, view: Mutex::default(), watcher }
    }
}

impl Backend for Local {
    fn observe(&self) -> Result<Observation, NotReady> {
        let controller = &*self.controller;
        self.watcher.as_ref().map_err(|error| {
            NotReady::Unavailable(format!("a restart, since the local back end got no thread: {error}"))
        })?;
        let topology = locked(&controller.mapping).topology();
        let topology = topology.map_err(|error| NotReady::Unavailable(error.to_string()))?;
        controller.read(|tables| locked(&self.view).catch_up(tables, &controller.opening, topology)).map_err(
            |error| {
                controller.observation_failed.store(true, Relaxed);
                NotReady::Unavailable(format!("the local back end's state ({error})"))
            },
        )
    }

    fn apply(&self, order: &Order) -> Result<Reply, Fault> {
        let controller = &*self.controller;
        match order {
            Order::Workflow(name, action) => return controller.act(name, action),
            Order::Disable(rabbit, reason) => {
                controller.write(|tables| tables.set_disabled(rabbit, reason.as_deref()))?
            }
            Order::MarkAbsent(nodes) => controller.write(|tables| {
                nodes.iter().try_for_each(|(node, absent)| tables.set_absent(node, *absent))
            })?,
        }
        Ok(Reply::Done)
    }

    fn problems(&self) -> Vec<String> {
        let volumes = self.controller.read(|tables| tables.volumes()).unwrap_or_default();
        inspect::problems(&self.controller.layout, &volumes)
    }
}
