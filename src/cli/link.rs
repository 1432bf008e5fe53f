//! Finding the scheduler that has Warren loaded, and putting a query to it.

use std::env;
use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, anyhow};
use serde::de::DeserializeOwned;

use crate::engine::Query;
use crate::host::wire::Response;
use crate::host::{flux, slurm};
use crate::model::Scheduler;

/// Flux has no command for a plain RPC, but always has its Python. Inside a batch job or an
/// allocation, the plugin is in an enclosing instance.
const FLUX_CLIENT: &str = r#"
import errno, sys
import flux

request: str = sys.stdin.read()
try:
    handle: flux.Flux = flux.Flux()
    while True:
        try:
            sys.exit(print(handle.rpc(sys.argv[1], request).get_str()))
        except OSError as error:
            if error.errno != errno.ENOSYS:
                raise
            if handle.attr_get("instance-level") == "0":
                sys.exit("Warren is not loaded in this Flux instance")
            handle = flux.Flux(handle.attr_get("parent-uri"))
except OSError as error:
    sys.exit(f"Flux does not answer: {error.strerror}")
"#;

fn ask_flux(query: &Query) -> anyhow::Result<Response> {
    let mut client = Command::new("flux");
    client.args(["python", "-c", FLUX_CLIENT]).arg(&*flux::QUERY_TOPIC.to_string_lossy());
    let mut client = client
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .context("cannot run flux")?;
    // If it has already failed, its status says why.
    let _ = client.stdin.take().map(|mut stdin| stdin.write_all(&serde_json::to_vec(query)?));
    let output = client.wait_with_output()?;
    anyhow::ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(serde_json::from_slice(&output.stdout)?)
}

pub fn ask_scheduler(scheduler: Scheduler, query: &Query) -> anyhow::Result<Response> {
    match scheduler {
        Scheduler::Flux => ask_flux(query),
        Scheduler::Slurm => slurm::ask(query).map_err(|error| anyhow!(error)),
    }
}

/// A Flux instance that we are inside comes first, and a system one last.
fn schedulers() -> impl Iterator<Item = Scheduler> {
    let inside_flux = env::var_os("FLUX_URI").is_some();
    let system_flux = !inside_flux && which::which("flux").is_ok();
    [(inside_flux, Scheduler::Flux), (slurm::is_present(), Scheduler::Slurm), (system_flux, Scheduler::Flux)]
        .into_iter()
        .filter_map(|(present, scheduler)| present.then_some(scheduler))
}

pub fn respond(query: &Query) -> anyhow::Result<Response> {
    let mut failures = Vec::new();
    for scheduler in schedulers() {
        match ask_scheduler(scheduler, query) {
            Ok(response) => return Ok(response),
            Err(error) => failures.push(format!("\n{error:#}")),
        }
    }
    let failures = failures.concat();
    Err(anyhow!(
        "found no Flux instance or Slurm cluster with Warren loaded; `warren sandbox` starts one{failures}"
    ))
}

pub fn read<T: DeserializeOwned>(response: Response) -> anyhow::Result<T> {
    let answer = response.into_result().map_err(|message| anyhow!(message))?;
    serde_json::from_value(answer).context("the scheduler's Warren gave an answer that this one cannot read")
}

pub fn ask<T: DeserializeOwned>(query: &Query) -> anyhow::Result<T> {
    read(respond(query)?)
}
