//! A script that is launched as a command. Only `sbatch` and `flux batch` read a script's directives.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::directive::{Source, printable};
use crate::model::Scheduler;

const SHELLS: [&str; 7] = ["sh", "bash", "dash", "ksh", "zsh", "csh", "tcsh"];
const LONGEST_HEADER: u64 = 64 << 10;

#[derive(Debug, derive_more::Display)]
#[display("the #DW lines in {script} are ignored, so this job has no storage; {}", match scheduler {
    Scheduler::Flux => "submit it with `flux batch`, or give them with -S dw=",
    Scheduler::Slurm => "submit it with sbatch, or give them with --bb",
})]
pub struct UnreadScript {
    pub script: String,
    pub scheduler: Scheduler,
}

impl UnreadScript {
    /// For a job without directives, whose working directory is `directory`.
    pub fn in_command(command: &[String], directory: &Path, scheduler: Scheduler) -> Option<Self> {
        let (program, arguments) = command.split_first()?;
        let is_shell = program.rsplit('/').next().is_some_and(|name| SHELLS.contains(&name));
        let script = if is_shell { arguments.iter().find(|word| !word.starts_with('-'))? } else { program };
        let path = Some(directory.join(script)).filter(|path| path.is_file())?;
        let mut start = Vec::new();
        File::open(path).ok()?.take(LONGEST_HEADER).read_to_end(&mut start).ok()?;
        Source::of_job(Some(&String::from_utf8_lossy(&start)), &[])?;
        Some(Self { script: printable(script), scheduler })
    }
}
