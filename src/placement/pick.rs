//! Choosing the nodes that one job may be given.
//!
//! A rabbit is *uncontended* for a job if it could hold that job's storage on every one of its nodes.
//! The scheduler's own accounting of nodes then keeps the rabbit from overflowing, so the job may run on
//! any uncontended rabbit with no slices reserved. Otherwise Warren chooses the rabbits and reserves the space.

use super::Pick;
use super::demand::Demand;
use super::layout::lay_out;
use super::ledger::{RabbitUsage, bytes_on};
use super::reason::Obstacle;
use super::requirements::Requirements;
use super::selection::{Pool, Selection};
use super::view::View;
use crate::model::{Allotment, Bytes, Need, NodeSet, PoolName, Size, Spread};

/// A pick, and the nodes that the job is expected to take from it.
#[derive(Clone)]
pub(super) struct Choice {
    pub pick: Pick,
    pub likely: NodeSet,
}

impl Choice {
    /// Whether it takes nothing from the jobs behind it.
    pub fn is_free(&self) -> bool {
        self.pick.reserved.is_empty() && self.likely.is_empty()
    }
}

impl View<'_> {
    /// `previous` is kept for as long as nothing is better.
    pub fn pick(self, requirements: &Requirements, previous: &NodeSet) -> Result<Choice, Obstacle> {
        match self.pick_unreserved(requirements) {
            Some(pick) => Ok(Choice { pick, likely: NodeSet::default() }),
            None => self.pick_reserved(requirements, previous),
        }
    }

    /// Whether there is any pick at all.
    pub fn check(self, demand: &Demand) -> Result<(), Obstacle> {
        self.pick(&Requirements::new(self, demand.clone())?, &NodeSet::default()).map(drop)
    }

    /// Tells whether a rabbit is uncontended for the job, `besides` what its lustre takes. `None` if the job's
    /// space there is not simply so much for each node while it runs.
    pub fn uncontended(self, demand: &Demand, besides: &[Allotment]) -> Option<impl Fn(usize) -> bool> {
        let goes_with_nodes =
            |need: &Need| need.spread == Spread::PerNode && need.exclusive.is_empty() && !demand.persists;
        let per_node =
            demand.bytes(Spread::PerNode, self.ledger.smallest_allocation) * demand.sharing(self.node_map);
        demand.local_needs().all(goes_with_nodes).then_some(move |rabbit: usize| {
            let lustre = bytes_on(besides, &self.node_map.rabbits()[rabbit].name);
            per_node * self.node_map.groups[rabbit].len() <= self.ledger.rabbits[rabbit].headroom() - lustre
        })
    }

    /// Leaves the choice of nodes to the scheduler, if the job can go on any uncontended rabbit.
    fn pick_unreserved(self, requirements: &Requirements) -> Option<Pick> {
        let (demand, node_map) = (&requirements.demand, self.node_map);
        if requirements.quota.is_some() || requirements.is_contended.get() || requirements.is_confined() {
            return None;
        }
        let sample = |besides: &[Allotment]| {
            let is_uncontended = self.uncontended(demand, besides)?;
            let node_limit = |rabbit| if is_uncontended(rabbit) { u32::MAX } else { 0 };
            Pool {
                node_map,
                nodes: &requirements.eligibility.eligible,
                busy: &NodeSet::default(),
                node_limit: &node_limit,
            }
            .select(requirements)
        };
        let Some(Selection { shares, .. }) = sample(&[]) else {
            requirements.is_contended.set(true);
            return None;
        };
        let lustre_always_fits = self.lustre_always_fits(requirements);
        let space = if lustre_always_fits { RabbitUsage::headroom } else { RabbitUsage::free };
        let lustre = lay_out(self, space, demand.floating_needs(), &shares).ok()?;
        if !lustre.is_empty() {
            sample(&lustre)?;
        }
        let is_uncontended = self.uncontended(demand, &lustre)?;
        let contended = node_map.nodes_on(|rabbit| !is_uncontended(rabbit));
        let uncontended = &requirements.eligibility.permitted - &contended;
        // What happens to nodes that the job could not have anyway must not change its pick.
        let permitted = &uncontended | &requirements.eligibility.unsuitable;
        let is_everywhere = (&node_map.cluster.all() - &permitted).is_subset(&node_map.excluded);
        Some(Pick {
            nodes: (!is_everywhere).then_some(permitted),
            reserved: if lustre_always_fits { Vec::new() } else { lustre.clone() },
            follows_idle_nodes: false,
            spare_nodes: Some(requirements.spare_nodes(&(&requirements.eligibility.eligible - &contended))),
        })
    }

    /// Whether the job's lustre would still fit if jobs like it filled the machine.
    fn lustre_always_fits(self, Requirements { demand, count, .. }: &Requirements) -> bool {
        let smallest = self.ledger.smallest_allocation;
        let lustre: Bytes = demand.floating_needs().map(|need| need.bytes.max(smallest)).sum();
        let each = lustre + demand.bytes(Spread::PerNode, smallest) * (*count).into();
        let jobs = self.node_map.cluster.all().len().div_ceil((*count).max(1).into())
            * demand.sharing(self.node_map);
        let headroom: Bytes =
            self.ledger.rabbits.iter().filter(|usage| usage.is_fit()).map(RabbitUsage::headroom).sum();
        // A CSI pool has its space to itself.
        let in_pool = |pool: PoolName| {
            self.node_map
                .topology
                .position(&pool)
                .is_some_and(|pool| lustre * jobs <= self.ledger.rabbits[pool].headroom())
        };
        !demand.persists
            && each * jobs <= headroom
            && demand.floating_needs().filter_map(Need::pool).all(in_pool)
            && demand.floating_needs().all(|need| need.exclusive.is_empty())
    }

    /// Chooses idle nodes if there are enough, and keeps to the `previous` ones if they are as good.
    pub fn pick_reserved(self, requirements: &Requirements, previous: &NodeSet) -> Result<Choice, Obstacle> {
        let none = NodeSet::default();
        let (eligible, busy) = (&requirements.eligibility.eligible, self.busy.unwrap_or(&none));
        let kept = previous & eligible;
        let node_limit = self.node_limit(&requirements.demand);
        let mut missing_space = None;
        let choices = [(&kept, busy), (eligible, busy), (&kept, &none), (eligible, &none)].into_iter();
        let choices = choices.map(|(nodes, avoided)| &(nodes - avoided) | &requirements.required);
        for (nodes, place) in
            choices.flat_map(|nodes| requirements.places.iter().map(move |place| (&nodes & place, place)))
        {
            let pool = Pool { node_map: self.node_map, nodes: &nodes, busy, node_limit: &node_limit };
            let Some(selection) = pool.select(requirements) else { continue };
            match lay_out(self, RabbitUsage::free, requirements.demand.needs.iter(), &selection.shares) {
                Ok(reserved) => return Ok(self.offer(requirements, place, selection, reserved)),
                Err(needed) => missing_space = Some(needed),
            }
        }
        Err(missing_space.map_or_else(
            || self.shortfall(requirements),
            |needed| self.no_space(&requirements.demand, needed),
        ))
    }

    /// Any nodes of one rabbit will do. Across several, only naming the very nodes keeps 2+2 from becoming 3+1.
    fn offer(
        self,
        requirements: &Requirements,
        place: &NodeSet,
        Selection { nodes: likely, shares }: Selection,
        reserved: Vec<Allotment>,
    ) -> Choice {
        let has_fixed_count =
            matches!(requirements.demand.request.size, Size::Nodes(_) | Size::Chassis { .. });
        let (nodes, follows_idle_nodes) = match shares.keys().next() {
            Some(&group) if shares.len() == 1 && has_fixed_count => (
                &(&self.node_map.groups[group] & place) & &requirements.eligibility.permitted,
                requirements.quota.is_none(),
            ),
            _ => (likely.clone(), true),
        };
        Choice { pick: Pick { nodes: Some(nodes), reserved, follows_idle_nodes, spare_nodes: None }, likely }
    }

    /// Tells how many of the job's nodes a rabbit has space for.
    fn node_limit(self, demand: &Demand) -> impl Fn(usize) -> u32 {
        let [per_node, per_rabbit] = [Spread::PerNode, Spread::PerRabbit]
            .map(|spread| demand.bytes(spread, self.ledger.smallest_allocation));
        let keys: Vec<_> = demand.local_needs().flat_map(|need| &need.exclusive).collect();
        let one_to_a_rabbit = |need: &Need| need.spread == Spread::PerNode && !need.exclusive.is_empty();
        let most = if demand.needs.iter().any(one_to_a_rabbit) { 1 } else { u32::MAX };
        move |rabbit| {
            let usage = &self.ledger.rabbits[rabbit];
            if usage.free() < per_rabbit + per_node || keys.iter().any(|key| usage.exclusive.contains(key)) {
                return 0;
            }
            (usage.free() - per_rabbit).holds(per_node).min(most.into()) as u32
        }
    }
}
