//! One process's use of the engine: look at Slurm, turn, enforce, and wait.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::enforce::{Change, order_nodes};
use super::queue::{self, Row};
use super::snapshot::SnapshotFile;
use super::{listing, nodes, settings};
use crate::directive::Command;
use crate::engine::{Engine, Focus, Input, Notify, Query, Question, Runtime, Settings, Store, now};
use crate::lifecycle::{Decision, Job, Phase, Stage, State};
use crate::model::{Cluster, JobId, Moment};

/// How soon a waiting process notices what another has written in the records.
const TICK: Duration = Duration::from_millis(500);
/// How long a pass waits for the work that it has begun. The next carries on with it.
const PASS: Duration = Duration::from_secs(3);
/// Longer than a back end takes to answer or to give up, unless its first lists are very long.
pub(super) const BACK_END: Duration = Duration::from_secs(60);
pub(super) const HEARTBEAT: &str = "reconciled";

enum Event {
    Wake(Option<Input>),
    Answer(Result<Value, String>),
}

impl Notify for Sender<Event> {
    fn wake(&self, input: Option<Input>) {
        // No one is listening once the hook has returned.
        let _ = self.send(Event::Wake(input));
    }

    fn answer(&self, _: u64, answer: Result<Value, String>) {
        let _ = self.send(Event::Answer(answer));
    }
}

/// Every error completes "waiting for ...".
pub(super) struct Session {
    runtime: Runtime,
    events: Receiver<Event>,
    inputs: Vec<Input>,
    answer: Option<Result<Value, String>>,
    wake_at: Option<Moment>,
}

fn slurm(error: String) -> String {
    format!("Slurm: {error}")
}

impl Session {
    pub fn open(focus: Focus) -> Result<Self, String> {
        Self::open_with(settings::load()?, focus)
    }

    fn open_with(mut settings: Settings, focus: Focus) -> Result<Self, String> {
        settings.focus = focus;
        let (sender, events) = channel();
        let runtime = Runtime::open(settings, Arc::new(sender)).map_err(|error| error.to_string())?;
        let mut session = Self { runtime, events, inputs: Vec::new(), answer: None, wake_at: None };
        session.turn()?;
        match session.wait(Some(BACK_END), |engine| !engine.is_starting())? {
            true => Ok(session),
            false => Err("the storage system, which does not answer".into()),
        }
    }

    pub fn engine(&self) -> &Engine {
        &self.runtime.engine
    }

    pub fn settings(&self) -> &Settings {
        self.engine().settings()
    }

    fn turn(&mut self) -> Result<(), String> {
        let output = self.runtime.turn(&mut self.inputs).map_err(|error| error.to_string())?;
        self.wake_at = output.wake_at;
        if !output.nodes.is_empty() {
            output
                .nodes
                .iter()
                .filter_map(|order| order_nodes(order).err())
                .for_each(|error| tracing::warn!("{error}"));
            self.inputs.extend(nodes::read(false).map(|(cluster, _)| Input::Cluster(Arc::new(cluster))));
        }
        Ok(())
    }

    /// Turns until `is_done`, and says whether that came about within `limit`.
    pub fn wait(
        &mut self,
        limit: Option<Duration>,
        is_done: impl Fn(&Engine) -> bool,
    ) -> Result<bool, String> {
        self.wait_for(limit, |session| is_done(session.engine()))
    }

    fn wait_for(&mut self, limit: Option<Duration>, is_done: impl Fn(&Self) -> bool) -> Result<bool, String> {
        let began = Instant::now();
        while !is_done(self) {
            if limit.is_some_and(|limit| began.elapsed() > limit) {
                return Ok(false);
            }
            let patience =
                self.wake_at.map_or(TICK, |due| due.since(now()).clamp(Duration::from_millis(1), TICK));
            for event in self.events.recv_timeout(patience).into_iter().chain(self.events.try_iter()) {
                match event {
                    Event::Wake(input) => self.inputs.extend(input),
                    Event::Answer(answer) => self.answer = Some(answer),
                }
            }
            self.turn()?;
        }
        Ok(true)
    }

    /// Reports the whole queue, plans, and enforces every decision. `leaving_setup` is the job, if any,
    /// whose `setup` hook is about to return.
    pub fn look(&mut self, leaving_setup: Option<JobId>) -> Result<Vec<Row>, String> {
        // Otherwise an older view of the queue could be reported, or enforced, after a newer one.
        let state_dir = self.settings().config.state_dir.clone();
        let path = Store::directory(&state_dir).map_err(|error| error.to_string())?.join("queue.lock");
        let lock = File::create(&path).and_then(|lock| lock.lock().map(|()| lock));
        let _lock = lock.map_err(|error| format!("{}: {error}", path.display()))?;

        let looked = now();
        let rows = queue::read(None).map_err(slurm)?;
        let (cluster, busy) =
            nodes::read(rows.iter().any(|row| !row.wanted.reservations.is_empty())).map_err(slurm)?;
        let cluster = Arc::new(cluster);
        let mut upstreams =
            queue::upstreams(&rows, rows.iter().filter(|row| self.destroys(row)).map(Row::job));
        self.inputs.extend([Input::Cluster(cluster.clone()), Input::Busy(busy)]);
        for row in &rows {
            let submission = row.submission(upstreams.remove(&row.job()).unwrap_or_default());
            self.inputs.extend(
                submission.zip(row.stage(looked.0 / 1000)).map(|(job, stage)| Input::Job(job.into(), stage)),
            );
        }
        self.inputs.push(Input::Census(rows.iter().map(Row::job).collect()));
        self.turn()?;

        enforce(&rows, &cluster, leaving_setup, |job| self.engine().decision(job));
        let snapshot = self.engine().current_snapshot();
        if self.settings().focus == Focus::Everything || snapshot.is_some() {
            let written = SnapshotFile::in_state_dir(&state_dir).write(snapshot, looked);
            written
                .unwrap_or_else(|error| tracing::warn!("cannot write the snapshot for submission: {error}"));
        }
        Ok(rows)
    }

