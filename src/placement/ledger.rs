//! Space on each rabbit: what is in use, what is promised, and what is left.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Applicant, Standing, Tenure};
use crate::model::{Allotment, Bytes, Health, Holder, Machine, Topology};

#[derive(Clone, Debug)]
pub struct Ledger {
    topology: Arc<Topology>,
    /// In the topology's order.
    pub rooms: Vec<Room>,
    pub(super) smallest_allocation: Bytes,
}

#[derive(Clone, Debug)]
pub struct Room {
    pub total: Bytes,
    pub used: Bytes,
    /// The rabbit's own health, or Warren's fence around it.
    pub health: Health,
    /// The part of `used` that is not [`Tenure::Spare`].
    pub(super) committed: Bytes,
    /// Whether some of `used` will come back when a running job ends.
    pub(super) turning_over: bool,
    pub(super) exclusive: Vec<String>,
}

impl Room {
    pub fn free(&self) -> Bytes {
        self.total - self.used
    }

    pub(super) fn is_fit(&self) -> bool {
        self.health == Health::Ready
    }

    fn occupy(&mut self, bytes: Bytes, exclusive: &[String], tenure: &Tenure) {
        self.used += bytes;
        if *tenure != Tenure::Spare {
            self.committed += bytes;
        }
        self.exclusive.extend_from_slice(exclusive);
    }
}

impl Ledger {
    /// The machine as it would be, empty and healthy: what does not fit here never will.
    pub(super) fn ideal(topology: &Arc<Topology>, smallest_allocation: Bytes) -> Self {
        // A rabbit that has yet to report its size is given the benefit of the doubt.
        let largest =
            topology.rabbits().iter().map(|rabbit| rabbit.capacity).filter(|total| total.0 > 0).max();
        let room = |capacity: Bytes| Room {
            total: if capacity.0 > 0 { capacity } else { largest.unwrap_or(Bytes(u64::MAX)) },
            used: Bytes::ZERO,
            health: Health::Ready,
            committed: Bytes::ZERO,
            turning_over: false,
            exclusive: Vec::new(),
        };
        let rooms = topology.rabbits().iter().map(|rabbit| room(rabbit.capacity)).collect();
        Self { topology: topology.clone(), rooms, smallest_allocation }
    }

    /// The machine as it is. A job's claim stands in for its allocations, which may lag behind it.
    pub fn actual<'a>(machine: &Machine, jobs: impl IntoIterator<Item = &'a Applicant>) -> Self {
        let mut ledger = Self::ideal(&machine.topology, machine.abilities.smallest_allocation);
        for (room, rabbit) in ledger.rooms.iter_mut().zip(machine.topology.rabbits()) {
            (room.total, room.health) = (rabbit.capacity, rabbit.health.clone());
        }
        let mut claimed = HashSet::new();
        for job in jobs {
            match &job.standing {
                Standing::Holding(_, Tenure::Stuck(rabbits)) => {
                    let fenced = rabbits.iter().filter_map(|rabbit| machine.topology.position(rabbit));
                    fenced.for_each(|rabbit| ledger.fence(rabbit, &job.ask.label));
                }
                Standing::Holding(claim, tenure) => {
                    ledger.book(
                        &claim.allotments,
                        tenure,
                        job.ask.creates().is_none() && *tenure != Tenure::Kept,
                    );
                    let creates = job.ask.creates().cloned().map(Holder::Volume);
                    claimed.insert(creates.unwrap_or_else(|| Holder::Workflow(job.ask.workflow.clone())));
                }
                Standing::Queued(_) | Standing::Granted(_) | Standing::Leaving => {}
            }
        }
        for allocation in
            machine.allocations.iter().filter(|allocation| !claimed.contains(&allocation.holder))
        {
            if let Some(rabbit) = machine.topology.position(&allocation.rabbit) {
                ledger.rooms[rabbit].occupy(allocation.bytes, &allocation.exclusive, &Tenure::Reserved);
            }
        }
        ledger
    }

    fn fence(&mut self, rabbit: usize, job: &str) {
        if self.rooms[rabbit].is_fit() {
            let reason = format!("it has not freed the storage of job {job}");
            self.rooms[rabbit].health = Health::Unfit { state: "fenced".into(), reason };
        }
    }

    /// `comes_back` is whether the space is freed when its job ends.
    pub(super) fn book(&mut self, allotments: &[Allotment], tenure: &Tenure, comes_back: bool) {
        for allotment in allotments {
            for (rabbit, &count) in &allotment.counts {
                let Some(rabbit) = self.topology.position(rabbit) else { continue };
                self.rooms[rabbit].occupy(allotment.bytes * count.into(), &allotment.exclusive, tenure);
                self.rooms[rabbit].turning_over |= comes_back;
            }
        }
    }

    /// All that a settled job's verdict takes from the ledger.
    pub(super) fn footing(&self) -> Vec<Option<Bytes>> {
        self.rooms.iter().map(|room| room.is_fit().then(|| room.total - room.committed)).collect()
    }
}
