//! What one job asks of the machine, with its persistent volumes resolved.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};

use super::clients::ClientMap;
use super::node_map::Shares;
use super::reason::{ExclusionReason, Listed, Slices, SlicesOn};
use super::{NodeMap, Spec};
use crate::directive::{Command, Directive};
use crate::model::{
    Bytes, FsType, Need, NodeSet, Pool, PoolName, RabbitName, Request, Size, Spread, Volume, VolumeName,
    hostlist,
};

/// What the directives would need if a back end added nothing. Proposal gives the real figures.
pub fn estimate(directives: &[Directive], pools: &[Pool]) -> Vec<Need> {
    let need = |(directive, text): (usize, &Directive)| {
        let (kind, bytes) = text.command().new_volume()?;
        let pool = Pool::choose(pools, kind, bytes, text.profile()).ok();
        let (label, spread) = match kind {
            FsType::Lustre if pool.is_some() => (FsType::SHARED, Spread::Single),
            FsType::Lustre => ("ost", Spread::Across { count: None, scale: None }),
            sliced => (sliced.name(), Spread::PerNode),
        };
        Some(Need {
            directive,
            label: label.into(),
            spread,
            bytes,
            rabbit_labels: pool.iter().map(|pool| pool.name.label()).collect(),
            exclusive: Vec::new(),
        })
    };
    directives.iter().enumerate().filter_map(need).collect()
}

impl Command {
    /// The type and capacity of the volume that this makes, if it makes one and says how large.
    pub fn new_volume(&self) -> Option<(FsType, Bytes)> {
        match self {
            Self::JobDw { kind, capacity, .. } => Some((*kind, *capacity)),
            Self::CreatePersistent { kind, capacity, .. } => Some((*kind, (*capacity)?)),
            _ => None,
        }
    }
}

impl Need {
    pub fn pool(&self) -> Option<PoolName> {
        PoolName::among(&self.rabbit_labels)
    }

    pub(super) fn is_local(&self) -> bool {
        matches!(self.spread, Spread::PerNode | Spread::PerRabbit)
    }
}

/// Within one plan, jobs with equal demands get equal answers.
#[derive(Clone)]
pub(super) struct Demand<'a> {
    pub request: &'a Request,
    pub needs: Cow<'a, [Need]>,
    /// The persistent volumes that it uses and that exist.
    pub volumes: Vec<(&'a VolumeName, &'a Volume)>,
    /// Whether its space stays in use after the job.
    pub persists: bool,
    /// A container runs on the rabbits of the job's nodes.
    has_container: bool,
}

impl<'a> Demand<'a> {
    pub fn of(
        spec: &'a Spec,
        needs: Option<&'a [Need]>,
        volumes: &'a BTreeMap<VolumeName, Volume>,
        pools: &[Pool],
    ) -> Self {
        let laid_out = |(_, volume): &(_, &Volume)| !volume.slices.is_empty();
        Self {
            request: &spec.request,
            needs: needs.map_or_else(|| estimate(&spec.directives, pools).into(), Cow::Borrowed),
            volumes: spec.uses().filter_map(|name| volumes.get_key_value(name)).filter(laid_out).collect(),
            persists: spec.creates().is_some(),
            has_container: spec.commands().any(|command| matches!(command, Command::Container { .. })),
        }
    }

    /// The needs that must be met on the rabbits of the job's own nodes.
    pub fn local_needs(&self) -> impl Iterator<Item = &Need> {
        self.needs.iter().filter(|need| need.is_local())
    }

    /// The needs that any rabbit can meet.
    pub fn floating_needs(&self) -> impl Iterator<Item = &Need> {
        self.needs.iter().filter(|need| !need.is_local())
    }

    /// What the needs of one `spread` take together, each raised to the smallest allocation.
    pub fn bytes(&self, spread: Spread, smallest_allocation: Bytes) -> Bytes {
        let needs = self.needs.iter().filter(|need| need.spread == spread);
        needs.map(|need| need.bytes.max(smallest_allocation)).sum()
    }

    pub fn sliced_volumes(&self) -> impl Iterator<Item = &(&'a VolumeName, &'a Volume)> {
        self.volumes.iter().filter(|(_, volume)| volume.kind.is_sliced())
    }

