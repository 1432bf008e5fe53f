//! Answers a query, if its caller may ask it.

use super::Engine;
use super::query::{Answer, FollowUp, Query, QueryError, Question};
use super::report::{Checked, OutputLine};
use super::submission::Awaited;
use crate::directive::Source;
use crate::lifecycle::Job;
use crate::model::{JobId, Moment};

impl Engine {
    pub(super) fn answer(
        &mut self,
        Question { caller, query, .. }: &Question,
        now: Moment,
    ) -> Result<Answer, QueryError> {
        let caller = *caller;
        match query {
            Query::Disable { .. } | Query::Enable { .. } | Query::GiveUp { .. } | Query::Release { .. }
                if !self.settings.is_administrator(caller) =>
            {
                Err(QueryError::NotAdministrator)
            }
            Query::Jobs { finished } => Answer::of(self.list_jobs(caller, *finished, now)?),
            Query::Why { job } => match self.describe_array(job, caller, now)? {
                Some(array) => Answer::of(array),
                None => Answer::of(self.describe(&self.own_job(job, caller)?, now)),
            },
            Query::Volumes => Answer::of(self.list_volumes(caller)?),
            Query::Rabbits => Answer::of(self.list_rabbits()?),
            Query::RabbitsOf { job } if self.private_jobs => {
                Answer::of(self.rabbits_of(&self.own_job(job, caller)?)?)
            }
            Query::RabbitsOf { job } => Answer::of(self.rabbits_of(&self.find_job(job)?)?),
            Query::Plan { nodes, source } => Answer::of(self.dry_run(caller, *nodes, source)),
            Query::Check { source } => Answer::of(self.check(source)),
            Query::Environment { job } => self.environment(&self.own_job(job, caller)?),
            Query::OutputLine { job, node } => {
                let job = self.own_job(job, caller).ok();
                Answer::of(job.and_then(|job| self.output_line(&job, node)).unwrap_or(OutputLine::Nothing))
            }
            Query::Doctor => Ok(Answer::of(self.diagnose(caller, now))?
                .then(self.not_ready.is_none().then_some(FollowUp::Problems))),
            Query::Statistics => Answer::of(self.statistics()?),
            Query::Disable { rabbit, reason, dry_run } => self.disable(rabbit, Some(reason), *dry_run),
            Query::Enable { rabbit, dry_run } => self.disable(rabbit, None, *dry_run),
            Query::GiveUp { node, dry_run } => self.give_up(node, *dry_run),
            Query::Release { job, dry_run } => {
                match self.id_of(job).filter(|id| self.jobs.unreadable.contains_key(id)) {
                    Some(id) => self.discard_record(id, *dry_run, now),
                    None => self.release(self.find_job(job)?, *dry_run, now),
                }
            }
            Query::Destroy { volume, dry_run } => {
                self.destroy(volume, &self.own_volume(volume, caller)?, *dry_run, now)
            }
            Query::Visit { volume, job, path, visit } => {
                let keeper = job.as_ref().map(|job| self.own_job(job, caller)).transpose()?;
                self.visit(volume, keeper, path, visit, caller, now)
            }
            Query::StopVisit { job } => self.stop(self.own_job(job, caller)?, now),
            Query::Extend { volume, length } => self.extend(volume, caller, Some(*length), now),
            Query::Restore { volume } => self.extend(volume, caller, None, now),
            Query::Grow { volume, size } => self.grow(volume, caller, *size),
            Query::Share { volume, share } => self.share(volume, caller, *share),
            Query::Unshare { volume, party } => self.unshare(volume, caller, *party),
            Query::RetryCopyOutTo { job, to } => {
                self.retry_copy_out(self.own_job(job, caller)?, Some(to), now)
            }
            Query::RetryCopyOut { job } => self.retry_copy_out(self.own_job(job, caller)?, None, now),
            Query::AbandonCopyOut { job, dry_run }
                if self.settings.is_administrator(caller)
                    && self.unclaimed().any(|(name, _)| **name == **job) =>
            {
                self.delete_unclaimed(job.as_str().into(), *dry_run)
            }
            Query::AbandonCopyOut { job, dry_run } => {
                self.abandon_copy_out(self.own_job(job, caller)?, *dry_run, now)
            }
        }
    }

    fn check(&self, source: &Source) -> Option<Checked> {
        let (directives, warnings) = self.settings.rules.as_ref().ok()?.review(source).accept().ok()?;
        Some(Checked { directives, warnings })
    }

    pub(super) fn may_see(&self, caller: u32, job: &Job) -> bool {
        job.spec().owner.uid == caller || self.settings.is_administrator(caller)
    }

    fn own_job(&self, name: &str, caller: u32) -> Result<Job, QueryError> {
        let job = self.find_job(name)?;
        if self.may_see(caller, &job) { Ok(job) } else { Err(QueryError::NotOwner(job.spec().label.clone())) }
    }

    /// By number, or as the scheduler shows it.
    fn id_of(&self, name: &str) -> Option<JobId> {
        let label = name.trim().replace('ƒ', "f");
        let by_label = || {
            let active = self.jobs.active().find(|job| job.spec().label == label).map(|job| job.spec().id);
            active.or_else(|| self.jobs.store.id_of(&label).ok()?)
        };
        label.parse().ok().map(JobId).or_else(by_label)
    }

    fn find_job(&self, name: &str) -> Result<Job, QueryError> {
        let id = self.id_of(name);
        id.and_then(|id| self.jobs.recall(id)).ok_or_else(|| match &self.settings.rules {
            _ if id.is_some_and(|id| self.jobs.unreadable.contains_key(&id)) => {
                QueryError::Unreadable(name.into())
            }
            Err(error) if !self.unread.is_empty() => QueryError::Waiting(Awaited::Ruleset(error.clone())),
            _ => QueryError::UnknownJob(name.into()),
        })
    }
}
