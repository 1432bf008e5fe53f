//! Persistent volumes, and who has them attached.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::objects::IGNORE_UID;
use super::servers::Servers;
use super::store::{Cached, Wire};
use crate::model::{FsType, RabbitName, Volume, VolumeState};

/// A PersistentStorageInstance. Its Servers has the same name.
#[derive(Debug, PartialEq)]
pub struct Instance {
    uid: String,
    pub kind: FsType,
    owner: u32,
    shared: bool,
    state: VolumeState,
    /// Workflows of its own namespace by name, and anything else as `namespace/name`.
    pub consumers: BTreeSet<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct InstanceSpec {
    fs_type: Option<FsType>,
    #[serde(rename = "userID")]
    user: u32,
    state: String,
    consumer_references: Vec<Consumer>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Consumer {
    kind: String,
    namespace: String,
    name: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct InstanceStatus {
    state: String,
}

impl Cached for Instance {
    type Spec = InstanceSpec;
    type Status = InstanceStatus;

    fn condense(Wire::<Self> { metadata, spec, status }: Wire<Self>) -> Option<Self> {
        let Some(kind) = spec.fs_type else {
            tracing::warn!("skipping the PersistentStorageInstance {}, which has no type", metadata.name);
            return None;
        };
        let state = match status.state.as_str() {
            _ if spec.state == "Destroying" || metadata.deletion_timestamp.is_some() => {
                VolumeState::Destroying
            }
            "Active" => VolumeState::Active,
            "Degraded" => VolumeState::Degraded,
            "Destroying" => VolumeState::Destroying,
            _ => VolumeState::Creating,
        };
        let consumers = spec.consumer_references.iter().map(|Consumer { kind, namespace, name }| {
            // NNF names a consumer by its workflow and the position of the directive.
            match name.rsplit_once('-') {
                Some((workflow, _)) if kind == "Workflow" && *namespace == metadata.namespace => {
                    workflow.into()
                }
                _ => format!("{namespace}/{name}"),
            }
        });
        Some(Self {
            consumers: consumers.collect(),
            shared: metadata.annotation(IGNORE_UID).is_some_and(|value| value.eq_ignore_ascii_case("true")),
            uid: metadata.uid,
            kind,
            owner: spec.user,
            state,
        })
    }
}

impl Instance {
    pub fn volume(&self, servers: Option<&Servers>, is_ours: impl Fn(&str) -> bool) -> Volume {
        let shares = || servers.iter().flat_map(|servers| &servers.shares);
        let mut slices = BTreeMap::<RabbitName, u32>::new();
        for share in shares() {
            let count = slices.entry(share.rabbit.clone()).or_default();
            *count = count.saturating_add(share.count);
        }
        // The two watches race, and an active volume with no slices would turn every job away.
        let lacks_layout = slices.is_empty() && self.state != VolumeState::Destroying;
        Volume {
            identity: self.uid.clone(),
            kind: self.kind,
            owner: self.owner,
            shared: self.shared,
            state: if lacks_layout { VolumeState::Creating } else { self.state },
            slices,
            bytes: shares().map(|share| share.asked).sum(),
            outside_users: self.consumers.iter().filter(|name| !is_ours(name)).cloned().collect(),
            places: Vec::new(),
            details: Default::default(),
        }
    }
}
