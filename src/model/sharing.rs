//! Who may use a persistent volume, and what else is known of it.

use std::collections::BTreeSet;

use derive_more::Display;
use serde::{Deserialize, Serialize};

use super::{Bytes, Moment};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Party {
    #[display("uid {_0}")]
    User(u32),
    #[display("gid {_0}")]
    Group(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Share {
    #[serde(flatten)]
    pub with: Party,
    pub read_only: bool,
}

/// From the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    None,
    Read,
    Write,
}

impl Access {
    /// The most that any of the `shares` gives a user.
    pub fn of(shares: &BTreeSet<Share>, uid: u32, is_in_group: impl Fn(u32) -> bool) -> Self {
        let theirs = shares.iter().filter(|share| match share.with {
            Party::User(user) => user == uid,
            Party::Group(gid) => is_in_group(gid),
        });
        theirs.map(|share| if share.read_only { Self::Read } else { Self::Write }).max().unwrap_or(Self::None)
    }
}

/// What not every back end knows of a volume, and what the engine adds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeDetails {
    pub shares: BTreeSet<Share>,
    /// When it was last unmounted.
    pub used: Option<Bytes>,
    pub expiry: Option<Expiry>,
    /// The job that began a copy into it and gave up.
    pub unfinished_copy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Expiry {
    pub at: Moment,
    pub stage: ExpiryStage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExpiryStage {
    Distant,
    Warned,
    /// To the jobs that are submitted after this moment.
    Closed(Moment),
}
