//! The agent's own configuration, which bounds whatever it is asked.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use nix::unistd::User;

use crate::config::{BackendKind, Config, ConfigError};
use crate::model::NodeName;

pub struct Settings {
    node: NodeName,
    file: PathBuf,
    /// SlurmUser, on a host that has Slurm.
    slurm_user: fn() -> Option<u32>,
    last_good: Mutex<Option<Arc<Node>>>,
}

/// This node, as the configuration has it.
pub struct Node {
    pub name: NodeName,
    /// With only the pools that this node is in.
    pub config: Config,
    /// The uid that the agent obeys.
    pub runtime_user: u32,
}

/// Each completes "waiting for ...".
#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error("its configuration: {0}")]
    Config(#[from] ConfigError),
    #[error("{} to say backend = \"nodes\"", .0.display())]
    OtherBackend(PathBuf),
    #[error("the account {0}, or for rabbit.runtime_user to name the user that the scheduler runs as")]
    NoUser(String),
}

impl Settings {
    pub fn new(node: NodeName, file: PathBuf, slurm_user: fn() -> Option<u32>) -> Self {
        Self { node, file, slurm_user, last_good: Mutex::default() }
    }

    /// Reads the file again, so that no change needs a restart. A bad file leaves the last good one in force.
    pub(super) fn current(&self) -> Result<Arc<Node>, SettingsError> {
        let loaded = self.load();
        let mut last_good = self.last_good.lock().unwrap_or_else(PoisonError::into_inner);
        match (loaded, &*last_good) {
            (Ok(node), _) => Ok(last_good.insert(node.into()).clone()),
            (Err(error), None) => Err(error),
            (Err(error), Some(node)) => {
                tracing::warn!("keeping the last good configuration while waiting for {error}");
                Ok(node.clone())
            }
        }
    }

    fn load(&self) -> Result<Node, SettingsError> {
        let mut config = Config::load(&self.file)?;
        if config.backend != BackendKind::Nodes {
            return Err(SettingsError::OtherBackend(self.file.clone()));
        }
        config.pools.retain(|_, pool| pool.has(&self.node));
        config.pools.values_mut().for_each(|pool| pool.nodes = None);
        let uid = |user: &str| {
            let by_name = || Some(User::from_name(user).ok()??.uid.into());
            user.parse().ok().or_else(by_name).ok_or_else(|| SettingsError::NoUser(user.into()))
        };
        let runtime_user = match &config.runtime_user {
            Some(user) => uid(user)?,
            None => (self.slurm_user)().map_or_else(|| uid("flux"), Ok)?,
        };
        Ok(Node { name: self.node.clone(), config, runtime_user })
    }
}
