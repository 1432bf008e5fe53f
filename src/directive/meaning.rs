//! What a directive asks for, once it has passed the rules.

use serde::{Deserialize, Serialize};

use crate::model::{Bytes, FsType, VolumeName};

pub(super) const JOB_VARIABLE: &str = "DW_JOB_";
pub(super) const PERSISTENT_VARIABLE: &str = "DW_PERSISTENT_";
pub(super) const SHELL_CHARACTERS: &str = ";&|<>()$`\\\"'*?[{";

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
        self.text.split(' ').skip(1).find_map(shell_character).map(|(_, character)| character)
    }

    /// With single spaces, beginning `#DW `: the form that DWS is sent.
    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn command(&self) -> &Command {
        &self.command
    }

    pub fn profile(&self) -> Option<&str> {
        self.text.split(' ').find_map(|word| word.strip_prefix("profile="))
    }

    /// Whether it is a `copy_out`, or lets the job ask for copies as it runs.
    pub fn copies_out(&self) -> bool {
        let mut required = self.text.split(' ').filter_map(|word| word.strip_prefix("requires="));
        matches!(self.command, Command::CopyOut { .. })
            || required.any(|words| words.split(',').any(|word| word == "copy-offload"))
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
        let words: Vec<&str> = text.split_whitespace().collect();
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
        let end = |key| value(key).map(Location::from);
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
