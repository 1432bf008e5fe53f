//! Whether a rabbit, a disk or a driver can be used.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Ready,
    /// `state` is one lower-case word, such as `disabled` or `offline`. `reason` may be empty.
    Unfit {
        state: String,
        reason: String,
    },
}

impl Health {
    pub fn silent() -> Self {
        Self::Unfit { state: "unreachable".into(), reason: "its agent has not answered yet".into() }
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ready => f.write_str("ready"),
            Self::Unfit { state, reason } if reason.is_empty() => f.write_str(state),
            Self::Unfit { state, reason } => write!(f, "{state} ({reason})"),
        }
    }
}