    fn destroys(&self, row: &Row) -> bool {
        let directives = || self.settings().rules.as_ref().ok()?.validate(&row.marker.as_ref()?.source).ok();
        directives()
            .into_iter()
            .flatten()
            .any(|directive| matches!(directive.command(), Command::DestroyPersistent { .. }))
    }

    /// Reports one job that has left its nodes, once its tasks are gone.
    pub fn look_at(&mut self, job: JobId) -> Result<(), String> {
        let began = Instant::now();
        loop {
            let row = queue::read(Some(job)).map_err(slurm)?.pop();
            let Some((row, submission)) =
                row.as_ref().and_then(|row| Some((row, row.submission(BTreeSet::new())?)))
            else {
                return Ok(());
            };
            if let Some(stage) = row.stage(now().0 / 1000) {
                self.inputs.push(Input::Job(submission.into(), stage));
                return self.turn();
            }
            std::thread::sleep(
                (began.elapsed() / 4).clamp(Duration::from_millis(20), Duration::from_secs(5)),
            );
        }
    }

    /// Looks, and then sees through whatever the back end can do at once and no hook is waiting for.
    pub fn pass(&mut self) -> Result<(), String> {
        self.look(None)?;
        let is_quiet = |engine: &Engine| {
            let is_brief = |job: &Job| match job.phase {
                Phase::Entering(State::Proposal) | Phase::Deleting { .. } => true,
                Phase::Entering(_) | Phase::Collecting => {
                    job.ended.is_some() && job.spec().changes_a_volume()
                }
                _ => false,
            };
            let is_fresh = |job: &&Job| now().since(job.since) < PASS && !job.is_stuck();
            !(engine.is_applying() || engine.can_see() && engine.jobs().filter(is_fresh).any(is_brief))
        };
        if !is_quiet(self.engine()) {
            self.wait(Some(PASS), is_quiet)?;
            self.look(None)?;
        }
        self.wait(Some(PASS), |engine| !engine.is_applying())?;
        listing::write(self.engine())
            .unwrap_or_else(|error| tracing::warn!("cannot list the jobs for bbstat: {error}"));
        Ok(())
    }

    pub fn ask(&mut self, caller: u32, query: Query) -> Result<Result<Value, String>, String> {
        self.inputs.push(Input::Question(Question { ticket: 0, caller, query }));
        self.turn()?;
        self.wait_for(Some(BACK_END), |session| session.answer.is_some())?;
        self.answer.take().ok_or_else(|| "the storage system, which does not answer".into())
    }
}

fn enforce(
    rows: &[Row],
    cluster: &Cluster,
    leaving_setup: Option<JobId>,
    decision: impl Fn(JobId) -> Decision,
) {
    let seconds = now().0 / 1000;
    let is_live =
        |row: &&Row| row.marker.is_some() && !matches!(row.stage(seconds), None | Some(Stage::Ended(_)));
    let change =
        |row: &Row| Change::of(row, &decision(row.job()), cluster, leaving_setup == Some(row.job()), seconds);
    let mut changes: Vec<_> = rows.iter().filter(is_live).map(|row| (row, change(row))).collect();
    changes.sort_by_key(|(_, change)| change.releases());
    for (row, change) in changes {
        // Most likely it has just started or ended. The next look will see.
        change.apply(row).unwrap_or_else(|error| tracing::debug!("job {}: {error}", row.label()));
    }
}

/// With no engine, every queued job with directives waits and says why.
pub(super) fn hold_all(reason: &str, leaving_setup: Option<JobId>) {
    match queue::read(leaving_setup) {
        Ok(rows) => enforce(&rows, &Cluster::default(), leaving_setup, |_| Decision::on_hold(reason)),
        Err(error) => tracing::warn!("{error}"),
    }
}

/// One pass over every job, for the timer.
pub fn reconcile(config: &Path) -> Result<(), String> {
    let session =
        settings::load_from(config).and_then(|settings| Session::open_with(settings, Focus::Everything));
    let mut session = session.inspect_err(|reason| hold_all(reason, None))?;
    settings::remember(config)
        .unwrap_or_else(|error| tracing::debug!("cannot keep a copy of the configuration: {error}"));
    session.pass()?;
    SnapshotFile::in_state_dir(&session.settings().config.state_dir)
        .stamp(HEARTBEAT, now())
        .map_err(|error| format!("its state_dir: {error}"))
}
