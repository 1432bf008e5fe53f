//! What the name of a persistent volume means to a job: the one lookup, for every kind of job.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::candidate::Pin;
use super::reason::{Refusal, VolumeRefusal, VolumeWait, Wait};
use super::{Candidate, Policy, QueueState, Readiness, Seniority, Spec, policy};
use crate::directive::Command;
use crate::model::{
    Access, Bytes, Expiry, ExpiryStage, FsType, JobId, Machine, Readers, Volume, VolumeName, VolumeState,
    nearest,
};

/// The volumes that exist, and those that queued jobs will create or destroy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registry {
    pub(super) volumes: Arc<BTreeMap<VolumeName, Volume>>,
    creators: BTreeMap<VolumeName, Creator>,
    pub(super) destroyers: BTreeMap<VolumeName, Destroyer>,
    /// The names that a stopped job may or may not have created or destroyed, with that job's label.
    pub(super) in_doubt: BTreeMap<VolumeName, String>,
    #[serde(default)]
    readers: Readers,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Creator {
    id: JobId,
    label: String,
    owner: u32,
    kind: FsType,
    bytes: Bytes,
    /// Its seniority, while it depends on another job, which could be any that is older.
    dependent: Option<Seniority>,
}

/// A destroy job that nothing but the volume's users holds back.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Destroyer {
    pub id: JobId,
    pub label: String,
    /// The last user that it lets in.
    pub closed_after: Seniority,
}

/// A name that a job may go on with.
pub(super) struct Resolved {
    pub pin: Pin,
    /// Why the volume cannot be had yet.
    pub wait: Option<Wait>,
}

/// Why a finished job failed, if it did.
pub(super) type Failures<'a> = &'a dyn Fn(JobId) -> Option<String>;

impl Registry {
    pub(super) fn of(machine: &Machine) -> Self {
        Self { volumes: machine.volumes.clone(), readers: machine.abilities.readers, ..Self::default() }
    }

    /// May `spec` create `name`, on `nodes` nodes?
    pub(super) fn check_creation(
        &self,
        spec: &Spec,
        name: &VolumeName,
        nodes: u32,
        policy: &Policy,
    ) -> Result<(), Refusal> {
        if let Some(creator) = self.creators.get(name) {
            return Err(Refusal::AlreadyCreating { volume: name.clone(), job: creator.label.clone() });
        }
        if self.volumes.contains_key(name) {
            return Err(Refusal::Volume(name.clone(), VolumeRefusal::Exists));
        }
        let uid = spec.owner.uid;
        let made = self
            .volumes
            .iter()
            .filter(|(name, volume)| volume.owner == uid && !self.creators.contains_key(*name));
        let coming =
            self.creators.values().filter(|creator| creator.owner == uid).map(|creator| creator.bytes);
        policy.check_quota(made.map(|(_, volume)| volume.bytes).chain(coming).sum(), total_bytes(spec, nodes))
    }

    pub(super) fn enter_creator(&mut self, Candidate { spec, queue_state, .. }: &Candidate, nodes: u32) {
        let dependent =
            matches!(queue_state, QueueState::Queued(Readiness::Dependent | Readiness::Unsatisfiable))
                .then_some(spec.seniority);
        for command in spec.commands() {
            let Command::CreatePersistent { name, kind, .. } = command else { continue };
            let (id, label, owner) = (spec.id, spec.label.clone(), spec.owner.uid);
            self.creators.insert(
                name.clone(),
                Creator { id, label, owner, kind: *kind, bytes: total_bytes(spec, nodes), dependent },
            );
        }
    }

