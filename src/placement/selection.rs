//! Finding, in a pool of nodes, a set on which a job could run.

use std::cmp::Reverse;

use super::NodeMap;
use super::node_map::Shares;
use super::requirements::Requirements;
use crate::model::{NodeSet, Size};

pub(super) struct Selection {
    pub nodes: NodeSet,
    pub shares: Shares,
}

pub(super) struct Pool<'a> {
    pub node_map: &'a NodeMap,
    /// Includes those that the job requires.
    pub nodes: &'a NodeSet,
    /// Taken only when a group has no others.
    pub busy: &'a NodeSet,
    /// How many of the job's nodes a rabbit has space for.
    pub node_limit: &'a dyn Fn(usize) -> u32,
}

impl Pool<'_> {
    /// Takes the required nodes, and then the largest on as few rabbits as will do. Finds a set if there is one.
    pub fn select(&self, requirements: &Requirements) -> Option<Selection> {
        let (mut nodes, mut shares) =
            (Vec::from_iter(requirements.required.iter()), self.node_map.tally(&requirements.required));
        if shares.iter().any(|(&group, &required)| required > self.offer(requirements, group)) {
            return None;
        }
        let offers = self.offers(requirements, &shares);
        let mut left = requirements
            .goal()
            .saturating_sub(requirements.tiers.weights(requirements.required.clone()).sum());
        for (weight, tier) in &requirements.tiers.0 {
            let is_open = |node: usize| {
                self.nodes.contains(node) && tier.contains(node) && !requirements.required.contains(node)
            };
            for &(group, offer) in &offers {
                let wanted = if requirements.quota.is_some() { u64::MAX } else { left.div_ceil(*weight) };
                if wanted == 0 {
                    break;
                }
                let vacancies = offer - shares.get(&group).unwrap_or(&0);
                let (before, members) = (nodes.len(), &self.node_map.groups[group]);
                let fresh = [false, true].map(|is_busy| {
                    members.iter().filter(move |&node| self.busy.contains(node) == is_busy && is_open(node))
                });
                nodes.extend(fresh.into_iter().flatten().take(wanted.min(vacancies.into()) as usize));
                if let taken @ 1.. = (nodes.len() - before) as u32 {
                    *shares.entry(group).or_default() += taken;
                    left = left.saturating_sub(weight * u64::from(taken));
                }
            }
        }
        let has_its_shape = match (&requirements.quota, requirements.demand.request.size) {
            (Some(quota), _) => shares == *quota,
            (None, Size::Chassis { count, .. }) => shares.len() == count as usize,
            (None, _) => true,
        };
        // A set is far quicker to fill in order.
        nodes.sort_unstable();
        (left == 0 && has_its_shape).then(|| Selection { nodes: nodes.into_iter().collect(), shares })
    }

    /// The groups worth taking from, best first, and how many nodes each can give.
    fn offers(&self, requirements: &Requirements, required: &Shares) -> Vec<(usize, u32)> {
        let every_group = 0..self.node_map.groups.len();
        let groups: Vec<_> = match &requirements.quota {
            Some(quota) => quota.keys().copied().collect(),
            None if self.nodes.len() < every_group.len() as u64 => {
                self.node_map.tally(self.nodes).into_keys().collect()
            }
            None => every_group.collect(),
        };
        let any_node_will_do = required.is_empty() && requirements.tiers.0.len() == 1;
        let (mut offers, mut unbeatable) = (Vec::new(), 0);
        for group in groups {
            let offer = self.offer(requirements, group);
            // `is_subset` would count the whole pool for each group.
            let is_whole = || self.node_map.groups[group].iter().all(|node| self.nodes.contains(node));
            // Nothing beats one rabbit with all its nodes to give, so the rest of the machine goes unread.
            if any_node_will_do && offer >= requirements.count && is_whole() {
                return vec![(group, offer)];
            }
            offers.extend((offer > 0).then_some((group, offer)));
            // Nor does anything beat enough of the largest offers that there can be.
            unbeatable += if offer == self.node_map.largest_group { offer } else { 0 };
            if any_node_will_do && unbeatable >= requirements.count.max(1) {
                break;
            }
        }
        offers.sort_by_key(|(group, offer)| Reverse((required.contains_key(group), *offer)));
        offers
    }

    fn offer(&self, requirements: &Requirements, group: usize) -> u32 {
        let is_rabbit = group != self.node_map.rabbitless();
        let limit = if is_rabbit { (self.node_limit)(group) } else { u32::MAX };
        if limit == 0 {
            return 0;
        }
        let most = limit.min(self.node_map.groups[group].overlap(self.nodes) as u32);
        match (&requirements.quota, requirements.demand.request.size) {
            (Some(quota), _) => quota.get(&group).map_or(0, |&share| share.min(most)),
            (None, Size::Chassis { nodes, .. }) if is_rabbit && most >= nodes => nodes,
            (None, Size::Chassis { .. }) => 0,
            (None, _) => most,
        }
    }
}
