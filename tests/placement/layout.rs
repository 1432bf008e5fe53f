//! Which rabbits get which allocations.

use warren::internals::model::{Allocation, Allotment, Bytes, Holder, Need, Spread};
use warren::internals::placement::QueueState;

use crate::script::jobdw;
use crate::site::Site;

fn need(label: &str, spread: Spread, gib: u64) -> Need {
    let (rabbit_labels, exclusive) = (Vec::new(), Vec::new());
    Need { directive: 0, label: label.into(), spread, bytes: Bytes::gib(gib), rabbit_labels, exclusive }
}

fn scale(scale: u32) -> Spread {
    Spread::Across { count: None, scale: Some(scale) }
}

fn count(count: u32) -> Spread {
    Spread::Across { count: Some(count), scale: None }
}

fn mgt() -> Need {
    Need { exclusive: vec!["lustre-mgt".into()], ..need("mgtmdt", count(1), 5) }
}

fn submit(site: &mut Site, id: u64, nodes: u32, needs: &[Need]) {
    site.submit(id, nodes, &jobdw("lustre", 1)).needs = Some(needs.to_vec());
}

fn allotments(site: &mut Site, id: u64, nodes: &str, needs: &[Need]) -> Vec<Allotment> {
    let count = site.node_map.cluster.named(nodes).len() as u32;
    submit(site, id, count, needs);
    site.start(id, nodes);
    let QueueState::Holding(claim, _) = &site.jobs[&id].queue_state else { unreachable!() };
    claim.allotments.clone()
}

/// `10GiB: 2 r0, 1 r1` for each need.
fn layout(site: &mut Site, id: u64, nodes: &str, needs: &[Need]) -> Vec<String> {
    let describe = |allotment: &Allotment| {
        let counts: Vec<_> =
            allotment.counts.iter().map(|(rabbit, count)| format!("{count} {rabbit}")).collect();
        format!("{}: {}", allotment.bytes, counts.join(", "))
    };
    allotments(site, id, nodes, needs).iter().map(describe).collect()
}

#[test]
fn each_strategy_count_and_scale_has_its_shape() {
    for (spread, gib, expected) in [
        (Spread::PerNode, 10, "10GiB: 1 r1, 3 r2, 1 r3"),
        (Spread::PerRabbit, 10, "10GiB: 1 r1, 1 r2, 1 r3"),
        (Spread::Single, 10, "10GiB: 1 r2"),
        (count(1), 120, "120GiB: 1 r2"),
        (count(4), 120, "30GiB: 1 r1, 2 r2, 1 r3"),
        (scale(1), 120, "120GiB: 1 r2"),
        (scale(3), 120, "60GiB: 1 r1, 1 r2"),
        (scale(5), 120, "40GiB: 1 r1, 1 r2, 1 r3"),
        (scale(10), 120, "10GiB: 4 r1, 4 r2, 4 r3"),
        (Spread::Across { count: None, scale: None }, 120, "40GiB: 1 r1, 1 r2, 1 r3"),
    ] {
        let mut site = Site::new(4, 4, 1000);
        assert_eq!(layout(&mut site, 1, "n[7-10,12]", &[need("ost", spread, gib)]), [expected], "{spread:?}");
    }
}

#[test]
fn no_allocation_is_under_the_floor() {
    for spread in [Spread::PerNode, Spread::PerRabbit, count(2), scale(5)] {
        assert_eq!(
            layout(&mut Site::new(2, 1, 100), 1, "n[0-1]", &[need("ost", spread, 1)]),
            ["4GiB: 1 r0, 1 r1"]
        );
    }
}

#[test]
fn sizes_are_rounded_up() {
    let osts = allotments(&mut Site::new(3, 1, 100), 1, "n[0-2]", &[need("ost", scale(5), 100)]);
    assert_eq!(osts[0].bytes.0 * 3, Bytes::gib(100).0 + 2);
}

