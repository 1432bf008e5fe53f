//! Order, space and health, while jobs compete and the machine changes under them.

use serde_json::Value;

use crate::job::per_rabbit;
use crate::sandbox::Setup;

on!([] + [fluxion, slurm, fluxion_on_dws]: eight_chains_submitted_at_once_all_complete);
on!([fluxion] + [slurm, fluxion_on_dws, slurm_on_dws]: a_destroy_waits_for_earlier_users_and_turns_later_ones_away);
on!([slurm] + [fluxion, sched_simple]:
    a_pick_follows_drains_and_idle_nodes,
    a_held_user_blocks_nobody_even_from_the_front,
);
on!([fluxion] + [slurm]: jobs_wait_for_space_without_nodes, queued_jobs_avoid_a_rabbit_that_is_disabled);

fn eight_chains_submitted_at_once_all_complete(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    for chain in 0..8 {
        let (kind, nodes) = (["xfs", "gfs2"][chain % 2], 1 + chain as u32 % 3);
        sandbox
            .job(&format!("create_persistent type={kind} capacity=1GiB name=chain{chain}"))
            .nodes(nodes)
            .submit();
        sandbox
            .job(&format!("persistentdw name=chain{chain}"))
            .nodes(nodes)
            .script(&format!("touch ran-{chain}-$DW_WORKFLOW_NAME"))
            .submit_many(5);
        sandbox.job(&format!("destroy_persistent name=chain{chain}")).submit();
    }
    sandbox.drain();
    let jobs = sandbox.json("jobs --all");
    // Slurm may not have disclosed an exit status by the time that Warren is done.
    let endings = ["finished", sandbox.either("finished", "ended (the scheduler has its exit status)")];
    let ended_well =
        |job: &&Value| job["state"] == "Done" && endings.iter().any(|ending| job["reason"] == *ending);
    assert_eq!(jobs.as_array().unwrap().iter().filter(ended_well).count(), 56, "{jobs:#}");
    assert_eq!(sandbox.sh("ls ran-* | wc -l"), "40");
    assert_eq!(sandbox.volumes(), [""; 0]);
    sandbox.assert_nothing_is_left();
}

fn a_destroy_waits_for_earlier_users_and_turns_later_ones_away(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    assert!(
        !sandbox.job("create_persistent type=xfs capacity=1GiB name=data").script("exit 1").submit().ends()
    );
    sandbox.create("data", "gfs2", "compute4");
    assert!(
        sandbox
            .job("create_persistent type=xfs capacity=1GiB name=data")
            .refusal()
            .contains("already exists")
    );
    let (user, destroy) =
        (|| sandbox.job("persistentdw name=data"), || sandbox.job("destroy_persistent name=data"));

    // No ending but success destroys anything.
    assert!(!destroy().script("exit 1").submit().ends());
    let cancelled = destroy().script("trap 'exit 0' TERM; sleep 300 & wait").submit();
    cancelled.starts().cancel();
    assert!(cancelled.reaches("Done").why()["reason"].as_str().unwrap().contains("was not destroyed"));
    sandbox.drain();
    assert_eq!(sandbox.volumes(), ["data"]);

    let running = user().until("gate").submit();
    let dependent = user().after(&running).submit();
    running.starts();
    let queued = destroy().submit();
    queued.waits_for(&format!("job {}, job {}", running.id, dependent.id)).cancel();
    queued.reaches("Done");

    let destroyer = destroy().submit();
    destroyer.waits_for("until its users are done");
    assert!(user().failure_summary().contains(&format!("being destroyed by job {}", destroyer.id)));
    sandbox.open("gate");
    [running, dependent, destroyer].iter().for_each(|job| _ = job.succeeds());
    sandbox.until("the volume is gone", || sandbox.volumes().is_empty());

    // A user falls with its creator, and a destroy does not wait for a user that waits for it.
    let creator = sandbox.job("create_persistent type=xfs capacity=1GiB name=data").held().submit();
    let orphan = user().submit();
    orphan.waits_for("to create volume data");
    creator.cancel();
    assert!(orphan.fails().contains("was not created"));
    sandbox.create("data", "xfs", "compute0");
    let destroyer = destroy().held().submit();
    let between = sandbox.job("").after(&destroyer).submit();
    let too_late = user().after(&between).submit();
    too_late.reaches("Waiting");
    destroyer.hold(false);
    assert!(too_late.fails().contains("destroyed"));
    sandbox.finish();
}

