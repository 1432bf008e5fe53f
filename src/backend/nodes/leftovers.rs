//! Clean-up that a node missed. It is the evidence on which its slices are deleted when it returns.

use serde::{Deserialize, Serialize};

use super::tasks;
use crate::agent::protocol::{Part, Task};
use crate::backend::Fault;
use crate::backend::records::{Stored, Tables, VolumeRecord};
use crate::model::{NodeName, PoolName, RabbitName};

/// Stored as JSON, which every later release must read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Leftover {
    pub id: String,
    pub node: NodeName,
    pub task: Task,
    /// Whether the node's claims on CSI volumes have been released without it.
    #[serde(default)]
    pub is_released: bool,
}

impl Leftover {
    /// The CSI volumes that the node may have mounted, and that cannot be deleted for that reason.
    pub fn claims(&self) -> impl Iterator<Item = &Part> {
        self.task.parts.iter().filter(|part| part.csi.is_some() && !self.is_released)
    }
}

pub fn all(tables: Tables<'_>) -> Stored<Vec<Leftover>> {
    tables.records("SELECT record FROM leftovers", [])
}

pub fn add(tables: Tables<'_>, node: NodeName, task: Task) -> Stored<()> {
    let leftover = Leftover { id: tables.new_volume_id()?, node, task, is_released: false };
    tables.change_machine(
        "INSERT INTO leftovers VALUES (?, ?)",
        [&leftover.id, &serde_json::to_string(&leftover)?],
    )
}

pub fn release(tables: Tables<'_>, leftover: &Leftover) -> Stored<()> {
    let record = serde_json::to_string(&Leftover { is_released: true, ..leftover.clone() })?;
    tables.change_machine("UPDATE leftovers SET record = ? WHERE id = ?", [&record, &leftover.id])
}

/// What the pool's driver calls a node, if it attaches volumes.
pub fn node_id(tables: Tables<'_>, pool: &PoolName, node: &NodeName) -> Stored<Option<String>> {
    let sql = "SELECT json_quote(id) FROM node_ids WHERE pool = ? AND node = ?";
    Ok(tables.records(sql, [&**pool, &**node])?.pop())
}

pub fn save_node_id(tables: Tables<'_>, pool: &PoolName, node: &NodeName, id: &str) -> Stored<()> {
    if node_id(tables, pool, node)?.is_some_and(|known| known == id) {
        return Ok(());
    }
    tables.change_machine("REPLACE INTO node_ids VALUES (?, ?, ?)", [pool, &**node, id])
}

pub fn remove(tables: Tables<'_>, id: &str) -> Stored<()> {
    tables.change_machine("DELETE FROM leftovers WHERE id = ?", [id])
}

/// Takes a node's slice out of each persistent volume.
pub fn give_up(tables: Tables<'_>, node: &RabbitName) -> Result<(), Fault> {
    let is_there = |volume: &VolumeRecord| {
        volume.name.is_some() && volume.kind.is_sliced() && volume.counts.contains_key(node)
    };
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
