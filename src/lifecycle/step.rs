//! The state machine: what a job does next, given what the back end shows and the time.

use super::deadline::Deadline;
use super::job::Pending;
use super::reason::NoEffect;
use super::{
    Action, Activity, Cause, Ending, Failure, Job, Limits, Note, Phase, Proposal, Refused, Reply, State,
    Status, Trouble, Workflow,
};
use crate::directive::Symbols;
use crate::model::{Moment, Topology};
use crate::placement::{CopyStage, QueueState, Verdict};

/// What the back end shows of one workflow.
#[derive(Clone, Copy, Debug)]
pub enum Observed<'a> {
    /// Nothing, for this reason.
    Unknown(&'a str),
    Absent,
    Present(&'a Workflow),
}

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub observed: Observed<'a>,
    /// Why the last request for this job failed, if it is being retried.
    pub last_error: Option<&'a str>,
    pub topology: &'a Topology,
    pub limits: &'a Limits,
    pub now: Moment,
}

impl Job {
    /// Goes as far as it can without the back end doing anything more.
    pub fn step(&mut self, context: Context) {
        // An outage keeps it from nothing, so it need not be told.
        if self.is_deferred() && matches!(context.observed, Observed::Unknown(_)) {
            return;
        }
        loop {
            let context = self.adopt_if_behind(context);
            let before = self.phase;
            self.update_conditions(context);
            if self.pending.is_none() {
                self.advance(context);
            }
            if self.phase == before {
                match self.first_deadline(context.limits) {
                    Some((due, deadline)) if due <= context.now => self.expire(deadline, context),
                    _ => return,
                }
            }
        }
    }

    /// What to ask of the back end now. It stays the same until the back end shows that it was done.
    pub fn action(&self, observed: Observed) -> Option<Action> {
        let seen = match observed {
            Observed::Unknown(_) => return None,
            Observed::Absent => None,
            Observed::Present(workflow) => Some(workflow),
        };
        match (&self.pending, self.phase, seen) {
            (Some((Pending::FindBlockers { .. } | Pending::Verify, _)), ..) => Some(Action::FindBlockers),
            (Some((Pending::Force, _)), ..) => Some(Action::Force(self.working_nodes())),
            (Some((Pending::Retry, _)), ..) => {
                Some(self.redirect.clone().map_or(Action::Retry, Action::RetryTo))
            }
            (Some((Pending::Collect, _)), ..) => Some(Action::Collect),
            (None, Phase::Entering(State::Proposal), None) => {
                let spec = self.spec();
                Some(Action::Create(Proposal {
                    job: spec.label.clone(),
                    owner: spec.owner,
                    output: self.output.clone(),
                    directives: spec.directives.clone(),
                    symbols: spec.symbols.clone(),
                }))
            }
            (None, Phase::Entering(state) | Phase::Kept(state), Some(seen))
                if seen.state < state && !seen.deleting =>
            {
                match state {
                    State::Setup => self.claim().cloned().map(Action::SetUp),
                    _ => Some(Action::Advance(state)),
                }
            }
            (None, Phase::Entering(State::PostRun), Some(seen)) if seen.status == Status::Unconfirmed => {
                Some(Action::Force(self.working_nodes()))
            }
            // Whatever failed it, the copy-out can begin once the storage is unmounted.
            (None, Phase::Kept(State::PostRun), Some(seen)) if seen.state == State::PostRun => {
                Some(Action::Force(self.working_nodes()))
            }
            (None, Phase::Deleting { .. }, _) => (!self.conditions.deleted
                || seen.is_some_and(|seen| !seen.deleting))
            .then_some(Action::Delete),
            _ => None,
        }
    }

