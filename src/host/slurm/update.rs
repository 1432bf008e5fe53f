//! Bringing a Slurm job into line with its decision.
//!
//! A job is kept to its nodes by excluding every other. It is parked by a start time far ahead, which needs no
//! hook slot and leaves holds to people. Its AdminComment shows people the reason, and spares a repeat of
//! the last change. Nothing about the job's storage is ever concluded from it.

use super::command::{CommandError, run};
use super::dependents;
use super::queue::{PARKED_UNTIL, Row};
use crate::directive::printable;
use crate::engine::NodeOrder;
use crate::lifecycle::{Decision, Desired, Stage};
use crate::model::{Cluster, hostlist};

const OURS: &str = "warren: ";
const WAITING: &str = "warren: waiting";
const LONGEST_COMMENT: usize = 1000;

/// For `job_submit`, which sees a job's comment but not its start time.
pub(super) fn shows_waiting(comment: &str) -> bool {
    comment.starts_with(WAITING)
}

/// Changes are made in this type's order, so one that lets a job go follows any that takes another's turn.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Change {
    excluded: Option<String>,
    parked: Option<bool>,
    /// The AdminComment, and whether it is the plain comment too.
    comment: Option<(String, bool)>,
    /// `true` spares the tasks of an array that have started.
    cancel: Option<bool>,
    /// Makes up for the age priority that a parked job does not gain.
    site_factor: Option<u32>,
    pub holds_dependents: bool,
}

impl Change {
    /// `leaving_setup` is whether the job's `setup` hook is about to return.
    pub fn of(row: &Row, stage: &Stage, decision: &Decision, cluster: &Cluster, leaving_setup: bool) -> Self {
        let waiting = decision.waiting.as_ref().map(ToString::to_string);
        let saying = |text: &str| Self::default().with_comment(row, text);
        match (stage, &decision.failure, &decision.desired) {
            (Stage::Queued(_), _, Desired::Hold) if !row.is_unsplit() => {
                let could_start = row.is_staged_in() || leaving_setup;
                if decision.waiting.is_none() && !could_start && !row.is_parked() {
                    return Self::default();
                }
                // A start time of the owner's is not ours to lose.
                let parked = (!row.is_parked() && !row.begins_later()).then_some(true);
                Self { parked, ..saying(waiting.as_deref().unwrap_or("waiting for its turn")) }
            }
            (Stage::Queued(_) | Stage::Granted(_), Some(failure), _) => {
                Self { cancel: Some(row.is_unsplit()), ..saying(&format!("failed: {failure}")) }
            }
            (Stage::Queued(_), None, Desired::Schedule(nodes)) => {
                let place = nodes
                    .as_ref()
                    .map_or("anywhere".into(), |nodes| format!("on {}", cluster.hostlist(nodes)));
                let change = Self::default().with_exact_comment(row, format!("{OURS}may run {place}"));
                if change.is_empty() && !row.is_parked() {
                    return change;
                }
                let others = nodes.as_ref().map(|nodes| cluster.hostlist(&(&cluster.all() - nodes)));
                let lists = [row.wanted.excluded.clone(), others.unwrap_or_default()];
                let lists: Vec<_> = lists.into_iter().filter(|list| !list.is_empty()).collect();
                Self { excluded: Some(lists.join(",")), parked: row.is_parked().then_some(false), ..change }
            }
            (Stage::Granted(_), None, Desired::Occupy | Desired::Run(_)) if waiting.is_some() => {
                saying(&waiting.unwrap_or_default())
            }
            // The new comment also has its node lists written again once it is back in the queue.
            (Stage::Granted(_), None, Desired::Misplaced(reason)) => {
                saying(&format!("waiting to be requeued: {reason}"))
            }
            (Stage::Granted(_), None, Desired::Run(_)) if shows_waiting(&row.admin_comment) => {
                Self::default().with_exact_comment(row, String::new())
            }
            _ => Self::default(),
        }
    }

    pub fn with_age_priority(self, priority: impl FnOnce() -> Option<u32>) -> Self {
        Self { site_factor: (self.parked == Some(false)).then(priority).flatten(), ..self }
    }

    fn with_comment(self, row: &Row, text: &str) -> Self {
        self.with_exact_comment(row, format!("{OURS}{}", clipped(&printable(text)).trim_end()))
    }

    /// `squeue -o %k` shows only the plain comment, so it is used too, unless the owner has.
    fn with_exact_comment(self, row: &Row, comment: String) -> Self {
        let is_ours = row.comment.is_empty() || row.comment.starts_with(OURS);
        Self { comment: (row.admin_comment != comment).then_some((comment, is_ours)), ..self }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn cancels(&self) -> bool {
        self.cancel.is_some()
    }

    /// Makes a row show the change, as the next read will.
    pub fn note_in(self, row: &mut Row) {
        if let Some(parked) = self.parked {
            row.set_parked(parked);
        }
        if let Some((comment, is_plain_too)) = self.comment {
            if is_plain_too {
                row.comment = clipped(&comment).into();
            }
            row.admin_comment = comment;
        }
    }

    pub fn apply(&self, labels: &[String]) -> Result<(), CommandError> {
        if self.holds_dependents {
            labels.iter().try_for_each(|label| dependents::hold(label))?;
        }
        let start = |parked| if parked { PARKED_UNTIL.0 } else { "now" };
        let comment = self.comment.as_ref();
        let settings = [
            self.excluded.as_ref().map(|nodes| format!("ExcNodeList={nodes}")),
            self.parked.map(|parked| format!("StartTime={}", start(parked))),
            comment
                .filter(|(_, is_plain_too)| *is_plain_too)
                .map(|(text, _)| format!("Comment={}", clipped(text))),
            self.site_factor.map(|priority| format!("SiteFactor={priority}")),
            comment.map(|(text, _)| format!("AdminComment={text}")),
        ];
        let settings: Vec<_> = settings.iter().flatten().map(String::as_str).collect();
        let jobs = format!("JobId={}", labels.join(","));
        let updated = match settings.is_empty() {
            true => Ok(()),
            false => run("scontrol", &[&["update", &jobs], &settings[..]].concat()).map(drop),
        };
        let Some(only_pending) = self.cancel else { return updated };
        let options = only_pending.then_some("--state=PENDING").into_iter();
        run("scancel", &options.chain(labels.iter().map(String::as_str)).collect::<Vec<_>>()).map(drop)
    }
}

fn clipped(text: &str) -> &str {
    &text[..text.floor_char_boundary(LONGEST_COMMENT)]
}

pub(super) fn order_nodes(order: &NodeOrder) -> Result<(), CommandError> {
    let named = |nodes| format!("NodeName={}", hostlist::encode(nodes));
    let updated = match order {
        NodeOrder::Drain { nodes, reason } => {
            run("scontrol", &["update", &named(nodes), "State=DRAIN", &format!("Reason={reason}")])
        }
        NodeOrder::Undrain(nodes) => run("scontrol", &["update", &named(nodes), "State=UNDRAIN"]),
    };
    updated.map(drop)
}
