//! A Workflow with its breakdowns and data movements, and the [`Workflow`] that they amount to.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::cache::Cache;
use super::objects::{COPY_STATE, Metadata, Named, WORKFLOW_NAME, WORKFLOW_UID};
use super::store::{Cached, Store, Wire};
use crate::directive::{Command, Directive};
use crate::lifecycle::{Progress, State, Status, Trouble, Variables, Workflow};
use crate::model::{Bytes, Need, Spread};

#[derive(Clone, Debug, PartialEq)]
pub struct DwsWorkflow {
    pub uid: Box<str>,
    pub deleting: bool,
    pub spec: WorkflowSpec,
    pub status: WorkflowStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct WorkflowSpec {
    #[serde(rename = "desiredState")]
    pub desired_state: Option<State>,
    #[serde(rename = "wlmID")]
    pub wlm: Box<str>,
    /// A number or a string.
    #[serde(rename = "jobID")]
    pub job: Value,
    #[serde(rename = "userID")]
    pub user: u32,
    #[serde(rename = "groupID")]
    pub group: u32,
    #[serde(rename = "dwDirectives")]
    pub directives: Box<[Box<str>]>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkflowStatus {
    pub state: Option<State>,
    pub ready: bool,
    status: Box<str>,
    message: Box<str>,
    env: Variables,
    drivers: Box<[Driver]>,
    directive_breakdowns: Box<[Named]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workflow_token: Option<TokenSecret>,
    desired_state_change: Box<str>,
    ready_change: Box<str>,
    elapsed_time_last_state: Box<str>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Driver {
    dwd_index: usize,
    watch_state: Option<State>,
    error: Box<str>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TokenSecret {
    pub secret_name: Box<str>,
    pub secret_namespace: Box<str>,
}

impl Cached for DwsWorkflow {
    type Spec = WorkflowSpec;
    type Status = WorkflowStatus;

    fn condense(Wire::<Self> { metadata, spec, mut status }: Wire<Self>) -> Option<Self> {
        status.drivers = status.drivers.into_iter().filter(|driver| !driver.error.is_empty()).collect();
        // Most workflows are queued, and have no use for their variables yet.
        if spec.desired_state == Some(State::Proposal) {
            status.env = Variables::new();
        }
        Some(Self { uid: metadata.uid.into(), deleting: metadata.deletion_timestamp.is_some(), spec, status })
    }

    fn store(cache: &mut Cache) -> &mut Store<Self> {
        &mut cache.workflows
    }
}

impl DwsWorkflow {
    /// The state last asked for.
    pub fn state(&self) -> State {
        self.spec.desired_state.unwrap_or(State::Proposal)
    }

    pub fn has(&self, wanted: impl Fn(&Command) -> bool) -> bool {
        let mut directives = self.spec.directives.iter().flat_map(|text| text.parse::<Directive>());
        directives.any(|directive| wanted(directive.command()))
    }

    pub fn view<'a>(
        &self,
        breakdowns: impl Iterator<Item = &'a Breakdown>,
        movements: impl Iterator<Item = &'a DataMovement>,
    ) -> Workflow {
        let state = self.state();
        let mut breakdowns: Vec<&Breakdown> = breakdowns.filter(|it| it.workflow_uid == self.uid).collect();
        breakdowns.sort_by_key(|breakdown| breakdown.directive);
        let is_complete = breakdowns.len() >= self.status.directive_breakdowns.len();
        let needs: Result<Vec<Need>, Trouble> = breakdowns.iter().flat_map(|it| it.needs()).collect();
        let status = match (state, self.reported(), &needs) {
            (State::Proposal, _, Err(trouble)) => Status::Failed(trouble.clone()),
            (State::Proposal, Status::Ready, _) if !is_complete => {
                Status::Working("DWS's breakdown of its directives".into())
            }
            (_, reported, _) => reported,
        };
        Workflow {
            state,
            status,
            needs: needs.unwrap_or_default(),
            variables: self.status.env.clone(),
            progress: progress(movements.filter(|movement| movement.belongs_to(self, state))),
            deleting: self.deleting,
        }
    }

    fn reported(&self) -> Status {
        let status = &self.status;
        // Until DWS takes up a request, all of the status is about the state before.
        if status.state != Some(self.state()) {
            return Status::Working(String::new());
        }
        if status.ready {
            return Status::Ready;
        }
        let numbered = status.message.strip_prefix("DW Directive ").and_then(|rest| rest.split_once(": "));
        let (directive, message) = match numbered.map(|(index, text)| (index.parse(), text)) {
            Some((Ok(index), text)) => (Some(index), text),
            _ => (None, &*status.message),
        };
        match &*status.status {
            "Error" | "TransientCondition" if message.is_empty() => {
                Status::Troubled(Trouble { directive, message: format!("DWS reports {}", status.status) })
            }
            "Error" | "TransientCondition" => {
                Status::Troubled(Trouble { directive, message: message.into() })
            }
            _ => Status::Working(message.into()),
        }
    }
}

/// A ready DirectiveBreakdown. Its constraints on compute nodes are left out: they are wrong for
/// persistent Lustre and too weak for the rest, so placement works from the volume itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Breakdown {
    pub workflow_uid: Box<str>,
    pub directive: usize,
    pub storage: Option<BreakdownStorage>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct BreakdownStatus {
    ready: bool,
    storage: Option<BreakdownStorage>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BreakdownStorage {
    lifetime: Box<str>,
    /// The Servers to fill in.
    pub reference: Named,
    pub allocation_sets: Box<[AllocationSet]>,
}

impl BreakdownStorage {
    pub fn is_persistent(&self) -> bool {
        &*self.lifetime == "persistent"
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AllocationSet {
    allocation_strategy: Box<str>,
    pub label: Box<str>,
    minimum_capacity: Bytes,
    constraints: Constraints,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Constraints {
    labels: Box<[String]>,
    count: Option<u32>,
    scale: Option<u32>,
    colocation: Box<[Colocation]>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Colocation {
    r#type: Box<str>,
    key: String,
}

/// Sorts a child under its workflow. Label values and names hold no `/`.
fn child_key(metadata: &Metadata) -> String {
    format!("{}/{}/{}", metadata.label(WORKFLOW_NAME).unwrap_or_default(), metadata.namespace, metadata.name)
}

impl Cached for Breakdown {
    type Spec = IgnoredAny;
    type Status = BreakdownStatus;

    fn key(metadata: &Metadata) -> String {
        child_key(metadata)
    }

    fn condense(Wire::<Self> { metadata, status, .. }: Wire<Self>) -> Option<Self> {
        let directive = metadata.name.rsplit_once('-')?.1.parse().ok()?;
        let workflow_uid = metadata.label(WORKFLOW_UID)?.into();
        status.ready.then_some(Self { workflow_uid, directive, storage: status.storage })
    }

    fn store(cache: &mut Cache) -> &mut Store<Self> {
        &mut cache.breakdowns
    }
}

impl Breakdown {
    fn needs(&self) -> impl Iterator<Item = Result<Need, Trouble>> {
        self.storage.iter().flat_map(|storage| &storage.allocation_sets).map(|set| {
            let Constraints { labels, count, scale, colocation } = &set.constraints;
            let spread = match &*set.allocation_strategy {
                "AllocatePerCompute" => Spread::PerNode,
                "AllocatePerServer" => Spread::PerRabbit,
                "AllocateSingleServer" => Spread::Single,
                "AllocateAcrossServers" => Spread::Across { count: *count, scale: *scale },
                unknown => {
                    let message = format!(
                        "DWS asks for the allocation strategy {unknown:?}, which this version of Warren does not know"
                    );
                    return Err(Trouble { directive: Some(self.directive), message });
                }
            };
            let exclusive = colocation.iter().filter(|rule| &*rule.r#type == "exclusive");
            Ok(Need {
                directive: self.directive,
                label: set.label.to_string(),
                spread,
                bytes: set.minimum_capacity,
                rabbit_labels: labels.to_vec(),
                exclusive: exclusive.map(|rule| rule.key.clone()).collect(),
            })
        })
    }
}

/// An NnfDataMovement: one copy, from or to one slice.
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
        child_key(metadata)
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

fn progress<'a>(movements: impl Iterator<Item = &'a DataMovement>) -> Option<Progress> {
    let (mut total, mut percents, mut count) = (Progress::default(), 0, 0);
    for DataMovement { progress, .. } in movements {
        total.bytes = total.bytes.saturating_add(progress.bytes);
        total.files = total.files.saturating_add(progress.files);
        percents += u64::from(progress.percent.unwrap_or(0));
        count += 1;
    }
    Some(Progress { percent: u8::try_from(percents.checked_div(count)?).ok(), ..total })
}
