//! A job's record, and the things that happen to it from outside.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::reason::Detail;
use super::{Activity, Blockers, Cause, CommandError, Failure, Note, Progress, State, Variables};
use crate::directive::{Command, Location};
use crate::model::{Claim, Moment, NodeName, OutputFile, hostlist};
use crate::placement::{Candidate, ClaimKind, CopyStage, QueueState, Readiness, Spec, Update, Verdict};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    pub candidate: Candidate,
    /// How many nodes it may lose to storage faults and still run.
    pub tolerance: u32,
    pub phase: Phase,
    pub submitted: Moment,
    /// When `phase` began.
    pub since: Moment,
    /// When it took its claim.
    pub claimed: Option<Moment>,
    /// The nodes of that claim, as a host list, for after the claim is gone.
    pub nodes: String,
    /// Whether its tasks may have touched the storage.
    pub ran: bool,
    pub ended: Option<(Ending, Moment)>,
    /// The scheduler has queued it again, and that run waits for this one's clean-up.
    pub next_run: Option<Box<Job>>,
    /// The scheduler has yet to say whether it has ended or been requeued, so it keeps its place for its volumes.
    pub may_be_requeued: bool,
    /// The scheduler need not wait for the rest of the clean-up.
    pub released: bool,
    /// Its nodes need not wait for its copy-out.
    pub freed_early: bool,
    pub failure: Option<Failure>,
    pub notes: Vec<Note>,
    /// For the job's standard error.
    pub notices: Vec<String>,
    /// Where to say that a copy has failed.
    pub output: Option<Box<OutputFile>>,
    /// How long each finished state took.
    pub timings: BTreeMap<State, Duration>,
    /// How much each finished copy state moved.
    pub copied: BTreeMap<State, Progress>,
    /// Where the owner has asked for a failed copy-out to go instead.
    pub redirect: Option<String>,
    pub variables: Variables,
    /// Nodes given up under `tolerance`.
    pub lost: BTreeSet<NodeName>,
    /// Who held up the clean-up, when last asked.
    pub blockers: Blockers,
    /// Nodes that would not unmount, until the scheduler is seen to have drained them.
    pub undrained: Option<(BTreeSet<NodeName>, Moment)>,
    /// From the back end, for the scheduler to keep.
    pub artifacts: BTreeMap<String, Value>,
    pub conditions: Conditions,
    pub(super) pending: Option<(Pending, Moment)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// No workflow has been asked for.
    Unproposed,
    /// This state has been asked for and is not ready.
    Entering(State),
    /// Proposal is done, and the job waits for nodes and its claim.
    Proposed,
    /// Its data is in place, and it waits for the nodes that it was staged for.
    Staged,
    Running,
    /// This state failed with a copy-out owed. Teardown would delete the data, so it waits.
    Kept(State),
    /// Gathering what Teardown is about to delete.
    Collecting,
    /// Removing the workflow; with `again`, to make a new one.
    Deleting {
        again: bool,
    },
    Done,
}

/// What has been observed during the current phase, and since when. A new phase resets it, which ends
/// the deadlines that count from it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Conditions {
    pub activity: Option<Activity>,
    pub progress: Option<(Progress, Moment)>,
    pub(super) troubled: Option<Moment>,
    pub(super) failed: Option<Moment>,
    pub(super) missing: Option<Moment>,
    pub(super) not_ready: Option<Moment>,
    pub(super) stalled: Option<Moment>,
    /// The back end has accepted the deletion.
    pub(super) deleted: bool,
    /// The state was forced or retried, so a failure that still shows may be the old one.
    pub(super) repeated: bool,
}

/// A request to the back end that must be answered before the phase goes on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Pending {
    /// Find out who is behind this failure. With `free`, an administrator wants the nodes back whatever the answer.
    FindBlockers {
        failure: Box<Failure>,
        free: bool,
    },
    /// Ask after a workflow that seems to be gone, since a view can lag and an answer cannot.
    Verify,
    Force,
    Retry,
    Collect,
}

/// Where the scheduler says that a job is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stage {
    Queued(Readiness),
    Granted(Vec<NodeName>),
    /// Its tasks, if it had any, are gone.
    Ended(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// It ran and exited 0.
    Succeeded,
    /// It is known not to have started.
    Unstarted,
    TimedOut,
    /// Failed, cancelled, requeued, or never to be known.
    Otherwise,
    /// The scheduler will say how it ended only once it has stopped waiting for Warren.
    Undisclosed,
}

