//! What a job does when a state fails or a deadline passes: keep the results, fence only what is
//! faulty, and free the rest.

use std::collections::BTreeSet;

use super::deadline::Deadline;
use super::job::{Pending, Watch};
use super::{
    Blockers, Cause, Context, Failure, Job, Note, NoteKind, Observed, Phase, State, Status, Workflow,
};
use crate::model::{Moment, NodeName, Span, Spread, hostlist};
use crate::placement::{ClaimKind, QueueState};

/// Begins the sentence that ends the message of a failed copy-out.
pub(super) const KEPT: &str = ". The data is kept";

impl Job {
    pub(super) fn expire(&mut self, deadline: Deadline, context: Context) {
        let Context { limits, now, .. } = context;
        let state = if let Phase::Entering(state) = self.phase { state } else { State::Teardown };
        let remark =
            if self.watch.remark.is_empty() { String::new() } else { format!(": {}", self.watch.remark) };
        let late = |cause, limit: Option<_>, key: &str| {
            let is_idle =
                self.watch.progress.is_some() && matches!(deadline, Deadline::State | Deadline::Prolog);
            let what = if is_idle { "made no progress" } else { "did not finish" };
            Failure {
                cause,
                message: format!("{state} {what} in {} ({key}){remark}", Span(limit.unwrap_or_default())),
            }
        };
        match deadline {
            Deadline::Drain => self.undrained = None,
            Deadline::Request => match self.pending.as_ref().map(|(pending, _)| pending) {
                Some(Pending::FindBlockers { .. }) => self.conclude(self.blockers.clone(), context),
                Some(Pending::Force) => {
                    self.pending = None;
                    self.fail(
                        Cause::BackendError,
                        format!("{state} could not go on without the lost nodes{remark}"),
                    );
                }
                Some(Pending::Verify) if self.misses_its_workflow(context.observed) => {
                    self.lose_workflow(now)
                }
                Some(Pending::Verify | Pending::Retry | Pending::Collect) | None => self.pending = None,
            },
            Deadline::Missing => self.pending = Some((Pending::Verify, now)),
            Deadline::Trouble | Deadline::Failure => self.fail_state(
                Failure { cause: Cause::BackendError, message: format!("{state} failed{remark}") },
                now,
            ),
            Deadline::Stall => {
                let message = format!(
                    "the job held its nodes for {} (prolog_timeout), {}",
                    Span(limits.prolog.unwrap_or_default()),
                    self.reason()
                );
                self.watch.stalled = None;
                self.fail(Cause::PrologTimeout, message);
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
                self.pending = Some((Pending::FindBlockers { failure, free: true }, now));
            }
            Deadline::Keep => {
                let kept = Span(limits.keep.unwrap_or_default());
                self.remark(format!(
                    "the data that was not copied out was deleted after {kept} (keep_failed_copy_out)"
                ));
                self.enter(Phase::Collecting, now);
            }
        }
    }

    fn cut_short(&mut self, Failure { cause, message }: Failure, now: Moment) {
        let loss = if self.owes_copy_out() { "; what had not been copied out is deleted" } else { "" };
        self.remark_or_fail(cause, message + loss);
        self.enter(Phase::Collecting, now);
    }

    fn lose_workflow(&mut self, now: Moment) {
        if self.phase == Phase::Proposed {
            return self.begin_again(now);
        }
        if self.spec().changes_a_volume()
            || !matches!(self.phase, Phase::Collecting | Phase::Entering(State::Teardown))
        {
            let message = format!(
                "workflow {} was deleted or torn down by someone else, and its storage with it",
                self.spec().workflow
            );
            self.remark_or_fail(Cause::WorkflowDeleted, message);
        }
        self.enter(Phase::Deleting { again: false }, now);
    }

    /// A second misfortune is still worth telling.
    fn remark_or_fail(&mut self, cause: Cause, message: String) {
        match &self.failure {
            Some(first) if first.message != message => self.remark(message),
            _ => self.fail(cause, message),
        }
    }

    /// The current state has failed or run out of time.
    pub(super) fn fail_state(&mut self, failure: Failure, now: Moment) {
        match self.phase {
            Phase::Entering(State::Proposal | State::DataIn) | Phase::Deleting { again: true } => {
                self.fail(failure.cause, failure.message);
                self.watch = Watch::default();
                self.since = now;
            }
            // NNF would keep retrying, and destroy the volume long after the job was reported failed.
            Phase::Entering(State::Teardown)
                if self.spec().destroys().is_some() && failure.cause == Cause::BackendError =>
            {
                self.fail(failure.cause, failure.message);
                self.enter(Phase::Deleting { again: false }, now);
            }
            _ => self.pending = Some((Pending::FindBlockers { failure, free: false }, now)),
        }
    }

    /// Acts on a failure, now that it is known who was behind it.
    pub(super) fn conclude(&mut self, blockers: Blockers, context: Context) {
        let Some((Pending::FindBlockers { mut failure, free }, _)) = self.pending.take() else { return };
        let culprits = hostlist::encode(blockers.names());
        if !culprits.is_empty() {
            failure.message += &format!("; held up by {culprits}");
        }
        let (phase, now) = (self.phase, context.now);
        match phase {
            // It came right while the question was out.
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
                    let (job, place) = (&self.spec().label, &blockers.data_location);
                    let place = if place.is_empty() { String::new() } else { format!(" ({place})") };
                    failure.message += &format!("{KEPT}{place}: `warren copy-out retry {job}` or `abandon`");
                }
                self.remark_or_fail(failure.cause, failure.message);
                self.fence(blockers, context);
                self.released |= keep || free;
                self.enter(if keep { Phase::Kept(state) } else { Phase::Collecting }, now);
            }
            Phase::Entering(State::Teardown) | Phase::Deleting { again: false } => {
                if !self.is_stuck() {
                    self.remark(format!(
                        "{}. Its nodes are freed, and the clean-up goes on",
                        failure.message
                    ));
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
                self.fail(failure.cause, failure.message);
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
            self.notes.push(Note { kind: NoteKind::LostNodes, text: hostlist::encode(&failed) });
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
