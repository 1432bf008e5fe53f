//! Jobs land on the rabbits that hold their volumes.

use crate::job::per_rabbit;
use crate::sandbox::Setup;

on!([] + [slurm, fluxion_on_dws, fluxion]: twenty_users_stay_on_the_first_rabbit);
on!([fluxion] + [slurm_on_dws, sched_simple, slurm]: twenty_users_stay_on_the_second_rabbit);
on!([fluxion, slurm_on_dws] + [sched_simple, slurm, fluxion_on_dws]:
    a_volume_keeps_its_shape_and_lustre_goes_anywhere,
);
on!([slurm] + [fluxion_on_dws, sched_simple, slurm_on_dws]:
    every_kind_of_job_finds_its_volume_in_the_configured_namespace,
);

fn twenty_users_stay_on_the_first_rabbit(setup: Setup) {
    twenty_users(setup, "compute1", [1, 0]);
}

fn twenty_users_stay_on_the_second_rabbit(setup: Setup) {
    twenty_users(setup, "compute6", [0, 1]);
}

fn twenty_users(setup: Setup, home: &str, shape: [usize; 2]) {
    let Some(sandbox) = setup.start() else { return };
    sandbox.create("data", "gfs2", home);
    let count_up = r#"count=$(cat "${DW_PERSISTENT_data:?}/count" 2>/dev/null || echo 0); echo "$count"; echo $((count + 1)) >"$DW_PERSISTENT_data/count""#;
    let script = if sandbox.setup.dws { r#"echo "${DW_PERSISTENT_data:?}""# } else { count_up };
    let users = sandbox.job("persistentdw name=data").script(script).submit_many(20);
    sandbox.drain();
    for (turn, user) in users.iter().enumerate() {
        assert!(user.ends());
        assert_eq!(per_rabbit(&user.nodes()), shape);
        assert!(
            sandbox.setup.dws || user.output() == format!("{turn}\n"),
            "user {turn} read {}",
            user.output()
        );
    }
    sandbox.finish();
}

fn a_volume_keeps_its_shape_and_lustre_goes_anywhere(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    sandbox.create("wide", "xfs", "compute[2-5]");
    let user = || sandbox.job("persistentdw name=wide");
    let refusal = user().nodes(5).refusal();
    assert!(refusal.contains("at most 4") && refusal.contains("2 on rabbit0, 2 on rabbit1"), "{refusal}");

    // With three of the second rabbit's nodes taken, only 3+1 could start now.
    let blocker = sandbox.job("").on("compute[5-7]").until("gate").submit();
    blocker.starts();
    let first = user().nodes(4).submit();
    first.reaches("Queued");
    sandbox.open("gate");
    assert_eq!(per_rabbit(&first.succeeds().nodes()), [2, 2]);

    let avoiding =
        user().nodes(4).option("--requires=-host:compute[0,2,4,7]", "-x compute[0,2,4,7]").submit();
    assert_eq!(avoiding.succeeds().nodes(), "compute[1,3,5-6]");
    let fewer = user().nodes(3).submit();
    assert_eq!(per_rabbit(&fewer.succeeds().nodes()), [2, 1]);
    assert!(fewer.why()["notes"][0].as_str().unwrap().contains("first 3 of the 4 slices"));

    sandbox.create("common", "lustre", "compute0");
    let sharers = ["compute[5-7]", "compute0"]
        .map(|nodes| sandbox.job("persistentdw name=common").on(nodes).until("both").submit());
    sharers.iter().for_each(|sharer| _ = sharer.starts());
    sandbox.open("both");
    sharers.iter().for_each(|sharer| _ = sharer.succeeds());
    sandbox.finish();
}

fn every_kind_of_job_finds_its_volume_in_the_configured_namespace(setup: Setup) {
    let Some(mut sandbox) = setup.start() else { return };
    let name = format!("data-{}", fastrand::u32(..));
    // The decoy is in `default`, on the other rabbit.
    let default = sandbox.dws.as_ref().map(|dws| dws.cluster.in_namespace("default"));
    if let (Some(default), Some(dws)) = (&default, &mut sandbox.dws) {
        default.plant_volume(&name, "xfs", 0, &[("rabbit0", 4)]);
        dws.cluster = default.in_new_namespace();
    } else {
        sandbox.create(&name, "xfs", "compute[0-3]");
        sandbox.setup = sandbox.setup.clone().keys("namespace = 'physics'");
    }
    sandbox.launch();
    sandbox.create(&name, "xfs", "compute[4-7]");

    let dw = format!("#DW persistentdw name={name}");
    let report =
        format!("echo \"${{DW_PERSISTENT_{}:?}} $DW_WORKFLOW_NAMESPACE\" >>seen", name.replace('-', "_"));
    std::fs::write(sandbox.path("task.sh"), &report).unwrap();
    std::fs::write(sandbox.path("bare.sh"), format!("#!/bin/sh\n{dw}\n{report}\n")).unwrap();
    let flux = [
        "flux batch -N1 bare.sh",
        "flux batch -N1 -S dw=\"$dw\" --wrap sh task.sh",
        "flux run -N1 -S dw=\"$dw\" sh task.sh",
        "flux submit -N1 --env=-* -S dw=\"$dw\" /bin/sh task.sh",
        "flux alloc -N1 -S dw=\"$dw\" flux run sh task.sh",
        "flux run -n1 -c3 -S dw=\"$dw\" sh task.sh",
        "flux run -n2 -c3 -S dw=\"$dw\" sh task.sh",
    ];
    let slurm = [
        "sbatch -N1 bare.sh",
        "sbatch --export=NONE bare.sh",
        "sbatch --array=1-3 bare.sh",
        "srun -N1 --bb=\"$dw\" sh task.sh",
        "salloc -N1 --bb=\"$dw\" srun sh task.sh",
        "echo \"$dw\" >bb.conf; salloc -n1 --bbf=bb.conf srun sh task.sh",
    ];
    for submission in sandbox.either(&flux[..], &slurm[..]) {
        sandbox.sh(&format!("dw='{dw}'; {submission}"));
    }
    sandbox.drain();
    let namespace = sandbox.dws.as_ref().map_or("physics", |dws| dws.cluster.namespace());
    assert_eq!(
        sandbox.read("seen").lines().filter(|line| line.ends_with(&format!(" {namespace}"))).count(),
        8,
        "{}",
        sandbox.read("seen")
    );
    let nodes = sandbox.sh(sandbox.either("flux jobs -ano '{nodelist}'", "squeue -t all -ho %N"));
    assert_eq!(per_rabbit(&nodes)[0], 0, "{nodes}");

    // The whole machine is more than any one rabbit's volume, but not more than scratch and lustre allow.
    sandbox.job("jobdw type=xfs capacity=1GiB name=work").nodes(8).submit().succeeds();
    assert!(sandbox.job(&dw[4..]).nodes(8).refusal().contains("4 on rabbit1"));
    if let Some(default) = default {
        default.destroy_volume(&name, 0);
        sandbox.finish();
    }
}
