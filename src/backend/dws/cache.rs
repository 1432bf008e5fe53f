//! Everything that is watched, and what has changed in it since the engine last looked.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::OnceCell;

use super::breakdown::Breakdown;
use super::copies::{Copies, Owed};
use super::leaks::Leaks;
use super::machine::{self, Storage, SystemConfiguration, SystemStatus};
use super::movement::DataMovement;
use super::objects::DEFAULT;
use super::servers::{Servers, usage};
use super::store::{Cached, Store};
use super::volume::Instance;
use super::workflow::DwsWorkflow;
use crate::backend::{NotReady, Observation, Opening};
use crate::directive::{Command, Location};
use crate::lifecycle::{State, Status, Trouble, Workflow};
use crate::model::{Abilities, Bytes, Machine, Need, Readers};

/// NNF cannot make a file system on less.
const SMALLEST_ALLOCATION: Bytes = Bytes::gib(4);

#[derive(Default)]
pub struct Cache {
    pub workflows: Store<DwsWorkflow>,
    pub breakdowns: Store<Breakdown>,
    pub data_movements: Store<DataMovement>,
    configuration: Store<SystemConfiguration>,
    status: Store<SystemStatus>,
    storages: Store<Storage>,
    instances: Store<Instance>,
    servers: Store<Servers>,
    /// By workflow name, with the workflow's uid.
    memories: HashMap<String, (Box<str>, Memory)>,
    namespace: String,
    /// As last observed.
    machine: Machine,
    /// The workflows that had a volume attached when the volumes were last worked out.
    consumers: BTreeSet<String>,
    leaks: Leaks,
}

/// What this process knows of a workflow from its own requests, and no watch shows.
#[derive(Default)]
pub struct Memory {
    /// The answer to a deletion may carry no version, so it cannot go through the store.
    pub is_deleted: bool,
    pub token: Arc<OnceCell<String>>,
}

/// A kind of object that the cache has a store for.
pub trait Stored: Cached {
    fn store(cache: &mut Cache) -> &mut Store<Self>;
}

macro_rules! stored {
    ($($kind:ty => $field:ident,)*) => {$(
        impl Stored for $kind {
            fn store(cache: &mut Cache) -> &mut Store<Self> {
                &mut cache.$field
            }
        }
    )*};
}

stored! {
    DwsWorkflow => workflows,
    Breakdown => breakdowns,
    DataMovement => data_movements,
    SystemConfiguration => configuration,
    SystemStatus => status,
    Storage => storages,
    Instance => instances,
    Servers => servers,
}

impl Cache {
    pub fn new(opening: &Opening) -> Self {
        let abilities = Abilities {
            containers: true,
            readers: Readers::TrustedOnLustre,
            copies_every_slice: true,
            smallest_allocation: SMALLEST_ALLOCATION,
            ..Abilities::default()
        };
        Self {
            namespace: opening.config.namespace.clone(),
            machine: Machine { abilities, ..Machine::default() },
            leaks: Leaks::kept_in(&opening.config.state_dir),
            ..Self::default()
        }
    }

    pub fn observe(&mut self, now: Instant) -> Result<Observation, NotReady> {
        if self.configuration.get(DEFAULT).is_none() {
            return Err(NotReady::Unavailable(format!("DWS's SystemConfiguration {DEFAULT}/{DEFAULT}")));
        }
        let mut names = self.workflows.take_changed();
        for name in &names {
            if self.memory(name).is_none() {
                self.memories.remove(name);
            }
        }
        let consumers_changed = names.iter().any(|name| self.consumers.contains(name));
        let storages = self.storages.take_changed();
        let mut children = self.breakdowns.take_changed();
        children.append(&mut self.data_movements.take_changed());
        if !storages.is_empty() {
            // Whether a copy is alive depends on its rabbit.
            let affected = self.data_movements.iter().filter(|(_, copy)| storages.contains(&copy.namespace));
            children.extend(affected.map(|(key, _)| key.to_owned()));
        }
        let parents = children.iter().filter_map(|key| Some(key.split_once('/')?.0));
        names.extend(parents.filter(|name| self.workflows.get(name).is_some()).map(str::to_owned));
        let workflows = names.iter().map(|name| (name.as_str().into(), self.workflow(name))).collect();
        let machine = std::mem::take(&mut self.machine);
        self.machine = self.refresh(machine, &storages, consumers_changed, now);
        Ok(Observation { machine: Some(self.machine.clone()), workflows })
    }

