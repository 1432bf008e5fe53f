//! Parallel copies that land where NNF's do.
//!
//! A copy has the rights of the process that runs it, and does all that it can before it reports a
//! failure. Running it again replaces what it wrote before.

mod end;
mod file;
mod list;
mod task;
mod tree;

use std::io;
use std::num::NonZero;

use rayon::prelude::*;

pub use end::{End, Root};
pub use list::list;
pub use task::{Failure, Meter, Task};

/// Runs the tasks side by side. Neighbours that have one source read it once.
pub fn run(tasks: &[Task], meter: &Meter) -> Result<(), Failure> {
    // Threads spend much of their time waiting for storage, so a small machine gets more than it has cores.
    let threads = std::thread::available_parallelism().map_or(1, NonZero::get).clamp(4, 16);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().map_err(io::Error::other)?;
    let groups = || tasks.par_chunk_by(|a, b| a.source == b.source);
    let failures = || groups().filter_map(|tasks| tree::copy(tasks, meter).err());
    pool.install(|| failures().reduce_with(Failure::and)).map_or(Ok(()), Err)
}

/// A copy between absolute paths, unflushed like `cp -a`'s.
#[cfg(feature = "internals")]
pub fn once(source: &str, destinations: &[&str]) -> Result<crate::lifecycle::Progress, Failure> {
    let anywhere = |path: &str| End::Global { path: path.into(), roots: None };
    let task = |destination: &&str| Task {
        source: anywhere(source),
        destination: anywhere(destination),
        subdirectory: None,
        flush: false,
        may_be_missing: false,
    };
    let meter = Meter::default();
    run(&Vec::from_iter(destinations.iter().map(task)), &meter)?;
    Ok(meter.read())
}
