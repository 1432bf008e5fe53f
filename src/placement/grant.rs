//! Checking the nodes that the scheduler really gave a job, which may come from an older pick or from none.

use super::demand::Demand;
use super::layout::lay_out;
use super::ledger::RabbitUsage;
use super::node_map::Shares;
use super::reason::{ExcludedHosts, Misplacement, Obstacle, Wait};
use super::requirements::quota;
use super::view::View;
use super::volume_queue::VolumeQueue;
use super::{Candidate, ClaimKind, Ledger, PlanInputs, Verdict};
use crate::model::{Allotment, Claim, NodeName, NodeSet, Size, hostlist};

pub(super) struct Grant<'a> {
    inputs: PlanInputs<'a>,
    job: &'a Candidate,
    demand: Demand<'a>,
    nodes: &'a [NodeName],
    shares: Shares,
}

impl<'a> Grant<'a> {
    pub fn new(inputs: PlanInputs<'a>, job: &'a Candidate, nodes: &'a [NodeName]) -> Self {
        let node_map = inputs.node_map;
        let mut shares = Shares::new();
        for node in nodes {
            *shares
                .entry(node_map.topology.position_for(node).unwrap_or(node_map.rabbitless()))
                .or_default() += 1;
        }
        Self { inputs, job, demand: inputs.demand(job), nodes, shares }
    }

    /// If the nodes are right, takes the job's place in `queue`, and once it can have it, its space in `ledger`.
    pub fn verify(&self, queue: &mut VolumeQueue<'a>, ideal: &Ledger, ledger: &mut Ledger) -> Verdict {
        let PlanInputs { machine, node_map, busy, policy, .. } = self.inputs;
        if let Err(reason) = self.check_reach() {
            return self.misplaced(reason);
        }
        if let Err(reason) = policy.check(&self.job.spec, &machine.abilities, self.nodes.len() as u32) {
            return Verdict::Never(reason);
        }
        let view = View { node_map, ledger, busy: Some(busy) };
        let layout = self.lay_out(view);
        if layout.is_err()
            && let Some(verdict) = self.permanent_failure(View { node_map, ledger: ideal, busy: None })
        {
            return verdict;
        }
        let blocked = queue.blocked(self.job);
        queue.take(self.job);
        match (blocked, self.check_health(view), layout) {
            (Some(blocked), ..) if blocked.ends_by_itself => Verdict::Wait(blocked.reason),
            (Some(blocked), ..) => Verdict::Stalled(blocked.reason),
            (None, Err(reason), _) => Verdict::Stalled(Wait::Obstacle(reason)),
            (None, Ok(()), _) if self.job.needs.is_none() => Verdict::Proposing,
            (None, Ok(()), Err(reason)) if self.space_will_clear(ledger) => {
                Verdict::Wait(Wait::Obstacle(reason))
            }
            (None, Ok(()), Err(reason)) => Verdict::Stalled(Wait::Obstacle(reason)),
            (None, Ok(()), Ok(allotments)) => {
                let claim_kind = self.claim_kind(view);
                ledger.book(&allotments, &claim_kind, !self.demand.persists);
                Verdict::Admit(Claim { nodes: self.nodes.to_vec(), allotments }, claim_kind)
            }
        }
    }

    fn misplaced(&self, obstacle: Obstacle) -> Verdict {
        Verdict::Misplaced(Misplacement { hosts: hostlist::encode(self.nodes), obstacle })
    }

