//! What a Flux job may count on: its constraints, its time, its variables and the results that it depends on.

use std::fs::{self, File};
use std::time::Duration;

use serde_json::{Value, json};

use crate::job::{Job, quoted};
use crate::sandbox::{Sandbox, Setup};

on!([] + [fluxion, sched_simple]: jobs_get_what_they_ask_for);

const SCRATCH: &str = "jobdw type=xfs capacity=1GiB name=work";
pub const RELOAD: &str = r#"flux jobtap load --remove=libwarren.so "$WARREN_LIBRARY""#;

/// One sandbox serves them all, since each takes a while to start.
fn jobs_get_what_they_ask_for(setup: Setup) {
    let setup =
        setup.options("--rabbits=1 --nodes-per-rabbit=2").tables("[exec]\nmax-start-delay-percent = 0.1");
    let Some(sandbox) = setup.start() else { return };
    constraints_hold_up_to_the_limit_and_are_refused_past_it(&sandbox);
    a_running_job_keeps_its_storage_whatever_is_in_its_eventlog(&sandbox);
    set_up_takes_nothing_from_the_time_limit(&sandbox);
    afterok_waits_for_a_failed_copy_out_to_be_retried_or_abandoned(&sandbox);
    afterok_waits_for_a_copy_out_that_no_epilog_covers(&sandbox);
    every_task_has_its_own_jobs_variables_and_no_others(&sandbox);
    sandbox.finish();
}

impl Job<'_> {
    pub fn events(&self, name: &str) -> Vec<Value> {
        let eventlog = self.sandbox.sh(&format!("flux job eventlog --format=json {}", self.id));
        let events = eventlog.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        events.filter(|event| event["name"] == name).collect()
    }

    pub fn listed(&self, field: &str) -> String {
        self.sandbox.sh(&format!("flux jobs -no '{{{field}}}' {}", self.id))
    }
}

fn constraints_hold_up_to_the_limit_and_are_refused_past_it(sandbox: &Sandbox) {
    let nested = |levels: usize| {
        let inner = format!(
            r#"{}{{"hostlist":["compute1"]}}{}"#,
            r#"{"and":["#.repeat(levels - 1),
            "]}".repeat(levels - 1)
        );
        sandbox.job(SCRATCH).option(&format!("-S constraints={}", quoted(&inner)), "")
    };
    let deepest = nested(32).until("deep").submit();
    deepest.starts();
    sandbox.admin(RELOAD);
    sandbox.open("deep");
    assert_eq!(deepest.succeeds().nodes(), "compute1");
    for levels in [33, 62, 64, 100] {
        let refusal = nested(levels).refusal();
        assert!(refusal.contains("more than 32 levels"), "{levels}: {refusal}");
    }
    let deep = format!("{}{}", "[".repeat(200), "]".repeat(200));
    assert!(sandbox.refusal(&format!("flux submit -S dw='{deep}' true")).contains("dw attribute"));
}

fn a_running_job_keeps_its_storage_whatever_is_in_its_eventlog(sandbox: &Sandbox) {
    let script = r#"echo kept >"${DW_JOB_work:?}/word"; touch wrote; until [ -e memo ]; do sleep 0.2; done; cat "$DW_JOB_work/word""#;
    let job = sandbox.job(SCRATCH).script(script).held().submit();
    sandbox.sh(&format!("flux job memo {} deep='{}{}'", job.id, "[".repeat(200), "]".repeat(200)));
    job.hold(false);
    sandbox.until("it has written", || sandbox.path("wrote").exists());
    sandbox.admin(RELOAD);
    sandbox.until("it is known again", || {
        sandbox.sh("flux jobtap query libwarren.so | jq .jobs_without_ruling") == "0"
    });
    assert_eq!(job.why()["state"], "Running");
    sandbox.open("memo");
    assert_eq!(job.succeeds().output(), "kept\n");
}

fn set_up_takes_nothing_from_the_time_limit(sandbox: &Sandbox) {
    sandbox.create("slow", "xfs", "compute0");
    let images = fs::read_dir(sandbox.path("state/local/private/images")).unwrap().next().unwrap().unwrap();
    let lock = File::open(images.path()).unwrap();
    lock.lock().unwrap();
    let job = sandbox.job("persistentdw name=slow").option("-t 600s", "").until("timed").submit();
    job.reaches("PreRun");
    // The delay that is to be made good.
    std::thread::sleep(Duration::from_millis(1500));
    drop(lock);
    job.starts();

    let launched = job.events("prolog-finish")[0]["timestamp"].as_f64().unwrap();
    let is_exact =
        |expiration: String| (599.9..601.0).contains(&(expiration.parse::<f64>().unwrap() - launched));
    assert!(is_exact(sandbox.sh(&format!("flux job info {} R | jq .execution.expiration", job.id))));
    sandbox.admin(RELOAD);
    job.reaches("Running");
    assert!(is_exact(sandbox.sh("flux module stats job-exec | jq '.jobs[].expiration'")));
    sandbox.open("timed");
    assert_eq!((job.succeeds().events("resource-update").len(), job.events("exception").len()), (1, 0));
}

