//! An answer on its way from the scheduler's copy of Warren to a command or a job shell.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::engine::Query;
use crate::engine::report::{Diagnosis, JobDetail, JobSummary};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Response {
    Answer(Value),
    Error(String),
    /// Warren cannot answer yet, for this reason, and may soon.
    Unready(String),
}

impl From<Result<Value, String>> for Response {
    fn from(answer: Result<Value, String>) -> Self {
        answer.map_or_else(Self::Error, Self::Answer)
    }
}

impl Response {
    /// What can be said with no engine, because Warren is waiting for `reason`.
    pub(super) fn in_outage(query: &Query, reason: &str) -> Self {
        match query {
            Query::Doctor => {
                let problems = vec![format!("jobs with directives are waiting for {reason}")];
                Self::Answer(json!(Diagnosis { version: env!("CARGO_PKG_VERSION").into(), problems }))
            }
            Query::Why { job } => {
                let (id, state, reason) = (job.clone(), "Waiting".into(), format!("waiting for {reason}"));
                let summary = JobSummary { id, state, reason, ..JobSummary::default() };
                Self::Answer(json!(JobDetail { summary, ..JobDetail::default() }))
            }
            _ => Self::Unready(format!("Warren is waiting for {reason}")),
        }
    }

    /// Adds a host's own findings to the doctor's.
    pub(super) fn add_problems(&mut self, more: impl IntoIterator<Item = String>) {
        if let Self::Answer(answer) = self
            && let Some(problems) = answer.get_mut("problems").and_then(Value::as_array_mut)
        {
            problems.extend(more.into_iter().map(Value::from));
        }
    }

    pub fn into_result(self) -> Result<Value, String> {
        match self {
            Self::Answer(answer) => Ok(answer),
            Self::Error(message) | Self::Unready(message) => Err(message),
        }
    }
}
