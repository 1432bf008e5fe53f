//! Observe, plan, apply.
//!
//! [`Engine::turn`] is the whole of it: hosts feed it what the scheduler says and carry out the decisions
//! that come back. It holds no thread and reads no clock, so a simulation drives the same code.
//! The `runtime` module keeps it running.

mod admin;
mod answer;
mod arrays;
mod dispatch;
mod doctor;
mod dry_run;
mod fence;
mod intake;
mod job_table;
mod listing;
mod query;
mod reconcile;
pub mod report;
mod settings;
mod store;
mod submission;
mod visits;
mod volume_admin;
mod volume_error;
mod volume_table;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use dispatch::Dispatcher;
pub use dispatch::{MOST_IN_FLIGHT, Task};
use job_table::JobTable;
pub use query::{Answer, FollowUp, Query, QueryError, Question, Visit};
pub use settings::Settings;
pub use store::{Store, StoreError};
#[cfg(feature = "internals")]
pub use submission::Awaited;
use submission::Unread;
pub use submission::{Submission, reachable};
#[cfg(feature = "internals")]
pub use volume_error::{VisitError, VolumeError};
pub use volume_table::Announcement;
use volume_table::VolumeTable;

use crate::backend::{Fault, NotReady};
use crate::lifecycle::{Decision, Job, Phase, Reply, Stage, Workflow};
use crate::model::{Cluster, JobId, Machine, Moment, NodeName, NodeSet, WorkflowName};
use crate::placement::{Basis, Snapshot};

/// Reports must arrive in the order in which they were read from the scheduler.
pub enum Input {
    Job(Arc<Submission>, Stage),
    /// These are all the jobs that the scheduler still knows. Any other has ended.
    AllJobs(BTreeSet<JobId>),
    Cluster(Arc<Cluster>),
    /// The nodes that the scheduler has given out.
    Busy(NodeSet),
    /// Whether the scheduler hides users' jobs from each other.
    PrivateJobs(bool),
    /// An administrator has told the scheduler to stop waiting for a job's storage.
    Release(JobId),
    /// Asks for a job's decision again, even if the job is over.
    Repeat(JobId),
    Finished(Task, Result<Reply, Fault>),
    Question(Question),
}

impl Input {
    pub fn question(&self) -> Option<&Question> {
        if let Self::Question(question) = self { Some(question) } else { None }
    }
}

#[derive(Default)]
pub struct Output {
    /// For each job that was reported or has changed.
    pub decisions: BTreeMap<JobId, Decision>,
    pub nodes: Vec<NodeOrder>,
    pub tasks: Vec<Task>,
    /// With the site's command for them.
    pub announcements: Option<(Vec<String>, Vec<Announcement>)>,
    /// By ticket.
    pub answers: Vec<(u64, Result<Answer, QueryError>)>,
    /// From the last plan, unless the back end has since become unavailable.
    pub snapshot: Option<Arc<Snapshot>>,
    /// Whether that plan has taken in every input so far.
    pub is_planned: bool,
    /// Once there has been a plan.
    pub avoided: Option<Avoided>,
    /// When to turn again if nothing else happens.
    pub wake_at: Option<Moment>,
    /// Whether [`Input::Busy`] would make a difference to some job.
    pub follows_idle_nodes: bool,
}

/// The nodes that jobs with local storage must be kept off, for a scheduler that can do so for many at once.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Avoided {
    /// Those that have no link, or whose rabbit is unfit.
    pub by_all: NodeSet,
    /// Those, and the ones whose rabbit has too little space for most of the queue.
    pub by_most: NodeSet,
}

/// For the scheduler. It is repeated until the scheduler is seen to have obeyed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NodeOrder {
    Drain { nodes: Vec<NodeName>, reason: &'static str },
    Undrain(Vec<NodeName>),
}

pub struct Engine {
    settings: Settings,
    jobs: JobTable,
    volumes: VolumeTable,
    dispatcher: Dispatcher,
    /// The last view of the machine, which stays while the back end is not ready.
    machine: Option<Machine>,
    not_ready: Option<NotReady>,
    workflows: HashMap<WorkflowName, Workflow>,
    /// Workflows of this site that no job's record accounts for.
    orphans: BTreeSet<WorkflowName>,
    knows_all_jobs: bool,
    private_jobs: bool,
    cluster: Option<Arc<Cluster>>,
    busy: NodeSet,
    snapshot: Option<Arc<Snapshot>>,
    avoided: Option<Avoided>,
    /// What the settled jobs' verdicts rest on; `None` when they must all be planned again.
    basis: Option<Basis>,
    follows_idle_nodes: bool,
    unread: BTreeMap<JobId, Unread>,
}

impl Engine {
    pub fn open(settings: Settings, store: Store) -> Result<Self, StoreError> {
        Ok(Self {
            volumes: VolumeTable::load(&store)?,
            jobs: JobTable::load(store)?,
            settings,
            dispatcher: Dispatcher::default(),
            machine: None,
            not_ready: Some(NotReady::Starting),
            workflows: HashMap::new(),
            orphans: BTreeSet::new(),
            knows_all_jobs: false,
            private_jobs: false,
            cluster: None,
            busy: NodeSet::default(),
            snapshot: None,
            avoided: None,
            basis: None,
            follows_idle_nodes: false,
            unread: BTreeMap::new(),
        })
    }

    /// Takes new limits, rules and policy. The back end and the store stay.
    pub fn reconfigure(&mut self, settings: Settings) {
        self.settings = settings;
        self.basis = None;
        self.jobs.mark_all_dirty();
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The record of a job, finished or not.
    #[cfg(feature = "internals")]
    pub fn job(&self, id: JobId) -> Option<Job> {
        self.jobs.recall(id)
    }

    /// The jobs that are not over.
    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.jobs.active()
    }

    pub fn has_workflows(&self) -> bool {
        self.jobs().any(|job| job.phase != Phase::Unproposed)
    }
}
