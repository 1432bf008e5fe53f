//! What the runtime and an agent say to each other, as JSON.
//!
//! The two may be a release apart, so fields are added with defaults and never removed. An agent refuses a step
//! that it does not know, and either side passes over any other message that it does not know.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;

use serde::{Deserialize, Serialize};

use crate::csi::{Handle, Plugin, Wanted};
use crate::lifecycle::{Listing, Progress};
use crate::model::{Bytes, Owner, PoolName};
use crate::slice::{Copies, StateError, Volume, plain};

/// `T` is a [`Task`], which an agent reads apart so that it can refuse a bad one by its `id`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request<T> {
    Describe,
    Perform { id: u64, task: T },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Response {
    Description(Description),
    Progress { id: u64, progress: Progress },
    Done { id: u64, reply: Reply },
}

/// Any task can be cut short and given again. A workflow's next task ends the one before it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    #[serde(deserialize_with = "plain")]
    pub workflow: String,
    pub owner: Owner,
    pub parts: Vec<Part>,
    pub step: Step,
}

/// What one node holds of one directive's volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub directive: usize,
    pub pool: PoolName,
    pub volume: Volume,
    /// Set for a CSI pool's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub csi: Option<Handle>,
    #[serde(default)]
    pub read_only: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    Make,
    /// One that has succeeded is not made again, unless `attempt` differs.
    Copy {
        copies: Copies,
        attempt: u32,
    },
    Mount,
    /// `lazily`, it succeeds even while files are open.
    Unmount {
        lazily: bool,
    },
    /// End the workflow's use of each part, and delete the volumes that have these ids.
    Release {
        remove: BTreeSet<String>,
    },
    /// A call to a CSI driver's controller, which has no parts.
    Control {
        pool: PoolName,
        control: Control,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Control {
    Create(Wanted),
    /// Delete whatever came of a creation whose outcome is unknown.
    Discard(Wanted),
    Delete(Handle),
    /// Release the claim of another node.
    Detach {
        volume: Handle,
        node_id: String,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reply {
    pub failure: Option<Failure>,
    /// The volumes, by id, that have lost data while this workflow used them, each with the kernel's error.
    pub lost_writes: BTreeMap<String, String>,
    /// How much was copied.
    pub progress: Option<Progress>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub created: Option<Box<Handle>>,
    /// How much each slice holds, by the position of its volume's directive.
    #[serde(default)]
    pub used: Vec<(usize, BTreeMap<String, Bytes>)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub listing: Option<Box<Listing>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    pub directive: Option<usize>,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    /// Something is in the way that should pass.
    Busy,
    /// A process that did the work was killed, or a CSI driver failed.
    Interrupted,
    /// A CSI driver will not do it, and has done nothing.
    Refused,
    #[serde(other)]
    Error,
}

impl From<StateError> for Failure {
    fn from(StateError { directive, cause }: StateError) -> Self {
        let kind = match cause.kind() {
            ErrorKind::ResourceBusy => FailureKind::Busy,
            ErrorKind::Interrupted => FailureKind::Interrupted,
            _ => FailureKind::Error,
        };
        Self { kind, directive, message: cause.to_string() }
    }
}

impl Reply {
    pub fn failed(kind: FailureKind, message: impl ToString) -> Self {
        Self {
            failure: Some(Failure { kind, directive: None, message: message.to_string() }),
            ..Self::default()
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Description {
    pub version: String,
    /// The disk pools that the agent's own configuration puts it in, each with what it is waiting for, if anything.
    pub disks: BTreeMap<PoolName, Result<Disk, String>>,
    /// Its CSI pools, each with what is wrong, if anything.
    #[serde(default)]
    pub drivers: BTreeMap<PoolName, Result<Plugin, String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Disk {
    /// What its slices can hold in all.
    pub capacity: Bytes,
    /// By id.
    pub volumes: BTreeMap<String, Held>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Held {
    /// What it takes of the disk.
    pub bytes: Bytes,
    /// As it was asked for, if that can still be read.
    pub volume: Option<Volume>,
}
