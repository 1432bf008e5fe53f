//! Sets of nodes by their position in a [`Cluster`](super::Cluster), which under Flux is their rank.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{BitAnd, BitOr, Sub};
use std::str::FromStr;
use std::sync::Arc;

use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::hostlist::MOST_HOSTS;

/// Written as a Flux idset: `0-3,7`. Clones share their memory, since a long queue has one pick many times over.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct NodeSet(Arc<RoaringBitmap>);

impl NodeSet {
    /// The first `count` nodes.
    pub fn first(count: usize) -> Self {
        let mut set = RoaringBitmap::new();
        set.insert_range(0..count as u32);
        Self(set.into())
    }

    pub fn len(&self) -> u64 {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, node: usize) -> bool {
        self.0.contains(node as u32)
    }

    /// How many nodes are in both.
    pub fn overlap(&self, other: &Self) -> u64 {
        self.0.intersection_len(&other.0)
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.0.is_subset(&other.0)
    }

    pub fn insert(&mut self, node: usize) {
        Arc::make_mut(&mut self.0).insert(node as u32);
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> + '_ {
        self.0.iter().map(|node| node as usize)
    }
}

impl FromIterator<usize> for NodeSet {
    fn from_iter<I: IntoIterator<Item = usize>>(nodes: I) -> Self {
        Self(Arc::new(nodes.into_iter().map(|node| node as u32).collect()))
    }
}

impl Hash for NodeSet {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.0.len(), self.0.min(), self.0.max()).hash(hasher);
    }
}

macro_rules! set_operations {
    ($($operation:ident $method:ident),*) => {$(
        impl $operation for &NodeSet {
            type Output = NodeSet;
            fn $method(self, other: Self) -> NodeSet {
                NodeSet(Arc::new($operation::$method(&*self.0, &*other.0)))
            }
        }
    )*};
}
set_operations!(BitAnd bitand, BitOr bitor, Sub sub);

impl fmt::Display for NodeSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut nodes = self.0.iter();
        let mut separator = "";
        while let Some(run) = nodes.next_range() {
            match run.into_inner() {
                (first, last) if first == last => write!(f, "{separator}{first}")?,
                (first, last) => write!(f, "{separator}{first}-{last}")?,
            }
            separator = ",";
        }
        Ok(())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:.40} is not an id or a range such as 0-3")]
pub struct IdsetError(String);

impl FromStr for NodeSet {
    type Err = IdsetError;

    fn from_str(idset: &str) -> Result<Self, IdsetError> {
        let id = |text: &str| text.parse::<u32>().ok().filter(|id| (*id as usize) < MOST_HOSTS);
        let mut set = RoaringBitmap::new();
        for range in idset.trim_matches(['[', ']']).split(',').filter(|range| !range.is_empty()) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last) = id(first).zip(id(last)).ok_or_else(|| IdsetError(range.into()))?;
            set.insert_range(first.min(last)..=first.max(last));
        }
        Ok(Self(set.into()))
    }
}

impl From<NodeSet> for String {
    fn from(set: NodeSet) -> Self {
        set.to_string()
    }
}

impl TryFrom<String> for NodeSet {
    type Error = IdsetError;
    fn try_from(idset: String) -> Result<Self, IdsetError> {
        idset.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idsets_go_both_ways() {
        let set: NodeSet = "[7,0-3]".parse().unwrap();
        assert_eq!(set, [0, 1, 2, 3, 7].into_iter().collect());
        assert_eq!(set.to_string(), "0-3,7");
        assert!("0-4000000000".parse::<NodeSet>().is_err());
    }
}
