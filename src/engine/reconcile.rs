//! One turn: observe, step and plan until nothing changes, save, and only then act.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::dispatch::{Clearance, Subject};
use super::{Avoided, Engine, Input, Output, Question, StoreError};
use crate::backend::{Fault, NotReady, Observation, Order};
use crate::lifecycle::{
    Action, Context, Decision, Desired, Ending, Job, Observed, Phase, Refused, Stage, State, Terms, Workflow,
};
use crate::model::{JobId, Moment, Topology, VolumeState};
use crate::placement::{NodeMap, PlanInputs, QueueState, Snapshot, Verdict, commonly_avoided, plan};

/// How long planning waits for the view to show a volume's coming or going. Another tool may have undone it.
const CATCH_UP: Duration = Duration::from_secs(10);

impl Engine {
    /// Takes the `inputs`, unless the back end is still starting, when there is no output either. After an
    /// error nothing has been acted on, and the engine must be opened afresh.
    pub fn turn(
        &mut self,
        observation: Result<Observation, NotReady>,
        inputs: &mut Vec<Input>,
        now: Moment,
    ) -> Result<Option<Output>, StoreError> {
        self.observe(observation);
        if self.not_ready == Some(NotReady::Starting) {
            return Ok(None);
        }
        self.jobs.begin(now)?;
        self.jobs.needs_plan |= self.volumes.due.take_if(|due| *due <= now).is_some();
        if self.settings.rules.is_ok() {
            self.retry_unread(now);
        }
        let questions: Vec<_> = inputs.drain(..).filter_map(|input| self.take(input, now)).collect();
        self.settle(now);
        let mut output = Output::default();
        for question in questions {
            output.answers.push((question.ticket, self.answer(&question, now)));
            self.settle(now);
        }
        self.volumes.save(&self.jobs.store)?;
        self.jobs.commit(now)?;
        self.act(&mut output, now);
        Ok(Some(output))
    }

    fn observe(&mut self, observation: Result<Observation, NotReady>) {
        let not_ready = observation.as_ref().err();
        if not_ready != self.not_ready.as_ref() {
            if let Some(NotReady::Unavailable(reason)) = not_ready {
                tracing::warn!("waiting for {reason}");
            }
            self.not_ready = not_ready.cloned();
            self.jobs.mark_all_dirty();
        }
        let Ok(observation) = observation else { return };
        if let Some(mut machine) = observation.machine {
            if let Some(old) = self.machine.as_ref().filter(|_| machine.volumes == self.volumes.reported) {
                machine.volumes = old.volumes.clone();
            } else {
                (self.volumes.reported, self.jobs.needs_plan) = (machine.volumes.clone(), true);
            }
            self.jobs.needs_plan |= self.machine.as_ref() != Some(&machine);
            self.machine = Some(machine);
        }
        for (name, workflow) in observation.workflows {
            match self.jobs.owner_of(&name) {
                Some(id) => self.jobs.dirty.insert(id),
                None => self.orphans.insert(name.clone()),
            };
            match workflow {
                Some(workflow) => self.workflows.insert(name, workflow),
                None => self.workflows.remove(&name),
            };
        }
    }

    /// Gives a question back, to be answered once every other input has had its effect.
    fn take(&mut self, input: Input, now: Moment) -> Option<Question> {
        match input {
            Input::Job(submission, stage) => self.take_report(submission, stage, now),
            Input::AllJobs(present) => self.take_all_jobs(&present, now),
            Input::Cluster(cluster) if self.cluster.as_ref() != Some(&cluster) => {
                (self.cluster, self.jobs.needs_plan) = (Some(cluster), true);
            }
            Input::Cluster(_) => {}
            Input::Busy(busy) => {
                self.jobs.needs_plan |= self.follows_idle_nodes && busy != self.busy;
                self.busy = busy;
            }
            Input::PrivateJobs(private) => self.private_jobs = private,
            Input::Release(id) => drop(self.jobs.edit(id, |job| job.release(now))),
            Input::Repeat(id) => drop(self.jobs.touched.insert(id)),
            Input::Question(question) => return Some(question),
            Input::Finished(task, result) => {
                self.dispatcher.finish(&task, &result, now);
                let (Subject::Job(id), Order::Workflow(_, action)) = (&task.subject, &task.order) else {
                    return None;
                };
                self.jobs.dirty.insert(*id);
                match result {
                    Ok(reply) => {
                        self.edit_in_context(*id, now, |job, context| job.receive(action, Ok(reply), context))
                    }
                    Err(Fault::Refused(why)) => self.edit_in_context(*id, now, |job, context| {
                        job.receive(action, Err(Refused(why)), context)
                    }),
                    Err(Fault::Transient(why)) => tracing::debug!("job {id}: will retry: {why}"),
                }
            }
        }
        None
    }

