//! What a script's own options say: `#FLUX: -S dw=...` (Flux RFC 36), `#SBATCH --bb=...`, and the job's size.
//!
//! The schedulers read these before Warren sees a job. This is for scripts that have not been submitted.

use serde_json::Value;

use super::diagnostic::Report;
use super::header::{LineKind, split_sentinel};
use super::text::{Line, Passage, Word, quoted};
use crate::model::Scheduler;

const TRIPLE_QUOTES: [&str; 2] = ["\"\"\"", "'''"];
const QUOTING: &str = "write -S dw=\"#DW ...\", or a block between two lines that end in \"\"\"";

/// One word of a scheduler's options, with its quotes removed.
struct Token<'a> {
    text: String,
    /// Where the option is written.
    line: Line<'a>,
    /// Whether `text` ends with a block, which starts on the next line.
    is_block: bool,
}

struct Fault<'a> {
    word: Word<'a>,
    message: String,
    help: String,
}

impl<'a> Fault<'a> {
    fn new(word: Word<'a>, message: impl Into<String>, help: impl Into<String>) -> Box<Self> {
        Box::new(Self { word, message: message.into(), help: help.into() })
    }
}

#[derive(Default)]
pub struct Attribute<'a> {
    pub texts: Vec<Passage>,
    /// An option that names a file of directives.
    pub file: Option<Line<'a>>,
}

pub fn attribute<'a>(script: &'a str, report: &mut Report) -> Attribute<'a> {
    let flux = flux_attribute(script, report).unwrap_or_else(|fault| {
        report.fault(fault.word, fault.message, fault.help);
        Attribute::default()
    });
    // Each scheduler reads only its own options, so in a script for both they do not add up.
    if !flux.texts.is_empty() {
        return flux;
    }
    let slurm = sbatch_attribute(script, report);
    Attribute { file: slurm.file.or(flux.file), ..slurm }
}

/// The fewest nodes that the script asks for. In a script for both schedulers, `preferred`'s options count.
pub fn node_count(script: &str, preferred: Scheduler) -> Option<u32> {
    let flux = flux_tokens(script, &mut Report::default()).unwrap_or_default();
    let slurm = sbatch_tokens(script, "", &mut Report::default());
    let count = |tokens: &Vec<Token<'_>>| {
        values(tokens, "-N", "--nodes").pop()?.1.split(['-', ',']).next()?.parse().ok()
    };
    if preferred == Scheduler::Flux { [flux, slurm] } else { [slurm, flux] }.iter().find_map(count)
}

pub fn is_array(script: &str) -> bool {
    let tokens = sbatch_tokens(script, "", &mut Report::default());
    values(&tokens, "-a", "--array").pop().is_some_and(|(_, tasks)| tasks.contains(['-', ',']))
}

