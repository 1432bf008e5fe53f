//! Which service runs, where several could: on two controllers that share `state_dir`, or one from the unit
//! and one from the timer. The holder has a lock on `records/lease`, in which it has written who it is.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::protocol::host_name;
use crate::engine::Store;
use crate::runtime::operator;
use crate::sys::context::{Context, done_if};

/// Holds the name of the last host on which a hook found no service. Its slurmctld is the one in control.
const HOOK_HOST: &str = "hook-host";
/// Asks the holder to let go.
const TAKEOVER: &str = "takeover";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// `warren serve`.
    Service,
    /// Started by `warren reconcile`. It gives way to any other, and never stands by.
    OnDemand,
}

#[derive(Serialize, Deserialize)]
struct Holder {
    host: String,
    mode: Mode,
}

pub(super) struct Lease {
    _lock: File,
    directory: PathBuf,
}

pub(super) fn note_hook(state_dir: &Path) {
    // With no directory there is no service to take over from.
    let _ = fs::write(state_dir.join("records").join(HOOK_HOST), host_name());
}

impl Lease {
    /// `None` while another service has it, which is asked to let go if this one has the better claim.
    pub fn take(state_dir: &Path, host: &str, mode: Mode) -> io::Result<Option<Self>> {
        let directory = Store::directory(state_dir).map_err(io::Error::other)?;
        let owner = fs::metadata(&directory)?.uid();
        if owner != operator() {
            let message =
                format!("{} belongs to uid {owner}; run the service as SlurmUser", directory.display());
            return Err(io::Error::other(message));
        }
        let path = directory.join("lease");
        let mut lock = File::options().create(true).append(true).open(&path).cannot("open", &path)?;
        match lock.try_lock() {
            Ok(()) => {
                done_if(io::ErrorKind::NotFound, fs::remove_file(directory.join(TAKEOVER)))?;
                // The service must start on a full disk too, to say that it is full.
                let holder = serde_json::to_vec(&Holder { host: host.into(), mode })?;
                let _ =
                    lock.set_len(0).and_then(|()| lock.write_all(&holder)).and_then(|()| lock.sync_data());
                Ok(Some(Self { _lock: lock, directory }))
            }
            Err(TryLockError::WouldBlock) => {
                let has_hooks =
                    fs::read_to_string(directory.join(HOOK_HOST)).is_ok_and(|named| named == host);
                let should_yield = |holder: Holder| match holder.host == host {
                    true => (holder.mode, mode) == (Mode::OnDemand, Mode::Service),
                    false => has_hooks,
                };
                if serde_json::from_slice(&fs::read(&path)?).is_ok_and(should_yield) {
                    File::create(directory.join(TAKEOVER))?;
                }
                Ok(None)
            }
            Err(TryLockError::Error(error)) => Err(error).cannot("lock", &path),
        }
    }

    pub fn is_wanted_elsewhere(&self) -> bool {
        self.directory.join(TAKEOVER).exists()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a service on this host makes the holder let go.
    fn displaces(holder: (&str, Mode), hooks_run_here: bool) -> bool {
        let state_dir = tempfile::tempdir().unwrap();
        let lease = Lease::take(state_dir.path(), holder.0, holder.1).unwrap().unwrap();
        if hooks_run_here {
            note_hook(state_dir.path());
        }
        assert!(Lease::take(state_dir.path(), &host_name(), Mode::Service).unwrap().is_none());
        lease.is_wanted_elsewhere()
    }

    #[test]
    fn the_lease_follows_the_controller_in_charge_and_the_unit_displaces_the_timer() {
        assert!(displaces(("another host", Mode::Service), true));
        assert!(!displaces(("another host", Mode::Service), false));
        assert!(displaces((&host_name(), Mode::OnDemand), false));
        assert!(!displaces((&host_name(), Mode::Service), true));
    }
}
