//! What the lifecycle sees of a back end, and what it may ask of one.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::directive::{Directive, Symbols};
use crate::model::{Claim, Need, NodeName, OutputFile, Owner, RabbitName};

/// DWS's seven states, in order. The job runs between `PreRun` and `PostRun`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum State {
    Proposal,
    Setup,
    DataIn,
    PreRun,
    PostRun,
    DataOut,
    Teardown,
}

impl State {
    pub const ALL: [Self; 7] = [
        Self::Proposal,
        Self::Setup,
        Self::DataIn,
        Self::PreRun,
        Self::PostRun,
        Self::DataOut,
        Self::Teardown,
    ];

    pub fn next(self) -> Option<Self> {
        Self::ALL.get(self as usize + 1).copied()
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// A workflow as last seen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Workflow {
    /// The uid and the directives' texts that it was made with.
    pub owner: u32,
    pub directives: Vec<String>,
    /// The state last asked for.
    pub state: State,
    /// How it is going in `state`; never left over from the state before.
    pub status: Status,
    /// Complete whenever Proposal is ready. May be dropped after Setup has been asked for.
    pub needs: Vec<Need>,
    /// Complete whenever PreRun is ready. Never holds the token.
    pub variables: Variables,
    /// The running copies' progress, in DataIn, PostRun and DataOut.
    pub progress: Option<Progress>,
    /// Deletion has begun, whoever asked for it.
    pub deleting: bool,
}

impl Workflow {
    /// It can be further on than its job's record only if a power cut took the record's last changes.
    pub(super) fn has_finished(&self, state: State) -> bool {
        let is_past = self.state > state && self.state != State::Teardown && state != State::PreRun;
        !self.deleting && (is_past || (self.state == state && self.status == Status::Ready))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Status {
    /// Under way. The text, which may be empty, says what it is waiting for.
    Working(String),
    Ready,
    /// A PostRun that the back end will never call ready by itself. [`Action::Force`] finishes it.
    Unconfirmed,
    /// An error that may pass.
    Troubled(Trouble),
    /// An error that will not pass by itself.
    Failed(Trouble),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trouble {
    /// The position of the directive that caused it, where that is known.
    pub directive: Option<usize>,
    pub message: String,
}

/// Any change restarts the copy's deadline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub bytes: u64,
    pub files: u64,
    pub percent: Option<u8>,
    /// A mover is alive and reports no progress, so there is no deadline.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unmeasured: bool,
    /// How many sources did not exist, in copies that allow it.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub missing: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

/// Stands for the node's name in the value of a variable that differs by node.
pub const NODE_PLACEHOLDER: &str = "%{node}";

/// The environment of a job's tasks.
pub type Variables = BTreeMap<String, String>;

/// What a back end needs to begin a workflow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proposal {
    /// The job's id as its users write it, in ASCII.
    pub job: String,
    pub owner: Owner,
    pub directives: Vec<Directive>,
    /// Without them, a `%` in a path is only itself.
    pub symbols: Option<Box<Symbols>>,
    /// Where to say that a copy has failed, if the back end can write as the owner.
    pub output: Option<Box<OutputFile>>,
}

/// Something to do to one workflow. Each may be repeated, by any process, with no further effect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Begin in Proposal.
    Create(Proposal),
    /// Go from a ready Proposal to Setup, with this layout and these nodes.
    SetUp(Claim),
    /// Go to the next state after Setup from a ready one, or to Teardown from any. Teardown is what
    /// makes `create_persistent` and `destroy_persistent` take effect.
    Advance(State),
    /// Finish Setup or PreRun with these nodes alone, or a PostRun that has nothing left to unmount.
    Force(Vec<NodeName>),
    /// Try a failed PostRun or DataOut again.
    Retry,
    /// The same, with this directory in place of each copy-out's global destination.
    RetryTo(String),
    /// Remove the workflow and whatever it still holds. Without a Teardown first, a volume that it was
    /// creating goes too, and one that it was to destroy stays.
    Delete,
    /// Answer with [`Reply::Blockers`].
    FindBlockers,
    /// Answer with [`Reply::Records`]. Asked just before Teardown.
    Collect,
    /// Answer with [`Reply::Token`].
    Token,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    Done,
    Blockers(Blockers),
    /// What is worth keeping after the job, under flux-coral2's KVS key names.
    Records(BTreeMap<String, serde_json::Value>),
    /// The workflow token, if the job has one.
    Token(Option<String>),
}

/// A back end will not do what was asked, for this reason of its own.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Refused(pub String);

/// Who is holding up the current state.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Blockers {
    /// Not yet mounted in PreRun, or still mounted in PostRun and Teardown.
    pub nodes: BTreeSet<NodeName>,
    /// Allocations not yet made in Setup, or not yet freed in Teardown.
    pub rabbits: BTreeSet<RabbitName>,
    /// Where the job's data is now, in words for its owner.
    pub data_location: String,
}

impl Blockers {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.nodes.iter().map(AsRef::as_ref).chain(self.rabbits.iter().map(AsRef::as_ref))
    }
}
