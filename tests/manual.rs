//! The manual's examples that need no scheduler. The user's guide runs in `tests/schedulers`.

#![allow(clippy::unwrap_used)]

#[path = "support/manual.rs"]
mod manual;

use std::fs;
use std::process::{Command, Output};

use manual::examples;
use serde_json::Value;

const PLAIN: &str = "[rabbit]";

/// Runs `warren` beside a `job.sh`, a `warren.toml` and the manual's `ruleset.yaml`.
fn warren(arguments: &str, script: &str, config: &str) -> Output {
    let dir = tempfile::tempdir().unwrap();
    let ruleset = examples("docs/directives.md", "yaml").concat();
    for (name, text) in [("job.sh", script), ("warren.toml", config), ("ruleset.yaml", &ruleset)] {
        fs::write(dir.path().join(name), text).unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_warren"));
    command.args(arguments.split(' ')).current_dir(&dir).env("WARREN_CONFIG", "warren.toml");
    command.env_remove("CLICOLOR_FORCE").output().unwrap()
}

/// How many directives a script has, and how many errors and warnings it and the configuration earn.
fn tally(script: &str, config: &str) -> [usize; 2] {
    let report: Value =
        serde_json::from_slice(&warren("check --json job.sh", script, config).stdout).unwrap();
    ["directives", "diagnostics"].map(|key| report[key].as_array().unwrap().len())
}

#[test]
fn every_job_script_is_accepted_whole() {
    let blocks = ["README.md", "docs/directives.md"].into_iter().flat_map(|page| examples(page, "sh"));
    let tallies: Vec<_> = blocks.filter(|block| block.contains("#DW")).map(|it| tally(&it, PLAIN)).collect();
    assert_eq!(tallies, [[3, 0], [3, 0], [1, 0]]);
}

#[test]
fn every_rabbit_table_loads_without_a_warning() {
    for page in [
        "README.md",
        "docs/csi.md",
        "docs/dws.md",
        "docs/flux.md",
        "docs/local.md",
        "docs/pools.md",
        "docs/placement.md",
    ] {
        let [config] = examples(page, "toml").try_into().unwrap();
        assert_eq!(tally("#DW persistentdw name=mesh", &config), [1, 0], "{page}");
    }
}

#[test]
fn check_prints_what_the_manual_shows() {
    let [session] = examples("docs/directives.md", "console").try_into().unwrap();
    let (arguments, shown) = session.strip_prefix("$ warren ").unwrap().split_once('\n').unwrap();
    let second_line = shown.lines().find_map(|line| line.strip_prefix("2 | ")).unwrap();
    let output = warren(arguments, &format!("#!/bin/sh\n{second_line}\n"), PLAIN);
    assert_eq!(String::from_utf8_lossy(&output.stderr), shown);
}

#[test]
fn the_ruleset_allows_what_the_built_in_rules_refuse() {
    let script = "#DW persistentdw name=mesh requires=audit";
    assert_eq!(tally(script, PLAIN), [0, 1]);
    assert_eq!(tally(script, "[rabbit]\nruleset = 'ruleset.yaml'"), [1, 0]);
}
