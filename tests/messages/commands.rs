//! What the schedulers' commands, and Warren's own, say when they refuse or warn.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use warren::internals::Finding;
use warren::internals::config::ConfigError;
use warren::internals::engine::{Awaited, QueryError, StoreError, VisitError, VolumeError};
use warren::internals::flux::{self, AttributeError, ShellError};
use warren::internals::launch::UnreadScript;
use warren::internals::lifecycle::{Cause, CommandError, Failure, Reason};
use warren::internals::model::{Bytes, Moment, Party, Scheduler, TooDeep, VolumeName};
use warren::internals::runtime::{OutageCause, guard};
use warren::internals::slurm::{self, Remark, SubmitError};

use crate::Section;

fn job() -> String {
    "7".into()
}

fn unreadable(path: &str) -> Arc<ConfigError> {
    ConfigError::Unreadable { path: path.into(), cause: ErrorKind::PermissionDenied.into() }.into()
}

fn about_volumes() -> Vec<QueryError> {
    let (name, size) = (|| VolumeName::from("data"), Bytes::gib(10));
    let changes = [
        VolumeError::NotOwner { name: name(), owner: 1001 },
        VolumeError::Raw(name()),
        VolumeError::NeverExpires(name()),
        VolumeError::Shorter { name: name(), at: Moment(1_800_000_000_000) },
        VolumeError::OverLifetime(Duration::from_secs(30 * 86_400)),
        VolumeError::NotExpired(name()),
        VolumeError::BeingDestroyed(name()),
        VolumeError::NotShared { name: name(), party: Party::Group(100) },
        VolumeError::NotLarger { name: name(), size },
        VolumeError::NoSpace { place: "n0".into(), free: size, needed: size * 2 },
    ];
    let visits = [
        VisitError::Unquotable("/home/'a\"".into()),
        VisitError::SeveralKept("7, 8".into()),
        VisitError::NotKept { job: job(), name: name() },
        VisitError::NotInternal(job()),
    ];
    changes.map(QueryError::from).into_iter().chain(visits.map(QueryError::from)).collect()
}

fn refusals() -> Vec<QueryError> {
    let of_a_job = [
        CommandError::CopyingOut,
        CommandError::NothingToRetry,
        CommandError::NothingToAbandon,
        CommandError::NothingToRelease,
        CommandError::Running,
        CommandError::Queued,
    ];
    let others = [
        QueryError::NotAdministrator,
        QueryError::NotOwner(job()),
        QueryError::UnknownJob(job()),
        QueryError::Unreadable(job()),
        QueryError::Unknown { kind: "volume", name: "dtaa".into(), nearest: Some("data".into()) },
        QueryError::Unknown { kind: "disk", name: "x".into(), nearest: None },
        QueryError::Healthy("n0".into()),
        QueryError::StillUsed { job: job(), node: "n0".into() },
        QueryError::NotMounted { label: job(), reason: Reason::Schedulable.into() },
        QueryError::Failed {
            label: job(),
            failure: Failure::new(Cause::BackendError, "DataIn failed: no such file").into(),
        },
        QueryError::Waiting(Awaited::Ruleset(unreadable("/etc/rules.yaml"))),
        QueryError::BackendUnavailable("the storage system".into()),
        QueryError::NoMachine,
        QueryError::Store(StoreError::File {
            path: "/var/lib/warren".into(),
            cause: ErrorKind::StorageFull.into(),
        }),
    ];
    others.into_iter().chain(of_a_job.map(|error| error(job()).into())).collect()
}

fn under_slurm() -> Vec<String> {
    let submission = [
        SubmitError::OldMarker,
        SubmitError::Heterogeneous,
        SubmitError::NoNodes,
        SubmitError::Root,
        SubmitError::ChangesNodes,
        SubmitError::ChangesStartTime,
        SubmitError::TooDeep(TooDeep),
    ];
    let script = UnreadScript { script: "./job.sh".into(), scheduler: Scheduler::Slurm };
    let remarks = [
        Remark::NoStorage(job()),
        Remark::JobsStorage(job()),
        Remark::Script(script),
        Remark::CopyingOut(job()),
        Remark::Uncopied(job()),
        Remark::NoAnswer(job()),
    ];
    let client = [
        slurm::ClientError::NotWarren,
        slurm::ClientError::NoAnswer(Duration::from_secs(30)),
        slurm::ClientError::Impostor,
        slurm::ClientError::NoService,
    ];
    [
        &submission.map(|it| it.to_string())[..],
        &remarks.map(|it| it.to_string()),
        &client.map(|it| it.to_string()),
    ]
    .concat()
}

fn under_flux() -> Vec<String> {
    let refused = || io::Error::from(ErrorKind::ConnectionRefused);
    let shell = [
        AttributeError::Directives.into(),
        AttributeError::Tolerance.into(),
        AttributeError::Resources.into(),
        ShellError::NotLoaded,
        ShellError::NoAnswer(refused()),
        ShellError::Unreadable(serde_json::from_str::<u8>("").unwrap_err()),
        ShellError::UnknownNode,
        ShellError::Variable("DW_JOB_work".into(), ErrorKind::OutOfMemory.into()),
    ];
    let client = [
        flux::ClientError::Library("libflux-core.so.2: no such file".into()),
        flux::ClientError::Unreachable(refused()),
        flux::ClientError::NotLoaded,
    ];
    let script = UnreadScript { script: "./job.sh".into(), scheduler: Scheduler::Flux };
    [&shell.map(|it| it.to_string())[..], &[script.to_string()], &client.map(|it| it.to_string())].concat()
}

pub fn sections() -> Vec<Section> {
    let findings = [
        Finding::Unreadable("/home/ann/in".into(), Errno::NOENT.into()),
        Finding::Unwritable("/home/bob".into(), Errno::ACCESS.into()),
        Finding::TooLarge { volume: "work".into(), capacity: Bytes::gib(3), input: Bytes::gib(4) },
        Finding::Unfinished,
    ];
    let bug = guard(|| std::panic::resume_unwind(Box::new("index 7"))).unwrap_err();
    let outages =
        [OutageCause::NoTable, OutageCause::Config(unreadable("/etc/warren.toml")), OutageCause::Bug(bug)];
    vec![
        Section::new("`warren volume` refuses", about_volumes()),
        Section::new("`warren volume` refuses", [VolumeError::NotOnDws("volume grow")]).with_rabbits(),
        Section::new("`warren plan` warns", findings),
        Section::new("A command is refused", refusals()),
        Section::new("Warren cannot go on", outages.map(|cause| Reason::NotReady(cause.to_string()))),
        Section::new("Under Slurm", under_slurm()),
        Section::new("Under Flux", under_flux()),
    ]
}
