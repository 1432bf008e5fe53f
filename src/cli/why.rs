//! `warren why`

use std::env;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use super::client;
use super::output::{BAD, Format, GOOD, PENDING, field, seconds, user_name, yes_or_no};
use crate::directive::printable;
use crate::engine::Query;
use crate::engine::report::{FinishedCopy, JobDetail};
use crate::lifecycle::{Progress, State, Usage};
use crate::model::{Bytes, Scheduler, counted};

const REFRESH: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// The job, as its scheduler shows it [default: the job that this runs in]
    #[arg(value_name = "JOBID", required = enclosing_job().is_none())]
    job: Option<String>,
    /// Follow the job until it has finished, and exit 1 if it is then Failed or Kept
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let job = args.job.or_else(enclosing_job).unwrap_or_default();
    let job = if args.watch { follow(&job, false, || false)? } else { client::ask(&Query::Why { job })? };
    args.format.print(&job, describe)?;
    Ok(yes_or_no(!args.watch || job.error.is_none()))
}

/// Inside `flux batch` or `flux alloc`, Flux's own variables can name a job of the inner instance.
fn enclosing_job() -> Option<String> {
    let by_workflow = env::var("DW_WORKFLOW_NAME").ok().and_then(|name| Scheduler::job_of(&name));
    let by_scheduler = || {
        ["FLUX_JOB_ID", "FLUX_ENCLOSING_ID", "SLURM_JOB_ID"].into_iter().find_map(|name| env::var(name).ok())
    };
    by_workflow.map(|id| id.to_string()).or_else(by_scheduler)
}

/// Shows a bar on a terminal, and otherwise a line for each change, or if `is_quiet` only for a long wait.
pub fn follow(job: &str, is_quiet: bool, should_stop: impl Fn() -> bool) -> anyhow::Result<JobDetail> {
    let (query, began) = (&Query::Why { job: job.into() }, Instant::now());
    let style = ProgressStyle::with_template("{spinner} [{bar:21}] {wide_msg}")?.progress_chars("#>.");
    let bar = ProgressBar::new(State::ALL.len() as u64 * 100).with_style(style);
    bar.enable_steady_tick(REFRESH / 5);
    let mut last_said = String::new();
    loop {
        let job: JobDetail = client::ask(query)?;
        if job.at_rest || should_stop() {
            bar.finish_and_clear();
            return Ok(job);
        }
        let doing = printable(&format!("{}: {}", job.summary.state, job.summary.reason));
        if bar.is_hidden() && doing != last_said && (!is_quiet || job.summary.seconds_in_state > 3.0) {
            anstream::eprintln!("{doing}");
            last_said.clone_from(&doing);
        }
        let within_state = job.progress.and_then(|progress| progress.percent).unwrap_or(0);
        bar.set_position(job.timings.len() as u64 * 100 + u64::from(within_state));
        bar.set_message(
            job.progress.map_or_else(|| doing.clone(), |progress| format!("{doing}: {}", copied(progress))),
        );
        std::thread::sleep((began.elapsed() / 4).clamp(REFRESH / 20, REFRESH));
    }
}

fn copied(Progress { bytes, files, percent, .. }: Progress) -> String {
    let share = percent.map(|percent| format!("{percent}%, ")).unwrap_or_default();
    format!("{share}{} in {}", Bytes(bytes), counted(files, "file"))
}

fn space(Usage { name, used_bytes, size_bytes, slices }: &Usage) -> String {
    let which = if *slices > 1 { format!(", on the fullest of {slices} slices") } else { String::new() };
    format!("{name} held {used_bytes} of {size_bytes} at the end{which}")
}

fn speed(copy: &FinishedCopy) -> String {
    let direction = if copy.state == State::DataIn { "in" } else { "out" };
    let (files, rate) =
        (counted(copy.files, "file"), Bytes((copy.bytes.0 as f64 / copy.seconds.max(0.001)) as u64));
    format!("{direction}: {} in {files} took {}, at {rate}/s", copy.bytes, seconds(copy.seconds))
}

fn describe(job: &JobDetail) -> String {
    let summary = &job.summary;
    let (style, time) = (
        match summary.state.as_str() {
            _ if job.error.is_some() => BAD,
            "Running" | "Done" => GOOD,
            _ => PENDING,
        },
        seconds(summary.seconds_in_state),
    );
    let time = if ["Done", "Failed"].contains(&summary.state.as_str()) {
        format!("{time} ago")
    } else {
        format!("for {time}")
    };
    let timings: Vec<_> =
        job.timings.iter().map(|timing| format!("{} {}", timing.state, seconds(timing.seconds))).collect();
    let heading = match job.workflow.as_str() {
        "" => format!("job {}: {style}{}{style:#}\n", printable(&summary.id), summary.state),
        _ => format!(
            "job {} ({}): {style}{}{style:#} {time}\n",
            summary.id,
            user_name(summary.uid),
            summary.state
        ),
    };
    [
        heading,
        field("status", Some(&summary.reason).filter(|reason| job.error.as_ref() != Some(reason))),
        field("error", &job.error),
        field("what to do", &job.advice),
        field("copied", job.progress.map(copied)),
        field("deadline", &job.deadline),
        field("nodes", [&job.nodes]),
        field("directives", &job.directives),
        field(
            "tasks",
            job.tasks.iter().map(|group| format!("{} {}: {:.200}", group.count, group.state, group.jobs)),
        ),
        field("space", job.usage.iter().map(space)),
        field("copies", job.copies.iter().map(speed)),
        field("times", [timings.join(", ")]),
        field("note", job.notes.iter().filter(|note| **note != summary.reason)),
    ]
    .concat()
}
