//! The order in which jobs get to create, use and destroy persistent volumes.

use std::collections::HashMap;

use super::candidate::{Cutoff, Pin};
use super::reason::{VolumeUser, VolumeWait, Wait};
use super::registry::{Destroyer, Failures};
use super::{
    Bindings, Candidate, ClaimKind, Policy, QueueState, Readiness, Registry, Seniority, Spec, Verdict,
};
use crate::model::{Machine, VolumeName};

/// A job's place in the queue.
pub(super) struct Entry<'a> {
    pub job: &'a Candidate,
    /// These two are copied from the job, which spares a long queue a cache miss on each pass.
    pub seniority: Seniority,
    changes_a_volume: bool,
    /// Set only if it differs from the job's own.
    pub bindings: Option<Bindings>,
    /// [`Verdict::Never`] or [`Verdict::Early`], if a name settles the matter.
    pub verdict: Option<Verdict>,
}

impl<'a> Entry<'a> {
    pub fn new(job: &'a Candidate) -> Self {
        let (seniority, changes_a_volume) = (job.spec.seniority, job.spec.changes_a_volume());
        Self { job, seniority, changes_a_volume, bindings: None, verdict: None }
    }

    fn bindings(&self) -> &Bindings {
        self.bindings.as_ref().unwrap_or(&self.job.bindings)
    }

    fn bindings_mut(&mut self) -> &mut Bindings {
        self.bindings.get_or_insert_with(|| self.job.bindings.clone())
    }

    fn is_waiting(&self) -> bool {
        matches!(self.job.queue_state, QueueState::Queued(_) | QueueState::Granted(_))
    }

    fn is_refused(&self) -> bool {
        matches!(self.verdict, Some(Verdict::Never(_)))
    }

    /// A job that is new to a name waits while it is in doubt, so that a failed create or destroy can be
    /// submitted again at once. True if it must.
    fn awaits_outcome(&mut self, registry: &Registry, name: &VolumeName) -> bool {
        let doubt = registry.in_doubt.get(name).filter(|_| !self.bindings().pins.contains_key(name));
        let reason = doubt.map(|job| Wait::InDoubt { volume: name.clone(), job: job.clone() });
        self.verdict = self.verdict.take().or(reason.map(Verdict::Early));
        doubt.is_some()
    }

    fn resolve(&mut self, registry: &Registry, name: &VolumeName, failures: Failures) {
        if self.awaits_outcome(registry, name) {
            return;
        }
        match registry.find(&self.job.spec, name, self.bindings().pins.get(name), failures) {
            Err(reason) if !self.is_refused() => self.verdict = Some(Verdict::Never(reason)),
            Err(_) => {}
            Ok(resolved) => {
                if self.bindings().pins.get(name) != Some(&resolved.pin) {
                    self.bindings_mut().pins.insert(name.clone(), resolved.pin);
                }
                self.verdict = self.verdict.take().or(resolved.wait.map(Verdict::Early));
            }
        }
    }
}

/// Why a job must let others go first.
pub(super) struct Blocked {
    pub reason: Wait,
    /// Whether those others are running, and so sure to finish.
    pub ends_by_itself: bool,
    /// Whether later jobs must still queue behind this one.
    pub keeps_its_place: bool,
}

/// Of each kind of user, the last so far, unless an earlier one will not end by itself.
#[derive(Default)]
struct Ahead<'a> {
    writer: Option<&'a Candidate>,
    reader: Option<&'a Candidate>,
    /// The oldest job that has yet to finish a copy into it.
    filler: Option<&'a Candidate>,
}

pub(super) struct VolumeQueue<'a> {
    pub registry: Registry,
    /// For each volume, the users that a destroy of it waits for.
    users: HashMap<&'a VolumeName, Vec<&'a Candidate>>,
    /// Who holds each volume, or is ahead in the queue for it.
    taken: HashMap<&'a VolumeName, Ahead<'a>>,
    /// The volumes whose destroy has begun, and can no longer wait for anyone.
    destroying: HashMap<&'a VolumeName, &'a Candidate>,
}

