//! The service's listeners. They find out who is asking, and pass requests on to the service's main thread.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{sleep, timeout};

use super::credential::{self, CredentialError, Signed};
use super::hook::Hook;
use super::protocol::{Reply, Request, SocketPath};
use super::relay::{self, Words};
use super::slurm_conf::SlurmConf;
use crate::engine::{Query, QueryError};
use crate::model::JobId;
use crate::runtime::{Response, operator};
use crate::sys::context::{Context, done_if};

/// More than MUNGE's largest credential.
const LONGEST_REQUEST: u64 = 1536 * 1024;
/// How long a caller may take to send its request, or to take its answer.
const TRANSFER: Duration = Duration::from_secs(10);
/// For callers other than root and SlurmUser, so that they cannot use up the descriptors that hooks need.
const MOST_CALLERS: usize = 512;
/// How long `get_status` is kept waiting, and how long its answer waits for a caller who has gone away.
const RELAY_WAIT: Duration = Duration::from_millis(20);
const RELAY_EXPIRY: Duration = Duration::from_secs(300);

/// A request from a caller who has the right to make it.
pub(super) enum Call {
    Query { caller: u32, query: Query },
    Hook(Hook, JobId),
    Submitted,
    Listing(Option<JobId>),
    Reconcile { version: String },
}

type Relayed = Shared<BoxFuture<'static, Arc<Reply>>>;

pub(super) struct Server {
    forward: Box<dyn Fn(Call, oneshot::Sender<Response>) + Send + Sync>,
    conf: watch::Receiver<Option<Arc<SlurmConf>>>,
    callers: Arc<Semaphore>,
    /// The queries that came through `bbstat`, by their words.
    relayed: Mutex<HashMap<Vec<String>, Relayed>>,
}

impl Server {
    pub fn new(
        conf: watch::Receiver<Option<Arc<SlurmConf>>>,
        forward: impl Fn(Call, oneshot::Sender<Response>) + Send + Sync + 'static,
    ) -> Arc<Self> {
        let callers = Arc::new(Semaphore::new(MOST_CALLERS));
        Arc::new(Self { forward: Box::new(forward), conf, callers, relayed: Mutex::default() })
    }

    /// The caller holds the lease, so any socket that is there is a dead service's.
    pub fn listen_on_socket(self: Arc<Self>, state_dir: &Path) -> io::Result<()> {
        let socket = SocketPath::new(state_dir)?;
        done_if(io::ErrorKind::NotFound, fs::remove_file(&socket.path))?;
        let listener = UnixListener::bind(&socket.path).cannot("make a socket in", state_dir)?;
        fs::set_permissions(&socket.path, Permissions::from_mode(0o666))?;
        tokio::spawn(async move {
            loop {
                match listener.accept().await.and_then(|(stream, _)| Ok((stream.peer_cred()?.uid(), stream)))
                {
                    Ok((uid, stream)) => self.accept(stream, Some(uid)),
                    Err(_) => sleep(RELAY_WAIT).await,
                }
            }
        });
        Ok(())
    }

