//! `warren check`: checks directives offline.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use serde_json::json;

use super::script::{Script, ScriptArgs};
use crate::config::{Config, DEFAULT_PATH};
use crate::directive::{
    Accepted, Command, Diagnostic, Directive, Excerpt, ModernHeader, Review, Rules, Severity, Source,
    is_array, lines, printable,
};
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
    let rules = config.rules()?;
    let mut review = rules.review(&script.source);
    let faults = review.diagnostics.iter().filter(|diagnostic| diagnostic.is_error()).count();
    let modern = ModernHeader::of(&script.source).filter(|_| faults > 0);
    match &modern {
        Some(header) if !args.json => review.diagnostics = remaining(header, &rules, &script),
        _ if faults == 0 => review.diagnostics.extend(cautions(&review, &script)),
        _ => {}
    }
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

    let printed = match &modern {
        _ if args.json => print_json(&review, modern.as_ref()),
        Some(header) => print_modern(header, &review, &script),
        None => print_text(&review, &script, faults),
    };
    match printed {
        // A closed pipe does not change the exit status.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ if faults > 0 => Ok(ExitCode::FAILURE),
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn cautions(review: &Review, script: &Script) -> Vec<Diagnostic> {
    let directives = &Vec::from_iter(review.directives.iter().map(|(_, directive)| directive.clone()));
    let script = script.body();
    Accepted { script, directives, inherited: &[], is_array: is_array(script) }.cautions()
}

/// What there will still be to say once the script has its modern header.
fn remaining(header: &ModernHeader, rules: &Rules, script: &Script) -> Vec<Diagnostic> {
    let review = rules.review(&Source::of_script(&header.lines.join("\n")));
    let of_header = review.diagnostics.iter().map(|it| Diagnostic { line: None, ..it.clone() });
    let is_sound = !review.diagnostics.iter().any(Diagnostic::is_error);
    let of_body = if is_sound { cautions(&review, script) } else { Vec::new() };
    script.source.findings().iter().cloned().chain(of_header).chain(of_body).collect()
}

fn print_modern(header: &ModernHeader, review: &Review, script: &Script) -> io::Result<()> {
    let mut remarks = anstream::stderr();
    let title = Level::ERROR.primary_title("these directives are Cray DataWarp's; replace them all with:");
    writeln!(remarks, "{}\n", Renderer::styled().render(&[Group::with_title(title)]))?;
    header.lines.iter().try_for_each(|line| writeln!(remarks, "{}", printable(line)))?;
    writeln!(remarks)?;
    header.remarks.iter().try_for_each(|remark| writeln!(remarks, "note: {}\n", printable(remark)))?;
    review.diagnostics.iter().try_for_each(|it| writeln!(remarks, "{}\n", render(it, script)))?;
    writeln!(remarks, "{}: refused", script.name)
}

fn print_json(review: &Review, modern: Option<&ModernHeader>) -> io::Result<()> {
    let directives = review.directives.iter().map(
        |(line, directive)| json!({"line": line, "text": directive.text(), "variable": directive.variable()}),
    );
    let diagnostics = review.diagnostics.iter().map(|Diagnostic { severity, line, message, help, .. }| {
        json!({"severity": severity, "line": line, "message": message, "help": help})
    });
    let header = modern.map(|header| &header.lines);
    let report = json!({"directives": Vec::from_iter(directives), "diagnostics": Vec::from_iter(diagnostics), "header": header});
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
    let warnings = Some(review.diagnostics.len() as u64)
        .filter(|count| *count > 0)
        .map(|count| counted(count, "warning"));
    match (review.directives.len() as u64, warnings) {
        (0, None) => writeln!(out, "{}: no directives", script.name)?,
        (count, warnings) => {
            let verdict = warnings.map_or("no faults".into(), |warnings| format!("accepted with {warnings}"));
            writeln!(out, "{}: {}, {verdict}", script.name, counted(count, "directive"))?
        }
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
