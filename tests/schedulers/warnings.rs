//! What a user is told at submission and when something goes wrong, and where.

use std::fs;

use warren::internals::lifecycle::State;

use crate::cluster::{EVERY, Fault};
use crate::sandbox::{Sandbox, Setup};

on!([fluxion] + [slurm]: plan_looks_at_the_script_and_its_paths);
on!([fluxion, slurm]: the_submitter_hears_what_check_warns_of);
on!([] + [slurm]: slurm_refuses_what_it_would_get_wrong, a_dependency_that_cannot_be_met_is_named);
on!([] + [fluxion, slurm, flux_nodes, slurm_nodes]: a_batch_user_finds_a_failed_copy_in_the_output_file);
on!([] + [flux_hosts_on_dws, slurm_hosts_on_dws]: a_node_tells_of_a_failed_copy_on_dws_in_the_output_file);
on!([] + [fluxion, slurm]:
    a_datawarp_script_does_the_same_once_the_advice_is_followed,
    a_job_copies_only_its_own_slices_and_is_told_what_abandoning_does,
    an_interactive_user_sees_why_a_copy_failed,
    why_knows_its_own_job_and_a_time_limit,
);

const WORK: &str = "#DW jobdw type=xfs capacity=300MiB name=work";

#[track_caller]
fn assert_says(text: &str, wanted: &[&str]) {
    wanted.iter().for_each(|words| assert!(text.contains(words), "no {words:?} in:\n{text}"));
}

/// Writes an executable script, in which `{home}` is the working directory.
fn write(sandbox: &Sandbox, name: &str, text: &str) {
    let text = text.replace("{home}/", &sandbox.path("").display().to_string());
    fs::write(sandbox.path(name), format!("#!/bin/sh\n{text}\n")).unwrap();
    sandbox.admin(&format!("chmod 755 {name}"));
}

fn the_submitter_hears_what_check_warns_of(setup: Setup) {
    let Some(sandbox) = setup.options("--rabbits=1 --nodes-per-rabbit=1").start() else { return };
    let copy = "#DW copy_out source=$DW_JOB_work/*.h5 destination=/x/$USER/";
    write(&sandbox, "job.sh", &format!("{WORK}\n{copy}\necho $DW_JOB_STRIPED"));
    let said = sandbox.sh(sandbox.either("flux batch -N1 --urgency=hold job.sh", "sbatch --hold job.sh"));
    assert_says(
        &said,
        &["line 3: `*` in", "line 3: `$` in", "line 4: `$DW_JOB_STRIPED`", "write $DW_JOB_work"],
    );
    assert!(!said.contains("array"), "{said}");

    let copy = format!("{WORK} #DW copy_out source=$DW_JOB_work destination=/x");
    let said = sandbox.sh(&sandbox.either(
        format!("flux submit --urgency=hold --cc=1-3 -S dw='{copy}' true"),
        format!("sbatch --hold --array=1-3 --bb='{copy}' --wrap true"),
    ));
    assert_eq!(said.matches("write destination=/x/%j/").count(), 1, "{said}");

    let commands = ["flux run ./job.sh", "flux submit sh job.sh"];
    for command in sandbox.either(commands, ["srun ./job.sh", "srun sh job.sh"]) {
        assert_eq!(sandbox.sh(command).matches("job.sh are ignored").count(), 1, "{command}");
    }
}

fn plan_looks_at_the_script_and_its_paths(setup: Setup) {
    let Some(sandbox) = setup.options("--rabbits=1 --nodes-per-rabbit=2").start() else { return };
    sandbox.sh("mkdir in; fallocate -l 2MiB in/large; truncate -s 1GiB in/sparse; touch file");
    let script = |capacity, input, output| {
        let header = format!(
            "#SBATCH --nodes=2\n#FLUX: -N2\n#DW jobdw type=xfs capacity={capacity} name=work\n\
             #DW copy_in source={{home}}/{input} destination=$DW_JOB_work\n\
             #DW copy_out source=$DW_JOB_work/ destination={{home}}/{output}"
        );
        write(&sandbox, "job.sh", &header);
        sandbox.sh("warren plan job.sh")
    };
    let sound = script("3MiB", "in", "new/out");
    assert!(sound.starts_with("run: ") && sound.contains("6MiB (3MiB a node)"), "{sound}");
    assert_says(&script("1MiB", "in", "out"), &["volume work holds 1MiB, and its input is at least 2MiB"]);
    assert_says(
        &script("3MiB", "none", "file/out"),
        &["with warnings", "cannot read", "/none", "cannot write in", "/file"],
    );
    assert!(script("3MiB", "none missing=ok", "%u/out").starts_with("run: "));
    assert_says(&sandbox.sh(&format!("warren plan --dw '{WORK}'")), &["this is for 1 node"]);
}

