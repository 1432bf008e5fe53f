//! An answer on its way from the runtime to a command or a job shell.

use anyhow::Context;
use serde::de::DeserializeOwned;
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

impl Response {
    pub fn error(error: impl std::error::Error) -> Self {
        Self::Error(error.to_string())
    }

    pub fn read<T: DeserializeOwned>(self) -> anyhow::Result<T> {
        let answer = match self {
            Self::Answer(answer) => answer,
            Self::Error(message) | Self::Unready(message) => anyhow::bail!(message),
        };
        serde_json::from_value(answer)
            .context("the scheduler's Warren gave an answer that this one cannot read")
    }

    /// What can be said with no engine. `cause` is an [`OutageCause`](super::OutageCause), perhaps rendered by another process.
    pub fn in_outage(query: &Query, cause: impl std::fmt::Display) -> Self {
        match query {
            Query::Doctor => {
                let problems = vec![format!("jobs with directives are waiting for {cause}")];
                Self::Answer(json!(Diagnosis::of(problems)))
            }
            Query::Why { job } => {
                let (id, state, reason) = (job.clone(), "Waiting".into(), format!("waiting for {cause}"));
                let summary = JobSummary { id, state, reason, ..JobSummary::default() };
                Self::Answer(json!(JobDetail { summary, ..JobDetail::default() }))
            }
            _ => Self::Unready(format!("Warren is waiting for {cause}")),
        }
    }

    /// Adds to the findings in an answer to [`Query::Doctor`], and leaves any other answer alone.
    pub fn add_problems(&mut self, more: impl IntoIterator<Item = impl ToString>) {
        self.add("problems", more);
    }

    pub fn add_advice(&mut self, more: impl IntoIterator<Item = impl ToString>) {
        self.add("advice", more);
    }

    pub fn is_diagnosis(&self) -> bool {
        matches!(self, Self::Answer(answer) if answer.get("problems").is_some())
    }

    fn add(&mut self, list: &str, more: impl IntoIterator<Item = impl ToString>) {
        if let Self::Answer(answer) = self
            && let Some(list) = answer.get_mut(list).and_then(Value::as_array_mut)
        {
            list.extend(more.into_iter().map(|item| item.to_string().into()));
        }
    }
}
