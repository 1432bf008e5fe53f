//! The prolog and epilog of a Flux node, which run beside Warren's own in the job manager.
//!
//! They set no deadline on storage: the job manager has those, and knows whether a copy is making
//! progress. Flux drains a node whose hook fails, so an error here always means that the node is at fault.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{iter, thread};

use anyhow::{Context, bail};
use backon::{BackoffBuilder, ExponentialBuilder};
use serde_json::Value;
use signal_hook::consts::SIGTERM;

use super::eventlog::Eventlog;
use super::program::{run, start_unit, try_run};
use super::{Healer, log_line, mounts};
use crate::model::hostlist;

/// The severities of an exception: one ends the job, and the other leaves its result alone.
const FATAL: &str = "--severity=0";
const WARNING: &str = "--severity=2";

/// A node's copy of an eventlog can stay behind the leader's while Flux is idle, as has been seen after a crash of
/// the leader. So a hook that has waited this long asks the leader, and again after twice as long each time.
const LONG_WAIT: Duration = Duration::from_secs(10);
/// No command of Flux's reads an eventlog at a rank of the caller's choice.
const LEADERS_EVENTLOG: &str = "import flux.job, sys
request = dict(id=flux.job.JobID(sys.argv[1]), keys=['eventlog'], flags=0)
print(flux.Flux().rpc('job-info.lookup', request, nodeid=0).get()['eventlog'])";

pub struct Hooks<'a> {
    pub job: &'a str,
    /// The systemd unit of NNF's mount daemon, where it is to be stopped while jobs run.
    pub mount_daemon: Option<&'a str>,
    pub healer: Healer<'a>,
    /// Given the job and this node, once, when a job with storage has ended.
    pub after_the_job: fn(&str, &str),
}

