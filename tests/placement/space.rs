//! The ledger, and the jobs that compete for what is in it.

use warren::internals::model::{Bytes, FsType, Holder};
use warren::internals::placement::{ClaimKind, Ledger, Readiness, plan};

use crate::script::{CREATE, jobdw};
use crate::site::Site;

fn used(site: &Site) -> String {
    Ledger::actual(&site.machine, site.jobs.values()).rabbits[0].used.to_string()
}

#[test]
fn job_persistent_system_and_leaked_space_each_count_once() {
    let mut site = Site::new(1, 4, 1000);
    site.occupy(Holder::Other, 0, Bytes::gib(100));
    site.occupy(Holder::Workflow("leaked".into()), 0, Bytes::gib(50));
    site.volume("old", FsType::Xfs, &[(0, 2)]);
    assert_eq!(used(&site), "158GiB");
    site.submit(1, 2, &jobdw("xfs", 10));
    site.submit(2, 1, CREATE);
    site.start(1, "n[0-1]");
    site.start(2, "n2");
    assert_eq!(used(&site), "188GiB");
    site.occupy(Holder::Workflow("bb1".into()), 0, Bytes::gib(20));
    site.occupy(Holder::Volume("data".into()), 0, Bytes::gib(10));
    assert_eq!(used(&site), "188GiB");
}

#[test]
fn what_a_rabbit_adds_in_rounding_counts_while_the_job_runs() {
    let mut site = Site::new(1, 4, 1000);
    site.submit(1, 2, &jobdw("xfs", 10));
    site.start(1, "n[0-1]");
    site.occupy(Holder::Workflow("bb1".into()), 0, Bytes::gib(12));
    site.occupy(Holder::Workflow("bb1".into()), 0, Bytes::gib(12));
    assert_eq!(used(&site), "24GiB");
}

#[test]
fn all_that_a_system_allocation_leaves_can_be_had() {
    for (gib, expected) in [
        (70, "go n[0-3] reserved"),
        (71, "wait: waiting because there is no space for 71GiB a node on 1 node"),
    ] {
        let mut site = Site::new(1, 4, 100);
        site.occupy(Holder::Other, 0, Bytes::gib(30));
        site.submit(1, 1, &jobdw("xfs", gib));
        site.expect(1, expected);
    }
}

#[test]
fn a_job_roams_within_its_nodes_share_and_is_otherwise_steered_to_room() {
    for (directives, shared_cores, expected) in [
        (jobdw("xfs", 10), None, "go anywhere"),
        (jobdw("xfs", 25), None, "go n[4-7]"),
        (jobdw("xfs", 50), None, "go n[4-7] reserved"),
        (jobdw("xfs", 10), Some(1), "go n[0-3] reserved"),
        (jobdw("lustre", 30), None, "go anywhere"),
        (jobdw("lustre", 120), None, "go anywhere reserved"),
        (CREATE.into(), None, "go n[0-3] reserved"),
        (CREATE.replace("gfs2", "lustre"), None, "go anywhere reserved"),
    ] {
        let mut site = Site::new(2, 4, 100);
        site.occupy(Holder::Other, 0, Bytes::gib(60));
        site.submit(1, 2, &directives).spec.request.shared_cores = shared_cores;
        site.expect(1, expected);
    }
}

#[test]
fn the_last_space_is_reserved_for_the_earlier_job_and_the_later_blocks_nobody() {
    let mut site = Site::new(1, 4, 100);
    for (id, gib) in [(1, 60), (2, 60), (3, 10)] {
        site.submit(id, 1, &jobdw("xfs", gib));
    }
    site.expect(1, "go n[0-3] reserved");
    site.expect(2, "wait: waiting because there is no space for 60GiB a node on 1 node");
    site.expect(3, "go anywhere");
    site.set(1, Readiness::Held);
    site.expect(2, "go n[0-3] reserved");
}

