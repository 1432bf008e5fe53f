//! Whole jobs that copy in and out, on the stand-in or, unchanged, on HPE's controllers and data mover.

use std::ops::Deref;

use serde_json::json;
use warren::internals::lifecycle::State;

use crate::cluster::{self, Mover, NNF, dws_path};
use crate::job::{Draft, Job};
use crate::sandbox::{Sandbox, Setup};

on!([slurm_on_dws] + [fluxion_on_dws]: a_copy_out_that_fails_in_part_is_kept_and_retried);
on!([] + [fluxion_on_dws, slurm_on_dws]:
    every_slice_is_copied_in_and_out,
    a_silent_copy_is_waited_for_and_a_stalled_one_is_not,
    a_node_that_is_stuck_on_the_first_volume_is_drained_alone,
    a_node_that_holds_up_teardown_closes_no_rabbit,
    a_failed_container_fails_the_job_and_its_results_are_copied_out,
    a_failed_copy_of_the_jobs_own_keeps_the_data,
    lustre_on_a_node_with_no_rabbit_is_copied_out,
);
on!([] + [fluxion_on_dws]:
    a_job_that_loses_a_rabbit_in_setup_copies_its_other_slices,
    a_job_that_loses_a_node_in_prerun_has_every_variable,
);

const XFS: &str = "jobdw type=xfs capacity=10GiB name=work";
const GFS2: &str = "jobdw type=gfs2 capacity=10GiB name=work";
const SECOND: &str = "jobdw type=xfs capacity=10GiB name=second";
/// They have the slices `rabbit0-0`, `rabbit0-1` and `rabbit1-0`.
const NODES: &str = "compute[2-4]";
const SLICES: [&str; 3] = ["rabbit0-0", "rabbit0-1", "rabbit1-0"];

fn start(setup: Setup) -> Option<Sandbox> {
    let sandbox = cluster::has_a_mover().then(|| setup.start())??;
    sandbox.sh("mkdir in; echo vertices >in/mesh");
    Some(sandbox)
}

/// Directive 0 is `volume`, 1 copies `in` to it, 2 copies it to `out`, and `more` follow.
fn copying<'a>(sandbox: &'a Sandbox, volume: &str, more: &str) -> Draft<'a> {
    let home = sandbox.path("").display().to_string();
    let copies = format!(
        "copy_in source={home}in/ destination=$DW_JOB_work/; copy_out source=$DW_JOB_work/ destination={home}out"
    );
    sandbox.job(&format!("{volume}; {copies};{more}"))
}

/// A job whose faults were in place before it had nodes.
struct Faulty<'a> {
    job: Job<'a>,
    workflow: String,
}

impl<'a> Deref for Faulty<'a> {
    type Target = Job<'a>;
    fn deref(&self) -> &Job<'a> {
        &self.job
    }
}

fn submit<'a>(sandbox: &Sandbox, draft: Draft<'a>, prepare: impl FnOnce(&str)) -> Faulty<'a> {
    let job = draft.held().submit();
    sandbox.until("Warren knows the job", || job.why()["workflow"].is_string());
    let workflow = job.why()["workflow"].as_str().unwrap().to_owned();
    prepare(&workflow);
    job.hold(false);
    Faulty { job, workflow }
}

/// The stand-in moves no data, so only HPE's mover can be held to this.
#[track_caller]
fn assert_landed(sandbox: &Sandbox, directories: &[&str]) {
    for directory in directories.iter().filter(|_| sandbox.cluster().is_existing()) {
        assert_eq!(sandbox.read(&format!("out/{directory}/mesh")), "vertices\n", "{directory}");
    }
}

/// Waits until Warren is done with a job, and checks that its copy-out was.
#[track_caller]
fn assert_copied_out(sandbox: &Sandbox, job: &Job, directories: &[&str]) {
    sandbox.drain();
    assert!(job.why()["timings"].to_string().contains("DataOut"), "{}", job.why());
    assert_landed(sandbox, directories);
}

fn drained(sandbox: &Sandbox) -> String {
    sandbox.sh(sandbox.either("flux resource drain -no '{nodelist}'", "sinfo -hR -o %N"))
}

fn every_slice_is_copied_in_and_out(setup: Setup) {
    let Some(sandbox) = start(setup) else { return };
    assert_copied_out(&sandbox, copying(&sandbox, XFS, "").on(NODES).submit().succeeds(), &SLICES);
    let refusal = sandbox.job(&format!("{XFS}; copy_in source=/in/a&b destination=$DW_JOB_work")).refusal();
    assert!(refusal.contains("the character &"), "{refusal}");
    sandbox.finish();
}

