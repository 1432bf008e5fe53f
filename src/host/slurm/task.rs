//! Giving a task its job's variables. `etc/slurm/task-prolog` does the same for a site without the SPANK plugin.

use std::borrow::Cow;

use crate::engine::report::TaskEnvironment;
use crate::lifecycle::NODE_PLACEHOLDER;

/// The job that has directives. The `paths` hook sets both, and `srun --export` always passes on the first.
const JOB: [&str; 2] = ["SLURM_WARREN_JOB", "WARREN_JOB"];
/// Names the run whose variables a process has, so that the steps which inherit them need not ask.
const DELIVERED: &str = "WARREN_DELIVERED";
/// Names the run whose notices have been shown. Every step inherits it.
const NOTIFIED: &str = "SLURM_WARREN_NOTIFIED";
const KINDS: [&str; 5] = ["JOB", "JOBS", "PERSISTENT", "PERSISTENTS", "WORKFLOW"];

/// What must change in one task's environment.
pub(super) struct Task {
    /// The variables that it may have inherited from the job that submitted this one.
    pub stale: Vec<String>,
    /// `None` if its own job has no directives.
    pub job: Option<String>,
    pub recipient: Recipient,
}

impl Task {
    /// From entries of `NAME=value`. `None` if nothing must change.
    pub fn of(environment: &[Cow<str>]) -> Option<Self> {
        let pairs = || environment.iter().filter_map(|entry| entry.split_once('='));
        let get = |wanted: &str| pairs().find(|(name, _)| *name == wanted).map(|(_, value)| value);
        let (marked, id) = (JOB.into_iter().find_map(get)?, get("SLURM_JOB_ID")?);
        let run = format!("{id}.{}", get("SLURM_RESTART_COUNT").unwrap_or("0"));
        let is_stale = |name: &&str| {
            let kind = name.strip_prefix("DW_").and_then(|rest| rest.split('_').next());
            kind.is_some_and(|kind| KINDS.contains(&kind))
                || *name == DELIVERED
                || (marked != id && JOB.contains(name))
        };
        (get(DELIVERED) != Some(&run)).then(|| Self {
            stale: pairs().map(|(name, _)| name).filter(is_stale).map(String::from).collect(),
            job: (marked == id).then(|| id.into()),
            recipient: Recipient::new(get("SLURMD_NODENAME").unwrap_or_default(), Some(run), |name| {
                get(name).map(String::from)
            }),
        })
    }
}

pub struct Recipient {
    pub(super) node: String,
    /// `None` if it is no task.
    run: Option<String>,
    /// Whether it is the one task that shows the job's notices.
    is_first: bool,
}

impl Recipient {
    /// `get` reads its environment.
    pub fn new(node: &str, run: Option<String>, get: impl Fn(&str) -> Option<String>) -> Self {
        let is_first = get("SLURM_PROCID").is_none_or(|rank| rank == "0") && get(NOTIFIED) != run;
        Self { node: node.into(), run, is_first }
    }

    /// Its share of the job's variables and notices.
    pub fn share(&self, TaskEnvironment { mut variables, mut notices }: TaskEnvironment) -> TaskEnvironment {
        if let Some(run) = &self.run {
            let is_alike = !variables.values().any(|value| value.contains(NODE_PLACEHOLDER));
            variables.extend(is_alike.then(|| (DELIVERED.into(), run.clone())));
            variables.extend(notices.first().map(|_| (NOTIFIED.into(), run.clone())));
            notices.retain(|_| self.is_first);
        }
        variables.values_mut().for_each(|value| *value = value.replace(NODE_PLACEHOLDER, &self.node));
        TaskEnvironment { variables, notices }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn task(environment: &str) -> Option<(String, Option<String>)> {
        let entries: Vec<_> = environment.split(' ').map(Cow::from).collect();
        Task::of(&entries).map(|task| (task.stale.join(" "), task.job))
    }

    #[test]
    fn a_task_asks_once_a_run_and_keeps_nothing_of_another_job() {
        assert_eq!(task("SLURM_JOB_ID=7 DW_JOB_mine=/x"), None);
        let given = "SLURM_WARREN_JOB=7 WARREN_DELIVERED=7.0 DW_JOB_a-b=/x DW_JOBBER=1";
        assert_eq!(task(&format!("SLURM_JOB_ID=7 {given}")), None);
        assert_eq!(
            task(&format!("SLURM_JOB_ID=7 SLURM_RESTART_COUNT=1 {given}")),
            Some(("WARREN_DELIVERED DW_JOB_a-b".into(), Some("7".into())))
        );
        assert_eq!(
            task(&format!("SLURM_JOB_ID=8 {given}")),
            Some(("SLURM_WARREN_JOB WARREN_DELIVERED DW_JOB_a-b".into(), None))
        );
    }
}
