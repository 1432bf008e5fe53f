//! A Slurm node's part. Slurm starts the node's Prolog only once `pre_run` has seen the mounts, and
//! its Epilog as the stage-out begins, so a timer heals and the Prolog only confirms.

use super::program::{run, try_run};
use super::{log_line, mounts};
use crate::lifecycle::Variables;
use crate::model::hostlist;

/// What Warren's job_submit plugin puts in the BurstBuffer field of a job with storage.
const MARKER: &str = "#WARREN";

pub struct Node {
    pub name: String,
}

impl Node {
    /// Slurm tells its hooks the node's name. The timer has to ask.
    pub fn this() -> anyhow::Result<Self> {
        let names = std::env::var("SLURMD_NODENAME").or_else(|_| run("scontrol", &["show", "aliases"]))?;
        match Vec::from_iter(names.split_whitespace())[..] {
            [name] => Ok(Self { name: name.into() }),
            _ => anyhow::bail!("cannot tell which Slurm node this is; set SLURMD_NODENAME"),
        }
    }

    /// Slurm drains a node whose Prolog fails, so only a mount that is known to be absent fails this.
    pub fn prolog(&self, job: &str) -> anyhow::Result<()> {
        let promised = holds_storage(job).and_then(|holds| holds.then(|| self.variables(job)).transpose());
        let promised =
            promised.inspect_err(|error| log_line(format_args!("{error:#}; job {job} goes unchecked")));
        let Ok(Some(variables)) = promised else { return Ok(()) };
        match mounts::confirm(&variables, &self.name) {
            // The mounts of a job cancelled just now may be gone already, through no fault of the node.
            Err(absent) if holds_storage(job).unwrap_or(true) => {
                self.tell_job(job, &absent);
                self.drain(&absent);
                Err(absent)
            }
            _ => Ok(()),
        }
    }

    /// Whether it may be the first node of the job whose Epilog this is.
    pub fn may_be_first(&self) -> bool {
        let nodes = std::env::var("SLURM_JOB_NODELIST").ok().and_then(|nodes| hostlist::expand(&nodes).ok());
        nodes.unwrap_or_default().first().is_none_or(|first| *first == self.name)
    }

    fn variables(&self, job: &str) -> anyhow::Result<Variables> {
        #[derive(serde::Deserialize)]
        struct Environment {
            variables: Variables,
        }
        let warren = std::env::current_exe()?.display().to_string();
        let answer = run(&warren, &["task-environment", "--job", job, "--node", &self.name, "--json"])?;
        Ok(serde_json::from_str::<Environment>(&answer)?.variables)
    }

    /// Drains the node, and tells the jobs that have storage on it why.
    pub fn fence(&self, fault: &anyhow::Error) {
        match jobs_with_storage(&format!("--nodelist={}", self.name)) {
            Ok(jobs) => jobs.iter().for_each(|job| self.tell_job(job, fault)),
            Err(error) => log_line(format_args!("{error:#}")),
        }
        self.drain(fault);
    }

    fn tell_job(&self, job: &str, fault: &anyhow::Error) {
        let comment = format!("AdminComment=warren: {}: {fault:#}", self.name);
        try_run("scontrol", &["update", &format!("JobId={job}"), &comment]);
    }

    /// An earlier reason stands.
    fn drain(&self, fault: &anyhow::Error) {
        let states =
            run("sinfo", &["--noheader", "--local", "--format=%T", &format!("--nodes={}", self.name)]);
        if !states.is_ok_and(|states| states.starts_with("drain")) {
            let (node, reason) = (format!("NodeName={}", self.name), format!("Reason=warren: {fault:#}"));
            try_run("scontrol", &["update", &node, "State=DRAIN", &reason]);
        }
    }
}

fn holds_storage(job: &str) -> anyhow::Result<bool> {
    // The last task of an array has the array's own id, which lists the others too.
    Ok(jobs_with_storage(&format!("--jobs={job}"))?.iter().any(|id| id == job))
}

/// The ids of the jobs that match `filter`, have storage, and hold their nodes.
fn jobs_with_storage(filter: &str) -> anyhow::Result<Vec<String>> {
    let format = "--Format=JobID:|,BurstBuffer:";
    let listing =
        run("squeue", &["--noheader", "--all", "--local", "--states=CONFIGURING,RUNNING", format, filter])?;
    let jobs = listing.lines().filter_map(|line| line.split_once('|'));
    Ok(jobs.filter(|(_, buffer)| buffer.contains(MARKER)).map(|(id, _)| id.trim().to_owned()).collect())
}
