//! What a job's record wants of the scheduler, and how it reads to a person.

use std::collections::BTreeMap;

use serde_json::Value;

use super::failure::KEPT;
use super::{Ending, Failure, Job, Note, NoteKind, Phase, State, Variables};
use crate::model::{NodeSet, Span, Topology, hostlist};
use crate::placement::{QueueState, Readiness, Verdict};

/// Says where a job should be, not what to do, so a host can be given it any number of times.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    pub desired: Desired,
    /// Why it waits, when that is worth showing in the scheduler's listing.
    pub waiting: Option<String>,
    /// The job must be ended with this.
    pub failure: Option<Failure>,
    pub notes: Vec<Note>,
    /// The rabbits of its nodes, as a host list, once it holds them.
    pub rabbits: Option<String>,
    /// As in its [`Pick`](crate::placement::Pick).
    pub leeway: Option<u32>,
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
    Misplaced(String),
    Run(Variables),
    /// Warren needs nothing more of it. These are for the scheduler's record of the job.
    Release(BTreeMap<String, Value>),
}

impl Decision {
    /// For a job that has no record yet, because Warren itself is waiting for something.
    pub fn on_hold(reason: &str) -> Self {
        Self { waiting: Some(format!("waiting for {reason}")), ..Desired::Hold.into() }
    }
}

