//! One turn: catch up, observe, step and plan until nothing changes, save, and only then act.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::dispatch::{Clearance, Subject};
use super::{Engine, Focus, Input, Output, StoreError};
use crate::backend::{Backend, Blind, Fault, Order};
use crate::lifecycle::{Action, Ending, Gate, Job, Phase, Ruling, Scene, Sight, Stage, State, Workflow};
use crate::model::{JobId, Moment, Topology, VolumeState};
use crate::placement::{Outlook, Standing, Terrain, Verdict, World, plan};

/// How long planning waits for the view to show a volume's coming or going. Another tool may have undone it.
const CATCH_UP: Duration = Duration::from_secs(10);

impl Engine {
    /// `inputs` is emptied unless the records cannot be reached. On any error nothing has been acted
    /// on, and a later turn makes up for this one.
    pub fn turn(
        &mut self,
        backend: &dyn Backend,
        inputs: &mut Vec<Input>,
        now: Moment,
    ) -> Result<Output, StoreError> {
        // Records are read before the back end, so a workflow is never seen before the record that asked for it.
        self.roster.begin(now)?;
        self.observe(backend);
        if self.setting.rules.is_ok() {
            mem::take(&mut self.unread)
                .into_values()
                .for_each(|report| self.take_report(report.submission, report.stage, now));
        }
        inputs.drain(..).for_each(|input| self.take(input, now));

        let mut output = Output::default();
        if !self.is_starting() {
            let mut planned = self.settle(now);
            for question in mem::take(&mut self.questions) {
                let answer = self.answer(&question, now);
                self.answers.push((question, answer));
                planned |= self.settle(now);
            }
            output.outlook = if planned { self.outlook.clone() } else { None };
        }
        self.roster.commit(now)?;
        if !self.is_starting() {
            output.answers = mem::take(&mut self.answers);
            self.act(&mut output, now);
        }
        Ok(output)
    }

    fn observe(&mut self, backend: &dyn Backend) {
        let observation = backend.observe();
        let blind = observation.as_ref().err();
        if blind != self.blind.as_ref() {
            if let Some(Blind::Unavailable(reason)) = blind {
                tracing::warn!("waiting for {reason}");
            }
            self.blind = blind.cloned();
            self.roster.stir_all();
        }
        let Ok(observation) = observation else { return };
        if let Some(machine) = observation.machine {
            self.roster.needs_plan |= self.machine.as_ref() != Some(&machine);
            self.machine = Some(machine);
        }
        for (name, workflow) in observation.workflows {
            match self.roster.owner_of(&name) {
                Some(id) => self.roster.stirred.insert(id),
                None => self.strays.insert(name.clone()),
            };
            match workflow {
                Some(workflow) => self.workflows.insert(name, workflow),
                None => self.workflows.remove(&name),
            };
        }
    }

    fn take(&mut self, input: Input, now: Moment) {
        match input {
            Input::Job(submission, stage) => self.take_report(submission, stage, now),
            Input::Census(present) => self.take_census(&present, now),
            Input::Cluster(cluster) if self.cluster.as_ref() != Some(&cluster) => {
                (self.cluster, self.roster.needs_plan) = (Some(cluster), true);
            }
            Input::Cluster(_) => {}
            Input::Busy(busy) => {
                self.roster.needs_plan |= self.follows_idle_nodes && busy != self.busy;
                self.busy = busy;
            }
            Input::Release(id) => drop(self.roster.edit(id, |job| job.release(now))),
            Input::Question(question) => self.questions.push(question),
            Input::Finished(task, result) => {
                self.dispatcher.finish(&task, &result, now);
                let (Subject::Job(id), Order::Workflow(_, action)) = (&task.subject, &task.order) else {
                    return;
                };
                self.roster.stirred.insert(*id);
                match result {
                    Ok(reply) => self.in_scene(*id, now, |job, scene| job.receive(action, Ok(reply), scene)),
                    Err(Fault::Refused(why)) => {
                        self.in_scene(*id, now, |job, scene| job.receive(action, Err(why), scene))
                    }
                    Err(Fault::Passing(why)) => tracing::debug!("job {id}: will retry: {why}"),
                }
            }
        }
    }

