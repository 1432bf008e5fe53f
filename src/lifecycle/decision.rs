//! What a job's record wants of the scheduler.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Failure, Job, Note, Phase, Reason, State, Variables};
use crate::model::{NodeSet, Topology, hostlist};
use crate::placement::{QueueState, Readiness, Verdict};

/// Says where a job should be, not what to do, so a host can be given it any number of times.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    pub desired: Desired,
    /// As `warren jobs` shows it, for a job that is on record and not over.
    pub state: Option<String>,
    /// Why it waits, when that is worth showing in the scheduler's listing.
    pub waiting: Option<Reason>,
    /// It is too far back in the queue to have a workflow, so the scheduler need be told little.
    pub is_deferred: bool,
    /// The job must be ended with this.
    pub failure: Option<Failure>,
    pub notes: Vec<Note>,
    /// The rabbits of its nodes, as a host list, once it holds them.
    pub rabbits: Option<String>,
    /// As in its [`Pick`](crate::placement::Pick).
    pub spare_nodes: Option<u32>,
    pub copy_out: CopyOut,
}

/// Whether a job that needs this one's results may start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyOut {
    /// It is still to come, or has failed and can be retried.
    Pending,
    /// Or none was owed.
    Done,
    /// The results have been deleted without it.
    Lost,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Desired {
    /// Give it no nodes.
    Hold,
    /// Give it any of these nodes; `None` is any at all.
    Schedule(Option<NodeSet>),
    /// It has nodes, and must neither start nor let go of them yet.
    Occupy,
    /// It cannot run on the nodes that it has.
    Misplaced(Reason),
    Run(Variables),
    /// Warren needs nothing more of it. These are for the scheduler's record of the job.
    Release(BTreeMap<String, Value>),
}

impl Decision {
    /// Whether a failure has kept or deleted results that were still to be copied out.
    pub fn copy_out_failed(&self) -> bool {
        let later =
            self.notes.iter().filter_map(|note| if let Note::Failure(it) = note { Some(it) } else { None });
        self.failure.iter().chain(later).any(|failure| failure.results.is_some())
    }

    /// For a job that has no record yet, because Warren itself is waiting for something.
    pub fn on_hold(awaited: impl ToString) -> Self {
        Self {
            state: Some("Waiting".into()),
            waiting: Some(Reason::NotReady(awaited.to_string())),
            ..Desired::Hold.into()
        }
    }
}

impl From<Desired> for Decision {
    fn from(desired: Desired) -> Self {
        Self {
            copy_out: if matches!(desired, Desired::Release(_)) { CopyOut::Done } else { CopyOut::Pending },
            desired,
            state: None,
            waiting: None,
            is_deferred: false,
            failure: None,
            notes: Vec::new(),
            rabbits: None,
            spare_nodes: None,
        }
    }
}

impl Job {
    pub fn decision(&self, topology: &Topology) -> Decision {
        if let Some(next) = &self.next_run {
            // This run's failure must not end the next, which is told of it when it takes over.
            let desired = match next.candidate.queue_state {
                QueueState::Granted(_) => Desired::Misplaced(self.reason()),
                _ => Desired::Hold,
            };
            return Decision {
                state: Some("Waiting".into()),
                waiting: Some(self.reason()),
                ..desired.into()
            };
        }
        let not_ready = self.conditions.not_ready.is_some();
        let (queue_state, verdict) = (&self.candidate.queue_state, &self.candidate.verdict);
        let is_done = self.released
            || self.freed_early
            || self.is_clean()
            || (not_ready && *queue_state == QueueState::Leaving);
        let desired = match (queue_state, verdict) {
            _ if is_done && self.undrained.is_none() => Desired::Release(self.artifacts_with_timings()),
            (QueueState::Queued(_), Verdict::Go(pick)) if !not_ready && self.is_placeable() => {
                Desired::Schedule(pick.nodes.clone())
            }
            (_, Verdict::Go(pick)) if self.is_ahead() && self.phase == Phase::Staged && !not_ready => {
                Desired::Schedule(pick.nodes.clone())
            }
            _ if self.is_ahead() => Desired::Hold,
            (QueueState::Queued(_), _) => Desired::Hold,
            (QueueState::Granted(_), Verdict::Misplaced(why)) => {
                Desired::Misplaced(Reason::Misplaced(why.clone()))
            }
            _ if self.phase == Phase::Running && !self.is_stopping() => Desired::Run(self.variables.clone()),
            _ => Desired::Occupy,
        };
        let is_blocked = matches!(verdict, Verdict::Early(_) | Verdict::Wait(_) | Verdict::Stalled(_))
            || (queue_state, verdict) == (&QueueState::Queued(Readiness::Stopped), &Verdict::Ineligible)
            || *queue_state == QueueState::Queued(Readiness::Unsatisfiable)
            || (self.is_deferred() && *verdict == Verdict::Proposing);
        let waits = matches!(queue_state, QueueState::Queued(_) | QueueState::Granted(_))
            && (is_blocked || self.conditions.activity.is_some());
        let waits = waits || (self.is_ahead() && desired == Desired::Hold);
        let rabbits = self.claim().map(|claim| {
            hostlist::encode(claim.nodes.iter().filter_map(|node| Some(&topology.rabbit_for(node)?.name)))
        });
        Decision {
            desired,
            state: (!self.is_over()).then(|| self.state()),
            waiting: waits.then(|| self.reason()),
            is_deferred: self.is_deferred(),
            failure: self.failure.clone(),
            notes: self.notes.clone(),
            rabbits: rabbits.filter(|rabbits| !rabbits.is_empty()),
            spare_nodes: if let Verdict::Go(pick) = verdict { pick.spare_nodes } else { None },
            copy_out: self.copy_out(),
        }
    }

    pub fn may_yet_copy(&self) -> bool {
        self.claim().is_some() && self.copy_out() == CopyOut::Pending
    }

    fn copy_out(&self) -> CopyOut {
        match self.phase {
            _ if self.timings.contains_key(&State::DataOut) => CopyOut::Done,
            Phase::Collecting
            | Phase::Entering(State::Teardown)
            | Phase::Deleting { again: false }
            | Phase::Done => {
                if self.owes_copy_out() {
                    CopyOut::Lost
                } else {
                    CopyOut::Done
                }
            }
            _ => CopyOut::Pending,
        }
    }

    /// Its storage is gone, and its workflow will go with no further request. A job that changes a volume
    /// waits even for that, so that whoever sees it end also sees the change.
    fn is_clean(&self) -> bool {
        let is_going = self.conditions.deleted && self.timings.contains_key(&State::Teardown);
        self.phase == Phase::Done || (is_going && !self.spec().changes_a_volume())
    }

    /// Timings are Go durations under flux-coral2's names.
    fn artifacts_with_timings(&self) -> BTreeMap<String, Value> {
        let timings = self.timings.iter().map(|(state, took)| {
            (
                format!("rabbit_{}_timing", state.to_string().to_lowercase()),
                format!("{}s", took.as_secs_f64()).into(),
            )
        });
        self.artifacts.clone().into_iter().chain(timings).collect()
    }
}
