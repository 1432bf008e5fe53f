//! The types of volume.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FsType {
    Xfs,
    Gfs2,
    Raw,
    #[serde(alias = "shared")]
    Lustre,
}

impl FsType {
    pub const ALL: [Self; 4] = [Self::Xfs, Self::Gfs2, Self::Raw, Self::Lustre];
    /// Warren's plainer name for `lustre`, which DWS does not know.
    pub const SHARED: &str = "shared";

    pub fn name(self) -> &'static str {
        match self {
            Self::Xfs => "xfs",
            Self::Gfs2 => "gfs2",
            Self::Raw => "raw",
            Self::Lustre => "lustre",
        }
    }

    /// Whether a volume is one slice a node, reachable only from that slice's rabbit, for one job at a time.
    pub fn is_sliced(self) -> bool {
        self != Self::Lustre
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not xfs, gfs2, raw or lustre")]
pub struct UnknownFsType(String);

impl FromStr for FsType {
    type Err = UnknownFsType;
    fn from_str(name: &str) -> Result<Self, UnknownFsType> {
        let known = Self::ALL.into_iter().find(|kind| kind.name() == name);
        known.or((name == Self::SHARED).then_some(Self::Lustre)).ok_or_else(|| UnknownFsType(name.into()))
    }
}

impl fmt::Display for FsType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
