//! Agents, runtimes and nodes that die, and mounts and disks that fail.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use warren::internals::backend::{Backend, Fault, Order};
use warren::internals::lifecycle::{Action, State, Status};
use warren::internals::model::VolumeState;

use crate::agents::{Agents, Process, eventually};
use crate::copies::COPY_OUT;
use crate::{NODES, Runtime, SCRATCH, USE, VIEW, runtime};

#[test]
fn nothing_is_lost_or_leaked_whenever_an_agent_or_the_runtime_is_killed() {
    let Some(mut agents) = Agents::start(NODES) else { return };
    fs::write(agents.path("global/in"), vec![7; 4 << 20]).unwrap();
    let copies = ["copy_in source=@/in destination=$DW_JOB_work/", COPY_OUT].map(|it| agents.directive(it));
    let mut random = fastrand::Rng::with_seed(15);
    let mut open = runtime(&agents);
    for round in 0..3 {
        open.create("job", &[SCRATCH, &copies[0], &copies[1]]);
        for state in &State::ALL[1..] {
            open.enter("job", NODES, *state);
            // Any moment will do, so this waits for nothing.
            std::thread::sleep(Duration::from_millis(random.u64(..30)));
            if random.bool() {
                drop(open);
                open = runtime(&agents);
            } else {
                agents.start_agent(NODES[random.usize(..2)]);
            }
            let status = open.until_workflow("job", |it| !matches!(it.status, Status::Working(_))).status;
            assert_eq!(status, Status::Ready, "in {state} of round {round}");
            if *state == State::PreRun {
                agents.start_agent("compute1");
                agents.in_view("compute1", &format!("echo {round} >>in")).unwrap();
            }
        }
        open.delete("job");
        let result = fs::read(agents.path("global/out/compute1-0/in")).unwrap();
        assert!(result.len() == (4 << 20) + 2 && result.ends_with(format!("{round}\n").as_bytes()));
    }
    // An agent that was slow to start has been passed over, and cleans up afterwards.
    eventually("the disks are empty", || NODES.iter().all(|node| agents.images(node).is_empty()));
    agents.assert_nothing_is_left();
}

#[test]
fn a_busy_node_is_named_and_waited_for_until_it_is_absent() {
    let Some(agents) = Agents::start(NODES) else { return };
    let mut runtime = runtime(&agents);
    runtime.run("job", &[SCRATCH], NODES, State::PreRun);
    let mut straggler = agents.enter("compute1");
    straggler.args(["sh", "-c", &format!("cd {VIEW}; touch here; read -r _")]).stdin(Stdio::piped());
    let straggler = Process(straggler.spawn().unwrap());
    eventually("it is in the volume", || agents.in_view("compute1", "ls here").is_ok());
    runtime.enter("job", NODES, State::PostRun);
    eventually("only compute1 is named", || {
        runtime
            .until_waiting("job", "compute1: the job's storage is still in use there")
            .names()
            .eq(["compute1"])
    });
    assert!(agents.in_view("compute0", "true").is_err());
    runtime.mark_absent("compute1", true);
    runtime.until_ready("job");
    drop(straggler);
    runtime.finish("job");
    agents.assert_nothing_is_left();
}

#[test]
fn a_node_that_is_down_keeps_its_results_for_a_retry_and_holds_up_no_other() {
    let Some(mut agents) = Agents::start(NODES) else { return };
    let mut runtime = runtime(&agents);
    runtime.run("job", &[SCRATCH, &agents.directive(COPY_OUT)], NODES, State::PreRun);
    NODES.iter().for_each(|node| drop(agents.in_view(node, "echo kept >result; sync result .").unwrap()));
    agents.crash("compute1");
    runtime.enter("job", NODES, State::DataOut);
    assert!(runtime.until_waiting("job", "compute1: its agent is unreachable").nodes.is_empty());
    runtime.mark_absent("compute1", true);
    assert_eq!(runtime.until_failed("job"), "compute1: it is down, so its slice was not copied");
    let result =
        |node| fs::read_to_string(agents.home.path().join(format!("global/out/{node}-0/result"))).ok();
    assert_eq!((result("compute0").as_deref(), result("compute1")), (Some("kept\n"), None));

    agents.boot("compute1");
    runtime.until_health("compute1", "ready");
    runtime.act("job", Action::Retry);
    runtime.until_ready("job");
    assert_eq!(fs::read_to_string(agents.path("global/out/compute1-0/result")).unwrap(), "kept\n");
    runtime.finish("job");
    agents.assert_nothing_is_left();
}

