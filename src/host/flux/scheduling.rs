//! What tells apart jobs that ask for the same nodes and storage. Pure.

use std::ffi::CStr;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use serde_json::Value;

use super::history::Event;

/// What Flux orders and fits a job by, besides its resources and constraints.
#[derive(Default)]
pub(super) struct Scheduling {
    urgency: i64,
    /// The values of [`Self::ATTRIBUTES`], hashed.
    attributes: [u64; Self::ATTRIBUTES.len()],
}

impl Scheduling {
    pub const ATTRIBUTES: [&CStr; 4] = [c"duration", c"queue", c"bank", c"project"];

    pub fn new(urgency: i64, attributes: [Value; Self::ATTRIBUTES.len()]) -> Self {
        Self { urgency, attributes: attributes.map(hash) }
    }

    pub fn apply(&mut self, Event { name, context, .. }: &Event) {
        match name.as_str() {
            "urgency" => self.urgency = context["urgency"].as_i64().unwrap_or(self.urgency),
            "jobspec-update" => {
                for (key, value) in Self::ATTRIBUTES.iter().zip(&mut self.attributes) {
                    *value = context
                        .get(format!("attributes.system.{}", key.to_string_lossy()))
                        .map_or(*value, hash);
                }
            }
            _ => {}
        }
    }

    pub fn digest(&self) -> u64 {
        hash((self.urgency, self.attributes))
    }
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
