//! Turning `copy_in` and `copy_out` into copies between slices and directories.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::copier::{CopyRequest, Work};
use super::error::{StateError, in_directive};
use super::volume::Volume;
use crate::copy::{End, Root, Task};
use crate::model::{FsType, OutputFile, Owner};

/// All of a job's copies in one direction.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Copies {
    pub is_outward: bool,
    pub transfers: Vec<Transfer>,
    /// For each slice, the index in the job of the node that has it. Only [`Place::PerNode`] needs it.
    pub ranks: BTreeMap<String, usize>,
    /// Whether a slice's files go straight into the destination, with no directory of their own.
    pub is_only_slice: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<Box<OutputFile>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transfer {
    pub directive: usize,
    pub source: Place,
    pub destination: Place,
    #[serde(default)]
    pub may_be_missing: bool,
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
    /// A global path, in the pieces between which a node's index goes.
    PerNode(Vec<String>),
    /// Nothing is copied, and the source is only listed.
    Listing {
        is_deep: bool,
    },
}

enum Side {
    Whole(End),
    /// With each slice's name.
    Sliced(Vec<(String, End)>),
}

impl Copies {
    /// `stage` makes a directive's volume ready, and gives it with each slice's name and root.
    pub fn prepare(
        &self,
        owner: Owner,
        roots: Option<&[PathBuf]>,
        stage: impl Fn(usize) -> io::Result<(Volume, Vec<(String, PathBuf)>)>,
    ) -> Result<CopyRequest, StateError> {
        let global = |path: String| End::Global { path, roots: roots.map(Vec::from) };
        let side = |place: &Place| match place {
            Place::Global(path) => Ok(Side::Whole(global(path.clone()))),
            Place::PerNode(pieces) => {
                let own = |(slice, rank): (&String, &usize)| {
                    (slice.clone(), global(pieces.join(&rank.to_string())))
                };
                Ok(Side::Sliced(self.ranks.iter().map(own).collect()))
            }
            Place::Listing { .. } => Err(io::Error::other("a listing is no source")),
            Place::Volume { directive, path } => {
                let (Volume { kind, owner, .. }, slices) = stage(*directive)?;
                let end = |root| End::Volume {
                    root: Root { path: root, owner, entrance: None },
                    path: path.clone(),
                };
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
        let work = |transfer: &Transfer| match (side(&transfer.source)?, &transfer.destination) {
            (Side::Whole(end), &Place::Listing { is_deep }) => {
                Ok(Work::List { slices: vec![(String::new(), end)], is_deep })
            }
            (Side::Sliced(slices), &Place::Listing { is_deep }) => Ok(Work::List { slices, is_deep }),
            (source, destination) => {
                self.pair(source, side(destination)?, transfer.may_be_missing).map(Work::Copy)
            }
        };
        let numbered = |transfer: &Transfer| {
            Ok((transfer.directive, work(transfer).map_err(in_directive(transfer.directive))?))
        };
        Ok(CopyRequest {
            owner,
            is_outward: self.is_outward,
            output: self.output.clone(),
            directives: self.transfers.iter().map(numbered).collect::<Result<_, StateError>>()?,
        })
    }

    fn pair(&self, source: Side, destination: Side, may_be_missing: bool) -> io::Result<Vec<Task>> {
        let task = |source: &End, destination: &End, subdirectory: Option<&String>| Task {
            source: source.clone(),
            destination: destination.clone(),
            subdirectory: subdirectory.filter(|_| !self.is_only_slice).cloned(),
            flush: self.is_outward,
            may_be_missing,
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
                let partnered = |(slice, from): &(String, End)| match partners
                    .iter()
                    .find(|(name, _)| name == slice)
                {
                    Some((_, to)) => Ok(task(from, to, None)),
                    None => Err(io::Error::other(format!("the destination has no slice {slice} to copy to"))),
                };
                slices.iter().map(partnered).collect::<io::Result<_>>()?
            }
        })
    }
}
