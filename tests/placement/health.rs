//! Picks follow the machine as it changes.

use warren::internals::model::{FsType, JobId, NodeState};

use crate::script::{DESTROY, USE, jobdw, offline};
use crate::site::Site;

fn two_plus_two() -> Site {
    let mut site = Site::new(2, 4, 1000);
    site.volume("data", FsType::Xfs, &[(0, 2), (1, 2)]);
    site.submit(1, 4, USE);
    site.expect(1, "go n[0-1,4-5]");
    site
}

#[test]
fn nodes_are_chosen_again_when_they_go_away_and_come_back() {
    for (state, cause) in [(NodeState::Down, "down"), (NodeState::Drained("fan".into()), "drained")] {
        let mut site = two_plus_two();
        site.edit_nodes(|nodes| nodes[0].state = state.clone());
        site.expect(1, "go n[1-2,4-5]");
        site.edit_nodes(|nodes| nodes[..3].iter_mut().for_each(|node| node.state = state.clone()));
        site.expect(
            1,
            &format!("wait: … needs 2 nodes on r0 for volume data, and 1 node can be used (n[0-2]: {cause})"),
        );
        site.edit_nodes(|nodes| nodes[1].state = NodeState::Up);
        site.expect(1, "go n[1,3-5]");
    }
}

#[test]
fn a_pick_moves_only_to_nodes_on_which_the_job_could_start() {
    let mut site = two_plus_two();
    for (busy, expected) in [
        ("0-7", "go n[0-1,4-5]"),
        ("0-1,4-7", "go n[0-1,4-5]"),
        ("0-1,4-5", "go n[2-3,6-7]"),
        ("", "go n[2-3,6-7]"),
    ] {
        site.busy = busy.parse().unwrap();
        site.expect(1, expected);
    }
}

#[test]
fn jobs_on_different_volumes_are_not_sent_to_the_same_nodes() {
    let mut site = two_plus_two();
    site.volume("other", FsType::Xfs, &[(0, 2), (1, 2)]);
    site.submit(2, 4, "persistentdw name=other");
    site.expect(2, "go n[2-3,6-7]");
}

#[test]
fn queued_jobs_leave_an_unfit_rabbit_and_return_by_themselves() {
    for kind in ["xfs", "lustre"] {
        let mut site = Site::new(2, 4, 1000);
        site.submit(1, 2, &jobdw(kind, 10));
        site.submit(2, 5, &jobdw(kind, 10));
        site.expect(1, "go anywhere");
        let healthy = site.machine.topology.rabbits()[0].health.clone();
        site.edit_rabbit(0, |rabbit| rabbit.health = offline());
        site.expect(1, "go n[4-7]");
        site.expect(
            2,
            "wait: waiting because the job needs 5 nodes, and 4 nodes can be used (n[0-3]: r0 is offline)",
        );
        site.edit_rabbit(0, |rabbit| rabbit.health = healthy);
        site.expect(2, "go anywhere");
    }
}

#[test]
fn a_node_that_has_lost_its_link_is_avoided_and_never_mounted() {
    let mut site = Site::new(1, 4, 1000);
    site.edit_rabbit(0, |rabbit| rabbit.unlinked = ["n1".into()].into());
    site.submit(1, 1, &jobdw("xfs", 10));
    site.expect(1, "go n[0,2-3]");
    site.grant(1, "n1");
    site.expect(1, "stalled: waiting because n1 has no link to r0");
}

#[test]
fn a_node_going_down_does_not_rewrite_a_pick_that_the_scheduler_can_keep() {
    let mut site = Site::new(2, 4, 1000);
    site.volume("data", FsType::Xfs, &[(0, 2)]);
    site.submit(1, 2, USE);
    site.submit(2, 2, &jobdw("xfs", 10));
    site.settle();
    site.edit_nodes(|nodes| nodes[0].state = NodeState::Down);
    assert_eq!(site.plan().updates, []);
}

#[test]
fn a_job_whose_volume_is_on_a_dead_rabbit_waits_and_names_it() {
    for (kind, job) in [(FsType::Xfs, USE), (FsType::Lustre, USE), (FsType::Xfs, DESTROY)] {
        let mut site = Site::new(2, 4, 1000);
        site.volume("data", kind, &[(0, 1), (1, 1)]);
        site.edit_rabbit(1, |rabbit| rabbit.health = offline());
        site.submit(1, 1, job);
        site.expect(1, "wait: waiting because volume data is on r1, which is offline");
    }
}

#[test]
fn an_administrator_can_empty_an_unfit_rabbit() {
    let mut site = Site::new(1, 4, 1000);
    site.volume("data", FsType::Xfs, &[(0, 1)]);
    site.edit_rabbit(0, |rabbit| rabbit.health = offline());
    let JobId(internal) = JobId::internal(1);
    site.submit(internal, 0, DESTROY);
    site.expect(internal, "go anywhere");
    site.start(internal, "");
}

#[test]
fn nodes_with_no_rabbit_can_use_lustre_and_nothing_else() {
    let mut site = Site::new(2, 2, 1000);
    site.edit_rabbit(1, |rabbit| rabbit.nodes.clear());
    site.submit(1, 2, &jobdw("xfs", 10));
    site.submit(2, 2, &jobdw("lustre", 10));
    site.expect(1, "go n[0-1]");
    site.expect(2, "go anywhere");
    site.start(2, "n[2-3]");
}
