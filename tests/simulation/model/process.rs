//! One real engine, with its own lagging view of the back end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use warren::internals::backend::{Backend, Fault, NotReady, Observation, Order};
use warren::internals::engine::{Engine, Focus, Input, Output};
use warren::internals::lifecycle::{Reply, State, Workflow};
use warren::internals::model::{Machine, Moment, WorkflowName};

use super::storage::Storage;

pub struct Process {
    pub id: u64,
    pub engine: Engine,
    pub inputs: Vec<Input>,
    pub wake_at: Option<Moment>,
    pub lag: Duration,
    /// How far into the back end's history its watches have got, and replies have for single workflows.
    cursor: usize,
    ahead: BTreeMap<WorkflowName, usize>,
    /// What the engine has been shown.
    not_ready: Option<bool>,
    machine: Option<Machine>,
    workflows: BTreeMap<WorkflowName, (u64, Arc<Workflow>)>,
    looked_at: Option<usize>,
}

/// What one call of `observe` gives. Orders go through the network.
pub struct Glimpse(pub Result<Observation, NotReady>);

impl Backend for Glimpse {
    fn observe(&self) -> Result<Observation, NotReady> {
        self.0.clone()
    }

    fn apply(&self, order: &Order) -> Result<Reply, Fault> {
        panic!("a turn must not block on {order:?}")
    }
}

impl Process {
    pub fn new(id: u64, engine: Engine, inputs: Vec<Input>, lag: Duration, now: Moment) -> Self {
        Self {
            id,
            engine,
            inputs,
            wake_at: Some(now),
            lag,
            cursor: 0,
            ahead: BTreeMap::new(),
            not_ready: None,
            machine: None,
            workflows: BTreeMap::new(),
            looked_at: None,
        }
    }

    pub fn focus(&self) -> Focus {
        self.engine.settings().focus
    }

    /// A view reflects every request that has been answered.
    pub fn hear(&mut self, reply: Input, reflects: Option<usize>) {
        if let (Input::Finished(task, _), Some(place)) = (&reply, reflects) {
            match &task.order {
                Order::Workflow(name, _) => self.ahead.extend([(name.clone(), place)]),
                _ => self.cursor = self.cursor.max(place),
            }
            self.looked_at = None;
        }
        self.inputs.push(reply);
    }

    /// The workflow that an order is meant for: the one in view, or else the one that a fetch finds.
    pub fn target(&self, order: &Order, storage: &Storage) -> Option<(u64, State)> {
        let Order::Workflow(name, _) = order else { return None };
        let in_view = self.workflows.get(name).map(|(uid, seen)| (*uid, seen.state));
        in_view.or_else(|| storage.flows.get(name).map(|flow| (flow.uid, flow.shown.state)))
    }

    /// Takes a turn if anything would wake the real process.
    pub fn turn(&mut self, storage: &Storage, not_ready: bool, now: Moment) -> Option<Output> {
        let observed_changed = self.not_ready.replace(not_ready) != Some(not_ready);
        if observed_changed {
            self.cursor = storage.history.len() - 1;
        }
        let glimpse = if not_ready {
            Err(NotReady::Unavailable("the API server".into()))
        } else {
            Ok(self.look(storage, now))
        };
        let has_news =
            glimpse.as_ref().is_ok_and(|seen| seen.machine.is_some() || !seen.workflows.is_empty());
        if !(observed_changed
            || has_news
            || !self.inputs.is_empty()
            || self.wake_at.is_some_and(|due| due <= now))
        {
            return None;
        }
        let output = self.engine.turn(&Glimpse(glimpse), &mut self.inputs, now).unwrap();
        assert!(output.wake_at.is_none_or(|due| due > now), "the engine asks to be woken in the past");
        self.wake_at = output.wake_at;
        Some(output)
    }

    fn look(&mut self, storage: &Storage, now: Moment) -> Observation {
        while self.next_news(storage).is_some_and(|due| due <= now) {
            self.cursor += 1;
        }
        let mut observation = Observation::default();
        if self.looked_at.replace(self.cursor) == Some(self.cursor) {
            return observation;
        }
        let snapshot = &storage.history[self.cursor].1;
        if !matches!(self.focus(), Focus::Following(_)) && self.machine.as_ref() != Some(&snapshot.machine) {
            self.machine = Some(snapshot.machine.clone());
            observation.machine.clone_from(&self.machine);
        }
        self.ahead.retain(|_, place| *place > self.cursor);
        let mut visible = snapshot.workflows.clone();
        for (name, &place) in &self.ahead {
            visible.remove(name);
            visible.extend(storage.history[place].1.workflows.get(name).map(|it| (name.clone(), it.clone())));
        }
        if let Focus::Placing(job) | Focus::Following(job) = self.focus() {
            let own = self.engine.settings().scheduler.workflow(job);
            visible.retain(|name, _| *name == own);
        }
        let gone = self.workflows.keys().filter(|name| !visible.contains_key(*name));
        observation.workflows.extend(gone.map(|name| (name.clone(), None)));
        let changed = visible.iter().filter(|(name, seen)| self.workflows.get(*name) != Some(seen));
        observation
            .workflows
            .extend(changed.map(|(name, (_, seen))| (name.clone(), Some(Workflow::clone(seen)))));
        self.workflows = visible;
        observation
    }

    fn next_news(&self, storage: &Storage) -> Option<Moment> {
        storage.history.get(self.cursor + 1).map(|(when, _)| *when + self.lag)
    }

    pub fn due(&self, storage: &Storage) -> Option<Moment> {
        match self.not_ready {
            None | Some(true) => self.wake_at,
            Some(false) => self.wake_at.into_iter().chain(self.next_news(storage)).min(),
        }
    }
}
