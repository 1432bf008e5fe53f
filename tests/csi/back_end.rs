//! The nodes back end with a CSI pool, through real agents.

use std::fs;
use std::time::Duration;

use tonic::Code;
use warren::internals::backend::nodes::Nodes;
use warren::internals::backend::{Backend, Order};
use warren::internals::lifecycle::{Action, Reply, State, Status};
use warren::internals::model::{Bytes, Health, Rabbit};

use crate::agents::{self, Agents, eventually};
use crate::csi::{KEY, Kind, Plugin, Storage};
use crate::driver::{Driver, OWNER, opening};

on!(Site::start, [ours, cephfs]:
    a_jobs_nodes_share_one_volume_which_is_copied_in_and_out_once,
    a_dead_nodes_claim_is_released_by_the_deadline,
);
on!(Site::start, [ours, host_path, cephfs]:
    a_persistent_volume_outlasts_a_reboot,
    nothing_is_lost_or_leaked_whatever_is_killed_during_any_call,
    a_job_that_ends_while_its_volume_is_being_created_leaves_nothing,
    an_agent_waits_for_its_driver,
);
on!(Site::start, [ours]:
    a_running_job_keeps_its_nodes_claim_while_the_agent_is_away,
    a_refused_volume_fails_its_job_and_leaves_nothing_to_delete,
    a_volume_that_cannot_be_deleted_holds_up_no_job_and_keeps_its_space,
    another_node_copies_out_when_the_first_is_dead,
);
on!(Site::start, [host_path]: the_drivers_capacity_and_topology_are_the_pools);

const NODES: &[&str] = &["compute0", "compute1"];
const FIRST: &[&str] = &["compute0"];
const SCRATCH: &str = "jobdw type=shared capacity=256MiB name=work";
const USE: &str = "persistentdw name=kept";

type Runtime = Driver<Nodes>;

struct Site {
    /// In the order of [`NODES`].
    plugins: Vec<Plugin>,
    storage: Storage,
    agents: Agents,
}

fn pool(runtime: &Runtime) -> &Rabbit {
    let topology = &runtime.machine.topology;
    &topology.rabbits()[topology.position("shared").unwrap()]
}

/// How the pool's driver is on a node.
fn health(runtime: &Runtime, node: &str) -> String {
    let mut groups = pool(runtime).clients.iter().flat_map(|clients| &clients.groups);
    groups.find(|group| group.nodes.contains(&node.into())).unwrap().health.to_string()
}

fn until_healthy(runtime: &mut Runtime) {
    runtime.until("the drivers", |seen| NODES.iter().all(|node| health(seen, node) == "ready"));
}

fn until_settled(runtime: &mut Runtime, name: &str) -> Status {
    runtime.until_workflow(name, |it| !matches!(it.status, Status::Working(_))).status
}

impl Site {
    fn start(kind: Kind) -> Option<Self> {
        let agents = Agents::start(NODES)?;
        let storage = Storage::new(kind, agents.home.path())?;
        Some(Self { plugins: storage.join(&agents, NODES), storage, agents })
    }

    fn open(&self) -> Runtime {
        Driver::open(opening(self.agents.config()), |opening| agents::open(opening).into())
    }

    fn runtime(&self) -> Runtime {
        let mut runtime = self.open();
        until_healthy(&mut runtime);
        runtime
    }

    /// As the owner, in the volume of the workflow's first directive.
    fn sh(&self, node: &str, workflow: &str, script: &str) -> String {
        self.agents.sh(node, OWNER.uid, &format!("cd /run/warren/jobs/{workflow}/0; {script}")).unwrap()
    }

    /// A job's volume, copied in from `global/in` and out to `global/out`.
    fn create_with_copies(&self, runtime: &mut Runtime) {
        let global = self.agents.path("global");
        fs::write(global.join("in"), "in\n").unwrap();
        let copy_in = format!("copy_in source={}/in destination=$DW_JOB_work/", global.display());
        let copy_out = format!("copy_out source=$DW_JOB_work/ destination={}/out", global.display());
        runtime.create("job", &[SCRATCH, &copy_in, &copy_out]);
    }

