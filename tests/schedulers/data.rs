//! Working with data: readers, symbols, `warren volume`, sharing, lifetimes and copies that hold no nodes.

use serde_json::{Value, json};

use crate::hosts::{MANAGEMENT, USERS};
use crate::sandbox::{Sandbox, Setup, is_root};

on!([slurm_nodes] + [flux_nodes, flux_hosts, slurm_hosts]: a_volume_is_filled_shared_and_grown_from_the_login_node);
on!([fluxion] + [slurm, flux_nodes, slurm_nodes]: kept_results_can_be_fetched_or_sent_elsewhere);
on!([fluxion] + [slurm, flux_nodes, slurm_nodes, fluxion_on_dws, slurm_on_dws]: copies_hold_no_nodes);
on!([] + [fluxion, slurm, fluxion_on_dws]: an_expired_volume_is_announced_and_destroyed);
on!([] + [slurm]: an_array_is_summed_up_by_its_worst_task);
on!([] + [slurm, fluxion]: who_waits_for_a_job_hears_that_its_results_are_not_back);
on!([] + [slurm_nodes, flux_nodes]: each_node_gets_its_own_checkpoint_back);
on!([] + [fluxion, slurm]: a_crowd_uses_one_volume);
on!([] + [fluxion_on_dws, slurm_on_dws]: dws_is_sent_none_of_warrens_own_words);

impl Sandbox {
    fn first_entry(&self, arguments: &str) -> Value {
        let listing = self.sh(&format!("warren volume {arguments} --json 2>/dev/null"));
        serde_json::from_str::<Value>(&listing).unwrap()["entries"][0].take()
    }
}

