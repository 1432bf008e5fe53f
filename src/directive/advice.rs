//! Guesses at what was meant, so that a refusal can carry the spelling that would work.

use super::pattern::{BINDINGS, Pattern, UNITS};
use super::rules::{ArgumentRule, CommandRule, ValueRule, WrongItem, wrong_item};
use super::text::{is_invisible, listed, quoted};
use crate::model::nearest;

pub const COMMANDS: [&str; 7] =
    ["jobdw", "create_persistent", "persistentdw", "destroy_persistent", "copy_in", "copy_out", "container"];
const DATAWARP_COMMANDS: [&str; 3] = ["stage_in", "stage_out", "swap"];

/// What people write for a command or a key, where spelling alone would mislead.
const SYNONYMS: [(&str, &[&str]); 11] = [
    ("copy_in", &["stage_in", "stagein", "stage-in", "data_in", "datain"]),
    ("copy_out", &["stage_out", "stageout", "stage-out", "data_out", "dataout"]),
    ("create_persistent", &["create", "make_persistent", "new_persistent", "persistent_create"]),
    ("destroy_persistent", &["destroy", "delete", "delete_persistent", "remove_persistent", "rm_persistent"]),
    ("persistentdw", &["use_persistent", "attach_persistent", "mount_persistent"]),
    ("jobdw", &["job", "scratch"]),
    ("capacity", &["size", "cap", "space"]),
    ("type", &["fs", "fstype", "fs_type", "filesystem"]),
    ("source", &["src", "from"]),
    ("destination", &["dest", "dst", "to", "target"]),
    ("profile", &["pool"]),
];

/// NNF's and DataWarp's. Telling a near miss from a comment must not depend on configuration.
pub fn every_command() -> impl Iterator<Item = &'static str> {
    COMMANDS.into_iter().chain(DATAWARP_COMMANDS)
}

pub fn is_any_command(word: &str) -> bool {
    every_command().any(|command| command == word)
}

pub fn is_any_key(word: &str) -> bool {
    let keys =
        ["type", "capacity", "name", "profile", "source", "destination", "access", "access_mode", "pool"];
    keys.iter().any(|key| key.eq_ignore_ascii_case(word))
}

/// Undoes what editors and other languages add: quotes, long dashes, separators and invisible characters.
pub fn tidied(word: &str) -> String {
    let is_quote = |c: char| "\"'`“”„‘’«»".contains(c);
    let plain = |c: char| if matches!(c, '\u{2010}'..='\u{2015}' | '\u{2212}') { '-' } else { c };
    let kept = word.trim_end_matches([',', ';']).chars().filter(|&c| !is_invisible(c) && !is_quote(c));
    kept.map(plain).collect()
}

/// The command or key that `word` stands for.
pub fn meant<'a>(word: &str, known: &[&'a str]) -> Option<&'a str> {
    let word = tidied(word).trim_matches(['-', ':']).to_lowercase();
    let synonym = SYNONYMS.iter().find(|(_, others)| others.contains(&word.as_str()));
    let by_synonym = synonym.and_then(|(right, _)| known.iter().copied().find(|known| known == right));
    by_synonym.or_else(|| nearest(&word, known.iter().copied()))
}

pub fn meant_key(key: &str, rule: &CommandRule) -> Option<String> {
    let upper = key.trim_start_matches('$').to_ascii_uppercase();
    let binding = BINDINGS.iter().find_map(|prefix| {
        Some(format!("{prefix}{}", upper.strip_prefix(prefix)?.to_lowercase().replace('-', "_")))
    });
    let keys: Vec<&str> = rule.arguments.iter().flat_map(|argument| argument.key.words()).collect();
    binding.filter(|key| rule.position(key).is_some()).or_else(|| meant(key, &keys).map(String::from))
}

/// `jobdw takes type, capacity, name, profile and requires`.
pub fn keys_of(rule: &CommandRule) -> String {
    match rule.arguments.as_slice() {
        [] => format!("{} takes no arguments", rule.command),
        arguments => {
            format!("{} takes {}", rule.command, listed(arguments.iter().map(ArgumentRule::label), "and"))
        }
    }
}

/// A value to show in a fix when there is nothing to go on.
pub fn example(key: &str, rule: &ValueRule) -> String {
    match (key, rule) {
        (_, ValueRule::Text(pattern @ Pattern::OneOf(_))) => pattern.words().collect::<Vec<_>>().join("|"),
        (_, ValueRule::Bool) => "true".into(),
        ("capacity", _) => "10GiB".into(),
        ("source" | "destination", _) => "<path>".into(),
        ("name" | "profile", _) => "<name>".into(),
        _ => "<value>".into(),
    }
}

