//! What a job does when a state fails or a deadline passes: keep the results, fence only what is
//! faulty, and free the rest.

use std::collections::BTreeSet;

use super::deadline::Deadline;
use super::job::{Conditions, Pending};
use super::reason::{Detail, Results};
use super::{Blockers, Cause, Context, Failure, Job, Note, Observed, Phase, State, Status, Workflow};
use crate::model::{Moment, NodeName, Spread, hostlist};
use crate::placement::{ClaimKind, QueueState};

impl Job {
    pub(super) fn expire(&mut self, deadline: Deadline, context: Context) {
        let Context { limits, now, .. } = context;
        let state = if let Phase::Entering(state) = self.phase { state } else { State::Teardown };
        let activity = self.conditions.activity.clone().map(Box::new);
        let failure = |cause, detail| Failure { activity: activity.clone(), ..Failure::of(cause, detail) };
        let is_idle =
            self.conditions.progress.is_some() && matches!(deadline, Deadline::State | Deadline::Prolog);
        let late = |cause, limit: Option<_>, key: &str| {
            let (limit, key) = (limit.unwrap_or_default(), key.into());
            let detail = if is_idle {
                Detail::NoProgress { state, limit, key }
            } else {
                Detail::Unfinished { state, limit, key }
            };
            failure(cause, detail)
        };
        match deadline {
            Deadline::Drain => self.undrained = None,
            Deadline::Request => match self.pending.as_ref().map(|(pending, _)| pending) {
                Some(Pending::FindBlockers { .. }) => self.receive_blockers(self.blockers.clone(), context),
                Some(Pending::Force) => {
                    self.pending = None;
                    self.fail(failure(Cause::BackendError, Detail::NotForced(state)));
                }
                Some(Pending::Verify) if self.misses_its_workflow(context.observed) => {
                    self.lose_workflow(now)
                }
                Some(Pending::Verify | Pending::Retry | Pending::Collect) | None => self.pending = None,
            },
            Deadline::Missing => self.pending = Some((Pending::Verify, now)),
            Deadline::Trouble | Deadline::Failure => {
                self.fail_state(failure(Cause::BackendError, Detail::Failed(state)), now)
            }
            Deadline::Stall => {
                let (limit, waiting) = (limits.prolog.unwrap_or_default(), self.reason().to_string());
                self.conditions.stalled = None;
                self.fail(Failure::of(Cause::PrologTimeout, Detail::Stalled { limit, waiting }));
            }
            Deadline::State => {
                let (limit, key) = limits.of(state);
                self.fail_state(late(Cause::Timeout(state), limit, key), now);
            }
            Deadline::Prolog => {
                self.fail_state(late(Cause::PrologTimeout, limits.prolog, "prolog_timeout"), now)
            }
            Deadline::TeardownAfter => {
                self.cut_short(late(Cause::TeardownAfter, limits.teardown_after, "teardown_after"), now)
            }
            Deadline::Epilog => {
                let failure = late(Cause::Released, limits.epilog, "epilog-timeout");
                if matches!(state, State::PostRun | State::DataOut) {
                    self.cut_short(failure.clone(), now);
                }
                self.pending = Some((Pending::FindBlockers { failure: failure.into(), free: true }, now));
            }
            Deadline::Keep => {
                let expired = Note::ResultsExpired(limits.keep.unwrap_or_default());
                self.add_note(if self.has_results_in_scratch() { expired } else { Note::ResultsLeft });
                self.enter(Phase::Collecting, now);
            }
        }
    }

    fn cut_short(&mut self, failure: Failure, now: Moment) {
        let results = if self.has_results_in_scratch() { Results::Deleted } else { Results::Left };
        self.fail_or_note(Failure { results: self.owes_copy_out().then_some(results.into()), ..failure });
        self.enter(Phase::Collecting, now);
    }

    fn lose_workflow(&mut self, now: Moment) {
        if self.phase == Phase::Proposed {
            return self.begin_again(now);
        }
        if self.spec().changes_a_volume()
            || !matches!(self.phase, Phase::Collecting | Phase::Entering(State::Teardown))
        {
            let detail = Detail::WorkflowDeleted(self.spec().workflow.clone());
            self.fail_or_note(Failure::of(Cause::WorkflowDeleted, detail));
        }
        self.enter(Phase::Deleting { again: false }, now);
    }

    /// Only the first failure fails the job. A later, different one becomes a note.
    fn fail_or_note(&mut self, failure: Failure) {
        match &self.failure {
            Some(first) if *first != failure => self.add_note(Note::Failure(failure)),
            _ => self.fail(failure),
        }
    }

    /// The current state has failed or run out of time.
    pub(super) fn fail_state(&mut self, failure: Failure, now: Moment) {
        match self.phase {
            Phase::Entering(State::Proposal | State::DataIn) | Phase::Deleting { again: true } => {
                self.fail(failure);
                self.conditions = Conditions::default();
                self.since = now;
            }
            // NNF would keep retrying, and destroy the volume long after the job was reported failed.
            Phase::Entering(State::Teardown)
                if self.spec().destroys().is_some() && failure.cause == Cause::BackendError =>
            {
                self.fail(failure);
                self.enter(Phase::Deleting { again: false }, now);
            }
            _ => self.pending = Some((Pending::FindBlockers { failure: failure.into(), free: false }, now)),
        }
    }

