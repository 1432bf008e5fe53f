//! The back end for any cluster: the nodes' own disks, reached through `warren agent`. See `docs/pools.md`.
//!
//! An order changes a record (`backend/records`). The `driver` then starts the `work` of that state, which gives
//! each node its `tasks` over a `link`. `fleet` has the links, and `health` says what each agent's disk is fit for.
//! For CSI pools, `drivers` says the same, and `shared` creates and deletes their volumes.

mod driver;
mod drivers;
mod fleet;
mod health;
mod leftovers;
mod link;
mod round;
mod shared;
mod site;
mod tasks;
mod work;

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};

use self::driver::Driver;
use self::site::Site;
use super::records::{self, Storage, View, Watcher, locked};
use super::{Backend, Fault, NotReady, Observation, Opening, Order};
use crate::lifecycle::Reply;
use crate::model::Cluster;

/// Only a name lookup or MUNGE can outlast the runtime, and neither can be interrupted.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(1);
/// For those two.
const BLOCKING_THREADS: usize = 8;

pub struct Nodes(io::Result<Open>);

struct Open {
    site: Arc<Site>,
    view: Mutex<View>,
    running: Option<(Watcher, Runtime)>,
}

impl Nodes {
    /// A node's name must lead to its address.
    pub fn open(opening: Opening) -> Self {
        Self::open_with(opening, |node, port| Ok((node, port).to_socket_addrs()?.collect()))
    }

    pub fn open_with(opening: Opening, resolve: fn(&str, u16) -> io::Result<Vec<SocketAddr>>) -> Self {
        let open = || {
            let mut builder = Builder::new_multi_thread();
            builder.worker_threads(1).max_blocking_threads(BLOCKING_THREADS).thread_name("warren-nodes");
            let runtime = builder.enable_io().enable_time().build()?;
            let site = Arc::new(Site::new(opening, resolve, runtime.handle().clone()));
            let mut driver = Driver::new(site.clone(), runtime.handle().clone());
            let watcher = Watcher::start(site.directory(), move |_| driver.look())?;
            Ok(Open { site, view: Mutex::default(), running: Some((watcher, runtime)) })
        };
        Self(open())
    }

    fn opened(&self) -> Result<&Open, NotReady> {
        let why = |error| format!("a restart, since the nodes back end got no thread: {error}");
        self.0.as_ref().map_err(|error| NotReady::Unavailable(why(error)))
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        if let Some((watcher, runtime)) = self.running.take() {
            drop(watcher);
            runtime.shutdown_timeout(SHUTDOWN_LIMIT);
        }
    }
}

impl Backend for Nodes {
    fn observe(&self) -> Result<Observation, NotReady> {
        let Open { site, view, .. } = self.opened()?;
        records::observe(&**site, &mut locked(view))
    }

    fn apply(&self, order: &Order) -> Result<Reply, Fault> {
        let open = self.opened().map_err(|awaited| Fault::Transient(format!("waiting for {awaited}")))?;
        records::apply(&*open.site, order)
    }

    fn set_cluster(&self, cluster: &Cluster) {
        self.0.iter().for_each(|open| open.site.fleet.set_cluster(cluster));
    }

    fn problems(&self) -> Vec<String> {
        let sites = self.0.iter().map(|open| &open.site);
        let undeleted = |site: &Site| locked(&site.undeleted).values().cloned().collect();
        sites
            .flat_map(|site| [site.fleet.problems(), site.records().problems(), undeleted(site)].concat())
            .collect()
    }
}
