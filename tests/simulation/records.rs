//! What is on disk must open in every later release.

use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rusqlite::Connection;
use serde_json::{Value, json};
use warren::internals::backend::NotReady;
use warren::internals::directive::Source;
use warren::internals::engine::{Engine, Input, Query, Question, Store, Submission};
use warren::internals::lifecycle::{Cause, Desired, Failure, Job, Note, Phase, State};
use warren::internals::model::{Filter, JobId, Moment, Request, Scheduler};

use crate::model::{Script, World};

fn write_store(state_dir: &Path, sql: &str) -> Connection {
    let connection = Connection::open(Store::directory(state_dir).unwrap().join("jobs.db")).unwrap();
    connection.execute_batch(sql).unwrap();
    connection
}

/// Every number, string and flag in a record.
fn values(record: &Value) -> Vec<&Value> {
    match record {
        Value::Object(fields) => fields.values().flat_map(values).collect(),
        Value::Array(items) => items.iter().flat_map(values).collect(),
        value => vec![value],
    }
}

/// Reads a record in format 1, and checks that nothing in it is lost on the way to the current format.
fn upgraded(text: &str) -> Job {
    let job = Job::from_record(text).unwrap();
    let rewritten = job.to_record().unwrap();
    assert_eq!(Job::from_record(&rewritten).unwrap(), job);
    let (mut old, new): (Value, Value) = (text.parse().unwrap(), rewritten.parse().unwrap());

    // Sentences have become data, and must read as they did.
    assert_eq!(json!(job.failure.as_ref().map(ToString::to_string)), old["failure"]["message"].take());
    let notes = job.notes.iter().map(|note| match note {
        Note::LostNodes(hosts) => json!({ "kind": "lost_nodes", "text": hosts }),
        other => json!({ "kind": "remark", "text": other.to_string() }),
    });
    assert_eq!(Value::from_iter(notes), old["notes"].take());
    let activity = job.conditions.activity.as_ref().map(ToString::to_string);
    assert_eq!(old["watch"]["remark"].take(), activity.unwrap_or_default());
    assert_eq!(
        old["next_run"].take().as_object().map(|next| upgraded(&json!(next).to_string()).into()),
        job.next_run
    );
    // The first plan makes the verdict again.
    old["applicant"]["verdict"].take();

    let mut kept = values(&new);
    for value in values(&old).into_iter().filter(|value| !value.is_null()) {
        let position = kept.iter().position(|kept| *kept == value);
        kept.swap_remove(position.unwrap_or_else(|| panic!("job {} lost {value}", job.spec().label)));
    }
    job
}

#[test]
fn a_store_in_format_1_opens_whole() {
    let state_dir = tempfile::tempdir().unwrap();
    let fixture = write_store(state_dir.path(), include_str!("format-1.sql"));
    let text = |id| fixture.query_row("SELECT record FROM jobs WHERE id = ?1", [id], |row| row.get(0));
    let written: Vec<String> = (1..=7).map(|id: i64| text(id).unwrap()).collect();
    drop(fixture);

    let store = Store::open(state_dir.path()).unwrap();
    assert_eq!(store.site().unwrap(), "5f3c9a1e77d04b62");
    let mut engine = Engine::open(World::settings(Scheduler::Slurm, ""), store).unwrap();
    let phases = [
        Phase::Done,
        Phase::Kept(State::DataOut),
        Phase::Proposed,
        Phase::Entering(State::Teardown),
        Phase::Running,
        Phase::Entering(State::DataOut),
        Phase::Proposed,
    ];
    for ((id, phase), written) in (1..).zip(phases).zip(written) {
        let job = engine.job(JobId(id)).unwrap();
        assert_eq!(job.phase, phase);
        assert_eq!(job, upgraded(&written));
    }

    let mut inputs = vec![Input::Question(Question { ticket: 0, caller: 0, query: Query::Statistics })];
    let outage = Err(NotReady::Unavailable("the API server".into()));
    let mut output = engine.turn(outage, &mut inputs, Moment(1_800_001_712_000)).unwrap().unwrap();
    assert_eq!(engine.jobs().count(), 6);
    assert_eq!(output.answers.remove(0).1.unwrap().value["failures"]["timeout"], 3);
    assert!(
        matches!(&output.decisions[&JobId(5)].desired, Desired::Run(variables) if variables.contains_key("DW_JOB_work"))
    );
}

