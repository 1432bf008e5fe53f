//! One random job on one random machine, against a search of every set of nodes.

use std::collections::BTreeMap;

use fastrand::Rng;
use warren::internals::model::{Bytes, Health, Node, NodeSet, NodeState, Rabbit, Size, Spread, Volume};
use warren::internals::placement::{Candidate, QueueState, Verdict};

use crate::random::{self, one_in};
use crate::script::jobdw;
use crate::site::Site;

const SEEDS: u64 = 3000;

struct Case {
    site: Site,
    job: Candidate,
    verdict: Verdict,
}

#[derive(Clone, Copy, PartialEq)]
enum When {
    Now,
    /// With the machine empty and healthy.
    AtBest,
}

impl Case {
    fn new(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let mut site = random::site(rng);
        let mut request = random::request(rng, &site);
        let mut directives: Vec<_> =
            (0..3).filter(|_| one_in(rng, 4)).map(|v| format!("persistentdw name=v{v}")).collect();
        // Such a job has the fewest slices that will do, whether or not they reach a node that it requires.
        if !directives.is_empty() && matches!(request.size, Size::AtLeast(_) | Size::Slots { .. }) {
            request.required.clear();
        }
        let gib = rng.choice([1, 10, 25, 45, 70]).unwrap();
        match rng.u32(..5) {
            0 if directives.is_empty() => {
                directives.push(format!("create_persistent type=xfs capacity={gib}GiB name=new"))
            }
            0 | 1 if !directives.is_empty() => {}
            _ => directives.push(jobdw("xfs", gib)),
        }
        let job = site.submit(1, 0, &directives.join(";"));
        job.spec.request = request;
        for need in job.needs.iter_mut().flatten() {
            need.rabbit_labels.extend(one_in(rng, 6).then(|| "tier=fast".into()));
            need.exclusive.extend(one_in(rng, 10).then(|| "alone".into()));
            need.spread = if one_in(rng, 10) { Spread::PerRabbit } else { Spread::PerNode };
        }
        let job = job.clone();
        let verdict = site.plan().updates.remove(0).verdict;
        Self { site, job, verdict }
    }

    /// Every set of nodes that the scheduler might give the job if Warren left it alone.
    fn grants(&self, when: When) -> impl Iterator<Item = NodeSet> {
        let (cluster, request) = (&self.site.node_map.cluster, &self.job.spec.request);
        let is_open = |node: &Node| {
            node.state == NodeState::Up || (when == When::AtBest && node.state != NodeState::Excluded)
        };
        let open: Vec<_> = (&cluster.those(is_open) & &cluster.matching(&request.filter)).iter().collect();
        let required = cluster.named(&request.required);
        let subset = move |bits: usize| {
            (0..open.len()).filter(|at| bits >> at & 1 == 1).map(|at| open[at]).collect::<NodeSet>()
        };
        let sets = 1 << (&cluster.those(is_open) & &cluster.matching(&request.filter)).len();
        (1..sets).map(subset).filter(move |nodes| required.is_subset(nodes) && self.has_the_size(nodes))
    }

    fn has_the_size(&self, nodes: &NodeSet) -> bool {
        let length = nodes.len() as u32;
        match self.job.spec.request.size {
            Size::Nodes(count) => length == count,
            Size::AtLeast(count) => length >= count,
            Size::Chassis { count, nodes: each } => {
                length == count * each
                    && self.shares(nodes).iter().filter(|share| **share == each).count() == count as usize
            }
            Size::Slots { count, cores, gpus } => {
                let slots = |node: usize| {
                    let node = &self.site.node_map.cluster.nodes()[node];
                    (node.cores / cores).min(node.gpus.checked_div(gpus).unwrap_or(u32::MAX))
                };
                length <= count
                    && nodes.iter().all(|node| slots(node) > 0)
                    && nodes.iter().map(slots).sum::<u32>() >= count
            }
        }
    }

    fn rabbits(&self) -> &[Rabbit] {
        self.site.machine.topology.rabbits()
    }

    fn shares(&self, nodes: &NodeSet) -> Vec<u32> {
        let on = |rabbit: &Rabbit| {
            self.site.node_map.cluster.names(nodes).filter(|node| rabbit.nodes.contains(node)).count()
        };
        self.rabbits().iter().map(|rabbit| on(rabbit) as u32).collect()
    }

    fn volumes(&self) -> impl Iterator<Item = &Volume> {
        self.job.spec.uses().map(|name| &self.site.machine.volumes[name])
    }

    fn ceiling(&self, rabbit: &Rabbit) -> Option<u32> {
        let sliced = self.volumes().filter(|volume| volume.kind.is_sliced());
        sliced.map(|volume| volume.slices.get(&rabbit.name).copied().unwrap_or(0)).min()
    }

