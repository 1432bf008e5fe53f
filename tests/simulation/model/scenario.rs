//! The words that scripted tests are written in.

use warren::internals::engine::Query;
use warren::internals::lifecycle::{Ending, Phase, State};
use warren::internals::model::{JobId, NodeState, Scheduler};

use super::{JobState, OPERATOR, OWNER, Script, StateFault, World};

const JOBDW: &str = "jobdw type=xfs capacity=100GiB name=work";
const COPY_OUT: &str = "copy_out source=$DW_JOB_work destination=/lus/out";
const USE: &str = "persistentdw name=data";

impl Script {
    pub fn scratch(nodes: u32) -> Self {
        Self::new(nodes, &[JOBDW])
    }

    pub fn with_results(nodes: u32) -> Self {
        Self::new(nodes, &[JOBDW, COPY_OUT])
    }

    pub fn creator(nodes: u32) -> Self {
        Self::new(nodes, &["create_persistent type=gfs2 capacity=10GiB name=data"])
    }

    pub fn user(nodes: u32) -> Self {
        Self::new(nodes, &[USE])
    }

    pub fn user_with_results(nodes: u32) -> Self {
        Self::new(nodes, &[USE, JOBDW, COPY_OUT])
    }

    pub fn destroyer() -> Self {
        Self::new(1, &["destroy_persistent name=data"])
    }

    pub fn held(self) -> Self {
        Self { held: true, ..self }
    }
}

impl World {
    /// Plays `scenario` under each scheduler. Each must then come to rest with nothing left.
    pub fn play(config: &str, scenario: impl Fn(&mut Self)) {
        Self::play_on(Scheduler::Flux, config, &scenario);
        Self::play_on(Scheduler::Slurm, config, &scenario);
    }

    pub fn play_on(style: Scheduler, config: &str, scenario: impl Fn(&mut Self)) {
        println!("under {style:?}");
        let mut world = Self::new(Self::settings(style, config), 0);
        world.verbose = true;
        scenario(&mut world);
        world.come_to_rest();
    }

    /// Submits a job, and runs until `state` is asked for and meets `state_fault`.
    #[track_caller]
    pub fn submit_with_fault(&mut self, script: Script, state: State, state_fault: StateFault) -> JobId {
        let id = self.submit(script);
        self.inject(id, state, state_fault);
        self.until(|world| world.find(id).is_some_and(|job| job.phase == Phase::Entering(state)));
        id
    }

    #[track_caller]
    pub fn start(&mut self, script: Script) -> JobId {
        let id = self.submit(script);
        self.until_job_state(id, JobState::Running);
        id
    }

    /// Makes the volume `data`.
    pub fn create_volume(&mut self, slices: u32) {
        let creator = self.submit(Script::creator(slices));
        self.succeeds(creator);
    }

    #[track_caller]
    pub fn until_over(&mut self, id: JobId) -> u64 {
        self.until(|world| {
            world.job(id).job_state == JobState::Gone && world.find(id).is_some_and(|job| job.is_over())
        })
    }

    #[track_caller]
    pub fn succeeds(&mut self, id: JobId) {
        self.until_over(id);
        assert_eq!((self.record(id).failure, self.job(id).ending), (None, Ending::Succeeded));
    }

    /// Runs until the scheduler is told that the job has failed. Gives the seconds that took, and the reason.
    #[track_caller]
    pub fn fails(&mut self, id: JobId) -> (u64, String) {
        let took = self.until(|world| world.job(id).failure.is_some());
        (took, self.job(id).failure.clone().unwrap().to_string())
    }

    /// All that `warren why` says of a job.
    pub fn why(&mut self, id: JobId) -> String {
        self.ask(OWNER, Query::Why { job: id.to_string() }).unwrap().to_string()
    }

    pub fn doctor(&mut self) -> String {
        self.ask(OPERATOR, Query::Doctor).unwrap()["problems"].to_string()
    }

    /// Each drained node, with the reason.
    pub fn drained(&self) -> Vec<String> {
        let nodes = self.queue.cluster.nodes().iter();
        let drained = nodes.filter_map(|node| match &node.state {
            NodeState::Drained(reason) => Some(format!("{}: {reason}", node.name)),
            _ => None,
        });
        drained.collect()
    }
}
