//! Who creates, uses and destroys a volume, and in what order.

use warren::internals::model::{FsType, JobId, VolumeState};
use warren::internals::placement::{ClaimKind, QueueState, Readiness};

use crate::script::{CREATE, DESTROY, USE, offline};
use crate::site::Site;

const BOTH: &str = "persistentdw name=data; persistentdw name=other";

/// Volume `data` is on r0 and r1, `other` is on r0, and these jobs are queued, with ids from 1.
fn queue(jobs: &[&str]) -> Site {
    let mut site = Site::new(2, 4, 1000);
    site.volume("data", FsType::Gfs2, &[(0, 1), (1, 1)]);
    site.volume("other", FsType::Xfs, &[(0, 1)]);
    for (id, directives) in (1..).zip(jobs) {
        site.submit(id, 1, directives);
    }
    site
}

#[test]
fn one_job_at_a_time_uses_a_sliced_volume_until_its_teardown_ends() {
    for kind in [FsType::Xfs, FsType::Gfs2, FsType::Raw] {
        let mut site = queue(&[USE, USE, USE]);
        site.volume("data", kind, &[(0, 1)]);
        site.expect(2, "wait: waiting for volume data, behind job 1");
        site.start(1, "n0");
        site.expect(2, "wait: waiting for volume data, behind job 1");
        site.finish(1);
        site.expect(2, "go n[0-3]");
        site.expect(3, "wait: waiting for volume data, behind job 2");
    }
}

#[test]
fn order_is_that_of_submission_and_not_of_arrival() {
    let mut site = queue(&[]);
    site.submit(2, 1, USE);
    site.expect(2, "go …");
    site.submit(1, 1, USE);
    site.expect(1, "go …");
    site.expect(2, "wait: … behind job 1");
}

#[test]
fn two_jobs_granted_nodes_at_once_still_take_turns() {
    let mut site = queue(&[USE, USE]);
    site.grant(1, "n0");
    site.grant(2, "n1");
    site.expect(1, "admit");
    site.expect(2, "wait: … behind job 1");
}

#[test]
fn a_job_takes_all_its_volumes_at_once_whichever_it_names_first() {
    let mut site =
        queue(&[USE, BOTH, "persistentdw name=other; persistentdw name=data", "persistentdw name=other"]);
    site.start(1, "n0");
    site.expect(2, "wait: … behind job 1");
    site.expect(4, "wait: waiting for volume other, behind job 3");
    site.finish(1);
    site.start(2, "n0");
    site.expect(3, "wait: … behind job 2");
}

#[test]
fn a_held_or_dependent_user_blocks_nobody_even_after_reaching_the_front() {
    for readiness in [Readiness::Held, Readiness::Dependent] {
        let mut site = queue(&[USE, USE]);
        site.expect(1, "go …");
        site.set(1, readiness);
        site.expect(1, "ineligible");
        site.expect(2, "go …");
        site.set(1, Readiness::Eligible);
        site.expect(2, "wait: … behind job 1");
    }
}

#[test]
fn a_job_with_no_viable_pick_does_not_hold_up_the_users_of_its_other_volumes() {
    let mut site = queue(&[USE, BOTH, BOTH, "persistentdw name=other"]);
    site.start(1, "n0");
    site.edit_rabbit(1, |rabbit| rabbit.health = offline());
    site.expect(4, "go n[0-3]");
    site.finish(1);
    site.expect(2, "wait: waiting because volume data is on r1, which is offline");
    site.expect(4, "go n[0-3]");
}

#[test]
fn waiters_are_told_why_a_volume_stays_held() {
    for (claim_kind, expected) in [
        (ClaimKind::Kept, "wait: … which job 1 holds until its failed copy-out is retried or abandoned"),
        (ClaimKind::Stuck([].into()), "wait: … which job 1 holds because its teardown is stuck"),
    ] {
        let mut site = queue(&[USE, USE, USE]);
        site.start(1, "n0");
        site.hold_as(1, claim_kind);
        site.expect(2, expected);
        site.expect(3, expected);
    }
}

#[test]
fn what_other_tools_do_to_a_volume_counts() {
    for (state, outsider, job, expected) in [
        (VolumeState::Active, Some("theirs"), USE, "wait: … which workflow theirs of another tool is using"),
        (VolumeState::Active, Some("theirs"), DESTROY, "wait: … until its users are done: workflow theirs"),
        (VolumeState::Creating, None, USE, "early: … which another tool is creating"),
        (VolumeState::Degraded, None, USE, "early: … which is degraded"),
        (VolumeState::Degraded, None, DESTROY, "go anywhere"),
        (VolumeState::Destroying, None, USE, "never: persistent volume data is being destroyed"),
    ] {
        let mut site = queue(&[job]);
        let volume = site.volume("data", FsType::Xfs, &[(0, 1)]);
        (volume.state, volume.outside_users) = (state, outsider.into_iter().map(Into::into).collect());
        site.expect(1, expected);
    }
}

#[test]
fn create_use_and_destroy_can_be_submitted_in_one_go() {
    let mut site = queue(&[CREATE, USE, DESTROY]);
    site.remove_volume("data");
    site.start(1, "n4");
    site.volume("data", FsType::Gfs2, &[(1, 1)]);
    site.expect(2, "early: waiting for job 1 to create volume data");
    site.expect(3, "early: waiting for job 1 to create volume data");
    site.finish(1);
    site.expect(2, "go n[4-7]");
    site.expect(3, "wait: waiting to destroy volume data until its users are done: job 2");
    site.finish(2);
    site.expect(3, "go anywhere");
}

