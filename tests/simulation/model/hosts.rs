//! The scheduler's side of the runtime: starting it, reporting to it, and killing it.

use std::mem;
use std::sync::Arc;

use warren::internals::engine::Input;
use warren::internals::model::{Cluster, Moment, NodeSet, Scheduler};
use warren::internals::runtime::{JobProgress, Notice};

use super::process::Process;
use super::{JobState, World, seconds};

#[derive(Default)]
pub struct Hosts {
    pub process: Option<Process>,
    /// The runtime does not start before this.
    pub down_until: Moment,
    /// The longest that a view lags, in seconds.
    pub lag: u64,
    /// The share of turns in which the process dies, with its changes saved and only some of them acted on.
    pub crash_rate: f32,
    /// Until this, no record can be written.
    pub full_until: Option<Moment>,
    /// Counts the back ends that have been opened.
    pub backends: u64,
    /// What the runtime was last told of the nodes.
    told: (Arc<Cluster>, NodeSet),
}

impl Hosts {
    pub fn due(&self, now: Moment) -> Option<Moment> {
        self.full_until.into_iter().chain(Some(self.down_until).filter(|due| now < *due)).min()
    }
}

impl World {
    /// Starts the runtime if it is time, and tells it what has changed.
    pub(super) fn tend_hosts(&mut self) {
        if self.hosts.full_until.take_if(|until| *until <= self.now).is_some() {
            self.connection().execute_batch("DROP TRIGGER full").unwrap();
        }
        if self.now < self.hosts.down_until {
            return;
        }
        if self.hosts.process.is_none() {
            let lag = seconds(self.rng.u64(0..=self.hosts.lag));
            self.hosts.backends += 1;
            self.hosts.process =
                Some(Process::new(self.settings.clone(), self.database.clone(), lag, self.now));
            self.hosts.told = Default::default();
        }
        let (mut inputs, changed) = (self.news_of_nodes(), mem::take(&mut self.queue.changed));
        // Slurm is polled, and may have forgotten a job by then.
        let known =
            (self.queue.style == Scheduler::Slurm && !changed.is_empty()).then(|| self.queue.known(self.now));
        let seen = changed.into_iter().filter(|id| known.as_ref().is_none_or(|known| known.contains(id)));
        inputs.extend(seen.map(|id| self.queue.report(id)));
        inputs.extend(known.map(Input::AllJobs));
        self.process().inputs.extend(inputs);
        self.decide_in_outage();
    }

    pub(super) fn process(&mut self) -> &mut Process {
        self.hosts.process.as_mut().unwrap()
    }

    fn news_of_nodes(&mut self) -> Vec<Input> {
        let (cluster, busy) = (self.queue.cluster.clone(), self.queue.busy());
        let (old_cluster, old_busy) = mem::replace(&mut self.hosts.told, (cluster.clone(), busy.clone()));
        let cluster = (!Arc::ptr_eq(&cluster, &old_cluster)).then_some(Input::Cluster(cluster));
        cluster.into_iter().chain((busy != old_busy).then_some(Input::Busy(busy))).collect()
    }

    pub(super) fn take_notice(&mut self, notice: Notice) {
        match notice {
            Notice::Started(_) => {
                let known = self.queue.known(self.now);
                let mut inputs = vec![Input::Busy(self.queue.busy())];
                inputs.extend(known.iter().map(|id| self.queue.report(*id)));
                inputs.push(Input::AllJobs(known));
                self.queue.changed.clear();
                let process = self.process();
                (process.outage, process.inputs) = (None, inputs);
                process.reported = process.batches + 1;
            }
            Notice::Outage(outage) => {
                self.hosts.backends += 1;
                self.process().outage = Some(outage);
            }
            Notice::Turn(output, batches) => {
                output.nodes.into_iter().for_each(|order| self.queue.order_nodes(order));
                // A decision answers what the host has reported, so it waits for any report that is owed.
                for (id, decision) in output.decisions {
                    if batches >= self.process().reported && !self.queue.changed.contains(&id) {
                        self.queue.carry_out(id, decision, self.now);
                    }
                }
            }
            Notice::Answer(_, response) => self.answer = Some(response),
            Notice::Rules(_) | Notice::Cluster(_) => {}
        }
    }

    fn decide_in_outage(&mut self) {
        let Some(outage) = self.process().outage.clone() else { return };
        for id in self.queue.known(self.now) {
            let progress = match self.job(id).job_state {
                JobState::Queued => JobProgress::Queued,
                JobState::Granted => JobProgress::Starting,
                JobState::Running => JobProgress::Running,
                JobState::Ending => JobProgress::Ended { had_nodes: true },
                JobState::Gone => continue,
            };
            self.queue.carry_out(id, outage.decision(progress, self.now), self.now);
        }
    }

    /// SIGKILL. It is started again after `downtime` seconds, and jobs carry on meanwhile.
    pub fn restart(&mut self, downtime: u64) {
        self.hosts.process = None;
        self.hosts.down_until = self.now + seconds(downtime);
    }

    /// What an administrator does with a corrupt store.
    pub fn delete_records(&mut self, downtime: u64) {
        self.connection().execute_batch("DELETE FROM jobs").unwrap();
        self.restart(downtime);
    }

    /// Makes every write of a record fail for so many seconds.
    pub fn fill_disk(&mut self, span: u64) {
        let trigger = "CREATE TRIGGER IF NOT EXISTS full BEFORE INSERT ON jobs BEGIN SELECT RAISE(FAIL, 'disk full'); END";
        self.connection().execute_batch(trigger).unwrap();
        self.hosts.full_until = Some(self.now + seconds(span));
    }
}
