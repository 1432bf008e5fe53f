//! One verdict for every waiting job.
//!
//! Turns and reservations are worked out afresh each time, in order of submission, so nothing can be
//! left promised to a job that no longer wants it.

use std::collections::HashMap;

use super::demand::Demand;
use super::eligibility::Eligibility;
use super::grant::Grant;
use super::picker::Picker;
use super::reason::{ExclusionReason, Refusal, Wait};
use super::requirements::{node_count, quota};
use super::staging::Staging;
use super::view::View;
use super::volume_queue::{Entry, VolumeQueue};
use super::{
    Basis, Bindings, Candidate, Exclusion, Ledger, NodeMap, Pick, PlanInputs, QueueState, Readiness,
    Registry, Spec, Verdict,
};
use crate::model::{JobId, NodeSet, VolumeName};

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
    pub bindings: Bindings,
}

/// `jobs` must include every job that is not [settled](Candidate::is_settled).
pub fn plan<'a>(inputs: PlanInputs<'a>, jobs: impl IntoIterator<Item = &'a Candidate>) -> Plan {
    let (planner, updates) = decide(inputs, jobs);
    let View { node_map, ledger, .. } = planner.picker.view();
    let closed = &node_map.nodes_on(|rabbit| !ledger.rabbits[rabbit].is_fit()) | &node_map.unlinked;
    Plan { updates, registry: planner.queue.registry, basis: planner.picker.basis, closed }
}

/// The rabbits' nodes that the largest group of queued jobs must avoid, among those that may run on any rabbit.
pub fn commonly_avoided<'a>(node_map: &NodeMap, jobs: impl Iterator<Item = &'a Candidate>) -> NodeSet {
    // Picks of one size differ little, and a set's length is far quicker to hash than its members.
    let mut counts = HashMap::new();
    for job in jobs {
        if let Verdict::Go(Pick { nodes, spare_nodes: Some(_), .. }) = &job.verdict {
            counts.entry(nodes.as_ref().map(NodeSet::len)).or_insert((0, nodes)).0 += 1;
        }
    }
    let commonest = counts.into_iter().max_by_key(|(length, (count, _))| (*count, *length));
    commonest
        .and_then(|(_, (_, nodes))| Some(&node_map.nodes_on(|_| true) - nodes.as_ref()?))
        .unwrap_or_default()
}

/// What `new_job` would be told if it were submitted now, the nodes that it could have, and why it
/// could not have the others.
pub fn explain<'a>(
    inputs: PlanInputs<'a>,
    jobs: impl IntoIterator<Item = &'a Candidate>,
    new_job: &'a Candidate,
) -> (Verdict, NodeSet, Vec<Exclusion>) {
    let (planner, updates) = decide(inputs, jobs.into_iter().chain([new_job]));
    let update = updates.into_iter().find(|update| update.id == new_job.spec.id);
    let verdict = update.map_or_else(|| new_job.verdict.clone(), |update| update.verdict);
    let (node_map, demand) = (inputs.node_map, inputs.demand(new_job));
    let quota =
        quota(node_map, &demand, node_count(node_map, &demand)).unwrap_or_else(|_| demand.ceilings(node_map));
    let Eligibility { mut eligible, mut exclusions, .. } =
        Eligibility::new(planner.picker.view(), &demand, quota.as_ref());
    if let Verdict::Go(Pick { nodes: Some(picked), .. }) = &verdict {
        let (nodes, reason) = (&eligible - picked, ExclusionReason::NotPicked);
        exclusions.extend((!nodes.is_empty()).then_some(Exclusion { nodes, reason }));
        eligible = &eligible & picked;
    }
    (verdict, eligible, exclusions)
}

