//! Tells of a failed copy on DWS in the job's output file. Only root on a node can write there as the job's owner.

use std::time::Duration;

use backon::{BlockingRetryable, ExponentialBuilder};

use super::client::ask_scheduler;
use crate::engine::Query;
use crate::engine::report::OutputLine;
use crate::model::Scheduler;
use crate::sys::{accounts, credentials};
use crate::{node, slice};

const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// About an hour of an outage.
const MOST_FAILURES: usize = 360;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    slurm: bool,
    job: String,
    node: String,
}

impl Args {
    fn ask(&self) -> anyhow::Result<OutputLine> {
        let scheduler = if self.slurm { Scheduler::Slurm } else { Scheduler::Flux };
        ask_scheduler(scheduler, &Query::OutputLine { job: self.job.clone(), node: self.node.clone() })?
            .read()
    }
}

/// For a hook, which must wait neither for the copy nor for the user's file system.
pub fn start(scheduler: Scheduler, job: &str, node: &str) {
    let args = Args { slurm: scheduler == Scheduler::Slurm, job: job.into(), node: node.into() };
    if !matches!(args.ask(), Ok(OutputLine::Nothing)) {
        let command = ["work", "output-line"].into_iter().chain(args.slurm.then_some("--slurm"));
        if let Err(error) = node::start_unit(&Vec::from_iter(command.chain(["--", job, node]))) {
            node::log_line(format_args!("{error:#}; the output of job {job} will not tell of a failed copy"));
        }
    }
}

pub fn write(args: &Args) -> anyhow::Result<()> {
    let backoff = ExponentialBuilder::new().with_max_delay(LONGEST_PAUSE);
    let mut pauses = backon::BackoffBuilder::build(backoff.without_max_times());
    loop {
        match (|| args.ask()).retry(backoff.with_max_times(MOST_FAILURES)).call()? {
            OutputLine::Nothing => return Ok(()),
            OutputLine::Pending => std::thread::sleep(pauses.next().unwrap_or_default()),
            OutputLine::Due { owner, output, failure } => {
                credentials::assume(owner.or_in(accounts::account(owner.uid)?.1))?;
                slice::tell(&output, failure);
                return Ok(());
            }
        }
    }
}
