//! A machine and its queue, with the real planner and nothing else, for placement's tests and benchmark.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use warren::internals::model::{
    Abilities, Allocation, Bytes, Cluster, FsType, Health, Holder, JobId, Machine, Node, NodeSet, NodeState,
    Owner, Rabbit, Request, Scheduler, Topology, Volume, VolumeState,
};
use warren::internals::placement::{
    Candidate, NodeMap, Plan, PlanInputs, Policy, QueueState, Readiness, Seniority, Snapshot, Spec, Verdict,
    estimate, plan,
};

pub const OWNER: u32 = 1000;

/// Rabbits are `r0`, `r1`, ..., and nodes `n0`, `n1`, ...
#[derive(Clone)]
pub struct Site {
    pub machine: Machine,
    pub node_map: Arc<NodeMap>,
    pub busy: NodeSet,
    pub policy: Policy,
    pub jobs: BTreeMap<u64, Candidate>,
    pub failures: BTreeMap<u64, String>,
}

/// A job of [`OWNER`]'s, whose id is also its place in the order of submission. `;` separates directives.
pub fn spec(id: u64, request: Request, directives: &str) -> Spec {
    Spec {
        id: JobId(id),
        label: id.to_string(),
        workflow: Scheduler::Slurm.workflow(JobId(id)),
        seniority: Seniority([id, 0, 0]),
        owner: Owner { uid: OWNER, gid: OWNER },
        directives: directives.split(';').map(|text| format!("#DW {text}").parse().unwrap()).collect(),
        request,
        upstream: BTreeSet::new(),
        symbols: None,
    }
}

impl Site {
    /// So many rabbits, each with so many `nodes` of four cores, and so many GiB.
    pub fn new(rabbits: usize, nodes: usize, gib: u64) -> Self {
        let name = |node: usize| format!("n{node}").into();
        let rabbit = |rabbit: usize| Rabbit {
            name: format!("r{rabbit}").into(),
            nodes: (rabbit * nodes..(rabbit + 1) * nodes).map(name).collect(),
            unlinked: BTreeSet::new(),
            capacity: Bytes::gib(gib),
            health: Health::Ready,
            labels: BTreeSet::new(),
            clients: None,
        };
        let node = |node| Node {
            name: name(node),
            cores: 4,
            gpus: 0,
            resources: Default::default(),
            features: Vec::new(),
            state: NodeState::Up,
        };
        let topology = Arc::new(Topology::from((0..rabbits).map(rabbit).collect::<Vec<_>>()));
        let cluster = Arc::new(Cluster::from((0..rabbits * nodes).map(node).collect::<Vec<_>>()));
        let abilities = Abilities {
            containers: true,
            copies_every_slice: true,
            smallest_allocation: Bytes::gib(4),
            ..Abilities::default()
        };
        Self {
            machine: Machine { topology: topology.clone(), abilities, ..Machine::default() },
            node_map: Arc::new(NodeMap::new(topology, cluster)),
            busy: NodeSet::default(),
            policy: Policy::default(),
            jobs: BTreeMap::new(),
            failures: BTreeMap::new(),
        }
    }

    /// Adds a volume of [`OWNER`]'s with so many `slices`, of 4 GiB each, on each numbered rabbit.
    pub fn volume(&mut self, name: &str, kind: FsType, slices: &[(usize, u32)]) -> &mut Volume {
        let size = |count: u32| Bytes::gib(4) * count.into();
        slices
            .iter()
            .for_each(|&(rabbit, count)| self.occupy(Holder::Volume(name.into()), rabbit, size(count)));
        let volume = Volume {
            identity: format!("{name}-{}", self.machine.allocations.len()),
            kind,
            owner: OWNER,
            shared: false,
            state: VolumeState::Active,
            slices: slices.iter().map(|&(rabbit, count)| (format!("r{rabbit}").into(), count)).collect(),
            bytes: slices.iter().map(|&(_, count)| size(count)).sum(),
            outside_users: Vec::new(),
            places: Vec::new(),
            details: Default::default(),
        };
        let volumes = Arc::make_mut(&mut self.machine.volumes);
        volumes.insert(name.into(), volume);
        volumes.get_mut(name).unwrap()
    }

    pub fn occupy(&mut self, holder: Holder, rabbit: usize, bytes: Bytes) {
        let allocation =
            Allocation { holder, rabbit: format!("r{rabbit}").into(), bytes, exclusive: Vec::new() };
        Arc::make_mut(&mut self.machine.allocations).push(allocation);
    }

    /// Queues an eligible job whose Proposal is done.
    pub fn submit(&mut self, id: u64, nodes: u32, directives: &str) -> &mut Candidate {
        let spec = spec(id, Request::nodes(nodes), directives);
        let needs = Some(estimate(&spec.directives, &self.machine.abilities.pools));
        self.jobs.entry(id).or_insert(Candidate { needs, ..Candidate::new(spec, Readiness::Eligible) })
    }

    pub fn with_inputs<T>(&self, work: impl FnOnce(PlanInputs) -> T) -> T {
        let Self { machine, node_map, busy, policy, .. } = self;
        work(PlanInputs {
            machine,
            node_map,
            busy,
            policy,
            failures: &|id| self.failures.get(&id.0).cloned(),
        })
    }

    pub fn plan(&self) -> Plan {
        self.with_inputs(|inputs| plan(inputs, self.jobs.values()))
    }

    pub fn snapshot(&self) -> Snapshot {
        let (abilities, policy) = (self.machine.abilities.clone(), self.policy.clone());
        Snapshot { node_map: self.node_map.clone(), registry: self.plan().registry, abilities, policy }
    }

    /// Takes in a plan as the lifecycle does. True if any job's queue state changed, which calls for another.
    pub fn apply_update(&mut self, plan: Plan) -> bool {
        let mut moved = false;
        for update in plan.updates {
            let job = self.jobs.get_mut(&update.id.0).unwrap();
            let queue_state = match &update.verdict {
                Verdict::Admit(claim, claim_kind) => QueueState::Holding(claim.clone(), claim_kind.clone()),
                Verdict::Never(_) => QueueState::Leaving,
                _ => job.queue_state.clone(),
            };
            moved |= queue_state != job.queue_state;
            (job.queue_state, job.verdict, job.bindings) = (queue_state, update.verdict, update.bindings);
        }
        moved
    }

    pub fn settle(&mut self) {
        while self.apply_update(self.plan()) {}
    }
}
