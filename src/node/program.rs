//! Runs the scheduler's commands and systemctl. No shell is involved, so text stays text.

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
