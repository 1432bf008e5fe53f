//! Every interleaving of a creator, three users and a destroyer, over the real planner and the real lifecycle.
//!
//! The scheduler may hold, release or cancel any job, and may grant nodes whatever Warren has said. The last
//! user is submitted after the destroy, and Warren hears of the jobs that follow the creator in any order.
//! Each user writes, only reads, or fills the volume with a copy.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::io::Write;
use std::mem::discriminant;
use std::sync::Arc;

use stateright::{Checker, Model, Property};
use warren::internals::lifecycle::{
    Action, Context, Desired, Ending, Job, Limits, Observed, Phase, Reply, Stage, State, Status, Workflow,
};
use warren::internals::model::{FsType, JobId, Machine, Moment, Request};
use warren::internals::placement::{PlanInputs, QueueState, Readiness, Spec, Verdict, estimate, plan};

use crate::script::{CREATE, DESTROY, FILL, READ, USE};
use crate::site::{Site, spec};

const CREATOR: usize = 0;
const DESTROYER: usize = 3;
const USERS: [usize; 3] = [1, 2, 4];
/// So few that jobs which wait on their nodes could starve the rest.
const NODES: usize = 2;
const NOW: Moment = Moment(0);
const NO_LIMITS: Limits = Limits {
    trouble: None,
    proposal: None,
    setup: None,
    pre_run: None,
    prolog: None,
    post_run: None,
    copy: None,
    teardown: None,
    teardown_after: None,
    epilog: None,
    keep: None,
    copy_without_nodes: false,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Submit(Readiness),
    Hold,
    Release,
    Grant,
    Succeed,
    Cancel,
    /// The back end gets to the end of a finished job's workflow.
    CleanUp,
}

#[derive(Clone, Debug, PartialEq)]
enum Seat {
    Empty,
    Taken(Arc<Job>, Option<Workflow>),
    Over,
}

#[derive(Clone, Debug, PartialEq)]
struct Snapshot {
    seats: [Seat; 5],
    has_volume: bool,
    creator_failed: bool,
    destroy_jumped_the_line: bool,
    /// A user was sent to the scheduler ahead of an earlier, eligible one that it may not run beside.
    user_jumped_the_line: bool,
}

/// Notes, timings and the wording of reasons decide nothing, so they do not make a new state.
impl Hash for Snapshot {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.has_volume, self.creator_failed, self.destroy_jumped_the_line, self.user_jumped_the_line)
            .hash(hasher);
        for (seat, job) in self.seats.iter().zip(0..) {
            discriminant(seat).hash(hasher);
            let Some(record) = self.job(job) else { continue };
            let (candidate, readiness) = (&record.candidate, self.readiness(job));
            (
                discriminant(&candidate.queue_state),
                readiness,
                discriminant(&candidate.verdict),
                &candidate.bindings,
            )
                .hash(hasher);
            (discriminant(&record.phase), record.ended.is_some(), record.took_effect()).hash(hasher);
        }
    }
}

impl Snapshot {
    fn job(&self, job: usize) -> Option<&Job> {
        let Seat::Taken(job, _) = &self.seats[job] else { return None };
        Some(job)
    }

    fn readiness(&self, job: usize) -> Option<Readiness> {
        let QueueState::Queued(readiness) = self.job(job)?.candidate.queue_state else { return None };
        Some(readiness)
    }

    fn holds(&self, job: usize) -> bool {
        self.job(job).is_some_and(|job| job.claim().is_some())
    }

    fn holders(&self) -> usize {
        USERS.into_iter().filter(|&user| self.holds(user)).count()
    }

    fn events(&self, job: usize) -> Vec<Event> {
        let Some(record) = self.job(job) else {
            let is_due =
                self.seats[job] == Seat::Empty && (job == CREATOR || self.seats[CREATOR] != Seat::Empty);
            return if is_due {
                [Readiness::Eligible, Readiness::Held].map(Event::Submit).into()
            } else {
                Vec::new()
            };
        };
        let on_nodes = (0..5).filter(|&job| self.job(job).is_some() && self.readiness(job).is_none()).count();
        match self.readiness(job) {
            Some(Readiness::Eligible) if on_nodes < NODES => vec![Event::Grant, Event::Hold, Event::Cancel],
            Some(Readiness::Eligible) => vec![Event::Hold, Event::Cancel],
            Some(_) => vec![Event::Release, Event::Cancel],
            None if record.ended.is_some() => vec![Event::CleanUp],
            None if record.phase == Phase::Running => vec![Event::Succeed, Event::Cancel],
            None => vec![Event::Cancel],
        }
    }
}

struct Contest {
    kind: FsType,
    /// Without the volume, and with it.
    sites: [Site; 2],
    specs: Vec<Spec>,
}

