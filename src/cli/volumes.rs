//! `warren volumes`

use std::collections::BTreeMap;
use std::process::ExitCode;

use super::client;
use super::output::{Format, table, user_name};
use crate::engine::Query;
use crate::engine::report::VolumeSummary;
use crate::model::hostlist;

pub fn run(format: Format) -> anyhow::Result<ExitCode> {
    format.print(&client::ask(&Query::Volumes)?, |volumes: &Vec<VolumeSummary>| {
        table(["NAME", "TYPE", "OWNER", "SIZE", "SLICES", "BACKING", "USE"], volumes.iter().map(row))
    })
}

fn row(volume: &VolumeSummary) -> [String; 7] {
    let mut by_count: BTreeMap<u32, Vec<_>> = BTreeMap::new();
    volume.slices.iter().for_each(|(rabbit, &count)| by_count.entry(count).or_default().push(rabbit));
    let slices =
        by_count.iter().rev().map(|(count, rabbits)| format!("{}:{count}", hostlist::encode(rabbits)));
    [
        volume.name.to_string(),
        volume.kind.to_string(),
        user_name(volume.owner),
        volume.size_bytes.to_string(),
        slices.collect::<Vec<_>>().join(" "),
        volume.backing.clone(),
        usage(volume),
    ]
}

fn usage(volume: &VolumeSummary) -> String {
    let now = match (volume.users.as_slice(), &volume.last_use) {
        ([job], _) if !volume.persistent => return format!("scratch of job {job}"),
        _ if volume.state != "active" => volume.state.clone(),
        ([], Some(when)) => format!("last used {when}"),
        ([], None) => "idle".into(),
        ([job], _) => format!("job {job}"),
        (jobs, _) => format!("{} jobs", jobs.len()),
    };
    if volume.waiting.is_empty() { now } else { format!("{now}; {} waiting", volume.waiting.len()) }
}
