//! Cray DataWarp's spellings, and their modern forms.

use super::advice;
use super::header::PREFIX;
use super::meaning::{JOB_VARIABLE, PERSISTENT_VARIABLE, variable};
use super::pattern::Pattern;
use super::rules::ValueRule;
use super::source::Source;
use super::statement::Statement;
use super::text::{Word, clipped, quoted};

const SHARING: &str =
    "type=lustre is shared by all nodes, and type=xfs, gfs2 or raw is for each node, as is its capacity";
const ACCESS: [&str; 2] = ["access_mode", "access"];
const TUNING: [&str; 13] = [
    "pool",
    "optimization_strategy",
    "pfs",
    "max_mds",
    "max_file_size",
    "max_files_created",
    "modified_threshold",
    "read_ahead",
    "sync_on_close",
    "sync_to_pfs",
    "write_window_length",
    "write_window_multiplier",
    "client_cache",
];

/// What a directive's words say in DataWarp's terms.
pub struct Reading<'a> {
    command: &'a str,
    arguments: Vec<(&'a str, &'a str)>,
}

impl<'a> Reading<'a> {
    /// `command` is the modern one.
    pub fn new(command: &'a str, arguments: &[Word<'a>]) -> Self {
        const MOST: usize = 20;
        let pairs = arguments.iter().take(MOST).filter_map(|word| word.text.split_once('='));
        Self { command, arguments: pairs.collect() }
    }

    /// The message and the help for an argument that is DataWarp's.
    pub fn fault(&self, key: &str, value: &str) -> Option<(String, String)> {
        let message = format!("{} is Cray DataWarp's", quoted(&format!("{key}={}", clipped(value, 40))));
        let help = match key {
            _ if !self.is_obsolete(key, value) => return None,
            "type" if value == "list" => {
                format!("write one {} for each entry, with no type; there are no file lists", self.command)
            }
            "type" if self.copies_a_directory() => {
                "remove it, and end the source with a /, which copies what is in the directory".into()
            }
            "type" if self.is_copy() => {
                "remove it; a copy takes no type, and copies a file or a directory alike".into()
            }
            "pool" => "remove it, or choose one of the site's profiles or pools with profile=".into(),
            _ if TUNING.contains(&key) => {
                "remove it; the site's profiles tune storage now, chosen with profile=".into()
            }
            _ if !self.makes_volume() => "remove it; a volume's type decides how it is shared".into(),
            "type" if value == "cache" => {
                format!(
                    "write {}, and stage data with copy_in and copy_out; there is no cache, and {SHARING}",
                    self.modern(&Scratch::default()).join(" and ")
                )
            }
            _ => format!("write {}; {SHARING}", self.modern(&Scratch::default()).join(" and ")),
        };
        Some((message, help))
    }

    /// The directive as it is written today, or two of them for storage that was both striped and private.
    pub fn modern(&self, scratch: &Scratch) -> Vec<String> {
        self.volumes().into_iter().map(|(kind, name)| self.spelt(kind, &name, scratch)).collect()
    }

    /// For each modern directive, the type to add and the volume's name.
    fn volumes(&self) -> Vec<(Option<&'static str>, String)> {
        let access = self.arguments.iter().find(|(key, _)| ACCESS.contains(key)).map_or("", |(_, mode)| mode);
        let has_type = self.value("type").is_some_and(|kind| !self.is_obsolete("type", kind));
        let name = self.value("name").map_or("scratch".into(), |name| corrected(name, Pattern::Name));
        match (access.contains("striped"), access.contains("private")) {
            _ if has_type || !self.makes_volume() => vec![(None, name)],
            (true, true) => vec![(Some("lustre"), name.clone()), (Some("xfs"), name + "-private")],
            (false, true) => vec![(Some("xfs"), name)],
            _ => vec![(Some("lustre"), name)],
        }
    }

    fn spelt(&self, kind: Option<&str>, name: &str, scratch: &Scratch) -> String {
        let mut words = vec![PREFIX.to_owned(), self.command.to_owned()];
        words.extend(kind.map(|kind| format!("type={kind}")));
        for &(key, value) in self.arguments.iter().filter(|(key, value)| !self.is_obsolete(key, value)) {
            words.push(match key {
                "name" => format!("name={name}"),
                "capacity" => format!("capacity={}", corrected(value, Pattern::Capacity)),
                "source" if self.copies_a_directory() => {
                    format!("source={}/", scratch.path(value).trim_end_matches('/'))
                }
                _ => format!("{key}={}", scratch.path(value)),
            });
        }
        if self.makes_volume() && self.value("name").is_none() {
            words.push(format!("name={name}"));
        }
        words.join(" ")
    }

    /// DataWarp copied what is in it, where today a path without a final `/` also makes the directory itself.
    pub fn copies_a_directory(&self) -> bool {
        self.is_copy() && self.value("type") == Some("directory")
    }

    fn is_obsolete(&self, key: &str, value: &str) -> bool {
        let is_old_type = ["scratch", "cache"].contains(&value) || self.is_copy();
        let is_old_access = ACCESS.contains(&key) && !["ro", "rw"].contains(&value);
        is_old_access || TUNING.contains(&key) || key == "type" && is_old_type
    }

    fn value(&self, wanted: &str) -> Option<&str> {
        self.arguments.iter().find(|(key, _)| *key == wanted).map(|(_, value)| *value)
    }

    fn is_copy(&self) -> bool {
        matches!(self.command, "copy_in" | "copy_out")
    }

    fn makes_volume(&self) -> bool {
        matches!(self.command, "jobdw" | "create_persistent")
    }
}

