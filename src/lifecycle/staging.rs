//! A job that copies without its nodes: in before the scheduler has given them, and out after they are freed.

use super::{Job, Note, Phase, Stage};
use crate::model::Moment;
use crate::placement::{ClaimKind, QueueState, Readiness};

impl Job {
    /// Whether it has storage, and the scheduler still has it in the queue.
    pub fn is_ahead(&self) -> bool {
        matches!(self.candidate.queue_state, QueueState::Holding(_, ClaimKind::Ahead)) && self.ended.is_none()
    }

    /// Takes in a report on a job that [is ahead](Self::is_ahead) and has not ended.
    pub(super) fn update_stage_ahead(&mut self, stage: &Stage, now: Moment) {
        match stage {
            Stage::Granted(_) => {
                self.hold_as(ClaimKind::Reserved);
                self.claimed = Some(now);
            }
            Stage::Queued(Readiness::Eligible) | Stage::Ended(_) => {}
            // It may keep nothing from other jobs, and might otherwise be staged again and again.
            Stage::Queued(readiness) => {
                self.unstage(*readiness, now);
                self.latest_run().candidate.wasted_staging = true;
            }
        }
    }

    /// Gives up what was staged. The job keeps its place, and begins again once that is cleaned up.
    pub fn unstage(&mut self, readiness: Readiness, now: Moment) {
        if self.is_ahead() && self.failure.is_none() {
            let mut next_run = Self::new(self.spec().clone(), self.tolerance, self.submitted);
            next_run.update_stage(&Stage::Queued(readiness), now);
            self.requeue(next_run, now);
        }
    }

    /// Its space no longer goes with nodes, since the scheduler will give those to another job.
    pub(super) fn free_nodes_for_copy_out(&mut self) {
        if self.owes_copy_out()
            && !self.released
            && self.phase != Phase::Done
            && !self.spec().id.is_internal()
        {
            self.hold_as(ClaimKind::Reserved);
            self.add_note(Note::CopyingOut(self.spec().label.clone()));
            self.freed_early = true;
        }
    }
}
