//! Bringing a Slurm job into line with its decision.
//!
//! A job is kept to its nodes by excluding every other. It is parked by a start time that never comes, which needs
//! no hook slot and leaves holds to people. Its AdminComment shows people the reason. Nothing about the job's storage is ever concluded from it.

use super::command::{CommandError, run};
use super::dependents;
use super::queue::{PARKED_UNTIL, Row};
use crate::directive::printable;
use crate::engine::NodeOrder;
use crate::lifecycle::{Decision, Desired, Stage};
use crate::model::{Cluster, JobId, NodeSet, hostlist};
use crate::placement::Readiness;

const OURS: &str = "warren: ";
const WAITING: &str = "warren: waiting";
const MAY_RUN: &str = "warren: may run";
const REQUEUED: &str = "waiting to be requeued";
const LONGEST_COMMENT: usize = 1000;

/// For `job_submit`, which sees a job's comment but not its start time.
pub(super) fn shows_waiting(comment: &str) -> bool {
    comment.starts_with(WAITING)
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Change {
    /// Changes are made in this type's order, so one that lets a job go follows any that takes another's turn.
    lets_go: bool,
    parked: Option<bool>,
    excluded: Option<String>,
    /// The nodes that the old list names and that are no longer in any partition.
    pub departed: Vec<String>,
    /// The AdminComment, and whether it is the plain comment too.
    comment: Option<(String, bool)>,
    /// `true` spares the tasks of an array that have started.
    cancel: Option<bool>,
    /// Whether `srun` or `salloc` is to show the new comment on its terminal.
    notifies: bool,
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
                    // Only Slurm keeps it waiting now. Why it was requeued is still worth showing.
                    let is_over = shows_waiting(&row.admin_comment) && !row.admin_comment.contains(REQUEUED);
                    let comment = if is_over { String::new() } else { row.admin_comment.clone() };
                    return Self::default().with_exact_comment(row, comment).with_nodes(row, cluster, None);
                }
                let awaited = match stage {
                    Stage::Queued(Readiness::Held) => "waiting to be released",
                    Stage::Queued(Readiness::Dependent) => "waiting for a dependency or its start time",
                    _ => "waiting for its turn",
                };
                let change = saying(waiting.as_deref().unwrap_or(awaited));
                match row.begins_later() {
                    // A start time of the owner's is not ours to lose, so the job may start before it is parked.
                    true if could_start => change,
                    true => change.with_nodes(row, cluster, None),
                    false => Self { parked: (!row.is_parked()).then_some(true), ..change }
                        .with_nodes(row, cluster, None),
                }
            }
            (Stage::Queued(_) | Stage::Granted(_), Some(failure), _) => Self {
                cancel: Some(row.is_unsplit()),
                notifies: !row.is_batch,
                ..saying(&format!("failed: {failure}"))
            },
            (Stage::Queued(_), None, Desired::Schedule(nodes)) => {
                let place = nodes
                    .as_ref()
                    .map_or("anywhere".into(), |nodes| format!("on {}", cluster.hostlist(nodes)));
                let change = Self::default().with_exact_comment(row, format!("{MAY_RUN} {place}"));
                let change = Self { parked: row.is_parked().then_some(false), ..change };
                Self { lets_go: !change.is_empty(), ..change }.with_nodes(row, cluster, nodes.as_ref())
            }
            (Stage::Granted(_), None, Desired::Occupy | Desired::Run(_)) if waiting.is_some() => {
                saying(&waiting.unwrap_or_default())
            }
            // The new comment also has its node list written again once it is back in the queue.
            (Stage::Granted(_), None, Desired::Misplaced(reason)) => saying(&format!("{REQUEUED}: {reason}")),
            (Stage::Granted(_), None, Desired::Run(_)) if shows_waiting(&row.admin_comment) => {
                Self::default().with_exact_comment(row, String::new())
            }
            _ => Self::default(),
        }
    }

    pub fn without_cancelling(self) -> Self {
        Self { cancel: None, ..self }
    }

    pub fn with_age_priority(self, priority: impl FnOnce() -> Option<u32>) -> Self {
        Self { site_factor: (self.parked == Some(false)).then(priority).flatten(), ..self }
    }

    /// The list names only nodes that are in a partition, so that any other can be removed from Slurm.
    fn with_nodes(self, row: &Row, cluster: &Cluster, allowed: Option<&NodeSet>) -> Self {
        let own = &row.wanted.excluded;
        // Only Slurm can expand such as `feature{big}`.
        let is_function = |hosts: &str| hosts.contains('{');
        let others = allowed.map(|nodes| &cluster.all() - nodes).unwrap_or_default();
        let (excluded, old) = (&others | &cluster.named(own), row.excluded.as_ref().unwrap_or(own));
        let list = cluster.hostlist(&excluded);
        let list = if is_function(own) { format!("{own},{list}").trim_end_matches(',').into() } else { list };
        let mut departed = if list == *old { Vec::new() } else { hostlist::expand(old).unwrap_or_default() };
        departed.retain(|name| cluster.position(name).is_none() && !is_function(name));
        // An administrator may have changed the list, so it is written whenever the job is let go.
        let is_current =
            !self.lets_go && departed.is_empty() && (list == *old || cluster.named(old) == excluded);
        if is_current { self } else { Self { excluded: Some(list), departed, ..self } }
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
        row.excluded = self.excluded.or(row.excluded.take());
        if let Some(parked) = self.parked {
            row.set_parked(parked);
        }
        if let Some((comment, is_plain_too)) = self.comment {
            if is_plain_too {
                row.comment = plain(&comment).into();
            }
            row.admin_comment = comment;
        }
    }

    pub fn apply(&self, jobs: &[(JobId, String)], release: (u32, u32)) -> Result<(), CommandError> {
        if self.holds_dependents {
            jobs.iter().try_for_each(|(id, label)| dependents::hold(*id, label))?;
        }
        // From 23.02, Slurm refuses to change a job whose list names a node that it has no more, and in refusing
        // stops keeping to the list. 24.11 and 25.05 heed only the last name, so a change is worth trying there.
        if !self.departed.is_empty() && release >= (23, 2) && !((24, 11)..(25, 11)).contains(&release) {
            run("scontrol", &["--future", "show", "node", &hostlist::encode(&self.departed)])?;
        }
        let labels = Vec::from_iter(jobs.iter().map(|(_, label)| label.as_str()));
        let start = |parked| if parked { PARKED_UNTIL } else { "now" };
        let comment = self.comment.as_ref();
        let settings = [
            self.excluded.as_ref().map(|nodes| format!("ExcNodeList={nodes}")),
            self.parked.map(|parked| format!("StartTime={}", start(parked))),
            comment
                .filter(|(_, is_plain_too)| *is_plain_too)
                .map(|(text, _)| format!("Comment={}", plain(text))),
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
        if let Some((text, _)) = comment.filter(|_| self.notifies) {
            // The job is cancelled whether or not anyone is listening.
            labels.iter().for_each(|label| drop(run("scontrol", &["notify", label, text])));
        }
        let options = only_pending.then_some("--state=PENDING").into_iter();
        run("scancel", &options.chain(labels).collect::<Vec<_>>()).map(drop)
    }
}

/// Slurm lets nobody change a job that has ended, so what would then be out of date is left to the AdminComment.
fn plain(comment: &str) -> &str {
    if comment.starts_with(MAY_RUN) { "" } else { clipped(comment) }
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
