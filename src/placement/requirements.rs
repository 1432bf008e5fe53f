//! A demand worked out against the node map: what like jobs have in common throughout a plan.

use std::cell::Cell;
use std::cmp::Reverse;
use std::iter::repeat;

use super::NodeMap;
use super::demand::Demand;
use super::eligibility::{Eligibility, suitable};
use super::node_map::Shares;
use super::reason::{ExcludedHosts, Obstacle};
use super::view::View;
use crate::model::{NodeSet, Size};

pub(super) struct Requirements<'a> {
    pub demand: Demand<'a>,
    /// The fewest nodes that the job can run on.
    pub count: u32,
    /// Exactly how many nodes go on each rabbit, if persistent volumes decide that.
    pub quota: Option<Shares>,
    pub required: NodeSet,
    pub eligibility: Eligibility,
    /// The job lies within one of these.
    pub places: Vec<NodeSet>,
    pub tiers: Tiers,
    /// Set once too few rabbits are found uncontended. Space only shrinks during a plan, so like jobs need not look.
    pub is_contended: Cell<bool>,
}

impl<'a> Requirements<'a> {
    pub fn new(view: View, demand: Demand<'a>) -> Result<Self, Obstacle> {
        let node_map = view.node_map;
        view.check_volume_rabbits(&demand)?;
        let count = node_count(node_map, &demand);
        let quota = quota(node_map, &demand, count)?;
        let eligibility = Eligibility::new(view, &demand, quota.as_ref());
        let required = node_map.cluster.named(&demand.request.required);
        for exclusion in &eligibility.exclusions {
            let excluded = &exclusion.nodes & &required;
            if !excluded.is_empty() {
                let (hosts, reason) = (node_map.cluster.hostlist(&excluded), exclusion.reason.clone());
                return Err(Obstacle::RequiresExcluded(ExcludedHosts { hosts, reason }));
            }
        }
        let required = with_counted(view, &demand, required, &eligibility.eligible, count, quota.as_ref())?;
        let tiers = Tiers::new(node_map, demand.request.size);
        let mut places = demand.places(node_map);
        places.retain(|place| required.is_subset(place));
        Ok(Self {
            demand,
            count,
            quota,
            required,
            eligibility,
            places,
            tiers,
            is_contended: Cell::new(false),
        })
    }

    /// How many of `nodes` the job could do without, whichever they are. A power of two, so that it seldom changes.
    pub fn spare_nodes(&self, nodes: &NodeSet) -> u32 {
        let any_will_do = self.required.is_empty()
            && self.tiers.0.len() == 1
            && !matches!(self.demand.request.size, Size::Chassis { .. });
        let spare = (nodes.len() as u32).saturating_sub(self.count);
        spare.checked_ilog2().filter(|_| any_will_do).map_or(0, |power| 1 << power)
    }

    /// Whether only Warren can keep it within one place.
    pub fn is_confined(&self) -> bool {
        !self.places.iter().any(|place| self.eligibility.permitted.is_subset(place))
    }

    /// What the job's nodes must [weigh](Tiers) together.
    pub fn goal(&self) -> u64 {
        match self.demand.request.size {
            Size::Slots { count, .. } => count.into(),
            _ => self.count.into(),
        }
    }
}

/// Adds to `required` the nodes that meet the job's counted constraints, idle ones first, as far as it has room.
fn with_counted(
    View { node_map, busy, .. }: View,
    demand: &Demand,
    mut required: NodeSet,
    eligible: &NodeSet,
    count: u32,
    quota: Option<&Shares>,
) -> Result<NodeSet, Obstacle> {
    for (asked, filter) in demand.request.filter.counts() {
        let matching = &node_map.cluster.matching(filter) & eligible;
        if matching.len() < asked.into() {
            return Err(Obstacle::TooFewWithFeature { asked, most: matching.len() });
        }
        let idle = busy.map_or_else(NodeSet::default, |busy| &matching - busy);
        for node in idle.iter().chain(matching.iter()) {
            if matching.overlap(&required) >= asked.into() || required.len() >= count.into() {
                break;
            }
            let more = &required | &NodeSet::from_iter([node]);
            let fits = |quota: &Shares| {
                node_map.tally(&more).iter().all(|(group, share)| Some(share) <= quota.get(group))
            };
            if quota.is_none_or(fits) {
                required = more;
            }
        }
    }
    Ok(required)
}

