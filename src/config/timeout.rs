//! A time limit, as the configuration spells it.

use std::time::Duration;

use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::model::parse_duration;

/// Seconds or a Flux duration. `None`, written as a negative number or `"inf"`, is no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeout(pub Option<Duration>);

impl<'de> Deserialize<'de> for Timeout {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let limit = match Value::deserialize(deserializer)? {
            Value::Number(seconds) if seconds.as_f64().is_some_and(|seconds| seconds < 0.0) => Ok(None),
            // TOML's `inf` has no JSON form.
            Value::Null => Ok(None),
            Value::String(text) => parse_duration(&text),
            other => parse_duration(&other.to_string()),
        };
        limit.map(Self).map_err(serde::de::Error::custom)
    }
}
