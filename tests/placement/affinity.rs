//! A job lands where its volumes are.

use warren::internals::model::{FsType, Size, Topology};
use warren::internals::placement::{Verdict, explain};

use crate::script::{USE, hosts, jobdw};
use crate::site::Site;

fn with_volume(kind: FsType, slices: &[(usize, u32)]) -> Site {
    let mut site = Site::new(3, 4, 1000);
    site.volume("data", kind, slices);
    site
}

#[test]
fn a_job_waits_for_its_volumes_rabbit_though_the_others_stand_idle() {
    let mut site = with_volume(FsType::Gfs2, &[(1, 2)]);
    site.busy = "4-7".parse().unwrap();
    site.submit(1, 2, USE);
    site.expect(1, "go n[4-7]");
}

#[test]
fn persistent_lustre_is_used_from_anywhere_by_any_number_of_jobs() {
    let mut site = with_volume(FsType::Lustre, &[(1, 1)]);
    site.submit(1, 4, USE);
    site.submit(2, 8, USE);
    site.start(1, "n[0-3]");
    site.expect(2, "go anywhere");
    site.start(2, "n[4-11]");
}

#[test]
fn a_job_gets_exactly_the_first_slices_and_is_refused_if_there_are_too_few() {
    for (nodes, expected) in [
        (1, "go n[0-3]"),
        (2, "go n[0-3]"),
        (3, "go n[0-1,4]"),
        (
            4,
            "never: the job needs 4 nodes but can have at most 3: volume data has 3 slices (2 on r0, 1 on r1)",
        ),
    ] {
        let mut site = with_volume(FsType::Xfs, &[(0, 2), (1, 1)]);
        site.submit(1, nodes, USE);
        site.expect(1, expected);
    }
}

#[test]
fn the_first_slices_go_by_rabbit_number_and_the_job_is_told_that_it_sees_only_those() {
    let mut site = Site::new(11, 1, 1000);
    site.volume("data", FsType::Xfs, &[(10, 1), (2, 1)]);
    let spec = site.submit(1, 1, USE).spec.clone();
    site.expect(1, "go n2");
    assert_eq!(
        site.snapshot().notices(&spec, 1).iter().map(ToString::to_string).collect::<Vec<_>>(),
        ["the job has 1 node, so it sees only the first 1 of the 2 slices of volume data"]
    );
    assert!(site.snapshot().notices(&spec, 2).is_empty());
}

#[test]
fn granted_nodes_are_checked_again() {
    for (nodes, expected) in [
        ("n[2-3,6-7]", "admit"),
        ("n[0-2,4]", "misplaced: the job was given n[0-2,4], but it may have 2 nodes on r0: …"),
        ("n[0-1,8-9]", "misplaced: … it may have 0 nodes on r2: …"),
        ("n[0-1,4],login", "misplaced: … login cannot reach any storage of that kind"),
    ] {
        let mut site = with_volume(FsType::Xfs, &[(0, 2), (1, 2)]);
        site.submit(1, 4, USE);
        site.grant(1, nodes);
        site.expect(1, expected);
    }
}

#[test]
fn a_node_with_no_rabbit_takes_lustre_if_dws_knows_it_and_never_a_container() {
    let contained = format!("{USE};container name=box profile=any");
    for (directives, picked, granted) in [
        (USE, "go n[0-4]", ["admit", "misplaced: … n5 cannot reach any storage of that kind"]),
        (&contained, "go n[0-3]", ["misplaced: … n4 cannot reach any storage of that kind", "misplaced: …"]),
    ] {
        let mut site = Site::new(2, 4, 1000);
        site.volume("data", FsType::Lustre, &[(0, 1)]);
        let wired = Topology::from(site.machine.topology.rabbits()[..1].to_vec());
        site.machine.topology = wired.with_external_nodes(["n4".into()].into()).into();
        site.machine.abilities.containers = true;
        site.edit_nodes(|_| ());
        site.submit(1, 1, directives);
        site.expect(1, picked);
        for (node, expected) in ["n4", "n5"].into_iter().zip(granted) {
            site.submit(1, 1, directives);
            site.grant(1, node);
            site.expect(1, expected);
        }
    }
}

#[test]
fn a_copy_between_a_persistent_lustre_volume_and_slices_is_refused_or_told_where_it_goes() {
    let mut site = with_volume(FsType::Lustre, &[(0, 1)]);
    let job = |copy| {
        format!("{USE};{};{copy} source=$DW_PERSISTENT_data destination=$DW_JOB_scratch", jobdw("xfs", 1))
    };
    let spec = site.submit(1, 1, &job("copy_in")).spec.clone();
    assert!(site.snapshot().notices(&spec, 1)[0].to_string().contains("SLICE/PATH (#DW copy_in"));
    site.submit(2, 1, &job("copy_out"));
    site.expect(2, "never: persistent volume data …nor a copy_out from one to slices");
}

