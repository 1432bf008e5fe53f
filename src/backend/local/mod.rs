//! The back end that needs no rabbits: a small, strict DWS on this machine. See `docs/local.md`.
//!
//! An order changes a record in a database that any number of processes share. Whatever touches storage is
//! left to a detached worker, so that it survives its host and never waits on it.

mod copier;
mod copies;
mod layout;
mod lease;
mod quiesce;
mod record;
mod slices;
mod store;
mod survey;
mod transitions;
mod view;
mod watcher;
mod wiring;
mod worker;

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

pub use copier::copy_as_user;
pub use layout::{FIRST_NODE, variables};
pub use quiesce::quiesce;
pub use slices::backing;
pub use worker::work;

use self::layout::Layout;
use self::lease::Lease;
use self::record::{Outcome, WorkflowRecord};
use self::store::{Store, StoreError, Stored, Tables};
use self::view::View;
use self::watcher::Watcher;
use self::wiring::{Wired, Wiring};
use super::{Backend, Fault, NotReady, Observation, Opening, Order, Scope};
use crate::lifecycle::{Action, Reply, State};
use crate::model::{Abilities, WorkflowName};

/// How long an order waits for the worker that it killed. After that, the watcher starts the next.
const HANDOVER: Duration = Duration::from_millis(500);

pub struct Local {
    shared: Arc<Shared>,
    view: Mutex<View>,
    first_look: Once,
    watcher: io::Result<Watcher>,
}

impl Local {
    /// Workers are `$WARREN_COMMAND`, or else `warren` on `PATH`.
    pub fn open(opening: Opening) -> Self {
        let program = std::env::var_os("WARREN_COMMAND").unwrap_or_else(|| "warren".into());
        Self::open_with(opening, program.into())
    }

    /// With `program` as the `warren` command.
    pub fn open_with(opening: Opening, program: PathBuf) -> Self {
        let shared = Arc::new(Shared {
            layout: Layout::new(&opening.config.state_dir),
            wiring: Mutex::new(Wiring::new(opening.config.mapping.clone())),
            opening,
            program,
            reader: Mutex::default(),
            writer: Mutex::default(),
            blinded: AtomicBool::default(),
        });
        let watcher = Watcher::start(Arc::clone(&shared));
        Self { shared, view: Mutex::default(), first_look: Once::new(), watcher }
    }
}

impl Backend for Local {
    fn observe(&self) -> Result<Observation, NotReady> {
        let shared = &*self.shared;
        if let Err(error) = &self.watcher {
            return Err(NotReady::Unavailable(format!(
                "a restart, since the local back end got no thread: {error}"
            )));
        }
        // A Slurm hook may be gone before the watcher's first round.
        self.first_look.call_once(|| shared.revive_all());
        let wired = shared.wired().transpose().map_err(NotReady::Unavailable)?;
        shared.read(|tables| locked(&self.view).catch_up(tables, &shared.opening, wired)).map_err(|error| {
            shared.blinded.store(true, Relaxed);
            NotReady::Unavailable(format!("the local back end's state ({error})"))
        })
    }

    fn apply(&self, order: &Order) -> Result<Reply, Fault> {
        let shared = &*self.shared;
        match order {
            Order::Workflow(name, action) => return shared.act(name, action),
            Order::Disable(rabbit, reason) => {
                shared.write(|tables| tables.set_disabled(rabbit, reason.as_deref()))?
            }
            Order::MarkAbsent(nodes) => {
                shared.write(|tables| {
                    nodes.iter().try_for_each(|(node, absent)| tables.set_absent(node, *absent))
                })?;
            }
        }
        Ok(Reply::Done)
    }
}

/// What the watcher's thread shares with the callers'.
struct Shared {
    opening: Opening,
    layout: Layout,
    program: PathBuf,
    wiring: Mutex<Wiring>,
    /// Two connections, so that a look never waits for a change. Each is opened when first needed.
    reader: Mutex<Option<Store>>,
    writer: Mutex<Option<Store>>,
    /// Set while the observer is owed a wake-up because its last look failed.
    blinded: AtomicBool,
}

