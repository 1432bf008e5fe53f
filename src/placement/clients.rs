//! Which nodes can mount a job's volumes from CSI pools.

use std::collections::BTreeMap;

use super::reason::ExclusionReason;
use crate::model::{Clients, Cluster, Health, NodeSet, PoolName, Segments, Volume, VolumeName, is_within};

/// One pool's [`Clients`] among the scheduler's nodes.
#[derive(Debug)]
pub(super) struct ClientMap {
    pool: PoolName,
    outsiders: NodeSet,
    places: BTreeMap<Segments, NodeSet>,
    /// The members that have yet to say where they are, and so may be anywhere.
    unplaced: NodeSet,
    unfit: Vec<(Health, NodeSet)>,
}

impl ClientMap {
    pub fn new(pool: PoolName, clients: &Clients, cluster: &Cluster) -> Self {
        let (mut listed, mut placed) = (NodeSet::default(), NodeSet::default());
        let (mut places, mut unfit) = (BTreeMap::<_, NodeSet>::new(), Vec::new());
        for group in &clients.groups {
            let nodes: NodeSet = group.nodes.iter().filter_map(|node| cluster.position(node)).collect();
            listed = &listed | &nodes;
            if let Some(place) = &group.place {
                placed = &placed | &nodes;
                let known = places.entry(place.clone()).or_default();
                *known = &*known | &nodes;
            }
            if group.health != Health::Ready {
                unfit.push((group.health.clone(), nodes));
            }
        }
        let unlisted = &cluster.all() - &listed;
        let outsiders = if clients.is_for_all { NodeSet::default() } else { unlisted.clone() };
        unfit.push((Health::silent(), &unlisted - &outsiders));
        Self { pool, unplaced: &(&cluster.all() - &outsiders) - &placed, outsiders, places, unfit }
    }

    /// The nodes that will never mount a new volume, or else this persistent one.
    pub fn barred(
        &self,
        volume: Option<(&VolumeName, &Volume)>,
    ) -> impl Iterator<Item = (NodeSet, ExclusionReason)> {
        let elsewhere = volume.map(|(name, volume)| {
            let places = self.places.iter().filter(|(place, _)| !is_within(place, &volume.places));
            (places.flat_map(|(_, nodes)| nodes.iter()).collect(), ExclusionReason::OutOfReach(name.clone()))
        });
        [(self.outsiders.clone(), ExclusionReason::NotInPool(self.pool.clone()))].into_iter().chain(elsewhere)
    }

    /// The nodes that cannot mount anything for now.
    pub fn unfit(&self) -> impl Iterator<Item = (NodeSet, ExclusionReason)> {
        let reason = |health: &Health| ExclusionReason::UnfitClient(self.pool.clone(), health.clone());
        self.unfit.iter().map(move |(health, nodes)| (nodes.clone(), reason(health)))
    }

    /// Cuts up sets of nodes until one new volume can serve the whole of each.
    pub fn divide(&self, sets: Vec<NodeSet>) -> Vec<NodeSet> {
        if self.places.len() < 2 {
            return sets;
        }
        let parts = |set: NodeSet| self.places.values().map(move |nodes| &set & &(nodes | &self.unplaced));
        sets.into_iter().flat_map(parts).filter(|part| !part.is_empty()).collect()
    }
}