impl Contest {
    fn new(kind: FsType, [first, second, third]: [&str; 3]) -> Self {
        let mut sites = [Site::new(1, 1, 1000), Site::new(1, 1, 1000)];
        sites[1].volume("data", kind, &[(0, 1)]);
        let specs = (0..)
            .zip([CREATE, first, second, DESTROY, third])
            .map(|(id, script)| spec(id, Request::nodes(1), &script.replace("gfs2", kind.name())));
        Self { kind, sites, specs: specs.collect() }
    }

    fn may_run_together(&self, one: usize, other: usize) -> bool {
        let [one, other] = [one, other].map(|job| self.specs[job].only_reads(&"data".into()));
        (one && other) || (!one && !other && !self.kind.is_sliced())
    }

    fn pairs() -> impl Iterator<Item = (usize, usize)> {
        USERS.into_iter().flat_map(|later| {
            USERS.into_iter().filter(move |earlier| *earlier < later).map(move |earlier| (earlier, later))
        })
    }

    fn has_jumped(&self, now: &Snapshot, (earlier, later): (usize, usize)) -> bool {
        let goes = |job| now.job(job).is_some_and(|job| matches!(job.candidate.verdict, Verdict::Go(_)));
        let is_ahead = !self.may_run_together(earlier, later) || self.specs[earlier].fills().next().is_some();
        let is_eligible = |job| now.readiness(job) == Some(Readiness::Eligible);
        is_ahead && is_eligible(earlier) && is_eligible(later) && goes(later)
    }

    fn machine(&self, now: &Snapshot) -> &Machine {
        &self.sites[usize::from(now.has_volume)].machine
    }

    /// Whether the event takes the job nearer its end, and is sure to come without anyone stepping in.
    fn is_progress(&self, now: &Snapshot, job: usize, event: Event) -> bool {
        let Some(record) = now.job(job) else { return true };
        match event {
            Event::Grant => {
                matches!(record.decision(&self.machine(now).topology).desired, Desired::Schedule(_))
            }
            // A stalled job has a deadline.
            Event::Cancel => matches!(record.candidate.verdict, Verdict::Stalled(_)),
            Event::Hold => false,
            Event::Submit(_) | Event::Release | Event::Succeed | Event::CleanUp => true,
        }
    }

    /// Plays the back end for one job, which is prompt except in cleaning up. True if that calls for a plan.
    fn drive(&self, now: &mut Snapshot, seat: usize, cleans_up: bool) -> bool {
        let Seat::Taken(job, workflow) = &mut now.seats[seat] else { return false };
        let job = Arc::make_mut(job);
        let had_needs = job.candidate.needs.is_some();
        if job.failure.is_some() {
            job.update_stage(&Stage::Ended(Ending::Otherwise), NOW);
        }
        loop {
            let seen = workflow.clone();
            let observed = seen.as_ref().map_or(Observed::Absent, Observed::Present);
            let context = Context {
                observed,
                last_error: None,
                topology: &self.sites[0].machine.topology,
                limits: &NO_LIMITS,
                now: NOW,
            };
            job.step(context);
            // A queue this short is all at the front.
            if job.is_deferred() {
                job.propose(NOW);
            }
            let is_paused = job.ended.is_some() && job.claim().is_some() && !cleans_up;
            let Some(action) = job.action(observed).filter(|_| !is_paused) else { break };
            let was_torn_down = seen.as_ref().is_some_and(|seen| seen.state == State::Teardown);
            match (&action, seat) {
                (Action::SetUp(_), CREATOR) => now.has_volume = true,
                (Action::Delete, CREATOR) if !was_torn_down => now.has_volume = false,
                (Action::Advance(State::Teardown), DESTROYER) => now.has_volume = false,
                _ => {}
            }
            let ready = |state| Workflow {
                owner: job.spec().owner.uid,
                directives: job.spec().directives.iter().map(|directive| directive.text().into()).collect(),
                state,
                status: Status::Ready,
                needs: estimate(&job.spec().directives, &[]),
                variables: BTreeMap::new(),
                progress: None,
                deleting: false,
            };
            match action {
                Action::Create(_) => *workflow = Some(ready(State::Proposal)),
                Action::SetUp(_) => *workflow = Some(ready(State::Setup)),
                Action::Advance(state) => *workflow = Some(ready(state)),
                Action::Delete => *workflow = None,
                _ => {}
            }
            let reply = if action == Action::Collect { Reply::Records(BTreeMap::new()) } else { Reply::Done };
            job.receive(&action, Ok(reply), context);
        }
        if !job.is_over() {
            return job.candidate.needs.is_some() != had_needs;
        }
        now.creator_failed |= seat == CREATOR && !job.took_effect();
        now.seats[seat] = Seat::Over;
        true
    }

