//! Clean-up that a node missed. It is the evidence on which its slices are deleted when it returns.

use serde::{Deserialize, Serialize};

use super::tasks;
use crate::agent::protocol::Task;
use crate::backend::Fault;
use crate::backend::records::{Stored, Tables, VolumeRecord};
use crate::model::{NodeName, RabbitName};

/// Stored as JSON, which every later release must read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Leftover {
    pub id: String,
    pub node: NodeName,
    pub task: Task,
}

pub fn all(tables: Tables<'_>) -> Stored<Vec<Leftover>> {
    tables.records("SELECT record FROM leftovers", [])
}

pub fn add(tables: Tables<'_>, node: NodeName, task: Task) -> Stored<()> {
    let leftover = Leftover { id: tables.new_volume_id()?, node, task };
    tables.change_machine(
        "INSERT INTO leftovers VALUES (?, ?)",
        [&leftover.id, &serde_json::to_string(&leftover)?],
    )
}

pub fn remove(tables: Tables<'_>, id: &str) -> Stored<()> {
    tables.change_machine("DELETE FROM leftovers WHERE id = ?", [id])
}

/// Takes a node's slice out of each persistent volume.
pub fn give_up(tables: Tables<'_>, node: &RabbitName) -> Result<(), Fault> {
    let is_there = |volume: &VolumeRecord| volume.name.is_some() && volume.counts.contains_key(node);
    for mut volume in tables.volumes()?.into_iter().filter(is_there) {
        for user in tables.users(&volume.id, None)?.into_iter().chain(volume.workflow.clone()) {
            let nodes = tables.workflow(&user)?.into_iter().flat_map(|record| record.nodes);
            if volume.counts.len() == 1 || nodes.into_iter().any(|other| *other.name == **node) {
                return Err(Fault::Refused(format!(
                    "{user} is using {}; try again once it has ended",
                    volume.title()
                )));
            }
        }
        add(tables, (**node).into(), tasks::removal(&volume, node))?;
        volume.counts.remove(node);
        match volume.counts.is_empty() {
            true => tables.remove_volume(&volume.id)?,
            false => tables.save_volume(&VolumeRecord { damaged: true, ..volume })?,
        }
    }
    Ok(())
}
