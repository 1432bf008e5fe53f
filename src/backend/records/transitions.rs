//! What each order does to the records: DWS's rules, strictly kept. Nothing here touches storage.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::record::{JobNode, Outcome, Unfinished, VolumeRecord, WorkflowRecord};
use super::store::{Stored, Tables};
use super::volumes;
use crate::backend::{Fault, Opening};
use crate::directive::Command;
use crate::lifecycle::{Proposal, State};
use crate::model::{
    Abilities, Bytes, Claim, FsType, NodeName, Pool, PoolName, Topology, VolumeName, VolumeState,
    WorkflowName, counted,
};
use crate::slice::is_plain;

fn refuse<T>(reason: String) -> Result<T, Fault> {
    Err(Fault::Refused(reason))
}

pub fn create(
    tables: Tables<'_>,
    opening: &Opening,
    abilities: &Abilities,
    name: &WorkflowName,
    proposal: &Proposal,
    groups: &[u32],
) -> Result<(), Fault> {
    let Proposal { job, owner, directives, symbols, output } = proposal.clone();
    match tables.workflow(name)? {
        Some(old) if old.deleting => return Err(Fault::Transient(format!("{name} is still being deleted"))),
        Some(old) if (old.owner, &old.directives) == (owner, &directives) => return Ok(()),
        Some(_) => return refuse(format!("{name} already exists, with another owner or other directives")),
        None => check_plain(name)?,
    }
    if let Some(only) = abilities.only_user.filter(|only| *only != owner.uid) {
        return refuse(format!(
            "without root, the local back end serves only uid {only}, not uid {}",
            owner.uid
        ));
    }
    let record = WorkflowRecord {
        name: name.clone(),
        scheduler: opening.scheduler,
        namespace: opening.config.namespace.clone(),
        job,
        owner,
        directives,
        global_roots: opening.config.global_roots.clone(),
        nodes: Vec::new(),
        state: State::Proposal,
        deleting: false,
        forced: false,
        outcome: Outcome::Ready,
        progress: None,
        starts: 0,
        write_error: None,
        retries: 0,
        dropped: Vec::new(),
        unfinished: Unfinished::default(),
        symbols,
        output,
        redirect: None,
        is_visit: false,
        usage: BTreeMap::new(),
        listing: None,
    };
    for (position, command) in record.commands() {
        if let Some((kind, bytes)) = command.new_volume().filter(|_| !abilities.pools.is_empty())
            && let Err(error) =
                Pool::choose(&abilities.pools, kind, bytes, record.directives[position].profile())
        {
            return refuse(error.to_string());
        }
        match command {
            Command::CreatePersistent { name, capacity: None, .. } => {
                return refuse(format!("this back end needs a capacity for {name}"));
            }
            Command::CreatePersistent { name, kind, .. } => {
                if tables.volume_named(&record.namespace, name)?.is_some() {
                    return refuse(format!("persistent volume {name} already exists"));
                }
                tables.save_volume(&new_volume(tables, &record, Some(name), *kind)?)?;
            }
            Command::PersistentDw { name } => drop(volumes::usable(tables, &record, position, name, groups)?),
            Command::DestroyPersistent { name } => drop(own_volume(tables, &record, name)?),
            Command::Container { .. } | Command::Site => {
                let text = record.directives[position].text();
                return refuse(format!("this site's storage cannot do `{text:.80}`; remove that line"));
            }
            Command::JobDw { .. }
            | Command::CopyIn { .. }
            | Command::CopyOut { .. }
            | Command::Kept { .. }
            | Command::List { .. } => {}
        }
    }
    Ok(tables.save_workflow(&record)?)
}

