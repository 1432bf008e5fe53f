//! How one task on each of a job's nodes is going, and what that amounts to. Pure.

use std::collections::BTreeMap;

use crate::agent::protocol::Failure;
use crate::backend::records::{Outcome, Unfinished};
use crate::lifecycle::{Listing, Progress};
use crate::model::{Bytes, NodeName, counted, hostlist};

#[derive(Default)]
pub struct Round {
    pub is_about_mounts: bool,
    /// A node leaves when it has succeeded, or has been passed over.
    pub unfinished: BTreeMap<NodeName, NodeState>,
    pub progress: BTreeMap<NodeName, Progress>,
    /// By volume id: a node that has lost data, and its error.
    pub lost_writes: BTreeMap<String, (NodeName, String)>,
    /// As in a reply.
    pub used: BTreeMap<usize, BTreeMap<String, Bytes>>,
    pub listing: Option<Listing>,
}

#[derive(PartialEq, Eq)]
pub enum NodeState {
    Working,
    /// For this reason, which should pass.
    Waiting(String),
    /// It is tried again all the same.
    Troubled(String),
    Failed(Failure),
}

impl Round {
    pub fn unfinished(&self) -> Unfinished {
        Unfinished { nodes: self.unfinished.keys().cloned().collect(), is_about_mounts: self.is_about_mounts }
    }

    pub fn progress(&self) -> Option<Progress> {
        let add = |all: Progress, one: Progress| Progress {
            bytes: all.bytes.saturating_add(one.bytes),
            files: all.files.saturating_add(one.files),
            missing: all.missing.saturating_add(one.missing),
            ..all
        };
        self.progress.values().copied().reduce(add)
    }

    /// While any node is still at it.
    pub fn interim(&self) -> Outcome {
        let states = || self.unfinished.values();
        let troubled = states()
            .find_map(|state| if let NodeState::Troubled(why) = state { Some((state, why)) } else { None });
        let waiting = states()
            .find_map(|state| if let NodeState::Waiting(why) = state { Some((state, why)) } else { None });
        match (troubled, waiting) {
            (Some((state, why)), _) => Outcome::Troubled(format!("{}: {why}", self.nodes_in(state))),
            (None, Some((state, why))) => Outcome::Working(format!("{}: {why}", self.nodes_in(state))),
            (None, None) => Outcome::Working(String::new()),
        }
    }

    /// Once every node has stopped.
    pub fn outcome(&self) -> Outcome {
        let failed = self.unfinished.values().find(|state| matches!(state, NodeState::Failed(_)));
        let Some(state @ NodeState::Failed(Failure { directive, message, .. })) = failed else {
            return Outcome::Ready;
        };
        let others = match self.unfinished.values().filter(|other| *other != state).count() {
            0 => String::new(),
            count => format!("; {} failed too", counted(count as u64, "more node")),
        };
        Outcome::Failed {
            directive: *directive,
            message: format!("{}: {message}{others}", self.nodes_in(state)),
        }
    }

    fn nodes_in(&self, state: &NodeState) -> String {
        let nodes = self.unfinished.iter().filter(|(_, other)| *other == state).map(|(node, _)| node);
        format!("{:.200}", hostlist::encode(nodes))
    }
}
