//! Taking one workflow through one state, by giving its nodes their tasks.
//!
//! It may be dropped at any moment, by an order that overtakes it or by a restart, and is then begun again.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::sleep;

use super::leftovers::{self, Leftover};
use super::link::Event;
use super::round::{NodeState, Round};
use super::shared;
use super::site::{Site, save_or_remove};
use super::tasks::{Job, Tasks};
use crate::agent::protocol::{Failure, FailureKind, Reply, Step, Task};
use crate::backend::records::{
    Outcome, Stored, Tables, VolumeRecord, WorkflowRecord, locked, note_usage, transitions,
};
use crate::lifecycle::State;
use crate::model::NodeName;

/// How often a state that is taking a while records its progress.
const REPORT_EVERY: Duration = Duration::from_millis(250);
/// How often a task's processes may be killed before it fails.
const MOST_STARTS: u32 = 8;
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(10))
    .with_max_delay(Duration::from_secs(1))
    .without_max_times();

/// What an order changes, if it makes the work under way pointless.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Attempt {
    state: State,
    deleting: bool,
    retries: u32,
}

impl Attempt {
    pub fn of(record: &WorkflowRecord) -> Self {
        Self { state: record.state, deleting: record.deleting, retries: record.retries }
    }
}

pub async fn run(site: Arc<Site>, record: WorkflowRecord) {
    let work = Work { site, record, round: Mutex::default() };
    for pause in PAUSES.build() {
        let attempted = tokio::select! {
            attempted = work.attempt() => attempted,
            never = work.keep_reporting() => match never {},
        };
        let Err(error) = attempted else { return };
        tracing::warn!("cannot take {} through {} yet: {error}", work.record.name, work.record.state);
        sleep(pause).await;
    }
}

/// Does what a node missed, whenever it returns.
pub async fn clean(site: Arc<Site>, leftover: Leftover) {
    let turn = tokio::sync::Mutex::default();
    tokio::select! {
        () = await_return(&site, &leftover, &turn) => {}
        never = shared::release_claims(&site, &leftover, &turn) => match never {},
    }
}

async fn await_return(
    site: &Site,
    Leftover { id, node, task, .. }: &Leftover,
    turn: &tokio::sync::Mutex<()>,
) {
    let (link, task) = (site.fleet.link(node), Arc::new(task.clone()));
    for pause in PAUSES.with_max_delay(Duration::from_secs(30)).build() {
        let mut events = link.perform(task.clone());
        let event = events.wait_for(|event| matches!(event, Event::Done(_))).await.map(|event| event.clone());
        let held = turn.lock().await;
        match event {
            Ok(Event::Done(Reply { failure: Some(failure), .. })) => {
                tracing::warn!("{node} cannot clean up after {}: {}", task.workflow, failure.message)
            }
            Ok(_) if site.results.write(|tables| leftovers::remove(tables, id)).is_ok() => return,
            _ => {}
        }
        drop(held);
        sleep(pause).await;
    }
}

struct Work {
    site: Arc<Site>,
    record: WorkflowRecord,
    round: Mutex<Round>,
}

impl Work {
    async fn attempt(&self) -> Stored<()> {
        let record = &self.record;
        let (uses, owned) = self
            .site
            .results
            .read(|tables| Ok((tables.uses(&record.name)?, tables.volumes_of(&record.name)?)))?;
        let job = Job { record, uses: &uses, owned: &owned };
        if record.is_ending() {
            return self.clean_up(&job).await;
        }
        if record.state != State::Setup || self.create_shared(&job).await? {
            self.perform(match record.state {
                State::Setup => job.make(),
                State::DataIn | State::DataOut => job.copy(&self.absent()),
                State::PreRun => job.mount(),
                State::PostRun => job.unmount(),
                State::Proposal | State::Teardown => Tasks::new(),
            })
            .await;
        }
        self.report(|tables, record, round| {
            for (used, sizes) in uses.iter().filter_map(|used| Some((used, round.used.get(&used.directive)?)))
            {
                note_usage(tables, record, used, sizes)?;
            }
            record.listing = round.listing.clone();
            record.outcome = match (record.write_error.clone(), round.outcome()) {
                (Some(message), _) if record.state > State::PreRun => {
                    Outcome::Failed { directive: None, message }
                }
                (_, outcome) => outcome,
            };
            match (record.state, &record.outcome) {
                (State::Setup, Outcome::Ready) => transitions::activate(tables, &record.name),
                _ => Ok(()),
            }
        })
    }

