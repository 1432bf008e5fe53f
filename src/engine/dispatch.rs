//! Requests to the back end: one at a time for each subject, a bounded number in all, and backoff
//! for any that has to be repeated.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use crate::backend::{Fault, Order};
use crate::lifecycle::Reply;
use crate::model::{JobId, Moment, WorkflowName};

pub const MOST_IN_FLIGHT: usize = 16;
const RETRIES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_secs(10))
    .without_max_times();
/// For a request that is refused but still wanted, such as one that the site's role does not allow.
const REFUSAL_DELAY: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Subject {
    Job(JobId),
    Orphan(WorkflowName),
    AbsentNodes,
}

/// To be applied to the back end, and handed back in [`Input::Finished`](super::Input).
#[derive(Clone, Debug)]
pub struct Task {
    pub(super) subject: Subject,
    pub order: Order,
}

#[derive(Default)]
pub(super) struct Dispatcher {
    /// Jobs that want something done. Those with `true` want a new workflow, which can wait.
    pub queue: BTreeSet<(bool, JobId)>,
    in_flight: usize,
    attempts: HashMap<Subject, Attempt>,
}

/// The last request about a subject.
struct Attempt {
    order: Order,
    delays: ExponentialBackoff,
    /// `None` while it is in flight.
    repeat_at: Option<Moment>,
    fault: Option<String>,
}

pub(super) enum Clearance {
    Go(Task),
    /// The request in flight will cause another look when it finishes.
    InFlight,
    NotBefore(Moment),
}

impl Dispatcher {
    pub fn has_room(&self) -> bool {
        self.in_flight < MOST_IN_FLIGHT
    }

    pub fn request(&mut self, subject: Subject, order: Order, now: Moment) -> Clearance {
        match self.attempts.get_mut(&subject) {
            Some(Attempt { repeat_at: None, .. }) => return Clearance::InFlight,
            Some(last) if last.order == order => {
                if let Some(due) = last.repeat_at.filter(|due| now < *due) {
                    return Clearance::NotBefore(due);
                }
                last.repeat_at = None;
            }
            _ => {
                let first =
                    Attempt { order: order.clone(), delays: RETRIES.build(), repeat_at: None, fault: None };
                self.attempts.insert(subject.clone(), first);
            }
        }
        self.in_flight += 1;
        Clearance::Go(Task { subject, order })
    }

    pub fn finish(&mut self, task: &Task, result: &Result<Reply, Fault>, now: Moment) {
        let Some(attempt) =
            self.attempts.get_mut(&task.subject).filter(|attempt| attempt.repeat_at.is_none())
        else {
            return;
        };
        let delay = match (result, &task.subject) {
            (Err(Fault::Refused(_)), Subject::Orphan(_) | Subject::AbsentNodes) => REFUSAL_DELAY,
            _ => attempt.delays.next().unwrap_or_default(),
        };
        self.in_flight -= 1;
        attempt.repeat_at = Some(now + delay);
        attempt.fault = result.as_ref().err().map(Fault::to_string);
    }

    /// Why the request that is being repeated failed last time.
    pub fn last_error(&self, subject: &Subject) -> Option<&str> {
        self.attempts.get(subject)?.fault.as_deref()
    }

    /// Nothing is wanted for this subject now. True if that clears an error.
    pub fn forget(&mut self, subject: &Subject) -> bool {
        let finished = self.attempts.get(subject).is_some_and(|attempt| attempt.repeat_at.is_some());
        finished && self.attempts.remove(subject).is_some_and(|attempt| attempt.fault.is_some())
    }
}
