//! Which nodes a job may have at all, and why it may not have the others.

use super::NodeMap;
use super::demand::Demand;
use super::node_map::Shares;
use super::reason::ExclusionReason;
use super::view::View;
use crate::model::{Need, NodeSet, Size};

/// Nodes that a job cannot have, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exclusion {
    pub nodes: NodeSet,
    pub reason: ExclusionReason,
}

pub(super) struct Eligibility {
    /// The nodes left once every exclusion is applied.
    pub eligible: NodeSet,
    /// `eligible`, and the nodes that the scheduler rules out by itself: a set that seldom changes.
    pub permitted: NodeSet,
    /// The nodes that the job's own constraints rule out.
    pub unsuitable: NodeSet,
    /// Lasting causes first. No node is in two.
    pub exclusions: Vec<Exclusion>,
}

impl Eligibility {
    pub fn new(view: View, demand: &Demand, quota: Option<&Shares>) -> Self {
        let node_map = view.node_map;
        let all = node_map.cluster.all();
        let unsuitable = &all - &suitable(node_map, demand);
        let (eligible, permitted) = (all.clone(), all.clone());
        let mut eligibility =
            Self { eligible, permitted, unsuitable: unsuitable.clone(), exclusions: Vec::new() };
        eligibility.exclude(&node_map.excluded, || ExclusionReason::Closed);
        eligibility.exclude(&unsuitable, || ExclusionReason::Constraints);
        for pool in demand.local_needs().filter_map(Need::pool) {
            let label = pool.label();
            let members = node_map.nodes_on(|rabbit| node_map.rabbits()[rabbit].labels.contains(&label));
            eligibility.forbid(&(&all - &members), || ExclusionReason::NotInPool(pool));
        }
        if let Some(quota) = quota {
            let elsewhere = &all - &node_map.nodes_of(quota.keys().copied());
            eligibility.forbid(&elsewhere, || ExclusionReason::NoSlice(demand.sliced_names()));
        }
        if demand.needs_a_rabbit() {
            eligibility.forbid(&node_map.groups[node_map.rabbitless()], || ExclusionReason::NoRabbit);
        } else if demand.mounts_a_volume() {
            eligibility.forbid(&node_map.unserved, || ExclusionReason::UnknownNode);
        }
        for label in demand.local_needs().flat_map(|need| &need.rabbit_labels) {
            let unlabelled = node_map.nodes_on(|rabbit| !node_map.rabbits()[rabbit].labels.contains(label));
            eligibility.forbid(&unlabelled, || ExclusionReason::NoLabel(label.clone()));
        }
        for (nodes, reason) in demand.excluded_clients(node_map, view.is_at_best()) {
            eligibility.forbid(&nodes, || reason);
        }
        if !view.is_at_best() {
            for (rabbit, usage) in view.ledger.rabbits.iter().enumerate().filter(|(_, usage)| !usage.is_fit())
            {
                eligibility.forbid(&node_map.groups[rabbit], || {
                    ExclusionReason::UnfitRabbit(
                        node_map.rabbits()[rabbit].name.clone(),
                        usage.health.clone(),
                    )
                });
            }
            eligibility.forbid(&node_map.unlinked, || ExclusionReason::NoLink);
            eligibility.exclude(&node_map.down, || ExclusionReason::Down);
            eligibility.exclude(&node_map.drained, || ExclusionReason::Drained);
        }
        eligibility
    }

    /// Removes nodes that the scheduler has to be told about.
    fn forbid(&mut self, nodes: &NodeSet, reason: impl FnOnce() -> ExclusionReason) {
        if !nodes.is_empty() {
            self.permitted = &self.permitted - nodes;
            self.exclude(nodes, reason);
        }
    }

    /// Removes nodes that the scheduler would keep the job off anyway.
    fn exclude(&mut self, nodes: &NodeSet, reason: impl FnOnce() -> ExclusionReason) {
        let nodes = &self.eligible & nodes;
        if !nodes.is_empty() {
            self.eligible = &self.eligible - &nodes;
            self.exclusions.push(Exclusion { nodes, reason: reason() });
        }
    }
}

/// The nodes that meet the job's own constraints, and can hold one of its slots.
pub(super) fn suitable(node_map: &NodeMap, demand: &Demand) -> NodeSet {
    let matching = node_map.cluster.matching(&demand.request.filter);
    let Size::Slots { cores, gpus, .. } = demand.request.size else { return matching };
    let too_small =
        node_map.node_types.iter().filter(|(node_type, _)| node_type.0 < cores.max(1) || node_type.1 < gpus);
    too_small.fold(matching, |nodes, (_, small)| &nodes - small)
}
