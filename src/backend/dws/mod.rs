//! Real rabbits, through the Kubernetes API of HPE's Data Workflow Services.
//!
//! One thread keeps a [`Cache`] current from watches. `observe` reads the cache; `apply` runs on its
//! caller's thread, and writes each response through to the cache before it returns.

mod api;
mod breakdown;
mod cache;
mod changes;
mod diagnosis;
mod feed;
mod inquiries;
mod leaks;
mod machine;
mod movement;
mod objects;
mod servers;
mod session;
mod store;
mod volume;
mod workflow;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::timeout;

use self::api::Api;
use self::cache::Cache;
use self::changes::Errand;
use super::{Backend, Fault, NotReady, Observation, Opening, Order};
use crate::lifecycle::Reply;
use crate::model::Span;

/// The longest that one order may take, over all its requests.
const ORDER_LIMIT: Duration = Duration::from_secs(45);
/// Only a name lookup can outlast the runtime, and it cannot be interrupted.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(1);

pub struct Dws {
    shared: Arc<Shared>,
    /// `None` if the system refused a thread, which `shared.link` then says.
    worker: Option<Worker>,
}

struct Shared {
    opening: Opening,
    cache: Mutex<Cache>,
    /// The connection, for as long as the cache is complete and current.
    link: watch::Sender<Result<Arc<Api>, NotReady>>,
    /// When `observe` will have news although no object has changed.
    alarm: watch::Sender<Option<Instant>>,
    /// A page of a list has arrived.
    progress: Notify,
}

struct Worker {
    runtime: Handle,
    /// Dropping it ends the thread.
    stop: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

impl Dws {
    /// Returns at once. Its thread logs to the caller's `tracing` subscriber.
    pub fn open(opening: Opening) -> Self {
        let shared = Arc::new(Shared {
            cache: Mutex::new(Cache::new(&opening)),
            link: watch::Sender::new(Err(NotReady::Starting)),
            alarm: watch::Sender::new(None),
            progress: Notify::new(),
            opening,
        });
        let worker = Worker::start(shared.clone())
            .inspect_err(|error| shared.go_not_ready(format!("a thread to watch DWS with: {error}")))
            .ok();
        Self { shared, worker }
    }

    /// What an administrator should mend, a sentence each. It waits for the API server.
    pub fn diagnose(&self) -> Vec<String> {
        self.run(async { Ok(diagnosis::problems(&self.shared.opening).await) })
            .unwrap_or_else(|fault| vec![fault.to_string()])
    }

    fn run<T>(&self, work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        let worker = self.worker.as_ref().ok_or_else(|| Fault::Transient("no thread watches DWS".into()))?;
        let outcome = worker.runtime.block_on(async { timeout(ORDER_LIMIT, work).await });
        outcome
            .map_err(|_| Fault::Transient(format!("Kubernetes did not answer in {}", Span(ORDER_LIMIT))))?
    }
}

impl Backend for Dws {
    fn problems(&self) -> Vec<String> {
        self.diagnose()
    }

    fn observe(&self) -> Result<Observation, NotReady> {
        self.shared.link.borrow().clone()?;
        let mut cache = self.shared.cache();
        let observation = cache.observe(Instant::now());
        let due = cache.due();
        self.shared.alarm.send_if_modified(|alarm| std::mem::replace(alarm, due) != due);
        observation
    }

    fn apply(&self, order: &Order) -> Result<Reply, Fault> {
        self.run(async {
            let api = self.shared.connection().await?;
            Errand { shared: &self.shared, api: &api }.carry_out(order).await
        })
    }
}

impl Drop for Dws {
    fn drop(&mut self) {
        if let Some(Worker { stop, thread, .. }) = self.worker.take() {
            drop(stop);
            // A panic there has been reported already.
            let _ = thread.join();
        }
    }
}

impl Worker {
    fn start(shared: Arc<Shared>) -> std::io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel();
        let log = tracing::dispatcher::get_default(Clone::clone);
        let thread = std::thread::Builder::new().name("warren-dws".into()).spawn(move || {
            let _log = tracing::dispatcher::set_default(&log);
            runtime.spawn(session::keep_watch(shared));
            let _ = runtime.block_on(stopped);
            runtime.shutdown_timeout(SHUTDOWN_LIMIT);
        })?;
        Ok(Self { runtime: handle, stop, thread })
    }
}

impl Shared {
    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the cache, and wakes the engine if `change` says that there is news.
    fn update(&self, change: impl FnOnce(&mut Cache) -> bool) {
        let is_news = change(&mut self.cache());
        if is_news && self.link.borrow().is_ok() {
            (self.opening.wake)();
        }
    }

    fn go_not_ready(&self, reason: String) {
        let not_ready = NotReady::Unavailable(reason.clone());
        if self.link.send_replace(Err(not_ready.clone())).err() != Some(not_ready) {
            tracing::warn!("waiting for {reason}");
            (self.opening.wake)();
        }
    }

    fn see(&self, api: Arc<Api>) {
        if let Err(NotReady::Unavailable(_)) = self.link.send_replace(Ok(api)) {
            tracing::info!("DWS is in view again");
        }
        (self.opening.wake)();
    }

    /// Waits out the first look, so that a short-lived process may give an order straight away.
    async fn connection(&self) -> Result<Arc<Api>, Fault> {
        let mut link = self.link.subscribe();
        match link.wait_for(|link| !matches!(link, Err(NotReady::Starting))).await.as_deref() {
            Ok(Ok(api)) => Ok(api.clone()),
            Ok(Err(NotReady::Unavailable(reason))) => Err(Fault::Transient(format!("waiting for {reason}"))),
            _ => Err(Fault::Transient("waiting for DWS".into())),
        }
    }
}
