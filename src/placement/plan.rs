//! One verdict for every waiting job.
//!
//! Turns and reservations are worked out afresh each time, in order of submission, so nothing can be
//! left promised to a job that no longer wants it.

use std::collections::HashMap;

use super::demand::Demand;
use super::layout::lay_out;
use super::line::{Entry, Line};
use super::pick::View;
use super::{
    Applicant, Ask, Exclusion, Ledger, Memory, Pick, Policy, Readiness, Registry, Standing, Tenure, Terrain,
    Verdict,
};
use crate::model::{
    Abilities, Bytes, Claim, JobId, Machine, Need, NodeName, NodeSet, Request, Size, counted, hostlist,
};

#[derive(Clone, Copy)]
pub struct World<'a> {
    pub machine: &'a Machine,
    pub terrain: &'a Terrain,
    /// The nodes that the scheduler has given out. Only a hint.
    pub busy: &'a NodeSet,
    pub policy: &'a Policy,
    /// Why a finished job failed, if it did.
    pub failures: &'a dyn Fn(JobId) -> Option<String>,
}

pub struct Plan {
    /// Only for the jobs about which something changed.
    pub decisions: Vec<Decision>,
    pub registry: Registry,
    /// While this and the terrain stay the same, settled jobs need not be planned again.
    pub footing: Vec<Option<Bytes>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    pub id: JobId,
    pub verdict: Verdict,
    pub memory: Memory,
}

/// `jobs` must include every job that is not [settled](Applicant::is_settled).
pub fn plan<'a>(world: World<'a>, jobs: impl IntoIterator<Item = &'a Applicant>) -> Plan {
    let (planner, decisions) = Planner::run(world, jobs);
    Plan { decisions, footing: planner.ledger.footing(), registry: planner.line.registry }
}

/// What `newcomer` would be told if it were submitted now, the nodes that it could have, and why it
/// could not have the others.
pub fn explain<'a>(
    world: World<'a>,
    jobs: impl IntoIterator<Item = &'a Applicant>,
    newcomer: &'a Applicant,
) -> (Verdict, NodeSet, Vec<Exclusion>) {
    let (planner, decisions) = Planner::run(world, jobs.into_iter().chain([newcomer]));
    let decision = decisions.into_iter().find(|decision| decision.id == newcomer.ask.id);
    let demand = planner.demand(newcomer);
    let view = planner.actual();
    let quota =
        view.quota(&demand, view.node_count(&demand)).unwrap_or_else(|_| demand.ceilings(world.terrain));
    let sieve = view.sieve(&demand, quota.as_deref());
    (decision.map_or(Verdict::Unheard, |decision| decision.verdict), sieve.eligible, sieve.exclusions)
}

struct Planner<'a> {
    world: World<'a>,
    ideal: Ledger,
    ledger: Ledger,
    line: Line<'a>,
    /// The world's, and the nodes that earlier jobs are expected to take.
    busy: NodeSet,
    /// Verdicts that reserved nothing, good for every like job until the ledger changes.
    precedents: HashMap<(&'a Request, &'a [Need]), Verdict>,
}

impl<'a> Planner<'a> {
    fn run(world: World<'a>, jobs: impl IntoIterator<Item = &'a Applicant>) -> (Self, Vec<Decision>) {
        let mut entries: Vec<_> =
            jobs.into_iter().map(|job| Entry { job, memory: None, verdict: None }).collect();
        entries.sort_by_key(|entry| (entry.job.ask.seniority, entry.job.ask.id));
        let World { machine, terrain, .. } = world;
        let ideal = Ledger::ideal(&machine.topology, machine.abilities.smallest_allocation);
        let at_best = View { terrain, ledger: &ideal, busy: None };
        let node_count = |ask: &Ask| at_best.node_count(&Demand::of(ask, None, &machine.volumes));
        let line = Line::form(&mut entries, machine, world.policy, node_count, world.failures);
        let ledger = Ledger::actual(machine, entries.iter().map(|entry| entry.job));
        let mut planner =
            Self { world, ideal, ledger, line, busy: world.busy.clone(), precedents: HashMap::new() };

        // Jobs that hold nodes go first: a queued job might be waiting for those very nodes.
        entries.sort_by_key(|entry| !matches!(entry.job.standing, Standing::Granted(_)));
        let decisions = entries.into_iter().filter_map(|entry| planner.decide(entry)).collect();
        (planner, decisions)
    }

