//! A job as placement sees it, and placement's answer to it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::reason::{Misplacement, Refusal, Wait};
use crate::directive::{Command, Directive, Location, Symbols};
use crate::model::{
    Allotment, Claim, JobId, Need, NodeName, NodeSet, Owner, RabbitName, Request, VolumeName, WorkflowName,
};

/// Order of submission, as the scheduler records it: time first, then whatever breaks its ties.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Seniority(pub [u64; 3]);

impl Seniority {
    /// Of a job that has not been submitted yet.
    pub const NEWEST: Self = Self([u64::MAX; 3]);
}

/// What a job asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    pub id: JobId,
    /// The id as its users write it.
    pub label: String,
    pub workflow: WorkflowName,
    pub seniority: Seniority,
    pub owner: Owner,
    pub directives: Vec<Directive>,
    pub request: Request,
    /// Jobs that this one depends on, directly or not. Hosts need only list destroy jobs.
    pub upstream: BTreeSet<JobId>,
    /// Only if its directives have any.
    pub symbols: Option<Box<Symbols>>,
}

impl Spec {
    pub fn commands(&self) -> impl Iterator<Item = &Command> {
        self.directives.iter().map(Directive::command)
    }

    pub fn creates(&self) -> Option<&VolumeName> {
        self.commands().find_map(|command| match command {
            Command::CreatePersistent { name, .. } => Some(name),
            _ => None,
        })
    }

    pub fn destroys(&self) -> Option<&VolumeName> {
        self.commands().find_map(|command| match command {
            Command::DestroyPersistent { name } => Some(name),
            _ => None,
        })
    }

    pub fn uses(&self) -> impl Iterator<Item = &VolumeName> {
        self.commands().filter_map(|command| match command {
            Command::PersistentDw { name } => Some(name),
            _ => None,
        })
    }

    /// Whether it asks for `name` with `access=ro`.
    pub fn only_reads(&self, name: &VolumeName) -> bool {
        let is_its = |directive: &&Directive| matches!(directive.command(), Command::PersistentDw { name: used } if used == name);
        self.directives.iter().find(is_its).is_some_and(Directive::is_read_only)
    }

    pub fn copies_in(&self) -> bool {
        self.commands().any(|command| matches!(command, Command::CopyIn { .. }))
    }

    /// The persistent volumes that it copies into, each with the stage in which it does.
    pub fn fills(&self) -> impl Iterator<Item = (&VolumeName, CopyStage)> {
        self.commands().filter_map(|command| match command {
            Command::CopyIn { destination: Location::Persistent { volume, .. }, .. } => {
                Some((volume, CopyStage::CopyingIn))
            }
            Command::CopyOut { destination: Location::Persistent { volume, .. }, .. } => {
                Some((volume, CopyStage::CopyingOut))
            }
            _ => None,
        })
    }

    pub fn copies_out(&self) -> bool {
        self.directives.iter().any(Directive::copies_out)
    }

    pub fn changes_a_volume(&self) -> bool {
        self.creates().or(self.destroys()).is_some()
    }

    /// Every persistent volume that the job creates, uses or destroys.
    pub fn volumes(&self) -> impl Iterator<Item = &VolumeName> {
        self.creates().into_iter().chain(self.destroys()).chain(self.uses())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidate {
    pub spec: Spec,
    pub queue_state: QueueState,
    /// Known once Proposal is done.
    pub needs: Option<Vec<Need>>,
    pub bindings: Bindings,
    /// The latest answer.
    pub verdict: Verdict,
    /// Its create or destroy is over, and is not known to count.
    pub in_doubt: bool,
    pub copy_stage: CopyStage,
    /// It has been staged ahead for nothing once, so this time it copies with its nodes.
    pub wasted_staging: bool,
    /// A hash of all else that its scheduler orders or fits jobs by, such as the priority and the time limit.
    pub scheduling: u64,
}

/// How far a job's copies have come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CopyStage {
    #[default]
    NotBegun,
    CopyingIn,
    CopiedIn,
    CopyingOut,
    CopiedOut,
}

impl Candidate {
    pub fn new(spec: Spec, readiness: Readiness) -> Self {
        let (queue_state, verdict) = (QueueState::Queued(readiness), Verdict::Unplanned);
        Self {
            spec,
            queue_state,
            needs: None,
            bindings: Bindings::default(),
            verdict,
            in_doubt: false,
            copy_stage: CopyStage::NotBegun,
            wasted_staging: false,
            scheduling: 0,
        }
    }

