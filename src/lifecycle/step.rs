//! The state machine: what a job does next, given what the back end shows and the time.

use super::deadline::Deadline;
use super::job::Errand;
use super::{
    Action, Cause, Ending, Failure, Job, Limits, Phase, Proposal, Reply, State, Status, Trouble, Workflow,
};
use crate::model::{Moment, Topology};
use crate::placement::{Standing, Verdict};

/// What the back end shows of one workflow.
#[derive(Clone, Copy, Debug)]
pub enum Sight<'a> {
    /// Nothing, for this reason.
    Blind(&'a str),
    Absent,
    Seen(&'a Workflow),
}

#[derive(Clone, Copy)]
pub struct Scene<'a> {
    pub sight: Sight<'a>,
    /// Why the last request for this job failed, if it is being retried.
    pub snag: Option<&'a str>,
    pub topology: &'a Topology,
    pub limits: &'a Limits,
    pub now: Moment,
}

impl Job {
    /// Goes as far as it can without the back end doing anything more.
    pub fn step(&mut self, scene: Scene) {
        loop {
            let before = self.phase;
            self.look(scene);
            if self.errand.is_none() {
                self.advance(scene);
            }
            if self.phase == before {
                match self.first_deadline(scene.limits) {
                    Some((due, deadline)) if due <= scene.now => self.expire(deadline, scene),
                    _ => return,
                }
            }
        }
    }