fn a_copy_out_that_fails_in_part_is_kept_and_retried(setup: Setup) {
    let Some(sandbox) = start(setup.keys("tc_timeout = 1")) else { return };
    let cluster = sandbox.cluster();
    cluster.grant("nnf.cray.hpe.com", "nnfdatamovements/status", "patch");
    let set_mover = |workflow: &str, mover| cluster.set_mover(workflow, 2, "rabbit0-1", mover);
    let job =
        submit(&sandbox, copying(&sandbox, XFS, "").on(NODES), |workflow| set_mover(workflow, Mover::Fails));
    let error = job.reaches("Kept").why()["error"].to_string();
    assert!(error.contains("no space left") && error.contains("The data is kept"), "{error}");

    set_mover(&job.workflow, Mover::Stalls);
    sandbox.sh(&format!("warren copy-out retry {}", job.id));
    sandbox.until("the slice is being copied", || {
        let why = job.why();
        assert_eq!(why["state"], "DataOut", "{why}");
        why["progress"]["percent"] == 80
    });
    set_mover(&job.workflow, Mover::Works);
    assert_copied_out(&sandbox, &job, &SLICES);
    sandbox.finish();
}

fn a_silent_copy_is_waited_for_and_a_stalled_one_is_not(setup: Setup) {
    let Some(sandbox) = start(setup.keys("copy_timeout = 20")) else { return };
    let set_mover = |workflow: &str, mover| sandbox.cluster().set_mover(workflow, 2, "rabbit1-0", mover);
    let job =
        submit(&sandbox, copying(&sandbox, XFS, "").on(NODES), |workflow| set_mover(workflow, Mover::Silent));
    job.reaches("DataOut");
    sandbox.until("the copy has outlived copy_timeout", || {
        let why = job.why();
        assert_eq!(why["state"], "DataOut", "{why}");
        why["seconds_in_state"].as_f64().unwrap() > 45.0
    });
    set_mover(&job.workflow, Mover::Stalls);
    assert!(job.reaches("Kept").why()["error"].to_string().contains("made no progress"));
    set_mover(&job.workflow, Mover::Works);
    assert_copied_out(&sandbox, &job, &SLICES);
    sandbox.finish();
}

fn a_node_that_is_stuck_on_the_first_volume_is_drained_alone(setup: Setup) {
    let Some(sandbox) = start(setup.alone().keys("postrun_timeout = 15")) else { return };
    let cluster = sandbox.cluster();
    let hang = |workflow: &str| cluster.hang(workflow, State::PostRun, "compute3");
    let job = submit(&sandbox, copying(&sandbox, XFS, SECOND).on(NODES), hang);
    sandbox.until("a node is drained", || !drained(&sandbox).is_empty());
    assert_eq!(drained(&sandbox), "compute3");
    assert_copied_out(&sandbox, &job, &SLICES);
    cluster.mend(&job.workflow);
    sandbox.admin(
        sandbox.either("flux resource undrain compute3", "scontrol update node=compute3 state=resume"),
    );
    sandbox.until("DWS waits for the node again", || {
        let status = cluster.admin().get(&dws_path("default", "systemstatuses/default")).unwrap();
        status["data"]["nodes"]["compute3"] == "Enabled"
    });
    sandbox.finish();
}

fn a_node_that_holds_up_teardown_closes_no_rabbit(setup: Setup) {
    let Some(sandbox) = start(setup.alone().keys("teardown_timeout = 15")) else { return };
    let cluster = sandbox.cluster();
    let job =
        submit(&sandbox, sandbox.job(XFS).on(NODES), |it| cluster.hang(it, State::Teardown, "compute4"));
    sandbox.until("the clean-up is overdue", || job.why()["notes"][0].is_string());
    let note = job.why()["notes"][0].to_string();
    assert!(note.contains("held up by compute4."), "{note}");
    sandbox.until("the node is drained", || drained(&sandbox) == "compute4");
    sandbox.job(XFS).on("compute[3,5]").submit().succeeds();
    cluster.mend(&job.workflow);
    sandbox.finish();
}