impl Hooks<'_> {
    pub fn prolog(mut self) -> anyhow::Result<()> {
        let Some(mut log) = self.eventlog(|log| log.allocated) else { return Ok(()) };
        if log.has_storage {
            match self.await_mounts(&mut log) {
                Ok(true) => self.confirm(&mut log).inspect_err(|fault| self.fence(fault, FATAL))?,
                Ok(false) => log.ended = true,
                // The job manager counts this node among those that the job said it could lose.
                Err(fault) if self.can_spare_nodes() => self.fence(&fault, WARNING),
                Err(fault) => {
                    self.fence(&fault, FATAL);
                    return Err(fault);
                }
            }
        }
        if log.has_storage && log.variables.is_none() {
            self.note_end();
        }
        if log.ended {
            // This may well be why the job failed. Whether it is worth a drain is for the epilog to find.
            self.healer.outstanding().inspect(|devices| self.tell_job(devices, WARNING));
        }
        // A job that never starts may get no epilog, and what was mounted for it needs the daemon.
        let will_start = !log.ended && (!log.has_storage || log.variables.is_some());
        let pause = |daemon| start_unit(&["node", "pause-mount-daemon", "--mount-daemon", daemon]);
        if let Some(Err(error)) = self.mount_daemon.filter(|_| will_start).map(pause) {
            log_line(format_args!("{error:#}; the mount daemon keeps running"));
        }
        Ok(())
    }

    /// Keeps the mount daemon stopped until the job ends or Flux goes away. The epilog alone would not do to
    /// start it again, because Flux runs none while it shuts down, or for a job that outlived its leader.
    pub fn pause_mount_daemon(self) -> anyhow::Result<()> {
        let (follower, mut log) = (Follower::start(self.job)?, Eventlog::default());
        self.mount_daemon.inspect(|unit| try_run("systemctl", &["stop", "--no-block", "--", unit]));
        // A SIGTERM from systemd reaches `flux` too, so nothing wakes this process while the job runs.
        for line in &follower.lines {
            log.read(&line);
            if log.ended {
                break;
            }
        }
        self.start_mount_daemon()
    }

    pub fn epilog(mut self) -> anyhow::Result<()> {
        // First, and whatever Flux says: nothing is unmounted until the daemon runs.
        let started = self.start_mount_daemon();
        let log = self.eventlog(|log| log.ended);
        if log.as_ref().is_some_and(|log| log.variables.is_some()) {
            self.note_end();
        }
        match log {
            Some(mut log) if log.has_storage => started
                .and_then(|()| self.heal_until(&mut log, |log| !log.tearing_down))
                .and_then(|detached| if detached { self.healer.heal() } else { Ok(()) })
                .inspect_err(|fault| self.fence(fault, WARNING)),
            _ => {
                started.unwrap_or_else(|error| log_line(format_args!("{error:#}")));
                Ok(())
            }
        }
    }

    fn note_end(&self) {
        node_name().iter().for_each(|node| (self.after_the_job)(self.job, node));
    }

    /// False if they are never coming.
    fn await_mounts(&mut self, log: &mut Eventlog) -> anyhow::Result<bool> {
        self.start_mount_daemon()?;
        Ok(self.heal_until(log, |log| !log.awaits_mounts())? && !log.ended)
    }

    fn confirm(&self, log: &mut Eventlog) -> anyhow::Result<()> {
        let node = node_name()?;
        let variables = log.variables.as_ref().filter(|_| !log.has_dropped(&node));
        let Some(Err(absent)) = variables.map(|variables| mounts::confirm(variables, &node)) else {
            return Ok(());
        };
        // The mounts of a job cancelled just now may be gone already, through no fault of the node.
        log.ended = self.eventlog(|_| true).is_some_and(|latest| latest.ended);
        match self.healer.outstanding() {
            _ if log.ended => Ok(()),
            Some(devices) => bail!("{absent}: {devices}"),
            None => Err(absent),
        }
    }

    fn can_spare_nodes(&self) -> bool {
        let jobspec = run("flux", &["job", "info", "--", self.job, "jobspec"]).unwrap_or_default();
        let jobspec: Value = serde_json::from_str(&jobspec).unwrap_or_default();
        jobspec["attributes"]["system"]["dw_failure_tolerance"].as_u64() > Some(0)
    }

    /// Keeps healing until the eventlog says `done`. False if the wait was called off before that.
    fn heal_until(&mut self, log: &mut Eventlog, done: fn(&Eventlog) -> bool) -> anyhow::Result<bool> {
        let mut pause = self.healer.poll()?;
        if done(log) {
            return Ok(true);
        }
        let (follower, since, mut patience) = (Follower::start(self.job)?, Instant::now(), LONG_WAIT);
        while !done(log) {
            match follower.next(pause) {
                Next::Event(line) => log.read(&line),
                Next::Nothing if since.elapsed() > patience => {
                    patience *= 2;
                    match run("flux", &["python", "-c", LEADERS_EVENTLOG, self.job]) {
                        Ok(lines) => lines.lines().for_each(|line| log.read(line)),
                        Err(error) => log_line(format_args!("{error:#}")),
                    }
                }
                Next::Nothing => pause = self.healer.poll()?,
                Next::Over => return Ok(false),
            }
        }
        Ok(true)
    }

    fn start_mount_daemon(&self) -> anyhow::Result<()> {
        self.mount_daemon.map_or(Ok(()), |unit| run("systemctl", &["start", "--", unit]).map(drop))
    }

    /// `None` if Flux does not say. The job may have no storage, so that must not hold it up.
    fn eventlog(&self, is_current: fn(&Eventlog) -> bool) -> Option<Eventlog> {
        let unchecked =
            |error: &anyhow::Error| log_line(format_args!("{error:#}; job {} goes unchecked", self.job));
        self.read_eventlog(is_current).inspect_err(unchecked).ok()
    }

    /// A hook can start just before the events that started it are written.
    fn read_eventlog(&self, is_current: fn(&Eventlog) -> bool) -> anyhow::Result<Eventlog> {
        let backoff = ExponentialBuilder::new().with_min_delay(Duration::from_millis(10)).with_factor(5.0);
        for pause in iter::once(Duration::ZERO).chain(backoff.with_max_times(5).build()) {
            thread::sleep(pause);
            let mut log = Eventlog::default();
            run("flux", &["job", "eventlog", "--format=json", "--", self.job])?
                .lines()
                .for_each(|line| log.read(line));
            if is_current(&log) {
                return Ok(log);
            }
        }
        bail!("the job has not come as far as this hook")
    }

    /// The drain comes first, because Flux answers a fatal exception by ending this process.
    fn fence(&self, fault: &anyhow::Error, severity: &str) {
        let rank = run("flux", &["getattr", "rank"]).unwrap_or_default();
        try_run("flux", &["resource", "drain", "--update", &rank, &format!("warren: {fault:#}")]);
        self.tell_job(&format!("{fault:#}"), severity);
    }

    fn tell_job(&self, fault: &str, severity: &str) {
        let node = node_name().unwrap_or_default();
        let note = format!("{node}: {fault}");
        try_run(
            "flux",
            &["job", "raise", "--type=warren-node", severity, "--message", &note, "--", self.job],
        );
    }
}

/// As Flux knows it. An older flux-core has no `hostname` attribute.
fn node_name() -> anyhow::Result<String> {
    let attribute = |name| run("flux", &["getattr", name]);
    attribute("hostname").or_else(|_| {
        let hosts = hostlist::expand(&attribute("hostlist")?)?;
        hosts.into_iter().nth(attribute("rank")?.parse()?).context("Flux's host list lacks this node")
    })
}

/// A job's eventlog from its beginning, and then as it grows.
struct Follower {
    child: Child,
    lines: mpsc::Receiver<String>,
    terminated: Arc<AtomicBool>,
}

enum Next {
    Event(String),
    Nothing,
    /// Flux has called the hook off, or has gone away.
    Over,
}

impl Follower {
    fn start(job: &str) -> anyhow::Result<Self> {
        let terminated = Arc::default();
        signal_hook::flag::register(SIGTERM, Arc::clone(&terminated))?;
        let mut child = Command::new("flux")
            .args(["job", "eventlog", "--follow", "--format=json", "--", job])
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot run flux")?;
        let output = BufReader::new(child.stdout.take().context("flux has no output")?);
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Ok(Self { child, lines, terminated })
    }

    fn next(&self, timeout: Duration) -> Next {
        match self.lines.recv_timeout(timeout) {
            Ok(line) => Next::Event(line),
            Err(mpsc::RecvTimeoutError::Timeout) if !self.terminated.load(Ordering::Relaxed) => Next::Nothing,
            Err(_) => Next::Over,
        }
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
