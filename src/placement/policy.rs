//! What the site and the back end allow, wherever the job would go.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Spec;
use super::reason::{Refusal, VolumeRefusal};
use crate::directive::{Command, Crossing, Directive, Location};
use crate::model::{Abilities, Bytes, FsType, Readers, Volume, VolumeName};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    /// For each node of a job.
    pub maximums: BTreeMap<FsType, Bytes>,
    pub persistent_per_user: Option<Bytes>,
    /// If set, the one user besides root who may create persistent volumes.
    pub only_creator: Option<u32>,
    #[serde(default)]
    pub max_lifetime: Option<Duration>,
    /// Whether jobs copy in before they have their nodes.
    #[serde(default)]
    pub stages_ahead: bool,
}

impl Policy {
    /// `nodes` is how many the job will have.
    pub(super) fn check(&self, spec: &Spec, abilities: &Abilities, nodes: u32) -> Result<(), Refusal> {
        let uid = spec.owner.uid;
        if let Some(only) = abilities.only_user.filter(|only| *only != uid) {
            return Err(Refusal::OtherUser { only, uid });
        }
        if !abilities.containers
            && spec.commands().any(|command| matches!(command, Command::Container { .. }))
        {
            return Err(Refusal::NoContainers);
        }
        if spec.creates().is_some() && self.only_creator.is_some_and(|creator| ![0, creator].contains(&uid)) {
            return Err(Refusal::CreationRestricted);
        }
        if let Some((asked, most)) =
            spec.directives.iter().find_map(Directive::lifetime).zip(self.max_lifetime)
            && asked > most
        {
            return Err(Refusal::OverLifetime { asked, most });
        }
        for (&kind, &most) in &self.maximums {
            let volumes = spec.commands().filter_map(Command::new_volume);
            let asked: Bytes = volumes.filter(|(asked, _)| *asked == kind).map(|(_, bytes)| bytes).sum();
            let per_node = if kind.is_sliced() { asked } else { asked.split(nodes.into()) };
            if per_node > most {
                return Err(Refusal::OverMaximum { asked: per_node, kind, nodes, most });
            }
        }
        Ok(())
    }

    /// Whether a volume may have `each` in each slice, and so `more` on top of what its owner has `held`.
    pub fn check_growth(&self, kind: FsType, each: Bytes, held: Bytes, more: Bytes) -> Result<(), Refusal> {
        match self.maximums.get(&kind) {
            Some(&most) if kind.is_sliced() && each > most => {
                Err(Refusal::OverMaximum { asked: each, kind, nodes: 1, most })
            }
            _ => self.check_quota(held, more),
        }
    }

    pub(super) fn check_quota(&self, held: Bytes, asked: Bytes) -> Result<(), Refusal> {
        match self.persistent_per_user {
            Some(most) if held + asked > most => Err(Refusal::OverQuota { held, asked, most }),
            _ => Ok(()),
        }
    }
}

/// The rules for directives that need a persistent volume's type, which its `persistentdw` line does not give.
pub(super) fn check_use(
    spec: &Spec,
    name: &VolumeName,
    kind: FsType,
    volumes: &BTreeMap<VolumeName, Volume>,
    readers: Readers,
) -> Result<(), Refusal> {
    let kind_of =
        |volume: &VolumeName| if volume == name { Some(kind) } else { Some(volumes.get(volume)?.kind) };
    let is_within = |end: &Location| matches!(end, Location::Persistent { volume, .. } if volume == name);
    let is_per_node = |directive: &Directive| directive.has_symbol('n') && directive.ends().any(is_within);
    let refusal = match (kind, spec.only_reads(name)) {
        (FsType::Raw, true) => Some(VolumeRefusal::RawReader),
        (FsType::Xfs | FsType::Gfs2, true) if readers == Readers::TrustedOnLustre => {
            Some(VolumeRefusal::SlicedReader)
        }
        (FsType::Lustre, _) if spec.directives.iter().any(is_per_node) => Some(VolumeRefusal::NoNodeIndex),
        _ => None,
    };
    refusal.map_or(Ok(()), |why| Err(Refusal::Volume(name.clone(), why)))?;
    spec.commands().try_for_each(|command| match (command, kind) {
        (Command::CopyIn { source, destination } | Command::CopyOut { source, destination }, FsType::Raw)
            if is_within(source) || is_within(destination) =>
        {
            Err(Refusal::Volume(name.clone(), VolumeRefusal::RawCopy))
        }
        (Command::CopyIn { source, destination } | Command::CopyOut { source, destination }, _)
            if (is_within(source) || is_within(destination))
                && crossing(spec, command, kind_of) == Some(Crossing::Impossible) =>
        {
            Err(Refusal::Volume(name.clone(), VolumeRefusal::ImpossibleCopy))
        }
        (Command::Container { persistent }, FsType::Xfs) if persistent.contains(name) => {
            Err(Refusal::Volume(name.clone(), VolumeRefusal::XfsInContainer))
        }
        _ => Ok(()),
    })
}

/// For a copy between volumes, one of which is persistent. The directive rules see to the others.
pub(super) fn crossing(
    spec: &Spec,
    command: &Command,
    kind_of: impl Fn(&VolumeName) -> Option<FsType>,
) -> Option<Crossing> {
    let kind = |end: &Location| match end {
        Location::Job { volume, .. } => spec.commands().find_map(|command| match command {
            Command::JobDw { name, kind, .. } if name == volume => Some(*kind),
            _ => None,
        }),
        Location::Persistent { volume, .. } => kind_of(volume),
        Location::Global(_) => None,
    };
    match command {
        Command::CopyIn { source, destination } | Command::CopyOut { source, destination }
            if [source, destination].iter().any(|end| matches!(end, Location::Persistent { .. })) =>
        {
            Crossing::of(matches!(command, Command::CopyIn { .. }), kind(source)?, kind(destination)?)
        }
        _ => None,
    }
}
