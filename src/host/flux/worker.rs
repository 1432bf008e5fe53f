//! The engine's thread. It never calls Flux; it exchanges messages with the job manager's thread.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use std::{io, mem};

use rustix::event::{EventfdFlags, eventfd};
use serde_json::Value;

use super::pace::Pace;
use super::resources;
use crate::config::Config;
use crate::directive::Rules;
use crate::engine::{Input, MOST_IN_FLIGHT, Notify, Output, Runtime, Settings, Store, now};
use crate::host::wire::Response;
use crate::host::{guard, operator};
use crate::lifecycle::Phase;
use crate::model::{Cluster, JobId, Moment, Scheduler};

/// How often something that is missing is looked for again.
const RETRY: Duration = Duration::from_secs(1);

pub(super) enum Request {
    /// The error says what is wrong with the table, or that there is none.
    Configure(Result<Arc<Config>, String>),
    /// A `resource.status` response.
    Resources(String),
    Inputs(Vec<Input>),
    /// From the runtime of that number.
    Wake(u64, Option<Input>),
    Stop,
}

pub(super) enum Notice {
    /// There is no engine, and Warren is waiting for this.
    Outage(String),
    /// There is a new engine, which knows only its records. These are the jobs in them.
    Started(Vec<JobId>),
    Rules(Option<Arc<Rules>>),
    Cluster(Arc<Cluster>),
    Turn {
        output: Box<Output>,
        can_see: bool,
    },
    Answer(u64, Response),
    /// Why the latest configuration is not the one in force.
    Deferred(Option<String>),
}

/// Wakes the job manager's thread.
pub(super) struct Waker(pub OwnedFd);

