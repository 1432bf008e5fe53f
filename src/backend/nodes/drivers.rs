//! What a CSI pool is fit for, from what its driver says on each node. Pure.
//!
//! To placement the pool is a rabbit with no nodes of its own, and with clients.

use std::collections::{BTreeMap, BTreeSet};

use crate::config::PoolConfig;
use crate::csi::Plugin;
use crate::model::{Bytes, ClientGroup, Clients, Health, NodeName, PoolName, Rabbit, Segments, is_within};

/// A pool's driver on one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Driver {
    pub health: Health,
    /// The last that it said, with what Warren's volumes in its place take added to what is available.
    pub plugin: Option<Plugin>,
}

/// A node is missing until it has been heard from, or has failed to answer.
#[derive(Default)]
pub struct Drivers(BTreeMap<NodeName, Driver>);

impl Drivers {
    /// Says whether that is news.
    pub fn update(&mut self, node: &NodeName, Driver { health, plugin }: Driver) -> bool {
        let plugin = plugin.or_else(|| self.0.get(node)?.plugin.clone());
        let driver = Driver { health, plugin };
        self.0.insert(node.clone(), driver.clone()) != Some(driver)
    }

    pub fn place_of(&self, node: &NodeName) -> Option<&Segments> {
        Some(&self.0.get(node)?.plugin.as_ref()?.topology)
    }

    /// A node that can create and delete volumes in these `places`: the first of `preferred`, or else any.
    /// One elsewhere will not do, since a driver may have a controller of its own in each place.
    pub fn controller<'a>(&'a self, places: &[Segments], preferred: &'a [NodeName]) -> Option<&'a NodeName> {
        let serves = |node: &&NodeName| match self.0.get(*node) {
            Some(Driver { health: Health::Ready, plugin: Some(plugin) }) => {
                plugin.creates && is_within(&plugin.topology, places)
            }
            _ => false,
        };
        preferred.iter().chain(self.0.keys()).find(serves)
    }

    pub fn rabbit(&self, name: &PoolName, config: &PoolConfig) -> Rabbit {
        let attaches = self.plugins().any(|plugin| plugin.attaches);
        let silent = config.nodes.iter().flatten().filter(|node| !self.0.contains_key(*node));
        let heard = self.0.iter().map(|(node, driver)| (node, self.place_of(node), health(driver, attaches)));
        let mut groups = BTreeMap::new();
        for (node, place, health) in heard.chain(silent.map(|node| (node, None, Health::silent()))) {
            let key = (place, health.to_string());
            let group = || ClientGroup { nodes: Vec::new(), place: place.cloned(), health };
            groups.entry(key).or_insert_with(group).nodes.push(node.clone());
        }
        let groups: Vec<_> = groups.into_values().collect();
        let best = groups.iter().max_by_key(|group| (group.health == Health::Ready, group.nodes.len()));
        Rabbit {
            name: (**name).into(),
            nodes: Vec::new(),
            unlinked: BTreeSet::new(),
            capacity: config.capacity.or_else(|| self.capacity(&groups)).unwrap_or(Bytes::UNLIMITED),
            health: best.map_or_else(Health::silent, |group| group.health.clone()),
            labels: [name.label()].into(),
            clients: Some(Clients { groups, is_for_all: config.nodes.is_none() }),
        }
    }

    fn plugins(&self) -> impl Iterator<Item = &Plugin> {
        self.0.values().filter_map(|driver| driver.plugin.as_ref())
    }

    /// `None` unless every place has said, since a job that is larger than the pool is refused for good.
    fn capacity(&self, groups: &[ClientGroup]) -> Option<Bytes> {
        let mut places = BTreeMap::<_, Option<Bytes>>::new();
        for plugin in self.plugins() {
            let most = places.entry(&plugin.topology).or_default();
            *most = plugin.available.max(*most);
        }
        let is_one_place = places.keys().any(|place| place.is_empty());
        let is_whole =
            is_one_place || (!places.is_empty() && groups.iter().all(|group| group.place.is_some()));
        // To placement, a capacity of zero is an unknown one.
        places.into_values().sum::<Option<Bytes>>().filter(|_| is_whole).map(|all| all.max(Bytes(1)))
    }
}

/// Each node attaches its own volumes.
fn health(driver: &Driver, pool_attaches: bool) -> Health {
    match driver {
        Driver { health: Health::Ready, plugin: Some(plugin) } if pool_attaches && !plugin.attaches => {
            let reason = "the CSI driver attaches volumes, so run it with its controller service here too";
            Health::Unfit { state: "incomplete".into(), reason: reason.into() }
        }
        _ => driver.health.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn driver(zone: &str, creates: bool, gib: Option<u64>) -> Driver {
        let topology = Segments::from_iter((!zone.is_empty()).then(|| ("zone".into(), zone.into())));
        let (name, version, node_id) = Default::default();
        let available = gib.map(Bytes::gib);
        let plugin = Plugin { name, version, node_id, topology, creates, attaches: creates, available };
        Driver { health: Health::Ready, plugin: Some(plugin) }
    }

    fn heard(drivers: impl IntoIterator<Item = Driver>) -> Drivers {
        Drivers(
            drivers.into_iter().zip(0..).map(|(driver, node)| (format!("n{node}").into(), driver)).collect(),
        )
    }

    fn rabbit(drivers: &Drivers) -> Rabbit {
        let config = toml::from_str("kind = 'csi'\nendpoint = 'unix:///s'\nnodes = 'n[0-2]'").unwrap();
        drivers.rabbit(&"pool".into(), &config)
    }

    #[test]
    fn the_capacity_is_that_of_each_place_once_and_has_no_limit_while_any_is_unknown() {
        let capacity = |drivers: &[Driver]| rabbit(&heard(drivers.to_vec())).capacity;
        let (a, b) = (driver("a", true, Some(1)), driver("b", true, Some(2)));
        assert_eq!(capacity(&[a.clone(), a.clone(), b.clone()]), Bytes::gib(3));
        assert_eq!(capacity(&[driver("", true, Some(5))]), Bytes::gib(5));
        for unknown in [&[][..], &[a.clone(), b], &[a.clone(), a, driver("b", false, None)]] {
            assert_eq!(capacity(unknown), Bytes::UNLIMITED);
        }
    }

    #[test]
    fn a_controller_is_in_the_volumes_place_and_a_node_without_one_cannot_attach() {
        let drivers = heard([driver("a", true, None), driver("b", false, None), driver("b", true, None)]);
        let (in_b, preferred) =
            ([drivers.place_of(&"n1".into()).unwrap().clone()], ["n0".into(), "n1".into()]);
        assert_eq!(drivers.controller(&in_b, &preferred), Some(&"n2".into()));
        assert_eq!(drivers.controller(&[], &preferred), Some(&"n0".into()));
        let unfit =
            rabbit(&drivers).clients.unwrap().groups.into_iter().find(|it| it.health != Health::Ready);
        assert_eq!(unfit.unwrap().nodes, ["n1".into()]);
    }
}
