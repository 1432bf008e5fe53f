//! `warren pools`, also called `warren rabbits`

use std::process::ExitCode;

use super::client;
use super::output::{Format, table};
use crate::engine::Query;
use crate::engine::report::RabbitSummary;
use crate::model::{Bytes, hostlist};

const BAR: u128 = 20;

pub fn run(format: Format) -> anyhow::Result<ExitCode> {
    format.print(&client::ask(&Query::Rabbits)?, |rabbits: &Vec<RabbitSummary>| {
        let first = if rabbits.iter().any(|rabbit| rabbit.pool.is_some()) { "POOL" } else { "RABBIT" };
        table([first, "NODES", "SPACE", "USED", "STATE"], rabbits.iter().map(row))
    })
}

fn row(rabbit: &RabbitSummary) -> [String; 5] {
    let (used, capacity) = (rabbit.used_bytes, rabbit.capacity_bytes);
    let filled = (u128::from(used.0) * BAR).div_ceil(capacity.0.max(1).into()).min(BAR) as usize;
    let mut state = rabbit.state.clone();
    if !rabbit.reason.is_empty() {
        state += &format!(": {}", rabbit.reason);
    }
    if rabbit.reason.is_empty() {
        state.extend(rabbit.unfit.iter().map(|(hosts, why)| format!("; {hosts}: {why}")));
    }
    if !rabbit.unlinked.is_empty() {
        state += &format!("; no link to {}", hostlist::encode(&rabbit.unlinked));
    }
    let bar = format!("[{:.<width$}]", "#".repeat(filled), width = BAR as usize);
    let used = if capacity == Bytes::UNLIMITED { used.to_string() } else { format!("{used} of {capacity}") };
    let name = rabbit.pool.as_deref().unwrap_or(&rabbit.name);
    [name.into(), hostlist::encode(&rabbit.nodes), bar, used, state]
}
