//! Plays the DWS and NNF controllers, sharp edges included. This file deals out the work.

mod copies;
mod directive;
mod job;
mod mounts;
mod mover;
mod storage;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use warren::internals::lifecycle::State;

pub use self::directive::Directive;
use self::job::Job;
pub use self::mover::Mover;
use super::client::{Client, DWS, NNF, dws_path, items, text};
use super::{EVERY, Size};

pub const FINALIZER: &str = "dataworkflowservices.github.io/workflow";
const WORKERS: usize = 8;
/// How soon a workflow that is waiting for anything is looked at again.
const AGAIN: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Nothing is done, and nothing is said.
    Hang,
    /// The status is `TransientCondition`, with this text about the first directive.
    Transient(String),
    /// The status is `Error`, with this text about the first directive.
    Error(String),
    /// This node does not mount in PreRun, or does not unmount in PostRun or in Teardown and deletion.
    /// As in NNF, no unmount waits for a node that is marked absent or has lost its link.
    Node(String),
    /// This rabbit does not allocate in Setup, or does not free in Teardown and deletion.
    Rabbit(String),
    /// The container has ended with an error, which PostRun reports.
    Container,
}

/// Tests in different namespaces may give their workflows one name, which would collide on a real rabbit.
pub fn movement_prefix(namespace: &str) -> String {
    if namespace == "default" { String::new() } else { format!("{namespace}-") }
}

pub struct Injection {
    pub namespace: String,
    pub workflow: String,
    pub state: State,
    pub fault: Fault,
    pub lasts: Duration,
}

/// Takes a node, a path, and whether it is to be mounted.
type Mounter = Box<dyn Fn(&str, &str, bool) + Send + Sync>;

pub struct StandIn(Arc<World>);

/// What all workflows share.
struct World {
    client: Client,
    size: Size,
    injections: Mutex<Vec<Injection>>,
    /// The bytes that each Servers, by path, holds on each rabbit.
    held: Mutex<HashMap<String, HashMap<String, u64>>>,
    /// The uid of the one workflow that may mount each persistent xfs, by path.
    locks: Mutex<HashMap<String, String>>,
    /// How each copy is to behave, and the unfinished ones, by `namespace.name`.
    movers: Mutex<HashMap<String, Mover>>,
    running: Mutex<HashMap<String, Value>>,
    fenced: Mutex<BTreeSet<String>>,
    mounter: OnceLock<Mounter>,
    agenda: Mutex<Agenda>,
    has_work: Condvar,
}

#[derive(Default)]
struct Agenda {
    /// By uid.
    workflows: HashMap<String, Entry>,
    queue: BTreeSet<(Instant, String)>,
    is_over: bool,
}

struct Entry {
    /// `None` while a worker has it.
    job: Option<Job>,
    /// The newest version, until a worker takes it.
    news: Option<Value>,
    due: Option<Instant>,
}

impl StandIn {
    pub fn on_mount(&self, mounter: Mounter) {
        assert!(self.0.mounter.set(mounter).is_ok());
    }

    pub fn start(client: Client, size: Size) -> Self {
        let world = Arc::new(World {
            client,
            size,
            injections: Mutex::default(),
            held: Mutex::default(),
            movers: Mutex::default(),
            fenced: Mutex::default(),
            mounter: OnceLock::new(),
            running: Mutex::default(),
            locks: Mutex::default(),
            agenda: Mutex::default(),
            has_work: Condvar::new(),
        });
        let spawn = |task: fn(&World)| {
            let world = world.clone();
            std::thread::spawn(move || task(&world));
        };
        spawn(|world| world.follow(DWS, "workflows", World::note_workflow));
        spawn(|world| world.follow(NNF, "nnfdatamovements", World::note_movement));
        spawn(|world| world.follow(DWS, "storages", World::obey_storage));
        (0..WORKERS).for_each(|_| spawn(World::work));
        Self(world)
    }

    pub fn inject(&self, injection: Injection) {
        self.0.injections.lock().unwrap().push(injection);
    }

    /// For one workflow, or for all of a namespace.
    pub fn heal(&self, namespace: &str, workflow: Option<&str>) {
        let mut injections = self.0.injections.lock().unwrap();
        injections.retain(|it| it.namespace != namespace || workflow.is_some_and(|name| it.workflow != name));
    }

    pub fn set_mover(&self, movement: String, mover: Mover) {
        self.0.movers.lock().unwrap().insert(movement.clone(), mover);
        self.0.run_movement(&movement);
    }