    fn in_scene(&mut self, id: JobId, now: Moment, change: impl FnOnce(&mut Job, Scene)) {
        let Some(job) = self.roster.get(id) else { return };
        let nowhere = Topology::default();
        let scene = Scene {
            sight: sight(&self.blind, self.workflows.get(&job.ask().workflow)),
            snag: self.dispatcher.snag(&Subject::Job(id)),
            topology: self.machine.as_ref().map_or(&nowhere, |machine| &machine.topology),
            limits: &self.setting.limits,
            now,
        };
        self.roster.edit(id, |job| change(job, scene));
    }

    /// Steps and plans until neither has anything to add. True if it planned.
    fn settle(&mut self, now: Moment) -> bool {
        let mut planned = false;
        self.confirm_drains();
        loop {
            while let Some(id) = self.roster.stirred.pop_first() {
                if self.setting.drives(id) {
                    self.step(id, now);
                }
            }
            if !(self.roster.needs_plan && self.plan(now)) {
                return planned;
            }
            planned = true;
        }
    }

    fn step(&mut self, id: JobId, now: Moment) {
        self.in_scene(id, now, |job, scene| {
            job.step(scene);
            if id.is_errand() {
                play_scheduler(job, now);
            }
        });
        let job = self.roster.get(id);
        let due = job.and_then(|job| job.next_deadline(&self.setting.limits));
        if let Some(action) = job.and_then(|job| self.action(job)) {
            self.dispatcher.queue.insert((matches!(action, Action::Create(_)), id));
        } else if self.dispatcher.forget(&Subject::Job(id)) {
            self.roster.stirred.insert(id);
        }
        self.roster.set_timer(id, due);
    }

    fn action(&self, job: &Job) -> Option<Action> {
        job.action(sight(&self.blind, self.workflows.get(&job.ask().workflow)))
    }

    /// Whether this process's view shows what finished jobs did to volumes. Once a creator's record is
    /// over, nothing else says that its volume exists or takes up space.
    fn has_caught_up(&mut self, now: Moment) -> bool {
        let Self { roster, machine, .. } = self;
        roster.foretold.retain(|name, (made, when)| {
            let volume = machine.as_ref().and_then(|machine| machine.volumes.get(name));
            let shown = volume.map_or(!*made, |volume| *made && volume.state != VolumeState::Creating);
            !shown && now < *when + CATCH_UP
        });
        roster.foretold.is_empty()
    }

    /// False if this process cannot or need not plan.
    fn plan(&mut self, now: Moment) -> bool {
        let wanted = match self.setting.focus {
            Focus::Everything => true,
            // A hook's view of the scheduler ages, so it plans no longer than it must.
            Focus::Placing(id) => self.roster.get(id).is_some_and(|job| job.claim().is_none()),
            Focus::Following(_) => false,
        };
        let ready = self.has_caught_up(now) && wanted;
        let (Some(machine), Some(cluster), None, true) = (&self.machine, &self.cluster, &self.blind, ready)
        else {
            return false;
        };
        let is_current = |terrain: &Arc<Terrain>| {
            terrain.topology == machine.topology && Arc::ptr_eq(&terrain.cluster, cluster)
        };
        let terrain =
            self.outlook.take().map(|outlook| outlook.terrain).filter(is_current).unwrap_or_else(|| {
                self.footing = None;
                Arc::new(Terrain::new(machine.topology.clone(), cluster.clone()))
            });
        let failures = |id| self.roster.recall(id).filter(|job| !job.took_effect()).map(|job| job.downfall());
        let policy = &self.setting.policy;
        let world = World { machine, terrain: &terrain, busy: &self.busy, policy, failures: &failures };
        let partial = self.footing.as_ref().and_then(|footing| {
            Some(plan(world, self.roster.unsettled().map(|job| &job.applicant)))
                .filter(|plan| plan.footing == *footing)
        });
        let plan = partial.unwrap_or_else(|| plan(world, self.roster.active().map(|job| &job.applicant)));

        let (abilities, policy) = (machine.abilities.clone(), policy.clone());
        let outlook = self.outlook.insert(Outlook { terrain, registry: plan.registry, abilities, policy });
        (self.footing, self.closed, self.roster.needs_plan) = (Some(plan.footing), Some(plan.closed), false);
        for decision in plan.decisions {
            self.roster.edit(decision.id, |job| {
                if let Verdict::Admit(claim, _) = &decision.verdict {
                    job.notices = outlook.notices(job.ask(), claim.nodes.len() as u32);
                }
                job.obey(decision, now);
            });
        }
        let follows =
            |job: &Job| matches!(&job.applicant.verdict, Verdict::Go(pick) if pick.follows_idle_nodes);
        self.follows_idle_nodes = self.roster.unsettled().any(follows);
        true
    }

