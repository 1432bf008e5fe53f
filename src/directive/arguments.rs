//! One directive's arguments against one rule: DWS's rule engine, with a fix for each fault.

use std::collections::HashSet;

use super::diagnostic::Report;
use super::header::PREFIX;
use super::rules::{ArgumentRule, CommandRule, ValueRule};
use super::text::{Word, is_invisible, listed, quoted};
use super::{advice, datawarp};

/// The values that `uniqueWithin` has seen in a job, each with its scope.
pub type Taken<'a> = HashSet<(&'a str, &'a str)>;

/// An argument that passed its rule.
#[derive(Clone, Copy, Debug)]
pub struct Argument<'a> {
    pub key: &'a str,
    pub value: Word<'a>,
}

/// A directive as far as it could be understood, for the checks that span the job.
pub struct Draft<'a> {
    /// The command that was meant, which `word` may misspell.
    pub command: &'a str,
    pub word: Word<'a>,
    /// Those that passed their rules.
    pub arguments: Vec<Argument<'a>>,
    pub written: &'a [Word<'a>],
}

impl<'a> Draft<'a> {
    pub fn value(&self, key: &str) -> Option<Word<'a>> {
        self.arguments.iter().find(|argument| argument.key == key).map(|argument| argument.value)
    }

    /// The value of `key`, even if it is at fault.
    pub fn written_value(&self, key: &str) -> Option<&'a str> {
        self.written.iter().find_map(|word| word.text.strip_prefix(key)?.strip_prefix('='))
    }
}

pub struct Checker<'a, 'job> {
    rule: &'a CommandRule,
    datawarp: datawarp::Reading<'a>,
    /// The words not yet read.
    rest: &'job [Word<'a>],
    keys: HashSet<&'a str>,
    /// For each of the rule's arguments, whether it was given or has been named in a fix.
    accounted_for: Vec<bool>,
    taken: &'job mut Taken<'a>,
    report: &'job mut Report,
}

