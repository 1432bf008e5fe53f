//! The nodes that mount from a CSI pool, and their places in its driver's topology.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Health, NodeName};

/// A place in a driver's topology, such as `zone = "a"`. Empty, it is everywhere.
pub type Segments = BTreeMap<String, String>;

/// Whether a node's place lies inside any of a volume's. A volume with none is everywhere.
pub fn is_within(node: &Segments, volume: &[Segments]) -> bool {
    let contains = |place: &Segments| place.iter().all(|(key, value)| node.get(key) == Some(value));
    volume.is_empty() || volume.iter().any(contains)
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Clients {
    pub groups: Vec<ClientGroup>,
    /// Whether a node that is in no group belongs to the pool all the same, and has yet to answer.
    pub is_for_all: bool,
}

/// Nodes that are alike to the pool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientGroup {
    pub nodes: Vec<NodeName>,
    /// `None` until their drivers have said.
    pub place: Option<Segments>,
    pub health: Health,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_is_reached_from_inside_any_of_its_places() {
        let place =
            |pairs: &[(&str, &str)]| pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        let reaches = |volume: &[Segments]| is_within(&place(&[("zone", "a"), ("rack", "1")]), volume);
        assert!(reaches(&[]));
        assert!(reaches(&[place(&[("zone", "b")]), place(&[("zone", "a")])]));
        assert!(!reaches(&[place(&[("zone", "a"), ("rack", "2")])]));
    }
}
