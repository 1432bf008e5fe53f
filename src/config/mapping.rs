//! flux-coral2's mapping file: which nodes are wired to which rabbit.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{ConfigError, read_text};
use crate::model::{Bytes, Health, NodeName, Rabbit, RabbitName, hostlist};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mapping {
    pub computes: BTreeMap<NodeName, RabbitName>,
    pub rabbits: BTreeMap<RabbitName, MappedRabbit>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MappedRabbit {
    pub capacity: Bytes,
    pub hostlist: String,
}

impl Mapping {
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let malformed = |message: String| ConfigError::malformed(path, message);
        let mapping: Self = serde_json::from_str(&read_text(path)?)
            .map_err(|error| malformed(format!("not a whole rabbit mapping: {error}")))?;
        match mapping.computes.iter().find(|(_, rabbit)| !mapping.rabbits.contains_key(*rabbit)) {
            Some((node, rabbit)) => {
                Err(malformed(format!("{node} is wired to {rabbit}, which is not under \"rabbits\"")))
            }
            None => Ok(mapping),
        }
    }

    pub fn of(rabbits: &[Rabbit]) -> Self {
        let mut mapping = Self::default();
        for rabbit in rabbits {
            mapping.computes.extend(rabbit.nodes.iter().map(|node| (node.clone(), rabbit.name.clone())));
            let entry = MappedRabbit { capacity: rabbit.capacity, hostlist: hostlist::encode(&rabbit.nodes) };
            mapping.rabbits.insert(rabbit.name.clone(), entry);
        }
        mapping
    }

    /// The rabbits, all healthy, each with its nodes in name order.
    pub fn to_rabbits(&self) -> Vec<Rabbit> {
        let mut wired: BTreeMap<&RabbitName, Vec<NodeName>> = BTreeMap::new();
        for (node, rabbit) in &self.computes {
            wired.entry(rabbit).or_default().push(node.clone());
        }
        let rabbit = |(name, entry): (&RabbitName, &MappedRabbit)| {
            let mut nodes = wired.remove(name).unwrap_or_default();
            nodes.sort_by(|a, b| hostlist::name_order(a, b));
            let (unlinked, labels) = (BTreeSet::new(), BTreeSet::new());
            Rabbit {
                name: name.clone(),
                nodes,
                unlinked,
                clients: None,
                capacity: entry.capacity,
                health: Health::Ready,
                labels,
            }
        };
        self.rabbits.iter().map(rabbit).collect()
    }
}
