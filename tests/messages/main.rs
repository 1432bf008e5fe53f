//! Every message that a user can meet, rendered into `messages.txt`, where it can be read as that user would.
//!
//! Each should say what happened, to what, and what to do next. `WARREN_UPDATE=1` writes the file again.

#![allow(clippy::unwrap_used)]

mod commands;
mod directives;
mod jobs;
mod placement;

use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

/// The files whose `#[error]` and `#[display]` texts are for users, and not for administrators or logs.
const SOURCES: [&str; 15] = [
    "cli/copy_paths.rs",
    "engine/query.rs",
    "engine/submission.rs",
    "engine/volume_error.rs",
    "host/flux/attributes.rs",
    "host/flux/client.rs",
    "host/flux/shell.rs",
    "host/launch.rs",
    "host/slurm/client.rs",
    "host/slurm/interactive.rs",
    "host/slurm/submit.rs",
    "lifecycle/reason.rs",
    "model/pool.rs",
    "placement/reason.rs",
    "runtime/outage.rs",
];

struct Section {
    title: &'static str,
    /// Whether only a site with rabbits can meet these.
    needs_rabbits: bool,
    messages: Vec<String>,
}

impl Section {
    fn new(title: &'static str, messages: impl IntoIterator<Item = impl ToString>) -> Self {
        Self {
            title,
            needs_rabbits: false,
            messages: messages.into_iter().map(|it| it.to_string()).collect(),
        }
    }

    fn with_rabbits(self) -> Self {
        Self { needs_rabbits: true, ..self }
    }
}

fn sections() -> Vec<Section> {
    let parts = [directives::sections(), placement::sections(), jobs::sections(), commands::sections()];
    parts.into_iter().flatten().collect()
}

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

#[test]
fn every_message_reads_as_it_did() {
    let render = |Section { title, needs_rabbits, messages }| {
        format!(
            "## {title}{}\n\n{}\n",
            if needs_rabbits { ", with rabbits" } else { "" },
            messages.join("\n")
        )
    };
    let (path, now) = (
        repository("tests/messages/messages.txt"),
        Vec::from_iter(sections().into_iter().map(render)).join("\n"),
    );
    if std::env::var_os("WARREN_UPDATE").is_some() {
        fs::write(&path, &now).unwrap();
    }
    let before = fs::read_to_string(path).unwrap();
    let new = Vec::from_iter(now.lines().filter(|line| !before.lines().any(|old| old == *line)));
    assert!(before == now, "read these, and run this test with WARREN_UPDATE=1:\n{}", new.join("\n"));
}

#[test]
fn no_message_is_left_out() {
    let rendered = Vec::from_iter(sections().into_iter().flat_map(|section| section.messages)).join("\n");
    let template = Regex::new(r#"#\[(?:error|display)\(\s*"((?s:[^"\\]|\\.)*)""#).unwrap();
    let (continuation, field) = (Regex::new(r"\\\n\s*").unwrap(), Regex::new(r"\{[^}]*\}").unwrap());
    let mut missing = Vec::new();
    for file in SOURCES {
        for found in template.captures_iter(&fs::read_to_string(repository("src").join(file)).unwrap()) {
            let text = continuation.replace_all(&found[1], "").replace("\\\"", "\"");
            let pattern = Vec::from_iter(field.split(&text).map(regex::escape)).join(".*");
            if !Regex::new(&pattern).unwrap().is_match(&rendered) {
                missing.push(format!("{file}: {text}"));
            }
        }
    }
    assert!(missing.is_empty(), "add an example of each of these:\n{}", missing.join("\n"));
}

#[test]
fn a_site_without_rabbits_hears_of_none() {
    // The configuration's table has that name everywhere.
    let foreign = Regex::new(r"(?i)\b(rabbits?[^.\]]|rabbits?$|dws\b|nnf\b|wired\b)").unwrap();
    let messages = sections().into_iter().filter(|section| !section.needs_rabbits).flat_map(|it| it.messages);
    assert_eq!(Vec::from_iter(messages.filter(|message| foreign.is_match(message))), [""; 0]);
}
