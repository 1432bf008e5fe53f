//! Parallel copies that land where NNF's do.
//!
//! A copy has the rights of the process that runs it, and does all that it can before it reports a
//! failure. Running it again replaces what it wrote before.

mod end;
mod file;
mod tree;

use std::io;
use std::num::NonZero;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

pub use end::End;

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
}

/// Counts what has been copied. Any thread may read it meanwhile.
#[derive(Debug, Default)]
pub struct Meter {
    bytes: AtomicU64,
    files: AtomicU64,
}

impl Meter {
    pub fn read(&self) -> Progress {
        Progress { bytes: self.bytes.load(Relaxed), files: self.files.load(Relaxed), percent: None }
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
    fn and(self, later: Self) -> Self {
        Self { others: self.others + later.others + 1, ..self }
    }
}

/// Runs the tasks side by side.
pub fn run(tasks: &[Task], meter: &Meter) -> Result<(), Failure> {
    // Threads spend much of their time waiting for storage, so a small machine gets more than it has cores.
    let threads = std::thread::available_parallelism().map_or(1, NonZero::get).clamp(4, 16);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().map_err(io::Error::other)?;
    let failures = || tasks.par_iter().filter_map(|task| tree::copy(task, meter).err());
    pool.install(|| failures().reduce_with(Failure::and)).map_or(Ok(()), Err)
}

/// One copy between absolute paths, unflushed like `cp -a`'s.
#[cfg(feature = "internals")]
pub fn once(source: &str, destination: &str) -> Result<Progress, Failure> {
    let anywhere = |path: &str| End::Global { path: path.into(), roots: None };
    let (source, destination) = (anywhere(source), anywhere(destination));
    let meter = Meter::default();
    run(&[Task { source, destination, subdirectory: None, flush: false }], &meter)?;
    Ok(meter.read())
}