    fn edit_in_context(&mut self, id: JobId, now: Moment, change: impl FnOnce(&mut Job, Context)) {
        let Some(job) = self.jobs.get(id) else { return };
        let nowhere = Topology::default();
        let context = Context {
            observed: observed(&self.not_ready, self.workflows.get(&job.spec().workflow)),
            last_error: self.dispatcher.last_error(&Subject::Job(id)),
            topology: self.machine.as_ref().map_or(&nowhere, |machine| &machine.topology),
            limits: &self.settings.limits,
            now,
        };
        self.jobs.edit(id, |job| change(job, context));
    }

    /// Steps and plans until neither has anything to add.
    fn settle(&mut self, now: Moment) {
        self.confirm_drains();
        loop {
            while let Some(id) = self.jobs.dirty.pop_first() {
                self.step(id, now);
            }
            let has_planned = self.jobs.needs_plan && self.plan(now);
            if !has_planned && !self.propose_the_front(now) {
                return;
            }
        }
    }

    fn propose_the_front(&mut self, now: Moment) -> bool {
        let (Some(machine), Some(snapshot), None) = (&self.machine, &self.snapshot, &self.not_ready) else {
            return false;
        };
        self.jobs.propose_the_front(machine, &snapshot.node_map, now)
    }

    fn step(&mut self, id: JobId, now: Moment) {
        // Only a destroy could take the place of a job that is requeued, so without one its record may end.
        let may_be_destroyed =
            |name| self.snapshot.as_ref().is_none_or(|it| it.changers(name).next().is_some());
        let keeps_its_place = self.jobs.get(id).is_some_and(|job| job.spec().uses().any(may_be_destroyed));
        self.edit_in_context(id, now, |job, context| {
            job.step(context);
            job.may_be_requeued &= keeps_its_place || job.phase != Phase::Done;
            if id.is_internal() {
                schedule_internal(job, now);
            }
        });
        let job = self.jobs.get(id);
        let due = job.and_then(|job| job.next_deadline(&self.settings.limits));
        if let Some(action) = job.and_then(|job| self.action(job)) {
            self.dispatcher.queue.insert((matches!(action, Action::Create(_)), id));
        } else if self.dispatcher.forget(&Subject::Job(id)) {
            self.jobs.dirty.insert(id);
        }
        self.jobs.set_timer(id, due);
    }

    fn action(&self, job: &Job) -> Option<Action> {
        job.action(observed(&self.not_ready, self.workflows.get(&job.spec().workflow)))
    }

    /// Whether the back end shows what finished jobs did to volumes. Once a creator's record is
    /// over, nothing else says that its volume exists or takes up space.
    fn has_caught_up(&mut self, now: Moment) -> bool {
        let Self { jobs, machine, .. } = self;
        jobs.expected_volumes.retain(|name, (made, when)| {
            let volume = machine.as_ref().and_then(|machine| machine.volumes.get(name));
            let shown = volume.map_or(!*made, |volume| *made && volume.state != VolumeState::Creating);
            !shown && now < *when + CATCH_UP
        });
        jobs.expected_volumes.is_empty()
    }

