//! Copies that hold no nodes.

use warren::internals::lifecycle::{Phase, State};
use warren::internals::model::{JobId, NodeState, Scheduler};

use crate::model::{JobState, Script, StateFault, World};

const CONFIG: &str = "copy_without_nodes = true";
const SPAN: u64 = 100;

fn submit(world: &mut World, nodes: u32) -> JobId {
    let directives = [
        "jobdw type=xfs capacity=10GiB name=work",
        "copy_in source=/lus/in destination=$DW_JOB_work",
        "copy_out source=$DW_JOB_work destination=/lus/out",
    ];
    let id = world.submit_with_fault(
        Script { runtime: SPAN, ..Script::new(nodes, &directives) },
        State::DataIn,
        StateFault::SlowCopy(SPAN),
    );
    world.inject(id, State::DataOut, StateFault::SlowCopy(SPAN));
    id
}

/// The model of Slurm keeps a job's nodes through its copy-out, which Slurm itself does not.
#[test]
fn jobs_in_a_row_copy_while_their_nodes_run_others() {
    World::play_on(Scheduler::Flux, CONFIG, |world| {
        let began = world.now;
        let jobs = Vec::from_iter((0..10).map(|_| submit(world, 8)));
        jobs.iter().for_each(|id| world.succeeds(*id));
        jobs.iter().for_each(|id| _ = world.until_phase(*id, Phase::Done));
        assert!(world.now.since(began).as_secs() < 13 * SPAN, "{:?}", world.now.since(began));
    });
}

#[test]
fn a_staged_job_whose_node_fails_is_staged_again_elsewhere() {
    World::play(CONFIG, |world| {
        let other = world.start(Script { runtime: 10 * SPAN, ..Script::scratch(8) });
        let id = submit(world, 1);
        world.until_phase(id, Phase::Staged);
        let nodes = |world: &World| world.record(id).claim().unwrap().nodes.clone();
        let first = nodes(world);
        world.queue.set_state(&first[0], NodeState::Down);
        world.until(|world| world.record(id).phase != Phase::Staged);
        world.until_phase(id, Phase::Staged);
        assert_ne!(nodes(world), first);
        assert_eq!((world.job(other).job_state, world.job(id).starts), (JobState::Running, 0));
        world.succeeds(id);
    });
}
