//! The scheduler's nodes joined to the rabbits that they are wired to.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::clients::ClientMap;
use crate::model::{Cluster, NodeSet, NodeState, Rabbit, RabbitName, Topology};

/// How many of a job's nodes are in each group that has any.
pub(super) type Shares = BTreeMap<usize, u32>;

/// Nodes fall into groups: one for each rabbit, in the topology's order, and a last for nodes that have none.
#[derive(Debug)]
pub struct NodeMap {
    pub topology: Arc<Topology>,
    pub cluster: Arc<Cluster>,
    pub(super) groups: Vec<NodeSet>,
    group_of: Vec<usize>,
    pub(super) largest_group: u32,
    pub excluded: NodeSet,
    pub down: NodeSet,
    pub drained: NodeSet,
    pub unlinked: NodeSet,
    /// Those on which the back end can mount nothing.
    pub(super) unserved: NodeSet,
    /// By the name of a CSI pool.
    pub(super) clients: BTreeMap<RabbitName, ClientMap>,
    /// The nodes that have each number of cores and GPUs.
    pub(super) node_types: BTreeMap<(u32, u32), NodeSet>,
}

impl NodeMap {
    pub fn new(topology: Arc<Topology>, cluster: Arc<Cluster>) -> Self {
        let rabbitless = topology.rabbits().len();
        let nodes = cluster.nodes();
        let group_of: Vec<_> =
            nodes.iter().map(|node| topology.position_for(&node.name).unwrap_or(rabbitless)).collect();
        let mut groups = vec![NodeSet::default(); rabbitless + 1];
        let mut node_types = BTreeMap::<_, NodeSet>::new();
        for (position, node) in nodes.iter().enumerate() {
            groups[group_of[position]].insert(position);
            node_types.entry((node.cores, node.gpus)).or_default().insert(position);
        }
        let unlinked = topology.rabbits().iter().flat_map(|rabbit| &rabbit.unlinked);
        let clients = |Rabbit { name, clients, .. }: &Rabbit| {
            Some((name.clone(), ClientMap::new((**name).into(), clients.as_ref()?, &cluster)))
        };
        Self {
            clients: topology.rabbits().iter().filter_map(clients).collect(),
            largest_group: groups.iter().map(|group| group.len() as u32).max().unwrap_or(0),
            groups,
            group_of,
            excluded: cluster.those(|node| node.state == NodeState::Excluded),
            down: cluster.those(|node| node.state == NodeState::Down),
            drained: cluster.those(|node| matches!(node.state, NodeState::Drained(_))),
            unlinked: unlinked.filter_map(|node| cluster.position(node)).collect(),
            unserved: cluster.those(|node| !topology.serves(&node.name)),
            node_types,
            topology,
            cluster,
        }
    }

    pub(super) fn rabbits(&self) -> &[Rabbit] {
        self.topology.rabbits()
    }

    /// The group of nodes that have no rabbit.
    pub(super) fn rabbitless(&self) -> usize {
        self.rabbits().len()
    }

    pub(super) fn most_cores(&self) -> u32 {
        self.node_types.last_key_value().map_or(1, |(&(cores, _), _)| cores)
    }

    pub(super) fn tally(&self, nodes: &NodeSet) -> Shares {
        let mut shares = Shares::new();
        for node in nodes.iter() {
            *shares.entry(self.group_of[node]).or_default() += 1;
        }
        shares
    }

    pub(super) fn nodes_of(&self, groups: impl Iterator<Item = usize>) -> NodeSet {
        groups.flat_map(|group| self.groups[group].iter()).collect()
    }

    /// The nodes of the rabbits that `wanted` accepts, by position.
    pub(super) fn nodes_on(&self, wanted: impl Fn(usize) -> bool) -> NodeSet {
        self.nodes_of((0..self.rabbitless()).filter(|&rabbit| wanted(rabbit)))
    }
}