fn a_datawarp_script_does_the_same_once_the_advice_is_followed(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    sandbox.sh("mkdir inputs; echo mesh >inputs/a");
    let header = "#DW jobdw capacity=1GB access_mode=striped type=scratch\n\
                  #DW stage_in type=directory source={home}/inputs destination=$DW_JOB_STRIPED/inputs\n\
                  #DW stage_out type=directory source=$DW_JOB_STRIPED/results destination={home}/results";
    let body = r#"cd "${DW_JOB_STRIPED:?}" && mkdir results && cp inputs/a results/b"#;
    write(&sandbox, "old.sh", &format!("{header}\n{body}"));
    let advice = sandbox.refusal("warren check old.sh");
    let header = Vec::from_iter(advice.lines().filter_map(|line| line.strip_prefix("#DW ")));
    let variable = advice.lines().find_map(|line| Some(line.split_once("help: write $")?.1)).unwrap();
    sandbox.job(&header.join(";")).script(&body.replace("DW_JOB_STRIPED", variable)).submit().succeeds();
    assert_eq!(sandbox.read("results/b"), "mesh\n");
    sandbox.finish();
}

fn a_job_copies_only_its_own_slices_and_is_told_what_abandoning_does(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    sandbox.create("data", "xfs", "compute[0-1]");
    let copying = |name: &str| {
        let out = sandbox.path("out").display().to_string();
        let directives =
            format!("persistentdw name=data; copy_out source=$DW_PERSISTENT_data/{name} destination={out}/");
        sandbox.job(&directives).script(r#"echo sum >"${DW_PERSISTENT_data:?}/summary""#).submit()
    };
    copying("summary").succeeds();
    assert_eq!(sandbox.sh("cat out/*/*"), "sum");

    let job = copying("absent");
    job.reaches("Kept");
    let said = sandbox.refusal(&format!("warren why --watch {}", job.id));
    assert_says(&said, &["everything else was copied", "frees the persistent volume, which keeps the data"]);
    let said = said + &sandbox.sh(&format!("warren copy-out abandon {}", job.id));
    let said = said + &sandbox.refusal(&format!("warren why --watch {}", job.id));
    assert!(!said.contains("delete"), "{said}");
    sandbox.finish();
}

fn why_knows_its_own_job_and_a_time_limit(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    let inside = sandbox.either(
        format!("flux alloc -N1 -S dw='{WORK}' flux run warren why"),
        format!("salloc --bb='{WORK}' warren why"),
    );
    assert_says(&sandbox.sh(&inside), &["Running", WORK]);
    if sandbox.setup.flux {
        let job = sandbox.job(&WORK[4..]).option("-t1s", "").until("never").submit();
        assert_eq!(job.reaches("Done").why()["reason"], "reached its time limit");
    }
    sandbox.finish();
}

fn an_interactive_user_sees_why_a_copy_failed(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    let out = sandbox.path("out").display().to_string();
    for command in sandbox.either(["flux run -S dw", "flux alloc -N1 -S dw"], ["srun --bb", "salloc --bb"]) {
        let run = |copy: &str| sandbox.attempt(&format!("{command}='{WORK} #DW {copy}' true")).text;
        assert_says(&run("copy_in source=/no/such destination=$DW_JOB_work"), &["cannot open /no/such"]);
        let said = run(&format!("copy_out source=$DW_JOB_work/none destination={out}"));
        assert_says(&said, &["/none", "everything else was copied", "deleted after 7d", "copy-out retry"]);
        sandbox.sh("rm -rf out");
        assert!(!run(&format!("copy_out source=$DW_JOB_work destination={out}")).contains("failed"));
        assert!(sandbox.path("out").exists());
    }
    if !sandbox.setup.flux {
        let comments = sandbox.sh("squeue -t COMPLETED -ho %k");
        assert!(!comments.contains("warren"), "{comments}");
    }
}

fn slurm_refuses_what_it_would_get_wrong(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    let create = "sbatch -N0 --bb='#DW create_persistent type=xfs capacity=1GiB name=data' --wrap true";
    assert_says(&sandbox.refusal(create), &["write -N1"]);
    assert_says(&sandbox.job("persistentdw name=data").refusal(), &["no persistent volume data"]);
    let step = format!("srun --bb='{WORK}' touch ran");
    assert_says(&sandbox.refusal(&format!("salloc -N2 {step}")), &["ignores --bb", "has no storage"]);
    assert!(!sandbox.path("ran").exists());
    assert_says(
        &sandbox.sh(&format!("salloc --bb='{WORK}' {step}")),
        &["ignores --bb", "has only the storage"],
    );
    assert!(!sandbox.sh("salloc srun -n 1 echo --bb=x").contains("warren"));
    sandbox.finish();
}

fn a_dependency_that_cannot_be_met_is_named(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    sandbox.create("data", "xfs", "compute0");
    let parent = sandbox.job("").script("false").submit();
    let child =
        sandbox.job("persistentdw name=data").option("", &format!("-d afterok:{}", parent.id)).submit();
    child.waits_for("can never be met");
    let destroy = sandbox.job("destroy_persistent name=data").submit();
    destroy.waits_for(&format!("job {} (whose dependency can never be met; cancel it)", child.id));
    child.cancel();
    destroy.succeeds();
    sandbox.finish();
}

fn a_batch_user_finds_a_failed_copy_in_the_output_file(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    let job = |copy| sandbox.job(&format!("{}; {copy}", &WORK[4..])).script("echo ran");
    let (inward, outward) = (
        "copy_in source=/no/such destination=$DW_JOB_work",
        "copy_out source=$DW_JOB_work/none destination=/x",
    );
    let (early, late) = (job(inward).submit(), job(outward).submit());
    assert_says(
        &early.reaches("Failed").output(),
        &["did not run: cannot open /no/such", &format!("warren why {}", early.id)],
    );
    assert_says(&late.reaches("Kept").output(), &["ran\nwarren: job", "the data is kept", "/none"]);
    sandbox.sh(&format!("warren copy-out abandon {}", late.id));
    if !sandbox.setup.flux {
        let named = job(inward).on("compute1").option("", "--error=%N.err").submit();
        named.reaches("Failed");
        assert_says(&sandbox.read("compute1.err"), &["did not run"]);
        let array =
            sandbox.sh(&format!("sbatch --parsable --array=1,3 --bb='{WORK} #DW {inward}' --wrap true"));
        for task in [1, 3].map(|index| format!("{array}_{index}")) {
            sandbox.known_job(&task).reaches("Failed");
            assert_says(&sandbox.read(&format!("slurm-{task}.out")), &[&format!("warren why {task}")]);
        }
    }
    sandbox.finish();
}

fn a_node_tells_of_a_failed_copy_on_dws_in_the_output_file(setup: Setup) {
    let Some(sandbox) = setup.keys("tc_timeout = 1").start() else { return };
    let copies = "copy_in source=/lus/global/in destination=$DW_JOB_work/; copy_out source=$DW_JOB_work/ destination=/lus/global/out";
    for (state, rest) in [(State::DataIn, "Failed"), (State::DataOut, "Kept")] {
        sandbox.cluster().inject(EVERY, state, Fault::Error("no such file".into()));
        let job = sandbox.job(&format!("{}; {copies}", &WORK[4..])).nodes(2).script("echo ran").submit();
        job.reaches(rest);
        sandbox.until("its output tells of it", || job.output().contains("says what to do"));
        assert_says(
            &job.output(),
            &[&format!("{state} failed: no such file"), &format!("warren why {}", job.id)],
        );
        assert_eq!(job.output().starts_with("ran\n"), state == State::DataOut);
        assert_eq!(sandbox.sh(&format!("stat -c %U {}.out; grep -c warren: {0}.out", job.id)), "user1\n1");
        sandbox.attempt(&format!("warren copy-out abandon {}", job.id));
        sandbox.cluster().heal();
    }
    assert_eq!(sandbox.unavailable(), "");
    sandbox.finish();
}
