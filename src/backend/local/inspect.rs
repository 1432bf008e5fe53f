//! Answers to questions about a workflow, and what `warren doctor` should know.

use super::layout::Layout;
use crate::backend::records::{Stored, Tables, Use, WorkflowRecord, data_location};
use crate::lifecycle::{Blockers, State};
use crate::model::Bytes;
use crate::slice::is_published;

pub fn nearly_full(layout: &Layout) -> Option<String> {
    rustix::fs::statvfs(layout.images()).ok().and_then(|disk| {
        let [free, total] = [disk.f_bavail, disk.f_blocks].map(|blocks| Bytes(disk.f_frsize) * blocks);
        let path = layout.state_dir.display();
        (free * 10 < total && free < Bytes::gib(4)).then(|| {
            format!("{path} has only {free} free, and what jobs write is lost once it is full; make room")
        })
    })
}

pub fn blockers(tables: Tables<'_>, layout: &Layout, record: &WorkflowRecord) -> Stored<Blockers> {
    let (uses, volumes) = (tables.uses(&record.name)?, tables.volumes_of(&record.name)?);
    let mut blockers = Blockers {
        data_location: data_location(record, &uses, |used| layout.staging().join(&used.volume.id)),
        ..Blockers::default()
    };
    let nodes_with_a_view = |published: bool| {
        let view = |used: &Use, node: &str| layout.views.path(&record.name, used.directive, node);
        let nodes = record.nodes.iter().map(|node| &node.name);
        nodes
            .filter(|node| uses.iter().any(|used| is_published(&view(used, node)) == published))
            .cloned()
            .collect()
    };
    match record.state {
        _ if record.is_ending() => {
            blockers.nodes = nodes_with_a_view(true);
            // While a node holds on, its rabbit is not at fault.
            if blockers.nodes.is_empty() {
                blockers.rabbits = volumes.iter().flat_map(|volume| volume.counts.keys().cloned()).collect();
            }
        }
        State::Setup => {
            for volume in &volumes {
                let slices = layout.slices(volume);
                let unmade = |rabbit: &&_| !volume.slices_on(rabbit).all(|slice| slices.is_made(&slice));
                blockers.rabbits.extend(volume.counts.keys().filter(unmade).cloned());
            }
        }
        State::PreRun => blockers.nodes = nodes_with_a_view(false),
        State::PostRun => blockers.nodes = nodes_with_a_view(true),
        _ => {}
    }
    Ok(blockers)
}
