//! The clock, and the loop that lets every part of the model have its say.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use fastrand::Rng;
use rusqlite::Connection;
use serde_json::Value;
use warren::internals::config::Config;
use warren::internals::engine::{Engine, FollowUp, Input, Query, Question, Settings, Store};
use warren::internals::lifecycle::{Job, Phase, State};
use warren::internals::model::{JobId, Moment, NodeState, Scheduler};

use warren::internals::runtime::{Effect, Notice, Response};

use super::hosts::Hosts;
use super::network::Network;
use super::process::open_store;
use super::queue::{Batch, Queue};
use super::storage::Storage;
use super::{JobState, Script, StateFault, seconds};

pub const OWNER: u32 = 1000;
pub const OPERATOR: u32 = 500;

/// Tells apart the in-memory databases of tests that run side by side.
static WORLDS: AtomicU64 = AtomicU64::new(0);

pub struct World {
    pub now: Moment,
    pub rng: Rng,
    pub storage: Storage,
    pub network: Network,
    pub queue: Queue,
    pub hosts: Hosts,
    pub settings: Settings,
    pub turns: u64,
    /// Whether to print every turn's decisions and orders.
    pub verbose: bool,
    /// Jobs whose owners have given up their copy-out.
    pub(super) abandoned: BTreeSet<JobId>,
    /// Jobs whose results went with a workflow that was deleted by hand.
    pub(super) deleted_by_hand: BTreeSet<JobId>,
    /// Jobs whose volumes came to stay.
    pub(super) creators: BTreeSet<JobId>,
    pub(super) database: String,
    /// Never turns. It reads the records, and keeps the database alive.
    reader: Engine,
    pub(super) answer: Option<Response>,
}

impl World {
    /// `config` is the inside of `[rabbit]`.
    pub fn settings(style: Scheduler, config: &str) -> Settings {
        let table: toml::Table = format!("restrict_persistent_creation = false\n{config}").parse().unwrap();
        Settings::new(Arc::new(Config::from_table(table).unwrap()), style, OPERATOR)
    }

    pub fn new(settings: Settings, seed: u64) -> Self {
        let database = format!("file:{}?mode=memory&cache=shared", WORLDS.fetch_add(1, Ordering::Relaxed));
        let storage = Storage::new();
        let nodes = storage.topology.rabbits().iter().flat_map(|rabbit| rabbit.nodes.clone());
        Self {
            now: Moment(1_800_000_000_000),
            rng: Rng::with_seed(seed),
            queue: Queue::new(settings.scheduler, nodes),
            storage,
            network: Network::default(),
            hosts: Hosts::default(),
            reader: Engine::open(settings.clone(), open_store(&database).unwrap()).unwrap(),
            settings,
            turns: 0,
            verbose: false,
            abandoned: BTreeSet::new(),
            deleted_by_hand: BTreeSet::new(),
            creators: BTreeSet::new(),
            database,
            answer: None,
        }
    }

    pub fn connection(&self) -> Connection {
        Connection::open(&self.database).unwrap()
    }

    pub fn store(&self) -> Store {
        open_store(&self.database).unwrap()
    }

    /// Lets everything happen that can without the clock moving.
    pub fn settle(&mut self) {
        for _ in 0..10_000 {
            self.network.land(&mut self.storage, self.now);
            for (id, reply, reflects) in self.network.deliver(self.now) {
                if let Some(process) = self.hosts.process.as_mut().filter(|_| self.hosts.backends == id) {
                    process.receive(reply, reflects);
                }
            }
            self.audit();
            if !self.take_turns() && self.next_event().is_none_or(|due| due > self.now) {
                return;
            }
        }
        panic!("the runtime never stops turning");
    }

    fn take_turns(&mut self) -> bool {
        self.queue.advance(&mut self.rng, self.now);
        self.tend_hosts();
        self.turn()
    }

    /// False if the runtime is down or has nothing to do.
    fn turn(&mut self) -> bool {
        let (not_ready, process) = (self.now < self.network.outage, self.hosts.process.as_mut());
        let Some(mut effects) = process.and_then(|process| process.turn(&self.storage, not_ready, self.now))
        else {
            return false;
        };
        self.turns += 1;
        let is_answer =
            |effect: &Effect| matches!(effect, Effect::FollowUp(..) | Effect::Notify(Notice::Answer(..)));
        let dies = !effects.iter().any(is_answer) && self.rng.f32() < self.hosts.crash_rate;
        if dies {
            effects.truncate(self.rng.usize(0..=effects.len()));
        }
        for effect in effects {
            if self.verbose {
                self.trace(&effect);
            }
            match effect {
                Effect::Notify(notice) => self.take_notice(notice),
                Effect::Apply(task) => {
                    let target = self.hosts.process.as_ref().unwrap().target(&task.order, &self.storage);
                    self.network.send(self.hosts.backends, task, target, &mut self.rng, self.now);
                }
                Effect::FollowUp(_, response, follow_up) => {
                    if let FollowUp::Apply(order) = follow_up {
                        let target = self.hosts.process.as_ref().unwrap().target(&order, &self.storage);
                        self.storage.apply(&order, target, self.now).unwrap();
                    }
                    self.answer = Some(response);
                }
            }
        }
        if dies {
            self.restart(0);
        }
        self.audit();
        true
    }