impl Job {
    pub fn new(spec: Spec, tolerance: u32, now: Moment) -> Self {
        Self {
            candidate: Candidate::new(spec, Readiness::Held),
            tolerance,
            phase: Phase::Unproposed,
            submitted: now,
            since: now,
            claimed: None,
            nodes: String::new(),
            ran: false,
            ended: None,
            next_run: None,
            may_be_requeued: false,
            released: false,
            freed_early: false,
            copied: BTreeMap::new(),
            redirect: None,
            failure: None,
            notes: Vec::new(),
            notices: Vec::new(),
            output: None,
            timings: BTreeMap::new(),
            variables: Variables::new(),
            lost: BTreeSet::new(),
            blockers: Blockers::default(),
            undrained: None,
            artifacts: BTreeMap::new(),
            conditions: Conditions::default(),
            pending: None,
        }
    }

    pub fn spec(&self) -> &Spec {
        &self.candidate.spec
    }

    pub fn claim(&self) -> Option<&Claim> {
        match &self.candidate.queue_state {
            QueueState::Holding(claim, _) => Some(claim),
            _ => None,
        }
    }

    /// Nothing is left in the back end, and the scheduler has let go.
    pub fn is_over(&self) -> bool {
        self.phase == Phase::Done
            && self.ended.is_some()
            && self.undrained.is_none()
            && self.next_run.is_none()
            && !self.may_be_requeued
    }

    /// Whether its workflow is ready for Setup, so that it may be given nodes and a claim.
    pub fn is_placeable(&self) -> bool {
        self.phase == Phase::Proposed && self.conditions.missing.is_none() && self.pending.is_none()
    }

    /// Whether nothing keeps it from having a workflow but its place in the queue.
    pub(super) fn needs_a_workflow(&self) -> bool {
        self.phase == Phase::Unproposed
            && self.conditions.not_ready.is_none()
            && !self.is_stopping()
            && matches!(self.candidate.verdict, Verdict::Ineligible | Verdict::Proposing | Verdict::Wait(_))
    }

    /// Whether it waits to come to the [front](crate::placement::Front) of the queue.
    pub fn is_deferred(&self) -> bool {
        self.needs_a_workflow() && self.candidate.may_be_deferred()
    }

    pub fn propose(&mut self, now: Moment) {
        self.enter(Phase::Entering(State::Proposal), now);
    }

    pub fn owes_copy_out(&self) -> bool {
        self.ran && self.spec().copies_out()
    }

    /// Whether some of what it copies out goes when its storage does.
    pub fn has_results_in_scratch(&self) -> bool {
        let has_scratch = self.spec().commands().any(|command| matches!(command, Command::JobDw { .. }));
        let is_persistent =
            |it: &Command| matches!(it, Command::CopyOut { source: Location::Persistent { .. }, .. });
        has_scratch && self.spec().directives.iter().any(|it| it.copies_out() && !is_persistent(it.command()))
    }

    pub fn is_copying_out(&self) -> bool {
        self.owes_copy_out() && matches!(self.phase, Phase::Entering(State::PostRun | State::DataOut))
    }

    /// Whether its `create_persistent` or `destroy_persistent` counts.
    pub fn took_effect(&self) -> bool {
        matches!(self.ended, Some((Ending::Succeeded, _))) && self.ran && self.failure.is_none()
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.ended.is_some() || self.failure.is_some()
    }

    /// Takes in the scheduler's report on this run. The same report twice changes nothing.
    pub fn update_stage(&mut self, stage: &Stage, now: Moment) {
        match (stage, &self.candidate.queue_state) {
            // What becomes of the volume hangs on the ending, which is told only once Warren lets go.
            (Stage::Ended(Ending::Undisclosed), _)
                if self.phase == Phase::Running && self.spec().changes_a_volume() =>
            {
                self.released = true;
                self.update_queue_state();
            }
            (Stage::Ended(ending), _) => self.end(*ending, now),
            _ if self.is_ahead() => self.update_stage_ahead(stage, now),
            (Stage::Queued(readiness), QueueState::Granted(_)) => {
                self.candidate.queue_state = QueueState::Queued(*readiness);
                self.candidate.verdict = Verdict::Unplanned;
            }
            (Stage::Queued(readiness), QueueState::Queued(_)) => {
                self.candidate.queue_state = QueueState::Queued(*readiness)
            }
            (Stage::Granted(nodes), QueueState::Queued(_) | QueueState::Granted(_)) => {
                self.candidate.queue_state = QueueState::Granted(nodes.clone());
            }
            (_, QueueState::Holding(..) | QueueState::Leaving) => {}
        }
    }

    pub(super) fn end(&mut self, ending: Ending, now: Moment) {
        self.next_run = None;
        self.may_be_requeued = ending == Ending::Undisclosed && self.spec().uses().next().is_some();
        if self.ended.is_some() {
            self.disclose(ending);
            return;
        }
        if let Verdict::Misplaced(reason) = &self.candidate.verdict {
            self.fail(Failure::new(Cause::Misplaced, reason));
        }
        self.ended = Some((ending, now));
        self.ran &= ending != Ending::Unstarted;
        self.update_queue_state();
    }

