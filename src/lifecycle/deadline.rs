//! Every deadline, in one table. Each is worked out from the record, so none outlives its state or
//! is lost in a restart.

use std::time::Duration;

use super::{Job, Phase, State};
use crate::model::Moment;

/// The site's limits; `None` is no limit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    /// How long an error may last before it counts.
    pub trouble: Option<Duration>,
    pub proposal: Option<Duration>,
    pub setup: Option<Duration>,
    pub pre_run: Option<Duration>,
    /// How long a job may hold nodes without progress before it starts, whatever it waits for.
    pub prolog: Option<Duration>,
    pub post_run: Option<Duration>,
    /// How long a copy may go without progress.
    pub copy: Option<Duration>,
    pub teardown: Option<Duration>,
    pub teardown_after: Option<Duration>,
    pub epilog: Option<Duration>,
    pub keep: Option<Duration>,
    pub copy_without_nodes: bool,
}

/// How far an observation may be expected to trail what the back end has done.
const LAG: Duration = Duration::from_secs(3);
/// How long a request, or the draining of a node, may hold things up.
const REQUEST: Duration = Duration::from_secs(15);
/// How often an overdue clean-up is looked into and tried again.
const OVERDUE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Deadline {
    Request,
    Drain,
    Missing,
    Failure,
    Trouble,
    Stall,
    State,
    Prolog,
    TeardownAfter,
    Epilog,
    Keep,
}

impl Limits {
    /// The limit on a state, and the key that sets it.
    pub(super) fn of(&self, state: State) -> (Option<Duration>, &'static str) {
        match state {
            State::Proposal => (self.proposal, "proposal_timeout"),
            State::Setup => (self.setup, "setup_timeout"),
            State::DataIn | State::DataOut => (self.copy, "copy_timeout"),
            State::PreRun => (self.pre_run, "prerun_timeout"),
            State::PostRun => (self.post_run, "postrun_timeout"),
            State::Teardown => (self.teardown, "teardown_timeout"),
        }
    }
}

impl Job {
    /// When [`Job::step`] must next be called if nothing else happens.
    pub fn next_deadline(&self, limits: &Limits) -> Option<Moment> {
        self.first_deadline(limits).map(|(due, _)| due)
    }

    pub(super) fn first_deadline(&self, limits: &Limits) -> Option<(Moment, Deadline)> {
        let after = |start: Option<Moment>, limit: Option<Duration>, name| Some((start? + limit?, name));
        let drain = after(self.undrained.as_ref().map(|(_, since)| *since), Some(REQUEST), Deadline::Drain);
        if let Some((_, since)) = &self.pending {
            return drain.into_iter().chain([(*since + REQUEST, Deadline::Request)]).min();
        }
        let (conditions, ended) = (&self.conditions, self.ended.map(|(_, when)| when));
        let last_progress = match conditions.progress {
            // Only during an outage is such a copy not known to be alive.
            Some((progress, _)) if progress.unmeasured => conditions.not_ready,
            Some((_, when)) => Some(when),
            None => Some(self.since),
        };
        let overdue = self.released && self.is_stuck();
        let state_limit = match self.phase {
            Phase::Entering(State::Teardown) | Phase::Deleting { .. } if overdue => Some(OVERDUE),
            // A queued job outwaits an outage.
            Phase::Entering(State::Proposal) | Phase::Deleting { again: true }
                if conditions.not_ready.is_some() =>
            {
                None
            }
            Phase::Entering(state) => limits.of(state).0,
            Phase::Deleting { .. } => limits.teardown,
            _ => None,
        };
        let prolog_start = match self.phase {
            Phase::Entering(State::Setup) => self.claimed,
            Phase::Entering(State::DataIn) => last_progress,
            Phase::Entering(State::PreRun) => Some(self.since),
            _ => None,
        };
        let staging_out =
            matches!(self.phase, Phase::Entering(State::PostRun | State::DataOut)) && !self.released;
        let cleaning = !self.released
            && !self.freed_early
            && !matches!(self.phase, Phase::Done | Phase::Running)
            && self.claim().is_some();
        let deadlines = [
            after(conditions.missing, Some(LAG), Deadline::Missing),
            after(
                conditions.failed.filter(|_| !overdue),
                Some(LAG * conditions.repeated.into()),
                Deadline::Failure,
            ),
            after(conditions.troubled.filter(|_| !overdue), limits.trouble, Deadline::Trouble),
            after(conditions.stalled, limits.prolog, Deadline::Stall),
            after(last_progress, state_limit, Deadline::State),
            after(prolog_start, limits.prolog, Deadline::Prolog),
            after(ended.filter(|_| staging_out), limits.teardown_after, Deadline::TeardownAfter),
            after(ended.filter(|_| cleaning), limits.epilog, Deadline::Epilog),
            after(matches!(self.phase, Phase::Kept(_)).then_some(self.since), limits.keep, Deadline::Keep),
        ];
        // After a restart the work may well be finished, so a first observation is given time to arrive.
        let not_before = conditions.not_ready.map_or(Moment(0), |since| since + LAG);
        deadlines.into_iter().flatten().map(|(due, name)| (due.max(not_before), name)).chain(drain).min()
    }
}