    /// On the first of the addresses that is this host's.
    pub fn listen_on_network(self: Arc<Self>, addresses: &[String]) -> io::Result<()> {
        let resolved = addresses.iter().flat_map(std::net::ToSocketAddrs::to_socket_addrs).flatten();
        let listener = std::net::TcpListener::bind(&resolved.collect::<Vec<_>>()[..])?;
        listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(listener)?;
        tokio::spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => self.accept(stream, None),
                    Err(_) => sleep(RELAY_WAIT).await,
                }
            }
        });
        Ok(())
    }

    fn accept(
        self: &Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        uid: Option<u32>,
    ) {
        let (server, permit) = (self.clone(), self.callers.clone().try_acquire_owned());
        if permit.is_ok() || is_trusted(uid) {
            tokio::spawn(async move { (server.serve(stream, uid).await, permit) });
        }
    }

    async fn serve(
        self: Arc<Self>,
        mut stream: impl AsyncRead + AsyncWrite + Unpin,
        uid: Option<u32>,
    ) -> io::Result<()> {
        let mut line = Vec::new();
        timeout(TRANSFER, BufReader::new((&mut stream).take(LONGEST_REQUEST)).read_until(b'\n', &mut line))
            .await??;
        let reply = match (serde_json::from_slice(&line), uid) {
            (Err(_), _) => Reply::Done(Response::error(CredentialError::UnknownQuery)).into(),
            (Ok(Request::Query(query)), Some(caller)) => {
                self.call(Call::Query { caller, query }).await.into()
            }
            (Ok(Request::Signed(signed)), _) => {
                self.query(move |conf| credential::verify(conf, &signed)).await.into()
            }
            (Ok(Request::Status(words)), _) if is_trusted(uid) => self.status(words).await,
            (Ok(Request::Hook { hook, job }), _) if is_trusted(uid) => {
                self.call(Call::Hook(hook, job)).await.into()
            }
            (Ok(Request::Submitted), _) if is_trusted(uid) => self.call(Call::Submitted).await.into(),
            (Ok(Request::Reconcile(version)), _) if is_trusted(uid) => {
                self.call(Call::Reconcile { version }).await.into()
            }
            (Ok(_), _) => Reply::Done(Response::error(QueryError::NotAdministrator)).into(),
        };
        timeout(TRANSFER, stream.write_all(&serde_json::to_vec(&reply)?)).await?
    }

    async fn call(&self, call: Call) -> Reply {
        let (sender, response) = oneshot::channel();
        (self.forward)(call, sender);
        response.await.map_or(Reply::Again, Reply::Done)
    }

    /// For a caller whom the kernel cannot name.
    async fn query(
        self: Arc<Self>,
        identify: impl FnOnce(&SlurmConf) -> Result<(u32, Signed), CredentialError> + Send + 'static,
    ) -> Reply {
        let mut conf = self.conf.clone();
        let conf = timeout(TRANSFER, async { conf.wait_for(Option::is_some).await.ok()?.clone() }).await;
        let Ok(Some(conf)) = conf else {
            return Reply::Done(Response::Unready("Warren is waiting for slurmctld".into()));
        };
        match tokio::task::spawn_blocking(move || identify(&conf)).await {
            Ok(Ok((caller, Signed { query, reply_key }))) => {
                match (self.call(Call::Query { caller, query }).await, reply_key) {
                    (Reply::Done(response), Some(key)) => {
                        key.seal(&response).map_or(Reply::Again, Reply::Sealed)
                    }
                    (reply, _) => reply,
                }
            }
            // A new credential may do. MUNGE takes each once, and an earlier service may have died with this one.
            Ok(Err(error @ CredentialError::Munge(_))) => Reply::Done(Response::Unready(error.to_string())),
            Ok(Err(error)) => Reply::Done(Response::error(error)),
            Err(error) => Reply::Done(Response::error(error)),
        }
    }

    async fn status(self: Arc<Self>, words: Vec<String>) -> Arc<Reply> {
        let relayed = || self.relayed.lock().unwrap_or_else(PoisonError::into_inner);
        let query = match relay::parse(&words.iter().map(String::as_str).collect::<Vec<_>>()) {
            Words::Listing(only) => return self.call(Call::Listing(only)).await.into(),
            Words::Signed(signed) => {
                let signed = signed.to_owned();
                self.clone().query(move |conf| credential::verify(conf, &signed)).boxed()
            }
            Words::Plain { uid, query } => {
                let query = query.to_owned();
                self.clone().query(move |conf| credential::trust(conf, uid, &query)).boxed()
            }
        };
        let start = || {
            let (reply, server, words) = (query.map(Arc::new).boxed().shared(), self.clone(), words.clone());
            // Drives the query between the caller's visits.
            tokio::spawn(
                reply.clone().then(|_| sleep(RELAY_EXPIRY)).map(move |()| {
                    server.relayed.lock().unwrap_or_else(PoisonError::into_inner).remove(&words)
                }),
            );
            reply
        };
        let reply = relayed().entry(words.clone()).or_insert_with(start).clone();
        let reply = timeout(RELAY_WAIT, reply).await.inspect(|_| drop(relayed().remove(&words)));
        reply.unwrap_or(Reply::Again.into())
    }
}

fn is_trusted(uid: Option<u32>) -> bool {
    uid.is_some_and(|uid| uid == 0 || uid == operator())
}
