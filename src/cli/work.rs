//! `warren work`: Warren's own processes. Not for people, and not a stable interface.

use std::path::PathBuf;
use std::process::ExitCode;

use super::output_line;
use crate::backend::local;
use crate::host::{log, slurm};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    part: Part,
}

#[derive(clap::Subcommand)]
enum Part {
    /// Detach, and take a workflow through its current state.
    State { state_dir: PathBuf, workflow: String },
    /// Run the copies listed on standard input, as their owner.
    Copy,
    /// Make the calls to a CSI driver that standard input asks for.
    Csi,
    /// Wait for a job's copies, and tell of a failure in its output file.
    OutputLine(output_line::Args),
    /// End every workflow of the local back end, as a sandbox does when it ends.
    Quiesce { state_dir: PathBuf },
    /// Detach, and be the service of a Slurm site that has only the timer.
    Serve { config: PathBuf },
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    match args.part {
        Part::State { state_dir, workflow } => local::work(&state_dir, &workflow)?,
        Part::Quiesce { state_dir } => local::quiesce(&state_dir)?,
        Part::Copy => crate::slice::copy_as_user()?,
        Part::OutputLine(args) => output_line::write(&args)?,
        Part::Csi => crate::csi::work()?,
        Part::Serve { config } => {
            crate::sys::daemon::detach()?;
            log::to_syslog();
            slurm::serve(&config, slurm::Mode::OnDemand).inspect_err(|error| tracing::error!("{error}"))?
        }
    }
    Ok(ExitCode::SUCCESS)
}
