//! Putting a `state_dir` away.

use std::io;
use std::path::Path;
use std::time::Duration;

use super::layout::Layout;
use super::lease;
use super::views::Views;
use crate::backend::records::{Outcome, Store, Stored, WorkflowRecord, transitions};
use crate::slice::remove_entry;
use crate::sys::credentials::is_privileged;
use crate::sys::loop_device::detach_images;
use crate::sys::mount::{mounts_below, unmount};

/// How long a killed worker may take to leave a system call, such as an unmount with much to write.
const EXIT_TIMEOUT: Duration = Duration::from_secs(120);

/// Ends every workflow, and leaves only the persistent volumes: no worker, mount or loop device.
/// Call it once the scheduler has stopped giving orders.
pub fn quiesce(state_dir: &Path) -> io::Result<()> {
    if !Store::database(&Layout::new(state_dir).private()).exists() {
        return Ok(());
    }
    let layout = Layout::canonical(state_dir)?;
    let mut store = layout.open_store()?;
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
        let (Views::ByJob(views) | Views::ByNode(views)) = &layout.views;
        for directory in [views, &layout.root()] {
            mounts_below(directory)?.iter().try_for_each(|point| unmount(point, true))?;
        }
        detach_images(&layout.images())?;
    }
    records.into_iter().try_for_each(|record| discard(&mut store, &layout, record))
}

fn discard(store: &mut Store, layout: &Layout, record: WorkflowRecord) -> io::Result<()> {
    layout.views.existing(&record.name)?.iter().try_for_each(|(_, view)| remove_entry(view))?;
    layout.views.remove(&record.name)?;
    let volumes = store.read(|tables| tables.volumes_of(&record.name))?;
    volumes.iter().try_for_each(|volume| layout.slices(volume).lock()?.remove())?;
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
