//! A private, real Flux instance or Slurm cluster on this machine, with Warren loaded.

mod family;
mod flux;
mod site;
mod slurm;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Context;

use crate::backend::local;
use crate::engine::report::JobSummary;
use crate::model::{Bytes, Scheduler, counted};
use family::Family;
use site::Site;

/// How long clean-up may take once the command has ended, unless a copy-out is still running.
const WIND_DOWN: Duration = Duration::from_secs(30);

pub struct Blueprint {
    pub scheduler: Scheduler,
    pub rabbits: u32,
    pub nodes_per_rabbit: u32,
    pub capacity: Bytes,
    pub config: Option<PathBuf>,
    pub dir: Option<PathBuf>,
}

fn remark(text: &str) {
    anstream::eprintln!("warren: {text}");
}

/// The command's exit status, as a shell would give it.
pub fn run(blueprint: &Blueprint, command: Vec<OsString>) -> anyhow::Result<u8> {
    let mut family = Family::found()?;
    let mut site = Site::build(blueprint)?;
    // A sandbox that was killed may have left mounts in a kept directory.
    local::quiesce(&site.state_dir)?;
    let status = inhabit(blueprint.scheduler, &mut site, &mut family, command);
    family.end_all();
    if let Err(error) = local::quiesce(&site.state_dir) {
        // Removing the directory would reach into whatever is still mounted there.
        return Err(error).with_context(|| format!("cannot clean up {}", site.keep().display()));
    }
    status
}

fn inhabit(
    scheduler: Scheduler,
    site: &mut Site,
    family: &mut Family,
    command: Vec<OsString>,
) -> anyhow::Result<u8> {
    match scheduler {
        Scheduler::Flux => flux::start(site, family)?,
        Scheduler::Slurm => slurm::start(site, family)?,
    }
    // So that the very first job is judged at submission.
    let ready = site
        .command("warren")
        .args(["plan", "-N1", "--dw", "#DW jobdw type=xfs capacity=1KiB name=ready"])
        .output()?;
    if ready.stdout.starts_with(b"wait") {
        remark(String::from_utf8_lossy(&ready.stdout).lines().next().unwrap_or_default());
    }

    let mut words = command.into_iter();
    let program = words.next().unwrap_or_else(|| {
        let nodes = counted(site.nodes.len() as u64, "node");
        remark(&format!("this shell is in a {} sandbox of {nodes}; `exit` ends it", scheduler.name()));
        slurm::demotion(site).filter(|_| scheduler == Scheduler::Slurm).inspect(|text| remark(text));
        std::env::var_os("SHELL").unwrap_or_else(|| "sh".into())
    });
    let mut command: Command = site.command(&program);
    command.args(words);
    if scheduler == Scheduler::Slurm {
        slurm::drop_privileges(&mut command);
    }
    let status = family.run(&mut command);

    match scheduler {
        Scheduler::Flux => flux::cancel_all(site)?,
        Scheduler::Slurm => slurm::cancel_all(site)?,
    }
    wind_down(site, family);
    status.with_context(|| format!("cannot run {}", program.display()))
}

/// Waits for the cancelled jobs' results to be copied out and their storage removed.
fn wind_down(site: &Site, family: &mut Family) {
    let (mut deadline, mut jobs) = (Instant::now() + WIND_DOWN, Vec::<JobSummary>::new());
    let _ = family.wait_until(None, || {
        let listing = site.command("warren").args(["jobs", "--json"]).output();
        jobs =
            listing.ok().and_then(|listing| serde_json::from_slice(&listing.stdout).ok()).unwrap_or_default();
        if jobs.iter().any(|job| job.state == "DataOut") {
            deadline = Instant::now() + WIND_DOWN;
        }
        jobs.iter().all(|job| job.state == "Kept") || Instant::now() > deadline
    });
    for job in jobs {
        remark(&match job.state.as_str() {
            "Kept" => {
                format!("the sandbox ends, and the data that job {} could not copy out goes with it", job.id)
            }
            state => format!("the sandbox ends with job {} in {state}: {}", job.id, job.reason),
        });
    }
}
