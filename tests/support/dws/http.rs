//! As much of an HTTP server as the webhook and the proxy need. Their only peers are known programs.

use std::collections::HashMap;
use std::io::BufRead;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// The path and the query.
    pub target: String,
    pub content_type: String,
    pub body: Vec<u8>,
}

impl Request {
    pub fn read(stream: &mut impl BufRead) -> Option<Self> {
        let mut head = stream.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let first = head.next()?;
        let mut words = first.split(' ').map(str::to_owned);
        let mut headers: HashMap<String, String> = head
            .filter_map(|line| line.split_once(": ").map(|(key, value)| (key.to_lowercase(), value.into())))
            .collect();
        let mut body = vec![0; headers.get("content-length").map_or(Ok(0), |length| length.parse()).ok()?];
        stream.read_exact(&mut body).ok()?;
        let content_type = headers.remove("content-type").unwrap_or_default();
        Some(Self { method: words.next()?, target: words.next()?, content_type, body })
    }

    pub fn is_watch(&self) -> bool {
        self.target.contains("watch=true")
    }
}

/// Serves each connection to a free loopback port on a thread of its own, until it is dropped.
pub struct Listener {
    pub address: SocketAddr,
    is_closed: Arc<AtomicBool>,
}

impl Listener {
    pub fn start(serve: impl Fn(TcpStream) + Send + Sync + 'static) -> Self {
        let socket = TcpListener::bind("127.0.0.1:0").unwrap();
        let listener = Self { address: socket.local_addr().unwrap(), is_closed: Arc::default() };
        let (is_closed, serve) = (listener.is_closed.clone(), Arc::new(serve));
        std::thread::spawn(move || {
            for stream in socket.incoming().flatten().take_while(|_| !is_closed.load(Ordering::SeqCst)) {
                let serve = serve.clone();
                let _ = stream.set_nodelay(true);
                std::thread::spawn(move || serve(stream));
            }
        });
        listener
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.is_closed.store(true, Ordering::SeqCst);
        // Wakes the thread that accepts.
        let _ = TcpStream::connect(self.address);
    }
}
