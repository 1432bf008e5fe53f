//! `warren task-environment`: a running job's variables, for Slurm's TaskProlog and the node hooks.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use super::client;
use super::output::Format;
use crate::directive::printable;
use crate::engine::Query;
use crate::engine::report::TaskEnvironment;
use crate::lifecycle::NODE_PLACEHOLDER;
use crate::model::Scheduler;
use crate::runtime::Response;

/// How long a task waits out a restart of slurmctld or a bad configuration.
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    job: String,
    #[arg(long)]
    node: String,
    /// For the TaskProlog: names this run of the job, so that its steps need not ask again
    #[arg(long)]
    slurm_run: Option<String>,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let is_prolog = args.slurm_run.is_some();
    print(args).inspect_err(|error| {
        // Slurm discards a TaskProlog's standard error, and puts such a line in the task's output.
        if is_prolog {
            anstream::println!("print warren: {}", printable(&format!("{error:#}")));
        }
    })
}

fn print(args: Args) -> anyhow::Result<ExitCode> {
    let query = Query::Environment { job: args.job };
    let response =
        if args.slurm_run.is_some() { ask_slurm_patiently(&query)? } else { client::respond(&query)? };
    let mut environment: TaskEnvironment = client::read(response)?;
    let variables = &mut environment.variables;
    if !variables.values().any(|value| value.contains(NODE_PLACEHOLDER)) {
        variables.extend(args.slurm_run.map(|run| ("WARREN_DELIVERED".into(), run)));
    }
    variables.values_mut().for_each(|value| *value = value.replace(NODE_PLACEHOLDER, &args.node));
    // Slurm reads a command from each line, and does no quoting.
    let broken = variables.iter().find(|(name, value)| name.contains('\n') || value.contains('\n'));
    anyhow::ensure!(
        args.format.json || broken.is_none(),
        "a variable of this job has a line break, which Slurm cannot pass on"
    );
    args.format.print(&environment, |environment| {
        environment.variables.iter().map(|(name, value)| format!("export {name}={value}\n")).collect()
    })
}

fn ask_slurm_patiently(query: &Query) -> anyhow::Result<Response> {
    let began = Instant::now();
    loop {
        match client::ask_scheduler(Scheduler::Slurm, query) {
            Ok(Response::Unready(_)) | Err(_) if began.elapsed() < TIMEOUT => {
                std::thread::sleep(Duration::from_secs(1))
            }
            response => return response,
        }
    }
}
