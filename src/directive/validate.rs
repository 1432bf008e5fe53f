//! From a job's wording to its directives, or to everything that is wrong with it.

use super::arguments::{Checker, Draft, Taken, lexical_fault};
use super::diagnostic::{Diagnostic, Refusal, Report};
use super::header::PREFIX;
use super::meaning::Directive;
use super::rules::Rules;
use super::source::{Source, Tally};
use super::statement::{self, Opening, Statement};
use super::text::{Line, Word, lines, listed, quoted};
use super::{advice, datawarp, references, volumes};
use crate::model::nearest;

/// Everything that there is to say about a [`Source`].
#[derive(Clone, Debug, Default)]
pub struct Review {
    /// Each with its line. Empty if any of the diagnostics is an error.
    pub directives: Vec<(Option<usize>, Directive)>,
    pub diagnostics: Vec<Diagnostic>,
}

impl Review {
    /// The directives, and a line for each warning.
    pub fn accept(self) -> Result<(Vec<Directive>, Vec<String>), Refusal> {
        let warnings =
            self.diagnostics.iter().filter(|it| !it.is_error()).map(Diagnostic::to_string).collect();
        match Refusal::of(self.diagnostics) {
            Some(refusal) => Err(refusal),
            None => Ok((self.directives.into_iter().map(|(_, directive)| directive).collect(), warnings)),
        }
    }
}

impl Rules {
    pub fn validate(&self, source: &Source) -> Result<Vec<Directive>, Refusal> {
        self.review(source).accept().map(|(directives, _)| directives)
    }

    pub fn review(&self, source: &Source) -> Review {
        let mut report = Report::default();
        source.findings().iter().for_each(|finding| report.add(finding.clone()));
        let statements = self.with_presets(source).unwrap_or_else(|excess| {
            report.add(*excess);
            Vec::new()
        });
        let (mut drafts, mut taken) = (Vec::new(), Taken::new());
        let scratch = datawarp::Scratch::of(&statements);
        for statement in &statements {
            if !report.is_full() {
                drafts.extend(self.draft(statement, &scratch, &mut taken, &mut report));
            }
        }
        volumes::check(&drafts, &self.pools, &mut report);
        references::check(&drafts, self, &mut report);
        let mut directives = Vec::new();
        if report.faults() == 0 {
            directives.extend(statements.iter().filter_map(|statement| interpret(statement, &mut report)));
        }
        if report.faults() > 0 {
            directives.clear();
        }
        Review { directives, diagnostics: report.finish() }
    }

    fn with_presets<'a>(&'a self, source: &'a Source) -> Result<Vec<Statement<'a>>, Box<Diagnostic>> {
        let (mut all, mut tally) = (Vec::new(), Tally::default());
        for statement in source.statements() {
            let number = statement.start.line.number;
            let name =
                (statement.opening == Opening::Bare).then(|| statement.text().split_off(PREFIX.len() + 1));
            let statements = match name.and_then(|name| self.presets.get_key_value(&name)) {
                Some((name, texts)) => {
                    let line = |text| Line { number, text, preset: Some(name.as_str()) };
                    let statements =
                        texts.iter().flat_map(|text| statement::of_attribute(lines(text).map(line)));
                    Some(Vec::from_iter(statements))
                        .filter(|found| !found.is_empty())
                        .unwrap_or(vec![statement])
                }
                None => vec![statement],
            };
            let bytes =
                statements.iter().flat_map(|statement| &statement.words).map(|word| word.text.len()).sum();
            tally.add(statements.len(), bytes, number)?;
            all.extend(statements);
        }
        Ok(all)
    }

