//! NnfDataMovements: the copies of DataIn and DataOut.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::cache::Cache;
use super::objects::{COPY_STATE, Metadata, WORKFLOW_UID};
use super::store::{Cached, Store, Wire};
use super::workflow::DwsWorkflow;
use crate::lifecycle::{Progress, State};

/// One copy, from or to one slice.
#[derive(Clone, Debug, PartialEq)]
pub struct DataMovement {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub has_failed: bool,
    pub workflow_uid: Box<str>,
    state: Option<State>,
    progress: Progress,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DataMovementStatus {
    state: String,
    status: String,
    command_status: CommandStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct CommandStatus {
    progress: u8,
    files: u64,
    /// Such as `1.250 GiB`.
    data: String,
}

impl Cached for DataMovement {
    type Spec = IgnoredAny;
    type Status = DataMovementStatus;

    fn key(metadata: &Metadata) -> String {
        metadata.child_key()
    }

    fn condense(Wire::<Self> { metadata, status, .. }: Wire<Self>) -> Option<Self> {
        let CommandStatus { progress, files, data } = status.command_status;
        let (is_finished, is_success) = (status.state == "Finished", status.status == "Success");
        let percent = Some(if is_finished && is_success { 100 } else { progress.min(100) });
        Some(Self {
            workflow_uid: metadata.label(WORKFLOW_UID)?.into(),
            state: State::ALL
                .into_iter()
                .find(|state| metadata.label(COPY_STATE) == Some(&state.to_string())),
            has_failed: is_finished && !is_success,
            progress: Progress { bytes: parse_size::parse_size(data).unwrap_or(0), files, percent },
            namespace: metadata.namespace,
            name: metadata.name,
            uid: metadata.uid,
        })
    }

    fn store(cache: &mut Cache) -> &mut Store<Self> {
        &mut cache.data_movements
    }
}

impl DataMovement {
    pub fn belongs_to(&self, workflow: &DwsWorkflow, state: State) -> bool {
        self.workflow_uid == workflow.uid && self.state == Some(state)
    }
}

pub fn progress<'a>(movements: impl Iterator<Item = &'a DataMovement>) -> Option<Progress> {
    let (mut total, mut percents, mut count) = (Progress::default(), 0, 0);
    for DataMovement { progress, .. } in movements {
        total.bytes = total.bytes.saturating_add(progress.bytes);
        total.files = total.files.saturating_add(progress.files);
        percents += u64::from(progress.percent.unwrap_or(0));
        count += 1;
    }
    Some(Progress { percent: u8::try_from(percents.checked_div(count)?).ok(), ..total })
}
