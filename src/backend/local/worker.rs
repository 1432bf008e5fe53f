//! The detached process that takes one workflow through one state.
//!
//! It may be killed at any moment, by an order that overtakes it or by anything else, and another then does
//! the state again from its beginning.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use backon::{BackoffBuilder, ExponentialBuilder};

use super::layout::{FIRST_NODE, Layout, make_gate};
use super::lease::{self, Lease};
use super::record::{Outcome, Use, VolumeRecord, WorkflowRecord};
use super::slices::{self, Locked, Slices};
use super::store::{Store, Stored, Tables};
use super::{copier, copies};
use crate::directive::Command;
use crate::lifecycle::State;
use crate::model::{VolumeState, hostlist};
use crate::sys::context::{Context, done_if};
use crate::sys::daemon;

/// Slices are made side by side even on a small machine, since most of that time is spent waiting.
const THREADS: usize = 8;

/// Why a state is not ready.
#[derive(Debug)]
pub struct Setback {
    pub directive: Option<usize>,
    pub cause: io::Error,
}

impl<E: Into<io::Error>> From<E> for Setback {
    fn from(cause: E) -> Self {
        Self { directive: None, cause: cause.into() }
    }
}

pub fn blame(directive: usize) -> impl Fn(io::Error) -> Setback {
    move |cause| Setback { directive: Some(directive), cause }
}

/// The body of `warren work state`.
pub fn work(state_dir: &Path, workflow: &str) -> io::Result<()> {
    daemon::detach()?;
    let lease = Lease::inherited()?;
    let layout = Layout::canonical(state_dir)?;
    let mut store = Store::open_unsynced(&layout)?;
    let record = store.write(|tables| -> Stored<_> {
        let void = lease.is_void()?;
        let record = tables.workflow(workflow)?.filter(|record| record.is_pending() && !void);
        if record.is_some() { lease.sign() } else { lease.give_up() }?;
        Ok(record)
    })?;
    let Some(record) = record else { return Ok(()) };
    let pool = rayon::ThreadPoolBuilder::new().num_threads(record.seats.len().clamp(1, THREADS));
    pool.use_current_thread().build_global().map_err(io::Error::other)?;
    Ok(Worker { layout, store, lease, record }.persevere()?)
}

struct Worker {
    layout: Layout,
    store: Store,
    lease: Lease,
    record: WorkflowRecord,
}

