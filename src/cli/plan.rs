//! `warren plan`

use std::process::ExitCode;

use serde::Serialize;

use super::output::{BAD, Format, GOOD, PENDING, field, yes_or_no};
use super::script::{Script, ScriptArgs};
use super::{client, copy_paths};
use crate::directive::{Accepted, is_array, node_count, printable};
use crate::engine::Query;
use crate::engine::report::{Checked, DryRun, Forecast, Space, VolumeSummary};
use crate::model::{Bytes, Scheduler, hostlist};

#[derive(clap::Args)]
pub struct Args {
    /// How many nodes the job would have [default: what the script's #SBATCH or #FLUX lines say, or 1]
    #[arg(short = 'N', long, value_parser = clap::value_parser!(u32).range(1..))]
    nodes: Option<u32>,
    #[command(flatten)]
    script: ScriptArgs,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Plan {
    #[serde(flatten)]
    dry_run: DryRun,
    node_count: u32,
    warnings: Vec<String>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let script = args.script.read()?;
    let scheduler = client::schedulers().next().unwrap_or(Scheduler::Slurm);
    let nodes = args.nodes.or_else(|| node_count(script.body(), scheduler));
    anyhow::ensure!(
        nodes != Some(0),
        "the script asks for no nodes, and a job needs at least one; write -N1"
    );
    let node_count = nodes.unwrap_or(1);
    let mut dry_run: DryRun = client::ask(&Query::Plan { nodes: node_count, source: script.source.clone() })?;
    dry_run.notices.extend(nodes.is_none().then(|| "this is for 1 node; -N gives another count".into()));
    let plan = Plan { dry_run, node_count, warnings: warnings(&script) };
    args.format.print(&plan, describe)?;
    Ok(yes_or_no(plan.dry_run.verdict != Forecast::Refuse))
}

/// A scheduler that still has an earlier release loaded gives none.
fn warnings(script: &Script) -> Vec<String> {
    let checked = client::ask(&Query::Check { source: script.source.clone() });
    let Ok(Some(Checked { directives, mut warnings })) = checked else { return Vec::new() };
    let script = script.body();
    let job = Accepted { script, directives: &directives, inherited: &[], is_array: is_array(script) };
    warnings.extend(job.cautions().iter().map(ToString::to_string));
    let volumes: Vec<VolumeSummary> = client::ask(&Query::Volumes).unwrap_or_default();
    let capacities = volumes.into_iter().filter(|volume| volume.persistent).filter_map(|volume| {
        let parts = if volume.kind.is_sliced() { volume.slices.values().sum() } else { 1_u32 };
        Some((volume.name, Bytes(volume.size_bytes.0.checked_div(parts.into()).filter(|bytes| *bytes > 0)?)))
    });
    warnings.extend(copy_paths::look(directives, capacities.collect()).iter().map(ToString::to_string));
    warnings
}

fn describe(Plan { dry_run: plan, warnings, .. }: &Plan) -> String {
    let (style, verdict) = match plan.verdict {
        Forecast::Run if warnings.is_empty() => (GOOD, "run"),
        Forecast::Run => (PENDING, "run, with warnings"),
        Forecast::Wait => (PENDING, "wait"),
        Forecast::Refuse => (BAD, "refuse"),
    };
    let space = |space: &Space| match space.bytes_per_node {
        Some(each) => format!("{} ({each} a node) for {}", space.total_bytes, space.directive),
        None => format!("{} for {}", space.total_bytes, space.directive),
    };
    let reason: Vec<_> = plan.reason.lines().map(printable).collect();
    [
        format!("{style}{verdict}{style:#}: {}\n", reason.join("\n")),
        field("warning", warnings),
        field("nodes", [hostlist::encode(&plan.nodes)]),
        field(
            "not",
            plan.excluded
                .iter()
                .map(|barred| format!("{}: {}", hostlist::encode(&barred.nodes), barred.reason)),
        ),
        field("space", plan.space.iter().map(space)),
        field("variables", [plan.variables.join(" ")]),
        field("note", &plan.notices),
    ]
    .concat()
}