impl<'a> VolumeQueue<'a> {
    /// Settles what every name means: creators first, then destroyers, then users. `entries` are in
    /// order of submission.
    pub fn form(
        entries: &mut [Entry<'a>],
        machine: &Machine,
        policy: &Policy,
        node_count: impl Fn(&Spec) -> u32,
        failures: Failures,
    ) -> Self {
        let registry = Registry::of(machine);
        let mut queue =
            Self { registry, users: HashMap::new(), taken: HashMap::new(), destroying: HashMap::new() };
        let newest = entries.iter().rfind(|entry| entry.job.spec.volumes().next().is_some());
        if let Some(newest) = newest.map(|entry| entry.seniority) {
            let mut changers: Vec<_> = entries.iter_mut().filter(|entry| entry.changes_a_volume).collect();
            changers.iter().for_each(|entry| queue.enter_doubt(entry.job));
            queue.enter_creators(&mut changers, policy, node_count);
            queue.enter_destroyers(changers, newest, failures);
        }
        for entry in entries.iter_mut() {
            let job = entry.job;
            if entry.is_waiting() {
                job.spec.uses().for_each(|name| entry.resolve(&queue.registry, name, failures));
            }
            if !entry.is_refused() {
                queue.enter_user(job);
            }
        }
        queue
    }

    fn enter_doubt(&mut self, job: &Candidate) {
        let named = job.spec.creates().filter(|_| !job.bindings.pins.is_empty());
        let begun = job.spec.destroys().filter(|_| matches!(job.queue_state, QueueState::Holding(..)));
        if let Some(name) = named.or(begun).filter(|_| job.in_doubt) {
            self.registry.in_doubt.insert(name.clone(), job.spec.label.clone());
        }
    }

    fn enter_creators(
        &mut self,
        entries: &mut [&mut Entry],
        policy: &Policy,
        node_count: impl Fn(&Spec) -> u32,
    ) {
        // A creator that has been let in keeps the name: the volume that now exists is its own.
        let owns_name = |entry: &Entry| !entry.job.bindings.pins.is_empty();
        for entry in entries.iter().filter(|entry| entry.job.spec.creates().is_some() && owns_name(entry)) {
            self.registry.enter_creator(entry.job, node_count(&entry.job.spec));
        }
        for entry in entries.iter_mut().filter(|entry| entry.is_waiting() && !owns_name(entry)) {
            let spec = &entry.job.spec;
            let Some(name) = spec.creates().filter(|name| !entry.awaits_outcome(&self.registry, name)) else {
                continue;
            };
            match self.registry.check_creation(spec, name, node_count(spec), policy) {
                Ok(()) => {
                    self.registry.enter_creator(entry.job, node_count(spec));
                    entry.bindings_mut().pins.insert(name.clone(), Pin::MadeBy(spec.id));
                }
                Err(reason) => entry.verdict = Some(Verdict::Never(reason)),
            }
        }
    }

    /// `newest` is the last job so far that names a volume.
    fn enter_destroyers(&mut self, mut entries: Vec<&mut Entry<'a>>, newest: Seniority, failures: Failures) {
        // A destroy that has already cut off new users stays ahead of any other.
        entries.sort_by_key(|entry| !matches!(entry.job.bindings.cutoff, Cutoff::ClosedAfter(_)));
        for entry in entries {
            let (job, spec) = (entry.job, &entry.job.spec);
            let Some(name) = spec.destroys() else { continue };
            match job.queue_state {
                QueueState::Queued(_) | QueueState::Granted(_)
                    if entry.awaits_outcome(&self.registry, name) =>
                {
                    continue;
                }
                QueueState::Queued(_) | QueueState::Granted(_) => {
                    entry.resolve(&self.registry, name, failures)
                }
                QueueState::Holding(..) => drop(self.destroying.insert(name, job)),
                QueueState::Leaving => {}
            }
            let cutoff = match (&entry.job.queue_state, entry.job.bindings.cutoff) {
                _ if entry.is_refused() => Cutoff::Open,
                (
                    QueueState::Queued(
                        Readiness::Held
                        | Readiness::Dependent
                        | Readiness::Unsatisfiable
                        | Readiness::Stopped,
                    )
                    | QueueState::Leaving,
                    _,
                ) => Cutoff::Open,
                (_, Cutoff::Unseen) => Cutoff::ClosedAfter(spec.seniority),
                (_, Cutoff::Open) => Cutoff::ClosedAfter(newest),
                (_, closed @ Cutoff::ClosedAfter(_)) => closed,
            };
            if cutoff != entry.job.bindings.cutoff {
                entry.bindings_mut().cutoff = cutoff;
            }
            if let Cutoff::ClosedAfter(closed_after) = cutoff {
                self.registry
                    .destroyers
                    .insert(name.clone(), Destroyer { id: spec.id, label: spec.label.clone(), closed_after });
            }
        }
    }

    fn enter_user(&mut self, job: &'a Candidate) {
        for name in job.spec.uses().filter(|name| self.registry.destroyers.contains_key(*name)) {
            let is_awaited = match job.queue_state {
                QueueState::Holding(..) => true,
                // One that was refused the volume has no workflow to clear up.
                QueueState::Leaving => job.bindings.pins.contains_key(name),
                QueueState::Queued(_) | QueueState::Granted(_) => self.follows_destroy(job, name).is_none(),
            };
            if is_awaited {
                self.users.entry(name).or_default().push(job);
            }
        }
        if matches!(job.queue_state, QueueState::Holding(..)) {
            self.take(job);
        }
    }

    /// The destroy of `name` that goes ahead of `job`, because `job` depends on it.
    fn follows_destroy(&self, job: &Candidate, name: &VolumeName) -> Option<&Destroyer> {
        self.registry.destroyers.get(name).filter(|destroyer| job.spec.upstream.contains(&destroyer.id))
    }

    /// Puts `job` ahead of all who ask after it, for all of its volumes at once.
    pub fn take(&mut self, job: &'a Candidate) {
        for name in job.spec.uses() {
            let ahead = self.taken.entry(name).or_default();
            let place = if job.spec.only_reads(name) { &mut ahead.reader } else { &mut ahead.writer };
            *place = place.filter(|earlier| is_stalled(earlier)).or(Some(job));
        }
        self.expect_copies(job);
    }

    /// Keeps later users off the volumes that `job` has yet to fill, whatever it is waiting for.
    pub fn expect_copies(&mut self, job: &'a Candidate) {
        for (name, _) in job.spec.fills().filter(|(_, stage)| job.copy_stage <= *stage) {
            let filler = &mut self.taken.entry(name).or_default().filler;
            *filler = filler.filter(|other| other.spec.seniority < job.spec.seniority).or(Some(job));
        }
    }

    pub fn blocked(&self, job: &Candidate) -> Option<Blocked> {
        match job.spec.destroys() {
            Some(name) => self.blocked_destroy(name),
            None => job
                .spec
                .uses()
                .filter_map(|name| self.blocked_use(job, name))
                .min_by_key(|blocked| blocked.keeps_its_place),
        }
    }

    fn blocked_destroy(&self, name: &VolumeName) -> Option<Blocked> {
        let users = self.users.get(name).map(Vec::as_slice).unwrap_or_default();
        let outsiders =
            self.registry.volumes.get(name).map(|volume| volume.outside_users.as_slice()).unwrap_or_default();
        if users.is_empty() && outsiders.is_empty() {
            return None;
        }
        let jobs = users.iter().map(|user| match (&user.queue_state, user.spec.label.clone()) {
            (QueueState::Queued(Readiness::Held), job) => VolumeUser::Held(job),
            (QueueState::Queued(Readiness::Unsatisfiable), job) => VolumeUser::Unsatisfiable(job),
            (_, job) => VolumeUser::Job(job),
        });
        let workflows = outsiders.iter().cloned().map(VolumeUser::Workflow);
        Some(Blocked {
            reason: Wait::Users(name.clone(), jobs.chain(workflows).collect()),
            ends_by_itself: outsiders.is_empty() && users.iter().all(|user| is_running(user)),
            keeps_its_place: false,
        })
    }

    fn blocked_use(&self, job: &Candidate, name: &VolumeName) -> Option<Blocked> {
        let stalled = |why| {
            let reason = Wait::Volume(name.clone(), why);
            Some(Blocked { reason, ends_by_itself: false, keeps_its_place: false })
        };
        if let Some(destroyer) = self.destroying.get(name) {
            return stalled(VolumeWait::Destroying { job: destroyer.spec.label.clone() });
        }
        if let Some(destroyer) = self.follows_destroy(job, name) {
            return stalled(VolumeWait::DestroyFirst { job: destroyer.label.clone() });
        }
        let volume = self.registry.volumes.get(name)?;
        if let Some(outsider) = volume.outside_users.first().filter(|_| volume.kind.is_sliced()) {
            return stalled(VolumeWait::UsedOutside { workflow: outsider.clone() });
        }
        let Ahead { writer, reader, filler } = self.taken.get(name)?;
        let reads = job.spec.only_reads(name);
        // Writers share one file system as they always have.
        let rivals = [writer.filter(|_| reads || volume.kind.is_sliced()), reader.filter(|_| !reads)];
        let filler = filler.filter(|filler| filler.spec.seniority < job.spec.seniority);
        let ahead = rivals
            .into_iter()
            .chain([filler])
            .flatten()
            .max_by_key(|it| (is_stalled(it), it.spec.seniority))?;
        let job = ahead.spec.label.clone();
        match ahead.queue_state {
            QueueState::Holding(_, ClaimKind::Kept) => stalled(VolumeWait::Kept { job }),
            QueueState::Holding(_, ClaimKind::Stuck(_)) => stalled(VolumeWait::Stuck { job }),
            _ => Some(Blocked {
                reason: Wait::Volume(name.clone(), VolumeWait::Behind { job }),
                // One that has no nodes yet may need those of the job that waits for it.
                ends_by_itself: !matches!(ahead.queue_state, QueueState::Holding(_, ClaimKind::Ahead)),
                keeps_its_place: true,
            }),
        }
    }
}

/// One that is leaving does not count: the deletion of its workflow may hang for good.
fn is_running(job: &Candidate) -> bool {
    matches!(job.queue_state, QueueState::Holding(_, ClaimKind::Spare | ClaimKind::Reserved))
}

fn is_stalled(job: &Candidate) -> bool {
    matches!(job.queue_state, QueueState::Holding(_, ClaimKind::Kept | ClaimKind::Stuck(_)))
}
