//! `warren flux-warnings`: what the person who submits the jobspec on standard input should hear.
//!
//! The job manager can only refuse a job, so Flux's submission commands call this through their own plugin.

use std::path::Path;
use std::process::ExitCode;
use std::{env, io};

use serde::Deserialize;
use serde_json::Value;

use super::client;
use crate::directive::{Accepted, Source, printable, script_warnings};
use crate::engine::Query;
use crate::engine::report::Checked;
use crate::host::launch::UnreadScript;
use crate::model::Scheduler;

#[derive(clap::Args)]
pub struct Args {
    /// The same job is submitted several times
    #[arg(long)]
    array: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let jobspec: Value = serde_json::from_reader(io::stdin().lock())?;
    let system = &jobspec["attributes"]["system"];
    let script = system["files"]["script"]["data"].as_str().unwrap_or_default();
    let texts = |value: &Value| Vec::<String>::deserialize(value).unwrap_or_default();
    let attribute = system["dw"].as_str().map_or_else(|| texts(&system["dw"]), |text| vec![text.into()]);
    // The jobs of an instance that runs inside a job have that job's variables.
    let enclosing = env::var("WARREN_VARIABLES").unwrap_or_default();
    let inherited = &Vec::from_iter(enclosing.split_whitespace().map(String::from));

    let mut lines = script_warnings(script);
    let checked = match Source::of_job(Some(script), &attribute) {
        Some(source) => client::ask_scheduler(Scheduler::Flux, &Query::Check { source })?.read()?,
        None => {
            let (command, directory) = (texts(&jobspec["tasks"][0]["command"]), system["cwd"].as_str());
            let unread =
                UnreadScript::in_command(&command, Path::new(directory.unwrap_or(".")), Scheduler::Flux);
            lines.extend(unread.filter(|_| inherited.is_empty()).map(|it| it.to_string()));
            Some(Checked::default())
        }
    };
    if let Some(Checked { directives, warnings }) = checked {
        let job = Accepted { script, directives: &directives, inherited, is_array: args.array };
        lines.extend(warnings.into_iter().chain(job.cautions().iter().map(ToString::to_string)));
    }
    lines.iter().for_each(|line| anstream::println!("warren: {}", printable(line)));
    Ok(ExitCode::SUCCESS)
}
