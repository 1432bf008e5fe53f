//! A model scheduler: its jobs and nodes, and how it obeys a decision.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;
use warren::internals::directive::Source;
use warren::internals::engine::{Input, NodeOrder, Submission, reachable};
use warren::internals::lifecycle::{Decision, Desired, Ending, Failure, Stage};
use warren::internals::model::{
    Cluster, JobId, Moment, Node, NodeName, NodeSet, NodeState, Request, Scheduler,
};
use warren::internals::placement::{Readiness, Seniority};

use super::{OWNER, seconds};

/// Slurm's wait before a requeued job is eligible again.
const REQUEUE_DELAY: u64 = 60;

/// What a user submits. Times are in seconds.
#[derive(Clone, Debug)]
pub struct Script {
    pub directives: Vec<String>,
    pub nodes: u32,
    pub runtime: u64,
    /// How long its tasks take to die.
    pub linger: u64,
    pub exits_0: bool,
    pub tolerance: u32,
    pub held: bool,
    pub after: Option<JobId>,
    /// Slurm forgets it before it has told how it ended.
    pub vanishes: bool,
}

impl Script {
    pub fn new(nodes: u32, directives: &[&str]) -> Self {
        Self {
            directives: directives.iter().map(|text| format!("#DW {text}")).collect(),
            nodes,
            runtime: 30,
            linger: 0,
            exits_0: true,
            tolerance: 0,
            held: false,
            after: None,
            vanishes: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobState {
    Queued,
    /// In its prolog.
    Granted,
    Running,
    /// In its epilog, with its nodes.
    Ending,
    Gone,
}

#[derive(Debug)]
pub struct Batch {
    pub script: Script,
    pub submission: Arc<Submission>,
    pub job_state: JobState,
    pub since: Moment,
    pub nodes: NodeSet,
    pub decision: Decision,
    /// The first failure that it was given.
    pub failure: Option<Failure>,
    pub starts: u32,
    pub requeues: u32,
    /// How its run ends, once that is settled.
    pub ending: Ending,
    /// When its allocation lands, its tasks exit, or its delay after a requeue is over.
    due: Option<Moment>,
    returns: bool,
    readiness: Readiness,
}

pub struct Queue {
    pub style: Scheduler,
    pub jobs: BTreeMap<JobId, Batch>,
    pub cluster: Arc<Cluster>,
    /// The longest that an allocation is in flight, in seconds.
    pub update_delay: u64,
    /// Jobs whose stage has changed since a host last looked.
    pub changed: BTreeSet<JobId>,
    /// Jobs that have started since the audit last looked.
    pub started: Vec<JobId>,
}

impl Queue {
    pub fn new(style: Scheduler, nodes: impl Iterator<Item = NodeName>) -> Self {
        let node = |name| Node {
            name,
            cores: 4,
            gpus: 0,
            resources: Default::default(),
            features: Vec::new(),
            state: NodeState::Up,
        };
        let cluster = Arc::new(nodes.map(node).collect::<Vec<_>>().into());
        Self {
            style,
            jobs: BTreeMap::new(),
            cluster,
            update_delay: 0,
            changed: BTreeSet::new(),
            started: Vec::new(),
        }
    }

    pub fn submit(&mut self, script: Script, now: Moment) -> JobId {
        let id = JobId(self.jobs.len() as u64 + 1);
        let parents =
            |job| Vec::from_iter(if job == id { script.after } else { self.jobs[&job].script.after });
        let source = Source::of_job(None, &script.directives).unwrap();
        let submission = Arc::new(Submission {
            scheduling: 0,
            id,
            label: id.to_string(),
            seniority: Seniority([now.0, id.0, 0]),
            upstream: reachable(id, parents),
            tolerance: script.tolerance,
            ..Submission::draft(OWNER, source, Request::nodes(script.nodes))
        });
        let batch = Batch {
            script,
            submission,
            job_state: JobState::Queued,
            since: now,
            nodes: NodeSet::default(),
            decision: Desired::Hold.into(),
            failure: None,
            starts: 0,
            requeues: 0,
            ending: Ending::Unstarted,
            due: None,
            returns: false,
            readiness: Readiness::Held,
        };
        self.jobs.insert(id, batch);
        self.changed.insert(id);
        id
    }

    pub fn job(&mut self, id: JobId) -> &mut Batch {
        self.jobs.get_mut(&id).unwrap()
    }

    fn pass(&mut self, id: JobId, job_state: JobState, now: Moment) {
        self.changed.insert(id);
        let job = self.job(id);
        (job.job_state, job.since, job.due, job.decision.desired) = (job_state, now, None, Desired::Hold);
        if matches!(job_state, JobState::Queued | JobState::Gone) {
            job.nodes = NodeSet::default();
        }
    }

    pub fn cancel(&mut self, id: JobId, now: Moment) {
        let job = self.job(id);
        job.returns = false;
        match job.job_state {
            JobState::Queued => self.pass(id, JobState::Gone, now),
            JobState::Granted => self.pass(id, JobState::Ending, now),
            JobState::Running if job.ending == Ending::Succeeded || job.script.linger == 0 => {
                (job.ending, job.due) = (Ending::Otherwise, Some(now + seconds(job.script.linger)));
            }
            JobState::Running | JobState::Ending | JobState::Gone => {}
        }
    }

    /// Slurm's alone. An `orderly` requeue of a running job stages out first.
    pub fn requeue(&mut self, id: JobId, orderly: bool, now: Moment) {
        let job = self.job(id);
        job.ending = if job.starts > 0 { Ending::Otherwise } else { Ending::Unstarted };
        if orderly && job.job_state == JobState::Running {
            (job.returns, job.due) = (true, Some(now));
            return;
        }
        self.pass(id, JobState::Queued, now);
        let job = self.job(id);
        Arc::make_mut(&mut job.submission).seniority = Seniority([now.0, id.0, 0]);
        (job.returns, job.due, job.requeues) = (false, Some(now + seconds(REQUEUE_DELAY)), job.requeues + 1);
    }

    /// Gives a queued job these nodes, whatever Warren has said.
    pub fn grant(&mut self, id: JobId, nodes: NodeSet, now: Moment) {
        self.job(id).nodes = nodes;
        self.pass(id, JobState::Granted, now);
    }

    /// Ends the epilog, whatever Warren has said.
    pub fn let_go(&mut self, id: JobId, now: Moment) {
        if self.job(id).returns { self.requeue(id, false, now) } else { self.pass(id, JobState::Gone, now) }
    }

    pub fn carry_out(&mut self, id: JobId, decision: Decision, now: Moment) {
        let (style, job) = (self.style, self.job(id));
        job.decision = decision.clone();
        match (decision.failure, decision.desired, job.job_state) {
            (failure, Desired::Release(_), JobState::Ending) => {
                job.failure = job.failure.take().or(failure);
                self.let_go(id, now);
            }
            (Some(failure), ..) => {
                job.failure.get_or_insert(failure);
                self.cancel(id, now);
            }
            (_, Desired::Misplaced(_), JobState::Granted) if style == Scheduler::Slurm => {
                self.requeue(id, false, now)
            }
            (_, Desired::Misplaced(_), JobState::Granted) => self.cancel(id, now),
            (_, Desired::Run(_), JobState::Granted) => {
                self.pass(id, JobState::Running, now);
                self.started.push(id);
                let job = self.job(id);
                job.ending = if job.script.exits_0 { Ending::Succeeded } else { Ending::Otherwise };
                (job.starts, job.due) = (job.starts + 1, Some(now + seconds(job.script.runtime)));
            }
            _ => {}
        }
    }

    pub fn order_nodes(&mut self, order: NodeOrder) {
        let (nodes, state) = match order {
            NodeOrder::Drain { nodes, reason } => (nodes, NodeState::Drained(reason.into())),
            NodeOrder::Undrain(nodes) => (nodes, NodeState::Up),
        };
        for node in nodes {
            if *self.state(&node) != NodeState::Down {
                self.set_state(&node, state.clone());
            }
        }
    }

    pub fn state(&self, node: &str) -> &NodeState {
        &self.cluster.nodes()[self.cluster.position(node).unwrap()].state
    }

    pub fn set_state(&mut self, node: &str, state: NodeState) {
        if *self.state(node) != state {
            let mut nodes = self.cluster.nodes().to_vec();
            nodes[self.cluster.position(node).unwrap()].state = state;
            self.cluster = Arc::new(nodes.into());
        }
    }

    pub fn busy(&self) -> NodeSet {
        self.jobs.values().flat_map(|job| job.nodes.iter()).collect()
    }

    /// Some `count` of the idle nodes among those `allowed`, if there are so many.
    pub fn choose(&self, count: u32, allowed: Option<&NodeSet>, rng: &mut Rng) -> Option<NodeSet> {
        let idle = &self.cluster.those(|node| node.state == NodeState::Up) - &self.busy();
        let mut nodes: Vec<_> =
            idle.iter().filter(|&node| allowed.is_none_or(|it| it.contains(node))).collect();
        rng.shuffle(&mut nodes);
        Some(nodes.get(..count as usize)?.iter().copied().collect())
    }

    /// Does whatever is due. An allocation in flight lands whatever has been ruled since it set out.
    pub fn advance(&mut self, rng: &mut Rng, now: Moment) {
        let live =
            self.jobs.iter().filter(|(_, job)| matches!(job.job_state, JobState::Queued | JobState::Running));
        for id in live.map(|(id, _)| *id).collect::<Vec<_>>() {
            let job = self.job(id);
            match (job.due.take_if(|due| *due <= now), job.job_state) {
                (Some(_), JobState::Running) => self.pass(id, JobState::Ending, now),
                (Some(_), _) if !job.nodes.is_empty() => self.pass(id, JobState::Granted, now),
                (_, JobState::Queued) if job.nodes.is_empty() => self.schedule(id, rng, now),
                _ => {}
            }
        }
    }

    fn schedule(&mut self, id: JobId, rng: &mut Rng, now: Moment) {
        let job = &self.jobs[&id];
        let waits = job.due.is_some()
            || job.script.after.is_some_and(|it| self.jobs[&it].job_state != JobState::Gone);
        let readiness = match (job.script.held, waits) {
            (true, _) => Readiness::Held,
            (_, true) => Readiness::Dependent,
            _ => Readiness::Eligible,
        };
        if job.readiness != readiness {
            self.changed.insert(id);
            self.job(id).readiness = readiness;
        } else if let (Readiness::Eligible, Desired::Schedule(allowed)) = (readiness, &job.decision.desired)
            && let Some(nodes) = self.choose(job.script.nodes, allowed.as_ref(), rng)
        {
            let lands = now + seconds(rng.u64(0..=self.update_delay));
            let job = self.job(id);
            (job.nodes, job.due) = (nodes, Some(lands));
        }
    }

    pub fn stage(&self, id: JobId) -> Stage {
        let job = &self.jobs[&id];
        match job.job_state {
            JobState::Queued => Stage::Queued(job.readiness),
            JobState::Granted | JobState::Running => {
                Stage::Granted(self.cluster.names(&job.nodes).cloned().collect())
            }
            JobState::Ending if self.style == Scheduler::Slurm => Stage::Ended(Ending::Undisclosed),
            JobState::Ending | JobState::Gone => Stage::Ended(job.ending),
        }
    }

    pub fn report(&self, id: JobId) -> Input {
        Input::Job(self.jobs[&id].submission.clone(), self.stage(id))
    }

    /// The jobs that it can still be asked about. Slurm remembers finished ones for a while.
    pub fn known(&self, now: Moment) -> BTreeSet<JobId> {
        let is_remembered = |job: &Batch| {
            self.style == Scheduler::Slurm && !job.script.vanishes && now < job.since + seconds(300)
        };
        let known = self.jobs.iter().filter(|(_, job)| job.job_state != JobState::Gone || is_remembered(job));
        known.map(|(id, _)| *id).collect()
    }

    pub fn due(&self) -> Option<Moment> {
        self.jobs.values().filter_map(|job| job.due).min()
    }
}