    /// Whether every node could reach a slice of its own.
    fn check_reach(&self) -> Result<(), Obstacle> {
        let (node_map, demand) = (self.inputs.node_map, &self.demand);
        let is_unreachable = |node: &&NodeName| match demand.needs_a_rabbit() {
            true => node_map.topology.position_for(node).is_none(),
            false => demand.mounts_a_volume() && !node_map.topology.serves(node),
        };
        let hosts = hostlist::encode(self.nodes.iter().filter(is_unreachable));
        if !hosts.is_empty() {
            return Err(Obstacle::NoRabbit { hosts });
        }
        self.check_clients(true)?;
        let granted = self.granted();
        if !demand.places(node_map).iter().any(|place| granted.is_subset(place)) {
            return Err(Obstacle::SeveralPlaces);
        }
        // Where the scheduler chose how many nodes to use, any of the slices will do.
        let ceilings = match demand.request.size {
            Size::Slots { .. } => demand.ceilings(node_map),
            _ => quota(node_map, demand, self.nodes.len() as u32)?,
        };
        let Some(ceilings) = ceilings else { return Ok(()) };
        for (&rabbit, &share) in &self.shares {
            let most = ceilings.get(&rabbit).copied().unwrap_or(0);
            if share > most {
                let rabbit = node_map.rabbits()[rabbit].name.clone();
                return Err(Obstacle::GrantedOverShare { most, rabbit, slices: demand.slices() });
            }
        }
        Ok(())
    }

    fn granted(&self) -> NodeSet {
        self.nodes.iter().filter_map(|node| self.inputs.node_map.cluster.position(node)).collect()
    }

    fn check_clients(&self, at_best: bool) -> Result<(), Obstacle> {
        let (node_map, granted) = (self.inputs.node_map, self.granted());
        let mut excluded = self.demand.excluded_clients(node_map, at_best).into_iter();
        match excluded.find(|(nodes, _)| nodes.overlap(&granted) > 0) {
            Some((nodes, reason)) => Err(Obstacle::Excluded(ExcludedHosts {
                hosts: node_map.cluster.hostlist(&(&nodes & &granted)),
                reason,
            })),
            None => Ok(()),
        }
    }

    fn check_health(&self, view: View) -> Result<(), Obstacle> {
        view.check_volume_rabbits(&self.demand)?;
        self.check_clients(false)?;
        let topology = &view.node_map.topology;
        for node in self.nodes.iter().filter(|_| self.demand.needs_a_rabbit()) {
            let Some(position) = topology.position_for(node) else { continue };
            let (rabbit, usage) = (&topology.rabbits()[position], &view.ledger.rabbits[position]);
            if !usage.is_fit() {
                let (node, rabbit, health) = (node.clone(), rabbit.name.clone(), usage.health.clone());
                return Err(Obstacle::NodeOnUnfitRabbit { node, rabbit, health });
            }
            if rabbit.unlinked.contains(node) {
                return Err(Obstacle::NoLink { node: node.clone(), rabbit: rabbit.name.clone() });
            }
        }
        Ok(())
    }

    fn lay_out(&self, view: View) -> Result<Vec<Allotment>, Obstacle> {
        lay_out(view, RabbitUsage::free, self.demand.needs.iter(), &self.shares)
            .map_err(|needed| view.no_space(&self.demand, needed))
    }

    /// The verdict if no amount of waiting would make space for the job on these nodes.
    fn permanent_failure(&self, at_best: View) -> Option<Verdict> {
        let here = self.lay_out(at_best).err()?;
        Some(match at_best.check(&self.demand) {
            Ok(()) => self.misplaced(here),
            Err(anywhere) => Verdict::Never(anywhere.into()),
        })
    }

    /// Whether a running job will give back space that this one could use.
    fn space_will_clear(&self, ledger: &Ledger) -> bool {
        let floats = self.demand.floating_needs().next().is_some();
        let mut rabbits = ledger.rabbits.iter().enumerate();
        rabbits.any(|(rabbit, usage)| usage.will_be_freed && (floats || self.shares.contains_key(&rabbit)))
    }

    fn claim_kind(&self, view: View) -> ClaimKind {
        let mut rabbits = self.shares.range(..view.node_map.rabbitless()).map(|(&rabbit, _)| rabbit);
        let is_spare = self.demand.floating_needs().next().is_none()
            && view.uncontended(&self.demand, &[]).is_some_and(|is_uncontended| rabbits.all(is_uncontended));
        if is_spare { ClaimKind::Spare } else { ClaimKind::Reserved }
    }
}