fn a_pick_follows_drains_and_idle_nodes(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    let drain = |nodes: &str| {
        sandbox.either(
            format!("flux resource drain {nodes} test"),
            format!("scontrol update NodeName={nodes} State=DRAIN Reason=test"),
        )
    };
    let undrain = |nodes: &str| {
        sandbox.either(
            format!("flux resource undrain {nodes}"),
            format!("scontrol update NodeName={nodes} State=RESUME"),
        )
    };
    sandbox.create("wide", "xfs", "compute[2-5]");
    let blockers = [("compute[0-1]", "left"), ("compute[2-3]", "right")]
        .map(|(nodes, gate)| sandbox.job("").on(nodes).until(gate).submit());
    blockers.iter().for_each(|blocker| _ = blocker.starts());
    let user = sandbox.job("persistentdw name=wide").nodes(4).submit();
    sandbox.until("it has a pick", || user.why()["nodes"] == "compute[0-1,4-5]");

    sandbox.admin(&drain("compute[4-6]"));
    user.waits_for("compute[4-6]: drained");
    assert!(sandbox.job("").on("compute7").submit().ends(), "it blocks no one");
    sandbox.admin(&undrain("compute6"));
    sandbox.until("it has a new pick", || user.why()["nodes"] == "compute[0-1,6-7]");
    sandbox.open("right");
    assert_eq!(user.succeeds().nodes(), "compute[2-3,6-7]");
    sandbox.open("left");
    sandbox.finish();
}

fn a_held_user_blocks_nobody_even_from_the_front(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    sandbox.create("data", "xfs", "compute0");
    sandbox.job("").on("compute[0-3]").until("gate").submit().starts();
    let [first, second] = ["first", "second"]
        .map(|name| sandbox.job("persistentdw name=data").script(&format!("echo {name} >>order")).submit());
    assert_eq!(
        first.reaches("Queued").why()["reason"],
        "waiting for the scheduler to give it nodes of rabbit0"
    );
    second.waits_for(&format!("behind job {}", first.id));
    first.hold(true);
    second.reaches("Queued");
    sandbox.open("gate");
    second.succeeds();
    first.hold(false);
    first.succeeds();
    assert_eq!(sandbox.read("order"), "second\nfirst\n");
    sandbox.finish();
}

fn jobs_wait_for_space_without_nodes(setup: Setup) {
    let setup = setup
        .options("--capacity=10GiB")
        .keys("policy = { maximums = { gfs2 = 2 }, persistent_per_user = 7 }");
    let Some(sandbox) = setup.start() else { return };
    assert!(
        sandbox.job("jobdw type=gfs2 capacity=3GiB name=work").refusal().contains("policy.maximums.gfs2")
    );
    sandbox.job("create_persistent type=xfs capacity=6GiB name=ballast").on("compute0").submit().succeeds();
    assert!(
        sandbox
            .job("create_persistent type=xfs capacity=2GiB name=more")
            .refusal()
            .contains("persistent_per_user")
    );

    let [first, second] = ["first", "second"]
        .map(|gate| sandbox.job("jobdw type=xfs capacity=6GiB name=work").until(gate).submit());
    assert_eq!(per_rabbit(&first.starts().nodes()), [0, 1]);
    second.waits_for("no space");
    let used: Vec<_> = sandbox
        .json("rabbits")
        .as_array()
        .unwrap()
        .iter()
        .map(|rabbit| rabbit["used_bytes"].as_u64().unwrap() >> 30)
        .collect();
    assert_eq!(used, [6, 6]);
    ["first", "second"].iter().for_each(|gate| sandbox.open(gate));
    assert_eq!(per_rabbit(&second.succeeds().nodes()), [0, 1]);
    sandbox.finish();
}

fn queued_jobs_avoid_a_rabbit_that_is_disabled(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    sandbox.create("data", "xfs", "compute0");
    sandbox.job("").nodes(8).until("gate").submit().starts();
    let scratch = sandbox.job("jobdw type=xfs capacity=1GiB name=work").submit_many(6);
    let user = sandbox.job("persistentdw name=data").submit();
    user.reaches("Queued");
    assert!(
        sandbox
            .admin("warren disable rabbit0 --reason 'new fans' --dry-run")
            .contains("persistent volume data")
    );
    assert_eq!(sandbox.json("rabbits")[0]["state"], "ready");
    sandbox.admin("warren disable rabbit0 --reason 'new fans'");
    user.waits_for("rabbit0, which is disabled (new fans)");
    sandbox.open("gate");
    assert!(scratch.iter().all(|job| job.ends() && per_rabbit(&job.nodes()) == [0, 1]));
    assert!(sandbox.job("").on("compute0").submit().ends(), "other jobs keep its nodes");
    sandbox.admin("warren enable rabbit0");
    user.succeeds();
    sandbox.finish();
}