pub fn set_up(
    tables: Tables<'_>,
    record: &mut WorkflowRecord,
    claim: &Claim,
    topology: &Topology,
    groups: &[u32],
    client: impl Fn(&VolumeRecord) -> Option<NodeName>,
) -> Result<(), Fault> {
    if record.state == State::Setup {
        return Ok(());
    }
    check_next(record, State::Setup)?;
    let rabbits = claim.allotments.iter().flat_map(|allotment| allotment.counts.keys());
    if let Some(unknown) = rabbits.clone().find(|rabbit| topology.position(rabbit).is_none()) {
        return refuse(format!("there is no storage on {unknown}"));
    }
    rabbits
        .map(|rabbit| &**rabbit)
        .chain(claim.nodes.iter().map(|node| &**node))
        .try_for_each(check_plain)?;
    let (mut nodes, is_visit) = (place_nodes(&claim.nodes, topology), claim.nodes.is_empty());
    for (position, command) in record.commands() {
        let allot = |volume: VolumeRecord| {
            let found = claim.allotments.iter().find(|allotment| allotment.directive == position);
            let Some(allotment) = found.filter(|found| found.counts.values().any(|count| *count > 0)) else {
                return refuse(format!("no space is allotted to `{}`", record.directives[position].text()));
            };
            let rabbit = allotment.counts.keys().find_map(|rabbit| topology.position(rabbit));
            let pool = rabbit.and_then(|rabbit| PoolName::among(&topology.rabbits()[rabbit].labels));
            let volume =
                VolumeRecord { bytes: allotment.bytes, counts: allotment.counts.clone(), pool, ..volume };
            tables.save_volume(&volume)?;
            Ok(volume)
        };
        let (name, volume) = match command {
            Command::JobDw { name, kind, .. } => (name, allot(new_volume(tables, record, None, *kind)?)?),
            Command::PersistentDw { name } => {
                match volumes::usable(tables, record, position, name, groups)? {
                    volume if volume.state == VolumeState::Active => (name, volume),
                    volume => {
                        return refuse(format!("persistent volume {name} is {:?}, not Active", volume.state));
                    }
                }
            }
            Command::CreatePersistent { name, .. } => {
                allot(volumes::usable(tables, record, position, name, &[])?)?;
                continue;
            }
            Command::Kept { workflow, name } => {
                let (volume, keepers) = volumes::kept(tables, record, workflow, name)?;
                nodes = if volume.kind.is_sliced() { keepers } else { Vec::new() };
                (name, volume)
            }
            _ => continue,
        };
        if nodes.is_empty() {
            nodes = volumes::visitors(&volume, &client)?;
        }
        check_reach(name, &volume, &nodes)?;
        tables.begin_use(&record.name, position, &volume.id)?;
    }
    (record.state, record.nodes, record.is_visit) = (State::Setup, nodes, is_visit);
    begin(tables, record)
}

pub fn advance(tables: Tables<'_>, record: &mut WorkflowRecord, state: State) -> Result<(), Fault> {
    match state {
        _ if state == record.state => return Ok(()),
        State::Teardown if record.deleting => return Ok(()),
        State::Teardown => {}
        State::Setup => return refuse(format!("{} cannot go to Setup without a layout", record.name)),
        _ => check_next(record, state)?,
    }
    record.state = state;
    begin(tables, record)
}

pub fn force(record: &mut WorkflowRecord, nodes: &[NodeName]) -> Result<(), Fault> {
    // Here PostRun is ready as soon as nothing is mounted.
    if record.state == State::PostRun {
        return Ok(());
    }
    if record.deleting || !matches!(record.state, State::Setup | State::PreRun) {
        return refuse(format!(
            "{} is in {}; only Setup and PreRun can be forced",
            record.name, record.state
        ));
    }
    let kept: BTreeSet<_> = nodes.iter().collect();
    record.dropped.extend(record.nodes.extract_if(.., |node| !kept.contains(&node.name)));
    record.unfinished = Unfinished::default();
    record.forced |= record.outcome != Outcome::Ready;
    record.outcome = Outcome::Ready;
    Ok(())
}

pub fn retry(tables: Tables<'_>, record: &mut WorkflowRecord, to: Option<&String>) -> Result<(), Fault> {
    if !matches!(record.outcome, Outcome::Failed { .. }) {
        return Ok(());
    }
    (record.write_error, record.retries, record.redirect) = (None, record.retries + 1, to.cloned());
    begin(tables, record)
}