    /// Says whether all were created. In the round, a pool stands in for the nodes.
    async fn create_shared(&self, job: &Job<'_>) -> Stored<bool> {
        let nodes = Vec::from_iter(self.record.nodes.iter().map(|node| node.name.clone()));
        for volume in job.owned.iter().filter(|volume| !volume.kind.is_sliced()) {
            let pool = NodeName::from(volume.pool.as_deref().unwrap_or_default());
            let tell = |state| self.set(&pool, Some(state));
            tell(NodeState::Working);
            if let Err(failure) = shared::create(&self.site, volume, &nodes, tell).await? {
                tell(NodeState::Failed(Failure {
                    directive: self.record.maker_of(volume, job.uses),
                    ..failure
                }));
                return Ok(false);
            }
            self.set(&pool, None);
        }
        Ok(true)
    }

    async fn clean_up(&self, job: &Job<'_>) -> Stored<()> {
        self.perform(job.unmount()).await;
        // `warren volume cp` may be fetching what a failed copy-out has kept.
        for volume in job.owned {
            while !self
                .site
                .results
                .read(|tables| tables.users(&volume.id, Some(&self.record.name)))?
                .is_empty()
            {
                sleep(REPORT_EVERY).await;
            }
        }
        let missed = self.perform(job.release()).await;
        let mut orphans = Vec::new();
        for volume in job.owned.iter().filter(|volume| volume.csi.is_some()) {
            let is_claimed =
                missed.values().flat_map(|task| &task.parts).any(|part| part.volume.id == volume.id);
            if is_claimed || shared::delete(&self.site, volume, false).await.is_err() {
                orphans.push(VolumeRecord { name: None, workflow: None, ..volume.clone() });
            }
        }
        self.report(|tables, record, _| {
            missed.into_iter().try_for_each(|(node, task)| leftovers::add(tables, node, task))?;
            job.uses.iter().try_for_each(|used| tables.end_use(&record.name, &used.volume.id))?;
            record.outcome = Outcome::Ready;
            job.owned.iter().try_for_each(|volume| tables.remove_volume(&volume.id))?;
            orphans.iter().try_for_each(|orphan| tables.save_volume(orphan))
        })
    }

    /// Gives the tasks of the nodes that were passed over.
    async fn perform(&self, tasks: Tasks) -> Tasks {
        let is_about_mounts =
            tasks.values().any(|task| matches!(task.step, Step::Mount | Step::Unmount { .. }));
        let unfinished = tasks.keys().map(|node| (node.clone(), NodeState::Working)).collect();
        let lost_writes = std::mem::take(&mut locked(&self.round).lost_writes);
        *locked(&self.round) = Round { is_about_mounts, unfinished, lost_writes, ..Round::default() };
        let each: FuturesUnordered<_> =
            tasks.into_iter().map(|(node, task)| self.perform_on(node, task)).collect();
        each.filter_map(std::future::ready).collect().await
    }

    async fn perform_on(&self, node: NodeName, task: Task) -> Option<(NodeName, Task)> {
        let (mut task, mut starts) = (Arc::new(task), 0);
        for pause in PAUSES.build() {
            let Some(Reply { failure, lost_writes, progress, used, listing, .. }) =
                self.ask(&node, &task).await
            else {
                self.set(&node, None);
                return Some((node, Arc::unwrap_or_clone(task)));
            };
            locked(&self.round)
                .lost_writes
                .extend(lost_writes.into_iter().map(|(id, error)| (id, (node.clone(), error))));
            locked(&self.round).progress.extend(progress.map(|progress| (node.clone(), progress)));
            used.into_iter().for_each(|(directive, sizes)| {
                locked(&self.round).used.entry(directive).or_default().extend(sizes)
            });
            listing
                .into_iter()
                .for_each(|listing| locked(&self.round).listing.get_or_insert_default().add(*listing));
            starts +=
                u32::from(failure.as_ref().is_some_and(|failure| failure.kind == FailureKind::Interrupted));
            let state = failure.map(|failure| match failure.kind {
                FailureKind::Busy => NodeState::Waiting(failure.message),
                FailureKind::Interrupted if starts < MOST_STARTS => NodeState::Working,
                // Giving up on a clean-up would only leak what is left.
                _ if self.record.is_ending() => NodeState::Troubled(failure.message),
                _ => NodeState::Failed(failure),
            });
            let has_stopped = matches!(state, None | Some(NodeState::Failed(_)));
            self.set(&node, state);
            if has_stopped {
                break;
            }
            if matches!(task.step, Step::Unmount { .. }) && self.absent().contains(&node) {
                Arc::make_mut(&mut task).step = Step::Unmount { lazily: true };
            }
            sleep(pause).await;
        }
        None
    }

