//! What a directive asks for, once it has passed the rules.

use serde::{Deserialize, Serialize};

use crate::model::{Bytes, FsType, VolumeName};

pub(super) const JOB_VARIABLE: &str = "DW_JOB_";
pub(super) const PERSISTENT_VARIABLE: &str = "DW_PERSISTENT_";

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

impl Directive {
    /// With single spaces, beginning `#DW `: the form that DWS is sent.
    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn command(&self) -> &Command {
        &self.command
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
    type Error = String;
    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// Reads a directive that has already been judged. No rules apply, since they may have changed since.
impl std::str::FromStr for Directive {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let words: Vec<&str> = text.split_whitespace().collect();
        let ["#DW", command, arguments @ ..] = words.as_slice() else {
            return Err(format!("{text:.80} is not a #DW directive"));
        };
        let pairs = || arguments.iter().filter_map(|argument| argument.split_once('='));
        let value = |wanted: &str| {
            let found = pairs().find(|(key, _)| *key == wanted).map(|(_, value)| value);
            found.ok_or_else(|| format!("{command} has no {wanted}"))
        };
        let name = || value("name").map(VolumeName::from);
        let kind = || value("type")?.parse::<FsType>().map_err(|error| error.to_string());
        let capacity = |text: &str| {
            parse_size::parse_size(text).map(Bytes).map_err(|error| format!("capacity: {error}"))
        };
        let end = |key: &str| value(key).map(Location::from);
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
