//! Random jobs under random faults. Everything follows from the seed.
//!
//! `WARREN_SEEDS=0..100000` picks the seeds. `WARREN_SEEDS=17` plays one, and tells its history.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, RecvTimeoutError};

use fastrand::Rng;
use warren::internals::engine::{Query, Settings};
use warren::internals::lifecycle::{Cause, Ending, Phase, Stage, State};
use warren::internals::model::{JobId, NodeState, Scheduler};
use warren::internals::placement::Readiness;

use crate::model::{JobState, OPERATOR, OWNER, Script, StateFault, World, mentions, seconds};

/// Short enough for lasting faults to outlast them.
const DEADLINES: &str = "proposal_timeout = 90\nsetup_timeout = 60\nprerun_timeout = 60\nprolog_timeout = 120
    postrun_timeout = 60\ncopy_timeout = 60\nteardown_timeout = 60\nkeep_failed_copy_out = 400\n";

#[derive(Clone, Copy, PartialEq)]
enum Severity {
    /// Sound jobs, and only faults that pass. Every job must succeed.
    Transient,
    Severe,
}

fn configurations() -> Vec<(Severity, Settings)> {
    let configs = [
        (Severity::Transient, String::new()),
        (Severity::Severe, DEADLINES.into()),
        (Severity::Severe, format!("{DEADLINES}drain_compute_nodes = true\nepilog-timeout = 100")),
        (Severity::Severe, format!("{DEADLINES}teardown_after = 50")),
        (Severity::Transient, "copy_without_nodes = true".into()),
        (Severity::Severe, format!("{DEADLINES}copy_without_nodes = true")),
    ];

    let styles = [Scheduler::Flux, Scheduler::Slurm];
    let configuration =
        |style| configs.iter().map(move |(severity, config)| (*severity, World::settings(style, config)));
    styles.into_iter().flat_map(configuration).collect()
}

fn one_of<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    rng.choice(choices).unwrap().clone()
}

fn any_node(rng: &mut Rng) -> String {
    format!("compute{}", rng.u8(0..8))
}

fn any_rabbit(rng: &mut Rng) -> String {
    format!("rabbit{}", rng.u8(0..2))
}

/// Some jobs of their own, or the life of a volume. Two of the larger jobs do not fit on one rabbit.
fn workload(rng: &mut Rng, severity: Severity) -> Vec<Script> {
    let scratch = |rng: &mut Rng, nodes: u32, others: &[&str]| {
        let (kind, gib) =
            one_of(rng, &[("xfs", 10), ("xfs", 700 / nodes), ("gfs2", 600 / nodes), ("lustre", 700)]);
        let jobdw = format!("jobdw type={kind} capacity={gib}GiB name=work");
        let mut directives = [others, &[&jobdw]].concat();
        directives.extend(rng.bool().then_some("copy_in source=/lus/in destination=$DW_JOB_work"));
        directives.extend((rng.u8(0..3) > 0).then_some("copy_out source=$DW_JOB_work destination=/lus/out"));
        Script::new(nodes, &directives)
    };
    let mut scripts = Vec::new();
    if rng.bool() {
        let (kind, slices) = (one_of(rng, &["xfs", "gfs2", "lustre"]), rng.u32(1..=4));
        scripts
            .push(Script::new(slices, &[&format!("create_persistent type={kind} capacity=50GiB name=data")]));
        for _ in 0..rng.u8(1..=2) {
            let (nodes, uses) = (rng.u32(1..=slices), ["persistentdw name=data"]);
            scripts.push(if rng.bool() { scratch(rng, nodes, &uses) } else { Script::new(nodes, &uses) });
        }
        scripts.extend((rng.u8(0..4) > 0).then(|| Script::new(1, &["destroy_persistent name=data"])));
        if severity == Severity::Severe && rng.bool() {
            scripts.push(one_of(rng, &scripts));
        }
    } else {
        for _ in 0..rng.u8(1..=3) {
            let nodes = rng.u32(1..=4);
            scripts.push(scratch(rng, nodes, &[]));
        }
    }
    for (position, script) in scripts.iter_mut().enumerate() {
        script.runtime = one_of(rng, &[0, 1, 5, 20]);
        script.after = (position > 0 && rng.u8(0..8) == 0).then(|| JobId(rng.u64(1..=position as u64)));
        if severity == Severity::Severe {
            (script.linger, script.tolerance) = (one_of(rng, &[0, 0, 3, 90]), rng.u32(0..=2));
            (script.exits_0, script.held, script.vanishes) =
                (rng.f32() < 0.9, rng.f32() < 0.1, rng.f32() < 0.1);
        }
    }
    scripts
}

