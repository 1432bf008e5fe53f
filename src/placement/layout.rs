//! Which rabbits get which allocations, once a job's nodes are known.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::{Ledger, Terrain};
use crate::model::{Allotment, Bytes, Need, Spread};

/// Lustre slows down with more metadata targets than a few dozen.
const MOST_MDTS: u32 = 32;
/// How far a file system is cut up to fit the space that is left.
const MOST_TARGETS_PER_RABBIT: u32 = 8;

/// One allotment for each need, in order. `nodes` counts the job's nodes in each of the terrain's
/// groups. The error names what there is no room for.
pub(super) fn lay_out(
    terrain: &Terrain,
    ledger: &Ledger,
    needs: &[Need],
    nodes: &[u32],
) -> Result<Vec<Allotment>, String> {
    let mut draft = Draft { terrain, ledger, nodes, taken: HashMap::new() };
    // The needs with the least choice go first.
    let mut order: Vec<_> = needs.iter().enumerate().collect();
    order.sort_by_key(|(_, need)| (need.spread != Spread::PerNode, need.exclusive.is_empty(), need.bytes));
    let mut allotments = Vec::new();
    for (position, need) in order {
        allotments.push((position, draft.place(need)?));
    }
    allotments.sort_by_key(|(position, _)| *position);
    Ok(allotments.into_iter().map(|(_, allotment)| allotment).collect())
}

struct Draft<'a> {
    terrain: &'a Terrain,
    ledger: &'a Ledger,
    nodes: &'a [u32],
    /// What this layout has so far put on each rabbit: bytes and exclusive keys.
    taken: HashMap<usize, (Bytes, Vec<&'a String>)>,
}

/// The size of each allocation, and how many go on each rabbit.
type Shape = (Bytes, Vec<(usize, u32)>);

