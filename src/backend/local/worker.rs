//! The detached process that takes one workflow through one state.
//!
//! It may be killed at any moment, by an order that overtakes it or by anything else, and another then does
//! the state again from its beginning.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::thread;
use std::time::Duration;

use backon::{BackoffBuilder, BlockingRetryable, ExponentialBackoff, ExponentialBuilder};

use super::layout::Layout;
use super::lease::{self, Lease};
use crate::backend::records::{
    Outcome, Store, Stored, Use, VolumeRecord, WorkflowRecord, note_usage, transitions,
};
use crate::lifecycle::{Listing, State};
use crate::model::hostlist;
use crate::slice::{self, Locked, Staged, StateError, in_directive};
use crate::sys::daemon;

/// Slices are made side by side even on a small machine, since most of that time is spent waiting.
const THREADS: usize = 8;

/// The body of `warren work state`.
pub fn work(state_dir: &Path, workflow: &str) -> io::Result<()> {
    daemon::detach()?;
    let lease = Lease::inherited()?;
    let layout = Layout::canonical(state_dir)?;
    let mut store = layout.open_store()?.unsynced()?;
    let record = store.write(|tables| -> Stored<_> {
        let unlinked = lease.is_unlinked()?;
        let record = tables.workflow(workflow)?.filter(|record| record.is_pending() && !unlinked);
        if record.is_some() { lease.write_pid() } else { lease.release() }?;
        Ok(record)
    })?;
    let Some(record) = record else { return Ok(()) };
    let pool = rayon::ThreadPoolBuilder::new().num_threads(record.nodes.len().clamp(1, THREADS));
    pool.use_current_thread().build_global().map_err(io::Error::other)?;
    Ok(Worker { layout, store, lease, record }.run()?)
}

struct Worker {
    layout: Layout,
    store: Store,
    lease: Lease,
    record: WorkflowRecord,
}

