//! `warren sandbox`

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{ValueEnum, value_parser};

use crate::model::{Bytes, Scheduler};
use crate::sandbox::{self, Host, Options};

#[derive(clap::Args)]
pub struct Args {
    /// Make each node a host of its own, set up as the manual says; needs root
    #[arg(long, group = "mode")]
    hosts: bool,
    /// Inside a sandbox with --hosts: run the command as root on this host
    #[arg(long, value_name = "HOST", group = "mode")]
    enter: Option<String>,
    /// Inside a sandbox with --hosts: end every process of this host at once, and leave it down
    #[arg(long, value_name = "HOST", group = "mode", conflicts_with = "command")]
    crash: Option<String>,
    /// Inside a sandbox with --hosts: start a host that is down
    #[arg(long, value_name = "HOST", group = "mode", conflicts_with = "command")]
    boot: Option<String>,
    /// The scheduler [default: flux if it is installed, otherwise slurm]
    #[arg(long)]
    wlm: Option<Wlm>,
    /// How many rabbits
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u32).range(1..=64))]
    rabbits: u32,
    /// How many compute nodes are wired to each
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u32).range(1..=64))]
    nodes_per_rabbit: u32,
    /// How many cores the scheduler takes each node to have
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u32).range(1..=256))]
    cores: u32,
    /// The space on each rabbit, or with --hosts on each node's disk [default: 30TiB, or what the disk has]
    #[arg(long, value_parser = |text: &str| parse_size::parse_size(text))]
    capacity: Option<u64>,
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
    match (&args.enter, &args.crash, &args.boot) {
        (Some(host), ..) => Host::find(host)?.enter(args.command)?,
        (_, Some(host), _) => Host::find(host)?.crash()?,
        (.., Some(host)) => Host::find(host)?.boot()?,
        _ => return start(args),
    }
    Ok(ExitCode::SUCCESS)
}

fn start(args: Args) -> anyhow::Result<ExitCode> {
    let scheduler = match args.wlm {
        Some(Wlm::Flux) => Scheduler::Flux,
        None if which::which("flux").is_ok() => Scheduler::Flux,
        Some(Wlm::Slurm) | None => Scheduler::Slurm,
    };
    let Args { hosts, rabbits, nodes_per_rabbit, cores, capacity, config, dir, command, .. } = args;
    let options = Options {
        scheduler,
        hosts,
        rabbits,
        nodes_per_rabbit,
        cores,
        capacity: capacity.map(Bytes),
        config,
        dir,
    };
    sandbox::run(&options, command).map(ExitCode::from)
}