    fn decide(&mut self, Entry { job, memory, verdict }: Entry<'a>) -> Option<Decision> {
        let verdict = match (&job.standing, verdict) {
            (Standing::Holding(..) | Standing::Leaving, _) => job.verdict.clone(),
            (_, Some(never @ Verdict::Never(_))) => never,
            (Standing::Granted(_), Some(Verdict::Early(reason))) => Verdict::Stalled(reason),
            (Standing::Granted(nodes), _) => self.admit(job, nodes),
            (Standing::Queued(readiness), early) => match (self.vet(job), early, readiness) {
                (Err(reason), ..) => Verdict::Never(reason),
                (Ok(()), Some(early), _) => early,
                (Ok(()), None, Readiness::Held | Readiness::Dependent) => Verdict::Dormant,
                (Ok(()), None, Readiness::Eligible) => self.queue(job),
            },
        };
        let changed = memory.is_some() || verdict != job.verdict;
        changed.then(|| Decision {
            id: job.ask.id,
            verdict,
            memory: memory.unwrap_or_else(|| job.memory.clone()),
        })
    }

    fn demand(&self, job: &'a Applicant) -> Demand<'a> {
        Demand::of(&job.ask, job.needs.as_deref(), &self.world.machine.volumes)
    }

    fn actual(&self) -> View<'_> {
        View { terrain: self.world.terrain, ledger: &self.ledger, busy: Some(&self.busy) }
    }

