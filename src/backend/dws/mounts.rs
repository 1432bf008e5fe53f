//! ClientMounts: one for each volume on each node, and on each rabbit that mounts it too.
//!
//! They are too many to watch, so they are listed when a state is late. NNF unmounts and deletes one
//! volume after another, so a mount counts against its node only once NNF has asked for it to go.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::objects::Object;
use super::workflow::DwsWorkflow;
use crate::directive::Command;
use crate::lifecycle::Variables;
use crate::model::{Machine, NodeName, RabbitName};

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MountSpec {
    desired_state: String,
    mounts: Vec<Target>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Target {
    mount_path: String,
    r#type: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct MountStatus {
    mounts: Vec<TargetStatus>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct TargetStatus {
    state: String,
    ready: bool,
}

/// A summary of one workflow's ClientMounts.
#[derive(Debug, Default)]
pub struct Mounts {
    pub count: usize,
    /// By the position of the directive.
    volumes: BTreeMap<usize, VolumeMounts>,
    /// Those that have not let a deleted ClientMount go.
    pub nodes_deleting: BTreeSet<NodeName>,
    pub rabbits_deleting: BTreeSet<RabbitName>,
}

#[derive(Debug, Default)]
struct VolumeMounts {
    target: Target,
    is_asked_to_unmount: bool,
    mounted: BTreeSet<NodeName>,
    /// Asked to unmount, and not done.
    unmounting: BTreeSet<NodeName>,
}

/// Why PostRun may not be called ready.
#[derive(Debug, thiserror::Error)]
pub enum StillMounted {
    #[error("{0} has not unmounted")]
    Node(NodeName),
    #[error("NNF has not begun to unmount directive {0}")]
    Volume(usize),
}

impl Mounts {
    pub fn add(&mut self, Object { metadata, spec, status }: Object<MountSpec, MountStatus>) {
        self.count += 1;
        // Each node and each rabbit has a namespace of its name. A rabbit's mounts end in `-servers`.
        let (host, is_deleting) = (metadata.namespace.as_str(), metadata.deletion_timestamp.is_some());
        let index =
            metadata.name.strip_suffix("-computes").and_then(|it| it.rsplit_once('-')?.1.parse().ok());
        let Some(index) = index else {
            return self.rabbits_deleting.extend(is_deleting.then(|| host.into()));
        };
        self.nodes_deleting.extend(is_deleting.then(|| host.into()));
        let has_reached = |state: &str| {
            !status.mounts.is_empty() && status.mounts.iter().all(|mount| mount.ready && mount.state == state)
        };
        let volume = self.volumes.entry(index).or_default();
        volume.target = spec.mounts.into_iter().next().unwrap_or_default();
        if spec.desired_state == "unmounted" {
            volume.is_asked_to_unmount = true;
            volume.unmounting.extend((!has_reached("unmounted")).then(|| host.into()));
        } else if has_reached("mounted") {
            volume.mounted.insert(host.into());
        }
    }

    /// Those of `nodes` that lack a volume. A node that cannot reach its storage has no ClientMount at all.
    pub fn not_mounted(&self, workflow: &DwsWorkflow, nodes: &[NodeName]) -> BTreeSet<NodeName> {
        let volumes: Vec<_> = workflow.volumes().map(|(index, _)| self.volumes.get(&index)).collect();
        let has_all = |node| volumes.iter().all(|volume| volume.is_some_and(|it| it.mounted.contains(node)));
        nodes.iter().filter(|node| !has_all(*node)).cloned().collect()
    }

    pub fn unmounting(&self) -> BTreeSet<NodeName> {
        self.volumes.values().flat_map(|volume| &volume.unmounting).cloned().collect()
    }

    /// Whether the nodes have unmounted all that NNF will ask of them in a PostRun that is stuck.
    ///
    /// Any other volume stays mounted until Teardown. That does no harm to a shared file system, but xfs
    /// must not be mounted for a copy while any node that can reach it has it too.
    pub fn check_unmounted(&self, workflow: &DwsWorkflow, machine: &Machine) -> Result<(), StillMounted> {
        for (position, (index, volume)) in self.volumes.iter().enumerate() {
            let is_xfs = volume.target.r#type == "xfs";
            let is_awaited = |node: &&NodeName| {
                let is_unlinked =
                    machine.topology.rabbit_for(node).is_some_and(|it| it.unlinked.contains(*node));
                !is_unlinked && (is_xfs || !machine.absent.contains(*node))
            };
            if volume.is_asked_to_unmount {
                if let Some(node) = volume.unmounting.iter().chain(&volume.mounted).find(is_awaited) {
                    return Err(StillMounted::Node(node.clone()));
                }
            } else if is_xfs || (position == 0 && workflow.has_external_nodes) {
                return Err(StillMounted::Volume(*index));
            }
        }
        Ok(())
    }

    /// The variables that NNF sets as it finishes each volume of PreRun, for all the volumes.
    pub fn variables(&self, workflow: &DwsWorkflow) -> Variables {
        let (spec, mut variables) = (&workflow.spec, Variables::new());
        let job = spec.job.as_str().map_or_else(|| spec.job.to_string(), str::to_owned);
        for (index, directive) in workflow.volumes() {
            let (prefix, name, kind) = match directive.command() {
                Command::JobDw { name, kind, .. } => ("DW_JOB", name, kind.name()),
                Command::PersistentDw { name } => ("DW_PERSISTENT", name, ""),
                _ => continue,
            };
            let Some(volume) = self.volumes.get(&index) else { continue };
            // A site's storage profile may put these in the path.
            let path = (volume.target.mount_path.replace("$JOBID", &job))
                .replace("$DIRECTIVE_INDEX", &index.to_string())
                .replace("$WORKFLOW_UID", &workflow.uid)
                .replace("$USERID", &spec.user.to_string())
                .replace("$GROUPID", &spec.group.to_string());
            variables.extend(directive.variable().map(|variable| (variable, path.clone())));
            variables.entry(format!("{prefix}_{}", kind.to_uppercase())).or_insert(path.clone());
            let list = variables.entry(format!("{prefix}S")).or_default();
            *list += &format!("{}{name}:{path}", if list.is_empty() { "" } else { "," });
        }
        variables
    }
}
