//! What a directive asks for, once it has passed the rules.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::text::{unquoted, words};
use crate::model::{Bytes, FsType, VolumeName, WorkflowName, parse_duration};

pub(super) const JOB_VARIABLE: &str = "DW_JOB_";
pub(super) const PERSISTENT_VARIABLE: &str = "DW_PERSISTENT_";
pub(super) const SHELL_CHARACTERS: &str = ";&|<>()$`\\\"'*?[{";

/// The keys that DWS does not know, each after its command.
pub(super) const OWN_KEYS: [(&str, &str); 4] = [
    ("persistentdw", "access"),
    ("create_persistent", "lifetime"),
    ("copy_in", "missing"),
    ("copy_out", "missing"),
];

/// One directive. It is stored and sent as its text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Directive {
    text: String,
    command: Command,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    JobDw {
        name: VolumeName,
        kind: FsType,
        capacity: Bytes,
    },
    /// Only a standalone Lustre MGT has no capacity.
    CreatePersistent {
        name: VolumeName,
        kind: FsType,
        capacity: Option<Bytes>,
    },
    PersistentDw {
        name: VolumeName,
    },
    DestroyPersistent {
        name: VolumeName,
    },
    CopyIn {
        source: Location,
        destination: Location,
    },
    CopyOut {
        source: Location,
        destination: Location,
    },
    /// `persistent` lists the persistent volumes that the container mounts.
    Container {
        persistent: Vec<VolumeName>,
    },
    /// Only for `warren volume`: uses a volume that another workflow is keeping, as if it were a persistent one.
    Kept {
        workflow: WorkflowName,
        name: VolumeName,
    },
    /// Only for `warren volume`: lists a directory, at the time of a copy-out.
    List {
        source: Location,
        /// Whether to add up what is below each entry.
        is_deep: bool,
    },
    /// A command that only the site's own ruleset knows.
    Site,
}

/// One end of a copy. Within a volume, `path` is empty or begins with `/`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    Job { volume: VolumeName, path: String },
    Persistent { volume: VolumeName, path: String },
    Global(String),
}

/// Why a text is not a directive that Warren can place.
#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("{0:.80} is not a #DW directive")]
    NoPrefix(String),
    #[error("{command} has no {key}")]
    Missing { command: String, key: &'static str },
    #[error("{0:?} is not xfs, gfs2, raw or lustre")]
    Type(String),
    #[error("capacity: {0}")]
    Capacity(parse_size::Error),
}

/// What NNF makes of a copy from one volume to another, where that is not simply the paths as written.
///
/// It lays out both ends as it would the destination of a `copy_in` or the source of a `copy_out`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
pub enum Crossing {
    #[display("each slice is filled from a directory of its own in the lustre volume: SLICE/PATH")]
    FromLustre,
    #[display("each slice lands in SLICE/PATH/SLICE of the lustre volume")]
    ToLustre,
    #[display("each slice is copied to the slice of the same name in the destination")]
    SliceToSlice,
    #[display("each slice lands in PATH/SLICE of the slice of the same name in the destination")]
    SliceToDirectory,
    #[display("there is no copy_in from slices to a lustre volume, nor a copy_out from one to slices")]
    Impossible,
}

impl Crossing {
    pub fn of(is_copy_in: bool, source: FsType, destination: FsType) -> Option<Self> {
        match (source.is_sliced(), destination.is_sliced(), is_copy_in) {
            (false, false, _) => None,
            (true, true, _) => Some(Self::SliceToSlice),
            (false, true, true) => Some(Self::FromLustre),
            (true, false, false) => Some(Self::ToLustre),
            (false, true, false) | (true, false, true) => Some(Self::Impossible),
        }
    }

    /// As it is if NNF's data mover does the copy.
    pub fn by_nnf(self, is_nnf: bool) -> Self {
        if is_nnf && self == Self::SliceToSlice { Self::SliceToDirectory } else { self }
    }
}

/// The first character of an argument that a shell would not take as plain text, with its offset.
/// A reference to a volume is replaced before any shell sees it.
pub(super) fn shell_character(argument: &str) -> Option<(usize, char)> {
    let (key, value) = argument.split_once('=').unwrap_or((argument, ""));
    let is_reference =
        ["source", "destination"].contains(&key) && !matches!(Location::from(value), Location::Global(_));
    argument.char_indices().find(|&(at, character)| match (character, at == key.len() + 1) {
        ('$', true) => !is_reference,
        ('~' | '#', begins_value) => begins_value,
        _ => SHELL_CHARACTERS.contains(character) || character.is_control(),
    })
}

impl Directive {
    /// The first character that a shell would not take as plain text.
    pub fn shell_character(&self) -> Option<char> {
        words(&self.text).skip(1).find_map(shell_character).map(|(_, character)| character)
    }

    /// With single spaces, beginning `#DW `.
    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn command(&self) -> &Command {
        &self.command
    }

    fn value(&self, key: &str) -> Option<&str> {
        words(&self.text).find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }

    pub fn profile(&self) -> Option<&str> {
        self.value("profile")
    }

    pub fn is_read_only(&self) -> bool {
        self.value("access") == Some("ro")
    }

    pub fn lifetime(&self) -> Option<Duration> {
        parse_duration(self.value("lifetime")?).ok()?
    }

    /// Whether a source that does not exist is no failure.
    pub fn may_be_missing(&self) -> bool {
        self.value("missing") == Some("ok")
    }

    /// As DWS is sent it: without Warren's own keys, and with `path` applied to a copy's ends.
    pub fn for_dws(&self, path: impl Fn(&str) -> String) -> String {
        let command = words(&self.text).nth(1).unwrap_or_default();
        let translate = |word: &str| match word.split_once('=') {
            Some((key, _)) if OWN_KEYS.contains(&(command, key)) => None,
            Some((key @ ("source" | "destination"), end)) if command.starts_with("copy_") => {
                Some(format!("{key}={}", path(end)))
            }
            _ => Some(word.to_owned()),
        };
        words(&self.text).filter_map(translate).collect::<Vec<_>>().join(" ")
    }

    /// Whether it is a `copy_out`, or lets the job ask for copies as it runs.
    pub fn copies_out(&self) -> bool {
        matches!(self.command, Command::CopyOut { .. } | Command::List { .. })
            || self.value("requires").is_some_and(|words| words.split(',').any(|word| word == "copy-offload"))
    }

    /// The environment variable in which the job finds this directive's volume.
    pub fn variable(&self) -> Option<String> {
        match &self.command {
            Command::JobDw { name, .. } => Some(variable(JOB_VARIABLE, name)),
            Command::PersistentDw { name } => Some(variable(PERSISTENT_VARIABLE, name)),
            _ => None,
        }
    }
}

pub(super) fn variable(prefix: &str, volume: &str) -> String {
    format!("{prefix}{}", volume.replace('-', "_"))
}

impl From<Directive> for String {
    fn from(directive: Directive) -> Self {
        directive.text
    }
}

impl TryFrom<String> for Directive {
    type Error = Unreadable;
    fn try_from(text: String) -> Result<Self, Unreadable> {
        text.parse()
    }
}

/// Reads a directive that has already been validated. No rules apply, since they may have changed since.
impl std::str::FromStr for Directive {
    type Err = Unreadable;

    fn from_str(text: &str) -> Result<Self, Unreadable> {
        let words: Vec<&str> = words(text).collect();
        let ["#DW", command, arguments @ ..] = words.as_slice() else {
            return Err(Unreadable::NoPrefix(text.into()));
        };
        let pairs = || arguments.iter().filter_map(|argument| argument.split_once('='));
        let value = |wanted: &'static str| {
            let found = pairs().find(|(key, _)| *key == wanted).map(|(_, value)| value);
            found.ok_or_else(|| Unreadable::Missing { command: (*command).into(), key: wanted })
        };
        let name = || value("name").map(VolumeName::from);
        let kind = || value("type").and_then(|kind| kind.parse().map_err(|_| Unreadable::Type(kind.into())));
        let capacity = |text: &str| parse_size::parse_size(text).map(Bytes).map_err(Unreadable::Capacity);
        let end = |key| value(key).map(unquoted).map(Location::from);
        let command = match *command {
            "jobdw" => {
                Command::JobDw { name: name()?, kind: kind()?, capacity: capacity(value("capacity")?)? }
            }
            "create_persistent" => Command::CreatePersistent {
                name: name()?,
                kind: kind()?,
                capacity: value("capacity").ok().map(capacity).transpose()?,
            },
            "persistentdw" => Command::PersistentDw { name: name()? },
            "destroy_persistent" => Command::DestroyPersistent { name: name()? },
            "copy_in" => Command::CopyIn { source: end("source")?, destination: end("destination")? },
            "copy_out" => Command::CopyOut { source: end("source")?, destination: end("destination")? },
            "container" => Command::Container {
                persistent: pairs()
                    .filter(|(key, _)| key.starts_with("DW_PERSISTENT_"))
                    .map(|(_, volume)| volume.into())
                    .collect(),
            },
            "warren_kept" => Command::Kept { workflow: value("workflow")?.into(), name: name()? },
            "warren_list" => Command::List { source: end("source")?, is_deep: value("deep").is_ok() },
            _ => Command::Site,
        };
        Ok(Self { text: words.join(" "), command })
    }
}

impl From<&str> for Location {
    fn from(text: &str) -> Self {
        let within = |prefix: &str| {
            let rest = text.strip_prefix(prefix)?;
            let (volume, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
            Some((VolumeName::from(volume.replace('_', "-")), path.to_owned()))
        };
        if let Some((volume, path)) = within("$DW_JOB_") {
            Self::Job { volume, path }
        } else if let Some((volume, path)) = within("$DW_PERSISTENT_") {
            Self::Persistent { volume, path }
        } else {
            Self::Global(text.to_owned())
        }
    }
}
