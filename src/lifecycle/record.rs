//! A job as it is stored: one JSON object, whose keys are this file's and not [`Job`]'s.
//!
//! A key added later needs a default. Any other change to the JSON, in this file or in the small value
//! types that it names, needs a new [`FORMAT`] and an upgrade like `format_1`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use super::job::{Conditions, Pending};
use super::{Activity, Blockers, Ending, Failure, Job, Note, Phase, Progress, State, Variables, format_1};
use crate::directive::{Directive, Symbols};
use crate::model::{
    JobId, Moment, Need, NodeName, OutputFile, Owner, RabbitName, Request, VolumeName, WorkflowName,
};
use crate::placement::{Bindings, Candidate, CopyStage, Cutoff, Pin, QueueState, Seniority, Spec, Verdict};

const FORMAT: u32 = 2;

#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error("it is in format {0}, which a later release wrote")]
    TooNew(u32),
    #[error(transparent)]
    Malformed(#[from] serde_json::Error),
}

/// Defines `Record` and both conversions from one mapping, which serves as a pattern in one direction and
/// as an expression in the other. So a field of `Job` that is left out does not compile, and one that is
/// renamed changes only the mapping, to `new_name: key`.
macro_rules! record {
    (struct Record { $($(#[$attribute:meta])* $key:ident: $kind:ty,)* } $($mapping:tt)+) => {
        #[derive(Serialize, Deserialize)]
        struct Record { format: u32, $($(#[$attribute])* $key: $kind,)* }

        impl From<Job> for Record {
            fn from($($mapping)+: Job) -> Self {
                Self { format: FORMAT, $($key,)* }
            }
        }

        impl From<Record> for Job {
            fn from(Record { $($key,)* .. }: Record) -> Self {
                $($mapping)+
            }
        }
    };
}

record! {
    struct Record {
        id: JobId,
        label: String,
        workflow: WorkflowName,
        seniority: Seniority,
        owner: Owner,
        directives: Vec<Directive>,
        request: Request,
        upstream: BTreeSet<JobId>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        symbols: Option<Box<Symbols>>,
        #[serde(default)]
        copy_stage: CopyStage,
        #[serde(default)]
        wasted_staging: bool,
        #[serde(default)]
        scheduling: u64,
        queue_state: QueueState,
        needs: Option<Vec<Need>>,
        pins: BTreeMap<VolumeName, Pin>,
        cutoff: Cutoff,
        #[serde(deserialize_with = "verdict_or_unplanned")]
        verdict: Verdict,
        #[serde(default)]
        in_doubt: bool,
        tolerance: u32,
        phase: Phase,
        submitted: Moment,
        since: Moment,
        claimed: Option<Moment>,
        nodes: String,
        ran: bool,
        ended: Option<(Ending, Moment)>,
        #[serde(serialize_with = "write_next_run", deserialize_with = "read_next_run")]
        next_run: Option<Box<Job>>,
        #[serde(default)]
        may_be_requeued: bool,
        released: bool,
        #[serde(default)]
        freed_early: bool,
        #[serde(default)]
        copied: BTreeMap<State, Progress>,
        #[serde(default)]
        redirect: Option<String>,
        failure: Option<Failure>,
        notes: Vec<Note>,
        notices: Vec<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        output: Option<Box<OutputFile>>,
        timings: BTreeMap<State, Duration>,
        variables: Variables,
        lost: BTreeSet<NodeName>,
        blocking_nodes: BTreeSet<NodeName>,
        blocking_rabbits: BTreeSet<RabbitName>,
        data_location: String,
        undrained: Option<(BTreeSet<NodeName>, Moment)>,
        artifacts: BTreeMap<String, Value>,
        activity: Option<Activity>,
        progress: Option<(Progress, Moment)>,
        troubled: Option<Moment>,
        failed: Option<Moment>,
        missing: Option<Moment>,
        not_ready: Option<Moment>,
        stalled: Option<Moment>,
        deleted: bool,
        repeated: bool,
        pending: Option<(Pending, Moment)>,
    }

    Job {
        candidate: Candidate {
            spec: Spec { id, label, workflow, seniority, owner, directives, request, upstream, symbols },
            bindings: Bindings { pins, cutoff },
            queue_state, needs, verdict, in_doubt, copy_stage, wasted_staging, scheduling,
        },
        blockers: Blockers { nodes: blocking_nodes, rabbits: blocking_rabbits, data_location },
        conditions: Conditions {
            activity, progress, troubled, failed, missing, not_ready, stalled, deleted, repeated,
        },
        tolerance, phase, submitted, since, claimed, nodes, ran, ended, next_run, may_be_requeued, released, failure,
        notes, notices, output, timings, variables, lost, undrained, artifacts, pending, freed_early, copied, redirect,
    }
}

impl Job {
    pub fn to_record(&self) -> serde_json::Result<String> {
        serde_json::to_string(&Record::from(self.clone()))
    }

    /// Reads what this release or any earlier one wrote.
    pub fn from_record(text: &str) -> Result<Self, RecordError> {
        #[derive(Deserialize)]
        struct Header {
            format: Option<u32>,
        }
        let record: Record = match parse::<Header>(text)?.format {
            None => serde_json::from_value(format_1::upgrade(parse(text)?))?,
            Some(FORMAT) => parse(text)?,
            Some(other) => return Err(RecordError::TooNew(other)),
        };
        Ok(record.into())
    }
}

/// The writer has no limit on depth, so the reader must have none. Input is limited where it enters.
fn parse<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    let mut json = serde_json::Deserializer::from_str(text);
    json.disable_recursion_limit();
    T::deserialize(&mut json).and_then(|value| json.end().map(|()| value))
}

/// Every plan makes the verdicts again, so they are no part of the format and may change freely.
fn verdict_or_unplanned<'de, D: Deserializer<'de>>(json: D) -> Result<Verdict, D::Error> {
    Ok(Verdict::deserialize(Value::deserialize(json)?).unwrap_or(Verdict::Unplanned))
}

fn write_next_run<S: Serializer>(job: &Option<Box<Job>>, json: S) -> Result<S::Ok, S::Error> {
    job.clone().map(|job| Record::from(*job)).serialize(json)
}

fn read_next_run<'de, D: Deserializer<'de>>(json: D) -> Result<Option<Box<Job>>, D::Error> {
    Ok(Option::<Record>::deserialize(json)?.map(|record| Box::new(record.into())))
}
