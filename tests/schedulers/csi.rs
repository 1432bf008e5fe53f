//! CSI pools on separate hosts, with real drivers. `support/csi` says how to name those.
//!
//! Each node is given a link to this process's network namespace, where Ceph must listen on a local address.

use std::path::Path;
use std::process::Command;

use crate::hosts::{MANAGEMENT, USERS};
use crate::job::Job;
use crate::real_csi::{Access, Real};
use crate::sandbox::{Sandbox, Setup};

on!([flux_nodes, slurm_nodes]:
    ten_jobs_start_on_one_node_with_one_cephfs_volume,
    cephfs_jobs_outlive_their_agents_drivers_and_runtime,
    jobs_follow_the_host_path_drivers_topology,
    a_cephfs_volume_is_filled_from_the_login_node_and_mounted_read_only,
);

const NODES: [&str; 2] = ["compute0", "compute1"];
const USE: &str = "persistentdw name=data";
const SOCKET: &str = "/run/csi.sock";
const SECRETS: &str = "/etc/csi.json";

struct Site {
    sandbox: Sandbox,
    access: Access,
    driver: Real,
}

impl Site {
    /// The agents are running, and the drivers are not there yet.
    fn without_drivers(setup: Setup, driver: Real) -> Option<Self> {
        let access = driver.access()?;
        let pool = access.table(Path::new(SOCKET), Path::new(SECRETS)) + "release_after = '5s'";
        let setup = setup.options("--hosts --rabbits=1 --nodes-per-rabbit=2 --cores=10").tables(&pool);
        Some(Self { sandbox: setup.start()?, access, driver })
    }

    fn start(setup: Setup, driver: Real) -> Option<Self> {
        Self::without_drivers(setup, driver).inspect(Self::install_drivers)
    }

    /// As docs/csi.md says.
    fn install_drivers(&self) {
        let sandbox = &self.sandbox;
        self.access.write_secrets(&sandbox.path("csi.json"));
        for (number, node) in NODES.into_iter().enumerate() {
            if self.driver == Real::CephFs {
                self.link(node, number);
            }
            let command = self.driver.command(node, Path::new(SOCKET), Path::new("/var/lib/csi")).join(" ");
            let unit = format!(
                "[Unit]\nStartLimitIntervalSec=0\n[Service]\nExecStart={command}\nKillMode=process\nRestart=always\n\
                 [Install]\nWantedBy=multi-user.target"
            );
            sandbox.admin_on(node, &format!(
                "install -m 600 csi.json {SECRETS}; echo '{unit}' >/etc/systemd/system/csi.service; systemctl enable --now csi"
            ));
        }
        sandbox.until("the drivers answer", || sandbox.try_as(None, "warren doctor").ok);
    }

    fn link(&self, node: &str, number: usize) {
        let host =
            std::fs::read_to_string(format!("{}/{node}/host", self.sandbox.variable("WARREN_SANDBOX")))
                .unwrap();
        let (ours, theirs) = (format!("10.198.{number}.1"), format!("10.198.{number}.2"));
        // The last sandbox's link goes some time after the sandbox does.
        let script = format!(
            "ip link delete to-{node} 2>/dev/null || true; ip link add to-{node} up type veth peer name ceph netns {}; ip address add {ours}/24 dev to-{node}",
            host.trim()
        );
        assert!(Command::new("sh").args(["-ec", &script]).status().unwrap().success());
        self.sandbox.admin_on(
            node,
            &format!(
                "ip address add {theirs}/24 dev ceph; ip link set ceph up; ip route add default via {ours}"
            ),
        );
    }

    fn driver_log(&self, node: &str) -> String {
        std::fs::read_to_string(format!("{}/{node}/log/csi.log", self.sandbox.variable("WARREN_SANDBOX")))
            .unwrap()
    }

    fn calls(&self, node: &str, call: &str) -> usize {
        self.driver_log(node).matches(&format!("GRPC call: /csi.v1.Node/Node{call}Volume")).count()
    }

    fn signal(&self, host: &str, signal: &str, unit: &str) {
        self.sandbox.admin_on(host, &format!("systemctl kill --kill-who=main --signal={signal} {unit}"));
    }

