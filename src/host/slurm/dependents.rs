//! Jobs that depend on a job which copies its results out. Slurm would start them before the copy is done.
//!
//! At submission each gets an `afterburstbuffer` dependency too. Slurm fulfils that however the copy ends, so
//! the service holds them before it lets a failed `data_out` return.

use std::cell::LazyCell;

use super::command::{CommandError, run, table};
use super::marker::Marker;
use super::settings;
use super::snapshot::SnapshotFile;
use crate::config::Config;
use crate::engine::Submission;
use crate::model::{JobId, Request, Scheduler};
use crate::runtime::admission;

fn why_held(parent: &str) -> String {
    format!(
        "warren: held, because the copy-out of job {parent} failed; see `warren why {parent}`, and then `scontrol release` this job"
    )
}

/// `parents` has a line of id and marker for each of Warren's jobs that `dependency` names. A job that is too new
/// to be looked up has only its id, and may have any of the `recent` markers. The lines of the reply are the new
/// dependency, `hold` or nothing, and then any warnings.
pub(super) fn amend(dependency: &str, parents: &str, recent: &str) -> String {
    let settings = settings::load(&Config::path()).ok();
    let rules = settings.as_ref().and_then(|settings| settings.rules.as_deref().ok());
    let copies_out = |line: &str| {
        let parent = Marker::find(line).map(|marker| Submission::draft(0, marker.source, Request::nodes(1)));
        parent.is_some_and(|parent| admission::outline(&parent, Scheduler::Slurm, rules).copies_out())
    };
    let any_recent = LazyCell::new(|| recent.lines().any(copies_out));
    let owing = parents.lines().filter_map(|line| {
        let (id, owes) =
            line.split_once(' ').map_or_else(|| (line, *any_recent), |(id, it)| (id, copies_out(it)));
        owes.then_some(JobId(id.parse().ok()?))
    });
    let uncopied = settings.as_ref().map(|it| SnapshotFile::in_state_dir(&it.config.state_dir).uncopied());
    amended(dependency, &owing.collect::<Vec<_>>(), &uncopied.unwrap_or_default())
}

fn amended(dependency: &str, owing: &[JobId], uncopied: &[JobId]) -> String {
    let is_among = |parent: &str, jobs: &[JobId]| {
        jobs.iter().any(|job| parent.split('_').next() == Some(&job.to_string()))
    };
    let ended = dependency.split([',', '?']).filter_map(|term| match term.split_once(':') {
        Some((kind, parents)) => {
            ["afterok", "afterany"].contains(&kind.to_lowercase().as_str()).then_some(parents)
        }
        None => Some(term),
    });
    let parents: Vec<_> =
        ended.flat_map(|parents| parents.split(':')).filter(|it| is_among(it, owing)).collect();
    let list = parents.join(":");
    match parents.iter().find(|parent| is_among(parent, uncopied)) {
        Some(parent) => format!("{dependency}\nhold\n{}", why_held(parent)),
        None if parents.is_empty() => format!("{dependency}\n\n"),
        // Slurm cannot mix "any of" with "all of".
        None if dependency.contains('?') => {
            format!(
                "{dependency}\n\nwarren: with `?`, this job may start before the copy-out of {list} is done; use afterburstbuffer"
            )
        }
        None => format!("{dependency},afterburstbuffer:{list}\n\n"),
    }
}

/// Holds the jobs that wait for the stage-out of the job with this label. Their owners can release them.
pub(super) fn hold(parent: &str) -> Result<(), CommandError> {
    let array = parent.split_once('_').map(|(array, _)| format!("{array}_*"));
    let names =
        [Some(parent), array.as_deref()].map(|name| name.map(|name| format!("afterburstbuffer:{name}(")));
    for [id, dependency] in table("squeue", &["--states=pending"], ["JobID", "Dependency"])? {
        if names.iter().flatten().any(|name| dependency.contains(name)) {
            let comment = format!("AdminComment={}", why_held(parent));
            let held = run("scontrol", &["uhold", &id])
                .and_then(|_| run("scontrol", &["update", &format!("JobId={id}"), &comment]));
            // One that has just been cancelled must not keep the others from being held.
            held.err().inspect(|error| tracing::warn!("cannot hold job {id}: {error}"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_dependency_on_the_end_of_a_job_that_copies_out_is_amended() {
        let reply = |dependency| amended(dependency, &[JobId(7), JobId(8), JobId(9)], &[JobId(9)]);
        assert_eq!(reply("afterok:6:7,afterany:8_2"), "afterok:6:7,afterany:8_2,afterburstbuffer:7:8_2\n\n");
        assert_eq!(reply("7"), "7,afterburstbuffer:7\n\n");
        assert_eq!(reply("after:7+5,afternotok:9,singleton"), "after:7+5,afternotok:9,singleton\n\n");
        assert!(reply("afterok:7?afterok:6").starts_with("afterok:7?afterok:6\n\nwarren: with `?`"));
        assert!(reply("afterok:9").starts_with("afterok:9\nhold\n"));
    }
}
