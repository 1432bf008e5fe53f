//! The compute nodes as the scheduler sees them, and what a job asks of them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{NodeName, NodeSet, hostlist};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub name: NodeName,
    pub cores: u32,
    pub gpus: u32,
    /// Flux's properties, or Slurm's features and partitions.
    pub features: Vec<String>,
    /// Slurm's memory and generic resources.
    #[serde(default)]
    pub resources: BTreeMap<String, u64>,
    pub state: NodeState,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    Up,
    /// Alive, but closed to new jobs for this reason.
    Drained(String),
    Down,
    /// Known to the scheduler, which never gives it to a job.
    Excluded,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Node>", into = "Vec<Node>")]
pub struct Cluster {
    nodes: Vec<Node>,
    positions: HashMap<NodeName, usize>,
}

impl From<Vec<Node>> for Cluster {
    fn from(nodes: Vec<Node>) -> Self {
        let positions =
            nodes.iter().enumerate().map(|(position, node)| (node.name.clone(), position)).collect();
        Self { nodes, positions }
    }
}

impl From<Cluster> for Vec<Node> {
    fn from(cluster: Cluster) -> Self {
        cluster.nodes
    }
}

impl Cluster {
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.positions.get(name).copied()
    }

    pub fn all(&self) -> NodeSet {
        NodeSet::first(self.nodes.len())
    }

    pub fn those(&self, wanted: impl Fn(&Node) -> bool) -> NodeSet {
        (0..self.nodes.len()).filter(|&position| wanted(&self.nodes[position])).collect()
    }

    /// The nodes that a host list names. Unknown names, like a malformed list, match nothing.
    pub fn named(&self, hosts: &str) -> NodeSet {
        hostlist::expand(hosts).unwrap_or_default().iter().filter_map(|name| self.position(name)).collect()
    }

    pub fn names<'a>(&'a self, set: &'a NodeSet) -> impl Iterator<Item = &'a NodeName> {
        set.iter().filter_map(|position| Some(&self.nodes.get(position)?.name))
    }

    pub fn hostlist(&self, set: &NodeSet) -> String {
        hostlist::encode(self.names(set))
    }

    pub fn matching(&self, filter: &Filter) -> NodeSet {
        match filter {
            Filter::Hosts(hosts) => self.named(hosts),
            Filter::Positions(set) => set & &self.all(),
            Filter::Feature(feature) => self.those(|node| node.features.contains(feature)),
            Filter::Fits { cores, gpus } => self.those(|node| node.cores >= *cores && node.gpus >= *gpus),
            Filter::Resource(name, least) => self.those(|node| node.resources.get(name) >= Some(least)),
            Filter::Counted(..) => self.all(),
            Filter::Not(filter) => &self.all() - &self.matching(filter),
            Filter::All(filters) => {
                filters.iter().fold(self.all(), |set, filter| &set & &self.matching(filter))
            }
            Filter::Any(filters) => {
                filters.iter().fold(NodeSet::default(), |set, filter| &set | &self.matching(filter))
            }
        }
    }
}

/// The user's and the queue's own constraints.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Filter {
    Hosts(String),
    Positions(NodeSet),
    Feature(String),
    Fits {
        cores: u32,
        gpus: u32,
    },
    /// At least so much of it.
    Resource(String, u64),
    /// At least so many of the job's nodes match this. It rules no node out.
    Counted(u32, Arc<Filter>),
    Not(Arc<Filter>),
    All(Vec<Filter>),
    Any(Vec<Filter>),
}

impl Filter {
    /// How deeply the operators of a user's constraint may be nested.
    pub const MOST_LEVELS: usize = 32;

    /// The counts that must all be met.
    pub fn counts(&self) -> Vec<(u32, &Self)> {
        match self {
            Self::Counted(count, filter) => vec![(*count, filter)],
            Self::All(filters) => filters.iter().flat_map(Self::counts).collect(),
            _ => Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "a job with #DW directives cannot nest its constraints more than {} levels deep",
    Filter::MOST_LEVELS
)]
pub struct TooDeep;

impl Default for Filter {
    fn default() -> Self {
        Self::All(Vec::new())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Size {
    Nodes(u32),
    /// The scheduler may use more nodes than this, if it is offered more.
    AtLeast(u32),
    /// So many `nodes` on each of `count` rabbits.
    Chassis {
        count: u32,
        nodes: u32,
    },
    /// The scheduler packs these onto as many nodes as it likes.
    Slots {
        count: u32,
        cores: u32,
        gpus: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Request {
    pub size: Size,
    pub filter: Filter,
    /// A host list of nodes that the job must have.
    pub required: String,
    /// The fewest cores that the job takes on a node that it shares; `None` if it takes whole nodes.
    pub shared_cores: Option<u32>,
}

impl Request {
    /// So many whole nodes, anywhere.
    pub fn nodes(count: u32) -> Self {
        Self {
            size: Size::Nodes(count),
            filter: Filter::default(),
            required: String::new(),
            shared_cores: None,
        }
    }
}
