//! Servers: the allocations of a job or of a volume, as asked for and as made.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;

use super::leaks::Usage;
use super::objects::{EXCLUSIVE, Metadata, VOLUME_NAME, WORKFLOW_NAME};
use super::store::{Cached, Store, Wire};
use crate::model::{Allocation, Bytes, Holder, RabbitName};

/// A Servers that has been filled in.
#[derive(Debug, PartialEq)]
pub struct Servers {
    namespace: String,
    holder: Holder,
    /// One for each rabbit of each allocation set.
    pub shares: Vec<Share>,
}

#[derive(Debug, PartialEq)]
pub struct Share {
    pub rabbit: RabbitName,
    pub count: u32,
    pub asked: Bytes,
    /// What the rabbit has really set aside, which is rounded up to its drives.
    pub held: Bytes,
    pub is_made: bool,
    is_freed: bool,
    exclusive: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServersSpec {
    pub allocation_sets: Vec<AskedSet>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AskedSet {
    label: String,
    pub allocation_size: Bytes,
    storage: Vec<AskedShare>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct AskedShare {
    name: RabbitName,
    allocation_count: u32,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServersStatus {
    /// Stays true once everything has been made.
    ready: bool,
    allocation_sets: Vec<HeldSet>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct HeldSet {
    label: String,
    storage: HashMap<RabbitName, HeldShare>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct HeldShare {
    allocation_size: Bytes,
    ready: bool,
}

impl Cached for Servers {
    type Spec = ServersSpec;
    type Status = ServersStatus;

    fn key(metadata: &Metadata) -> String {
        format!("{}/{}", metadata.namespace, metadata.name)
    }

    fn condense(Wire::<Self> { metadata, spec, status }: Wire<Self>) -> Option<Self> {
        let keys: Vec<Vec<String>> = metadata
            .annotation(EXCLUSIVE)
            .and_then(|json| serde_json::from_str(json).ok())
            .unwrap_or_default();
        let sets = spec.allocation_sets.iter().enumerate();
        let shares: Vec<Share> = sets
            .flat_map(|(index, set)| set.shares(&status, keys.get(index).cloned().unwrap_or_default()))
            .collect();
        let holder = match (metadata.label(VOLUME_NAME), metadata.label(WORKFLOW_NAME)) {
            (Some(volume), _) => Holder::Volume(volume.into()),
            (None, Some(workflow)) => Holder::Workflow(workflow.into()),
            (None, None) => Holder::Other,
        };
        (!shares.is_empty()).then_some(Self { namespace: metadata.namespace, holder, shares })
    }
}

impl AskedSet {
    fn shares(&self, status: &ServersStatus, mut exclusive: Vec<String>) -> Vec<Share> {
        /// A rabbit runs one Lustre management server, whoever started it.
        const MGT: &str = "lustre-mgt";
        if matches!(self.label.as_str(), "mgt" | "mgtmdt") && !exclusive.iter().any(|key| key == MGT) {
            exclusive.push(MGT.into());
        }
        let mut counts = BTreeMap::<&RabbitName, u32>::new();
        for AskedShare { name, allocation_count } in &self.storage {
            let count = counts.entry(name).or_default();
            *count = count.saturating_add(*allocation_count);
        }
        let reported = status.allocation_sets.iter().find(|set| set.label == self.label);
        let share = |(rabbit, count): (&RabbitName, u32)| {
            let held = reported.and_then(|set| set.storage.get(rabbit)).copied().unwrap_or_default();
            Share {
                rabbit: rabbit.clone(),
                count,
                asked: self.allocation_size * count.into(),
                held: held.allocation_size,
                is_made: held.ready,
                is_freed: status.ready && held.allocation_size == Bytes::ZERO,
                exclusive: exclusive.clone(),
            }
        };
        counts.into_iter().map(share).collect()
    }
}

impl Share {
    fn claimed(&self) -> Bytes {
        if self.is_freed { Bytes::ZERO } else { self.asked.max(self.held) }
    }
}

impl Servers {
    /// The names that NNF gives the slices of a sliced volume.
    pub fn slices(&self) -> impl Iterator<Item = String> {
        self.shares.iter().flat_map(|share| (0..share.count).map(|index| format!("{}-{index}", share.rabbit)))
    }

    pub fn allocations(&self, namespace: &str) -> impl Iterator<Item = Allocation> {
        let holder = if self.namespace == namespace { &self.holder } else { &Holder::Other };
        self.shares.iter().filter(|share| !share.is_freed).map(|share| Allocation {
            holder: holder.clone(),
            rabbit: share.rabbit.clone(),
            bytes: share.claimed(),
            exclusive: share.exclusive.clone(),
        })
    }
}

/// What the Servers of all namespaces account for on each rabbit.
pub fn usage(servers: &Store<Servers>) -> HashMap<RabbitName, Usage> {
    let mut usage = HashMap::<RabbitName, Usage>::new();
    for share in servers.iter().flat_map(|(_, servers)| &servers.shares) {
        let usage = usage.entry(share.rabbit.clone()).or_default();
        usage.held += share.held;
        usage.claimed += share.claimed();
    }
    usage
}
