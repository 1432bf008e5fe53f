//! What a job does when a state fails or a deadline passes: keep the results, fence only what is
//! faulty, and free the rest.

use std::collections::BTreeSet;

use super::deadline::Deadline;
use super::job::{Errand, Watch};
use super::{Cause, Failure, Job, Laggards, Note, NoteKind, Phase, Scene, Sight, State, Status, Workflow};
use crate::model::{Moment, NodeName, Span, Spread, hostlist};
use crate::placement::{Standing, Tenure};

/// Begins the sentence that ends the message of a failed copy-out.
pub(super) const KEPT: &str = ". The data is kept";

impl Job {
    pub(super) fn expire(&mut self, deadline: Deadline, scene: Scene) {
        let Scene { limits, now, .. } = scene;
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
            Deadline::Errand => match self.errand.as_ref().map(|(errand, _)| errand) {
                Some(Errand::Survey { .. }) => self.conclude(self.laggards.clone(), scene),
                Some(Errand::Force) => {
                    self.errand = None;
                    self.fail(
                        Cause::BackendError,
                        format!("{state} could not go on without the lost nodes{remark}"),
                    );
                }
                Some(Errand::Verify) if self.misses_its_workflow(scene.sight) => self.lose_workflow(now),
                Some(Errand::Verify | Errand::Retry | Errand::Collect) | None => self.errand = None,
            },
            Deadline::Missing => self.errand = Some((Errand::Verify, now)),
            Deadline::Trouble | Deadline::Failure => self.stumble(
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
                self.stumble(late(Cause::Timeout(state), limit, key), now);
            }
            Deadline::Prolog => {
                self.stumble(late(Cause::PrologTimeout, limits.prolog, "prolog_timeout"), now)
            }
            Deadline::TeardownAfter => {
                self.cut_short(late(Cause::TeardownAfter, limits.teardown_after, "teardown_after"), now)
            }
            Deadline::Epilog => {
                let failure = late(Cause::Released, limits.epilog, "epilog-timeout");
                if matches!(state, State::PostRun | State::DataOut) {
                    self.cut_short(failure.clone(), now);
                }
                self.errand = Some((Errand::Survey { failure, free: true }, now));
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
        if self.ask().changes_a_volume()
            || !matches!(self.phase, Phase::Collecting | Phase::Entering(State::Teardown))
        {
            let message = format!(
                "workflow {} was deleted or torn down by someone else, and its storage with it",
                self.ask().workflow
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
    pub(super) fn stumble(&mut self, failure: Failure, now: Moment) {
        match self.phase {
            Phase::Entering(State::Proposal | State::DataIn) | Phase::Deleting { again: true } => {
                self.fail(failure.cause, failure.message);
                self.watch = Watch::default();
                self.since = now;
            }
            // NNF would keep retrying, and destroy the volume long after the job was reported failed.
            Phase::Entering(State::Teardown)
                if self.ask().destroys().is_some() && failure.cause == Cause::BackendError =>
            {
                self.fail(failure.cause, failure.message);
                self.enter(Phase::Deleting { again: false }, now);
            }
            _ => self.errand = Some((Errand::Survey { failure, free: false }, now)),
        }
    }

    /// Acts on a failure, now that it is known who was behind it.
    pub(super) fn conclude(&mut self, laggards: Laggards, scene: Scene) {
        let Some((Errand::Survey { mut failure, free }, _)) = self.errand.take() else { return };
        let culprits = hostlist::encode(laggards.names());
        if !culprits.is_empty() {
            failure.message += &format!("; held up by {culprits}");
        }
        let (phase, now) = (self.phase, scene.now);
        match phase {
            // It came right while the question was out.
            Phase::Entering(state)
                if !free && matches!(scene.sight, Sight::Seen(seen) if seen.has_finished(state)) => {}
            Phase::Entering(state @ (State::Setup | State::PreRun))
                if !free && self.tolerates(state, &laggards, scene) =>
            {
                self.enter(Phase::Entering(state), now);
                self.claimed = Some(now);
                self.prod(Errand::Force, now);
            }
            Phase::Entering(state @ (State::PostRun | State::DataOut)) => {
                let keep = self.owes_copy_out();
                if keep {
                    let (job, place) = (&self.ask().label, &laggards.whereabouts);
                    let place = if place.is_empty() { String::new() } else { format!(" ({place})") };
                    failure.message += &format!("{KEPT}{place}: `warren copy-out retry {job}` or `abandon`");
                }
                self.remark_or_fail(failure.cause, failure.message);
                self.fence(laggards, scene);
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
                    if laggards.nodes.is_empty() { laggards.rabbits.clone() } else { BTreeSet::new() };
                self.hold_as(Tenure::Stuck(faulty));
                self.fence(laggards, scene);
                self.released = true;
                self.enter(phase, now);
                if matches!(scene.sight, Sight::Seen(Workflow { status: Status::Failed(_), .. })) {
                    self.prod(Errand::Retry, now);
                }
            }
            // Only a release leads here, and the job's own work is over.
            Phase::Collecting => {
                self.fence(laggards, scene);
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
    fn tolerates(&mut self, state: State, laggards: &Laggards, scene: Scene) -> bool {
        let on_a_laggard = |node: &NodeName| {
            scene.topology.rabbit_for(node).is_some_and(|rabbit| laggards.rabbits.contains(&rabbit.name))
        };
        let working = self.working_nodes();
        let failed: Vec<_> =
            working.iter().filter(|node| laggards.nodes.contains(*node) || on_a_laggard(node)).collect();
        // Lustre is one file system, and a persistent volume must be made whole.
        let divisible = self.applicant.needs.iter().flatten().all(|need| need.spread == Spread::PerNode)
            && self.ask().creates().is_none();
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

    fn fence(&mut self, laggards: Laggards, Scene { sight, now, .. }: Scene) {
        // Until the back end has been asked to unmount, its laggards are nodes with nothing mounted.
        if matches!(sight, Sight::Seen(seen) if seen.state < State::PostRun) {
            return;
        }
        let mut nodes: BTreeSet<_> = laggards.nodes.difference(&self.laggards.nodes).cloned().collect();
        if !nodes.is_empty() {
            nodes.extend(self.undrained.take().into_iter().flat_map(|(earlier, _)| earlier));
            self.undrained = Some((nodes, now));
        }
        self.laggards = laggards;
    }

    /// Whether its Teardown or deletion is overdue.
    pub fn is_stuck(&self) -> bool {
        match self.applicant.standing {
            Standing::Holding(_, Tenure::Stuck(_)) => true,
            Standing::Leaving => self.released && self.phase != Phase::Done,
            _ => false,
        }
    }
}
