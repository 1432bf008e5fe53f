//! What the runtime and a node tell one another about a driver and its volumes. None of it holds a secret.

use std::collections::BTreeMap;

use derive_more::Display;
use serde::{Deserialize, Serialize};

use crate::model::{Bytes, Segments};

/// The longest string that CSI obliges a driver to take.
const LONGEST_NAME: usize = 128;

/// What a volume is created as. It is unique among the driver's volumes, and safe as a file's name.
#[derive(Clone, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

#[derive(Debug, thiserror::Error)]
#[error("a CSI volume's name is 1 to {LONGEST_NAME} letters, digits, hyphens and underscores")]
pub struct BadName;

impl TryFrom<String> for Name {
    type Error = BadName;
    fn try_from(name: String) -> Result<Self, BadName> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        if is_plain && (1..=LONGEST_NAME).contains(&name.len()) { Ok(Self(name)) } else { Err(BadName) }
    }
}

/// What a driver says of itself on one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plugin {
    pub name: String,
    pub version: String,
    /// What the driver calls this node.
    pub node_id: String,
    pub topology: Segments,
    /// Whether volumes can be created and deleted from this node.
    pub creates: bool,
    /// Whether a volume is attached to a node (ControllerPublish) before the node mounts it.
    pub attaches: bool,
    /// The space that is left for new volumes which this node can reach, if the driver says.
    pub available: Option<Bytes>,
}

/// A volume to be created. Asking again with the same values gives the same volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wanted {
    pub name: Name,
    pub bytes: Bytes,
    /// Where it must be reachable from.
    pub topology: Segments,
}

/// A volume that exists.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handle {
    pub name: Name,
    /// What the driver calls it.
    pub id: String,
    /// The driver's notes to itself, which go back to it with each mount.
    pub context: BTreeMap<String, String>,
    /// The places that it is reachable from. With none, it is reachable from all.
    pub topology: Vec<Segments>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_lead_out_of_its_directory() {
        let read = |name: &str| serde_json::from_value::<Name>(name.into()).is_ok();
        assert!(read("warren-0a_1") && read(&"a".repeat(128)));
        assert_eq!(["", "..", "a/b", "a.lock", "a\0", &"a".repeat(129)].map(read), [false; 6]);
    }
}