    fn copied_out(&self) -> String {
        fs::read_to_string(self.agents.path("global/out/in")).unwrap()
    }

    fn make_volume(&self, runtime: &mut Runtime) {
        runtime.run(
            "creator",
            &["create_persistent type=shared capacity=256MiB name=kept"],
            FIRST,
            State::DataOut,
        );
        runtime.finish("creator");
    }

    fn destroy_volume(&self, runtime: &mut Runtime) {
        runtime.run("destroyer", &["destroy_persistent name=kept"], &[], State::Proposal);
        runtime.finish("destroyer");
    }

    fn crash(&mut self, node: usize) {
        self.plugins[node].kill();
        self.agents.crash(NODES[node]);
    }

    fn boot(&mut self, node: usize) {
        self.agents.boot(NODES[node]);
        self.plugins[node] = self.storage.plugin_on(&self.agents, NODES[node]);
    }

    #[track_caller]
    fn finish(&self, mut runtime: Runtime) {
        runtime.until("all space is free", |seen| seen.machine.allocations.is_empty());
        until_healthy(&mut runtime);
        assert_eq!(self.storage.volumes(), 0);
        for node in NODES {
            let records =
                || fs::read_dir(self.agents.path(&format!("disks/{node}/csi"))).into_iter().flatten();
            eventually("the node holds nothing", || records().count() == 0);
        }
        self.agents.assert_nothing_is_left();
    }
}

fn a_jobs_nodes_share_one_volume_which_is_copied_in_and_out_once(site: Site) {
    let mut runtime = site.runtime();
    site.create_with_copies(&mut runtime);
    runtime.enter("job", NODES, State::PreRun);
    runtime.until_ready("job");
    NODES.iter().for_each(|node| drop(site.sh(node, "job", &format!("echo {node} >>in"))));
    assert!(site.agents.sh("compute1", OWNER.uid + 1, "ls /run/warren/jobs/job/0").is_err());
    let secret = site.storage.access.secrets.values().max_by_key(|secret| secret.len()).unwrap();
    let search = format!(
        "cd {:?}; grep -rlF -e '{secret}' state disks/*/csi/*/*.json compute?.log || test $? = 1",
        site.agents.path("")
    );
    assert_eq!(site.agents.sh("compute0", 0, &search), Ok(String::new()));
    assert_eq!(site.plugins[0].relay.count("NodeStageVolume"), 1);

    runtime.enter("job", NODES, State::DataOut);
    assert_eq!(runtime.until_ready("job").progress.unwrap().files, 1);
    assert_eq!(site.copied_out(), "in\ncompute0\ncompute1\n");
    runtime.finish("job");
    assert_eq!(site.storage.volumes(), 0);
    site.finish(runtime);
}

fn a_persistent_volume_outlasts_a_reboot(mut site: Site) {
    let mut runtime = site.runtime();
    site.make_volume(&mut runtime);
    runtime.run("writer", &[USE], FIRST, State::PreRun);
    site.sh("compute0", "writer", "echo kept >note; sync note");
    site.crash(0);
    site.boot(0);
    runtime.run("reader", &[USE], FIRST, State::PreRun);
    runtime.finish("writer");
    assert_eq!(site.sh("compute0", "reader", "cat note"), "kept");
    runtime.finish("reader");
    site.destroy_volume(&mut runtime);
    site.finish(runtime);
}

