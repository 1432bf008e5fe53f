//! Choosing the back end that the configuration names.

use std::sync::{Arc, mpsc};

use super::{Backend, NotReady, Opening, dws, local, nodes, records};
use crate::agent;
use crate::config::{BackendKind, Config};
use crate::directive::Directive;
use crate::lifecycle::Variables;
use crate::model::{Machine, Scheduler, WorkflowName};

pub fn open(opening: Opening) -> Arc<dyn Backend> {
    match opening.config.backend {
        BackendKind::Dws => Arc::new(dws::Dws::open(opening)),
        BackendKind::Local => Arc::new(local::Local::open(opening)),
        BackendKind::Nodes => Arc::new(nodes::Nodes::open(opening)),
    }
}

/// A job's variables, on a back end where they are known before it has a workflow.
pub fn foreseen_variables(
    config: &Config,
    workflow: &WorkflowName,
    directives: &[Directive],
) -> Option<Variables> {
    match config.backend {
        BackendKind::Dws => None,
        BackendKind::Local => Some(local::variables(config, workflow, directives)),
        BackendKind::Nodes => {
            Some(records::variables(&config.namespace, workflow, directives, |at| agent::view(workflow, at)))
        }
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