    /// May `spec` use or destroy `name`? `pin` is what the name meant to it before.
    pub(super) fn find(
        &self,
        spec: &Spec,
        name: &VolumeName,
        pin: Option<&Pin>,
        failures: Failures,
    ) -> Result<Resolved, Refusal> {
        let (creator, volume) = (self.creators.get(name), self.volumes.get(name));
        let refuse = |why| Err(Refusal::Volume(name.clone(), why));
        match pin {
            Some(Pin::MadeBy(id)) if creator.is_none_or(|creator| creator.id != *id) => {
                if let Some(failure) = failures(*id) {
                    return refuse(VolumeRefusal::NotCreated(failure));
                }
            }
            Some(Pin::Identity(identity)) if volume.is_none_or(|volume| volume.identity != *identity) => {
                let recreated = volume.is_some() || creator.is_some();
                return refuse(if recreated { VolumeRefusal::Recreated } else { VolumeRefusal::Destroyed });
            }
            _ => {}
        }
        let (resolved, owner, access, kind) = match (creator, volume) {
            (Some(Creator { label, dependent: Some(creator), .. }), _)
                if pin.is_none() && spec.seniority < *creator =>
            {
                return Err(Refusal::CreatorMayDepend { volume: name.clone(), job: label.clone() });
            }
            (Some(creator), _) => {
                let wait = Some(Wait::Creator { volume: name.clone(), job: creator.label.clone() });
                (Resolved { pin: Pin::MadeBy(creator.id), wait }, creator.owner, Access::None, creator.kind)
            }
            (None, Some(volume)) => {
                // Who is in a group is for the back end to find out, since that can take long.
                let shared = Access::of(&volume.details.shares, spec.owner.uid, |_| true);
                let access = if volume.shared { Access::Write } else { shared };
                (resolve_existing(name, volume, spec, pin)?, volume.owner, access, volume.kind)
            }
            (None, None) => return Err(self.missing(name)),
        };
        let destroying = spec.destroys().is_some();
        match access {
            _ if owner == spec.owner.uid => {}
            _ if destroying || access == Access::None => {
                return refuse(VolumeRefusal::NotOwner { owner, destroy: destroying });
            }
            Access::Read if !spec.only_reads(name) => return refuse(VolumeRefusal::ReadOnly),
            _ => {}
        }
        policy::check_use(spec, name, kind, &self.volumes, self.readers)?;
        match self.destroyers.get(name) {
            Some(destroyer)
                if destroyer.id != spec.id && (destroying || spec.seniority > destroyer.closed_after) =>
            {
                refuse(VolumeRefusal::BeingDestroyedBy { job: destroyer.label.clone() })
            }
            _ => Ok(resolved),
        }
    }

    pub(super) fn changers(&self, name: &VolumeName) -> impl Iterator<Item = JobId> {
        let creator = self.creators.get(name).map(|creator| creator.id);
        creator.into_iter().chain(self.destroyers.get(name).map(|destroyer| destroyer.id))
    }

    fn missing(&self, name: &VolumeName) -> Refusal {
        match nearest(name, self.volumes.keys().chain(self.creators.keys()).map(AsRef::as_ref)) {
            Some(similar) => Refusal::MisspelledVolume { volume: name.clone(), similar: similar.into() },
            None => Refusal::UnknownVolume(name.clone()),
        }
    }
}

fn resolve_existing(
    name: &VolumeName,
    volume: &Volume,
    spec: &Spec,
    pin: Option<&Pin>,
) -> Result<Resolved, Refusal> {
    if let Some(Expiry { stage: ExpiryStage::Closed(closed), .. }) = volume.details.expiry
        && pin.is_none()
        && spec.destroys().is_none()
        && spec.seniority.0[0] >= closed.0 / 1000 * 1000
    {
        return Err(Refusal::Expired(name.clone()));
    }
    let wait = match volume.state {
        VolumeState::Destroying => return Err(Refusal::Volume(name.clone(), VolumeRefusal::BeingDestroyed)),
        _ if spec.destroys().is_some() => None,
        VolumeState::Creating => Some(VolumeWait::CreatedOutside),
        VolumeState::Degraded => Some(VolumeWait::Degraded),
        // With no slices to go by, a job would be free to land on the wrong rabbit.
        VolumeState::Active | VolumeState::Damaged if volume.kind.is_sliced() && volume.slices.is_empty() => {
            Some(VolumeWait::NoSlices)
        }
        VolumeState::Active | VolumeState::Damaged => None,
    };
    Ok(Resolved {
        pin: Pin::Identity(volume.identity.clone()),
        wait: wait.map(|why| Wait::Volume(name.clone(), why)),
    })
}

fn total_bytes(spec: &Spec, nodes: u32) -> Bytes {
    let total = |(kind, bytes): (FsType, Bytes)| if kind.is_sliced() { bytes * nodes.into() } else { bytes };
    spec.commands().filter_map(Command::new_volume).map(total).sum()
}
