//! DirectiveBreakdowns: the allocations that each directive needs.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::objects::{Metadata, Named, WORKFLOW_UID};
use super::store::{Cached, Wire};
use crate::lifecycle::Trouble;
use crate::model::{Bytes, Need, Spread};

/// A ready DirectiveBreakdown. Its constraints on compute nodes are left out: they are wrong for
/// persistent Lustre and too weak for the rest, so placement works from the volume itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Breakdown {
    pub workflow_uid: Box<str>,
    pub directive: usize,
    pub storage: Option<BreakdownStorage>,
    /// The services that the job wants, such as `copy-offload`.
    pub requires: Box<[Box<str>]>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct BreakdownStatus {
    ready: bool,
    storage: Option<BreakdownStorage>,
    requires: Box<[Box<str>]>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BreakdownStorage {
    lifetime: Box<str>,
    /// The Servers to fill in.
    pub reference: Named,
    pub allocation_sets: Box<[AllocationSet]>,
}

impl BreakdownStorage {
    pub fn is_persistent(&self) -> bool {
        &*self.lifetime == "persistent"
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AllocationSet {
    allocation_strategy: Box<str>,
    pub label: Box<str>,
    minimum_capacity: Bytes,
    constraints: Constraints,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Constraints {
    labels: Box<[String]>,
    count: Option<u32>,
    scale: Option<u32>,
    colocation: Box<[Colocation]>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Colocation {
    r#type: Box<str>,
    key: String,
}

impl Cached for Breakdown {
    type Spec = IgnoredAny;
    type Status = BreakdownStatus;

    fn key(metadata: &Metadata) -> String {
        metadata.child_key()
    }

    fn condense(Wire::<Self> { metadata, status, .. }: Wire<Self>) -> Option<Self> {
        let directive = metadata.name.rsplit_once('-')?.1.parse().ok()?;
        let workflow_uid = metadata.label(WORKFLOW_UID)?.into();
        status.ready.then_some(Self {
            workflow_uid,
            directive,
            storage: status.storage,
            requires: status.requires,
        })
    }
}

impl Breakdown {
    pub fn needs(&self) -> impl Iterator<Item = Result<Need, Trouble>> {
        self.storage.iter().flat_map(|storage| &storage.allocation_sets).map(|set| {
            let Constraints { labels, count, scale, colocation } = &set.constraints;
            let spread = match &*set.allocation_strategy {
                "AllocatePerCompute" => Spread::PerNode,
                "AllocatePerServer" => Spread::PerRabbit,
                "AllocateSingleServer" => Spread::Single,
                "AllocateAcrossServers" => Spread::Across { count: *count, scale: *scale },
                unknown => {
                    let message = format!(
                        "DWS asks for the allocation strategy {unknown:?}, which this version of Warren does not know"
                    );
                    return Err(Trouble { directive: Some(self.directive), message });
                }
            };
            let exclusive = colocation.iter().filter(|rule| &*rule.r#type == "exclusive");
            Ok(Need {
                directive: self.directive,
                label: set.label.to_string(),
                spread,
                bytes: set.minimum_capacity,
                rabbit_labels: labels.to_vec(),
                exclusive: exclusive.map(|rule| rule.key.clone()).collect(),
            })
        })
    }
}
