//! The one way out of the hosts' network: from the management host to an API server on the machine's loopback.

use std::fs::File;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::path::Path;
use std::{io, thread};

use anyhow::Context;
use kube::config::Kubeconfig;
use rustix::thread::move_into_link_name_space;

/// The address of the current context's server.
pub(super) fn api_server(kubeconfig: Option<&Path>) -> anyhow::Result<SocketAddr> {
    let find = || {
        let file = Kubeconfig::read_from(kubeconfig?).ok()?;
        let context =
            file.contexts.iter().find(|named| Some(&named.name) == file.current_context.as_ref())?;
        let name = &context.context.as_ref()?.cluster;
        let cluster = file.clusters.iter().find(|named| named.name == *name)?.cluster.as_ref()?;
        let url: http::Uri = cluster.server.as_ref()?.parse().ok()?;
        let mut addresses = (url.host()?, url.port_u16().unwrap_or(443)).to_socket_addrs().ok()?;
        addresses.find(|address| address.is_ipv4() && address.ip().is_loopback())
    };
    find().context(
        "the hosts have no way out, so rabbit.kubeconfig must name a server on this machine's loopback",
    )
}

/// Passes the connections that are made to `address` in that network namespace on to the same address here.
pub(super) fn start(namespace: &Path, address: SocketAddr) -> io::Result<()> {
    let namespace = File::open(namespace)?;
    // A socket stays in the namespace of the thread that made it.
    let listen = thread::spawn(move || {
        move_into_link_name_space(namespace.as_fd(), None)?;
        TcpListener::bind(address)
    });
    let listener = listen.join().map_err(|_| io::ErrorKind::Other)??;
    thread::spawn(move || listener.incoming().for_each(|near| _ = near.and_then(|near| join(near, address))));
    Ok(())
}

fn join(near: TcpStream, address: SocketAddr) -> io::Result<()> {
    let far = TcpStream::connect(address)?;
    for (mut from, mut to) in [(near.try_clone()?, far.try_clone()?), (far, near)] {
        to.set_nodelay(true)?;
        thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
    }
    Ok(())
}