    fn draft<'a>(
        &'a self,
        statement: &'a Statement<'a>,
        scratch: &datawarp::Scratch,
        taken: &mut Taken<'a>,
        report: &mut Report,
    ) -> Option<Draft<'a>> {
        let command = self.command(statement, scratch, report)?;
        let (&word, written) = statement.words.split_first()?;
        let mut arguments = Vec::new();
        for rule in self.commands.iter().filter(|rule| rule.command == command) {
            let faults = report.faults();
            arguments = Checker::new(rule, written, taken, report).run(word);
            if report.faults() > faults {
                break;
            }
        }
        Some(Draft { command, word, arguments, written })
    }

    /// Checks the prefix and the command. Returns the command that was meant, if that can be told.
    fn command<'a>(
        &'a self,
        statement: &Statement<'a>,
        scratch: &datawarp::Scratch,
        report: &mut Report,
    ) -> Option<&'a str> {
        let known = self.command_names();
        let Statement { opening, start, words } = statement;
        let first = words.first().filter(|word| !word.text.contains('='));
        let exact = first.and_then(|word| known.iter().copied().find(|command| *command == word.text));
        let meant = exact.or_else(|| advice::meant(first?.text, &known));
        let modern = |command| datawarp::Reading::new(command, words).modern(scratch).join(" and ");
        let commands = || format!("the commands are {}", listed(&known, "and"));
        let fix = || match meant {
            Some(command) => format!("write {}", modern(command)),
            None if words.iter().any(|word| word.text.starts_with("capacity=")) => {
                format!("write {}", modern("jobdw"))
            }
            None => format!("write {PREFIX} and a command; {}", commands()),
        };
        match (opening, first) {
            (Opening::WrongSentinel, _) => {
                let message = "Flux does not read this line, so the job would get no storage";
                report.fault(*start, message, "begin it with #FLUX: or #flux:");
            }
            (Opening::WrongPrefix, _) => {
                let message = match first.filter(|_| start.text == PREFIX) {
                    Some(command) => {
                        format!("there is no space between {PREFIX} and {}", quoted(command.text))
                    }
                    None => format!("{} is not the prefix {PREFIX}", quoted(start.text)),
                };
                report.fault(*start, message, format!("{}; ##DW switches a line off", fix()));
            }
            _ if exact.is_some() => {}
            (Opening::Bare, Some(word)) if words.len() == 1 || meant.is_none() => {
                self.unknown_preset(*word, report);
                return None;
            }
            (_, None) => {
                let word = *words.first().unwrap_or(start);
                report.fault(word, format!("there is no command at {}", quoted(word.text)), fix());
            }
            (_, Some(word)) => {
                let reading = meant
                    .map(|command| (command, datawarp::Reading::new(command, words).copies_a_directory()));
                let (message, help) = lexical_fault(*word)
                    .unwrap_or_else(|| unknown_command(word.text, reading, fix(), commands()));
                report.fault(*word, message, help);
            }
        }
        meant
    }

    fn unknown_preset(&self, word: Word<'_>, report: &mut Report) {
        let presets = || self.presets.keys().map(String::as_str);
        let directive = format!("{PREFIX} jobdw type=xfs capacity=10GiB name=scratch");
        if self.presets.contains_key(word.text) {
            let help =
                format!("write a directive like {directive}; a preset holds directives, and no other preset");
            return report.fault(word, format!("preset {} gives no directive", quoted(word.text)), help);
        }
        let help = match nearest(word.text, presets()) {
            Some(preset) => format!("write {preset}; the presets are {}", listed(presets(), "and")),
            None if advice::tidied(word.text) == PREFIX => {
                format!("write {PREFIX} with no quotes around the text")
            }
            None if advice::tidied(word.text).is_empty() => "write the text in plain quotes, \" or '".into(),
            None if self.presets.is_empty() => {
                format!("write a directive like {directive}; no presets are configured")
            }
            None => format!("write {}, or a directive like {directive}", listed(presets(), "or")),
        };
        report.fault(word, format!("{} is not a directive or a preset", quoted(word.text)), help);
    }
}

/// `meant` is the command, and whether it is a copy of a directory.
fn unknown_command(
    word: &str,
    meant: Option<(&str, bool)>,
    fix: String,
    commands: String,
) -> (String, String) {
    let datawarp = format!("{} is Cray DataWarp's command", quoted(word));
    match (word, meant) {
        ("swap", _) => {
            (datawarp, "remove the line; there is no swap space, and jobdw gives scratch space".into())
        }
        ("stage_in" | "stage_out", Some((command, is_directory))) => {
            let slash = if is_directory { ", and end the source with a /" } else { "" };
            (datawarp, format!("write {command}, with no type{slash}; in full, {fix}"))
        }
        (_, Some((command, _))) => {
            (format!("unknown command {}", quoted(word)), format!("write {command}; {commands}"))
        }
        (_, None) => (format!("unknown command {}", quoted(word)), fix),
    }
}

/// Only a site's wider rules can let through what fails here.
fn interpret(statement: &Statement<'_>, report: &mut Report) -> Option<(Option<usize>, Directive)> {
    let directive = statement.text().parse().inspect_err(|cause| {
        let help = "write what the built-in rules allow; Warren needs each volume's name, type and capacity";
        report.fault(statement.start, format!("the site's ruleset allows this, but {cause}"), help);
    });
    Some((statement.start.line.number, directive.ok()?))
}
