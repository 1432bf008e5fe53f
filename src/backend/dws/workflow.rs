//! DWS's Workflow, and what its status means.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::objects::{EXTERNAL_NODES, LOST_SLICES, Named};
use super::store::{Cached, Wire};
use crate::directive::{Command, Directive};
use crate::lifecycle::{State, Status, Trouble, Variables};

#[derive(Clone, Debug, PartialEq)]
pub struct DwsWorkflow {
    pub uid: Box<str>,
    pub deleting: bool,
    /// As in [`LOST_SLICES`].
    pub lost_slices: BTreeSet<Box<str>>,
    pub has_external_nodes: bool,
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
    pub env: Variables,
    drivers: Box<[Driver]>,
    pub directive_breakdowns: Box<[Named]>,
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
        let lost_slices = metadata.annotation(LOST_SLICES).unwrap_or_default().split_terminator(',');
        Some(Self {
            lost_slices: lost_slices.map(Box::from).collect(),
            has_external_nodes: metadata.label(EXTERNAL_NODES).is_some(),
            deleting: metadata.deletion_timestamp.is_some(),
            uid: metadata.uid.into(),
            spec,
            status,
        })
    }
}

impl DwsWorkflow {
    /// The state last asked for.
    pub fn state(&self) -> State {
        self.spec.desired_state.unwrap_or(State::Proposal)
    }

    /// Whether DWS has finished the state last asked for.
    pub fn is_ready(&self) -> bool {
        self.status.state == Some(self.state()) && self.status.ready
    }

    /// Each with its position.
    pub fn directives(&self) -> impl Iterator<Item = (usize, Directive)> {
        self.spec.directives.iter().enumerate().filter_map(|(index, text)| Some((index, text.parse().ok()?)))
    }

    pub fn has(&self, wanted: impl Fn(&Command) -> bool) -> bool {
        self.directives().any(|(_, directive)| wanted(directive.command()))
    }

    /// The directives that mount a volume on the job's nodes.
    pub fn volumes(&self) -> impl Iterator<Item = (usize, Directive)> {
        self.directives().filter(|(_, directive)| directive.variable().is_some())
    }

    pub fn reported(&self) -> Status {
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
            "Error" | "TransientCondition" => Status::Troubled(self.trouble(directive, message)),
            _ => Status::Working(message.into()),
        }
    }

    fn trouble(&self, reporter: Option<usize>, message: &str) -> Trouble {
        let is_reporter =
            |driver: &&Driver| Some(driver.dwd_index) == reporter && driver.watch_state == self.status.state;
        // NNF checks the whole of a proposal in the name of its first directive.
        let is_in_doubt =
            self.state() == State::Proposal && reporter == Some(0) && self.spec.directives.len() > 1;
        let directive = if is_in_doubt { self.quoted_in(message) } else { reporter };
        let message = match self.status.drivers.iter().find(is_reporter) {
            // These say only what failed, and leave the cause to the driver's entry.
            Some(driver) if message.starts_with("Internal error") => {
                format!("{message} ({})", driver.error.trim_start_matches("internal error: "))
            }
            _ if message.is_empty() => format!("DWS reports {}", self.status.status),
            _ => message.into(),
        };
        Trouble { directive, message }
    }

    /// The one directive that a message quotes, whole or by the value of an argument.
    fn quoted_in(&self, message: &str) -> Option<usize> {
        let is_quoted = |text: &str| message.split('\'').skip(1).step_by(2).any(|quote| quote == text);
        let mut quoted = self.spec.directives.iter().enumerate().filter(|(_, text)| {
            is_quoted(text)
                || text.split(' ').filter_map(|word| word.split_once('=')).any(|(_, value)| is_quoted(value))
        });
        quoted.next().filter(|_| quoted.next().is_none()).map(|(position, _)| position)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn status(desired: &str, status: Value) -> Status {
        let object = json!({ "metadata": {}, "spec": { "desiredState": desired }, "status": status });
        DwsWorkflow::condense(serde_json::from_value(object).unwrap()).unwrap().reported()
    }

    #[test]
    fn nothing_is_left_over_from_the_state_before() {
        for stale in
            [json!({ "state": "Setup", "ready": true }), json!({ "state": "Setup", "status": "Error" })]
        {
            assert_eq!(status("Teardown", stale), Status::Working(String::new()));
        }
    }

    #[test]
    fn an_internal_error_comes_with_its_cause() {
        let reported = json!({
            "state": "PreRun", "status": "TransientCondition",
            "message": "DW Directive 1: Internal error: unable to mount",
            "drivers": [{ "dwdIndex": 1, "watchState": "PreRun", "error": "internal error: no such device" }],
        });
        let message = "Internal error: unable to mount (no such device)".into();
        assert_eq!(status("PreRun", reported), Status::Troubled(Trouble { directive: Some(1), message }));
    }
}
