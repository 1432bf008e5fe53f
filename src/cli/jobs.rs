//! `warren jobs`

use std::collections::HashMap;
use std::process::ExitCode;

use super::client;
use super::output::{Format, seconds, table, user_name};
use crate::engine::Query;
use crate::engine::report::JobSummary;

/// Of a larger group, only the first few are shown.
const MOST_ALIKE: usize = 10;
const SHOWN: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// Also list the jobs that finished most recently
    #[arg(short, long)]
    all: bool,
    /// Give every job a line, even where many are alike
    #[arg(long)]
    each: bool,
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
        let mut groups = HashMap::<u64, (usize, usize)>::new();
        jobs.iter().for_each(|job| groups.entry(job.group).or_default().0 += 1);
        let rows = jobs.iter().filter_map(|job| {
            let (size, seen) = groups.get_mut(&job.group)?;
            *seen += 1;
            // An earlier release puts every job in group 0.
            match *seen {
                _ if args.each || job.group == 0 || *size <= MOST_ALIKE || *seen <= SHOWN => Some(row(job)),
                seen if seen == SHOWN + 1 => {
                    let more = format!("+{} more", *size - SHOWN);
                    Some([
                        more,
                        user_name(job.uid),
                        job.state.clone(),
                        String::new(),
                        "likewise; --each lists them".into(),
                    ])
                }
                _ => None,
            }
        });
        table(["JOB", "USER", "STATE", "FOR", "REASON"], rows)
    })
}