    /// When to observe again even if nothing changes.
    pub fn due(&self) -> Option<Instant> {
        self.leaks.due()
    }

    /// As last observed, which is what the engine placed its jobs on.
    pub fn machine(&self) -> Machine {
        self.machine.clone()
    }

    /// What a Workflow amounts to, with its breakdowns and data movements.
    pub fn workflow(&self, name: &str) -> Option<Workflow> {
        let workflow = self.workflows.get(name)?;
        let (state, breakdowns) = (workflow.state(), self.breakdowns_of(name, workflow));
        let needs: Result<Vec<Need>, Trouble> = breakdowns.iter().flat_map(|it| it.needs()).collect();
        let copies = self.copies(name, workflow);
        let status = match (state, workflow.reported(), &needs) {
            (State::Proposal, _, Err(trouble)) => Status::Failed(trouble.clone()),
            (State::Proposal, Status::Ready, _)
                if breakdowns.len() < workflow.status.directive_breakdowns.len() =>
            {
                Status::Working("DWS's breakdown of its directives".into())
            }
            (State::DataIn | State::DataOut, reported, _) => {
                copies.status(reported, &self.owed(name, workflow))
            }
            // NNF looks for the rabbit of each node that has unmounted, and stops at one that has none.
            (State::PostRun, Status::Working(_), _) if workflow.has_external_nodes => Status::Unconfirmed,
            (_, reported, _) => reported,
        };
        let mut variables = workflow.status.env.clone();
        let requires: BTreeSet<&str> =
            breakdowns.iter().flat_map(|it| &it.requires).map(|it| &**it).collect();
        if state > State::Proposal && !requires.is_empty() {
            variables.insert("DW_REQUIRES".into(), Vec::from_iter(requires).join(","));
        }
        Some(Workflow {
            state,
            status,
            owner: workflow.spec.user,
            directives: workflow.spec.directives.iter().map(ToString::to_string).collect(),
            needs: needs.unwrap_or_default(),
            variables,
            progress: copies.progress(|rabbit| self.storages.get(rabbit).is_some_and(Storage::is_offline)),
            deleting: workflow.deleting || self.is_deleted(name),
        })
    }

    /// In the order of the directives.
    pub fn breakdowns_of(&self, name: &str, workflow: &DwsWorkflow) -> Vec<&Breakdown> {
        let mut its: Vec<_> =
            self.breakdowns.under(name).filter(|it| it.workflow_uid == workflow.uid).collect();
        its.sort_by_key(|breakdown| breakdown.directive);
        its
    }

    pub fn copies<'a>(&'a self, name: &str, workflow: &'a DwsWorkflow) -> Copies<'a> {
        Copies::new(workflow, self.data_movements.under(name))
    }

