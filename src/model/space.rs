//! Space on rabbits: asked for, chosen, and in use.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Bytes, NodeName, RabbitName, VolumeName, WorkflowName};

/// One set of allocations that a directive asks for: an entry of a DWS breakdown.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Need {
    /// The directive's position in its job.
    pub directive: usize,
    /// `xfs`, `gfs2`, `raw`, or a Lustre target: `ost`, `mdt`, `mgt`, `mgtmdt`.
    pub label: String,
    pub spread: Spread,
    /// Of each allocation, except that [`Spread::Across`] divides it.
    pub bytes: Bytes,
    /// `key=value` labels that a rabbit must carry.
    pub rabbit_labels: Vec<String>,
    /// No two allocations with one of these keys share a rabbit, whichever jobs they belong to.
    pub exclusive: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Spread {
    /// One allocation for each node, on that node's rabbit.
    PerNode,
    /// One allocation on each of the job's rabbits.
    PerRabbit,
    /// One allocation, on any rabbit.
    Single,
    /// Equal allocations that add up to the size: exactly `count`, or more of them as `scale` goes from 1 to 10.
    Across { count: Option<u32>, scale: Option<u32> },
}

/// Where a [`Need`] is met: an entry of a DWS Servers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allotment {
    pub directive: usize,
    pub label: String,
    /// Of each allocation.
    pub bytes: Bytes,
    pub counts: BTreeMap<RabbitName, u32>,
    pub exclusive: Vec<String>,
}

/// What a job holds from before Setup until its Teardown ends.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub nodes: Vec<NodeName>,
    /// One for each of the job's needs, in their order.
    pub allotments: Vec<Allotment>,
}

/// Space in use on one rabbit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allocation {
    pub holder: Holder,
    pub rabbit: RabbitName,
    pub bytes: Bytes,
    pub exclusive: Vec<String>,
}

/// Lets the ledger tell an allocation from the claim that asked for it, and count the two once.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Holder {
    /// The `jobdw` storage of a workflow in the configured namespace.
    Workflow(WorkflowName),
    /// A persistent volume in the configured namespace.
    Volume(VolumeName),
    /// Another namespace, the system, or a leak.
    Other,
}
