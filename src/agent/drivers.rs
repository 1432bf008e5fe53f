//! This node's CSI pools, and what their errors mean to the runtime.

use std::io::{self, ErrorKind};
use std::time::Duration;

use super::protocol::{Control, FailureKind, Reply};
use super::settings::Node;
use crate::config::PoolKind;
use crate::csi::{Error, Plugin, Pool};
use crate::model::PoolName;

/// It outlasts a reboot, and no other host shares it.
const HOME: &str = "/var/lib/warren-agent";
/// The runtime's orders wait behind a description.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

impl Node {
    pub(super) fn csi_pool(&self, name: &PoolName) -> Option<Pool> {
        let PoolKind::Csi(settings) = &self.config.pools.get(name)?.kind else { return None };
        let directory = settings.path.clone().unwrap_or_else(|| format!("{HOME}/{name}").into());
        Some(Pool::new(settings.clone(), directory))
    }
}

pub fn describe(pool: Pool) -> Result<Plugin, String> {
    Pool { timeout: PROBE_TIMEOUT, ..pool }.probe().map_err(|error| error.to_string())
}

pub fn control(pool: &Pool, control: &Control) -> Reply {
    let outcome = match control {
        Control::Create(wanted) => pool.create(wanted).map(|volume| Some(volume.into())),
        Control::Discard(wanted) => pool.discard(wanted).map(|()| None),
        Control::Delete(volume) => pool.delete(volume).map(|()| None),
        Control::Detach { volume, node_id } => pool.detach(volume, node_id).map(|()| None),
    };
    match outcome {
        Ok(created) => Reply { created, ..Reply::default() },
        Err(error) => Reply::failed(kind(&error), error),
    }
}

pub fn while_mounting(error: Error) -> io::Error {
    let kind = match kind(&error) {
        FailureKind::Busy => ErrorKind::ResourceBusy,
        FailureKind::Interrupted => ErrorKind::Interrupted,
        FailureKind::Refused | FailureKind::Error => ErrorKind::Other,
    };
    io::Error::new(kind, error)
}

/// CSI has no code for a mount that is in use, so any failure that may pass is waited out.
pub fn while_unmounting(error: Error) -> io::Error {
    io::Error::new(if error.is_transient() { ErrorKind::ResourceBusy } else { ErrorKind::Other }, error)
}

/// A driver that is away or full is waited for. One that fails gets a few more tries.
fn kind(error: &Error) -> FailureKind {
    match error {
        Error::Unanswered { .. } | Error::Failed { .. } | Error::Node(_) => FailureKind::Interrupted,
        _ if error.is_transient() => FailureKind::Busy,
        Error::Refused { .. } => FailureKind::Refused,
        _ => FailureKind::Error,
    }
}
