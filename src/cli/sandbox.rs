//! `warren sandbox`

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{ValueEnum, value_parser};

use crate::model::{Bytes, Scheduler};
use crate::sandbox::{self, Blueprint};

#[derive(clap::Args)]
pub struct Args {
    /// The scheduler [default: flux if it is installed, otherwise slurm]
    #[arg(long)]
    wlm: Option<Wlm>,
    /// How many rabbits
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u32).range(1..=64))]
    rabbits: u32,
    /// How many compute nodes are wired to each
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u32).range(1..=64))]
    nodes_per_rabbit: u32,
    /// The space on each rabbit
    #[arg(long, default_value = "30TiB", value_parser = |text: &str| parse_size::parse_size(text))]
    capacity: u64,
    /// A TOML file whose [rabbit] keys add to or override the sandbox's own
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Keep persistent volumes here between runs
    #[arg(long)]
    dir: Option<PathBuf>,
    /// What to run [default: a shell]
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Wlm {
    Flux,
    Slurm,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let scheduler = match args.wlm {
        Some(Wlm::Flux) => Scheduler::Flux,
        None if which::which("flux").is_ok() => Scheduler::Flux,
        Some(Wlm::Slurm) | None => Scheduler::Slurm,
    };
    let Args { rabbits, nodes_per_rabbit, capacity, config, dir, command, .. } = args;
    let blueprint =
        Blueprint { scheduler, rabbits, nodes_per_rabbit, capacity: Bytes(capacity), config, dir };
    sandbox::run(&blueprint, command).map(ExitCode::from)
}