    /// What to ask of the back end now. It stays the same until the back end shows that it was done.
    pub fn action(&self, sight: Sight) -> Option<Action> {
        let seen = match sight {
            Sight::Blind(_) => return None,
            Sight::Absent => None,
            Sight::Seen(workflow) => Some(workflow),
        };
        match (&self.errand, self.phase, seen) {
            (Some((Errand::Survey { .. } | Errand::Verify, _)), ..) => Some(Action::Survey),
            (Some((Errand::Force, _)), ..) => Some(Action::Force(self.working_nodes())),
            (Some((Errand::Retry, _)), ..) => Some(Action::Retry),
            (Some((Errand::Collect, _)), ..) => Some(Action::Collect),
            (None, Phase::Entering(State::Proposal), None) => {
                let ask = self.ask();
                Some(Action::Create(Proposal {
                    job: ask.label.clone(),
                    owner: ask.owner,
                    directives: ask.directives.clone(),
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
            (None, Phase::Deleting { .. }, _) => {
                (!self.watch.deleted || seen.is_some_and(|seen| !seen.deleting)).then_some(Action::Delete)
            }
            _ => None,
        }
    }

    /// Takes in the back end's reply to `action`, or its refusal.
    pub fn receive(&mut self, action: &Action, reply: Result<Reply, String>, scene: Scene) {
        let errand = self.errand.as_ref().map(|(errand, _)| errand);
        match (action, errand, reply) {
            (Action::Survey, Some(Errand::Survey { .. }), Ok(Reply::Laggards(laggards))) => {
                self.conclude(laggards, scene)
            }
            (Action::Collect, Some(Errand::Collect), Ok(Reply::Records(records))) => {
                (self.keepsakes, self.errand) = (records, None);
            }
            (Action::Force(_), Some(Errand::Force), Ok(_)) | (Action::Retry, Some(Errand::Retry), Ok(_)) => {
                self.errand = None
            }
            (Action::Retry, Some(Errand::Retry), Err(refusal)) => {
                self.remark(format!("the retry was refused: {refusal}"));
                self.errand = None;
            }
            (Action::Survey, Some(Errand::Survey { .. } | Errand::Verify), _)
            | (Action::Collect, Some(Errand::Collect), _)
            | (Action::Force(_), Some(Errand::Force), _) => self.expire(Deadline::Errand, scene),
            (Action::Delete, _, Ok(_)) if matches!(self.phase, Phase::Deleting { .. }) => {
                self.watch.deleted = true
            }
            // A refusal of something no longer wanted means only that another process got further.
            (Action::Create(_) | Action::SetUp(_) | Action::Advance(_), _, Err(refusal))
                if self.action(scene.sight).as_ref() == Some(action)
                    && matches!(self.phase, Phase::Entering(_))
                    && !self.is_stuck() =>
            {
                let cause =
                    if matches!(action, Action::Create(_)) { Cause::Refused } else { Cause::BackendError };
                self.stumble(Failure { cause, message: refusal }, scene.now);
            }
            _ => {}
        }
    }

    fn look(&mut self, Scene { sight, snag, now, .. }: Scene) {
        let began = |mark: &mut Option<Moment>, holds: bool| *mark = holds.then(|| mark.unwrap_or(now));
        let blind = matches!(sight, Sight::Blind(_));
        if self.watch.blind.is_some() && !blind && self.claim().is_none() && !self.is_stopping() {
            self.since = now;
        }
        began(&mut self.watch.blind, blind);
        let stalled = blind || matches!(self.applicant.verdict, Verdict::Stalled(_));
        began(&mut self.watch.stalled, stalled && matches!(self.applicant.standing, Standing::Granted(_)));

        let missing = self.misses_its_workflow(sight);
        began(&mut self.watch.missing, missing);
        self.errand.take_if(|(errand, _)| *errand == Errand::Verify && !missing);
        // The process that asked for the deletion may have died before it heard back.
        self.watch.deleted |=
            matches!((self.phase, sight), (Phase::Deleting { .. }, Sight::Seen(seen)) if seen.deleting);

        let current = match (sight, self.phase) {
            (Sight::Seen(seen), Phase::Entering(state)) if seen.state == state => Some(seen),
            _ => None,
        };
        let status = current.map(|seen| &seen.status);
        began(&mut self.watch.troubled, matches!(status, Some(Status::Troubled(_))));
        began(&mut self.watch.failed, matches!(status, Some(Status::Failed(_))));
        self.watch.remark = match (sight, snag, status) {
            (Sight::Blind(reason), ..) => format!("waiting for {reason}"),
            (.., Some(Status::Troubled(trouble) | Status::Failed(trouble))) => self.blame(trouble),
            (_, Some(snag), _) => format!("retrying: {snag}"),
            (.., Some(Status::Working(remark))) => remark.clone(),
            _ => String::new(),
        };
        if let Some(progress) = current.and_then(|seen| seen.progress)
            && self.watch.progress.is_none_or(|(known, _)| known != progress)
        {
            self.watch.progress = Some((progress, now));
        }
    }

    pub(super) fn misses_its_workflow(&self, sight: Sight) -> bool {
        match (self.phase, sight) {
            (
                Phase::Unproposed | Phase::Entering(State::Proposal) | Phase::Deleting { .. } | Phase::Done,
                _,
            )
            | (_, Sight::Blind(_)) => false,
            (_, Sight::Absent) => true,
            (Phase::Entering(State::Teardown), Sight::Seen(seen)) => seen.deleting,
            (_, Sight::Seen(seen)) => seen.deleting || seen.state == State::Teardown,
        }
    }

    fn blame(&self, trouble: &Trouble) -> String {
        match trouble.directive.and_then(|position| self.ask().directives.get(position)) {
            Some(directive) => format!("{} ({})", trouble.message, directive.text()),
            None => trouble.message.clone(),
        }
    }

    fn advance(&mut self, Scene { sight, now, .. }: Scene) {
        let stopping = self.is_stopping();
        match (self.phase, sight) {
            (Phase::Unproposed, _) if stopping => self.finish_without_effect(Phase::Done, now),
            (Phase::Unproposed, Sight::Absent | Sight::Seen(_)) => {
                if matches!(self.applicant.verdict, Verdict::Dormant | Verdict::Proposing | Verdict::Wait(_))
                {
                    self.enter(Phase::Entering(State::Proposal), now);
                }
            }
            (Phase::Entering(State::Proposal) | Phase::Proposed | Phase::Deleting { again: true }, _)
                if stopping =>
            {
                self.finish_without_effect(Phase::Deleting { again: false }, now);
            }
            // A workflow of this name that is past Proposal belongs to an earlier run.
            (Phase::Entering(State::Proposal) | Phase::Proposed, Sight::Seen(seen))
                if seen.state > State::Proposal =>
            {
                self.begin_again(now)
            }
            (Phase::Entering(State::Setup | State::DataIn | State::PreRun), _) if stopping => {
                self.enter(Phase::Collecting, now)
            }
            (Phase::Entering(state) | Phase::Kept(state), Sight::Seen(seen)) if seen.has_finished(state) => {
                self.complete(state, seen, now)
            }
            (Phase::Running, _) if self.ended.is_some() => {
                self.enter(if self.ran { Phase::Entering(State::PostRun) } else { Phase::Collecting }, now);
            }
            (Phase::Collecting, _) => self.tear_down(now),
            (Phase::Deleting { again }, Sight::Absent) if self.watch.deleted => {
                self.enter(if again { Phase::Unproposed } else { Phase::Done }, now);
            }
            (Phase::Done, _) if self.undrained.is_none() => self.make_way(now),
            _ => {}
        }
    }

    fn complete(&mut self, state: State, seen: &Workflow, now: Moment) {
        self.timings.insert(state, now.since(self.since));
        let next = match state {
            State::Proposal => {
                self.applicant.needs = Some(seen.needs.clone());
                Phase::Proposed
            }
            State::PreRun => {
                (self.variables, self.ran) = (seen.variables.clone(), true);
                Phase::Running
            }
            State::DataOut => {
                if self.released && self.owes_copy_out() {
                    self.remark("the copy-out has since been completed".into());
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
        if self.ask().changes_a_volume() && !self.took_effect() {
            self.finish_without_effect(Phase::Deleting { again: false }, now);
        } else {
            self.enter(Phase::Entering(State::Teardown), now);
        }
    }

    fn finish_without_effect(&mut self, next: Phase, now: Moment) {
        let refused = self.failure.as_ref().is_some_and(|failure| failure.cause == Cause::Refused);
        let because = match self.ended {
            Some((Ending::Succeeded, _)) if self.failure.is_some() => {
                "because the job failed in its clean-up"
            }
            _ => "because the job did not run and exit 0",
        };
        match (self.ask().creates(), self.ask().destroys()) {
            _ if refused => {}
            (Some(name), _) => self.remark(format!("persistent volume {name} was not created, {because}")),
            (_, Some(name)) => self.remark(format!("persistent volume {name} was not destroyed, {because}")),
            (None, None) => {}
        }
        self.enter(next, now);
    }

    pub(super) fn begin_again(&mut self, now: Moment) {
        (self.applicant.needs, self.applicant.verdict) = (None, Verdict::Unheard);
        self.enter(Phase::Deleting { again: true }, now);
    }
}