    /// Plans once. True if that calls for another plan.
    fn plan(&self, now: &mut Snapshot) -> bool {
        let Site { node_map, busy, policy, .. } = &self.sites[0];
        let failures = |_: JobId| now.creator_failed.then(|| "it failed".to_owned());
        let inputs = PlanInputs { machine: self.machine(now), node_map, busy, policy, failures: &failures };
        let updates = plan(inputs, (0..5).filter_map(|job| Some(&now.job(job)?.candidate))).updates;
        let mut again = false;
        for update in updates {
            let (seat, admitted) = (update.id.0 as usize, matches!(update.verdict, Verdict::Admit(..)));
            now.destroy_jumped_the_line |= seat == DESTROYER
                && admitted
                && USERS.into_iter().any(|user| user < DESTROYER && now.job(user).is_some());
            if let Seat::Taken(job, _) = &mut now.seats[seat] {
                Arc::make_mut(job).apply_update(update, NOW);
            }
            again |= self.drive(now, seat, false) || admitted;
        }
        again
    }
}

impl Model for Contest {
    type State = Snapshot;
    type Action = (usize, Event);

    fn init_states(&self) -> Vec<Snapshot> {
        let seats = std::array::from_fn(|_| Seat::Empty);
        vec![Snapshot {
            seats,
            has_volume: false,
            creator_failed: false,
            destroy_jumped_the_line: false,
            user_jumped_the_line: false,
        }]
    }

    fn actions(&self, now: &Snapshot, actions: &mut Vec<(usize, Event)>) {
        actions.extend((0..5).flat_map(|job| now.events(job).into_iter().map(move |event| (job, event))));
    }

    fn next_state(&self, before: &Snapshot, (seat, event): (usize, Event)) -> Option<Snapshot> {
        let mut now = before.clone();
        if let Event::Submit(_) = event {
            now.seats[seat] = Seat::Taken(Job::new(self.specs[seat].clone(), 0, NOW).into(), None);
        }
        let stage = match event {
            Event::Submit(readiness) => Stage::Queued(readiness),
            Event::Hold => Stage::Queued(Readiness::Held),
            Event::Release => Stage::Queued(Readiness::Eligible),
            Event::Grant => Stage::Granted(vec!["n0".into()]),
            Event::Succeed => Stage::Ended(Ending::Succeeded),
            Event::Cancel | Event::CleanUp => Stage::Ended(Ending::Otherwise),
        };
        let Seat::Taken(job, _) = &mut now.seats[seat] else { return None };
        Arc::make_mut(job).update_stage(&stage, NOW);
        self.drive(&mut now, seat, event == Event::CleanUp);
        while self.plan(&mut now) {}
        now.user_jumped_the_line |= Self::pairs().any(|pair| self.has_jumped(&now, pair));
        Some(now)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("the volume is there for as long as a user holds it", |_, now: &Snapshot| {
                now.holders() == 0 || (now.has_volume && !now.holds(DESTROYER) && !now.holds(CREATOR))
            }),
            Property::always("no destroy begins ahead of an earlier user", |_, now: &Snapshot| {
                !now.destroy_jumped_the_line
            }),
            Property::always("no user passes one that it must follow", |_, now: &Snapshot| {
                !now.user_jumped_the_line
            }),
            Property::always("no two hold it that may not", |model: &Self, now: &Snapshot| {
                Self::pairs().all(|(one, other)| {
                    model.may_run_together(one, other) || !(now.holds(one) && now.holds(other))
                })
            }),
            Property::sometimes("two hold it that may", |model: &Self, now: &Snapshot| {
                now.holders() == 2 || !Self::pairs().any(|(one, other)| model.may_run_together(one, other))
            }),
            Property::always("every job ends", |model: &Self, now: &Snapshot| {
                let moves_on =
                    |job| now.events(job).into_iter().any(|event| model.is_progress(now, job, event));
                now.seats.iter().all(|seat| *seat == Seat::Over) || (0..5).any(moves_on)
            }),
            Property::sometimes("the volume is made and destroyed", |_, now: &Snapshot| {
                now.seats.iter().all(|seat| *seat == Seat::Over) && !now.creator_failed && !now.has_volume
            }),
            Property::sometimes("a user overtakes one that is held", |_, now: &Snapshot| {
                now.holds(2) && now.readiness(1) == Some(Readiness::Held)
            }),
            Property::sometimes("a user gets in while the destroy is held", |_, now: &Snapshot| {
                now.holds(4) && now.readiness(DESTROYER) == Some(Readiness::Eligible)
            }),
            Property::sometimes("a user is heard of after the destroy has begun", |_, now: &Snapshot| {
                now.holds(DESTROYER) && now.job(1).is_some()
            }),
        ]
    }
}

#[test]
fn no_order_of_events_destroys_a_volume_in_use_shares_it_or_strands_a_job() {
    let contests =
        [(FsType::Gfs2, [USE; 3]), (FsType::Gfs2, [READ, USE, READ]), (FsType::Lustre, [FILL, USE, READ])];
    for (kind, users) in contests {
        let checker = Contest::new(kind, users).checker().threads(2).spawn_bfs().join();
        checker.assert_properties();
        let (states, transitions) = (checker.unique_state_count(), checker.state_count());
        writeln!(std::io::stderr(), "{kind}: {states} states, {transitions} transitions").unwrap();
    }
}