impl Shared {
    fn act(&self, name: &WorkflowName, action: &Action) -> Result<Reply, Fault> {
        let found = match action {
            Action::Create(proposal) => {
                self.write(|tables| transitions::create(tables, &self.opening, name, proposal))?;
                true
            }
            Action::SetUp(claim) => {
                let wired = locked(&self.wiring).current();
                let wired = wired.map_err(|missing| Fault::Transient(format!("waiting for {missing}")))?;
                self.change(name, |tables, record| transitions::set_up(tables, record, claim, &wired))?
            }
            Action::Advance(state) => {
                self.change(name, |tables, record| transitions::advance(tables, record, *state))?
            }
            Action::Force(nodes) => self.change(name, |_, record| transitions::force(record, nodes))?,
            Action::Retry => self.change(name, transitions::retry)?,
            Action::Delete => self.change(name, transitions::delete)?,
            Action::FindBlockers => {
                let survey = |tables: Tables<'_>| match tables.workflow(name)? {
                    Some(record) => survey::blockers(tables, &self.layout, &record),
                    None => Ok(Default::default()),
                };
                return Ok(Reply::Blockers(self.read(survey)?));
            }
            Action::Collect => {
                let config = &self.opening.config;
                let collect = |record: WorkflowRecord| {
                    survey::records(&record, &variables(config, name, &record.directives))
                };
                return Ok(Reply::Records(
                    self.read(|tables| tables.workflow(name))?.map(collect).unwrap_or_default(),
                ));
            }
            Action::Token => {
                let found = self.read(|tables| tables.workflow(name))?;
                return found.map(|_| Reply::Token(None)).ok_or_else(|| Fault::no_workflow(name));
            }
        };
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
                lease::settle(tables, &self.layout, &record)?;
            }
            Ok(Some(lease))
        })?;
        match changed {
            None => return Ok(false),
            Some(Some(lease)) => self.launch(name, lease)?,
            Some(None) if stopped && lease::await_release(&lease_path, HANDOVER) => self.revive(name),
            Some(None) => {}
        }
        Ok(true)
    }

    fn launch(&self, name: &WorkflowName, lease: Lease) -> Stored<()> {
        let Err(error) = lease.hand_over(&self.program, &self.layout, name) else { return Ok(()) };
        self.write(|tables| match tables.workflow(name)?.filter(WorkflowRecord::is_pending) {
            Some(record) if !lease::is_held(&self.layout.lease(name)) => tables
                .save_workflow(&WorkflowRecord { outcome: Outcome::Troubled(error.to_string()), ..record }),
            _ => Ok(()),
        })
    }

    /// Starts a worker for each workflow in scope that has lost its own.
    fn revive_all(&self) {
        let only = followed(&self.opening.scope);
        let pending = self.read(|tables| tables.pending()).unwrap_or_default();
        let in_scope = pending.iter().filter(|name| only.is_none_or(|only| only == *name));
        in_scope.filter(|name| !lease::is_held(&self.layout.lease(name))).for_each(|name| self.revive(name));
    }

    fn revive(&self, name: &WorkflowName) {
        if let Err(fault) = self.change(name, |_, _| Ok(())) {
            tracing::warn!("cannot start a worker for {name} yet: {fault}");
        }
    }

    /// `None` if the machine is out of scope.
    fn wired(&self) -> Option<Wired> {
        (!matches!(self.opening.scope, Scope::Workflow(_))).then(|| locked(&self.wiring).current())
    }

    fn read<T>(&self, look: impl FnOnce(Tables<'_>) -> Stored<T>) -> Stored<T> {
        self.connected(&mut locked(&self.reader))?.read(look)
    }

    fn write<T, E: From<StoreError>>(&self, change: impl FnOnce(Tables<'_>) -> Result<T, E>) -> Result<T, E> {
        self.connected(&mut locked(&self.writer))?.write(change)
    }

    fn connected<'a>(&self, slot: &'a mut Option<Store>) -> Stored<&'a mut Store> {
        match slot {
            Some(store) => Ok(store),
            None => Ok(slot.insert(Store::open(&self.layout)?)),
        }
    }
}

fn abilities() -> Abilities {
    let user = rustix::process::geteuid();
    Abilities { only_user: (!user.is_root()).then(|| user.as_raw()), ..Abilities::default() }
}

/// The one workflow in scope, unless they all are.
fn followed(scope: &Scope) -> Option<&WorkflowName> {
    match scope {
        Scope::Everything => None,
        Scope::WorkflowAndMachine(name) | Scope::Workflow(name) => Some(name),
    }
}

/// A panic elsewhere leaves nothing half done here: a transaction rolls back as it unwinds.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
