//! The child that copies as the job's user, and the pipe to it.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::IntoRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getppid, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use super::error::{StateError, in_directive};
use super::output::tell;
use crate::copy::{self, End, Meter, Task};
use crate::lifecycle::{Listing, Progress};
use crate::model::{OutputFile, Owner, counted};
use crate::sys::context::Context;
use crate::sys::{credentials, daemon, mount_view};

const REPORT_EVERY: Duration = Duration::from_millis(250);

#[derive(Debug, Serialize, Deserialize)]
pub struct CopyRequest {
    pub owner: Owner,
    /// Each with its position.
    pub directives: Vec<(usize, Work)>,
    pub is_outward: bool,
    pub output: Option<Box<OutputFile>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Work {
    Copy(Vec<Task>),
    List { slices: Vec<(String, End)>, is_deep: bool },
}

impl Work {
    /// Gives `user` a way into each slice that is another's. It is a mount that only this process has.
    fn open_shared(&mut self, user: Owner) -> io::Result<()> {
        let ends: Vec<_> = match self {
            Self::Copy(tasks) => {
                tasks.iter_mut().flat_map(|task| [&mut task.source, &mut task.destination]).collect()
            }
            Self::List { slices, .. } => slices.iter_mut().map(|(_, end)| end).collect(),
        };
        for end in ends {
            if let End::Volume { root, .. } = end
                && root.owner.uid != user.uid
            {
                let tree =
                    mount_view::detached(&root.path, false, root.owner, user).cannot("share", &root.path)?;
                root.entrance = Some(format!("/proc/self/fd/{}", tree.into_raw_fd()).into());
            }
        }
        Ok(())
    }

    fn run(self, meter: &Meter) -> Result<Option<Listing>, copy::Failure> {
        match self {
            Self::Copy(tasks) => copy::run(&tasks, meter).map(|()| None),
            Self::List { slices, is_deep } => {
                let mut listing = Listing::default();
                for (slice, end) in &slices {
                    listing.add(copy::list(slice, end, is_deep, meter)?);
                }
                Ok(Some(listing))
            }
        }
    }
}

/// One line of the child's output.
#[derive(Debug, Serialize, Deserialize)]
enum Report {
    Progress(Progress),
    Listed(Listing),
    Failed { directive: usize, message: String },
}

/// Runs the copies in a child. `report` hears of progress, and answers whether to go on.
pub fn supervise(
    request: &CopyRequest,
    mut report: impl FnMut(Progress) -> io::Result<bool>,
) -> Result<Option<Listing>, StateError> {
    let (request_out, mut request_in) = io::pipe()?;
    let (reports_out, reports_in) = io::pipe()?;
    // This very program, even if an upgrade has replaced its file.
    let mut child = daemon::ends_with_us(&mut Command::new("/proc/self/exe"))
        .arg0("warren")
        .args(["work", "copy"])
        .stdin(request_out)
        .stdout(reports_in)
        .stderr(Stdio::piped())
        .spawn()?;
    let (mut failures, mut listing) = (Vec::new(), None);
    let converse = || -> io::Result<()> {
        request_in.write_all(&serde_json::to_vec(request)?)?;
        drop(request_in);
        for line in BufReader::new(reports_out).lines() {
            match serde_json::from_str(&line?)? {
                Report::Progress(progress) if report(progress)? => {}
                Report::Progress(_) => return Err(io::Error::other("the copy is no longer wanted")),
                Report::Listed(found) => listing = Some(found),
                Report::Failed { directive, message } => {
                    failures.push((directive, message));
                }
            }
        }
        Ok(())
    };
    let finished = converse();
    if finished.is_err() {
        child.kill()?;
    }
    daemon::check_output(&child.wait_with_output()?)
        .map_err(|cause| io::Error::new(cause.kind(), format!("the copy was cut short: {cause}")))?;
    finished?;
    let Some(((directive, message), others)) = failures.split_first() else { return Ok(listing) };
    let others = match others.len() {
        0 => String::new(),
        count => format!("; {} failed too", counted(count as u64, "more directive")),
    };
    // What a failed copy-in has copied is of no use to anyone.
    let rest = if request.is_outward { "; everything else was copied" } else { "" };
    Err(in_directive(*directive)(io::Error::other(format!("{message}{others}{rest}"))))
}

/// The body of `warren work copy`. A directive that fails does not keep the others from being copied.
pub fn copy_as_user() -> io::Result<()> {
    let parent = getppid();
    let CopyRequest { owner, mut directives, is_outward, output } =
        serde_json::from_reader(io::stdin().lock())?;
    // A walk holds two descriptors for each directory that it is in.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    directives.iter_mut().try_for_each(|(_, work)| work.open_shared(owner))?;
    credentials::assume(owner)?;
    daemon::die_with(parent)?;
    let send = |report: Report| writeln!(io::stdout(), "{}", serde_json::to_string(&report)?);
    let meter = Meter::default();
    let what = if is_outward {
        "a copy_out failed, and the data is kept"
    } else {
        "a copy_in failed, so it did not run"
    };
    let log = |failure: &copy::Failure| {
        output.iter().for_each(|output| tell(output, format_args!("{what}: {failure}")))
    };
    let (failures, outcomes) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| {
            let failures = failures;
            for (directive, work) in directives {
                match work.run(&meter).inspect_err(log) {
                    Ok(listing) => listing.map(Report::Listed),
                    Err(failure) => Some(Report::Failed { directive, message: failure.to_string() }),
                }
                .map(|report| failures.send(report));
            }
        });
        loop {
            match outcomes.recv_timeout(REPORT_EVERY) {
                Ok(report) => send(report)?,
                Err(RecvTimeoutError::Timeout) => send(Report::Progress(meter.read()))?,
                Err(RecvTimeoutError::Disconnected) => return send(Report::Progress(meter.read())),
            }
        }
    })
}
