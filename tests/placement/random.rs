//! Small machines and requests, drawn from a seed.

use fastrand::Rng;
use warren::internals::model::{Bytes, Filter, FsType, Holder, NodeState, Request, Size};

use crate::script::offline;
use crate::site::Site;

pub fn one_in(rng: &mut Rng, odds: u32) -> bool {
    rng.u32(..odds) == 0
}

/// At most nine nodes, and volumes `v0` and `v1`, which are sliced, and `v2`, which is lustre.
pub fn site(rng: &mut Rng) -> Site {
    let rabbits = rng.usize(1..=3);
    let mut site = Site::new(rabbits, rng.usize(2..=3), 100);
    for rabbit in 0..rabbits {
        site.edit_rabbit(rabbit, |rabbit| {
            rabbit.nodes.truncate(if one_in(rng, 4) { rng.usize(1..=2) } else { 3 });
            rabbit.unlinked = rabbit.nodes.iter().filter(|_| one_in(rng, 20)).cloned().collect();
            rabbit.capacity = Bytes::gib(rng.choice([60, 100, 200]).unwrap());
            rabbit.labels.extend((!one_in(rng, 3)).then(|| "tier=fast".into()));
            if one_in(rng, 12) {
                rabbit.health = offline();
            }
        });
        site.occupy(Holder::Other, rabbit, Bytes::gib(rng.choice([0, 0, 10, 24]).unwrap()));
    }
    site.edit_nodes(|nodes| {
        for node in nodes {
            (node.cores, node.gpus) = (rng.choice([1, 2, 4, 4, 4]).unwrap(), rng.u32(..3));
            node.features.extend((!one_in(rng, 4)).then(|| "batch".into()));
            node.state = match rng.u32(..30) {
                0 => NodeState::Down,
                1 => NodeState::Drained("fan".into()),
                2 => NodeState::Excluded,
                _ => NodeState::Up,
            };
        }
    });
    for (name, kind) in [("v0", FsType::Xfs), ("v1", FsType::Gfs2), ("v2", FsType::Lustre)] {
        let (home, topology) = (rng.usize(..rabbits), site.machine.topology.clone());
        let slices_on = |rabbit: usize| {
            let most = topology.rabbits()[rabbit].nodes.len() as u32;
            (rabbit == home || rng.bool()).then(|| (rabbit, rng.u32(1..=most)))
        };
        site.volume(name, kind, &(0..rabbits).filter_map(slices_on).collect::<Vec<_>>());
    }
    site.busy = site.node_map.cluster.all().iter().filter(|_| one_in(rng, 3)).collect();
    site
}

pub fn request(rng: &mut Rng, site: &Site) -> Request {
    let cluster = &site.node_map.cluster;
    let size = match rng.u32(..6) {
        0 => Size::AtLeast(rng.u32(1..=3)),
        1 => Size::Chassis { count: rng.u32(1..=2), nodes: rng.u32(1..=2) },
        2 | 3 => Size::Slots { count: rng.u32(1..=8), cores: rng.u32(1..=2), gpus: one_in(rng, 4).into() },
        _ => Size::Nodes(rng.u32(1..=4)),
    };
    let filter = match rng.u32(..8) {
        0 => Filter::Feature("batch".into()),
        1 => Filter::Not(Filter::Hosts(format!("n{}", rng.u32(..9))).into()),
        2 => Filter::Any(vec![Filter::Fits { cores: 4, gpus: 0 }, Filter::Positions((0..3).collect())]),
        _ => Filter::default(),
    };
    let most_required = match size {
        Size::Nodes(count) | Size::AtLeast(count) | Size::Slots { count, .. } => count,
        Size::Chassis { count, nodes } => count * nodes,
    };
    let required = if one_in(rng, 4) { rng.usize(1..=2).min(most_required as usize) } else { 0 };
    let required = rng.choose_multiple(cluster.all().iter(), required).into_iter().collect();
    Request { size, filter, required: cluster.hostlist(&required), shared_cores: one_in(rng, 6).then_some(1) }
}
