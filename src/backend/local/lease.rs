//! One worker for each workflow: starting it, telling whether it lives, and stopping it.
//!
//! A lease is an exclusive lock on a file that holds the worker's process id. Whoever starts a worker takes
//! the lease and hands it over as standard input, so it is held from before the worker exists until it dies.
//! Leases are taken, written and released only inside a write transaction. An order therefore meets either a
//! worker that it can stop, or one that has yet to read its record.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use backon::{BlockingRetryable, ConstantBuilder};
use rustix::process::{Pid, Signal, kill_process_group};

use super::layout::Layout;
use crate::backend::records::{Outcome, Stored, Tables, WorkflowRecord};
use crate::sys::context::{Context, done_if};

/// How many workers may die in one state before it fails.
const MOST_STARTS: u32 = 8;
/// Where `mkfs.xfs` is found when the host's `PATH` is unset or lacks it.
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Lease(File);

impl Lease {
    /// `None` if a worker has it, or someone who is about to start one.
    fn take(path: &Path) -> io::Result<Option<Self>> {
        let file =
            File::options().create(true).write(true).truncate(false).open(path).cannot("open", path)?;
        match file.try_lock() {
            Ok(()) => file.set_len(0).map(|()| Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
        .cannot("lock", path)
    }

    /// The lease that this worker was started with.
    pub fn inherited() -> io::Result<Self> {
        Ok(Self(io::stdin().as_fd().try_clone_to_owned()?.into()))
    }

    pub fn write_pid(&self) -> io::Result<()> {
        self.0.write_all_at(std::process::id().to_string().as_bytes(), 0)
    }

    /// Whether its workflow was deleted, so that any record of that name is another's.
    pub fn is_unlinked(&self) -> io::Result<bool> {
        Ok(self.0.metadata()?.nlink() == 0)
    }

    pub fn release(&self) -> io::Result<()> {
        self.0.unlock()
    }

    /// Starts `warren work`, which forks and exits at once. No exit status is needed: a host may steal it.
    pub fn spawn_worker(self, named: &Path, layout: &Layout, workflow: &str) -> io::Result<()> {
        let mut path = std::env::var_os("PATH").unwrap_or_default();
        path.push(if path.is_empty() { "" } else { ":" });
        path.push(SYSTEM_PATH);
        // Given a whole path and no closure, the standard library uses `posix_spawn`. Its other way copies the
        // host's page tables, and panics if the host reaps the child first.
        let program = which::which_in(named, Some(&path), std::env::current_dir().unwrap_or_default())
            .map_err(|_| {
                io::Error::other("no such program; put warren on PATH, or name it in WARREN_COMMAND")
            })
            .cannot("start", named)?;
        let mut command = Command::new(&program);
        command
            .args(["work", "state"])
            .arg(&layout.state_dir)
            .args(["--", workflow])
            .env_clear()
            .env("PATH", path);
        let child = command.stdin(self.0).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        drop(command);
        child.cannot("start", &program)?.wait().ok();
        Ok(())
    }
}

/// Saves a record, or removes it if its deletion is complete.
pub fn save_or_remove(tables: Tables<'_>, layout: &Layout, record: &WorkflowRecord) -> Stored<()> {
    if !(record.deleting && record.outcome == Outcome::Ready) {
        return tables.save_workflow(record);
    }
    let path = layout.lease(&record.name);
    done_if(ErrorKind::NotFound, fs::remove_file(&path)).cannot("remove", &path)?;
    tables.remove_workflow(&record.name)
}

/// Takes the lease if the record needs a worker and has none, and counts the start.
pub fn claim(layout: &Layout, record: &mut WorkflowRecord) -> io::Result<Option<Lease>> {
    let lease = if record.is_pending() { Lease::take(&layout.lease(&record.name))? } else { None };
    if lease.is_none() {
        return Ok(None);
    }
    if record.starts < MOST_STARTS {
        record.starts += 1;
        return Ok(lease);
    }
    let message = match &record.outcome {
        Outcome::Troubled(message) => message.clone(),
        _ => format!("the worker for {} (warren work) died {MOST_STARTS} times", record.state),
    };
    record.outcome = Outcome::Failed { directive: None, message };
    Ok(None)
}

/// Asking can keep a lease from being taken, so follow a "no" with a [`claim`].
pub fn is_held(path: &Path) -> bool {
    let probe = |file: File| match file.try_lock_shared() {
        // Closing alone would leave it locked in any child that another thread has just forked.
        Ok(()) => file.unlock().is_err(),
        Err(error) => matches!(error, TryLockError::WouldBlock),
    };
    File::open(path).is_ok_and(probe)
}

/// Kills the worker, with its copy or its `mkfs`, and says whether there was one. Any step can be cut short.
pub fn stop(path: &Path) -> bool {
    let pid = || Pid::from_raw(fs::read_to_string(path).ok()?.parse().ok().filter(|pid| *pid > 1)?);
    is_held(path) && pid().is_some_and(|worker| kill_process_group(worker, Signal::KILL).is_ok())
}

/// Waits for a worker to go, and says whether it did. One that is inside a system call may take a while.
pub fn await_release(path: &Path, timeout: Duration) -> bool {
    const STEP: Duration = Duration::from_millis(2);
    let steps =
        ConstantBuilder::new().with_delay(STEP).with_max_times(timeout.div_duration_f32(STEP) as usize);
    (|| if is_held(path) { Err(()) } else { Ok(()) }).retry(steps).call().is_ok()
}