/// The message and the help for a value that its rule does not accept.
pub fn wrong_value(key: &str, value: &str, rule: &ValueRule) -> (String, String) {
    let message = match rule {
        _ if value.is_empty() => format!("{key} is empty"),
        ValueRule::List(patterns) => match wrong_item(patterns, value) {
            Some(WrongItem::Repeated(item)) => format!("{} is repeated in {key}", quoted(item)),
            Some(WrongItem::Unknown("")) => format!("{key} has an empty word in {}", quoted(value)),
            Some(WrongItem::Unknown(item)) => format!("{} is not a word that {key} takes", quoted(item)),
            None => format!("{} is not a valid {key}", quoted(value)),
        },
        _ => format!("{} is not a valid {key}", quoted(value)),
    };
    let shape = shape(key, rule);
    let fix = corrected(value, rule).map(|right| format!("write {key}={right}"));
    let help = if value.contains(['$', '%']) {
        format!("write the value itself, since variables are not expanded in directives; {shape}")
    } else if value.contains('=') {
        format!("separate arguments with spaces; {shape}")
    } else if value.contains('#') {
        format!("move the comment to a line of its own; {shape}")
    } else if value.contains(['"', '\'', '“', '”', '‘', '’']) {
        format!("{}, without quotes; {shape}", fix.as_deref().unwrap_or("write it"))
    } else {
        fix.map_or_else(|| shape.clone(), |fix| format!("{fix}; {shape}"))
    };
    (message, help)
}

/// The rule, in words.
fn shape(key: &str, rule: &ValueRule) -> String {
    let choices = |pattern: &Pattern| match pattern {
        Pattern::OneOf(words) => words.clone(),
        Pattern::Name => vec!["2 or more of a-z, 0-9 and -, starting with a letter".into()],
        Pattern::Capacity => vec![format!("a whole number and one of {}, like 10GiB", UNITS.join(" "))],
        Pattern::Binding => vec![format!("{} and a name", listed(BINDINGS, "or"))],
        Pattern::Other { written, .. } => vec![format!("text that matches {written}")],
    };
    let shape = match rule {
        ValueRule::Any => "one word".into(),
        ValueRule::Text(pattern) => listed(choices(pattern), "or"),
        ValueRule::List(patterns) if patterns.is_empty() => "different words, joined by commas".into(),
        ValueRule::List(patterns) => {
            format!("any of {}, joined by commas", listed(patterns.iter().flat_map(choices), "and"))
        }
        ValueRule::Integer { min, max } => {
            let bound =
                |word, bound: &Option<i64>| bound.map(|n| format!(", {word} {n}")).unwrap_or_default();
            format!("a whole number{}{}", bound("at least", min), bound("at most", max))
        }
        ValueRule::Bool => "true or false".into(),
    };
    format!("{key} is {shape}")
}

/// A value close to `value` that the rule accepts.
pub fn corrected(value: &str, rule: &ValueRule) -> Option<String> {
    const LONGEST: usize = 200;
    let tidy = Some(value).filter(|value| value.len() <= LONGEST).map(tidied)?;
    let guess = match rule {
        ValueRule::Text(Pattern::Name) => Some(name(&tidy)),
        ValueRule::Text(Pattern::Capacity) => capacity(&tidy),
        ValueRule::Text(pattern) => nearest(&tidy, pattern.words()).map(String::from),
        ValueRule::List(patterns) => {
            let mut items: Vec<&str> = Vec::new();
            for item in
                tidy.split(',').filter_map(|item| nearest(item, patterns.iter().flat_map(Pattern::words)))
            {
                if !items.contains(&item) {
                    items.push(item);
                }
            }
            Some(items.join(","))
        }
        _ => None,
    };
    [tidy].into_iter().chain(guess).find(|guess| !guess.is_empty() && rule.accepts(guess))
}

pub fn name(wrong: &str) -> String {
    let lower = wrong.to_ascii_lowercase();
    let parts: Vec<&str> =
        lower.split(|c: char| !c.is_ascii_alphanumeric()).filter(|part| !part.is_empty()).collect();
    let name = parts.join("-");
    if name.is_empty() || Pattern::Name.matches(&name) { name } else { format!("dw-{name}") }
}

/// The same amount, in the largest unit that makes it whole. A bare number has no unit to keep.
fn capacity(wrong: &str) -> Option<String> {
    // `1,000GB` and `1,5TB` cannot be told apart, so neither gets a guess.
    let wrong = wrong.trim_start_matches('+').trim_end_matches('s').to_ascii_lowercase();
    wrong.contains(char::is_alphabetic).then_some(())?;
    let bytes = parse_size::parse_size(&wrong).ok().filter(|&bytes| bytes > 0)?;
    let units = UNITS
        .into_iter()
        .rev()
        .filter_map(|unit| Some((unit, parse_size::parse_size(format!("1{unit}")).ok()?)));
    let is_alike = |unit: &str| wrong.contains('i') == unit.contains('i');
    let whole: Vec<(&str, u64)> = units.filter(|(_, size)| bytes % size == 0).collect();
    let (unit, size) =
        whole.iter().find(|(unit, _)| is_alike(unit)).or(whole.first()).unwrap_or(&("KiB", 1024));
    Some(format!("{}{unit}", bytes.div_ceil(*size)))
}
