//! The connection to one agent. It is made again for as long as the back end is open, and a task that was under
//! way is then given again.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use crate::agent::channel::{self, ChannelError, Receiver, Sender};
use crate::agent::protocol::{Description, Reply, Request, Response, Task};
use crate::config::Config;
use crate::lifecycle::Progress;
use crate::model::NodeName;

const CONNECT_LIMIT: Duration = Duration::from_secs(3);
/// An agent that is back within this time, as after an upgrade, was never unreachable.
const GRACE: Duration = Duration::from_secs(5);
/// How often an agent that is not ready is asked again.
const RECHECK: Duration = Duration::from_secs(1);
const RECONNECT: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_secs(2))
    .with_jitter()
    .without_max_times();

pub type Resolve = fn(&str, u16) -> io::Result<Vec<SocketAddr>>;

/// The latest news of a task.
#[derive(Clone)]
pub enum Event {
    Sent,
    Progress(Progress),
    Unreachable(Arc<ChannelError>),
    Done(Reply),
}

/// Hears of each description and each loss of the agent, and says whether the agent is ready.
pub trait Observer: Send + 'static {
    fn hear(&mut self, news: Result<Description, Arc<ChannelError>>) -> bool;
}

#[derive(Clone)]
pub struct Link(mpsc::UnboundedSender<Pending>);

struct Pending {
    task: Arc<Task>,
    events: watch::Sender<Event>,
}

impl Link {
    /// The future must be run for as long as the link is used.
    pub fn new(
        node: NodeName,
        config: Arc<Config>,
        resolve: Resolve,
        observer: impl Observer,
    ) -> (Self, impl Future<Output = ()>) {
        let (sender, inbox) = mpsc::unbounded_channel();
        let state = State { inbox, pending: HashMap::new(), count: 0, unreachable: None, observer };
        (Self(sender), state.run(node, config, resolve))
    }

    /// The events end early if another task of the same workflow takes this one's place.
    pub fn perform(&self, task: Arc<Task>) -> watch::Receiver<Event> {
        let (events, receiver) = watch::channel(Event::Sent);
        let _ = self.0.send(Pending { task, events });
        receiver
    }
}

struct State<O> {
    inbox: mpsc::UnboundedReceiver<Pending>,
    /// By the id that they were sent with.
    pending: HashMap<u64, Pending>,
    count: u64,
    unreachable: Option<Arc<ChannelError>>,
    observer: O,
}

impl<O: Observer> State<O> {
    async fn run(mut self, node: NodeName, config: Arc<Config>, resolve: Resolve) {
        let (mut pauses, mut lost) = (RECONNECT.build(), None::<Instant>);
        loop {
            let error = match self.collecting(Box::pin(connect(&node, &config, resolve))).await {
                Ok((sender, receiver)) => {
                    let Err(error) = self.converse(sender, receiver).await;
                    (pauses, lost) = (RECONNECT.build(), Some(Instant::now()));
                    error
                }
                Err(error) => error,
            };
            if lost.is_none_or(|since| since.elapsed() >= GRACE) {
                let error = self.unreachable.insert(error.into()).clone();
                self.observer.hear(Err(error.clone()));
                self.tell_all(&Event::Unreachable(error));
            }
            self.collecting(sleep(pauses.next().unwrap_or_default())).await;
        }
    }

    /// Takes in tasks while there is no connection to send them on.
    async fn collecting<T>(&mut self, work: impl Future<Output = T>) -> T {
        tokio::pin!(work);
        loop {
            tokio::select! {
                done = &mut work => return done,
                Some(pending) = self.inbox.recv() => drop(self.add(pending)),
            }
        }
    }

    fn add(&mut self, new: Pending) -> u64 {
        self.pending.retain(|_, old| old.task.workflow != new.task.workflow && !old.events.is_closed());
        if let Some(error) = &self.unreachable {
            new.events.send_replace(Event::Unreachable(error.clone()));
        }
        self.count += 1;
        self.pending.insert(self.count, new);
        self.count
    }

    fn tell_all(&mut self, event: &Event) {
        self.pending.retain(|_, pending| pending.events.send(event.clone()).is_ok());
    }

    async fn converse(
        &mut self,
        mut sender: Sender,
        mut receiver: Receiver,
    ) -> Result<Infallible, ChannelError> {
        // Half a message must not be dropped, so reading is one long future.
        let (arrivals, mut responses) = mpsc::unbounded_channel();
        let reading = async move {
            loop {
                let _ = arrivals.send(receiver.receive::<Response>().await?);
            }
        };
        let exchanging = async {
            self.unreachable = None;
            self.tell_all(&Event::Sent);
            sender.send(&Request::<&Task>::Describe).await?;
            for (&id, Pending { task, .. }) in &self.pending {
                sender.send(&Request::Perform { id, task: &**task }).await?;
            }
            let mut recheck = None;
            loop {
                tokio::select! {
                    Some(response) = responses.recv() => if !self.receive(response) {
                        recheck = Some(Instant::now() + RECHECK);
                    },
                    Some(pending) = self.inbox.recv() => {
                        let task = pending.task.clone();
                        sender.send(&Request::Perform { id: self.add(pending), task: &*task }).await?;
                    }
                    () = tokio::time::sleep_until(recheck.unwrap_or_else(Instant::now)), if recheck.is_some() => {
                        recheck = None;
                        sender.send(&Request::<&Task>::Describe).await?;
                    }
                }
            }
        };
        tokio::select! {
            ended = reading => ended,
            ended = exchanging => ended,
        }
    }

    /// Says whether the agent can be left alone.
    fn receive(&mut self, response: Response) -> bool {
        match response {
            Response::Description(description) => return self.observer.hear(Ok(description)),
            Response::Progress { id, progress } => {
                self.pending.get(&id).map(|pending| pending.events.send_replace(Event::Progress(progress)));
            }
            Response::Done { id, reply } => {
                // The cause may be a disk that has gone.
                let is_sound = reply.failure.is_none();
                self.pending.remove(&id).map(|pending| pending.events.send_replace(Event::Done(reply)));
                return is_sound;
            }
        }
        true
    }
}

async fn connect(
    node: &NodeName,
    config: &Config,
    resolve: Resolve,
) -> Result<(Sender, Receiver), ChannelError> {
    let (name, port) = (node.clone(), config.agent_port.get());
    let addresses = spawn_blocking(move || resolve(&name, port)).await.map_err(io::Error::from)??;
    let stream = timeout(CONNECT_LIMIT, TcpStream::connect(&*addresses)).await.map_err(io::Error::from)??;
    channel::connect(stream, node, config.munge_socket.clone()).await
}
