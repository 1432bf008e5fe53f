//! Why a command about a volume is refused.

use std::time::Duration;

use crate::model::{Bytes, Moment, Party, Span, VolumeName};
use crate::placement::Refusal;

/// Why a volume cannot be changed so.
#[derive(Debug, thiserror::Error)]
pub enum VolumeError {
    #[error("volume {name} belongs to uid {owner}; only an administrator or its owner may do that")]
    NotOwner { name: VolumeName, owner: u32 },
    #[error("the dws back end cannot do `warren {0}`")]
    NotOnDws(&'static str),
    #[error("volume {0} is a raw device, which cannot be shared; only a file system can")]
    Raw(VolumeName),
    #[error("volume {0} never expires, so there is nothing to extend")]
    NeverExpires(VolumeName),
    #[error("volume {name} already lasts until {at}; the duration counts from now, so give a longer one")]
    Shorter { name: VolumeName, at: Moment },
    #[error("a volume may be extended to at most {} from now (policy.max_lifetime)", Span(*.0))]
    OverLifetime(Duration),
    #[error("volume {0} has not expired; `warren volume extend` puts its expiry off")]
    NotExpired(VolumeName),
    #[error("volume {0} is being destroyed, and it is too late to stop that")]
    BeingDestroyed(VolumeName),
    #[error("volume {name} is not shared with {party}; `warren volumes` shows with whom it is")]
    NotShared { name: VolumeName, party: Party },
    #[error(
        "volume {name} has {size} already, and cannot shrink; give its new size, which for slices is that of each"
    )]
    NotLarger { name: VolumeName, size: Bytes },
    #[error("{place} has {free} free, and the volume would need {needed} more there")]
    NoSpace { place: String, free: Bytes, needed: Bytes },
    #[error(transparent)]
    Policy(#[from] Refusal),
}

#[derive(Debug, thiserror::Error)]
pub enum VisitError {
    #[error("{0:.200} holds both kinds of quote, so Warren cannot name it; name its directory instead")]
    Unquotable(String),
    #[error("{0}")]
    Path(String),
    #[error("jobs {0} have each kept a volume of that name; say which with --job")]
    SeveralKept(String),
    #[error("job {job} has kept no volume {name}")]
    NotKept { job: String, name: VolumeName },
    #[error("job {0} is the scheduler's; cancel it there")]
    NotInternal(String),
}
