//! Where storage is made. Back ends translate; they decide nothing.

pub mod dws;
pub mod local;

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::config::{BackendKind, Config};
use crate::lifecycle::{Action, Reply, Workflow};
use crate::model::{Machine, NodeName, RabbitName, Scheduler, WorkflowName};

pub trait Backend: Send + Sync {
    /// What has changed since the last successful call; the first gives everything in scope. It never
    /// waits on a network or a device, and it reflects every [`Self::apply`] that has returned.
    fn observe(&self) -> Result<Observation, NotReady>;

    /// Asks for a change and returns once the request is durable, not once the work is done. It may
    /// block for a bounded time, and is called from several threads, but for one workflow at a time.
    fn apply(&self, order: &Order) -> Result<Reply, Fault>;

    /// What `warren doctor` should say that [`Self::observe`] does not. It may block briefly.
    fn problems(&self) -> Vec<String> {
        Vec::new()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Observation {
    /// `None` only under [`Scope::Workflow`]. An unchanged part keeps its `Arc`.
    pub machine: Option<Machine>,
    /// This site's workflows that changed, with `None` for one that is gone.
    pub workflows: Vec<(WorkflowName, Option<Workflow>)>,
}

/// Why a back end has no current view.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NotReady {
    /// Its first look is under way, and will end in a wake-up once it is done or has stalled.
    Starting,
    /// It keeps trying by itself. The text completes "waiting for ...".
    Unavailable(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Order {
    Workflow(WorkflowName, Action),
    /// Close a rabbit to new jobs for a reason, or with `None` open it again.
    Disable(RabbitName, Option<String>),
    /// Say which nodes are (`true`) or are no longer (`false`) beyond reach, so that no unmount waits for them.
    MarkAbsent(BTreeMap<NodeName, bool>),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// Worth trying again.
    #[error("{0}")]
    Transient(String),
    /// The same order will always be refused.
    #[error("{0}")]
    Refused(String),
}

impl Fault {
    /// What every back end answers to an order that needs a workflow which is not there. It is transient
    /// because the next observation says so too, and the lifecycle decides what follows from that.
    pub fn no_workflow(name: &str) -> Self {
        Self::Transient(format!("the workflow {name} is gone"))
    }
}

/// How much a process needs to see. A Slurm hook follows one job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scope {
    Everything,
    WorkflowAndMachine(WorkflowName),
    Workflow(WorkflowName),
}

/// Called, from any thread, when [`Backend::observe`] has something new.
pub type Wake = Arc<dyn Fn() + Send + Sync>;

/// What every back end is opened with. Opening cannot fail: what is missing shows as [`NotReady`].
#[derive(Clone)]
pub struct Opening {
    pub config: Arc<Config>,
    pub scheduler: Scheduler,
    /// Marks this installation's workflows, so that two that share a cluster leave each other alone.
    /// Hexadecimal, and the same for as long as `state_dir` lives.
    pub site: String,
    pub scope: Scope,
    pub wake: Wake,
}

pub fn open(opening: Opening) -> Arc<dyn Backend> {
    match opening.config.backend {
        BackendKind::Dws => Arc::new(dws::Dws::open(opening)),
        BackendKind::Local => Arc::new(local::Local::open(opening)),
    }
}

/// The machine as DWS shows it now, for a command that needs nothing more. The error completes "waiting for ...".
pub fn first_look(config: Config) -> Result<Machine, String> {
    let (sender, wakes) = std::sync::mpsc::channel();
    let backend = dws::Dws::open(Opening {
        config: Arc::new(config),
        scheduler: Scheduler::Flux,
        site: "0".into(),
        scope: Scope::WorkflowAndMachine("none".into()),
        wake: Arc::new(move || _ = sender.send(())),
    });
    loop {
        match backend.observe() {
            Ok(observation) => return Ok(observation.machine.unwrap_or_default()),
            Err(NotReady::Unavailable(reason)) => return Err(reason),
            Err(NotReady::Starting) => _ = wakes.recv(),
        }
    }
}
