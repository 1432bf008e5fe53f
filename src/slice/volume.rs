//! A volume, as far as one machine holds it.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use super::directory::is_plain;
use crate::model::{Bytes, FsType, Owner, VolumeName};

/// An agent is sent it, and keeps it beside the images. Later releases must read it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    #[serde(deserialize_with = "plain")]
    pub id: String,
    /// `None` for a job's own storage.
    pub name: Option<VolumeName>,
    pub kind: FsType,
    pub owner: Owner,
    /// Of each slice.
    pub bytes: Bytes,
    /// Whether its slices may be smaller than that, until they are next staged.
    #[serde(default)]
    pub has_grown: bool,
    #[serde(deserialize_with = "all_plain")]
    pub slices: Vec<String>,
}

/// Reads a name that becomes one part of a path.
pub fn plain<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    match String::deserialize(deserializer)? {
        name if is_plain(&name) => Ok(name),
        name => Err(D::Error::custom(format_args!("{:?} is not the name of a file", format!("{name:.80}")))),
    }
}

fn all_plain<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    struct Plain(#[serde(deserialize_with = "plain")] String);
    Ok(Vec::deserialize(deserializer)?.into_iter().map(|Plain(name)| name).collect())
}
