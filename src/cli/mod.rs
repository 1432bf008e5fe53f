//! The `warren` command: one file a subcommand.

mod admin;
mod agent;
mod check;
mod client;
mod copy_paths;
mod coral2;
mod doctor;
mod flux_warnings;
mod generate;
mod jobs;
mod metrics;
mod node;
mod output;
mod output_line;
mod plan;
mod pools;
mod sandbox;
mod script;
mod serve;
mod task_environment;
mod visit;
mod volume;
mod volumes;
mod why;
mod work;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

#[cfg(feature = "internals")]
pub use copy_paths::Finding;

use crate::directive::printable;

/// Storage for Flux and Slurm jobs, from their #DW lines.
#[derive(Parser)]
#[command(name = "warren", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Check the #DW directives of a script, offline
    Check(check::Args),
    /// Say whether a job would run, wait or be refused, and on which nodes
    Plan(plan::Args),
    /// Say what a job is doing or waiting for, or what became of it
    Why(why::Args),
    /// List the jobs that have #DW directives
    Jobs(jobs::Args),
    /// List the volumes
    Volumes(output::Format),
    /// Look into a volume, copy to or from it, share it, grow it or extend its life
    Volume(volume::Args),
    /// List the nodes' disks and the CSI pools, or the rabbits, with their health and space
    #[command(visible_alias = "rabbits")]
    Pools(output::Format),
    /// Retry or abandon a job's copy-out
    #[command(subcommand)]
    CopyOut(admin::CopyOut),
    /// Keep new jobs with directives off a rabbit, or off a node's disk
    Disable(admin::Disable),
    /// Open a disabled rabbit or disk again
    Enable(admin::Enable),
    /// Give up the slices of a node that will not come back with its disk
    GiveUp(admin::GiveUp),
    /// Free the nodes of a job whose storage is stuck
    Release(admin::Release),
    /// Destroy a persistent volume, once the jobs that use it are done
    Destroy(admin::Destroy),
    /// Check the configuration and credentials, and look for stuck jobs and leftovers
    Doctor(output::Format),
    /// Print metrics in Prometheus text format
    Metrics,
    /// Run Warren's service beside slurmctld, as SlurmUser
    Serve(serve::Args),
    /// Run Warren's agent on a compute node, as root, for the nodes back end
    Agent(agent::Args),
    /// Have the service read Slurm's whole queue now, and start one if there is none
    Reconcile(serve::Args),
    /// Check and heal a compute node's NVMe devices and mounts
    Node(node::Args),
    /// Run a command in a private Flux instance or Slurm cluster that has Warren loaded
    Sandbox(sandbox::Args),
    /// Map compute nodes to rabbits and back, as `flux getrabbit`
    Getrabbit(coral2::GetRabbit),
    /// Print the rabbit mapping file, as `flux rabbitmapping`
    Rabbitmapping(coral2::RabbitMapping),
    #[command(hide = true)]
    FluxWarnings(flux_warnings::Args),
    #[command(hide = true)]
    Generate(generate::Args),
    #[command(hide = true)]
    TaskEnvironment(task_environment::Args),
    #[command(hide = true)]
    Work(work::Args),
}

/// Runs the command line. The status is 0 for yes, 1 for no or failed, and 2 for wrong usage.
pub fn main() -> ExitCode {
    let outcome = match Cli::parse_from(arguments()).command {
        Command::Check(args) => check::run(args),
        Command::Plan(args) => plan::run(args),
        Command::Why(args) => why::run(args),
        Command::Jobs(args) => jobs::run(args),
        Command::Volumes(format) => volumes::run(format),
        Command::Volume(args) => volume::run(args),
        Command::Pools(format) => pools::run(format),
        Command::CopyOut(args) => args.run(),
        Command::Disable(args) => args.run(),
        Command::Enable(args) => args.run(),
        Command::GiveUp(args) => args.run(),
        Command::Release(args) => args.run(),
        Command::Destroy(args) => args.run(),
        Command::Doctor(format) => doctor::run(format),
        Command::Metrics => metrics::run(),
        Command::Serve(args) => args.serve(),
        Command::Agent(args) => agent::run(args),
        Command::Reconcile(args) => args.reconcile(),
        Command::Node(args) => node::run(args),
        Command::Sandbox(args) => sandbox::run(args),
        Command::Getrabbit(args) => args.run(),
        Command::Rabbitmapping(args) => args.run(),
        Command::FluxWarnings(args) => flux_warnings::run(args),
        Command::Generate(args) => generate::run(args, Cli::command()),
        Command::TaskEnvironment(args) => task_environment::run(args),
        Command::Work(args) => work::run(args),
    };
    outcome.unwrap_or_else(|error| {
        format!("{error:#}").lines().for_each(|line| anstream::eprintln!("warren: {}", printable(line)));
        ExitCode::FAILURE
    })
}

/// Run as `flux-getrabbit`, which is how Flux finds its subcommands, it means `warren getrabbit`.
/// Flux leaves the `flux-` off the name that it passes.
fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    let program = arguments.first().and_then(|program| Path::new(program).file_name()?.to_str());
    let name = program.map(|program| program.trim_start_matches("flux-"));
    if let Some(subcommand) = ["getrabbit", "rabbitmapping"].into_iter().find(|known| name == Some(known)) {
        arguments.splice(..1, ["warren".into(), subcommand.into()]);
    }
    arguments
}
