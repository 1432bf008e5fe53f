//! Slurm's queue, as `squeue` shows it.

use std::collections::{BTreeSet, HashMap};

use super::command::table;
use super::enforce::{PARKED_UNTIL, shows_unstarted};
use super::marker::Marker;
use super::nodes::Wanted;
use crate::engine::{Submission, reachable};
use crate::lifecycle::{Ending, Stage};
use crate::model::{JobId, NodeName, hostlist};
use crate::placement::{Readiness, Seniority};

/// One job. The tasks of an array that Slurm has yet to split off share one, under the array's id.
#[derive(Clone, Debug, Default)]
pub(super) struct Row {
    pub id: u64,
    array: u64,
    /// A number, a range of tasks not yet split off, or empty.
    task: String,
    uid: u32,
    gid: u32,
    state: String,
    reason: String,
    priority: String,
    submitted: u64,
    /// When it may start, in seconds.
    pub begins: u64,
    dependency: String,
    pub wanted: Wanted,
    nodes: String,
    exit_code: String,
    staging: String,
    pub admin_comment: String,
    pub comment: String,
    /// `None` for a job without directives.
    pub marker: Option<Marker>,
}

const FIELDS: [&str; 25] = [
    "JobID",
    "ArrayJobID",
    "ArrayTaskID",
    "UserID",
    "GroupID",
    "State",
    "Reason",
    "PriorityLong",
    "SubmitTime",
    "EligibleTime",
    "Dependency",
    "NumNodes",
    "MaxNodes",
    "ReqNodes",
    "Partition",
    "Reservation",
    "Feature",
    "MinCpus",
    "OverSubscribe",
    "NodeList",
    "exit_code",
    "BurstBufferState",
    "admin_comment",
    "Comment",
    "BurstBuffer",
];

/// One job, or all that Slurm remembers.
pub(super) fn read(only: Option<JobId>) -> Result<Vec<Row>, String> {
    let jobs = only.map(|job| format!("--jobs={job}"));
    let options: Vec<_> = ["--states=all"].into_iter().chain(jobs.as_deref()).collect();
    match table("squeue", &options, FIELDS) {
        Err(error) if only.is_some() && error.contains("Invalid job id") => Ok(Vec::new()),
        rows => Ok(rows?
            .into_iter()
            .map(Row::from)
            .filter(|row| only.is_none_or(|job| job.0 == row.id))
            .collect()),
    }
}

impl From<[String; FIELDS.len()]> for Row {
    #[rustfmt::skip]
    fn from([
        id, array, task, uid, gid, state, reason, priority, submitted, begins, dependency, least, most, required,
        partitions, reservations, features, cpus, sharing, nodes, exit_code, staging, admin_comment, comment, burst_buffer,
    ]: [String; FIELDS.len()]) -> Self {
        let marker = Marker::find(&burst_buffer);
        let count = |text: &str| text.split('-').next()?.parse().ok().filter(|count| *count > 0);
        let wanted = Wanted {
            least: count(&least),
            most: count(&most),
            excluded: marker.as_ref().map(|marker| marker.excluded.clone()).unwrap_or_default(),
            cpus: count(&cpus).unwrap_or(1),
            exclusive: sharing == "NO",
            required, partitions, reservations, features,
        };
        let [id, array, submitted, begins] = [id, array, submitted, begins].map(|text| text.parse().unwrap_or(0));
        let [uid, gid] = [uid, gid].map(|text| text.parse().unwrap_or(u32::MAX));
        Self {
            id, array, task, uid, gid, state, reason, priority, submitted, begins, dependency, wanted, nodes, exit_code,
            staging, admin_comment, comment, marker,
        }
    }
}

impl Row {
    pub fn job(&self) -> JobId {
        JobId(self.id)
    }

    fn task_number(&self) -> Option<u64> {
        self.task.parse().ok()
    }

    /// Whether it stands for several tasks, which would all inherit any change to it.
    pub fn is_unsplit(&self) -> bool {
        !self.task.is_empty() && self.task_number().is_none()
    }

    /// What commands call it. An array's last task has the array's id, and that id means every task.
    pub fn label(&self) -> String {
        self.task_number().map_or_else(|| self.id.to_string(), |task| format!("{}_{task}", self.array))
    }

    pub fn is_pending(&self) -> bool {
        ["PENDING", "REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD", "REQUEUED"]
            .contains(&self.state.as_str())
    }

    pub fn is_parked(&self) -> bool {
        self.begins == PARKED_UNTIL.1
    }

    /// Whether Slurm could start it without calling `setup` first.
    pub fn is_staged_in(&self) -> bool {
        self.staging == "staged-in"
    }

