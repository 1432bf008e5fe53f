//! The agent's port. An idle agent has no timer, so nothing wakes it.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde_json::Value;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::spawn_blocking;

use super::channel::{self, ChannelError, Receiver};
use super::protocol::{FailureKind, Reply, Request, Response, Task};
use super::settings::{Node, Settings};
use super::steps::Forbidden;
use super::tasks::{Event, Tasks};

/// Past this many, the oldest unproved connection is closed, so that idle strangers cannot keep the runtime out.
const MOST_UNPROVED: usize = 64;
const RETRY: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
enum ConnectionError {
    #[error(transparent)]
    Channel(#[from] ChannelError),
    #[error("too many other connections have yet to prove themselves")]
    CrowdedOut,
    #[error("a later connection has given orders")]
    Replaced,
}

#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("this agent, of Warren {version}, cannot read the task: {:.200}", .0.to_string(), version = env!("CARGO_PKG_VERSION"))]
    Unreadable(#[from] serde_json::Error),
    #[error(transparent)]
    Forbidden(#[from] Forbidden),
}

struct Agent {
    settings: Settings,
    tasks: Tasks,
    /// The number of the latest connection to give an order. An earlier one's orders would be stale.
    commander: AtomicU64,
}

/// Waits for a configuration, and then serves until it is killed.
pub fn serve(settings: Settings, address: IpAddr) -> io::Result<Infallible> {
    let mut awaited = String::new();
    let node = loop {
        match settings.current().map_err(|error| error.to_string()) {
            Ok(node) => break node,
            Err(error) if error != awaited => {
                tracing::warn!("waiting for {error}");
                awaited = error;
            }
            Err(_) => std::thread::sleep(RETRY),
        }
    };
    let address = SocketAddr::new(address, node.config.agent_port.get());
    let agent = Arc::new(Agent { settings, tasks: Tasks::default(), commander: AtomicU64::default() });
    tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?.block_on(async {
        let listener = TcpListener::bind(address).await.map_err(|cause| {
            io::Error::new(
                cause.kind(),
                format!("cannot listen on {address}: {cause}; see rabbit.agent_port"),
            )
        })?;
        tracing::info!("{} listens on {address}, and obeys uid {}", node.name, node.runtime_user);
        Ok(agent.listen(listener).await)
    })
}

impl Agent {
    async fn listen(self: Arc<Self>, listener: TcpListener) -> Infallible {
        let (mut unproved, mut number) = (VecDeque::<oneshot::Sender<()>>::new(), 0);
        loop {
            let (stream, peer) = match listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!("cannot take a connection: {error}");
                    tokio::time::sleep(RETRY).await;
                    continue;
                }
            };
            let (place, evicted) = oneshot::channel();
            unproved.retain(|place| !place.is_closed());
            unproved.drain(..unproved.len().saturating_sub(MOST_UNPROVED - 1));
            unproved.push_back(place);
            number += 1;
            let agent = self.clone();
            tokio::spawn(async move {
                match agent.converse(stream, number, evicted).await {
                    Err(ConnectionError::Channel(error @ (ChannelError::Closed | ChannelError::Io(_)))) => {
                        tracing::info!("{peer} has gone: {error}")
                    }
                    Err(error) => tracing::warn!("refused {peer}: {error}"),
                }
            });
        }
    }

    async fn converse(
        self: Arc<Self>,
        stream: TcpStream,
        number: u64,
        evicted: oneshot::Receiver<()>,
    ) -> Result<Infallible, ConnectionError> {
        let handshake = async {
            let node = self.with_node(|node| node).await?;
            channel::accept(stream, &node.name, node.runtime_user, node.config.munge_socket.clone()).await
        };
        let (mut sender, receiver) = tokio::select! {
            proved = handshake => proved?,
            _ = evicted => return Err(ConnectionError::CrowdedOut),
        };
        let (responses, mut outbox) = mpsc::channel(16);
        let send = async {
            while let Some(response) = outbox.recv().await {
                sender.send(&response).await?;
            }
            Err(ChannelError::Closed.into())
        };
        tokio::select! {
            ended = self.obey(receiver, number, responses) => ended,
            ended = send => ended,
        }
    }

    async fn obey(
        self: &Arc<Self>,
        mut receiver: Receiver,
        number: u64,
        responses: mpsc::Sender<Response>,
    ) -> Result<Infallible, ConnectionError> {
        loop {
            let response = match receiver.receive::<Request<Value>>().await? {
                Request::Describe => Response::Description(self.with_node(|node| node.describe()).await?),
                Request::Perform { id, task } => {
                    let node = self.with_node(|node| node).await?;
                    if self.commander.fetch_max(number, Relaxed) > number {
                        return Err(ConnectionError::Replaced);
                    }
                    match allowed(&node, task) {
                        Ok(task) => {
                            tokio::spawn(follow(id, self.tasks.start(node, task), responses.clone()));
                            continue;
                        }
                        Err(refusal) => {
                            tracing::warn!("refused a task: {refusal}");
                            Response::Done { id, reply: Reply::failed(FailureKind::Error, refusal) }
                        }
                    }
                }
            };
            responses.send(response).await.map_err(|_| ChannelError::Closed)?;
        }
    }

    /// On another thread, since the configuration, the password database and the disk can all be slow.
    async fn with_node<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(Arc<Node>) -> T + Send + 'static,
    ) -> Result<T, ChannelError> {
        let agent = self.clone();
        let done = spawn_blocking(move || agent.settings.current().map(work)).await;
        Ok(done.map_err(io::Error::from)?.map_err(io::Error::other)?)
    }
}

fn allowed(node: &Node, task: Value) -> Result<Task, Refusal> {
    let task = serde_json::from_value(task)?;
    node.check(&task)?;
    Ok(task)
}

/// Passes on what becomes of a task, for as long as the connection lasts.
async fn follow(
    id: u64,
    mut events: watch::Receiver<Event>,
    responses: mpsc::Sender<Response>,
) -> Option<()> {
    let reply = loop {
        let event = events.borrow_and_update().clone();
        match event {
            Event::Started => {}
            Event::Progress(progress) => responses.send(Response::Progress { id, progress }).await.ok()?,
            Event::Done(reply) => break reply,
        }
        if events.changed().await.is_err() {
            break Reply::failed(FailureKind::Error, "the agent has a bug, which its log shows");
        }
    };
    responses.send(Response::Done { id, reply }).await.ok()
}
