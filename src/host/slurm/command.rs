//! Running Slurm's and MUNGE's commands. Warren links neither library.

use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::process::{Command, Stdio};

/// Its standard output. `input` is short enough for a pipe, or is read before anything is written.
pub(super) fn run_with(program: &str, arguments: &[&str], input: &str) -> Result<String, String> {
    let mut command = Command::new(program);
    command.args(arguments).env("SLURM_TIME_FORMAT", "%s").env("TZ", "UTC");
    // A user's preferences for these commands would filter or reshape what they print.
    let is_preference = |name: &str| {
        ["SQUEUE_", "SINFO_", "SCONTROL_", "SCANCEL_"].iter().any(|prefix| name.starts_with(prefix))
    };
    for (name, _) in std::env::vars_os().filter(|(name, _)| is_preference(&name.to_string_lossy())) {
        command.env_remove(name);
    }
    let output =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().and_then(
            |mut child| {
                // If it did not want its input, its status says why.
                let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
                child.wait_with_output()
            },
        );
    match output {
        Ok(output) if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        Ok(output) => Err(format!("{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim())),
        Err(error) => Err(format!("cannot run {program}: {error}")),
    }
}

pub(super) fn run(program: &str, arguments: &[&str]) -> Result<String, String> {
    run_with(program, arguments, "")
}

/// The rows that `squeue` or `sinfo` prints for these `--Format` fields.
pub(super) fn table<const N: usize>(
    program: &str,
    options: &[&str],
    fields: [&str; N],
) -> Result<Vec<[String; N]>, String> {
    // Users write some of the fields, so the separator is one that they cannot guess.
    let separator = format!("|{:x}|", RandomState::new().hash_one(()));
    let format = fields.map(|field| format!("{field}:{separator}")).join(",");
    let output = run(program, &[&["--all", "--noheader", "--Format", &format], options].concat())?;
    let cells: Vec<_> = output.split(&separator).map(str::trim).collect();
    let text = |cell: &str| if ["(null)", "N/A"].contains(&cell) { String::new() } else { cell.to_owned() };
    Ok(cells.as_chunks::<N>().0.iter().map(|row| row.map(text)).collect())
}

/// The value of `Key=value` or `Key = value` in what `scontrol show` prints.
pub(super) fn field<'a>(shown: &'a str, key: &str) -> Option<&'a str> {
    let on_its_own_line =
        shown.lines().find_map(|line| line.strip_prefix(key)?.trim_start().strip_prefix("= "));
    on_its_own_line
        .or_else(|| shown.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('=')))
}
