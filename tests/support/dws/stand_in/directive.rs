//! NNF's grammar and breakdowns, written apart from Warren's so that each checks the other.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::super::client::GROUP;

/// What NNF's example profile adds to each slice.
const PADDING: u64 = 300 << 20;

#[derive(Clone, Debug)]
pub struct Directive {
    pub text: String,
    pub command: String,
    arguments: BTreeMap<String, String>,
}

impl Directive {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut words = text.split_whitespace();
        let command = words.next().filter(|first| *first == "#DW").and(words.next()).unwrap_or_default();
        let (required, optional): (&[&str], &[&str]) = match command {
            "jobdw" => (&["type", "capacity", "name"], &["profile", "requires"]),
            "create_persistent" => (&["type", "name"], &["capacity", "profile"]),
            "destroy_persistent" => (&["name"], &[]),
            "persistentdw" => (&["name"], &["requires"]),
            "copy_in" | "copy_out" => (&["source", "destination"], &["profile"]),
            "container" => (&["name", "profile"], &[]),
            _ => return Err(format!("invalid directive '{text}'")),
        };
        let mut arguments = BTreeMap::new();
        for word in words {
            let (key, value) = word.split_once('=').ok_or(format!("argument '{word}' requires value"))?;
            let is_storage = command == "container" && key.starts_with("DW_");
            if !required.contains(&key) && !optional.contains(&key) && !is_storage {
                return Err(format!("unsupported argument '{key}'"));
            }
            if !is_valid(key, value) {
                return Err(format!("argument '{key}' invalid string '{value}'"));
            }
            if arguments.insert(key.to_owned(), value.to_owned()).is_some() {
                return Err(format!("repeated argument '{key}' in directive '{text}'"));
            }
        }
        match required.iter().find(|key| !arguments.contains_key(**key)) {
            Some(key) => Err(format!("missing required argument '{key}'")),
            None => Ok(Self { text: text.into(), command: command.into(), arguments }),
        }
    }

    /// Empty if it is not given.
    pub fn get(&self, key: &str) -> &str {
        self.arguments.get(key).map_or("", String::as_str)
    }

    pub fn capacity(&self) -> u64 {
        parse_size::parse_size(self.get("capacity")).unwrap_or(0)
    }

    /// Lustre with no capacity stands for a profile that makes an MGT alone.
    pub fn is_standalone_mgt(&self) -> bool {
        self.get("type") == "lustre" && self.get("capacity").is_empty()
    }

    pub fn allocation_sets(&self) -> Vec<Value> {
        let set = |strategy: &str, label: &str, bytes: u64, mut constraints: Value| {
            constraints["labels"] = json!([format!("{GROUP}/storage=Rabbit")]);
            json!({ "allocationStrategy": strategy, "label": label, "minimumCapacity": bytes, "constraints": constraints })
        };
        let exclusive = json!([{ "type": "exclusive", "key": "lustre-mgt" }]);
        match self.get("type") {
            "" => Vec::new(),
            _ if self.is_standalone_mgt() => {
                vec![set("AllocateSingleServer", "mgt", 5 << 30, json!({ "colocation": exclusive }))]
            }
            "lustre" => vec![
                set("AllocateAcrossServers", "ost", self.capacity(), json!({ "scale": 5 })),
                set(
                    "AllocateAcrossServers",
                    "mgtmdt",
                    5 << 30,
                    json!({ "count": 1, "colocation": exclusive }),
                ),
            ],
            kind => vec![set("AllocatePerCompute", kind, self.capacity() + PADDING, json!({}))],
        }
    }
}

fn is_valid(key: &str, value: &str) -> bool {
    match key {
        "type" => ["raw", "xfs", "gfs2", "lustre"].contains(&value),
        "capacity" => {
            let unit = value.trim_start_matches(|c: char| c.is_ascii_digit());
            unit != value && ["KiB", "KB", "MiB", "MB", "GiB", "GB", "TiB", "TB"].contains(&unit)
        }
        "name" | "profile" => {
            let is_plain = value.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == b'-');
            is_plain && value.len() > 1 && value.starts_with(|c: char| c.is_ascii_lowercase())
        }
        "requires" => value.split(',').all(|word| ["copy-offload", "user-container-auth"].contains(&word)),
        _ => true,
    }
}
