//! `flux getrabbit` and `flux rabbitmapping`, with flux-coral2's flags and output.

use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, anyhow};
use serde::Serialize;
use serde_json::ser::{PrettyFormatter, Serializer};

use super::client;
use crate::backend::first_look;
use crate::config::{BackendKind, Config, MappedRabbit, Mapping};
use crate::engine::Query;
use crate::engine::report::RabbitSummary;
use crate::model::{Holder, hostlist};

#[derive(clap::Args)]
pub struct GetRabbit {
    /// Host lists of rabbits, to map to compute nodes
    #[arg(conflicts_with_all = ["computes", "jobids"])]
    rabbits: Vec<String>,
    /// Host lists of compute nodes, to map to rabbits
    #[arg(short, long, num_args = 1.., value_name = "HOSTS")]
    computes: Vec<String>,
    /// Jobs, to map to rabbits
    #[arg(short, long, num_args = 1.., value_name = "JOBID")]
    jobids: Vec<String>,
}

#[derive(clap::Args)]
pub struct RabbitMapping {
    /// The kubeconfig file to use [default: rabbit.kubeconfig, $KUBECONFIG, or ~/.kube/config]
    #[arg(short, long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Indent the JSON by N spaces
    #[arg(short, long, value_name = "N")]
    indent: Option<u8>,
    /// Accepted for flux-coral2's sake; keys are always sorted
    #[arg(long)]
    nosort: bool,
    /// Give each rabbit's whole capacity, without subtracting what is not a job's scratch
    #[arg(long)]
    ignore_external_allocations: bool,
}

/// The `[rabbit]` table of this Flux instance or the outermost, or else of the configuration file.
fn site_config() -> Config {
    let of_flux = |instance: &[&str]| {
        let output = Command::new("flux").args(instance).args(["config", "get", "rabbit"]).output().ok()?;
        Config::from_table(serde_json::from_slice::<serde_json::Value>(&output.stdout).ok()?).ok()
    };
    of_flux(&[])
        .or_else(|| of_flux(&["--root"]))
        .or_else(|| Config::load(&Config::path()).ok())
        .unwrap_or_default()
}

/// The site's mapping file. Warren itself needs none on DWS, and then knows the same.
fn mapping(config: &Config) -> anyhow::Result<Mapping> {
    if let Some(path) = &config.mapping {
        return Ok(Mapping::load(path)?);
    }
    let mut mapping = Mapping::default();
    for RabbitSummary { name, nodes, capacity_bytes, .. } in client::ask::<Vec<_>>(&Query::Rabbits)? {
        mapping.rabbits.insert(
            name.clone(),
            MappedRabbit { capacity: capacity_bytes, hostlist: hostlist::encode(&nodes) },
        );
        mapping.computes.extend(nodes.into_iter().map(|node| (node, name.clone())));
    }
    Ok(mapping)
}

impl GetRabbit {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let mapping = mapping(&site_config())?;
        let mut found: Vec<String> = Vec::new();
        for job in &self.jobids {
            let rabbits: String = client::ask(&Query::RabbitsOf { job: job.clone() })
                .with_context(|| format!("Could not find job {job}"))?;
            anyhow::ensure!(!rabbits.is_empty(), "No rabbits found for job {job}");
            found.extend(hostlist::expand(&rabbits)?);
        }
        for node in hostlist::expand(&self.computes.join(","))? {
            found.push(
                mapping
                    .computes
                    .get(node.as_str())
                    .with_context(|| format!("Could not find compute {node}"))?
                    .to_string(),
            );
        }
        for rabbit in hostlist::expand(&self.rabbits.join(","))? {
            let entry = mapping
                .rabbits
                .get(rabbit.as_str())
                .with_context(|| format!("Could not find rabbit {rabbit}"))?;
            found.extend(hostlist::expand(&entry.hostlist)?);
        }
        if self.jobids.is_empty() && self.computes.is_empty() && self.rabbits.is_empty() {
            found.extend(mapping.rabbits.keys().map(ToString::to_string));
        }
        anstream::println!("{}", hostlist::encode(found));
        Ok(ExitCode::SUCCESS)
    }
}

impl RabbitMapping {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let mut config = site_config();
        if self.kubeconfig.is_some() {
            (config.backend, config.kubeconfig) = (BackendKind::Dws, self.kubeconfig);
        }
        config.kubeconfig = config.kubeconfig.or_else(|| std::env::var_os("KUBECONFIG").map(PathBuf::from));
        let mapping = match config.backend {
            BackendKind::Local | BackendKind::Nodes => mapping(&config)?,
            BackendKind::Dws => {
                let machine = first_look(config).map_err(|reason| anyhow!("cannot reach {reason}"))?;
                let mut mapping = Mapping::of(machine.topology.rabbits());
                let is_external = |holder: &Holder| !matches!(holder, Holder::Workflow(name) if name.starts_with("fluxjob-"));
                for held in machine
                    .allocations
                    .iter()
                    .filter(|held| !self.ignore_external_allocations && is_external(&held.holder))
                {
                    mapping
                        .rabbits
                        .entry(held.rabbit.clone())
                        .and_modify(|rabbit| rabbit.capacity = rabbit.capacity - held.bytes);
                }
                mapping
            }
        };
        let mut json = Vec::new();
        match self.indent.map(|width| " ".repeat(width.into())) {
            Some(indent) => mapping.serialize(&mut Serializer::with_formatter(
                &mut json,
                PrettyFormatter::with_indent(indent.as_bytes()),
            ))?,
            None => serde_json::to_writer(&mut json, &mapping)?,
        }
        anstream::println!("{}", String::from_utf8_lossy(&json));
        Ok(ExitCode::SUCCESS)
    }
}
