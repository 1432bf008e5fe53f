//! Who may use a volume, and the changes to one that are no part of a job.

use std::collections::BTreeMap;

use super::connections::Records;
use super::record::{JobNode, Use, VolumeRecord, WorkflowRecord};
use super::store::{Stored, Tables};
use crate::backend::{Fault, VolumeChange};
use crate::directive::{Command, Directive};
use crate::lifecycle::Usage;
use crate::model::{Access, Bytes, NodeName, Party, RabbitName, VolumeName};
use crate::sys::accounts;

/// The groups of a job's owner, if any of its volumes is theirs to use only through one. The lookup can be slow.
pub fn groups_that_matter(
    records: &Records,
    namespace: &str,
    uid: u32,
    directives: &[Directive],
) -> Result<Vec<u32>, Fault> {
    for directive in directives {
        let Command::PersistentDw { name } = directive.command() else { continue };
        let others = records
            .read(|tables| tables.volume_named(namespace, name))?
            .filter(|volume| volume.owner.uid != uid);
        if others
            .is_some_and(|volume| volume.shares.iter().any(|share| matches!(share.with, Party::Group(_))))
        {
            return Ok(accounts::groups(uid)?);
        }
    }
    Ok(Vec::new())
}

fn named(tables: Tables<'_>, namespace: &str, name: &str) -> Result<VolumeRecord, Fault> {
    let missing = || Fault::Refused(format!("there is no persistent volume {name} in namespace {namespace}"));
    tables.volume_named(namespace, name)?.ok_or_else(missing)
}

/// The volume that the directive at `position` names, if the job's owner may use it so.
pub fn usable(
    tables: Tables<'_>,
    record: &WorkflowRecord,
    position: usize,
    name: &str,
    groups: &[u32],
) -> Result<VolumeRecord, Fault> {
    let (volume, uid) = (named(tables, &record.namespace, name)?, record.owner.uid);
    let lacking = match Access::of(&volume.shares, uid, |gid| groups.contains(&gid)) {
        _ if volume.owner.uid == uid => return Ok(volume),
        Access::None => "is not shared with you",
        Access::Read if !record.only_reads(position) => "is shared with you only for reading; add access=ro",
        _ => return Ok(volume),
    };
    Err(Fault::Refused(format!(
        "persistent volume {name} belongs to uid {}, and {lacking}",
        volume.owner.uid
    )))
}

/// The volume that another workflow of the same owner has as `name`, and the nodes whose slices hold its results.
pub fn kept(
    tables: Tables<'_>,
    record: &WorkflowRecord,
    keeper: &str,
    name: &VolumeName,
) -> Result<(VolumeRecord, Vec<JobNode>), Fault> {
    let gone = || Fault::Refused(format!("the kept volume {name} has gone"));
    let keeper = tables
        .workflow(keeper)?
        .filter(|it| it.owner.uid == record.owner.uid && !it.is_ending())
        .ok_or_else(gone)?;
    let is_it = |used: &Use| keeper.volume_name(used.directive) == Some(name);
    Ok((tables.uses(&keeper.name)?.into_iter().find(is_it).ok_or_else(gone)?.volume, keeper.nodes))
}

/// Stand-ins for the nodes of a job that has none: one for each slice, or else a `client`.
pub fn visitors(
    volume: &VolumeRecord,
    client: impl FnOnce(&VolumeRecord) -> Option<NodeName>,
) -> Result<Vec<JobNode>, Fault> {
    if !volume.kind.is_sliced() {
        let name = client(volume)
            .ok_or_else(|| Fault::Transient(format!("no node can reach {}", volume.title())))?;
        return Ok(vec![JobNode { name, rabbit: None, index: 0 }]);
    }
    let on = |(rabbit, count): (&RabbitName, &u32)| {
        Vec::from_iter((0..*count).map(|index| JobNode {
            name: (**rabbit).into(),
            rabbit: Some(rabbit.clone()),
            index,
        }))
    };
    Ok(volume.counts.iter().flat_map(on).collect())
}

pub fn change(tables: Tables<'_>, namespace: &str, name: &str, change: &VolumeChange) -> Result<(), Fault> {
    let mut volume = named(tables, namespace, name)?;
    match change {
        _ if volume.csi.is_some() => {
            return Err(Fault::Refused(format!(
                "{name} is in a CSI pool, whose volumes cannot be shared or grown"
            )));
        }
        VolumeChange::Share(share) => {
            volume.shares.retain(|other| other.with != share.with);
            volume.shares.insert(*share);
        }
        VolumeChange::Unshare(party) => {
            volume.shares.retain(|share| party.is_some_and(|party| share.with != party))
        }
        VolumeChange::Grow(each) => (volume.bytes, volume.has_grown) = (volume.bytes.max(*each), true),
    }
    Ok(tables.save_volume(&volume)?)
}

/// Takes in how much some slices of one of the workflow's volumes hold.
pub fn note_usage(
    tables: Tables<'_>,
    record: &mut WorkflowRecord,
    used: &Use,
    sizes: &BTreeMap<String, Bytes>,
) -> Stored<()> {
    let (Some(name), Some(&used_bytes)) = (record.volume_name(used.directive).cloned(), sizes.values().max())
    else {
        return Ok(());
    };
    let size_bytes = used.volume.part(Vec::new()).bytes;
    record.usage.insert(used.directive, Usage { name, used_bytes, size_bytes, slices: sizes.len() as u32 });
    let Some(before) = tables.volume(&used.volume.id)?.filter(|volume| volume.name.is_some()) else {
        return Ok(());
    };
    let mut volume = before.clone();
    volume.used.extend(sizes.clone());
    if volume == before { Ok(()) } else { tables.save_volume(&volume) }
}
