//! The nodes' own disks, on separate hosts.

use serde_json::{Value, json};

use crate::job::Job;
use crate::sandbox::{Sandbox, Setup, is_root};

on!([slurm_nodes] + [flux_nodes]: jobs_get_the_nodes_disks);
on!([] + [slurm_nodes, flux_nodes]: a_job_waits_for_the_node_that_has_its_data_until_that_is_given_up);
on!([] + [slurm_nodes, flux_nodes]: running_jobs_outlive_their_agents_and_the_runtime);
on!([fluxion] + [slurm, flux_hosts, slurm_hosts]: a_local_volume_has_one_path);

/// `compute3` has no disk.
const POOLS: &str = "[rabbit.pools.small]
kind = 'disk'
nodes = 'compute[0-1]'
path = '/var/small'
capacity = '1GiB'
default = true
[rabbit.pools.large]
kind = 'disk'
nodes = 'compute2'
path = '/var/large'
capacity = '3GiB'";

impl Sandbox {
    fn disk(&self, node: &str) -> Value {
        let disks = self.json("pools");
        disks.as_array().into_iter().flatten().find(|disk| disk["name"] == node).cloned().unwrap_or_default()
    }

    /// As in the README: the script passes the path to a task on each node.
    fn a_path_from_the_script_leads_to_each_nodes_own_slice(&self) {
        let script = format!(
            "#!/bin/sh -e\n#DW jobdw type=xfs capacity=256MiB name=work\n\
             #DW copy_out source=$DW_JOB_work/ destination={}\n\
             {} sh -ec 'echo ${} >\"$0/rank\"' \"${{DW_JOB_work:?}}\"\n",
            self.path("ranks").display(),
            self.either("flux run -N2", "srun"),
            self.either("FLUX_TASK_RANK", "SLURM_PROCID"),
        );
        std::fs::write(self.path("readme.sh"), script).unwrap();
        let submit = self.either("flux batch --output='{{id}}.out'", "sbatch --parsable --output=%j.out");
        let submitted = self.sh(&format!("{submit} -N2 readme.sh"));
        let job = self.known_job(submitted.lines().next().unwrap());
        job.succeeds();
        if is_root() {
            assert_eq!(self.sh("cat ranks/*/rank"), "0\n1");
        } else {
            assert!(job.output().contains("a volume's path differs by node"), "{}", job.output());
        }
    }

    fn read_notes(&self, nodes: u32) -> Job<'_> {
        let read = r#"cat "${DW_PERSISTENT_data:?}/note""#;
        self.job("persistentdw name=data")
            .nodes(nodes)
            .script(&self.either(read.into(), format!("srun {read}")))
            .submit()
    }

    fn make_notes(&self, profile: &str, nodes: &str) {
        let create = format!("create_persistent type=gfs2 capacity=256MiB name=data {profile}");
        self.job(&create).on(nodes).submit().succeeds();
        let write = r#"sh -c 'hostname >"${DW_PERSISTENT_data:?}/note"'"#;
        self.job("persistentdw name=data")
            .on(nodes)
            .script(&self.either(write.into(), format!("srun {write}")))
            .submit()
            .succeeds();
    }
}

fn a_local_volume_has_one_path(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    sandbox.a_path_from_the_script_leads_to_each_nodes_own_slice();
    sandbox.finish();
}

