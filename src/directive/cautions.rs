//! What sound directives leave wrong with a job: variables that it will not have, and tasks that share a destination.

use std::collections::HashSet;

use super::diagnostic::{Diagnostic, Report, Severity};
use super::header::LineKind;
use super::meaning::{Command, Directive, JOB_VARIABLE, Location, PERSISTENT_VARIABLE, variable};
use super::symbols::has_symbol;
use super::text::{Line, Word, clipped, listed, quoted, words};
use super::{advice, datawarp};
use crate::model::nearest;

/// What a job with directives may have, besides a variable for each volume.
const GENERAL: [&str; 4] = ["DW_WORKFLOW_NAME", "DW_WORKFLOW_NAMESPACE", "DW_WORKFLOW_TOKEN", "DW_REQUIRES"];

/// A job whose directives have passed, or that has none.
#[derive(Clone, Copy, Default)]
pub struct Accepted<'a> {
    /// Empty if it has none.
    pub script: &'a str,
    pub directives: &'a [Directive],
    /// The names of variables that it is known to have, such as those of a job that it runs inside.
    pub inherited: &'a [String],
    pub is_array: bool,
}

impl Accepted<'_> {
    pub fn cautions(&self) -> Vec<Diagnostic> {
        let mut report = Report::default();
        if self.script.contains("DW_") {
            self.check_variables(&mut report);
        }
        self.directives
            .iter()
            .filter(|_| self.is_array)
            .filter_map(shared_destination)
            .for_each(|it| report.add(it));
        report.finish()
    }

    fn check_variables(&self, report: &mut Report) {
        let commands = || Line::all(self.script).filter(|line| !line.text.trim_start().starts_with('#'));
        let mut known: HashSet<String> = self.variables().collect();
        let body = Line::all(self.script).skip_while(|line| LineKind::of(line.text) != LineKind::Command);
        known.extend(body.filter(|line| !line.text.trim_start().starts_with("##")).flat_map(defined));
        for (word, name) in commands().flat_map(expansions) {
            // Without directives, any other name is likely to be the user's own.
            let is_ours = !self.directives.is_empty()
                || [JOB_VARIABLE, PERSISTENT_VARIABLE].iter().any(|prefix| name.starts_with(prefix));
            if !report.wants_warnings() {
                return;
            }
            if is_ours && known.insert(name.into()) {
                let message =
                    format!("{} will be empty, because no directive sets it", quoted(&format!("${name}")));
                report.warn(word, message, self.help(&clipped(name, 100)));
            }
        }
    }

    fn variables(&self) -> impl Iterator<Item = String> {
        let of_one = |directive: &Directive| match directive.command() {
            Command::JobDw { kind, .. } => {
                vec!["DW_JOBS".into(), variable(JOB_VARIABLE, &kind.name().to_uppercase())]
            }
            Command::PersistentDw { .. } => vec!["DW_PERSISTENTS".into()],
            _ => Vec::new(),
        };
        let general = GENERAL.into_iter().filter(|_| !self.directives.is_empty()).map(String::from);
        let own = self.directives.iter().flat_map(move |it| of_one(it).into_iter().chain(it.variable()));
        own.chain(general).chain(self.inherited.iter().cloned())
    }

    fn help(&self, wrong: &str) -> String {
        // Only a volume's name has lower case in it.
        let volumes =
            Vec::from_iter(self.variables().filter(|name| name.contains(char::is_lowercase)).take(20));
        let names = || volumes.iter().map(String::as_str);
        let scratch = self.directives.iter().filter_map(|directive| match directive.command() {
            Command::JobDw { name, kind, .. } => Some((kind.is_sliced(), name.to_string())),
            _ => None,
        });
        let modern = datawarp::Scratch::among(scratch).variable(wrong).unwrap_or(wrong.into());
        // Without the directives, there is no telling which volume has which of DataWarp's modes.
        let own = Vec::from_iter(
            names().filter(|name| name.starts_with(JOB_VARIABLE)).map(|name| format!("${name}")),
        );
        if self.directives.is_empty() && modern != wrong && wrong.starts_with(JOB_VARIABLE) && !own.is_empty()
        {
            return format!("write {}", listed(own, "or"));
        }
        let own_name = |variable: &str| {
            [JOB_VARIABLE, PERSISTENT_VARIABLE]
                .iter()
                .find_map(|it| variable.strip_prefix(it))
                .map(str::to_lowercase)
        };
        let guess = names()
            .find(|name| own_name(name) == own_name(&modern))
            .or_else(|| names().find(|name| name.starts_with(&format!("{modern}_"))))
            .or_else(|| {
                let own_names = Vec::from_iter(names().filter_map(own_name));
                let similar = nearest(&own_name(&modern)?, own_names.iter().map(String::as_str))?;
                names().find(|name| own_name(name).as_deref() == Some(similar))
            });
        let creates =
            self.directives.iter().any(|it| matches!(it.command(), Command::CreatePersistent { .. }));
        let declaration = match (modern.strip_prefix(JOB_VARIABLE), modern.strip_prefix(PERSISTENT_VARIABLE))
        {
            (Some(name), _) => Some(("jobdw type=xfs capacity=10GiB", JOB_VARIABLE, advice::name(name))),
            (_, Some(name)) => Some(("persistentdw", PERSISTENT_VARIABLE, advice::name(name))),
            _ => None,
        };
        let declaration = declaration.filter(|(.., name)| !name.is_empty()).map(|(command, prefix, name)| {
            let right = variable(prefix, &name);
            let renaming = if right == wrong { String::new() } else { format!(", and write ${right}") };
            format!("#DW {command} name={name}{renaming}")
        });
        let others = listed(names().map(|name| format!("${name}")), "or");
        match (guess, declaration) {
            (Some(right), _) => format!("write ${right}"),
            (None, Some(line)) if creates => format!("use the volume in a later job, which has {line}"),
            (None, Some(line)) if others.is_empty() => format!("add {line}"),
            (None, Some(line)) => format!(
                "add {line}; the job has only {}",
                listed(names().map(|name| format!("${name}")), "and")
            ),
            (None, None) if others.is_empty() => "set it, or remove it".into(),
            (None, None) => format!("write {others}, unless you set it yourself"),
        }
    }
}