    /// Takes in the back end's reply to `action`, or its refusal.
    pub fn receive(&mut self, action: &Action, reply: Result<Reply, Refused>, context: Context) {
        let pending = self.pending.as_ref().map(|(pending, _)| pending);
        match (action, pending, reply) {
            (Action::FindBlockers, Some(Pending::FindBlockers { .. }), Ok(Reply::Blockers(blockers))) => {
                self.receive_blockers(blockers, context)
            }
            (Action::Collect, Some(Pending::Collect), Ok(Reply::Records(records))) => {
                (self.artifacts, self.pending) = (records, None);
            }
            (Action::Force(_), Some(Pending::Force), Ok(_))
            | (Action::Retry | Action::RetryTo(_), Some(Pending::Retry), Ok(_)) => self.pending = None,
            (Action::Retry | Action::RetryTo(_), Some(Pending::Retry), Err(refusal)) => {
                self.add_note(Note::RetryRefused(refusal.0));
                self.pending = None;
            }
            (Action::FindBlockers, Some(Pending::FindBlockers { .. } | Pending::Verify), _)
            | (Action::Collect, Some(Pending::Collect), _)
            | (Action::Force(_), Some(Pending::Force), _) => self.expire(Deadline::Request, context),
            (Action::Delete, _, Ok(_)) if matches!(self.phase, Phase::Deleting { .. }) => {
                self.conditions.deleted = true
            }
            // A refusal of something no longer wanted means only that the job has since moved on.
            (Action::Create(_) | Action::SetUp(_) | Action::Advance(_), _, Err(refusal))
                if self.action(context.observed).as_ref() == Some(action)
                    && matches!(self.phase, Phase::Entering(_))
                    && !self.is_stuck() =>
            {
                let cause =
                    if matches!(action, Action::Create(_)) { Cause::Refused } else { Cause::BackendError };
                self.fail_state(Failure::new(cause, refusal), context.now);
            }
            _ => {}
        }
    }

    fn update_conditions(&mut self, Context { observed, last_error, now, .. }: Context) {
        let began = |mark: &mut Option<Moment>, holds: bool| *mark = holds.then(|| mark.unwrap_or(now));
        let not_ready = matches!(observed, Observed::Unknown(_));
        if self.conditions.not_ready.is_some() && !not_ready && self.claim().is_none() && !self.is_stopping()
        {
            self.since = now;
        }
        began(&mut self.conditions.not_ready, not_ready);
        let stalled = not_ready || matches!(self.candidate.verdict, Verdict::Stalled(_));
        began(
            &mut self.conditions.stalled,
            stalled && matches!(self.candidate.queue_state, QueueState::Granted(_)),
        );

        let missing = self.misses_its_workflow(observed);
        began(&mut self.conditions.missing, missing);
        self.pending.take_if(|(pending, _)| *pending == Pending::Verify && !missing);
        // Warren may have been restarted before it had the reply to the deletion.
        self.conditions.deleted |= matches!((self.phase, observed), (Phase::Deleting { .. }, Observed::Present(seen)) if seen.deleting);

        let current = match (observed, self.phase) {
            (Observed::Present(seen), Phase::Entering(state)) if seen.state == state => Some(seen),
            _ => None,
        };
        let status = current.map(|seen| &seen.status);
        began(&mut self.conditions.troubled, matches!(status, Some(Status::Troubled(_))));
        began(&mut self.conditions.failed, matches!(status, Some(Status::Failed(_))));
        self.conditions.activity = match (observed, last_error, status) {
            (Observed::Unknown(reason), ..) => Some(Activity::NotReady(reason.into())),
            (.., Some(Status::Troubled(trouble) | Status::Failed(trouble))) => {
                Some(self.error_activity(trouble))
            }
            (_, Some(last_error), _) => Some(Activity::Retrying(last_error.into())),
            (.., Some(Status::Working(text))) if !text.is_empty() => Some(Activity::Working(text.clone())),
            _ => None,
        };
        if let Some(progress) = current.and_then(|seen| seen.progress)
            && self.conditions.progress.is_none_or(|(known, _)| known != progress)
        {
            self.conditions.progress = Some((progress, now));
        }
    }

    pub(super) fn misses_its_workflow(&self, observed: Observed) -> bool {
        match (self.phase, observed) {
            (
                Phase::Unproposed | Phase::Entering(State::Proposal) | Phase::Deleting { .. } | Phase::Done,
                _,
            )
            | (_, Observed::Unknown(_)) => false,
            (_, Observed::Absent) => true,
            (Phase::Entering(State::Teardown), Observed::Present(seen)) => seen.deleting,
            (_, Observed::Present(seen)) => seen.deleting || seen.state == State::Teardown,
        }
    }

    fn error_activity(&self, trouble: &Trouble) -> Activity {
        let message = trouble.message.clone();
        match trouble.directive.and_then(|position| self.spec().directives.get(position)) {
            Some(directive) => Activity::DirectiveError { message, directive: directive.text().into() },
            None => Activity::Error(message),
        }
    }