    /// Whether the job's storage would work on these nodes.
    fn works_on(&self, nodes: &NodeSet, when: When) -> bool {
        let (shares, needs) = (self.shares(nodes), self.job.needs.as_ref().unwrap());
        let is_wired = shares.iter().sum::<u32>() == nodes.len() as u32;
        let suits = |(rabbit, &share): (&Rabbit, &u32)| {
            let holds_a_volume = self.volumes().any(|volume| volume.slices.contains_key(&rabbit.name));
            let is_sound = (rabbit.health == Health::Ready || (share == 0 && !holds_a_volume))
                && !self.site.node_map.cluster.names(nodes).any(|node| rabbit.unlinked.contains(node));
            let there =
                self.site.machine.allocations.iter().filter(|allocation| allocation.rabbit == rabbit.name);
            let used: Bytes = there.filter(|_| when == When::Now).map(|allocation| allocation.bytes).sum();
            let fits = needs.iter().all(|need| {
                let count = if need.spread == Spread::PerNode { share } else { 1 };
                need.bytes.max(Bytes::gib(4)) * count.into() + used <= rabbit.capacity
                    && need.rabbit_labels.iter().all(|label| rabbit.labels.contains(label))
                    && (need.exclusive.is_empty() || count == 1)
            });
            (is_sound || when == When::AtBest)
                && (share == 0 || fits)
                && self.ceiling(rabbit).is_none_or(|most| share <= most)
        };
        (is_wired || (needs.is_empty() && !self.has_slices()))
            && self.rabbits().iter().zip(&shares).all(suits)
    }

    fn has_slices(&self) -> bool {
        self.ceiling(&self.rabbits()[0]).is_some()
    }

    fn is_on_the_first_slices(&self, nodes: &NodeSet) -> bool {
        let mut left = nodes.len() as u32;
        let is_filled_in_turn = self.rabbits().iter().zip(self.shares(nodes)).all(|(rabbit, share)| {
            let due = self.ceiling(rabbit).unwrap_or(0).min(left);
            left -= due;
            share == due
        });
        !self.has_slices() || (is_filled_in_turn && left == 0)
    }

    /// A job that leaves the number of nodes open has as few slices as will do, and so always the same.
    fn could_run(&self, when: When) -> bool {
        let grants = |when| self.grants(when).filter(|nodes| self.is_on_the_first_slices(nodes));
        let fewest = self.has_slices().then(|| grants(When::AtBest).map(|nodes| nodes.len()).min()).flatten();
        grants(when)
            .any(|nodes| fewest.is_none_or(|fewest| nodes.len() == fewest) && self.works_on(&nodes, when))
    }
}

#[test]
fn every_set_of_nodes_that_a_pick_allows_works_and_is_admitted() {
    let mut tried = 0;
    for seed in 0..SEEDS {
        let case = Case::new(seed);
        let Verdict::Go(pick) = &case.verdict else { continue };
        let is_allowed = |nodes: &NodeSet| pick.nodes.as_ref().is_none_or(|picked| nodes.is_subset(picked));
        let grants: Vec<_> = case.grants(When::Now).filter(is_allowed).collect();
        assert!(!grants.is_empty(), "seed {seed}: the scheduler can make nothing of {pick:?}");
        let mut site = case.site.clone();
        for nodes in grants {
            assert!(case.works_on(&nodes, When::Now), "seed {seed}: {nodes} of {pick:?}");
            let sets_its_own_count = matches!(case.job.spec.request.size, Size::Slots { .. });
            assert!(sets_its_own_count || case.is_on_the_first_slices(&nodes), "seed {seed}: {nodes}");
            site.job(1).queue_state =
                QueueState::Granted(site.node_map.cluster.names(&nodes).cloned().collect());
            let verdict = site.plan().updates.remove(0).verdict;
            assert!(matches!(verdict, Verdict::Admit(..)), "seed {seed}: {nodes}: {verdict:?}");
            tried += 1;
        }
    }
    assert!(tried > SEEDS, "only {tried} sets were tried");
}

#[test]
fn a_job_goes_if_any_nodes_would_do_and_is_refused_only_if_none_ever_could() {
    let mut seen = BTreeMap::<_, u64>::new();
    for seed in 0..SEEDS {
        let case = Case::new(seed);
        let due =
            [(When::Now, "Go"), (When::AtBest, "Wait")].into_iter().find(|(when, _)| case.could_run(*when));
        let (due, told) = (due.map_or("Never", |(_, verdict)| verdict), format!("{:?}", case.verdict));
        assert!(told.starts_with(due), "seed {seed}: {due} was due, not {told}, for {:?}", case.job);
        *seen.entry(due).or_default() += 1;
    }
    assert!(seen.len() == 3 && seen.values().all(|count| *count > SEEDS / 20), "a lopsided sample: {seen:?}");
}

#[test]
fn submission_refuses_just_what_a_plan_would_before_proposal() {
    for seed in 0..SEEDS {
        let Case { mut site, job, .. } = Case::new(seed);
        site.job(1).needs = None;
        let refusal = match site.plan().updates.remove(0).verdict {
            Verdict::Never(reason) => Some(reason),
            _ => None,
        };
        site.finish(1);
        assert_eq!(site.snapshot().check(&job.spec, |_| false).err(), refusal, "seed {seed}");
    }
}
