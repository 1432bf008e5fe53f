//! Everything that is watched, and what has changed in it since the engine last looked.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use super::breakdown::Breakdown;
use super::leaks::Leaks;
use super::machine::{self, Absences, Storage, Wiring};
use super::movement::DataMovement;
use super::objects::DEFAULT;
use super::servers::{Servers, usage};
use super::store::Store;
use super::volume::{Instance, Peer};
use super::workflow::DwsWorkflow;
use crate::backend::{NotReady, Observation, Opening, Scope};
use crate::lifecycle::Workflow;
use crate::model::{Abilities, Bytes, Machine};

/// NNF cannot make a file system on less.
const SMALLEST_ALLOCATION: Bytes = Bytes::gib(4);

#[derive(Default)]
pub struct Cache {
    pub workflows: Store<DwsWorkflow>,
    pub breakdowns: Store<Breakdown>,
    pub data_movements: Store<DataMovement>,
    pub wiring: Store<Wiring>,
    pub absences: Store<Absences>,
    pub storages: Store<Storage>,
    pub instances: Store<Instance>,
    pub servers: Store<Servers>,
    pub peers: Store<Peer>,
    /// The uid of each workflow that we have deleted, until the watch reports it gone.
    doomed: HashMap<String, Box<str>>,
    namespace: String,
    /// As last observed. `None` if it is out of scope.
    machine: Option<Machine>,
    /// The workflows that had a volume attached when the volumes were last worked out.
    consumers: BTreeSet<String>,
    leaks: Leaks,
}

impl Cache {
    pub fn new(opening: &Opening) -> Self {
        let abilities = Abilities {
            containers: true,
            only_user: None,
            smallest_allocation: SMALLEST_ALLOCATION,
            shared_with_other_tools: true,
        };
        let sees_machine = !matches!(opening.scope, Scope::Workflow(_));
        Self {
            namespace: opening.config.namespace.clone(),
            machine: sees_machine.then(|| Machine { abilities, ..Machine::default() }),
            leaks: Leaks::kept_in(&opening.config.state_dir),
            ..Self::default()
        }
    }

    pub fn observe(&mut self, now: Instant) -> Result<Observation, NotReady> {
        if self.machine.is_some() && self.wiring.get(DEFAULT).is_none() {
            return Err(NotReady::Unavailable(format!("DWS's SystemConfiguration {DEFAULT}/{DEFAULT}")));
        }
        let mut names = self.workflows.take_changed();
        for name in &names {
            if !self.is_doomed(name) {
                self.doomed.remove(name);
            }
        }
        let peers = self.peers.take_changed();
        let consumers_changed = names.iter().chain(&peers).any(|name| self.consumers.contains(name));
        let children = self.breakdowns.take_changed().into_iter().chain(self.data_movements.take_changed());
        let parents = children.filter_map(|key| Some(key.split_once('/')?.0.to_owned()));
        names.extend(parents.filter(|name| self.workflows.get(name).is_some()));
        let workflows = names.iter().map(|name| (name.as_str().into(), self.workflow(name))).collect();
        self.machine = self.machine.take().map(|machine| self.refresh(machine, consumers_changed, now));
        Ok(Observation { machine: self.machine.clone(), workflows })
    }

    /// When to observe again even if nothing changes.
    pub fn due(&self) -> Option<Instant> {
        self.leaks.due()
    }

    pub fn workflow(&self, name: &str) -> Option<Workflow> {
        let seen =
            self.workflows.get(name)?.view(self.breakdowns.under(name), self.data_movements.under(name));
        Some(Workflow { deleting: seen.deleting || self.is_doomed(name), ..seen })
    }

    /// The answer to a deletion may carry no version, so it cannot go through the store.
    pub fn doom(&mut self, name: &str, uid: &str) -> bool {
        let is_stored = self.workflows.get(name).is_some_and(|workflow| *workflow.uid == *uid);
        if is_stored {
            self.doomed.insert(name.to_owned(), uid.into());
            self.workflows.touch(name);
        }
        is_stored
    }

    pub fn is_doomed(&self, name: &str) -> bool {
        self.doomed
            .get(name)
            .zip(self.workflows.get(name))
            .is_some_and(|(uid, workflow)| *uid == workflow.uid)
    }

    /// Works out again only the parts whose objects changed.
    fn refresh(&mut self, mut machine: Machine, consumers_changed: bool, now: Instant) -> Machine {
        let rewired = !self.wiring.take_changed().is_empty();
        let storages = self.storages.take_changed();
        let servers = self.servers.take_changed();
        if let Some(wiring) = self.wiring.get(DEFAULT) {
            let is_outdated = |name: &String| {
                let known = machine.topology.position(name).map(|at| &machine.topology.rabbits()[at]);
                known.is_some_and(|known| {
                    *known != machine::rabbit(&known.name, &known.nodes, self.storages.get(name))
                })
            };
            if rewired || storages.iter().any(is_outdated) {
                renew(&mut machine.topology, wiring.topology(&self.storages));
            }
        }
        if !self.absences.take_changed().is_empty() {
            machine.absent =
                self.absences.get(DEFAULT).map(|absences| absences.0.clone()).unwrap_or_default();
        }
        let is_a_volumes = |key: &String| {
            let name = key.strip_prefix(&self.namespace).and_then(|rest| rest.strip_prefix('/'));
            name.is_some_and(|name| self.instances.get(name).is_some())
        };
        let layouts_changed = servers.iter().any(is_a_volumes);
        if !self.instances.take_changed().is_empty() || layouts_changed || consumers_changed {
            self.refresh_volumes(&mut machine);
        }
        if !servers.is_empty() {
            self.leaks.account(usage(&self.servers), now);
        }
        for name in &storages {
            self.leaks.read(name, self.storages.get(name).and_then(Storage::used), now);
        }
        if self.leaks.settle(now) || !servers.is_empty() {
            let held = self.servers.iter().flat_map(|(_, servers)| servers.allocations(&self.namespace));
            renew(&mut machine.allocations, held.chain(self.leaks.allocations()).collect());
        }
        machine
    }

    fn refresh_volumes(&mut self, machine: &mut Machine) {
        let is_ours = |name: &str| self.workflows.get(name).is_some() || self.peers.get(name).is_some();
        let volumes = self.instances.iter().map(|(name, instance)| {
            let servers = self.servers.get(&format!("{}/{name}", self.namespace));
            (name.into(), instance.volume(servers, is_ours))
        });
        renew(&mut machine.volumes, volumes.collect());
        self.consumers = self.instances.iter().flat_map(|(_, instance)| instance.consumers.clone()).collect();
    }
}

fn renew<T: PartialEq>(part: &mut Arc<T>, fresh: T) {
    if **part != fresh {
        *part = Arc::new(fresh);
    }
}
