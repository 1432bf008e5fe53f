//! Observe, plan, apply.
//!
//! [`Engine::turn`] is the whole of it: hosts feed it what the scheduler says and carry out the decisions
//! that come back. It holds no thread and reads no clock, so a simulation drives the same code.
//! [`Runtime`] adds the threads and the real back end.

mod admin;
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
mod runtime;
mod settings;
mod store;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use dispatch::Dispatcher;
pub use dispatch::{MOST_IN_FLIGHT, Task};
pub use fence::NodeOrder;
use intake::Unread;
pub use intake::{Submission, reachable};
use job_table::JobTable;
pub use query::{Answer, FollowUp, Query, Question};
pub use runtime::{Notify, Runtime, now};
pub use settings::{Focus, Settings};
pub use store::{Store, StoreError};

use crate::backend::{Fault, NotReady};
use crate::lifecycle::{Decision, Job, Reply, Stage, Workflow};
use crate::model::{Cluster, JobId, Machine, Moment, NodeSet, WorkflowName};
use crate::placement::{Basis, Snapshot};

/// Reports and censuses must reach the records in the order in which they were read from the scheduler,
/// whichever processes bring them.
pub enum Input {
    Job(Arc<Submission>, Stage),
    /// These are all the jobs that the scheduler still knows. Any other has ended.
    Census(BTreeSet<JobId>),
    Cluster(Arc<Cluster>),
    /// The nodes that the scheduler has given out.
    Busy(NodeSet),
    /// An administrator has told the scheduler to stop waiting for a job's storage.
    Release(JobId),
    Finished(Task, Result<Reply, Fault>),
    Question(Question),
}

#[derive(Default)]
pub struct Output {
    /// For each job that was reported or has changed.
    pub decisions: BTreeMap<JobId, Decision>,
    pub nodes: Vec<NodeOrder>,
    pub tasks: Vec<Task>,
    pub answers: Vec<(Question, Result<Answer, String>)>,
    /// Set whenever a plan was made.
    pub snapshot: Option<Snapshot>,
    /// The nodes that no roaming job may have, once there has been a plan.
    pub closed: Option<NodeSet>,
    /// When to turn again if nothing else happens.
    pub wake_at: Option<Moment>,
    /// Whether [`Input::Busy`] would make a difference to some job.
    pub follows_idle_nodes: bool,
}

pub struct Engine {
    settings: Settings,
    jobs: JobTable,
    dispatcher: Dispatcher,
    /// The last view of the machine, which stays while the back end is blind.
    machine: Option<Machine>,
    not_ready: Option<NotReady>,
    workflows: HashMap<WorkflowName, Workflow>,
    /// Workflows of this site that no job's record accounts for.
    orphans: BTreeSet<WorkflowName>,
    census_taken: bool,
    cluster: Option<Arc<Cluster>>,
    busy: NodeSet,
    snapshot: Option<Snapshot>,
    closed: Option<NodeSet>,
    /// What the settled jobs' verdicts rest on; `None` when they must all be planned again.
    basis: Option<Basis>,
    follows_idle_nodes: bool,
    unread: BTreeMap<JobId, Unread>,
    questions: Vec<Question>,
    /// Held back until what they tell of has been saved.
    answers: Vec<(Question, Result<Answer, String>)>,
}

impl Engine {
    pub fn new(settings: Settings, store: Store) -> Self {
        let only = if let Focus::Following(job) = settings.focus { Some(job) } else { None };
        Self {
            jobs: JobTable::new(store, only),
            settings,
            dispatcher: Dispatcher::default(),
            machine: None,
            not_ready: Some(NotReady::Starting),
            workflows: HashMap::new(),
            orphans: BTreeSet::new(),
            census_taken: false,
            cluster: None,
            busy: NodeSet::default(),
            snapshot: None,
            closed: None,
            basis: None,
            follows_idle_nodes: false,
            unread: BTreeMap::new(),
            questions: Vec::new(),
            answers: Vec::new(),
        }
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
    pub fn job(&self, id: JobId) -> Option<Job> {
        self.jobs.recall(id)
    }

    /// The jobs that are not over.
    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.jobs.active()
    }

    /// Whether the back end has yet to show anything, or to fail to.
    pub fn is_starting(&self) -> bool {
        self.not_ready == Some(NotReady::Starting)
    }

    pub fn can_see(&self) -> bool {
        self.not_ready.is_none()
    }

    /// The last plan's snapshot, for as long as nothing has happened that could change it.
    pub fn current_snapshot(&self) -> Option<&Snapshot> {
        self.snapshot.as_ref().filter(|_| self.can_see() && !self.jobs.needs_plan)
    }

    /// Whether requests to the back end are under way.
    pub fn is_applying(&self) -> bool {
        self.dispatcher.is_busy()
    }
}
