//! `warren jobs`

use std::process::ExitCode;

use super::client;
use super::output::{Format, seconds, table, user_name};
use crate::engine::Query;
use crate::engine::report::JobSummary;

#[derive(clap::Args)]
pub struct Args {
    /// Also list the jobs that finished most recently
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.format.print(&client::ask(&Query::Jobs { finished: args.all })?, |jobs: &Vec<JobSummary>| {
        let row = |job: &JobSummary| {
            [
                job.id.clone(),
                user_name(job.uid),
                job.state.clone(),
                seconds(job.seconds_in_state),
                job.reason.clone(),
            ]
        };
        table(["JOB", "USER", "STATE", "FOR", "REASON"], jobs.iter().map(row))
    })
}
