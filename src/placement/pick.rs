//! Choosing the nodes that one job may be given.
//!
//! Where a job could fill every node of a rabbit and still fit, the rabbit is *roomy* for it: the
//! scheduler's own accounting of nodes then keeps the rabbit from overflowing, and the job may go on
//! any roomy rabbit with nothing reserved. Otherwise Warren chooses the rabbits and reserves the space.

use std::cmp::Reverse;

use super::demand::{Demand, first_slices, listed};
use super::layout::lay_out;
use super::{Ledger, Pick, Terrain};
use crate::model::{Bytes, Filter, NodeSet, Size, counted, hostlist};

/// Nodes that a job cannot have, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exclusion {
    pub nodes: NodeSet,
    pub reason: String,
}

/// The machine at one moment, or as it would be at best.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub terrain: &'a Terrain,
    pub ledger: &'a Ledger,
    /// The nodes that are in use; `None` for the machine at its best, with every node up.
    pub busy: Option<&'a NodeSet>,
}

/// A pick, and the nodes that the job is expected to take from it.
pub(super) struct Choice {
    pub pick: Pick,
    pub likely: NodeSet,
}

/// The nodes left once every exclusion is applied.
pub(super) struct Sieve {
    pub eligible: NodeSet,
    /// `eligible`, and the nodes that the scheduler rules out by itself: a set that seldom changes.
    permitted: NodeSet,
    pub exclusions: Vec<Exclusion>,
}

impl Sieve {
    /// `scheduler_knows` is whether the scheduler would keep the job off these nodes without being told.
    fn remove(&mut self, nodes: &NodeSet, scheduler_knows: bool, reason: impl FnOnce() -> String) {
        if !scheduler_knows {
            self.permitted = &self.permitted - nodes;
        }
        let nodes = &self.eligible & nodes;
        if !nodes.is_empty() {
            self.eligible = &self.eligible - &nodes;
            self.exclusions.push(Exclusion { nodes, reason: reason() });
        }
    }
}

