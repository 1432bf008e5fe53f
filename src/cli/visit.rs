//! `warren volume ls`, `du` and `cp`. Each starts a job of Warren's own, and follows it to its end.

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, bail, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::output::{Format, absolute, table};
use super::{client, why};
use crate::engine::report::{Change, JobDetail};
use crate::engine::{Query, Visit};
use crate::lifecycle::{Entry, Listing};
use crate::model::{Bytes, counted};

#[derive(clap::Args)]
pub struct Look {
    #[arg(value_name = "NAME[:PATH]")]
    place: String,
    #[command(flatten)]
    keeper: Keeper,
}

#[derive(clap::Args)]
pub struct Copy {
    /// A path, or NAME:PATH for one in a volume
    source: String,
    /// Likewise. Exactly one of the two is in a volume
    destination: String,
    #[command(flatten)]
    keeper: Keeper,
}

#[derive(clap::Args)]
struct Keeper {
    /// Use the volume that this job's failed copy-out has kept
    #[arg(long, value_name = "JOBID")]
    job: Option<String>,
}

/// As with scp, a slash before the first colon makes it an ordinary path.
fn in_volume(text: &str) -> Option<(&str, &str)> {
    text.split_once(':').filter(|(name, _)| !name.contains('/'))
}

impl Keeper {
    fn visit(self, (volume, path): (&str, &str), visit: Visit) -> anyhow::Result<JobDetail> {
        let is_interrupted = Arc::<AtomicBool>::default();
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            signal_hook::flag::register_conditional_default(signal, is_interrupted.clone())?;
            signal_hook::flag::register(signal, is_interrupted.clone())?;
        }
        let begun: Change =
            client::ask(&Query::Visit { volume: volume.into(), job: self.job, path: path.into(), visit })?;
        let job = begun.job.context("the scheduler's Warren started nothing")?;
        let ended = why::follow(&job, true, || is_interrupted.load(Relaxed))?;
        if !ended.at_rest {
            client::ask::<Change>(&Query::StopVisit { job })?;
            bail!("stopped; what had been copied is left where it is");
        }
        match ended.error {
            Some(error) => bail!(error),
            None => Ok(ended),
        }
    }
}

impl Look {
    fn listing(self, visit: Visit) -> anyhow::Result<Listing> {
        let (name, path) = in_volume(&self.place).unwrap_or((&self.place, ""));
        let listing = self
            .keeper
            .visit((name, path), visit)?
            .listing
            .context("it was stopped before it had finished")?;
        ensure!(listing.is_found, "volume {name} has no {path}; `warren volume ls {name}` shows what it has");
        Ok(listing)
    }

    pub fn list(self, format: Format) -> anyhow::Result<ExitCode> {
        format.print(&self.listing(Visit::List)?, |listing| {
            let size = |entry: &Entry| if entry.is_directory { "-".into() } else { entry.bytes.to_string() };
            let row = |entry: &Entry| [slice(entry), size(entry), entry.modified.to_string(), name(entry)];
            table(["SLICE", "SIZE", "MODIFIED", "NAME"], listing.entries.iter().map(row)) + &omitted(listing)
        })
    }

    pub fn measure(self, format: Format) -> anyhow::Result<ExitCode> {
        format.print(&self.listing(Visit::Measure)?, |listing| {
            let row =
                |entry: &Entry| [slice(entry), entry.bytes.to_string(), entry.files.to_string(), name(entry)];
            let total =
                listing.entries.iter().map(|entry| entry.bytes).sum::<Bytes>() + listing.omitted_bytes;
            let rows = table(["SLICE", "SPACE", "FILES", "NAME"], listing.entries.iter().map(row));
            format!("{rows}{}\n{total} in all", omitted(listing))
        })
    }
}

fn slice(entry: &Entry) -> String {
    if entry.slice.is_empty() { "-".into() } else { entry.slice.clone() }
}

fn name(entry: &Entry) -> String {
    format!("{}{}", entry.name, if entry.is_directory { "/" } else { "" })
}

fn omitted(listing: &Listing) -> String {
    if listing.omitted == 0 { String::new() } else { format!("\nand {} more", listing.omitted) }
}

impl Copy {
    pub fn run(self, format: Format) -> anyhow::Result<ExitCode> {
        let (place, visit) = match (in_volume(&self.source), in_volume(&self.destination)) {
            (Some(place), None) => (place, Visit::Fetch { to: absolute(&self.destination)? }),
            (None, Some(place)) => (place, Visit::Put { from: absolute(&self.source)? }),
            _ => bail!(
                "exactly one side must be in a volume, written NAME:PATH; put ./ before any other path that holds a colon"
            ),
        };
        let copy =
            self.keeper.visit(place, visit)?.copies.pop().context("it was stopped before it had finished")?;
        format.print(&copy, |copy| format!("copied {} in {}", copy.bytes, counted(copy.files, "file")))
    }
}
