//! What a workflow's data movements say of its copies. Pure.
//!
//! DWS's own word is not enough. NNF calls a directive done when every movement that it can see has
//! succeeded, which is so whenever a failed one has just been deleted, and it never takes that back. Its
//! errors also outlast their cause by as long as it takes to go through every slice.

use std::collections::HashSet;

use super::movement::{DataMovement, Outcome};
use super::workflow::DwsWorkflow;
use crate::lifecycle::{Progress, State, Status, Trouble};
use crate::model::counted;

/// A movement that a directive calls for.
pub struct Owed {
    pub directive: usize,
    pub slice: Option<String>,
    /// The job went on without this slice's node, so the slice holds none of its results.
    pub is_lost: bool,
}

pub struct Copies<'a> {
    workflow: &'a DwsWorkflow,
    /// Those of the state that the workflow is in.
    current: Vec<&'a DataMovement>,
    /// Those that the job asked for as it ran, through copy offload.
    offloaded: Vec<&'a DataMovement>,
}

impl<'a> Copies<'a> {
    pub fn new(workflow: &'a DwsWorkflow, movements: impl Iterator<Item = &'a DataMovement>) -> Self {
        let its =
            Vec::from_iter(movements.filter(|copy| copy.workflow_uid == workflow.uid && !copy.deleting));
        let of = |state| its.iter().copied().filter(|copy| copy.state == Some(state)).collect();
        Self { workflow, current: of(workflow.state()), offloaded: of(State::PostRun) }
    }

    /// How DataIn or DataOut is going, given what DWS reports of it.
    pub fn status(&self, reported: Status, owed: &[Owed]) -> Status {
        let lost: HashSet<_> = owed.iter().filter(|it| it.is_lost).map(Owed::key).collect();
        // DataIn must be finished in NNF's eyes too, or PreRun is refused.
        let is_excused = |key| self.workflow.state() == State::DataOut && lost.contains(&key);
        let copies: Vec<_> = self.current.iter().copied().filter(|copy| !is_excused(key(copy))).collect();
        let present: HashSet<_> = copies.iter().map(|copy| key(copy)).collect();
        let missing = owed.iter().filter(|it| !is_excused(it.key()) && !present.contains(&it.key())).count();
        let unfinished = copies.iter().chain(&self.offloaded).filter(|copy| is_unfinished(copy)).count();
        let failed: Vec<_> = copies.iter().copied().filter(|copy| has_failed(copy)).collect();
        if unfinished > 0 {
            return Status::Working(format!(
                "{} to finish",
                counted((unfinished + missing) as u64, "transfer")
            ));
        }
        match reported {
            _ if !failed.is_empty() => trouble(&failed),
            Status::Ready if missing > 0 => {
                Status::Working(format!("DWS has no record of {}", counted(missing as u64, "transfer")))
            }
            _ if missing > 0 => reported,
            _ if self.failed_offloads().next().is_some() => trouble(&Vec::from_iter(self.failed_offloads())),
            _ if owed.is_empty() => reported,
            _ if lost.iter().any(|key| is_excused(*key)) => Status::Ready,
            Status::Troubled(_) => Status::Working("DWS to see that the copies are done".into()),
            _ => reported,
        }
    }

    /// `is_offline` says whether the mover of a namespace is out of touch, so that its last word means nothing.
    pub fn progress(&self, is_offline: impl Fn(&str) -> bool) -> Option<Progress> {
        let (mut total, mut percents) = (Progress::default(), 0);
        for DataMovement { progress, namespace, state, .. } in &self.current {
            // The job's own copies run in its container, which may have died and left them `Running`.
            total.unmeasured |=
                progress.unmeasured && !is_offline(namespace) && *state != Some(State::PostRun);
            total.bytes = total.bytes.saturating_add(progress.bytes);
            total.files = total.files.saturating_add(progress.files);
            percents += usize::from(progress.percent.unwrap_or(0));
        }
        Some(Progress { percent: u8::try_from(percents.checked_div(self.current.len())?).ok(), ..total })
    }

    /// The directives' copies that have failed in this state.
    pub fn failed(&self) -> impl Iterator<Item = &'a DataMovement> {
        self.current.iter().copied().filter(|copy| has_failed(copy))
    }

    /// The job may cancel a copy of its own, which is then no failure.
    pub fn failed_offloads(&self) -> impl Iterator<Item = &'a DataMovement> {
        self.offloaded.iter().copied().filter(|copy| matches!(copy.outcome, Outcome::Failed(_)))
    }

    pub fn is_offloading(&self) -> bool {
        self.offloaded.iter().any(|copy| is_unfinished(copy))
    }
}

impl Owed {
    fn key(&self) -> (Option<usize>, Option<&str>) {
        (Some(self.directive), self.slice.as_deref())
    }
}

fn key(copy: &DataMovement) -> (Option<usize>, Option<&str>) {
    (copy.directive, copy.slice.as_deref())
}

fn is_unfinished(copy: &DataMovement) -> bool {
    matches!(copy.outcome, Outcome::Pending | Outcome::Running)
}

fn has_failed(copy: &DataMovement) -> bool {
    copy.state != Some(State::PostRun) && matches!(copy.outcome, Outcome::Failed(_) | Outcome::Cancelled)
}

/// Names the first of some failed copies.
fn trouble(failed: &[&DataMovement]) -> Status {
    let Some(first) = failed.first() else { return Status::Working(String::new()) };
    let is_offloaded = first.state == Some(State::PostRun);
    let subject = match &first.slice {
        _ if is_offloaded => "a copy that the job asked for".into(),
        Some(slice) => format!("the copy of slice {slice}"),
        None => "the copy".into(),
    };
    let others = match failed.len() - 1 {
        0 => String::new(),
        count => format!(" (and {count} more)"),
    };
    let cause = if let Outcome::Failed(message) = &first.outcome { message } else { "it was cancelled" };
    let message = format!("{subject}{others} failed: {cause}");
    Status::Troubled(Trouble { directive: first.directive.filter(|_| !is_offloaded), message })
}
