//! Placement's reasons, and their wording. Numbers come first, since a scheduler may cut the rest.
//!
//! A field named `job` is a job's label, and one named `hosts` is a host list.

use std::fmt;
use std::time::Duration;

use derive_more::Display;
use serde::{Deserialize, Serialize};
use thiserror::Error;

use crate::directive::Crossing;
use crate::model::{
    Bytes, FsType, Health, Moment, NodeName, PoolName, RabbitName, Span, VolumeName, counted,
};

/// Why a job can never run.
#[derive(Clone, Debug, PartialEq, Eq, Error, Serialize, Deserialize)]
pub enum Refusal {
    #[error(
        "the local back end is not running as root, so it serves uid {only} alone, not uid {uid}; tell an administrator"
    )]
    OtherUser { only: u32, uid: u32 },
    #[error("this site's storage cannot run a container; remove the #DW container line")]
    NoContainers,
    #[error(
        "only an administrator may use create_persistent here (restrict_persistent_creation); use jobdw, or ask one"
    )]
    CreationRestricted,
    #[error("the job asks for {asked} of {kind} a node on {}; the limit is {most} (policy.maximums.{kind})",
        counted(*nodes, "node"))]
    OverMaximum { asked: Bytes, kind: FsType, nodes: u32, most: Bytes },
    #[error(
        "you have {held} of persistent storage and ask for {asked} more; the limit is {most} \
         (policy.persistent_per_user); destroy a volume first"
    )]
    OverQuota { held: Bytes, asked: Bytes, most: Bytes },
    #[error("the job asks for a lifetime of {}; the limit is {} (policy.max_lifetime)", Span(*asked), Span(*most))]
    OverLifetime { asked: Duration, most: Duration },
    #[error(
        "persistent volume {0} has expired; its owner can open it again with `warren volume restore {0}`"
    )]
    Expired(VolumeName),
    #[error("persistent volume {0} {1}")]
    Volume(VolumeName, VolumeRefusal),
    #[error("job {job} is already creating persistent volume {volume}; choose another name")]
    AlreadyCreating { volume: VolumeName, job: String },
    #[error(
        "job {job} creates persistent volume {volume}, and could be waiting for this job; \
         submit the creator first"
    )]
    CreatorMayDepend { volume: VolumeName, job: String },
    #[error(
        "there is no persistent volume {0}; `warren volumes` lists them, and #DW create_persistent makes one"
    )]
    UnknownVolume(VolumeName),
    #[error("there is no persistent volume {volume}; did you mean {similar}?")]
    MisspelledVolume { volume: VolumeName, similar: VolumeName },
    /// It would be so even on an empty and healthy machine.
    #[error(transparent)]
    Unsatisfiable(#[from] Obstacle),
}

#[derive(Clone, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
pub enum VolumeRefusal {
    #[display("already exists; choose another name, or destroy it first")]
    Exists,
    /// With what became of its creator.
    #[display("was not created: {_0}")]
    NotCreated(String),
    #[display("was destroyed while this job waited")]
    Destroyed,
    #[display("was destroyed and made again while this job waited")]
    Recreated,
    #[display("is being destroyed")]
    BeingDestroyed,
    #[display("is being destroyed by job {job}")]
    BeingDestroyedBy { job: String },
    #[display("belongs to uid {owner}, and only its owner may {}", if *destroy { "destroy it" } else { "use it or share it" })]
    NotOwner { owner: u32, destroy: bool },
    #[display("is shared with you read-only; add access=ro to its persistentdw line")]
    ReadOnly,
    #[display("is raw, which cannot be mounted read-only; remove access=ro")]
    RawReader,
    #[display("is not lustre, the only type for which the dws back end can do access=ro; remove access=ro")]
    SlicedReader,
    #[display("is one file system for all nodes, so %n has no node to stand for; remove %n")]
    NoNodeIndex,
    #[display("is raw, and has no file system to copy to or from")]
    RawCopy,
    #[display("cannot take part in that copy: {}", Crossing::Impossible)]
    ImpossibleCopy,
    #[display("is xfs, which a container cannot mount; use gfs2 or lustre")]
    XfsInContainer,
}

