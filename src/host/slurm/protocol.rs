//! Messages to `warren serve`: one line of JSON each way, on its socket or on `listen`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use super::hook::Hook;
use crate::engine::Query;
use crate::model::JobId;
use crate::runtime::Response;

/// Either end may be of a later release, so variants are only added.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    /// From whoever the kernel says.
    Query(Query),
    /// A MUNGE credential that holds a query. No other request is taken on `listen`.
    Signed(String),
    // The rest are taken only from root and SlurmUser.
    Hook {
        hook: Hook,
        job: JobId,
    },
    /// A job with directives is on its way into the queue. There is no reply.
    Submitted,
    /// The words that Slurm gave to `get_status`.
    Status(Vec<String>),
    /// Read the whole queue now, for a command of this version.
    Reconcile(String),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Reply {
    Done(Response),
    /// A response that only the signer of the request can read.
    Sealed(String),
    /// Send the same request again.
    Again,
    /// What Warren is waiting for, without which it cannot even take the request.
    Outage(String),
}

pub(super) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The service's socket. It is named for the host, since two controllers may share a `state_dir`.
pub(super) struct SocketPath {
    _directory: File,
    /// Goes through the directory's descriptor, because a socket's address holds only 107 bytes.
    pub path: PathBuf,
}

impl SocketPath {
    pub fn new(state_dir: &Path) -> io::Result<Self> {
        let directory = File::from(rustix::fs::open(
            state_dir,
            rustix::fs::OFlags::PATH | rustix::fs::OFlags::CLOEXEC,
            0.into(),
        )?);
        let path = format!("/proc/self/fd/{}/{}.sock", directory.as_raw_fd(), host_name()).into();
        Ok(Self { _directory: directory, path })
    }
}

/// Never blocks: a service that has stopped accepting connections counts as down.
pub(super) fn connect(state_dir: &Path) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(&SocketPath::new(state_dir)?.path)?)?;
    let stream = UnixStream::from(socket);
    stream.set_nonblocking(false).map(|()| stream)
}

pub(super) fn send(stream: &mut impl Write, request: &Request) -> io::Result<()> {
    stream.write_all(&[serde_json::to_vec(request)?, b"\n".into()].concat())
}

pub(super) fn exchange(mut stream: impl Read + Write, request: &Request) -> io::Result<Reply> {
    send(&mut stream, request)?;
    Ok(serde_json::from_reader(io::BufReader::new(stream))?)
}
