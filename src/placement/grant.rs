//! Checking the nodes that the scheduler really gave a job, which may come from an older pick or from none.

use super::demand::Demand;
use super::layout::lay_out;
use super::ledger::Room;
use super::line::Line;
use super::node_map::Shares;
use super::pick::View;
use super::requirements::quota;
use super::{Candidate, ClaimKind, Ledger, Verdict, World};
use crate::model::{Allotment, Claim, NodeName, Size, counted, hostlist};

pub(super) struct Grant<'a> {
    world: World<'a>,
    job: &'a Candidate,
    demand: Demand<'a>,
    nodes: &'a [NodeName],
    shares: Shares,
}

impl<'a> Grant<'a> {
    pub fn new(world: World<'a>, job: &'a Candidate, nodes: &'a [NodeName]) -> Self {
        let node_map = world.node_map;
        let mut shares = Shares::new();
        for node in nodes {
            *shares
                .entry(node_map.topology.position_for(node).unwrap_or(node_map.rabbitless()))
                .or_default() += 1;
        }
        Self { world, job, demand: world.demand(job), nodes, shares }
    }

    /// If the nodes are right, takes the job's place in `line`, and once it can have it, its space in `ledger`.
    pub fn verify(&self, line: &mut Line<'a>, ideal: &Ledger, ledger: &mut Ledger) -> Verdict {
        let World { machine, node_map, busy, policy, .. } = self.world;
        if let Err(reason) = self.check_reach() {
            return self.misplaced(&reason);
        }
        if let Err(reason) = policy.check(&self.job.spec, &machine.abilities, self.nodes.len() as u32) {
            return Verdict::Never(reason);
        }
        let view = View { node_map, ledger, busy: Some(busy) };
        let layout = self.lay_out(view);
        if layout.is_err()
            && let Some(hopeless) = self.hopeless(View { node_map, ledger: ideal, busy: None })
        {
            return hopeless;
        }
        let blocked = line.blocked(self.job);
        line.take(self.job);
        match (blocked, self.check_health(view), layout) {
            (Some(blocked), ..) if blocked.ends_by_itself => Verdict::Wait(blocked.reason),
            (Some(blocked), ..) => Verdict::Stalled(blocked.reason),
            (None, Err(reason), _) => Verdict::Stalled(format!("waiting because {reason}")),
            (None, Ok(()), _) if self.job.needs.is_none() => Verdict::Proposing,
            (None, Ok(()), Err(reason)) if self.space_will_clear(ledger) => {
                Verdict::Wait(format!("waiting because {reason}"))
            }
            (None, Ok(()), Err(reason)) => Verdict::Stalled(format!("waiting because {reason}")),
            (None, Ok(()), Ok(allotments)) => {
                let claim_kind = self.claim_kind(view);
                ledger.book(&allotments, &claim_kind, !self.demand.persists);
                Verdict::Admit(Claim { nodes: self.nodes.to_vec(), allotments }, claim_kind)
            }
        }
    }

    fn misplaced(&self, reason: &str) -> Verdict {
        Verdict::Misplaced(format!("the job was given {:.60}, but {reason}", hostlist::encode(self.nodes)))
    }

    /// Whether every node could reach a slice of its own.
    fn check_reach(&self) -> Result<(), String> {
        let (node_map, demand) = (self.world.node_map, &self.demand);
        if demand.needs_a_rabbit() && self.shares.contains_key(&node_map.rabbitless()) {
            let rabbitless = self.nodes.iter().filter(|node| node_map.topology.position_for(node).is_none());
            return Err(format!("no rabbit is wired to {}", hostlist::encode(rabbitless)));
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
                let (most, rabbit) = (counted(most, "node"), &node_map.rabbits()[rabbit].name);
                return Err(format!("it may have {most} on {rabbit}: {}", demand.describe_slices()));
            }
        }
        Ok(())
    }

    fn check_health(&self, view: View) -> Result<(), String> {
        view.check_volume_rabbits(&self.demand)?;
        let topology = &view.node_map.topology;
        for node in self.nodes.iter().filter(|_| self.demand.needs_a_rabbit()) {
            let Some(position) = topology.position_for(node) else { continue };
            let (rabbit, room) = (&topology.rabbits()[position], &view.ledger.rooms[position]);
            if !room.is_fit() {
                return Err(format!("{node} is wired to {}, which is {}", rabbit.name, room.health));
            }
            if rabbit.unlinked.contains(node) {
                return Err(format!("{node} has no link to {}", rabbit.name));
            }
        }
        Ok(())
    }

    fn lay_out(&self, view: View) -> Result<Vec<Allotment>, String> {
        lay_out(view, Room::free, self.demand.needs.iter(), &self.shares).map_err(|what| view.no_room(&what))
    }

    /// The verdict if no amount of waiting would make space for the job on these nodes.
    fn hopeless(&self, at_best: View) -> Option<Verdict> {
        let here = self.lay_out(at_best).err()?;
        Some(at_best.check(&self.demand).map_or_else(Verdict::Never, |()| self.misplaced(&here)))
    }

    /// Whether a running job will give back space that this one could use.
    fn space_will_clear(&self, ledger: &Ledger) -> bool {
        let floats = self.demand.floating_needs().next().is_some();
        let mut rooms = ledger.rooms.iter().enumerate();
        rooms.any(|(rabbit, room)| room.turning_over && (floats || self.shares.contains_key(&rabbit)))
    }

    fn claim_kind(&self, view: View) -> ClaimKind {
        let mut rabbits = self.shares.range(..view.node_map.rabbitless()).map(|(&rabbit, _)| rabbit);
        let is_spare = self.demand.floating_needs().next().is_none()
            && view.roominess(&self.demand, &[]).is_some_and(|is_roomy| rabbits.all(is_roomy));
        if is_spare { ClaimKind::Spare } else { ClaimKind::Reserved }
    }
}
