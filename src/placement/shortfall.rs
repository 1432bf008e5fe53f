//! Saying why a job has no pick. The numbers come first, since a scheduler may cut the rest.

use super::listed;
use super::pick::View;
use super::selection::Pool;
use super::terrain::Shares;
use super::wish::Wish;
use crate::model::{Bytes, NodeSet, Size, Spread, counted, hostlist};

impl View<'_> {
    /// Too little space if the nodes would do, and otherwise too few nodes.
    pub fn shortfall(self, wish: &Wish) -> String {
        let (terrain, nodes) = (self.terrain, &wish.sieve.eligible);
        let with_any_space = Pool { terrain, nodes, busy: &NodeSet::default(), room: &|_| u32::MAX };
        if with_any_space.select(wish).is_some() {
            return self.no_room(&self.space_wanted(wish));
        }
        let on_one_rabbit = wish.quota.as_ref().and_then(|quota| self.missed_quota(wish, quota));
        on_one_rabbit.unwrap_or_else(|| {
            let needed = match wish.demand.request.size {
                Size::Chassis { count, nodes } => format!("{count} chassis of {}", counted(nodes, "node")),
                Size::Slots { count, cores, .. } => {
                    format!("{} of {}", counted(count, "slot"), counted(cores, "core"))
                }
                Size::Nodes(_) | Size::AtLeast(_) => counted(wish.count, "node"),
            };
            self.too_few(wish, &needed, &terrain.cluster.all())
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

    fn space_wanted(self, wish: &Wish) -> String {
        let amount = |(spread, each)| {
            let bytes = wish.demand.bytes(spread, self.ledger.smallest_allocation);
            (bytes > Bytes::ZERO).then(|| format!("{bytes} a {each}"))
        };
        let amounts =
            listed([(Spread::PerNode, "node"), (Spread::PerRabbit, "rabbit")].into_iter().filter_map(amount));
        let wanted = format!("{amounts} on {}", counted(wish.count, "node"));
        let Some(quota) = &wish.quota else { return wanted };
        let rabbits = hostlist::encode(quota.keys().map(|&rabbit| &self.terrain.rabbits()[rabbit].name));
        format!("{wanted} of {rabbits:.60}")
    }

    /// The first rabbit that cannot give the job exactly its share of the slices.
    fn missed_quota(self, wish: &Wish, quota: &Shares) -> Option<String> {
        quota.iter().find_map(|(&rabbit, &share)| {
            let (nodes, rabbit) = (&self.terrain.groups[rabbit], &self.terrain.rabbits()[rabbit].name);
            let required = (nodes & &wish.required).len();
            if required > share.into() {
                let slices = wish.demand.describe_slices();
                return Some(format!(
                    "the job requires {required} nodes of {rabbit} but can have {share}: {slices}"
                ));
            }
            ((nodes & &wish.sieve.eligible).len() < share.into()).then(|| {
                let needed = format!(
                    "{} on {rabbit} for volume {}",
                    counted(share, "node"),
                    wish.demand.sliced_names()
                );
                self.too_few(wish, &needed, nodes)
            })
        })
    }

    /// How many nodes of `scope` are left, and what took the others, passing causes first.
    fn too_few(self, wish: &Wish, needed: &str, scope: &NodeSet) -> String {
        let causes = listed(wish.sieve.exclusions.iter().rev().filter_map(|exclusion| {
            let nodes = &exclusion.nodes & scope;
            (!nodes.is_empty())
                .then(|| format!("{:.60}: {}", self.terrain.cluster.hostlist(&nodes), exclusion.reason))
        }));
        let usable = counted((&wish.sieve.eligible & scope).len(), "node");
        let causes = if causes.is_empty() { causes } else { format!(" ({causes})") };
        format!("the job needs {needed}, and {usable} can be used{causes}")
    }
}