    /// `None` if the node is passed over. Its mounts and slices harm nobody, so no job waits for an agent that is
    /// away only to be rid of them.
    async fn ask(&self, node: &NodeName, task: &Arc<Task>) -> Option<Reply> {
        let mut events = self.site.fleet.link(node).perform(task.clone());
        while events.changed().await.is_ok() {
            let event = events.borrow_and_update().clone();
            match (event, &task.step) {
                (Event::Done(reply), _) => return Some(reply),
                (Event::Sent, _) => self.set(node, Some(NodeState::Working)),
                (Event::Progress(progress), _) => {
                    _ = locked(&self.round).progress.insert(node.clone(), progress)
                }
                (Event::Unreachable(_), Step::Unmount { .. } | Step::Release { .. }) => return None,
                // The other nodes are not held for one that the scheduler has given up on.
                (Event::Unreachable(_), Step::Copy { .. }) if self.absent().contains(node) => {
                    return Some(Reply::failed(
                        FailureKind::Error,
                        "it is down, so its slice was not copied",
                    ));
                }
                (Event::Unreachable(error), _) => {
                    self.set(node, Some(NodeState::Waiting(format!("its agent is unreachable: {error}"))))
                }
            }
        }
        Some(Reply::failed(FailureKind::Busy, "it has another task of this job to do first"))
    }

    fn absent(&self) -> BTreeSet<NodeName> {
        // A failed read only leaves the node to be waited for.
        self.site.results.read(|tables| tables.absent()).unwrap_or_default()
    }

    fn set(&self, node: &NodeName, state: Option<NodeState>) {
        let unfinished = &mut locked(&self.round).unfinished;
        match state {
            Some(state) => unfinished.insert(node.clone(), state),
            None => unfinished.remove(node),
        };
    }

    async fn keep_reporting(&self) -> Infallible {
        loop {
            sleep(REPORT_EVERY).await;
            // The next report says it all again.
            let _ = self.report(|_, record, round| {
                record.outcome = round.interim();
                Ok(())
            });
        }
    }

    /// Records how the round is going, and `change`, unless an order has overtaken this work.
    fn report(
        &self,
        change: impl FnOnce(Tables<'_>, &mut WorkflowRecord, &Round) -> Stored<()>,
    ) -> Stored<()> {
        let round = locked(&self.round);
        let is_current =
            |record: &WorkflowRecord| record.is_pending() && Attempt::of(record) == Attempt::of(&self.record);
        self.site.results.write(|tables| {
            self.mark_damage(tables, &round)?;
            let Some(before) = tables.workflow(&self.record.name)?.filter(is_current) else { return Ok(()) };
            let mut record = WorkflowRecord {
                progress: round.progress(),
                unfinished: round.unfinished(),
                ..before.clone()
            };
            change(tables, &mut record, &round)?;
            if record == before { Ok(()) } else { save_or_remove(tables, &record) }
        })
    }

    fn mark_damage(&self, tables: Tables<'_>, round: &Round) -> Stored<()> {
        if round.lost_writes.is_empty() {
            return Ok(());
        }
        for volume in tables.uses(&self.record.name)?.into_iter().map(|used| used.volume) {
            // An agent repeats the error, and a retry asks for what is left.
            let is_known = volume.damaged && self.record.retries > 0;
            if let Some((node, cause)) = round.lost_writes.get(&volume.id).filter(|_| !is_known) {
                let error = format!("data written to {} on {node} was lost: {cause}", volume.title());
                transitions::mark_damaged(tables, &volume.id, &error)?;
            }
        }
        Ok(())
    }
}
