//! Working out why a job has no pick.

use super::node_map::Shares;
use super::reason::{ExcludedHosts, NodesNeeded, Obstacle, SpaceNeeded};
use super::requirements::Requirements;
use super::selection::Pool;
use super::view::View;
use crate::model::{NodeSet, Size, Spread, hostlist};

impl View<'_> {
    /// Too little space if the nodes would do, and otherwise too few nodes.
    pub fn shortfall(self, requirements: &Requirements) -> Obstacle {
        let (node_map, nodes) = (self.node_map, &requirements.eligibility.eligible);
        let would_do = |nodes: &NodeSet| {
            Pool { node_map, nodes, busy: &NodeSet::default(), node_limit: &|_| u32::MAX }
                .select(requirements)
                .is_some()
        };
        let needed = match requirements.demand.request.size {
            Size::Chassis { count, nodes } => NodesNeeded::Chassis { count, nodes },
            Size::Slots { count, cores, .. } => NodesNeeded::Slots { count, cores },
            Size::Nodes(_) | Size::AtLeast(_) => NodesNeeded::Nodes(requirements.count),
        };
        if would_do(nodes) {
            if !requirements.places.iter().any(|place| would_do(&(nodes & place))) {
                return Obstacle::NoPlace(needed);
            }
            return self.no_space(&requirements.demand, self.space_needed(requirements));
        }
        let on_one_rabbit =
            requirements.quota.as_ref().and_then(|quota| self.missed_quota(requirements, quota));
        on_one_rabbit.unwrap_or_else(|| self.too_few(requirements, needed, &node_map.cluster.all()))
    }

    fn space_needed(self, Requirements { demand, count, quota, .. }: &Requirements) -> SpaceNeeded {
        let name = |&rabbit: &usize| &self.node_map.rabbits()[rabbit].name;
        SpaceNeeded::BesideNodes {
            per_node: demand.bytes(Spread::PerNode, self.ledger.smallest_allocation),
            per_rabbit: demand.bytes(Spread::PerRabbit, self.ledger.smallest_allocation),
            nodes: *count,
            rabbits: quota.as_ref().map(|quota| hostlist::encode(quota.keys().map(name))),
        }
    }

    /// The first rabbit that cannot give the job exactly its share of the slices.
    fn missed_quota(self, requirements: &Requirements, quota: &Shares) -> Option<Obstacle> {
        let demand = &requirements.demand;
        quota.iter().find_map(|(&rabbit, &most)| {
            let (nodes, rabbit) =
                (&self.node_map.groups[rabbit], self.node_map.rabbits()[rabbit].name.clone());
            let required = nodes.overlap(&requirements.required);
            if required > most.into() {
                return Some(Obstacle::RequiresOverShare { required, most, rabbit, slices: demand.slices() });
            }
            (nodes.overlap(&requirements.eligibility.eligible) < most.into()).then(|| {
                let needed = NodesNeeded::OnRabbit { nodes: most, rabbit, volumes: demand.sliced_names() };
                self.too_few(requirements, needed, nodes)
            })
        })
    }

    /// How many nodes of `scope` are left, and what excluded the others, temporary causes first.
    fn too_few(self, requirements: &Requirements, needed: NodesNeeded, scope: &NodeSet) -> Obstacle {
        let causes = requirements.eligibility.exclusions.iter().rev().filter_map(|exclusion| {
            let nodes = Some(&exclusion.nodes & scope).filter(|nodes| !nodes.is_empty())?;
            Some(ExcludedHosts {
                hosts: self.node_map.cluster.hostlist(&nodes),
                reason: exclusion.reason.clone(),
            })
        });
        let usable = requirements.eligibility.eligible.overlap(scope);
        Obstacle::TooFewNodes { needed, usable, causes: causes.collect() }
    }
}
