//! What a driver can do, and the calls to its controller.

use super::driver::Driver;
use super::error::{Error, Refusal, done_if_gone};
use super::messages::{self as csi, Capabilities, Empty, Map, Topology, VolumeCapability};
use super::volume::{Handle, Plugin, Wanted};
use crate::model::Bytes;

pub fn probe(driver: &Driver) -> Result<Plugin, Error> {
    let csi::Readiness { ready } = driver.ask("Identity/Probe")?;
    if ready.is_some_and(|ready| !ready.value) {
        return Err(Error::NotReady);
    }
    let info: csi::PluginInfo = driver.ask("Identity/GetPluginInfo")?;
    let plugin: Capabilities = driver.ask("Identity/GetPluginCapabilities")?;
    let controller = capabilities_given(driver, &plugin)?;
    let node: csi::NodeInfo = driver.ask("Node/NodeGetInfo")?;
    let place = node.accessible_topology.filter(|_| plugin.has(csi::VOLUME_ACCESSIBILITY_CONSTRAINTS));
    let available =
        controller.has(csi::GET_CAPACITY).then(|| available(driver, place.clone())).transpose()?;
    Ok(Plugin {
        name: info.name,
        version: info.vendor_version,
        node_id: node.node_id,
        topology: place.unwrap_or_default().segments,
        creates: controller.has(csi::CREATE_DELETE_VOLUME),
        attaches: controller.has(csi::PUBLISH_UNPUBLISH_VOLUME),
        available,
    })
}

/// What the driver calls this node, if volumes are attached to it.
pub fn node_to_attach_to(driver: &Driver) -> Result<Option<String>, Error> {
    let controller = capabilities_given(driver, &driver.ask("Identity/GetPluginCapabilities")?)?;
    let node_id = || driver.ask("Node/NodeGetInfo").map(|node: csi::NodeInfo| node.node_id);
    controller.has(csi::PUBLISH_UNPUBLISH_VOLUME).then(node_id).transpose()
}

/// The plugin's capabilities describe the driver as a whole, so this process may still have no controller.
fn capabilities_given(driver: &Driver, plugin: &Capabilities) -> Result<Capabilities, Error> {
    if !plugin.has(csi::CONTROLLER_SERVICE) {
        return Ok(Capabilities::default());
    }
    match driver.ask("Controller/ControllerGetCapabilities") {
        Err(error) if error.refusal() == Some(Refusal::Unimplemented) => Ok(Capabilities::default()),
        answer => answer,
    }
}

fn available(driver: &Driver, accessible_topology: Option<Topology>) -> Result<Bytes, Error> {
    let request = csi::GetCapacity {
        volume_capabilities: vec![VolumeCapability::shared()],
        parameters: driver.parameters.clone(),
        accessible_topology,
    };
    let answer: csi::Capacity = driver.call("Controller/GetCapacity", request)?;
    Ok(Bytes(answer.available_capacity.try_into().unwrap_or(0)))
}

pub fn create(driver: &Driver, wanted: &Wanted) -> Result<Handle, Error> {
    let requisite = vec![Topology { segments: wanted.topology.clone() }];
    let request = csi::CreateVolume {
        name: wanted.name.to_string(),
        capacity_range: Some(csi::CapacityRange {
            required_bytes: wanted.bytes.0.try_into().unwrap_or(i64::MAX),
        }),
        volume_capabilities: vec![VolumeCapability::shared()],
        parameters: driver.parameters.clone(),
        secrets: driver.secrets.for_driver(),
        accessibility_requirements: (!wanted.topology.is_empty())
            .then_some(csi::TopologyRequirement { requisite }),
    };
    let csi::Created { volume } = driver.call("Controller/CreateVolume", request)?;
    let volume = volume
        .filter(|volume| !volume.volume_id.is_empty())
        .ok_or_else(|| Error::Unsuitable("the CSI driver created a volume and gave it no id".into()))?;
    Ok(Handle {
        name: wanted.name.clone(),
        id: volume.volume_id,
        context: driver.secrets.conceal(volume.volume_context, &driver.parameters),
        topology: volume.accessible_topology.into_iter().map(|place| place.segments).collect(),
    })
}

pub fn delete(driver: &Driver, volume: &Handle) -> Result<(), Error> {
    let request = csi::DeleteVolume { volume_id: volume.id.clone(), secrets: driver.secrets.for_driver() };
    done_if_gone::<Empty>(driver.call("Controller/DeleteVolume", request))
}

/// CSI deletes only by id, and the one way to learn a volume's id is to create it again.
pub fn discard(driver: &Driver, wanted: &Wanted) -> Result<(), Error> {
    match create(driver, wanted) {
        Ok(volume) => delete(driver, &volume),
        // Had it made this volume, it would have said so. An incompatible one is someone else's.
        Err(Error::Refused { why: Refusal::Incompatible | Refusal::Size | Refusal::Full, .. }) => Ok(()),
        // No other refusal is evidence: ceph-csi calls a request invalid when it cannot log in to Ceph.
        Err(error) => Err(error),
    }
}

/// Gives the context that the node's calls need, concealed.
pub fn attach(driver: &Driver, volume: &Handle, node_id: &str) -> Result<Map, Error> {
    let request = csi::ControllerPublishVolume {
        volume_id: volume.id.clone(),
        node_id: node_id.into(),
        volume_capability: Some(VolumeCapability::shared()),
        secrets: driver.secrets.for_driver(),
        volume_context: driver.secrets.restore(&volume.context),
    };
    let csi::Attached { publish_context } = driver.call("Controller/ControllerPublishVolume", request)?;
    Ok(driver.secrets.conceal(publish_context, &driver.parameters))
}

pub fn detach(driver: &Driver, volume: &Handle, node_id: &str) -> Result<(), Error> {
    if node_id.is_empty() {
        // To the driver, that would mean every node.
        return Err(Error::Unsuitable("the CSI driver has no id for the node; give it one".into()));
    }
    let request = csi::ControllerUnpublishVolume {
        volume_id: volume.id.clone(),
        node_id: node_id.into(),
        secrets: driver.secrets.for_driver(),
    };
    done_if_gone::<Empty>(driver.call("Controller/ControllerUnpublishVolume", request))
}