    fn at_best(&self) -> View<'_> {
        View { terrain: self.world.terrain, ledger: &self.ideal, busy: None }
    }

    /// Refuses what can never run without making it wait its turn first: on arrival, and again once
    /// the volume that it waited for has been made.
    fn vet(&self, job: &'a Applicant) -> Result<(), String> {
        let demand = self.demand(job);
        match job.verdict {
            Verdict::Early(_) if demand.volumes.len() < job.ask.uses().count() => Ok(()),
            Verdict::Unheard | Verdict::Early(_) | Verdict::Never(_) => {
                vet(self.at_best(), &job.ask, &demand, self.world.policy, &self.world.machine.abilities)
            }
            _ => Ok(()),
        }
    }

    fn queue(&mut self, job: &'a Applicant) -> Verdict {
        if let Some(blocked) = self.line.blocked(job) {
            // A job that could not run anyway must not hold up the users of its other volumes.
            let has_others = job.ask.uses().nth(1).is_some();
            let is_viable = || self.actual().pick(&self.demand(job), &NodeSet::default()).is_ok();
            if blocked.keeps_its_place && (!has_others || is_viable()) {
                self.line.take(job);
            }
            return Verdict::Wait(blocked.reason);
        }
        let Some(needs) = job.needs.as_deref() else {
            self.line.take(job);
            return Verdict::Proposing;
        };
        if job.ask.destroys().is_some() {
            return Verdict::Go(Pick::default());
        }
        let likeness = job.ask.volumes().next().is_none().then_some((&job.ask.request, needs));
        if let Some(verdict) = likeness.and_then(|likeness| self.precedents.get(&likeness)) {
            return verdict.clone();
        }
        let verdict = self.pick(job);
        match (&verdict, likeness) {
            (Verdict::Go(pick), _) if !pick.reserved.is_empty() => self.precedents.clear(),
            (_, Some(likeness)) => drop(self.precedents.insert(likeness, verdict.clone())),
            (_, None) => {}
        }
        verdict
    }

    fn pick(&mut self, job: &'a Applicant) -> Verdict {
        let (demand, nothing) = (self.demand(job), NodeSet::default());
        let previous = match &job.verdict {
            Verdict::Go(Pick { nodes: Some(nodes), follows_idle_nodes: true, .. }) => nodes,
            _ => &nothing,
        };
        match self.actual().pick(&demand, previous) {
            Ok(choice) => {
                self.line.take(job);
                self.ledger.book(&choice.pick.reserved, &Tenure::Reserved, false);
                self.busy = &self.busy | &choice.likely;
                Verdict::Go(choice.pick)
            }
            Err(obstacle) => match self.at_best().pick(&demand, &nothing) {
                Ok(_) => Verdict::Wait(format!("waiting because {obstacle}")),
                Err(reason) => Verdict::Never(reason),
            },
        }
    }

    /// Checks the nodes that the scheduler really gave, which may come from an older pick or from none.
    fn admit(&mut self, job: &'a Applicant, nodes: &[NodeName]) -> Verdict {
        let (terrain, demand) = (self.world.terrain, self.demand(job));
        let mut shares = vec![0; terrain.groups.len()];
        for node in nodes {
            shares[terrain.topology.position_for(node).unwrap_or(terrain.rabbitless())] += 1;
        }
        if let Err(reason) = self.check_grant(&demand, nodes, &shares) {
            return Verdict::Misplaced(format!(
                "the job was given {}, but {reason}",
                hostlist::encode(nodes)
            ));
        }
        if let Err(reason) =
            self.world.policy.check(&job.ask, &self.world.machine.abilities, nodes.len() as u32)
        {
            return Verdict::Never(reason);
        }
        let blocked = self.line.blocked(job);
        self.line.take(job);
        match (blocked, self.check_health(&demand, nodes), &job.needs) {
            (Some(blocked), ..) if blocked.ends_by_itself => Verdict::Wait(blocked.reason),
            (Some(blocked), ..) => Verdict::Stalled(blocked.reason),
            (None, Err(reason), _) => Verdict::Stalled(format!("waiting because {reason}")),
            (None, Ok(()), None) => Verdict::Proposing,
            (None, Ok(()), Some(needs)) => self.claim(job, needs, nodes, &shares),
        }
    }

    fn claim(&mut self, job: &Applicant, needs: &[Need], nodes: &[NodeName], shares: &[u32]) -> Verdict {
        match lay_out(self.world.terrain, &self.ledger, needs, shares) {
            Ok(allotments) => {
                let spare = matches!(&job.verdict, Verdict::Go(pick) if pick.reserved.is_empty());
                let tenure = if spare { Tenure::Spare } else { Tenure::Reserved };
                self.ledger.book(&allotments, &tenure, job.ask.creates().is_none());
                Verdict::Admit(Claim { nodes: nodes.to_vec(), allotments }, tenure)
            }
            Err(what) => {
                let reason = format!("waiting because there is no space for {what}");
                let floats = self.demand(job).floating_needs().next().is_some();
                let mut rooms = self.ledger.rooms.iter().zip(shares);
                let will_clear = rooms.any(|(room, &share)| room.turning_over && (share > 0 || floats));
                if will_clear { Verdict::Wait(reason) } else { Verdict::Stalled(reason) }
            }
        }
    }

    fn check_grant(&self, demand: &Demand, nodes: &[NodeName], shares: &[u32]) -> Result<(), String> {
        let terrain = self.world.terrain;
        if demand.needs_a_rabbit() && shares[terrain.rabbitless()] > 0 {
            let rabbitless = nodes.iter().filter(|node| terrain.topology.position_for(node).is_none());
            return Err(format!("no rabbit is wired to {}", hostlist::encode(rabbitless)));
        }
        // Where the scheduler chose how many nodes to use, any of the slices will do.
        let ceilings = match demand.request.size {
            Size::Slots { .. } => demand.ceilings(terrain),
            _ => self.at_best().quota(demand, nodes.len() as u32)?,
        };
        let over = ceilings
            .iter()
            .flatten()
            .zip(shares)
            .zip(terrain.rabbits())
            .find(|((most, share), _)| share > most);
        match over {
            Some(((most, _), rabbit)) => Err(format!(
                "it may have {} on {}: {}",
                counted(*most, "node"),
                rabbit.name,
                demand.describe_slices()
            )),
            None => Ok(()),
        }
    }

    fn check_health(&self, demand: &Demand, nodes: &[NodeName]) -> Result<(), String> {
        self.actual().check_volume_rabbits(demand)?;
        let topology = &self.world.terrain.topology;
        for node in nodes.iter().filter(|_| demand.needs_a_rabbit()) {
            let Some(position) = topology.position_for(node) else { continue };
            let (rabbit, room) = (&topology.rabbits()[position], &self.ledger.rooms[position]);
            if !room.is_fit() {
                return Err(format!("{node} is wired to {}, which is {}", rabbit.name, room.health));
            }
            if rabbit.unlinked.contains(node) {
                return Err(format!("{node} has no link to {}", rabbit.name));
            }
        }
        Ok(())
    }
}

/// The checks that say "never", whatever else is queued or running.
pub(super) fn vet(
    at_best: View,
    ask: &Ask,
    demand: &Demand,
    policy: &Policy,
    abilities: &Abilities,
) -> Result<(), String> {
    policy.check(ask, abilities, at_best.node_count(demand))?;
    if ask.destroys().is_none() {
        at_best.pick(demand, &NodeSet::default())?;
    }
    Ok(())
}
