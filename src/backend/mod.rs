//! Where storage is made. Back ends translate; they decide nothing.

pub mod dws;
pub mod local;
pub mod nodes;
mod open;
mod records;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use open::{first_look, foreseen_variables, open};

use crate::config::Config;
use crate::lifecycle::{Action, Proposal, Reply, Workflow};
use crate::model::{
    Bytes, Cluster, Machine, NodeName, Party, RabbitName, Scheduler, Share, VolumeName, WorkflowName,
};
use crate::sys::accounts::LookupError;

pub trait Backend: Send + Sync {
    /// What has changed since the last successful call; the first gives everything. It never
    /// waits on a network or a device, and it reflects every [`Self::apply`] that has returned.
    fn observe(&self) -> Result<Observation, NotReady>;

    /// Asks for a change and returns once the request is durable, not once the work is done. It may
    /// block for a bounded time, and is called from several threads, but for one workflow at a time.
    fn apply(&self, order: &Order) -> Result<Reply, Fault>;

    /// Told the scheduler's nodes after opening, and whenever they change. It never waits.
    fn set_cluster(&self, _cluster: &Cluster) {}

    /// What `warren doctor` should say that [`Self::observe`] does not. It may block briefly.
    fn problems(&self) -> Vec<String> {
        Vec::new()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Observation {
    /// `None` if it is unchanged. An unchanged part keeps its `Arc`.
    pub machine: Option<Machine>,
    /// This site's workflows that changed, with `None` for one that is gone.
    pub workflows: Vec<(WorkflowName, Option<Workflow>)>,
}

/// Why a back end has no current view. Each completes "waiting for ...".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotReady {
    /// Its first listing is under way, and will end in a wake-up once it is done or has stalled.
    #[error("the storage system")]
    Starting,
    /// It keeps trying by itself.
    #[error("{0}")]
    Unavailable(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Order {
    Workflow(WorkflowName, Action),
    /// Close a rabbit to new jobs for a reason, or with `None` open it again.
    Disable(RabbitName, Option<String>),
    /// Say which nodes are (`true`) or are no longer (`false`) beyond reach, so that no unmount waits for them.
    MarkAbsent(BTreeMap<NodeName, bool>),
    /// Take this rabbit's slices out of every persistent volume, and delete them if it ever returns.
    GiveUp(RabbitName),
    Volume(VolumeName, VolumeChange),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VolumeChange {
    /// It replaces any share with the same party.
    Share(Share),
    /// `None` is everyone.
    Unshare(Option<Party>),
    /// To this size of each allocation.
    Grow(Bytes),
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

impl From<LookupError> for Fault {
    fn from(error: LookupError) -> Self {
        Self::Transient(error.to_string())
    }
}

/// Holds a job's paths to the site's rules, now that it is known what their symbols stand for.
fn check_symbols(proposal: &Proposal, config: &Config, reaches_a_shell: bool) -> Result<(), Fault> {
    let Some(symbols) = &proposal.symbols else { return Ok(()) };
    let roots = config
        .global_roots
        .as_ref()
        .map(|roots| Vec::from_iter(roots.iter().map(|root| root.display().to_string())));
    let check = |directive| symbols.check(directive, roots.as_deref(), reaches_a_shell);
    proposal.directives.iter().try_for_each(check).map_err(|error| Fault::Refused(error.to_string()))
}

impl Fault {
    /// The answer to [`Order::GiveUp`] of every back end but one.
    pub fn cannot_give_up() -> Self {
        Self::Refused(
            "only the nodes back end can give slices up; `warren destroy` removes a whole volume".into(),
        )
    }

    /// What every back end answers to an order that needs a workflow which is not there. It is transient
    /// because the next observation says so too, and the lifecycle decides what follows from that.
    pub fn no_workflow(name: &str) -> Self {
        Self::Transient(format!("the workflow {name} is gone"))
    }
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
    pub wake: Wake,
}
