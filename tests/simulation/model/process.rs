//! The real runtime, with its own lagging view of the back end.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use warren::internals::backend::{NotReady, Observation, Order};
use warren::internals::engine::{Input, Settings, Store, StoreError};
use warren::internals::lifecycle::{State, Workflow};
use warren::internals::model::{Machine, Moment, WorkflowName};

use warren::internals::runtime::{Effect, Outage, Platform, Runtime};

use super::storage::Storage;

pub struct Process {
    runtime: Runtime<Model>,
    pub inputs: Vec<Input>,
    pub outage: Option<Outage>,
    /// The batches of inputs so far, and the one that told the present engine of every job.
    pub batches: u64,
    pub reported: u64,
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

/// Orders go through the network, so this has only to open the records and show the view.
struct Model {
    database: String,
    observation: Result<Observation, NotReady>,
}

pub fn open_store(database: &str) -> Result<Store, StoreError> {
    Store::over(rusqlite::Connection::open(database).unwrap(), "".into())
}

impl Platform for Model {
    fn open(&mut self, _: &Settings) -> Result<Store, StoreError> {
        open_store(&self.database)
    }

    fn observe(&mut self) -> Result<Observation, NotReady> {
        mem::replace(&mut self.observation, Ok(Observation::default()))
    }
}

impl Process {
    pub fn new(settings: Settings, database: String, lag: Duration, now: Moment) -> Self {
        let mut runtime = Runtime::new(Model { database, observation: Err(NotReady::Starting) });
        runtime.configure(Ok(settings));
        Self {
            runtime,
            outage: None,
            batches: 0,
            reported: 0,
            inputs: Vec::new(),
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

    /// A view reflects every request that has been answered.
    pub fn receive(&mut self, reply: Input, reflects: Option<usize>) {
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
    pub fn turn(&mut self, storage: &Storage, not_ready: bool, now: Moment) -> Option<Vec<Effect>> {
        if self.outage.is_some() {
            if self.inputs.is_empty() && self.wake_at.is_none_or(|due| due > now) {
                return None;
            }
            // The next engine has a new back end, whose view begins afresh.
            (self.not_ready, self.machine, self.looked_at) = (None, None, None);
            (self.ahead, self.workflows) = Default::default();
        }
        let observed_changed = self.not_ready.replace(not_ready) != Some(not_ready);
        if observed_changed {
            self.cursor = storage.history.len() - 1;
        }
        let observation = if not_ready {
            Err(NotReady::Unavailable("the API server".into()))
        } else {
            Ok(self.look(storage, now))
        };
        let has_changes =
            observation.as_ref().is_ok_and(|seen| seen.machine.is_some() || !seen.workflows.is_empty());
        if !(observed_changed
            || has_changes
            || !self.inputs.is_empty()
            || self.wake_at.is_some_and(|due| due <= now))
        {
            return None;
        }
        self.runtime.platform.observation = observation;
        self.batches += 1;
        self.runtime.report(mem::take(&mut self.inputs));
        let effects;
        (effects, self.wake_at) = self.runtime.turn(now);
        assert!(self.wake_at.is_none_or(|due| due > now), "the runtime asks to be woken in the past");
        Some(effects)
    }

    fn look(&mut self, storage: &Storage, now: Moment) -> Observation {
        while self.next_change(storage).is_some_and(|due| due <= now) {
            self.cursor += 1;
        }
        let mut observation = Observation::default();
        if self.looked_at.replace(self.cursor) == Some(self.cursor) {
            return observation;
        }
        let snapshot = &storage.history[self.cursor].1;
        if self.machine.as_ref() != Some(&snapshot.machine) {
            self.machine = Some(snapshot.machine.clone());
            observation.machine.clone_from(&self.machine);
        }
        self.ahead.retain(|_, place| *place > self.cursor);
        let mut visible = snapshot.workflows.clone();
        for (name, &place) in &self.ahead {
            visible.remove(name);
            visible.extend(storage.history[place].1.workflows.get(name).map(|it| (name.clone(), it.clone())));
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

    fn next_change(&self, storage: &Storage) -> Option<Moment> {
        storage.history.get(self.cursor + 1).map(|(when, _)| *when + self.lag)
    }

    pub fn due(&self, storage: &Storage) -> Option<Moment> {
        match self.not_ready.filter(|_| self.outage.is_none()) {
            None | Some(true) => self.wake_at,
            Some(false) => self.wake_at.into_iter().chain(self.next_change(storage)).min(),
        }
    }
}
