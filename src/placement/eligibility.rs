//! Which nodes a job may have at all, and why it may not have the others.

use super::NodeMap;
use super::demand::Demand;
use super::node_map::Shares;
use super::pick::View;
use crate::model::{NodeSet, Size};

/// Nodes that a job cannot have, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exclusion {
    pub nodes: NodeSet,
    pub reason: String,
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
        eligibility.note(&node_map.excluded, || "not open to jobs".into());
        eligibility.note(&unsuitable, || "outside the job's or its queue's constraints".into());
        if demand.needs_a_rabbit() {
            eligibility.bar(&node_map.groups[node_map.rabbitless()], || "wired to no rabbit".into());
        }
        if let Some(quota) = quota {
            let elsewhere = &all - &node_map.nodes_of(quota.keys().copied());
            eligibility
                .bar(&elsewhere, || format!("not wired to the first slices of {}", demand.sliced_names()));
        }
        for label in demand.local_needs().flat_map(|need| &need.rabbit_labels) {
            let unlabelled = node_map.nodes_on(|rabbit| !node_map.rabbits()[rabbit].labels.contains(label));
            eligibility.bar(&unlabelled, || format!("on a rabbit that lacks the label {label}"));
        }
        if !view.is_at_best() {
            for (rabbit, room) in view.ledger.rooms.iter().enumerate().filter(|(_, room)| !room.is_fit()) {
                eligibility.bar(&node_map.groups[rabbit], || {
                    format!("{} is {}", node_map.rabbits()[rabbit].name, room.health)
                });
            }
            eligibility.bar(&node_map.unlinked, || "no link to the rabbit".into());
            eligibility.note(&node_map.down, || "down".into());
            eligibility.note(&node_map.drained, || "drained".into());
        }
        eligibility
    }

    /// Removes nodes that the scheduler has to be told about.
    fn bar(&mut self, nodes: &NodeSet, reason: impl FnOnce() -> String) {
        if !nodes.is_empty() {
            self.permitted = &self.permitted - nodes;
            self.note(nodes, reason);
        }
    }

    /// Removes nodes that the scheduler would keep the job off anyway.
    fn note(&mut self, nodes: &NodeSet, reason: impl FnOnce() -> String) {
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
    let too_small = node_map.builds.iter().filter(|(build, _)| build.0 < cores.max(1) || build.1 < gpus);
    too_small.fold(matching, |nodes, (_, small)| &nodes - small)
}
