//! Users' text: cut into lines and words that remember where they were, and made safe to show.

use serde::{Deserialize, Serialize};

/// Lines end as Flux reads them: at LF, CRLF or a lone CR. A byte-order mark is not part of the text.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    let ended = text.trim_start_matches('\u{feff}').lines();
    ended.flat_map(|line| line.trim_end_matches('\r').split('\r'))
}

/// Split at any Unicode white space, as DWS splits them, except within the quotes around a copy's path.
pub fn words(mut rest: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        rest = rest.trim_start();
        let path = ["source=", "destination="].into_iter().find_map(|key| rest.strip_prefix(key));
        let past_quotes = path.and_then(|path| {
            let quote = path.chars().next().filter(|first| QUOTES.contains(first))?;
            let (_, after) = path[1..].split_once(quote)?;
            after.chars().next().is_none_or(char::is_whitespace).then_some(rest.len() - after.len())
        });
        let word;
        (word, rest) =
            rest.split_at(past_quotes.or_else(|| rest.find(char::is_whitespace)).unwrap_or(rest.len()));
        Some(word).filter(|word| !word.is_empty())
    })
}

const QUOTES: [char; 2] = ['"', '\''];

/// A path without the quotes around it, if it has them.
pub fn unquoted(path: &str) -> &str {
    QUOTES.into_iter().find_map(|quote| path.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(path)
}

#[derive(Clone, Copy, Debug)]
pub struct Line<'a> {
    /// `None` in text that came from no file.
    pub number: Option<usize>,
    pub text: &'a str,
    /// The preset that supplied the line.
    pub preset: Option<&'a str>,
}

impl<'a> Line<'a> {
    /// The lines of a script.
    pub fn all(script: &'a str) -> impl Iterator<Item = Self> {
        lines(script).zip(1..).map(|(text, number)| Self { number: Some(number), text, preset: None })
    }

    pub fn words(self) -> impl Iterator<Item = Word<'a>> {
        words(self.text).map(move |text| Word { text, line: self })
    }

    pub fn whole(self) -> Word<'a> {
        Word { text: self.text.trim(), line: self }
    }
}

/// Some lines of a script, or the text of an attribute.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Passage<Text = String> {
    /// Of the passage's first line.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<usize>,
    pub text: Text,
}

impl<Text: AsRef<str>> Passage<Text> {
    pub fn lines(&self) -> impl Iterator<Item = Line<'_>> {
        let number = |offset: usize| self.line.map(|first| first.saturating_add(offset));
        let line = move |(offset, text)| Line { number: number(offset), text, preset: None };
        lines(self.text.as_ref()).enumerate().map(line)
    }
}

/// A piece of a line. `text` is always a slice of `line.text`.
#[derive(Clone, Copy, Debug)]
pub struct Word<'a> {
    pub text: &'a str,
    pub line: Line<'a>,
}

impl<'a> Word<'a> {
    pub fn split_at(self, middle: usize) -> (Self, Self) {
        let (head, tail) = self.text.split_at(middle);
        (Self { text: head, ..self }, Self { text: tail, ..self })
    }

    /// The key, and what follows the first `=`.
    pub fn key_and_value(self) -> (Self, Option<Self>) {
        match self.text.split_once('=') {
            Some((key, value)) => (Self { text: key, ..self }, Some(Self { text: value, ..self })),
            None => (self, None),
        }
    }

    /// What stands before and after the word on its line.
    pub fn surroundings(self) -> (&'a str, &'a str) {
        let start = self.text.as_ptr().addr() - self.line.text.as_ptr().addr();
        (&self.line.text[..start], &self.line.text[start + self.text.len()..])
    }
}

/// Characters that take up no room, or that command a terminal.
pub fn is_invisible(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{180e}' | '\u{200b}'..='\u{200f}'
            | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{3164}' | '\u{feff}'
            | '\u{fff9}'..='\u{fffb}' | '\u{e0000}'..='\u{e007f}')
}

/// One line that is safe for a terminal or a log: invisible characters are spelt out, as `<U+200B>`.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\t' => shown.push(' '),
            c if is_invisible(c) => shown += &format!("<U+{:04X}>", u32::from(c)),
            c => shown.push(c),
        }
    }
    shown
}

/// At most `most` bytes, of which the last three are dots if anything was cut.
pub fn clipped(text: &str, most: usize) -> String {
    if text.len() <= most {
        return text.to_owned();
    }
    format!("{}...", &text[..text.floor_char_boundary(most.saturating_sub(3))])
}

/// As [`clipped`], but cut in the middle, where a sentence about a long word can best spare it.
pub fn abridged(text: &str, most: usize) -> String {
    if text.len() <= most {
        return text.to_owned();
    }
    let end = &text[text.ceil_char_boundary(text.len() - most / 2)..];
    clipped(text, most - end.len()) + end
}

/// A user's word, as a message cites it.
pub fn quoted(word: &str) -> String {
    format!("`{}`", clipped(word, 100))
}

/// `a`, `a or b`, `a, b or c`.
pub fn listed<S: AsRef<str>>(items: impl IntoIterator<Item = S>, conjunction: &str) -> String {
    let items: Vec<S> = items.into_iter().collect();
    let items: Vec<&str> = items.iter().map(S::as_ref).collect();
    match items.split_last() {
        Some((last, others @ [_, ..])) => format!("{} {conjunction} {last}", others.join(", ")),
        _ => items.concat(),
    }
}
