//! Requests to the back end. They may block, so each runs on a thread of its own and never in a turn.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use nix::unistd::User;

use super::response::Response;
use crate::backend::{Backend, Fault, Order};
use crate::engine::FollowUp;
use crate::lifecycle::{Action, Reply};
use crate::model::Owner;

pub(super) fn apply(mut order: Order, backend: &dyn Backend) -> Result<Reply, Fault> {
    if let Order::Workflow(_, Action::Create(proposal)) = &mut order
        && proposal.owner.gid == Owner::PRIMARY_GROUP
    {
        proposal.owner.gid = primary_group(proposal.owner.uid)?;
    }
    backend.apply(&order)
}

/// Asks the back end once, for any number of answers that wait for the same thing.
pub(super) fn follow_up(follow_up: FollowUp, backend: &dyn Backend) -> Result<Addition, Fault> {
    Ok(match follow_up {
        FollowUp::Apply(order) => backend.apply(&order).map(|_| Addition::Nothing)?,
        FollowUp::Token(workflow) => match backend.apply(&Order::Workflow(workflow, Action::Token))? {
            Reply::Token(Some(token)) => Addition::Token(token),
            _ => Addition::Nothing,
        },
        FollowUp::Problems => Addition::Problems(backend.problems()),
    })
}

pub(super) enum Addition {
    Nothing,
    Token(String),
    Problems(Vec<String>),
}

impl Addition {
    pub fn complete(&self, mut response: Response) -> Response {
        match (self, &mut response) {
            (Self::Token(token), Response::Answer(answer)) => {
                answer["variables"]["DW_WORKFLOW_TOKEN"] = token.as_str().into()
            }
            (Self::Problems(problems), response) => response.add_problems(problems),
            _ => {}
        }
        response
    }
}

/// A user whom the password database does not know has a group of the same number.
fn primary_group(uid: u32) -> Result<u32, Fault> {
    static LOOKUPS: Lookups = Lookups(Mutex::new(BTreeMap::new()));
    let look_up = move || Ok(User::from_uid(uid.into())?.map_or(uid, |user| user.gid.into()));
    let group = LOOKUPS.run(uid, Duration::from_secs(5), look_up);
    group
        .map_err(|errno| Fault::Transient(format!("cannot look up the group of uid {uid}: {}", errno.desc())))
}

/// Lookups in the password database, which can hang on a directory server and cannot be interrupted.
/// Callers share the one that is under way for a user, so a hang costs one thread for each user.
struct Lookups(Mutex<BTreeMap<u32, Arc<Lookup>>>);

#[derive(Default)]
struct Lookup {
    result: Mutex<Option<nix::Result<u32>>>,
    done: Condvar,
}

impl Lookups {
    fn run(
        &'static self,
        uid: u32,
        limit: Duration,
        look_up: impl FnOnce() -> nix::Result<u32> + Send + 'static,
    ) -> nix::Result<u32> {
        let start = || {
            let lookup = Arc::<Lookup>::default();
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
        waited.unwrap_or_else(PoisonError::into_inner).0.unwrap_or(Err(nix::Error::ETIMEDOUT))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lookup_that_hangs_times_out_is_not_started_twice_and_delays_no_other_user() {
        static LOOKUPS: Lookups = Lookups(Mutex::new(BTreeMap::new()));
        let (unblock, blocked) = std::sync::mpsc::channel::<()>();
        let hang = move || blocked.recv().map_or(Ok(7), |()| Ok(7));
        assert_eq!(LOOKUPS.run(1, Duration::ZERO, hang), Err(nix::Error::ETIMEDOUT));
        assert_eq!(LOOKUPS.run(1, Duration::ZERO, || Ok(8)), Err(nix::Error::ETIMEDOUT));
        assert_eq!(LOOKUPS.run(2, Duration::from_secs(300), || Ok(9)), Ok(9));
        drop(unblock);
        assert_eq!(LOOKUPS.run(1, Duration::from_secs(300), || Ok(7)), Ok(7));
    }
}