    pub fn needs_a_rabbit(&self) -> bool {
        self.has_container || self.local_needs().next().is_some() || self.sliced_volumes().next().is_some()
    }

    pub fn mounts_a_volume(&self) -> bool {
        !self.persists && (!self.needs.is_empty() || !self.volumes.is_empty())
    }

    /// The CSI pool of each volume that it makes.
    fn new_pools<'m>(&self, node_map: &'m NodeMap) -> impl Iterator<Item = &'m ClientMap> {
        self.floating_needs().filter_map(|need| node_map.clients.get(&*need.pool()?))
    }

    /// The nodes that cannot mount its volumes from CSI pools: ever, and unless `at_best`, for now.
    pub fn excluded_clients(&self, node_map: &NodeMap, at_best: bool) -> Vec<(NodeSet, ExclusionReason)> {
        let pool_of = |volume: &Volume| node_map.clients.get(volume.slices.keys().next()?);
        let used =
            self.volumes.iter().filter_map(|&(name, volume)| Some((pool_of(volume)?, Some((name, volume)))));
        let pools: Vec<_> = self.new_pools(node_map).map(|pool| (pool, None)).chain(used).collect();
        let unfit = pools.iter().filter(|_| !at_best).flat_map(|(pool, _)| pool.unfit());
        pools.iter().flat_map(|(pool, volume)| pool.barred(*volume)).chain(unfit).collect()
    }

    /// The job must lie within one of these sets, since each new volume is made in one place.
    pub fn places(&self, node_map: &NodeMap) -> Vec<NodeSet> {
        let can_straddle = self.mounts_a_volume() && self.request.size != Size::Nodes(1);
        let pools = self.new_pools(node_map).filter(|_| can_straddle);
        pools.fold(vec![node_map.cluster.all()], |sets, pool| pool.divide(sets))
    }

    /// How many such jobs could be on one node at once.
    pub fn sharing(&self, node_map: &NodeMap) -> u64 {
        self.request.shared_cores.map_or(1, |cores| (node_map.most_cores() / cores.max(1)).max(1).into())
    }

    /// The most nodes that the job may have on each rabbit, if its volumes set a limit.
    pub fn ceilings(&self, node_map: &NodeMap) -> Option<Shares> {
        let (_, first) = self.sliced_volumes().next()?;
        let ceiling = |(rabbit, slices): (&RabbitName, &u32)| {
            let others = self.sliced_volumes().skip(1).map(|(_, volume)| volume.slices.get(rabbit).copied());
            let fewest = others.fold(Some(*slices), Option::min).filter(|slices| *slices > 0)?;
            Some((node_map.topology.position(rabbit)?, fewest))
        };
        Some(first.slices.iter().filter_map(ceiling).collect())
    }

    pub fn sliced_names(&self) -> Listed<VolumeName> {
        self.sliced_volumes().map(|&(name, _)| name.clone()).collect()
    }

    pub fn slices(&self) -> Listed<Slices> {
        let slices = |&(name, volume): &(&VolumeName, &Volume)| {
            let mut shares: Vec<_> = volume.slices.iter().collect();
            shares.sort_by(|a, b| hostlist::name_order(a.0, b.0));
            let shares = shares.into_iter().map(|(rabbit, count)| SlicesOn(*count, rabbit.clone())).collect();
            Slices { volume: name.clone(), total: volume.slices.values().sum(), shares }
        };
        self.sliced_volumes().map(slices).collect()
    }

    fn names(&self) -> impl Iterator<Item = &VolumeName> {
        self.volumes.iter().map(|(name, _)| *name)
    }
}

impl PartialEq for Demand<'_> {
    fn eq(&self, other: &Self) -> bool {
        (self.request, &self.needs, self.persists) == (other.request, &other.needs, other.persists)
            && self.has_container == other.has_container
            && self.names().eq(other.names())
    }
}

impl Eq for Demand<'_> {}

impl Hash for Demand<'_> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.request, &self.needs).hash(hasher);
        self.names().for_each(|name| name.hash(hasher));
    }
}
