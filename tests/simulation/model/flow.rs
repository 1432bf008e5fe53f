//! One workflow in the model back end, and what can go wrong with its states.

use std::collections::{BTreeMap, BTreeSet};

use warren::internals::directive::{Command, Directive};
use warren::internals::lifecycle::{Progress, Proposal, State, Status, Trouble, Workflow};
use warren::internals::model::{Bytes, Claim, JobId, Moment, NodeName, RabbitName, VolumeName};
use warren::internals::placement::estimate;

use super::seconds;

/// What goes wrong in one state of one job, for as long as it is on the back end's list. Times are in seconds.
#[derive(Clone, Debug)]
pub enum StateFault {
    Slow(u64),
    /// A copy that takes this long, and shows progress every [`PROGRESS_INTERVAL`].
    SlowCopy(u64),
    /// A copy that takes this long, and whose mover says only that it is alive.
    Silent(u64),
    /// PostRun unmounts everything, and then reports an error for good.
    FailedContainer,
    BriefError(u64),
    LastingError,
    /// In DataOut this stays until a retry, as a failed NNF copy does.
    FatalError,
    Hang,
    /// This node will not mount or unmount.
    Node(NodeName),
    /// This rabbit will not make or free space.
    Rabbit(RabbitName),
}

const PROGRESS_INTERVAL: u64 = 50;

pub struct Flow {
    /// Differs between two workflows that had the same name.
    pub uid: u64,
    /// `None` for an administrator's destroy.
    pub job: Option<JobId>,
    pub proposal: Proposal,
    pub shown: Workflow,
    pub entered: Moment,
    pub claim: Claim,
    /// The nodes to mount on.
    pub computes: Vec<NodeName>,
    pub mounted: BTreeSet<NodeName>,
    /// Its jobdw space.
    pub held: BTreeMap<RabbitName, Bytes>,
    /// The rabbits on which Setup is done.
    pub made: BTreeSet<RabbitName>,
    /// Whether Setup finished without being forced.
    pub whole: bool,
    /// Its job has written results that have not been copied out.
    pub uncopied: bool,
    pub deleted_by_hand: bool,
}

impl Flow {
    pub fn new(uid: u64, proposal: Proposal, now: Moment) -> Self {
        let variable = |directive: &Directive| Some((directive.variable()?, format!("/mnt/nnf/{uid}")));
        let shown = Workflow {
            owner: proposal.owner.uid,
            directives: proposal.directives.iter().map(|directive| directive.text().into()).collect(),
            state: State::Proposal,
            status: Status::Working(String::new()),
            needs: estimate(&proposal.directives, &[]),
            variables: proposal.directives.iter().filter_map(variable).collect(),
            progress: None,
            deleting: false,
        };
        Self {
            uid,
            job: proposal.job.parse().ok().map(JobId),
            proposal,
            shown,
            entered: now,
            claim: Claim::default(),
            computes: Vec::new(),
            mounted: BTreeSet::new(),
            held: BTreeMap::new(),
            made: BTreeSet::new(),
            whole: false,
            uncopied: false,
            deleted_by_hand: false,
        }
    }

    pub fn enter(&mut self, state: State, now: Moment) {
        (self.shown.state, self.shown.status) = (state, Status::Working(String::new()));
        (self.shown.progress, self.entered) = (None, now);
    }

    /// The state whose work it is doing, if any. A deletion does Teardown's.
    pub fn working_on(&self) -> Option<State> {
        match (&self.shown.status, self.shown.state) {
            _ if self.shown.deleting => Some(State::Teardown),
            (Status::Ready, _) | (Status::Failed(_), State::DataOut) => None,
            (_, state) => Some(state),
        }
    }

    /// Shows `state_fault`. An error, with when to look again, if it still holds the work up.
    pub fn suffer(&mut self, state_fault: &StateFault, now: Moment) -> Result<(), Option<Moment>> {
        let age = now.since(self.entered).as_secs();
        let (status, until) = match *state_fault {
            StateFault::Slow(span) if age < span => (Status::Working(String::new()), Some(span)),
            StateFault::SlowCopy(span) if age < span => {
                self.shown.progress =
                    Some(Progress { bytes: age / PROGRESS_INTERVAL, ..Progress::default() });
                (
                    Status::Working(String::new()),
                    Some(span.min((age / PROGRESS_INTERVAL + 1) * PROGRESS_INTERVAL)),
                )
            }
            StateFault::Silent(span) if age < span => {
                self.shown.progress = Some(Progress { unmeasured: true, ..Progress::default() });
                (Status::Working(String::new()), Some(span))
            }
            StateFault::BriefError(span) if age < span => {
                (Status::Troubled(trouble("device busy")), Some(span))
            }
            StateFault::LastingError => (Status::Troubled(trouble("device not found")), None),
            StateFault::FatalError => (Status::Failed(trouble("no space left on /lus/out")), None),
            StateFault::Hang => (Status::Working("no word from the driver".into()), None),
            _ => return Ok(()),
        };
        self.shown.status = status;
        Err(until.map(|span| self.entered + seconds(span)))
    }

    fn commands(&self) -> impl Iterator<Item = &Command> {
        self.proposal.directives.iter().map(Directive::command)
    }

    pub fn copies_out(&self) -> bool {
        self.commands().any(|command| matches!(command, Command::CopyOut { .. }))
    }

    pub fn mounts(&self) -> bool {
        self.commands().any(|command| matches!(command, Command::JobDw { .. } | Command::PersistentDw { .. }))
    }

    pub fn uses(&self) -> Vec<VolumeName> {
        let used = |command: &Command| match command {
            Command::PersistentDw { name } => Some(name.clone()),
            _ => None,
        };
        self.commands().filter_map(used).collect()
    }

    /// A create or a destroy stands alone.
    pub fn first_command(&self) -> &Command {
        self.proposal.directives[0].command()
    }

    /// The space that its claim asks of each rabbit.
    pub fn layout(&self) -> BTreeMap<RabbitName, Bytes> {
        let mut layout = BTreeMap::<_, Bytes>::new();
        for allotment in &self.claim.allotments {
            for (rabbit, &count) in &allotment.counts {
                *layout.entry(rabbit.clone()).or_default() += allotment.bytes * count.into();
            }
        }
        layout
    }
}

pub fn trouble(message: &str) -> Trouble {
    Trouble { directive: Some(0), message: message.into() }
}