fn jobs_get_the_nodes_disks(setup: Setup) {
    let Some(sandbox) = setup.tables(POOLS).start() else { return };
    let disks = sandbox.json("pools");
    let summary = |disk: &Value| json!([disk["pool"], disk["nodes"], disk["capacity_bytes"], disk["state"]]);
    let expected = [("small", "compute0", 1), ("small", "compute1", 1), ("large", "compute2", 3u64)]
        .map(|(pool, node, gib)| json!([pool, [node], gib << 30, "ready"]));
    assert_eq!(Vec::from_iter(disks.as_array().unwrap().iter().map(summary)), expected);
    assert_eq!(sandbox.json("rabbits"), disks);

    let scratch = |rest: &str| sandbox.job(&format!("jobdw name=work {rest}"));
    for (job, words) in [
        (scratch("type=xfs capacity=2GiB"), "pool small holds at most 1GiB a node"),
        (scratch("type=xfs capacity=1GiB").nodes(3), "compute[2-3]: not in pool small"),
        (scratch("type=xfs capacity=1GiB profile=huge"), "write profile=large or profile=small"),
        (scratch("type=shared capacity=1GiB"), "no pool here serves"),
    ] {
        let refusal = job.refusal();
        assert!(refusal.contains(words), "{refusal}");
    }

    // Jobs that share a node share its disk, and the third must wait for space.
    let sharer = || scratch("type=xfs capacity=1500MiB profile=large").sharing().until("gate").submit();
    let sharers = [sharer(), sharer(), sharer()];
    sandbox.a_path_from_the_script_leads_to_each_nodes_own_slice();
    sharers[..2].iter().for_each(|job| assert_eq!(job.starts().nodes(), "compute2"));
    sharers[2].waits_for("no space");
    assert_eq!(
        sandbox.admin_on("compute0", "find /var/large state/disks -mindepth 1 2>/dev/null || true"),
        ""
    );
    sandbox.open("gate");
    sharers.iter().for_each(|job| _ = job.succeeds());

    sandbox.make_notes("", "compute1");
    assert_eq!(sandbox.read_notes(1).succeeds().output(), "compute1\n");
    sandbox.finish();
}

fn a_job_waits_for_the_node_that_has_its_data_until_that_is_given_up(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    sandbox.make_notes("", "compute[1-2]");
    assert!(sandbox.try_as(None, "warren give-up compute1").text.contains("compute1 is healthy"));
    let crash = || {
        sandbox.power("--crash", "compute1");
        sandbox.until("its disk is unreachable", || sandbox.disk("compute1")["state"] == "unreachable");
    };
    crash();
    let reader = sandbox.read_notes(1);
    reader.waits_for("volume data is on compute1, which is unreachable");
    sandbox.power("--boot", "compute1");
    sandbox.return_to_service("compute1");
    assert!(reader.succeeds().output().ends_with("compute1\n"));

    crash();
    let reader = sandbox.read_notes(1);
    reader.waits_for("compute1");
    assert!(sandbox.refusal("warren give-up compute1").contains("only an administrator"));
    assert!(sandbox.admin("warren give-up compute1").contains("data: loses 1 of its 2 slices"));
    assert!(reader.succeeds().output().ends_with("compute2\n"));
    assert!(reader.why()["notes"].to_string().contains("volume data is damaged"));
    assert_eq!(sandbox.path("state/disks/compute1/images").read_dir().unwrap().count(), 1);
    sandbox.power("--boot", "compute1");
    sandbox.until("its disk is ready", || sandbox.disk("compute1")["state"] == "ready");
    assert_eq!(sandbox.admin_on("compute1", "ls /var/lib/warren-disk/images"), "");
    sandbox.finish();
}

fn running_jobs_outlive_their_agents_and_the_runtime(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    sandbox.sh("head -c 8M /dev/urandom >input");
    let submit = |number| {
        let directives = format!(
            "jobdw type=xfs capacity=256MiB name=work; copy_in source={0}/input destination=$DW_JOB_work/; \
             copy_out source=$DW_JOB_work/ destination={0}/out{number}",
            sandbox.path("").display()
        );
        sandbox.job(&directives).nodes(2).script(r#"sleep 1; cmp input "${DW_JOB_work:?}/input""#).submit()
    };
    let jobs = Vec::from_iter((0..8).map(submit));
    let reload = "flux jobtap load --remove=libwarren.so /usr/lib/warren/libwarren.so";
    let mut random = fastrand::Rng::with_seed(15);
    sandbox.until("the jobs are done", || {
        let kill = |unit| format!("systemctl kill --kill-who=main --signal=KILL {unit}");
        match random.usize(..5) {
            4 => sandbox.try_as(None, &sandbox.either(reload.into(), kill("warren"))),
            node => sandbox.try_on(&format!("compute{node}"), None, &kill("warren-agent")),
        };
        sandbox.json("jobs") == json!([])
    });
    jobs.iter().for_each(|job| _ = job.succeeds());
    assert_eq!(sandbox.sh("for copy in out*/*/input; do cmp input $copy; echo; done | wc -l"), "16");
    sandbox.finish();
}
