//! The plugin's work on the job manager's thread, between callbacks: reports out, decisions in.
//!
//! No borrow is held across a call into Flux, and no call here runs for much over [`SLICE`].

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::ffi::CStr;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};
use std::{io, mem};

use serde::Deserialize;
use serde_json::{Value, json};

use super::callbacks::parents;
use super::ffi::{Broker, Future, parse_job_id};
use super::history::{EPILOG, Event, Hold, PROLOG};
use super::jobtap::{Jobtap, Message, Watcher, await_response};
use super::operations::Operation;
use super::stopwatch::Stopwatch;
use super::tracker::Tracker;
use super::waker::Waker;
use super::{jobspec, resources};
use crate::engine::{Input, NodeOrder, Output, Query, Question, reachable};
use crate::host::log;
use crate::model::{JobId, Scheduler, hostlist};
use crate::runtime::{Notice, Request, Response, Worker, now};

const SLICE: Duration = Duration::from_micros(300);
/// How many requests may be in flight before eventlogs wait their turn.
const MOST_REQUESTS: usize = 64;

/// What a request to Flux was for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Eventlog(JobId),
    Artifacts(JobId),
    /// A stream that says only that the nodes have changed.
    Journal,
    Status,
    NodeOrder,
    Marks,
}

/// Fields are dropped in order: whatever can call back goes before what it would use.
pub(super) struct Reactor {
    pub watchers: RefCell<Vec<Watcher>>,
    requests: RefCell<HashMap<usize, (Future, Purpose)>>,
    questions: RefCell<HashMap<u64, Message>>,
    last_ticket: Cell<u64>,
    status_is_stale: Cell<bool>,
    node_orders: RefCell<Vec<NodeOrder>>,
    pub worker: Worker,
    notices: Receiver<Notice>,
    pub waker: Arc<Waker>,
    pub tracker: RefCell<Tracker>,
    pub stopwatch: RefCell<Stopwatch>,
    pub jobtap: Jobtap,
}

impl Reactor {
    pub fn new(jobtap: Jobtap) -> io::Result<Self> {
        let (waker, (sender, notices)) = (Arc::new(Waker::new()?), channel());
        let woken = waker.clone();
        let worker = Worker::start(Scheduler::Flux, move |notice| {
            // No one is listening once the plugin has been unloaded.
            let _ = sender.send(notice);
            woken.wake();
        })?;
        Ok(Self {
            watchers: RefCell::default(),
            requests: RefCell::default(),
            questions: RefCell::default(),
            last_ticket: Cell::new(0),
            status_is_stale: Cell::new(true),
            node_orders: RefCell::default(),
            worker,
            notices,
            waker,
            tracker: RefCell::default(),
            stopwatch: RefCell::default(),
            jobtap,
        })
    }

    pub fn is_tracking(&self, job: JobId) -> bool {
        self.tracker.borrow().jobs.contains_key(&job)
    }

    /// The waker has fired.
    pub fn work(&self) {
        self.waker.reset();
        let began = Instant::now();
        while began.elapsed() < SLICE && self.do_one_thing() {}
        let has_more = began.elapsed() >= SLICE;
        if has_more {
            self.waker.wake();
        }
        self.tend_marks(has_more);
        let inputs = self.tracker.borrow_mut().take_inputs();
        if !inputs.is_empty() {
            self.worker.send(Request::Report(inputs));
        }
    }

    fn do_one_thing(&self) -> bool {
        if let Ok(notice) = self.notices.try_recv() {
            self.hear_notice(notice);
            return true;
        }
        let has_room = self.requests.borrow().len() < MOST_REQUESTS;
        let unread = if has_room { self.tracker.borrow_mut().unread.pop_first() } else { None };
        if let Some(id) = unread {
            self.ask(
                c"job-manager.getattr",
                &json!({ "id": id, "attrs": ["eventlog"] }),
                0,
                Purpose::Eventlog(id),
            );
            return true;
        }
        if self.tracker.borrow_mut().deliver_a_decision() {
            return true;
        }
        let dirty = self.tracker.borrow_mut().dirty.pop_first();
        dirty.inspect(|&id| self.attend(id)).is_some()
    }

    fn tend_marks(&self, has_more: bool) {
        let is_reading = |(_, purpose): &(Future, Purpose)| matches!(purpose, Purpose::Eventlog(_));
        let is_busy = has_more || self.requests.borrow().values().any(is_reading);
        self.tracker.borrow_mut().aim_marks(is_busy);
        let request = self.tracker.borrow_mut().steering.marks.next_request();
        if let Some((topic, payload)) = request {
            self.ask(topic, &payload, 0, Purpose::Marks);
        }
    }