pub fn delete(tables: Tables<'_>, record: &mut WorkflowRecord) -> Result<(), Fault> {
    if record.deleting {
        return retry(tables, record, None);
    }
    record.deleting = true;
    begin(tables, record)
}

/// Starts the record's state afresh. One with nothing to do is ready at once.
fn begin(tables: Tables<'_>, record: &mut WorkflowRecord) -> Result<(), Fault> {
    (record.progress, record.starts, record.unfinished) = (None, 0, Unfinished::default());
    if record.state == State::Teardown && !record.deleting {
        match take_effect(tables, record) {
            Err(Fault::Refused(message)) => {
                let destroys = |command: &Command| matches!(command, Command::DestroyPersistent { .. });
                let directive = record.commands().position(|(_, command)| destroys(command));
                record.outcome = Outcome::Failed { directive, message };
                return Ok(());
            }
            other => other?,
        }
    }
    let has_work = if record.is_ending() {
        mark_for_removal(tables, &record.name)?
    } else {
        let is_about_mounts = matches!(record.state, State::PreRun | State::PostRun);
        !(record.is_visit && is_about_mounts)
            && record.commands().any(|(_, command)| acts_in(command, record.state))
    };
    record.outcome = if has_work { Outcome::Working(String::new()) } else { Outcome::Ready };
    Ok(())
}

fn acts_in(command: &Command, state: State) -> bool {
    matches!(
        (command, state),
        (Command::JobDw { .. } | Command::CreatePersistent { .. }, State::Setup)
            | (Command::CopyIn { .. }, State::DataIn)
            | (Command::JobDw { .. } | Command::PersistentDw { .. }, State::PreRun | State::PostRun)
            | (Command::CopyOut { .. } | Command::List { .. }, State::DataOut)
    )
}

/// Teardown frees a finished volume from its creator, and ties one that is to be destroyed to its destroyer.
fn take_effect(tables: Tables<'_>, record: &WorkflowRecord) -> Result<(), Fault> {
    keep_created(tables, &record.name)?;
    for (_, command) in record.commands() {
        let Command::DestroyPersistent { name } = command else { continue };
        let Some(volume) = own_volume(tables, record, name)? else { continue };
        let holder = volume.workflow.clone().filter(|holder| *holder != record.name);
        if let Some(user) = tables.users(&volume.id, Some(&record.name))?.pop().or(holder) {
            return refuse(format!("persistent volume {name} cannot be destroyed while {user} uses it"));
        }
        let workflow = Some(record.name.clone());
        tables.save_volume(&VolumeRecord { workflow, state: VolumeState::Destroying, ..volume })?;
    }
    Ok(())
}

/// Lets the persistent volumes that a workflow has finished making outlive it.
pub fn keep_created(tables: Tables<'_>, workflow: &str) -> Stored<()> {
    let made = |volume: &VolumeRecord| volume.name.is_some() && volume.state == VolumeState::Active;
    let mut kept = tables.volumes_of(workflow)?.into_iter().filter(made);
    kept.try_for_each(|volume| tables.save_volume(&VolumeRecord { workflow: None, ..volume }))
}

/// Opens a newly made persistent volume to its users.
pub fn activate(tables: Tables<'_>, workflow: &str) -> Stored<()> {
    let mut made = tables.volumes_of(workflow)?.into_iter().filter(|volume| volume.name.is_some());
    made.try_for_each(|volume| tables.save_volume(&VolumeRecord { state: VolumeState::Active, ..volume }))
}

/// Marks a volume that has lost data, and every workflow that is using it.
pub fn mark_damaged(tables: Tables<'_>, volume: &str, error: &str) -> Stored<()> {
    let Some(volume) = tables.volumes()?.into_iter().find(|found| found.id == volume) else { return Ok(()) };
    for user in tables.users(&volume.id, None)? {
        let Some(record) = tables.workflow(&user)? else { continue };
        tables.save_workflow(&WorkflowRecord { write_error: Some(error.into()), ..record })?;
    }
    tables.save_volume(&VolumeRecord { damaged: true, ..volume })
}

