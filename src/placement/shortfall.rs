//! Saying why a job has no pick. The numbers come first, since a scheduler may cut the rest.

use super::listed;
use super::node_map::Shares;
use super::pick::View;
use super::requirements::Requirements;
use super::selection::Pool;
use crate::model::{Bytes, NodeSet, Size, Spread, counted, hostlist};

impl View<'_> {
    /// Too little space if the nodes would do, and otherwise too few nodes.
    pub fn shortfall(self, requirements: &Requirements) -> String {
        let (node_map, nodes) = (self.node_map, &requirements.eligibility.eligible);
        let with_any_space = Pool { node_map, nodes, busy: &NodeSet::default(), room: &|_| u32::MAX };
        if with_any_space.select(requirements).is_some() {
            return self.no_room(&self.space_wanted(requirements));
        }
        let on_one_rabbit =
            requirements.quota.as_ref().and_then(|quota| self.missed_quota(requirements, quota));
        on_one_rabbit.unwrap_or_else(|| {
            let needed = match requirements.demand.request.size {
                Size::Chassis { count, nodes } => format!("{count} chassis of {}", counted(nodes, "node")),
                Size::Slots { count, cores, .. } => {
                    format!("{} of {}", counted(count, "slot"), counted(cores, "core"))
                }
                Size::Nodes(_) | Size::AtLeast(_) => counted(requirements.count, "node"),
            };
            self.too_few(requirements, &needed, &node_map.cluster.all())
        })
    }

    /// The figures are left out while they can change, since each new reason is written to the scheduler.
    pub fn no_room(self, what: &str) -> String {
        if !self.is_at_best() {
            return format!("there is no space for {what}");
        }
        let sizes = || self.ledger.rooms.iter().map(|room| room.total);
        let (total, largest) = (sizes().sum::<Bytes>(), sizes().max().unwrap_or_default());
        format!("there is no space for {what}: the rabbits hold {total} in all, the largest {largest}")
    }

    fn space_wanted(self, requirements: &Requirements) -> String {
        let amount = |(spread, each)| {
            let bytes = requirements.demand.bytes(spread, self.ledger.smallest_allocation);
            (bytes > Bytes::ZERO).then(|| format!("{bytes} a {each}"))
        };
        let amounts =
            listed([(Spread::PerNode, "node"), (Spread::PerRabbit, "rabbit")].into_iter().filter_map(amount));
        let wanted = format!("{amounts} on {}", counted(requirements.count, "node"));
        let Some(quota) = &requirements.quota else { return wanted };
        let rabbits = hostlist::encode(quota.keys().map(|&rabbit| &self.node_map.rabbits()[rabbit].name));
        format!("{wanted} of {rabbits:.60}")
    }

    /// The first rabbit that cannot give the job exactly its share of the slices.
    fn missed_quota(self, requirements: &Requirements, quota: &Shares) -> Option<String> {
        quota.iter().find_map(|(&rabbit, &share)| {
            let (nodes, rabbit) = (&self.node_map.groups[rabbit], &self.node_map.rabbits()[rabbit].name);
            let required = (nodes & &requirements.required).len();
            if required > share.into() {
                let slices = requirements.demand.describe_slices();
                return Some(format!(
                    "the job requires {required} nodes of {rabbit} but can have {share}: {slices}"
                ));
            }
            ((nodes & &requirements.eligibility.eligible).len() < share.into()).then(|| {
                let needed = format!(
                    "{} on {rabbit} for volume {}",
                    counted(share, "node"),
                    requirements.demand.sliced_names()
                );
                self.too_few(requirements, &needed, nodes)
            })
        })
    }

    /// How many nodes of `scope` are left, and what took the others, passing causes first.
    fn too_few(self, requirements: &Requirements, needed: &str, scope: &NodeSet) -> String {
        let causes = listed(requirements.eligibility.exclusions.iter().rev().filter_map(|exclusion| {
            let nodes = &exclusion.nodes & scope;
            (!nodes.is_empty())
                .then(|| format!("{:.60}: {}", self.node_map.cluster.hostlist(&nodes), exclusion.reason))
        }));
        let usable = counted((&requirements.eligibility.eligible & scope).len(), "node");
        let causes = if causes.is_empty() { causes } else { format!(" ({causes})") };
        format!("the job needs {needed}, and {usable} can be used{causes}")
    }
}
