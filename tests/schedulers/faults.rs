//! What users see when DWS misbehaves.

use warren::internals::lifecycle::State;

use crate::cluster::{EVERY, Fault};
use crate::job::per_rabbit;
use crate::sandbox::{Sandbox, Setup};

on!([fluxion_on_dws] + [slurm_on_dws]: faults_are_ridden_out_or_reported);

const SCRATCH: &str = "jobdw type=xfs capacity=10GiB name=work";

/// One cluster serves them all, since each takes a while to start.
fn faults_are_ridden_out_or_reported(setup: Setup) {
    let Some(sandbox) =
        setup.with_faults().keys("tc_timeout = 5\npostrun_timeout = 8\nprerun_timeout = 8").start()
    else {
        return;
    };
    the_token_reaches_every_task_and_is_stored_nowhere(&sandbox);
    a_lasting_error_fails_the_job_and_names_its_directive(&sandbox);
    a_workflow_deleted_by_hand_releases_its_job(&sandbox);
    cancel_works_in_every_state(&sandbox);
    jobs_avoid_an_offline_rabbit_and_an_unlinked_node(&sandbox);
    jobs_wait_out_the_api_server_and_others_run(&sandbox);
    if sandbox.setup.flux {
        a_tolerant_job_starts_without_a_node_that_cannot_mount(&sandbox);
    }
    one_node_that_will_not_unmount_is_drained_alone(&sandbox);
    sandbox.finish();
}

fn the_token_reaches_every_task_and_is_stored_nowhere(sandbox: &Sandbox) {
    let directives = "jobdw type=gfs2 capacity=10GiB name=work requires=copy-offload; container name=side profile=any DW_JOB_local_storage=work";
    let check = r#"sh -c '[ "$DW_WORKFLOW_TOKEN" = "token-of-$DW_WORKFLOW_NAME" ] && echo same'"#;
    let job =
        sandbox.job(directives).nodes(2).script(&format!("{} {check}", sandbox.either("", "srun"))).submit();
    assert_eq!(job.succeeds().output(), "same\nsame\n");
    let workflow = job.why()["workflow"].as_str().unwrap().to_owned();
    let search =
        format!("grep -rlaF -D skip token-of-{workflow} state \"$(dirname \"$WARREN_CONFIG\")\" || true");
    assert_eq!(sandbox.admin(&search), "");
}

fn a_lasting_error_fails_the_job_and_names_its_directive(sandbox: &Sandbox) {
    sandbox.cluster().inject(EVERY, State::Setup, Fault::Error("the drives are on fire".into()));
    let error = sandbox.job(SCRATCH).submit().fails();
    assert!(error.contains("the drives are on fire") && error.contains(SCRATCH), "{error}");
    sandbox.cluster().heal();
}

fn a_workflow_deleted_by_hand_releases_its_job(sandbox: &Sandbox) {
    let job = sandbox.job(SCRATCH).until("never").submit();
    sandbox.cluster().delete_workflow(job.starts().why()["workflow"].as_str().unwrap());
    assert!(job.fails().contains("was deleted"));
}

fn cancel_works_in_every_state(sandbox: &Sandbox) {
    let copies = format!(
        "{SCRATCH}; copy_in source=/lus/global/in destination=$DW_JOB_work/; copy_out source=$DW_JOB_work/ destination=/lus/global/out"
    );
    for state in State::ALL {
        sandbox.cluster().inject(EVERY, state, Fault::Hang);
        let job = sandbox.job(&copies).submit();
        job.reaches(&state.to_string()).cancel();
        sandbox.cluster().heal();
        sandbox.drain();
        assert!(
            state < State::PostRun || job.why()["timings"].to_string().contains("DataOut"),
            "a cancel in {state} lost the copy-out"
        );
        sandbox.assert_nothing_is_left();
    }
}

fn jobs_avoid_an_offline_rabbit_and_an_unlinked_node(sandbox: &Sandbox) {
    sandbox.cluster().set_health("rabbit0", "Offline");
    sandbox.cluster().set_link("compute5", false);
    sandbox.until("Warren knows", || sandbox.json("rabbits")[1]["unlinked"][0] == "compute5");
    let too_large = sandbox.job(SCRATCH).nodes(5).submit();
    too_large.waits_for("rabbit0 is offline");
    assert_eq!(sandbox.job(SCRATCH).nodes(3).submit().succeeds().nodes(), "compute[4,6-7]");
    sandbox.cluster().set_health("rabbit0", "Ready");
    assert!(per_rabbit(&too_large.succeeds().nodes())[0] >= 2);
    sandbox.cluster().set_link("compute5", true);
}

fn jobs_wait_out_the_api_server_and_others_run(sandbox: &Sandbox) {
    sandbox.cluster().stop_api();
    let job = sandbox.job(SCRATCH).submit();
    job.waits_for("the Kubernetes API");
    assert!(sandbox.job("").submit().ends());
    sandbox.cluster().restart_api();
    job.succeeds();
}

fn a_tolerant_job_starts_without_a_node_that_cannot_mount(sandbox: &Sandbox) {
    sandbox.cluster().inject(EVERY, State::PreRun, Fault::Node("compute1".into()));
    let job = sandbox.job(SCRATCH).on("compute[0-2]").option("-S dw_failure_tolerance=1", "").submit();
    let eventlog = sandbox.sh(&format!("flux job eventlog {}", job.succeeds().id));
    assert!(eventlog.contains(r#"type="dws-node-failure" severity=1 note="compute1""#), "{eventlog}");
    sandbox.cluster().heal();
}

fn one_node_that_will_not_unmount_is_drained_alone(sandbox: &Sandbox) {
    sandbox.cluster().inject(EVERY, State::PostRun, Fault::Node("compute6".into()));
    let job = sandbox.job(SCRATCH).nodes(8).submit();
    assert!(job.reaches("Failed").why()["error"].as_str().unwrap().contains("held up by compute6"));
    let drained =
        sandbox.sh(sandbox.either("flux resource drain -no '{nodelist} {reason}'", "sinfo -hR -o '%N %E'"));
    assert_eq!(drained, "compute6 failed to unmount rabbit");
}
