//! Staging ahead: choosing a job's nodes and space before the scheduler does, so that it copies in without them.
//!
//! Jobs are staged in order of submission, a few to a node, and never at the cost of an earlier job.

use std::collections::HashMap;

use super::demand::Demand;
use super::picker::Picker;
use super::reason::Wait;
use super::{Candidate, ClaimKind, Pick, QueueState, Verdict};
use crate::model::{Claim, NodeSet, Size};

/// With two, a job's copy-in may take as long as the run before it and still delay nothing.
const MOST_ON_A_NODE: u32 = 2;
/// How many jobs at the head of the queue are looked at.
const FRONT: usize = 64;

#[derive(Default)]
pub(super) struct Staging<'a> {
    /// How many jobs are staged for each node.
    depths: HashMap<usize, u32>,
    /// The demands of the earlier jobs that are not staged.
    earlier: Vec<Demand<'a>>,
    passed: usize,
}

impl Candidate {
    /// One that the scheduler has been told it may start could be given other nodes at any moment.
    pub(super) fn may_stage_ahead(&self) -> bool {
        let is_its_kind = self.spec.copies_in() && matches!(self.spec.request.size, Size::Nodes(1..));
        is_its_kind && !self.wasted_staging && !matches!(self.verdict, Verdict::Go(_))
    }

    pub(super) fn staged_claim(&self) -> Option<&Claim> {
        if let QueueState::Holding(claim, ClaimKind::Ahead) = &self.queue_state { Some(claim) } else { None }
    }
}

impl<'a> Staging<'a> {
    /// The verdict on a job that is staged already.
    pub fn keep(&mut self, picker: &mut Picker<'a>, demand: Demand<'a>, claim: &Claim) -> Verdict {
        let cluster = &picker.view().node_map.cluster;
        let nodes: NodeSet = claim.nodes.iter().filter_map(|node| cluster.position(node)).collect();
        if nodes.len() < claim.nodes.len() as u64 || !picker.allows(demand, &nodes) {
            return Verdict::Unstage;
        }
        self.occupy(picker, &nodes);
        Verdict::Go(Pick { nodes: Some(nodes), ..Pick::default() })
    }

    /// Notes a job that is in the queue and is not staged.
    pub fn pass(&mut self, demand: Demand<'a>) {
        self.passed += 1;
        if self.passed <= FRONT && !self.earlier.contains(&demand) {
            self.earlier.push(demand);
        }
    }

    /// `None` if the job cannot be staged, and so must copy with its nodes.
    pub fn stage(
        &mut self,
        picker: &mut Picker<'a>,
        job: &Candidate,
        demand: &Demand<'a>,
    ) -> Option<Verdict> {
        let full: NodeSet = self
            .depths
            .iter()
            .filter(|(_, depth)| **depth >= MOST_ON_A_NODE)
            .map(|(node, _)| *node)
            .collect();
        let choice = (self.passed < FRONT).then(|| picker.choose_exactly(demand, &full)).flatten();
        let Some(choice) = choice else {
            // It is counted, but its own demand would only hold back the jobs behind it.
            self.passed += 1;
            return (self.passed > FRONT || !full.is_empty()).then_some(Verdict::Wait(Wait::Staging));
        };
        if picker.would_hinder(&choice, &self.earlier) {
            return None;
        }
        picker.commit(&choice, job.spec.seniority);
        self.occupy(picker, &choice.likely);
        let nodes = picker.view().node_map.cluster.names(&choice.likely).cloned().collect();
        Some(Verdict::Admit(Claim { nodes, allotments: choice.pick.reserved }, ClaimKind::Ahead))
    }

    fn occupy(&mut self, picker: &mut Picker<'a>, nodes: &NodeSet) {
        nodes.iter().for_each(|node| *self.depths.entry(node).or_default() += 1);
        picker.expect_busy(nodes);
    }
}