/// The type that stands for the access mode in one of DataWarp's variables, or else `name` itself.
pub fn kind_for(name: &str) -> &str {
    match name {
        "STRIPED" => "lustre",
        "PRIVATE" => "xfs",
        _ => name,
    }
}

fn corrected(value: &str, pattern: Pattern) -> String {
    advice::corrected(value, &ValueRule::Text(pattern)).unwrap_or(value.into())
}

/// The names of a job's own volumes. DataWarp's variables named the access mode, and today's name the volume.
#[derive(Default)]
pub struct Scratch {
    striped: Option<String>,
    private: Option<String>,
}

impl Scratch {
    /// From whether each volume is sliced, and its name.
    pub fn among(volumes: impl Iterator<Item = (bool, String)>) -> Self {
        let mut scratch = Self::default();
        for (is_sliced, name) in volumes {
            if is_sliced { &mut scratch.private } else { &mut scratch.striped }.get_or_insert(name);
        }
        scratch
    }

    pub fn of(statements: &[Statement<'_>]) -> Self {
        let makers = statements.iter().filter(|it| it.words.first().is_some_and(|word| word.text == "jobdw"));
        Self::among(makers.take(20).flat_map(|statement| {
            let reading = Reading::new("jobdw", &statement.words);
            let is_sliced = |kind: Option<&str>| kind.or(reading.value("type")) != Some("lustre");
            Vec::from_iter(reading.volumes().into_iter().map(|(kind, name)| (is_sliced(kind), name)))
        }))
    }

    /// Today's name for one of DataWarp's variables.
    pub fn variable(&self, old: &str) -> Option<String> {
        let own = |first: &Option<String>, second: &Option<String>| {
            variable(JOB_VARIABLE, first.as_deref().or(second.as_deref()).unwrap_or("scratch"))
        };
        match old.strip_prefix(JOB_VARIABLE) {
            Some("STRIPED" | "STRIPED_CACHE" | "LDBAL_CACHE") => Some(own(&self.striped, &self.private)),
            Some("PRIVATE") => Some(own(&self.private, &self.striped)),
            _ => {
                let rest = old.strip_prefix(PERSISTENT_VARIABLE)?;
                let name = rest.strip_prefix("STRIPED_").or(rest.strip_prefix("PRIVATE_"))?;
                Some(variable(PERSISTENT_VARIABLE, &corrected(name, Pattern::Name)))
            }
        }
    }

    fn path(&self, old: &str) -> String {
        let (head, tail) = old.split_at(old.find('/').unwrap_or(old.len()));
        let modern = head.strip_prefix('$').and_then(|name| self.variable(name.trim_matches(['{', '}'])));
        modern.map_or(old.into(), |name| format!("${name}{tail}"))
    }
}

/// All of a DataWarp job's directives, as they are written today.
#[derive(Debug, Default)]
pub struct ModernHeader {
    pub lines: Vec<String>,
    /// What else the owner must do or know.
    pub remarks: Vec<String>,
}

impl ModernHeader {
    /// `None` unless some directive is DataWarp's.
    pub fn of(source: &Source) -> Option<Self> {
        let statements = Vec::from_iter(source.statements());
        let (scratch, mut header, mut is_datawarp) = (Scratch::of(&statements), Self::default(), false);
        for statement in &statements {
            let first = statement.words.first().map_or("", |word| word.text);
            let command = advice::meant(first, &advice::COMMANDS).filter(|_| first != "swap");
            let reading = Reading::new(command.unwrap_or(first), &statement.words);
            let is_old = |(key, value): &(&str, &str)| {
                reading.is_obsolete(key, value) || scratch.path(value) != *value
            };
            is_datawarp |=
                reading.arguments.iter().any(is_old) || first == "swap" || first.starts_with("stage_");
            let line =
                statement.start.line.number.map(|number| format!("line {number}: ")).unwrap_or_default();
            let mut remark = |text: &str| header.remarks.push(format!("{line}{text}"));
            match (reading.command, reading.value("type")) {
                ("swap", _) => remark("swap is left out, since there is no swap space"),
                (command, Some("list")) => {
                    remark(&format!("the list is left out; write one {command} for each entry"))
                }
                (command @ ("create_persistent" | "destroy_persistent"), _) if statements.len() > 1 => {
                    let when = if command == "create_persistent" { "before" } else { "after" };
                    for text in reading.modern(&scratch) {
                        remark(&format!("submit `{text}` as a job of its own, {when} this one"));
                    }
                }
                _ if command.is_none() => header.lines.push(statement.text()),
                (_, kind) => {
                    if kind == Some("cache") {
                        remark(
                            "there is no cache, so add a copy_in for its input and a copy_out for its results",
                        );
                    }
                    header.lines.extend(reading.modern(&scratch));
                }
            }
        }
        is_datawarp.then_some(header)
    }
}
