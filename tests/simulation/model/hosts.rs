//! How each scheduler runs engines. Flux keeps one. Slurm starts one for each hook and for each run of
//! its timer. Each reads the queue and takes its first turn in one step, as Slurm's do under their lock.

use std::mem;
use std::sync::Arc;

use warren::internals::engine::{Engine, Focus, Input};
use warren::internals::lifecycle::Stage;
use warren::internals::model::{Cluster, JobId, Moment, NodeSet, Scheduler};
use warren::internals::placement::Readiness;

use super::process::Process;
use super::{Life, World, seconds};

#[derive(Default)]
pub struct Hosts {
    pub processes: Vec<Process>,
    /// No engine starts before this.
    pub down_until: Moment,
    /// The longest that a view lags, in seconds.
    pub lag: u64,
    /// The share of turns after which the process dies, with its changes saved and nothing acted on.
    pub mortality: f32,
    spawned: u64,
    /// What the engines were last told of the nodes.
    told: (Arc<Cluster>, NodeSet),
    /// The timer is taken to run every second, but only the runs that could do something are played.
    next_reconcile: Option<Moment>,
    reconciler_exits: Option<Moment>,
    reconciled_history: usize,
}

impl Hosts {
    pub fn want_reconcile(&mut self, when: Moment) {
        self.next_reconcile = self.next_reconcile.into_iter().chain([when]).min();
    }

    /// Slurm's processes poll the records, so by `when` the others will have seen what one did to a job.
    pub fn notice(&mut self, job: JobId, writer: Focus, when: Moment) {
        if writer != Focus::Everything {
            self.want_reconcile(when);
        }
        let is_its_hook =
            |focus| focus != writer && [Focus::Placing(job), Focus::Following(job)].contains(&focus);
        for hook in self.processes.iter_mut().filter(|process| is_its_hook(process.focus())) {
            hook.wake_at = hook.wake_at.into_iter().chain([when]).min();
        }
    }

    pub fn due(&self, now: Moment) -> Option<Moment> {
        if now < self.down_until {
            return Some(self.down_until);
        }
        self.reconciler_exits.or(self.next_reconcile)
    }
}

impl World {
    /// Starts and ends processes, and tells them what they would hear.
    pub(super) fn tend_hosts(&mut self) {
        match self.queue.style {
            _ if self.now < self.hosts.down_until => {}
            Scheduler::Flux => self.tend_flux(),
            Scheduler::Slurm => {
                self.tend_hooks();
                self.tend_timer();
                if self.network.outage > self.now {
                    self.hosts.want_reconcile(self.network.outage);
                }
            }
        }
    }

    fn tend_flux(&mut self) {
        let (changed, news) = (mem::take(&mut self.queue.changed), self.news_of_nodes());
        match self.hosts.processes.first_mut() {
            Some(plugin) => plugin
                .inputs
                .extend(news.into_iter().chain(changed.into_iter().map(|id| self.queue.report(id)))),
            None => self.spawn(Focus::Everything),
        }
    }

    fn tend_hooks(&mut self) {
        let changed = mem::take(&mut self.queue.changed);
        if !self.news_of_nodes().is_empty() || !changed.is_empty() {
            self.hosts.want_reconcile(self.now + seconds(1));
        }
        for id in changed {
            let wanted = match (self.queue.jobs[&id].life, self.queue.stage(id)) {
                (Life::Granted, _) | (_, Stage::Queued(Readiness::Eligible)) => Some(Focus::Placing(id)),
                (Life::Ending, _) => Some(Focus::Following(id)),
                _ => None,
            };
            let hooks = [Focus::Placing(id), Focus::Following(id)];
            self.hosts.processes.retain(|process| !hooks.contains(&process.focus()));
            if let Some(focus) = wanted {
                self.spawn(focus);
            }
        }
    }

    fn tend_timer(&mut self) {
        let (hosts, now) = (&mut self.hosts, self.now);
        if hosts.reconciler_exits.take_if(|exits| *exits <= now).is_some() {
            let position = hosts.processes.iter().position(|process| process.focus() == Focus::Everything);
            let last = position.map(|position| hosts.processes.remove(position));
            let is_done = |last: &Process| !last.engine.is_applying() && last.inputs.is_empty();
            let next = last.filter(is_done).map_or(Some(now), |last| last.due(&self.storage));
            next.into_iter().for_each(|when| hosts.want_reconcile(when));
            hosts.reconciled_history = self.storage.history.len();
        }
        if hosts.reconciler_exits.is_some() {
            return;
        }
        if hosts.reconciled_history < self.storage.history.len() {
            hosts.want_reconcile(now + seconds(1));
        }
        if hosts.due(now).is_some_and(|due| due <= now) {
            (hosts.next_reconcile, hosts.reconciler_exits) = (None, Some(now + seconds(1)));
            self.spawn(Focus::Everything);
        }
    }

    fn news_of_nodes(&mut self) -> Vec<Input> {
        let (cluster, busy) = (self.queue.cluster.clone(), self.queue.busy());
        let (old_cluster, old_busy) = mem::replace(&mut self.hosts.told, (cluster.clone(), busy.clone()));
        let cluster = (!Arc::ptr_eq(&cluster, &old_cluster)).then_some(Input::Cluster(cluster));
        cluster.into_iter().chain((busy != old_busy).then_some(Input::Busy(busy))).collect()
    }

    pub(super) fn spawn(&mut self, focus: Focus) {
        let (queue, known) = (&self.queue, self.queue.known(self.now));
        let mut inputs = vec![Input::Cluster(queue.cluster.clone()), Input::Busy(queue.busy())];
        match focus {
            Focus::Following(id) => inputs = vec![queue.report(id)],
            _ => {
                inputs.extend(known.iter().map(|id| queue.report(*id)).chain([Input::Census(known.clone())]))
            }
        }
        let mut settings = self.settings.clone();
        settings.focus = focus;
        let (engine, lag) = (Engine::new(settings, self.store()), seconds(self.rng.u64(0..=self.hosts.lag)));
        self.hosts.spawned += 1;
        self.hosts.processes.push(Process::new(self.hosts.spawned, engine, inputs, lag, self.now));
    }

    /// SIGKILL for one process. Slurm takes a dead hook for one that failed.
    pub fn kill(&mut self, position: usize) {
        let now = self.now;
        match self.hosts.processes.remove(position).focus() {
            Focus::Everything => {}
            Focus::Placing(id) if self.queue.job(id).life == Life::Granted => {
                self.queue.requeue(id, false, now)
            }
            Focus::Following(id) if self.queue.job(id).life == Life::Ending => self.queue.let_go(id, now),
            Focus::Placing(id) | Focus::Following(id) => self.queue.changed.extend([id]),
        }
        if self.queue.style == Scheduler::Slurm {
            self.hosts.want_reconcile(now + seconds(1));
        }
    }

    /// Ends every engine, and starts them again after `downtime` seconds. Jobs carry on meanwhile.
    pub fn restart(&mut self, downtime: u64) {
        self.hosts.processes.clear();
        self.hosts.down_until = self.now + seconds(downtime);
        self.queue.changed.extend(self.queue.jobs.keys());
    }
}
