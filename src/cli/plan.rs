//! `warren plan`

use std::process::ExitCode;

use super::client;
use super::output::{BAD, Format, GOOD, PENDING, field, yes_or_no};
use super::script::ScriptArgs;
use crate::directive::printable;
use crate::engine::Query;
use crate::engine::report::{DryRun, Forecast, Space};
use crate::model::hostlist;

#[derive(clap::Args)]
pub struct Args {
    /// How many nodes the job would have
    #[arg(short = 'N', long, value_parser = clap::value_parser!(u32).range(1..))]
    nodes: u32,
    #[command(flatten)]
    script: ScriptArgs,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let plan: DryRun = client::ask(&Query::Plan { nodes: args.nodes, source: args.script.read()?.source })?;
    args.format.print(&plan, describe)?;
    Ok(yes_or_no(plan.verdict != Forecast::Refuse))
}

fn describe(plan: &DryRun) -> String {
    let (style, verdict) = match plan.verdict {
        Forecast::Run => (GOOD, "run"),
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
