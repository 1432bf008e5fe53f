//! What a key or a value must look like.

use regex::Regex;

/// The units of a capacity, smallest first.
pub const UNITS: [&str; 8] = ["KB", "KiB", "MB", "MiB", "GB", "GiB", "TB", "TiB"];
/// What the keys that give a container its storage begin with.
pub const BINDINGS: [&str; 3] = ["DW_JOB_", "DW_PERSISTENT_", "DW_GLOBAL_"];

/// The shapes that Warren knows need no regular expression, and their faults can be explained in words.
#[derive(Clone, Debug)]
pub enum Pattern {
    OneOf(Vec<String>),
    Name,
    Capacity,
    Binding,
    Other { written: String, regex: Regex },
}

impl Pattern {
    pub(super) fn one_of<'a>(words: impl IntoIterator<Item = &'a str>) -> Self {
        Self::OneOf(words.into_iter().map(String::from).collect())
    }

    /// From a Go regular expression, as a ruleset has them.
    pub fn new(written: &str) -> Result<Self, regex::Error> {
        Ok(match (written, alternatives(written)) {
            (_, Some(words)) => Self::one_of(words),
            ("^[a-z][a-z0-9-]+$", _) => Self::Name,
            (r"^\d+(KiB|KB|MiB|MB|GiB|GB|TiB|TB)$", _) => Self::Capacity,
            ("^(DW_JOB_|DW_PERSISTENT_|DW_GLOBAL_)[a-z][a-z0-9_]+$", _) => Self::Binding,
            _ => Self::Other { written: written.into(), regex: Regex::new(&with_ascii_classes(written))? },
        })
    }

    pub fn matches(&self, text: &str) -> bool {
        match self {
            Self::OneOf(words) => words.iter().any(|word| word == text),
            Self::Name => is_identifier(text, b'-'),
            Self::Capacity => {
                let unit = text.trim_start_matches(|c: char| c.is_ascii_digit());
                unit.len() < text.len() && UNITS.contains(&unit)
            }
            Self::Binding => BINDINGS
                .iter()
                .any(|prefix| text.strip_prefix(prefix).is_some_and(|rest| is_identifier(rest, b'_'))),
            Self::Other { regex, .. } => regex.is_match(text),
        }
    }

    /// Every word that matches, if they can be listed.
    pub(super) fn words(&self) -> impl Iterator<Item = &str> {
        let words = if let Self::OneOf(words) = self { words.as_slice() } else { &[] };
        words.iter().map(String::as_str)
    }
}

fn is_identifier(text: &str, joiner: u8) -> bool {
    matches!(text.as_bytes(), [b'a'..=b'z', _, ..])
        && text.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == joiner)
}

/// The words of `^word$` or `^(one|two)$`.
fn alternatives(written: &str) -> Option<Vec<&str>> {
    let inner = written.strip_prefix('^')?.strip_suffix('$')?;
    let group = inner.strip_prefix('(').and_then(|inner| inner.strip_suffix(')'));
    let words = group.map_or_else(|| vec![inner], |group| group.split('|').collect());
    let is_literal = |word: &&str| word.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    words.iter().all(is_literal).then_some(words)
}

/// Go's `\d` and `\w` are ASCII, and Rust's are not.
fn with_ascii_classes(written: &str) -> String {
    let classes = [(r"\d", "[0-9]"), (r"\D", "[^0-9]"), (r"\w", "[[:word:]]"), (r"\W", "[[:^word:]]")];
    let narrowed =
        |part: &str| classes.iter().fold(part.to_owned(), |part, (go, rust)| part.replace(go, rust));
    written.split(r"\\").map(narrowed).collect::<Vec<_>>().join(r"\\")
}
