//! What one observer has been shown, and what it has yet to see.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::orders::Storage;
use super::record::{VolumeRecord, WorkflowRecord};
use super::store::{Revisions, Stored, TOMBSTONE_REVISIONS, Tables};
use crate::backend::{NotReady, Observation};
use crate::lifecycle::{State, Variables, Workflow};
use crate::model::{
    Allocation, Health, Holder, Machine, Pool, RabbitName, Topology, Volume, VolumeDetails, VolumeState,
    WorkflowName,
};
use crate::placement::estimate;

#[derive(Default)]
pub struct View {
    revisions: Option<Revisions>,
    known: BTreeSet<WorkflowName>,
    machine: Machine,
    /// What `machine.topology` was made from.
    mapped: Arc<Topology>,
    disabled: BTreeMap<RabbitName, String>,
}

pub fn observe(storage: &impl Storage, view: &mut View) -> Result<Observation, NotReady> {
    let topology = storage.topology()?;
    let observed = storage.records().read(|tables| view.catch_up(tables, storage, topology));
    observed.map_err(|error| NotReady::Unavailable(format!("the back end's state ({error})")))
}

impl View {
    fn catch_up(
        &mut self,
        tables: Tables<'_>,
        storage: &impl Storage,
        mapped: Arc<Topology>,
    ) -> Stored<Observation> {
        let (opening, revisions) = (storage.opening(), tables.revisions()?);
        self.machine.abilities = storage.abilities();
        let machine = Some(self.machine(tables, revisions, &opening.config.namespace, mapped)?);
        let since = self
            .revisions
            .map(|seen| seen.latest)
            .filter(|seen| revisions.latest - seen < TOMBSTONE_REVISIONS);
        let mut changes = tables.changes(opening.scheduler, since.unwrap_or(0))?;
        if since.is_none() {
            changes.retain(|_, record| record.is_some());
            for name in &self.known {
                changes.entry(name.clone()).or_default();
            }
        }
        self.revisions = Some(revisions);
        let mut workflows = Vec::with_capacity(changes.len());
        for (name, record) in changes {
            if record.is_some() {
                self.known.insert(name.clone())
            } else {
                self.known.remove(&name)
            };
            workflows
                .push((name, record.map(|record| workflow(storage, &self.machine.abilities.pools, record))));
        }
        Ok(Observation { machine, workflows })
    }

    fn machine(
        &mut self,
        tables: Tables<'_>,
        revisions: Revisions,
        namespace: &str,
        mapped: Arc<Topology>,
    ) -> Stored<Machine> {
        let mut disabled = None;
        if self.revisions.map(|seen| seen.machine) != Some(revisions.machine) {
            let records = tables.volumes()?;
            let listed = records.iter().filter(|record| record.namespace == namespace);
            let volumes = listed.filter_map(|record| Some((record.name.clone()?, volume(record))));
            update(&mut self.machine.volumes, volumes.collect());
            update(
                &mut self.machine.allocations,
                records.iter().flat_map(|record| allocations(record, namespace)).collect(),
            );
            self.machine.absent = tables.absent()?;
            disabled = Some(tables.disabled()?).filter(|disabled| *disabled != self.disabled);
        }
        if disabled.is_some() || !Arc::ptr_eq(&mapped, &self.mapped) {
            self.disabled = disabled.unwrap_or_else(|| self.disabled.clone());
            let mut rabbits = mapped.rabbits().to_vec();
            for rabbit in &mut rabbits {
                if let Some(reason) = self.disabled.get(&rabbit.name) {
                    rabbit.health = Health::Unfit { state: "disabled".into(), reason: reason.clone() };
                }
            }
            update(&mut self.machine.topology, mapped.with_rabbits(rabbits));
            self.mapped = mapped;
        }
        Ok(self.machine.clone())
    }
}

fn update<T: PartialEq>(shared: &mut Arc<T>, value: T) {
    if **shared != value {
        *shared = Arc::new(value);
    }
}

fn workflow(storage: &impl Storage, pools: &[Pool], record: WorkflowRecord) -> Workflow {
    let queued = record.state == State::Proposal;
    Workflow {
        owner: record.owner.uid,
        directives: record.directives.iter().map(|directive| directive.text().into()).collect(),
        state: record.state,
        needs: estimate(&record.directives, pools),
        variables: if queued { Variables::new() } else { storage.variables(&record) },
        status: record.outcome.into(),
        progress: record.progress,
        deleting: record.deleting,
    }
}

fn volume(record: &VolumeRecord) -> Volume {
    Volume {
        identity: record.id.clone(),
        kind: record.kind,
        owner: record.owner.uid,
        shared: false,
        state: if record.damaged && record.state == VolumeState::Active {
            VolumeState::Damaged
        } else {
            record.state
        },
        slices: record.counts.clone(),
        bytes: record.total(),
        outside_users: Vec::new(),
        places: record.handle().map(|handle| handle.topology.clone()).unwrap_or_default(),
        details: VolumeDetails {
            shares: record.shares.clone(),
            used: (!record.used.is_empty())
                .then(|| record.slices().iter().filter_map(|slice| record.used.get(slice).copied()).sum()),
            ..VolumeDetails::default()
        },
    }
}

fn allocations(record: &VolumeRecord, namespace: &str) -> impl Iterator<Item = Allocation> {
    let holder = match (&record.name, &record.workflow) {
        _ if record.namespace != namespace => Holder::Other,
        (Some(name), _) => Holder::Volume(name.clone()),
        (None, workflow) => workflow.clone().map_or(Holder::Other, Holder::Workflow),
    };
    record.counts.iter().map(move |(rabbit, count)| Allocation {
        holder: holder.clone(),
        rabbit: rabbit.clone(),
        bytes: record.bytes * u64::from(*count),
        exclusive: Vec::new(),
    })
}
