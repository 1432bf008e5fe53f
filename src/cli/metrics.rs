//! `warren metrics`

use std::process::ExitCode;
use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::client;
use crate::engine::Query;
use crate::engine::report::{RabbitSummary, Statistics};
use crate::lifecycle::State;

type Labels = [(&'static str, String); 1];

fn gauges(
    registry: &mut Registry,
    name: &str,
    help: &str,
    label: &'static str,
    values: impl Iterator<Item = (String, u64)>,
) {
    let family = Family::<Labels, Gauge<u64, AtomicU64>>::default();
    values.for_each(|(key, value)| _ = family.get_or_create(&[(label, key)]).set(value));
    registry.register(name, help, family);
}

fn counters(
    registry: &mut Registry,
    name: &str,
    help: &str,
    label: &'static str,
    values: impl Iterator<Item = (String, f64)>,
) {
    let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
    values.for_each(|(key, value)| _ = family.get_or_create(&[(label, key)]).inc_by(value));
    registry.register(name, help, family);
}

pub fn run() -> anyhow::Result<ExitCode> {
    let Statistics { mut jobs, failures, state_count, state_millis, rabbits } =
        client::ask(&Query::Statistics)?;
    // A series that vanishes at zero is hard to alert on.
    for state in State::ALL
        .map(|state| state.to_string())
        .into_iter()
        .chain(["Waiting", "Queued", "Running", "Kept"].map(String::from))
    {
        jobs.entry(state).or_default();
    }
    let registry = &mut Registry::with_prefix("warren");
    gauges(registry, "jobs", "Jobs with directives", "state", jobs.into_iter());
    let over = |divisor: f64| move |(key, count): (String, u64)| (key, count as f64 / divisor);
    counters(registry, "failures", "Jobs that Warren failed", "cause", failures.into_iter().map(over(1.0)));
    counters(
        registry,
        "state_passes",
        "Times that a finished job completed a state",
        "state",
        state_count.into_iter().map(over(1.0)),
    );
    counters(
        registry,
        "state_seconds",
        "Time that finished jobs spent in a state",
        "state",
        state_millis.into_iter().map(over(1e3)),
    );
    let mut per_rabbit = |name, help, value: fn(&RabbitSummary) -> u64| {
        gauges(
            registry,
            name,
            help,
            "rabbit",
            rabbits.iter().map(|rabbit| (rabbit.name.to_string(), value(rabbit))),
        );
    };
    per_rabbit("rabbit_capacity_bytes", "Total space", |rabbit| rabbit.capacity_bytes.0);
    per_rabbit("rabbit_used_bytes", "Space in use", |rabbit| rabbit.used_bytes.0);
    per_rabbit("rabbit_ready", "1 if it is open to jobs", |rabbit| (rabbit.state == "ready").into());

    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, registry)?;
    anstream::print!("{text}");
    Ok(ExitCode::SUCCESS)
}
