//! Records that are deleted, unreadable or impossible to write. The audit fails any loss of results.

use warren::internals::engine::Query;
use warren::internals::lifecycle::{Phase, State};
use warren::internals::model::Scheduler;

use crate::model::{JobState, OPERATOR, OWNER, Script, StateFault, World};

fn long(script: Script) -> Script {
    Script { runtime: 600, ..script }
}

#[test]
fn a_running_job_keeps_its_storage_when_the_records_are_deleted() {
    World::play("", |world| {
        let id = world.start(long(Script::with_results(2)));
        let workflow = world.storage.flow_of(id).unwrap().uid;
        world.delete_records(5);
        world.until_phase(id, Phase::Running);
        assert_eq!(world.storage.flow_of(id).unwrap().uid, workflow);
        world.succeeds(id);
        assert_says!(world.why(id), "its record was lost");
    });
}

#[test]
fn a_job_carries_on_when_the_records_are_deleted_in_any_state() {
    for state in State::ALL {
        World::play("", |world| {
            let id = world.submit_with_fault(Script::with_results(2), state, StateFault::Slow(20));
            world.run_for(1);
            world.delete_records(5);
            world.succeeds(id);
            assert_eq!(world.job(id).starts, 1);
        });
    }
}

#[test]
fn a_job_that_ends_while_its_record_is_lost_is_copied_out() {
    World::play("", |world| {
        let id = world.start(Script::with_results(2));
        world.delete_records(100);
        world.succeeds(id);
        assert!(world.record(id).timings.contains_key(&State::DataOut));
    });
}

#[test]
fn a_creator_whose_record_is_lost_still_makes_its_volume_for_those_who_wait() {
    for downtime in [5, 100] {
        World::play("", |world| {
            let creator = world.start(Script::creator(2));
            let user = world.submit(Script::user(2));
            world.settle();
            world.delete_records(downtime);
            world.succeeds(creator);
            world.succeeds(user);
        });
    }
}

#[test]
fn a_requeued_job_whose_record_is_lost_has_its_last_run_copied_out_first() {
    World::play_on(Scheduler::Slurm, "", |world| {
        let id = world.start(long(Script::with_results(2)));
        world.delete_records(5);
        world.queue.requeue(id, false, world.now);
        world.succeeds(id);
        assert_eq!(world.job(id).starts, 2);
    });
}

#[test]
fn another_jobs_storage_under_the_same_name_is_left_for_an_administrator() {
    World::play_on(Scheduler::Slurm, "", |world| {
        let id = world.start(long(Script::scratch(2)));
        world.delete_records(5);
        // Slurm has lost its state too, and gives the id to a new job.
        world.queue.jobs.clear();
        assert_eq!(world.submit(Script::with_results(1)), id);
        world.run_for(3600);
        assert_says!(world.why(id), "another job's storage has its name");
        assert_eq!(world.storage.flow_of(id).unwrap().shown.state, State::PreRun);
        assert_says!(world.doctor(), "warren copy-out abandon bb1");

        let abandon = || Query::AbandonCopyOut { job: "bb1".into(), dry_run: false };
        assert!(world.ask(OWNER, abandon()).is_err());
        world.ask(OPERATOR, abandon()).unwrap();
        world.succeeds(id);
    });
}

#[test]
fn an_administrator_can_release_a_record_that_cannot_be_read_and_the_job_keeps_its_data() {
    World::play("", |world| {
        let id = world.start(long(Script::with_results(1)));
        world.connection().execute_batch("UPDATE jobs SET record = '?'").unwrap();
        world.restart(1);
        world.run_for(10);
        assert_says!(world.ask(OWNER, Query::Why { job: id.to_string() }).unwrap_err(), "cannot be read");
        world.ask(OPERATOR, Query::Release { job: id.to_string(), dry_run: false }).unwrap();
        assert_eq!(world.record(id).phase, Phase::Running);
        world.succeeds(id);
    });
}

#[test]
fn a_job_that_is_requeued_and_cancelled_while_the_disk_is_full_is_copied_out() {
    World::play_on(Scheduler::Slurm, "", |world| {
        let id = world.start(long(Script::with_results(1)));
        world.fill_disk(120);
        world.queue.requeue(id, false, world.now);
        world.run_for(30);
        assert_says!(world.doctor(), "its records", "disk full");
        world.cancel(id);
        world.until_over(id);
        assert!(world.record(id).timings.contains_key(&State::DataOut));
    });
}

#[test]
fn no_job_holds_nodes_for_more_than_fifteen_minutes_of_an_outage() {
    World::play("", |world| {
        let ended = world.start(Script::with_results(1));
        world.fill_disk(910);
        let queued = world.submit(Script::scratch(1));
        assert!((900..902).contains(&world.until_job_state(ended, JobState::Gone)));
        assert_eq!(world.job(queued).job_state, JobState::Queued);
        world.succeeds(queued);
        world.until_over(ended);
        assert!(world.record(ended).timings.contains_key(&State::DataOut));
    });
}
