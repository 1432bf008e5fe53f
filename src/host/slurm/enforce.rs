//! Bringing a Slurm job into line with its decision.
//!
//! A job is kept to its pick by excluding every other node, and is parked by a start time far ahead,
//! which needs no hook slot and leaves holds to people. Its AdminComment, which the owner cannot change,
//! records what was last done, and is where `squeue` shows the reason for a wait.

use super::command::run;
use super::queue::Row;
use crate::directive::printable;
use crate::engine::NodeOrder;
use crate::lifecycle::{Decision, Desired, Stage};
use crate::model::{Cluster, hostlist};

/// As Slurm reads it in UTC, and in seconds.
pub(super) const PARKED_UNTIL: (&str, u64) = ("2099-01-01T00:00:00", 4_070_908_800);
const OURS: &str = "warren: ";
const WAITING: &str = "warren: waiting";
const MAY_RUN: &str = "warren: may run ";
const STARTED: &str = "warren: storage is ready";
const LONGEST_COMMENT: usize = 1000;

pub(super) fn shows_waiting(comment: &str) -> bool {
    comment.starts_with(WAITING)
}

/// `pre_run` replaces these comments before it lets a job start.
pub(super) fn shows_unstarted(comment: &str) -> bool {
    shows_waiting(comment) || comment.starts_with(MAY_RUN)
}

/// Whether an earlier look has parked the job or kept it to a pick.
pub(super) fn is_placed(row: &Row) -> bool {
    row.is_parked() || row.admin_comment.starts_with(MAY_RUN)
}

/// Arguments for `scontrol update`, and whether to cancel the job afterwards.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Change {
    update: Vec<String>,
    cancel: bool,
}

impl Change {
    /// `leaving_setup` is whether the job's `setup` hook is about to return. `now` is in seconds.
    pub fn of(row: &Row, decision: &Decision, cluster: &Cluster, leaving_setup: bool, now: u64) -> Self {
        let mut change = Self::default();
        match (row.stage(now), &decision.failure, &decision.desired) {
            (Some(Stage::Queued(_)), _, Desired::Hold) if !row.is_unsplit() => {
                let could_start = row.is_staged_in() || leaving_setup;
                if decision.waiting.is_some() || could_start || row.is_parked() {
                    change.comment(
                        row,
                        &decision.waiting.as_ref().map_or("waiting for its turn".into(), ToString::to_string),
                    );
                    // A start time of the owner's is not ours to lose.
                    change
                        .update
                        .extend((row.begins <= now).then(|| format!("StartTime={}", PARKED_UNTIL.0)));
                }
            }
            (Some(Stage::Queued(_) | Stage::Granted(_)), Some(failure), _) => {
                change.comment(row, &format!("failed: {failure}"));
                change.cancel = true;
            }
            (Some(Stage::Queued(_)), None, Desired::Schedule(nodes)) => {
                let (place, others) = match nodes {
                    Some(nodes) => (
                        format!("on {}", cluster.hostlist(nodes)),
                        cluster.hostlist(&(&cluster.all() - nodes)),
                    ),
                    None => ("anywhere".into(), String::new()),
                };
                let comment = format!("{MAY_RUN}{place}");
                if row.admin_comment != comment || row.is_parked() {
                    let excluded =
                        [row.wanted.excluded.clone(), others].into_iter().filter(|list| !list.is_empty());
                    change.update.push(format!("ExcNodeList={}", excluded.collect::<Vec<_>>().join(",")));
                    change.update.extend(row.is_parked().then(|| "StartTime=now".into()));
                    change.set_comment(row, comment);
                }
            }
            (Some(Stage::Granted(_)), None, Desired::Occupy) => {
                decision.waiting.iter().for_each(|reason| change.comment(row, &reason.to_string()))
            }
            // This also ends the claim that its node lists are in order.
            (Some(Stage::Granted(_)), None, Desired::Misplaced(reason)) => {
                change.comment(row, &format!("waiting to be requeued: {reason}"));
            }
            _ => {}
        }
        change
    }

    pub fn started(row: &Row) -> Self {
        let mut change = Self::default();
        change.set_comment(row, STARTED.into());
        change
    }

    fn comment(&mut self, row: &Row, text: &str) {
        let text = printable(text);
        let comment = format!("{OURS}{}", text[..text.floor_char_boundary(LONGEST_COMMENT)].trim_end());
        if row.admin_comment != comment {
            self.set_comment(row, comment);
        }
    }

    /// `squeue -o %k` shows only the plain comment, so it is used too, unless the owner has.
    fn set_comment(&mut self, row: &Row, comment: String) {
        if row.comment.is_empty() || row.comment.starts_with(OURS) {
            self.update.push(format!("Comment={}", &comment[..comment.floor_char_boundary(LONGEST_COMMENT)]));
        }
        self.update.push(format!("AdminComment={comment}"));
    }

    /// Whether it lets a job go, which must come after any change that takes its turn from another.
    pub fn releases(&self) -> bool {
        self.update.iter().any(|argument| argument.starts_with("ExcNodeList="))
    }

    pub fn apply(&self, row: &Row) -> Result<(), String> {
        let mut outcome = Ok(String::new());
        if !self.update.is_empty() {
            let job = format!("JobId={}", row.label());
            outcome = run(
                "scontrol",
                &["update", &job]
                    .into_iter()
                    .chain(self.update.iter().map(String::as_str))
                    .collect::<Vec<_>>(),
            );
        }
        if self.cancel {
            let tasks = if row.is_unsplit() { vec!["--state=PENDING"] } else { Vec::new() };
            outcome = run("scancel", &[tasks, vec![&row.label()]].concat());
        }
        outcome.map(drop)
    }
}

pub(super) fn order_nodes(order: &NodeOrder) -> Result<(), String> {
    let (nodes, change) = match order {
        NodeOrder::Drain { nodes, reason } => (nodes, vec!["State=DRAIN".into(), format!("Reason={reason}")]),
        NodeOrder::Undrain(nodes) => (nodes, vec!["State=UNDRAIN".to_owned()]),
    };
    let nodes = format!("NodeName={}", hostlist::encode(nodes));
    run(
        "scontrol",
        &["update", &nodes].into_iter().chain(change.iter().map(String::as_str)).collect::<Vec<_>>(),
    )
    .map(drop)
}
