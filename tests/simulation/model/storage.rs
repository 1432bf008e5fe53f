//! A model back end with DWS's rules and NNF's sharp edges. Where the real one would hang or corrupt
//! data, this one panics.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use warren::internals::backend::{Fault, Order};
use warren::internals::directive::Command;
use warren::internals::lifecycle::{Action, Blockers, Proposal, Reply, State, Status, Workflow};
use warren::internals::model::{
    Allocation, Bytes, Claim, Health, Holder, JobId, Machine, Moment, NodeName, Rabbit, RabbitName, Topology,
    Volume, VolumeName, VolumeState, WorkflowName, hostlist,
};

use super::flow::{Flow, StateFault, trouble};

pub const CAPACITY: Bytes = Bytes::gib(1000);

pub struct Instance {
    pub volume: Volume,
    /// The workflow that takes it along if it is deleted.
    parent: Option<u64>,
    consumers: BTreeSet<u64>,
    held: BTreeMap<RabbitName, Bytes>,
}

/// What cannot be undone, for the audit to check.
pub enum Change {
    DroppedResults { job: JobId, by_hand: bool },
    Created(JobId),
    Destroyed(VolumeName, Option<JobId>),
}

/// What a watch would show at one moment.
#[derive(PartialEq)]
pub struct Snapshot {
    pub machine: Machine,
    pub workflows: BTreeMap<WorkflowName, (u64, Arc<Workflow>)>,
}

#[derive(Default)]
pub struct Storage {
    pub topology: Arc<Topology>,
    pub flows: BTreeMap<WorkflowName, Flow>,
    pub instances: BTreeMap<VolumeName, Instance>,
    pub absent: BTreeSet<NodeName>,
    pub dead_nodes: BTreeSet<NodeName>,
    pub faults: BTreeMap<(JobId, State), StateFault>,
    pub changes: Vec<Change>,
    /// Jobs that have had a workflow deleted by hand.
    pub changed_by_hand: BTreeSet<JobId>,
    pub history: Vec<(Moment, Snapshot)>,
    /// When work that is under way will next get somewhere.
    pub due: Option<Moment>,
    uids: u64,
}

impl Storage {
    /// Two rabbits of four nodes each.
    pub fn new() -> Self {
        let rabbit = |number: usize| Rabbit {
            name: format!("rabbit{number}").into(),
            nodes: (4 * number..4 * number + 4).map(|node| format!("compute{node}").into()).collect(),
            unlinked: BTreeSet::new(),
            clients: None,
            capacity: CAPACITY,
            health: Health::Ready,
            labels: BTreeSet::new(),
        };
        Self { topology: Arc::new(vec![rabbit(0), rabbit(1)].into()), ..Self::default() }
    }

    pub fn alter_rabbits(&mut self, change: impl FnMut(&mut Rabbit)) {
        let mut rabbits = self.topology.rabbits().to_vec();
        rabbits.iter_mut().for_each(change);
        self.topology = Arc::new(rabbits.into());
    }

    pub fn set_health(&mut self, name: &str, unfit: Option<(&str, &str)>) {
        let health = unfit.map_or(Health::Ready, |(state, reason)| Health::Unfit {
            state: state.into(),
            reason: reason.into(),
        });
        self.alter_rabbits(|rabbit| {
            if *rabbit.name == *name {
                rabbit.health = health.clone();
            }
        });
    }

    pub fn unlink(&mut self, node: &str) {
        self.alter_rabbits(|rabbit| {
            rabbit.unlinked.extend(rabbit.nodes.iter().find(|it| ***it == *node).cloned())
        });
    }

    pub fn flow_of(&mut self, job: JobId) -> Option<&mut Flow> {
        self.flows.values_mut().find(|flow| flow.job == Some(job))
    }

    pub fn delete_by_hand(&mut self, job: JobId, now: Moment) {
        let Some(flow) = self.flow_of(job).filter(|flow| !flow.shown.deleting) else { return };
        (flow.deleted_by_hand, flow.shown.deleting, flow.entered) = (true, true, now);
        self.changed_by_hand.insert(job);
    }