#[test]
fn a_user_fails_with_its_creators_reason() {
    let mut site = queue(&[CREATE, USE]);
    site.remove_volume("data");
    site.settle();
    site.finish(1);
    site.failures.insert(1, "job 1 ended before it ran".into());
    site.expect(2, "never: persistent volume data was not created: job 1 ended before it ran");
}

#[test]
fn a_user_too_large_for_the_new_volume_is_refused_without_waiting_its_turn() {
    let mut site = queue(&[CREATE, USE]);
    site.remove_volume("data");
    site.submit(3, 2, USE);
    site.start(1, "n0");
    site.volume("data", FsType::Gfs2, &[(0, 1)]);
    site.finish(1);
    site.expect(3, "never: the job needs 2 nodes but can have at most 1: …");
}

#[test]
fn a_name_that_exists_or_is_pending_cannot_be_created() {
    queue(&[CREATE]).expect(1, "never: persistent volume data already exists; …");
    let mut site = queue(&[CREATE, CREATE]);
    site.remove_volume("data");
    site.expect(2, "never: job 1 is already creating persistent volume data; …");
}

#[test]
fn a_destroy_waits_for_running_queued_held_and_dependent_users_and_names_them() {
    let mut site = queue(&[USE, USE, USE, USE, DESTROY]);
    site.start(1, "n0");
    site.set(3, Readiness::Held);
    site.set(4, Readiness::Dependent);
    site.expect(
        5,
        "wait: waiting to destroy volume data until its users are done: job 1, job 2, job 3 (which is held; release or cancel it), job 4",
    );
    site.finish(1);
    site.start(2, "n0");
    site.finish(2);
    site.finish(3);
    site.expect(5, "wait: … done: job 4");
    site.finish(4);
    site.expect(5, "go anywhere");
}

#[test]
fn a_destroy_turns_later_users_and_destroys_away_and_does_not_wait_for_them() {
    let mut site = queue(&[DESTROY, USE, DESTROY]);
    site.expect(2, "never: persistent volume data is being destroyed by job 1");
    site.expect(3, "never: persistent volume data is being destroyed by job 1");
    site.expect(1, "go anywhere");
}

#[test]
fn a_held_destroy_lets_users_in_and_waits_for_them_once_released() {
    let mut site = queue(&[DESTROY, USE]);
    site.set(1, Readiness::Held);
    site.expect(2, "go …");
    site.set(1, Readiness::Eligible);
    site.expect(1, "wait: … done: job 2");
    site.submit(3, 1, USE);
    site.expect(3, "never: … being destroyed by job 1");
}

#[test]
fn a_destroy_does_not_wait_for_a_user_that_depends_on_it() {
    let mut site = queue(&[USE, DESTROY]);
    site.set(1, Readiness::Dependent);
    site.job(1).spec.upstream.insert(JobId(2));
    site.expect(2, "go anywhere");
}

#[test]
fn an_earlier_user_heard_of_only_after_the_destroy_began_does_not_get_the_volume() {
    let mut site = queue(&[]);
    site.submit(2, 1, DESTROY);
    site.start(2, "n4");
    site.submit(1, 1, USE);
    site.expect(1, "wait: waiting for volume data, which job 2 is destroying");
    site.grant(1, "n0");
    site.expect(1, "stalled: …");
    site.job(2).queue_state = QueueState::Leaving;
    site.expect(1, "admit");
}

#[test]
fn a_volume_destroyed_while_a_job_waited_is_noticed_even_if_it_is_made_again() {
    for (again, expected) in
        [(false, "never: … was destroyed while …"), (true, "never: … destroyed and made again while …")]
    {
        let mut site = queue(&[USE]);
        site.set(1, Readiness::Held);
        site.settle();
        site.remove_volume("data");
        if again {
            site.volume("data", FsType::Gfs2, &[(0, 1), (1, 1)]);
        }
        site.expect(1, expected);
    }
}

#[test]
fn newcomers_wait_to_see_whether_a_destroy_that_has_ended_counts() {
    for (counts, user, destroyer) in
        [(false, "go n[0-3]", "wait: … done: job 2"), (true, "never: there is no …", "never: there is no …")]
    {
        let mut site = queue(&[DESTROY]);
        site.start(1, "n0");
        site.job(1).in_doubt = true;
        for (id, directives) in [(2, USE), (3, DESTROY)] {
            let spec = site.submit(id, 1, directives).spec.clone();
            assert_eq!(site.snapshot().check(&spec, |_| false), Ok(()));
            site.expect(id, "early: waiting to see what job 1 has left of volume data");
        }
        site.finish(1);
        if counts {
            site.remove_volume("data");
        }
        site.expect(2, user);
        site.expect(3, destroyer);
    }
}

#[test]
fn a_chain_whose_creator_failed_can_be_submitted_again_at_once() {
    let mut site = queue(&[CREATE, USE]);
    site.remove_volume("data");
    site.start(1, "n0");
    site.job(1).in_doubt = true;
    for (id, directives) in [(3, CREATE), (4, USE), (5, DESTROY)] {
        site.submit(id, 1, directives);
        site.expect(id, "early: waiting to see what job 1 has left of volume data");
    }
    site.finish(1);
    site.failures.insert(1, "it failed".into());
    site.expect(2, "never: persistent volume data was not created: it failed");
    site.expect(3, "go …");
    site.expect(4, "early: waiting for job 3 to create volume data");
    site.expect(5, "early: waiting for job 3 to create volume data");
}

#[test]
fn a_user_does_not_wait_for_a_later_creator_that_may_depend_on_it() {
    let mut site = queue(&[USE, CREATE, USE]);
    site.remove_volume("data");
    site.set(2, Readiness::Dependent);
    site.expect(1, "never: job 2 creates persistent volume data, … submit the creator first");
    site.expect(3, "early: waiting for job 2 to create volume data");
}