/// Nodes by their weight for a job, most first: the slots that it holds, or else just one.
pub(super) struct Tiers(pub Vec<(u64, NodeSet)>);

impl Tiers {
    fn new(node_map: &NodeMap, size: Size) -> Self {
        let Size::Slots { cores, gpus, .. } = size else { return Self(vec![(1, node_map.cluster.all())]) };
        let tier = |(&(node_cores, node_gpus), nodes): (&(u32, u32), &NodeSet)| {
            let slots = (node_cores / cores.max(1)).min(node_gpus.checked_div(gpus).unwrap_or(u32::MAX));
            (slots > 0).then(|| (slots.into(), nodes.clone()))
        };
        let mut tiers: Vec<_> = node_map.node_types.iter().filter_map(tier).collect();
        tiers.sort_by_key(|(weight, _)| Reverse(*weight));
        Self(tiers)
    }

    /// What each of `nodes` is worth, most first.
    pub fn weights(&self, nodes: NodeSet) -> impl Iterator<Item = u64> {
        self.0.iter().flat_map(move |(weight, tier)| (0..(tier & &nodes).len()).map(|_| *weight))
    }
}

/// The fewest nodes that the job can run on.
pub(super) fn node_count(node_map: &NodeMap, demand: &Demand) -> u32 {
    let required = node_map.cluster.named(&demand.request.required);
    let count = match demand.request.size {
        Size::Nodes(count) | Size::AtLeast(count) => count,
        Size::Chassis { count, nodes } => count.saturating_mul(nodes),
        Size::Slots { count, .. } => nodes_for_slots(node_map, demand, &required, count),
    };
    count.max(required.len() as u32)
}

/// Takes the required nodes and then the largest, on the first slices if the job has any.
fn nodes_for_slots(node_map: &NodeMap, demand: &Demand, required: &NodeSet, slots: u32) -> u32 {
    let tiers = Tiers::new(node_map, demand.request.size);
    let open = &suitable(node_map, demand) - &node_map.excluded;
    let best_of = |nodes: NodeSet| tiers.weights(&nodes & required).chain(tiers.weights(&nodes - required));
    let weights: Box<dyn Iterator<Item = u64>> = match demand.ceilings(node_map) {
        None => Box::new(best_of(open)),
        Some(ceilings) => Box::new(ceilings.into_iter().flat_map(|(rabbit, slices)| {
            let slices = (slices as usize).min(node_map.groups[rabbit].len() as usize);
            best_of(&node_map.groups[rabbit] & &open).chain(repeat(0)).take(slices)
        })),
    };
    let (mut count, mut left) = (0, u64::from(slots));
    for weight in weights {
        if left == 0 {
            break;
        }
        (count, left) = (count + 1, left.saturating_sub(weight));
    }
    // A job that is too large is counted as if there were more of the largest nodes.
    let largest = tiers.0.first().map_or(1, |(weight, _)| *weight);
    u32::try_from(count + left.div_ceil(largest)).unwrap_or(u32::MAX)
}

/// How `count` nodes fall on the first slices of the job's volumes, rabbits in name order.
pub(super) fn quota(node_map: &NodeMap, demand: &Demand, count: u32) -> Result<Option<Shares>, Obstacle> {
    let Some(mut quota) = demand.ceilings(node_map) else { return Ok(None) };
    let mut left = count;
    quota.retain(|_, share| {
        *share = left.min(*share);
        left -= *share;
        *share > 0
    });
    if left > 0 {
        return Err(Obstacle::TooFewSlices { asked: count, most: count - left, slices: demand.slices() });
    }
    match demand.request.size {
        Size::Chassis { nodes, .. } if quota.values().any(|share| *share != nodes) => {
            Err(Obstacle::ChassisMismatch { nodes, slices: demand.slices() })
        }
        _ => Ok(Some(quota)),
    }
}
