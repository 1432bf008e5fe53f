//! Which lines of a script are directives, which were meant to be, and which come too late.

use super::advice;
use super::diagnostic::Report;
use super::text::{Line, is_invisible, quoted};

pub const PREFIX: &str = "#DW";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LineKind {
    Directive,
    /// A directive but for its prefix, such as `#dw jobdw` or `#BB create_persistent`.
    NearMiss,
    /// Sets Flux's `dw` attribute behind a sentinel that Flux does not know, such as `#Flux:`.
    WrongSentinel,
    /// Or blank.
    Comment,
    Command,
}

impl LineKind {
    pub fn of(line: &str) -> Self {
        let line = line.trim_start();
        if line.strip_prefix(PREFIX).is_some_and(|rest| rest.chars().next().is_none_or(char::is_whitespace)) {
            return Self::Directive;
        }
        let line = line.trim_start_matches(|c: char| c.is_whitespace() || is_invisible(c));
        let comment = line.strip_prefix(['#', '＃']);
        let rest = comment.unwrap_or(line);
        let initial = rest.chars().find(|&c| c.is_whitespace() || !is_invisible(c));
        if initial.is_some_and(char::is_alphabetic) && is_near_miss(rest, comment.is_some()) {
            Self::NearMiss
        } else if comment.is_some() && has_wrong_sentinel(line) {
            Self::WrongSentinel
        } else if comment.is_some() || line.is_empty() {
            Self::Comment
        } else {
            Self::Command
        }
    }

    fn asks_for_storage(self) -> bool {
        !matches!(self, Self::Comment | Self::Command)
    }
}

/// Whether a comment such as `#Flux: -S dw=...` or `#FLUX -S dw=...` would be passed over by Flux.
fn has_wrong_sentinel(comment: &str) -> bool {
    let rest = comment.strip_prefix('#').unwrap_or(comment).trim_start();
    let Some((tag, options)) = rest.split_at_checked("flux".len()) else { return false };
    let options = options.trim_start_matches([':', ' ']);
    tag.eq_ignore_ascii_case("flux")
        && (options.starts_with("-S") || options.starts_with("--setattr"))
        && options.contains("dw=")
        && split_sentinel(comment).is_none()
}

/// Splits `# flux: -N1` into `# flux:` and ` -N1`.
pub fn split_sentinel(line: &str) -> Option<(&str, &str)> {
    let tagged = line.trim_start_matches(|c: char| !c.is_alphanumeric() && c != '_');
    let options = tagged.strip_prefix("flux:").or_else(|| tagged.strip_prefix("FLUX:"))?;
    Some(line.split_at(line.len() - options.len()))
}

/// Prose must never be refused, so a prefix that is nearly right needs a command or an argument after it.
fn is_near_miss(after_hash: &str, has_hash: bool) -> bool {
    let mut words = after_hash.split_whitespace();
    let [first, second, third] = std::array::from_fn(|_| words.next().map(folded).unwrap_or_default());
    let is_argument = |word: &str| word.split_once('=').is_some_and(|(key, _)| advice::is_any_key(key));
    let is_command = |word: &str, next: &str| match word {
        "swap" => next.starts_with(|c: char| c.is_ascii_digit()),
        "container" => is_argument(next),
        _ => advice::is_any_command(word),
    };
    if !has_hash {
        return first == "dw" && is_command(&second, &third);
    }
    let tail = ["dw", "bb", "wd"].into_iter().find_map(|prefix| first.strip_prefix(prefix));
    match tail.map(|tail| tail.trim_start_matches(|c: char| c.is_ascii_punctuation())) {
        Some("") => is_command(&second, &third) || is_argument(&second) || is_argument(&third),
        Some(tail) => is_command(tail, &second) || is_command(&second, &third) && is_argument(&third),
        None => first != "container" && advice::is_any_command(&first) && is_argument(&second),
    }
}

/// The start of a word as it looks: in lower case, with full-width letters narrowed and nothing invisible.
fn folded(word: &str) -> String {
    let narrow = |c: char| match c {
        '！'..='～' => char::from_u32(u32::from(c) - 0xfee0).unwrap_or(c),
        _ => c,
    };
    word.chars().take(32).filter(|&c| !is_invisible(c)).map(|c| narrow(c).to_ascii_lowercase()).collect()
}

/// The lines before the first command that are directives or were meant to be.
pub fn storage_lines(script: &str) -> impl Iterator<Item = Line<'_>> {
    Line::all(script)
        .map(|line| (line, LineKind::of(line.text)))
        .take_while(|(_, kind)| *kind != LineKind::Command)
        .filter_map(|(line, kind)| kind.asks_for_storage().then_some(line))
}

pub fn warn(script: &str, report: &mut Report) {
    let Some(first) = Line::all(script).next() else { return };
    if first.text.trim_end_matches('\0').contains('\0') {
        report.warn(
            first.whole(),
            "the script is not plain text, so any #DW lines in it are ignored",
            "save it as UTF-8",
        );
    } else if script.starts_with('\u{feff}') {
        report.warn(
            first.whole(),
            "the script begins with a byte-order mark (BOM), which sbatch and flux batch refuse",
            "save it as UTF-8 without a BOM",
        );
    }
    let mut body =
        Line::all(script).skip_while(|line| LineKind::of(line.text) != LineKind::Command).peekable();
    let Some(first_command) = body.peek().and_then(|line| line.number) else { return };
    for word in late_lines(body).into_iter().filter_map(|line| line.words().next()) {
        report.warn(
            word,
            format!("this {} line is ignored, because it follows the first command", quoted(word.text)),
            format!("move it above line {first_command}, or write ##DW to switch it off"),
        );
    }
}

/// Leaves out here-documents, whose directives belong to the script that they write.
fn late_lines<'a>(body: impl Iterator<Item = Line<'a>>) -> Vec<Line<'a>> {
    const MOST: usize = 10;
    let mut late = Vec::new();
    // A `<<` counts only once its delimiter turns up, for it may be a shift.
    let mut open: Option<(&str, usize)> = None;
    for line in body {
        let kind = LineKind::of(line.text);
        match open {
            Some((delimiter, earlier)) if line.text.trim() == delimiter => {
                late.truncate(earlier);
                open = None;
            }
            None if kind == LineKind::Command => open = here_document(line.text).map(|end| (end, late.len())),
            _ if kind.asks_for_storage() && late.len() < MOST => late.push(line),
            _ => {}
        }
    }
    late
}

/// The delimiter of the here-document that a command opens.
fn here_document(command: &str) -> Option<&str> {
    let (_, rest) = command.split_once("<<")?;
    let rest = rest.trim_start_matches(['-', ' ', '\t', '\\', '\'', '"']);
    let delimiter = rest.split(|c: char| c.is_whitespace() || "'\"<>|&;()".contains(c)).next()?;
    delimiter.starts_with(|c: char| !c.is_ascii_digit()).then_some(delimiter)
}
