//! A job whose workflow is further on than its record, because the records were lost or are an old copy.
//!
//! Storage that has been mounted may hold results, so it is never replaced. The job takes it over if it is
//! the job's own, and otherwise waits for an administrator.

use super::{Context, Job, Note, Observed, Phase, Stage, State, Status, Workflow};
use crate::directive::Directive;
use crate::model::{Claim, Moment, hostlist};
use crate::placement::{ClaimKind, Pin, QueueState, Verdict};

impl Workflow {
    pub fn may_hold_results(&self) -> bool {
        self.state >= State::PreRun && !self.deleting
    }
}

impl Job {
    /// Whether it has yet to ask for anything that `seen` holds.
    pub fn is_behind(&self, seen: &Workflow) -> bool {
        let is_queued =
            matches!(self.phase, Phase::Unproposed | Phase::Entering(State::Proposal) | Phase::Proposed);
        is_queued && seen.may_hold_results()
    }

    /// Gives what the job may know of the back end: nothing, while another job's workflow has its name.
    pub(super) fn adopt_if_behind<'a>(&mut self, context: Context<'a>) -> Context<'a> {
        let Observed::Present(seen) = context.observed else { return context };
        if !self.is_behind(seen) {
            return context;
        }
        // Slurm gives out ids again, so the name proves nothing.
        let is_same = |(ours, theirs): (&Directive, &String)| {
            ours.has_symbols() || ours.text() == theirs || ours.for_dws(str::to_owned) == *theirs
        };
        let (ours, theirs) = (&self.spec().directives, &seen.directives);
        if seen.owner == self.spec().owner.uid
            && ours.len() == theirs.len()
            && ours.iter().zip(theirs).all(is_same)
        {
            self.adopt(seen, context.now);
            return context;
        }
        if self.phase != Phase::Unproposed {
            self.enter(Phase::Unproposed, context.now);
        }
        let awaited = "an administrator, because another job's storage has its name; see `warren doctor`";
        Context { observed: Observed::Unknown(awaited), ..context }
    }

    fn adopt(&mut self, seen: &Workflow, now: Moment) {
        let (nodes, next_run) = match &self.candidate.queue_state {
            QueueState::Granted(nodes) if seen.state == State::PreRun => (nodes.clone(), None),
            // The storage is from an earlier run, which has ended.
            QueueState::Queued(_) | QueueState::Granted(_) => (Vec::new(), Some(self.clone())),
            QueueState::Holding(..) | QueueState::Leaving => (Vec::new(), None),
        };
        self.nodes = hostlist::encode(&nodes);
        // The ledger counts its space from the back end's allocations.
        let claim = Claim { nodes, allotments: Vec::new() };
        self.candidate.queue_state = QueueState::Holding(claim, ClaimKind::Reserved);
        (self.candidate.verdict, self.claimed) = (Verdict::Unplanned, Some(now));
        if let Some(name) = self.spec().creates().cloned() {
            self.candidate.bindings.pins.insert(name, Pin::MadeBy(self.spec().id));
        }
        self.add_note(Note::Adopted);

        let is_mounted = seen.state == State::PreRun && seen.status == Status::Ready;
        let ending = self.ended.take().map(|(ending, _)| ending);
        self.ran = is_mounted || seen.state > State::PreRun;
        self.variables = seen.variables.clone();
        self.enter(if is_mounted { Phase::Running } else { Phase::Entering(seen.state) }, now);
        match (next_run, ending) {
            (Some(mut next_run), _) => {
                (next_run.candidate.needs, next_run.candidate.verdict) = (None, Verdict::Unplanned);
                next_run.enter(Phase::Unproposed, now);
                self.requeue(next_run, now);
            }
            (None, Some(ending)) => self.update_stage(&Stage::Ended(ending), now),
            (None, None) => {}
        }
    }
}