    fn refresh_volumes(&mut self, now: Moment) {
        let Some(machine) = &mut self.machine else { return };
        // Until the scheduler's queue is known, a volume may have users that are not on record.
        let terms = Terms {
            grace: self.settings.terms().grace.filter(|_| self.knows_all_jobs),
            ..self.settings.terms()
        };
        let over;
        (machine.volumes, over) = self.volumes.refresh(&self.jobs, terms, now);
        for name in over {
            if let Err(error) = self.start_destroy(&name, now) {
                tracing::warn!("cannot destroy the expired volume {name}: {error}");
            }
        }
    }

    /// False if it cannot plan yet.
    fn plan(&mut self, now: Moment) -> bool {
        let ready = self.has_caught_up(now);
        if ready && self.not_ready.is_none() {
            self.refresh_volumes(now);
        }
        let (Some(machine), Some(cluster), None, true) =
            (&self.machine, &self.cluster, &self.not_ready, ready)
        else {
            return false;
        };
        let is_current = |node_map: &Arc<NodeMap>| {
            node_map.topology == machine.topology && Arc::ptr_eq(&node_map.cluster, cluster)
        };
        let node_map =
            self.snapshot.take().map(|snapshot| snapshot.node_map.clone()).filter(is_current).unwrap_or_else(
                || {
                    self.basis = None;
                    self.jobs.front.recount();
                    Arc::new(NodeMap::new(machine.topology.clone(), cluster.clone()))
                },
            );
        let failures = |id| {
            self.jobs.recall(id).filter(|job| !job.took_effect()).map(|job| job.failure_summary().to_string())
        };
        let policy = &self.settings.policy;
        let inputs =
            PlanInputs { machine, node_map: &node_map, busy: &self.busy, policy, failures: &failures };
        let partial = self.basis.as_ref().and_then(|basis| {
            Some(plan(inputs, self.jobs.unsettled().map(|job| &job.candidate)))
                .filter(|plan| plan.basis == *basis)
        });
        let is_whole = partial.is_none();
        let plan = partial.unwrap_or_else(|| plan(inputs, self.jobs.active().map(|job| &job.candidate)));

        let (abilities, policy) = (machine.abilities.clone(), policy.clone());
        let snapshot =
            self.snapshot.insert(Snapshot { node_map, registry: plan.registry, abilities, policy }.into());
        (self.basis, self.jobs.needs_plan) = (Some(plan.basis), false);
        for update in plan.updates {
            self.jobs.edit(update.id, |job| {
                if let Verdict::Admit(claim, _) = &update.verdict {
                    for notice in
                        snapshot.notices(job.spec(), claim.nodes.len() as u32).iter().map(ToString::to_string)
                    {
                        if !job.notices.contains(&notice) {
                            job.notices.push(notice);
                        }
                    }
                }
                job.apply_update(update, now);
            });
        }
        if is_whole {
            let common = commonly_avoided(&snapshot.node_map, self.jobs.active().map(|job| &job.candidate));
            self.avoided = Some(Avoided { by_most: &common | &plan.closed, by_all: plan.closed });
        }
        let follows =
            |job: &Job| matches!(&job.candidate.verdict, Verdict::Go(pick) if pick.follows_idle_nodes);
        self.follows_idle_nodes = self.jobs.unsettled().any(follows);
        true
    }