/// Closes a workflow's volumes to new users, and says whether it holds anything that a worker must give back.
fn mark_for_removal(tables: Tables<'_>, workflow: &str) -> Stored<bool> {
    for volume in tables.volumes_of(workflow)? {
        if volume.counts.is_empty() {
            tables.remove_volume(&volume.id)?;
        } else if volume.name.is_some() {
            tables.save_volume(&VolumeRecord { state: VolumeState::Destroying, ..volume })?;
        }
    }
    Ok(!tables.volumes_of(workflow)?.is_empty() || !tables.uses(workflow)?.is_empty())
}

fn check_next(record: &WorkflowRecord, wanted: State) -> Result<(), Fault> {
    let WorkflowRecord { name, state, .. } = record;
    if record.deleting {
        refuse(format!("{name} is being deleted"))
    } else if state.next() != Some(wanted) {
        refuse(format!("{name} cannot go from {state} to {wanted}"))
    } else if record.outcome != Outcome::Ready {
        refuse(format!("{name} cannot go to {wanted} before {state} is ready"))
    } else {
        Ok(())
    }
}

fn check_plain(name: &str) -> Result<(), Fault> {
    if is_plain(name) {
        Ok(())
    } else {
        refuse(format!("{name:.80?} cannot be used as the name of a directory"))
    }
}

fn check_reach(name: &str, volume: &VolumeRecord, nodes: &[JobNode]) -> Result<(), Fault> {
    match nodes.iter().find(|node| volume.slice_for(node).is_none()) {
        None => Ok(()),
        Some(JobNode { name: node, rabbit: None, .. }) => {
            refuse(format!("{node} cannot reach any slice of {name}"))
        }
        Some(JobNode { rabbit: Some(rabbit), .. }) => {
            let count = nodes.iter().filter(|node| node.rabbit.as_ref() == Some(rabbit)).count() as u64;
            let slices = counted(volume.counts.get(rabbit).copied().unwrap_or(0), "slice");
            refuse(format!("the job has {} on {rabbit}, where {name} has {slices}", counted(count, "node")))
        }
    }
}

fn place_nodes(nodes: &[NodeName], topology: &Topology) -> Vec<JobNode> {
    let granted: BTreeSet<_> = nodes.iter().collect();
    let rabbits: BTreeSet<_> = nodes.iter().filter_map(|node| topology.position_for(node)).collect();
    let wired =
        |position: usize| topology.rabbits()[position].nodes.iter().filter(|node| granted.contains(node));
    let indices: HashMap<_, u32> =
        rabbits.into_iter().flat_map(|position| wired(position).zip(0..)).collect();
    let place = |node: &NodeName| JobNode {
        name: node.clone(),
        rabbit: topology.rabbit_for(node).map(|rabbit| rabbit.name.clone()),
        index: indices.get(node).copied().unwrap_or(0),
    };
    nodes.iter().map(place).collect()
}

fn new_volume(
    tables: Tables<'_>,
    record: &WorkflowRecord,
    name: Option<&VolumeName>,
    kind: FsType,
) -> Stored<VolumeRecord> {
    Ok(VolumeRecord {
        id: tables.new_volume_id()?,
        namespace: record.namespace.clone(),
        name: name.cloned(),
        workflow: Some(record.name.clone()),
        kind,
        owner: record.owner,
        state: VolumeState::Creating,
        bytes: Bytes::ZERO,
        counts: BTreeMap::new(),
        damaged: false,
        pool: None,
        csi: None,
        shares: BTreeSet::new(),
        has_grown: false,
        used: BTreeMap::new(),
    })
}

fn own_volume(
    tables: Tables<'_>,
    record: &WorkflowRecord,
    name: &str,
) -> Result<Option<VolumeRecord>, Fault> {
    match tables.volume_named(&record.namespace, name)? {
        Some(volume) if volume.owner.uid != record.owner.uid => {
            refuse(format!("persistent volume {name} belongs to uid {}", volume.owner.uid))
        }
        found => Ok(found),
    }
}
