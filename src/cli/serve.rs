//! `warren serve` and `warren reconcile`

use std::path::PathBuf;
use std::process::ExitCode;

use crate::config::Config;
use crate::host::{log, slurm};

#[derive(clap::Args)]
pub struct Args {
    /// The configuration file [default: $WARREN_CONFIG, or /etc/warren.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Args {
    pub fn serve(self) -> anyhow::Result<ExitCode> {
        log::to_standard_error();
        slurm::serve(&self.config.unwrap_or_else(Config::path), slurm::Mode::Service)?;
        Ok(ExitCode::SUCCESS)
    }

    pub fn reconcile(self) -> anyhow::Result<ExitCode> {
        slurm::reconcile(&self.config.unwrap_or_else(Config::path))?;
        Ok(ExitCode::SUCCESS)
    }
}