    fn finish(self) {
        let Self { sandbox, access, driver } = self;
        sandbox.drain();
        sandbox.volumes().iter().for_each(|name| drop(sandbox.admin(&format!("warren destroy {name}"))));
        sandbox.until("the pool is empty", || {
            sandbox
                .json("pools")
                .as_array()
                .is_some_and(|pools| pools.iter().all(|pool| pool["used_bytes"] == 0))
        });
        sandbox.until("all is well", || sandbox.try_as(None, "warren doctor").ok);
        for node in NODES {
            let left = "find /var/lib/warren-agent/shared /var/lib/csi -mindepth 1 ! -name state.json 2>/dev/null; grep ceph-fuse /proc/self/mounts";
            assert_eq!(sandbox.try_on(node, None, &format!("set +e; {left}")).text, "");
        }
        if driver == Real::CephFs {
            assert_eq!(access.subvolumes(), 0);
            let search = format!(
                "grep -rlF -e '{}' state $WARREN_SANDBOX/*/log *.out || test $? = 1",
                access.secrets["adminKey"]
            );
            assert_eq!(sandbox.admin(&search), "");
        }
        sandbox.finish();
    }
}

fn ten_jobs_start_on_one_node_with_one_cephfs_volume(setup: Setup) {
    let Some(site) = Site::start(setup, Real::CephFs) else { return };
    let sandbox = &site.sandbox;
    sandbox.create("data", "shared", "compute1");
    let user = |script: &str| sandbox.job(USE).on("compute0").sharing().script(script);
    let meet =
        r#"cd "${DW_PERSISTENT_data:?}"; touch job-$$; until [ "$(ls | wc -l)" = 10 ]; do sleep 0.2; done"#;
    // However slow the scheduler is, the agent then gets all ten mounts in the same instant.
    site.signal("compute0", "STOP", "warren-agent");
    let jobs = user(meet).submit_many(10);
    jobs.iter().for_each(|job| _ = job.reaches("PreRun"));
    site.signal("compute0", "CONT", "warren-agent");
    jobs.iter().for_each(|job| _ = job.succeeds());
    assert_eq!(
        ["Stage", "Publish", "Unpublish", "Unstage"].map(|call| site.calls("compute0", call)),
        [1, 10, 10, 1]
    );

    let stay = |gate: &str| {
        user(&format!(
            r#"until [ -e {gate} ]; do sleep 0.2; done; test "$(ls "${{DW_PERSISTENT_data:?}}" | wc -l)" = 10"#
        ))
    };
    let mut last = stay("gate-0").submit();
    for round in 0..4 {
        last.starts();
        site.signal("compute0", "STOP", "warren-agent");
        // The two orders come in either order, in the same instant.
        let leave = || {
            sandbox.open(&format!("gate-{round}"));
            last.reaches("PostRun");
        };
        (round % 2 == 0).then(leave);
        let next = stay(&format!("gate-{}", round + 1)).submit();
        next.reaches("PreRun");
        leave();
        site.signal("compute0", "CONT", "warren-agent");
        last.succeeds();
        last = next;
    }
    sandbox.open("gate-4");
    last.succeeds();
    let log = site.driver_log("compute0");
    assert!(!log.contains("already exists") && !log.contains("GRPC error"), "{log}");
    assert_eq!(site.calls("compute0", "Stage"), site.calls("compute0", "Unstage"));
    site.finish();
}