/// Why a job cannot run yet.
#[derive(Clone, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
pub enum Wait {
    #[display("waiting for job {job} to create volume {volume}")]
    Creator { volume: VolumeName, job: String },
    #[display("waiting to see what job {job} has left of volume {volume}")]
    InDoubt { volume: VolumeName, job: String },
    #[display("waiting for volume {_0}, {_1}")]
    Volume(VolumeName, VolumeWait),
    #[display("waiting to destroy volume {_0} until its users are done: {_1}")]
    Users(VolumeName, Listed<VolumeUser>),
    #[display("waiting for earlier jobs to start, so that its data can be copied in ahead of its own turn")]
    Staging,
    #[display("waiting because {_0}")]
    Obstacle(Obstacle),
}

#[derive(Clone, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
pub enum VolumeWait {
    #[display("which another tool is creating")]
    CreatedOutside,
    #[display("which is degraded")]
    Degraded,
    #[display("whose place is not known yet")]
    NoSlices,
    #[display("which job {job} is destroying")]
    Destroying { job: String },
    #[display("which job {job} is to destroy first")]
    DestroyFirst { job: String },
    #[display("which workflow {workflow} of another tool is using")]
    UsedOutside { workflow: String },
    #[display("which job {job} holds until its failed copy-out is retried or abandoned")]
    Kept { job: String },
    #[display("which job {job} holds because its teardown is stuck")]
    Stuck { job: String },
    #[display("behind job {job}")]
    Behind { job: String },
}

#[derive(Clone, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
pub enum VolumeUser {
    #[display("job {_0}")]
    Job(String),
    #[display("job {_0} (which is held; release or cancel it)")]
    Held(String),
    #[display("job {_0} (whose dependency can never be met; cancel it)")]
    Unsatisfiable(String),
    #[display("workflow {_0}")]
    Workflow(String),
}

/// Why a job cannot run on the nodes that it was granted.
#[derive(Clone, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
#[display("the job was given {hosts:.60}, but {obstacle}")]
pub struct Misplacement {
    pub hosts: String,
    pub obstacle: Obstacle,
}

/// What keeps a job from having nodes and space.
#[derive(Clone, Debug, PartialEq, Eq, Error, Serialize, Deserialize)]
pub enum Obstacle {
    #[error("volume {volume} is on {rabbit}, which is {health}")]
    VolumeOnUnfitRabbit { volume: VolumeName, rabbit: RabbitName, health: Health },
    #[error("volume {volume} is on {rabbit}, which is not part of this machine")]
    VolumeOnUnknownRabbit { volume: VolumeName, rabbit: RabbitName },
    #[error("{} is {health}", if **node == **rabbit { format!("the disk of {node}") } else { format!("{node} is wired to {rabbit}, which") })]
    NodeOnUnfitRabbit { node: NodeName, rabbit: RabbitName, health: Health },
    #[error("{node} has no link to {rabbit}")]
    NoLink { node: NodeName, rabbit: RabbitName },
    #[error("{hosts} cannot reach any storage of that kind")]
    NoRabbit { hosts: String },
    #[error("the job requires {0}")]
    RequiresExcluded(ExcludedHosts),
    #[error("it may not have {0}")]
    Excluded(ExcludedHosts),
    #[error(
        "the job needs {0} that one shared volume can reach, and the CSI driver's topology has no such place"
    )]
    NoPlace(NodesNeeded),
    #[error("no one shared volume can reach them all")]
    SeveralPlaces,
    #[error("the job needs {} but can have at most {most}: {slices}", counted(*asked, "node"))]
    TooFewSlices { asked: u32, most: u32, slices: Listed<Slices> },
    #[error("the job needs {} on each chassis, but {slices}", counted(*nodes, "node"))]
    ChassisMismatch { nodes: u32, slices: Listed<Slices> },
    #[error("it may have {} on {rabbit}: {slices}", counted(*most, "node"))]
    GrantedOverShare { most: u32, rabbit: RabbitName, slices: Listed<Slices> },
    #[error(
        "the job's constraint needs a feature on {asked} of its nodes, and {most} that it can use have it"
    )]
    TooFewWithFeature { asked: u32, most: u64 },
    #[error("the job requires {required} nodes of {rabbit} but can have {most}: {slices}")]
    RequiresOverShare { required: u64, most: u32, rabbit: RabbitName, slices: Listed<Slices> },
    #[error("the job needs {needed}, and {} can be used{}", counted(*usable, "node"), causes.in_parentheses())]
    TooFewNodes { needed: NodesNeeded, usable: u64, causes: Listed<ExcludedHosts> },
    /// Free space is left out, since it keeps changing and each new reason is written to the scheduler.
    #[error("there is no space for {0}")]
    NoSpace(Box<SpaceNeeded>),
    #[error("there is no space for {needed}: the rabbits hold {total} in all, the largest {largest}")]
    TooLarge { needed: Box<SpaceNeeded>, total: Bytes, largest: Bytes },
    #[error("there is no space for {needed}: pool {pool} holds at most {largest}{}", if *per_node { " a node" } else { "" })]
    TooLargeForPool { needed: Box<SpaceNeeded>, pool: PoolName, largest: Bytes, per_node: bool },
}

