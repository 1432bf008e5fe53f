//! One thread for each workflow that has a task, so that the work outlives the connection that asked for it.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use tokio::sync::watch;

use super::protocol::{FailureKind, Reply, Step, Task};
use super::settings::Node;
use crate::lifecycle::Progress;

#[derive(Clone)]
pub enum Event {
    Started,
    Progress(Progress),
    Done(Reply),
}

#[derive(Clone, Default)]
pub struct Tasks(Arc<Mutex<HashMap<String, Current>>>);

struct Current {
    task: Arc<Task>,
    events: watch::Receiver<Event>,
    is_overtaken: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Tasks {
    /// Starts a task once the workflow's last one has stopped. If it is that very task, it is left to go on.
    pub fn start(&self, node: Arc<Node>, task: Task) -> watch::Receiver<Event> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(same) = all.get(&task.workflow).filter(|current| *current.task == task) {
            return same.events.clone();
        }
        let previous =
            all.remove(&task.workflow).inspect(|previous| previous.is_overtaken.store(true, Relaxed));
        let (task, is_overtaken) = (Arc::new(task), Arc::<AtomicBool>::default());
        let (sender, events) = watch::channel(Event::Started);
        let (tasks, ours, stop) = (self.clone(), task.clone(), is_overtaken.clone());
        // Not a pool's thread: the task's children die with the thread that started them.
        let thread = thread::spawn(move || {
            previous.map(|previous| previous.thread.join());
            let reply = match stop.load(Relaxed) {
                true => Reply::failed(FailureKind::Busy, "a later task has overtaken this one"),
                false => node.perform(&ours, |progress| {
                    sender.send_replace(Event::Progress(progress));
                    !stop.load(Relaxed)
                }),
            };
            tasks.finish(&ours, &reply);
            sender.send_replace(Event::Done(reply));
        });
        all.insert(task.workflow.clone(), Current { task, events: events.clone(), is_overtaken, thread });
        events
    }

    /// Only a copy is too costly to do again for a runtime that missed the reply.
    fn finish(&self, task: &Arc<Task>, reply: &Reply) {
        let is_worth_keeping = matches!(task.step, Step::Copy { .. }) && reply.failure.is_none();
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if !is_worth_keeping
            && all.get(&task.workflow).is_some_and(|current| Arc::ptr_eq(&current.task, task))
        {
            all.remove(&task.workflow);
        }
    }
}
