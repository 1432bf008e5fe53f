//! The thread that wakes an observer.
//!
//! Every commit touches a file, which inotify reports at once. A slow poll catches the rest: a dead worker,
//! a new mapping file, a process that was killed between its commit and that write.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::controller::{Controller, locked};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub struct Watcher {
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Watcher {
    pub fn start(controller: Arc<Controller>) -> io::Result<Self> {
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let stopped = Arc::clone(&stop);
        let thread =
            thread::Builder::new().name("warren-local".into()).spawn(move || watch(&controller, &stopped))?;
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

fn watch(controller: &Controller, stop: &OwnedFd) {
    let Ok(timeout) = Timespec::try_from(POLL_INTERVAL) else { return };
    let (mut commits, mut announced, mut last_poll) = (None, None, None::<Instant>);
    let revision = || controller.read(|tables| tables.revisions()).ok();
    loop {
        if last_poll.is_none_or(|last| last.elapsed() >= POLL_INTERVAL) {
            last_poll = Some(Instant::now());
            controller.restart_workers();
        }
        // The first read makes the file. Another must follow, for what changed before the watch began.
        if commits.is_none() && revision().is_some() {
            commits = watch_commits(controller).ok();
        }
        let current = (revision(), locked(&controller.mapping).refresh());
        let recovered = current.0.is_some() && controller.observation_failed.swap(false, Relaxed);
        if announced.replace(current) != Some(current) || recovered {
            (controller.opening.wake)();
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

fn watch_commits(controller: &Controller) -> io::Result<OwnedFd> {
    let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    inotify::add_watch(&events, controller.layout.commit_signal(), WatchFlags::MODIFY)?;
    Ok(events)
}
