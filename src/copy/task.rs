//! What a copy is asked to do, and what it reports.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use super::end::End;
use crate::lifecycle::Progress;
use crate::model::counted;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    pub source: End,
    pub destination: End,
    /// Added to the destination's directory, to keep the slices of a volume apart.
    pub subdirectory: Option<String>,
    /// Whether to wait until the data is on disk.
    pub flush: bool,
    pub may_be_missing: bool,
}

/// Counts what has been copied. Any thread may read it meanwhile.
#[derive(Debug, Default)]
pub struct Meter {
    pub(super) bytes: AtomicU64,
    pub(super) files: AtomicU64,
    pub(super) missing: AtomicU64,
}

impl Meter {
    pub fn read(&self) -> Progress {
        let [bytes, files, missing] =
            [&self.bytes, &self.files, &self.missing].map(|count| count.load(Relaxed));
        Progress { bytes, files, missing, ..Progress::default() }
    }
}

/// The first thing that went wrong, and how many others did.
#[derive(Debug, thiserror::Error)]
#[error("{first}{}", if *others == 0 { String::new() } else { format!(" (and {})", counted(*others, "more error")) })]
pub struct Failure {
    first: io::Error,
    others: u64,
}

impl From<io::Error> for Failure {
    fn from(first: io::Error) -> Self {
        Self { first, others: 0 }
    }
}

impl Failure {
    pub(super) fn and(self, later: Self) -> Self {
        Self { others: self.others + later.others + 1, ..self }
    }
}
