//! Runs the scheduler's commands and systemctl. No shell is involved, so text stays text.

use std::env;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

/// What the program printed, trimmed.
pub fn run(program: &str, arguments: &[&str]) -> anyhow::Result<String> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    ensure!(output.status.success(), "{program} {} failed: {}", arguments.join(" "), text(&output.stderr));
    Ok(text(&output.stdout))
}

/// For a step whose failure is worth a line in the log and no more.
pub fn try_run(program: &str, arguments: &[&str]) {
    if let Err(error) = run(program, arguments) {
        super::log_line(format_args!("{error:#}"));
    }
}

/// Runs `warren` as a systemd unit of its own, since whatever a hook leaves behind is killed.
pub fn start_unit(arguments: &[&str]) -> anyhow::Result<()> {
    let inherit = |name| Some(format!("--setenv={name}={}", env::var(name).ok()?));
    let variables = ["PATH", "FLUX_URI", "FLUX_JOB_ID", "SLURM_CONF"].into_iter().filter_map(inherit);
    let (variables, warren) = (Vec::from_iter(variables), env::current_exe()?.display().to_string());
    let options =
        ["--quiet", "--collect", "--no-block"].into_iter().chain(variables.iter().map(String::as_str));
    run("systemd-run", &Vec::from_iter(options.chain(["--", &warren]).chain(arguments.iter().copied())))
        .map(drop)
}