fn flux_attribute<'a>(script: &'a str, report: &mut Report) -> Result<Attribute<'a>, Box<Fault<'a>>> {
    let is_ours = |options: &str| ["dw=", "#DW", "-S dw"].iter().any(|sign| options.contains(sign));
    if !Line::all(script).filter_map(|line| split_sentinel(line.text)).any(|(_, options)| is_ours(options)) {
        return Ok(Attribute::default());
    }
    let tokens = flux_tokens(script, report)?;
    let mut last: Option<(&Token<'_>, Option<&str>)> = None;
    let mut file = None;
    for (token, setting) in values(&tokens, "-S", "--setattr") {
        let (key, value) = setting.split_once('=').map_or((setting, None), |(key, value)| (key, Some(value)));
        let is_dw = |key| ["dw", "system.dw", ".system.dw", "attributes.system.dw"].contains(&key);
        if key.strip_prefix('^').is_some_and(is_dw) {
            (file, last) = (Some(token.line), None);
        } else if is_dw(key)
            && let Some((earlier, _)) = last.replace((token, value))
        {
            report.warn(
                earlier.line.whole(),
                "this dw attribute is ignored, because a later one replaces it",
                "put all the directives in one -S dw=\"\"\" block",
            );
        }
    }
    let Some((token, value)) = last else { return Ok(Attribute { texts: Vec::new(), file }) };
    let value = value.unwrap_or("1");
    if value.is_empty() && token.line.text.contains("dw=#") {
        let message = "the dw attribute is empty, because an unquoted # starts a comment";
        return Err(Fault::new(token.line.whole(), message, QUOTING));
    }
    // Flux reads a value as JSON if it can.
    let texts = match serde_json::from_str(value) {
        Err(_) => vec![value.to_owned()],
        Ok(Value::String(text)) => vec![text],
        Ok(other) => serde_json::from_value(other).map_err(|_| {
            Fault::new(token.line.whole(), "the dw attribute is not a string or a list of strings", QUOTING)
        })?,
    };
    let line = token.line.number.map(|number| number + usize::from(token.is_block));
    Ok(Attribute { texts: texts.into_iter().map(|text| Passage { line, text }).collect(), file })
}

/// Follows Flux in what it refuses, and also refuses a block left open at the end, which Flux drops.
fn flux_tokens<'a>(script: &'a str, report: &mut Report) -> Result<Vec<Token<'a>>, Box<Fault<'a>>> {
    let mut tokens = Vec::new();
    let mut lines = Line::all(script).skip_while(|line| split_sentinel(line.text).is_none()).peekable();
    let Some((sentinel, _)) = lines.peek().and_then(|line| split_sentinel(line.text)) else {
        return Ok(tokens);
    };
    let comment = sentinel[..sentinel.len() - "flux:".len()].trim_end();
    let mut first_command = None;
    while let Some(line) = lines.next() {
        let Some(options) = options_behind(sentinel, line)? else {
            if !line.text.starts_with(comment) && !line.text.trim().is_empty() {
                first_command = first_command.or(line.number);
            }
            continue;
        };
        if let Some(number) = first_command {
            let message =
                format!("orphan {} option after the first command, which Flux refuses", quoted(sentinel));
            return Err(Fault::new(line.whole(), message, format!("move it above line {number}")));
        }
        if LineKind::of(options) == LineKind::Directive {
            report.warn(
                line.whole(),
                "this directive is ignored, because Flux takes it for a comment",
                QUOTING,
            );
        }
        let quotes = unpaired(options).next();
        // An empty pair of quotes stands for the block, so that it joins the word that it touches.
        let options =
            quotes.map_or(options.into(), |quotes| format!("{}''", &options[..options.len() - quotes.len()]));
        let (mut words, has_comment) = shell_words(&options, line)?;
        if let Some(quotes) = quotes {
            let text = block(&mut lines, sentinel, line, quotes)?;
            if let Some(token) = words.last_mut().filter(|_| !has_comment) {
                token.text += &text;
                token.is_block = true;
            }
        }
        if let Some(stray) = words.first().filter(|token| !token.text.starts_with('-')) {
            let message = format!("{} is not an option, which Flux refuses", quoted(&stray.text));
            return Err(Fault::new(line.whole(), message, QUOTING));
        }
        tokens.append(&mut words);
    }
    Ok(tokens)
}

fn options_behind<'a>(sentinel: &str, line: Line<'a>) -> Result<Option<&'a str>, Box<Fault<'a>>> {
    match split_sentinel(line.text) {
        Some((other, _)) if other != sentinel => Err(Fault::new(
            Word { text: other, line },
            format!(
                "the sentinel changed from {} to {}, which Flux refuses",
                quoted(sentinel),
                quoted(other)
            ),
            format!("write {sentinel} on every line; `{sentinel} # ...` switches an option off"),
        )),
        Some((_, options)) if unpaired(options).any(|quotes| !options.ends_with(quotes)) => {
            Err(unclosed_triple_quote(line))
        }
        found => Ok(found.map(|(_, options)| options)),
    }
}

fn unpaired(options: &str) -> impl Iterator<Item = &'static str> {
    TRIPLE_QUOTES.into_iter().filter(|quotes| options.matches(quotes).count() % 2 == 1)
}

/// Takes the lines of a triple-quoted block, up to and including the one that closes it.
fn block<'a>(
    lines: &mut impl Iterator<Item = Line<'a>>,
    sentinel: &str,
    opener: Line<'a>,
    quotes: &str,
) -> Result<String, Box<Fault<'a>>> {
    let mut text = String::new();
    for line in lines {
        let Some(content) = options_behind(sentinel, line)? else { break };
        if let Some(last) = content.strip_suffix(quotes) {
            return Ok(text + last);
        }
        text.extend([content, "\n"]);
    }
    Err(Fault::new(
        Word { text: &opener.text[opener.text.len() - quotes.len()..], line: opener },
        format!("unterminated {quotes} block"),
        format!("close the quotes with `{sentinel} {quotes}`, and begin each line between with {sentinel}"),
    ))
}

