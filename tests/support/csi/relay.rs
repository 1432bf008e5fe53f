//! Stands between Warren and a driver. It notes every call, and spoils or holds the ones that a test names.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use prost::bytes::{Buf, BufMut};
use tokio::net::UnixListener;
use tokio::runtime::Runtime;
use tokio::sync::oneshot;
use tonic::body::Body;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::transport::{Endpoint, Server};
use tonic::{Code, Request, Response, Status};

use super::fake::{Fake, Node};

pub enum Behind {
    Fake(Arc<Mutex<Fake>>, Node),
    Socket(PathBuf),
}

enum Fault {
    /// Answered so, without the driver hearing of it.
    Answer(Code, String),
    /// The driver carries it out, and its answer is held back until the sender is dropped.
    Hold(oneshot::Receiver<()>),
}

#[derive(Clone, Debug)]
pub struct Call {
    pub name: String,
    /// What the driver answered, once it has.
    pub code: Option<Code>,
    pub in_flight: bool,
    /// Whether another that changes a volume was in flight when it came.
    pub overlapped: bool,
    is_lost: bool,
}

struct Shared {
    behind: Behind,
    is_down: AtomicBool,
    calls: Mutex<Vec<Call>>,
    faults: Mutex<Vec<(String, Fault)>>,
}

pub struct Relay {
    shared: Arc<Shared>,
    _runtime: Runtime,
}

impl Relay {
    pub fn start(socket: &Path, behind: Behind) -> Self {
        let shared = Arc::new(Shared {
            behind,
            is_down: false.into(),
            calls: Mutex::default(),
            faults: Mutex::default(),
        });
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        let listener = runtime.block_on(async { UnixListener::bind(socket) }).unwrap();
        let connections = futures::stream::poll_fn(move |task| {
            listener.poll_accept(task).map_ok(|(stream, _)| stream).map(Some)
        });
        let served = shared.clone();
        let service = tower::service_fn(move |request: http::Request<Body>| {
            let (shared, path) = (served.clone(), request.uri().path().to_owned());
            let call = tower::service_fn(move |request: Request<Vec<u8>>| {
                // A task of its own goes on when the caller hangs up, as a driver may.
                let task = tokio::spawn(shared.clone().serve(path.clone(), request.into_inner()));
                async { task.await.unwrap().map(Response::new) }
            });
            async move { Ok::<_, Infallible>(tonic::server::Grpc::new(Verbatim).unary(call, request).await) }
        });
        runtime.spawn(Server::builder().serve_with_incoming(service, connections));
        Self { shared, _runtime: runtime }
    }

    /// Spoils the next call by that name that has no fault yet.
    pub fn fail(&self, call: &str, code: Code, message: &str) {
        self.shared.faults.lock().unwrap().push((call.into(), Fault::Answer(code, message.into())));
    }

    /// Holds back the answer to the next call by that name, until the result is dropped.
    pub fn hold(&self, call: &str) -> oneshot::Sender<()> {
        let (release, released) = oneshot::channel();
        self.shared.faults.lock().unwrap().push((call.into(), Fault::Hold(released)));
        release
    }

    /// The answers that are being held back are lost, as they are when a driver dies.
    pub fn set_down(&self, is_down: bool) {
        self.shared.is_down.store(is_down, Relaxed);
        self.shared
            .calls
            .lock()
            .unwrap()
            .iter_mut()
            .for_each(|call| call.is_lost |= is_down && call.in_flight);
    }

    /// The calls that change a volume.
    pub fn calls(&self) -> Vec<Call> {
        self.shared.calls.lock().unwrap().iter().filter(|call| changes(&call.name)).cloned().collect()
    }

    pub fn count(&self, name: &str) -> usize {
        self.calls().iter().filter(|call| call.name == name).count()
    }

    pub fn is_holding(&self, name: &str) -> bool {
        self.calls().iter().any(|call| call.name == name && call.in_flight && call.code.is_some())
    }
}

fn changes(call: &str) -> bool {
    call.ends_with("Volume")
}

impl Shared {
    async fn serve(self: Arc<Self>, path: String, request: Vec<u8>) -> Result<Vec<u8>, Status> {
        let name = path.rsplit('/').next().unwrap();
        let number = {
            let mut calls = self.calls.lock().unwrap();
            let overlapped = calls.iter().any(|call| call.in_flight && changes(&call.name));
            calls.push(Call { name: name.into(), code: None, in_flight: true, overlapped, is_lost: false });
            calls.len() - 1
        };
        let fault = {
            let mut faults = self.faults.lock().unwrap();
            faults.iter().position(|(call, _)| call == name).map(|found| faults.remove(found).1)
        };
        let answer = match (&fault, &self.behind) {
            (Some(Fault::Answer(Code::Ok, _)), _) => Ok(Vec::new()),
            (Some(Fault::Answer(code, message)), _) => Err(Status::new(*code, message)),
            (_, Behind::Fake(..)) if self.is_down.load(Relaxed) => Err(Status::unavailable("it is down")),
            (_, Behind::Fake(fake, node)) => fake.lock().unwrap().answer(node, name, &request),
            (_, Behind::Socket(socket)) => forward(socket, &path, request).await,
        };
        self.calls.lock().unwrap()[number].code =
            Some(answer.as_ref().map_or_else(Status::code, |_| Code::Ok));
        if let Some(Fault::Hold(released)) = fault {
            released.await.ok();
        }
        let call = &mut self.calls.lock().unwrap()[number];
        call.in_flight = false;
        if call.is_lost { Err(Status::unknown("the driver died")) } else { answer }
    }
}

async fn forward(socket: &Path, path: &str, request: Vec<u8>) -> Result<Vec<u8>, Status> {
    let channel = Endpoint::from_shared(format!("unix://{}", socket.display())).unwrap().connect().await;
    let mut client =
        tonic::client::Grpc::new(channel.map_err(|error| Status::unavailable(error.to_string()))?);
    client.ready().await.unwrap();
    client.unary(Request::new(request), path.parse().unwrap(), Verbatim).await.map(Response::into_inner)
}

/// Leaves messages as the bytes that they are, so that a real driver reads just what Warren wrote.
struct Verbatim;

impl Codec for Verbatim {
    type Encode = Vec<u8>;
    type Decode = Vec<u8>;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Verbatim {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Verbatim {
    type Item = Vec<u8>;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Vec<u8>>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining()).into()))
    }
}