fn state_fault(rng: &mut Rng, severity: Severity, state: State) -> Option<StateFault> {
    let state_fault = match rng.u8(0..if severity == Severity::Severe { 40 } else { 24 }) {
        0..=4 => StateFault::Slow(rng.u64(1..=8)),
        5 => StateFault::BriefError(rng.u64(1..=4)),
        6 if matches!(state, State::DataIn | State::DataOut) => StateFault::SlowCopy(rng.u64(60..=150)),
        24 => one_of(rng, &[StateFault::LastingError, StateFault::FatalError, StateFault::Hang]),
        25..=27 if state == State::DataOut => one_of(rng, &[StateFault::FatalError, StateFault::Hang]),
        25..=29 if state >= State::PreRun => StateFault::Node(any_node(rng).into()),
        30 | 31 => StateFault::Rabbit(any_rabbit(rng).into()),
        _ => return None,
    };
    Some(state_fault)
}

fn passing_fault(world: &mut World, longest: u64) {
    let span = world.rng.u64(0..=longest);
    match world.rng.u8(0..4) {
        0 => world.restart(span),
        1 => world.network.outage = world.network.outage.max(world.now + seconds(span)),
        2 => world.fill_disk(span),
        _ => {
            let id = JobId(world.rng.u64(1..=world.queue.jobs.len() as u64));
            world.queue.job(id).script.held ^= true;
            world.queue.changed.insert(id);
        }
    }
}

fn grant_at_random(world: &mut World, id: JobId) {
    let job = &world.queue.jobs[&id];
    if job.nodes.is_empty()
        && let Some(nodes) = world.queue.choose(job.script.nodes, None, &mut world.rng)
    {
        world.queue.grant(id, nodes, world.now);
    }
}

/// The owner abandons it, or retries it, with or without mending the cause.
fn see_to_copy_out(world: &mut World, id: JobId) {
    let (job, choice) = (id.to_string(), world.rng.u8(0..4));
    world.storage.faults.retain(|(affected, _), _| choice != 0 || *affected != id);
    let query =
        if choice < 2 { Query::RetryCopyOut { job } } else { Query::AbandonCopyOut { job, dry_run: false } };
    drop(world.ask(OWNER, query));
}

fn any_fault(world: &mut World) {
    let (rng, now) = (&mut world.rng, world.now);
    let (id, node, rabbit) =
        (JobId(rng.u64(1..=world.queue.jobs.len() as u64)), any_node(rng), any_rabbit(rng));
    let (job, dry_run, coin) = (id.to_string(), false, rng.bool());
    let has_nodes = matches!(world.queue.jobs[&id].job_state, JobState::Granted | JobState::Running);
    match rng.u8(0..20) {
        0 | 1 => world.cancel(id),
        2 => world.storage.delete_by_hand(id, now),
        3 => world.crash_node(&node),
        4 => world.storage.set_health(&rabbit, coin.then_some(("offline", ""))),
        5 => world.storage.unlink(&node),
        6 => {
            world.storage.dead_nodes.remove(&*node);
            world.queue.set_state(&node, NodeState::Up);
        }
        7..=9 if has_nodes && world.queue.style == Scheduler::Slurm => world.queue.requeue(id, coin, now),
        10 | 11 if world.queue.stage(id) == Stage::Queued(Readiness::Eligible) => grant_at_random(world, id),
        12 => drop(world.ask(OPERATOR, Query::Release { job, dry_run })),
        13 | 14 => see_to_copy_out(world, id),
        15 if coin => drop(world.ask(OPERATOR, Query::Destroy { volume: "data".into(), dry_run })),
        _ => passing_fault(world, if coin { 5 } else { 100 }),
    }
}