fn cephfs_jobs_outlive_their_agents_drivers_and_runtime(setup: Setup) {
    let Some(site) = Site::without_drivers(setup, Real::CephFs) else { return };
    let sandbox = &site.sandbox;
    let home = sandbox.path("").display().to_string();
    sandbox.sh("echo in >in");
    let job = |name: &str| {
        let work = r#"sh -c 'cd "${DW_JOB_work:?}" && cp in "$(hostname)"'"#;
        let work = sandbox.either(work.into(), format!("srun {work}"));
        sandbox
            .job(&format!(
                "jobdw type=shared capacity=1GiB name=work; copy_in source={home}/in destination=$DW_JOB_work/; \
                 copy_out source=$DW_JOB_work/ destination={home}/out-{name}"
            ))
            .nodes(2)
            .script(&format!("touch begun-{name}; until [ -e {name} ]; do sleep 0.2; done; {work}"))
            .submit()
    };
    let succeeds = |job: &Job, name: &str| {
        job.succeeds();
        assert_eq!(sandbox.sh(&format!("cat out-{name}/compute0 out-{name}/compute1")), "in\nin");
    };
    let kill = |victim: usize| match victim % 3 {
        0 => NODES.iter().for_each(|node| {
            _ = sandbox.try_on(node, None, "systemctl kill --kill-who=main -s KILL warren-agent")
        }),
        1 => NODES
            .iter()
            .for_each(|node| _ = sandbox.try_on(node, None, "systemctl kill --kill-who=main -s KILL csi")),
        _ => drop(sandbox.try_on(
            MANAGEMENT,
            None,
            sandbox.either(
                "flux jobtap remove libwarren.so; flux jobtap load /usr/lib/warren/libwarren.so",
                "systemctl kill --kill-who=main -s KILL warren",
            ),
        )),
    };

    let first = job("first");
    first.waits_for("cannot read /etc/csi.json");
    site.install_drivers();
    sandbox.until_exists("begun-first");
    let path = sandbox.admin_on("compute1", "echo /run/warren/jobs/*/0");
    assert!(
        sandbox.try_on("compute1", Some(USERS[1]), &format!("ls {path}")).text.contains("Permission denied")
    );
    (0..3).for_each(kill);
    sandbox.open("first");
    succeeds(&first, "first");

    // `tests/csi` kills each of the three inside every call. Here they die wherever the job happens to be.
    for victim in 0..3 {
        let name = format!("round{victim}");
        sandbox.open(&name);
        let next = job(&name);
        sandbox.until("the job is done", || {
            let is_done = next.why()["at_rest"] == true;
            kill(victim);
            is_done
        });
        succeeds(&next, &name);
    }

    let doomed = job("doomed");
    sandbox.until_exists("begun-doomed");
    sandbox.power("--crash", "compute1");
    doomed.cancel();
    sandbox.until("the volume is deleted without the dead node", || site.access.subvolumes() == 0);
    sandbox.power("--boot", "compute1");
    site.finish();
}

fn a_cephfs_volume_is_filled_from_the_login_node_and_mounted_read_only(setup: Setup) {
    let Some(site) = Site::start(setup, Real::CephFs) else { return };
    let sandbox = &site.sandbox;
    sandbox.job("create_persistent type=shared capacity=1GiB name=data").submit().succeeds();
    sandbox.sh("echo words >note && warren volume cp note data:");
    assert!(sandbox.sh("warren volume du data").contains("note"));
    let script = r#"cat "${DW_PERSISTENT_data:?}/note"; touch "$DW_PERSISTENT_data/new" 2>&1 || true"#;
    let output = sandbox.job(&format!("{USE} access=ro")).script(script).submit().succeeds().output();
    assert!(output.starts_with("words\n") && output.contains("Read-only file system"), "{output}");
    assert!(sandbox.refusal("warren volume share data --user user2").contains("CSI pool"));
    sandbox.job("destroy_persistent name=data").submit().succeeds();
    site.finish();
}

fn jobs_follow_the_host_path_drivers_topology(setup: Setup) {
    let Some(site) = Site::start(setup, Real::HostPath) else { return };
    let sandbox = &site.sandbox;
    let scratch = |size: &str| sandbox.job(&format!("jobdw type=shared capacity={size} name=work"));
    for (job, words) in [
        (scratch("1GiB").nodes(2), "2 nodes that one shared volume can reach"),
        (scratch("9GiB"), "pool shared holds at most 8GiB"),
    ] {
        let refusal = job.failure_summary();
        assert!(refusal.contains(words), "{refusal}");
    }
    scratch("1GiB").script(r#"touch "${DW_JOB_work:?}/file""#).submit().succeeds();

    sandbox.create("data", "shared", "compute1");
    let writer = sandbox.job(USE).script(r#"hostname >"${DW_PERSISTENT_data:?}/note""#).submit();
    assert_eq!(writer.succeeds().nodes(), "compute1");
    sandbox.power("--crash", "compute1");
    sandbox.until("the node is missed", || {
        sandbox.try_as(None, "warren pools").text.contains("compute1: unreachable")
    });
    let reader = sandbox.job(USE).script(r#"cat "${DW_PERSISTENT_data:?}/note""#).submit();
    reader.waits_for("compute1");
    sandbox.power("--boot", "compute1");
    assert_eq!(reader.succeeds().output(), "compute1\n");
    site.finish();
}
