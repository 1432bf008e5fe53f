//! Bringing the records up to date with the scheduler's reports.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Engine;
use super::submission::{Awaited, Submission, Unread};
use crate::lifecycle::{Cause, Ending, Failure, Job, Stage, Workflow};
use crate::model::{JobId, Moment};

impl Engine {
    pub(super) fn take_report(&mut self, submission: Arc<Submission>, stage: Stage, now: Moment) {
        let id = submission.id;
        self.jobs.touched.insert(id);
        self.unread.remove(&id);
        let current = self.jobs.get(id).filter(|job| !job.is_over());
        let begins_a_run = match (current, &stage) {
            (Some(job), _) => job.is_superseded_by(&stage),
            (None, Stage::Queued(_)) => true,
            // It may be a late report on a run that is over.
            (None, Stage::Granted(_)) => {
                self.jobs.recall(id).is_none_or(|job| submission.seniority.0[0] > job.submitted.0)
            }
            // It has something to clean up only if its record was lost.
            (None, Stage::Ended(_)) => self
                .workflows
                .get(&self.settings.scheduler.workflow(id))
                .is_some_and(Workflow::may_hold_results),
        };
        if begins_a_run {
            match (self.new_run(&submission, now), current) {
                (Ok(run), Some(_)) => drop(self.jobs.edit(id, |job| job.requeue(run, now))),
                (Ok(run), None) => self.jobs.insert(run),
                (Err(awaited), _) => {
                    self.unread.insert(id, Unread { submission, stage, awaited });
                    return;
                }
            }
        }
        if let Stage::Ended(ending) = stage {
            self.jobs.disclose(id, ending);
        }
        self.jobs.edit(id, |job| {
            let symbols = submission.symbols_for(&job.spec().directives);
            if let Stage::Queued(readiness) = stage
                && (&job.spec().request, &job.spec().symbols) != (&submission.request, &symbols)
            {
                job.unstage(readiness, now);
            }
            let run = if matches!(stage, Stage::Ended(_)) { job } else { job.latest_run() };
            run.update_stage(&stage, now);
            submission.amend(&mut run.candidate);
            run.change_symbols(symbols, now);
        });
    }

    pub(super) fn retry_unread(&mut self, now: Moment) {
        for report in std::mem::take(&mut self.unread).into_values() {
            self.take_report(report.submission, report.stage, now);
        }
    }

    fn new_run(&self, submission: &Submission, now: Moment) -> Result<Job, Awaited> {
        // A fresh record would replace it, and an administrator may yet mend it.
        if self.jobs.unreadable.contains_key(&submission.id) {
            return Err(Awaited::UnreadableRecord);
        }
        let validated = self
            .settings
            .rules
            .clone()
            .map_err(Awaited::Ruleset)?
            .review(&submission.source)
            .accept()
            .map_err(|refusal| refusal.brief());
        let (directives, warnings) = validated.clone().unwrap_or_default();
        let spec = submission.spec(self.settings.scheduler, directives);
        let mut job = Job::new(spec, submission.tolerance, now);
        job.notices = warnings;
        job.output = submission
            .output
            .clone()
            .filter(|_| job.spec().directives.iter().any(|it| it.ends().next().is_some()));
        if let Err(refusal) = validated {
            job.fail(Failure::new(Cause::Refused, refusal));
        }
        Ok(job)
    }

    pub(super) fn take_all_jobs(&mut self, present: &BTreeSet<JobId>, now: Moment) {
        let is_gone = |id: &JobId| !present.contains(id) && !id.is_internal();
        let gone: Vec<_> = self.jobs.active().map(|job| job.spec().id).filter(is_gone).collect();
        for id in gone {
            self.jobs.edit(id, |job| job.update_stage(&Stage::Ended(Ending::Otherwise), now));
        }
        self.unread.retain(|id, _| present.contains(id));
        self.jobs.needs_plan |= !std::mem::replace(&mut self.knows_all_jobs, true);
    }
}
