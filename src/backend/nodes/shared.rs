//! Creating and deleting the volumes of CSI pools, and releasing the claims of dead nodes. One agent makes each
//! such call for all.
//!
//! A volume that cannot be deleted at once becomes an *orphan*: a record with no name and no workflow, which
//! keeps its space in the ledger and holds up no job.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::leftovers::{self, Leftover};
use super::link::Event;
use super::round::NodeState;
use super::site::Site;
use crate::agent::protocol::{Control, Failure, FailureKind, Part, Reply, Step, Task};
use crate::backend::records::{CsiVolume, Storage, Stored, Tables, VolumeRecord, locked};
use crate::config::PoolKind;
use crate::csi::{Name, Wanted};
use crate::model::{NodeName, Owner, PoolName, Segments, hostlist};

/// How often a driver may fail to create a volume before the job does.
const MOST_FAILURES: u32 = 8;
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_secs(2))
    .without_max_times();
/// For what no job is waiting for.
const LONG_PAUSES: ExponentialBuilder = PAUSES.with_max_delay(Duration::from_secs(30));

const NO_CONTROLLER: &str = "no node that can reach the volume runs the CSI driver's controller service";

/// Creates the volume where the job's `nodes` can reach it. `tell` hears why that is taking a while.
pub async fn create(
    site: &Site,
    volume: &VolumeRecord,
    nodes: &[NodeName],
    tell: impl Fn(NodeState),
) -> Stored<Result<(), Failure>> {
    let (Some(pool), None) = (&volume.pool, volume.handle()) else { return Ok(Ok(())) };
    let (mut csi, mut may_exist, mut failures) = (volume.csi.clone(), volume.csi.is_some(), 0);
    let mut pauses = PAUSES.build();
    loop {
        if csi.is_none() {
            csi = plan(site, pool, volume, nodes);
            // This is the only evidence that there may be something to delete, so it is flushed.
            site.records().write(|tables| save(tables, &volume.id, csi.clone()))?;
        }
        let failure = match &csi {
            None => busy(NO_CONTROLLER),
            Some(csi @ CsiVolume { wanted, creator, .. }) => {
                let task =
                    task(format!("csi-{}", volume.id), volume.owner, pool, Control::Create(wanted.clone()));
                match ask(site, creator, task, || may_exist = true).await {
                    Ok(Reply { created: Some(handle), .. }) => {
                        let csi = Some(CsiVolume { handle: Some(*handle), ..csi.clone() });
                        return site.results.write(|tables| save(tables, &volume.id, csi)).map(Ok);
                    }
                    Ok(_) => busy(format!("{creator} did not say which volume it created")),
                    Err(failure) => failure,
                }
            }
        };
        failures += u32::from(failure.kind == FailureKind::Interrupted);
        match failure.kind {
            FailureKind::Busy => tell(NodeState::Waiting(failure.message)),
            FailureKind::Interrupted if failures < MOST_FAILURES => tell(NodeState::Waiting(failure.message)),
            FailureKind::Refused if !may_exist => {
                return site.results.write(|tables| save(tables, &volume.id, None)).map(|()| Err(failure));
            }
            _ => return Ok(Err(failure)),
        }
        may_exist |= csi.is_some();
        sleep(pauses.next().unwrap_or_default()).await;
    }
}

/// `None` until there is a node to ask.
fn plan(site: &Site, pool: &PoolName, volume: &VolumeRecord, nodes: &[NodeName]) -> Option<CsiVolume> {
    let name = Name::try_from(format!("warren-{}-{}", site.opening().site, volume.id)).ok()?;
    site.fleet.with_drivers(pool, |drivers| {
        let topology = nodes.iter().find_map(|node| drivers.place_of(node))?.clone();
        let creator = drivers.controller(std::slice::from_ref(&topology), nodes)?.clone();
        Some(CsiVolume { wanted: Wanted { name, bytes: volume.total(), topology }, creator, handle: None })
    })
}

fn save(tables: Tables<'_>, id: &str, csi: Option<CsiVolume>) -> Stored<()> {
    let changed = tables.volume(id)?.filter(|volume| volume.csi != csi);
    changed.map_or(Ok(()), |volume| tables.save_volume(&VolumeRecord { csi, ..volume }))
}

/// One attempt, which fails while a node may still have the volume mounted. A driver does not see the calls that
/// are under way on other nodes, so unless `by_any_node`, only the node that began a creation undoes it.
pub async fn delete(site: &Site, volume: &VolumeRecord, by_any_node: bool) -> Result<(), Failure> {
    let (Some(pool), Some(CsiVolume { wanted, creator, handle })) = (&volume.pool, &volume.csi) else {
        return Ok(());
    };
    let leftovers = site.results.read(leftovers::all).map_err(busy)?;
    let claims =
        leftovers.iter().filter(|leftover| leftover.claims().any(|part| part.volume.id == volume.id));
    let claimants = hostlist::encode(claims.map(|leftover| &leftover.node));
    if !claimants.is_empty() {
        return Err(busy(format!("it may still be mounted on {claimants:.200}")));
    }
    let (control, places) = match handle {
        Some(handle) => (Control::Delete(handle.clone()), handle.topology.clone()),
        None => (Control::Discard(wanted.clone()), vec![wanted.topology.clone()]),
    };
    let node = match handle.is_some() || by_any_node {
        true => controller(site, pool, &places, std::slice::from_ref(creator))?,
        false => creator.clone(),
    };
    ask(site, &node, task(format!("csi-{}", volume.id), volume.owner, pool, control), || ()).await.map(drop)
}