#[derive(Clone, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
pub enum NodesNeeded {
    #[display("{}", counted(*_0, "node"))]
    Nodes(u32),
    #[display("{count} chassis of {}", counted(*nodes, "node"))]
    Chassis { count: u32, nodes: u32 },
    #[display("{} of {}", counted(*count, "slot"), counted(*cores, "core"))]
    Slots { count: u32, cores: u32 },
    #[display("{} on {rabbit} for volume {volumes}", counted(*nodes, "node"))]
    OnRabbit { nodes: u32, rabbit: RabbitName, volumes: Listed<VolumeName> },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SpaceNeeded {
    /// `rabbits` is a host list, if the job's volumes decide where it runs.
    BesideNodes {
        per_node: Bytes,
        per_rabbit: Bytes,
        nodes: u32,
        rabbits: Option<String>,
    },
    OnRabbit {
        count: u32,
        bytes: Bytes,
        kind: String,
        rabbit: RabbitName,
    },
    Lustre {
        bytes: Bytes,
        target: String,
        count: Option<u32>,
        exclusive: Option<String>,
        label: Option<String>,
    },
    InPool {
        bytes: Bytes,
        pool: PoolName,
    },
}

impl fmt::Display for SpaceNeeded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BesideNodes { per_node, per_rabbit, nodes, rabbits } => {
                let amounts = [(per_node, "node"), (per_rabbit, "rabbit")].into_iter();
                let amounts = amounts.filter(|(bytes, _)| bytes.0 > 0);
                let amounts: Listed<_> = amounts.map(|(bytes, each)| format!("{bytes} a {each}")).collect();
                write!(f, "{amounts} on {}", counted(*nodes, "node"))?;
                rabbits.iter().try_for_each(|rabbits| write!(f, " of {rabbits:.60}"))
            }
            Self::OnRabbit { count, bytes, kind, rabbit } => {
                write!(f, "{count} x {bytes} of {kind} on {rabbit}")
            }
            Self::InPool { bytes, pool } => write!(f, "{bytes} in pool {pool}"),
            Self::Lustre { bytes, target, count, exclusive, label } => {
                write!(f, "{bytes} of lustre {target}")?;
                if let Some(count @ 2..) = count {
                    write!(f, " in {count} parts")?;
                }
                if let Some(key) = exclusive {
                    let key = if key.is_empty() { "exclusive target" } else { key };
                    write!(f, " on a rabbit that has no other {key}")?;
                }
                label.iter().try_for_each(|label| write!(f, " with label {label}"))
            }
        }
    }
}

