//! The `warren` command: one file a subcommand.

mod check;
mod node;
mod script;
mod work;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Rabbit storage for Flux and Slurm jobs.
#[derive(Parser)]
#[command(name = "warren", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Check the #DW directives of a script, offline
    Check(check::Args),
    /// Check and heal a compute node's NVMe devices and mounts
    Node(node::Args),
    #[command(hide = true)]
    Work(work::Args),
}

/// Runs the command line. The status is 0 for yes, 1 for no or failed, and 2 for wrong usage.
pub fn main() -> ExitCode {
    let outcome: anyhow::Result<ExitCode> = match Cli::parse().command {
        Some(Command::Check(args)) => check::run(args),
        Some(Command::Node(args)) => node::run(args),
        Some(Command::Work(args)) => work::run(args),
        None => Ok(ExitCode::from(2)),
    };
    outcome.unwrap_or_else(|error| {
        anstream::eprintln!("warren: {error:#}");
        ExitCode::FAILURE
    })
}