fn nothing_is_lost_or_leaked_whatever_is_killed_during_any_call(mut site: Site) {
    let calls = [
        (State::Setup, "CreateVolume"),
        (State::DataIn, "NodeStageVolume"),
        (State::PreRun, "NodePublishVolume"),
        (State::PostRun, "NodeUnpublishVolume"),
        (State::DataOut, "NodePublishVolume"),
        (State::Teardown, "NodeUnstageVolume"),
    ];
    let mut runtime = site.runtime();
    for victim in ["agent", "driver", "runtime"] {
        site.create_with_copies(&mut runtime);
        for (state, call) in calls {
            let first = site.plugins[0].relay.hold(call);
            let last = (state == State::Teardown)
                .then(|| (site.plugins[0].relay.hold("DeleteVolume"), "DeleteVolume"));
            runtime.enter("job", FIRST, state);
            for (held, call) in [(first, call)].into_iter().chain(last) {
                eventually(call, || site.plugins[0].relay.is_holding(call));
                match victim {
                    "agent" => site.agents.start_agent("compute0"),
                    "driver" => {
                        site.plugins[0].kill();
                        site.plugins[0].start();
                    }
                    _ => {
                        drop(runtime);
                        runtime = site.open();
                    }
                }
                drop(held);
            }
            assert_eq!(until_settled(&mut runtime, "job"), Status::Ready, "{victim} in {state}");
            if state == State::PreRun {
                site.sh("compute0", "job", &format!("echo {victim} >>in"));
            }
        }
        runtime.delete("job");
        assert_eq!(site.copied_out(), format!("in\n{victim}\n"));
    }
    site.finish(runtime);
    assert!(site.plugins[0].relay.calls().iter().all(|call| call.code != Some(Code::Aborted)));
}

fn a_job_that_ends_while_its_volume_is_being_created_leaves_nothing(site: Site) {
    let mut runtime = site.runtime();
    let held = site.plugins[0].relay.hold("CreateVolume");
    runtime.create("job", &[SCRATCH]);
    runtime.enter("job", FIRST, State::Setup);
    eventually("the volume is made", || site.plugins[0].relay.is_holding("CreateVolume"));
    runtime.act("job", Action::Delete);
    drop(held);
    site.finish(runtime);
}

fn an_agent_waits_for_its_driver(mut site: Site) {
    site.plugins.clear();
    let mut runtime = site.open();
    runtime.until("the reason", |seen| {
        pool(seen).health.to_string().contains("no CSI driver answers at unix://")
    });
    assert_eq!(runtime.machine.topology.rabbit_for("compute0").unwrap().health, Health::Ready);
    runtime.create("job", &[SCRATCH]);
    runtime.enter("job", FIRST, State::Setup);
    runtime.until_workflow(
        "job",
        |it| matches!(&it.status, Status::Working(why) if why.starts_with("shared: no node")),
    );
    site.plugins = NODES.iter().map(|node| site.storage.plugin_on(&site.agents, node)).collect();
    runtime.enter("job", FIRST, State::PreRun);
    runtime.finish("job");
    site.finish(runtime);
}

fn a_dead_nodes_claim_is_released_by_the_deadline(mut site: Site) {
    let mut runtime = site.runtime();
    runtime.run("job", &[SCRATCH], NODES, State::PreRun);
    site.crash(0);
    drop(runtime);
    runtime = site.open();
    runtime.finish("job");
    eventually("the wait is explained", || {
        runtime.backend.problems().concat().contains("still be mounted on compute0")
    });
    assert_eq!((site.storage.volumes(), runtime.machine.allocations.len()), (1, 1));

    drop(runtime);
    site.agents.edit_config("'1h'", "'0.1s'");
    runtime = site.open();
    runtime.until("the volume is deleted", |seen| seen.machine.allocations.is_empty());
    assert_eq!(site.storage.volumes(), 0);
    site.boot(0);
    site.finish(runtime);
}

