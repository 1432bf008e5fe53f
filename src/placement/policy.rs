//! What the site and the back end allow, wherever the job would go.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Spec;
use crate::directive::{Command, Location};
use crate::model::{Abilities, Bytes, FsType, VolumeName, counted};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    /// For each node of a job.
    pub maximums: BTreeMap<FsType, Bytes>,
    pub persistent_per_user: Option<Bytes>,
    /// If set, the one user besides root who may create persistent volumes.
    pub only_creator: Option<u32>,
}

impl Policy {
    /// `nodes` is how many the job will have.
    pub(super) fn check(&self, spec: &Spec, abilities: &Abilities, nodes: u32) -> Result<(), String> {
        let uid = spec.owner.uid;
        if let Some(only) = abilities.only_user.filter(|only| *only != uid) {
            return Err(format!(
                "the local back end is not running as root, so it serves uid {only} alone, not uid {uid}"
            ));
        }
        if !abilities.containers
            && spec.commands().any(|command| matches!(command, Command::Container { .. }))
        {
            return Err("the local back end cannot run a container; remove the #DW container line".into());
        }
        if spec.creates().is_some() && self.only_creator.is_some_and(|creator| ![0, creator].contains(&uid)) {
            return Err(
                "only an administrator may use create_persistent here (restrict_persistent_creation)".into(),
            );
        }
        for (&kind, &most) in &self.maximums {
            let volumes = spec.commands().filter_map(Command::new_volume);
            let asked: Bytes = volumes.filter(|(asked, _)| *asked == kind).map(|(_, bytes)| bytes).sum();
            let per_node = if kind.is_sliced() { asked } else { asked.split(nodes.into()) };
            if per_node > most {
                let nodes = counted(nodes, "node");
                return Err(format!(
                    "the job asks for {per_node} of {kind} a node on {nodes}; the limit is {most} (policy.maximums.{kind})"
                ));
            }
        }
        Ok(())
    }

    pub(super) fn check_quota(&self, held: Bytes, asked: Bytes) -> Result<(), String> {
        match self.persistent_per_user {
            Some(most) if held + asked > most => Err(format!(
                "you have {held} of persistent storage and ask for {asked} more; the limit is {most} \
                 (policy.persistent_per_user)"
            )),
            _ => Ok(()),
        }
    }
}

/// The rules for directives that need a persistent volume's type, which its `persistentdw` line does not give.
pub(super) fn check_use(spec: &Spec, name: &VolumeName, kind: FsType) -> Result<(), String> {
    let is_within = |end: &Location| matches!(end, Location::Persistent { volume, .. } if volume == name);
    spec.commands().try_for_each(|command| match (command, kind) {
        (Command::CopyIn { source, destination } | Command::CopyOut { source, destination }, FsType::Raw)
            if is_within(source) || is_within(destination) =>
        {
            Err(format!("persistent volume {name} is raw, and has no file system to copy to or from"))
        }
        (Command::Container { persistent }, FsType::Xfs) if persistent.contains(name) => Err(format!(
            "persistent volume {name} is xfs, which a container cannot mount; use gfs2 or lustre"
        )),
        _ => Ok(()),
    })
}