#[test]
fn a_node_that_missed_a_clean_up_does_it_when_it_returns_even_to_another_runtime() {
    let Some(mut agents) = Agents::start(NODES) else { return };
    let mut first = runtime(&agents);
    first.run("job", &[SCRATCH], NODES, State::PreRun);
    agents.host("compute1").agent = None;
    first.finish("job");
    assert_eq!(NODES.iter().map(|node| agents.images(node).len()).collect::<Vec<_>>(), [0, 1]);
    drop(first);
    let mut second = runtime(&agents);
    agents.start_agent("compute1");
    second.until_health("compute1", "ready");
    agents.assert_nothing_is_left();
    assert_eq!(second.backend.problems(), [""; 0]);
}

fn give_up(runtime: &mut Runtime, node: &str) -> Result<(), Fault> {
    let result = runtime.backend.apply(&Order::GiveUp(node.into())).map(drop);
    runtime.look();
    result
}

#[test]
fn a_dead_nodes_slices_can_be_given_up_and_are_deleted_if_it_returns() {
    let Some(mut agents) = Agents::start(NODES) else { return };
    agents.make_volume(&mut runtime(&agents));
    let mut first = runtime(&agents);
    first.run("job", &[USE], NODES, State::PreRun);
    assert!(
        matches!(give_up(&mut first, "compute0"), Err(Fault::Refused(why)) if why.contains("job is using"))
    );
    first.finish("job");
    drop(first);
    agents.crash("compute0");
    let mut runtime = runtime(&agents);
    give_up(&mut runtime, "compute0").unwrap();
    let volume = &runtime.machine.volumes["kept"];
    assert_eq!((volume.state, &volume.slices), (VolumeState::Damaged, &[("compute1".into(), 1)].into()));
    runtime.run("job", &[USE], &["compute1"], State::PreRun);
    assert_eq!(agents.in_view("compute1", "cat note").unwrap(), "compute1");
    runtime.finish("job");

    assert_eq!(agents.images("compute0").len(), 1);
    agents.boot("compute0");
    runtime.until_health("compute0", "ready");
    assert_eq!(agents.images("compute0").len(), 0);
    runtime.destroy_volume();
    agents.assert_nothing_is_left();
}

#[test]
fn a_node_that_returns_without_its_slices_is_closed_until_they_are_back_or_given_up() {
    let Some(agents) = Agents::start(NODES) else { return };
    agents.make_volume(&mut runtime(&agents));
    for node in NODES {
        fs::rename(agents.path(&format!("disks/{node}/images")), agents.path(&format!("disks/{node}/away")))
            .unwrap();
    }
    let mut runtime = runtime(&agents);
    NODES.iter().for_each(|node| runtime.until_health(node, "its slice of volume kept is gone"));
    fs::rename(agents.path("disks/compute0/away"), agents.path("disks/compute0/images")).unwrap();
    give_up(&mut runtime, "compute1").unwrap();
    NODES.iter().for_each(|node| runtime.until_health(node, "ready"));
    runtime.destroy_volume();
    agents.assert_nothing_is_left();
}

#[test]
fn lost_writes_fail_the_job_and_mark_its_volume() {
    let Some(agents) = Agents::start(NODES) else { return };
    let mut runtime = runtime(&agents);
    agents.make_volume(&mut runtime);
    runtime.run("job", &[USE], NODES, State::PreRun);
    // As XFS does by itself when its disk fails.
    agents.sh("compute1", 0, &format!("echo more >{VIEW}/note; xfs_io -x -c shutdown {VIEW}")).unwrap();
    runtime.enter("job", NODES, State::PostRun);
    let failure = runtime.until_failed("job");
    assert!(failure.starts_with("data written to persistent volume kept on compute1 was lost"), "{failure}");
    assert_eq!(runtime.machine.volumes["kept"].state, VolumeState::Damaged);
    runtime.act("job", Action::Retry);
    runtime.until_ready("job");
    runtime.finish("job");
    runtime.destroy_volume();
    agents.assert_nothing_is_left();
}
