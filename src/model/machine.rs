//! The storage side of the machine, as a back end sees it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    Allocation, Bytes, Clients, FsType, Health, NodeName, Pool, RabbitName, Segments, VolumeDetails,
    VolumeName, hostlist,
};

/// The parts are shared so that one can change without copying or comparing the others.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Machine {
    pub topology: Arc<Topology>,
    /// The persistent volumes of the configured namespace, whoever made them.
    pub volumes: Arc<BTreeMap<VolumeName, Volume>>,
    /// Every byte in use on a rabbit, once: job, persistent, system and leaked.
    pub allocations: Arc<Vec<Allocation>>,
    /// The nodes that the back end has been told not to wait for.
    pub absent: BTreeSet<NodeName>,
    pub abilities: Abilities,
}

/// What a back end can do.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Abilities {
    pub containers: bool,
    /// Set when the back end lacks the privilege to serve anyone else.
    pub only_user: Option<u32>,
    /// Smaller allocations are rounded up to this.
    pub smallest_allocation: Bytes,
    /// Empty on a back end that has none.
    #[serde(default)]
    pub pools: Vec<Pool>,
    /// Set when a volume cannot have the same path on every node.
    #[serde(default)]
    pub paths_differ: bool,
    /// Set when a copy takes in every slice of a persistent volume, and not only the job's own.
    #[serde(default)]
    pub copies_every_slice: bool,
    #[serde(default)]
    pub readers: Readers,
}

/// What becomes of `access=ro`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Readers {
    /// They run at once, and cannot write.
    #[default]
    Enforced,
    /// They run at once, and are trusted not to write.
    Trusted,
    /// So, but only on lustre. On NNF, one job's teardown cuts another off from the same slice.
    TrustedOnLustre,
}

/// The rabbits in name order, and the nodes wired to each.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Rabbit>", into = "Vec<Rabbit>")]
pub struct Topology {
    rabbits: Vec<Rabbit>,
    by_name: HashMap<RabbitName, usize>,
    by_node: HashMap<NodeName, usize>,
    /// The nodes that have no rabbit and can mount lustre. With `None`, every node can.
    external: Option<BTreeSet<NodeName>>,
}

impl From<Vec<Rabbit>> for Topology {
    fn from(mut rabbits: Vec<Rabbit>) -> Self {
        rabbits.sort_by(|a, b| hostlist::name_order(&a.name, &b.name));
        let numbered = || rabbits.iter().enumerate();
        let by_name = numbered().map(|(position, rabbit)| (rabbit.name.clone(), position)).collect();
        let by_node = numbered()
            .flat_map(|(position, rabbit)| rabbit.nodes.iter().map(move |node| (node.clone(), position)))
            .collect();
        Self { rabbits, by_name, by_node, external: None }
    }
}

impl From<Topology> for Vec<Rabbit> {
    fn from(topology: Topology) -> Self {
        topology.rabbits
    }
}

impl Topology {
    pub fn with_external_nodes(self, nodes: BTreeSet<NodeName>) -> Self {
        Self { external: Some(nodes), ..self }
    }

    /// The same in all but its rabbits.
    pub fn with_rabbits(&self, rabbits: Vec<Rabbit>) -> Self {
        Self { external: self.external.clone(), ..rabbits.into() }
    }

    /// Whether the back end can mount anything on `node`.
    pub fn serves(&self, node: &str) -> bool {
        self.by_node.contains_key(node) || self.external.as_ref().is_none_or(|nodes| nodes.contains(node))
    }

    pub fn rabbits(&self) -> &[Rabbit] {
        &self.rabbits
    }

    /// A rabbit's place in [`Self::rabbits`].
    pub fn position(&self, rabbit: &str) -> Option<usize> {
        self.by_name.get(rabbit).copied()
    }

    /// The place in [`Self::rabbits`] of the rabbit that `node` is wired to.
    pub fn position_for(&self, node: &str) -> Option<usize> {
        self.by_node.get(node).copied()
    }

    pub fn rabbit_for(&self, node: &str) -> Option<&Rabbit> {
        self.rabbits.get(self.position_for(node)?)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rabbit {
    pub name: RabbitName,
    /// In wiring order, which is the order in which a job's nodes are given slices.
    pub nodes: Vec<NodeName>,
    /// Those of `nodes` that have lost their link.
    pub unlinked: BTreeSet<NodeName>,
    /// Total, not free. Zero until the rabbit has reported it.
    pub capacity: Bytes,
    pub health: Health,
    /// As `key=value`.
    pub labels: BTreeSet<String>,
    /// Set for a CSI pool, which has no `nodes` of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clients: Option<Clients>,
}

/// A persistent volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    /// Differs between two volumes that had the same name.
    pub identity: String,
    pub kind: FsType,
    pub owner: u32,
    /// Whether users other than the owner may use it.
    pub shared: bool,
    pub state: VolumeState,
    /// Slices on each rabbit; for lustre, targets.
    pub slices: BTreeMap<RabbitName, u32>,
    /// Over all slices.
    pub bytes: Bytes,
    /// Workflows of other tools that have it attached.
    pub outside_users: Vec<String>,
    /// Where a CSI pool's volume can be reached from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub places: Vec<Segments>,
    #[serde(default)]
    pub details: VolumeDetails,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum VolumeState {
    Creating,
    Active,
    Degraded,
    /// It can be used, but some of what was written to it is lost.
    Damaged,
    Destroying,
}
