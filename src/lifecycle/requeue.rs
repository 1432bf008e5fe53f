//! A job that the scheduler runs again under the same id. The runs share a workflow's name, so the
//! next one waits inside the record of the last until that is cleaned up.

use std::collections::HashSet;

use super::{Ending, Job, Note, Stage};
use crate::model::Moment;

impl Job {
    /// Whether `stage` can only be about a later run, of which this record does not know yet.
    pub fn is_superseded_by(&self, stage: &Stage) -> bool {
        match (stage, self.claim()) {
            _ if self.next_run.is_some() => false,
            (Stage::Queued(_), _) if self.is_ahead() => false,
            (Stage::Queued(_), claim) => claim.is_some() || self.ended.is_some(),
            (Stage::Granted(nodes), Some(claim)) => {
                let claimed: HashSet<_> = claim.nodes.iter().collect();
                nodes.iter().any(|node| !claimed.contains(node))
            }
            (Stage::Granted(_), None) | (Stage::Ended(_), _) => false,
        }
    }

    /// Slurm gives the next run a new time of submission, but it keeps this run's place in the queue.
    pub fn requeue(&mut self, mut next_run: Self, now: Moment) {
        self.end(Ending::Otherwise, now);
        if self.is_continued_by(&next_run) {
            next_run.candidate.spec.seniority = self.spec().seniority;
        }
        self.next_run = Some(Box::new(next_run));
    }

    /// Slurm also hands out an old id to a new job.
    fn is_continued_by(&self, next: &Self) -> bool {
        let (old, new) = (self.spec(), next.spec());
        (old.owner, &old.directives) == (new.owner, &new.directives) && !self.took_effect()
    }

    /// The run that the scheduler's reports are about.
    pub fn latest_run(&mut self) -> &mut Self {
        match self.next_run {
            Some(ref mut next) => next,
            None => self,
        }
    }

    /// Gives the record over to the next run, with what its owner should still know of this one.
    pub(super) fn start_next_run(&mut self, now: Moment) {
        let Some(mut next) = self.next_run.take() else { return };
        if self.is_continued_by(&next) {
            next.candidate.bindings = self.candidate.bindings.clone();
            for note in self.current_failure().map(Note::Failure).into_iter().chain(self.current_notes()) {
                match note {
                    Note::LostNodes(_) | Note::CopyingOut(_) => {}
                    Note::EarlierRun(_) => next.add_note(note),
                    _ => next.add_note(Note::EarlierRun(note.into())),
                }
            }
        }
        next.since = now;
        *self = *next;
    }
}