    /// `target` is the workflow as the sender knew it: like the real back end's, a request holds for that one alone.
    pub fn apply(
        &mut self,
        order: &Order,
        target: Option<(u64, State)>,
        now: Moment,
    ) -> Result<Reply, Fault> {
        match order {
            Order::Disable(rabbit, reason) => {
                self.set_health(rabbit, reason.as_deref().map(|reason| ("disabled", reason)))
            }
            Order::MarkAbsent(nodes) => {
                self.absent.extend(nodes.keys().cloned());
                self.absent.retain(|node| nodes.get(node) != Some(&false));
            }
            Order::GiveUp(_) | Order::Volume(..) => return Err(Fault::cannot_give_up()),
            Order::Workflow(name, Action::Create(proposal)) => self.create(name, proposal, now)?,
            Order::Workflow(name, action) => {
                let is_target = |flow: &Flow| target.is_some_and(|(uid, _)| uid == flow.uid);
                let Some(flow) = self.flows.get_mut(name).filter(|flow| is_target(flow)) else {
                    return match action {
                        Action::FindBlockers => Ok(Reply::Blockers(Blockers::default())),
                        Action::Collect => Ok(Reply::Records(BTreeMap::new())),
                        Action::Advance(State::Teardown) | Action::Delete => Ok(Reply::Done),
                        _ => Err(Fault::Transient(format!("the workflow {name} is gone"))),
                    };
                };
                return act(flow, action, target.is_some_and(|(_, state)| state == flow.shown.state), now);
            }
        }
        Ok(Reply::Done)
    }

    fn create(&mut self, name: &WorkflowName, proposal: &Proposal, now: Moment) -> Result<(), Fault> {
        match self.flows.get(name) {
            Some(old) if old.shown.deleting => {
                return Err(Fault::Transient(format!("{name} is being deleted")));
            }
            Some(_) => return Ok(()),
            None => self.uids += 1,
        }
        let flow = Flow::new(self.uids, proposal.clone(), now);
        if let Command::CreatePersistent { name, kind, .. } = flow.first_command() {
            let volume = Volume {
                identity: flow.uid.to_string(),
                kind: *kind,
                owner: proposal.owner.uid,
                shared: false,
                state: VolumeState::Creating,
                slices: BTreeMap::new(),
                bytes: Bytes::ZERO,
                outside_users: Vec::new(),
                places: Vec::new(),
                details: Default::default(),
            };
            let (consumers, held) = Default::default();
            let instance = Instance { volume, parent: Some(flow.uid), consumers, held };
            self.instances.entry(name.clone()).or_insert(instance);
        }
        self.flows.insert(name.clone(), flow);
        Ok(())
    }

