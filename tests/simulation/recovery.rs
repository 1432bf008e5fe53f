//! Restarts, repeats, cancels, and objects that are deleted by hand.

use warren::internals::backend::{Observation, Order};
use warren::internals::engine::{Engine, Input, Query};
use warren::internals::lifecycle::{Action, Blockers, Desired, Phase, Reply, State};
use warren::internals::model::{NodeSet, Scheduler};

use crate::model::{Delivery, JobState, OWNER, Script, StateFault, World, seconds};

#[test]
fn brief_mount_errors_are_ridden_out_and_lasting_ones_fail_by_a_deadline_naming_the_node() {
    World::play_on(Scheduler::Flux, "", |world| {
        world.verbose = false;
        let jobs: Vec<_> = (0..50).map(|_| world.submit(Script::scratch(8))).collect();
        let failing = [jobs[7], jobs[31]];
        jobs.iter().step_by(3).for_each(|&id| world.inject(id, State::PreRun, StateFault::BriefError(8)));
        failing.iter().for_each(|&id| world.inject(id, State::PreRun, StateFault::Node("compute5".into())));
        for id in jobs {
            if failing.contains(&id) {
                assert_says!(world.fails(id).1, "prerun_timeout", "held up by compute5");
                assert_eq!(world.job(id).starts, 0);
            } else {
                world.succeeds(id);
            }
        }
    });
}

#[test]
fn a_queued_job_whose_workflow_vanished_gets_a_new_one_before_it_is_given_nodes() {
    World::play("", |world| {
        let hog = world.start(Script { runtime: 600, ..Script::scratch(8) });
        let id = world.submit(Script::scratch(2));
        world.until(|world| matches!(world.job(id).decision.desired, Desired::Schedule(_)));
        let first = world.storage.flow_of(id).unwrap().uid;
        world.restart(60);
        world.storage.delete_by_hand(id, world.now);
        world.until(|world| world.job(id).decision.desired == Desired::Hold);
        world.cancel(hog);
        world.until_job_state(id, JobState::Running);
        assert_ne!(world.storage.flow_of(id).unwrap().uid, first);
        world.succeeds(id);
    });
}

#[test]
fn a_job_given_nodes_just_as_its_workflow_vanished_gets_a_new_one_too() {
    World::play("", |world| {
        let id = world.submit(Script::scratch(2).held());
        world.until_phase(id, Phase::Proposed);
        world.restart(60);
        world.storage.delete_by_hand(id, world.now);
        world.queue.grant(id, NodeSet::first(2), world.now);
        world.succeeds(id);
    });
}

#[test]
fn a_job_carries_on_after_a_restart_in_any_state() {
    for state in State::ALL {
        World::play("", |world| {
            let id = world.submit_with_fault(Script::with_results(2), state, StateFault::Slow(20));
            world.restart(5);
            world.succeeds(id);
            assert_eq!(world.job(id).starts, 1);
        });
    }
}

#[test]
fn hearing_and_asking_everything_twice_changes_nothing() {
    World::play("", |world| {
        world.network.usual = Delivery::Duplicated(1);
        let id = world.submit(Script::with_results(2));
        State::ALL.into_iter().for_each(|state| world.inject(id, state, StateFault::Slow(2)));
        while world.job(id).job_state != JobState::Gone {
            world.run_for(1);
            let before = world.record(id);
            world.queue.changed.insert(id);
            world.settle();
            assert_eq!(world.record(id), before);
        }
        world.succeeds(id);
        assert_eq!(world.job(id).starts, 1);
    });
}

#[test]
fn a_job_cancelled_twice_while_its_workflow_is_being_made_leaves_none() {
    for delivery in [Delivery::SlowReply(20), Delivery::Delayed(20), Delivery::Late(20)] {
        World::play("", |world| {
            world.network.script.extend([delivery, Delivery::Dropped]);
            let id = world.submit(Script::creator(2));
            world.settle();
            for _ in 0..2 {
                world.cancel(id);
                world.queue.changed.insert(id);
                world.run_for(1);
            }
            world.run_for(60);
            assert!(world.record(id).is_over());
            assert!(world.storage.flows.is_empty() && world.storage.instances.is_empty());
        });
    }
}