    /// `None` while its tasks are being ended. `now` is in seconds.
    pub fn stage(&self, now: u64) -> Option<Stage> {
        let ending = match self.state.as_str() {
            "COMPLETING" => return None,
            _ if self.is_pending() => return Some(Stage::Queued(self.readiness(now))),
            "RUNNING" | "CONFIGURING" | "SUSPENDED" | "STOPPED" | "RESIZING" | "SIGNALING" => {
                let nodes = hostlist::expand(&self.nodes).unwrap_or_default();
                return Some(Stage::Granted(nodes.into_iter().map(NodeName::from).collect()));
            }
            _ if shows_unstarted(&self.admin_comment) => Ending::Unstarted,
            // A cancelled script can exit 0, so only the state will do, and this flag hides it.
            "STAGE_OUT" => Ending::Undisclosed,
            "COMPLETED" if ["0", "0:0"].contains(&self.exit_code.as_str()) => Ending::Succeeded,
            _ => Ending::Otherwise,
        };
        Some(Stage::Ended(ending))
    }

    fn readiness(&self, now: u64) -> Readiness {
        // Slurm also gives priority 0 to a job that its nodes cannot hold, until they are changed.
        if self.priority == "0" && self.reason != "BadConstraints" {
            Readiness::Held
        } else if !self.dependency.is_empty()
            || (self.begins > now && !self.is_parked())
            || self.is_unsplit()
            || self.reason == "JobArrayTaskLimit"
        {
            Readiness::Dependent
        } else {
            Readiness::Eligible
        }
    }

    /// The ids in `afterok:12(unfulfilled),afterany:13_*(unfulfilled)`.
    fn parents(&self) -> impl Iterator<Item = JobId> {
        let leading_number = |text: &str| text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
        self.dependency.split(':').skip(1).filter_map(leading_number).map(JobId)
    }

    pub fn submission(&self, upstream: BTreeSet<JobId>) -> Option<Submission> {
        let array = if self.task.is_empty() { self.id } else { self.array };
        Some(Submission {
            id: self.job(),
            label: self.label(),
            seniority: Seniority([self.submitted * 1000, array, self.task_number().unwrap_or(u64::MAX)]),
            uid: self.uid,
            gid: Some(self.gid),
            source: self.marker.as_ref()?.source.clone(),
            request: self.wanted.request(),
            upstream,
            tolerance: 0,
        })
    }
}

/// For each job, those of `destroyers` that it depends on through any chain of other jobs.
pub(super) fn upstreams(
    rows: &[Row],
    destroyers: impl Iterator<Item = JobId>,
) -> HashMap<JobId, BTreeSet<JobId>> {
    let mut children: HashMap<JobId, Vec<JobId>> = HashMap::new();
    for row in rows {
        // Depending on an array is depending on its tasks.
        children
            .entry(row.job())
            .or_default()
            .extend((row.array != 0 && row.array != row.id).then_some(JobId(row.array)));
        row.parents().for_each(|parent| children.entry(parent).or_default().push(row.job()));
    }
    let mut upstreams: HashMap<_, BTreeSet<_>> = HashMap::new();
    for destroyer in destroyers {
        for job in reachable(destroyer, |job| children.get(&job).cloned().unwrap_or_default()) {
            upstreams.entry(job).or_default().insert(destroyer);
        }
    }
    upstreams
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(state: &str) -> Row {
        Row { id: 7, state: state.into(), priority: "100".into(), exit_code: "0".into(), ..Row::default() }
    }

    #[test]
    fn only_a_completed_job_has_succeeded() {
        let ending = |state| row(state).stage(0);
        assert_eq!(ending("COMPLETED"), Some(Stage::Ended(Ending::Succeeded)));
        assert_eq!(ending("CANCELLED"), Some(Stage::Ended(Ending::Otherwise)));
        assert_eq!(ending("STAGE_OUT"), Some(Stage::Ended(Ending::Undisclosed)));
        assert_eq!(ending("COMPLETING"), None);
    }

    #[test]
    fn warrens_own_start_time_is_not_the_owners() {
        let readiness = |begins| Row { begins, ..row("PENDING") }.readiness(100);
        assert_eq!(
            [50, 200, PARKED_UNTIL.1].map(readiness),
            [Readiness::Eligible, Readiness::Dependent, Readiness::Eligible]
        );
    }

    #[test]
    fn dependencies_are_followed_through_other_jobs() {
        let after = |id, dependency: &str| Row { id, dependency: dependency.into(), ..row("PENDING") };
        let rows = [
            after(1, ""),
            after(2, "afterok:1(unfulfilled)"),
            after(3, "after:9+5(unfulfilled),afterany:2_*(unfulfilled)"),
        ];
        assert_eq!(upstreams(&rows, [JobId(1)].into_iter())[&JobId(3)], BTreeSet::from([JobId(1)]));
    }
}