fn decide<'a>(
    inputs: PlanInputs<'a>,
    jobs: impl IntoIterator<Item = &'a Candidate>,
) -> (Queue<'a>, Vec<Update>) {
    let PlanInputs { machine, node_map, .. } = inputs;
    let mut entries: Vec<_> = jobs.into_iter().map(Entry::new).collect();
    entries.sort_unstable_by(|a, b| {
        a.seniority.cmp(&b.seniority).then_with(|| a.job.spec.id.cmp(&b.job.spec.id))
    });
    let nodes_of = |spec: &Spec| {
        node_count(node_map, &Demand::of(spec, None, &machine.volumes, &machine.abilities.pools))
    };
    let mut queue = VolumeQueue::form(&mut entries, machine, inputs.policy, nodes_of, inputs.failures);
    let ideal = Ledger::ideal(&machine.topology, machine.abilities.smallest_allocation);
    let mut ledger = Ledger::actual(machine, entries.iter().map(|entry| entry.job));

    // Jobs that hold nodes go first: a queued job might be waiting for those very nodes.
    for Entry { job, verdict, .. } in &mut entries {
        let QueueState::Granted(nodes) = &job.queue_state else { continue };
        *verdict = Some(match verdict.take() {
            Some(Verdict::Early(reason)) => Verdict::Stalled(reason),
            Some(refusal) => refusal,
            None => Grant::new(inputs, job, nodes).verify(&mut queue, &ideal, &mut ledger),
        });
    }
    let picker = Picker::new(node_map, ideal, ledger, inputs.busy.clone());
    let mut planner = Queue { inputs, queue, picker, staging: Staging::default() };
    for Entry { job, verdict, .. } in &mut entries {
        if let Some(claim) = job.staged_claim() {
            *verdict = Some(planner.staging.keep(&mut planner.picker, inputs.demand(job), claim));
        }
    }
    let conclude = |Entry { job, bindings, verdict, .. }| {
        let verdict = match job.queue_state {
            QueueState::Queued(readiness) => Some(planner.verdict(job, readiness, verdict)),
            QueueState::Granted(_) | QueueState::Holding(..) | QueueState::Leaving => verdict,
        };
        update(job, verdict, bindings)
    };
    let updates = entries.into_iter().filter_map(conclude).collect();
    (planner, updates)
}

/// `None` if neither the verdict nor the bindings have changed.
fn update(job: &Candidate, verdict: Option<Verdict>, bindings: Option<Bindings>) -> Option<Update> {
    let verdict = verdict.filter(|verdict| *verdict != job.verdict);
    (verdict.is_some() || bindings.is_some()).then(|| Update {
        id: job.spec.id,
        verdict: verdict.unwrap_or_else(|| job.verdict.clone()),
        bindings: bindings.unwrap_or_else(|| job.bindings.clone()),
    })
}

/// The jobs that have no nodes, checked one after another.
struct Queue<'a> {
    inputs: PlanInputs<'a>,
    queue: VolumeQueue<'a>,
    picker: Picker<'a>,
    staging: Staging<'a>,
}

impl<'a> Queue<'a> {
    /// `by_name` is the verdict that the names of the job's volumes have earned it, if any.
    fn verdict(&mut self, job: &'a Candidate, readiness: Readiness, by_name: Option<Verdict>) -> Verdict {
        if let Some(refusal @ Verdict::Never(_)) = by_name {
            return refusal;
        }
        let verdict = match (self.check_feasible(job), by_name, readiness) {
            (Err(reason), ..) => Verdict::Never(reason),
            (Ok(()), Some(early), _) => early,
            (Ok(()), None, Readiness::Held | Readiness::Dependent | Readiness::Unsatisfiable) => {
                Verdict::Ineligible
            }
            (Ok(()), None, Readiness::Stopped) if self.would_hold_anything(job) => Verdict::Ineligible,
            (Ok(()), None, Readiness::Eligible | Readiness::Stopped) => self.take_turn(job),
        };
        if readiness == Readiness::Eligible && matches!(verdict, Verdict::Early(_) | Verdict::Wait(_)) {
            self.queue.expect_copies(job);
        }
        verdict
    }

    /// Whether to let it go would cost other jobs a turn, space or nodes.
    fn would_hold_anything(&mut self, job: &'a Candidate) -> bool {
        job.spec.volumes().next().is_some()
            || self.picker.choose(&self.inputs.demand(job), None).is_ok_and(|choice| !choice.is_free())
    }

