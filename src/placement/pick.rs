//! Choosing the nodes that one job may be given.
//!
//! Where a job could fill every node of a rabbit and still fit, the rabbit is *roomy* for it: the
//! scheduler's own accounting of nodes then keeps the rabbit from overflowing, and the job *roams* over
//! the roomy rabbits with no slices reserved. Otherwise Warren *settles* it on rabbits of its choosing,
//! and reserves the space.

use super::demand::Demand;
use super::layout::lay_out;
use super::ledger::{Room, bytes_on};
use super::requirements::Requirements;
use super::selection::{Pool, Selection};
use super::{Ledger, NodeMap, Pick};
use crate::model::{Allotment, Bytes, Need, NodeSet, Size, Spread};

/// The machine at one moment, or as it would be at best.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub node_map: &'a NodeMap,
    pub ledger: &'a Ledger,
    /// The nodes that are in use; `None` for the machine at its best, with every node up.
    pub busy: Option<&'a NodeSet>,
}

/// A pick, and the nodes that the job is expected to take from it.
#[derive(Clone)]
pub(super) struct Choice {
    pub pick: Pick,
    pub likely: NodeSet,
}

impl View<'_> {
    pub fn is_at_best(self) -> bool {
        self.busy.is_none()
    }

    /// `previous` is kept for as long as nothing is better. The error is why not, as a clause.
    pub fn pick(self, requirements: &Requirements, previous: &NodeSet) -> Result<Choice, String> {
        match self.roam(requirements) {
            Some(pick) => Ok(Choice { pick, likely: NodeSet::default() }),
            None => self.settle(requirements, previous),
        }
    }

    /// Whether there is any pick at all.
    pub fn check(self, demand: &Demand) -> Result<(), String> {
        self.pick(&Requirements::new(self, demand.clone())?, &NodeSet::default()).map(drop)
    }

    /// NNF mounts a volume on every rabbit that holds a part of it, whether the job is there or not.
    pub fn check_volume_rabbits(self, demand: &Demand) -> Result<(), String> {
        for (name, volume) in &demand.volumes {
            for rabbit in volume.slices.keys() {
                let state =
                    match self.node_map.topology.position(rabbit).map(|rabbit| &self.ledger.rooms[rabbit]) {
                        Some(room) if room.is_fit() => continue,
                        Some(room) => room.health.to_string(),
                        None => "not part of this machine".into(),
                    };
                return Err(format!("volume {name} is on {rabbit}, which is {state}"));
            }
        }
        Ok(())
    }

    /// Tells whether a rabbit is roomy for the job, `besides` what its lustre takes. `None` if the job's
    /// space there is not simply so much for each node while it runs.
    pub fn roominess(self, demand: &Demand, besides: &[Allotment]) -> Option<impl Fn(usize) -> bool> {
        let goes_with_nodes =
            |need: &Need| need.spread == Spread::PerNode && need.exclusive.is_empty() && !demand.persists;
        let per_node =
            demand.bytes(Spread::PerNode, self.ledger.smallest_allocation) * demand.sharing(self.node_map);
        demand.local_needs().all(goes_with_nodes).then_some(move |rabbit: usize| {
            let lustre = bytes_on(besides, &self.node_map.rabbits()[rabbit].name);
            per_node * self.node_map.groups[rabbit].len() <= self.ledger.rooms[rabbit].headroom() - lustre
        })
    }

    /// Leaves the choice of nodes to the scheduler, if the job can go on any roomy rabbit.
    fn roam(self, requirements: &Requirements) -> Option<Pick> {
        let (demand, node_map) = (&requirements.demand, self.node_map);
        if requirements.quota.is_some() || requirements.is_cramped.get() {
            return None;
        }
        let sample = |besides: &[Allotment]| {
            let is_roomy = self.roominess(demand, besides)?;
            let room = |rabbit| if is_roomy(rabbit) { u32::MAX } else { 0 };
            Pool {
                node_map,
                nodes: &requirements.eligibility.eligible,
                busy: &NodeSet::default(),
                room: &room,
            }
            .select(requirements)
        };
        let Some(Selection { shares, .. }) = sample(&[]) else {
            requirements.is_cramped.set(true);
            return None;
        };
        let floats_freely = self.floats_freely(requirements);
        let space = if floats_freely { Room::headroom } else { Room::free };
        let lustre = lay_out(self, space, demand.floating_needs(), &shares).ok()?;
        if !lustre.is_empty() {
            sample(&lustre)?;
        }
        let is_roomy = self.roominess(demand, &lustre)?;
        let cramped = node_map.nodes_on(|rabbit| !is_roomy(rabbit));
        let roomy = &requirements.eligibility.permitted - &cramped;
        // What happens to nodes that the job could not have anyway must not change its pick.
        let permitted = &roomy | &requirements.eligibility.unsuitable;
        let is_everywhere = (&node_map.cluster.all() - &permitted).is_subset(&node_map.excluded);
        Some(Pick {
            nodes: (!is_everywhere).then_some(permitted),
            reserved: if floats_freely { Vec::new() } else { lustre.clone() },
            follows_idle_nodes: false,
            leeway: Some(requirements.leeway(&(&requirements.eligibility.eligible - &cramped))),
        })
    }

    /// Whether the job's lustre would still fit if jobs like it filled the machine.
    fn floats_freely(self, Requirements { demand, count, .. }: &Requirements) -> bool {
        let smallest = self.ledger.smallest_allocation;
        let lustre: Bytes = demand.floating_needs().map(|need| need.bytes.max(smallest)).sum();
        let each = lustre + demand.bytes(Spread::PerNode, smallest) * (*count).into();
        let jobs = self.node_map.cluster.all().len().div_ceil((*count).max(1).into())
            * demand.sharing(self.node_map);
        let room: Bytes = self.ledger.rooms.iter().filter(|room| room.is_fit()).map(Room::headroom).sum();
        !demand.persists
            && each * jobs <= room
            && demand.floating_needs().all(|need| need.exclusive.is_empty())
    }

    /// Chooses idle nodes if there are enough, and keeps to the `previous` ones if they are as good.
    fn settle(self, requirements: &Requirements, previous: &NodeSet) -> Result<Choice, String> {
        let nobody = NodeSet::default();
        let (eligible, busy) = (&requirements.eligibility.eligible, self.busy.unwrap_or(&nobody));
        let kept = previous & eligible;
        let room = self.room(&requirements.demand);
        let mut no_room_for = None;
        for (nodes, avoided) in [(&kept, busy), (eligible, busy), (&kept, &nobody), (eligible, &nobody)] {
            let nodes = &(nodes - avoided) | &requirements.required;
            let pool = Pool { node_map: self.node_map, nodes: &nodes, busy, room: &room };
            let Some(selection) = pool.select(requirements) else { continue };
            match lay_out(self, Room::free, requirements.demand.needs.iter(), &selection.shares) {
                Ok(reserved) => return Ok(self.offer(requirements, selection, reserved)),
                Err(what) => no_room_for = Some(what),
            }
        }
        Err(no_room_for.map_or_else(|| self.shortfall(requirements), |what| self.no_room(&what)))
    }

    /// Any nodes of one rabbit will do. Across several, only naming the very nodes keeps 2+2 from becoming 3+1.
    fn offer(
        self,
        requirements: &Requirements,
        Selection { nodes: likely, shares }: Selection,
        reserved: Vec<Allotment>,
    ) -> Choice {
        let has_fixed_count =
            matches!(requirements.demand.request.size, Size::Nodes(_) | Size::Chassis { .. });
        let (nodes, follows_idle_nodes) = match shares.keys().next() {
            Some(&group) if shares.len() == 1 && has_fixed_count => (
                &self.node_map.groups[group] & &requirements.eligibility.permitted,
                requirements.quota.is_none(),
            ),
            _ => (likely.clone(), true),
        };
        Choice { pick: Pick { nodes: Some(nodes), reserved, follows_idle_nodes, leeway: None }, likely }
    }

    /// Tells how many of the job's nodes a rabbit has space for.
    fn room(self, demand: &Demand) -> impl Fn(usize) -> u32 {
        let [per_node, per_rabbit] = [Spread::PerNode, Spread::PerRabbit]
            .map(|spread| demand.bytes(spread, self.ledger.smallest_allocation));
        let keys: Vec<_> = demand.local_needs().flat_map(|need| &need.exclusive).collect();
        let one_to_a_rabbit = |need: &Need| need.spread == Spread::PerNode && !need.exclusive.is_empty();
        let most = if demand.needs.iter().any(one_to_a_rabbit) { 1 } else { u32::MAX };
        move |rabbit| {
            let room = &self.ledger.rooms[rabbit];
            if room.free() < per_rabbit + per_node || keys.iter().any(|key| room.exclusive.contains(key)) {
                return 0;
            }
            (room.free() - per_rabbit).holds(per_node).min(most.into()) as u32
        }
    }
}