/// Each name on the line that begins with `DW_`, between the text before and after it.
fn names(text: &str) -> impl Iterator<Item = (&str, &str, &str)> {
    let is_part = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let starts = text.match_indices("DW_").map(|(at, _)| text.split_at(at));
    starts.filter(move |(before, _)| !before.ends_with(is_part)).map(move |(before, rest)| {
        let (name, after) = rest.split_at(rest.find(|c| !is_part(c)).unwrap_or(rest.len()));
        (before, name, after)
    })
}

/// Each `$DW_NAME` and `${DW_NAME}`, unless it has a default for when it is not set.
fn expansions(line: Line<'_>) -> impl Iterator<Item = (Word<'_>, &str)> {
    names(line.text).filter_map(move |(before, name, after)| {
        let has_default = after.trim_start_matches(':').starts_with(['-', '+', '=']);
        let start = before.strip_suffix('$').or(before.strip_suffix("${").filter(|_| !has_default))?;
        Some((Word { text: &line.text[start.len()..before.len() + name.len()], line }, name))
    })
}

/// The variables that a line of the body sets, or that it gives to a job which it submits.
fn defined(line: Line<'_>) -> Vec<String> {
    let assigned = names(line.text).filter(|(.., after)| after.starts_with('=') || after.starts_with(":="));
    let mut variables = Vec::from_iter(assigned.map(|(_, name, _)| name.to_owned()));
    for (command, prefix) in [("jobdw ", JOB_VARIABLE), ("persistentdw ", PERSISTENT_VARIABLE)] {
        let named = line.text.split(command).skip(1).filter_map(|rest| rest.split_once("name="));
        let is_end = |c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c);
        variables.extend(named.filter_map(|(_, rest)| Some(variable(prefix, rest.split(is_end).next()?))));
    }
    variables
}

fn shared_destination(directive: &Directive) -> Option<Diagnostic> {
    let Command::CopyOut { destination: end, .. } = directive.command() else { return None };
    if matches!(end, Location::Job { .. }) || ['a', 'j'].into_iter().any(|own| has_symbol(end.path(), own)) {
        return None;
    }
    let destination = words(directive.text()).find_map(|word| word.strip_prefix("destination="))?;
    let (start, quote) = destination.split_at(destination.trim_end_matches(['"', '\'']).len());
    Some(Diagnostic::new(
        Severity::Warning,
        &format!(
            "every task of the array copies out to {}, over the files of the others",
            quoted(destination)
        ),
        &format!(
            "write destination={}/%j/{quote}; %j is each task's own job id, and under Slurm %a is its index",
            start.trim_end_matches('/')
        ),
    ))
}
