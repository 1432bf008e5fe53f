//! Which rabbits get which allocations, once a job's nodes are known.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::iter::successors;

use super::ledger::RabbitUsage;
use super::node_map::Shares;
use super::reason::SpaceNeeded;
use super::view::View;
use super::{Ledger, NodeMap};
use crate::model::{Allotment, Bytes, Need, Spread};

/// Lustre slows down with more metadata targets than a few dozen.
const MOST_MDTS: u32 = 32;
/// How far a file system is cut up to fit the space that is left.
const MOST_TARGETS_PER_RABBIT: u32 = 8;

/// One allotment for each need, in order, out of the `space` of each rabbit.
pub(super) fn lay_out<'a>(
    View { node_map, ledger, .. }: View<'a>,
    space: fn(&RabbitUsage) -> Bytes,
    needs: impl IntoIterator<Item = &'a Need>,
    shares: &'a Shares,
) -> Result<Vec<Allotment>, SpaceNeeded> {
    let mut layout = PartialLayout { node_map, ledger, space, shares, taken: BTreeMap::new() };
    // The needs with the least choice go first.
    let mut order: Vec<_> = needs.into_iter().enumerate().collect();
    order.sort_by_key(|(_, need)| (!need.is_local(), need.exclusive.is_empty(), need.bytes));
    let mut allotments = Vec::new();
    for (position, need) in order {
        allotments.push((position, layout.place(need)?));
    }
    allotments.sort_by_key(|(position, _)| *position);
    Ok(allotments.into_iter().map(|(_, allotment)| allotment).collect())
}

struct PartialLayout<'a> {
    node_map: &'a NodeMap,
    ledger: &'a Ledger,
    space: fn(&RabbitUsage) -> Bytes,
    shares: &'a Shares,
    /// What this layout has so far put on each rabbit: bytes and exclusive keys.
    taken: BTreeMap<usize, (Bytes, Vec<&'a String>)>,
}

/// The size of each allocation, and how many go on each rabbit.
type Shape = (Bytes, Vec<(usize, u32)>);

impl<'a> PartialLayout<'a> {
    fn place(&mut self, need: &'a Need) -> Result<Allotment, SpaceNeeded> {
        let (bytes, counts) = match need.spread {
            Spread::PerNode => self.beside_nodes(need, |nodes| nodes)?,
            Spread::PerRabbit => self.beside_nodes(need, |_| 1)?,
            Spread::Single => self.across(need, Some(1), None)?,
            Spread::Across { count, scale } => self.across(need, count, scale)?,
        };
        for &(rabbit, count) in &counts {
            let (used, keys) = self.taken.entry(rabbit).or_default();
            *used += bytes * count.into();
            keys.extend(&need.exclusive);
        }
        Ok(Allotment {
            directive: need.directive,
            label: need.label.clone(),
            bytes,
            counts: counts
                .iter()
                .map(|&(rabbit, count)| (self.node_map.rabbits()[rabbit].name.clone(), count))
                .collect(),
            exclusive: need.exclusive.clone(),
        })
    }

    fn nodes_on(&self, rabbit: usize) -> u32 {
        self.shares.get(&rabbit).copied().unwrap_or(0)
    }

    fn free(&self, rabbit: usize) -> Bytes {
        let taken = self.taken.get(&rabbit).map_or(Bytes::ZERO, |(bytes, _)| *bytes);
        (self.space)(&self.ledger.rabbits[rabbit]) - taken
    }

    fn accepts(&self, rabbit: usize, need: &Need) -> bool {
        let usage = &self.ledger.rabbits[rabbit];
        let ours = self.taken.get(&rabbit).map(|(_, keys)| keys.as_slice()).unwrap_or_default();
        usage.is_fit()
            && need.rabbit_labels.iter().all(|label| self.node_map.rabbits()[rabbit].labels.contains(label))
            && !need.exclusive.iter().any(|key| usage.exclusive.contains(key) || ours.contains(&key))
    }

    /// How many allocations of `bytes` an accepting rabbit can take.
    fn slots(&self, rabbit: usize, need: &Need, bytes: Bytes) -> u32 {
        let most = if need.exclusive.is_empty() { u32::MAX } else { 1 };
        self.free(rabbit).holds(bytes).min(most.into()) as u32
    }

