//! What the database holds, as JSON. Every later release must read these: add fields with defaults only.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::csi::{Handle, Wanted};
use crate::directive::{Command, Directive, Symbols};
use crate::lifecycle::{Listing, Progress, State, Status, Trouble, Usage};
use crate::model::{
    Bytes, FsType, NodeName, OutputFile, Owner, PoolName, RabbitName, Scheduler, Share, VolumeName,
    VolumeState, WorkflowName,
};
use crate::slice;

/// The name of a lustre volume's only slice.
const SHARED_SLICE: &str = "lustre";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkflowRecord {
    pub name: WorkflowName,
    pub scheduler: Scheduler,
    pub namespace: String,
    pub job: String,
    pub owner: Owner,
    pub directives: Vec<Directive>,
    /// Kept here because workers read no configuration.
    pub global_roots: Option<Vec<PathBuf>>,
    /// The job's nodes, in the order that they were granted.
    #[serde(rename = "seats")]
    pub nodes: Vec<JobNode>,
    pub state: State,
    pub deleting: bool,
    pub forced: bool,
    pub outcome: Outcome,
    pub progress: Option<Progress>,
    /// How many workers have been started for this state.
    pub starts: u32,
    /// Data was lost on one of its volumes while it used it. Fails PostRun until that is retried.
    #[serde(default)]
    pub write_error: Option<String>,
    /// How often a failed state has been tried again.
    #[serde(default)]
    pub retries: u32,
    /// The nodes that the job has gone on without. They may still hold something of it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dropped: Vec<JobNode>,
    /// On the nodes back end: those that have failed this state, or have yet to finish it.
    #[serde(default)]
    pub unfinished: Unfinished,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub symbols: Option<Box<Symbols>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<Box<OutputFile>>,
    /// The directory that takes the place of each copy-out's global destination.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub redirect: Option<String>,
    /// It was given no nodes and mounts nothing, so `nodes` only says where its copies are made.
    #[serde(default)]
    pub is_visit: bool,
    /// By the position of each volume's directive.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub usage: BTreeMap<usize, Usage>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub listing: Option<Listing>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unfinished {
    pub nodes: BTreeSet<NodeName>,
    /// Whether they are mounting or unmounting, and not just working on their disks.
    pub is_about_mounts: bool,
}

impl WorkflowRecord {
    pub fn commands(&self) -> impl Iterator<Item = (usize, &Command)> {
        self.directives.iter().map(Directive::command).enumerate()
    }

    /// Whether a worker should be running.
    pub fn is_pending(&self) -> bool {
        matches!(self.outcome, Outcome::Working(_) | Outcome::Troubled(_))
    }

    /// Whether all that is left is to give everything back.
    pub fn is_ending(&self) -> bool {
        self.deleting || self.state == State::Teardown
    }

    /// What the directive at a position calls the volume that it uses.
    pub fn volume_name(&self, directive: usize) -> Option<&VolumeName> {
        match self.directives.get(directive)?.command() {
            Command::JobDw { name, .. } | Command::PersistentDw { name } | Command::Kept { name, .. } => {
                Some(name)
            }
            _ => None,
        }
    }

    pub fn only_reads(&self, directive: usize) -> bool {
        self.directives.get(directive).is_some_and(Directive::is_read_only)
    }

