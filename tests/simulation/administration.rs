//! The commands that change something, and who may ask what.

use warren::internals::directive::Source;
use warren::internals::engine::Query;
use warren::internals::lifecycle::{Phase, State};
use warren::internals::model::JobId;

use crate::model::{JobState, OPERATOR, OWNER, Script, StateFault, World};

const OTHER_USER: u32 = 1001;

fn release(world: &mut World, id: JobId, dry_run: bool) -> Result<String, String> {
    world.ask(OPERATOR, Query::Release { job: id.to_string(), dry_run }).map(|change| change.to_string())
}

#[test]
fn a_release_ends_a_hung_prolog_and_drains_nothing() {
    World::play("", |world| {
        let id =
            world.submit_with_fault(Script::scratch(8), State::PreRun, StateFault::Node("compute1".into()));
        assert_says!(release(world, id, true).unwrap(), "compute[0-7]: freed");
        world.run_for(60);
        assert_eq!(world.job(id).job_state, JobState::Granted);

        release(world, id, false).unwrap();
        assert_says!(world.fails(id).1, "an administrator ended the wait");
        assert!(world.until_over(id) < 5 && world.drained().is_empty());
    });
}

#[test]
fn a_release_is_refused_for_a_job_that_is_not_waiting_on_storage() {
    World::play("", |world| {
        let (queued, running) = (world.submit(Script::scratch(1).held()), world.start(Script::scratch(1)));
        assert_says!(release(world, queued, false).unwrap_err(), "is queued");
        assert_says!(release(world, running, false).unwrap_err(), "is running");
        world.succeeds(running);
        assert_says!(release(world, running, false).unwrap_err(), "holds no nodes");
        assert_says!(release(world, JobId(99), false).unwrap_err(), "no record of job 99");
    });
}

#[test]
fn an_administrators_destroy_waits_its_turn_and_acts_as_the_owner() {
    World::play("", |world| {
        world.create_volume(2);
        let held = world.submit(Script::user(2).held());
        let destroy = |world: &mut World, volume: &str, dry_run| {
            world.ask(0, Query::Destroy { volume: volume.into(), dry_run })
        };
        assert_says!(destroy(world, "dta", false).unwrap_err(), "did you mean data?");
        assert_says!(destroy(world, "data", true).unwrap(), "owned by uid 1000", "goes first");
        assert!(world.find(JobId::internal(1)).is_none());

        destroy(world, "data", false).unwrap();
        world.restart(5);
        world.run_for(60);
        assert_eq!(world.record(JobId::internal(1)).spec().owner.uid, OWNER);
        let late_user = world.submit(Script::user(2));
        assert_says!(world.fails(late_user).1, "being destroyed by job destroy-1");

        world.queue.job(held).script.held = false;
        world.succeeds(held);
        world.until_phase(JobId::internal(1), Phase::Done);
        assert!(world.storage.instances.is_empty());
    });
}

#[test]
fn a_disabled_rabbit_takes_no_jobs_until_it_is_enabled() {
    World::play("", |world| {
        let (rabbit, dry_run) = (|| "rabbit0".into(), false);
        world.ask(0, Query::Disable { rabbit: rabbit(), reason: "a drive".into(), dry_run }).unwrap();
        let id = world.submit(Script::scratch(8));
        world.run_for(3600);
        assert_says!(world.why(id), "Waiting", "rabbit0");
        world.ask(0, Query::Enable { rabbit: rabbit(), dry_run }).unwrap();
        world.succeeds(id);
    });
}

#[test]
fn each_query_is_answered_only_for_those_who_may_ask_it() {
    World::play("", |world| {
        world.create_volume(1);
        let kept = world.submit(Script::with_results(1));
        world.inject(kept, State::DataOut, StateFault::FatalError);
        world.until_job_state(kept, JobState::Gone);
        let copying =
            world.submit_with_fault(Script::with_results(1), State::DataOut, StateFault::Hang).to_string();
        let running = world.start(Script { runtime: 600, ..Script::scratch(1) }).to_string();
        let source = Source::of_attribute("#DW persistentdw name=data");
        let (rabbit, dry_run) = (|| "rabbit0".into(), true);

        let (anyone, owner, administrators) =
            (&[0, OPERATOR, OWNER, OTHER_USER][..], &[0, OPERATOR, OWNER][..], &[0, OPERATOR][..]);
        let queries = [
            (anyone, Query::Jobs { finished: true }),
            (anyone, Query::Volumes),
            (anyone, Query::Rabbits),
            (anyone, Query::RabbitsOf { job: running.clone() }),
            (anyone, Query::Plan { nodes: 1, source }),
            (anyone, Query::Doctor),
            (anyone, Query::Statistics),
            (owner, Query::Why { job: running.clone() }),
            (owner, Query::Environment { job: running }),
            (owner, Query::AbandonCopyOut { job: kept.to_string(), dry_run }),
            (owner, Query::RetryCopyOut { job: kept.to_string() }),
            (administrators, Query::Disable { rabbit: rabbit(), reason: "no".into(), dry_run }),
            (administrators, Query::Enable { rabbit: rabbit(), dry_run }),
            (administrators, Query::Release { job: copying, dry_run }),
            (owner, Query::Destroy { volume: "data".into(), dry_run }),
        ];
        for (allowed, query) in queries {
            for caller in anyone {
                world.until_phase(kept, Phase::Kept(State::DataOut));
                let answer = world.ask(*caller, query.clone());
                assert_eq!(answer.is_ok(), allowed.contains(caller), "{query:?} by {caller}: {answer:?}");
            }
        }
    });
}

#[test]
fn listings_and_plans_show_a_stranger_nothing_of_anothers_jobs() {
    World::play("", |world| {
        world.create_volume(1);
        let id = world.submit(Script::with_results(1));
        world.inject(id, State::DataOut, StateFault::FatalError);
        world.until_job_state(id, JobState::Gone);
        for (query, secret) in [
            (Query::Jobs { finished: true }, "/lus/out"),
            (Query::Doctor, "/lus/out"),
            (Query::Volumes, "work"),
        ] {
            assert_says!(world.ask(OWNER, query.clone()).unwrap(), secret);
            assert!(!world.ask(OTHER_USER, query).unwrap().to_string().contains(secret));
        }
        let plan = Query::Plan { nodes: 1, source: Source::of_attribute("#DW persistentdw name=data") };
        assert_says!(world.ask(OTHER_USER, plan).unwrap(), "refuse", "only its owner may use it");
    });
}
