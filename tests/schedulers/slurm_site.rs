//! Slurm's options and settings that a real site uses.

use std::fs;

use crate::cluster::skip;
use crate::job::Job;
use crate::recovery::{Daemon, restart_slurmctld};
use crate::sandbox::{Sandbox, Setup, is_root};

on!([slurm]: dependents_wait_for_a_copy_out_and_tasks_get_only_their_own_variables);
on!([] + [slurm]: a_pick_follows_the_sites_settings, a_job_that_meets_a_limit_after_its_stage_in_gives_up_its_turn_and_comes_back);

const SCRATCH: &str = "jobdw type=xfs capacity=1GiB name=work";
const USE: &str = "persistentdw name=data";

fn field(sandbox: &Sandbox, job: &Job, name: &str) -> String {
    sandbox.admin(&format!("squeue -t all -hO {name}: -j {}", job.id))
}

fn dependents_wait_for_a_copy_out_and_tasks_get_only_their_own_variables(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    let after = |parent: &Job| sandbox.job("").option("", &format!("--dependency=afterok:{}", parent.id));
    let copied = sandbox.job_with_results("good").submit();
    let reader = after(&copied).script("cat out-good/rabbit0-0/result").submit();
    assert!(field(&sandbox, &reader, "Dependency").contains(&format!("afterburstbuffer:{}", copied.id)));
    sandbox.open("good");
    assert!(reader.ends());
    assert_eq!(reader.output(), "kept\n");

    // Within one second, most likely, in which job_submit's list of jobs does not change.
    let (first, second) =
        (sandbox.job_with_results("bad").command(), after(&sandbox.known_job("$id")).command());
    let ids = sandbox.sh(&format!("id=$({first}); echo $id $({second})"));
    let [failed, early] =
        [0, 1].map(|position| sandbox.known_job(ids.split_whitespace().nth(position).unwrap()));
    sandbox.until_exists("begun-bad");
    fs::write(sandbox.path("out-bad"), "a file, where the copy needs a directory").unwrap();
    sandbox.open("bad");
    failed.reaches("Kept").ends();
    let late = after(&failed).submit();
    assert_eq!([&early, &late].map(|job| field(&sandbox, job, "Reason")), ["JobHeldUser"; 2]);
    assert!(
        field(&sandbox, &early, "admin_comment").contains(&format!("copy-out of job {} failed", failed.id))
    );
    sandbox.sh(&format!("warren copy-out abandon {}; scontrol release {},{}", failed.id, early.id, late.id));
    assert!(early.ends() && late.ends());

    let script = r#"srun --export=HINT /usr/bin/printenv DW_JOB_work
        sbatch -Q --output=plain --wrap='env | grep -c ^DW_ || true'
        sbatch -Q --output=other --bb='#DW jobdw type=xfs capacity=1GiB name=next' --wrap='env | grep -o "^DW_JOB_[a-z]*="'"#;
    assert!(sandbox.job(SCRATCH).script(script).submit().succeeds().output().contains("/local/jobs/"));
    sandbox.drain();
    assert_eq!([sandbox.read("plain"), sandbox.read("other")], ["0\n", "DW_JOB_next=\n"]);

    let copy = format!("; copy_in source=/{} destination=$DW_JOB_work/", "a/".repeat(200));
    assert!(
        sandbox.job(&(SCRATCH.to_owned() + &copy.repeat(20))).refusal().contains("a job has room for 8192")
    );
    sandbox.finish();
}

