//! What has happened to a job, as a fold over its eventlog. Pure.
//!
//! Live events and a replayed eventlog go through the same fold, and Warren's own acts count only once
//! they show as events. That is what makes each of them happen exactly once.

use std::collections::BTreeSet;

use serde_json::Value;

use super::jobspec::{self, Ranks};
use crate::lifecycle::{Ending, Stage};
use crate::model::{NodeName, WorkflowName};
use crate::placement::Readiness;

/// flux-coral2's names, which site scripts wait on.
pub(super) const DEPENDENCY: &str = "dws-create";
pub(super) const PROLOG: &str = "dws-setup";
pub(super) const EPILOG: &str = "dws-epilog";
pub(super) const ENVIRONMENT_EVENT: &str = "dws_environment";
pub(super) const EPILOG_TIMEOUT: &str = "dws-epilog-timeout";
/// Stands for a `jobspec-update` of the constraints that Warren made in the job manager's memory alone.
pub(super) const CONSTRAINTS_EVENT: &str = "dws_constraints";
/// Those of Flux's perilog plugin, which runs the nodes' hooks.
pub(super) const NODE_PROLOG: &str = "job-manager.prolog";
pub(super) const NODE_EPILOG: &str = "job-manager.epilog";
/// The job's workflow, why it waits, whether its copy-out failed, and its rabbits.
pub(super) const MEMOS: [&str; 4] = ["rabbit_workflow", "rabbit_reason", "rabbit_error", "rabbits"];
/// Begins a dependency whose only job is to show a reason in `flux jobs`.
pub(super) const REASON_PREFIX: &str = "dw: ";

