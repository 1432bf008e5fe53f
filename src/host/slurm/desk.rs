//! Requests that are answered after the hook that took them has returned.
//!
//! slurmctld holds its burst buffer lock for as long as `get_status` runs, and its scheduler waits for
//! that lock with the job lock held. So that hook must be brief, and would deadlock if it ran `squeue`.
//! It starts a process to do the work and gives the caller a secret ticket, to come back with.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::rand::{GetRandomFlags, getrandom};

use crate::engine::Store;

/// Any user can ask, so only so many processes work at once.
const MOST_AT_ONCE: usize = 16;
/// How long an answer waits for a caller who has gone away.
const UNCLAIMED: Duration = Duration::from_secs(300);

/// A directory with a file for each ticket. The process that is writing an answer holds its file's lock.
pub(super) struct Desk(PathBuf);

impl Desk {
    pub fn open(state_dir: &Path) -> io::Result<Self> {
        let directory = Store::directory(state_dir).map_err(io::Error::other)?.join("answers");
        fs::create_dir_all(&directory).map(|()| Self(directory))
    }

    /// Starts `worker`, which must detach, read the request and print the answer. `None` is "ask again".
    pub fn take(&self, worker: &mut Command, request: &str) -> io::Result<Option<u128>> {
        if self.sweep()? >= MOST_AT_ONCE {
            return Ok(None);
        }
        let mut secret = [0; 16];
        getrandom(&mut secret, GetRandomFlags::empty())?;
        let ticket = u128::from_ne_bytes(secret);
        let answer = File::create_new(self.path(ticket))?;
        answer.lock()?;
        // From 24.11, Slurm kills the hook's process group as the hook returns.
        worker.process_group(0).stdin(Stdio::piped()).stdout(answer).stderr(Stdio::null());
        let mut child = worker.spawn().map_err(|error| {
            let program = worker.get_program().display();
            io::Error::other(format!(
                "cannot start {program}: {error}; put warren on slurmctld's PATH, or name it in WARREN_COMMAND"
            ))
        })?;
        let sent = child.stdin.take().map_or(Ok(()), |mut stdin| stdin.write_all(request.as_bytes()));
        child.wait()?;
        sent.map(|()| Some(ticket))
    }

    /// Gives an answer once. `None` is "ask again".
    pub fn collect(&self, ticket: u128) -> io::Result<Option<String>> {
        let path = self.path(ticket);
        if is_being_written(&path)? {
            return Ok(None);
        }
        let answer = fs::read_to_string(&path)?;
        fs::remove_file(path).map(|()| Some(answer))
    }

    fn path(&self, ticket: u128) -> PathBuf {
        self.0.join(ticket.to_string())
    }

    /// Removes unclaimed answers, and counts those that are being written.
    fn sweep(&self) -> io::Result<usize> {
        let mut under_way = 0;
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            if is_being_written(&entry.path())? {
                under_way += 1;
            } else if entry.metadata()?.modified()?.elapsed().is_ok_and(|age| age > UNCLAIMED) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(under_way)
    }
}

fn is_being_written(path: &Path) -> io::Result<bool> {
    match File::open(path)?.try_lock_shared() {
        Ok(()) => Ok(false),
        Err(TryLockError::WouldBlock) => Ok(true),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Echoes its request from the background, once it can lock `gate`.
    fn take(desk: &Desk, gate: &Path, request: &str) -> Option<u128> {
        let mut worker = Command::new("sh");
        worker.args(["-c", r#"request=$(cat); flock "$0" printf %s "$request" &"#]).arg(gate);
        desk.take(&mut worker, request).unwrap()
    }

    #[test]
    fn slow_work_holds_up_no_hook_is_bounded_and_is_collected_once() {
        let state_dir = tempfile::tempdir().unwrap();
        let (desk, gate) = (Desk::open(state_dir.path()).unwrap(), state_dir.path().join("gate"));
        let shut = File::create(&gate).unwrap();
        shut.lock().unwrap();

        let tickets: Vec<_> =
            (0..MOST_AT_ONCE).map(|n| take(&desk, &gate, &n.to_string()).unwrap()).collect();
        assert_eq!(take(&desk, &gate, "one too many"), None);
        assert_eq!(desk.collect(tickets[0]).unwrap(), None);

        shut.unlock().unwrap();
        for (n, ticket) in tickets.into_iter().enumerate() {
            let answer = std::iter::repeat_with(|| desk.collect(ticket).unwrap()).flatten().next();
            assert_eq!(answer, Some(n.to_string()));
            assert!(desk.collect(ticket).is_err());
        }
    }
}
