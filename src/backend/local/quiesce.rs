//! Putting a `state_dir` away.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use super::layout::Layout;
use super::record::{Outcome, WorkflowRecord};
use super::slices::Slices;
use super::store::{Store, Stored};
use super::{lease, transitions};
use crate::sys::context::{Context, done_if};
use crate::sys::credentials::is_privileged;
use crate::sys::loop_device::detach_below;
use crate::sys::mount::{mounts_below, unmount};

/// How long a killed worker may take to leave a system call, such as an unmount with much to write.
const EXIT_TIMEOUT: Duration = Duration::from_secs(120);

/// Ends every workflow, and leaves only the persistent volumes: no worker, mount or loop device.
/// Call it once the scheduler has stopped giving orders.
pub fn quiesce(state_dir: &Path) -> io::Result<()> {
    if !Layout::new(state_dir).database().exists() {
        return Ok(());
    }
    let layout = Layout::canonical(state_dir)?;
    let mut store = Store::open(&layout)?;
    let records = store.write(|tables| -> Stored<_> {
        let mut records = tables.workflows()?;
        for record in &mut records {
            lease::stop(&layout.lease(&record.name));
            transitions::keep_created(tables, &record.name)?;
            // A failed state is one that nobody starts a worker for.
            record.outcome =
                Outcome::Failed { directive: None, message: "the back end was shut down".into() };
            tables.save_workflow(record)?;
        }
        Ok(records)
    })?;
    if let Some(stuck) =
        records.iter().find(|record| !lease::await_release(&layout.lease(&record.name), EXIT_TIMEOUT))
    {
        return Err(io::Error::other(format!("the worker for {} was killed, but has not ended", stuck.name)));
    }
    if is_privileged() {
        mounts_below(&layout.root())?.iter().try_for_each(|point| unmount(point, true))?;
        detach_below(&layout.root())?;
    }
    records.into_iter().try_for_each(|record| discard(&mut store, &layout, record))
}

fn discard(store: &mut Store, layout: &Layout, record: WorkflowRecord) -> io::Result<()> {
    let job = layout.job(&record.name);
    done_if(io::ErrorKind::NotFound, fs::remove_dir_all(&job)).cannot("remove", &job)?;
    let volumes = store.read(|tables| tables.volumes_of(&record.name))?;
    volumes.iter().try_for_each(|volume| Slices::of(layout, volume).lock()?.remove())?;
    Ok(store.write(|tables| {
        tables
            .uses(&record.name)?
            .iter()
            .try_for_each(|used| tables.end_use(&record.name, &used.volume.id))?;
        volumes.iter().try_for_each(|volume| tables.remove_volume(&volume.id))?;
        lease::save_or_remove(
            tables,
            layout,
            &WorkflowRecord { deleting: true, outcome: Outcome::Ready, ..record },
        )
    })?)
}
