//! What a job's record amounts to, for a person.

use super::reason::{FailureSummary, Outcome, Step};
use super::{Activity, Ending, Failure, Job, Note, Phase, Reason, State};
use crate::placement::{ClaimKind, QueueState, Readiness, Verdict};

impl Job {
    /// One word: a DWS state while it is in one.
    pub fn state(&self) -> String {
        let word = match (self.phase, &self.candidate.verdict) {
            (Phase::Entering(state), _) => return state.to_string(),
            (Phase::Unproposed | Phase::Proposed | Phase::Deleting { again: true }, Verdict::Go(_)) => {
                "Queued"
            }
            (Phase::Unproposed | Phase::Proposed | Phase::Deleting { again: true }, _) => "Waiting",
            (Phase::Staged, _) => "Queued",
            (Phase::Running, _) => "Running",
            (Phase::Kept(_), _) => "Kept",
            (Phase::Collecting | Phase::Deleting { again: false }, _) => "Teardown",
            (Phase::Done, _) if self.current_failure().is_some() => "Failed",
            (Phase::Done, _) => "Done",
        };
        word.into()
    }

    pub fn reason(&self) -> Reason {
        let step = match (self.phase, self.failure.clone()) {
            _ if self.next_run.is_some()
                && !self.ran
                && matches!(self.candidate.queue_state, QueueState::Holding(_, ClaimKind::Ahead)) =>
            {
                Step::Unstaging
            }
            (Phase::Kept(_), Some(failure)) if self.next_run.is_some() => {
                return Reason::PreviousCopyOut(failure.into());
            }
            _ if self.next_run.is_some() => {
                return Reason::PreviousCleanUp {
                    state: self.state(),
                    activity: self.conditions.activity.clone(),
                };
            }
            (Phase::Kept(_), Some(failure)) => return Reason::Kept(failure.into()),
            (Phase::Done, _) => return self.final_reason(),
            _ if self.claim().is_none() && !self.is_stopping() => return self.queued_reason(),
            (Phase::Staged, _) => Step::Staged,
            (Phase::Running, _) => Step::Ready,
            (Phase::Entering(State::Setup), _) => Step::Creating,
            (Phase::Entering(State::DataIn), _) => Step::CopyingIn,
            (Phase::Entering(State::PreRun), _) => Step::Mounting,
            (Phase::Entering(State::PostRun), _) => Step::Unmounting,
            (Phase::Entering(State::DataOut), _) => Step::CopyingOut,
            _ if self.is_stuck() => Step::Overdue,
            _ => Step::Removing,
        };
        Reason::InProgress(step, self.conditions.activity.clone())
    }

    /// Whether its copy-out failed, and nothing else did, and it has since been completed.
    fn is_mended(&self) -> bool {
        self.failure.as_ref().is_some_and(Failure::is_only_of_copy_out)
            && self.notes.contains(&Note::CopyOutCompleted)
    }

    /// Its failure, unless that is mended. It says that the data is kept only while that is so.
    pub fn current_failure(&self) -> Option<Failure> {
        let is_kept = matches!(self.phase, Phase::Kept(_));
        self.failure.as_ref().filter(|_| !self.is_mended()).map(if is_kept {
            Failure::clone
        } else {
            Failure::without_kept_results
        })
    }

    /// Its notes, which say that the data is kept only while that is so.
    pub fn current_notes(&self) -> impl Iterator<Item = Note> {
        let is_kept = matches!(self.phase, Phase::Kept(_));
        let is_mended =
            |note: &Note| self.is_mended() && matches!(note, Note::Failure(it) if it.is_only_of_copy_out());
        let is_over = |note: &Note| matches!(note, Note::CopyingOut(_)) && !self.is_copying_out();
        self.notes.iter().filter(move |note| !is_mended(note) && !is_over(note)).map(if is_kept {
            Note::clone
        } else {
            Note::without_kept_results
        })
    }

    pub fn failure_summary(&self) -> FailureSummary {
        let outcome = match self.current_failure() {
            Some(failure) => Outcome::Failed(failure.into()),
            None if matches!(self.ended, Some((Ending::TimedOut, _))) => Outcome::TimedOut,
            None if self.ran => Outcome::Unsuccessful,
            None => Outcome::Unstarted,
        };
        FailureSummary { job: self.spec().label.clone(), outcome }
    }

    fn final_reason(&self) -> Reason {
        let outcome = match (self.failure.as_ref().filter(|_| !self.is_mended()), self.ended) {
            (Some(failure), _) if failure.kept_results() => Outcome::CopyOutFailed,
            (Some(failure), _) => Outcome::Failed(failure.clone().into()),
            _ if !self.ran => Outcome::Unstarted,
            (_, Some((Ending::Otherwise, _))) => Outcome::Unsuccessful,
            (_, Some((Ending::TimedOut, _))) => Outcome::TimedOut,
            (_, Some((Ending::Undisclosed, _))) => Outcome::Undisclosed,
            _ => Outcome::Finished,
        };
        let last_note = self
            .current_notes()
            .filter(|note| !matches!(note, Note::LostNodes(_) | Note::MissingSources { .. }))
            .last();
        match (last_note, self.ended) {
            (Some(Note::CopyOutCompleted), _) if self.is_mended() => Reason::CopiedOutLate(outcome),
            (None, Some((_, ended))) if self.owes_copy_out() && self.failure.is_none() => {
                Reason::CopiedOut(outcome, self.since.since(ended))
            }
            (note, _) => Reason::Ended(outcome, note.map(Box::new)),
        }
    }

    fn queued_reason(&self) -> Reason {
        match (self.conditions.activity.clone(), &self.candidate.verdict, &self.candidate.queue_state) {
            (.., QueueState::Queued(Readiness::Unsatisfiable)) => Reason::Unsatisfiable,
            (Some(Activity::NotReady(awaited)), ..) => Reason::NotReady(awaited),
            (_, Verdict::Early(wait) | Verdict::Wait(wait) | Verdict::Stalled(wait), _) => {
                Reason::Placement(wait.clone())
            }
            (_, Verdict::Misplaced(misplacement), _) => Reason::Misplaced(misplacement.clone()),
            (Some(activity), ..) => Reason::Proposing(activity),
            (_, Verdict::Go(_), _) => Reason::Schedulable,
            (.., QueueState::Queued(Readiness::Held)) => Reason::Held,
            (.., QueueState::Queued(Readiness::Dependent)) => Reason::Dependent,
            (_, Verdict::Ineligible, QueueState::Queued(Readiness::Stopped)) => Reason::Stopped,
            _ if self.is_deferred() => Reason::Deferred,
            _ => Reason::Unproposed,
        }
    }
}
