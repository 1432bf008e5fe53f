//! The worker's child that copies as the job's user, and the pipe between the two.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getppid, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use super::worker::{Setback, blame};
use crate::copy::{self, Meter, Task};
use crate::lifecycle::Progress;
use crate::model::Owner;
use crate::sys::{credentials, daemon};

const REPORT_EVERY: Duration = Duration::from_millis(250);

#[derive(Debug, Serialize, Deserialize)]
pub struct Orders {
    pub owner: Owner,
    /// Each directive's position and its tasks.
    pub directives: Vec<(usize, Vec<Task>)>,
}

/// One line of the child's output.
#[derive(Debug, Serialize, Deserialize)]
enum News {
    Progress(Progress),
    Failed { directive: usize, message: String },
}

/// Runs the copies in a child. `report` hears of progress, and answers whether to go on.
pub fn supervise(
    orders: &Orders,
    mut report: impl FnMut(Progress) -> io::Result<bool>,
) -> Result<(), Setback> {
    let (orders_out, mut orders_in) = io::pipe()?;
    let (news_out, news_in) = io::pipe()?;
    // This very program, even if an upgrade has replaced its file.
    let mut child = daemon::tethered(&mut Command::new("/proc/self/exe"))
        .arg0("warren")
        .args(["work", "copy"])
        .stdin(orders_out)
        .stdout(news_in)
        .stderr(Stdio::piped())
        .spawn()?;
    let mut failure = None;
    let listen = || -> io::Result<()> {
        orders_in.write_all(&serde_json::to_vec(orders)?)?;
        drop(orders_in);
        for line in BufReader::new(news_out).lines() {
            match serde_json::from_str(&line?)? {
                News::Progress(progress) if report(progress)? => {}
                News::Progress(_) => return Err(io::Error::other("the copy is no longer wanted")),
                News::Failed { directive, message } => {
                    failure.get_or_insert(blame(directive)(io::Error::other(message)));
                }
            }
        }
        Ok(())
    };
    let heard = listen();
    if heard.is_err() {
        child.kill()?;
    }
    let verdict = daemon::verdict(&child.wait_with_output()?);
    verdict.map_err(|cause| io::Error::new(cause.kind(), format!("the copy was cut short: {cause}")))?;
    heard?;
    failure.map_or(Ok(()), Err)
}

/// The body of `warren work copy`. A directive that fails does not keep the others from being copied.
pub fn copy_as_user() -> io::Result<()> {
    let worker = getppid();
    let Orders { owner, directives } = serde_json::from_reader(io::stdin().lock())?;
    // A walk holds two descriptors for each directory that it is in.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    credentials::assume(owner)?;
    daemon::die_with(worker)?;
    let tell = |news: News| writeln!(io::stdout(), "{}", serde_json::to_string(&news)?);
    let meter = Meter::default();
    let (failures, outcomes) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| {
            let failures = failures;
            for (directive, tasks) in directives {
                if let Err(failure) = copy::run(&tasks, &meter) {
                    failures.send(News::Failed { directive, message: failure.to_string() }).ok();
                }
            }
        });
        loop {
            match outcomes.recv_timeout(REPORT_EVERY) {
                Ok(news) => tell(news)?,
                Err(RecvTimeoutError::Timeout) => tell(News::Progress(meter.read()))?,
                Err(RecvTimeoutError::Disconnected) => return tell(News::Progress(meter.read())),
            }
        }
    })
}
