//! What a plan is made from, and the machine as one step of it sees it.

use super::demand::Demand;
use super::reason::{Obstacle, SpaceNeeded};
use super::{Candidate, Ledger, NodeMap, Policy};
use crate::model::{JobId, Machine, Need, NodeSet, PoolName};

#[derive(Clone, Copy)]
pub struct PlanInputs<'a> {
    pub machine: &'a Machine,
    pub node_map: &'a NodeMap,
    /// The nodes that the scheduler has given out. Only a hint.
    pub busy: &'a NodeSet,
    pub policy: &'a Policy,
    /// What to tell its dependents of a finished job that failed.
    pub failures: &'a dyn Fn(JobId) -> Option<String>,
}

impl<'a> PlanInputs<'a> {
    pub(super) fn demand(self, job: &'a Candidate) -> Demand<'a> {
        Demand::of(&job.spec, job.needs.as_deref(), &self.machine.volumes, &self.machine.abilities.pools)
    }
}

/// The machine at one moment, or as it would be at best.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub node_map: &'a NodeMap,
    pub ledger: &'a Ledger,
    /// The nodes that are in use; `None` for the machine at its best: empty, with every node up.
    pub busy: Option<&'a NodeSet>,
}

impl View<'_> {
    pub fn is_at_best(self) -> bool {
        self.busy.is_none()
    }

    /// NNF mounts a volume on every rabbit that holds a part of it, whether the job is there or not.
    pub fn check_volume_rabbits(self, demand: &Demand) -> Result<(), Obstacle> {
        for &(name, volume) in &demand.volumes {
            for rabbit in volume.slices.keys() {
                let usage =
                    self.node_map.topology.position(rabbit).map(|rabbit| &self.ledger.rabbits[rabbit]);
                if usage.is_some_and(|usage| usage.is_fit()) {
                    continue;
                }
                let (volume, rabbit) = (name.clone(), rabbit.clone());
                return Err(match usage {
                    Some(usage) => {
                        Obstacle::VolumeOnUnfitRabbit { volume, rabbit, health: usage.health.clone() }
                    }
                    None => Obstacle::VolumeOnUnknownRabbit { volume, rabbit },
                });
            }
        }
        Ok(())
    }

    pub fn no_space(self, demand: &Demand, needed: SpaceNeeded) -> Obstacle {
        if !self.is_at_best() {
            return Obstacle::NoSpace(needed.into());
        }
        let is_local = !matches!(needed, SpaceNeeded::Lustre { .. } | SpaceNeeded::InPool { .. });
        let pool = demand.needs.iter().filter(|need| need.is_local() == is_local).find_map(Need::pool);
        let label = pool.as_ref().map(PoolName::label);
        let rabbits = || self.node_map.rabbits().iter().zip(&self.ledger.rabbits);
        let sizes = || {
            let serving =
                rabbits().filter(|(rabbit, _)| label.iter().all(|label| rabbit.labels.contains(label)));
            serving.map(|(_, usage)| usage.total)
        };
        let (total, largest) = (sizes().sum(), sizes().max().unwrap_or_default());
        if let Some(pool) = pool {
            return Obstacle::TooLargeForPool { needed: needed.into(), pool, largest, per_node: is_local };
        }
        Obstacle::TooLarge { needed: needed.into(), total, largest }
    }
}