impl<'a> Draft<'a> {
    fn place(&mut self, need: &'a Need) -> Result<Allotment, String> {
        let (bytes, counts) = match need.spread {
            Spread::PerNode => self.beside_nodes(need, |nodes| nodes)?,
            Spread::PerRabbit if self.own_rabbits().next().is_some() => self.beside_nodes(need, |_| 1)?,
            Spread::PerRabbit | Spread::Single => self.across(need, Some(1), None)?,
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
                .map(|&(rabbit, count)| (self.terrain.rabbits()[rabbit].name.clone(), count))
                .collect(),
            exclusive: need.exclusive.clone(),
        })
    }

    fn own_rabbits(&self) -> impl Iterator<Item = usize> {
        (0..self.terrain.rabbitless()).filter(|&rabbit| self.nodes[rabbit] > 0)
    }

    fn free(&self, rabbit: usize) -> Bytes {
        self.ledger.rooms[rabbit].free() - self.taken.get(&rabbit).map_or(Bytes::ZERO, |(bytes, _)| *bytes)
    }

    fn accepts(&self, rabbit: usize, need: &Need) -> bool {
        let room = &self.ledger.rooms[rabbit];
        let ours = self.taken.get(&rabbit).map(|(_, keys)| keys.as_slice()).unwrap_or_default();
        room.is_fit()
            && need.rabbit_labels.iter().all(|label| self.terrain.rabbits()[rabbit].labels.contains(label))
            && !need.exclusive.iter().any(|key| room.exclusive.contains(key) || ours.contains(&key))
    }

    /// How many allocations of `bytes` an accepting rabbit can take.
    fn slots(&self, rabbit: usize, need: &Need, bytes: Bytes) -> u32 {
        let most = if need.exclusive.is_empty() { u32::MAX } else { 1 };
        self.free(rabbit).holds(bytes).min(most.into()) as u32
    }

    fn beside_nodes(&self, need: &Need, count_for: impl Fn(u32) -> u32) -> Result<Shape, String> {
        let bytes = need.bytes.max(self.ledger.smallest_allocation);
        let counts: Vec<_> =
            self.own_rabbits().map(|rabbit| (rabbit, count_for(self.nodes[rabbit]))).collect();
        let lacks_room = |&&(rabbit, count): &&(_, _)| {
            !self.accepts(rabbit, need) || self.slots(rabbit, need, bytes) < count
        };
        match counts.iter().find(lacks_room) {
            Some(&(rabbit, count)) => {
                Err(format!("{count} x {bytes} of {} on {}", need.label, self.terrain.rabbits()[rabbit].name))
            }
            None => Ok((bytes, counts)),
        }
    }

    /// Equal allocations on the job's own rabbits if they can take them, and otherwise on any.
    fn across(&self, need: &Need, count: Option<u32>, scale: Option<u32>) -> Result<Shape, String> {
        let mut pool: Vec<_> =
            (0..self.terrain.rabbitless()).filter(|&rabbit| self.accepts(rabbit, need)).collect();
        pool.sort_by_cached_key(|&rabbit| (Reverse(self.nodes[rabbit]), Reverse(self.free(rabbit))));
        let own = pool.iter().take_while(|&&rabbit| self.nodes[rabbit] > 0).count();
        let most = if need.label.contains("mdt") { MOST_MDTS } else { u32::MAX };
        let wanted = scaled(own.max(1) as u32, scale).min(most);
        let fit = |pool: &[usize]| match count {
            Some(count) => self.deal(pool, need, count),
            None => {
                let rabbits = pool.len() as u32;
                let most = most.min(rabbits * MOST_TARGETS_PER_RABBIT);
                let wanted = if need.exclusive.is_empty() { wanted } else { wanted.min(rabbits) };
                let doubling = std::iter::successors(Some(wanted.max(1)), |count| Some(count * 2));
                let evenly = (1..=MOST_TARGETS_PER_RABBIT).map(|each| each * rabbits);
                let mut counts: Vec<_> = doubling.take_while(|count| *count <= most).chain(evenly).collect();
                counts.retain(|count| (wanted..=most).contains(count));
                counts.sort_unstable();
                counts.into_iter().find_map(|count| self.deal(pool, need, count))
            }
        };
        fit(&pool[..own]).or_else(|| fit(&pool)).ok_or_else(|| describe(need, count))
    }

    /// `count` equal allocations, dealt round the pool like cards.
    fn deal(&self, pool: &[usize], need: &Need, count: u32) -> Option<Shape> {
        let bytes = need.bytes.split(count.into()).max(self.ledger.smallest_allocation);
        let slots: Vec<u32> = pool.iter().map(|&rabbit| self.slots(rabbit, need, bytes)).collect();
        if count == 0 || slots.iter().map(|&slots| u64::from(slots)).sum::<u64>() < count.into() {
            return None;
        }
        let (mut dealt, mut left) = (vec![0; pool.len()], count);
        while left > 0 {
            for (dealt, &slots) in dealt.iter_mut().zip(&slots) {
                if left > 0 && *dealt < slots {
                    (*dealt, left) = (*dealt + 1, left - 1);
                }
            }
        }
        Some((bytes, pool.iter().copied().zip(dealt).filter(|(_, dealt)| *dealt > 0).collect()))
    }
}

/// Scale 1 is one target, 5 is one on each of the job's rabbits, and 10 is four on each.
fn scaled(rabbits: u32, scale: Option<u32>) -> u32 {
    match scale.unwrap_or(5).clamp(1, 10) {
        scale @ ..=5 => 1 + ((rabbits - 1) * (scale - 1)).div_ceil(4),
        scale => rabbits * (1 + (scale - 5).div_ceil(2)),
    }
}

fn describe(need: &Need, count: Option<u32>) -> String {
    let mut text = format!("{} of lustre {}", need.bytes, need.label);
    if let Some(count @ 2..) = count {
        text += &format!(" in {count} parts");
    }
    if let Some(key) = need.exclusive.first() {
        text += &format!(
            " on a rabbit that has no other {}",
            if key.is_empty() { "exclusive target" } else { key }
        );
    }
    let site_labels: Vec<_> =
        need.rabbit_labels.iter().filter(|label| !label.ends_with("/storage=Rabbit")).collect();
    if let Some(label) = site_labels.first() {
        text += &format!(" with label {label}");
    }
    text
}