    fn trace(&self, effect: &Effect) {
        match effect {
            Effect::Apply(task) => println!("{} {:.70}", self.now, format!("{:?}", task.order)),
            Effect::Notify(Notice::Started(_)) => println!("{} an engine starts", self.now),
            Effect::Notify(Notice::Outage(outage)) => println!("{} waiting for {}", self.now, outage.cause),
            Effect::Notify(Notice::Turn(output, _)) => {
                for (id, decision) in &output.decisions {
                    let (job_state, desired) =
                        (self.queue.jobs[id].job_state, format!("{:?}", decision.desired));
                    let doing = self.find(*id).map(|job| format!("{:?}, {}", job.phase, job.reason()));
                    println!(
                        "{} job {id} is {job_state:?}: {desired:.40}; {}",
                        self.now,
                        doing.unwrap_or_default()
                    );
                }
            }
            _ => {}
        }
    }

    fn next_event(&self) -> Option<Moment> {
        let processes = self.hosts.process.iter().map(|process| process.due(&self.storage));
        let others =
            [self.storage.due, self.network.due(self.now), self.queue.due(), self.hosts.due(self.now)];
        processes.chain(others).flatten().min()
    }

    /// Runs until `done`, or for `most` seconds. False if the time ran out.
    pub fn run(&mut self, most: u64, done: impl Fn(&Self) -> bool) -> bool {
        let end = self.now + seconds(most);
        loop {
            self.settle();
            if done(self) || self.now == end {
                return done(self);
            }
            self.now = self.next_event().map_or(end, |due| due.min(end));
        }
    }

    pub fn run_for(&mut self, span: u64) {
        self.run(span, |_| false);
    }

    /// Gives how many seconds it took.
    #[track_caller]
    pub fn until(&mut self, done: impl Fn(&Self) -> bool) -> u64 {
        let start = self.now;
        assert!(self.run(4 * 3600, done), "it never happened");
        self.now.since(start).as_secs()
    }

    #[track_caller]
    pub fn until_job_state(&mut self, id: JobId, job_state: JobState) -> u64 {
        self.until(|world| world.job(id).job_state == job_state)
    }

    #[track_caller]
    pub fn until_phase(&mut self, id: JobId, phase: Phase) -> u64 {
        self.until(|world| world.find(id).is_some_and(|job| job.phase == phase))
    }

    /// Ends every fault and hold, and runs until nothing more will ever happen.
    pub fn come_to_rest(&mut self) {
        (self.network.fault_rate, self.network.usual, self.hosts.crash_rate) = Default::default();
        self.storage.faults.clear();
        self.storage.dead_nodes.clear();
        self.storage.alter_rabbits(|rabbit| rabbit.unlinked.clear());
        ["rabbit0", "rabbit1"].into_iter().for_each(|rabbit| self.storage.set_health(rabbit, None));
        self.queue.jobs.values_mut().for_each(|job| job.script.held = false);
        // A node may yet be drained for a fault that has just ended.
        for _ in 0..2 {
            for node in self.queue.cluster.clone().nodes() {
                self.queue.set_state(&node.name, NodeState::Up);
            }
            let turns = self.turns;
            self.run(30 * 86_400, |world| world.next_event().is_none() || world.turns > turns + 20_000);
            assert!(self.next_event().is_none(), "it never comes to rest");
        }
        self.audit_at_rest();
    }

    pub fn submit(&mut self, script: Script) -> JobId {
        self.queue.submit(script, self.now)
    }

    pub fn cancel(&mut self, id: JobId) {
        self.queue.cancel(id, self.now);
    }

    pub fn inject(&mut self, id: JobId, state: State, state_fault: StateFault) {
        self.storage.faults.insert((id, state), state_fault);
    }

    pub fn crash_node(&mut self, node: &str) {
        self.storage.dead_nodes.insert(node.into());
        self.queue.set_state(node, NodeState::Down);
        let position = self.queue.cluster.position(node).unwrap();
        let affected =
            self.queue.jobs.iter().find(|(_, job)| job.nodes.contains(position)).map(|(id, _)| *id);
        affected.into_iter().for_each(|id| self.cancel(id));
    }

    /// The scheduler's side of a job.
    pub fn job(&self, id: JobId) -> &Batch {
        &self.queue.jobs[&id]
    }

    pub fn find(&self, id: JobId) -> Option<Job> {
        self.reader.job(id)
    }

    /// Warren's side of a job, as it is saved.
    #[track_caller]
    pub fn record(&self, id: JobId) -> Job {
        self.find(id).unwrap()
    }

    /// The `warren` command.
    pub fn ask(&mut self, caller: u32, query: Query) -> Result<Value, String> {
        self.settle();
        if self.now < self.hosts.down_until {
            return Err("the scheduler is down".into());
        }
        let abandons = match &query {
            Query::AbandonCopyOut { job, dry_run: false } => job.parse().ok().map(JobId),
            _ => None,
        };
        self.process().inputs.push(Input::Question(Question { ticket: 0, caller, query }));
        self.turn();
        match self.answer.take().unwrap() {
            Response::Answer(answer) => {
                self.abandoned.extend(abandons);
                Ok(answer)
            }
            Response::Error(message) | Response::Unready(message) => Err(message),
        }
    }
}
