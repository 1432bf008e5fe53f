//! How long placement takes on El Capitan, and on a machine and a queue a tenth of the size.
//!
//! Prints `name<TAB>value<TAB>unit` for each figure, which is the median of several runs. Given a `state_dir`,
//! it only writes there the snapshot of El Capitan that a submission to Slurm reads.

#![allow(clippy::unwrap_used)]

#[path = "../tests/support/site.rs"]
mod site;

use std::hint::black_box;
use std::time::Instant;

use site::{Site, spec};
use warren::internals::SnapshotFile;
use warren::internals::engine::Store;
use warren::internals::model::{FsType, Request};
use warren::internals::runtime::now;

const RUNS: usize = 15;
const NODES_PER_RABBIT: usize = 16;
const TUOLUMNE: usize = 72;
const EL_CAPITAN: usize = 696;

const PLAIN: &str = "jobdw type=xfs capacity=100GiB name=scratch";
/// A rabbit has room for one of these.
const LARGE: &str = "jobdw type=xfs capacity=20TiB name=scratch";

/// With 1,000 volumes, of which `whole` has a slice for every node.
fn machine(rabbits: usize) -> Site {
    let mut site = Site::new(rabbits, NODES_PER_RABBIT, 30 << 10);
    for volume in 1..1000 {
        site.volume(&format!("v{volume}"), FsType::Xfs, &[(volume % rabbits, 2)]);
    }
    let everywhere: Vec<_> = (0..rabbits).map(|rabbit| (rabbit, NODES_PER_RABBIT as u32)).collect();
    site.volume("whole", FsType::Xfs, &everywhere);
    site
}

fn median_seconds<T>(work: impl Fn() -> T) -> f64 {
    let time = |_| {
        let start = Instant::now();
        black_box(work());
        start.elapsed().as_secs_f64()
    };
    let mut times: Vec<_> = (0..RUNS).map(time).collect();
    times.sort_by(f64::total_cmp);
    times[RUNS / 2]
}

/// A whole plan for one new job, with every third node busy, and the check at its submission.
fn one_placement() {
    let mut idle = machine(EL_CAPITAN);
    idle.busy = idle.node_map.cluster.all().iter().step_by(3).collect();
    let snapshot = idle.snapshot();
    for (kind, directives) in [
        ("jobdw", PLAIN),
        ("lustre", "jobdw type=lustre capacity=10TiB name=scratch"),
        ("create", "create_persistent type=xfs capacity=100GiB name=new"),
        ("use", "persistentdw name=whole"),
    ] {
        for nodes in [1, 1000, (EL_CAPITAN * NODES_PER_RABBIT) as u32] {
            let mut site = idle.clone();
            site.submit(1, nodes, directives);
            println!("placement.one.{kind}.{nodes}_nodes\t{:.3}\tms", median_seconds(|| site.plan()) * 1e3);
            let spec = spec(1, Request::nodes(nodes), directives);
            let checked = median_seconds(|| snapshot.check(&spec, |_| false).unwrap());
            println!("placement.submit.{kind}.{nodes}_nodes\t{:.3}\tms", checked * 1e3);
        }
    }
}

/// A plan of a whole queue that has been planned before, divided by the number of jobs.
fn growth() {
    for (kind, directives) in
        [("jobdw", PLAIN), ("short_of_space", LARGE), ("one_volume", "persistentdw name=v1")]
    {
        for (rabbits, jobs) in
            [(TUOLUMNE, 1000), (TUOLUMNE, 10_000), (EL_CAPITAN, 1000), (EL_CAPITAN, 10_000)]
        {
            let mut site = machine(rabbits);
            for id in 0..jobs {
                site.submit(id, 1, directives);
            }
            site.settle();
            let (nodes, each) = (rabbits * NODES_PER_RABBIT, median_seconds(|| site.plan()) / jobs as f64);
            println!("placement.per_job.{kind}.{nodes}_nodes.{jobs}_jobs\t{:.3}\tus", each * 1e6);
        }
    }
}

fn main() {
    if let Some(state_dir) = std::env::args().nth(1).filter(|argument| !argument.starts_with('-')) {
        Store::directory(state_dir.as_ref()).unwrap();
        let (file, snapshot) =
            (SnapshotFile::in_state_dir(state_dir.as_ref()), machine(EL_CAPITAN).snapshot());
        return file.write(&snapshot).and_then(|()| file.confirm(&snapshot, now())).unwrap();
    }
    one_placement();
    growth();
}
