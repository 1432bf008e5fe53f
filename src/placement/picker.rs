//! Picks for one job after another, each from what those before it left.
//!
//! A long queue is mostly jobs that are alike, so an answer is worked out once and then remembered.

use std::collections::HashMap;

use super::demand::Demand;
use super::pick::Choice;
use super::reason::Obstacle;
use super::requirements::Requirements;
use super::view::View;
use super::{ClaimKind, Ledger, NodeMap, Seniority};
use crate::model::{Bytes, NodeSet};

/// All that the verdicts of [settled](super::Candidate::is_settled) jobs take from the rest of a plan.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Basis {
    /// The headroom of each fit rabbit, as the first job in the queue finds it.
    headroom: Vec<Option<Bytes>>,
    /// What each reservation leaves of a rabbit's headroom for the jobs behind it.
    reservations: Vec<(Seniority, usize, Bytes)>,
}

pub(super) struct Picker<'a> {
    node_map: &'a NodeMap,
    ideal: Ledger,
    ledger: Ledger,
    /// The nodes in use, and those that earlier jobs are expected to take.
    busy: NodeSet,
    pub basis: Basis,
    at_best: HashMap<Demand<'a>, Result<(), Obstacle>>,
    /// Good until a job takes space or nodes.
    choices: HashMap<Demand<'a>, Result<Choice, Obstacle>>,
    /// Only the last is kept, since one can be large.
    requirements: Option<Requirements<'a>>,
}

impl<'a> Picker<'a> {
    /// `ledger` has every claim in it.
    pub fn new(node_map: &'a NodeMap, ideal: Ledger, ledger: Ledger, busy: NodeSet) -> Self {
        let headroom = ledger.rabbits.iter().map(|usage| usage.is_fit().then(|| usage.headroom())).collect();
        let basis = Basis { headroom, reservations: Vec::new() };
        Self {
            node_map,
            ideal,
            ledger,
            busy,
            basis,
            at_best: HashMap::new(),
            choices: HashMap::new(),
            requirements: None,
        }
    }

    pub fn view(&self) -> View<'_> {
        View { node_map: self.node_map, ledger: &self.ledger, busy: Some(&self.busy) }
    }

    /// Whether the demand could be met if the machine were empty and healthy.
    pub fn check_at_best(&mut self, demand: Demand<'a>) -> Result<(), Obstacle> {
        let at_best = View { node_map: self.node_map, ledger: &self.ideal, busy: None };
        self.at_best.entry(demand).or_insert_with_key(|demand| at_best.check(demand)).clone()
    }

    /// Takes nothing until the choice is [committed](Self::commit).
    pub fn choose(&mut self, demand: &Demand<'a>, previous: Option<&NodeSet>) -> Result<Choice, Obstacle> {
        if let Some(previous) = previous {
            return self.choose_afresh(demand, previous);
        }
        if let Some(known) = self.choices.get(demand) {
            return known.clone();
        }
        let choice = self.choose_afresh(demand, &NodeSet::default());
        self.choices.insert(demand.clone(), choice.clone());
        choice
    }

    fn choose_afresh(&mut self, demand: &Demand<'a>, previous: &NodeSet) -> Result<Choice, Obstacle> {
        let requirements =
            match self.requirements.take().filter(|requirements| requirements.demand == *demand) {
                Some(requirements) => requirements,
                None => Requirements::new(self.view(), demand.clone())?,
            };
        let choice = self.view().pick(&requirements, previous);
        self.requirements = Some(requirements);
        choice
    }

    /// Whether a job may have all these nodes now.
    pub fn allows(&self, demand: Demand<'a>, nodes: &NodeSet) -> bool {
        Requirements::new(self.view(), demand).is_ok_and(|it| nodes.is_subset(&it.eligibility.eligible))
    }

    /// The very nodes and space for a job, with none of the `avoided` nodes.
    pub fn choose_exactly(&self, demand: &Demand<'a>, avoided: &NodeSet) -> Option<Choice> {
        let mut requirements = Requirements::new(self.view(), demand.clone()).ok()?;
        requirements.eligibility.eligible = &requirements.eligibility.eligible - avoided;
        let is_open =
            (&requirements.required & avoided).is_empty() && !requirements.eligibility.eligible.is_empty();
        is_open.then(|| self.view().pick_reserved(&requirements, &NodeSet::default()).ok())?
    }

    /// Whether `choice` takes space that any of these demands lacks, or would then lack.
    pub fn would_hinder(&self, choice: &Choice, demands: &[Demand<'a>]) -> bool {
        let mut ledger = self.ledger.clone();
        ledger.book(&choice.pick.reserved, &ClaimKind::Ahead, false);
        let after = View { ledger: &ledger, ..self.view() };
        let pick = |view: View, demand: &Demand<'a>| {
            let choice =
                Requirements::new(view, demand.clone()).and_then(|it| view.pick(&it, &NodeSet::default()));
            choice.map(|choice| choice.pick.nodes)
        };
        let is_hindered = |demand| match pick(after, demand) {
            Err(Obstacle::NoSpace(_)) => true,
            later => later != pick(self.view(), demand),
        };
        !choice.pick.reserved.is_empty() && demands.iter().any(is_hindered)
    }

    pub fn expect_busy(&mut self, nodes: &NodeSet) {
        self.choices.clear();
        self.busy = &self.busy | nodes;
    }

    pub fn commit(&mut self, choice @ Choice { pick, likely }: &Choice, seniority: Seniority) {
        if choice.is_free() {
            return;
        }
        self.choices.clear();
        self.busy = &self.busy | likely;
        self.ledger.book(&pick.reserved, &ClaimKind::Reserved, false);
        let rabbits = pick.reserved.iter().flat_map(|allotment| allotment.counts.keys());
        for rabbit in rabbits.filter_map(|rabbit| self.node_map.topology.position(rabbit)) {
            self.basis.reservations.push((seniority, rabbit, self.ledger.rabbits[rabbit].headroom()));
        }
    }
}