    fn act(&mut self, output: &mut Output, now: Moment) {
        for id in mem::take(&mut self.roster.touched) {
            if !id.is_errand() {
                output.rulings.insert(id, self.ruling(id));
            }
            let workflow = self.roster.get(id).map(|job| job.ask().workflow.clone());
            if self.roster.retire(id) {
                self.strays.extend(workflow);
            }
        }
        while self.dispatcher.has_room()
            && let Some((_, id)) = self.dispatcher.queue.pop_first()
        {
            let Some(job) = self.roster.get(id) else { continue };
            let Some(action) = self.action(job) else { continue };
            let deadline = job.next_deadline(&self.setting.limits);
            match self.dispatcher.request(
                Subject::Job(id),
                Order::Workflow(job.ask().workflow.clone(), action),
                now,
            ) {
                Clearance::Go(task) => output.tasks.push(task),
                Clearance::NotBefore(due) => {
                    self.roster.set_timer(id, deadline.into_iter().chain([due]).min())
                }
                Clearance::InFlight => {}
            }
        }
        let lapses = self.roster.foretold.values().map(|(_, when)| *when + CATCH_UP);
        output.wake_at = lapses.chain(self.roster.next_timer()).min();
        for (subject, order) in self.chores() {
            match self.dispatcher.request(subject, order, now) {
                Clearance::Go(task) => output.tasks.push(task),
                Clearance::NotBefore(due) => output.wake_at = output.wake_at.into_iter().chain([due]).min(),
                Clearance::InFlight => {}
            }
        }
        output.nodes = self.node_orders();
        output.closed.clone_from(&self.closed);
        output.follows_idle_nodes = self.follows_idle_nodes;
    }

    /// What the back end should be asked that is no job's business.
    fn chores(&mut self) -> Vec<(Subject, Order)> {
        let Self { strays, workflows, roster, dispatcher, .. } = self;
        strays.retain(|name| {
            let is_stray = workflows.contains_key(name) && roster.owner_of(name).is_none();
            if !is_stray {
                dispatcher.forget(&Subject::Stray(name.clone()));
            }
            is_stray
        });
        if self.blind.is_some() || self.setting.focus != Focus::Everything || !self.census_taken {
            return Vec::new();
        }
        // A create whose reply was lost can land after its job is over. Anything further along may hold data.
        let is_empty = |name: &&_| {
            self.workflows.get(*name).is_some_and(|seen| seen.state == State::Proposal && !seen.deleting)
        };
        let strays = self.strays.iter().filter(is_empty).take(4);
        let deletions =
            strays.map(|name| (Subject::Stray(name.clone()), Order::Workflow(name.clone(), Action::Delete)));
        deletions.chain(self.absence_order().map(|order| (Subject::AbsentNodes, order))).collect()
    }

    /// What the scheduler should do with a job now.
    pub fn ruling(&self, id: JobId) -> Ruling {
        let nowhere = Topology::default();
        let topology = self.machine.as_ref().map_or(&nowhere, |machine| &machine.topology);
        match (self.unread.get(&id), self.roster.get(id)) {
            (Some(report), _) => Ruling::on_hold(&report.awaited),
            (_, Some(job)) => job.ruling(topology),
            (_, None) => self
                .roster
                .recall(id)
                .map_or_else(|| Gate::Release(BTreeMap::new()).into(), |job| job.ruling(topology)),
        }
    }
}

fn sight<'a>(blind: &'a Option<Blind>, workflow: Option<&'a Workflow>) -> Sight<'a> {
    match blind {
        Some(Blind::Starting) => Sight::Blind("the storage system"),
        Some(Blind::Unavailable(reason)) => Sight::Blind(reason),
        None => workflow.map_or(Sight::Absent, Sight::Seen),
    }
}

/// An administrator's destroy needs no nodes and runs nothing, but it waits its turn like any job.
fn play_scheduler(job: &mut Job, now: Moment) {
    match (&job.applicant.standing, &job.applicant.verdict) {
        _ if job.failure.is_some() => job.hear(&Stage::Ended(Ending::Otherwise), now),
        _ if job.phase == Phase::Running => job.hear(&Stage::Ended(Ending::Succeeded), now),
        (Standing::Queued(_), Verdict::Go(_)) => job.hear(&Stage::Granted(Vec::new()), now),
        _ => {}
    }
}
