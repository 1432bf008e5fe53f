//! `burst_buffer/lua`'s hooks. Each can be repeated, or killed at any moment.
//!
//! Nodes are first known in `pre_run`, so Setup, DataIn and PreRun all happen there. Whatever a hook
//! leaves undone, `warren reconcile` finishes.

use std::fmt::Write;
use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use super::enforce::{Change, is_placed};
use super::marker::Marker;
use super::session::{Session, hold_all};
use super::{queue, settings};
use crate::backend::local;
use crate::config::BackendKind;
use crate::engine::{Engine, Focus, Store};
use crate::lifecycle::{Desired, Job, NODE_PLACEHOLDER, Phase, State, Variables};
use crate::model::{JobId, Scheduler};

/// After this long in Proposal a job is parked, and its hook slot goes to another.
const PROPOSAL: Duration = Duration::from_secs(10);
/// How long a hook waits for the configuration, the records or slurmctld.
const OUTAGE: Duration = Duration::from_secs(900);

/// Makes sure that the job is either parked or kept to its pick before Slurm can start it.
///
/// Never fails, since Slurm would hold the job for an administrator. `pre_run` checks the nodes again.
pub(super) fn setup(id: JobId) -> Result<(), String> {
    if !queue::read(Some(id)).is_ok_and(|rows| rows.iter().any(is_placed)) {
        place(id).unwrap_or_else(|reason| hold_all(&reason, Some(id)));
    }
    Ok(())
}

/// Spares one job the wait for the timer. In a burst, the others are left to it: each would read the whole queue.
fn place(id: JobId) -> Result<(), String> {
    let state_dir = settings::load()?.config.state_dir.clone();
    let path = Store::directory(&state_dir).map_err(|error| error.to_string())?.join("setup.lock");
    let _alone = File::create(path).ok().filter(|lock| lock.try_lock().is_ok()).ok_or("its turn")?;

    let mut session = Session::open(Focus::Placing(id))?;
    session.look(None)?;
    if !matches!(session.engine().decision(id).desired, Desired::Schedule(_)) {
        let is_proposing = |job: Job| job.phase == Phase::Entering(State::Proposal);
        session
            .wait(Some(PROPOSAL), |engine| !(engine.can_see() && engine.job(id).is_some_and(is_proposing)))?;
        session.look(Some(id))?;
    }
    Ok(())
}

/// Runs inside slurmctld. It tells the TaskProlog that there are variables to fetch, and gives those
/// that can be foreseen, for the shell of `salloc`, which has no TaskProlog.
pub(super) fn paths(id: JobId, script: &Path, path_file: &Path) -> Result<(), String> {
    let mut lines = format!("WARREN_JOB={id}\n");
    for (name, value) in foreseen(id, script).unwrap_or_default() {
        let _ = writeln!(lines, "{name}={}", value.replace(NODE_PLACEHOLDER, local::FIRST_NODE));
    }
    // From 24.11, Slurm does not make this directory for the tasks of an array.
    let written =
        path_file.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path_file, lines));
    written.map_err(|error| format!("cannot write {}: {error}", path_file.display()))
}

fn foreseen(id: JobId, script: &Path) -> Option<Variables> {
    let settings = settings::load().ok().filter(|settings| settings.config.backend == BackendKind::Local)?;
    let marker = Marker::find(&String::from_utf8_lossy(&fs::read(script).ok()?))?;
    let directives = settings.rules.ok()?.validate(&marker.source).ok()?;
    Some(local::variables(&settings.config, &Scheduler::Slurm.workflow(id), &directives))
}

/// An error makes Slurm requeue the job, which is right only for wrong nodes; one that failed is cancelled first.
pub(super) fn pre_run(id: JobId) -> Result<(), String> {
    persist(|| {
        let mut session = Session::open(Focus::Placing(id))?;
        let rows = session.look(None)?;
        let is_preparing = |engine: &Engine| {
            let decision = engine.decision(id);
            decision.failure.is_none()
                && decision.desired == Desired::Occupy
                && engine.job(id).is_some_and(|job| job.ended.is_none())
        };
        if let Err(reason) = &session.settings().rules
            && session.engine().job(id).is_none_or(|job| job.is_over())
        {
            return Err(reason.clone());
        }
        session.wait(None, |engine| !is_preparing(engine))?;
        let decision = session.engine().decision(id);
        Ok(match (decision.failure, decision.desired, rows.iter().find(|row| row.job() == id)) {
            (None, Desired::Run(_), Some(row)) => Ok(Change::started(row).apply(row)?),
            (Some(failure), ..) => session.look(None).map(|_| Err(failure.to_string()))?,
            (None, Desired::Misplaced(reason), _) => Err(reason.to_string()),
            (None, ..) => Err(decision
                .waiting
                .map_or("Warren has no storage for this job".into(), |why| why.to_string())),
        })
    })?
}

pub(super) fn post_run(id: JobId) -> Result<(), String> {
    follow(id, |job| matches!(job.phase, Phase::Running | Phase::Entering(State::PostRun)));
    Ok(())
}

/// The error becomes the job's reason in `squeue`. Slurm then calls `teardown`, which leaves kept data alone.
pub(super) fn data_out(id: JobId) -> Result<(), String> {
    let job = follow(id, |job| {
        matches!(job.phase, Phase::Running | Phase::Entering(State::PostRun | State::DataOut))
    });
    job.and_then(|job| job.failure).map_or(Ok(()), |failure| Err(failure.to_string()))
}

/// Slurm also hurries a teardown after a restart or a failed hook, so `hurry` abandons nothing.
pub(super) fn teardown(id: JobId) -> Result<(), String> {
    follow(id, |job| !job.released && job.phase != Phase::Done);
    Ok(())
}

/// Drives a job that has ended, for as long as `is_under_way`.
fn follow(id: JobId, is_under_way: impl Fn(&Job) -> bool) -> Option<Job> {
    let followed = persist(|| {
        let mut session = Session::open(Focus::Following(id))?;
        session.look_at(id)?;
        let is_done = |job: Job| job.ended.is_none() || !(is_under_way(&job) || job.undrained.is_some());
        session.wait(None, |engine| engine.job(id).is_none_or(is_done))?;
        Ok(session.engine().job(id))
    });
    followed.inspect_err(|message| tracing::warn!("job {id}: {message}")).ok()?
}

/// Tries again for as long as an outage may pass.
fn persist<T>(attempt: impl Fn() -> Result<T, String>) -> Result<T, String> {
    let mut failing_since = None;
    loop {
        let began = Instant::now();
        let reason = match attempt() {
            Ok(result) => return Ok(result),
            Err(reason) => reason,
        };
        // An attempt that ran for a while had got past the last outage.
        failing_since = failing_since.filter(|_| began.elapsed() < OUTAGE / 4);
        if failing_since.get_or_insert_with(Instant::now).elapsed() > OUTAGE {
            return Err(format!("Warren gave up waiting for {reason}"));
        }
        std::thread::sleep(Duration::from_secs(1));
    }
}
