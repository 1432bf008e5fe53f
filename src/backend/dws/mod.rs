//! Real rabbits, through the Kubernetes API of HPE's Data Workflow Services.
//!
//! One thread keeps a cache current from watches. `observe` reads the cache; `apply` runs on its
//! caller's thread, and writes each response through to the cache before it returns.
//!
//! | Files | Job |
//! |---|---|
//! | `kubeconfig`, `api`, `objects` | the connection, its requests, and what all objects share |
//! | `workflow`, `breakdown`, `servers`, `volume`, `machine`, `movement`, `mounts` | one kind of object each |
//! | `store`, `watch`, `reconnect`, `shared` | keeping the watched kinds current |
//! | `cache`, `copies`, `leaks` | turning objects into what the engine observes |
//! | `client`, `changes`, `recovery`, `queries`, `diagnosis` | turning orders into requests |

mod api;
mod breakdown;
mod cache;
mod changes;
mod client;
mod copies;
mod diagnosis;
mod kubeconfig;
mod leaks;
mod machine;
mod mounts;
mod movement;
mod objects;
mod queries;
mod reconnect;
mod recovery;
mod servers;
mod shared;
mod store;
mod volume;
mod watch;
mod workflow;

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::timeout;

use self::client::Client;
use self::shared::Shared;
use super::{Backend, Fault, NotReady, Observation, Opening, Order};
use crate::lifecycle::{Action, Reply, State};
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

struct Worker {
    runtime: Handle,
    /// Dropping it ends the thread.
    stop: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

impl Dws {
    /// Returns at once. Its thread logs to the caller's `tracing` subscriber.
    pub fn open(opening: Opening) -> Self {
        let shared = Arc::new(Shared::new(opening));
        let worker = Worker::start(shared.clone())
            .inspect_err(|error| shared.set_unavailable(format!("a thread to watch DWS with: {error}")))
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
            let client = Client { shared: &self.shared, api: &api };
            match order {
                Order::Workflow(name, action) => return act(&client, name, action).await,
                Order::Disable(rabbit, reason) => client.disable(rabbit, reason.as_deref()).await?,
                Order::MarkAbsent(nodes) => client.mark_absent(nodes).await?,
                Order::Volume(..) => return Err(Fault::Refused("DWS cannot share or grow a volume".into())),
                Order::GiveUp(_) => return Err(Fault::cannot_give_up()),
            }
            Ok(Reply::Done)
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
            runtime.spawn(reconnect::run(shared));
            let _ = runtime.block_on(stopped);
            runtime.shutdown_timeout(SHUTDOWN_LIMIT);
        })?;
        Ok(Self { runtime: handle, stop, thread })
    }
}

async fn act(client: &Client<'_>, name: &str, action: &Action) -> Result<Reply, Fault> {
    let workflow = if matches!(action, Action::Create(_)) { None } else { client.find(name).await? };
    match (action, &workflow) {
        (Action::Create(proposal), _) => client.create(name, proposal).await?,
        (Action::SetUp(claim), Some(workflow)) => client.set_up(name, workflow, claim).await?,
        (Action::Advance(state), Some(workflow)) => client.advance(name, workflow, *state).await?,
        (Action::Force(nodes), Some(workflow)) => client.force(name, workflow, nodes).await?,
        (Action::Retry, Some(workflow)) => client.retry(name, workflow).await?,
        (Action::RetryTo(_), _) => return Err(Fault::Refused("DWS cannot send a copy elsewhere".into())),
        (Action::Delete, Some(workflow)) => client.delete(name, workflow).await?,
        (Action::FindBlockers, Some(workflow)) => {
            return client.blockers(name, workflow).await.map(Reply::Blockers);
        }
        (Action::Collect, Some(workflow)) => return Ok(Reply::Records(client.collect(name, workflow).await)),
        (Action::Token, Some(workflow)) => return client.token(name, workflow).await.map(Reply::Token),
        // Cleaning up after a workflow that is gone succeeds.
        (Action::FindBlockers, None) => return Ok(Reply::Blockers(Default::default())),
        (Action::Collect, None) => return Ok(Reply::Records(Default::default())),
        (Action::Advance(State::Teardown) | Action::Delete, None) => {}
        (_, None) => return Err(Fault::no_workflow(name)),
    }
    Ok(Reply::Done)
}