fn unclosed_triple_quote(line: Line<'_>) -> Box<Fault<'_>> {
    let help = "put nothing, not even a space, after the quotes that open or close a block";
    Fault::new(line.whole(), "unclosed triple quote leaves the block unterminated", help)
}

/// Splits options as Flux does, which is nearly as a shell does. Also says whether a comment ended them.
fn shell_words<'a>(mut rest: &str, line: Line<'a>) -> Result<(Vec<Token<'a>>, bool), Box<Fault<'a>>> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    while let Some(c) = rest.chars().next() {
        if let Some(quotes) =
            TRIPLE_QUOTES.into_iter().find(|quotes| quote.is_none() && rest.starts_with(quotes))
        {
            let (text, tail) =
                rest[quotes.len()..].split_once(quotes).ok_or_else(|| unclosed_triple_quote(line))?;
            word.get_or_insert_default().push_str(text);
            rest = tail;
            continue;
        }
        if quote.is_none() && c == '#' {
            break;
        }
        rest = &rest[c.len_utf8()..];
        match (quote, c, rest.chars().next()) {
            (_, '\\', Some(next)) if quote.is_none_or(|quote| next == quote || next == '\\') => {
                word.get_or_insert_default().push(next);
                rest = &rest[next.len_utf8()..];
            }
            (None, ' ' | '\t', _) => words.extend(word.take()),
            (None, '"' | '\'', _) => {
                word.get_or_insert_default();
                quote = Some(c);
            }
            (Some(open), _, _) if c == open => quote = None,
            _ => word.get_or_insert_default().push(c),
        }
    }
    if let Some(quote) = quote {
        let message = format!("unterminated {quote} quote: there is no closing quotation mark on the line");
        return Err(Fault::new(line.whole(), message, "close it; only a block in triple quotes spans lines"));
    }
    let tokens = words.into_iter().chain(word).map(|text| Token { text, line, is_block: false });
    Ok((tokens.collect(), !rest.is_empty()))
}

/// Each value of an option, written `-S V`, `-SV`, `--setattr V` or `--setattr=V`.
fn values<'t, 'a>(tokens: &'t [Token<'a>], short: &str, long: &str) -> Vec<(&'t Token<'a>, &'t str)> {
    let mut found = Vec::new();
    let mut tokens = tokens.iter();
    while let Some(token) = tokens.next() {
        let joined = || token.text.strip_prefix(long)?.strip_prefix('=');
        if token.text == short || token.text == long {
            found.extend(tokens.next().map(|value| (value, value.text.as_str())));
        } else if let Some(value) =
            joined().or_else(|| token.text.strip_prefix(short).filter(|_| short != long))
        {
            found.push((token, value.trim_start_matches('=')));
        }
    }
    found
}

/// From the lines that have `wanted` in them.
fn sbatch_tokens<'a>(script: &'a str, wanted: &str, report: &mut Report) -> Vec<Token<'a>> {
    let header = Line::all(script).take_while(|line| LineKind::of(line.text) != LineKind::Command);
    let mut tokens = Vec::new();
    for line in header.filter(|line| line.text.contains(wanted)) {
        match line.text.strip_prefix("#SBATCH").map(|options| shell_words(options, line)) {
            Some(Ok((mut words, _))) => tokens.append(&mut words),
            Some(Err(fault)) => report.fault(fault.word, fault.message, fault.help),
            None => {}
        }
    }
    tokens
}

fn sbatch_attribute<'a>(script: &'a str, report: &mut Report) -> Attribute<'a> {
    let tokens = sbatch_tokens(script, "--bb", report);
    let last = values(&tokens, "--bb", "--bb").pop();
    Attribute {
        texts: Vec::from_iter(
            last.map(|(token, text)| Passage { line: token.line.number, text: text.into() }),
        ),
        file: values(&tokens, "--bbf", "--bbf").pop().map(|(token, _)| token.line),
    }
}
