//! Keeps a worker running for each workflow that needs one.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::inspect;
use super::layout::Layout;
use super::lease::{self, Lease};
use super::mapping_file::MappingFile;
use super::views::Views;
use crate::backend::records::{
    Outcome, Records, Storage, StoreError, Stored, Tables, VolumeRecord, WorkflowRecord, locked, variables,
};
use crate::backend::{Fault, NotReady, Opening};
use crate::lifecycle::{Blockers, Variables};
use crate::model::{Abilities, NodeName, RabbitName, Readers, Topology, WorkflowName};
use crate::sys::credentials::is_privileged;

/// How long an order waits for the worker that it killed. After that, the watcher starts the next.
const HANDOVER: Duration = Duration::from_millis(500);

/// Shared by the watcher's thread and the callers'.
pub struct Controller {
    opening: Opening,
    pub layout: Layout,
    mapping: Mutex<MappingFile>,
    /// Set until the observer has been woken to try again.
    pub observation_failed: AtomicBool,
    program: PathBuf,
    records: Records,
}

impl Storage for Controller {
    fn opening(&self) -> &Opening {
        &self.opening
    }

    fn records(&self) -> &Records {
        &self.records
    }

    fn topology(&self) -> Result<Arc<Topology>, NotReady> {
        locked(&self.mapping).topology().map_err(|error| NotReady::Unavailable(error.to_string()))
    }

    fn abilities(&self) -> Abilities {
        let only_user = (!is_privileged()).then(|| rustix::process::geteuid().as_raw());
        Abilities {
            only_user,
            readers: if only_user.is_some() { Readers::Trusted } else { Readers::Enforced },
            paths_differ: matches!(self.layout.views, Views::ByJob(_)),
            ..Abilities::default()
        }
    }

    fn variables(&self, record: &WorkflowRecord) -> Variables {
        let view = |directive| self.layout.views.variable(&record.name, directive);
        variables(&record.namespace, &record.name, &record.directives, view)
    }

    fn blockers(&self, tables: Tables<'_>, record: &WorkflowRecord) -> Stored<Blockers> {
        inspect::blockers(tables, &self.layout, record)
    }

    fn client(&self, _: &VolumeRecord) -> Option<NodeName> {
        Some("here".into())
    }

    fn give_up(&self, _: &RabbitName) -> Result<(), Fault> {
        Err(Fault::cannot_give_up())
    }

    /// Stops the worker that the edit overtakes, and starts the one that is needed.
    fn change(
        &self,
        name: &WorkflowName,
        edit: impl FnOnce(Tables<'_>, &mut WorkflowRecord) -> Result<(), Fault>,
    ) -> Result<bool, Fault> {
        let lease_path = self.layout.lease(name);
        let mut stopped = false;
        let changed = self.records.write(|tables| -> Result<_, Fault> {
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
}

impl Controller {
    pub fn new(opening: Opening, program: PathBuf) -> Self {
        let layout = Layout::new(&opening.config.state_dir);
        Self {
            layout: layout.clone(),
            mapping: Mutex::new(MappingFile::new(opening.config.mapping.clone())),
            observation_failed: AtomicBool::default(),
            opening,
            program,
            records: Records::new(move || layout.open_store()),
        }
    }

    /// What the watcher does: it wakes the observer for each change, and replaces dead workers.
    pub fn watch(self: Arc<Self>) -> impl FnMut(bool) {
        let mut announced = None;
        move |is_poll| {
            if is_poll {
                self.restart_workers();
            }
            let current =
                (self.records.read(|tables| tables.revisions()).ok(), locked(&self.mapping).refresh());
            let recovered = current.0.is_some() && self.observation_failed.swap(false, Relaxed);
            if announced.replace(current) != Some(current) || recovered {
                (self.opening.wake)();
            }
        }
    }

    fn start_worker(&self, name: &WorkflowName, lease: Lease) -> Stored<()> {
        let Err(error) = lease.spawn_worker(&self.program, &self.layout, name) else { return Ok(()) };
        self.records.write(|tables| match tables.workflow(name)?.filter(WorkflowRecord::is_pending) {
            Some(record) if !lease::is_held(&self.layout.lease(name)) => tables
                .save_workflow(&WorkflowRecord { outcome: Outcome::Troubled(error.to_string()), ..record }),
            _ => Ok(()),
        })
    }

    /// Starts a worker for each workflow that has lost its own.
    fn restart_workers(&self) {
        let pending = self.records.read(|tables| tables.pending()).unwrap_or_default();
        let abandoned = pending.iter().filter(|name| !lease::is_held(&self.layout.lease(name)));
        abandoned.for_each(|name| self.restart_worker(name));
    }

    fn restart_worker(&self, name: &WorkflowName) {
        if let Err(fault) = self.change(name, |_, _| Ok(())) {
            tracing::warn!("cannot start a worker for {name} yet: {fault}");
        }
    }
}
