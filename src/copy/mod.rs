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
pub fn once(source: &str, destination: &str) -> Result<crate::lifecycle::Progress, Failure> {
    let anywhere = |path: &str| End::Global { path: path.into(), roots: None };
    let (source, destination) = (anywhere(source), anywhere(destination));
    let meter = Meter::default();
    run(&[Task { source, destination, subdirectory: None, flush: false, may_be_missing: false }], &meter)?;
    Ok(meter.read())
}
