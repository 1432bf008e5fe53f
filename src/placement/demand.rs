//! What one job asks of the machine, with its persistent volumes resolved.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::{Ask, Terrain};
use crate::directive::{Command, Directive};
use crate::model::{Bytes, FsType, Need, Request, Spread, Volume, VolumeName, counted, hostlist};

/// What the directives would need if a back end added nothing. Proposal gives the real figures.
pub fn estimate(directives: &[Directive]) -> Vec<Need> {
    let need = |(directive, text): (usize, &Directive)| {
        let (kind, bytes) = text.command().new_volume()?;
        let (label, spread) = match kind {
            FsType::Lustre => ("ost", Spread::Across { count: None, scale: None }),
            sliced => (sliced.name(), Spread::PerNode),
        };
        Some(Need {
            directive,
            label: label.into(),
            spread,
            bytes,
            rabbit_labels: Vec::new(),
            exclusive: Vec::new(),
        })
    };
    directives.iter().enumerate().filter_map(need).collect()
}

impl Command {
    /// The type and capacity of the volume that this makes, if it makes one and says how large.
    pub(super) fn new_volume(&self) -> Option<(FsType, Bytes)> {
        match self {
            Self::JobDw { kind, capacity, .. } => Some((*kind, *capacity)),
            Self::CreatePersistent { kind, capacity, .. } => Some((*kind, (*capacity)?)),
            _ => None,
        }
    }
}

pub(super) struct Demand<'a> {
    pub request: &'a Request,
    pub needs: Cow<'a, [Need]>,
    /// The persistent volumes that it uses and that exist.
    pub volumes: Vec<(&'a VolumeName, &'a Volume)>,
    /// Whether its space stays in use after the job.
    pub persists: bool,
}

impl<'a> Demand<'a> {
    pub fn of(ask: &'a Ask, needs: Option<&'a [Need]>, volumes: &'a BTreeMap<VolumeName, Volume>) -> Self {
        let laid_out = |(_, volume): &(_, &Volume)| !volume.slices.is_empty();
        Self {
            request: &ask.request,
            needs: needs.map_or_else(|| estimate(&ask.directives).into(), Cow::Borrowed),
            volumes: ask.uses().filter_map(|name| volumes.get_key_value(name)).filter(laid_out).collect(),
            persists: ask.creates().is_some(),
        }
    }

    pub fn per_node_needs(&self) -> impl Iterator<Item = &Need> {
        self.needs.iter().filter(|need| need.spread == Spread::PerNode)
    }

    /// The needs that any rabbit can meet.
    pub fn floating_needs(&self) -> impl Iterator<Item = &Need> {
        self.needs.iter().filter(|need| need.spread != Spread::PerNode)
    }

    pub fn per_node_bytes(&self, smallest_allocation: Bytes) -> Bytes {
        self.per_node_needs().map(|need| need.bytes.max(smallest_allocation)).sum()
    }

    pub fn sliced_volumes(&self) -> impl Iterator<Item = &(&'a VolumeName, &'a Volume)> {
        self.volumes.iter().filter(|(_, volume)| volume.kind.is_sliced())
    }

    pub fn needs_a_rabbit(&self) -> bool {
        self.per_node_needs().next().is_some() || self.sliced_volumes().next().is_some()
    }

    /// The most nodes that the job may have in each of the terrain's groups, if its volumes set a limit.
    pub fn ceilings(&self, terrain: &Terrain) -> Option<Vec<u32>> {
        let of_volume = |(_, volume): &(_, &Volume)| {
            let mut ceilings = vec![0; terrain.groups.len()];
            for (rabbit, &slices) in &volume.slices {
                if let Some(rabbit) = terrain.topology.position(rabbit) {
                    ceilings[rabbit] = slices;
                }
            }
            ceilings
        };
        self.sliced_volumes().map(of_volume).reduce(|a, b| a.iter().zip(b).map(|(&a, b)| a.min(b)).collect())
    }

    /// `volume data has 3 slices (2 on rabbit0, 1 on rabbit1)`, for each sliced volume.
    pub fn describe_slices(&self) -> String {
        let describe = |(name, volume): &(&VolumeName, &Volume)| {
            let total: u32 = volume.slices.values().sum();
            let mut shares: Vec<_> = volume.slices.iter().collect();
            shares.sort_by(|a, b| hostlist::name_order(a.0, b.0));
            let shares = listed(shares.iter().map(|(rabbit, count)| format!("{count} on {rabbit}")));
            format!("volume {name} has {} ({shares})", counted(total, "slice"))
        };
        listed(self.sliced_volumes().map(describe))
    }
}

/// The first few items, and how many more there are.
pub(super) fn listed(mut items: impl Iterator<Item = String>) -> String {
    let first = items.by_ref().take(4).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

/// How `count` nodes fall on the first slices, rabbits in name order. `None` if there are too few.
pub(super) fn first_slices(ceilings: &[u32], count: u32) -> Option<Vec<u32>> {
    let mut left = count;
    let take = |&ceiling: &u32| {
        let taken = ceiling.min(left);
        left -= taken;
        taken
    };
    let quota = ceilings.iter().map(take).collect();
    (left == 0).then_some(quota)
}
