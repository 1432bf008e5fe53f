//! `warren task-environment`: a running job's variables, for Slurm's TaskProlog and the node hooks.

use std::process::ExitCode;

use super::client;
use super::output::Format;
use crate::directive::printable;
use crate::engine::Query;
use crate::host::slurm;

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
        if is_prolog {
            tell_task(&format!("{error:#}"));
        }
    })
}

/// Slurm discards a TaskProlog's standard error, and puts such a line in the task's output.
fn tell_task(message: &str) {
    anstream::println!("print warren: {}", printable(message));
}

fn print(args: Args) -> anyhow::Result<ExitCode> {
    let query = Query::Environment { job: args.job };
    let response =
        if args.slurm_run.is_some() { slurm::ask_patiently(&query)? } else { client::respond(&query)? };
    let is_prolog = args.slurm_run.is_some();
    let recipient = slurm::Recipient::new(&args.node, args.slurm_run, |name| std::env::var(name).ok());
    let environment = recipient.share(response.read()?);
    environment.notices.iter().filter(|_| is_prolog).for_each(|notice| tell_task(notice));
    // Slurm reads a command from each line, and does no quoting.
    let broken =
        environment.variables.iter().find(|(name, value)| name.contains('\n') || value.contains('\n'));
    anyhow::ensure!(
        args.format.json || broken.is_none(),
        "a variable of this job has a line break, which Slurm cannot pass on"
    );
    args.format.print(&environment, |environment| {
        environment.variables.iter().map(|(name, value)| format!("export {name}={value}\n")).collect()
    })
}
