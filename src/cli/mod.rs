//! The `warren` command: one file a subcommand.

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
enum Command {}

/// Runs the command line. The status is 0 for yes, 1 for no or failed, and 2 for wrong usage.
pub fn main() -> ExitCode {
    let outcome: anyhow::Result<ExitCode> = match Cli::parse().command {
        Some(command) => match command {},
        None => Ok(ExitCode::from(2)),
    };
    outcome.unwrap_or_else(|error| {
        anstream::eprintln!("warren: {error:#}");
        ExitCode::FAILURE
    })
}
