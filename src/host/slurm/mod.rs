//! Slurm: the entry points of `job_submit/lua` and `burst_buffer/lua`, and `warren serve`.
//!
//! - In slurmctld and its hook processes: `submit` and `hooks`. They never call Slurm.
//! - In the service: `server` takes requests, `adapter` decides what to read and change, `controller` runs
//!   Slurm's commands, and `service` joins them to the runtime.
//! - In a command: `client`. On a job's nodes and in `salloc`: `spank`, which uses it.

mod adapter;
mod checkup;
mod client;
mod command;
mod constraint;
mod controller;
mod credential;
mod dependents;
mod gres;
mod hook;
mod hooks;
mod interactive;
mod job;
mod lease;
mod marker;
mod nodes;
mod output;
mod pipes;
mod polling;
mod protocol;
mod queue;
mod relay;
mod server;
mod service;
mod settings;
mod slurm_conf;
mod snapshot;
mod spank;
mod submit;
mod task;
mod update;
mod wanted;

pub use client::{ask, ask_patiently, is_present, reconcile};
pub use lease::Mode;
pub use marker::check_length;
pub use service::serve;
pub use slurm_conf::{local_file, slurm_user};
pub use task::Recipient;
#[cfg(feature = "internals")]
pub use {client::ClientError, interactive::Remark, snapshot::SnapshotFile, submit::SubmitError};

use self::command::number;
use self::hook::Hook;
use crate::model::JobId;

/// `None` is wrong usage.
pub(super) fn perform(operation: &str, arguments: &[&str]) -> Option<anyhow::Result<String>> {
    let job = || arguments.first()?.parse().ok().map(JobId);
    let outcome = match (operation, arguments) {
        ("submit", _) => {
            return Some(submit::submit(&submit::Description::read(arguments)?).map_err(Into::into));
        }
        ("modify", &[uid, burst_buffer, comment, nodes, begin_time]) => {
            let begin_time = number(begin_time).unwrap_or(0);
            submit::modify(number(uid)?, burst_buffer, comment, nodes == "true", begin_time)
                .map_err(Into::into)
        }
        ("dependency", &[dependency, parents, recent]) => {
            return Some(Ok(dependents::amend(dependency, parents, recent)));
        }
        ("status", words) => return Some(Ok(hooks::status(words))),
        ("paths", &[_, script, path_file]) => hooks::paths(job()?, script.as_ref(), path_file.as_ref()),
        ("setup", [_]) => hooks::wait(Hook::Setup, job()?),
        ("pre_run", [_]) => hooks::wait(Hook::PreRun, job()?),
        // The first release's script calls it.
        ("post_run", [_]) => Ok(()),
        ("data_out", [_]) => hooks::wait(Hook::DataOut, job()?),
        ("teardown", [_]) => hooks::wait(Hook::Teardown, job()?),
        _ => return None,
    };
    Some(outcome.map(|()| String::new()))
}
