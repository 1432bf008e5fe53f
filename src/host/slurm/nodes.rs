//! Slurm's nodes, and what a job asks of them.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use super::command::{CommandError, run, table};
use super::slurm_conf::SlurmConf;
use crate::model::{Cluster, Filter, Node, NodeSet, NodeState, Request, Size, TooDeep, hostlist};

/// In MiB. No generic resource can have this name.
const MEMORY: &str = "memory (MiB)";

/// Every node in name order, and those that are not idle.
pub(super) fn read(with_reservations: bool) -> Result<(Cluster, NodeSet), CommandError> {
    let mut nodes: BTreeMap<String, (Node, bool)> = BTreeMap::new();
    let fields = ["NodeList", "StateLong", "CPUs", "Features", "PartitionName", "Reason", "Memory", "Gres"];
    for [name, state, cpus, features, partition, reason, memory, gres] in table("sinfo", &["--Node"], fields)?
    {
        let (node, _) = nodes.entry(name.clone()).or_insert_with(|| {
            let features =
                features.split(',').filter(|feature| !feature.is_empty()).map(String::from).collect();
            let node = Node {
                name: name.into(),
                cores: cpus.parse().unwrap_or(1),
                gpus: 0,
                resources: resources(&gres)
                    .chain(memory.parse().map(|mib| (MEMORY.into(), mib)))
                    .fold(BTreeMap::new(), add),
                features,
                state: node_state(&state, reason),
            };
            (node, !state.starts_with("idle"))
        });
        node.features.push(format!("partition:{partition}"));
    }
    if with_reservations {
        for reservation in
            run("scontrol", &["--oneliner", "show", "reservation"])?.lines().map(SlurmConf::parse)
        {
            let name = reservation.get("ReservationName").unwrap_or_default();
            let listed = hostlist::expand(reservation.get("Nodes").unwrap_or_default()).unwrap_or_default();
            let allows_any = reservation.list("Flags").any(|flag| ["FLEX", "ANY_NODES"].contains(&flag));
            for node in if allows_any { nodes.keys().cloned().collect() } else { listed } {
                nodes.entry(node).and_modify(|(node, _)| node.features.push(format!("reservation:{name}")));
            }
        }
    }
    let mut nodes: Vec<_> = nodes.into_values().collect();
    nodes.sort_by(|a, b| hostlist::name_order(&a.0.name, &b.0.name));
    let busy = (0..nodes.len()).filter(|&position| nodes[position].1).collect();
    Ok((nodes.into_iter().map(|(node, _)| node).collect::<Vec<_>>().into(), busy))
}

/// The name and count of each of `gpu:a100:4(S:0,1),gres/nic=2,gres:bandwidth:1K`. One that has a type comes
/// with it and without.
fn resources(list: &str) -> impl Iterator<Item = (String, u64)> {
    let without_sockets: String = list.split(['(', ')']).step_by(2).collect();
    let mut found = Vec::new();
    for item in without_sockets.split(',').filter(|item| !item.is_empty()) {
        let mut words: Vec<_> =
            item.split([':', '=', '/']).filter(|word| !["gres", "no_consume"].contains(word)).collect();
        let count = words[1.min(words.len())..].last().and_then(|word| binary_count(word));
        words.truncate(words.len() - usize::from(count.is_some()));
        found.extend((1..=words.len()).map(|length| (words[..length].join(":"), count.unwrap_or(1))));
    }
    found.into_iter()
}

/// `2K` is 2048. A type may begin with a digit too, such as `1g.5gb`.
fn binary_count(word: &str) -> Option<u64> {
    let is_count = word.trim_end_matches(['K', 'M', 'G', 'T', 'P']).parse::<u64>().is_ok();
    parse_size::Config::new().with_binary().parse_size(word).ok().filter(|_| is_count)
}

fn add(mut totals: BTreeMap<String, u64>, (name, count): (String, u64)) -> BTreeMap<String, u64> {
    *totals.entry(name).or_default() += count;
    totals
}

fn node_state(state: &str, reason: String) -> NodeState {
    let is_any_of = |words: &[&str]| words.iter().any(|word| state.starts_with(word));
    match () {
        () if state.contains('*') || is_any_of(&["down", "unknown", "future", "inval"]) => NodeState::Down,
        () if is_any_of(&["drain", "fail"]) => NodeState::Drained(reason),
        () => NodeState::Up,
    }
}

