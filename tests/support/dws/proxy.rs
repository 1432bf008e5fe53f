//! Stands between one back end and the API server, to make the server look hostile.

use std::io::{self, BufReader, Write};
use std::net::{Shutdown, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use serde_json::json;
use tempfile::TempDir;

use super::http::{Listener, Request};
use super::server::kubeconfig_for;
use super::{Client, TestCluster};

/// What becomes of one request.
#[derive(Clone, Copy)]
pub enum Meddling {
    Pass,
    /// Answer with this status, and for 429 with a Retry-After of one second.
    Refuse(u16),
    /// Answer with this in the server's place.
    Answer(fn() -> String),
    /// Accept a watch, and end it with an error event that has this code.
    FailWatch(u16),
    /// Pass it on, and hang up instead of answering.
    LoseAnswer,
    /// Pass on half of the first line of the answer, and hang up.
    CutShort,
    /// Pass each line of the answer through this.
    Rewrite(fn(String) -> String),
}

type Meddler = Arc<dyn Fn(&Request) -> Meddling + Send + Sync>;

pub struct Proxy {
    shared: Arc<Shared>,
    home: TempDir,
    _listener: Listener,
}

struct Shared {
    upstream: Client,
    meddler: Mutex<Meddler>,
    watches: Mutex<Vec<TcpStream>>,
    requests: Mutex<Vec<Request>>,
}

impl Proxy {
    pub fn to(cluster: &TestCluster) -> Self {
        let shared = Arc::new(Shared {
            upstream: Client::new(cluster.kubeconfig()),
            meddler: Mutex::new(Arc::new(|_| Meddling::Pass)),
            watches: Mutex::default(),
            requests: Mutex::default(),
        });
        let serving = shared.clone();
        let listener = Listener::start(move |stream| {
            let _ = serving.serve(&stream);
            let _ = stream.shutdown(Shutdown::Both);
        });
        let kubeconfig =
            kubeconfig_for(json!({ "server": format!("http://{}", listener.address) }), json!({}));
        let proxy = Self { shared, home: TempDir::new().unwrap(), _listener: listener };
        std::fs::write(proxy.kubeconfig(), kubeconfig).unwrap();
        proxy
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.home.path().join("kubeconfig")
    }

    /// Decides on every request from now on. It may block, to hold one back.
    pub fn intercept(&self, meddler: impl Fn(&Request) -> Meddling + Send + Sync + 'static) {
        *self.shared.meddler.lock().unwrap() = Arc::new(meddler);
    }

    pub fn behave(&self) {
        self.intercept(|_| Meddling::Pass);
    }

    pub fn drop_watches(&self) {
        for watch in self.shared.watches.lock().unwrap().drain(..) {
            let _ = watch.shutdown(Shutdown::Both);
        }
    }

    /// All so far, whatever became of them.
    pub fn requests(&self) -> Vec<Request> {
        self.shared.requests.lock().unwrap().clone()
    }
}

impl Shared {
    fn serve(&self, mut stream: &TcpStream) -> io::Result<()> {
        let Some(request) = Request::read(&mut BufReader::new(stream)) else { return Ok(()) };
        if request.is_watch() {
            self.watches.lock().unwrap().push(stream.try_clone()?);
        }
        let meddler = self.meddler.lock().unwrap().clone();
        self.requests.lock().unwrap().push(request.clone());
        let meddling = meddler(&request);
        let head = |code: u16| format!("HTTP/1.1 {code} -\r\nconnection: close\r\nretry-after: 1\r\n\r\n");
        let status =
            |code: u16| json!({ "kind": "Status", "code": code, "message": format!("injected {code}") });
        let (code, mut lines) = match meddling {
            Meddling::Refuse(code) => return write!(stream, "{}{}", head(code), status(code)),
            Meddling::Answer(body) => return write!(stream, "{}{}", head(200), body()),
            Meddling::FailWatch(code) => {
                return writeln!(
                    stream,
                    "{}{}",
                    head(200),
                    json!({ "type": "ERROR", "object": status(code) })
                );
            }
            _ => (self.upstream.send(&request.method, &request.target, &request.content_type, request.body))
                .map_err(|error| io::Error::other(error.message))?,
        };
        if matches!(meddling, Meddling::LoseAnswer) {
            return Ok(());
        }
        stream.write_all(head(code).as_bytes())?;
        match meddling {
            Meddling::CutShort => {
                lines.take(1).try_for_each(|line| stream.write_all(&line[..line.len() / 2]))
            }
            Meddling::Rewrite(rewrite) => lines
                .try_for_each(|line| stream.write_all(rewrite(String::from_utf8(line).unwrap()).as_bytes())),
            _ => lines.try_for_each(|line| stream.write_all(&line)),
        }
    }
}
