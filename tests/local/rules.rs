//! What the back end refuses, and when a persistent volume comes and goes.

use warren::internals::config::Config;
use warren::internals::lifecycle::*;
use warren::internals::model::*;

use crate::site::*;

const CREATE: &str = "create_persistent type=xfs capacity=1GiB name=db";

#[test]
fn states_come_in_order_and_each_order_can_be_repeated() {
    let site = Site::new();
    let host = site.host();
    for _ in 0..2 {
        host.propose("job", "jobdw type=raw capacity=1MiB name=aa").unwrap();
    }
    assert_refused(host.propose("job", "jobdw type=raw capacity=2MiB name=aa"), "already exists");
    assert_refused(host.act("job", Action::Advance(State::Setup)), "without a layout");
    assert_refused(host.act("job", Action::SetUp(Claim::default())), "no space is allotted");
    assert_refused(host.set_up("job", &[8]), "no storage on rabbit2");
    for _ in 0..2 {
        host.set_up("job", &[0]).unwrap();
    }
    assert_eq!((host.settled("job"), host.machine().allocations.len()), (Status::Ready, 1));
    assert_refused(host.act("job", Action::Advance(State::PreRun)), "cannot go from Setup to PreRun");
    host.cancel("job");
    host.act("job", Action::Advance(State::Teardown)).unwrap();
    host.act("job", Action::Delete).unwrap();
    site.assert_holds_only(0);
}

#[test]
fn a_state_with_nothing_to_do_needs_no_process() {
    let site = Site::new();
    let host = site.host_with(site.config.clone(), "/nonexistent".into());
    host.run("destroy_persistent name=never-made", &[0]);
    host.propose("queued", CREATE).unwrap();
    host.act("queued", Action::Delete).unwrap();
    assert_eq!((host.workflow("queued"), host.machine().volumes.len()), (None, 0));
}

#[test]
fn what_it_cannot_do_is_refused_by_name() {
    let site = Site::new();
    let host = site.host();
    assert_refused(host.propose("job", "container name=aa profile=bb"), "cannot do `#DW container");
    assert_refused(host.propose("../job", CREATE), "name of a directory");
    assert_refused(
        host.propose("job", "persistentdw name=db"),
        "no persistent volume db in namespace default",
    );
    assert_eq!(host.machine().abilities.only_user, (!is_root()).then_some(owner().uid));
    if !is_root() {
        assert_refused(host.propose_as(Owner { uid: 0, gid: 0 }, "job", CREATE), "without root");
    }
}

#[test]
fn a_rabbit_never_mounts_more_nodes_than_it_has_slices() {
    let site = Site::new();
    let host = site.host();
    host.run(CREATE, &[0, 1, 4, 5]);
    host.propose("job", "persistentdw name=db").unwrap();
    assert_refused(
        host.set_up("job", &[0, 1, 2, 4]),
        "the job has 3 nodes on rabbit0, where db has 2 slices",
    );
    assert_refused(host.set_up("job", &[99]), "n99 cannot reach any slice");
    host.set_up("job", &[2, 3, 6, 7]).unwrap();
}

#[test]
fn a_name_is_taken_from_its_creators_proposal_on() {
    let site = Site::new();
    let host = site.host();
    host.propose("first", CREATE).unwrap();
    assert_refused(host.propose("second", CREATE), "db already exists");
    host.propose("user", "persistentdw name=db").unwrap();
    assert_refused(host.set_up("user", &[0]), "db is Creating");
    host.cancel("first");
    host.propose("second", CREATE).unwrap();
}

#[test]
fn only_the_owner_uses_or_destroys_a_volume() {
    needs_root!();
    let site = Site::new();
    let host = site.host();
    host.run(CREATE, &[0]);
    for directive in ["persistentdw name=db", "destroy_persistent name=db"] {
        assert_refused(host.propose_as(Owner { uid: 0, gid: 0 }, "job", directive), "belongs to uid 65534");
    }
}

#[test]
fn without_teardown_neither_a_creation_nor_a_destruction_takes_effect() {
    let site = Site::new();
    let host = site.host();
    host.start("creator", CREATE, &[0]);
    host.delete("creator");
    site.assert_holds_only(0);
    host.start("creator", CREATE, &[0]);
    host.cancel("creator");
    host.start("destroyer", "destroy_persistent name=db", &[0]);
    host.delete("destroyer");
    assert_eq!(host.machine().volumes["db"].state, VolumeState::Active);
    host.run("destroy_persistent name=db", &[0]);
    assert!(host.machine().allocations.is_empty());
    site.assert_holds_only(0);
}

#[test]
fn a_volume_in_use_is_not_destroyed() {
    let site = Site::new();
    let host = site.host();
    host.run(CREATE, &[0]);
    host.start("user", "persistentdw name=db", &[0]);
    host.begin("destroyer", "destroy_persistent name=db", &[0], State::Teardown);
    assert!(host.failure("destroyer").message.contains("while user uses it"));
    host.finish("user");
    host.act("destroyer", Action::Retry).unwrap();
    host.finish("destroyer");
    site.assert_holds_only(0);
}

#[test]
fn namespaces_keep_their_names_apart_and_share_the_space() {
    let site = Site::new();
    let ours = site.host();
    let theirs = site.host_with(Config { namespace: "other".into(), ..site.config.clone() }, warren());
    theirs.run(CREATE, &[0, 1]);
    assert!(ours.machine().volumes.is_empty());
    ours.run(CREATE, &[4]);
    let mut held: Vec<_> =
        ours.machine().allocations.iter().map(|held| (held.bytes, held.holder.clone())).collect();
    held.sort_by_key(|(bytes, _)| *bytes);
    assert_eq!(held, [(Bytes::gib(1), Holder::Volume("db".into())), (Bytes::gib(2), Holder::Other)]);
}

#[test]
fn a_forced_job_goes_on_with_the_nodes_that_are_named() {
    let site = Site::new();
    let stalled = site.host_with(site.config.clone(), "/nonexistent".into());
    stalled.begin("job", "jobdw type=xfs capacity=1GiB name=aa", &[0, 4], State::Setup);
    assert_eq!(stalled.blockers("job").rabbits.len(), 2);
    assert_refused(stalled.act("job", Action::Advance(State::DataIn)), "before Setup is ready");
    stalled.act("job", Action::Force(vec!["n4".into()])).unwrap();
    drop(stalled);
    let host = site.host();
    host.ask_for("job", State::PreRun);
    assert_eq!(host.settled("job"), Status::Ready);
    assert_eq!(["n0", "n4"].map(|node| host.path("job", "DW_JOB_aa", node).exists()), [false, true]);
    host.finish("job");
    site.assert_holds_only(0);
}
