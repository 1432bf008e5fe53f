//! What `scontrol show bbstat` shows to a caller who is not known: no more than `squeue` shows to anyone.
//!
//! The hook may not call Slurm, so it shows what the last pass left in a file.

use std::fmt::Write;

use super::settings;
use super::snapshot::{STALE, SnapshotFile};
use crate::directive::printable;
use crate::engine::{Engine, now};
use crate::model::{JobId, Moment, Span};

const FILE: &str = "listing.json";

/// When it was written, and each job's line.
type Stored = (Moment, Vec<(JobId, String)>);

pub(super) fn write(engine: &Engine) -> std::io::Result<()> {
    let lines = engine.jobs().map(|job| {
        let reason = engine.decision(job.spec().id).waiting.map(|why| why.to_string()).unwrap_or_default();
        (job.spec().id, format!("{:<13} {:<9} {}", job.spec().label, job.state(), printable(&reason)))
    });
    let stored: Stored = (now(), lines.collect());
    SnapshotFile::in_state_dir(&engine.settings().config.state_dir)
        .replace(FILE, &serde_json::to_vec(&stored)?)
}

pub(super) fn show(only: Option<JobId>) -> String {
    let (written, lines) = match read() {
        Ok(stored) => stored,
        Err(reason) => return format!("Jobs with #DW directives are waiting for {reason}\n"),
    };
    let mut listing = format!("{:<14}{:<10}REASON\n", "JOBID", "STATE");
    for (_, line) in lines.iter().filter(|(id, _)| only.is_none_or(|only| *id == only)) {
        let _ = writeln!(listing, "{line}");
    }
    if now().since(written) > STALE {
        let _ = writeln!(listing, "This is {} old; `warren doctor` says why.", Span(now().since(written)));
    }
    listing
}

fn read() -> Result<Stored, String> {
    let text = SnapshotFile::in_state_dir(&settings::load()?.config.state_dir).contents(FILE);
    let stored = text.ok().and_then(|text| serde_json::from_slice(&text).ok());
    stored.ok_or_else(|| "`warren reconcile` to finish a pass".into())
}
