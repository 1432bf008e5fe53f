//! The rabbits and their nodes: wiring, health, links, and the nodes that NNF is not to wait for.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::objects::{DISABLE_REASON, Named};
use super::store::{Cached, Store, Wire};
use crate::model::{Bytes, Health, NodeName, Rabbit, RabbitName, Topology};

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SystemConfiguration {
    storage_nodes: Vec<StorageNode>,
    /// NNF makes a namespace for the ClientMounts of these and of the wired nodes, and of no others.
    external_compute_nodes: Vec<Named>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StorageNode {
    name: RabbitName,
    #[serde(default)]
    computes_access: Vec<Port>,
}

#[derive(Debug, PartialEq, Deserialize)]
struct Port {
    name: NodeName,
    #[serde(default)]
    index: i64,
}

impl Cached for SystemConfiguration {
    type Spec = Self;
    type Status = IgnoredAny;

    fn condense(Wire::<Self> { mut spec, .. }: Wire<Self>) -> Option<Self> {
        spec.storage_nodes
            .iter_mut()
            .for_each(|rabbit| rabbit.computes_access.sort_by_key(|port| port.index));
        Some(spec)
    }
}

impl SystemConfiguration {
    pub fn topology(&self, storages: &Store<Storage>) -> Topology {
        let rabbits = self.storage_nodes.iter().map(|StorageNode { name, computes_access }| {
            let nodes: Vec<NodeName> = computes_access.iter().map(|port| port.name.clone()).collect();
            rabbit(name, &nodes, storages.get(name))
        });
        let external = self.external_compute_nodes.iter().map(|node| NodeName::from(&*node.name));
        Topology::from(Vec::from_iter(rabbits)).with_external_nodes(external.collect())
    }
}

pub fn rabbit(name: &RabbitName, nodes: &[NodeName], storage: Option<&Storage>) -> Rabbit {
    let is_unlinked = |node: &&NodeName| storage.is_some_and(|storage| storage.unlinked.contains(*node));
    Rabbit {
        name: name.clone(),
        nodes: nodes.to_vec(),
        unlinked: nodes.iter().filter(is_unlinked).cloned().collect(),
        clients: None,
        capacity: storage.map_or(Bytes::ZERO, |storage| storage.total),
        health: storage.map_or_else(unreported, |storage| storage.health.clone()),
        labels: storage.map(|storage| storage.labels.clone()).unwrap_or_default(),
    }
}

fn unreported() -> Health {
    Health::Unfit { state: "unknown".into(), reason: "it has not reported to DWS".into() }
}

#[derive(Debug, PartialEq)]
pub struct Storage {
    health: Health,
    unlinked: BTreeSet<NodeName>,
    labels: BTreeSet<String>,
    total: Bytes,
    free: Bytes,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct StorageSpec {
    state: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StorageStatus {
    status: String,
    message: String,
    reboot_required: bool,
    /// What is free, whatever its name suggests.
    capacity: Bytes,
    devices: Vec<Device>,
    access: Access,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Device {
    capacity: Bytes,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Access {
    computes: Vec<Link>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Link {
    name: String,
    status: String,
}

impl Cached for Storage {
    type Spec = StorageSpec;
    type Status = StorageStatus;

    fn condense(Wire::<Self> { metadata, spec, status }: Wire<Self>) -> Option<Self> {
        let unfit =
            |state: &str, reason: &str| Health::Unfit { state: state.to_lowercase(), reason: reason.into() };
        let health = match status.status.as_str() {
            _ if spec.state == "Disabled" => {
                unfit("disabled", metadata.annotation(DISABLE_REASON).unwrap_or(""))
            }
            "Ready" => Health::Ready,
            "" => {
                tracing::info!("the Storage {} has no status yet", metadata.name);
                unreported()
            }
            state if status.reboot_required && status.message.is_empty() => unfit(state, "it needs a reboot"),
            state => unfit(state, &status.message),
        };
        let broken = status.access.computes.into_iter().filter(|link| link.status != "Ready");
        Some(Self {
            health,
            unlinked: broken.map(|link| link.name.into()).collect(),
            labels: metadata.labels.iter().map(|(key, value)| format!("{key}={value}")).collect(),
            total: status.devices.iter().map(|device| device.capacity).sum::<Bytes>().max(status.capacity),
            free: status.capacity,
        })
    }
}

impl Storage {
    /// Whether Kubernetes has lost touch with the rabbit, and so with every controller on it.
    pub fn is_offline(&self) -> bool {
        matches!(&self.health, Health::Unfit { state, .. } if state == "offline")
    }

    /// By the rabbit's own account, once it has given one.
    pub fn used(&self) -> Option<Bytes> {
        (self.total > Bytes::ZERO).then(|| self.total - self.free)
    }
}

/// The nodes that it calls disabled.
#[derive(Debug, PartialEq)]
pub struct SystemStatus(pub BTreeSet<NodeName>);

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeStates {
    nodes: BTreeMap<NodeName, String>,
}

impl Cached for SystemStatus {
    type Spec = NodeStates;
    type Status = IgnoredAny;

    fn condense(object: Wire<Self>) -> Option<Self> {
        let disabled = object.spec.nodes.into_iter().filter(|(_, state)| state == "Disabled");
        Some(Self(disabled.map(|(node, _)| node).collect()))
    }
}
