//! `warren agent`

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::process::ExitCode;

use crate::agent::{self, Settings};
use crate::config::Config;
use crate::host::{log, slurm};

#[derive(clap::Args)]
pub struct Args {
    /// The configuration file [default: $WARREN_CONFIG, or /etc/warren.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The scheduler's name for this node [default: the host name, up to its first dot]
    #[arg(long, value_name = "NAME", env = "WARREN_AGENT_NODE")]
    node: Option<String>,
    /// The address to listen on
    #[arg(long, env = "WARREN_AGENT_ADDRESS", default_value_t = Ipv4Addr::UNSPECIFIED.into())]
    address: IpAddr,
}

pub fn run(Args { config, node, address }: Args) -> anyhow::Result<ExitCode> {
    anyhow::ensure!(rustix::process::geteuid().is_root(), "the agent mounts file systems, so run it as root");
    log::to_standard_error();
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let node = node.as_deref().or(host.split('.').next()).unwrap_or_default();
    match agent::serve(
        Settings::new(node.into(), config.unwrap_or_else(Config::path), slurm::slurm_user),
        address,
    )? {}
}