impl View<'_> {
    /// The error is why not, as a clause.
    pub fn pick(&self, demand: &Demand, previous: &NodeSet) -> Result<Choice, String> {
        self.check_volume_rabbits(demand)?;
        let count = self.node_count(demand);
        let quota = self.quota(demand, count)?;
        let sieve = self.sieve(demand, quota.as_deref());
        let required = self.terrain.cluster.named(&demand.request.required);
        if let Some(barred) = sieve.exclusions.iter().find(|barred| !(&barred.nodes & &required).is_empty()) {
            let nodes = self.terrain.cluster.hostlist(&(&barred.nodes & &required));
            return Err(format!("the job requires {nodes}: {}", barred.reason));
        }
        let wish = Wish { demand, count: count.max(required.len() as u32), quota, required, previous };

        let cramped = self.cramped_nodes(demand);
        let roomy = &sieve.eligible - &cramped;
        let free_to_roam = wish.quota.is_none() && !demand.persists && wish.required.is_subset(&roomy);
        let roaming = if free_to_roam { self.shares(&wish, &roomy, false) } else { None };
        match roaming {
            Some(shares) => self.roam(&wish, &shares, &sieve.permitted - &cramped),
            None => self.settle(&wish, &sieve),
        }
    }

    /// NNF mounts a volume on every rabbit that holds a part of it, whether the job is there or not.
    pub fn check_volume_rabbits(&self, demand: &Demand) -> Result<(), String> {
        for (name, volume) in &demand.volumes {
            for rabbit in volume.slices.keys() {
                match self.terrain.topology.position(rabbit).map(|rabbit| &self.ledger.rooms[rabbit]) {
                    Some(room) if room.is_fit() => {}
                    Some(room) => {
                        return Err(format!("volume {name} is on {rabbit}, which is {}", room.health));
                    }
                    None => {
                        return Err(format!(
                            "volume {name} is on {rabbit}, which is not part of this machine"
                        ));
                    }
                }
            }
        }
        Ok(())
    }

    /// The fewest nodes that the job can run on.
    pub fn node_count(&self, demand: &Demand) -> u32 {
        match demand.request.size {
            Size::Nodes(count) | Size::AtLeast(count) => count,
            Size::Chassis { count, nodes } => count.saturating_mul(nodes),
            Size::Slots { count, cores, gpus } => {
                let cluster = &self.terrain.cluster;
                let per_node = |node: usize| {
                    let node = &cluster.nodes()[node];
                    (node.cores / cores.max(1)).min(node.gpus.checked_div(gpus).unwrap_or(u32::MAX))
                };
                let candidates = &cluster.matching(&demand.request.filter) - &self.terrain.excluded;
                let fewest = candidates.iter().map(per_node).filter(|slots| *slots > 0).min();
                count.div_ceil(fewest.unwrap_or(1))
            }
        }
    }

    /// Exactly how many nodes go on each rabbit, if persistent volumes decide that.
    pub fn quota(&self, demand: &Demand, count: u32) -> Result<Option<Vec<u32>>, String> {
        let Some(ceilings) = demand.ceilings(self.terrain) else { return Ok(None) };
        let quota = first_slices(&ceilings, count).ok_or_else(|| {
            let most: u32 = ceilings.iter().sum();
            let (asked, slices) = (counted(count, "node"), demand.describe_slices());
            format!("the job needs {asked} but can have at most {most}: {slices}")
        })?;
        match demand.request.size {
            Size::Chassis { nodes, .. } if quota.iter().any(|share| ![0, nodes].contains(share)) => {
                Err(format!("the job needs {nodes} nodes on each chassis, but {}", demand.describe_slices()))
            }
            _ => Ok(Some(quota)),
        }
    }

    pub fn sieve(&self, demand: &Demand, quota: Option<&[u32]>) -> Sieve {
        let Self { terrain, ledger, .. } = *self;
        let all = terrain.cluster.all();
        let mut sieve = Sieve { eligible: all.clone(), permitted: all.clone(), exclusions: Vec::new() };
        let mut unwanted = &all - &terrain.cluster.matching(&demand.request.filter);
        if let Size::Slots { cores, gpus, .. } = demand.request.size {
            unwanted = &unwanted | &(&all - &terrain.cluster.matching(&Filter::Fits { cores, gpus }));
        }
        sieve.remove(&terrain.excluded, true, || "not open to jobs".into());
        sieve.remove(&unwanted, true, || "outside the job's or its queue's constraints".into());
        if demand.needs_a_rabbit() {
            sieve.remove(&terrain.groups[terrain.rabbitless()], false, || "wired to no rabbit".into());
        }
        if let Some(quota) = quota {
            let names = || listed(demand.sliced_volumes().map(|(name, _)| name.to_string()));
            let elsewhere = &all - &terrain.nodes_on(|rabbit| quota[rabbit] > 0);
            sieve.remove(&elsewhere, false, || format!("not wired to the first slices of {}", names()));
        }
        for label in demand.per_node_needs().flat_map(|need| &need.rabbit_labels) {
            let unlabelled = terrain.nodes_on(|rabbit| !terrain.rabbits()[rabbit].labels.contains(label));
            sieve.remove(&unlabelled, false, || format!("on a rabbit that lacks the label {label}"));
        }
        if self.busy.is_some() {
            for (rabbit, room) in ledger.rooms.iter().enumerate().filter(|(_, room)| !room.is_fit()) {
                let reason = || format!("{} is {}", terrain.rabbits()[rabbit].name, room.health);
                sieve.remove(&terrain.groups[rabbit], false, reason);
            }
            sieve.remove(&terrain.unlinked, false, || "no link to the rabbit".into());
            sieve.remove(&terrain.down, true, || "down".into());
            sieve.remove(&terrain.drained, true, || "drained".into());
        }
        sieve
    }

    /// How many such jobs could be on one node at once.
    fn sharing(&self, demand: &Demand) -> u64 {
        demand.request.shared_cores.map_or(1, |cores| (self.terrain.most_cores / cores.max(1)).max(1).into())
    }

    /// The nodes of the rabbits that are not roomy.
    fn cramped_nodes(&self, demand: &Demand) -> NodeSet {
        let per_node = demand.per_node_bytes(self.ledger.smallest_allocation) * self.sharing(demand);
        let exclusive = demand.per_node_needs().any(|need| !need.exclusive.is_empty());
        self.terrain.nodes_on(|rabbit| {
            let room = &self.ledger.rooms[rabbit];
            exclusive || per_node * self.terrain.groups[rabbit].len() > room.total - room.committed
        })
    }

    /// Whether the lustre space would still fit if jobs like this one filled the machine.
    fn floats_freely(&self, wish: &Wish) -> bool {
        let demand = wish.demand;
        let bytes: Bytes =
            demand.needs.iter().map(|need| need.bytes.max(self.ledger.smallest_allocation)).sum();
        let jobs = self.terrain.cluster.all().len().div_ceil(wish.count.max(1).into()) * self.sharing(demand);
        let room: Bytes = self.ledger.footing().into_iter().flatten().sum();
        bytes * jobs <= room && demand.floating_needs().all(|need| need.exclusive.is_empty())
    }

    /// Leaves the choice among `permitted` to the scheduler.
    fn roam(&self, wish: &Wish, shares: &[u32], permitted: NodeSet) -> Result<Choice, String> {
        let mut reserved = Vec::new();
        if wish.demand.floating_needs().next().is_some() {
            let floating: Vec<_> = wish.demand.floating_needs().cloned().collect();
            let layout =
                lay_out(self.terrain, self.ledger, &floating, shares).map_err(|what| self.no_room(&what))?;
            reserved = if self.floats_freely(wish) { reserved } else { layout };
        }
        let barred = &(&self.terrain.cluster.all() - &permitted) - &self.terrain.excluded;
        let pick =
            Pick { nodes: (!barred.is_empty()).then_some(permitted), reserved, follows_idle_nodes: false };
        Ok(Choice { pick, likely: NodeSet::default() })
    }

    /// Chooses the rabbits, and where there are several the very nodes, idle ones if there are enough.
    fn settle(&self, wish: &Wish, sieve: &Sieve) -> Result<Choice, String> {
        let idle = self.busy.map_or_else(|| sieve.eligible.clone(), |busy| &sieve.eligible - busy);
        let (pool, shares) = [&(&idle | &wish.required), &sieve.eligible]
            .into_iter()
            .find_map(|pool| Some((pool.clone(), self.shares(wish, pool, true)?)))
            .ok_or_else(|| self.shortfall(wish, sieve))?;
        let reserved = lay_out(self.terrain, self.ledger, &wish.demand.needs, &shares)
            .map_err(|what| self.no_room(&what))?;

        let mut likely = NodeSet::default();
        let groups: Vec<_> = self.terrain.groups.iter().zip(shares).filter(|(_, share)| *share > 0).collect();
        for &(group, share) in &groups {
            let mut nodes: Vec<_> = group.iter().filter(|&node| pool.contains(node)).collect();
            nodes.sort_by_key(|&node| {
                [&wish.required, wish.previous, &idle].map(|liked| !liked.contains(node))
            });
            nodes.into_iter().take(share as usize).for_each(|node| likely.insert(node));
        }
        let fixed_count = matches!(wish.demand.request.size, Size::Nodes(_) | Size::Chassis { .. });
        let (nodes, follows_idle_nodes) = match groups[..] {
            [(group, _)] if fixed_count => (group & &sieve.permitted, wish.quota.is_none()),
            _ => (likely.clone(), true),
        };
        Ok(Choice { pick: Pick { nodes: Some(nodes), reserved, follows_idle_nodes }, likely })
    }

    /// How many nodes of `pool` to take from each group: as few groups as will do, the previous pick's first.
    fn shares(&self, wish: &Wish, pool: &NodeSet, count_space: bool) -> Option<Vec<u32>> {
        let mut most = self.terrain.tally(pool);
        if count_space {
            (0..self.terrain.rabbitless())
                .for_each(|rabbit| most[rabbit] = most[rabbit].min(self.room_for(wish, rabbit)));
        }
        let mut shares = self.terrain.tally(&wish.required);
        if let Some(quota) = &wish.quota {
            let holds = (0..quota.len()).all(|group| (shares[group]..=most[group]).contains(&quota[group]));
            return holds.then(|| quota.clone());
        }
        if let Size::Chassis { nodes, .. } = wish.demand.request.size {
            most.iter_mut().for_each(|most| *most = if *most >= nodes { nodes } else { 0 });
        }
        if shares.iter().zip(&most).any(|(required, most)| required > most) {
            return None;
        }
        let previous = self.terrain.tally(wish.previous);
        let mut order: Vec<_> = (0..most.len()).filter(|&group| most[group] > 0).collect();
        order.sort_by_key(|&group| Reverse((shares[group] > 0, previous[group], most[group])));
        let mut left = wish.count - wish.required.len() as u32;
        for group in order {
            let more = left.min(most[group] - shares[group]);
            (shares[group], left) = (shares[group] + more, left - more);
        }
        (left == 0).then_some(shares)
    }

    /// How many of the job's nodes a rabbit has space for.
    fn room_for(&self, wish: &Wish, rabbit: usize) -> u32 {
        let room = &self.ledger.rooms[rabbit];
        let mut keys = wish.demand.per_node_needs().flat_map(|need| &need.exclusive).peekable();
        let by_keys = if keys.peek().is_none() {
            u32::MAX
        } else {
            keys.all(|key| !room.exclusive.contains(key)).into()
        };
        room.free().holds(wish.demand.per_node_bytes(self.ledger.smallest_allocation)).min(by_keys.into())
            as u32
    }

    /// The figures are left out while they can change, since each new reason is written to the scheduler.
    fn no_room(&self, what: &str) -> String {
        if self.busy.is_some() {
            return format!("there is no space for {what}");
        }
        let sizes = || self.ledger.rooms.iter().map(|room| room.total);
        let (total, largest) = (sizes().sum::<Bytes>(), sizes().max().unwrap_or_default());
        format!("there is no space for {what}: the rabbits hold {total} in all, the largest {largest}")
    }

    fn shortfall(&self, wish: &Wish, sieve: &Sieve) -> String {
        let Self { terrain, ledger, .. } = *self;
        if self.shares(wish, &sieve.eligible, false).is_some() {
            let per_node = wish.demand.per_node_bytes(ledger.smallest_allocation);
            let mut what = format!("{per_node} a node on {}", counted(wish.count, "node"));
            if let Some(quota) = &wish.quota {
                let rabbits = terrain.rabbits().iter().zip(quota).filter(|(_, share)| **share > 0);
                what += &format!(" of {}", hostlist::encode(rabbits.map(|(rabbit, _)| &rabbit.name)));
            }
            return self.no_room(&what);
        }
        let (usable, required) = (terrain.tally(&sieve.eligible), terrain.tally(&wish.required));
        let quota = wish.quota.as_deref().unwrap_or_default();
        let short =
            (0..quota.len()).find(|&group| !(required[group]..=usable[group]).contains(&quota[group]));
        let (scope, needed) = match short.and_then(|group| Some((group, terrain.rabbits().get(group)?))) {
            Some((group, rabbit)) if required[group] > quota[group] => {
                let slices = wish.demand.describe_slices();
                return format!(
                    "the job requires {} nodes of {}, but {slices}",
                    required[group], rabbit.name
                );
            }
            Some((group, rabbit)) => {
                let names = listed(wish.demand.sliced_volumes().map(|(name, _)| name.to_string()));
                let needed =
                    format!("{} on {} for volume {names}", counted(quota[group], "node"), rabbit.name);
                (terrain.groups[group].clone(), needed)
            }
            None => match wish.demand.request.size {
                Size::Chassis { count, nodes } => {
                    (terrain.cluster.all(), format!("{count} chassis of {nodes} nodes"))
                }
                _ => (terrain.cluster.all(), counted(wish.count, "node")),
            },
        };
        let barred = sieve.exclusions.iter().map(|barred| (&barred.nodes & &scope, &barred.reason));
        let causes = barred.filter(|(nodes, _)| !nodes.is_empty()).rev();
        let causes = listed(
            causes.map(|(nodes, reason)| format!("{:.60}: {reason}", terrain.cluster.hostlist(&nodes))),
        );
        let usable = (&sieve.eligible & &scope).len();
        let causes = if causes.is_empty() { causes } else { format!(" ({causes})") };
        format!("the job needs {needed}, and {usable} can be used{causes}")
    }
}

/// A demand, worked out against the terrain.
struct Wish<'a> {
    demand: &'a Demand<'a>,
    count: u32,
    quota: Option<Vec<u32>>,
    required: NodeSet,
    previous: &'a NodeSet,
}
