//! Turning `copy_in` and `copy_out` into copies between slices and directories.

use std::io;

use super::copier::CopyRequest;
use super::layout::Layout;
use super::record::{StateError, Use, VolumeRecord, WorkflowRecord, in_directive};
use super::slices::Slices;
use crate::copy::{End, Task};
use crate::directive::{Command, Location};
use crate::lifecycle::State;
use crate::model::FsType;

/// Stages the volumes that the current state's copies touch, and lists those copies.
pub fn prepare(layout: &Layout, record: &WorkflowRecord, uses: &[Use]) -> Result<CopyRequest, StateError> {
    let mut directives = Vec::new();
    for (position, command) in record.commands() {
        if let (Command::CopyIn { source, destination }, State::DataIn)
        | (Command::CopyOut { source, destination }, State::DataOut) = (command, record.state)
        {
            let side = |location| stage(layout, record, uses, location);
            let flush = record.state == State::DataOut;
            let tasks = side(source).and_then(|from| pair(from, side(destination)?, flush));
            directives.push((position, tasks.map_err(in_directive(position))?));
        }
    }
    Ok(CopyRequest { owner: record.owner, directives })
}

enum Side {
    Whole(End),
    /// With each slice's name.
    Sliced(Vec<(String, End)>),
}

fn pair(source: Side, destination: Side, flush: bool) -> io::Result<Vec<Task>> {
    let task = |source: &End, destination: &End, subdirectory: Option<&String>| Task {
        source: source.clone(),
        destination: destination.clone(),
        subdirectory: subdirectory.cloned(),
        flush,
    };
    // Like NNF, give each slice a directory of its own in a lustre volume.
    let part = |whole: &End, slice: &str| match whole {
        End::Volume { root, path } => End::Volume { root: root.clone(), path: format!("/{slice}{path}") },
        End::Global { .. } => whole.clone(),
    };
    Ok(match (&source, &destination) {
        (Side::Whole(from), Side::Whole(to)) => vec![task(from, to, None)],
        (Side::Whole(from), Side::Sliced(slices)) => {
            slices.iter().map(|(slice, to)| task(&part(from, slice), to, None)).collect()
        }
        (Side::Sliced(slices), Side::Whole(to)) => {
            slices.iter().map(|(slice, from)| task(from, &part(to, slice), Some(slice))).collect()
        }
        // A slice can be reached only from its own rabbit.
        (Side::Sliced(slices), Side::Sliced(partners)) => {
            let partnered =
                |(slice, from): &(String, End)| match partners.iter().find(|(name, _)| name == slice) {
                    Some((_, to)) => Ok(task(from, to, None)),
                    None => Err(io::Error::other(format!("the destination has no slice {slice} to copy to"))),
                };
            slices.iter().map(partnered).collect::<io::Result<_>>()?
        }
    })
}

fn stage(layout: &Layout, record: &WorkflowRecord, uses: &[Use], location: &Location) -> io::Result<Side> {
    let (name, path) = match location {
        Location::Global(path) => {
            return Ok(Side::Whole(End::Global { path: path.clone(), roots: record.global_roots.clone() }));
        }
        Location::Job { volume, path } | Location::Persistent { volume, path } => (volume, path),
    };
    let Some(volume) = volume_at(record, uses, location).filter(|volume| volume.kind != FsType::Raw) else {
        return Err(io::Error::other(format!("the job has no file system named {name} to copy to or from")));
    };
    let mut slices = volume.slices();
    let locked = Slices::of(layout, volume).lock()?;
    if record.forced && volume.name.is_none() {
        // The slices of nodes that the job has gone on without may never have been made.
        slices.retain(|slice| record.nodes.iter().any(|node| volume.slice_for(node).as_ref() == Some(slice)));
        locked.make(&slices)?;
    }
    locked.stage(&slices)?;
    let end =
        |slice: &String| End::Volume { root: layout.staging(&volume.id).join(slice), path: path.clone() };
    Ok(match slices.as_slice() {
        [shared] if !volume.kind.is_sliced() => Side::Whole(end(shared)),
        _ => Side::Sliced(slices.iter().map(|slice| (slice.clone(), end(slice))).collect()),
    })
}

fn volume_at<'a>(record: &WorkflowRecord, uses: &'a [Use], location: &Location) -> Option<&'a VolumeRecord> {
    let is_named =
        |used: &&Use| match (record.directives.get(used.directive).map(|found| found.command()), location) {
            (Some(Command::JobDw { name, .. }), Location::Job { volume, .. })
            | (Some(Command::PersistentDw { name }), Location::Persistent { volume, .. }) => name == volume,
            _ => false,
        };
    uses.iter().find(is_named).map(|used| &used.volume)
}
