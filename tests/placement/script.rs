//! What a test does to a site, and what it expects of the verdicts.

use std::sync::Arc;

use warren::internals::model::{Filter, Health, Node, Rabbit, hostlist};
use warren::internals::placement::{Candidate, ClaimKind, NodeMap, QueueState, Readiness, Verdict};

use crate::site::Site;

pub const USE: &str = "persistentdw name=data";
pub const READ: &str = "persistentdw name=data access=ro";
pub const FILL: &str = "persistentdw name=data; copy_in source=/lus/in destination=$DW_PERSISTENT_data";
pub const CREATE: &str = "create_persistent type=gfs2 capacity=10GiB name=data";
pub const DESTROY: &str = "destroy_persistent name=data";

pub fn jobdw(kind: &str, gib: u64) -> String {
    format!("jobdw type={kind} capacity={gib}GiB name=scratch")
}

pub fn hosts(hosts: &str) -> Filter {
    Filter::Hosts(hosts.into())
}

pub fn offline() -> Health {
    Health::Unfit { state: "offline".into(), reason: String::new() }
}

impl Site {
    pub fn edit_rabbit(&mut self, rabbit: usize, change: impl FnOnce(&mut Rabbit)) {
        let mut rabbits = self.machine.topology.rabbits().to_vec();
        change(&mut rabbits[rabbit]);
        self.machine.topology = Arc::new(rabbits.into());
        self.node_map = Arc::new(NodeMap::new(self.machine.topology.clone(), self.node_map.cluster.clone()));
    }

    pub fn edit_nodes(&mut self, change: impl FnOnce(&mut Vec<Node>)) {
        let mut nodes = self.node_map.cluster.nodes().to_vec();
        change(&mut nodes);
        self.node_map = Arc::new(NodeMap::new(self.machine.topology.clone(), Arc::new(nodes.into())));
    }

    pub fn remove_volume(&mut self, name: &str) {
        Arc::make_mut(&mut self.machine.volumes).remove(name);
    }

    pub fn job(&mut self, id: u64) -> &mut Candidate {
        self.jobs.get_mut(&id).unwrap()
    }

    pub fn set(&mut self, id: u64, readiness: Readiness) {
        self.job(id).queue_state = QueueState::Queued(readiness);
    }

    pub fn grant(&mut self, id: u64, nodes: &str) {
        let nodes = hostlist::expand(nodes).unwrap().into_iter().map(Into::into).collect();
        self.job(id).queue_state = QueueState::Granted(nodes);
    }

    /// Grants nodes on which the job must then be admitted.
    #[track_caller]
    pub fn start(&mut self, id: u64, nodes: &str) {
        self.settle();
        self.grant(id, nodes);
        self.expect(id, "admit");
    }

    pub fn hold_as(&mut self, id: u64, claim_kind: ClaimKind) {
        let QueueState::Holding(_, held) = &mut self.job(id).queue_state else {
            panic!("job {id} has no claim")
        };
        *held = claim_kind;
    }

    pub fn finish(&mut self, id: u64) {
        self.jobs.remove(&id).unwrap();
    }

    /// The job's verdict once planning has settled, in a line.
    pub fn told(&mut self, id: u64) -> String {
        self.settle();
        match &self.jobs[&id].verdict {
            Verdict::Go(pick) => {
                let nodes = pick
                    .nodes
                    .as_ref()
                    .map_or("anywhere".into(), |nodes| self.node_map.cluster.hostlist(nodes));
                format!("go {nodes}{}", if pick.reserved.is_empty() { "" } else { " reserved" })
            }
            Verdict::Admit(..) => "admit".into(),
            Verdict::Early(reason) => format!("early: {reason}"),
            Verdict::Wait(reason) => format!("wait: {reason}"),
            Verdict::Stalled(reason) => format!("stalled: {reason}"),
            Verdict::Misplaced(reason) => format!("misplaced: {reason}"),
            Verdict::Never(reason) => format!("never: {reason}"),
            other => format!("{other:?}").to_lowercase(),
        }
    }

    /// `…` in `expected` stands for any text.
    #[track_caller]
    pub fn expect(&mut self, id: u64, expected: &str) {
        const FLUX_CUTS_AT: usize = 155;
        let told = self.told(id);
        let pattern = format!("^{}$", regex::escape(expected).replace('…', ".*"));
        let matches = told == expected || regex::Regex::new(&pattern).unwrap().is_match(&told);
        assert!(matches, "job {id}\n    told: {told}\nexpected: {expected}");
        assert!(
            told.strip_prefix("never: ").is_none_or(|refusal| refusal.len() <= FLUX_CUTS_AT),
            "too long: {told}"
        );
    }
}
