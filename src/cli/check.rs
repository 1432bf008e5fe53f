//! `warren check`: checks directives offline.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use serde_json::json;

use super::script::{Script, ScriptArgs};
use crate::config::{Config, DEFAULT_PATH};
use crate::directive::{Command, Diagnostic, Directive, Excerpt, Review, Severity, lines, printable};
use crate::host::slurm;
use crate::model::counted;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    script: ScriptArgs,
    /// The site's configuration, for its presets and rules [default: $WARREN_CONFIG, or
    /// /etc/warren.toml if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let is_meant = |path: &PathBuf| if path == DEFAULT_PATH { path.exists() } else { path != "" };
    let path = args.config.or_else(|| Some(Config::path()).filter(is_meant));
    let config = path.as_deref().map(Config::load).transpose()?.unwrap_or_default();
    let script = args.script.read()?;
    let mut review = config.rules()?.review(&script.source);
    let help = format!("correct it in {}", path.unwrap_or_default().display());
    review
        .diagnostics
        .extend(config.warnings.iter().map(|text| Diagnostic::new(Severity::Warning, text, &help)));

    if let Err(error) = slurm::check_length(&script.source) {
        review.diagnostics.push(Diagnostic::new(
            Severity::Warning,
            &error.to_string(),
            "Flux has no such limit",
        ));
    }

    let faults = review.diagnostics.iter().filter(|diagnostic| diagnostic.is_error()).count();
    let printed = if args.json { print_json(&review) } else { print_text(&review, &script, faults) };
    match printed {
        // A closed pipe does not change the exit status.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ if faults > 0 => Ok(ExitCode::FAILURE),
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn print_json(review: &Review) -> io::Result<()> {
    let directives = review.directives.iter().map(
        |(line, directive)| json!({"line": line, "text": directive.text(), "variable": directive.variable()}),
    );
    let diagnostics = review.diagnostics.iter().map(|Diagnostic { severity, line, message, help, .. }| {
        json!({"severity": severity, "line": line, "message": message, "help": help})
    });
    let report =
        json!({"directives": Vec::from_iter(directives), "diagnostics": Vec::from_iter(diagnostics)});
    writeln!(io::stdout(), "{report:#}")
}

fn print_text(review: &Review, script: &Script, faults: usize) -> io::Result<()> {
    let mut remarks = anstream::stderr();
    for diagnostic in &review.diagnostics {
        writeln!(remarks, "{}\n", render(diagnostic, script))?;
    }
    if faults > 0 {
        return writeln!(remarks, "{}: refused, with {}", script.name, counted(faults as u64, "fault"));
    }
    let mut out = io::BufWriter::new(io::stdout());
    for (line, directive) in &review.directives {
        writeln!(out, "{:>4}  {}", line.map(|line| line.to_string()).unwrap_or_default(), directive.text())?;
        if let Some(variable) = directive.variable() {
            writeln!(out, "      gives ${variable}{}", amount(directive))?;
        }
    }
    match review.directives.len() {
        0 => writeln!(out, "{}: no directives", script.name)?,
        count => writeln!(out, "{}: {}, no faults", script.name, counted(count as u64, "directive"))?,
    }
    out.flush()
}

fn amount(directive: &Directive) -> String {
    match directive.command() {
        Command::JobDw { kind, capacity, .. } if kind.is_sliced() => {
            format!(": {capacity} of {kind} for each node")
        }
        Command::JobDw { kind, capacity, .. } => format!(": {capacity} of {kind}, shared by all nodes"),
        _ => String::new(),
    }
}

fn render(diagnostic: &Diagnostic, script: &Script) -> String {
    let level = if diagnostic.is_error() { Level::ERROR } else { Level::WARNING };
    let mut group = Group::with_title(level.primary_title(&diagnostic.message));
    if let (Some(excerpt), Some(line)) = (&diagnostic.excerpt, diagnostic.line) {
        let Excerpt { before, word, after } = in_place(excerpt, line, script);
        let underline = AnnotationKind::Primary.span(before.len()..before.len() + word.len());
        let snippet = Snippet::source(before + &word + &after).path(&script.name).line_start(line);
        group = group.element(snippet.annotation(underline));
    }
    Renderer::styled().render(&[group.element(Level::HELP.message(&diagnostic.help))])
}

/// Puts back what surrounds a directive on the script's own line, such as `#FLUX:`.
fn in_place(excerpt: &Excerpt, line: usize, script: &Script) -> Excerpt {
    const LONGEST: usize = 500;
    let written = lines(&script.text).nth(line.saturating_sub(1)).filter(|text| text.len() <= LONGEST);
    let written = printable(written.unwrap_or_default());
    let (start, end) = written.split_once(&excerpt.to_string()).unwrap_or_default();
    let Excerpt { before, word, after } = excerpt;
    Excerpt {
        before: format!("{start}{before}"),
        word: word.clone(),
        after: format!("{after}{}", end.trim_end()),
    }
}