pub(super) fn copy_out_dependency(parent: &str) -> String {
    format!("dws-copy-out={parent}")
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Event {
    pub timestamp: f64,
    pub name: String,
    pub context: Value,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Hold {
    #[default]
    Unopened,
    Open,
    Closed,
}

/// The progress of a hook that perilog runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum NodeHook {
    #[default]
    Idle,
    Running,
    /// It was running when the leader went down, and perilog will never finish it.
    Stranded,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct History {
    pub held: bool,
    other_dependencies: BTreeSet<String>,
    pub dependency: Hold,
    pub prolog: Hold,
    pub epilog: Hold,
    pub node_prolog: NodeHook,
    pub node_epilog: NodeHook,
    /// The dependencies that only show a reason.
    pub reasons: Vec<String>,
    /// Flux accepts a dependency's name only once for a job.
    pub reasons_used: usize,
    pub left_depend: bool,
    /// The queue that an update has moved it to.
    pub queue: Option<String>,
    /// The user's and the queue's constraints, if an update has replaced those in the jobspec.
    pub base: Option<Value>,
    /// The ranks that Warren has narrowed it to.
    pub ranks: Ranks,
    /// Those of the last real update, which is what a restart of the broker brings back.
    stored_ranks: Ranks,
    /// The last above zero, unless the urgency has changed since.
    pub priority: Option<u32>,
    pub allocated: bool,
    allocated_at: f64,
    prologs: u32,
    /// When the execution system was asked to start it.
    launched_at: Option<f64>,
    /// Whether its time limit has been changed since then.
    is_extended: bool,
    started: bool,
    /// Its first ending: `true` for an exit status of 0.
    succeeded: Option<bool>,
    timed_out: bool,
    tasks_gone: bool,
    /// The notes of its exceptions.
    pub exception_notes: BTreeSet<String>,
    /// The uid that last raised [`EPILOG_TIMEOUT`].
    pub aborted_by: Option<u32>,
    pub environment_posted: bool,
    /// The texts of [`MEMOS`].
    pub memos: [Option<Box<str>>; 4],
}

impl History {
    /// That of a job which Warren has handed to the scheduler.
    pub fn scheduled(workflow: &WorkflowName, ranks: Ranks) -> Self {
        let memos = [Some(workflow.to_string().into()), None, None, None];
        Self { dependency: Hold::Closed, left_depend: true, ranks, memos, ..Self::default() }
    }

    /// That of a job which Warren has only kept from the scheduler.
    pub fn deferred(held: bool) -> Self {
        Self { dependency: Hold::Open, held, ..Self::default() }
    }

    pub fn apply(&mut self, Event { timestamp, name, context }: &Event) {
        let description = context["description"].as_str().unwrap_or_default();
        match (name.as_str(), description) {
            ("submit" | "urgency", _) => (self.held, self.priority) = (context["urgency"] == 0, None),
            ("priority", _) => {
                let priority = context["priority"].as_u64().filter(|priority| *priority > 0);
                self.priority = priority.map(jobspec::saturated).or(self.priority);
            }
            ("dependency-add", DEPENDENCY) if self.dependency == Hold::Unopened => {
                self.dependency = Hold::Open
            }
            ("dependency-add", DEPENDENCY) => {}
            ("dependency-remove", DEPENDENCY) => self.dependency = Hold::Closed,
            ("dependency-add", reason) if reason.starts_with(REASON_PREFIX) => {
                self.reasons.push(reason.into());
                self.reasons_used += 1;
            }
            ("dependency-add", other) => drop(self.other_dependencies.insert(other.into())),
            ("dependency-remove", removed) => {
                self.reasons.retain(|reason| reason != removed);
                self.other_dependencies.remove(removed);
            }
            ("depend", _) => self.left_depend = true,
            ("jobspec-update", _) => {
                self.queue = context[jobspec::QUEUE].as_str().map(String::from).or(self.queue.take());
                if self.apply_constraints(context) {
                    self.stored_ranks = self.ranks.clone();
                }
            }
            (CONSTRAINTS_EVENT, _) => drop(self.apply_constraints(context)),
            ("flux-restart", _) => self.ranks = self.stored_ranks.clone(),
            ("alloc", _) => (self.allocated, self.allocated_at) = (true, *timestamp),
            ("prolog-start", _) => {
                self.prologs += 1;
                self.prolog = if description == PROLOG { Hold::Open } else { self.prolog };
                self.node_prolog =
                    if description == NODE_PROLOG { NodeHook::Running } else { self.node_prolog };
            }
            ("prolog-finish", _) => {
                self.prologs = self.prologs.saturating_sub(1);
                self.prolog = if description == PROLOG { Hold::Closed } else { self.prolog };
                self.node_prolog = if description == NODE_PROLOG { NodeHook::Idle } else { self.node_prolog };
                if self.prologs == 0 && !self.is_ending() {
                    self.launched_at.get_or_insert(*timestamp);
                }
            }
            ("epilog-start", EPILOG) => self.epilog = Hold::Open,
            ("epilog-finish", EPILOG) => self.epilog = Hold::Closed,
            ("epilog-start", NODE_EPILOG) => self.node_epilog = NodeHook::Running,
            ("epilog-finish", NODE_EPILOG) => self.node_epilog = NodeHook::Idle,
            ("start", _) => self.started = true,
            ("resource-update", _) => self.is_extended = self.launched_at.is_some(),
            ("finish", _) => {
                self.succeeded.get_or_insert(context["status"] == 0);
                self.tasks_gone = true;
            }
            ("release", _) => self.tasks_gone |= context["final"] == true,
            ("free" | "clean", _) => self.tasks_gone = true,
            ("exception", _) => self.apply_exception(context),
            (ENVIRONMENT_EVENT, _) => self.environment_posted = true,
            ("memo", _) => {
                for (key, memo) in MEMOS.into_iter().zip(&mut self.memos) {
                    if let Some(text) = context.get(key) {
                        *memo = text.as_str().map(Box::from);
                    }
                }
            }
            _ => {}
        }
    }

    /// False if the update leaves the constraints alone.
    fn apply_constraints(&mut self, update: &Value) -> bool {
        let Some(whole) = update.get(jobspec::CONSTRAINTS) else { return false };
        let (base, ranks) = jobspec::narrowed(update).unwrap_or_else(|| (whole.clone(), Ranks::default()));
        (self.base, self.ranks) = (Some(base), ranks);
        true
    }

    fn apply_exception(&mut self, context: &Value) {
        if context["severity"] == 0 {
            self.timed_out |= self.succeeded.is_none() && context["type"] == "timeout";
            self.succeeded.get_or_insert(false);
        }
        if context["type"] == EPILOG_TIMEOUT {
            self.aborted_by = context["userid"].as_u64().and_then(|uid| uid.try_into().ok());
        }
        self.exception_notes.extend(context["note"].as_str().map(String::from));
    }

    /// The broker went down after the events so far, and may have lost some that followed them.
    fn note_restart(&mut self) {
        self.started |= self.allocated && !self.is_ending();
        for hook in [&mut self.node_prolog, &mut self.node_epilog] {
            *hook = if *hook == NodeHook::Idle { NodeHook::Idle } else { NodeHook::Stranded };
        }
    }

    /// Replays an eventlog, in a broker that started at `broker_start`.
    pub fn replay(eventlog: &[Event], broker_start: f64) -> Self {
        let (before, after) =
            eventlog.split_at(eventlog.partition_point(|event| event.timestamp < broker_start));
        let mut history = Self::default();
        before.iter().for_each(|event| history.apply(event));
        history.note_restart();
        after.iter().for_each(|event| history.apply(event));
        history
    }

    /// When it was launched, if its time limit has yet to be moved to count from then.
    pub fn late_launch(&self) -> Option<f64> {
        self.launched_at.filter(|launched| launched - self.allocated_at >= 1.0 && !self.is_extended)
    }

    /// Whether it has reached CLEANUP.
    pub fn is_ending(&self) -> bool {
        self.succeeded.is_some()
    }

    pub fn stage(&self, nodes: &[NodeName]) -> Stage {
        match self.succeeded {
            // It was given nodes while Warren was not loaded, and its shell will refuse to start it.
            _ if self.allocated && self.prolog == Hold::Unopened => Stage::Ended(Ending::Unstarted),
            // CLEANUP begins before the tasks have exited.
            Some(_) if self.launched_at.is_some() && !self.tasks_gone => Stage::Granted(nodes.to_vec()),
            Some(true) => Stage::Ended(Ending::Succeeded),
            Some(false) if self.started && self.timed_out => Stage::Ended(Ending::TimedOut),
            Some(false) if self.started => Stage::Ended(Ending::Otherwise),
            Some(false) => Stage::Ended(Ending::Unstarted),
            None if self.allocated => Stage::Granted(nodes.to_vec()),
            None if self.held => Stage::Queued(Readiness::Held),
            None if !self.other_dependencies.is_empty() => Stage::Queued(Readiness::Dependent),
            None => Stage::Queued(Readiness::Eligible),
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use serde_json::json;

    use super::*;

    /// Each line is an event's name, and perhaps its context.
    pub fn history(events: &[&str]) -> History {
        let mut history = History::default();
        for event in events {
            let (name, context) = event.split_once(' ').unwrap_or((event, "{}"));
            let context = serde_json::from_str(context).unwrap_or_else(|_| json!({ "description": context }));
            history.apply(&Event { timestamp: 0.0, name: name.into(), context });
        }
        history
    }

    pub const CANCEL: &str = r#"exception {"type": "cancel", "severity": 0}"#;
    pub const IN_PROLOG: [&str; 5] = [
        "dependency-add dws-create",
        "dependency-remove dws-create",
        "depend",
        "alloc",
        "prolog-start dws-setup",
    ];

    fn stage_after_prolog(events: &[&str]) -> Stage {
        history(&[&IN_PROLOG, events].concat()).stage(&[])
    }

    #[test]
    fn warrens_own_dependencies_do_not_make_a_job_dependent() {
        let mut events = vec![
            "dependency-add dws-create",
            "dependency-add dw: waiting",
            "dependency-add after-success=f1",
        ];
        assert_eq!(history(&events).stage(&[]), Stage::Queued(Readiness::Dependent));
        events.push("dependency-remove after-success=f1");
        assert_eq!(history(&events).stage(&[]), Stage::Queued(Readiness::Eligible));
        events.push(r#"urgency {"urgency": 0}"#);
        assert_eq!(history(&events).stage(&[]), Stage::Queued(Readiness::Held));
    }

    #[test]
    fn a_cancelled_job_has_not_ended_until_its_tasks_have() {
        let running = ["prolog-finish dws-setup", "start", CANCEL];
        assert_eq!(stage_after_prolog(&running), Stage::Granted(vec![]));
        for gone in [r#"finish {"status": 0}"#, r#"release {"final": true}"#] {
            assert_eq!(
                stage_after_prolog(&[&running[..], &[gone]].concat()),
                Stage::Ended(Ending::Otherwise)
            );
        }
    }

    #[test]
    fn a_job_cancelled_in_any_prolog_never_started() {
        assert_eq!(stage_after_prolog(&[CANCEL, "prolog-finish dws-setup"]), Stage::Ended(Ending::Unstarted));
        let behind_another = ["prolog-start site", "prolog-finish dws-setup", CANCEL, "prolog-finish site"];
        assert_eq!(stage_after_prolog(&behind_another), Stage::Ended(Ending::Unstarted));
    }

    #[test]
    fn a_job_that_had_nodes_when_the_broker_went_down_may_have_run() {
        let mut history = history(&[&IN_PROLOG[..], &["prolog-start job-manager.prolog"]].concat());
        history.note_restart();
        history.apply(&Event { timestamp: 0.0, name: "exception".into(), context: json!({ "severity": 0 }) });
        assert_eq!(
            (history.stage(&[]), history.node_prolog),
            (Stage::Ended(Ending::Otherwise), NodeHook::Stranded)
        );
    }

    #[test]
    fn a_restart_undoes_a_pick_that_was_only_in_memory() {
        let pick = |event, ranks| {
            format!(r#"{event} {{"attributes.system.constraints": {{"and": [{{"ranks": ["{ranks}"]}}]}}}}"#)
        };
        let (stored, in_memory) = (pick("jobspec-update", 1), pick(CONSTRAINTS_EVENT, 2));
        let only = |ranks: &str| Ranks::Only(ranks.parse().unwrap());
        assert_eq!(history(&[&stored, &in_memory]).ranks, only("2"));
        assert_eq!(history(&[&stored, &in_memory, "flux-restart"]).ranks, only("1"));
    }

    #[test]
    fn a_cancel_in_the_epilog_does_not_undo_success() {
        let events = ["prolog-finish dws-setup", "start", r#"finish {"status": 0}"#, CANCEL];
        assert_eq!(stage_after_prolog(&events), Stage::Ended(Ending::Succeeded));
    }
}