/// Why a job may not have certain nodes.
#[derive(Clone, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
pub enum ExclusionReason {
    #[display("not open to jobs")]
    Closed,
    #[display("outside the job's or its queue's constraints")]
    Constraints,
    #[display("wired to no rabbit")]
    NoRabbit,
    #[display("wired to no rabbit, and not among DWS's externalComputeNodes")]
    UnknownNode,
    #[display("not in pool {_0}")]
    NotInPool(PoolName),
    #[display("out of the reach of volume {_0}")]
    OutOfReach(VolumeName),
    #[display("for pool {_0}, {_1}")]
    UnfitClient(PoolName, Health),
    #[display("out of the reach of the first slices of {_0}")]
    NoSlice(Listed<VolumeName>),
    #[display("on a rabbit that lacks the label {_0}")]
    NoLabel(String),
    #[display("{_0} is {_1}")]
    UnfitRabbit(RabbitName, Health),
    #[display("no link to the rabbit")]
    NoLink,
    #[display("down")]
    Down,
    #[display("drained")]
    Drained,
    #[display("short of space, or not among the nodes picked for it")]
    NotPicked,
}

#[derive(Clone, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
#[display("{hosts:.60}: {reason}")]
pub struct ExcludedHosts {
    pub hosts: String,
    pub reason: ExclusionReason,
}

/// Where a volume's slices are.
#[derive(Clone, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
#[display("volume {volume} has {} ({shares})", counted(*total, "slice"))]
pub struct Slices {
    pub volume: VolumeName,
    pub total: u32,
    pub shares: Listed<SlicesOn>,
}

#[derive(Clone, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
#[display("{_0} on {_1}")]
pub struct SlicesOn(pub u32, pub RabbitName);

/// A job will run, but may not find its data where its owner expects.
#[derive(Clone, Debug, PartialEq, Eq, Display)]
pub enum Notice {
    #[display("the job has {}, so it sees only the first {nodes} of the {slices} slices of volume {volume}",
        counted(*nodes, "node"))]
    PartialView { volume: VolumeName, nodes: u32, slices: u32 },
    #[display(
        "its copies take in all {slices} slices of volume {volume}, and a copy_out fails if one lacks the source; \
         run on {slices} nodes, or copy the volume's root"
    )]
    CopiesEverySlice { volume: VolumeName, slices: u32 },
    #[display(
        "volume {_0} is damaged: some of what an earlier job wrote to it was lost, so files may be cut short"
    )]
    Damaged(VolumeName),
    #[display(
        "on this one machine a volume's path differs by node, so let each task read its own variable, \
         as in sh -c './solver \"$DW_JOB_name\"'; a path passed from the script leads to the first node's slice"
    )]
    PathsDiffer,
    #[display(
        "this back end cannot stop the job from writing to volume {_0}, which it asked for with access=ro"
    )]
    TrustedReader(VolumeName),
    #[display(
        "volume {volume} expires at {at}; its owner can put that off with `warren volume extend {volume} DURATION`"
    )]
    Expiring { volume: VolumeName, at: Moment },
    #[display(
        "volume {_0} has expired, and will be destroyed unless its owner runs `warren volume restore {_0}`"
    )]
    Expired(VolumeName),
    #[display("job {job} did not finish its copy into volume {volume}, so files may be missing or cut short")]
    UnfinishedCopy { volume: VolumeName, job: String },
    #[display("{crossing} ({directive})")]
    Crossing { crossing: Crossing, directive: String },
}

/// The first few items, and how many more there are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listed<T> {
    first: Vec<T>,
    more: usize,
}

impl<T> FromIterator<T> for Listed<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut items = items.into_iter();
        Self { first: items.by_ref().take(4).collect(), more: items.count() }
    }
}

impl<T: fmt::Display> Listed<T> {
    fn in_parentheses(&self) -> String {
        if self.first.is_empty() { String::new() } else { format!(" ({self})") }
    }
}

impl<T: fmt::Display> fmt::Display for Listed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.first.iter().map(T::to_string)).join(", "))?;
        if self.more == 0 { Ok(()) } else { write!(f, " and {} more", self.more) }
    }
}
