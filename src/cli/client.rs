//! Finding the scheduler that has Warren loaded, and putting a query to it.

use std::env;

use anyhow::anyhow;
use serde::de::DeserializeOwned;

use crate::engine::Query;
use crate::host::{flux, slurm};
use crate::model::Scheduler;
use crate::runtime::Response;

pub fn ask_scheduler(scheduler: Scheduler, query: &Query) -> anyhow::Result<Response> {
    match scheduler {
        Scheduler::Flux => Ok(flux::ask(query)?),
        Scheduler::Slurm => slurm::ask(query),
    }
}

/// A Flux instance that we are inside comes first, and a system one last.
pub fn schedulers() -> impl Iterator<Item = Scheduler> {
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

pub fn ask<T: DeserializeOwned>(query: &Query) -> anyhow::Result<T> {
    respond(query)?.read()
}
