//! Every wait on storage ends, at the time that its key says, whatever restarts meanwhile.

use warren::internals::lifecycle::{Phase, State};
use warren::internals::model::NodeSet;

use crate::model::{JobState, Script, StateFault, World};

/// Slurm's timer may take this many seconds to notice.
const SLACK: u64 = 2;

/// Restarts halfway to `limit`, and gives the reason for which the job then fails on time.
#[track_caller]
fn fails_after(
    world: &mut World,
    script: Script,
    state: State,
    state_fault: StateFault,
    limit: u64,
) -> String {
    let id = world.submit_with_fault(script, state, state_fault);
    world.run_for(limit / 2);
    world.restart(1);
    let (rest, reason) = world.fails(id);
    assert!((limit..=limit + SLACK).contains(&(limit / 2 + rest)), "{reason}, {rest}s after the restart");
    reason
}

#[test]
fn each_state_has_a_deadline_by_default_and_a_key_that_moves_it() {
    let deadlines = [
        (State::Proposal, "proposal_timeout", 1800),
        (State::Setup, "setup_timeout", 900),
        (State::DataIn, "copy_timeout", 1800),
        (State::PreRun, "prerun_timeout", 600),
        (State::PostRun, "postrun_timeout", 900),
        (State::DataOut, "copy_timeout", 1800),
    ];
    for (state, key, default) in deadlines {
        for (config, limit) in [(String::new(), default), (format!("{key} = 44"), 44)] {
            World::play(&config, |world| {
                let reason = fails_after(world, Script::scratch(2), state, StateFault::Hang, limit);
                assert_says!(reason, &format!("{state} did not finish"), key, "no word from the driver");
            });
        }
    }
}

#[test]
fn an_error_counts_once_it_has_lasted_for_tc_timeout() {
    World::play("", |world| {
        let brief = world.submit_with_fault(Script::scratch(1), State::Setup, StateFault::BriefError(9));
        world.succeeds(brief);
        let reason = fails_after(world, Script::scratch(1), State::Setup, StateFault::LastingError, 10);
        assert_says!(reason, "Setup failed: device not found (#DW jobdw");
    });
}

#[test]
fn prolog_timeout_caps_each_state_before_the_job_starts() {
    for state in [State::Setup, State::DataIn, State::PreRun] {
        World::play("prolog_timeout = '1m'", |world| {
            assert_says!(
                fails_after(world, Script::scratch(1), state, StateFault::Hang, 60),
                "prolog_timeout"
            );
        });
    }
}

#[test]
fn a_job_that_holds_nodes_on_a_closed_rabbit_gives_them_up_at_prolog_timeout() {
    World::play("", |world| {
        world.storage.set_health("rabbit0", Some(("offline", "")));
        let id = world.submit(Script::scratch(2));
        world.queue.grant(id, NodeSet::first(2), world.now);
        let (took, reason) = world.fails(id);
        assert_eq!(took, 1800);
        assert_says!(reason, "prolog_timeout", "rabbit0, which is offline");
    });
}

#[test]
fn a_destroy_does_not_hold_its_nodes_for_a_user_whose_workflow_will_not_go() {
    World::play("", |world| {
        world.create_volume(1);
        let user = world.submit(Script::user(1).held());
        world.until_phase(user, Phase::Proposed);
        world.inject(user, State::Teardown, StateFault::Hang);
        world.cancel(user);
        let destroyer = world.submit(Script::destroyer());
        world.queue.grant(destroyer, NodeSet::first(1), world.now);
        assert_says!(world.fails(destroyer).1, "prolog_timeout", "until its users are done");
    });
}

#[test]
fn an_overdue_teardown_frees_the_nodes_with_a_note_and_goes_on() {
    World::play("", |world| {
        let id = world.submit_with_fault(Script::scratch(2), State::Teardown, StateFault::Hang);
        assert_eq!(world.until_job_state(id, JobState::Gone), 900);
        assert_says!(world.why(id), "teardown_timeout", "Its nodes are freed");
        world.storage.faults.clear();
        world.succeeds(id);
    });
}

#[test]
fn teardown_after_and_epilog_timeout_end_even_a_healthy_copy_and_say_so() {
    for key in ["teardown_after", "epilog-timeout"] {
        World::play(&format!("{key} = 300"), |world| {
            let reason =
                fails_after(world, Script::with_results(2), State::DataOut, StateFault::SlowCopy(9000), 300);
            assert_says!(reason, key, "what had not been copied out is deleted");
            assert!(!reason.contains("no progress"), "{reason}");
        });
    }
}

#[test]
fn a_copy_that_makes_progress_is_not_stuck() {
    for state in [State::DataIn, State::DataOut] {
        World::play("", |world| {
            let id = world.submit_with_fault(Script::with_results(1), state, StateFault::SlowCopy(4000));
            world.succeeds(id);
            assert!(world.record(id).timings[&state].as_secs() >= 4000);
        });
    }
}

#[test]
fn a_copy_that_stops_is_given_copy_timeout_from_its_last_progress() {
    World::play("copy_timeout = 100", |world| {
        let id = world.submit_with_fault(Script::scratch(1), State::DataIn, StateFault::SlowCopy(9000));
        world.run_for(500);
        world.inject(id, State::DataIn, StateFault::Hang);
        let (took, reason) = world.fails(id);
        assert_eq!(took, 100);
        assert_says!(reason, "DataIn made no progress");
    });
}

#[test]
fn a_deadline_dies_with_its_state_and_waiting_in_line_has_none() {
    World::play("", |world| {
        world.create_volume(1);
        let first = world.submit_with_fault(
            Script { runtime: 10_000, ..Script::user(1) },
            State::PreRun,
            StateFault::Slow(590),
        );
        let second = world.submit(Script::user(1));
        world.succeeds(first);
        world.succeeds(second);
    });
}

#[test]
fn work_that_finished_while_no_engine_ran_is_not_late() {
    World::play("", |world| {
        let id = world.submit_with_fault(Script::scratch(1), State::Setup, StateFault::Slow(60));
        world.restart(7200);
        world.succeeds(id);
    });
}

#[test]
fn the_failure_tolerance_and_what_it_has_spent_survive_a_restart() {
    for (tolerance, runs) in [(5, true), (4, false)] {
        World::play("", |world| {
            let script = Script { tolerance, ..Script::scratch(8) };
            let id = world.submit_with_fault(script, State::Setup, StateFault::Rabbit("rabbit1".into()));
            world.inject(id, State::PreRun, StateFault::Node("compute2".into()));
            world.restart(5);
            world.until_phase(id, Phase::Entering(State::PreRun));
            world.restart(5);
            if runs {
                world.succeeds(id);
                assert_says!(world.why(id), "without compute[4-7],", "without compute2,");
            } else {
                assert_says!(world.fails(id).1, "held up by compute2");
            }
        });
    }
}

#[test]
fn no_tolerance_covers_a_missing_lustre_target() {
    World::play("", |world| {
        let script =
            Script { tolerance: 7, ..Script::new(8, &["jobdw type=lustre capacity=1500GiB name=work"]) };
        assert_says!(
            fails_after(world, script, State::Setup, StateFault::Rabbit("rabbit1".into()), 900),
            "rabbit1"
        );
    });
}
