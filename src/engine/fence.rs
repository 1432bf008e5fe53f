//! Taking faulty nodes out of service, and telling the back end which nodes not to wait for.

use std::collections::BTreeMap;

use super::{Engine, NodeOrder};
use crate::backend::Order;
use crate::model::{Cluster, NodeName, NodeState};

/// flux-coral2's words, which site tools look for.
const UNMOUNT_FAILED: &str = "failed to unmount rabbit";
const LINK_LOST: &str = "rabbit lost PCIe connection";

fn state<'a>(cluster: &'a Cluster, node: &str) -> Option<&'a NodeState> {
    Some(&cluster.nodes()[cluster.position(node)?].state)
}

impl Engine {
    /// Lets a job release its nodes once those that would not unmount can go to no other.
    pub(super) fn confirm_drains(&mut self) {
        let Some(cluster) = &self.cluster else { return };
        let is_closed = |node: &NodeName| state(cluster, node) != Some(&NodeState::Up);
        let fencing = self.jobs.fencing().filter(|(_, nodes)| nodes.iter().all(is_closed));
        for id in fencing.map(|(id, _)| id).collect::<Vec<_>>() {
            self.jobs.edit(id, |job| job.undrained = None);
        }
    }

    pub(super) fn node_orders(&self) -> Vec<NodeOrder> {
        let drain =
            |nodes: Vec<NodeName>, reason| (!nodes.is_empty()).then_some(NodeOrder::Drain { nodes, reason });
        let mounted = self.jobs.fencing().flat_map(|(_, nodes)| nodes).cloned().collect();
        let mut orders = Vec::from_iter(drain(mounted, UNMOUNT_FAILED));
        let (Some(snapshot), None) = (&self.snapshot, &self.not_ready) else {
            return orders;
        };
        let (node_map, cluster) = (&snapshot.node_map, &snapshot.node_map.cluster);
        if self.settings.config.drain_compute_nodes {
            let open = &(&node_map.unlinked - &node_map.drained) - &(&node_map.down | &node_map.excluded);
            orders.extend(drain(cluster.names(&open).cloned().collect(), LINK_LOST));
        }
        let relinked = &node_map.drained - &node_map.unlinked;
        let was_ours = |node: &&NodeName| matches!(state(cluster, node), Some(NodeState::Drained(why)) if why == LINK_LOST);
        let relinked: Vec<_> = cluster.names(&relinked).filter(was_ours).cloned().collect();
        orders.extend((!relinked.is_empty()).then_some(NodeOrder::Undrain(relinked)));
        orders
    }

    /// Without this, NNF waits for ever for a dead node to unmount.
    pub(super) fn absence_order(&self) -> Option<Order> {
        let (machine, node_map) = (self.machine.as_ref()?, &self.snapshot.as_ref()?.node_map);
        let cluster = &node_map.cluster;
        let is_beyond_reach = |node: &NodeName| match state(cluster, node) {
            Some(NodeState::Drained(reason)) => reason.contains(UNMOUNT_FAILED),
            state => state == Some(&NodeState::Down),
        };
        let closed = &node_map.down | &node_map.drained;
        let gone =
            cluster.names(&closed).filter(|node| !machine.absent.contains(*node) && is_beyond_reach(node));
        let back = machine.absent.iter().filter(|node| state(cluster, node) == Some(&NodeState::Up));
        let changes: BTreeMap<_, _> =
            gone.map(|node| (node.clone(), true)).chain(back.map(|node| (node.clone(), false))).collect();
        (!changes.is_empty()).then_some(Order::MarkAbsent(changes))
    }
}