    fn beside_nodes(&self, need: &Need, count_for: impl Fn(u32) -> u32) -> Result<Shape, SpaceNeeded> {
        let bytes = need.bytes.max(self.ledger.smallest_allocation);
        let own = self.shares.range(..self.node_map.rabbitless());
        let counts: Vec<_> = own.map(|(&rabbit, &nodes)| (rabbit, count_for(nodes))).collect();
        let lacks_space = |&&(rabbit, count): &&(_, _)| {
            !self.accepts(rabbit, need) || self.slots(rabbit, need, bytes) < count
        };
        match counts.iter().find(lacks_space) {
            Some(&(rabbit, count)) => Err(SpaceNeeded::OnRabbit {
                count,
                bytes,
                kind: need.label.clone(),
                rabbit: self.node_map.rabbits()[rabbit].name.clone(),
            }),
            None => Ok((bytes, counts)),
        }
    }

    /// Equal allocations on the job's own rabbits if they can take them, and otherwise on any.
    fn across(&self, need: &Need, count: Option<u32>, scale: Option<u32>) -> Result<Shape, SpaceNeeded> {
        let own = self.pool(need, self.shares.range(..self.node_map.rabbitless()).map(|(&rabbit, _)| rabbit));
        let wanted = scaled(own.len().max(1) as u32, scale);
        let fit = |pool: &[usize]| match count {
            Some(count) => self.spread(pool, need, count),
            None => target_counts(need, wanted, pool.len() as u32)
                .find_map(|count| self.spread(pool, need, count)),
        };
        let anywhere = || fit(&self.pool(need, 0..self.node_map.rabbitless()));
        let in_pool = need.pool().map(|pool| SpaceNeeded::InPool { bytes: need.bytes, pool });
        fit(&own).or_else(anywhere).ok_or_else(|| {
            in_pool.unwrap_or_else(|| SpaceNeeded::Lustre {
                bytes: need.bytes,
                target: need.label.clone(),
                count,
                exclusive: need.exclusive.first().cloned(),
                // Every rabbit has NNF's own label, so only one that the site added explains anything.
                label: need.rabbit_labels.iter().find(|label| !label.ends_with("/storage=Rabbit")).cloned(),
            })
        })
    }

    /// Those of `rabbits` that accept the need: the ones with most of the job's nodes first, then the emptiest.
    fn pool(&self, need: &Need, rabbits: impl Iterator<Item = usize>) -> Vec<usize> {
        let mut pool: Vec<_> = rabbits.filter(|&rabbit| self.accepts(rabbit, need)).collect();
        pool.sort_by_cached_key(|&rabbit| Reverse((self.nodes_on(rabbit), self.free(rabbit))));
        pool
    }

    /// `count` equal allocations, spread over the pool round-robin.
    fn spread(&self, pool: &[usize], need: &Need, count: u32) -> Option<Shape> {
        let bytes = need.bytes.split(count.into()).max(self.ledger.smallest_allocation);
        let slots: Vec<u32> = pool.iter().map(|&rabbit| self.slots(rabbit, need, bytes)).collect();
        if count == 0 || slots.iter().map(|&slots| u64::from(slots)).sum::<u64>() < count.into() {
            return None;
        }
        let (mut placed, mut left) = (vec![0; pool.len()], count);
        while left > 0 {
            for (placed, &slots) in placed.iter_mut().zip(&slots) {
                if left > 0 && *placed < slots {
                    (*placed, left) = (*placed + 1, left - 1);
                }
            }
        }
        Some((bytes, pool.iter().copied().zip(placed).filter(|(_, placed)| *placed > 0).collect()))
    }
}

/// Scale 1 is one target, 5 is one on each of the job's rabbits, and 10 is four on each.
fn scaled(rabbits: u32, scale: Option<u32>) -> u32 {
    match scale.unwrap_or(5).clamp(1, 10) {
        scale @ ..=5 => 1 + ((rabbits - 1) * (scale - 1)).div_ceil(4),
        scale => rabbits * (1 + (scale - 5).div_ceil(2)),
    }
}

/// How many targets to try on so many `rabbits`, best first: as many as are `wanted`; then more, which
/// fit smaller gaps; then fewer, which lose less to the smallest allocation.
fn target_counts(need: &Need, wanted: u32, rabbits: u32) -> impl Iterator<Item = u32> {
    let each = if need.exclusive.is_empty() { MOST_TARGETS_PER_RABBIT } else { 1 };
    let most = if need.label.contains("mdt") { MOST_MDTS.min(rabbits * each) } else { rabbits * each };
    let wanted = wanted.min(most).max(1);
    let doubling = successors(Some(wanted), |count| Some(count * 2)).take_while(|count| *count <= most);
    let evenly = (1..=each).map(|each| each * rabbits).filter(|count| (wanted..=most).contains(count));
    let more: BTreeSet<_> = doubling.chain(evenly).collect();
    let fewer = successors(Some(wanted / 2), |count| Some(count / 2)).take_while(|count| *count > 0);
    more.into_iter().chain(fewer)
}