    /// Twice a second: whatever has no event to wake it.
    pub fn tick(&self) {
        for (level, line) in log::take() {
            self.jobtap.broker.log(log::priority(level), &line);
        }
        // The resource module may load after this plugin, and may be reloaded.
        if !self.is_asking(Purpose::Journal) {
            self.ask(c"resource.journal", &json!({}), Broker::STREAMING, Purpose::Journal);
        }
        self.refresh_status();
        for order in self.node_orders.take() {
            let (topic, payload) = match order {
                NodeOrder::Drain { nodes, reason } => (
                    c"resource.drain",
                    json!({ "targets": hostlist::encode(nodes), "reason": reason, "mode": "update" }),
                ),
                NodeOrder::Undrain(nodes) => {
                    (c"resource.undrain", json!({ "targets": hostlist::encode(nodes) }))
                }
            };
            self.ask(topic, &payload, 0, Purpose::NodeOrder);
        }
        let mut tracker = self.tracker.borrow_mut();
        tracker.mark_overdue_dirty(now());
        if tracker.steering.marks.tick() || !tracker.dirty.is_empty() {
            self.waker.wake();
        }
    }

    fn hear_notice(&self, notice: Notice) {
        let mut tracker = self.tracker.borrow_mut();
        match notice {
            Notice::Outage(outage) => tracker.lose_engine(outage),
            Notice::Started(recorded) => tracker.restart(recorded),
            Notice::Rules(rules) => tracker.rules = rules,
            Notice::Cluster(cluster) => tracker.take_cluster(cluster),

            Notice::Turn(output, _) => {
                let Output { decisions, nodes, snapshot, follows_idle_nodes, closed, .. } = *output;
                closed.into_iter().for_each(|closed| tracker.take_closed(closed));
                tracker.decisions.push_back(decisions.into_iter());
                tracker.follows_idle_nodes = follows_idle_nodes;
                tracker.snapshot = snapshot;
                self.node_orders.replace(nodes);
            }
            Notice::Answer(ticket, mut response) => {
                response.add_problems(&tracker.site_problem);
                drop(tracker);
                let message = self.questions.borrow_mut().remove(&ticket);
                message.into_iter().for_each(|message| self.respond(message, &response));
            }
        }
    }

    /// Reports a job, and makes the next move that its decision calls for. The move's event marks dirty it again.
    fn attend(&self, id: JobId) {
        self.trace_upstream(id);
        let next = {
            let mut tracker = self.tracker.borrow_mut();
            tracker.report(id);
            tracker.next_operation(id, now())
        };
        if let Some(Err(error)) = next.as_ref().map(|next| self.make(id, next)) {
            tracing::error!("job {id}: Flux refused {next:?}: {error}");
        }
    }

    fn make(&self, id: JobId, next: &Operation) -> io::Result<()> {
        let jobtap = &self.jobtap;
        match next {
            Operation::Raise { kind, severity, note } => jobtap.raise(id, kind, *severity, note),
            Operation::Post { event, context } => jobtap.post(id, event, context),
            Operation::AddDependency(name) => jobtap.add_dependency(id, name),
            Operation::RemoveDependency(name) => jobtap.remove_dependency(id, name),
            Operation::FinishProlog { status } => jobtap.finish_prolog(id, PROLOG, *status),
            Operation::FinishEpilog => jobtap.finish_epilog(id, EPILOG, 0),
            Operation::Park => {
                self.tracker.borrow_mut().change(id, |job| job.flags.parked = true);
                jobtap.set_priority(id, 0)
            }
            Operation::Narrow(ranks) => {
                let update = self.tracker.borrow_mut().change(id, |job| {
                    job.flags.parked = false;
                    jobspec::narrowing(&job.constraints, ranks)
                });
                update.map_or(Ok(()), |update| jobtap.update_jobspec(id, &update))
            }
            Operation::Keep(artifacts) => {
                self.tracker.borrow_mut().change(id, |job| job.flags.artifacts = Hold::Open);
                self.keep(jobtap.broker.commit(id, artifacts.iter()), Purpose::Artifacts(id));
                Ok(())
            }
        }
    }

    /// Notes which destroy jobs a job depends on, through any chain of other jobs.
    fn trace_upstream(&self, id: JobId) {
        let is_new = self.tracker.borrow_mut().change(id, |job| mem::take(&mut job.has_parents));
        let Some(oldest) = self.tracker.borrow().destroyers.first().copied().filter(|_| is_new == Some(true))
        else {
            return;
        };
        let ancestors = reachable(id, |job| {
            let traced = self.tracker.borrow().upstream_of(job).filter(|_| job != id);
            traced.unwrap_or_else(|| {
                let named =
                    self.jobtap.look_up(job, |args| parents(args.get(c"jobspec"))).unwrap_or_default();
                named
                    .iter()
                    .filter_map(|name| parse_job_id(name))
                    .filter(|parent| *parent >= oldest)
                    .collect()
            })
        });
        let mut tracker = self.tracker.borrow_mut();
        let upstream: BTreeSet<_> = ancestors.intersection(&tracker.destroyers).copied().collect();
        tracker.change(id, |job| Arc::make_mut(&mut job.submission).upstream = upstream);
    }

