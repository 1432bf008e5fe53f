//! Answers to questions about a workflow, and what `warren doctor` should know.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::layout::Layout;
use super::record::{Outcome, Use, VolumeRecord, WorkflowRecord};
use super::slices::{Slices, is_published};
use super::store::{Stored, Tables};
use crate::directive::Command;
use crate::lifecycle::{Blockers, State, Variables};
use crate::model::Bytes;

pub fn problems(layout: &Layout, volumes: &[VolumeRecord]) -> Vec<String> {
    let nearly_full = rustix::fs::statvfs(layout.images("")).ok().and_then(|disk| {
        let [free, total] = [disk.f_bavail, disk.f_blocks].map(|blocks| Bytes(disk.f_frsize) * blocks);
        let path = layout.state_dir.display();
        (free * 10 < total && free < Bytes::gib(4)).then(|| {
            format!("{path} has only {free} free, and what jobs write is lost once it is full; make room")
        })
    });
    let damaged = volumes.iter().filter(|volume| volume.damaged).filter_map(|volume| volume.name.as_ref());
    let damaged =
        damaged.map(|name| format!("volume {name} has lost data; copy out what is sound, and destroy it"));
    nearly_full.into_iter().chain(damaged).collect()
}

pub fn blockers(tables: Tables<'_>, layout: &Layout, name: &str) -> Stored<Blockers> {
    let Some(record) = &tables.workflow(name)? else { return Ok(Blockers::default()) };
    let (uses, volumes) = (tables.uses(&record.name)?, tables.volumes_of(&record.name)?);
    let mut blockers =
        Blockers { data_location: data_location(layout, record, &uses), ..Blockers::default() };
    let nodes_with_a_view = |published: bool| {
        let view = |used: &Use, node: &str| layout.views(&record.name, used.directive).join(node);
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
                let unmade = |rabbit: &&_| {
                    !volume.slices_on(rabbit).all(|slice| Slices::of(layout, volume).is_made(&slice))
                };
                blockers.rabbits.extend(volume.counts.keys().filter(unmade).cloned());
            }
        }
        State::PreRun => blockers.nodes = nodes_with_a_view(false),
        State::PostRun => blockers.nodes = nodes_with_a_view(true),
        _ => {}
    }
    Ok(blockers)
}

fn data_location(layout: &Layout, record: &WorkflowRecord, uses: &[Use]) -> String {
    let place = |used: &Use| match record.directives.get(used.directive)?.command() {
        Command::JobDw { name, .. } | Command::PersistentDw { name } => {
            Some(format!("{name} is in {}", layout.staging(&used.volume.id).display()))
        }
        _ => None,
    };
    uses.iter().filter_map(place).collect::<Vec<_>>().join("; ")
}

/// The workflow in the shape of DWS's, for the tools that read it from the job's records.
pub fn records(record: &WorkflowRecord, variables: &Variables) -> BTreeMap<String, Value> {
    let workflow = json!({
        "kind": "Workflow",
        "metadata": { "name": record.name, "namespace": record.namespace },
        "spec": {
            "desiredState": record.state,
            "wlmID": record.scheduler,
            "jobID": record.job,
            "userID": record.owner.uid,
            "groupID": record.owner.gid,
            "dwDirectives": record.directives,
        },
        "status": { "state": record.state, "ready": record.outcome == Outcome::Ready, "env": variables },
    });
    BTreeMap::from([("rabbit_workflow".into(), workflow)])
}