    /// Refuses what can never run without making it wait its turn first: on arrival, and again while
    /// the volumes that it waits for take shape.
    fn check_feasible(&mut self, job: &'a Candidate) -> Result<(), Refusal> {
        if !matches!(job.verdict, Verdict::Unplanned | Verdict::Early(_) | Verdict::Never(_)) {
            return Ok(());
        }
        let PlanInputs { machine, node_map, policy, .. } = self.inputs;
        let demand = self.inputs.demand(job);
        policy.check(&job.spec, &machine.abilities, node_count(node_map, &demand))?;
        if job.spec.destroys().is_some() || job.spec.id.is_internal() {
            Ok(())
        } else {
            Ok(self.picker.check_at_best(demand)?)
        }
    }

    fn take_turn(&mut self, job: &'a Candidate) -> Verdict {
        if let Some(blocked) = self.queue.blocked(job) {
            // A job that could not run anyway must not hold up the users of its other volumes.
            let has_others = job.spec.uses().nth(1).is_some();
            if blocked.keeps_its_place
                && (!has_others || self.picker.choose(&self.inputs.demand(job), None).is_ok())
            {
                self.queue.take(job);
            }
            return Verdict::Wait(blocked.reason);
        }
        match (&job.needs, job.spec.destroys()) {
            (None, _) => {
                self.queue.take(job);
                Verdict::Proposing
            }
            (Some(_), Some(name)) => self.destroy(job, name),
            (Some(_), None) if job.spec.id.is_internal() => self.visit(job),
            (Some(_), None) => self.stage_ahead(job).unwrap_or_else(|| self.pick(job)),
        }
    }

    /// A destroy can run on any nodes, but its Teardown would hang on an unfit rabbit. An administrator
    /// may know better, and be emptying a rabbit that they have disabled.
    fn destroy(&self, job: &'a Candidate, name: &VolumeName) -> Verdict {
        let mut demand = self.inputs.demand(job);
        demand.volumes.extend(self.inputs.machine.volumes.get_key_value(name));
        match self.picker.view().check_volume_rabbits(&demand) {
            Err(obstacle) if !job.spec.id.is_internal() => Verdict::Wait(Wait::Obstacle(obstacle)),
            _ => Verdict::Go(Pick::default()),
        }
    }

    /// `warren volume` needs its turn, and no nodes.
    fn visit(&mut self, job: &'a Candidate) -> Verdict {
        if let Err(obstacle) = self.picker.view().check_volume_rabbits(&self.inputs.demand(job)) {
            return Verdict::Wait(Wait::Obstacle(obstacle));
        }
        self.queue.take(job);
        Verdict::Go(Pick::default())
    }

    fn stage_ahead(&mut self, job: &'a Candidate) -> Option<Verdict> {
        let demand = self.inputs.policy.stages_ahead.then(|| self.inputs.demand(job))?;
        let may_stage = job.may_stage_ahead() && job.queue_state == QueueState::Queued(Readiness::Eligible);
        let verdict = may_stage.then(|| self.staging.stage(&mut self.picker, job, &demand)).flatten();
        match verdict {
            Some(_) => self.queue.take(job),
            None => self.staging.pass(demand),
        }
        verdict
    }

    fn pick(&mut self, job: &'a Candidate) -> Verdict {
        let demand = self.inputs.demand(job);
        let previous = match &job.verdict {
            Verdict::Go(pick) if pick.follows_idle_nodes => pick.nodes.as_ref(),
            _ => None,
        };
        match self.picker.choose(&demand, previous) {
            Ok(choice) => {
                self.queue.take(job);
                self.picker.commit(&choice, job.spec.seniority);
                Verdict::Go(choice.pick)
            }
            Err(obstacle) => match self.picker.check_at_best(demand) {
                Ok(()) => Verdict::Wait(Wait::Obstacle(obstacle)),
                Err(obstacle) => Verdict::Never(obstacle.into()),
            },
        }
    }
}