#[test]
fn the_store_that_the_first_release_wrote_opens_whole() {
    let state_dir = tempfile::tempdir().unwrap();
    let fixture = write_store(state_dir.path(), include_str!("released.sql"));
    let records = "SELECT json_group_array(record ORDER BY id) FROM jobs";
    let records: String = fixture.query_row(records, [], |row| row.get(0)).unwrap();
    let jobs =
        serde_json::from_str::<Vec<String>>(&records).unwrap().into_iter().map(|record| upgraded(&record));
    drop(fixture);

    let engine =
        Engine::open(World::settings(Scheduler::Flux, ""), Store::open(state_dir.path()).unwrap()).unwrap();
    let opened = jobs.inspect(|job| assert_eq!(engine.job(job.spec().id).as_ref(), Some(job)));
    let states: Vec<_> = opened.map(|job| job.state()).collect();
    assert_eq!(states, ["Done", "Done", "Kept", "Running", "Waiting", "Waiting", "Waiting"]);
    let reasons: Vec<_> = engine.jobs().map(|job| job.reason().to_string()).collect();
    assert_says!(reasons[0], "The data is kept", "copy-out retry f4cz7H3m");
    assert_eq!(reasons.len(), 5);
}

#[test]
fn a_store_in_a_newer_format_is_refused_by_name_and_left_alone() {
    let state_dir = tempfile::tempdir().unwrap();
    drop(write_store(state_dir.path(), "PRAGMA user_version = 99; CREATE TABLE future (thing TEXT);"));
    let read = || std::fs::read(state_dir.path().join("records/jobs.db")).unwrap();
    let before = read();
    assert_says!(Store::open(state_dir.path()).err().unwrap(), "in format 99");
    assert_eq!(read(), before);
}

#[test]
fn a_job_whose_record_cannot_be_read_keeps_its_data_until_the_record_is_mended() {
    World::play("", |world| {
        let id = world.start(Script { runtime: 600, ..Script::with_results(1) });
        let rewrite = |world: &mut World, change: &str| {
            world.connection().execute_batch(&format!("UPDATE jobs SET record = {change}")).unwrap();
            world.restart(1);
            world.run_for(60);
        };
        rewrite(world, "'?' || record");
        assert_says!(world.doctor(), "the record of job 1 cannot be read");
        assert!(world.storage.flow_of(id).unwrap().uncopied);
        rewrite(world, "substr(record, 2)");
        world.succeeds(id);
    });
}

/// Far deeper than submission allows, since the records of the first release had no limit.
fn any_filter() -> impl Strategy<Value = Filter> {
    let leaf = || {
        prop_oneof![
            any::<String>().prop_map(Filter::Hosts),
            any::<String>().prop_map(Filter::Feature),
            prop::collection::vec(0..20_000usize, 0..4)
                .prop_map(|ranks| Filter::Positions(ranks.into_iter().collect())),
            any::<(u32, u32)>().prop_map(|(cores, gpus)| Filter::Fits { cores, gpus }),
        ]
    };
    let wrap = |inner, (operator, beside)| match operator {
        0 => Filter::Not(std::sync::Arc::new(inner)),
        1 => Filter::All(vec![inner, beside]),
        _ => Filter::Any(vec![beside, inner]),
    };
    (leaf(), prop::collection::vec((0..3, leaf()), 0..150))
        .prop_map(move |(leaf, levels)| levels.into_iter().fold(leaf, wrap))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
    #[test]
    fn whatever_is_written_can_be_read(filter in any_filter(), text: String, number: u64, depth in 0..200) {
        let draft = Submission::draft(number as u32, Source::default(), Request { filter, ..Request::nodes(1) });
        let spec = Submission { id: JobId(number), label: text.clone(), ..draft }.spec(Scheduler::Flux, Vec::new());
        let mut job = Job::new(spec.clone(), 0, Moment(number));
        job.requeue(Job::new(spec, 0, Moment(number)), Moment(number));
        job.fail(Failure::new(Cause::BackendError, &text));
        job.variables.insert(text.clone(), text.clone());
        job.artifacts.insert(text.clone(), (0..depth).fold(json!(text), |inner, _| json!([inner])));
        prop_assert_eq!(Job::from_record(&job.to_record().unwrap()).unwrap(), job);
    }
}
