//! Choosing the back end that the configuration names.

use std::sync::{Arc, mpsc};

use super::{Backend, NotReady, Opening, dws, local};
use crate::config::{BackendKind, Config};
use crate::model::{Machine, Scheduler};

pub fn open(opening: Opening) -> Arc<dyn Backend> {
    match opening.config.backend {
        BackendKind::Dws => Arc::new(dws::Dws::open(opening)),
        BackendKind::Local => Arc::new(local::Local::open(opening)),
    }
}

/// The machine as DWS shows it now, for a command that needs nothing more.
pub fn first_look(config: Config) -> Result<Machine, NotReady> {
    let (sender, wakes) = mpsc::channel();
    let wake = Arc::new(move || _ = sender.send(()));
    let backend =
        dws::Dws::open(Opening { config: config.into(), scheduler: Scheduler::Flux, site: "0".into(), wake });
    loop {
        match backend.observe() {
            Err(NotReady::Starting) => _ = wakes.recv(),
            observed => return Ok(observed?.machine.unwrap_or_default()),
        }
    }
}
