//! Only the jobs that could start soon have workflows.

use warren::internals::lifecycle::Phase;
use warren::internals::model::JobId;
use warren::internals::placement::SPARE;

use crate::model::{JobState, Script, World};

/// Two of them fill the machine.
const NODES: u32 = 4;
const READY: usize = 2 + SPARE;

fn queue_up(world: &mut World, script: impl Fn() -> Script) -> Vec<JobId> {
    world.verbose = false;
    world.start(Script { runtime: 1000, ..Script::scratch(8) });
    let jobs = Vec::from_iter((0..READY + 5).map(|_| world.submit(script())));
    world.run_for(100);
    jobs
}

fn deferred(world: &World, jobs: &[JobId]) -> Vec<JobId> {
    jobs.iter().copied().filter(|id| world.record(*id).is_deferred()).collect()
}

fn cancel(world: &mut World, jobs: &[JobId]) {
    jobs.iter().for_each(|id| world.cancel(*id));
}

#[test]
fn a_job_behind_more_of_its_like_than_can_run_has_no_workflow_until_they_start() {
    World::play("", |world| {
        let jobs = queue_up(world, || Script::scratch(NODES));
        assert_eq!((deferred(world, &jobs), world.storage.flows.len()), (jobs[READY..].to_vec(), 1 + READY));
        assert_says!(world.why(jobs[READY]), "behind more jobs like it");

        let (smaller, with_results) =
            (world.submit(Script::scratch(1)), world.submit(Script::with_results(NODES)));
        world.restart(5);
        world.run_for(100);
        assert_eq!(deferred(world, &jobs), jobs[READY..]);
        assert_eq!([smaller, with_results].map(|id| world.record(id).phase), [Phase::Proposed; 2]);

        cancel(world, &[smaller, with_results, jobs[0]]);
        world.until_phase(jobs[READY], Phase::Proposed);
        world.until_job_state(jobs[1], JobState::Running);
        world.until_phase(jobs[READY + 1], Phase::Proposed);
        cancel(world, &jobs[..READY]);
        jobs[READY..].iter().for_each(|id| world.succeeds(*id));
    });
}

#[test]
fn an_outage_changes_nothing_for_a_deferred_job() {
    World::play("", |world| {
        let jobs = queue_up(world, || Script::scratch(NODES));
        let before = Vec::from_iter(jobs.iter().map(|id| world.job(*id).decision.clone()));
        world.network.outage = world.now + std::time::Duration::from_secs(60);
        world.run_for(30);
        let changed = jobs.iter().zip(before).filter(|(id, before)| world.job(**id).decision != *before);
        assert_eq!(changed.count(), READY);
        cancel(world, &jobs);
    });
}

#[test]
fn a_held_job_that_is_released_goes_to_the_front_of_those_that_are_not_held() {
    World::play("", |world| {
        let jobs = queue_up(world, || Script::scratch(NODES).held());
        assert_eq!(deferred(world, &jobs), jobs[READY..]);
        let last = jobs[READY + 4];
        world.queue.job(last).script.held = false;
        world.queue.changed.insert(last);
        world.succeeds(last);
        cancel(world, &jobs);
    });
}