fn play(world: &mut World, severity: Severity) {
    let rng = &mut world.rng;
    let longest = if severity == Severity::Severe { 30 } else { 5 };
    world.network.fault_rate = (one_of(rng, &[0.0, 0.1, 0.3]), longest);
    world.hosts.lag = one_of(rng, &[0, 0, 2, if severity == Severity::Severe { 8 } else { 2 }]);
    world.hosts.crash_rate = one_of(rng, &[0.0, 0.02]);
    world.queue.update_delay = one_of(rng, &[0, 2]);

    for script in workload(rng, severity) {
        let id = world.submit(script);
        for state in State::ALL {
            if let Some(state_fault) = state_fault(&mut world.rng, severity, state) {
                world.inject(id, state, state_fault);
            }
        }
        if severity == Severity::Severe && world.rng.u8(0..8) == 0 {
            grant_at_random(world, id);
        }
        if world.rng.u8(0..3) == 0 {
            let pause = world.rng.u64(0..10);
            world.run_for(pause);
        }
    }
    for _ in 0..world.rng.u8(1..=8) {
        // Faults are timed by turns, so that they fall where something is happening.
        let turns = world.turns + world.rng.u64(0..12);
        world.run(70, |world| world.turns >= turns);
        if severity == Severity::Severe { any_fault(world) } else { passing_fault(world, 20) }
    }
    // Even while the faults last, nobody holds nodes for good.
    let holds_nodes = |world: &World| world.queue.jobs.values().any(|job| !job.nodes.is_empty());
    assert!(world.run(3000, |world| !holds_nodes(world)), "a job holds its nodes past every deadline");
    for id in world.queue.jobs.keys().copied().collect::<Vec<_>>() {
        if world.find(id).is_some_and(|job| matches!(job.phase, Phase::Kept(_))) && world.rng.bool() {
            see_to_copy_out(world, id);
        }
    }
    world.come_to_rest();
    if severity == Severity::Transient {
        audit_success(world);
    }
}

/// Losing a race for nodes is the one thing that may fail a job here, and with it those that wait for its volume.
fn audit_success(world: &World) {
    let failure = |id: &JobId| world.record(*id).failure;
    if world.queue.jobs.keys().filter_map(failure).any(|failure| failure.cause == Cause::Misplaced) {
        return;
    }
    for (id, job) in &world.queue.jobs {
        assert_eq!((failure(id), job.ending), (None, Ending::Succeeded), "a passing fault failed job {id}");
    }
}

/// What the seeds must between them bring about, if the audit is to mean anything.
const OUTCOMES: [&str; 13] = [
    "Setup did not finish",
    "PreRun failed",
    "held up by compute",
    "the job was given",
    "by someone else",
    "an administrator ended",
    "Its nodes are freed",
    "abandoned on request",
    "(keep_failed_copy_out)",
    "(teardown_after)",
    "since been completed",
    "was not destroyed",
    "in an earlier run",
];

fn seeds() -> Range<u64> {
    let text = std::env::var("WARREN_SEEDS").unwrap_or_else(|_| "0..1000".into());
    let number = |text: &str| text.parse::<u64>().expect("WARREN_SEEDS is a seed, or a range like 0..1000");
    text.split_once("..")
        .map_or_else(|| number(&text)..number(&text) + 1, |(from, to)| number(from)..number(to))
}

#[test]
fn every_promise_holds_and_all_comes_to_rest_whatever_fails() {
    let (begins, begun) = mpsc::channel();
    let player = std::thread::spawn(move || {
        let (configurations, verbose, mut turns) = (configurations(), seeds().count() == 1, 0);
        let mut outcomes = BTreeMap::from(OUTCOMES.map(|words| (words, 0)));
        let fails = |&seed: &u64| {
            begins.send(seed).unwrap();
            let (severity, settings) = &configurations[seed as usize % configurations.len()];
            let mut world = World::new(settings.clone(), seed);
            world.verbose = verbose;
            let outcome = catch_unwind(AssertUnwindSafe(|| play(&mut world, *severity)));
            turns += world.turns;
            for record in world.queue.jobs.keys().filter_map(|id| world.find(*id)) {
                outcomes.iter_mut().for_each(|(words, count)| *count += u32::from(mentions(&record, words)));
            }
            outcome
                .inspect_err(|_| println!("seed {seed} failed; WARREN_SEEDS={seed} shows its history"))
                .is_err()
        };
        let failed: Vec<_> = seeds().filter(fails).take(20).collect();
        println!("{turns} turns; jobs with each outcome: {outcomes:#?}");
        assert!(!failed.is_empty() || seeds().count() < 1000 || outcomes.values().all(|count| *count > 0));
        failed
    });
    // A seed takes milliseconds. A turn that never ends can be caught only from outside.
    let mut seed = 0;
    loop {
        match begun.recv_timeout(seconds(300)) {
            Ok(next) => seed = next,
            Err(RecvTimeoutError::Timeout) => panic!("a turn never ends with seed {seed}"),
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    assert_eq!(player.join().unwrap(), [0u64; 0], "these seeds failed");
}
