//! What the job manager's thread knows of the jobs with directives. Pure: it never calls Flux, so it
//! is never borrowed while Flux calls back.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque, btree_map};
use std::io;
use std::sync::Arc;

use super::history::{Event, History, Hold};
use super::operations::{self, Operation};
use super::resources::Occupancy;
use super::steering::{Course, Steering};
use super::tracked::{Recall, Tracked};
use crate::config::Config;
use crate::directive::{Rules, Source};
use crate::engine::{Input, Submission};
use crate::lifecycle::{Decision, Ending, Stage};
use crate::model::{Cluster, JobId, Moment, NodeSet, Request, Scheduler, VolumeName};
use crate::placement::Snapshot;
use crate::runtime::admission::{self, Rejection};
use crate::runtime::{JobProgress, Outage};

#[derive(Default)]
pub(super) struct Tracker {
    pub jobs: HashMap<JobId, Box<Tracked>>,
    pub destroyers: BTreeSet<JobId>,
    /// Jobs whose history or decision has changed, and so may have something to report or to do.
    pub dirty: BTreeSet<JobId>,
    /// Jobs whose eventlog has yet to be asked for.
    pub unread: BTreeSet<JobId>,
    /// Jobs on the engine's records that ended while the plugin was away. `Some` while a census is due.
    pub departed: Option<BTreeSet<JobId>>,
    /// From each turn, not yet given to their jobs.
    pub decisions: VecDeque<btree_map::IntoIter<JobId, Decision>>,
    pub inputs: Vec<Input>,
    pub occupancy: Occupancy,
    pub busy_sent: NodeSet,
    pub follows_idle_nodes: bool,
    pub steering: Steering,
    pub config: Option<Arc<Config>>,
    pub rules: Option<Arc<Rules>>,

    pub snapshot: Option<Arc<Snapshot>>,
    /// Volumes that a job is to create or destroy, until the engine has ruled on that job.
    unsure: BTreeMap<VolumeName, JobId>,
    pub outage: Option<Outage>,
    /// For `warren doctor`: a fault in Flux's own configuration.
    pub site_problem: Option<String>,
}

impl Tracker {
    pub fn admit(&self, job: &Submission) -> Result<(), Rejection> {
        let Some(rules) = &self.rules else { return Ok(()) };
        let may_have_changed = |name: &VolumeName| self.unsure.contains_key(name);
        admission::admit(job, Scheduler::Flux, rules, self.snapshot.as_deref(), may_have_changed).map(drop)
    }

    pub fn track(&mut self, job: Tracked) {
        let id = job.submission.id;
        let spec = admission::outline(&job.submission, Scheduler::Flux, self.rules.as_deref());
        self.destroyers.extend(spec.destroys().map(|_| id));
        if let Some(name) = spec.creates().or(spec.destroys()).filter(|_| job.refusal.is_none()) {
            self.unsure.insert(name.clone(), id);
        }
        self.unread.extend(job.is_fetching().then_some(id));
        self.dirty.insert(id);
        self.jobs.insert(id, Box::new(job));
    }

    pub fn change<T>(&mut self, id: JobId, change: impl FnOnce(&mut Tracked) -> T) -> Option<T> {
        self.jobs.get_mut(&id).map(|job| change(job))
    }