    /// Whether its verdict can stand for as long as the node map and the [`Basis`](super::Basis) do.
    /// Such a job affects no other, so a plan may leave it out.
    pub fn is_settled(&self) -> bool {
        let independent = match (&self.queue_state, &self.verdict) {
            (QueueState::Queued(Readiness::Eligible | Readiness::Stopped), Verdict::Go(pick)) => {
                pick.reserved.is_empty()
            }
            (QueueState::Queued(Readiness::Eligible | Readiness::Stopped), Verdict::Proposing) => {
                self.needs.is_none()
            }
            (
                QueueState::Queued(Readiness::Held | Readiness::Dependent | Readiness::Unsatisfiable),
                Verdict::Ineligible,
            ) => true,
            (QueueState::Leaving, _) => true,
            _ => false,
        };
        independent && self.spec.volumes().next().is_none()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QueueState {
    Queued(Readiness),
    /// The scheduler has given it these nodes, which have yet to be checked.
    Granted(Vec<NodeName>),
    Holding(Claim, ClaimKind),
    /// It ended before it held anything, but its workflow may still be there.
    Leaving,
}

/// What the scheduler itself would do with a queued job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Readiness {
    Eligible,
    Held,
    /// On another job or on a start time.
    Dependent,
    /// On a job that has ended the wrong way, so it stays queued until someone cancels or changes it.
    Unsatisfiable,
    /// The scheduler will not start it for now, as in a stopped queue. It may keep nothing from other jobs.
    Stopped,
}

/// How a claim is held.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClaimKind {
    /// Within its nodes' share of their rabbits, so the scheduler's own accounting keeps it from overcommitting.
    Spare,
    Reserved,
    /// Reserved before the scheduler has given the job its nodes, so that it can copy in meanwhile.
    Ahead,
    /// For days perhaps, because its copy-out failed.
    Kept,
    /// Its Teardown is overdue on these rabbits.
    Stuck(BTreeSet<RabbitName>),
}

/// What ties a job to its persistent volumes from one plan to the next.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Bindings {
    pub pins: BTreeMap<VolumeName, Pin>,
    pub cutoff: Cutoff,
}

/// Which volume a name meant when the job first asked for it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pin {
    MadeBy(JobId),
    Identity(String),
}

/// Whether a destroy job still lets new users of its volume in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cutoff {
    #[default]
    Unseen,
    Open,
    ClosedAfter(Seniority),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// No plan has included it yet.
    Unplanned,
    /// A volume that it names does not exist yet, so it is too early for a workflow.
    Early(Wait),
    /// The scheduler is holding it back, and Warren has nothing against it.
    Ineligible,
    /// Nothing is in its way but the back end's answer to Proposal.
    Proposing,
    /// It waits without nodes, or for something that is sure to come.
    Wait(Wait),
    /// It may be given nodes.
    Go(Pick),
    /// Its granted nodes are right, or it is to be staged ahead, and this is now its to hold.
    Admit(Claim, ClaimKind),
    /// It was staged ahead on nodes that it can no longer have.
    Unstage,
    /// It holds nodes, and waits for something that may never come.
    Stalled(Wait),
    /// It was granted nodes on which it cannot run.
    Misplaced(Misplacement),
    Never(Refusal),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pick {
    /// Whichever of these the scheduler chooses will do. `None` is any.
    pub nodes: Option<NodeSet>,
    /// Space set aside for the job, where space is short.
    pub reserved: Vec<Allotment>,
    /// Whether another pick would be better if other nodes fell idle.
    pub follows_idle_nodes: bool,
    /// Set if the job may run on any uncontended rabbit. It could still run with this many of `nodes` withheld.
    pub spare_nodes: Option<u32>,
}