    /// The movements that NNF must make in this state. It goes by the destination of a `copy_in` and
    /// the source of a `copy_out`: one movement for each slice of that volume, or one for Lustre.
    fn owed(&self, name: &str, workflow: &DwsWorkflow) -> Vec<Owed> {
        let mut owed = Vec::new();
        for (directive, copy) in workflow.directives() {
            let end = match (copy.command(), workflow.state()) {
                (Command::CopyIn { destination: end, .. }, State::DataIn)
                | (Command::CopyOut { source: end, .. }, State::DataOut) => end,
                _ => continue,
            };
            let volume = workflow.volumes().find_map(|(index, declared)| match (declared.command(), end) {
                (Command::JobDw { name: its, kind, .. }, Location::Job { volume, .. }) if its == volume => {
                    Some((format!("{name}-{index}"), *kind))
                }
                (Command::PersistentDw { name: its }, Location::Persistent { volume, .. })
                    if its == volume =>
                {
                    Some((volume.to_string(), self.instances.get(volume)?.kind))
                }
                _ => None,
            });
            let sliced = volume.filter(|(_, kind)| kind.is_sliced());
            // If the slices are not known, no movement matches what is owed, and the data stays.
            match sliced.and_then(|(servers, _)| self.servers_named(&servers)) {
                Some(servers) => {
                    let is_scratch = matches!(end, Location::Job { .. });
                    owed.extend(servers.slices().map(|slice| Owed {
                        directive,
                        is_lost: is_scratch && workflow.lost_slices.contains(&*slice),
                        slice: Some(slice),
                    }));
                }
                None => owed.push(Owed { directive, slice: None, is_lost: false }),
            }
        }
        owed
    }

    fn servers_named(&self, name: &str) -> Option<&Servers> {
        self.servers.get(&format!("{}/{name}", self.namespace))
    }

    fn memory(&self, name: &str) -> Option<&Memory> {
        let (uid, memory) = self.memories.get(name)?;
        (*uid == self.workflows.get(name)?.uid).then_some(memory)
    }

    /// Reads or changes what is remembered of a workflow, unless it has gone.
    pub fn remember<T>(
        &mut self,
        name: &str,
        workflow: &DwsWorkflow,
        with: impl FnOnce(&mut Memory) -> T,
    ) -> Option<T> {
        self.workflows.get(name).filter(|stored| stored.uid == workflow.uid)?;
        if self.memory(name).is_none() {
            self.memories.insert(name.to_owned(), (workflow.uid.clone(), Memory::default()));
        }
        self.workflows.touch(name);
        self.memories.get_mut(name).map(|(_, memory)| with(memory))
    }

    pub fn is_deleted(&self, name: &str) -> bool {
        self.memory(name).is_some_and(|memory| memory.is_deleted)
    }

    /// Works out again only the parts whose objects changed.
    fn refresh(
        &mut self,
        mut machine: Machine,
        storages: &BTreeSet<String>,
        consumers_changed: bool,
        now: Instant,
    ) -> Machine {
        let rewired = !self.configuration.take_changed().is_empty();
        let servers = self.servers.take_changed();
        let is_outdated = |name: &String| {
            let known = machine.topology.position(name).map(|at| &machine.topology.rabbits()[at]);
            known.is_some_and(|known| {
                *known != machine::rabbit(&known.name, &known.nodes, self.storages.get(name))
            })
        };
        if let Some(wiring) = self.configuration.get(DEFAULT)
            && (rewired || storages.iter().any(is_outdated))
        {
            renew(&mut machine.topology, wiring.topology(&self.storages));
        }
        if !self.status.take_changed().is_empty() {
            machine.absent = self.status.get(DEFAULT).map(|status| status.0.clone()).unwrap_or_default();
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
        for name in storages {
            self.leaks.read(name, self.storages.get(name).and_then(Storage::used), now);
        }
        if self.leaks.settle(now) || !servers.is_empty() {
            let held = self.servers.iter().flat_map(|(_, servers)| servers.allocations(&self.namespace));
            renew(&mut machine.allocations, held.chain(self.leaks.allocations()).collect());
        }
        machine
    }

    fn refresh_volumes(&mut self, machine: &mut Machine) {
        let is_ours = |name: &str| self.workflows.get(name).is_some();
        let volumes = self
            .instances
            .iter()
            .map(|(name, instance)| (name.into(), instance.volume(self.servers_named(name), is_ours)));
        renew(&mut machine.volumes, volumes.collect());
        self.consumers = self.instances.iter().flat_map(|(_, instance)| instance.consumers.clone()).collect();
    }
}

fn renew<T: PartialEq>(part: &mut Arc<T>, fresh: T) {
    if **part != fresh {
        *part = Arc::new(fresh);
    }
}
