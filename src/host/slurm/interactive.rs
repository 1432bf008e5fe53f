//! What `srun` and `salloc` tell the person who runs them, where Slurm itself would say nothing.

use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, thread};

use super::client;
use crate::directive::{Directive, printable};
use crate::engine::Query;
use crate::engine::report::{JobDetail, JobSummary};
use crate::host::launch::UnreadScript;
use crate::lifecycle::State;
use crate::model::Scheduler;

/// A copy-out that takes no longer than this is not mentioned.
const UNREMARKED: Duration = Duration::from_secs(5);
/// A job that still runs after this long has not been ended by its command.
const LONGEST_ENDING: Duration = Duration::from_secs(90);
const MOST_MENTIONED: usize = 5;

#[derive(Debug, derive_more::Display)]
pub enum Remark {
    #[display(
        "Slurm ignores --bb for a step, and job {_0} has no storage; give the directives to the salloc or sbatch \
         that makes the job"
    )]
    NoStorage(String),
    #[display("Slurm ignores --bb for a step, so this one has only the storage that job {_0} asked for")]
    JobsStorage(String),
    Script(UnreadScript),
    #[display(
        "waiting for the copy-out of job {_0}; after Ctrl-C it goes on, and `warren why {_0}` shows it"
    )]
    CopyingOut(String),
    #[display(
        "job {_0} has ended, but its results have not been copied out yet; `warren why --watch {_0}` follows that"
    )]
    Uncopied(String),
    #[display("Warren does not answer; later, `warren why {_0}` will say what became of the job's storage")]
    NoAnswer(String),
}

/// One run of `srun`, `salloc` or `sbatch`, before it has asked for anything.
pub(super) struct Invocation {
    pub options: Vec<String>,
    pub command: Vec<String>,
    /// The job that it runs in.
    pub enclosing: Option<String>,
    /// Whether that job has directives.
    pub has_storage: bool,
}

impl Invocation {
    pub fn new(options: Vec<String>, command: Vec<String>) -> Self {
        let enclosing = env::var("SLURM_JOB_ID").ok();
        let has_storage = enclosing.is_some() && env::var("SLURM_WARREN_JOB").ok() == enclosing;
        Self { options, command, enclosing, has_storage }
    }

    fn has_option(&self, names: &[&str]) -> bool {
        self.options.iter().any(|word| word.split('=').next().is_some_and(|name| names.contains(&name)))
    }

    fn gives_directives(&self) -> bool {
        self.has_option(&["--bb", "--bbf"])
    }

    /// For `srun`.
    pub fn remark(&self) -> Option<Remark> {
        match (self.gives_directives(), self.enclosing.clone(), self.has_storage) {
            (true, Some(job), false) => Some(Remark::NoStorage(job)),
            (true, Some(job), true) => Some(Remark::JobsStorage(job)),
            (false, _, false) => {
                UnreadScript::in_command(&self.command, Path::new("."), Scheduler::Slurm).map(Remark::Script)
            }
            _ => None,
        }
    }

    pub fn is_sbatch_wait(&self) -> bool {
        let is_sbatch = self.options.first().is_some_and(|program| program.ends_with("sbatch"));
        is_sbatch && (self.has_option(&["--wait", "-W"]) || env::var_os("SBATCH_WAIT").is_some())
    }

    /// As it exits: the job with directives that it has made and ended.
    pub fn ended_job(&self) -> Option<String> {
        let own = env::var("SLURM_JOB_ID").ok().filter(|job| Some(job) != self.enclosing.as_ref());
        own.filter(|_| self.gives_directives() && !self.has_option(&["--no-shell"]))
    }
}

pub(super) fn say(text: impl ToString) {
    let _ = writeln!(io::stderr(), "warren: {}", printable(&text.to_string()));
}

/// `sbatch --wait` returns before its job's copy-out, and tells no plugin which job that is. So this speaks of
/// each of the user's jobs that has just ended.
pub(super) fn mention_uncopied() -> anyhow::Result<()> {
    let jobs: Vec<JobSummary> = client::ask(&Query::Jobs { finished: false })?.read()?;
    let has_just_ended = |job: &JobSummary| {
        let is_recent = job.seconds_in_state < LONGEST_ENDING.as_secs_f64();
        job.uid == rustix::process::getuid().as_raw()
            && is_recent
            && ["PostRun", "DataOut", "Kept"].contains(&&*job.state)
    };
    for job in jobs.into_iter().filter(has_just_ended).take(MOST_MENTIONED) {
        let detail: JobDetail = client::ask(&Query::Why { job: job.id.clone() })?.read()?;
        if copies_out(&detail) {
            say(Remark::Uncopied(job.id));
        }
    }
    Ok(())
}

fn copies_out(job: &JobDetail) -> bool {
    job.directives.iter().any(|text| text.parse::<Directive>().is_ok_and(|it| it.copies_out()))
}

/// Slurm has no way to reach a terminal once its job has ended, so the command stays to see how the copy-out goes.
pub(super) fn await_copy_out(job: &str) {
    let (began, mut has_spoken) = (Instant::now(), false);
    let ask = || -> anyhow::Result<JobDetail> { client::ask(&Query::Why { job: job.into() })?.read() };
    loop {
        // In an outage, the answer knows nothing of the job.
        let Some(detail) = ask().ok().filter(|detail| !detail.workflow.is_empty()) else {
            return say(Remark::NoAnswer(job.into()));
        };
        let has_finished =
            |state: State| detail.timings.iter().any(|timing| timing.state == state.to_string());
        let is_owed = copies_out(&detail) && has_finished(State::PreRun) && !has_finished(State::DataOut);
        if !is_owed || (detail.summary.state == "Running" && began.elapsed() > LONGEST_ENDING) {
            return;
        }
        if detail.at_rest {
            return say(format!("job {job}: {}", detail.error.unwrap_or(detail.summary.reason)));
        }
        if !has_spoken && began.elapsed() > UNREMARKED {
            say(Remark::CopyingOut(job.into()));
            has_spoken = true;
        }
        thread::sleep((began.elapsed() / 4).clamp(Duration::from_millis(100), Duration::from_secs(2)));
    }
}