/// What Slurm says of a job's nodes, at submission or in the queue. Empty is unset.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Wanted {
    pub least: Option<u32>,
    pub most: Option<u32>,
    pub required: String,
    pub excluded: String,
    pub partitions: String,
    pub reservations: String,
    pub features: String,
    /// On each node.
    pub cpus: u32,
    /// Set if the job gave no node count, so that `least` and `most` are only Slurm's estimate.
    pub total_cpus: Option<u32>,
    /// MiB, for each node or for each CPU.
    pub memory: u64,
    /// Generic resources: those for each node, socket or task, and those for the whole job.
    pub gres_each: String,
    pub gres_total: String,
    pub exclusive: bool,
}

impl Wanted {
    pub fn partition_features(&self) -> impl Iterator<Item = String> {
        self.partitions.split_terminator(',').map(|name| format!("partition:{name}"))
    }

    pub fn request(&self) -> Request {
        let listed = hostlist::expand(&self.required).map_or(0, |nodes| nodes.len() as u32);
        // From 23.02, a list longer than the count offers a choice.
        let is_choice = self.most.is_some_and(|most| most < listed);
        let least = self.least.unwrap_or(1).max(if is_choice { 1 } else { listed });
        let any_of = |kind: &str, names: &str| {
            Filter::Any(names.split(',').map(|name| Filter::Feature(format!("{kind}:{name}"))).collect())
        };
        let given = |text: &str| !text.is_empty();
        let filters = [
            given(&self.excluded).then(|| Filter::Not(Arc::new(Filter::Hosts(self.excluded.clone())))),
            given(&self.partitions).then(|| any_of("partition", &self.partitions)),
            given(&self.reservations).then(|| any_of("reservation", &self.reservations)),
            // One that an update has made too deep is left to Slurm.
            given(&self.features).then(|| features(&self.features, self.most.unwrap_or(u32::MAX)).unwrap_or_default()),
            is_choice.then(|| Filter::Hosts(self.required.clone())),
            (self.cpus > 1).then_some(Filter::Fits { cores: self.cpus, gpus: 0 }),
        ];
        let size = match self.total_cpus.map(|total| total.div_ceil(self.cpus.max(1))) {
            Some(count @ 2..) => Size::Slots { count, cores: self.cpus.max(1), gpus: 0 },
            _ if self.most == Some(least) => Size::Nodes(least),
            _ => Size::AtLeast(least),
        };
        // Each node must have one of the job's, and a lone node must have them all.
        let shared = resources(&self.gres_total)
            .map(|(name, all)| (name, if size == Size::Nodes(1) { all } else { 1 }));
        let resources = resources(&self.gres_each).chain(shared).chain([(MEMORY.into(), self.memory)]);
        let resources =
            resources.filter(|(_, least)| *least > 0).map(|(name, least)| Filter::Resource(name, least));
        Request {
            size,
            filter: Filter::All(filters.into_iter().flatten().chain(resources).collect()),
            required: if is_choice { String::new() } else { self.required.clone() },
            shared_cores: (!self.exclusive).then_some(self.cpus.max(1)),
        }
    }
}

/// A `--constraint`, read left to right as Slurm reads it, for a job of at most so many `nodes`. One that would
/// take long to match is left to Slurm.
pub(super) fn features(expression: &str, nodes: u32) -> Result<Filter, TooDeep> {
const MOST_OPERATORS: usize = 256;
    let (filter, _) = sequence(&mut &*expression, Filter::MOST_LEVELS, nodes)?;
    let is_left = expression.matches(['&', '|', ',']).count() > MOST_OPERATORS;
    Ok(if is_left { Filter::default() } else { filter })
}

/// With its depth, to which each bracket and each change of operator adds a level.
fn sequence(rest: &mut &str, most_levels: usize, nodes: u32) -> Result<(Filter, usize), TooDeep> {
    let below = most_levels.checked_sub(1).ok_or(TooDeep)?;
    let (first, mut depth) = operand(rest, below, nodes)?;
    let (mut terms, mut is_any) = (vec![first], false);
    let join = |is_any, terms| if is_any { Filter::Any(terms) } else { Filter::All(terms) };
    while let Some(tail) = rest.strip_prefix(['&', ',', '|']) {
        let continues_any = mem::replace(rest, tail).starts_with('|');
        if terms.len() > 1 && continues_any != is_any {
            (terms, depth) = (vec![join(is_any, terms)], depth + 1);
        }
        let (term, levels) = operand(rest, below, nodes)?;
        terms.push(term);
        (is_any, depth) = (continues_any, depth.max(levels));
        if depth > below {
            return Err(TooDeep);
        }
    }
    *rest = rest.strip_prefix([')', ']']).unwrap_or(rest);
    Ok((join(is_any, terms), depth + 1))
}

