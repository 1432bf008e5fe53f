//! Random queues on random machines, through random events.

use std::collections::BTreeSet;

use fastrand::Rng;
use warren::internals::model::{Bytes, Need, NodeSet, Size, Spread};
use warren::internals::placement::{QueueState, Readiness, Verdict, plan};

use crate::random::{self, one_in};
use crate::script::jobdw;
use crate::site::Site;

/// Calls `check` with the site before and after each event. Planning has settled in the first, and has
/// not begun in the second.
fn histories(mut check: impl FnMut(u64, &Site, &Site)) {
    for seed in 0..120 {
        let rng = &mut Rng::with_seed(seed);
        let mut site = random::site(rng);
        for id in 1..=40 {
            let before = site.clone();
            happen(rng, &mut site, id);
            check(seed, &before, &site);
            site.settle();
        }
    }
}

fn happen(rng: &mut Rng, site: &mut Site, next_id: u64) {
    let Some(id) = rng.choice(site.jobs.keys()).copied().filter(|_| !one_in(rng, 3)) else {
        return submit(rng, site, next_id);
    };
    let all = site.node_map.cluster.all();
    match (&site.jobs[&id].queue_state, rng.u32(..8)) {
        (QueueState::Leaving, _) | (_, 0) => site.finish(id),
        (QueueState::Queued(Readiness::Held), _) => site.set(id, Readiness::Eligible),
        (QueueState::Queued(_), 1) => site.set(id, Readiness::Held),
        (QueueState::Queued(_), 2..=5) => {
            let job = &site.jobs[&id];
            // Jobs that were not picked for are granted nodes too, as from a stale pick.
            let offered = match &job.verdict {
                Verdict::Go(pick) => pick.nodes.clone().unwrap_or(all),
                _ => all,
            };
            let count = if let Size::Nodes(count) = job.spec.request.size { count } else { 2 };
            let nodes: NodeSet = rng.choose_multiple(offered.iter(), count as usize).into_iter().collect();
            site.grant(id, &site.node_map.cluster.hostlist(&nodes));
        }
        _ => site.busy = all.iter().filter(|_| rng.bool()).collect(),
    }
}

fn submit(rng: &mut Rng, site: &mut Site, id: u64) {
    let gib = rng.choice([1, 5, 10, 15, 25, 45]).unwrap();
    let volume = rng.u32(..3);
    let directives = match rng.u32(..12) {
        0 => format!("create_persistent type=gfs2 capacity={gib}GiB name=v{id}"),
        1 => format!("destroy_persistent name=v{volume}"),
        2 => format!("persistentdw name=v{volume}"),
        3 => format!(
            "persistentdw name=v{volume}; persistentdw name=v{}; {}",
            (volume + 1) % 3,
            jobdw("xfs", gib)
        ),
        4 => format!("{}; {}", jobdw("xfs", gib), jobdw("lustre", 10)),
        5 | 6 => jobdw("lustre", gib),
        _ => jobdw("xfs", gib),
    };
    let request = one_in(rng, 3).then(|| random::request(rng, site));
    let job = site.submit(id, rng.u32(1..=3), &directives);
    job.spec.request = request.unwrap_or(job.spec.request.clone());
    let needs = job.needs.as_mut().unwrap();
    if let Some(ost) = needs.iter().find(|need| need.label == "ost" && rng.bool()) {
        needs.push(Need {
            spread: Spread::Single,
            bytes: Bytes::gib(5),
            exclusive: vec!["mgt".into()],
            ..ost.clone()
        });
    }
}

#[test]
fn claims_and_reservations_never_overcommit_a_rabbit_or_share_what_is_exclusive() {
    let mut nearly_full = 0;
    histories(|seed, site, _| {
        let allotments = site.jobs.values().flat_map(|job| match (&job.queue_state, &job.verdict) {
            (QueueState::Holding(claim, _), _) => &claim.allotments[..],
            (QueueState::Queued(_), Verdict::Go(pick)) => &pick.reserved,
            _ => &[],
        });
        for rabbit in site.machine.topology.rabbits() {
            let here = || allotments.clone().filter_map(|set| Some((set, *set.counts.get(&rabbit.name)?)));
            let others =
                site.machine.allocations.iter().filter(|allocation| allocation.rabbit == rabbit.name);
            let used: Bytes = here()
                .map(|(set, count)| set.bytes * count.into())
                .chain(others.map(|other| other.bytes))
                .sum();
            assert!(used <= rabbit.capacity, "seed {seed}: {used} on {}", rabbit.name);
            assert!(here().filter(|(set, _)| !set.exclusive.is_empty()).count() <= 1, "seed {seed}");
            nearly_full += u32::from(rabbit.capacity - used < Bytes::gib(10));
        }
        let holders = site.jobs.values().filter(|job| matches!(job.queue_state, QueueState::Holding(..)));
        let mut held = BTreeSet::new();
        let mut sliced = holders
            .flat_map(|job| job.spec.uses())
            .filter(|name| site.machine.volumes[*name].kind.is_sliced());
        assert!(sliced.all(|name| held.insert(name)), "seed {seed}: a volume has two holders");
    });
    assert!(nearly_full > 100, "rabbits were nearly full only {nearly_full} times");
}

#[test]
fn planning_again_changes_nothing() {
    histories(|seed, site, _| assert_eq!(site.plan().updates, [], "seed {seed}"));
}

#[test]
fn leaving_settled_jobs_out_changes_no_verdict_while_the_basis_holds() {
    let mut shortcuts = 0;
    histories(|seed, before, site| {
        let partial =
            site.with_inputs(|inputs| plan(inputs, site.jobs.values().filter(|job| !job.is_settled())));
        if partial.basis == before.plan().basis {
            assert_eq!(partial.updates, site.plan().updates, "seed {seed}");
            shortcuts += u32::from(site.jobs.values().any(|job| job.is_settled()));
        }
    });
    assert!(shortcuts > 500, "settled jobs could be left out only {shortcuts} times");
}
