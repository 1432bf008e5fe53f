//! What all Kubernetes objects share, and the labels and annotations that Warren reads or writes.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::backend::Opening;

/// Where DWS keeps its Storages, and the name of its one SystemConfiguration and SystemStatus.
pub const DEFAULT: &str = "default";

pub const WORKFLOW_NAME: &str = "dataworkflowservices.github.io/workflow.name";
pub const WORKFLOW_NAMESPACE: &str = "dataworkflowservices.github.io/workflow.namespace";
pub const WORKFLOW_UID: &str = "dataworkflowservices.github.io/workflow.uid";
pub const VOLUME_NAME: &str = "dataworkflowservices.github.io/persistentstorage.name";
pub const IGNORE_UID: &str = "dataworkflowservices.github.io/ignore-uid";
pub const DIRECTIVE_INDEX: &str = "nnf.cray.hpe.com/directive_index";
/// On a data movement: the state whose copy it is.
pub const COPY_STATE: &str = "nnf.cray.hpe.com/teardown_state";
/// flux-coral2's annotations on a disabled Storage.
pub const DISABLE_REASON: &str = "disable_reason";
pub const DISABLE_DATE: &str = "disable_date";

pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
pub const SITE: &str = "warren/site";
/// An annotation on a Workflow: the slices of nodes that the job went on without, as `rabbit1-0,rabbit1-1`.
pub const LOST_SLICES: &str = "warren/lost-slices";
/// A label on a Workflow: some of its nodes have no rabbit.
pub const EXTERNAL_NODES: &str = "warren/external-nodes";
/// On a Servers: a JSON array with the exclusive colocation keys of each allocation set.
pub const EXCLUSIVE: &str = "warren/exclusive";
/// On a Servers: the uid of the Workflow that Warren filled it in for.
pub const FILLED_FOR: &str = "warren/filled-for";

/// The value of [`SITE`], within the length of a label.
pub fn site(opening: &Opening) -> &str {
    opening.site.get(..63).unwrap_or(&opening.site)
}

/// Selects what DWS and NNF make for one workflow.
pub fn children_of(namespace: &str, workflow: &str) -> String {
    format!("{WORKFLOW_NAMESPACE}={namespace},{WORKFLOW_NAME}={workflow}")
}

#[derive(Clone, Debug, Deserialize)]
pub struct Object<Spec, Status> {
    pub metadata: Metadata,
    /// Computes and SystemStatus call it `data`.
    #[serde(default, alias = "data")]
    pub spec: Spec,
    #[serde(default)]
    pub status: Status,
}

/// Any object, whatever is in it.
pub type Bare = Object<IgnoredAny, IgnoredAny>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: String,
    pub deletion_timestamp: Option<IgnoredAny>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    /// Of a list: where its next page begins.
    pub r#continue: String,
}

impl Metadata {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    /// A key that sorts an object under its workflow. Label values and names hold no `/`.
    pub fn child_key(&self) -> String {
        format!("{}/{}/{}", self.label(WORKFLOW_NAME).unwrap_or_default(), self.namespace, self.name)
    }

    /// Within one kind, a later change has a higher version.
    pub fn version(&self) -> u64 {
        self.resource_version.parse().unwrap_or_default()
    }
}

#[derive(Debug, Deserialize)]
pub struct Page<T> {
    pub metadata: Metadata,
    pub items: Vec<T>,
}

/// A reference to another object, or any entry of which only the name matters.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Named {
    pub name: Box<str>,
}