    /// The position of the directive that makes `volume`.
    pub fn maker_of(&self, volume: &VolumeRecord, uses: &[Use]) -> Option<usize> {
        let creates = |(_, command): (usize, &Command)| matches!(command, Command::CreatePersistent { .. });
        let used = uses.iter().find(|used| used.volume.id == volume.id);
        used.map(|used| used.directive).or_else(|| self.commands().position(creates))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobNode {
    #[serde(rename = "node")]
    pub name: NodeName,
    /// `None` for a node that is wired to no rabbit.
    pub rabbit: Option<RabbitName>,
    /// The node's place among the job's nodes on that rabbit, in wiring order.
    pub index: u32,
}

impl JobNode {
    /// The name of its slice, in any volume that has slices.
    pub fn slice(&self) -> Option<String> {
        Some(format!("{}-{}", self.rabbit.as_ref()?, self.index))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Working(String),
    Ready,
    Troubled(String),
    Failed { directive: Option<usize>, message: String },
}

impl From<Outcome> for Status {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Working(reason) => Self::Working(reason),
            Outcome::Ready => Self::Ready,
            Outcome::Troubled(message) => Self::Troubled(Trouble { directive: None, message }),
            Outcome::Failed { directive, message } => Self::Failed(Trouble { directive, message }),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeRecord {
    /// Random, so that no volume ever finds the files of an earlier one.
    pub id: String,
    pub namespace: String,
    /// `None` for a job's own storage.
    pub name: Option<VolumeName>,
    /// The workflow whose end removes it. `None` once a persistent volume stands alone, or an orphan does.
    pub workflow: Option<WorkflowName>,
    pub kind: FsType,
    pub owner: Owner,
    pub state: VolumeState,
    /// Of each allocation.
    pub bytes: Bytes,
    /// Allocations on each rabbit. Empty until Setup.
    pub counts: BTreeMap<RabbitName, u32>,
    /// Set for good once data written to it has been lost.
    #[serde(default)]
    pub damaged: bool,
    /// From Setup on, on the nodes back end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<PoolName>,
    /// Set before a CSI driver is first asked for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub csi: Option<CsiVolume>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub shares: BTreeSet<Share>,
    #[serde(default)]
    pub has_grown: bool,
    /// How much each slice of a persistent volume held when it was last used.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub used: BTreeMap<String, Bytes>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CsiVolume {
    pub wanted: Wanted,
    /// The node whose driver is asked.
    pub creator: NodeName,
    /// `None` until it has answered.
    pub handle: Option<Handle>,
}

impl VolumeRecord {
    pub fn handle(&self) -> Option<&Handle> {
        self.csi.as_ref()?.handle.as_ref()
    }

    pub fn total(&self) -> Bytes {
        self.counts.values().map(|count| self.bytes * u64::from(*count)).sum()
    }

    /// So much of it as these slices are.
    pub fn part(&self, slices: Vec<String>) -> slice::Volume {
        let bytes = if self.kind.is_sliced() { self.bytes } else { self.total() };
        slice::Volume {
            id: self.id.clone(),
            name: self.name.clone(),
            kind: self.kind,
            owner: self.owner,
            bytes,
            has_grown: self.has_grown,
            slices,
        }
    }

    /// As a message names it.
    pub fn title(&self) -> String {
        self.name.as_ref().map_or("the job's storage".into(), |name| format!("persistent volume {name}"))
    }

    pub fn slices(&self) -> Vec<String> {
        let mut slices: Vec<_> = self.counts.keys().flat_map(|rabbit| self.slices_on(rabbit)).collect();
        slices.dedup();
        slices
    }

    pub fn slices_on(&self, rabbit: &RabbitName) -> impl Iterator<Item = String> {
        (0..).map_while(move |index| self.slice_at(rabbit, index))
    }

    /// The slice that a node sees, if there is one for it.
    pub fn slice_for(&self, node: &JobNode) -> Option<String> {
        if self.kind.is_sliced() {
            self.slice_at(node.rabbit.as_ref()?, node.index)
        } else {
            Some(SHARED_SLICE.into())
        }
    }

    fn slice_at(&self, rabbit: &RabbitName, index: u32) -> Option<String> {
        let name = || if self.kind.is_sliced() { format!("{rabbit}-{index}") } else { SHARED_SLICE.into() };
        (index < *self.counts.get(rabbit)?).then(name)
    }
}

/// A volume that a workflow mounts, from Setup until the end of Teardown.
#[derive(Clone, Debug)]
pub struct Use {
    pub directive: usize,
    pub volume: VolumeRecord,
}
