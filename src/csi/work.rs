//! `warren work csi`: one operation, with its request on standard input and its answer on standard output.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::controller;
use super::driver::Driver;
use super::error::Error;
use super::holding::Holding;
use super::node::Node;
use super::volume::{Handle, Name, Wanted};
use crate::config::CsiPool;
use crate::model::Owner;

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub settings: CsiPool,
    pub directory: PathBuf,
    pub timeout: Duration,
    pub operation: Operation,
}

#[derive(Serialize, Deserialize)]
pub enum Operation {
    Probe,
    Create(Wanted),
    Delete(Handle),
    Discard(Wanted),
    Detach { volume: Handle, node_id: String },
    Mount { volume: Handle, target: PathBuf, owner: Owner },
    Unmount { holding: Holding, target: PathBuf, lazily: bool },
}

impl Operation {
    pub fn volume(&self) -> Option<&Name> {
        match self {
            Self::Probe => None,
            Self::Create(Wanted { name, .. }) | Self::Discard(Wanted { name, .. }) => Some(name),
            Self::Unmount { holding, .. } => Some(&holding.volume.name),
            Self::Delete(volume) | Self::Detach { volume, .. } | Self::Mount { volume, .. } => {
                Some(&volume.name)
            }
        }
    }
}

pub fn work() -> io::Result<()> {
    let Request { settings, directory, timeout, operation } = serde_json::from_reader(io::stdin().lock())?;
    let driver = match Driver::new(settings, timeout) {
        Ok(driver) if matches!(operation, Operation::Probe) => driver.without_retries(),
        Ok(driver) => driver,
        Err(error) => return answer::<()>(Err(error.into())),
    };
    let node = Node { driver: &driver, directory: &directory, timeout };
    match operation {
        Operation::Probe => answer(controller::probe(&driver)),
        Operation::Create(wanted) => answer(controller::create(&driver, &wanted)),
        Operation::Delete(volume) => answer(controller::delete(&driver, &volume)),
        Operation::Discard(wanted) => answer(controller::discard(&driver, &wanted)),
        Operation::Detach { volume, node_id } => answer(controller::detach(&driver, &volume, &node_id)),
        Operation::Mount { volume, target, owner } => answer(node.mount(&volume, &target, owner)),
        Operation::Unmount { holding, target, lazily } => answer(node.unmount(holding, &target, lazily)),
    }
}

fn answer<T: Serialize>(outcome: Result<T, Error>) -> io::Result<()> {
    io::stdout().write_all(&serde_json::to_vec(&outcome)?)
}
