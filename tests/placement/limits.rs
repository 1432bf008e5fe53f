//! What a site refuses wherever the job would go. Submission refuses it in the same words as a plan.

use warren::internals::model::{Bytes, FsType, Request};
use warren::internals::placement::Verdict;

use crate::script::{CREATE, DESTROY, USE, jobdw};
use crate::site::{OWNER, Site, spec};

#[track_caller]
fn expect(site: &Site, nodes: u32, directives: &str, expected: &str) {
    let mut site = site.clone();
    site.settle();
    let at_submission = site.snapshot().check(&spec(99, Request::nodes(nodes), directives), |_| false);
    site.submit(99, nodes, directives);
    site.expect(99, expected);
    match &site.jobs[&99].verdict {
        Verdict::Never(reason) => assert_eq!(at_submission.as_ref(), Err(reason)),
        _ => assert_eq!(at_submission, Ok(())),
    }
}

#[test]
fn maximums_are_for_each_node_and_type() {
    let mut site = Site::new(2, 4, 1000);
    site.policy.maximums = [(FsType::Xfs, Bytes::gib(10)), (FsType::Lustre, Bytes::gib(10))].into();
    let twice = format!("{0}; {0}", jobdw("xfs", 6));
    for (nodes, directives, expected) in [
        (4, jobdw("xfs", 10), "go …"),
        (
            4,
            jobdw("xfs", 11),
            "never: the job asks for 11GiB of xfs a node on 4 nodes; the limit is 10GiB (policy.maximums.xfs)",
        ),
        (4, twice, "never: the job asks for 12GiB of xfs …"),
        (4, jobdw("gfs2", 11), "go …"),
        (4, jobdw("lustre", 40), "go …"),
        (2, jobdw("lustre", 40), "never: the job asks for 20GiB of lustre a node on 2 nodes; …"),
        (1, "create_persistent type=xfs capacity=11GiB name=big".into(), "never: … (policy.maximums.xfs)"),
    ] {
        expect(&site, nodes, &directives, expected);
    }
}

#[test]
fn a_users_limit_counts_their_own_volumes_made_and_pending_once_each() {
    let mut site = Site::new(2, 4, 1000);
    site.policy.persistent_per_user = Some(Bytes::gib(38));
    site.volume("mine", FsType::Xfs, &[(0, 2)]);
    site.volume("theirs", FsType::Xfs, &[(0, 4)]).owner = OWNER + 1;
    site.submit(1, 1, "create_persistent type=xfs capacity=10GiB name=pending");
    for is_being_made in [false, true] {
        if is_being_made {
            site.start(1, "n0");
            site.volume("pending", FsType::Xfs, &[(0, 1)]);
        }
        expect(&site, 2, CREATE, "go …");
        expect(
            &site,
            3,
            CREATE,
            "never: you have 18GiB of persistent storage and ask for 30GiB more; the limit is 38GiB …",
        );
        expect(&site, 3, &jobdw("xfs", 100), "go …");
    }
}

#[test]
fn a_site_can_keep_creation_to_its_administrators() {
    let mut site = Site::new(1, 4, 1000);
    site.policy.only_creator = Some(OWNER);
    expect(&site, 1, CREATE, "go …");
    site.policy.only_creator = Some(OWNER + 1);
    expect(&site, 1, CREATE, "never: only an administrator may use create_persistent …");
}

#[test]
fn sharing_lets_others_use_a_volume_but_never_destroy_it() {
    for (shared, job, expected) in [
        (
            false,
            USE,
            "never: persistent volume data belongs to uid 7, and only its owner may use it or share it",
        ),
        (false, DESTROY, "never: … only its owner may destroy it"),
        (true, USE, "go n[0-3]"),
        (true, DESTROY, "never: … only its owner may destroy it"),
    ] {
        let mut site = Site::new(2, 4, 1000);
        let volume = site.volume("data", FsType::Xfs, &[(0, 1)]);
        (volume.owner, volume.shared) = (7, shared);
        expect(&site, 1, job, expected);
    }
}

#[test]
fn what_can_never_work_is_refused_at_submission() {
    let mut site = Site::new(2, 4, 100);
    site.volume("data", FsType::Raw, &[(0, 1)]);
    site.machine.abilities.containers = false;
    for (nodes, directives, expected) in [
        (1, "persistentdw name=date", "never: there is no persistent volume date; did you mean data?"),
        (2, USE, "never: the job needs 2 nodes but can have at most 1: …"),
        (9, &jobdw("xfs", 1), "never: the job needs 9 nodes, and 8 nodes can be used"),
        (
            3,
            &jobdw("xfs", 51),
            "never: there is no space for 51GiB a node on 3 nodes: the rabbits hold 200GiB in all, the largest 100GiB",
        ),
        (1, &jobdw("lustre", 201), "never: there is no space for 201GiB of lustre ost: …"),
        (
            1,
            &format!("{USE}; copy_in source=/in destination=$DW_PERSISTENT_data"),
            "never: persistent volume data is raw, …",
        ),
        (1, "container name=c profile=p", "never: this site's storage cannot run a container; …"),
    ] {
        expect(&site, nodes, directives, expected);
    }
}

#[test]
fn submission_accepts_a_name_that_it_is_unsure_of() {
    let snapshot = Site::new(1, 4, 100).snapshot();
    let user = spec(1, Request::nodes(1), USE);
    assert!(snapshot.check(&user, |_| false).is_err());
    assert_eq!(snapshot.check(&user, |_| true), Ok(()));
}
