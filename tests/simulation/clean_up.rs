//! Only what is faulty is fenced, and the rest is freed.

use warren::internals::engine::Query;
use warren::internals::lifecycle::{Phase, State};
use warren::internals::model::{Bytes, NodeSet, NodeState, Scheduler};

use crate::model::{Delivery, JobState, OPERATOR, Script, StateFault, World};

#[test]
fn an_error_in_the_epilog_fails_the_job_with_its_cause_and_goes_to_teardown() {
    for state in [State::PostRun, State::DataOut] {
        World::play("", |world| {
            let id = world.start(Script::scratch(2));
            world.inject(id, state, StateFault::FatalError);
            assert_says!(world.fails(id).1, &format!("{state} failed: no space left"), "#DW jobdw");
            world.until_over(id);
            assert!(world.record(id).timings.contains_key(&State::Teardown));
        });
    }
}

#[test]
fn after_a_release_a_hung_rabbits_space_stays_used_and_the_next_job_avoids_it() {
    World::play("", |world| {
        let large = || Script::new(4, &["jobdw type=xfs capacity=200GiB name=work"]);
        let id = world.submit(large());
        world.inject(id, State::Teardown, StateFault::Rabbit("rabbit0".into()));
        world.queue.grant(id, NodeSet::first(4), world.now);
        world.until_phase(id, Phase::Entering(State::Teardown));
        world.ask(OPERATOR, Query::Release { job: id.to_string(), dry_run: false }).unwrap();
        assert!(world.until_job_state(id, JobState::Gone) <= 1);
        assert!(world.drained().is_empty());

        let rabbit = &world.ask(OPERATOR, Query::Rabbits).unwrap()[0];
        assert_eq!((&rabbit["state"], &rabbit["used_bytes"]), (&"fenced".into(), &Bytes::gib(800).0.into()));
        assert_says!(world.doctor(), "still holds storage (rabbit0)");
        let next = world.start(large());
        assert_eq!(world.record(next).nodes, "compute[4-7]");
    });
}

#[test]
fn the_unmount_timer_starts_only_once_the_tasks_are_gone() {
    World::play("", |world| {
        let id = world.start(Script { runtime: 9000, linger: 3000, ..Script::scratch(8) });
        world.inject(id, State::PostRun, StateFault::Slow(800));
        world.cancel(id);
        assert_eq!(world.until_job_state(id, JobState::Gone), 3800);
        assert_eq!((world.record(id).failure, world.drained()), (None, Vec::new()));
    });
}

#[test]
fn one_node_that_will_not_unmount_is_drained_and_the_other_seven_are_freed() {
    World::play("", |world| {
        let id =
            world.submit_with_fault(Script::scratch(8), State::PostRun, StateFault::Node("compute3".into()));
        world.inject(id, State::Teardown, StateFault::Node("compute3".into()));
        assert_says!(world.fails(id).1, "postrun_timeout", "held up by compute3");
        assert!(world.until_job_state(id, JobState::Gone) < 20);
        assert_eq!(world.drained(), ["compute3: failed to unmount rabbit"]);
        let next = world.submit(Script::scratch(7));
        world.succeeds(next);
    });
}

#[test]
fn no_node_is_drained_for_an_unmount_that_was_never_asked_of_it() {
    World::play("", |world| {
        let id = world.submit(Script { tolerance: 1, ..Script::scratch(8) });
        world.inject(id, State::PreRun, StateFault::Node("compute3".into()));
        world.until_job_state(id, JobState::Running);
        world.network.usual = Delivery::Dropped;
        world.until_phase(id, Phase::Entering(State::PostRun));
        world.network.script.extend([Delivery::Prompt; 2]);
        world.ask(OPERATOR, Query::Release { job: id.to_string(), dry_run: false }).unwrap();
        world.until_job_state(id, JobState::Gone);
        assert!(world.drained().is_empty());
    });
}

#[test]
fn a_crashed_node_is_reported_to_the_back_end_and_does_not_block_the_clean_up() {
    World::play("", |world| {
        let id = world.start(Script::with_results(8));
        world.crash_node("compute6");
        assert!(world.until_over(id) < 5);
        assert!(world.storage.absent.contains("compute6"));
        assert_says!(world.why(id), "its data was copied out");
    });
}

#[test]
fn a_node_that_loses_its_link_is_drained_only_if_the_site_asks_and_comes_back_by_itself() {
    for (config, drained) in
        [("", &[][..]), ("drain_compute_nodes = true", &["compute1: rabbit lost PCIe connection"])]
    {
        World::play(config, |world| {
            world.queue.set_state("compute7", NodeState::Drained("a fan".into()));
            world.storage.unlink("compute1");
            let id = world.start(Script::scratch(6));
            assert_eq!(world.record(id).nodes, "compute[0,2-6]");
            world.run_for(5);
            assert_eq!(world.drained(), [drained, &["compute7: a fan"]].concat());

            world.storage.alter_rabbits(|rabbit| rabbit.unlinked.clear());
            world.run_for(5);
            assert_eq!(world.drained(), ["compute7: a fan"]);
        });
    }
}

#[test]
fn nodes_are_freed_as_soon_as_the_storage_is_gone_unless_the_job_changes_a_volume() {
    for (script, waits_for_its_workflow) in [(Script::scratch(2), false), (Script::creator(2), true)] {
        World::play_on(Scheduler::Flux, "", |world| {
            let id = world.submit_with_fault(script.clone(), State::Teardown, StateFault::Slow(100));
            assert!(world.until_job_state(id, JobState::Gone) >= 100);
            assert_eq!(world.storage.flow_of(id).is_none(), waits_for_its_workflow);
        });
    }
}
