//! Faults and warnings. All their text is made printable and bounded here, so no caller has to.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::text::{Word, abridged, clipped, printable};

/// Checking stops at this many faults, which bounds its time and its output.
const MOST_FAULTS: usize = 50;
const MOST_WARNINGS: usize = 10;
const LONGEST_SENTENCE: usize = 500;
/// Bytes kept of an offending word, and of the line on each side of it.
const CONTEXT: usize = 160;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Diagnostic {
    pub severity: Severity,
    pub line: Option<usize>,
    /// The cause, with the offending word near the start.
    pub message: String,
    /// The fix first, then any explanation.
    pub help: String,
    pub excerpt: Option<Excerpt>,
}

/// The line at fault, cut around the offending word.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Excerpt {
    pub before: String,
    pub word: String,
    pub after: String,
}

impl Diagnostic {
    pub fn new(severity: Severity, message: &str, help: &str) -> Self {
        let sentence = |text| clipped(&printable(&clipped(text, LONGEST_SENTENCE)), LONGEST_SENTENCE);
        Self { severity, line: None, message: sentence(message), help: sentence(help), excerpt: None }
    }

    fn at(word: Word<'_>, severity: Severity, message: &str, help: &str) -> Self {
        let message = match word.line.preset {
            Some(preset) => format!("{message} (in preset {preset})"),
            None => message.to_owned(),
        };
        let excerpt = Some(Excerpt::around(word));
        Self { line: word.line.number, excerpt, ..Self::new(severity, &message, help) }
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }

    fn headline(&self) -> String {
        match self.line {
            Some(line) => format!("line {line}: {}", self.message),
            None => self.message.clone(),
        }
    }
}

/// On one line.
impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.headline(), self.help)
    }
}

impl Excerpt {
    fn around(word: Word<'_>) -> Self {
        let (before, after) = word.surroundings();
        let before = match before.ceil_char_boundary(before.len().saturating_sub(CONTEXT)) {
            0 => printable(before),
            start => format!("...{}", printable(&before[start..])),
        };
        let shown = |text| printable(&clipped(text, CONTEXT));
        Self { before, word: shown(word.text), after: shown(after.trim_end()) }
    }
}

impl fmt::Display for Excerpt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.before, self.word, self.after)
    }
}

/// Collects diagnostics, up to the bounds.
#[derive(Debug, Default)]
pub struct Report {
    diagnostics: Vec<Diagnostic>,
    faults: usize,
}

impl Report {
    pub fn fault(&mut self, word: Word<'_>, message: impl AsRef<str>, help: impl AsRef<str>) {
        self.add(Diagnostic::at(word, Severity::Error, message.as_ref(), help.as_ref()));
    }

    pub fn warn(&mut self, word: Word<'_>, message: impl AsRef<str>, help: impl AsRef<str>) {
        if self.wants_warnings() {
            self.add(Diagnostic::at(word, Severity::Warning, message.as_ref(), help.as_ref()));
        }
    }

    pub fn add(&mut self, diagnostic: Diagnostic) {
        if if diagnostic.is_error() { !self.is_full() } else { self.wants_warnings() } {
            self.faults += usize::from(diagnostic.is_error());
            self.diagnostics.push(diagnostic);
        }
    }

    pub fn faults(&self) -> usize {
        self.faults
    }

    pub fn is_full(&self) -> bool {
        self.faults >= MOST_FAULTS
    }

    pub fn wants_warnings(&self) -> bool {
        self.diagnostics.len() - self.faults < MOST_WARNINGS
    }

    /// In line order, and within a line in the order found, which puts causes before their effects.
    pub fn finish(mut self) -> Vec<Diagnostic> {
        self.diagnostics.sort_by_key(|diagnostic| diagnostic.line.unwrap_or(usize::MAX));
        self.diagnostics
    }
}

/// Why a job's directives are not accepted: one fault at least.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    first: Box<Diagnostic>,
    others: Vec<Diagnostic>,
}

impl Refusal {
    pub(super) fn of(diagnostics: Vec<Diagnostic>) -> Option<Self> {
        let mut faults = diagnostics.into_iter().filter(Diagnostic::is_error);
        Some(Self { first: Box::new(faults.next()?), others: faults.collect() })
    }

    pub fn faults(&self) -> impl Iterator<Item = &Diagnostic> {
        std::iter::once(&*self.first).chain(&self.others)
    }

    /// The first fault and its fix on one line of at most 150 bytes, since Flux cuts a refusal at about 160.
    pub fn brief(&self) -> String {
        const ROOM: usize = 150;
        const SEPARATOR: &str = "; ";
        let more = match self.others.len() {
            0 => String::new(),
            count => format!(" (+{count} more)"),
        };
        let whole = format!("{}{more}", self.first);
        if whole.len() <= ROOM {
            return whole;
        }
        let fix = self.first.help.split(SEPARATOR).next().unwrap_or_default();
        let room = ROOM - SEPARATOR.len();
        let cause = abridged(&self.first.headline(), room - fix.len().min(room / 2));
        let line = format!("{cause}{SEPARATOR}{}", clipped(fix, room - cause.len()));
        if line.len() + more.len() <= ROOM { line + &more } else { line }
    }
}

/// The first few faults, each with its line and its fix.
impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 5;
        for (index, fault) in self.faults().take(SHOWN).enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { "\n" }, fault.headline())?;
            if let Some(excerpt) = &fault.excerpt {
                write!(f, "\n    {}", excerpt.to_string().trim())?;
            }
            write!(f, "\n    help: {}", fault.help)?;
        }
        if self.others.len() >= SHOWN {
            write!(f, "\nthere are more faults, which `warren check` shows")?;
        }
        Ok(())
    }
}

impl std::error::Error for Refusal {}
