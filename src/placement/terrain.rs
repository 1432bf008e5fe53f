//! The scheduler's nodes joined to the rabbits that they are wired to.

use std::sync::Arc;

use crate::model::{Cluster, NodeSet, NodeState, Rabbit, Topology};

/// Nodes fall into groups: one for each rabbit, in the topology's order, and a last for nodes that have none.
#[derive(Debug)]
pub struct Terrain {
    pub topology: Arc<Topology>,
    pub cluster: Arc<Cluster>,
    pub(super) groups: Vec<NodeSet>,
    group_of: Vec<usize>,
    pub excluded: NodeSet,
    pub down: NodeSet,
    pub drained: NodeSet,
    pub unlinked: NodeSet,
    pub(super) most_cores: u32,
}

impl Terrain {
    pub fn new(topology: Arc<Topology>, cluster: Arc<Cluster>) -> Self {
        let rabbitless = topology.rabbits().len();
        let nodes = cluster.nodes();
        let group_of: Vec<_> =
            nodes.iter().map(|node| topology.position_for(&node.name).unwrap_or(rabbitless)).collect();
        let mut groups = vec![NodeSet::default(); rabbitless + 1];
        for (node, &group) in group_of.iter().enumerate() {
            groups[group].insert(node);
        }
        let unlinked = topology.rabbits().iter().flat_map(|rabbit| &rabbit.unlinked);
        Self {
            groups,
            group_of,
            excluded: cluster.those(|node| node.state == NodeState::Excluded),
            down: cluster.those(|node| node.state == NodeState::Down),
            drained: cluster.those(|node| matches!(node.state, NodeState::Drained(_))),
            unlinked: unlinked.filter_map(|node| cluster.position(node)).collect(),
            most_cores: nodes.iter().map(|node| node.cores).max().unwrap_or(1),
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

    pub(super) fn group_of(&self, node: usize) -> usize {
        self.group_of.get(node).copied().unwrap_or(self.rabbitless())
    }

    /// How many of `nodes` are in each group.
    pub(super) fn tally(&self, nodes: &NodeSet) -> Vec<u32> {
        let mut counts = vec![0; self.groups.len()];
        for node in nodes.iter() {
            counts[self.group_of(node)] += 1;
        }
        counts
    }

    /// The nodes of the rabbits that `wanted` accepts, by position.
    pub(super) fn nodes_on(&self, wanted: impl Fn(usize) -> bool) -> NodeSet {
        (0..self.rabbitless())
            .filter(|&rabbit| wanted(rabbit))
            .flat_map(|rabbit| self.groups[rabbit].iter())
            .collect()
    }
}
