//! Results come first.

use warren::internals::engine::Query;
use warren::internals::lifecycle::{Phase, State};
use warren::internals::model::JobId;

use crate::model::{JobState, OPERATOR, OWNER, Script, StateFault, World, seconds};

/// A job whose copy-out has failed, and which has let go of its nodes.
fn kept(world: &mut World, script: Script) -> JobId {
    let id = world.submit(script);
    world.inject(id, State::DataOut, StateFault::FatalError);
    world.until_job_state(id, JobState::Gone);
    assert_eq!(world.record(id).phase, Phase::Kept(State::DataOut));
    id
}

fn has_results(world: &mut World, id: JobId) -> bool {
    world.storage.flow_of(id).is_some_and(|flow| flow.uncopied)
}

#[test]
fn results_are_copied_out_however_the_job_ended_and_however_often_it_is_cancelled() {
    World::play("", |world| {
        let id = world.start(Script::with_results(2));
        world.inject(id, State::DataOut, StateFault::Slow(100));
        for _ in 0..3 {
            world.cancel(id);
            world.queue.changed.insert(id);
            world.run_for(10);
        }
        world.until_over(id);
        assert_says!(world.why(id), "its data was copied out");
    });
}

#[test]
fn a_job_that_the_scheduler_forgot_has_its_results_copied_out_and_its_storage_removed() {
    World::play("", |world| {
        let id = world.start(Script { vanishes: true, ..Script::with_results(2) });
        world.restart(600);
        world.until_job_state(id, JobState::Ending);
        world.queue.let_go(id, world.now);
        world.until_over(id);
        assert_says!(world.why(id), "its data was copied out");
    });
}

#[test]
fn a_failed_copy_out_keeps_the_data_and_the_volumes_and_says_where_and_why() {
    World::play("", |world| {
        world.create_volume(1);
        let id = kept(world, Script::user_with_results(1));
        let waiter = world.submit(Script::user(1));
        world.restart(5);
        world.run_for(86_400);
        assert!(has_results(world, id));
        assert_says!(world.fails(id).1, "no space left on /lus/out", "The data is kept (on rabbit");
        assert_says!(world.why(waiter), "holds until its failed copy-out is retried or abandoned");
        assert_says!(world.doctor(), "has kept its data");
    });
}

#[test]
fn a_retry_keeps_the_data_if_it_fails_and_finishes_the_job_if_it_works() {
    World::play("", |world| {
        let id = kept(world, Script::with_results(2));
        let retry = |world: &mut World| world.ask(OWNER, Query::RetryCopyOut { job: id.to_string() });
        retry(world).unwrap();
        assert_says!(retry(world).unwrap_err(), "is copying out now");
        world.until_phase(id, Phase::Kept(State::DataOut));
        world.storage.faults.clear();
        world.run_for(600);
        assert!(has_results(world, id));

        retry(world).unwrap();
        world.until_over(id);
        assert_says!(
            world.why(id),
            r#""state":"Done""#,
            r#""error":null"#,
            "failed at first, and has since been completed"
        );
        assert!(!world.why(id).contains("no space left"));
        assert_says!(retry(world).unwrap_err(), "no failed copy-out");
    });
}

#[test]
fn the_owner_abandons_a_hung_or_a_failed_copy_out_with_one_command() {
    World::play("", |world| {
        let failed = kept(world, Script::with_results(2));
        let hung = world.submit_with_fault(Script::with_results(2), State::DataOut, StateFault::Hang);
        for id in [failed, hung] {
            world.ask(OWNER, Query::AbandonCopyOut { job: id.to_string(), dry_run: true }).unwrap();
            world.run_for(60);
            assert!(has_results(world, id));
            world.ask(OWNER, Query::AbandonCopyOut { job: id.to_string(), dry_run: false }).unwrap();
            assert!(world.until_over(id) < 5);
            assert_says!(world.why(id), "abandoned on request");
            assert!(!world.why(id).contains("is kept"));
        }
    });
}

#[test]
fn kept_data_is_deleted_after_seven_days_and_the_record_says_so() {
    World::play("", |world| {
        let id = kept(world, Script::with_results(2));
        world.restart(5);
        world.run_for(7 * 86_400 - 1);
        assert_says!(world.why(id), "and is deleted after 7d", "when the data is deleted");
        assert!(has_results(world, id));
        world.until_over(id);
        assert_says!(world.why(id), "deleted after 7d (keep_failed_copy_out)");
        assert!(!world.why(id).contains("is kept"));
    });
}

#[test]
fn a_release_frees_the_nodes_and_lets_the_copy_out_go_on() {
    World::play("", |world| {
        let id = world.submit_with_fault(Script::with_results(2), State::DataOut, StateFault::SlowCopy(600));
        world.ask(OPERATOR, Query::Release { job: id.to_string(), dry_run: false }).unwrap();
        assert!(world.until_job_state(id, JobState::Gone) < 5);
        world.until_over(id);
        assert_says!(world.why(id), "the copy-out has since been completed");
    });
}

#[test]
fn a_copy_out_that_an_outage_kept_from_starting_goes_ahead_by_itself_afterwards() {
    World::play("", |world| {
        let id = world.start(Script::with_results(2));
        world.network.outage = world.now + seconds(3600);
        assert_says!(world.fails(id).1, "waiting for the API server", "The data is kept");
        world.until_over(id);
        assert_says!(world.why(id), "the copy-out has since been completed");
    });
}

#[test]
fn a_copy_that_is_alive_and_reports_nothing_has_no_deadline() {
    for state in [State::DataIn, State::DataOut] {
        World::play("", |world| {
            let id = world.submit_with_fault(Script::with_results(2), state, StateFault::Silent(7200));
            world.run_for(7200);
            world.succeeds(id);
        });
    }
}

#[test]
fn a_postrun_that_will_never_finish_fails_the_job_and_is_forced_on_to_the_copy_out() {
    World::play("", |world| {
        let id =
            world.submit_with_fault(Script::with_results(2), State::PostRun, StateFault::FailedContainer);
        assert!(world.until_over(id) < 60);
        assert_says!(
            world.why(id),
            r#""state":"Failed""#,
            "the container failed",
            "the copy-out has since been completed"
        );
    });
}