    /// Lets the drivers do all that they can by `now`, and shows the result to the watches.
    pub fn work(&mut self, now: Moment) {
        self.due = None;
        let busy = self.flows.iter().filter(|(_, flow)| flow.working_on().is_some());
        for name in busy.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            let mut flow = self.flows.remove(&name).unwrap();
            if !(self.drive(&mut flow, now) && flow.shown.deleting) {
                self.flows.insert(name, flow);
            }
        }
        self.publish(now);
    }

    /// True once the state's work is done.
    fn drive(&mut self, flow: &mut Flow, now: Moment) -> bool {
        let state = flow.working_on().unwrap();
        if state == State::Teardown && std::mem::take(&mut flow.uncopied) {
            self.changes
                .push(Change::DroppedResults { job: flow.job.unwrap(), by_hand: flow.deleted_by_hand });
        }
        let state_fault = flow.job.and_then(|job| self.faults.get(&(job, state))).cloned();
        if let Some(Err(until)) = state_fault.as_ref().map(|state_fault| flow.suffer(state_fault, now)) {
            self.due = self.due.into_iter().chain(until).min();
            return false;
        }
        let outcome = match state {
            State::Proposal => self.volumes_of(flow).map(|_| true),
            State::Setup => self.set_up(flow, &state_fault),
            State::DataIn => Ok(true),
            State::PreRun => self.mount(flow, &state_fault),
            State::PostRun => match (self.unmount(flow, &state_fault), &state_fault) {
                (true, Some(StateFault::FailedContainer)) => Err("the container failed".into()),
                (is_done, _) => Ok(is_done),
            },
            State::DataOut => {
                let reachable = flow.held.keys().all(|rabbit| self.answers(rabbit, &None));
                flow.uncopied &= !reachable;
                Ok(reachable)
            }
            State::Teardown => Ok(self.unmount(flow, &state_fault) && self.tear_down(flow, &state_fault)),
        };
        flow.shown.status = match &outcome {
            Ok(true) => Status::Ready,
            Ok(false) => Status::Working("pending".into()),
            Err(message) => Status::Troubled(trouble(message)),
        };
        outcome == Ok(true)
    }

    fn answers(&self, rabbit: &RabbitName, state_fault: &Option<StateFault>) -> bool {
        let health = &self.topology.rabbits()[self.topology.position(rabbit).unwrap()].health;
        !matches!(health, Health::Unfit { state, .. } if state == "offline")
            && !matches!(state_fault, Some(StateFault::Rabbit(hung)) if hung == rabbit)
    }

    fn obeys(&self, node: &NodeName, state_fault: &Option<StateFault>) -> bool {
        !self.dead_nodes.contains(node)
            && !matches!(state_fault, Some(StateFault::Node(hung)) if hung == node)
    }

    /// The persistent volumes that it uses, which must all be active.
    fn volumes_of(&self, flow: &Flow) -> Result<Vec<VolumeName>, String> {
        let is_active = |name: &VolumeName| {
            self.instances.get(name).is_some_and(|instance| instance.volume.state == VolumeState::Active)
        };
        let names = flow.uses();
        names
            .iter()
            .all(is_active)
            .then_some(names)
            .ok_or_else(|| "the persistent storage is not active".into())
    }

    fn set_up(&mut self, flow: &mut Flow, state_fault: &Option<StateFault>) -> Result<bool, String> {
        for name in self.volumes_of(flow)? {
            let Instance { volume, consumers, .. } = self.instances.get_mut(&name).unwrap();
            consumers.insert(flow.uid);
            assert!(consumers.len() == 1 || !volume.kind.is_sliced(), "two jobs hold volume {name}");
        }
        let mut layout = flow.layout();
        let wanted = layout.len();
        layout.retain(|rabbit, _| flow.made.contains(rabbit) || self.answers(rabbit, state_fault));
        flow.made = layout.keys().cloned().collect();
        let whole = layout.len() == wanted;
        if let Command::CreatePersistent { name, .. } = flow.first_command() {
            let own = self.instances.get_mut(name).filter(|instance| instance.parent == Some(flow.uid));
            let instance = own.ok_or_else(|| format!("the persistent volume {name} already exists"))?;
            instance.volume.slices = flow.claim.allotments[0].counts.clone();
            instance.volume.bytes = layout.values().copied().sum();
            instance.volume.state = if whole { VolumeState::Active } else { VolumeState::Creating };
            instance.held = layout;
        } else {
            flow.held = layout;
        }
        flow.whole = whole;
        Ok(whole)
    }

    fn mount(&self, flow: &mut Flow, state_fault: &Option<StateFault>) -> Result<bool, String> {
        if !flow.mounts() {
            return Ok(true);
        }
        let rabbit_of = |node: &NodeName| self.topology.rabbit_for(node).unwrap();
        let volumes = self.volumes_of(flow)?.into_iter().map(|name| &self.instances[&name].volume);
        let persistent = volumes.filter(|volume| volume.kind.is_sliced()).map(|volume| &volume.slices);
        let own = flow.claim.allotments.iter().filter(|set| set.label != "ost").map(|set| &set.counts);
        for slices in persistent.chain(own) {
            for rabbit in self.topology.rabbits() {
                let nodes = flow.computes.iter().filter(|node| rabbit.nodes.contains(node)).count() as u32;
                let there = slices.get(&rabbit.name).copied().unwrap_or(0);
                assert!(nodes <= there, "job {} mounts {nodes} of {there} slices", flow.proposal.job);
            }
        }
        let can_mount = |node: &&NodeName| {
            let rabbit = rabbit_of(node);
            self.obeys(node, state_fault)
                && self.answers(&rabbit.name, state_fault)
                && !rabbit.unlinked.contains(*node)
        };
        flow.mounted.extend(flow.computes.iter().filter(can_mount).cloned());
        Ok(flow.mounted.len() == flow.computes.len())
    }

    fn unmount(&self, flow: &mut Flow, state_fault: &Option<StateFault>) -> bool {
        flow.mounted.retain(|node| !self.obeys(node, state_fault) && !self.absent.contains(node));
        flow.mounted.is_empty()
    }

    /// Teardown does not ask how it was reached.
    fn tear_down(&mut self, flow: &mut Flow, state_fault: &Option<StateFault>) -> bool {
        flow.held.retain(|rabbit, _| !self.answers(rabbit, state_fault));
        if !flow.held.is_empty() {
            return false;
        }
        for instance in self.instances.values_mut() {
            instance.consumers.remove(&flow.uid);
        }
        let (Command::CreatePersistent { name, .. } | Command::DestroyPersistent { name }) =
            flow.first_command()
        else {
            return true;
        };
        let Some(instance) = self.instances.get_mut(name) else { return true };
        let is_own = instance.parent == Some(flow.uid);
        let is_removed = match (flow.first_command(), flow.shown.deleting) {
            (_, true) => is_own,
            (Command::DestroyPersistent { .. }, false) => {
                self.changes.push(Change::Destroyed(name.clone(), flow.job));
                true
            }
            (_, false) => {
                if is_own && flow.whole {
                    instance.parent = None;
                    self.changes.extend(flow.job.map(Change::Created));
                }
                false
            }
        };
        if is_removed {
            assert!(instance.consumers.is_empty(), "volume {name} is destroyed under a user");
            self.instances.remove(name);
        }
        true
    }

    fn publish(&mut self, now: Moment) {
        let jobs = self.flows.iter().map(|(name, flow)| (Holder::Workflow(name.clone()), &flow.held));
        let volumes = self.instances.iter().map(|(name, it)| (Holder::Volume(name.clone()), &it.held));
        let mut allocations = Vec::new();
        for (holder, held) in jobs.chain(volumes) {
            allocations.extend(held.iter().map(|(rabbit, &bytes)| Allocation {
                holder: holder.clone(),
                rabbit: rabbit.clone(),
                bytes,
                exclusive: Vec::new(),
            }));
        }
        for rabbit in self.topology.rabbits() {
            let used: Bytes =
                allocations.iter().filter(|it| it.rabbit == rabbit.name).map(|it| it.bytes).sum();
            assert!(used <= rabbit.capacity, "{} is overcommitted, at {used}", rabbit.name);
        }
        let volumes = self.instances.iter().map(|(name, it)| (name.clone(), it.volume.clone())).collect();
        let machine = Machine {
            topology: self.topology.clone(),
            volumes: Arc::new(volumes),
            allocations: Arc::new(allocations),
            absent: self.absent.clone(),
            abilities: Default::default(),
        };
        let last = self.history.last().map(|(_, snapshot)| snapshot);
        let entry = |(name, flow): (&WorkflowName, &Flow)| {
            let unchanged =
                last.and_then(|last| last.workflows.get(name)).filter(|(_, old)| **old == flow.shown);
            let shown = unchanged.map_or_else(|| Arc::new(flow.shown.clone()), |(_, old)| old.clone());
            (name.clone(), (flow.uid, shown))
        };
        let snapshot = Snapshot { machine, workflows: self.flows.iter().map(entry).collect() };
        if last != Some(&snapshot) {
            self.history.push((now, snapshot));
        }
    }
}

