//! Slurm runs a job again under the same id.

use warren::internals::lifecycle::{Phase, State};
use warren::internals::model::{NodeSet, Scheduler};

use crate::model::{JobState, Script, StateFault, World};

fn play(scenario: impl Fn(&mut World)) {
    World::play_on(Scheduler::Slurm, "", scenario);
}

#[test]
fn a_requeued_job_has_its_results_copied_out_before_it_runs_again() {
    for orderly in [true, false] {
        play(|world| {
            let id = world.start(Script::with_results(2));
            world.inject(id, State::DataOut, StateFault::Slow(200));
            world.queue.requeue(id, orderly, world.now);
            world.until_phase(id, Phase::Entering(State::DataOut));
            assert!(world.until_job_state(id, JobState::Running) >= 200);
            world.succeeds(id);
            assert_eq!(world.job(id).starts, 2);
        });
    }
}

#[test]
fn a_failure_in_the_last_runs_clean_up_is_told_but_does_not_end_the_next() {
    play(|world| {
        let id = world.start(Script::with_results(2));
        world.inject(id, State::DataOut, StateFault::LastingError);
        world.queue.requeue(id, false, world.now);
        world.run_for(600);
        assert_says!(world.job(id).decision.waiting.clone().unwrap(), "previous run", "copy-out retry");
        world.storage.faults.clear();
        world.succeeds(id);
        assert_says!(world.why(id), "in an earlier run, the copy-out has since been completed");
    });
}

#[test]
fn a_job_that_comes_back_unseen_on_other_nodes_does_not_get_the_old_mounts() {
    play(|world| {
        let id = world.start(Script { runtime: 600, ..Script::scratch(2) });
        world.restart(60);
        let others = (&world.queue.cluster.all() - &world.job(id).nodes).iter().take(2).collect();
        world.queue.grant(id, others, world.now);
        world.succeeds(id);
        assert_eq!(world.job(id).starts, 2);
    });
}

#[test]
fn the_users_of_a_requeued_creator_go_on_waiting_for_it() {
    play(|world| {
        let creator = world.start(Script::creator(2));
        let user = world.submit(Script::user(2));
        world.run_for(15);
        world.queue.requeue(creator, false, world.now);
        world.succeeds(user);
        assert_eq!(world.job(creator).starts, 2);
    });
}

#[test]
fn a_requeued_user_keeps_its_place_ahead_of_a_later_destroy() {
    for orderly in [true, false] {
        play(|world| {
            let creator = world.submit(Script::creator(2));
            world.succeeds(creator);
            let user = world.start(Script { runtime: 600, ..Script::user(2) });
            let destroyer = world.submit(Script::destroyer());
            world.run_for(15);
            world.queue.requeue(user, orderly, world.now);
            world.succeeds(user);
            assert_eq!(world.job(user).starts, 2);
            world.succeeds(destroyer);
        });
    }
}

#[test]
fn a_job_on_the_wrong_rabbit_is_requeued_by_slurm_and_failed_by_flux() {
    World::play("", |world| {
        let creator = world.submit(Script::creator(2));
        world.queue.grant(creator, NodeSet::first(2), world.now);
        world.succeeds(creator);
        let user = world.submit(Script::user(2));
        world.queue.grant(user, [4, 5].into_iter().collect(), world.now);
        if world.queue.style == Scheduler::Slurm {
            world.succeeds(user);
            assert_eq!(world.job(user).requeues, 1);
        } else {
            assert_says!(world.fails(user).1, "was given compute[4-5]");
            assert_eq!(world.job(user).starts, 0);
        }
    });
}
