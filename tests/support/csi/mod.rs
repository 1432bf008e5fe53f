//! Storage behind a CSI driver, ours or a real one, and that driver on each node.
//!
//! `WARREN_TEST_HOSTPATH` names csi-driver-host-path's program. `WARREN_TEST_CEPHCSI` names ceph-csi's, and
//! `CEPH_CSI` a JSON file with the `parameters` and `secrets` of a CephFS that `ceph` can administer.

mod fake;
mod real;
mod relay;

use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

pub use fake::{Abilities, KEY};
use fake::{Fake, Node};
pub use real::{Access, Real};
use relay::Behind;
pub use relay::Relay;

use crate::agents::{Agents, Process, eventually};

#[derive(Clone, Copy)]
pub enum Kind {
    Fake(Abilities),
    Real(Real),
}

pub const FAKE: Kind = Kind::Fake(Abilities { attaches: true, stages: true });

pub struct Storage {
    kind: Kind,
    fake: Option<Arc<Mutex<Fake>>>,
    pub access: Access,
    pub secrets_file: PathBuf,
    /// What is not Ceph's is below this, in a directory for each driver.
    data: PathBuf,
}

impl Storage {
    /// `None`, having said so, if the test must be skipped.
    pub fn new(kind: Kind, home: &Path) -> Option<Self> {
        let (data, secrets_file) = (home.join("data"), home.join("secrets.json"));
        let (access, fake) = match kind {
            Kind::Real(real) => (real.access()?, None),
            Kind::Fake(abilities) => {
                let access = Access { secrets: [("key".into(), KEY.into())].into(), ..Access::default() };
                (access, Some(Arc::new(Mutex::new(Fake::new(abilities, data.join("all"))))))
            }
        };
        fs::create_dir(&data).unwrap();
        access.write_secrets(&secrets_file);
        Some(Self { kind, fake, access, secrets_file, data })
    }

    /// Serves at `socket`, and mounts in the mount namespace of the process `pid`.
    pub fn plugin(&self, node: &str, pid: u32, socket: &Path) -> Plugin {
        let (own, data) = (self.data.with_file_name(format!("driver-{node}.sock")), self.data.join(node));
        let behind = self.fake.clone().map(|fake| Behind::Fake(fake, Node { id: node.into(), pid }));
        fs::remove_file(socket).ok();
        let relay = Relay::start(socket, behind.unwrap_or(Behind::Socket(own.clone())));
        let command = match self.kind {
            Kind::Real(real) => {
                [vec![format!("--mount=/proc/{pid}/ns/mnt")], real.command(node, &own, &data)].concat()
            }
            Kind::Fake(_) => Vec::new(),
        };
        let mut plugin = Plugin { relay, command, socket: own, process: None };
        plugin.start();
        plugin
    }

    /// Adds the CSI pool `shared` on these nodes.
    pub fn join(&self, agents: &Agents, nodes: &[&str]) -> Vec<Plugin> {
        let pool = agents.path("pool");
        let table = self.access.table(&pool.join("csi.sock"), &self.secrets_file);
        let keys =
            format!("nodes = '{}'\npath = {:?}\nrelease_after = '1h'", nodes.join(","), pool.join("csi"));
        agents.edit_config("[rabbit.pools.disk]", &format!("{table}{keys}\n[rabbit.pools.disk]"));
        nodes.iter().map(|node| self.plugin_on(agents, node)).collect()
    }

    pub fn plugin_on(&self, agents: &Agents, node: &str) -> Plugin {
        self.plugin(node, agents.pid(node), &agents.path(&format!("disks/{node}/csi.sock")))
    }

    /// How many volumes it holds, by a look at the storage and not at the driver.
    pub fn volumes(&self) -> usize {
        if let Kind::Real(Real::CephFs) = self.kind {
            return self.access.subvolumes();
        }
        let entries = |directory: &Path| fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
        entries(&self.data).flat_map(|driver| entries(&driver)).filter(|entry| entry.is_dir()).count()
    }
}

/// A driver on one node.
pub struct Plugin {
    pub relay: Relay,
    /// For `nsenter`. Ours runs inside the relay, and has none.
    command: Vec<String>,
    socket: PathBuf,
    process: Option<Process>,
}

impl Plugin {
    pub fn start(&mut self) {
        if !self.command.is_empty() {
            let log =
                File::options().create(true).append(true).open(self.socket.with_extension("log")).unwrap();
            let mut process =
                Process(Command::new("nsenter").args(&self.command).stderr(log).spawn().unwrap());
            eventually("the driver listens", || {
                assert_eq!(process.0.try_wait().unwrap(), None);
                UnixStream::connect(&self.socket).is_ok()
            });
            self.process = Some(process);
        }
        self.relay.set_down(false);
    }

    pub fn kill(&mut self) {
        self.relay.set_down(true);
        self.process = None;
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(self.socket.with_extension("log")).unwrap_or_default();
            let errors = Vec::from_iter(log.lines().filter(|line| !line.starts_with('I')));
            eprintln!("{:?}\n{}", self.relay.calls(), errors.join("\n"));
        }
    }
}
