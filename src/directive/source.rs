//! A job's directives as it worded them, before any rule is applied.

use serde::{Deserialize, Serialize};

use super::diagnostic::{Diagnostic, Report, Severity};
use super::statement::{self, MOST_DIRECTIVES, Statement};
use super::text::Passage;
use super::{header, options};

/// The most directive text that one job may have.
pub const MOST_BYTES: usize = 1 << 20;

/// Queued Slurm jobs store this, so every later release must read it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Source {
    /// One line each.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    header: Vec<Passage>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    attribute: Vec<Passage>,
    /// What was noticed while reading. Input past a limit leaves nothing else.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    findings: Vec<Diagnostic>,
}

impl Source {
    /// What a scheduler knows of a job: its script, and Flux's `dw` or the text of Slurm's `--bb` or `--bbf`.
    ///
    /// Reads no further than the script's header. `None` means that the job is none of Warren's business.
    pub fn of_job(script: Option<&str>, attribute: &[String]) -> Option<Self> {
        let attribute = attribute.iter().map(|text| Passage { line: None, text: text.as_str() });
        let source = Self::gather(script.unwrap_or_default(), attribute);
        (!source.is_empty()).then_some(source)
    }

    /// A script that no scheduler has read yet, with what its `#FLUX:` and `#SBATCH` options will add.
    pub fn of_script(script: &str) -> Self {
        let mut report = Report::default();
        header::warn(script, &mut report);
        let attribute = options::attribute(script, &mut report);
        if let Some(option) = attribute.file {
            let help = "check them with `warren check --dw \"$(cat FILE)\"`";
            report.warn(option.whole(), "the directives in this file are not checked here", help);
        }
        let mut source = Self::gather(script, attribute.texts.into_iter());
        source.findings.extend(report.finish());
        source
    }

    /// An attribute as a command line gives it: text, or a JSON list of texts.
    pub fn of_attribute(value: &str) -> Self {
        let texts: Vec<String> = serde_json::from_str(value).unwrap_or_else(|_| vec![value.to_owned()]);
        Self::gather("", texts.into_iter().map(|text| Passage { line: Some(1), text }))
    }

    /// What was noticed while reading it.
    pub fn findings(&self) -> &[Diagnostic] {
        &self.findings
    }

    /// Whether there is nothing to check and nothing to say.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    fn gather(script: &str, attribute: impl Iterator<Item = Passage<impl AsRef<str>>>) -> Self {
        let within_limits = || {
            let (mut source, mut tally) = (Self::default(), Tally::default());
            for line in header::storage_lines(script) {
                let text = line.text.trim();
                tally.add(1, text.len(), line.number)?;
                source.header.push(Passage { line: line.number, text: text.into() });
            }
            for passage in attribute.filter(|passage| !passage.text.as_ref().trim().is_empty()) {
                let text = passage.text.as_ref();
                tally.add(0, text.len(), passage.line)?;
                let count = statement::of_attribute(passage.lines()).len();
                tally.add(count, 0, passage.line)?;
                if count > 0 {
                    source.attribute.push(Passage { line: passage.line, text: text.into() });
                }
            }
            // Every queued job keeps one.
            [&mut source.header, &mut source.attribute].into_iter().for_each(Vec::shrink_to_fit);
            Ok(source)
        };
        within_limits().unwrap_or_else(|excess: Box<_>| Self { findings: vec![*excess], ..Self::default() })
    }

    /// The script's, then the attribute's.
    pub(super) fn statements(&self) -> impl Iterator<Item = Statement<'_>> {
        let header = self.header.iter().flat_map(Passage::lines).filter_map(Statement::of_line);
        header.chain(self.attribute.iter().flat_map(|passage| statement::of_attribute(passage.lines())))
    }
}

/// What the owner of a script should hear of the lines that its scheduler passes over, ten at most.
pub fn script_warnings(script: &str) -> Vec<String> {
    let mut report = Report::default();
    header::warn(script, &mut report);
    options::attribute(script, &mut report);
    report.finish().iter().filter(|it| !it.is_error()).map(Diagnostic::to_string).collect()
}

/// Counts a job's directives against the limits.
#[derive(Default)]
pub(super) struct Tally {
    directives: usize,
    bytes: usize,
}

impl Tally {
    pub fn add(
        &mut self,
        directives: usize,
        bytes: usize,
        line: Option<usize>,
    ) -> Result<(), Box<Diagnostic>> {
        self.directives += directives;
        self.bytes += bytes;
        let (message, most) = if self.directives > MOST_DIRECTIVES {
            ("too many directives: the limit is 1,000 in one job", format!("{MOST_DIRECTIVES} directives"))
        } else if self.bytes > MOST_BYTES {
            ("too much directive text: the limit is 1 MiB in one job", format!("{MOST_BYTES} bytes"))
        } else {
            return Ok(());
        };
        let help = format!("keep to {most}, by copying whole directories or splitting the job");
        Err(Box::new(Diagnostic { line, ..Diagnostic::new(Severity::Error, message, &help) }))
    }
}