    fn advance(&mut self, Context { observed, now, limits, .. }: Context) {
        let stopping = self.is_stopping();
        match (self.phase, observed) {
            (Phase::Unproposed, _) if stopping => self.finish_without_effect(Phase::Done, now),
            (Phase::Unproposed, _) if self.needs_a_workflow() && !self.is_deferred() => self.propose(now),
            (Phase::Entering(State::Proposal) | Phase::Proposed | Phase::Deleting { again: true }, _)
                if stopping =>
            {
                self.finish_without_effect(Phase::Deleting { again: false }, now);
            }
            // A workflow of this name that was never mounted is left from an earlier run.
            (Phase::Entering(State::Proposal) | Phase::Proposed, Observed::Present(seen))
                if seen.state > State::Proposal =>
            {
                self.begin_again(now)
            }
            (Phase::Entering(State::Setup | State::DataIn | State::PreRun) | Phase::Staged, _)
                if stopping =>
            {
                self.enter(Phase::Collecting, now)
            }
            (Phase::Staged, _) if !self.is_ahead() => self.enter(Phase::Entering(State::PreRun), now),
            (Phase::Entering(state) | Phase::Kept(state), Observed::Present(seen))
                if seen.has_finished(state) =>
            {
                self.complete(state, seen, now);
                if state == State::PostRun && limits.copy_without_nodes {
                    self.free_nodes_for_copy_out();
                }
            }
            (Phase::Running, _) if self.ended.is_some() => {
                self.enter(if self.ran { Phase::Entering(State::PostRun) } else { Phase::Collecting }, now);
            }
            (Phase::Collecting, _) => self.tear_down(now),
            (Phase::Deleting { again }, Observed::Absent) if self.conditions.deleted => {
                self.enter(if again { Phase::Unproposed } else { Phase::Done }, now);
            }
            (Phase::Done, _) if self.undrained.is_none() => self.start_next_run(now),
            _ => {}
        }
    }

    fn complete(&mut self, state: State, seen: &Workflow, now: Moment) {
        self.timings.insert(state, now.since(self.since));
        if let State::DataIn | State::DataOut = state {
            self.candidate.copy_stage =
                if state == State::DataIn { CopyStage::CopiedIn } else { CopyStage::CopiedOut };
            self.copied.extend(seen.progress.map(|progress| (state, progress)));
            if let Some(count @ 1..) = seen.progress.map(|progress| progress.missing) {
                self.add_note(Note::MissingSources { count, is_outward: state == State::DataOut });
            }
        }
        let next = match state {
            State::DataIn if self.is_ahead() => Phase::Staged,
            State::Proposal => {
                self.candidate.needs = Some(seen.needs.clone());
                Phase::Proposed
            }
            State::PreRun => {
                (self.variables, self.ran) = (seen.variables.clone(), true);
                Phase::Running
            }
            State::DataOut => {
                if self.released && self.owes_copy_out() {
                    self.add_note(Note::CopyOutCompleted);
                }
                Phase::Collecting
            }
            State::Teardown => Phase::Deleting { again: false },
            State::Setup | State::DataIn | State::PostRun => {
                Phase::Entering(state.next().unwrap_or(State::Teardown))
            }
        };
        self.enter(next, now);
    }

    /// Teardown is what makes a create or a destroy final, so only a job that succeeded gets there.
    pub(super) fn tear_down(&mut self, now: Moment) {
        if self.spec().changes_a_volume() && !self.took_effect() {
            self.finish_without_effect(Phase::Deleting { again: false }, now);
        } else {
            self.enter(Phase::Entering(State::Teardown), now);
        }
    }

    fn finish_without_effect(&mut self, next: Phase, now: Moment) {
        let refused = self.failure.as_ref().is_some_and(|failure| failure.cause == Cause::Refused);
        let because = match self.ended {
            Some((Ending::Succeeded, _)) if self.failure.is_some() => NoEffect::CleanUpFailed,
            _ => NoEffect::JobFailed,
        };
        match (self.spec().creates(), self.spec().destroys()) {
            _ if refused => {}
            (Some(name), _) => self.add_note(Note::NotCreated(name.clone(), because)),
            (_, Some(name)) => self.add_note(Note::NotDestroyed(name.clone(), because)),
            (None, None) => {}
        }
        self.enter(next, now);
    }

    /// Takes new values for the symbols in its paths, which a workflow that it already has would not follow.
    pub fn change_symbols(&mut self, symbols: Option<Box<Symbols>>, now: Moment) {
        if self.candidate.spec.symbols != symbols && self.claim().is_none() && !self.is_stopping() {
            self.candidate.spec.symbols = symbols;
            if matches!(self.phase, Phase::Entering(State::Proposal) | Phase::Proposed) {
                self.begin_again(now);
            }
        }
    }

    pub(super) fn begin_again(&mut self, now: Moment) {
        (self.candidate.needs, self.candidate.verdict) = (None, Verdict::Unplanned);
        self.enter(Phase::Deleting { again: true }, now);
    }
}
