//! What has happened to a job, as a fold over its eventlog. Pure.
//!
//! Live events and a replayed eventlog go through the same fold, and Warren's own acts count only once
//! they show as events. That is what makes each of them happen exactly once.

use std::collections::BTreeSet;

use serde::Deserialize;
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
/// The job's workflow, why it waits, and its rabbits.
pub(super) const MEMOS: [&str; 3] = ["rabbit_workflow", "rabbit_reason", "rabbits"];
/// Begins a dependency whose only job is to show a reason in `flux jobs`.
pub(super) const BANNER: &str = "dw: ";

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub(super) struct Event {
    pub timestamp: f64,
    pub name: String,
    #[serde(default)]
    pub context: Value,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Hold {
    #[default]
    Unopened,
    Open,
    Closed,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct History {
    pub held: bool,
    other_dependencies: BTreeSet<String>,
    pub dependency: Hold,
    pub prolog: Hold,
    pub epilog: Hold,
    pub banners: Vec<String>,
    /// Flux accepts a dependency's name only once for a job.
    pub banners_used: usize,
    pub left_depend: bool,
    /// The user's and the queue's constraints, if an update has replaced those in the jobspec.
    pub base: Option<Value>,
    /// The ranks that Warren has narrowed it to.
    pub ranks: Ranks,
    pub allocated: bool,
    prologs: u32,
    /// The execution system has been asked to start it.
    launched: bool,
    started: bool,
    /// Its first ending: `true` for an exit status of 0.
    succeeded: Option<bool>,
    tasks_gone: bool,
    /// The notes of its exceptions.
    pub told: BTreeSet<String>,
    /// The uid that last raised [`EPILOG_TIMEOUT`].
    pub aborted_by: Option<u32>,
    pub environment_posted: bool,
    /// The texts of [`MEMOS`].
    pub memos: [Option<Box<str>>; 3],
}

impl History {
    /// That of a job which Warren has handed to the scheduler.
    pub fn let_go(workflow: &WorkflowName, ranks: Ranks) -> Self {
        let memos = [Some(workflow.to_string().into()), None, None];
        Self { dependency: Hold::Closed, left_depend: true, ranks, memos, ..Self::default() }
    }

    pub fn hear(&mut self, Event { name, context, .. }: &Event) {
        let description = context["description"].as_str().unwrap_or_default();
        match (name.as_str(), description) {
            ("submit" | "urgency", _) => self.held = context["urgency"] == 0,
            ("dependency-add", DEPENDENCY) if self.dependency == Hold::Unopened => {
                self.dependency = Hold::Open
            }
            ("dependency-add", DEPENDENCY) => {}
            ("dependency-remove", DEPENDENCY) => self.dependency = Hold::Closed,
            ("dependency-add", banner) if banner.starts_with(BANNER) => {
                self.banners.push(banner.into());
                self.banners_used += 1;
            }
            ("dependency-add", other) => drop(self.other_dependencies.insert(other.into())),
            ("dependency-remove", removed) => {
                self.banners.retain(|banner| banner != removed);
                self.other_dependencies.remove(removed);
            }
            ("depend", _) => self.left_depend = true,
            ("jobspec-update", _) => match (jobspec::narrowed(context), context.get(jobspec::CONSTRAINTS)) {
                (Some((base, ranks)), _) => (self.base, self.ranks) = (Some(base), ranks),
                (None, Some(base)) => (self.base, self.ranks) = (Some(base.clone()), Ranks::default()),
                (None, None) => {}
            },
            ("alloc", _) => self.allocated = true,
            ("prolog-start", _) => {
                self.prologs += 1;
                self.prolog = if description == PROLOG { Hold::Open } else { self.prolog };
            }
            ("prolog-finish", _) => {
                self.prologs = self.prologs.saturating_sub(1);
                self.prolog = if description == PROLOG { Hold::Closed } else { self.prolog };
                self.launched |= self.prologs == 0 && !self.is_ending();
            }
            ("epilog-start", EPILOG) => self.epilog = Hold::Open,
            ("epilog-finish", EPILOG) => self.epilog = Hold::Closed,
            ("start", _) => self.started = true,
            // The broker may have died before it could write `start`.
            ("flux-restart", _) => self.started |= self.launched,
            ("finish", _) => {
                self.succeeded.get_or_insert(context["status"] == 0);
                self.tasks_gone = true;
            }
            ("release", _) => self.tasks_gone |= context["final"] == true,
            ("free" | "clean", _) => self.tasks_gone = true,
            ("exception", _) => self.hear_exception(context),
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

    fn hear_exception(&mut self, context: &Value) {
        if context["severity"] == 0 {
            self.succeeded.get_or_insert(false);
        }
        if context["type"] == EPILOG_TIMEOUT {
            self.aborted_by = context["userid"].as_u64().and_then(|uid| uid.try_into().ok());
        }
        self.told.extend(context["note"].as_str().map(String::from));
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
            Some(_) if self.launched && !self.tasks_gone => Stage::Granted(nodes.to_vec()),
            Some(true) => Stage::Ended(Ending::Succeeded),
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
            history.hear(&Event { timestamp: 0.0, name: name.into(), context });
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
    fn a_cancel_in_the_epilog_does_not_undo_success() {
        let events = ["prolog-finish dws-setup", "start", r#"finish {"status": 0}"#, CANCEL];
        assert_eq!(stage_after_prolog(&events), Stage::Ended(Ending::Succeeded));
    }
}