fn a_volume_is_filled_shared_and_grown_from_the_login_node(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    let [owner, other] = USERS;
    sandbox.act_as(owner);
    sandbox.job("create_persistent type=xfs capacity=256MiB name=data").on("compute0").submit().succeeds();
    sandbox.sh("mkdir -p 'my in/sub' && echo secret >'my in/sub/100%' && chmod -R go= 'my in'");
    assert!(sandbox.refusal("warren volume cp /etc/shadow data:").contains("Permission denied"));
    assert_eq!(sandbox.json("volumes")[0]["unfinished_copy"], "cp-1");
    assert_eq!(sandbox.sh("warren volume cp 'my in/' data: 2>/dev/null"), "copied 7B in 1 file");
    assert_eq!(sandbox.first_entry("ls data:sub")["name"], "100%");
    assert_eq!(sandbox.first_entry("du data")["files"], 1);
    assert!(sandbox.refusal("warren volume ls data:none").contains("has no none"));

    let (read, uses) = (r#"cat "${DW_PERSISTENT_data:?}"/sub/*"#, "persistentdw name=data");
    let as_other = |command: &str| sandbox.try_on(MANAGEMENT, Some(other), command);
    for command in ["ls data", "cp data:sub/ stolen", "share data --user user2", "grow data 1GiB"] {
        assert!(!as_other(&format!("warren volume {command}")).ok, "{command}");
    }
    sandbox.sh("warren volume share data --group user2 --read-only");
    assert_eq!(sandbox.json("volumes")[0]["shared_with"], json!([{ "group": other, "read_only": true }]));
    let reader = || {
        let script = format!(
            r#"{read}; ! touch "$DW_PERSISTENT_data/new" 2>/dev/null || exit 1; touch begun-$(id -u); until [ -e gate ]; do sleep 0.2; done"#
        );
        sandbox.job(&format!("{uses} access=ro")).sharing().script(&script).submit()
    };
    let mine = reader();
    sandbox.act_as(other);
    let theirs = reader();
    USERS.iter().for_each(|uid| sandbox.until_exists(&format!("begun-{uid}")));
    assert!(sandbox.job(uses).failure_summary().contains("access=ro"));
    assert_eq!(sandbox.sh("warren volume cp data:sub/ fetched >/dev/null 2>&1; cat fetched/*"), "secret");
    assert!(!as_other("warren destroy data").ok && !as_other("warren volume cp fetched data:").ok);
    sandbox.open("gate");
    assert_eq!(theirs.succeeds().output(), "secret\n");

    sandbox.act_as(owner);
    assert_eq!(mine.succeeds().output(), "secret\n");
    sandbox.sh("warren volume share data --user user2 && warren volume grow data 600MiB");
    sandbox.act_as(other);
    let writer =
        sandbox.job(uses).script(r#"fallocate -l 500MiB "${DW_PERSISTENT_data:?}/sub/big""#).submit();
    let used = writer.succeeds().why()["usage"][0]["used_bytes"].as_u64().unwrap();
    assert_eq!(used >> 20, 500);
    sandbox.act_as(owner);
    sandbox.sh("warren volume unshare data");
    assert!(!as_other("warren volume ls data").ok);
    assert_eq!(sandbox.json("volumes")[0]["used_bytes"], used);
    let owners = sandbox.job(uses).script(r#"stat -c %u "${DW_PERSISTENT_data:?}/sub/big""#).submit();
    assert_eq!(owners.succeeds().output().trim(), owner.to_string());
    sandbox.sh("warren destroy data");
    sandbox.until("it has gone", || sandbox.volumes().is_empty());
    sandbox.finish();
}

fn kept_results_can_be_fetched_or_sent_elsewhere(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    sandbox.sh("touch out-lost lost");
    let job = sandbox.job_with_results("lost").submit();
    job.reaches("Kept");
    assert_eq!(sandbox.first_entry("ls work")["name"], "result");
    sandbox.sh(&format!("warren volume cp --job {} work:result fetched", job.id));
    assert_eq!(sandbox.read("fetched"), "kept\n");
    sandbox.sh(&format!("warren copy-out retry {0} --to elsewhere && warren why --watch {0}", job.id));
    assert_eq!(sandbox.sh("cat elsewhere/*/result"), "kept");
    if is_root() {
        assert!(sandbox.sh(&format!("warren why {}", job.id)).contains("of 1GiB at the end"));
    }
    sandbox.finish();
}

fn copies_hold_no_nodes(setup: Setup) {
    if setup.dws && !crate::cluster::has_a_mover() {
        return;
    }
    let Some(sandbox) = setup.keys("copy_without_nodes = true").start() else { return };
    let has_data = !sandbox.setup.dws;
    let stage = |from: &str, to: &str| {
        let [from, to] = [from, to].map(|name| sandbox.path(name).display().to_string());
        let copies = format!(
            "copy_in source={from}/ destination=$DW_JOB_work; copy_out source=$DW_JOB_work/ destination={to}"
        );
        let script = if has_data { r#"ls -R "${DW_JOB_work:?}""# } else { "true" };
        sandbox
            .job(&format!("jobdw type=xfs capacity=1GiB name=work; {copies}"))
            .on("compute0")
            .script(script)
    };
    sandbox.sh("mkdir in && echo words >in/file");
    let plain = sandbox.job("").on("compute0").until("gate").submit();
    plain.starts();
    let [first, cancelled] = [stage("in", "middle").submit(), stage("in", "never").submit()];
    let second = stage("middle", "end").after(&first).submit();
    for job in [&first, &cancelled] {
        sandbox.until("it is staged", || {
            job.why()["reason"].as_str().is_some_and(|why| why.contains("is copied in"))
        });
        assert_eq!(job.nodes(), "");
    }
    cancelled.cancel();
    if has_data {
        assert!(stage("missing", "never").submit().fails().contains("missing"));
    }
    sandbox.open("gate");
    first.succeeds();
    second.succeeds();
    if has_data {
        assert_eq!(sandbox.sh("cat end/*/*/file"), "words");
        assert!(!sandbox.path("never").exists());
    }
    sandbox.finish();
}

fn who_waits_for_a_job_hears_that_its_results_are_not_back(setup: Setup) {
    let Some(sandbox) = setup.keys("copy_without_nodes = true").start() else { return };
    sandbox.sh("touch out-lost lost");
    let submit = sandbox.job_with_results("lost").option("", "--wait").command();
    let heard =
        sandbox.sh(&sandbox.either(format!("flux job attach $({submit}) 2>&1"), format!("{submit} 2>&1")));
    assert!(heard.contains("warren why --watch"), "{heard}");
    let job = sandbox.known_job(sandbox.json("jobs")[0]["id"].as_str().unwrap());
    sandbox.sh(&format!("warren copy-out abandon {}", job.reaches("Kept").id));
    sandbox.finish();
}

fn each_node_gets_its_own_checkpoint_back(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    let copies = "copy_in source=%d/%u/%n/ destination=$DW_JOB_work missing=ok; copy_out source=$DW_JOB_work/ destination=%d/%u/%n";
    let write = format!(
        r#"sh -c 'echo ${} >>"${{DW_JOB_work:?}}/log"'"#,
        sandbox.either("FLUX_TASK_RANK", "SLURM_PROCID")
    );
    let step = sandbox.job(&format!("jobdw type=xfs capacity=1GiB name=work; {copies}")).nodes(2);
    let step = step.script(&sandbox.either(write.clone(), format!("srun {write}")));
    assert!(
        step.submit().succeeds().why()["notes"]
            .to_string()
            .contains("2 sources of the copy-in did not exist")
    );
    step.submit().succeeds();
    assert_eq!(sandbox.sh("cat user1/0/log user1/1/log"), "0\n0\n1\n1");
    sandbox.finish();
}

fn an_expired_volume_is_announced_and_destroyed(setup: Setup) {
    let command = r#"["sh", "-c", "echo $WARREN_EVENT $WARREN_VOLUME >>{home}/announced"]"#;
    let Some(sandbox) = setup.keys(&format!("policy.grace = 2\npolicy.expiry_command = {command}")).start()
    else {
        return;
    };
    sandbox.job("create_persistent type=xfs capacity=1GiB name=data lifetime=2s").submit().succeeds();
    sandbox.until("it has gone", || {
        sandbox.volumes().is_empty() && sandbox.attempt("grep destroyed announced").ok
    });
    assert_eq!(sandbox.read("announced"), "warning data\nexpired data\ndestroyed data\n");
    sandbox.finish();
}

fn an_array_is_summed_up_by_its_worst_task(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    sandbox.sh("touch in-1 in-3 in-4");
    let array = sandbox
        .job("jobdw type=xfs capacity=1GiB name=work; copy_in source=%d/in-%a destination=$DW_JOB_work/");
    let array = array.script("test $SLURM_ARRAY_TASK_ID != 3").option("", "--array=1-4").submit();
    let counts = || {
        Vec::from_iter(
            array.why()["tasks"].as_array().into_iter().flatten().map(|it| json!([it["state"], it["count"]])),
        )
    };
    sandbox.until("all have ended", || {
        counts() == [json!(["Failed", 1]), json!(["Unsuccessful", 1]), json!(["Done", 2])]
    });
    assert!(array.why()["error"].as_str().unwrap().contains("in-2"));
    sandbox.finish();
}

/// An array of readers, and then a chain of writers.
fn a_crowd_uses_one_volume(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    let count = crate::sandbox::crowd();
    // Slurm would put a task that is not kept to its nodes on the first ones, and it would be requeued.
    sandbox.create("data", "xfs", "compute7");
    let readers = sandbox.job("persistentdw name=data access=ro").sharing();
    let array = readers.option(&format!("--cc=1-{count}"), &format!("--array=1-{count}")).submit();
    let link =
        sandbox.job("persistentdw name=data").sharing().script(r#"echo >>"${DW_PERSISTENT_data:?}/log""#);
    let link =
        link.option("${last:+--dependency=afterok:$last}", "${last:+--dependency=afterok:$last}").command();
    let last = sandbox.sh(&format!("last=; for _ in $(seq {count}); do last=$({link}); done; echo $last"));
    assert!(sandbox.sh("warren jobs").lines().count() < 60);
    sandbox.sh(&format!("warren why --watch {last} 2>/dev/null"));
    assert_eq!(sandbox.first_entry("ls data")["bytes"], count);
    if !sandbox.setup.flux {
        sandbox.sh(&format!("warren why --watch {} 2>/dev/null", array.id));
        assert_eq!(array.why()["tasks"][0]["count"], count);
        // Slurm does not count a requeue after a failed `pre_run` as a restart, so only its log shows one.
        let log = r#""$(dirname "${SLURM_CONF:?}")/slurmctld.log""#;
        let starts = sandbox.admin(&format!("grep -E '(Started|Allocate) JobId={}_' {log}", array.id));
        assert_eq!(starts.lines().count(), count, "{starts}");
    }
    sandbox.finish();
}

fn dws_is_sent_none_of_warrens_own_words(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    let copy = |rest: &str| {
        sandbox.job(&format!("jobdw type=xfs capacity=1GiB name=work; copy_out source=$DW_JOB_work {rest}"))
    };
    for rest in ["destination=/lus/%n", "destination=/lus/out missing=ok", "destination=\"/lus/a b\""] {
        assert!(copy(rest).refusal().contains("dws"), "{rest}");
    }
    assert!(
        copy("destination=/lus/%x").option("--job-name='a;b'", "-J 'a;b'").failure_summary().contains("';'")
    );
    sandbox.job("create_persistent type=xfs capacity=1GiB name=data lifetime=30d").submit().succeeds();
    assert!(sandbox.json("volumes")[0]["expires"].is_string());
    assert!(sandbox.job("persistentdw name=data access=ro").failure_summary().contains("access=ro"));
    if crate::cluster::has_a_mover() {
        sandbox.sh("echo words >note && warren volume cp note data: && warren volume cp data:note back/");
    }
    for command in ["ls data", "grow data 2GiB", "share data --user 0"] {
        assert!(sandbox.refusal(&format!("warren volume {command}")).contains("the dws back end cannot"));
    }
    sandbox.finish();
}