    fn act(&mut self, output: &mut Output, now: Moment) {
        for id in mem::take(&mut self.jobs.touched) {
            if !id.is_internal() {
                output.decisions.insert(id, self.decision(id));
            }
            let workflow = self.jobs.get(id).map(|job| job.spec().workflow.clone());
            if self.jobs.retire(id) {
                self.orphans.extend(workflow);
            }
        }
        while self.dispatcher.has_room()
            && let Some((_, id)) = self.dispatcher.queue.pop_first()
        {
            let Some(job) = self.jobs.get(id) else { continue };
            let Some(action) = self.action(job) else { continue };
            let deadline = job.next_deadline(&self.settings.limits);
            match self.dispatcher.request(
                Subject::Job(id),
                Order::Workflow(job.spec().workflow.clone(), action),
                now,
            ) {
                Clearance::Go(task) => output.tasks.push(task),
                Clearance::NotBefore(due) => self.jobs.set_timer(id, deadline.into_iter().chain([due]).min()),
                Clearance::InFlight => {}
            }
        }
        let lapses = self.jobs.expected_volumes.values().map(|(_, when)| *when + CATCH_UP);
        output.wake_at = lapses.chain(self.jobs.next_timer()).chain(self.volumes.due).min();
        let announcements = Some(mem::take(&mut self.volumes.announcements)).filter(|all| !all.is_empty());
        output.announcements =
            announcements.map(|all| (self.settings.config.policy.expiry_command.clone(), all));
        for (subject, order) in self.maintenance_orders() {
            match self.dispatcher.request(subject, order, now) {
                Clearance::Go(task) => output.tasks.push(task),
                Clearance::NotBefore(due) => output.wake_at = output.wake_at.into_iter().chain([due]).min(),
                Clearance::InFlight => {}
            }
        }
        output.nodes = self.node_orders();
        output.avoided.clone_from(&self.avoided);
        output.snapshot = self.snapshot.clone().filter(|_| self.not_ready.is_none());
        output.is_planned = !self.jobs.needs_plan;
        output.follows_idle_nodes = self.follows_idle_nodes;
    }

    /// The orders that belong to no job.
    fn maintenance_orders(&mut self) -> Vec<(Subject, Order)> {
        let Self { orphans, workflows, jobs, dispatcher, .. } = self;
        orphans.retain(|name| {
            let is_orphan = workflows.contains_key(name) && jobs.owner_of(name).is_none();
            if !is_orphan {
                dispatcher.forget(&Subject::Orphan(name.clone()));
            }
            is_orphan
        });
        if self.not_ready.is_some() || !self.knows_all_jobs {
            return Vec::new();
        }
        // A create whose reply was lost can land after its job is over. Anything further along may hold data.
        let is_empty = |name: &&_| {
            self.workflows.get(*name).is_some_and(|seen| seen.state == State::Proposal && !seen.deleting)
        };
        let orphans = self.orphans.iter().filter(is_empty).take(4);
        let deletions = orphans
            .map(|name| (Subject::Orphan(name.clone()), Order::Workflow(name.clone(), Action::Delete)));
        deletions.chain(self.absence_order().map(|order| (Subject::AbsentNodes, order))).collect()
    }

    /// What the scheduler should do with a job now.
    fn decision(&self, id: JobId) -> Decision {
        let nowhere = Topology::default();
        let topology = self.machine.as_ref().map_or(&nowhere, |machine| &machine.topology);
        match (self.unread.get(&id), self.jobs.get(id)) {
            (Some(report), _) if !matches!(report.stage, Stage::Ended(_)) => {
                Decision::on_hold(&report.awaited)
            }
            (_, Some(job)) => job.decision(topology),
            (_, None) => self
                .jobs
                .recall(id)
                .map_or_else(|| Desired::Release(BTreeMap::new()).into(), |job| job.decision(topology)),
        }
    }
}

fn observed<'a>(not_ready: &'a Option<NotReady>, workflow: Option<&'a Workflow>) -> Observed<'a> {
    match not_ready {
        Some(NotReady::Starting) => Observed::Unknown("the storage system"),
        Some(NotReady::Unavailable(reason)) => Observed::Unknown(reason),
        None => workflow.map_or(Observed::Absent, Observed::Present),
    }
}

/// A job of Warren's own needs no nodes and runs nothing, but it waits its turn like any other.
fn schedule_internal(job: &mut Job, now: Moment) {
    match (&job.candidate.queue_state, &job.candidate.verdict) {
        // It has no storage of its own to keep.
        _ if matches!(job.phase, Phase::Kept(_)) => drop(job.abandon_copy_out(now)),
        _ if job.failure.is_some() => job.update_stage(&Stage::Ended(Ending::Otherwise), now),
        _ if job.phase == Phase::Running => job.update_stage(&Stage::Ended(Ending::Succeeded), now),
        (QueueState::Queued(_), Verdict::Go(_)) => job.update_stage(&Stage::Granted(Vec::new()), now),
        _ => {}
    }
}