    pub fn free(&self, rabbit: &str) -> u64 {
        self.0.size.capacity
            - self.0.held.lock().unwrap().values().filter_map(|held| held.get(rabbit)).sum::<u64>()
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        self.0.agenda.lock().unwrap().is_over = true;
        self.0.has_work.notify_all();
    }
}

impl World {
    fn follow(&self, api_version: &str, plural: &str, note: fn(&Self, Value, bool)) {
        while !self.agenda.lock().unwrap().is_over {
            self.client
                .watch(&format!("/apis/{api_version}/{plural}"))
                .for_each(|(object, exists)| note(self, object, exists));
            std::thread::sleep(AGAIN);
        }
    }

    fn obey_storage(&self, storage: Value, _exists: bool) {
        for link in items(&storage["status"]["access"]["computes"]) {
            let (mut fenced, node) = (self.fenced.lock().unwrap(), text(&link["name"]));
            fenced.remove(node);
            fenced.extend((link["status"] == "Fenced").then(|| node.to_owned()));
        }
        let is_disabled = storage["spec"]["state"] == "Disabled";
        if is_disabled != (storage["status"]["status"] == "Disabled") {
            let path =
                dws_path("default", &format!("storages/{}/status", text(&storage["metadata"]["name"])));
            let status = json!({ "status": if is_disabled { "Disabled" } else { "Ready" } });
            // A conflict means that a newer event is on its way.
            let guard = json!({ "resourceVersion": storage["metadata"]["resourceVersion"] });
            let _ = self.client.patch(&path, &json!({ "metadata": guard, "status": status }));
        }
    }

    fn note_workflow(&self, workflow: Value, exists: bool) {
        let uid = text(&workflow["metadata"]["uid"]).to_owned();
        let mut agenda = self.agenda.lock().unwrap();
        if !exists {
            agenda.workflows.remove(&uid);
            return;
        }
        let new_entry = || Entry { job: Some(Job::new(workflow.clone())), news: None, due: None };
        let entry = agenda.workflows.entry(uid.clone()).or_insert_with(new_entry);
        entry.news = Some(workflow);
        agenda.schedule(&uid, Instant::now());
        self.has_work.notify_one();
    }

    fn work(&self) {
        while let Some((uid, mut job, news)) = self.next_job() {
            let is_waiting = job.reconcile(self, news);
            let mut agenda = self.agenda.lock().unwrap();
            let Some(entry) = agenda.workflows.get_mut(&uid) else { continue };
            entry.job = Some(job);
            if entry.news.is_some() {
                agenda.schedule(&uid, Instant::now());
            } else if is_waiting {
                agenda.schedule(&uid, Instant::now() + AGAIN);
            }
        }
    }

    fn next_job(&self) -> Option<(String, Job, Option<Value>)> {
        let mut agenda = self.agenda.lock().unwrap();
        while !agenda.is_over {
            if agenda.queue.first().is_none_or(|(due, _)| *due > Instant::now()) {
                agenda = self.has_work.wait_timeout(agenda, AGAIN).unwrap().0;
                continue;
            }
            let (_, uid) = agenda.queue.pop_first()?;
            let Some(entry) = agenda.workflows.get_mut(&uid) else { continue };
            entry.due = None;
            if let Some(job) = entry.job.take() {
                return Some((uid, job, entry.news.take()));
            }
        }
        None
    }

    fn rabbit_of(&self, node: &str) -> Option<String> {
        let rabbit = node.strip_prefix("compute")?.parse::<usize>().ok()? / self.size.nodes_per_rabbit;
        (rabbit < self.size.rabbits).then(|| format!("rabbit{rabbit}"))
    }

    fn faults(&self, namespace: &str, workflow: &str, state: State, elapsed: Duration) -> Vec<Fault> {
        let injections = self.injections.lock().unwrap();
        let striking = injections.iter().filter(|it| {
            it.namespace == namespace
                && [EVERY, workflow].contains(&it.workflow.as_str())
                && it.state == state
        });
        striking.filter(|it| elapsed < it.lasts).map(|it| it.fault.clone()).collect()
    }
}

impl Agenda {
    fn schedule(&mut self, uid: &str, due: Instant) {
        let Some(entry) = self.workflows.get_mut(uid) else { return };
        if let Some(earlier) = entry.due.replace(due) {
            self.queue.remove(&(earlier, uid.to_owned()));
        }
        self.queue.insert((due, uid.to_owned()));
    }
}