impl Worker {
    fn persevere(mut self) -> Stored<()> {
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(10))
            .with_max_delay(Duration::from_millis(500))
            .without_max_times();
        // Whatever troubled the last worker is not yet this one's trouble.
        if matches!(self.record.outcome, Outcome::Troubled(_)) {
            self.report(|record| record.outcome = Outcome::Working(String::new()))?;
        }
        for pause in pauses.build() {
            let failure = self.attempt().err();
            // A child that was killed counts as the death of its worker, which bounds the restarts.
            let killed =
                failure.as_ref().is_some_and(|failure| failure.cause.kind() == ErrorKind::Interrupted);
            let outcome = match failure {
                None => Outcome::Ready,
                Some(Setback { cause, .. }) if cause.kind() == ErrorKind::ResourceBusy => {
                    Outcome::Working(cause.to_string())
                }
                // Giving up on a clean-up would only leak what is left.
                Some(Setback { cause, .. }) if killed || self.record.is_ending() => {
                    Outcome::Troubled(cause.to_string())
                }
                Some(Setback { directive, cause }) => {
                    Outcome::Failed { directive, message: cause.to_string() }
                }
            };
            if !self.report(|record| record.outcome = outcome)? || killed {
                break;
            }
            thread::sleep(pause);
        }
        Ok(())
    }

    /// Records a change, unless an order has overtaken this worker. Says whether there is more to do.
    fn report(&mut self, change: impl FnOnce(&mut WorkflowRecord)) -> Stored<bool> {
        let Self { layout, store, lease, record } = self;
        store.write(|tables| {
            let stored = tables.workflow(&record.name)?;
            if lease.is_void()? || stored.as_ref() != Some(record) {
                lease.give_up()?;
                return Ok(false);
            }
            change(record);
            if record.outcome == Outcome::Ready && record.state == State::Setup && !record.deleting {
                activate(tables, &record.name)?;
            }
            if stored.as_ref() != Some(record) {
                lease::settle(tables, layout, record)?;
            }
            if !record.is_pending() {
                lease.give_up()?;
            }
            Ok(record.is_pending())
        })
    }

    fn attempt(&mut self) -> Result<(), Setback> {
        let uses = self.store.read(|tables| tables.uses(&self.record.name))?;
        match self.record.state {
            _ if self.record.deleting => self.give_back(&uses),
            State::Proposal => Ok(()),
            State::Setup => self.make_volumes(&uses),
            State::DataIn | State::DataOut => self.copy(&uses),
            State::PreRun => uses.iter().try_for_each(|used| self.mount(used).map_err(blame(used.directive))),
            State::PostRun => self.unmount(&uses),
            State::Teardown => self.give_back(&uses),
        }
    }

    fn lock<'a>(&self, volume: &'a VolumeRecord) -> io::Result<Locked<'a>> {
        Slices::of(&self.layout, volume).lock()
    }

    fn make_volumes(&mut self, uses: &[Use]) -> Result<(), Setback> {
        let creates = |command: &Command| matches!(command, Command::CreatePersistent { .. });
        for volume in self.store.read(|tables| tables.volumes_of(&self.record.name))? {
            let directive = uses.iter().find(|used| used.volume.id == volume.id).map(|used| used.directive);
            let directive =
                directive.or_else(|| self.record.commands().position(|(_, command)| creates(command)));
            let made = self.lock(&volume).and_then(|locked| locked.make(&volume.slices()));
            made.map_err(|cause| Setback { directive, cause })?;
        }
        Ok(())
    }

    fn mount(&self, Use { directive, volume }: &Use) -> io::Result<()> {
        let WorkflowRecord { name, owner, seats, .. } = &self.record;
        let views = self.layout.views(name, *directive);
        make_gate(&self.layout.job(name), owner.uid)?;
        make_gate(&views, owner.uid)?;
        let seated = || seats.iter().filter_map(|seat| Some((&seat.node, volume.slice_for(seat)?)));
        let slices = Vec::from_iter(seated().map(|(_, slice)| slice).collect::<BTreeSet<_>>());
        let locked = self.lock(volume)?;
        if self.record.forced && volume.name.is_none() {
            locked.make(&slices)?;
        }
        locked.stage(&slices)?;
        seated().try_for_each(|(node, slice)| locked.show(&slice, &views.join(&**node)))?;
        let Some(first) = seats.first() else { return Ok(()) };
        done_if(ErrorKind::AlreadyExists, symlink(&*first.node, views.join(FIRST_NODE)))
            .cannot("link in", &views)
    }

    /// Frees every node that can be freed before it complains of those that cannot.
    fn unmount(&mut self, uses: &[Use]) -> Result<(), Setback> {
        let absent = self.store.read(|tables| tables.absent())?;
        let directories: Vec<_> =
            uses.iter().map(|used| self.layout.views(&self.record.name, used.directive)).collect();
        let (mut busy, mut failure) = (BTreeSet::new(), Ok(()));
        for views in directories.iter().filter(|views| views.exists()) {
            for entry in fs::read_dir(views).cannot("list", views)? {
                let view = entry?.path();
                let node = view.file_name().unwrap_or_default().to_string_lossy().into_owned();
                match slices::hide(&view, absent.contains(&*node)) {
                    Err(error) if error.kind() == ErrorKind::ResourceBusy => drop(busy.insert(node)),
                    hidden => failure = failure.and(hidden),
                }
            }
        }
        failure?;
        if !busy.is_empty() {
            let reason =
                format!("{} to unmount: the job's storage is still in use there", hostlist::encode(busy));
            return Err(io::Error::new(ErrorKind::ResourceBusy, reason).into());
        }
        directories.iter().try_for_each(|views| slices::remove_entry(views))?;
        Ok(slices::remove_entry(&self.layout.job(&self.record.name))?)
    }

    fn copy(&mut self, uses: &[Use]) -> Result<(), Setback> {
        let orders = copies::prepare(&self.layout, &self.record, uses)?;
        copier::supervise(&orders, |progress| Ok(self.report(|record| record.progress = Some(progress))?))
    }

    fn give_back(&mut self, uses: &[Use]) -> Result<(), Setback> {
        self.unmount(uses)?;
        let name = self.record.name.clone();
        for Use { volume, .. } in uses {
            // The lock spans the look and the leaving, so that of two who leave together one is the last.
            let locked = self.lock(volume)?;
            if self.store.read(|tables| tables.other_user(&volume.id, &name))?.is_none() {
                locked.unstage()?;
            }
            self.store.write(|tables| tables.end_use(&name, &volume.id))?;
        }
        for volume in self.store.read(|tables| tables.volumes_of(&name))? {
            if let Some(user) = self.store.read(|tables| tables.other_user(&volume.id, &name))? {
                let reason =
                    format!("{user} to finish with {}", volume.name.as_deref().unwrap_or("the volume"));
                return Err(io::Error::new(ErrorKind::ResourceBusy, reason).into());
            }
            self.lock(&volume)?.remove()?;
            self.store.write(|tables| tables.remove_volume(&volume.id))?;
        }
        Ok(())
    }
}

/// Opens a newly made persistent volume to its users.
fn activate(tables: Tables<'_>, workflow: &str) -> Stored<()> {
    let mut made = tables.volumes_of(workflow)?.into_iter().filter(|volume| volume.name.is_some());
    made.try_for_each(|volume| tables.save_volume(&VolumeRecord { state: VolumeState::Active, ..volume }))
}