impl Waker {
    pub fn wake(&self) {
        // It fails only when the counter is full, and then the bell is ringing.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn reset(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

/// The job manager's end. Dropping it stops the thread and waits for it.
pub(super) struct Worker {
    requests: Sender<Request>,
    pub notices: Receiver<Notice>,
    pub waker: Arc<Waker>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    pub fn start() -> io::Result<Self> {
        let waker = Arc::new(Waker(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?));
        let ((requests, inbox), (outbox, notices)) = (channel(), channel());
        let post = Post { requests: requests.clone(), notices: outbox, waker: waker.clone(), generation: 0 };
        let thread = std::thread::Builder::new()
            .name("warren".into())
            .spawn(move || Service::new(post).run(&inbox))?;
        Ok(Self { requests, notices, waker, thread: Some(thread) })
    }

    pub fn send(&self, request: Request) {
        // The thread ends only when this is dropped.
        let _ = self.requests.send(request);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.send(Request::Stop);
        self.thread.take().map(JoinHandle::join);
    }
}

#[derive(Clone)]
struct Post {
    requests: Sender<Request>,
    notices: Sender<Notice>,
    waker: Arc<Waker>,
    generation: u64,
}

impl Post {
    fn tell(&self, notice: Notice) {
        // No one is listening once the plugin has been unloaded.
        let _ = self.notices.send(notice);
        self.waker.wake();
    }
}

impl Notify for Post {
    fn wake(&self, input: Option<Input>) {
        let _ = self.requests.send(Request::Wake(self.generation, input));
    }

    fn answer(&self, ticket: u64, answer: Result<Value, String>) {
        self.tell(Notice::Answer(ticket, answer.into()));
    }
}

struct Service {
    post: Post,
    wanted: Result<Arc<Config>, String>,
    /// With the lock that keeps a second Flux instance out of the same `state_dir`.
    running: Option<(Runtime, File)>,
    outage: Option<String>,
    deferred: Option<String>,
    look_again: Moment,
    cluster: Option<Arc<Cluster>>,
    inputs: Vec<Input>,
}

impl Service {
    fn new(post: Post) -> Self {
        let wanted = Err("Flux's configuration".into());
        let (running, outage, deferred, cluster) = (None, None, None, None);
        Self { post, wanted, running, outage, deferred, look_again: Moment(0), cluster, inputs: Vec::new() }
    }

    fn run(mut self, inbox: &Receiver<Request>) {
        let (mut patience, mut pace) = (Duration::MAX, Pace::new(Instant::now()));
        loop {
            let first = match inbox.recv_timeout(patience) {
                Err(RecvTimeoutError::Disconnected) => return,
                received => received.ok(),
            };
            let requests = gather(first, inbox, &pace);
            if requests.iter().any(|request| matches!(request, Request::Stop)) {
                return drop(guard(|| drop(self.running.take())));
            }
            let began = Instant::now();
            patience = guard(|| self.serve(requests)).flatten().unwrap_or_else(|reason| {
                self.fail(reason);
                RETRY
            });
            pace.note_turn(began, Instant::now());
        }
    }

    /// How long it can wait for the next request. The error is what it is waiting for.
    fn serve(&mut self, requests: Vec<Request>) -> Result<Duration, String> {
        requests.into_iter().for_each(|request| self.take(request));
        if now() >= self.look_again {
            self.look_again = now() + RETRY;
            self.configure()?;
        }
        let Some((runtime, _)) = &mut self.running else {
            return Err(self.outage.clone().unwrap_or_default());
        };
        let output = runtime.turn(&mut self.inputs).map_err(|error| error.to_string())?;
        let is_unfinished = self.deferred.is_some() || runtime.engine.settings().rules.is_err();
        let wake_at = output.wake_at.into_iter().chain(is_unfinished.then_some(self.look_again)).min();
        self.post.tell(Notice::Turn { output: Box::new(output), can_see: runtime.engine.can_see() });
        Ok(wake_at.map_or(Duration::MAX, |due| due.since(now()) + Duration::from_millis(1)))
    }

    fn take(&mut self, request: Request) {
        match request {
            Request::Configure(config) => (self.wanted, self.look_again) = (config, Moment(0)),
            Request::Resources(status) => match resources::cluster(&status).map(Arc::new) {
                Ok(cluster) => {
                    self.inputs.push(Input::Cluster(cluster.clone()));
                    self.post.tell(Notice::Cluster(cluster.clone()));
                    self.cluster = Some(cluster);
                }
                Err(error) => tracing::error!("cannot read Flux's resources: {error}"),
            },
            Request::Inputs(inputs) => self.inputs.extend(inputs),
            Request::Wake(generation, input) => {
                self.inputs.extend(input.filter(|_| generation == self.post.generation))
            }
            Request::Stop => {}
        }
    }

    /// Puts the wanted configuration in force, whole or not at all.
    fn configure(&mut self) -> Result<(), String> {
        let config = self.wanted.clone()?;
        let current = self.running.as_ref().map(|(runtime, _)| runtime.engine.settings());
        if current.is_some_and(|current| Arc::ptr_eq(&current.config, &config) && current.rules.is_ok()) {
            return Ok(());
        }
        let settings = Settings::new(config, Scheduler::Flux, operator());
        let objection = self.running.as_ref().and_then(|(runtime, _)| objection(runtime, &settings));
        if objection != self.deferred {
            objection.iter().for_each(|objection| tracing::error!("{objection}"));
            self.deferred.clone_from(&objection);
            self.post.tell(Notice::Deferred(objection));
        }
        if self.deferred.is_some() {
            return Ok(());
        }
        self.post.tell(Notice::Rules(settings.rules.clone().ok()));
        match &mut self.running {
            Some((runtime, _)) if runtime.engine.settings().config == settings.config => {
                runtime.engine.reconfigure(settings)
            }
            _ => self.start(settings)?,
        }
        Ok(())
    }

    fn start(&mut self, settings: Settings) -> Result<(), String> {
        self.running = None;
        self.post.generation += 1;
        let directory = Store::directory(&settings.config.state_dir).map_err(|error| error.to_string())?;
        let lock =
            File::create(directory.join("flux.lock")).and_then(|lock| Ok(lock.try_lock().map(|()| lock)?));
        let lock = lock.map_err(|error| {
            format!("sole use of {}, which another Flux instance may have: {error}", directory.display())
        })?;
        settings.config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let runtime =
            Runtime::open(settings, Arc::new(self.post.clone())).map_err(|error| error.to_string())?;
        let (runtime, _) = self.running.insert((runtime, lock));

        // The job manager reports everything again when it hears of the new engine.
        self.inputs.retain(|input| matches!(input, Input::Question(_)));
        self.inputs.extend(self.cluster.clone().map(Input::Cluster));
        runtime.turn(&mut Vec::new()).map_err(|error| error.to_string())?;
        let recorded = runtime.engine.jobs().map(|job| job.spec().id).filter(|id| !id.is_internal());
        self.post.tell(Notice::Started(recorded.collect()));
        self.outage = None;
        Ok(())
    }

    fn fail(&mut self, reason: String) {
        let _ = guard(|| drop(self.running.take()));
        for input in mem::take(&mut self.inputs) {
            if let Input::Question(question) = input {
                self.post
                    .tell(Notice::Answer(question.ticket, Response::in_outage(&question.query, &reason)));
            }
        }
        if self.outage.as_ref() != Some(&reason) {
            tracing::warn!("jobs with directives are waiting for {reason}");
            self.post.tell(Notice::Outage(self.outage.insert(reason).clone()));
        }
    }
}

/// All that arrives until the engine has rested, or until the back end would run short of work.
fn gather(first: Option<Request>, inbox: &Receiver<Request>, pace: &Pace) -> Vec<Request> {
    let later = std::iter::from_fn(|| inbox.recv_timeout(pace.rest(Instant::now())).ok());
    let (mut requests, mut finished) = (Vec::new(), 0);
    for request in first.into_iter().chain(later) {
        finished += usize::from(matches!(request, Request::Wake(_, Some(Input::Finished(..)))));
        let is_pressing = finished * 2 >= MOST_IN_FLIGHT || matches!(request, Request::Stop);
        requests.push(request);
        if is_pressing {
            break;
        }
    }
    requests.extend(inbox.try_iter());
    requests
}

/// Why a running engine must keep its configuration for now.
fn objection(runtime: &Runtime, new: &Settings) -> Option<String> {
    let old = runtime.engine.settings();
    let place = |config: &Config| (config.backend, config.state_dir.clone(), config.namespace.clone());
    let has_workflows = || runtime.engine.jobs().any(|job| job.phase != Phase::Unproposed);
    match (&old.rules, &new.rules) {
        (Ok(_), Err(reason)) => Some(format!("the new configuration is not in force: it is waiting for {reason}")),
        _ if place(&old.config) != place(&new.config) && has_workflows() => Some(
            "the new configuration is not in force: backend, state_dir and namespace change once no job has storage".into(),
        ),
        _ => None,
    }
}
