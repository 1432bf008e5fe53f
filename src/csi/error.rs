//! Why an operation failed, and whether to try it again.

use std::io;

use derive_more::Display;
use serde::{Deserialize, Serialize};
use tonic::Code;

/// After any of these but [`Error::Refused`], the operation may have taken effect: repeat it or undo it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Error {
    #[error("no CSI driver answers at {endpoint}: {cause}")]
    Absent { endpoint: String, cause: String },
    #[error("the CSI driver is not ready")]
    NotReady,
    #[error("the CSI driver did not answer {call}: {cause}")]
    Unanswered { call: String, cause: String },
    #[error("the CSI driver failed {call} ({code}): {message}")]
    Failed { call: String, code: String, message: String },
    #[error("the CSI driver refused {call} ({why}): {message}")]
    Refused { call: String, why: Refusal, message: String },
    #[error("an earlier call to the CSI driver for this volume has yet to end")]
    Busy,
    /// Something on the node failed, other than the driver.
    #[error("{0}")]
    Node(String),
    /// The driver cannot serve Warren as it is set up.
    #[error("{0}")]
    Unsuitable(String),
}

/// The answers that the same call would get again.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Refusal {
    #[display("it has an incompatible volume by that name")]
    Incompatible,
    #[display("not found")]
    NotFound,
    #[display("it cannot give that size")]
    Size,
    #[display("it has no room")]
    Full,
    #[display("not implemented")]
    Unimplemented,
    #[display("check the pool's parameters and secrets")]
    Invalid,
    #[display("check the pool's secrets")]
    Denied,
}

impl Error {
    /// Whether the same operation may succeed later.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Refused { why, .. } => *why == Refusal::Full,
            Self::Unsuitable(_) => false,
            _ => true,
        }
    }

    pub fn refusal(&self) -> Option<Refusal> {
        if let Self::Refused { why, .. } = self { Some(*why) } else { None }
    }

    pub(super) fn answered(call: &str, code: Code, message: String) -> Self {
        let why = match code {
            Code::AlreadyExists => Refusal::Incompatible,
            Code::NotFound => Refusal::NotFound,
            Code::OutOfRange => Refusal::Size,
            Code::ResourceExhausted => Refusal::Full,
            Code::Unimplemented => Refusal::Unimplemented,
            Code::InvalidArgument => Refusal::Invalid,
            Code::PermissionDenied | Code::Unauthenticated => Refusal::Denied,
            _ => return Self::Failed { call: call.into(), code: format!("{code:?}"), message },
        };
        Self::Refused { call: call.into(), why, message }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Node(error.to_string())
    }
}

/// For a call that undoes another: a volume that the driver does not know has nothing left to undo.
pub(super) fn done_if_gone<T>(result: Result<T, Error>) -> Result<(), Error> {
    match result {
        Err(error) if error.refusal() != Some(Refusal::NotFound) => Err(error),
        _ => Ok(()),
    }
}
