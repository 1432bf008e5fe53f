//! NnfDataMovements: one copy, from or to one slice or one Lustre file system.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::objects::{COPY_STATE, DIRECTIVE_INDEX, Metadata, WORKFLOW_UID};
use super::store::{Cached, Wire};
use crate::lifecycle::{Progress, State};

const LUSTRE_NAMESPACE: &str = "nnf-dm-system";
/// A failure's message is the mover's whole output.
const LONGEST_MESSAGE: usize = 600;

#[derive(Clone, Debug, PartialEq)]
pub struct DataMovement {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub deleting: bool,
    pub workflow_uid: Box<str>,
    /// DataIn or DataOut for a directive's copy, and PostRun for one that the job asked for as it ran.
    pub state: Option<State>,
    pub directive: Option<usize>,
    /// Such as `rabbit0-1`.
    pub slice: Option<String>,
    pub outcome: Outcome,
    pub progress: Progress,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// No mover has taken it up.
    Pending,
    Running,
    Succeeded,
    Cancelled,
    Failed(String),
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DataMovementStatus {
    state: String,
    status: String,
    message: String,
    command_status: CommandStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CommandStatus {
    progress: u8,
    /// The mover's latest line of output, if the profile has it collected.
    last_message: String,
    /// This and `data` come from dcp's closing summary.
    files: u64,
    /// Such as `18.626 GiB (20000000000 bytes)`.
    data: String,
}

impl CommandStatus {
    /// From a line such as `[time] Copied 1.000 GiB (10%) in 1.001 secs ...`, which dcp prints while it
    /// moves data. It prints no count of bytes while it walks the source or flushes the destination.
    fn bytes_so_far(&self) -> Option<u64> {
        let (size, _) = self.last_message.split_once("Copied ")?.1.split_once(" (")?;
        parse_size::parse_size(size).ok()
    }

    fn bytes_in_all(&self) -> Option<u64> {
        self.data.split_once('(')?.1.split_once(" bytes")?.0.parse().ok()
    }
}

impl Cached for DataMovement {
    type Spec = IgnoredAny;
    type Status = DataMovementStatus;

    fn key(metadata: &Metadata) -> String {
        metadata.child_key()
    }

    fn condense(Wire::<Self> { metadata, status, .. }: Wire<Self>) -> Option<Self> {
        let command = &status.command_status;
        let outcome = match (status.state.as_str(), status.status.as_str()) {
            ("Finished", "Success") => Outcome::Succeeded,
            ("Finished", "Cancelled") => Outcome::Cancelled,
            ("Finished", _) => {
                let words = Vec::from_iter(status.message.split_whitespace().take(LONGEST_MESSAGE)).join(" ");
                Outcome::Failed(words[..words.floor_char_boundary(LONGEST_MESSAGE)].into())
            }
            ("Running", _) => Outcome::Running,
            _ => Outcome::Pending,
        };
        let progress = Progress {
            bytes: command.bytes_in_all().or(command.bytes_so_far()).unwrap_or(0),
            files: command.files,
            percent: Some(if outcome == Outcome::Succeeded { 100 } else { command.progress.min(100) }),
            unmeasured: outcome == Outcome::Running
                && (command.bytes_so_far().is_none() || command.progress >= 100),
            missing: 0,
        };
        // A slice's movement is in the namespace of its rabbit, and its name ends in the slice's index.
        let index = metadata.name.rsplit('-').next().filter(|_| metadata.namespace != LUSTRE_NAMESPACE);
        Some(Self {
            workflow_uid: metadata.label(WORKFLOW_UID)?.into(),
            state: State::ALL
                .into_iter()
                .find(|state| metadata.label(COPY_STATE) == Some(&state.to_string())),
            directive: metadata.label(DIRECTIVE_INDEX).and_then(|index| index.parse().ok()),
            slice: index.map(|index| format!("{}-{index}", metadata.namespace)),
            outcome,
            progress,
            deleting: metadata.deletion_timestamp.is_some(),
            namespace: metadata.namespace,
            name: metadata.name,
            uid: metadata.uid,
        })
    }
}