/// `current` is whether the workflow is still in the state in which the sender saw it.
fn act(flow: &mut Flow, action: &Action, current: bool, now: Moment) -> Result<Reply, Fault> {
    let state = flow.shown.state;
    match action {
        Action::SetUp(claim) => set_up(flow, claim, now)?,
        Action::Advance(wanted) => advance(flow, *wanted, now)?,
        Action::Force(nodes) if current && matches!(state, State::Setup | State::PreRun) => {
            if state == State::Setup {
                flow.computes.clone_from(nodes);
            }
            flow.shown.status = Status::Ready;
        }
        Action::Force(_) if current && state == State::PostRun && flow.mounted.is_empty() => {
            flow.shown.status = Status::Ready
        }
        Action::RetryTo(_) => return Err(Fault::Refused("DWS cannot".into())),
        Action::Retry if matches!(flow.shown.status, Status::Failed(_)) => flow.enter(state, now),
        Action::Delete if !flow.shown.deleting => (flow.shown.deleting, flow.entered) = (true, now),
        Action::FindBlockers => return Ok(Reply::Blockers(survey(flow))),
        Action::Collect => return Ok(Reply::Records([("rabbit_workflow".into(), flow.uid.into())].into())),
        Action::Token => return Ok(Reply::Token(None)),
        Action::Create(_) | Action::Force(_) | Action::Retry | Action::Delete => {}
    }
    Ok(Reply::Done)
}

fn set_up(flow: &mut Flow, claim: &Claim, now: Moment) -> Result<(), Fault> {
    if flow.shown.state == State::Proposal {
        advance(flow, State::Setup, now)?;
        (flow.claim, flow.computes) = (claim.clone(), claim.nodes.clone());
    }
    Ok(())
}

/// The webhook's rules.
fn advance(flow: &mut Flow, wanted: State, now: Moment) -> Result<(), Fault> {
    let state = flow.shown.state;
    match wanted {
        _ if wanted <= state => return Ok(()),
        State::Teardown => {}
        _ if state.next() != Some(wanted) => return Err(Fault::Refused(format!("cannot skip to {wanted}"))),
        _ if flow.shown.status != Status::Ready => {
            return Err(Fault::Transient(format!("{state} is not ready")));
        }
        _ => {}
    }
    flow.enter(wanted, now);
    Ok(())
}

fn survey(flow: &Flow) -> Blockers {
    let nodes = match flow.shown.state {
        State::PreRun if flow.mounts() => {
            flow.computes.iter().filter(|node| !flow.mounted.contains(*node)).cloned().collect()
        }
        State::PostRun | State::Teardown => flow.mounted.clone(),
        _ => BTreeSet::new(),
    };
    let rabbits = match flow.shown.state {
        State::Setup => flow.layout().into_keys().filter(|rabbit| !flow.made.contains(rabbit)).collect(),
        State::Teardown => flow.held.keys().cloned().collect(),
        _ => BTreeSet::new(),
    };
    Blockers { nodes, rabbits, data_location: format!("on {}", hostlist::encode(flow.held.keys())) }
}