impl<'a, 'job> Checker<'a, 'job> {
    pub fn new(
        rule: &'a CommandRule,
        words: &'job [Word<'a>],
        taken: &'job mut Taken<'a>,
        report: &'job mut Report,
    ) -> Self {
        let datawarp = datawarp::Reading::new(&rule.command, words);
        let accounted_for = vec![false; rule.arguments.len()];
        Self { rule, datawarp, rest: words, keys: HashSet::new(), accounted_for, taken, report }
    }

    /// Reports every fault, and returns the arguments that have none.
    pub fn run(mut self, command: Word<'a>) -> Vec<Argument<'a>> {
        let mut sound = Vec::new();
        while let Some(word) = self.rest.split_off_first().filter(|_| !self.report.is_full()) {
            sound.extend(self.word(*word));
        }
        let missing = self.rule.arguments.iter().zip(&self.accounted_for);
        let missing: Vec<&ArgumentRule> =
            missing.filter_map(|(rule, &given)| (rule.required && !given).then_some(rule)).collect();
        if !missing.is_empty() {
            let keys = listed(missing.iter().map(|rule| rule.label()), "and");
            let example = |rule: &&ArgumentRule| {
                format!("{}={}", rule.label(), advice::example(rule.label(), &rule.value))
            };
            let examples: Vec<String> = missing.iter().map(example).collect();
            self.report.fault(
                command,
                format!("{} is missing {keys}", self.rule.command),
                format!("add {}", examples.join(" ")),
            );
        }
        sound
    }

    fn word(&mut self, word: Word<'a>) -> Option<Argument<'a>> {
        let (key, value) = word.key_and_value();
        let position = self.rule.position(key.text);
        if let Some(position) = position {
            self.accounted_for[position] = true;
        }
        if let Some((message, help)) = lexical_fault(word) {
            self.report.fault(word, message, help);
            if word.text.starts_with('#') {
                self.rest = &[];
            }
            return None;
        }
        // DWS keeps the command among the arguments, under this key.
        let Some(position) = position.filter(|_| key.text != "command") else {
            self.unknown(word);
            return None;
        };
        if !self.keys.insert(key.text) {
            let message = format!("{} is repeated", quoted(key.text));
            self.report.fault(word, message, format!("give {} only once in a directive", key.text));
            return None;
        }
        let rule = &self.rule.arguments[position];
        match value {
            Some(value) => self.value(key.text, value, rule).then_some(Argument { key: key.text, value }),
            None => {
                self.bare_key(key, rule);
                None
            }
        }
    }

    fn value(&mut self, key: &'a str, value: Word<'a>, rule: &'a ArgumentRule) -> bool {
        let accepted = rule.value.accepts(value.text);
        let loose = self.loose_word().filter(|_| !accepted || value.text.is_empty());
        let joined =
            loose.map(|next| format!("{}{next}", value.text)).filter(|joined| rule.value.accepts(joined));
        let (message, help) = match (joined, &rule.unique_within) {
            (Some(joined), _) => {
                let next = self.rest.split_off_first().map_or("", |word| word.text);
                let written = quoted(&format!("{key}={} {next}", value.text));
                (format!("a space splits {written}"), format!("write {key}={joined}"))
            }
            _ if !accepted => self
                .datawarp
                .fault(key, value.text)
                .unwrap_or_else(|| advice::wrong_value(key, value.text, &rule.value)),
            (_, Some(scope)) if !self.taken.insert((scope, value.text)) => (
                format!("{key} {} is used twice", quoted(value.text)),
                format!("give each {} its own {key}; it must be unique within the job", self.rule.command),
            ),
            _ => return true,
        };
        self.report.fault(value, message, help);
        false
    }

    fn bare_key(&mut self, key: Word<'a>, rule: &ArgumentRule) {
        if !rule.needs_value && matches!(rule.value, ValueRule::Any | ValueRule::Bool) {
            return;
        }
        let spaced = self.rest.first().and_then(|next| next.text.strip_prefix('='));
        if spaced.is_some() {
            self.rest.split_off_first();
        }
        let mut value = spaced.filter(|value| !value.is_empty());
        if value.is_none() && self.loose_word().is_some() {
            value = self.rest.split_off_first().map(|word| word.text);
        }
        let help = match value.and_then(|value| advice::corrected(value, &rule.value)) {
            Some(value) => format!("write {}={value}, with no spaces", key.text),
            None => format!("write {}={}", key.text, advice::example(key.text, &rule.value)),
        };
        self.report.fault(key, format!("{} needs a value", quoted(key.text)), help);
    }

    /// The next word, if it can only be part of this argument.
    fn loose_word(&self) -> Option<&'a str> {
        let next = self.rest.first()?.text;
        (!next.contains(['=', '#', '\\']) && self.rule.position(next).is_none()).then_some(next)
    }

    fn unknown(&mut self, word: Word<'a>) {
        let (key, value) = word.key_and_value();
        let Some(value) = value else { return self.stray(word) };
        if let Some((message, help)) = self.datawarp.fault(key.text, value.text) {
            return self.report.fault(word, message, help);
        }
        let keys = advice::keys_of(self.rule);
        let help = match (advice::meant_key(key.text, self.rule), self.rule.command.as_str()) {
            (Some(meant), _) => {
                self.account_for(&meant);
                let rule = self.rule.position(&meant).map(|position| &self.rule.arguments[position].value);
                let mended = rule.and_then(|rule| advice::corrected(value.text, rule));
                format!("write {meant}={}; {keys}", mended.as_deref().unwrap_or(value.text))
            }
            (None, "persistentdw") if advice::is_any_key(key.text) => {
                format!("remove it, since create_persistent settles that; {keys}")
            }
            (None, _) => format!("remove it; {keys}"),
        };
        let shown = if key.text.is_empty() { word } else { key };
        self.report.fault(
            shown,
            format!("unknown key {} for {}", quoted(shown.text), self.rule.command),
            help,
        );
    }

    /// A word with no `=`.
    fn stray(&mut self, word: Word<'a>) {
        let text = word.text;
        if advice::is_any_command(text) && self.rest.first().is_some_and(|next| next.text.contains('=')) {
            self.rest = &[];
            let message = format!("{} is in the middle of another directive", quoted(text));
            return self.report.fault(
                word,
                message,
                format!("begin each directive with {PREFIX}: {PREFIX} {text} ..."),
            );
        }
        let is_given_later =
            |rule: &ArgumentRule| self.rest.iter().any(|word| rule.key.matches(word.key_and_value().0.text));
        let wanted = self.rule.arguments.iter().zip(&self.accounted_for).find(|&(rule, &given)| {
            rule.required
                && !given
                && rule.value.accepts(text)
                && !self.is_path_in_pieces()
                && !is_given_later(rule)
        });
        let with_colon = text.split_once(':').filter(|(key, _)| self.rule.position(key).is_some());
        let help = match with_colon.or(wanted.map(|(rule, _)| (rule.label(), text))) {
            Some((key, value)) => {
                self.account_for(key);
                format!("write {key}={value}")
            }
            None => format!(
                "remove it, or put a path that holds a space in quotes; {}",
                advice::keys_of(self.rule)
            ),
        };
        self.report.fault(word, format!("{} is not a key=value argument", quoted(text)), help);
    }

    /// Whether a stray word is likelier to be the rest of a path than the other end of the copy.
    fn is_path_in_pieces(&self) -> bool {
        self.keys.contains("source") || self.keys.contains("destination")
    }

    fn account_for(&mut self, key: &str) {
        if let Some(position) = self.rule.position(key) {
            self.accounted_for[position] = true;
        }
    }
}

/// What a shell would understand and DWS does not, and what the eye cannot see.
pub fn lexical_fault(word: Word<'_>) -> Option<(String, String)> {
    let shown = || quoted(word.text);
    let is_last = || word.surroundings().1.split_whitespace().next().is_none_or(|next| next.starts_with('#'));
    let (message, help) = if word.text.eq_ignore_ascii_case(PREFIX) {
        (format!("{} is in the middle of another directive", shown()), "begin a new line with #DW".into())
    } else if word.text.starts_with('#') {
        (
            format!("{} starts a comment, which a directive cannot hold", shown()),
            "move the comment to a line of its own".into(),
        )
    } else if word.text.contains(is_invisible) {
        let visible: String = word.text.chars().filter(|&c| !is_invisible(c)).collect();
        let help = if visible.is_empty() { "delete it".into() } else { format!("retype it as {visible}") };
        (format!("{} holds an invisible character", shown()), help)
    } else if word.text.contains(char::REPLACEMENT_CHARACTER) {
        (format!("{} holds bytes that are not UTF-8", shown()), "save the script as UTF-8".into())
    } else if word.text.ends_with('\\') && is_last() {
        let help = "remove it and write the whole directive on one line; there are no continuation lines";
        ("a backslash (`\\`) does not continue a directive".into(), help.into())
    } else {
        return None;
    };
    Some((message, help))
}
