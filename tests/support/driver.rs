//! Drives any back end as the engine would. It looks only after an order or a wake-up, so a test of
//! anything is also a test that the wake-ups come.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use warren::internals::backend::{Backend, Fault, NotReady, Opening, Order};
use warren::internals::config::Config;
use warren::internals::lifecycle::{Action, Proposal, Reply, State, Status, Workflow};
use warren::internals::model::{Allotment, Claim, Machine, Owner, Scheduler, Spread, WorkflowName};

pub const OWNER: Owner = Owner { uid: 1000, gid: 1000 };
pub const SITE: &str = "5173";

pub fn opening(config: Config) -> Opening {
    Opening { config: Arc::new(config), scheduler: Scheduler::Flux, site: SITE.into(), wake: Arc::new(|| ()) }
}

pub fn proposal(owner: Owner, directives: &[&str]) -> Proposal {
    let directives = directives.iter().map(|text| format!("#DW {text}").parse().unwrap()).collect();
    Proposal { job: "f1".into(), owner, directives, symbols: None, output: None }
}

pub struct Driver<B: ?Sized> {
    pub backend: Box<B>,
    pub owner: Owner,
    /// All that has been observed so far.
    pub workflows: BTreeMap<WorkflowName, Workflow>,
    pub machine: Machine,
    pub not_ready: Option<NotReady>,
    /// Whether any look has found the back end unavailable.
    pub was_not_ready: bool,
    wakes: mpsc::Receiver<()>,
}

impl<B: Backend + ?Sized> Driver<B> {
    /// Opens the back end with a `wake` of its own, and waits out its first look.
    pub fn open(opening: Opening, open: impl FnOnce(Opening) -> Box<B>) -> Self {
        let (waker, wakes) = mpsc::sync_channel(1);
        let backend = open(Opening { wake: Arc::new(move || waker.try_send(()).unwrap_or(())), ..opening });
        let (workflows, machine) = Default::default();
        let mut driver =
            Self { backend, owner: OWNER, workflows, machine, not_ready: None, was_not_ready: false, wakes };
        driver.until("the first look", |seen| seen.not_ready != Some(NotReady::Starting));
        driver
    }

    /// Observes once, and gives the names of the workflows that were reported.
    pub fn look(&mut self) -> Vec<WorkflowName> {
        let observation = self.backend.observe();
        self.not_ready = observation.as_ref().err().cloned();
        self.was_not_ready |= matches!(self.not_ready, Some(NotReady::Unavailable(_)));
        let observation = observation.unwrap_or_default();
        self.machine = observation.machine.unwrap_or(std::mem::take(&mut self.machine));
        for (name, workflow) in &observation.workflows {
            match workflow {
                Some(workflow) => self.workflows.insert(name.clone(), workflow.clone()),
                None => self.workflows.remove(name),
            };
        }
        observation.workflows.into_iter().map(|(name, _)| name).collect()
    }

    pub fn until(&mut self, what: &str, mut holds: impl FnMut(&Self) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(120);
        self.look();
        while !holds(self) {
            if self.wakes.recv_timeout(deadline.saturating_duration_since(Instant::now())).is_err() {
                let Self { not_ready, workflows, machine: Machine { volumes, allocations, .. }, .. } = self;
                panic!(
                    "gave up waiting for {what}:\n{not_ready:?}\n{workflows:?}\n{volumes:?}\n{allocations:?}"
                );
            }
            self.look();
        }
    }

    pub fn until_workflow(&mut self, name: &str, holds: impl Fn(&Workflow) -> bool) -> Workflow {
        self.until(name, |seen| seen.workflows.get(name).is_some_and(&holds));
        self.workflows[name].clone()
    }

    pub fn until_ready(&mut self, name: &str) -> Workflow {
        self.until_workflow(name, |workflow| workflow.status == Status::Ready)
    }

    pub fn try_to(&self, name: &str, action: Action) -> Result<Reply, Fault> {
        self.backend.apply(&Order::Workflow(name.into(), action))
    }

    /// Gives an order that must succeed, and looks once.
    pub fn act(&mut self, name: &str, action: Action) -> Reply {
        let reply = self.try_to(name, action).unwrap();
        self.look();
        reply
    }

    /// Directives are written without their `#DW`.
    pub fn create(&mut self, name: &str, directives: &[&str]) {
        self.act(name, Action::Create(proposal(self.owner, directives)));
    }

    /// The plainest layout: whatever is not per node goes in its CSI pool, or on the first node's rabbit.
    pub fn claim(&self, name: &str, nodes: &[&str]) -> Claim {
        let allotments = self.workflows[name].needs.iter().map(|need| {
            let mut counts = BTreeMap::new();
            for node in if need.spread == Spread::PerNode { nodes } else { &nodes[..1] } {
                let pool = need.pool().filter(|_| need.spread == Spread::Single).map(|pool| (*pool).into());
                *counts
                    .entry(
                        pool.unwrap_or_else(|| self.machine.topology.rabbit_for(node).unwrap().name.clone()),
                    )
                    .or_default() += 1;
            }
            let (label, exclusive) = (need.label.clone(), need.exclusive.clone());
            Allotment { directive: need.directive, label, bytes: need.bytes, counts, exclusive }
        });
        Claim { nodes: nodes.iter().map(|node| (*node).into()).collect(), allotments: allotments.collect() }
    }

    /// Takes a workflow on until `last` has been asked for, which may not be ready yet.
    pub fn enter(&mut self, name: &str, nodes: &[&str], last: State) {
        while self.workflows[name].state < last {
            let next = self.until_ready(name).state.next().unwrap();
            let action = if next == State::Setup {
                Action::SetUp(self.claim(name, nodes))
            } else {
                Action::Advance(next)
            };
            self.act(name, action);
            assert_eq!(self.workflows[name].state, next, "a look straight after an order must reflect it");
        }
    }

    /// Creates a workflow and takes it on until `last` is ready.
    pub fn run(&mut self, name: &str, directives: &[&str], nodes: &[&str], last: State) -> Workflow {
        self.create(name, directives);
        self.enter(name, nodes, last);
        self.until_ready(name)
    }

    /// Teardown from wherever it is, then deletion.
    pub fn finish(&mut self, name: &str) {
        self.act(name, Action::Advance(State::Teardown));
        self.until_ready(name);
        self.delete(name);
    }

    pub fn delete(&mut self, name: &str) {
        self.act(name, Action::Delete);
        assert!(self.workflows.get(name).is_none_or(|workflow| workflow.deleting));
        self.until("the workflow to go", |seen| !seen.workflows.contains_key(name));
    }
}