#[test]
fn a_large_job_has_an_ost_on_each_rabbit_but_a_bounded_number_of_mdts() {
    let needs = [need("ost", scale(5), 4000), need("mdt", scale(10), 100)];
    let targets = allotments(&mut Site::new(100, 1, 100), 1, "n[0-99]", &needs);
    let targets: Vec<_> =
        targets.iter().map(|set| (set.counts.len(), set.counts.values().sum::<u32>())).collect();
    assert_eq!(targets, [(100, 100), (32, 32)]);
}

#[test]
fn osts_stay_even_when_space_is_not() {
    for (taken, nodes, gib, expected) in [
        (70, "n[0-1]", 120, "30GiB: 1 r0, 3 r1"),
        (100, "n0", 100, "100GiB: 1 r1"),
        (0, "n0", 300, "100GiB: 1 r0, 1 r1, 1 r2"),
    ] {
        let mut site = Site::new(3, 1, 100);
        site.occupy(Holder::Other, 0, Bytes::gib(taken));
        assert_eq!(layout(&mut site, 1, nodes, &[need("ost", scale(5), gib)]), [expected]);
    }
}

#[test]
fn there_are_fewer_targets_where_the_floor_would_not_let_more_fit() {
    assert_eq!(layout(&mut Site::new(1, 1, 10), 1, "n0", &[need("ost", scale(10), 8)]), ["4GiB: 2 r0"]);
}

#[test]
fn labels_choose_the_rabbits() {
    let fast = |need| Need { rabbit_labels: vec!["tier=fast".into()], ..need };
    let mut site = Site::new(2, 2, 100);
    submit(&mut site, 1, 1, &[fast(need("ost", scale(5), 10))]);
    site.expect(1, "never: there is no space for 10GiB of lustre ost with label tier=fast: …");
    site.edit_rabbit(1, |rabbit| rabbit.labels = ["tier=fast".into()].into());
    assert_eq!(layout(&mut site, 2, "n0", &[fast(need("ost", scale(5), 10))]), ["10GiB: 1 r1"]);
    submit(&mut site, 3, 1, &[fast(need("xfs", Spread::PerNode, 10))]);
    site.expect(3, "go n[2-3]");
}

#[test]
fn exclusive_targets_never_share_a_rabbit_whichever_job_or_tool_made_them() {
    let mut site = Site::new(3, 4, 100);
    let theirs = Allocation {
        holder: Holder::Other,
        rabbit: "r2".into(),
        bytes: Bytes(1),
        exclusive: mgt().exclusive,
    };
    site.machine.allocations = vec![theirs].into();
    let needs = [need("ost", scale(5), 10), mgt()];
    assert_eq!(layout(&mut site, 1, "n0", &needs), ["10GiB: 1 r0", "5GiB: 1 r0"]);
    assert_eq!(layout(&mut site, 2, "n1", &needs), ["10GiB: 1 r0", "5GiB: 1 r1"]);
    submit(&mut site, 3, 1, &needs);
    submit(&mut site, 4, 1, &needs);
    site.expect(3, "wait: … no space for 5GiB of lustre mgtmdt on a rabbit that has no other lustre-mgt");
    site.finish(1);
    site.expect(3, "go anywhere reserved");
    site.expect(4, "wait: …");
}

#[test]
fn one_jobs_exclusive_targets_go_on_different_rabbits_or_it_is_refused() {
    let mut site = Site::new(2, 4, 100);
    submit(&mut site, 1, 1, &[mgt(), mgt(), mgt()]);
    site.expect(1, "never: …");
    assert_eq!(layout(&mut site, 2, "n0", &[mgt(), mgt()]), ["5GiB: 1 r0", "5GiB: 1 r1"]);
}

#[test]
fn a_standalone_mgt_is_one_allocation_on_one_rabbit() {
    let mut site = Site::new(2, 4, 100);
    site.submit(1, 1, "create_persistent type=lustre name=mgs profile=standalone");
    assert_eq!(layout(&mut site, 1, "n4", &[need("mgt", Spread::Single, 5)]), ["5GiB: 1 r1"]);
}
