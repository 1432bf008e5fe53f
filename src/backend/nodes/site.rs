//! The records of the nodes back end, and the agents that they are about.

use std::collections::BTreeMap;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use rusqlite_migration::M;
use tokio::runtime::Handle;

use super::fleet::Fleet;
use super::leftovers;
use super::link::Resolve;
use crate::agent;
use crate::backend::records::{
    FORMAT_1, Outcome, Records, Storage, Store, Stored, Tables, Unfinished, VolumeRecord, WorkflowRecord,
    data_location, variables,
};
use crate::backend::{Fault, NotReady, Opening};
use crate::config::Config;
use crate::lifecycle::{Blockers, Variables};
use crate::model::{Abilities, NodeName, RabbitName, Topology, WorkflowName, hostlist};
use crate::sys::context::Context;

const FORMATS: &[M<'static>] = &[FORMAT_1, M::up(include_str!("format-2.sql"))];

pub struct Site {
    opening: Opening,
    records: Records,
    /// For what agents have done, so that no task waits for a flush or for the engine's reading.
    pub results: Arc<Records>,
    pub fleet: Fleet,
    /// Why each orphan, by id, has not been deleted.
    pub undeleted: Mutex<BTreeMap<String, String>>,
}

fn directory(config: &Config) -> PathBuf {
    config.state_dir.join("nodes")
}

impl Site {
    pub fn new(opening: Opening, resolve: Resolve, runtime: Handle) -> Self {
        let directory = directory(&opening.config);
        let open = move || {
            DirBuilder::new().recursive(true).mode(0o700).create(&directory).cannot("make", &directory)?;
            Store::open(&directory, FORMATS)
        };
        let (records, results) =
            (Records::new(open.clone()), Arc::new(Records::new(move || open()?.unsynced())));
        let fleet = Fleet::new(opening.clone(), results.clone(), resolve, runtime);
        Self { opening, records, results, fleet, undeleted: Mutex::default() }
    }

    pub fn directory(&self) -> PathBuf {
        directory(&self.opening.config)
    }
}

/// Saves a record, or removes it if its deletion is complete.
pub fn save_or_remove(tables: Tables<'_>, record: &WorkflowRecord) -> Stored<()> {
    match record.deleting && record.outcome == Outcome::Ready {
        true => tables.remove_workflow(&record.name),
        false => tables.save_workflow(record),
    }
}

impl Storage for Site {
    fn opening(&self) -> &Opening {
        &self.opening
    }

    fn records(&self) -> &Records {
        &self.records
    }

    fn topology(&self) -> Result<Arc<Topology>, NotReady> {
        self.fleet.topology()
    }

    fn abilities(&self) -> Abilities {
        Abilities { pools: self.opening.config.pool_summaries(), ..Abilities::default() }
    }

    fn variables(&self, record: &WorkflowRecord) -> Variables {
        variables(&record.namespace, &record.name, &record.directives, |directive| {
            agent::view(&record.name, directive)
        })
    }

    fn blockers(&self, tables: Tables<'_>, record: &WorkflowRecord) -> Stored<Blockers> {
        let place = data_location(record, &tables.uses(&record.name)?, |used| match used.volume.csi {
            Some(_) => agent::view(&record.name, used.directive),
            None => agent::staging().join(&used.volume.id),
        });
        let data_location =
            format!("on {}, where {place}", hostlist::encode(record.nodes.iter().map(|node| &node.name)));
        let Unfinished { nodes, is_about_mounts } = record.unfinished.clone();
        Ok(match is_about_mounts {
            true => Blockers { nodes, data_location, ..Blockers::default() },
            false => {
                let rabbits = nodes.iter().map(|node| (**node).into()).collect();
                Blockers { rabbits, data_location, ..Blockers::default() }
            }
        })
    }

    fn client(&self, volume: &VolumeRecord) -> Option<NodeName> {
        let places = &volume.handle()?.topology;
        self.fleet.with_drivers(volume.pool.as_ref()?, |drivers| drivers.controller(places, &[]).cloned())
    }

    fn give_up(&self, node: &RabbitName) -> Result<(), Fault> {
        self.records.write(|tables| leftovers::give_up(tables, node))
    }

    /// The driver notices the change.
    fn change(
        &self,
        name: &WorkflowName,
        edit: impl FnOnce(Tables<'_>, &mut WorkflowRecord) -> Result<(), Fault>,
    ) -> Result<bool, Fault> {
        self.records.write(|tables| {
            let Some(before) = tables.workflow(name)? else { return Ok(false) };
            let mut record = before.clone();
            edit(tables, &mut record)?;
            if record != before {
                save_or_remove(tables, &record)?;
            }
            Ok(true)
        })
    }
}
