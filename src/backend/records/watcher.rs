//! The thread that notices changes to the records.
//!
//! Every commit touches a file, which inotify reports at once. A slow poll catches the rest: a dead worker,
//! a new mapping file, a process that was killed between its commit and that write.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::store::Store;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub struct Watcher {
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Watcher {
    /// Calls `look` whenever the database in `directory` may have changed, with `true` for each slow poll.
    pub fn start(directory: PathBuf, look: impl FnMut(bool) + Send + 'static) -> io::Result<Self> {
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let stopped = Arc::clone(&stop);
        let thread = thread::Builder::new()
            .name("warren-records".into())
            .spawn(move || watch(&directory, look, &stopped))?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if rustix::io::write(&self.stop, &1u64.to_ne_bytes()).is_ok() {
            self.thread.take().map(JoinHandle::join);
        }
    }
}

fn watch(directory: &Path, mut look: impl FnMut(bool), stop: &OwnedFd) {
    let Ok(timeout) = Timespec::try_from(POLL_INTERVAL) else { return };
    let (mut commits, mut last_poll) = (None, None::<Instant>);
    loop {
        let is_poll = last_poll.is_none_or(|last| last.elapsed() >= POLL_INTERVAL);
        if is_poll {
            last_poll = Some(Instant::now());
        }
        look(is_poll);
        // The first look makes the file. Another must follow, for what changed before the watch began.
        if commits.is_none()
            && let Ok(events) = watch_commits(directory)
        {
            commits = Some(events);
            continue;
        }
        let sources = [Some(stop), commits.as_ref()].into_iter().flatten();
        let mut sources: Vec<_> = sources.map(|source| PollFd::new(source, PollFlags::IN)).collect();
        poll(&mut sources, Some(&timeout)).ok();
        if !sources[0].revents().is_empty() {
            return;
        }
        if let Some(commits) = &commits {
            rustix::io::read(commits, &mut [0; 4096]).ok();
        }
    }
}

fn watch_commits(directory: &Path) -> io::Result<OwnedFd> {
    let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    inotify::add_watch(&events, Store::commit_signal(directory), WatchFlags::MODIFY)?;
    Ok(events)
}