fn a_running_job_keeps_its_nodes_claim_while_the_agent_is_away(mut site: Site) {
    site.agents.edit_config("'1h'", "'0s'");
    let mut runtime = site.runtime();
    site.make_volume(&mut runtime);
    ["early", "late"].iter().for_each(|job| drop(runtime.run(job, &[USE], FIRST, State::PreRun)));
    site.agents.host("compute0").agent = None;
    drop(runtime);
    runtime = site.open();
    runtime.finish("early");
    // Nothing is to happen, so there is nothing to wait for. The end shows that there was only one call.
    std::thread::sleep(Duration::from_millis(100));
    let detachments = || site.plugins[1].relay.count("ControllerUnpublishVolume");
    assert_eq!(detachments(), 0);
    runtime.finish("late");
    site.destroy_volume(&mut runtime);
    runtime.until("the volume is deleted", |seen| seen.machine.allocations.is_empty());
    assert_eq!(detachments(), 1);
    site.agents.start_agent("compute0");
    site.finish(runtime);
}

fn a_refused_volume_fails_its_job_and_leaves_nothing_to_delete(site: Site) {
    let mut runtime = site.runtime();
    site.plugins[0].relay.fail("CreateVolume", Code::InvalidArgument, &format!("bad key {KEY}"));
    runtime.create("job", &["jobdw type=xfs capacity=256MiB name=first", SCRATCH]);
    runtime.enter("job", NODES, State::Setup);
    let Status::Failed(trouble) = until_settled(&mut runtime, "job") else { panic!("it did not fail") };
    let message = "shared: on compute0, the CSI driver refused CreateVolume (check the pool's parameters and secrets): bad key ***";
    assert_eq!((trouble.directive, &*trouble.message), (Some(1), message));
    runtime.finish("job");
    site.finish(runtime);
    assert_eq!(site.plugins[0].relay.calls().len(), 1);
}

fn a_volume_that_cannot_be_deleted_holds_up_no_job_and_keeps_its_space(site: Site) {
    let (mut runtime, relay) = (site.runtime(), &site.plugins[0].relay);
    runtime.run("job", &[SCRATCH], NODES, State::PreRun);
    (0..2).for_each(|_| relay.fail("DeleteVolume", Code::FailedPrecondition, "it has snapshots"));
    let held = relay.hold("DeleteVolume");
    runtime.finish("job");
    eventually("the reason is given", || runtime.backend.problems().concat().contains("it has snapshots"));
    assert_eq!(runtime.machine.allocations[0].bytes, Bytes(256 << 20));
    drop(held);
    eventually("the problem is gone", || runtime.backend.problems().is_empty());
    site.finish(runtime);
}

fn another_node_copies_out_when_the_first_is_dead(mut site: Site) {
    let mut runtime = site.runtime();
    site.create_with_copies(&mut runtime);
    runtime.enter("job", NODES, State::PreRun);
    runtime.until_ready("job");
    let Reply::Blockers(blockers) = runtime.act("job", Action::FindBlockers) else { panic!("no blockers") };
    assert!(blockers.data_location.ends_with("work is in /run/warren/jobs/job/0"), "{blockers:?}");
    site.crash(0);
    drop(runtime);
    runtime = site.open();
    runtime.backend.apply(&Order::MarkAbsent([("compute0".into(), true)].into())).unwrap();
    runtime.enter("job", NODES, State::DataOut);
    runtime.until_ready("job");
    runtime.finish("job");
    assert_eq!(site.copied_out(), "in\n");
    site.boot(0);
    site.finish(runtime);
}

fn the_drivers_capacity_and_topology_are_the_pools(site: Site) {
    let mut runtime = site.runtime();
    site.make_volume(&mut runtime);
    drop(runtime);
    runtime = site.runtime();
    assert_eq!(pool(&runtime).capacity, Bytes::gib(8));
    let groups = &pool(&runtime).clients.as_ref().unwrap().groups;
    assert_eq!((groups.len(), &groups[0].nodes), (2, &vec!["compute0".into()]));
    assert_eq!(runtime.machine.volumes["kept"].places, [groups[0].place.clone().unwrap()]);
    site.destroy_volume(&mut runtime);
    site.finish(runtime);
}
