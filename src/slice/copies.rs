//! Turning `copy_in` and `copy_out` into copies between slices and directories.

use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::copier::CopyRequest;
use super::error::{StateError, in_directive};
use crate::copy::{End, Task};
use crate::model::{FsType, Owner};

/// All of a job's copies in one direction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Copies {
    pub is_outward: bool,
    pub transfers: Vec<Transfer>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transfer {
    pub directive: usize,
    pub source: Place,
    pub destination: Place,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    /// In the volume that the directive at that position mounts.
    Volume {
        directive: usize,
        path: String,
    },
    Global(String),
}

impl Copies {
    /// `stage` makes a directive's volume ready, and gives its type and each slice's name and root.
    pub fn prepare(
        &self,
        owner: Owner,
        roots: Option<&[PathBuf]>,
        stage: impl Fn(usize) -> io::Result<(FsType, Vec<(String, PathBuf)>)>,
    ) -> Result<CopyRequest, StateError> {
        let side = |place: &Place| match place {
            Place::Global(path) => {
                Ok(Side::Whole(End::Global { path: path.clone(), roots: roots.map(Vec::from) }))
            }
            Place::Volume { directive, path } => {
                let (kind, slices) = stage(*directive)?;
                let end = |root: PathBuf| End::Volume { root, path: path.clone() };
                match (kind, slices.as_slice()) {
                    (FsType::Raw, _) => {
                        Err(io::Error::other("a raw volume has no file system to copy to or from"))
                    }
                    (FsType::Lustre, [(_, root)]) => Ok(Side::Whole(end(root.clone()))),
                    _ => {
                        Ok(Side::Sliced(slices.into_iter().map(|(slice, root)| (slice, end(root))).collect()))
                    }
                }
            }
        };
        let tasks = |Transfer { directive, source, destination }: &Transfer| {
            let tasks = side(source).and_then(|from| pair(from, side(destination)?, self.is_outward));
            Ok((*directive, tasks.map_err(in_directive(*directive))?))
        };
        Ok(CopyRequest {
            owner,
            directives: self.transfers.iter().map(tasks).collect::<Result<_, StateError>>()?,
        })
    }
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
