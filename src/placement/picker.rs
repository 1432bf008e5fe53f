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