#[test]
fn a_job_in_a_stopped_queue_gives_up_reserved_space_and_is_otherwise_left_to_the_scheduler() {
    let mut site = Site::new(1, 4, 100);
    for (id, gib) in [(1, 60), (2, 60), (3, 10)] {
        site.submit(id, 1, &jobdw("xfs", gib));
    }
    site.expect(1, "go n[0-3] reserved");
    [1, 3].into_iter().for_each(|id| site.set(id, Readiness::Stopped));
    site.expect(2, "go n[0-3] reserved");
    site.expect(3, "go anywhere");
    site.set(1, Readiness::Eligible);
    site.expect(1, "go n[0-3] reserved");
}

#[test]
fn a_job_that_loses_the_race_waits_on_its_nodes_with_a_deadline_only_if_the_space_may_never_clear() {
    let mut site = Site::new(1, 4, 100);
    for (id, node) in [(1, "n0"), (2, "n1")] {
        site.submit(id, 1, &jobdw("xfs", 60));
        site.grant(id, node);
    }
    site.expect(1, "admit");
    site.expect(2, "wait: waiting because there is no space for 1 x 60GiB of xfs on r0");
    site.hold_as(1, ClaimKind::Kept);
    site.expect(2, "stalled: waiting because there is no space …");
    site.finish(1);
    site.expect(2, "admit");
}

#[test]
fn a_job_does_not_wait_on_nodes_that_could_never_hold_it() {
    for (gib, expected) in
        [(60, "misplaced: … no space for 2 x 60GiB of xfs on r0: …"), (101, "never: there is no space …")]
    {
        let mut site = Site::new(2, 4, 100);
        site.submit(1, 2, &jobdw("xfs", gib));
        site.grant(1, "n[0-1]");
        site.expect(1, expected);
    }
}

#[test]
fn slices_and_lustre_that_fit_only_apart_are_refused_together() {
    let mut site = Site::new(1, 4, 100);
    site.submit(1, 4, &format!("{}; {}", jobdw("xfs", 25), jobdw("lustre", 10)));
    site.expect(1, "never: there is no space for 10GiB of lustre ost: …");
}

#[test]
fn a_job_waits_without_nodes_when_a_new_volume_has_taken_the_idle_nodes_share() {
    let mut site = Site::new(1, 4, 100);
    site.submit(1, 2, &jobdw("xfs", 25));
    site.start(1, "n[0-1]");
    site.occupy(Holder::Volume("new".into()), 0, Bytes::gib(50));
    site.submit(2, 1, &jobdw("xfs", 10));
    site.expect(2, "wait: waiting because there is no space …");
}

#[test]
fn space_that_could_not_be_freed_stays_counted_and_its_rabbit_is_avoided() {
    let mut site = Site::new(2, 4, 100);
    site.submit(1, 1, &jobdw("xfs", 80));
    site.start(1, "n0");
    site.occupy(Holder::Workflow("bb1".into()), 0, Bytes::gib(80));
    site.hold_as(1, ClaimKind::Stuck(["r0".into()].into()));
    site.submit(2, 1, &jobdw("xfs", 80));
    site.submit(3, 1, &jobdw("xfs", 4));
    site.expect(2, "go n[4-7] reserved");
    site.expect(3, "go n[4-7]");
    assert_eq!(used(&site), "80GiB");
    site.finish(1);
    assert_eq!(used(&site), "80GiB");
}

#[test]
fn a_rabbit_that_has_not_reported_its_size_refuses_nothing() {
    let mut site = Site::new(1, 4, 0);
    site.submit(1, 4, &jobdw("xfs", 1000));
    site.expect(1, "wait: …");
}

#[test]
fn the_basis_moves_when_a_later_job_claims_its_reservation_but_not_when_a_roaming_job_starts() {
    let mut site = Site::new(2, 4, 100);
    let basis = |site: &Site| {
        site.with_inputs(|inputs| plan(inputs, site.jobs.values().filter(|job| !job.is_settled())).basis)
    };
    for (id, gib) in [(1, 20), (2, 20), (3, 90)] {
        site.submit(id, 1, &jobdw("xfs", gib));
    }
    site.expect(1, "go anywhere");
    let before = basis(&site);
    site.start(2, "n4");
    assert_eq!(basis(&site), before);
    site.start(3, "n0");
    assert_ne!(basis(&site), before);
    site.expect(1, "go n[4-7]");
}
