//! What `warren why`, and the scheduler's own listings, say of a job.

use std::time::Duration;

use serde_json::{Value, json};
use warren::internals::engine::Submission;
use warren::internals::lifecycle::*;
use warren::internals::model::{Moment, Request, Scheduler};
use warren::internals::runtime::OutageCause;

use crate::Section;

const WEEK: Duration = Duration::from_secs(7 * 86_400);
const SCRATCH: [&str; 2] = [
    "#DW jobdw type=xfs capacity=1GiB name=work",
    "#DW copy_out source=$DW_JOB_work/out destination=/home/ann",
];
const PERSISTENT: [&str; 2] =
    ["#DW persistentdw name=data", "#DW copy_out source=$DW_PERSISTENT_data/out destination=/home/ann"];

/// From its stored form, with these fields.
fn failure(detail: Value, fields: Value) -> Failure {
    let mut stored = json!({ "cause": "backend_error", "detail": detail, "blockers": "" });
    stored.as_object_mut().unwrap().extend(fields.as_object().cloned().unwrap_or_default());
    serde_json::from_value(stored).unwrap()
}

fn late(kind: &str, state: &str, key: &str) -> Value {
    json!({ kind: { "state": state, "limit": Duration::from_secs(900), "key": key } })
}

fn failed_copy_out(deleted_after: Option<Duration>) -> Failure {
    let message = "n0: cannot make the directory /home/ann: Permission denied (os error 13); everything else was copied";
    let activity = Activity::DirectiveError { message: message.into(), directive: SCRATCH[1].into() };
    let kept = json!({ "job": "7", "location": "work is in /run/warren/volumes/5e1f", "deleted_after": deleted_after });
    failure(json!({ "failed": "DataOut" }), json!({ "activity": activity, "results": { "kept": kept } }))
}

fn failures() -> Vec<Failure> {
    let stalled = json!({ "limit": Duration::from_secs(1800), "waiting": "waiting for volume data, which is degraded" });
    vec![
        failure(
            json!({ "failed": "Setup" }),
            json!({ "activity": Activity::Error("n0: the disk is full".into()) }),
        ),
        failure(late("unfinished", "PreRun", "prerun_timeout"), json!({ "blockers": "n[0-1]" })),
        failure(late("no_progress", "DataIn", "copy_timeout"), Value::Null),
        failure(late("unfinished", "DataOut", "teardown_after"), json!({ "results": "deleted" })),
        failure(late("unfinished", "DataOut", "teardown_after"), json!({ "results": "left" })),
        failure(json!({ "not_forced": "PreRun" }), Value::Null),
        failure(json!({ "stalled": stalled }), Value::Null),
        failure(json!({ "workflow_deleted": "bb7" }), Value::Null),
        failure(json!("released"), Value::Null),
        failed_copy_out(Some(WEEK)),
    ]
}

fn reasons() -> Vec<Reason> {
    let down = || OutageCause::ServiceDown.to_string();
    let steps = [
        Step::Creating,
        Step::CopyingIn,
        Step::Staged,
        Step::Unstaging,
        Step::Mounting,
        Step::Ready,
        Step::Unmounting,
        Step::CopyingOut,
        Step::Removing,
        Step::Overdue,
    ];
    let outcomes = [
        Outcome::Finished,
        Outcome::Unstarted,
        Outcome::Unsuccessful,
        Outcome::TimedOut,
        Outcome::Undisclosed,
    ];
    let queued = [
        Reason::Held,
        Reason::Dependent,
        Reason::Unsatisfiable,
        Reason::Stopped,
        Reason::Deferred,
        Reason::Unproposed,
        Reason::Proposing(Activity::Retrying("the database is locked".into())),
        Reason::Schedulable,
        Reason::NotReady(down()),
        Reason::OutageOverdue(down()),
        Reason::PreviousCopyOut(failed_copy_out(None).into()),
        Reason::PreviousCleanUp {
            state: "PostRun".into(),
            activity: Some(Activity::NotReady("n0 to unmount".into())),
        },
    ];
    let copied = [
        Reason::Ended(Outcome::CopyOutFailed, Some(Note::CopyOutAbandoned.into())),
        Reason::CopiedOut(Outcome::Finished, Duration::from_secs(75)),
        Reason::CopiedOutLate(Outcome::Finished),
    ];
    let (steps, outcomes) =
        (steps.map(|it| Reason::InProgress(it, None)), outcomes.map(|it| Reason::Ended(it, None)));
    [&queued[..], &steps, &outcomes, &copied].concat()
}

fn notes() -> Vec<Note> {
    vec![
        Note::LostNodes("n3".into()),
        Note::CleanUpOverdue(failure(late("unfinished", "Teardown", "teardown_timeout"), Value::Null)),
        Note::ResultsExpired(WEEK),
        Note::ResultsLeft,
        Note::EarlierRun(Note::CopyOutCompleted.into()),
        Note::RetryRefused("the data is gone".into()),
        Note::NotCreated("data".into(), NoEffect::JobFailed),
        Note::NotDestroyed("data".into(), NoEffect::CleanUpFailed),
        Note::Adopted,
        Note::MissingSources { count: 3, is_outward: true },
        Note::CopyingOut("7".into()),
    ]
}

fn job(directives: [&str; 2], phase: Phase, failure: Failure) -> Job {
    let draft =
        Submission { label: "7".into(), ..Submission::draft(1000, Default::default(), Request::nodes(1)) };
    let spec = draft.spec(Scheduler::Slurm, directives.map(|text| text.parse().unwrap()).into());
    let mut job = Job::new(spec, 0, Moment(1_800_000_000_000));
    (job.phase, job.failure) = (phase, Some(failure));
    job
}

fn advice() -> Vec<String> {
    let kept = [SCRATCH, PERSISTENT].map(|it| job(it, Phase::Kept(State::DataOut), failed_copy_out(None)));
    let causes = [Cause::Refused, Cause::Misplaced, Cause::BackendError, Cause::PrologTimeout];
    let failed = causes.map(|cause| job(SCRATCH, Phase::Done, Failure::new(cause, "")));
    kept.iter().chain(&failed).map(|job| job.advice(Some(WEEK)).unwrap()).collect()
}

pub fn sections() -> Vec<Section> {
    let creator = job(SCRATCH, Phase::Done, Failure::new(Cause::BackendError, "the disk is full"));
    vec![
        Section::new("A job's status", reasons()),
        Section::new("A job's error", failures()),
        Section::new("A job's notes", notes()),
        Section::new("What to do about it", advice()),
        Section::new("What other jobs are told of it", [creator.failure_summary()]),
    ]
}