impl From<Desired> for Decision {
    fn from(desired: Desired) -> Self {
        Self { desired, waiting: None, failure: None, notes: Vec::new(), rabbits: None, leeway: None }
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
            return Decision { waiting: Some(self.reason()), ..desired.into() };
        }
        let not_ready = self.watch.not_ready.is_some();
        let (queue_state, verdict) = (&self.candidate.queue_state, &self.candidate.verdict);
        let let_go = self.released || self.is_clean() || (not_ready && *queue_state == QueueState::Leaving);
        let desired = match (queue_state, verdict) {
            _ if let_go && self.undrained.is_none() => Desired::Release(self.artifacts_with_timings()),
            (QueueState::Queued(_), Verdict::Go(pick)) if !not_ready && self.is_placeable() => {
                Desired::Schedule(pick.nodes.clone())
            }
            (QueueState::Queued(_), _) => Desired::Hold,
            (QueueState::Granted(_), Verdict::Misplaced(reason)) => Desired::Misplaced(reason.clone()),
            _ if self.phase == Phase::Running && !self.is_stopping() => Desired::Run(self.variables.clone()),
            _ => Desired::Occupy,
        };
        let in_line = matches!(verdict, Verdict::Early(_) | Verdict::Wait(_) | Verdict::Stalled(_));
        let waits = matches!(queue_state, QueueState::Queued(_) | QueueState::Granted(_))
            && (in_line || !self.watch.remark.is_empty());
        let rabbits = self.claim().map(|claim| {
            hostlist::encode(claim.nodes.iter().filter_map(|node| Some(&topology.rabbit_for(node)?.name)))
        });
        Decision {
            desired,
            waiting: waits.then(|| self.reason()),
            failure: self.failure.clone(),
            notes: self.notes.clone(),
            rabbits: rabbits.filter(|rabbits| !rabbits.is_empty()),
            leeway: if let Verdict::Go(pick) = verdict { pick.leeway } else { None },
        }
    }

    /// Its storage is gone, and its workflow will go with no further request. A job that changes a volume
    /// waits even for that, so that whoever sees it end also sees the change.
    fn is_clean(&self) -> bool {
        let is_going = self.watch.deleted && self.timings.contains_key(&State::Teardown);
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

    /// One word: a DWS state while it is in one.
    pub fn state(&self) -> String {
        let word = match (self.phase, &self.candidate.verdict) {
            (Phase::Entering(state), _) => return state.to_string(),
            (Phase::Unproposed | Phase::Proposed | Phase::Deleting { again: true }, Verdict::Go(_)) => {
                "Queued"
            }
            (Phase::Unproposed | Phase::Proposed | Phase::Deleting { again: true }, _) => "Waiting",
            (Phase::Running, _) => "Running",
            (Phase::Kept(_), _) => "Kept",
            (Phase::Collecting | Phase::Deleting { again: false }, _) => "Teardown",
            (Phase::Done, _) if self.failure.is_some() => "Failed",
            (Phase::Done, _) => "Done",
        };
        word.into()
    }

    /// What it is doing or waiting for, or what became of it.
    pub fn reason(&self) -> String {
        let doing = match (self.phase, &self.failure) {
            (Phase::Kept(_), Some(failure)) if self.next_run.is_some() => {
                return format!("waiting for the copy-out of its previous run: {}", failure.message);
            }
            _ if self.next_run.is_some() => {
                format!("waiting for the clean-up of its previous run, which is in {}", self.state())
            }
            (Phase::Kept(_), Some(failure)) => return failure.message.clone(),
            (Phase::Done, _) => return self.outcome(),
            _ if self.claim().is_none() && !self.is_stopping() => return self.reason_in_line(),
            (Phase::Running, _) => "its storage is ready".into(),
            (Phase::Entering(State::Setup), _) => "making its storage".into(),
            (Phase::Entering(State::DataIn), _) => "copying data in".into(),
            (Phase::Entering(State::PreRun), _) => "mounting its storage".into(),
            (Phase::Entering(State::PostRun), _) => "unmounting its storage".into(),
            (Phase::Entering(State::DataOut), _) => "copying data out".into(),
            _ if self.is_stuck() => "its clean-up is overdue, and is being retried".into(),
            _ => "removing its storage".into(),
        };
        if self.watch.remark.is_empty() { doing } else { format!("{doing}: {}", self.watch.remark) }
    }

    /// Why a finished job did not do what it was for.
    pub fn failure_summary(&self) -> String {
        let label = &self.spec().label;
        match &self.failure {
            Some(failure) => format!("job {label} failed: {}", self.still_true(&failure.message)),
            None if self.ran => format!("job {label} was cancelled or did not exit 0"),
            None => format!("job {label} ended before it ran"),
        }
    }

    /// A failure or a note, less its word that the data is kept if that no longer holds.
    pub fn still_true<'a>(&self, message: &'a str) -> &'a str {
        let outdated = message.rsplit_once(KEPT).filter(|_| !matches!(self.phase, Phase::Kept(_)));
        outdated.map_or(message, |(cause, _)| cause)
    }

    fn outcome(&self) -> String {
        let last_word = self.notes.iter().rfind(|note| note.kind == NoteKind::Remark);
        let outcome = match (&self.failure, self.ended) {
            (Some(failure), _) if failure.message.contains(KEPT) => "its copy-out failed",
            (Some(failure), _) => &failure.message,
            _ if !self.ran => "ended before it ran",
            (_, Some((Ending::Otherwise, _))) => "was cancelled or did not exit 0",
            (_, Some((Ending::Undisclosed, _))) => "ended (the scheduler has its exit status)",
            _ => "finished",
        };
        match (last_word, self.ended) {
            (Some(note), _) => format!("{outcome}; {}", self.still_true(&note.text)),
            (None, Some((_, ended))) if self.owes_copy_out() && self.failure.is_none() => {
                format!(
                    "{outcome}; its data was copied out and cleaned up in {}",
                    Span(self.since.since(ended))
                )
            }
            (None, _) => outcome.into(),
        }
    }

    fn reason_in_line(&self) -> String {
        match (&self.candidate.verdict, &self.candidate.queue_state) {
            _ if self.watch.not_ready.is_some() => self.watch.remark.clone(),
            (
                Verdict::Early(reason)
                | Verdict::Wait(reason)
                | Verdict::Stalled(reason)
                | Verdict::Misplaced(reason),
                _,
            ) => reason.clone(),
            _ if !self.watch.remark.is_empty() => format!("waiting for Proposal: {}", self.watch.remark),
            (Verdict::Go(_), _) => "waiting for the scheduler to give it nodes".into(),
            (_, QueueState::Queued(Readiness::Held)) => "held in the scheduler".into(),
            (_, QueueState::Queued(Readiness::Dependent)) => {
                "waiting for a dependency or its start time".into()
            }
            _ => "waiting for the storage system to accept its directives".into(),
        }
    }
}