    /// Takes in how it ended, which Slurm says only afterwards. True if that is news. What became of a volume stands.
    pub fn disclose(&mut self, ending: Ending) -> bool {
        let is_news = ending != Ending::Undisclosed && !self.spec().changes_a_volume();
        let unknown = self.ended.as_mut().filter(|(known, _)| is_news && *known == Ending::Undisclosed);
        unknown.map(|(known, _)| *known = ending).is_some()
    }

    /// Takes in placement's decision.
    pub fn apply_update(&mut self, update: Update, now: Moment) {
        self.candidate.bindings = update.bindings;
        match update.verdict {
            // It will be offered again.
            Verdict::Admit(..) if !self.is_placeable() => {}
            Verdict::Admit(claim, claim_kind) => {
                self.nodes = hostlist::encode(&claim.nodes);
                self.candidate.queue_state = QueueState::Holding(claim, claim_kind);
                self.candidate.verdict = Verdict::Unplanned;
                self.claimed = Some(now);
                self.enter(Phase::Entering(State::Setup), now);
            }
            Verdict::Unstage => self.unstage(Readiness::Eligible, now),
            Verdict::Never(reason) => {
                self.candidate.verdict = Verdict::Never(reason.clone());
                self.fail(Failure::new(Cause::Refused, reason));
            }
            verdict => self.candidate.verdict = verdict,
        }
    }

    /// The first failure is the one that counts.
    pub fn fail(&mut self, failure: Failure) {
        self.failure.get_or_insert(failure);
        self.update_queue_state();
    }

    /// Tells placement that the job has stopped.
    fn update_queue_state(&mut self) {
        if self.claim().is_none() {
            self.candidate.queue_state = QueueState::Leaving;
        }
        self.candidate.in_doubt = self.spec().changes_a_volume() && !self.took_effect();
    }

    pub(super) fn add_note(&mut self, note: Note) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    pub(super) fn enter(&mut self, phase: Phase, now: Moment) {
        (self.phase, self.since, self.conditions, self.pending) = (phase, now, Conditions::default(), None);
        match phase {
            Phase::Entering(State::DataIn) => self.candidate.copy_stage = CopyStage::CopyingIn,
            Phase::Entering(State::DataOut) => self.candidate.copy_stage = CopyStage::CopyingOut,
            Phase::Kept(_) => self.hold_as(ClaimKind::Kept),
            Phase::Collecting => self.pending = Some((Pending::Collect, now)),
            Phase::Done => self.candidate.queue_state = QueueState::Leaving,
            _ => {}
        }
    }

    pub(super) fn repeat_state(&mut self, pending: Pending, now: Moment) {
        (self.pending, self.conditions.repeated) = (Some((pending, now)), true);
    }

    pub(super) fn hold_as(&mut self, claim_kind: ClaimKind) {
        if let QueueState::Holding(_, held) = &mut self.candidate.queue_state {
            *held = claim_kind;
        }
    }

    /// The owner asks for a failed copy-out to be tried again, perhaps `to` another directory.
    pub fn retry_copy_out(&mut self, to: Option<String>, now: Moment) -> Result<(), CommandError> {
        let label = self.spec().label.clone();
        let state = match self.phase {
            Phase::Kept(state) => state,
            _ if self.is_copying_out() => return Err(CommandError::CopyingOut(label)),
            _ => return Err(CommandError::NothingToRetry(label)),
        };
        self.redirect = to;
        self.enter(Phase::Entering(state), now);
        self.repeat_state(Pending::Retry, now);
        Ok(())
    }

    /// The owner gives up a copy-out, failed or still running, and the data with it.
    pub fn abandon_copy_out(&mut self, now: Moment) -> Result<(), CommandError> {
        if !(self.is_copying_out() || matches!(self.phase, Phase::Kept(_))) {
            return Err(CommandError::NothingToAbandon(self.spec().label.clone()));
        }
        self.add_note(if self.has_results_in_scratch() { Note::CopyOutAbandoned } else { Note::ResultsLeft });
        self.enter(Phase::Collecting, now);
        Ok(())
    }

    /// An administrator ends the wait for storage now, as its deadline would have.
    pub fn release(&mut self, now: Moment) -> Result<(), CommandError> {
        let failure = Failure::of(Cause::Released, Detail::Released);
        let label = self.spec().label.clone();
        match self.phase {
            _ if self.released || self.phase == Phase::Done => Err(CommandError::NothingToRelease(label)),
            Phase::Running => Err(CommandError::Running(label)),
            _ if self.is_ahead() || matches!(self.candidate.queue_state, QueueState::Queued(_)) => {
                Err(CommandError::Queued(label))
            }
            _ => {
                self.pending = Some((Pending::FindBlockers { failure: failure.into(), free: true }, now));
                Ok(())
            }
        }
    }
}