    fn is_asking(&self, purpose: Purpose) -> bool {
        self.requests.borrow().values().any(|(_, asked)| *asked == purpose)
    }

    fn refresh_status(&self) {
        if !self.is_asking(Purpose::Status) && self.status_is_stale.replace(false) {
            self.ask(c"resource.status", &json!({}), 0, Purpose::Status);
        }
    }

    fn ask(&self, topic: &CStr, payload: &Value, flags: i32, purpose: Purpose) {
        self.keep(self.jobtap.broker.rpc(topic, payload, flags), purpose);
    }

    fn keep(&self, future: io::Result<Future>, purpose: Purpose) {
        match future.and_then(|future| await_response(self, &future).map(|()| future)) {
            Ok(future) => drop(self.requests.borrow_mut().insert(future.address(), (future, purpose))),
            Err(error) => self.conclude(purpose, Err(error)),
        }
    }

    pub fn hear_response(&self, address: usize) {
        let Some((future, purpose)) = self.requests.borrow_mut().remove(&address) else { return };
        let response = match purpose {
            Purpose::Eventlog(_) | Purpose::Status | Purpose::Marks => future.payload(),
            Purpose::Artifacts(_) | Purpose::Journal | Purpose::NodeOrder => {
                future.outcome().map(|()| String::new())
            }
        };
        if purpose == Purpose::Journal && response.is_ok() {
            future.reset();
            self.requests.borrow_mut().insert(address, (future, purpose));
        }
        self.conclude(purpose, response);
        self.waker.wake();
    }

    fn conclude(&self, purpose: Purpose, response: io::Result<String>) {
        #[derive(Default, Deserialize)]
        struct Attributes {
            eventlog: Vec<Event>,
        }
        match (purpose, response) {
            (Purpose::Eventlog(id), response) => {
                let attributes: Attributes =
                    serde_json::from_str(&response.unwrap_or_default()).unwrap_or_default();
                self.tracker.borrow_mut().recover(id, attributes.eventlog);
            }
            (Purpose::Artifacts(id), response) => {
                response
                    .err()
                    .inspect(|error| tracing::warn!("job {id}: cannot write its rabbit_* keys: {error}"));
                let mut tracker = self.tracker.borrow_mut();
                tracker.change(id, |job| job.flags.artifacts = Hold::Closed);
                tracker.dirty.insert(id);
            }
            (Purpose::Marks, response) => self.tracker.borrow_mut().hear_of_marks(response),
            (Purpose::Journal, Ok(_)) => {
                self.status_is_stale.set(true);
                self.refresh_status();
            }
            (Purpose::Status, Ok(status)) => {
                self.worker.send(Request::Parse(Box::new(move || {
                    let cluster = resources::cluster(&status);
                    let cluster =
                        cluster.inspect_err(|error| tracing::error!("cannot read Flux's resources: {error}"));
                    Some(Input::Cluster(cluster.ok()?.into()))
                })));
                self.refresh_status();
            }
            (Purpose::Status, Err(_)) => self.status_is_stale.set(true),
            (Purpose::NodeOrder, Err(error)) => {
                tracing::warn!("Flux refused to drain or undrain nodes: {error}")
            }
            (Purpose::Journal, Err(_)) | (Purpose::NodeOrder, Ok(_)) => {}
        }
    }

    pub fn hear_request(&self, message: Message) {
        let parse = |(caller, payload): (u32, String)| Ok((caller, serde_json::from_str::<Query>(&payload)?));
        match message.read().and_then(parse) {
            Ok((caller, query)) => {
                // The question may be about a job that the engine has yet to hear of.
                self.work();
                let ticket = self.last_ticket.replace(self.last_ticket.get() + 1);
                self.questions.borrow_mut().insert(ticket, message);
                self.worker.send(Request::Ask(Question { ticket, caller, query }));
            }
            Err(error) => {
                let version = env!("CARGO_PKG_VERSION");
                self.respond(
                    message,
                    &Response::Error(format!("Warren {version} does not know that query: {error}")),
                );
            }
        }
    }

    fn respond(&self, message: Message, response: &Response) {
        message.respond(self.jobtap.broker, &serde_json::to_string(response).unwrap_or_default());
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        for (_, message) in self.questions.take() {
            self.respond(message, &Response::Unready("Warren is being unloaded".into()));
        }
        for (journal, _) in self.requests.take().values().filter(|(_, purpose)| *purpose == Purpose::Journal)
        {
            let cancel = json!({ "matchtag": journal.matchtag() });
            let _ = self.jobtap.broker.rpc(c"resource.journal-cancel", &cancel, Broker::NO_RESPONSE);
        }
    }
}
