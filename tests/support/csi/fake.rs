//! A small driver that makes real mounts, and refuses any call that comes out of the spec's order.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use prost::Message;
use tonic::Status;
use warren::internals::csi::messages::*;

pub const KEY: &str = "AQB-not-for-anyones-eyes";

/// The optional parts of the spec.
#[derive(Clone, Copy)]
pub struct Abilities {
    pub attaches: bool,
    pub stages: bool,
}

/// Where a call is made.
pub struct Node {
    pub id: String,
    /// Of a process in its mount namespace.
    pub pid: u32,
}

impl Node {
    fn sh(&self, script: &str, first: &str, second: &str) -> Result<(), Status> {
        let namespace = format!("--mount=/proc/{}/ns/mnt", self.pid);
        let output =
            Command::new("nsenter").args([&namespace, "sh", "-ec", script, first, second]).output().unwrap();
        if output.status.success() {
            Ok(())
        } else {
            Err(Status::internal(String::from_utf8_lossy(&output.stderr)))
        }
    }
}

/// Of one volume on one node.
#[derive(Default, PartialEq)]
struct State {
    attached: bool,
    staged: Option<String>,
    published: BTreeSet<String>,
}

pub struct Fake {
    abilities: Abilities,
    data: PathBuf,
    /// Each with its size.
    volumes: BTreeMap<String, (i64, BTreeMap<String, State>)>,
}

fn capabilities(kinds: &[(i32, bool)]) -> Vec<u8> {
    let capability =
        |&(kind, has): &(i32, bool)| has.then_some(Capability { service: Some(Service { kind }) });
    Capabilities { capabilities: kinds.iter().filter_map(capability).collect() }.encode_to_vec()
}

fn require(holds: bool, what: &str) -> Result<(), Status> {
    if holds { Ok(()) } else { Err(Status::invalid_argument(format!("expected {what}"))) }
}

/// A careless driver keeps the key in its contexts, and needs it back.
fn context() -> Map {
    Map::from([("source".into(), format!("admin:{KEY}@server"))])
}

fn has_key(secrets: &Map) -> Result<(), Status> {
    require(secrets.get("key").is_some_and(|key| key == KEY), "the key")
}

impl Fake {
    pub fn new(abilities: Abilities, data: PathBuf) -> Self {
        Self { abilities, data, volumes: BTreeMap::new() }
    }

    fn nodes(&mut self, id: &str) -> Result<&mut BTreeMap<String, State>, Status> {
        self.volumes.get_mut(id).map(|(_, nodes)| nodes).ok_or_else(|| Status::not_found(id))
    }

    fn state(&mut self, node: &str, id: &str) -> Result<&mut State, Status> {
        Ok(self.nodes(id)?.entry(node.into()).or_default())
    }

    pub fn answer(&mut self, node: &Node, call: &str, request: &[u8]) -> Result<Vec<u8>, Status> {
        let Abilities { attaches, stages } = self.abilities;
        let publish_context = if attaches { context() } else { Map::new() };
        match call {
            "Probe" => {}
            "GetPluginInfo" => {
                return Ok(PluginInfo { name: "fake".into(), vendor_version: "1".into() }.encode_to_vec());
            }
            "GetPluginCapabilities" => return Ok(capabilities(&[(CONTROLLER_SERVICE, true)])),
            "ControllerGetCapabilities" => {
                return Ok(capabilities(&[
                    (CREATE_DELETE_VOLUME, true),
                    (PUBLISH_UNPUBLISH_VOLUME, attaches),
                ]));
            }
            "NodeGetCapabilities" => return Ok(capabilities(&[(STAGE_UNSTAGE_VOLUME, stages)])),
            "NodeGetInfo" => {
                return Ok(NodeInfo { node_id: node.id.clone(), accessible_topology: None }.encode_to_vec());
            }
            "CreateVolume" => return self.create(CreateVolume::decode(request).unwrap()),
            "DeleteVolume" => {
                let request = DeleteVolume::decode(request).unwrap();
                has_key(&request.secrets)?;
                require(
                    self.nodes(&request.volume_id)?.values().all(|state| *state == State::default()),
                    "no use",
                )?;
                self.volumes.remove(&request.volume_id);
                fs::remove_dir_all(self.data.join(request.volume_id)).unwrap();
            }
            "ControllerPublishVolume" if attaches => {
                let request = ControllerPublishVolume::decode(request).unwrap();
                has_key(&request.secrets)?;
                self.state(&request.node_id, &request.volume_id)?.attached = true;
                return Ok(Attached { publish_context }.encode_to_vec());
            }
            "ControllerUnpublishVolume" if attaches => {
                let ControllerUnpublishVolume { volume_id, node_id, .. } = Message::decode(request).unwrap();
                let volume = self.state(&node_id, &volume_id)?;
                // Another node asks only on behalf of a dead one.
                require(
                    node_id != node.id || (volume.staged.is_none() && volume.published.is_empty()),
                    "no use",
                )?;
                *volume = State::default();
            }
            "NodeStageVolume" if stages => {
                let request = NodeStageVolume::decode(request).unwrap();
                has_key(&request.secrets)?;
                require(request.publish_context == publish_context, "the attachment's context")?;
                node.sh("cd $0", &request.staging_target_path, "")?;
                let volume = self.state(&node.id, &request.volume_id)?;
                require(volume.attached == attaches, "an attachment")?;
                volume.staged = Some(request.staging_target_path);
            }
            "NodeUnstageVolume" if stages => {
                let volume = self.state(&node.id, &Undo::decode(request).unwrap().volume_id)?;
                require(volume.published.is_empty(), "nothing published")?;
                volume.staged = None;
            }
            "NodePublishVolume" => self.publish(node, NodePublishVolume::decode(request).unwrap())?,
            "NodeUnpublishVolume" => {
                let Undo { volume_id, path } = Undo::decode(request).unwrap();
                let volume = self.state(&node.id, &volume_id)?;
                node.sh("! mountpoint -q $0 || umount $0", &path, "")?;
                volume.published.remove(&path);
            }
            _ => return Err(Status::unimplemented(call)),
        }
        Ok(Vec::new())
    }

    fn create(&mut self, request: CreateVolume) -> Result<Vec<u8>, Status> {
        has_key(&request.secrets)?;
        let (volume_id, bytes) =
            (format!("id-{}", request.name), request.capacity_range.unwrap().required_bytes);
        if self.volumes.entry(volume_id.clone()).or_insert((bytes, BTreeMap::new())).0 < bytes {
            return Err(Status::already_exists("it is smaller"));
        }
        fs::create_dir_all(self.data.join(&volume_id)).unwrap();
        let volume = Volume { volume_id, volume_context: context(), accessible_topology: Vec::new() };
        Ok(Created { volume: Some(volume) }.encode_to_vec())
    }

    fn publish(&mut self, node: &Node, request: NodePublishVolume) -> Result<(), Status> {
        let (source, stages) = (self.data.join(&request.volume_id), self.abilities.stages);
        let volume = self.state(&node.id, &request.volume_id)?;
        require(request.volume_context == context(), "the volume's context")?;
        require(volume.staged == stages.then_some(request.staging_target_path), "a staged volume")?;
        node.sh(
            "mkdir -p $0; mountpoint -q $0 || mount --bind $1 $0",
            &request.target_path,
            source.to_str().unwrap(),
        )?;
        volume.published.insert(request.target_path);
        Ok(())
    }
}
