//! Space on each rabbit: what is in use, what is promised, and what is left.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Candidate, ClaimKind, QueueState};
use crate::model::{Allocation, Allotment, Bytes, Health, Holder, Machine, RabbitName, Topology};

#[derive(Clone, Debug)]
pub struct Ledger {
    topology: Arc<Topology>,
    /// In the topology's order.
    pub rabbits: Vec<RabbitUsage>,
    pub(super) smallest_allocation: Bytes,
}

#[derive(Clone, Debug)]
pub struct RabbitUsage {
    pub total: Bytes,
    pub used: Bytes,
    /// The rabbit's own health, or Warren's fence around it.
    pub health: Health,
    /// The part of `used` that is not [`ClaimKind::Spare`].
    committed: Bytes,
    /// What the rabbit would hold if every node took as much as its largest spare claim does.
    spare_peak: Bytes,
    /// Whether some of `used` will come back when a running job ends.
    pub(super) will_be_freed: bool,
    pub(super) exclusive: Vec<String>,
}

impl RabbitUsage {
    pub fn free(&self) -> Bytes {
        self.total - self.used
    }

    /// What the rabbit's nodes have to share among them. Spare claims do not lessen it, unless the
    /// shares have since shrunk below what one of them took.
    pub(super) fn headroom(&self) -> Bytes {
        let uncommitted = self.total - self.committed;
        if self.spare_peak <= uncommitted { uncommitted } else { self.free() }
    }

    pub(super) fn is_fit(&self) -> bool {
        self.health == Health::Ready
    }

    fn occupy(&mut self, bytes: Bytes, exclusive: &[String], claim_kind: &ClaimKind) {
        self.used += bytes;
        if *claim_kind != ClaimKind::Spare {
            self.committed += bytes;
        }
        self.exclusive.extend_from_slice(exclusive);
    }
}

impl Ledger {
    /// The machine as it would be, empty and healthy: what does not fit here never will.
    pub(super) fn ideal(topology: &Arc<Topology>, smallest_allocation: Bytes) -> Self {
        // A rabbit that has yet to report its size is taken to be as large as any.
        let largest =
            topology.rabbits().iter().map(|rabbit| rabbit.capacity).filter(|total| total.0 > 0).max();
        let usage = |capacity: Bytes| RabbitUsage {
            total: if capacity.0 > 0 { capacity } else { largest.unwrap_or(Bytes(u64::MAX)) },
            used: Bytes::ZERO,
            health: Health::Ready,
            committed: Bytes::ZERO,
            spare_peak: Bytes::ZERO,
            will_be_freed: false,
            exclusive: Vec::new(),
        };
        let rabbits = topology.rabbits().iter().map(|rabbit| usage(rabbit.capacity)).collect();
        Self { topology: topology.clone(), rabbits, smallest_allocation }
    }

    /// The machine as it is. A job's claim and its allocations are the same space, so the larger counts:
    /// allocations lag behind the claim, and a rabbit rounds them up.
    pub fn actual<'a>(machine: &Machine, jobs: impl IntoIterator<Item = &'a Candidate>) -> Self {
        let mut ledger = Self::ideal(&machine.topology, machine.abilities.smallest_allocation);
        for (usage, rabbit) in ledger.rabbits.iter_mut().zip(machine.topology.rabbits()) {
            (usage.total, usage.health) = (rabbit.capacity, rabbit.health.clone());
        }
        let mut claimed = HashMap::new();
        for job in jobs {
            match &job.queue_state {
                QueueState::Holding(_, ClaimKind::Stuck(rabbits)) => {
                    let fenced = rabbits.iter().filter_map(|rabbit| machine.topology.position(rabbit));
                    fenced.for_each(|rabbit| ledger.fence(rabbit, &job.spec.label));
                }
                QueueState::Holding(claim, claim_kind) => {
                    let creates = job.spec.creates().cloned().map(Holder::Volume);
                    ledger.book(
                        &claim.allotments,
                        claim_kind,
                        creates.is_none() && !matches!(claim_kind, ClaimKind::Kept | ClaimKind::Ahead),
                    );
                    let holder = creates.unwrap_or_else(|| Holder::Workflow(job.spec.workflow.clone()));
                    claimed.insert(holder, (claim, claim_kind));
                }
                QueueState::Queued(_) | QueueState::Granted(_) | QueueState::Leaving => {}
            }
        }
        let mut unmatched = HashMap::new();
        for Allocation { holder, rabbit, bytes, exclusive } in machine.allocations.iter() {
            let Some(position) = machine.topology.position(rabbit) else { continue };
            let usage = &mut ledger.rabbits[position];
            match claimed.get(holder) {
                None => usage.occupy(*bytes, exclusive, &ClaimKind::Reserved),
                Some((claim, claim_kind)) => {
                    let booked = unmatched
                        .entry((holder, position))
                        .or_insert_with(|| bytes_on(&claim.allotments, rabbit));
                    usage.occupy(*bytes - *booked, exclusive, claim_kind);
                    *booked = *booked - *bytes;
                }
            }
        }
        ledger
    }

    fn fence(&mut self, rabbit: usize, job: &str) {
        if self.rabbits[rabbit].is_fit() {
            let reason = format!("it has not freed the storage of job {job}");
            self.rabbits[rabbit].health = Health::Unfit { state: "fenced".into(), reason };
        }
    }

    /// `will_be_freed` is whether the space is freed when its job ends.
    pub(super) fn book(&mut self, allotments: &[Allotment], claim_kind: &ClaimKind, will_be_freed: bool) {
        let per_node: Bytes = allotments.iter().map(|allotment| allotment.bytes).sum();
        for allotment in allotments {
            for (rabbit, &count) in &allotment.counts {
                let Some(rabbit) = self.topology.position(rabbit) else { continue };
                let usage = &mut self.rabbits[rabbit];
                usage.occupy(allotment.bytes * count.into(), &allotment.exclusive, claim_kind);
                usage.will_be_freed |= will_be_freed;
                if *claim_kind == ClaimKind::Spare {
                    let nodes = self.topology.rabbits()[rabbit].nodes.len() as u64;
                    usage.spare_peak = usage.spare_peak.max(per_node * nodes);
                }
            }
        }
    }
}

/// What `allotments` put on one rabbit.
pub(super) fn bytes_on(allotments: &[Allotment], rabbit: &RabbitName) -> Bytes {
    let there = |allotment: &Allotment| Some(allotment.bytes * (*allotment.counts.get(rabbit)?).into());
    allotments.iter().filter_map(there).sum()
}
