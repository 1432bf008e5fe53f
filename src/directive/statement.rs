//! Cuts text into statements: the words of one directive, not yet understood.

use super::advice;
use super::header::{LineKind, PREFIX};
use super::text::{Line, Word};

/// The most directives that one job may have.
pub const MOST_DIRECTIVES: usize = 1000;

#[derive(Debug)]
pub struct Statement<'a> {
    pub opening: Opening,
    /// The prefix if there is one, and otherwise the first of `words`.
    pub start: Word<'a>,
    /// The command and its arguments.
    pub words: Vec<Word<'a>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    Prefix,
    /// As flux-coral2 allows at the start of an attribute. This may be the name of a preset.
    Bare,
    WrongPrefix,
    WrongSentinel,
}

impl<'a> Statement<'a> {
    /// A line of a script's header, which is one statement whatever it holds.
    pub fn of_line(line: Line<'a>) -> Option<Self> {
        let mut words = line.words();
        let start = words.next()?;
        Some(match LineKind::of(line.text) {
            LineKind::Directive => Self { opening: Opening::Prefix, start, words: words.collect() },
            LineKind::WrongSentinel => Self { opening: Opening::WrongSentinel, start, words: Vec::new() },
            _ => Self::near_miss(start, words),
        })
    }

    /// Finds the command even in `#DWjobdw` and `# DW jobdw`, so that the fix can be spelt out.
    fn near_miss(first: Word<'a>, rest: impl Iterator<Item = Word<'a>>) -> Self {
        let glued = advice::every_command().find(|command| first.text.ends_with(command));
        let (start, command) = first.split_at(first.text.len() - glued.map_or(0, str::len));
        let is_prefix = |word: &Word<'_>| word.text.trim_start_matches('#').eq_ignore_ascii_case("dw");
        let words = glued.map(|_| command).into_iter().chain(rest.skip_while(is_prefix)).collect();
        Self { opening: Opening::WrongPrefix, start, words }
    }

    /// With single spaces, as DWS is sent it.
    pub fn text(&self) -> String {
        self.words.iter().fold(PREFIX.to_owned(), |text, word| text + " " + word.text)
    }
}

/// An attribute splits at each `#DW`, and a line break within a directive is only white space.
///
/// Stops soon after the most directives that a job may have.
pub fn of_attribute<'a>(lines: impl Iterator<Item = Line<'a>>) -> Vec<Statement<'a>> {
    let lines: Vec<Line<'a>> = lines.filter(|line| !line.text.trim().is_empty()).collect();
    let mut statements: Vec<Statement<'a>> = Vec::new();
    for line in &lines {
        if statements.len() > MOST_DIRECTIVES {
            break;
        }
        // Nobody sets an attribute in order to make a comment.
        let is_meant =
            lines.len() == 1 && line.text.contains('=') && !line.text.trim_start().starts_with("##");
        match LineKind::of(line.text) {
            LineKind::Comment if !is_meant => {}
            LineKind::Directive | LineKind::Command => {
                line.words().for_each(|word| push(&mut statements, word))
            }
            _ => statements.extend(Statement::of_line(*line)),
        }
    }
    statements
}

fn push<'a>(statements: &mut Vec<Statement<'a>>, word: Word<'a>) {
    // flux-coral2 also splits directives that were joined with no space between them.
    let opens = word.text.strip_suffix(PREFIX).filter(|head| head.is_empty() || head.contains('='));
    let (word, prefix) = word.split_at(opens.map_or(word.text.len(), str::len));
    match statements.last_mut() {
        _ if word.text.is_empty() => {}
        Some(open) => open.words.push(word),
        None => statements.push(Statement { opening: Opening::Bare, start: word, words: vec![word] }),
    }
    if opens.is_some() && statements.len() <= MOST_DIRECTIVES {
        statements.push(Statement { opening: Opening::Prefix, start: prefix, words: Vec::new() });
    }
}