    /// Acts on a failure, now that it is known who was behind it.
    pub(super) fn receive_blockers(&mut self, blockers: Blockers, context: Context) {
        let Some((Pending::FindBlockers { failure, free }, _)) = self.pending.take() else { return };
        let mut failure = Failure { blockers: hostlist::encode(blockers.names()), ..*failure };
        let (phase, now) = (self.phase, context.now);
        match phase {
            // The state finished while the back end was being asked.
            Phase::Entering(state)
                if !free
                    && matches!(context.observed, Observed::Present(seen) if seen.has_finished(state)) => {}
            Phase::Entering(state @ (State::Setup | State::PreRun))
                if !free && self.tolerates(state, &blockers, context) =>
            {
                self.enter(Phase::Entering(state), now);
                self.claimed = Some(now);
                self.repeat_state(Pending::Force, now);
            }
            Phase::Entering(state @ (State::PostRun | State::DataOut)) => {
                let keep = self.owes_copy_out();
                if keep {
                    let (job, location) = (self.spec().label.clone(), blockers.data_location.clone());
                    let deleted_after = context.limits.keep.filter(|_| self.has_results_in_scratch());
                    failure.results = Some(Results::Kept { job, location, deleted_after }.into());
                }
                self.fail_or_note(failure);
                self.fence(blockers, context);
                self.released |= keep || free;
                self.enter(if keep { Phase::Kept(state) } else { Phase::Collecting }, now);
            }
            Phase::Entering(State::Teardown) | Phase::Deleting { again: false } => {
                if !self.is_stuck() {
                    self.add_note(Note::CleanUpOverdue(failure));
                }
                // A rabbit cannot free what a node still has mounted, and that is not the rabbit's fault.
                let faulty =
                    if blockers.nodes.is_empty() { blockers.rabbits.clone() } else { BTreeSet::new() };
                self.hold_as(ClaimKind::Stuck(faulty));
                self.fence(blockers, context);
                self.released = true;
                self.enter(phase, now);
                if matches!(context.observed, Observed::Present(Workflow { status: Status::Failed(_), .. })) {
                    self.repeat_state(Pending::Retry, now);
                }
            }
            // Only a release leads here, and the job's own work is over.
            Phase::Collecting => {
                self.fence(blockers, context);
                self.released = true;
                self.tear_down(now);
            }
            _ => {
                self.fail(failure);
                self.released |= free;
            }
        }
    }

    /// Gives up the nodes that hold up `state`, if the job can spare them.
    fn tolerates(&mut self, state: State, blockers: &Blockers, context: Context) -> bool {
        let on_a_blocker = |node: &NodeName| {
            context.topology.rabbit_for(node).is_some_and(|rabbit| blockers.rabbits.contains(&rabbit.name))
        };
        let working = self.working_nodes();
        let failed: Vec<_> =
            working.iter().filter(|node| blockers.nodes.contains(*node) || on_a_blocker(node)).collect();
        // Lustre is one file system, and a persistent volume must be made whole.
        let divisible = self.candidate.needs.iter().flatten().all(|need| need.spread == Spread::PerNode)
            && self.spec().creates().is_none();
        let tolerable = (1..working.len()).contains(&failed.len())
            && self.lost.len() + failed.len() <= self.tolerance as usize
            && (divisible || state == State::PreRun);
        if tolerable {
            self.notes.push(Note::LostNodes(hostlist::encode(&failed)));
            self.lost.extend(failed.into_iter().cloned());
        }
        tolerable
    }

    pub(super) fn working_nodes(&self) -> Vec<NodeName> {
        self.claim()
            .iter()
            .flat_map(|claim| &claim.nodes)
            .filter(|node| !self.lost.contains(*node))
            .cloned()
            .collect()
    }

    fn fence(&mut self, blockers: Blockers, Context { observed, now, .. }: Context) {
        // Until the back end has been asked to unmount, its blockers are nodes with nothing mounted.
        if matches!(observed, Observed::Present(seen) if seen.state < State::PostRun) {
            return;
        }
        let mut nodes: BTreeSet<_> = blockers.nodes.difference(&self.blockers.nodes).cloned().collect();
        if !nodes.is_empty() {
            nodes.extend(self.undrained.take().into_iter().flat_map(|(earlier, _)| earlier));
            self.undrained = Some((nodes, now));
        }
        self.blockers = blockers;
    }

    /// Whether its Teardown or deletion is overdue.
    pub fn is_stuck(&self) -> bool {
        match self.candidate.queue_state {
            QueueState::Holding(_, ClaimKind::Stuck(_)) => true,
            QueueState::Leaving => self.released && self.phase != Phase::Done,
            _ => false,
        }
    }
}
