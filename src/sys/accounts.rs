//! Users and their groups, within a time limit.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use nix::unistd::{User, getgrouplist};

const LIMIT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
#[error("cannot look up uid {0} in the password database: {cause}", cause = .1.desc())]
pub struct LookupError(u32, nix::Error);

/// The name and primary group. A user whom the database does not know has the same number for both.
pub fn account(uid: u32) -> Result<(String, u32), LookupError> {
    static LOOKUPS: Lookups<(String, u32)> = Lookups(Mutex::new(BTreeMap::new()));
    let look_up = move || {
        Ok(User::from_uid(uid.into())?.map_or((uid.to_string(), uid), |user| (user.name, user.gid.into())))
    };
    LOOKUPS.run(uid, LIMIT, look_up).map_err(|cause| LookupError(uid, cause))
}

pub fn groups(uid: u32) -> Result<Vec<u32>, LookupError> {
    static LOOKUPS: Lookups<Vec<u32>> = Lookups(Mutex::new(BTreeMap::new()));
    let look_up = move || {
        let Some(user) = User::from_uid(uid.into())? else { return Ok(Vec::new()) };
        let name = CString::new(user.name).map_err(|_| nix::Error::EINVAL)?;
        Ok(getgrouplist(&name, user.gid)?.into_iter().map(u32::from).collect())
    };
    LOOKUPS.run(uid, LIMIT, look_up).map_err(|cause| LookupError(uid, cause))
}

/// Lookups in the password database, which can hang on a directory server and cannot be interrupted.
/// Callers share the one that is under way for a user, so a hang costs one thread for each user.
struct Lookups<T>(Mutex<BTreeMap<u32, Arc<Lookup<T>>>>);

struct Lookup<T> {
    result: Mutex<Option<nix::Result<T>>>,
    done: Condvar,
}

impl<T: Clone + Send> Lookups<T> {
    fn run(
        &'static self,
        uid: u32,
        limit: Duration,
        look_up: impl FnOnce() -> nix::Result<T> + Send + 'static,
    ) -> nix::Result<T> {
        let start = || {
            let lookup = Arc::new(Lookup { result: Mutex::new(None), done: Condvar::new() });
            let shared = lookup.clone();
            std::thread::spawn(move || {
                let result = look_up();
                self.0.lock().unwrap_or_else(PoisonError::into_inner).remove(&uid);
                *shared.result.lock().unwrap_or_else(PoisonError::into_inner) = Some(result);
                shared.done.notify_all();
            });
            lookup
        };
        let lookup =
            self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(uid).or_insert_with(start).clone();
        let result = lookup.result.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = lookup.done.wait_timeout_while(result, limit, |result| result.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.clone().unwrap_or(Err(nix::Error::ETIMEDOUT))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lookup_that_hangs_times_out_is_not_started_twice_and_delays_no_other_user() {
        static LOOKUPS: Lookups<u32> = Lookups(Mutex::new(BTreeMap::new()));
        let (unblock, blocked) = std::sync::mpsc::channel::<()>();
        let hang = move || blocked.recv().map_or(Ok(7), |()| Ok(7));
        assert_eq!(LOOKUPS.run(1, Duration::ZERO, hang), Err(nix::Error::ETIMEDOUT));
        assert_eq!(LOOKUPS.run(1, Duration::ZERO, || Ok(8)), Err(nix::Error::ETIMEDOUT));
        assert_eq!(LOOKUPS.run(2, Duration::from_secs(300), || Ok(9)), Ok(9));
        drop(unblock);
        assert_eq!(LOOKUPS.run(1, Duration::from_secs(300), || Ok(7)), Ok(7));
    }
}
