//! The child that copies as the job's user, and the pipe to it.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getppid, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use super::error::{StateError, in_directive};
use crate::copy::{self, Meter, Task};
use crate::lifecycle::Progress;
use crate::model::{Owner, counted};
use crate::sys::{credentials, daemon};

const REPORT_EVERY: Duration = Duration::from_millis(250);

#[derive(Debug, Serialize, Deserialize)]
pub struct CopyRequest {
    pub owner: Owner,
    /// Each directive's position and its tasks.
    pub directives: Vec<(usize, Vec<Task>)>,
}

/// One line of the child's output.
#[derive(Debug, Serialize, Deserialize)]
enum Report {
    Progress(Progress),
    Failed { directive: usize, message: String },
}

/// Runs the copies in a child. `report` hears of progress, and answers whether to go on.
pub fn supervise(
    request: &CopyRequest,
    mut report: impl FnMut(Progress) -> io::Result<bool>,
) -> Result<(), StateError> {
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
    let mut failures = Vec::new();
    let converse = || -> io::Result<()> {
        request_in.write_all(&serde_json::to_vec(request)?)?;
        drop(request_in);
        for line in BufReader::new(reports_out).lines() {
            match serde_json::from_str(&line?)? {
                Report::Progress(progress) if report(progress)? => {}
                Report::Progress(_) => return Err(io::Error::other("the copy is no longer wanted")),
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
    let Some(((directive, message), others)) = failures.split_first() else { return Ok(()) };
    let others = match others.len() {
        0 => String::new(),
        count => format!("; {} failed too", counted(count as u64, "more directive")),
    };
    // What a failed copy-in has copied is of no use to anyone.
    let is_outward = request.directives.iter().flat_map(|(_, tasks)| tasks).any(|task| task.flush);
    let rest = if is_outward { "; everything else was copied" } else { "" };
    Err(in_directive(*directive)(io::Error::other(format!("{message}{others}{rest}"))))
}

/// The body of `warren work copy`. A directive that fails does not keep the others from being copied.
pub fn copy_as_user() -> io::Result<()> {
    let parent = getppid();
    let CopyRequest { owner, directives } = serde_json::from_reader(io::stdin().lock())?;
    // A walk holds two descriptors for each directory that it is in.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    credentials::assume(owner)?;
    daemon::die_with(parent)?;
    let send = |report: Report| writeln!(io::stdout(), "{}", serde_json::to_string(&report)?);
    let meter = Meter::default();
    let (failures, outcomes) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| {
            let failures = failures;
            for (directive, tasks) in directives {
                if let Err(failure) = copy::run(&tasks, &meter) {
                    failures.send(Report::Failed { directive, message: failure.to_string() }).ok();
                }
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