#[test]
fn a_workflow_deleted_under_a_running_job_is_noticed_and_the_job_released() {
    World::play("", |world| {
        let id = world.start(Script { runtime: 3600, ..Script::with_results(2) });
        world.storage.delete_by_hand(id, world.now);
        assert_says!(world.fails(id).1, "deleted or torn down by someone else");
        assert_eq!(world.until_job_state(id, JobState::Gone), 0);
    });
}

#[test]
fn a_view_that_lags_far_behind_is_not_taken_for_a_deletion() {
    World::play_on(Scheduler::Slurm, "", |world| {
        let id = world.start(Script::with_results(1));
        let mut blocker = Engine::open(world.settings.clone(), world.store()).unwrap();
        let nothing = || Ok(Observation::default());
        blocker.turn(nothing(), &mut Vec::new(), world.now).unwrap();
        world.now = world.now + seconds(10);
        let question = blocker.turn(nothing(), &mut Vec::new(), world.now).unwrap().unwrap().tasks.remove(0);
        let name = Scheduler::Slurm.workflow(id);
        assert_eq!(question.order, Order::Workflow(name.clone(), Action::FindBlockers));

        let workflows = vec![(name, world.storage.flow_of(id).map(|flow| flow.shown.clone()))];
        let mut reply = vec![Input::Finished(question, Ok(Reply::Blockers(Blockers::default())))];
        blocker.turn(Ok(Observation { machine: None, workflows }), &mut reply, world.now).unwrap();
        world.succeeds(id);
    });
}

#[test]
fn queued_jobs_outwait_an_outage_and_say_why() {
    World::play("", |world| {
        world.network.outage = world.now + seconds(7200);
        let id = world.submit(Script::scratch(1));
        world.run_for(7000);
        assert_says!(world.job(id).decision.waiting.clone().unwrap(), "waiting for the API server");
        world.succeeds(id);
    });
}

#[test]
fn a_thousand_jobs_on_a_slow_api_keep_requests_bounded_and_queries_answered() {
    World::play_on(Scheduler::Flux, "", |world| {
        (world.verbose, world.network.usual) = (false, Delivery::Delayed(5));
        // No two are alike, so none is deferred.
        let script = |mib| Script::new(1, &[&format!("jobdw type=xfs capacity={}MiB name=work", 1000 + mib)]);
        let jobs: Vec<_> = (0..1000).map(|number| world.submit(script(number).held())).collect();
        world.run_for(60);
        let listed = world.ask(OWNER, Query::Jobs { finished: false }).unwrap();
        assert_eq!(listed.as_array().unwrap().len(), 1000);
        assert!(world.storage.flows.len() < 1000, "the burst is still being worked off");

        let deleted_by_hand = &jobs[..10];
        deleted_by_hand.iter().for_each(|&id| world.storage.delete_by_hand(id, world.now));
        world.until(|world| world.storage.flows.len() == 1000);
        deleted_by_hand.iter().for_each(|&id| world.queue.job(id).script.held = false);
        deleted_by_hand.iter().for_each(|&id| world.succeeds(id));
        assert_eq!(world.network.peak, 16);
        world.network.usual = Delivery::Prompt;
        jobs.iter().for_each(|&id| world.cancel(id));
    });
}

#[test]
fn a_create_or_a_destroy_counts_only_if_its_job_exits_0() {
    World::play("", |world| {
        let creator = world.submit(Script { exits_0: false, ..Script::creator(2) });
        let user = world.submit(Script::user(2));
        assert_says!(world.fails(user).1, "data was not created", "did not exit 0");
        assert_says!(world.why(creator), "data was not created");

        world.create_volume(2);
        let destroyer = world.submit(Script { exits_0: false, ..Script::destroyer() });
        world.until_over(destroyer);
        assert_says!(world.why(destroyer), "data was not destroyed");
        assert_eq!(world.storage.instances.len(), 1);

        let destroyer = world.submit(Script::destroyer());
        world.succeeds(destroyer);
        assert!(world.storage.instances.is_empty());
    });
}
