//! What a job asks of its nodes. Pure.

use std::sync::Arc;

use super::{constraint, gres};
use crate::model::{Cluster, Filter, Request, Size, hostlist};

/// What Slurm says of a job's nodes, at submission or in the queue. Empty is unset.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Wanted {
    pub least: Option<u32>,
    pub most: Option<u32>,
    pub required: String,
    pub excluded: String,
    pub partitions: String,
    pub reservations: String,
    pub features: String,
    /// On each node.
    pub cpus: u32,
    /// Set if the job gave no node count, so that `least` and `most` are only Slurm's estimate.
    pub total_cpus: Option<u32>,
    /// MiB, for each node or for each CPU.
    pub memory: u64,
    /// Generic resources: those for each node, socket or task, and those for the whole job.
    pub gres_each: String,
    pub gres_total: String,
    pub exclusive: bool,
}

/// The feature that stands for being in a partition or a reservation.
pub(super) fn feature(kind: &str, name: &str) -> String {
    format!("{kind}:{name}")
}

pub(super) const PARTITION: &str = "partition";
pub(super) const RESERVATION: &str = "reservation";

impl Wanted {
    pub fn has_partitions_in(&self, cluster: &Cluster) -> bool {
        let mut features = self.partitions.split_terminator(',').map(|name| feature(PARTITION, name));
        features.all(|feature| cluster.nodes().iter().any(|node| node.features.contains(&feature)))
    }

    pub fn request(&self) -> Request {
        let listed = hostlist::expand(&self.required).map_or(0, |nodes| nodes.len() as u32);
        // From 23.02, a list longer than the count offers a choice.
        let is_choice = self.most.is_some_and(|most| most < listed);
        let least = self.least.unwrap_or(1).max(if is_choice { 1 } else { listed });
        let any_of = |kind: &str, names: &str| {
            Filter::Any(names.split(',').map(|name| Filter::Feature(feature(kind, name))).collect())
        };
        let given = |text: &str| !text.is_empty();
        let filters = [
            given(&self.excluded).then(|| Filter::Not(Arc::new(Filter::Hosts(self.excluded.clone())))),
            given(&self.partitions).then(|| any_of(PARTITION, &self.partitions)),
            given(&self.reservations).then(|| any_of(RESERVATION, &self.reservations)),
            // One that an update has made too deep is left to Slurm.
            given(&self.features).then(|| {
                constraint::parse(&self.features, self.most.unwrap_or(u32::MAX)).unwrap_or_default()
            }),
            is_choice.then(|| Filter::Hosts(self.required.clone())),
            (self.cpus > 1).then_some(Filter::Fits { cores: self.cpus, gpus: 0 }),
        ];
        let size = match self.total_cpus.map(|total| total.div_ceil(self.cpus.max(1))) {
            Some(count @ 2..) => Size::Slots { count, cores: self.cpus.max(1), gpus: 0 },
            _ if self.most == Some(least) => Size::Nodes(least),
            _ => Size::AtLeast(least),
        };
        // Each node must have one of the job's, and a lone node must have them all.
        let shared = gres::parse(&self.gres_total)
            .map(|(name, all)| (name, if size == Size::Nodes(1) { all } else { 1 }));
        let resources =
            gres::parse(&self.gres_each).chain(shared).chain([(gres::MEMORY.into(), self.memory)]);
        let resources =
            resources.filter(|(_, least)| *least > 0).map(|(name, least)| Filter::Resource(name, least));
        Request {
            size,
            filter: Filter::All(filters.into_iter().flatten().chain(resources).collect()),
            required: if is_choice { String::new() } else { self.required.clone() },
            shared_cores: (!self.exclusive).then_some(self.cpus.max(1)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_is_exact_only_if_slurm_cannot_exceed_it() {
        let size = |least, most, required: &str| {
            Wanted { least, most, required: required.into(), ..Wanted::default() }.request().size
        };
        assert_eq!(size(Some(2), Some(2), ""), Size::Nodes(2));
        assert_eq!(size(Some(2), Some(4), ""), Size::AtLeast(2));
        assert_eq!(size(None, None, "c[0-2]"), Size::AtLeast(3));
        assert_eq!(size(Some(1), Some(1), "c[0-2]"), Size::Nodes(1));
    }

    #[test]
    fn tasks_without_a_node_count_are_packed_as_slurm_likes() {
        let wanted =
            Wanted { least: Some(4), most: Some(4), cpus: 2, total_cpus: Some(16), ..Wanted::default() };
        assert_eq!(wanted.request().size, Size::Slots { count: 8, cores: 2, gpus: 0 });
    }
}
