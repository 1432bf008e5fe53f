//! Which queued jobs could start soon. Only those get a workflow and are shown to the scheduler.
//!
//! Jobs that are *alike* ask for the same nodes and storage, for the same user, at the same priority. A scheduler
//! starts them in order of submission. So one that is behind more of its like than the machine can run at once
//! cannot be next to start, whatever happens, and loses nothing by being *deferred*.

use std::collections::{BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::{discriminant, take};

use super::demand::Demand;
use super::eligibility::suitable;
use super::requirements::node_count;
use super::{Candidate, NodeMap, QueueState, Readiness, Seniority};
use crate::model::{JobId, Machine};

/// How many more are kept ready than could run at once, so that jobs which end quickly leave no node waiting.
pub const SPARE: usize = 100;

/// Equal for jobs that are alike.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Likeness(u64);

type Place = (Seniority, JobId);

#[derive(Default)]
struct Group {
    ready: BTreeSet<Place>,
    deferred: BTreeSet<Place>,
    /// How many of them could run at once, if that has been worked out for the machine as it is.
    at_once: Option<usize>,
}

#[derive(Default)]
pub struct Front {
    groups: HashMap<Likeness, Group>,
    places: HashMap<JobId, (Likeness, Seniority)>,
    changed: BTreeSet<Likeness>,
}

impl Candidate {
    /// A job that changes a volume is one of a kind, and one of Warren's own has no scheduler.
    pub fn may_be_deferred(&self) -> bool {
        matches!(self.queue_state, QueueState::Queued(_))
            && !self.spec.changes_a_volume()
            && !self.spec.id.is_internal()
    }

    fn likeness(&self) -> Likeness {
        let (spec, mut hasher) = (&self.spec, DefaultHasher::new());
        // A limit shows only on the jobs that the scheduler has been given, and stops the rest too.
        let readiness = match self.queue_state {
            QueueState::Queued(readiness) if readiness != Readiness::Stopped => readiness,
            _ => Readiness::Eligible,
        };
        (spec.owner.uid, &spec.request, self.scheduling, readiness).hash(&mut hasher);
        for directive in &spec.directives {
            let command = directive.command();
            (discriminant(command), command.new_volume(), directive.profile(), directive.is_read_only())
                .hash(&mut hasher);
        }
        spec.uses().for_each(|name| name.hash(&mut hasher));
        Likeness(hasher.finish())
    }

    /// An upper bound, as if the machine were empty.
    fn most_at_once(&self, machine: &Machine, node_map: &NodeMap) -> usize {
        let demand = Demand::of(&self.spec, None, &machine.volumes, &machine.abilities.pools);
        let mut nodes = suitable(node_map, &demand);
        if let Some(ceilings) = demand.ceilings(node_map) {
            nodes = &nodes & &node_map.nodes_of(ceilings.into_keys());
        }
        (nodes.len() * demand.sharing(node_map) / u64::from(node_count(node_map, &demand).max(1))) as usize
    }
}

impl Front {
    pub fn insert(&mut self, job: &Candidate, is_deferred: bool) {
        let (id, seniority, likeness) = (job.spec.id, job.spec.seniority, job.likeness());
        if self.places.get(&id) != Some(&(likeness, seniority)) {
            self.remove(id);
            self.places.insert(id, (likeness, seniority));
        }
        let Group { ready, deferred, .. } = self.groups.entry(likeness).or_default();
        let (from, to) = if is_deferred { (ready, deferred) } else { (deferred, ready) };
        from.remove(&(seniority, id));
        if to.insert((seniority, id)) {
            self.changed.insert(likeness);
        }
    }

    pub fn remove(&mut self, id: JobId) {
        let Some((likeness, seniority)) = self.places.remove(&id) else { return };
        let Some(group) = self.groups.get_mut(&likeness) else { return };
        group.ready.remove(&(seniority, id));
        group.deferred.remove(&(seniority, id));
        if group.ready.is_empty() && group.deferred.is_empty() {
            self.groups.remove(&likeness);
        } else {
            self.changed.insert(likeness);
        }
    }

    /// The machine has changed, and more jobs may fit on it.
    pub fn recount(&mut self) {
        self.groups.values_mut().for_each(|group| group.at_once = None);
        self.changed.extend(self.groups.keys());
    }

    /// The deferred jobs that have come to the front.
    pub fn take_due<'a>(
        &mut self,
        machine: &Machine,
        node_map: &NodeMap,
        candidate: impl Fn(JobId) -> Option<&'a Candidate>,
    ) -> Vec<JobId> {
        let mut due = Vec::new();
        for likeness in take(&mut self.changed) {
            let Some(Group { ready, deferred, at_once }) = self.groups.get_mut(&likeness) else { continue };
            while let Some(&place @ (_, id)) = deferred.first() {
                let is_last = ready.last().is_none_or(|last| *last < place);
                let ahead = if is_last { ready.len() } else { ready.range(..place).count() };
                let count = || candidate(id).map_or(0, |job| job.most_at_once(machine, node_map));
                if ahead >= SPARE && ahead - SPARE >= *at_once.get_or_insert_with(count) {
                    break;
                }
                deferred.remove(&place);
                ready.insert(place);
                due.push(id);
            }
        }
        due
    }
}