fn operand(rest: &mut &str, most_levels: usize, nodes: u32) -> Result<(Filter, usize), TooDeep> {
    let word = |rest: &mut &str| {
        let (word, tail) = rest.split_at(rest.find(['&', '|', ',', ')', ']', '*']).unwrap_or(rest.len()));
        *rest = tail;
        word.to_owned()
    };
    let (filter, depth) = match rest.strip_prefix(['(', '[']) {
        Some(inner) => {
            *rest = inner;
            sequence(rest, most_levels, nodes)?
        }
        None => (Filter::Feature(word(rest)), 0),
    };
    let Some(count) = rest.strip_prefix('*') else { return Ok((filter, depth)) };
    *rest = count;
    // A count of only some of the job's nodes says nothing of any one node, and is left to Slurm.
    let is_every_node = word(rest).parse().is_ok_and(|count: u32| count >= nodes);
    Ok(if is_every_node { (filter, depth) } else { (Filter::default(), 1) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_constraint_selects_what_slurm_would() {
        let node = |(name, features): (&str, &str)| Node {
            name: name.into(),
            cores: 1,
            gpus: 0,
            resources: Default::default(),
            features: features.split(' ').map(String::from).collect(),
            state: NodeState::Up,
        };
        let cluster =
            Cluster::from([("c0", "a"), ("c1", "a b"), ("c2", "b c"), ("c3", "c")].map(node).to_vec());
        let selected = |expression| cluster.matching(&features(expression, 3).unwrap()).to_string();
        assert_eq!(
            ["a&b", "a|c", "b&(a|c)", "[a|b]&c", "a*2", "a*3", "[(a&b)*3&c*1]"].map(selected),
            ["1", "0-3", "1-2", "2", "0-3", "0-1", "1"]
        );
    }

    #[test]
    fn only_brackets_and_changes_of_operator_count_towards_the_limit_on_depth() {
        let alternating = |operators| format!("a{}", &"&a|a".repeat(operators)[..2 * operators]);
        let bracketed = |levels| format!("{}a{}", "(".repeat(levels - 1), ")".repeat(levels - 1));
        for nested in [alternating, bracketed] {
            assert_eq!(
                [32, 33, 64, 100_000].map(|levels| features(&nested(levels), 1).is_ok()),
                [true, false, false, false]
            );
        }
        assert!(matches!(features(&["(a&b)"; 100].join("|"), 1), Ok(Filter::Any(terms)) if terms.len() == 100));
    }

    #[test]
    fn a_count_is_exact_only_if_slurm_cannot_exceed_it() {
        let size = |least, most, required: &str| {
            Wanted { least, most, required: required.into(), ..Wanted::default() }.request().size
        };
        assert_eq!(size(Some(2), Some(2), ""), Size::Nodes(2));
        assert_eq!(size(Some(2), Some(4), ""), Size::AtLeast(2));
        assert_eq!(size(None, None, "c[0-2]"), Size::AtLeast(3));
        assert_eq!(size(Some(1), Some(1), "c[0-2]"), Size::Nodes(1));
    }

    #[test]
    fn tasks_without_a_node_count_are_packed_as_slurm_likes() {
        let wanted =
            Wanted { least: Some(4), most: Some(4), cpus: 2, total_cpus: Some(16), ..Wanted::default() };
        assert_eq!(wanted.request().size, Size::Slots { count: 8, cores: 2, gpus: 0 });
    }

    #[test]
    fn generic_resources_are_read_as_every_release_writes_them() {
        let read = |list| {
            Vec::from_iter(
                resources(list)
                    .fold(BTreeMap::new(), add)
                    .iter()
                    .map(|(name, count)| format!("{name}={count}")),
            )
        };
        assert_eq!(
            read("gpu:a100:4(S:0,1),gpu:1g.5gb:2,disk:no_consume:1K"),
            ["disk=1024", "gpu=6", "gpu:1g.5gb=2", "gpu:a100=4"]
        );
        assert_eq!(["gres:gpu:2", "gres/gpu:2", "gres/gpu=2"].map(read), [["gpu=2"]; 3]);
        assert_eq!(read("gres:gpu:a100,gres/nic"), ["gpu=1", "gpu:a100=1", "nic=1"]);
    }

    #[test]
    fn an_unresponsive_node_is_down_whatever_else_it_is() {
        assert_eq!(node_state("drained*", "x".into()), NodeState::Down);
        assert_eq!(node_state("draining", "x".into()), NodeState::Drained("x".into()));
        assert_eq!(node_state("idle~", String::new()), NodeState::Up);
    }
}