impl Worker {
    fn run(mut self) -> Stored<()> {
        // The last worker's error may not recur.
        if matches!(self.record.outcome, Outcome::Troubled(_)) {
            self.report(|record| record.outcome = Outcome::Working(String::new()))?;
        }
        for pause in pauses() {
            let failure = self.attempt().err();
            // A child that was killed counts as the death of its worker, which bounds the restarts.
            let killed =
                failure.as_ref().is_some_and(|failure| failure.cause.kind() == ErrorKind::Interrupted);
            let outcome = match failure {
                None => Outcome::Ready,
                Some(StateError { cause, .. }) if cause.kind() == ErrorKind::ResourceBusy => {
                    Outcome::Working(cause.to_string())
                }
                // Giving up on a clean-up would only leak what is left.
                Some(StateError { cause, .. }) if killed || self.record.is_ending() => {
                    Outcome::Troubled(cause.to_string())
                }
                Some(StateError { directive, cause }) => {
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
            if lease.is_unlinked()? || stored.as_ref() != Some(record) {
                lease.release()?;
                return Ok(false);
            }
            change(record);
            if record.outcome == Outcome::Ready && record.state == State::Setup && !record.deleting {
                transitions::activate(tables, &record.name)?;
            }
            if stored.as_ref() != Some(record) {
                lease::save_or_remove(tables, layout, record)?;
            }
            if !record.is_pending() {
                lease.release()?;
            }
            Ok(record.is_pending())
        })
    }

    fn attempt(&mut self) -> Result<(), StateError> {
        let uses = self.store.read(|tables| tables.uses(&self.record.name))?;
        match self.record.state {
            _ if self.record.deleting => self.clean_up(&uses),
            State::Proposal => Ok(()),
            State::Setup => self.make_volumes(&uses),
            State::DataIn | State::DataOut => self.copy(&uses),
            State::PreRun => {
                uses.iter().try_for_each(|used| self.mount(used).map_err(in_directive(used.directive)))
            }
            State::PostRun => self.finish_run(&uses),
            State::Teardown => self.clean_up(&uses),
        }
    }

    fn lock(&self, volume: &VolumeRecord) -> io::Result<Locked> {
        self.layout.slices(volume).lock()
    }

    fn make_volumes(&mut self, uses: &[Use]) -> Result<(), StateError> {
        for volume in self.store.read(|tables| tables.volumes_of(&self.record.name))? {
            let made = self.lock(&volume).and_then(|locked| locked.make());
            made.map_err(|cause| StateError { directive: self.record.maker_of(&volume, uses), cause })?;
        }
        Ok(())
    }

    /// Stages the slices that the job's nodes see.
    fn stage(&self, volume: &VolumeRecord) -> io::Result<Locked> {
        // The slices of nodes that the job has gone on without may never have been made.
        let is_partial = self.record.forced && volume.name.is_none();
        let seen: BTreeSet<_> = self.record.nodes.iter().filter_map(|node| volume.slice_for(node)).collect();
        let locked = self.layout.some_slices(volume, seen.into_iter().collect()).lock()?;
        if is_partial {
            locked.make()?;
        }
        locked.stage().map(|()| locked)
    }

    fn mount(&self, Use { directive, volume }: &Use) -> io::Result<()> {
        let (WorkflowRecord { name, owner, nodes, .. }, views) = (&self.record, &self.layout.views);
        let locked = self.stage(volume)?;
        for (node, slice) in nodes.iter().filter_map(|node| Some((&node.name, volume.slice_for(node)?))) {
            locked.publish(
                &slice,
                &views.prepare(name, *directive, node, owner.uid)?,
                *owner,
                self.record.only_reads(*directive),
            )?;
        }
        nodes.first().map_or(Ok(()), |first| views.link_first(name, *directive, &first.name))
    }

    /// Frees every node that can be freed before it reports those that cannot.
    fn unmount(&mut self) -> Result<(), StateError> {
        let absent = self.store.read(|tables| tables.absent())?;
        let (mut busy, mut failure) = (BTreeSet::new(), Ok(()));
        for (node, view) in self.layout.views.existing(&self.record.name)? {
            match slice::unpublish(&view, absent.contains(&*node)) {
                Err(error) if error.kind() == ErrorKind::ResourceBusy => drop(busy.insert(node)),
                unpublished => failure = failure.and(unpublished),
            }
        }
        failure?;
        if !busy.is_empty() {
            let reason =
                format!("{} to unmount: the job's storage is still in use there", hostlist::encode(busy));
            return Err(io::Error::new(ErrorKind::ResourceBusy, reason).into());
        }
        Ok(self.layout.views.remove(&self.record.name)?)
    }

    fn copy(&mut self, uses: &[Use]) -> Result<(), StateError> {
        let stage = |directive| {
            let used = uses.iter().find(|used| used.directive == directive).ok_or(ErrorKind::NotFound)?;
            Ok(self.stage(&used.volume)?.staged())
        };
        let request =
            self.record.copies().prepare(self.record.owner, self.record.global_roots.as_deref(), stage)?;
        // A copy-out flushes what it writes, and so would be the only one to hear of an error.
        let staged = self.open_staged(if self.record.state == State::DataOut { uses } else { &[] });
        let copied =
            slice::supervise(
                &request,
                |progress| Ok(self.report(|record| record.progress = Some(progress))?),
            );
        self.flush(uses, staged)?;
        let listing = copied?;
        self.measure(uses, listing)?;
        self.check_writes()
    }

    fn finish_run(&mut self, uses: &[Use]) -> Result<(), StateError> {
        self.unmount()?;
        self.flush(uses, self.open_staged(uses))?;
        self.measure(uses, None)?;
        self.check_writes()
    }

    fn measure(&mut self, uses: &[Use], listing: Option<Listing>) -> Stored<()> {
        let sizes = Vec::from_iter(uses.iter().map(|used| self.layout.slices(&used.volume).used()));
        let mut measured = WorkflowRecord { listing, ..self.record.clone() };
        self.store.write(|tables| {
            uses.iter()
                .zip(&sizes)
                .try_for_each(|(used, sizes)| note_usage(tables, &mut measured, used, sizes))
        })?;
        self.report(|record| *record = measured).map(drop)
    }

    fn check_writes(&self) -> Result<(), StateError> {
        self.record.write_error.clone().map_or(Ok(()), |error| Err(io::Error::other(error).into()))
    }

    fn open_staged(&self, uses: &[Use]) -> Vec<Staged> {
        uses.iter().map(|used| self.layout.slices(&used.volume).open_staged()).collect()
    }

    /// Records any loss of data, in the volume and in every workflow that uses it.
    fn flush(&mut self, uses: &[Use], staged: Vec<Staged>) -> Stored<()> {
        for (Use { volume, .. }, staged) in uses.iter().zip(staged) {
            let Err(cause) = staged.flush() else { continue };
            let error = format!(
                "data written to {} was lost, probably because {} is full: {cause}",
                volume.title(),
                self.layout.state_dir.display()
            );
            // The kernel will not say it again, and the database may be out of space too.
            let mark = || self.store.write(|tables| transitions::mark_damaged(tables, &volume.id, &error));
            mark.retry(pauses()).call()?;
            self.record.write_error = Some(error);
        }
        Ok(())
    }

    fn clean_up(&mut self, uses: &[Use]) -> Result<(), StateError> {
        self.unmount()?;
        self.flush(uses, self.open_staged(uses))?;
        let name = self.record.name.clone();
        for Use { volume, .. } in uses {
            // The lock is held until the use has ended, so that of two jobs that end together one is the last.
            let locked = self.lock(volume)?;
            if self.store.read(|tables| tables.users(&volume.id, Some(&name)))?.is_empty() {
                locked.unstage()?;
            }
            self.store.write(|tables| tables.end_use(&name, &volume.id))?;
        }
        for volume in self.store.read(|tables| tables.volumes_of(&name))? {
            if let Some(user) = self.store.read(|tables| tables.users(&volume.id, Some(&name)))?.pop() {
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

fn pauses() -> ExponentialBackoff {
    let backoff = ExponentialBuilder::new().with_min_delay(Duration::from_millis(10));
    backoff.with_max_delay(Duration::from_millis(500)).without_max_times().build()
}