    /// Sends for the eventlog of a job whose history is only presumed. True if it was.
    pub fn stop_presuming(&mut self, id: JobId) -> bool {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.recall == Recall::Presumed) else {
            return false;
        };
        job.recall = Recall::Fetching(Vec::new());
        self.unread.insert(id);
        true
    }

    /// The destroy jobs that a job depends on, if that has been worked out.
    pub fn upstream_of(&self, id: JobId) -> Option<Vec<JobId>> {
        let job = self.jobs.get(&id).filter(|job| !job.has_parents)?;
        Some(job.submission.upstream.iter().copied().collect())
    }

    /// Gives one job its new decision. False if none is left to give.
    pub fn deliver_a_decision(&mut self) -> bool {
        let Some(decisions) = self.decisions.front_mut() else { return false };
        match decisions.next() {
            Some((id, decision)) => {
                self.unsure.retain(|_, job| *job != id);
                self.change(id, |job| job.decision = Some(decision)).map(|()| self.dirty.insert(id));
            }
            None => drop(self.decisions.pop_front()),
        }
        true
    }

    /// The job has left the job manager.
    pub fn forget(&mut self, id: JobId) {
        self.destroyers.remove(&id);
        if !self.steering.lagging.remove(&id) {
            self.move_up();
        }
        self.unsure.retain(|_, job| *job != id);
        match self.jobs.get(&id) {
            Some(job) if job.is_fetching() => {
                self.departed.get_or_insert_default().insert(id);
                self.unread.insert(id);
            }
            Some(job) if job.reported.is_some() => self.report(id),
            _ => {}
        }
        self.jobs.remove(&id);
    }

    /// Tells the engine of any change in a job's stage.
    pub fn report(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| !job.is_fetching()) else { return };
        let stage = job.history.stage(&job.nodes);
        if job.reported.as_ref() != Some(&stage) {
            self.inputs.push(Input::Job(job.submission.clone(), job.reported.insert(stage).clone()));
        }
        if job.history.aborted_by.take().is_some_and(|uid| [0, crate::runtime::operator()].contains(&uid)) {
            self.inputs.push(Input::Release(id));
        }
    }

    /// Takes in a job's eventlog, which is empty if Flux has purged the job.
    pub fn recover(&mut self, id: JobId, eventlog: Vec<Event>) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.recover(eventlog);
            self.dirty.insert(id);
        } else if self.departed.as_mut().is_some_and(|departed| departed.remove(&id)) {
            let mut history = History::default();
            eventlog.iter().for_each(|event| history.hear(event));
            let ending =
                if let Stage::Ended(ending) = history.stage(&[]) { ending } else { Ending::Otherwise };
            let submission = Submission { id, ..Submission::draft(0, Source::default(), Request::nodes(0)) };
            self.inputs.push(Input::Job(submission.into(), Stage::Ended(ending)));
        }
    }

    /// A constraint that lists the ranks to avoid means something else on a machine of another size.
    pub fn take_cluster(&mut self, cluster: Arc<Cluster>) {
        if self.steering.take_cluster(cluster) {
            self.mark_all_dirty();
        }
    }

    pub fn take_closed(&mut self, closed: NodeSet) {
        if self.steering.take_closed(closed) {
            self.mark_all_dirty();
        }
    }

    /// `is_busy` says that there is more to do, or that an eventlog is on its way.
    pub fn aim_marks(&mut self, is_busy: bool) {
        let awaits_a_decision =
            || self.jobs.values().any(|job| job.history.left_depend && job.decision.is_none());
        let is_behind =
            is_busy || !self.unread.is_empty() || (self.steering.is_closing() && awaits_a_decision());
        self.steering.aim_marks(self.jobs.len(), !is_behind);
    }

    pub fn hear_of_marks(&mut self, response: io::Result<String>) {
        let had_failed = self.steering.marks.have_failed();
        self.steering.marks.hear(response);
        if self.steering.marks.have_failed() != had_failed {
            self.mark_all_dirty();
        }
    }

    fn mark_all_dirty(&mut self) {
        // Appending a whole tree is several times quicker than inserting its keys.
        self.dirty.append(&mut self.jobs.keys().copied().collect());
    }

    /// What the job's decision calls for next. `None` also while its eventlog must be read first.
    pub fn next_operation(&mut self, id: JobId, now: Moment) -> Option<Operation> {
        let job = self.jobs.get(&id).filter(|job| !job.is_fetching())?;
        let in_outage = self.outage.as_ref().map(|outage| outage.decision(progress(&job.history), now));
        let decision = in_outage.as_ref().or(job.decision.as_ref())?;
        let in_force =
            (job.history.dependency != Hold::Open && !job.flags.parked).then_some(&job.history.ranks);
        let next =
            operations::next(&job.history, job.flags, decision, &Scheduler::Flux.workflow(id), |allowed| {
                self.steering
                    .ranks(Course { id, in_force, allowed, leeway: decision.spare_nodes }, self.jobs.len())
            });
        next.filter(|_| !self.stop_presuming(id))
    }

    /// A job has got nodes or gone, so the oldest one whose constraint lags takes its place at the front.
    pub fn move_up(&mut self) {
        self.dirty.extend(self.steering.lagging.pop_first());
    }

    pub fn lose_engine(&mut self, outage: Outage) {
        (self.outage, self.snapshot) = (Some(outage), None);
        self.mark_all_dirty();
    }

    /// Marks dirty the jobs that hold nodes through an outage that has gone on too long.
    pub fn mark_overdue_dirty(&mut self, now: Moment) {
        if self.outage.as_ref().is_some_and(|outage| now >= outage.deadline()) {
            self.dirty.extend(self.jobs.iter().filter(|(_, job)| job.history.allocated).map(|(id, _)| id));
        }
    }

    /// A new engine must hear of everything, and of how the `recorded` jobs that are gone ended.
    pub fn restart(&mut self, recorded: Vec<JobId>) {
        let gone: BTreeSet<_> = recorded.into_iter().filter(|id| !self.jobs.contains_key(id)).collect();
        self.unread.extend(&gone);
        self.departed.get_or_insert_default().extend(gone);
        self.jobs.values_mut().for_each(|job| (job.reported, job.decision) = (None, None));
        self.decisions.clear();
        self.mark_all_dirty();
        (self.outage, self.snapshot, self.busy_sent) = (None, None, NodeSet::default());
    }

    /// What has to go to the engine now.
    pub fn take_inputs(&mut self) -> Vec<Input> {
        if self.departed.take_if(|departed| departed.is_empty()).is_some() {
            self.inputs.push(Input::Census(self.jobs.keys().copied().collect()));
        }
        if (self.follows_idle_nodes || !self.inputs.is_empty()) && self.busy_sent != self.occupancy.busy {
            self.busy_sent.clone_from(&self.occupancy.busy);
            self.inputs.push(Input::Busy(self.busy_sent.clone()));
        }
        std::mem::take(&mut self.inputs)
    }
}

fn progress(history: &History) -> JobProgress {
    match (history.allocated, history.environment_posted) {
        (had_nodes, _) if history.is_ending() => JobProgress::Ended { had_nodes },
        (true, true) => JobProgress::Running,
        (true, false) => JobProgress::Starting,
        (false, _) => JobProgress::Queued,
    }
}
