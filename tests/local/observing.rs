//! What observers are shown, and what the database keeps.

use std::fs;
use std::sync::Arc;

use warren::internals::backend::{Backend, NotReady, Order};
use warren::internals::config::Config;
use warren::internals::lifecycle::*;
use warren::internals::model::*;

use crate::site::*;

const JOB: &str = "jobdw type=raw capacity=1MiB name=aa";

fn awaited(host: &Host) -> String {
    match host.look() {
        Err(NotReady::Unavailable(reason)) => reason,
        other => panic!("{other:?}"),
    }
}

#[test]
fn it_waits_for_a_whole_mapping_and_then_follows_the_file() {
    let site = Site::unmapped();
    let unset = site.host_with(Config { mapping: None, ..site.config.clone() }, warren());
    assert!(awaited(&unset).contains("rabbit.mapping to be set"));
    let host = site.host();
    assert!(awaited(&host).contains("mapping.json: No such file"));
    site.write_mapping(r#"{"computes": {"n0": "#);
    assert!(awaited(&host).contains("not a whole rabbit mapping"));
    let rabbits =
        |count| host.until(|| host.look().ok()?.filter(|machine| machine.topology.rabbits().len() == count));
    site.map(2);
    rabbits(2);
    site.map(3);
    rabbits(3);
}

#[test]
fn only_what_changed_is_reported_and_the_rest_keeps_its_arc() {
    let site = Site::new();
    let (host, observer) = (site.host(), site.host().backend);
    host.propose("old", JOB).unwrap();
    host.run(JOB, &[0]);
    let names = |workflows: Vec<(WorkflowName, Option<Workflow>)>| {
        Vec::from_iter(workflows.into_iter().map(|(name, workflow)| (name.to_string(), workflow.is_some())))
    };
    let first = observer.observe().unwrap();
    assert_eq!(names(first.workflows), [("old".into(), true)]);
    assert!(observer.observe().unwrap().workflows.is_empty());

    host.start("new", JOB, &[0]);
    let second = observer.observe().unwrap();
    assert_eq!(names(second.workflows), [("new".into(), true)]);
    let (before, after) = (first.machine.unwrap(), second.machine.unwrap());
    assert!(Arc::ptr_eq(&before.topology, &after.topology) && Arc::ptr_eq(&before.volumes, &after.volumes));
    assert_eq!(after.allocations[0].holder, Holder::Workflow("new".into()));

    host.delete("old");
    assert_eq!(names(observer.observe().unwrap().workflows), [("old".into(), false)]);
}

#[test]
fn an_observer_that_is_far_behind_still_learns_what_has_gone() {
    let site = Site::new();
    let (host, sleeper) = (site.host(), site.host());
    host.propose("early", JOB).unwrap();
    host.propose("late", JOB).unwrap();
    assert!(sleeper.workflow("early").is_some());
    host.delete("early");
    let database = rusqlite::Connection::open(site.private("state.db")).unwrap();
    database.execute("UPDATE clock SET latest = latest + 1000000", []).unwrap();
    host.delete("late");
    assert_eq!(database.query_row("SELECT count(*) FROM workflows", [], |row| row.get(0)), Ok(1));
    assert_eq!((sleeper.workflow("early"), sleeper.workflow("late")), (None, None));
}

#[test]
fn disabled_rabbits_and_absent_nodes_are_remembered() {
    let site = Site::new();
    let mark = |reason: Option<&str>| {
        let backend = site.host().backend;
        backend.apply(&Order::Disable("rabbit1".into(), reason.map(String::from))).unwrap();
        backend.apply(&Order::MarkAbsent([("n2".into(), reason.is_some())].into())).unwrap();
    };
    let state = |machine: Machine| (machine.topology.rabbits()[1].health.to_string(), machine.absent.len());
    mark(Some("new fan"));
    let host = site.host();
    assert_eq!(state(host.machine()), ("disabled (new fan)".into(), 1));
    mark(None);
    assert_eq!(state(host.machine()), ("ready".into(), 0));
}

fn site_with_database(sql: &str) -> Site {
    let site = Site::new();
    fs::create_dir_all(site.private("")).unwrap();
    rusqlite::Connection::open(site.private("state.db")).unwrap().execute_batch(sql).unwrap();
    site
}

#[test]
fn a_database_of_format_1_still_opens() {
    let site = site_with_database(include_str!("format-1.sql"));
    let host = site.host();
    let machine = host.machine();
    assert_eq!((machine.volumes["db"].bytes, machine.volumes["db"].owner), (Bytes::gib(2), 1000));
    assert_eq!(
        (machine.topology.rabbits()[1].health.to_string(), machine.absent.len()),
        ("disabled (fan)".into(), 1)
    );
    assert_eq!(host.failure("fluxjob-7"), Trouble { directive: Some(1), message: "the disk is full".into() });
    assert_eq!(host.workflow("fluxjob-7").unwrap().progress.unwrap().files, 3);
    host.cancel("fluxjob-7");
    assert_eq!(host.machine().volumes.len(), 1);
}

#[test]
fn the_database_that_the_first_release_wrote_opens_whole() {
    let site = site_with_database(include_str!("released.sql"));
    let host = site.host();
    let machine = host.machine();
    let slices = [("rabbit0".into(), 1), ("rabbit1".into(), 1)].into();
    assert_eq!(
        (&machine.volumes["data"].slices, machine.volumes["data"].state),
        (&slices, VolumeState::Active)
    );
    assert_eq!(machine.allocations.len(), 3);
    assert_eq!(machine.topology.rabbits()[1].health.to_string(), "disabled (fan)");
    assert!(host.failure("fluxjob-137824829440").message.contains("/home/blocked"));
    assert_eq!(
        host.blockers("fluxjob-165859557376").nodes.len(),
        1,
        "its node is known, and has no mount here"
    );
    let states = ["165859557376", "176462757888", "184029282304", "191780356096"]
        .map(|job| host.workflow(&format!("fluxjob-{job}")).map(|seen| (seen.state, seen.status)));
    let ready = |state| Some((state, Status::Ready));
    assert_eq!(states, [State::PreRun, State::Proposal, State::Proposal, State::Proposal].map(ready));
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let site = site_with_database("PRAGMA user_version = 99");
    assert!(awaited(&site.host()).contains("state.db has format 99, and this Warren reads up to format 1"));
}
