//! Applies orders to the records, and keeps a worker running for each workflow that needs one.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::layout::{Layout, variables};
use super::lease::{self, Lease};
use super::mapping_file::MappingFile;
use super::record::{Outcome, WorkflowRecord};
use super::store::{Store, StoreError, Stored, Tables};
use super::{inspect, transitions};
use crate::backend::{Fault, Opening};
use crate::lifecycle::{Action, Reply, State};
use crate::model::WorkflowName;

/// How long an order waits for the worker that it killed. After that, the watcher starts the next.
const HANDOVER: Duration = Duration::from_millis(500);

/// Shared by the watcher's thread and the callers'.
pub struct Controller {
    pub opening: Opening,
    pub layout: Layout,
    pub mapping: Mutex<MappingFile>,
    /// Set until the observer has been woken to try again.
    pub observation_failed: AtomicBool,
    program: PathBuf,
    /// Two connections, so that a read never waits for a write. Each is opened when first needed.
    reader: Mutex<Option<Store>>,
    writer: Mutex<Option<Store>>,
}

impl Controller {
    pub fn new(opening: Opening, program: PathBuf) -> Self {
        Self {
            layout: Layout::new(&opening.config.state_dir),
            mapping: Mutex::new(MappingFile::new(opening.config.mapping.clone())),
            observation_failed: AtomicBool::default(),
            opening,
            program,
            reader: Mutex::default(),
            writer: Mutex::default(),
        }
    }

    pub fn act(&self, name: &WorkflowName, action: &Action) -> Result<Reply, Fault> {
        let found = match action {
            Action::Create(proposal) => {
                self.write(|tables| transitions::create(tables, &self.opening, name, proposal)).map(|()| true)
            }
            Action::SetUp(claim) => {
                let topology = locked(&self.mapping).topology();
                let topology = topology.map_err(|error| Fault::Transient(format!("waiting for {error}")))?;
                self.change(name, |tables, record| transitions::set_up(tables, record, claim, &topology))
            }
            Action::Advance(state) => {
                self.change(name, |tables, record| transitions::advance(tables, record, *state))
            }
            Action::Force(nodes) => self.change(name, |_, record| transitions::force(record, nodes)),
            Action::Retry => self.change(name, transitions::retry),
            Action::Delete => self.change(name, transitions::delete),
            Action::FindBlockers => {
                return Ok(Reply::Blockers(
                    self.read(|tables| inspect::blockers(tables, &self.layout, name))?,
                ));
            }
            Action::Collect => {
                let collect = |record: WorkflowRecord| {
                    inspect::records(&record, &variables(&self.opening.config, name, &record.directives))
                };
                return Ok(Reply::Records(
                    self.read(|tables| tables.workflow(name))?.map(collect).unwrap_or_default(),
                ));
            }
            Action::Token => {
                let found = self.read(|tables| tables.workflow(name))?;
                return found.map(|_| Reply::Token(None)).ok_or_else(|| Fault::no_workflow(name));
            }
        }?;
        if found || matches!(action, Action::Delete | Action::Advance(State::Teardown)) {
            Ok(Reply::Done)
        } else {
            Err(Fault::no_workflow(name))
        }
    }

    /// Edits a record, stops the worker that the edit overtakes, and starts the one that is needed.
    /// Says whether there was such a record.
    fn change(
        &self,
        name: &WorkflowName,
        edit: impl FnOnce(Tables<'_>, &mut WorkflowRecord) -> Result<(), Fault>,
    ) -> Result<bool, Fault> {
        let lease_path = self.layout.lease(name);
        let mut stopped = false;
        let changed = self.write(|tables| -> Result<_, Fault> {
            let Some(before) = tables.workflow(name)? else { return Ok(None) };
            let mut record = before.clone();
            edit(tables, &mut record)?;
            stopped = record != before && lease::stop(&lease_path);
            let lease = lease::claim(&self.layout, &mut record).map_err(StoreError::from)?;
            if record != before {
                lease::save_or_remove(tables, &self.layout, &record)?;
            }
            Ok(Some(lease))
        })?;
        match changed {
            None => return Ok(false),
            Some(Some(lease)) => self.start_worker(name, lease)?,
            Some(None) if stopped && lease::await_release(&lease_path, HANDOVER) => self.restart_worker(name),
            Some(None) => {}
        }
        Ok(true)
    }

    fn start_worker(&self, name: &WorkflowName, lease: Lease) -> Stored<()> {
        let Err(error) = lease.spawn_worker(&self.program, &self.layout, name) else { return Ok(()) };
        self.write(|tables| match tables.workflow(name)?.filter(WorkflowRecord::is_pending) {
            Some(record) if !lease::is_held(&self.layout.lease(name)) => tables
                .save_workflow(&WorkflowRecord { outcome: Outcome::Troubled(error.to_string()), ..record }),
            _ => Ok(()),
        })
    }

    /// Starts a worker for each workflow that has lost its own.
    pub fn restart_workers(&self) {
        let pending = self.read(|tables| tables.pending()).unwrap_or_default();
        let abandoned = pending.iter().filter(|name| !lease::is_held(&self.layout.lease(name)));
        abandoned.for_each(|name| self.restart_worker(name));
    }

    fn restart_worker(&self, name: &WorkflowName) {
        if let Err(fault) = self.change(name, |_, _| Ok(())) {
            tracing::warn!("cannot start a worker for {name} yet: {fault}");
        }
    }

    pub fn read<T>(&self, look: impl FnOnce(Tables<'_>) -> Stored<T>) -> Stored<T> {
        self.connected(&mut locked(&self.reader))?.read(look)
    }

    pub fn write<T, E: From<StoreError>>(
        &self,
        change: impl FnOnce(Tables<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        self.connected(&mut locked(&self.writer))?.write(change)
    }

    fn connected<'a>(&self, slot: &'a mut Option<Store>) -> Stored<&'a mut Store> {
        match slot {
            Some(store) => Ok(store),
            None => Ok(slot.insert(Store::open(&self.layout)?)),
        }
    }
}

/// A panic elsewhere leaves nothing half done here: a transaction rolls back as it unwinds.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
