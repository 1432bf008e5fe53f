//! Which node is given which task in each state. Pure.

use std::collections::{BTreeMap, BTreeSet};

use crate::agent::protocol::{Part, Step, Task};
use crate::backend::records::{JobNode, Use, VolumeRecord, WorkflowRecord};
use crate::model::{NodeName, RabbitName};
use crate::slice::{Copies, Place, Transfer};

pub type Tasks = BTreeMap<NodeName, Task>;

pub struct Job<'a> {
    pub record: &'a WorkflowRecord,
    /// The volumes that it mounts.
    pub uses: &'a [Use],
    /// The volumes that it makes, or that go when it does.
    pub owned: &'a [VolumeRecord],
}

impl Job<'_> {
    pub fn make(&self) -> Tasks {
        self.gather(self.owned_parts(), |_| Step::Make)
    }

    pub fn mount(&self) -> Tasks {
        self.gather(self.used_parts(&self.record.nodes), |_| Step::Mount)
    }

    pub fn unmount(&self) -> Tasks {
        self.gather(self.used_parts(&self.record.nodes), |_| Step::Unmount { lazily: false })
    }

    /// Each of the job's nodes copies its own slices, and the first that is not `absent` whatever involves none.
    pub fn copy(&self, absent: &BTreeSet<NodeName>) -> Tasks {
        let Copies { is_outward, transfers, ranks, is_only_slice, output } = self.record.copies();
        let slices: BTreeMap<_, _> =
            self.record.nodes.iter().map(|node| (&node.name, node.slice())).collect();
        let is_sliced = |place: &Place| {
            let within =
                |used: &Use| matches!(place, Place::Volume { directive, .. } if *directive == used.directive);
            self.uses.iter().any(|used| within(used) && used.volume.kind.is_sliced())
        };
        let first = self.record.nodes.iter().min_by_key(|node| absent.contains(&node.name));
        let is_first = |node: &NodeName| first.is_some_and(|first| first.name == *node);
        let mut tasks = self.gather(self.used_parts(&self.record.nodes), |node| {
            let is_its =
                |it: &&Transfer| is_first(node) || is_sliced(&it.source) || is_sliced(&it.destination);
            let transfers = transfers.iter().filter(is_its).cloned().collect();
            let own = slices.get(node).and_then(|slice| ranks.get_key_value(slice.as_ref()?));
            let ranks = own.map(|(slice, rank)| (slice.clone(), *rank)).into_iter().collect();
            Step::Copy {
                copies: Copies { is_outward, transfers, ranks, is_only_slice, output: output.clone() },
                attempt: self.record.retries,
            }
        });
        tasks.retain(
            |_, task| !matches!(&task.step, Step::Copy { copies, .. } if copies.transfers.is_empty()),
        );
        tasks
    }

    pub fn release(&self) -> Tasks {
        let remove: BTreeSet<_> = self.owned.iter().map(|volume| volume.id.clone()).collect();
        let used = self.used_parts(&self.record.nodes).chain(self.used_parts(&self.record.dropped));
        let parts = used
            .filter(|(_, part)| part.csi.is_some() || !remove.contains(&part.volume.id))
            .chain(self.owned_parts());
        self.gather(parts, |_| Step::Release { remove: remove.clone() })
    }

    fn used_parts(&self, nodes: &[JobNode]) -> impl Iterator<Item = (NodeName, Part)> {
        nodes.iter().flat_map(move |node| {
            let seen = move |Use { directive, volume }: &Use| {
                let read_only = self.record.only_reads(*directive);
                Some(Part { read_only, ..part(*directive, volume, vec![volume.slice_for(node)?]) })
            };
            // A CSI volume that was never created is mounted nowhere.
            let exists = |used: &&Use| used.volume.kind.is_sliced() || used.volume.handle().is_some();
            self.uses.iter().filter(exists).filter_map(seen).map(|part| (node.name.clone(), part))
        })
    }

    /// On every node whose disk holds any of them, whether the job runs there or not.
    fn owned_parts(&self) -> impl Iterator<Item = (NodeName, Part)> {
        self.owned.iter().filter(|volume| volume.kind.is_sliced()).flat_map(|volume| {
            let directive = self.record.maker_of(volume, self.uses).unwrap_or(0);
            let held = move |node: &RabbitName| {
                ((**node).into(), part(directive, volume, volume.slices_on(node).collect()))
            };
            volume.counts.keys().map(held)
        })
    }

    fn gather(
        &self,
        parts: impl Iterator<Item = (NodeName, Part)>,
        step: impl Fn(&NodeName) -> Step,
    ) -> Tasks {
        let mut tasks = Tasks::new();
        for (node, part) in parts {
            let (workflow, owner) = (&self.record.name, self.record.owner);
            let task = |node: &_| Task {
                workflow: workflow.to_string(),
                owner,
                parts: Vec::new(),
                step: step(node),
            };
            tasks.entry(node).or_insert_with_key(task).parts.push(part);
        }
        tasks
    }
}

/// Deletes what one node holds of a volume.
pub fn removal(volume: &VolumeRecord, node: &RabbitName) -> Task {
    Task {
        workflow: format!("give-up-{}", volume.id),
        owner: volume.owner,
        parts: vec![part(0, volume, volume.slices_on(node).collect())],
        step: Step::Release { remove: [volume.id.clone()].into() },
    }
}

fn part(directive: usize, volume: &VolumeRecord, slices: Vec<String>) -> Part {
    Part {
        directive,
        pool: volume.pool.clone().unwrap_or_else(|| "".into()),
        volume: volume.part(slices),
        csi: volume.handle().cloned(),
        read_only: false,
    }
}
