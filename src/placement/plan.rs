//! One verdict for every waiting job.
//!
//! Turns and reservations are worked out afresh each time, in order of submission, so nothing can be
//! left promised to a job that no longer wants it.

use super::demand::Demand;
use super::eligibility::Eligibility;
use super::grant::Grant;
use super::line::{Entry, Line};
use super::pick::View;
use super::picker::Picker;
use super::requirements::{node_count, quota};
use super::{
    Basis, Candidate, Exclusion, Ledger, Memory, NodeMap, Pick, Policy, QueueState, Readiness, Registry,
    Spec, Verdict,
};
use crate::model::{JobId, Machine, NodeSet, VolumeName};

#[derive(Clone, Copy)]
pub struct World<'a> {
    pub machine: &'a Machine,
    pub node_map: &'a NodeMap,
    /// The nodes that the scheduler has given out. Only a hint.
    pub busy: &'a NodeSet,
    pub policy: &'a Policy,
    /// Why a finished job failed, if it did.
    pub failures: &'a dyn Fn(JobId) -> Option<String>,
}

impl<'a> World<'a> {
    pub(super) fn demand(self, job: &'a Candidate) -> Demand<'a> {
        Demand::of(&job.spec, job.needs.as_deref(), &self.machine.volumes)
    }
}

pub struct Plan {
    /// Only for the jobs about which something changed.
    pub updates: Vec<Update>,
    pub registry: Registry,
    /// While this and the node map stay the same, settled jobs need not be planned again.
    pub basis: Basis,
    /// The nodes that have no link, or whose rabbit is unfit.
    pub closed: NodeSet,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Update {
    pub id: JobId,
    pub verdict: Verdict,
    pub memory: Memory,
}

/// `jobs` must include every job that is not [settled](Candidate::is_settled).
pub fn plan<'a>(world: World<'a>, jobs: impl IntoIterator<Item = &'a Candidate>) -> Plan {
    let (queue, updates) = decide(world, jobs);
    let View { node_map, ledger, .. } = queue.picker.view();
    let closed = &node_map.nodes_on(|rabbit| !ledger.rooms[rabbit].is_fit()) | &node_map.unlinked;
    Plan { updates, registry: queue.line.registry, basis: queue.picker.basis, closed }
}

/// What `newcomer` would be told if it were submitted now, the nodes that it could have, and why it
/// could not have the others.
pub fn explain<'a>(
    world: World<'a>,
    jobs: impl IntoIterator<Item = &'a Candidate>,
    newcomer: &'a Candidate,
) -> (Verdict, NodeSet, Vec<Exclusion>) {
    let (queue, updates) = decide(world, jobs.into_iter().chain([newcomer]));
    let update = updates.into_iter().find(|update| update.id == newcomer.spec.id);
    let verdict = update.map_or_else(|| newcomer.verdict.clone(), |update| update.verdict);
    let (node_map, demand) = (world.node_map, world.demand(newcomer));
    let quota =
        quota(node_map, &demand, node_count(node_map, &demand)).unwrap_or_else(|_| demand.ceilings(node_map));
    let Eligibility { mut eligible, mut exclusions, .. } =
        Eligibility::new(queue.picker.view(), &demand, quota.as_ref());
    if let Verdict::Go(Pick { nodes: Some(picked), .. }) = &verdict {
        let (nodes, reason) =
            (&eligible - picked, "short of space, or not among the nodes picked for it".into());
        exclusions.extend((!nodes.is_empty()).then_some(Exclusion { nodes, reason }));
        eligible = &eligible & picked;
    }
    (verdict, eligible, exclusions)
}

fn decide<'a>(world: World<'a>, jobs: impl IntoIterator<Item = &'a Candidate>) -> (Queue<'a>, Vec<Update>) {
    let World { machine, node_map, .. } = world;
    let mut entries: Vec<_> = jobs.into_iter().map(Entry::new).collect();
    entries.sort_unstable_by(|a, b| {
        a.seniority.cmp(&b.seniority).then_with(|| a.job.spec.id.cmp(&b.job.spec.id))
    });
    let nodes_of = |spec: &Spec| node_count(node_map, &Demand::of(spec, None, &machine.volumes));
    let mut line = Line::form(&mut entries, machine, world.policy, nodes_of, world.failures);
    let ideal = Ledger::ideal(&machine.topology, machine.abilities.smallest_allocation);
    let mut ledger = Ledger::actual(machine, entries.iter().map(|entry| entry.job));

    // Jobs that hold nodes go first: a queued job might be waiting for those very nodes.
    for Entry { job, verdict, .. } in &mut entries {
        let QueueState::Granted(nodes) = &job.queue_state else { continue };
        *verdict = Some(match verdict.take() {
            Some(Verdict::Early(reason)) => Verdict::Stalled(reason),
            Some(refusal) => refusal,
            None => Grant::new(world, job, nodes).verify(&mut line, &ideal, &mut ledger),
        });
    }
    let mut queue = Queue { world, line, picker: Picker::new(node_map, ideal, ledger, world.busy.clone()) };
    let conclude = |Entry { job, memory, verdict, .. }| {
        let verdict = match job.queue_state {
            QueueState::Queued(readiness) => Some(queue.verdict(job, readiness, verdict)),
            QueueState::Granted(_) | QueueState::Holding(..) | QueueState::Leaving => verdict,
        };
        update(job, verdict, memory)
    };
    let updates = entries.into_iter().filter_map(conclude).collect();
    (queue, updates)
}

