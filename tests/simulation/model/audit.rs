//! The promises that take both the back end and the scheduler to check. Those about slices, holders and
//! space are kept by the back end itself.

use std::collections::BTreeSet;
use std::mem;

use warren::internals::config::Timeout;
use warren::internals::lifecycle::{Ending, Job, State, Status};
use warren::internals::model::{JobId, VolumeName, VolumeState};

use super::storage::Change;
use super::{JobState, World};

/// Whether a job's owner can read `words` in its record.
pub fn mentions(record: &Job, words: &str) -> bool {
    let failure = record.failure.iter().map(|failure| failure.to_string());
    failure.chain(record.notes.iter().map(|note| note.to_string())).any(|text| text.contains(words))
}

impl World {
    pub(super) fn audit(&mut self) {
        for id in mem::take(&mut self.queue.started) {
            self.audit_start(id);
        }
        for change in mem::take(&mut self.storage.changes) {
            match change {
                Change::DroppedResults { job, by_hand: true } => self.deleted_by_hand.extend([job]),
                Change::DroppedResults { job, by_hand: false } => self.audit_loss(job),
                Change::Created(job) => {
                    assert!(self.has_succeeded(job), "job {job} made a volume without exiting 0");
                    self.creators.insert(job);
                }
                Change::Destroyed(volume, job) => self.audit_destruction(&volume, job),
            }
        }
    }

    fn has_succeeded(&self, id: JobId) -> bool {
        let job = self.job(id);
        job.ending == Ending::Succeeded && matches!(job.job_state, JobState::Ending | JobState::Gone)
    }

    fn audit_start(&mut self, id: JobId) {
        let job = &self.queue.jobs[&id];
        let nodes: BTreeSet<_> = self.queue.cluster.names(&job.nodes).collect();
        // No engine can know at once of a deletion by hand.
        let was_changed_by_hand = self.storage.changed_by_hand.contains(&id);
        let flow = self.storage.flow_of(id).filter(|flow| !flow.shown.deleting);
        let is_ready = flow
            .as_ref()
            .is_some_and(|flow| (flow.shown.state, &flow.shown.status) == (State::PreRun, &Status::Ready));
        assert!(is_ready || was_changed_by_hand, "job {id} starts before PreRun is ready");
        let Some(flow) = flow.filter(|_| is_ready) else { return };
        assert_eq!(
            nodes,
            flow.claim.nodes.iter().collect(),
            "job {id} starts on other nodes than its storage"
        );
        let unmounted = if flow.mounts() { nodes.len() - flow.mounted.len() } else { 0 };
        assert!(
            unmounted <= job.script.tolerance as usize,
            "job {id} starts with {unmounted} nodes unmounted"
        );
        flow.uncopied = flow.copies_out();
    }

    /// Results may be lost for four reasons. The reason must be true, and on record.
    fn audit_loss(&self, id: JobId) {
        let (record, config) = (self.record(id), &self.settings.config);
        let age = record.ended.map(|(_, when)| self.now.since(when));
        let has_passed = |Timeout(limit): Timeout| limit.is_some() && age >= limit;
        let reasons = [
            (self.abandoned.contains(&id), "abandoned on request"),
            (has_passed(config.keep_failed_copy_out), "(keep_failed_copy_out)"),
            (has_passed(config.teardown_after) || has_passed(config.epilog_timeout), "copied out is deleted"),
        ];
        let is_explained = reasons.iter().any(|(holds, words)| *holds && mentions(&record, words));
        assert!(is_explained, "the results of job {id} are deleted without a reason: {}", record.reason());
    }

    fn audit_destruction(&self, volume: &VolumeName, destroyer: Option<JobId>) {
        let Some(destroyer) = destroyer else { return };
        assert!(self.has_succeeded(destroyer), "job {destroyer} destroys {volume} without exiting 0");
        let directive = format!("#DW persistentdw name={volume}");
        for (id, job) in self.queue.jobs.range(..destroyer) {
            let waits = matches!(job.job_state, JobState::Queued | JobState::Granted) && job.requeues == 0;
            if waits && job.script.directives.contains(&directive) {
                assert!(self.record(*id).failure.is_some(), "{volume} is destroyed ahead of job {id}");
            }
        }
    }

    pub(super) fn audit_at_rest(&mut self) {
        for (&id, job) in &self.queue.jobs {
            let record = self.find(id);
            assert!(job.job_state == JobState::Gone, "job {id} is stuck: {:?}", record.map(|it| it.reason()));
            let Some(record) = record else {
                assert_eq!(job.starts, 0, "job {id} ran without a record");
                continue;
            };
            assert!(record.is_over(), "the record of job {id} is stuck: {}", record.reason());
            let reason = job.failure.as_ref().map(|failure| failure.to_string());
            assert!(reason.is_none_or(|reason| !reason.is_empty()), "job {id} failed without a reason");
            let hides_a_loss =
                self.deleted_by_hand.contains(&id) && record.failure.is_none() && record.notes.is_empty();
            assert!(!hides_a_loss, "job {id} lost its results in silence");
            if record.spec().creates().is_some() && !self.creators.contains(&id) {
                let is_told = record.failure.is_some() || mentions(&record, "was not created");
                assert!(is_told, "job {id} made no volume, and does not say so");
            }
        }
        assert!(self.storage.flows.is_empty(), "workflows are left: {:?}", self.storage.flows.keys());
        assert!(self.storage.instances.values().all(|instance| instance.volume.state == VolumeState::Active));
        assert_eq!(self.storage.absent, BTreeSet::new(), "nodes that are up are still called absent");
        assert_eq!(self.doctor(), "[]");
    }
}
