//! The thread that wakes an observer.
//!
//! Changes to the database ring a bell, which inotify hears at once. A slow round catches what rings none:
//! a dead worker, a new mapping file, a process that was killed before it could ring.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::store::{Stored, Tables};
use super::{Shared, locked};
use crate::backend::Scope;

const ROUND: Duration = Duration::from_millis(500);

pub struct Watcher {
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Watcher {
    pub fn start(shared: Arc<Shared>) -> io::Result<Self> {
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let stopped = Arc::clone(&stop);
        let thread =
            thread::Builder::new().name("warren-local".into()).spawn(move || watch(&shared, &stopped))?;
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

fn watch(shared: &Shared, stop: &OwnedFd) {
    let Ok(timeout) = Timespec::try_from(ROUND) else { return };
    let (mut bell, mut announced, mut last_round) = (None, None, Instant::now());
    loop {
        if last_round.elapsed() >= ROUND {
            last_round = Instant::now();
            locked(&shared.wiring).refresh().ok();
            shared.revive_all();
        }
        let look = || {
            shared.read(|tables| revisions(tables, &shared.opening.scope)).map_err(|error| error.to_string())
        };
        // The first look makes the bell. Another must follow, for what changed before we listened.
        if bell.is_none() && look().is_ok() {
            bell = listen(shared).ok();
        }
        let news = (look(), shared.wired());
        let recovered = news.0.is_ok() && shared.blinded.swap(false, Relaxed);
        if recovered || announced.as_ref() != Some(&news) {
            announced = Some(news);
            (shared.opening.wake)();
        }
        let sources = [Some(stop), bell.as_ref()].into_iter().flatten();
        let mut sources: Vec<_> = sources.map(|source| PollFd::new(source, PollFlags::IN)).collect();
        poll(&mut sources, Some(&timeout)).ok();
        if !sources[0].revents().is_empty() {
            return;
        }
        if let Some(bell) = &bell {
            rustix::io::read(bell, &mut [0; 4096]).ok();
        }
    }
}

fn listen(shared: &Shared) -> io::Result<OwnedFd> {
    let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    inotify::add_watch(&events, shared.layout.bell(), WatchFlags::MODIFY)?;
    Ok(events)
}

/// Changes when, and only when, something in scope does.
fn revisions(tables: Tables<'_>, scope: &Scope) -> Stored<[Option<i64>; 2]> {
    Ok(match scope {
        Scope::Everything => [Some(tables.clock()?.latest), None],
        Scope::WorkflowAndMachine(name) => [tables.revision_of(name)?, Some(tables.clock()?.machine)],
        Scope::Workflow(name) => [tables.revision_of(name)?, None],
    })
}
