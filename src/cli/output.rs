//! How reports are printed. Colour goes only to a terminal, and a closed pipe is no error.

use std::process::ExitCode;

use anstyle::{AnsiColor, Style};
use comfy_table::{ContentArrangement, Table, presets};
use serde::Serialize;

use crate::directive::printable;
use crate::model::Party;

pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const PENDING: Style = AnsiColor::Yellow.on_default().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const LABEL: Style = Style::new().dimmed();

#[derive(Clone, Copy, clap::Args)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    pub fn print<T: Serialize>(
        self,
        report: &T,
        for_people: impl FnOnce(&T) -> String,
    ) -> anyhow::Result<ExitCode> {
        let text = if self.json { serde_json::to_string_pretty(report)? } else { for_people(report) };
        anstream::println!("{}", text.trim_end());
        Ok(ExitCode::SUCCESS)
    }
}

pub fn yes_or_no(yes: bool) -> ExitCode {
    if yes { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Only the last column is wrapped, and only for a terminal.
pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header)
        .add_rows(rows.map(|row| row.map(|cell| printable(&cell))));
    if let Some((width, _)) = terminal_size::terminal_size_of(std::io::stdout()) {
        table.set_content_arrangement(ContentArrangement::Dynamic).set_width(width.0);
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
        if column.index + 1 < N {
            column.set_constraint(comfy_table::ColumnConstraint::ContentWidth);
        }
    }
    table.trim_fmt()
}

/// `  label     value`, with the label only on the first of the values, and nothing if there are none.
pub fn field<S: AsRef<str>>(label: &str, values: impl IntoIterator<Item = S>) -> String {
    let labels = std::iter::once(label).chain(std::iter::repeat(""));
    let values = values.into_iter().filter(|value| !value.as_ref().is_empty());
    labels
        .zip(values)
        .map(|(label, value)| format!("  {LABEL}{label:<11}{LABEL:#}{}\n", printable(value.as_ref())))
        .collect()
}

/// Keeps a last `/` or `/.`, which says how a copy lands.
pub fn absolute(path: &str) -> anyhow::Result<String> {
    let whole = std::env::current_dir()?.join(path);
    whole.to_str().map(String::from).ok_or_else(|| anyhow::anyhow!("{} is not UTF-8", whole.display()))
}

pub fn party_name(party: Party) -> String {
    match party {
        Party::User(uid) => user_name(uid),
        Party::Group(gid) => format!(
            "group {}",
            nix::unistd::Group::from_gid(gid.into())
                .ok()
                .flatten()
                .map_or(gid.to_string(), |group| group.name)
        ),
    }
}

pub fn user_name(uid: u32) -> String {
    nix::unistd::User::from_uid(uid.into()).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name)
}

pub fn seconds(seconds: f64) -> String {
    crate::model::Span(std::time::Duration::try_from_secs_f64(seconds).unwrap_or_default()).to_string()
}