/// `None` if neither the verdict nor the memory is news.
fn update(job: &Candidate, verdict: Option<Verdict>, memory: Option<Memory>) -> Option<Update> {
    let verdict = verdict.filter(|verdict| *verdict != job.verdict);
    (verdict.is_some() || memory.is_some()).then(|| Update {
        id: job.spec.id,
        verdict: verdict.unwrap_or_else(|| job.verdict.clone()),
        memory: memory.unwrap_or_else(|| job.memory.clone()),
    })
}

/// The jobs that have no nodes, checked one after another.
struct Queue<'a> {
    world: World<'a>,
    line: Line<'a>,
    picker: Picker<'a>,
}

impl<'a> Queue<'a> {
    /// `by_name` is the verdict that the names of the job's volumes have earned it, if any.
    fn verdict(&mut self, job: &'a Candidate, readiness: Readiness, by_name: Option<Verdict>) -> Verdict {
        if let Some(refusal @ Verdict::Never(_)) = by_name {
            return refusal;
        }
        match (self.vet(job), by_name, readiness) {
            (Err(reason), ..) => Verdict::Never(reason),
            (Ok(()), Some(early), _) => early,
            (Ok(()), None, Readiness::Held | Readiness::Dependent) => Verdict::Ineligible,
            (Ok(()), None, Readiness::Eligible) => self.take_turn(job),
        }
    }

    /// Refuses what can never run without making it wait its turn first: on arrival, and again while
    /// the volumes that it waits for take shape.
    fn vet(&mut self, job: &'a Candidate) -> Result<(), String> {
        if !matches!(job.verdict, Verdict::Unplanned | Verdict::Early(_) | Verdict::Never(_)) {
            return Ok(());
        }
        let World { machine, node_map, policy, .. } = self.world;
        let demand = self.world.demand(job);
        policy.check(&job.spec, &machine.abilities, node_count(node_map, &demand))?;
        if job.spec.destroys().is_some() { Ok(()) } else { self.picker.check_at_best(demand) }
    }

    fn take_turn(&mut self, job: &'a Candidate) -> Verdict {
        if let Some(blocked) = self.line.blocked(job) {
            // A job that could not run anyway must not hold up the users of its other volumes.
            let has_others = job.spec.uses().nth(1).is_some();
            if blocked.keeps_its_place
                && (!has_others || self.picker.choose(&self.world.demand(job), None).is_ok())
            {
                self.line.take(job);
            }
            return Verdict::Wait(blocked.reason);
        }
        match (&job.needs, job.spec.destroys()) {
            (None, _) => {
                self.line.take(job);
                Verdict::Proposing
            }
            (Some(_), Some(name)) => self.destroy(job, name),
            (Some(_), None) => self.pick(job),
        }
    }

    /// A destroy can run on any nodes, but its Teardown would hang on an unfit rabbit. An administrator
    /// may know better, and be emptying a rabbit that they have disabled.
    fn destroy(&self, job: &'a Candidate, name: &VolumeName) -> Verdict {
        let mut demand = self.world.demand(job);
        demand.volumes.extend(self.world.machine.volumes.get_key_value(name));
        match self.picker.view().check_volume_rabbits(&demand) {
            Err(obstacle) if !job.spec.id.is_internal() => {
                Verdict::Wait(format!("waiting because {obstacle}"))
            }
            _ => Verdict::Go(Pick::default()),
        }
    }

    fn pick(&mut self, job: &'a Candidate) -> Verdict {
        let demand = self.world.demand(job);
        let previous = match &job.verdict {
            Verdict::Go(pick) if pick.follows_idle_nodes => pick.nodes.as_ref(),
            _ => None,
        };
        match self.picker.choose(&demand, previous) {
            Ok(choice) => {
                self.line.take(job);
                self.picker.commit(&choice, job.spec.seniority);
                Verdict::Go(choice.pick)
            }
            Err(obstacle) => match self.picker.check_at_best(demand) {
                Ok(()) => Verdict::Wait(format!("waiting because {obstacle}")),
                Err(reason) => Verdict::Never(reason),
            },
        }
    }
}