fn a_pick_follows_the_sites_settings(setup: Setup) {
    if !is_root() {
        return skip("only root can be two users");
    }
    let Some(sandbox) = setup.start() else { return };
    sandbox.admin(
        r#"sed -i '/^NodeName=compute6/s/$/ Gres=nic:2/; /^NodeName=compute7/s/$/ RealMemory=100 Features=big/' "$SLURM_CONF"
           printf '%s\n' GresTypes=nic PrivateData=jobs 'PartitionName=closed Nodes=ALL State=DOWN' \
               PriorityType=priority/multifactor PriorityWeightAge=100000 PriorityMaxAge=10 >>"$SLURM_CONF"
           echo 'NodeName=compute6 Name=nic Count=2 Flags=CountOnly' >"$(dirname "$SLURM_CONF")/gres.conf""#,
    );
    // It replaces the one that is running, which cannot take up a generic resource.
    let slurmd = "PATH=$PATH:/usr/sbin; exec slurmd -D -N compute6 2>slurmd.log";
    let _node = Daemon(sandbox.command(None, slurmd).spawn().unwrap());
    sandbox.until("it has started", || sandbox.read("slurmd.log").contains("slurmd started on"));
    let _controller = restart_slurmctld(&sandbox, None);
    sandbox.admin("scontrol reconfigure");
    sandbox.until("the service has the settings", || {
        sandbox.attempt("scontrol show bbstat").text.contains("PrivateData")
    });
    sandbox.create("data", "xfs", "compute4");
    sandbox.admin(
        "scontrol create reservation Reservation=loose Nodes=compute0 Users=nobody StartTime=now Duration=60 Flags=FLEX",
    );

    let closed = sandbox.job(USE).option("", "--partition=closed").submit();
    for (option, node) in [
        ("--gres=nic:2", "6"),
        ("--mem=50", "7"),
        ("-C 'big*1'", "7"),
        ("--reservation=loose -w compute5", "5"),
    ] {
        assert_eq!(sandbox.job(USE).option("", option).submit().succeeds().nodes(), format!("compute{node}"));
    }

    let holder = sandbox.job(USE).until("gate").submit();
    holder.starts();
    let parked = sandbox.job(USE).submit();
    parked.waits_for("job");
    let stranger = sandbox.try_as(Some(1), "warren volumes --json | jq -c '.[0] | .users + .waiting'");
    assert_eq!(stranger.text, "[]");
    sandbox.open("gate");
    // A second of waiting is worth 166.
    assert!(field(&sandbox, parked.succeeds(), "PriorityLong").parse::<u32>().unwrap() > 166);

    sandbox.admin("scontrol update PartitionName=closed State=UP");
    closed.succeeds();

    // With one CPU free on each node, eight tasks need more nodes than Slurm's estimate of two.
    sandbox.admin("scontrol delete Reservation=loose");
    sandbox.sh("sbatch -N8 --ntasks-per-node=3 --wrap='touch full; sleep 600'");
    sandbox.until_exists("full");
    let tasks = sandbox.sh(&format!("sbatch --parsable -n8 --bb='#DW {SCRATCH}' --wrap=true"));
    assert_eq!(sandbox.known_job(&tasks).succeeds().nodes(), "compute[0-7]");
    sandbox.sh("scancel --me");
    sandbox.admin("warren destroy data");
    sandbox.drain();
    sandbox.assert_nothing_is_left();
}

fn a_job_that_meets_a_limit_after_its_stage_in_gives_up_its_turn_and_comes_back(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    sandbox.create("data", "xfs", "compute4");
    sandbox.admin("scontrol create PartitionName=other Nodes=ALL");
    sandbox.job("").on("compute[4-7]").until("gate").submit().starts();
    let first = sandbox.job(USE).option("", "--partition=other").submit();
    sandbox.until("it is staged in", || field(&sandbox, &first, "BurstBufferState") == "staged-in");
    let second = sandbox.job(USE).submit();
    second.waits_for("behind job");

    sandbox.admin("scontrol update PartitionName=other State=DOWN");
    sandbox.open("gate");
    second.succeeds();
    assert!(field(&sandbox, &first, "Comment").contains("Slurm to allow it (PartitionDown)"));
    sandbox.admin("scontrol update PartitionName=other State=UP");
    first.succeeds();
    sandbox.finish();
}
