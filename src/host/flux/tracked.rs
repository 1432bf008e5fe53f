//! What the job manager's thread knows of one job, and how it learns it again after a load. Pure.

use std::mem;
use std::sync::Arc;

use serde_json::{Value, json};

use super::history::{Event, History};
use super::jobspec::{self, CONSTRAINTS};
use super::operations::Flags;
use crate::engine::Submission;
use crate::lifecycle::{Decision, Stage};
use crate::model::{NodeName, Scheduler};
use crate::runtime::admission::Rejection;

pub(super) struct Tracked {
    pub submission: Arc<Submission>,
    /// As submitted, for when the constraints are updated.
    pub resources: Box<str>,
    /// The user's and the queue's, once the history is complete.
    pub constraints: Value,
    pub queue: Option<String>,
    pub nodes: Vec<NodeName>,
    pub history: History,
    pub replay: Replay,
    pub flags: Flags,
    pub decision: Option<Decision>,
    pub reported: Option<Stage>,
    /// Whether `submission.upstream` has yet to be worked out.
    pub has_parents: bool,
    /// For `job.validate`, which comes after `job.create`.
    pub refusal: Option<Box<Rejection>>,
}

/// How far a job's history can be trusted.
#[derive(Debug, PartialEq)]
pub(super) enum Replay {
    Complete,
    /// Worked out from the jobspec, which spares a load the eventlogs of a long queue. It serves to see that
    /// nothing needs doing, and never to do anything.
    Inferred,
    /// The eventlog is being fetched. These events arrived meanwhile.
    Fetching(Vec<Event>),
}

impl Tracked {
    pub fn is_fetching(&self) -> bool {
        matches!(self.replay, Replay::Fetching(_))
    }

    /// For a job that the scheduler is being asked about, and so was let go and has had no nodes.
    pub fn infer_history(&mut self) {
        let narrowed = jobspec::narrowed(&json!({ CONSTRAINTS: self.constraints }));
        if let Some((base, _)) = &narrowed {
            self.constrain(base);
        }
        let ranks = narrowed.map(|(_, ranks)| ranks).unwrap_or_default();
        self.history = History::scheduled(&Scheduler::Flux.workflow(self.submission.id), ranks);
        self.replay = Replay::Inferred;
    }

    pub fn apply(&mut self, event: Event) {
        if let Replay::Fetching(later) = &mut self.replay {
            return later.push(event);
        }
        self.history.apply(&event);
        self.take_updates();
    }

    fn take_updates(&mut self) {
        self.queue = self.history.queue.take().or(self.queue.take());
        if let Some(base) = self.history.base.take().filter(|base| *base != self.constraints) {
            self.constrain(&base);
            self.constraints = base;
        }
    }

    /// Replays the eventlog, and then whatever arrived meanwhile that it does not hold.
    pub fn recover(&mut self, eventlog: Vec<Event>, broker_start: f64) {
        let Replay::Fetching(mut later) = mem::replace(&mut self.replay, Replay::Complete) else { return };
        later.retain(|event| !eventlog.contains(event));
        // Any decision rests on the inferred history. The next report brings another.
        (self.history, self.decision) = (History::replay(&eventlog, broker_start), None);
        self.constrain(&self.constraints.clone());
        self.take_updates();
        later.into_iter().for_each(|event| self.apply(event));
    }

    fn constrain(&mut self, base: &Value) {
        let resources = serde_json::from_str(&self.resources).unwrap_or_default();
        Arc::make_mut(&mut self.submission).request = jobspec::request(&resources, base);
        self.reported = None;
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::super::jobspec::{Ranks, narrowing};
    use super::super::operations;
    use super::*;
    use crate::directive::Source;
    use crate::lifecycle::Desired;
    use crate::model::{NodeSet, Request};

    pub fn inferred(constraints: &Value) -> Tracked {
        let mut job = Tracked {
            submission: Submission::draft(0, Source::default(), Request::nodes(1)).into(),
            resources: "[]".into(),
            constraints: constraints.clone(),
            queue: None,
            nodes: Vec::new(),
            history: History::default(),
            replay: Replay::Complete,
            flags: Flags::default(),
            decision: Some(Desired::Hold.into()),
            reported: None,
            has_parents: false,
            refusal: None,
        };
        job.infer_history();
        job
    }

    #[test]
    fn an_inferred_job_needs_an_operation_only_if_its_pick_has_changed() {
        let (base, pick) = (json!({ "properties": ["batch"] }), "4-5".parse::<NodeSet>().unwrap());
        let narrowed = narrowing(&base, &Ranks::Only(pick.clone()))[CONSTRAINTS].clone();
        for (constraints, same, other) in [(base, None, Some(pick.clone())), (narrowed, Some(pick), None)] {
            let job = inferred(&constraints);
            let workflow = Scheduler::Flux.workflow(job.submission.id);
            let next = |pick| {
                operations::next(
                    &job.history,
                    job.flags,
                    &Desired::Schedule(pick).into(),
                    &workflow,
                    operations::tests::exactly,
                )
            };
            assert_eq!((next(same), next(other).is_some()), (None, true));
        }
    }

    #[test]
    fn the_eventlog_decides_whether_a_constraint_is_warrens_or_the_users() {
        let update = narrowing(&json!({ "properties": ["batch"] }), &Ranks::Only("4-5".parse().unwrap()));
        let whole = &update[CONSTRAINTS];
        let ours = Event { timestamp: 0.0, name: "jobspec-update".into(), context: update.clone() };
        for (eventlog, base) in [(vec![ours], &whole["and"][0]), (Vec::new(), whole)] {
            let mut job = inferred(whole);
            job.replay = Replay::Fetching(Vec::new());
            job.recover(eventlog, 0.0);
            assert_eq!((&job.constraints, &job.decision), (base, &None));
            assert_eq!(job.submission.request, jobspec::request(&json!([]), base));
        }
    }
}
