//! A CSI pool as one node uses it.

use std::fs::DirBuilder;
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::error::Error;
use super::holding::Place;
use super::lock::Lock;
use super::volume::{Handle, Name, Plugin, Wanted};
use super::work::{Operation, Request};
use crate::config::CsiPool;
use crate::model::Owner;
use crate::sys::context::Context;

#[derive(Clone, Debug)]
pub struct Pool {
    pub settings: CsiPool,
    /// This pool's own, for records and staging. It must outlast a reboot, and the driver must see it.
    pub directory: PathBuf,
    /// The `warren` command.
    pub program: PathBuf,
    /// For each call, and for a volume's turn.
    pub timeout: Duration,
}

impl Pool {
    pub fn new(settings: CsiPool, directory: PathBuf) -> Self {
        // This very program, even if an upgrade has replaced its file.
        Self { settings, directory, program: "/proc/self/exe".into(), timeout: Duration::from_secs(120) }
    }

    /// Fails at once if the driver is not there.
    pub fn probe(&self) -> Result<Plugin, Error> {
        self.run(Operation::Probe)
    }

    pub fn create(&self, wanted: &Wanted) -> Result<Handle, Error> {
        self.run(Operation::Create(wanted.clone()))
    }

    /// Deletes a volume that no node has mounted.
    pub fn delete(&self, volume: &Handle) -> Result<(), Error> {
        self.run(Operation::Delete(volume.clone()))
    }

    /// Deletes whatever came of a [`Self::create`] whose outcome is unknown.
    pub fn discard(&self, wanted: &Wanted) -> Result<(), Error> {
        self.run(Operation::Discard(wanted.clone()))
    }

    /// Releases the claim of another node, which is dead. Only for a driver that [`Plugin::attaches`].
    pub fn detach(&self, volume: &Handle, node_id: &str) -> Result<(), Error> {
        self.run(Operation::Detach { volume: volume.clone(), node_id: node_id.into() })
    }

    /// Attaches and stages the volume unless it is in use here, and publishes it at `target`, whose parent
    /// must exist. `owner` is the volume's, who may not be the job's. Even a failure needs an [`Self::unmount`].
    pub fn mount(&self, volume: &Handle, target: &Path, owner: Owner) -> Result<(), Error> {
        self.run(Operation::Mount { volume: volume.clone(), target: target.into(), owner })
    }

    /// Unpublishes and removes `target`. If that was the volume's last use here, unstages and detaches it.
    /// `lazily`, it succeeds even while files there are open.
    pub fn unmount(&self, name: &Name, target: &Path, lazily: bool) -> Result<(), Error> {
        let (lock, place) = (self.lock(name)?, Place::of(&self.directory, name));
        match place.load()? {
            Some(holding) if holding.targets.contains(target) => {
                self.run_holding(Some(lock), Operation::Unmount { holding, target: target.into(), lazily })
            }
            Some(_) => Ok(()),
            None => Ok(place.remove()?),
        }
    }

    fn run<T: DeserializeOwned>(&self, operation: Operation) -> Result<T, Error> {
        // Whoever waits does so here and dies with us. A child that waited could act after a later order.
        self.run_holding(operation.volume().map(|name| self.lock(name)).transpose()?, operation)
    }

    fn run_holding<T: DeserializeOwned>(&self, lock: Option<Lock>, operation: Operation) -> Result<T, Error> {
        let request = Request {
            settings: self.settings.clone(),
            directory: self.directory.clone(),
            timeout: self.timeout,
            operation,
        };
        let request = serde_json::to_vec(&request).map_err(io::Error::from)?;
        let mut child = Command::new(&self.program)
            .arg0("warren")
            .args(["work", "csi"])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // This is how it comes to hold the lock.
            .stderr(lock.as_ref().map(Lock::share).transpose()?.map_or_else(Stdio::null, Stdio::from))
            .spawn()
            .cannot("start", &self.program)?;
        // If this fails the child gives no answer, which is reported once it has ended.
        child.stdin.take().map(|mut input| input.write_all(&request));
        let output = child.wait_with_output()?;
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| {
            Err(Error::Node(format!(
                "the process that calls the CSI driver gave no answer ({})",
                output.status
            )))
        })
    }

    fn lock(&self, name: &Name) -> Result<Lock, Error> {
        // A staged volume is for nobody's eyes until it is published.
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.directory)
            .cannot("make", &self.directory)?;
        Lock::take(self.directory.join(format!("{name}.lock")), self.timeout)
    }
}
