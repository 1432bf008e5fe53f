//! Slurm: `job_submit/lua`, `burst_buffer/lua` and `warren reconcile`.
//!
//! Submission, `paths` and `get_status` hold up slurmctld, and never call Slurm. Every other hook is a
//! process of its own, which asks Slurm where the job stands rather than trust that it was called in order.

mod checkup;
mod command;
mod desk;
mod enforce;
mod hooks;
mod listing;
mod marker;
mod nodes;
mod pipes;
mod queue;
mod session;
mod settings;
mod snapshot;
mod status;
mod submit;

pub use session::reconcile;
#[cfg(feature = "internals")]
pub use snapshot::SnapshotFile;
pub use status::{answer, ask, is_present};

use crate::model::JobId;

/// `None` is wrong usage.
pub(super) fn perform(hook: &str, arguments: &[&str]) -> Option<Result<String, String>> {
    let job = || arguments.first()?.parse().ok().map(JobId);
    let outcome = match (hook, arguments) {
        ("submit", _) => return Some(submit::submit(&submit::Description::read(arguments)?)),
        ("modify", &[uid, burst_buffer, comment, nodes, begin_time]) => submit::modify(
            number(uid)?,
            burst_buffer,
            comment,
            nodes == "true",
            number(begin_time).unwrap_or(0),
        ),
        ("status", words) => return Some(Ok(status::serve(words))),
        ("paths", &[_, script, path_file]) => hooks::paths(job()?, script.as_ref(), path_file.as_ref()),
        ("setup", [_]) => at_length(hooks::setup, job()?),
        ("pre_run", [_]) => at_length(hooks::pre_run, job()?),
        ("post_run", [_]) => at_length(hooks::post_run, job()?),
        ("data_out", [_]) => at_length(hooks::data_out, job()?),
        ("teardown", [_]) => at_length(hooks::teardown, job()?),
        _ => return None,
    };
    Some(outcome.map(|()| String::new()))
}

/// For a hook that may run for long, or call Slurm.
fn at_length(hook: fn(JobId) -> Result<(), String>, job: JobId) -> Result<(), String> {
    pipes::release_those_of_other_hooks();
    hook(job)
}

/// Lua 5.3 and later write Slurm's numbers as `1000.0`.
fn number(text: &str) -> Option<u32> {
    text.strip_suffix(".0").unwrap_or(text).parse().ok()
}
