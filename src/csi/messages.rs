//! The messages and fields of `csi.v1` that Warren uses. A request is named after its call.

use std::collections::BTreeMap;

use prost::Message;

pub type Map = BTreeMap<String, String>;

// The plugin's capabilities.
pub const CONTROLLER_SERVICE: i32 = 1;
pub const VOLUME_ACCESSIBILITY_CONSTRAINTS: i32 = 2;
// The controller's.
pub const CREATE_DELETE_VOLUME: i32 = 1;
pub const PUBLISH_UNPUBLISH_VOLUME: i32 = 2;
pub const GET_CAPACITY: i32 = 4;
// The node's.
pub const STAGE_UNSTAGE_VOLUME: i32 = 1;

const MULTI_NODE_MULTI_WRITER: i32 = 5;

/// Any message of which Warren uses no field.
#[derive(Clone, Message)]
pub struct Empty {}

/// `google.protobuf.BoolValue`.
#[derive(Clone, Message)]
pub struct Flag {
    #[prost(bool, tag = "1")]
    pub value: bool,
}

#[derive(Clone, Message)]
pub struct PluginInfo {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub vendor_version: String,
}

#[derive(Clone, Message)]
pub struct Readiness {
    #[prost(message, optional, tag = "1")]
    pub ready: Option<Flag>,
}

/// The plugin's, the controller's and the node's have one shape.
#[derive(Clone, Message)]
pub struct Capabilities {
    #[prost(message, repeated, tag = "1")]
    pub capabilities: Vec<Capability>,
}

impl Capabilities {
    pub fn has(&self, kind: i32) -> bool {
        self.capabilities
            .iter()
            .flat_map(|capability| &capability.service)
            .any(|service| service.kind == kind)
    }
}

#[derive(Clone, Message)]
pub struct Capability {
    #[prost(message, optional, tag = "1")]
    pub service: Option<Service>,
}

#[derive(Clone, Message)]
pub struct Service {
    #[prost(int32, tag = "1")]
    pub kind: i32,
}

#[derive(Clone, Message)]
pub struct NodeInfo {
    #[prost(string, tag = "1")]
    pub node_id: String,
    #[prost(message, optional, tag = "3")]
    pub accessible_topology: Option<Topology>,
}

#[derive(Clone, Message)]
pub struct Topology {
    #[prost(btree_map = "string, string", tag = "1")]
    pub segments: Map,
}

#[derive(Clone, Message)]
pub struct TopologyRequirement {
    #[prost(message, repeated, tag = "1")]
    pub requisite: Vec<Topology>,
}

#[derive(Clone, Message)]
pub struct VolumeCapability {
    #[prost(message, optional, tag = "2")]
    pub mount: Option<Empty>,
    #[prost(message, optional, tag = "3")]
    pub access_mode: Option<AccessMode>,
}

impl VolumeCapability {
    /// A file system that any number of nodes write at once.
    pub fn shared() -> Self {
        Self { mount: Some(Empty {}), access_mode: Some(AccessMode { mode: MULTI_NODE_MULTI_WRITER }) }
    }
}

#[derive(Clone, Message)]
pub struct AccessMode {
    #[prost(int32, tag = "1")]
    pub mode: i32,
}

#[derive(Clone, Message)]
pub struct CapacityRange {
    #[prost(int64, tag = "1")]
    pub required_bytes: i64,
}

#[derive(Clone, Message)]
pub struct GetCapacity {
    #[prost(message, repeated, tag = "1")]
    pub volume_capabilities: Vec<VolumeCapability>,
    #[prost(btree_map = "string, string", tag = "2")]
    pub parameters: Map,
    #[prost(message, optional, tag = "3")]
    pub accessible_topology: Option<Topology>,
}

#[derive(Clone, Message)]
pub struct Capacity {
    #[prost(int64, tag = "1")]
    pub available_capacity: i64,
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct CreateVolume {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "2")]
    pub capacity_range: Option<CapacityRange>,
    #[prost(message, repeated, tag = "3")]
    pub volume_capabilities: Vec<VolumeCapability>,
    #[prost(btree_map = "string, string", tag = "4")]
    pub parameters: Map,
    #[prost(btree_map = "string, string", tag = "5")]
    pub secrets: Map,
    #[prost(message, optional, tag = "7")]
    pub accessibility_requirements: Option<TopologyRequirement>,
}

#[derive(Clone, Message)]
pub struct Created {
    #[prost(message, optional, tag = "1")]
    pub volume: Option<Volume>,
}

#[derive(Clone, Message)]
pub struct Volume {
    #[prost(string, tag = "2")]
    pub volume_id: String,
    #[prost(btree_map = "string, string", tag = "3")]
    pub volume_context: Map,
    #[prost(message, repeated, tag = "5")]
    pub accessible_topology: Vec<Topology>,
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct DeleteVolume {
    #[prost(string, tag = "1")]
    pub volume_id: String,
    #[prost(btree_map = "string, string", tag = "2")]
    pub secrets: Map,
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct ControllerPublishVolume {
    #[prost(string, tag = "1")]
    pub volume_id: String,
    #[prost(string, tag = "2")]
    pub node_id: String,
    #[prost(message, optional, tag = "3")]
    pub volume_capability: Option<VolumeCapability>,
    #[prost(btree_map = "string, string", tag = "5")]
    pub secrets: Map,
    #[prost(btree_map = "string, string", tag = "6")]
    pub volume_context: Map,
}

#[derive(Clone, Message)]
pub struct Attached {
    #[prost(btree_map = "string, string", tag = "1")]
    pub publish_context: Map,
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct ControllerUnpublishVolume {
    #[prost(string, tag = "1")]
    pub volume_id: String,
    #[prost(string, tag = "2")]
    pub node_id: String,
    #[prost(btree_map = "string, string", tag = "3")]
    pub secrets: Map,
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct NodeStageVolume {
    #[prost(string, tag = "1")]
    pub volume_id: String,
    #[prost(btree_map = "string, string", tag = "2")]
    pub publish_context: Map,
    #[prost(string, tag = "3")]
    pub staging_target_path: String,
    #[prost(message, optional, tag = "4")]
    pub volume_capability: Option<VolumeCapability>,
    #[prost(btree_map = "string, string", tag = "5")]
    pub secrets: Map,
    #[prost(btree_map = "string, string", tag = "6")]
    pub volume_context: Map,
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct NodePublishVolume {
    #[prost(string, tag = "1")]
    pub volume_id: String,
    #[prost(btree_map = "string, string", tag = "2")]
    pub publish_context: Map,
    #[prost(string, tag = "3")]
    pub staging_target_path: String,
    #[prost(string, tag = "4")]
    pub target_path: String,
    #[prost(message, optional, tag = "5")]
    pub volume_capability: Option<VolumeCapability>,
    #[prost(btree_map = "string, string", tag = "7")]
    pub secrets: Map,
    #[prost(btree_map = "string, string", tag = "8")]
    pub volume_context: Map,
}

/// The request of NodeUnpublishVolume and of NodeUnstageVolume.
#[derive(Clone, Message)]
pub struct Undo {
    #[prost(string, tag = "1")]
    pub volume_id: String,
    #[prost(string, tag = "2")]
    pub path: String,
}
