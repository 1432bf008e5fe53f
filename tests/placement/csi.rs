//! Volumes from a CSI pool: its nodes, its driver's topology and its space.

use std::sync::Arc;

use warren::internals::model::{
    Bytes, ClientGroup, Clients, FsType, Health, Pool, PoolName, Rabbit, Segments, hostlist,
};

use crate::script::{USE, jobdw, offline};
use crate::site::Site;

fn zone(name: &str) -> Segments {
    [("zone".into(), name.into())].into()
}

/// Eight nodes with no disks. The pool `r0` has 100 GiB, and these nodes in these zones.
fn site(groups: &[(&str, Option<&str>)]) -> Site {
    let (mut site, name) = (Site::new(1, 8, 100), PoolName::from("r0"));
    let group = |(nodes, place): &(&str, Option<&str>)| ClientGroup {
        nodes: hostlist::expand(nodes).unwrap().into_iter().map(Into::into).collect(),
        place: place.map(zone),
        health: if place.is_some() { Health::Ready } else { Health::silent() },
    };
    let clients = Some(Clients { groups: groups.iter().map(group).collect(), is_for_all: groups.is_empty() });
    site.edit_rabbit(0, |pool| {
        *pool = Rabbit { nodes: Vec::new(), labels: [name.label()].into(), clients, ..pool.clone() }
    });
    site.machine.abilities.pools = vec![Pool { name, is_sliced: false, is_default: false, capacity: None }];
    site.machine.abilities.smallest_allocation = Bytes::ZERO;
    site
}

#[test]
fn a_job_keeps_to_the_pools_nodes_whose_drivers_answer() {
    let mut site = site(&[("n[0-3]", Some("a")), ("n4", None)]);
    (4..=6).for_each(|nodes| _ = site.submit(nodes.into(), nodes, &jobdw("shared", 1)));
    site.expect(4, "go n[0-3]");
    site.expect(
        5,
        "wait: … 4 nodes can be used (n4: for pool r0, unreachable (its agent has not answered yet)…",
    );
    site.expect(6, "never: … 5 nodes can be used (n[5-7]: not in pool r0)");
    site.grant(4, "n[1-4]");
    site.expect(4, "stalled: … n4: for pool r0, unreachable…");
    site.grant(4, "n[0-2,7]");
    site.expect(4, "misplaced: … n7: not in pool r0");
}

#[test]
fn no_job_is_refused_before_any_driver_has_answered() {
    let mut site = site(&[]);
    site.submit(1, 8, &jobdw("shared", 1));
    site.expect(1, "wait: …its agent has not answered yet…");
}

#[test]
fn a_job_that_makes_a_volume_lies_in_one_place() {
    let mut site = site(&[("n[0-2]", Some("a")), ("n[3-7]", Some("b"))]);
    site.submit(1, 1, &jobdw("shared", 1));
    site.submit(2, 2, &jobdw("shared", 1));
    site.submit(3, 6, &jobdw("shared", 1));
    site.expect(1, "go anywhere");
    site.expect(2, "go n[0-2] reserved");
    site.expect(3, "never: the job needs 6 nodes that one shared volume can reach…");
    site.busy = "0-1".parse().unwrap();
    site.expect(2, "go n[3-7] reserved");
    site.grant(2, "n[2-3]");
    site.expect(2, "misplaced: … no one shared volume can reach them all");
}

#[test]
fn jobs_follow_a_persistent_volume_to_its_places_and_share_it() {
    let mut site = site(&[("n[0-2]", Some("a")), ("n[3-5]", Some("b")), ("n[6-7]", Some("c"))]);
    site.volume("data", FsType::Lustre, &[(0, 1)]).places = vec![zone("b"), zone("c")];
    [(1, 4), (2, 1), (3, 6)].into_iter().for_each(|(id, nodes)| _ = site.submit(id, nodes, USE));
    site.start(1, "n[3-6]");
    site.expect(2, "go n[3-7]");
    site.expect(3, "never: … (n[0-2]: out of the reach of volume data)");
    site.edit_rabbit(0, |pool| pool.health = offline());
    site.expect(2, "wait: … volume data is on r0, which is offline");
}

#[test]
fn the_pools_space_is_its_own() {
    let mut site = site(&[("n[0-7]", Some("a"))]);
    // A large disk must not make the pool look roomy.
    let mut rabbits = site.machine.topology.rabbits().to_vec();
    rabbits.push(Rabbit {
        name: "r1".into(),
        capacity: Bytes::gib(9999),
        labels: [].into(),
        clients: None,
        ..rabbits[0].clone()
    });
    site.machine.topology = Arc::new(rabbits.into());
    site.edit_nodes(|_| ());
    [(1, 60), (2, 60), (3, 101)]
        .into_iter()
        .for_each(|(id, gib)| _ = site.submit(id, 1, &jobdw("shared", gib)));
    site.expect(1, "go anywhere reserved");
    site.expect(2, "wait: … no space for 60GiB in pool r0");
    site.expect(3, "never: … pool r0 holds at most 100GiB");
}