/// Deletes an orphan, however long that takes.
pub async fn dispose(site: Arc<Site>, volume: VolumeRecord) {
    let (Some(pool), Some(CsiVolume { wanted, .. })) = (&volume.pool, &volume.csi) else { return };
    let began = Instant::now();
    for pause in LONG_PAUSES.build() {
        let by_any_node = release_after(&site, pool).is_some_and(|limit| began.elapsed() >= limit);
        let forget = |()| site.results.write(|tables| tables.remove_volume(&volume.id)).map_err(busy);
        let Err(Failure { message, .. }) = delete(&site, &volume, by_any_node).await.and_then(forget) else {
            break;
        };
        let problem =
            format!("pool {pool} has yet to delete {}, and Warren keeps trying: {message}", wanted.name);
        locked(&site.undeleted).insert(volume.id.clone(), problem);
        sleep(pause).await;
    }
    locked(&site.undeleted).remove(&volume.id);
}

/// Gives a node its pools' time to come back and unmount, and then detaches its volumes from elsewhere. `turn`
/// is held meanwhile, so that the node is not put to use again with such a call under way.
pub async fn release_claims(site: &Site, leftover: &Leftover, turn: &Mutex<()>) -> Infallible {
    let limits: Option<Vec<_>> = leftover.claims().map(|part| release_after(site, &part.pool)).collect();
    if let Some(limit) = limits.and_then(|limits| limits.into_iter().max()) {
        sleep(limit).await;
        for pause in LONG_PAUSES.build() {
            let released = async {
                let _turn = turn.lock().await;
                for part in leftover.claims() {
                    detach(site, leftover, part).await?;
                }
                site.results.write(|tables| leftovers::release(tables, leftover)).map_err(busy)
            };
            let Err(Failure { message, .. }) = released.await else { break };
            tracing::warn!("cannot release the claims of {} yet: {message}", leftover.node);
            sleep(pause).await;
        }
    }
    std::future::pending().await
}

async fn detach(site: &Site, Leftover { id, node, .. }: &Leftover, part: &Part) -> Result<(), Failure> {
    let look = |tables: Tables<'_>| {
        // Only the agent may be away. The last job to leave the node releases it.
        for user in tables.users(&part.volume.id, None)? {
            if tables.workflow(&user)?.is_some_and(|user| user.nodes.iter().any(|used| used.name == *node)) {
                return Ok(None);
            }
        }
        leftovers::node_id(tables, &part.pool, node)
    };
    let (Some(volume), Some(node_id)) = (&part.csi, site.results.read(look).map_err(busy)?) else {
        return Ok(());
    };
    let caller = controller(site, &part.pool, &volume.topology, &[])?;
    let control = Control::Detach { volume: volume.clone(), node_id };
    ask(site, &caller, task(format!("detach-{id}"), part.volume.owner, &part.pool, control), || ())
        .await
        .map(drop)
}

/// `None` is never.
fn release_after(site: &Site, pool: &PoolName) -> Option<Duration> {
    let PoolKind::Csi(settings) = &site.opening().config.pools.get(pool)?.kind else { return None };
    settings.release_after
}

fn controller(
    site: &Site,
    pool: &PoolName,
    places: &[Segments],
    preferred: &[NodeName],
) -> Result<NodeName, Failure> {
    let found = site.fleet.with_drivers(pool, |drivers| drivers.controller(places, preferred).cloned());
    found.ok_or_else(|| busy(NO_CONTROLLER))
}

fn task(workflow: String, owner: Owner, pool: &PoolName, control: Control) -> Task {
    Task { workflow, owner, parts: Vec::new(), step: Step::Control { pool: pool.clone(), control } }
}

fn busy(why: impl ToString) -> Failure {
    Failure { kind: FailureKind::Busy, directive: None, message: why.to_string() }
}

/// `on_repeat` hears that the task has been sent again, to an agent that may have begun it.
async fn ask(
    site: &Site,
    node: &NodeName,
    task: Task,
    mut on_repeat: impl FnMut(),
) -> Result<Reply, Failure> {
    let mut events = site.fleet.link(node).perform(task.into());
    while events.changed().await.is_ok() {
        let event = events.borrow_and_update().clone();
        match event {
            Event::Done(Reply { failure: Some(failure), .. }) => {
                return Err(Failure { message: format!("on {node}, {}", failure.message), ..failure });
            }
            Event::Done(reply) => return Ok(reply),
            Event::Unreachable(error) => {
                return Err(busy(format!("the agent on {node} is unreachable: {error}")));
            }
            Event::Sent | Event::Progress(_) => on_repeat(),
        }
    }
    Err(busy("a later task has overtaken this one"))
}