fn writer<'a>(sandbox: &'a Sandbox, destination: &str) -> Job<'a> {
    let copy = format!(
        "{SCRATCH}; copy_out source=$DW_JOB_work/ destination={}/",
        sandbox.path(destination).display()
    );
    let script = format!(
        r#"echo saved >"${{DW_JOB_work:?}}/result"; until [ -e {destination}.go ]; do sleep 0.2; done"#
    );
    sandbox.job(&copy).script(&script).submit()
}

fn reader<'a>(sandbox: &'a Sandbox, directives: &str, writer: &Job, destination: &str) -> Job<'a> {
    let after = format!("--dependency=afterok:{}", writer.id);
    sandbox.job(directives).option(&after, "").script(&format!("cat {destination}/*/result")).submit()
}

#[track_caller]
fn waits_only_for_the_copy_out(job: &Job) {
    job.sandbox
        .until("Flux's own dependency is met", || !job.listed("dependencies").contains("after-success"));
    assert!(job.listed("dependencies").contains("dws-copy-out="), "{}", job.listed("state"));
}

fn afterok_waits_for_a_failed_copy_out_to_be_retried_or_abandoned(sandbox: &Sandbox) {
    // No directory can be made where a file is.
    ["retried", "abandoned"].into_iter().for_each(|destination| sandbox.open(destination));
    let [retried, abandoned] = ["retried", "abandoned"].map(|destination| writer(sandbox, destination));
    let early = ["", SCRATCH].map(|directives| reader(sandbox, directives, &retried, "retried"));
    let never = reader(sandbox, "", &abandoned, "abandoned");
    let whatever = sandbox.job("").after(&abandoned).submit();
    ["retried.go", "abandoned.go"].into_iter().for_each(|gate| sandbox.open(gate));
    assert!(!retried.ends() && !abandoned.ends() && whatever.ends());
    sandbox.admin(RELOAD);
    let late = reader(sandbox, "", &retried, "retried");
    early.iter().chain([&never, &late]).for_each(waits_only_for_the_copy_out);

    sandbox.sh(&format!(
        "rm retried; warren copy-out retry {}; warren copy-out abandon {}",
        retried.id, abandoned.id
    ));
    assert!(early.iter().chain([&late]).all(|job| job.ends() && job.output() == "saved\n"));
    abandoned.reaches("Failed");
    sandbox.admin(RELOAD);
    for job in [never, reader(sandbox, "", &abandoned, "abandoned")] {
        assert!(!job.ends() && job.events("alloc").is_empty());
        assert!(
            job.listed("exception.note").contains("were not copied out"),
            "{}",
            job.listed("exception.note")
        );
    }
    assert!(reader(sandbox, "", &retried, "retried").ends());
}

fn afterok_waits_for_a_copy_out_that_no_epilog_covers(sandbox: &Sandbox) {
    let parent = writer(sandbox, "unwatched");
    let child = reader(sandbox, "", &parent, "unwatched");
    parent.starts();
    sandbox.admin("flux jobtap remove libwarren.so");
    sandbox.open("unwatched.go");
    assert!(parent.ends());
    waits_only_for_the_copy_out(&child);
    sandbox.admin(r#"flux jobtap load "$WARREN_LIBRARY""#);
    assert!(child.ends() && child.output() == "saved\n");
}

fn every_task_has_its_own_jobs_variables_and_no_others(sandbox: &Sandbox) {
    let script = r#"#!/bin/sh -e
#DW jobdw type=xfs capacity=1GiB name=work
flux run -N2 --env=-* /usr/bin/printenv DW_JOB_work DW_WORKFLOW_NAME >bare
flux --parent submit --urgency=hold --output=plain.env env >later
flux --parent submit --urgency=hold --output=other.env -S dw='jobdw type=gfs2 capacity=1GiB name=other' env >>later
"#;
    fs::write(sandbox.path("outer.sh"), script).unwrap();
    // As at a site, the inner instance's shells load Warren whatever a job's environment is.
    let initrc = "--broker-opts=-Sconf.shell_initrc=$(flux getattr conf.shell_initrc)";
    let outer = sandbox
        .known_job(&sandbox.sh(&format!("flux batch -N2 {initrc} --output='{{{{id}}}}.out' outer.sh")));
    outer.succeeds();
    let bare = sandbox.read("bare");
    let ending = |end: &str| bare.lines().filter(|line| line.ends_with(end)).count();
    let workflow = outer.why()["workflow"].as_str().unwrap().to_owned();
    let paths = match crate::sandbox::is_root() {
        true => ending(&format!("/first/{workflow}/0")),
        false => ending("/compute0").min(1) + ending("/compute1").min(1),
    };
    assert_eq!([paths, ending(&workflow)], [2, 2], "{bare}");

    for job in sandbox.read("later").lines().map(|id| sandbox.known_job(id)) {
        job.hold(false);
        assert!(job.ends());
    }
    let names = |file| {
        let environment = sandbox.read(file);
        let mut names: Vec<_> =
            environment.lines().filter_map(|line| line.strip_prefix("DW_")?.split('=').next()).collect();
        names.sort_unstable();
        json!(names)
    };
    assert_eq!(names("plain.env"), json!([]));
    assert_eq!(
        names("other.env"),
        json!(["JOBS", "JOB_GFS2", "JOB_other", "WORKFLOW_NAME", "WORKFLOW_NAMESPACE"])
    );
}