fn a_failed_container_fails_the_job_and_its_results_are_copied_out(setup: Setup) {
    let Some(sandbox) = start(setup.keys("tc_timeout = 3")) else { return };
    let job =
        copying(&sandbox, GFS2, "container name=box profile=pods").on("compute2").until("failed").submit();
    sandbox.until("Warren knows the job", || job.why()["workflow"].is_string());
    sandbox.cluster().fail_container(job.why()["workflow"].as_str().unwrap());
    sandbox.open("failed");
    assert_copied_out(&sandbox, &job, &SLICES[..1]);
    let error = job.why()["error"].to_string();
    assert!(error.contains("PostRun failed") && error.contains("#DW container"), "{error}");
    sandbox.finish();
}

fn a_failed_copy_of_the_jobs_own_keeps_the_data(setup: Setup) {
    let Some(sandbox) = start(setup.keys("tc_timeout = 3")) else { return };
    let directives = format!("{GFS2} requires=copy-offload; container name=box profile=no-pods");
    let script =
        r#"echo "$DW_REQUIRES ${DW_WORKFLOW_TOKEN:+token}"; until [ -e failed ]; do sleep 0.2; done"#;
    let job = sandbox.job(&directives).script(script).submit();
    let workflow = job.starts().why()["workflow"].as_str().unwrap().to_owned();
    sandbox.cluster().fail_offloaded_copy(&workflow);
    sandbox.open("failed");
    sandbox.until("the cause is known", || {
        let why = job.why();
        assert!(why["state"] != "Failed", "{why}");
        why["state"] == "Kept" && why["notes"].to_string().contains("quota exceeded")
    });
    assert_eq!(sandbox.cluster().children(NNF, "nnfdatamovements", &workflow).len(), 1);
    assert_eq!(job.output(), "copy-offload token\n");
    sandbox.sh(&format!("warren copy-out abandon {}", job.id));
    sandbox.finish();
}

fn lustre_on_a_node_with_no_rabbit_is_copied_out(setup: Setup) {
    let Some(sandbox) = start(setup.alone().keys("postrun_timeout = 60")) else { return };
    let (admin, path) =
        (sandbox.cluster().admin().clone(), dws_path("default", "systemconfigurations/default"));
    let wired = admin.get(&path).unwrap()["spec"].take();
    let mut rewired = wired.clone();
    let last = rewired["storageNodes"][1]["computesAccess"].as_array_mut().unwrap().pop().unwrap();
    rewired["externalComputeNodes"].as_array_mut().unwrap().push(json!({ "name": last["name"] }));
    admin.patch(&path, &json!({ "spec": rewired })).unwrap();
    sandbox.until("Warren knows", || !sandbox.json("rabbits").to_string().contains("compute7"));

    let job = copying(&sandbox, "jobdw type=lustre capacity=10GiB name=work", "").on("compute[0,7]").submit();
    sandbox.until("the job is at rest", || job.why()["at_rest"] == true);
    let contained = sandbox.job("container name=box profile=no-pods").on("compute7").failure_summary();
    admin.patch(&path, &json!({ "spec": wired })).unwrap();
    assert_copied_out(&sandbox, job.succeeds(), &["."]);
    assert!(contained.contains("wired to no rabbit"), "{contained}");
    sandbox.finish();
}

fn a_job_that_loses_a_rabbit_in_setup_copies_its_other_slices(setup: Setup) {
    let Some(sandbox) = start(setup.keys("setup_timeout = 20\ncopy_timeout = 60")) else { return };
    let cluster = sandbox.cluster();
    let draft = copying(&sandbox, GFS2, "").on(NODES).option("-S dw_failure_tolerance=1", "");
    let job = submit(&sandbox, draft, |workflow| cluster.hang(workflow, State::Setup, "rabbit1"));
    sandbox.until("its copies are over", || job.is_in("Teardown") || job.why()["at_rest"] == true);
    cluster.mend(&job.workflow);
    assert_copied_out(&sandbox, job.succeeds(), &SLICES[..2]);
    sandbox.finish();
}

fn a_job_that_loses_a_node_in_prerun_has_every_variable(setup: Setup) {
    let Some(sandbox) = start(setup.keys("prerun_timeout = 20")) else { return };
    let cluster = sandbox.cluster();
    let draft =
        copying(&sandbox, GFS2, SECOND).on(NODES).script(r#"echo "${DW_JOB_work:?} ${DW_JOB_second:?}""#);
    let draft = draft.option("-S dw_failure_tolerance=1", "");
    let job = submit(&sandbox, draft, |workflow| cluster.hang(workflow, State::PreRun, "compute3"));
    job.starts();
    cluster.mend(&job.workflow);
    assert_copied_out(&sandbox, job.succeeds(), &["rabbit0-0", "rabbit1-0"]);
    sandbox.finish();
}