#[test]
fn every_volumes_ceiling_holds() {
    for (other, nodes, expected) in [
        (&[(1, 1), (2, 4)][..], 1, "go n[4-7]"),
        (&[(1, 1), (2, 4)], 2, "never: the job needs 2 nodes but can have at most 1: …"),
        (&[(2, 4)], 1, "never: the job needs 1 node but can have at most 0: …"),
    ] {
        let mut site = with_volume(FsType::Xfs, &[(0, 2), (1, 2)]);
        site.volume("other", FsType::Raw, other);
        site.submit(1, nodes, "persistentdw name=data; persistentdw name=other");
        site.expect(1, expected);
    }
}

#[test]
fn the_jobs_own_constraints_hold_too() {
    for (allowed, required, expected) in [
        ("n[1-3,6-7]", "", "go n[1-2,6]"),
        ("n[0-11]", "n[3,7]", "go n[0,3,7]"),
        (
            "n[4-11]",
            "",
            "never: the job needs 2 nodes on r0 for volume data, and 0 nodes can be used (n[0-3]: outside …",
        ),
        ("n[0-11]", "n8", "never: the job requires n8: out of the reach of the first slices of data"),
        ("n[0-11]", "n[4-5]", "never: the job requires 2 nodes of r1 but can have 1: …"),
    ] {
        let mut site = with_volume(FsType::Xfs, &[(0, 2), (1, 2)]);
        let request = &mut site.submit(1, 3, USE).spec.request;
        (request.filter, request.required) = (hosts(allowed), required.into());
        site.expect(1, expected);
    }
}

#[test]
fn every_kind_of_size_keeps_to_the_slices() {
    for (size, expected) in [
        (Size::AtLeast(1), "go n0"),
        (Size::Slots { count: 9, cores: 1, gpus: 0 }, "go n[0-1,4]"),
        (
            Size::Slots { count: 17, cores: 1, gpus: 0 },
            "never: the job needs 5 nodes but can have at most 4: …",
        ),
        (Size::Chassis { count: 2, nodes: 2 }, "go n[0-1,4-5]"),
        (Size::Chassis { count: 1, nodes: 3 }, "never: the job needs 3 nodes on each chassis, but …"),
    ] {
        let mut site = with_volume(FsType::Xfs, &[(0, 2), (1, 2)]);
        site.submit(1, 0, USE).spec.request.size = size;
        site.expect(1, expected);
    }
}

#[test]
fn one_small_node_does_not_make_a_job_of_cores_look_too_large() {
    let mut site = Site::new(1, 2, 1000);
    site.edit_nodes(|nodes| nodes[0].cores = 1);
    site.submit(1, 0, &jobdw("xfs", 10)).spec.request.size = Size::Slots { count: 5, cores: 1, gpus: 0 };
    site.submit(2, 0, &jobdw("xfs", 10)).spec.request.size = Size::Slots { count: 6, cores: 1, gpus: 0 };
    site.expect(1, "go anywhere");
    site.expect(2, "never: the job needs 6 slots of 1 core, and 2 nodes can be used");
}

#[test]
fn a_volume_whose_slices_are_unknown_is_waited_for() {
    let mut site = with_volume(FsType::Xfs, &[]);
    site.submit(1, 1, USE);
    site.expect(1, "early: waiting for volume data, whose place is not known yet");
}

#[test]
fn a_dry_run_accounts_for_every_node_once() {
    let mut site = Site::new(3, 4, 1000);
    site.edit_rabbit(0, |rabbit| rabbit.health = crate::script::offline());
    site.edit_rabbit(1, |rabbit| rabbit.capacity.0 /= 1000);
    let new_job = site.submit(1, 2, &jobdw("xfs", 10)).clone();
    let (verdict, nodes, exclusions) = site.with_inputs(|inputs| explain(inputs, [], &new_job));
    let exclusions: Vec<_> = exclusions
        .iter()
        .map(|barred| format!("{} {:.14}", barred.nodes, barred.reason.to_string()))
        .collect();
    assert!(matches!(verdict, Verdict::Go(_)));
    assert_eq!(nodes.to_string(), "8-11");
    assert_eq!(exclusions, ["0-3 r0 is offline", "4-7 short of space"]);
}
