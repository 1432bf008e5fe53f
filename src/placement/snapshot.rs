//! The part of a plan that says "never", for use at submission on the scheduler's own thread.

use std::sync::Arc;

use super::demand::Demand;
use super::policy::crossing;
use super::reason::{Notice, Refusal};
use super::requirements::node_count;
use super::view::View;
use super::{Ledger, NodeMap, Policy, Registry, Spec};
use crate::directive::{Command, Location};
use crate::model::{Abilities, Expiry, ExpiryStage, JobId, Readers, Volume, VolumeName, VolumeState};

/// What was true at the last plan, less everything that can only say "not yet".
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub node_map: Arc<NodeMap>,
    pub registry: Registry,
    pub abilities: Abilities,
    pub policy: Policy,
}

impl Snapshot {
    /// Refuses only what is certain. `unsure` says which volumes may have been created or destroyed
    /// since this snapshot was taken.
    pub fn check(&self, spec: &Spec, unsure: impl Fn(&VolumeName) -> bool) -> Result<(), Refusal> {
        let unsure = |name: &VolumeName| unsure(name) || self.registry.in_doubt.contains_key(name);
        let ideal = Ledger::ideal(&self.node_map.topology, self.abilities.smallest_allocation);
        let at_best = View { node_map: &self.node_map, ledger: &ideal, busy: None };
        let mut demand = Demand::of(spec, None, &self.registry.volumes, &self.abilities.pools);
        demand.volumes.retain(|(name, _)| !unsure(name));
        let nodes = node_count(&self.node_map, &demand);
        for name in spec.volumes().filter(|name| !unsure(name)) {
            if spec.creates() == Some(name) {
                self.registry.check_creation(spec, name, nodes, &self.policy)?;
            } else {
                self.registry.find(spec, name, None, &|_| None)?;
            }
        }
        self.policy.check(spec, &self.abilities, nodes)?;
        if spec.destroys().is_some() { Ok(()) } else { Ok(at_best.check(&demand)?) }
    }

    /// The jobs that are creating or destroying the volume.
    pub fn changers(&self, name: &VolumeName) -> impl Iterator<Item = JobId> {
        self.registry.changers(name)
    }

    fn remarks(&self, spec: &Spec, name: &VolumeName, volume: &Volume) -> impl Iterator<Item = Notice> {
        let is_trusted = spec.only_reads(name) && self.abilities.readers != Readers::Enforced;
        let expiry = volume.details.expiry.and_then(|Expiry { at, stage }| match stage {
            ExpiryStage::Distant => None,
            ExpiryStage::Warned => Some(Notice::Expiring { volume: name.clone(), at }),
            ExpiryStage::Closed(_) => Some(Notice::Expired(name.clone())),
        });
        let copy = volume
            .details
            .unfinished_copy
            .clone()
            .map(|job| Notice::UnfinishedCopy { volume: name.clone(), job });
        [is_trusted.then(|| Notice::TrustedReader(name.clone())), expiry, copy].into_iter().flatten()
    }

    /// What the owner of a job on so many `nodes` should be told, though it will run.
    pub fn notices(&self, spec: &Spec, nodes: u32) -> Vec<Notice> {
        let demand = Demand::of(spec, None, &self.registry.volumes, &self.abilities.pools);
        let notice = |&(name, volume): &(&VolumeName, &Volume)| {
            let slices: u32 = volume.slices.values().sum();
            let is_it = |end: &Location| matches!(end, Location::Persistent { volume, .. } if volume == name);
            let is_copied = spec.commands().any(|command| {
                matches!(command, Command::CopyIn { source, destination, .. } | Command::CopyOut { source, destination, .. }
                    if is_it(source) || is_it(destination))
            });
            let copies = (is_copied && self.abilities.copies_every_slice)
                .then(|| Notice::CopiesEverySlice { volume: name.clone(), slices });
            let view = Notice::PartialView { volume: name.clone(), nodes, slices };
            std::iter::once(view).chain(copies).filter(move |_| nodes < slices)
        };
        let kind_of = |name: &VolumeName| Some(self.registry.volumes.get(name)?.kind);
        let crossings = spec.directives.iter().filter_map(|directive| {
            let crossing =
                crossing(spec, directive.command(), kind_of)?.by_nnf(self.abilities.copies_every_slice);
            Some(Notice::Crossing { crossing, directive: directive.text().into() })
        });
        let damaged = demand.volumes.iter().filter(|(_, volume)| volume.state == VolumeState::Damaged);
        let damaged = damaged.map(|&(name, _)| Notice::Damaged(name.clone()));
        let has_slices = demand.mounts_a_volume() && demand.needs_a_rabbit();
        let paths = (self.abilities.paths_differ && nodes > 1 && has_slices).then_some(Notice::PathsDiffer);
        let remarks = demand.volumes.iter().flat_map(|(name, volume)| self.remarks(spec, name, volume));
        damaged
            .chain(remarks)
            .chain(paths)
            .chain(demand.sliced_volumes().flat_map(notice))
            .chain(crossings)
            .collect()
    }
}
