//! The sandbox's processes. It adopts every descendant, however detached, so that it can end them all by id.

use std::ffi::c_int;
use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use anyhow::Context;
use rustix::process::{
    Pid, Signal, WaitOptions, WaitStatus, getpid, kill_process, set_child_subreaper, wait,
};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// How long a scheduler may take to come up.
pub(super) const START_UP: Duration = Duration::from_secs(180);
const RESTART: Duration = Duration::from_millis(250);
const POLL: Duration = Duration::from_millis(25);

pub(super) struct Processes {
    signals: Receiver<c_int>,
    daemons: Vec<(Child, String)>,
    /// The log of the daemon that has exited, if one has.
    exited_log: Option<String>,
    service: Option<Service>,
}

/// Stands in for a systemd unit that is started again whenever it exits.
struct Service {
    command: Command,
    running: Option<Pid>,
    due: Instant,
}

impl Processes {
    pub fn new() -> io::Result<Self> {
        set_child_subreaper(Some(getpid()))?;
        let mut caught = Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGTERM])?;
        let (sender, signals) = channel();
        std::thread::spawn(move || caught.forever().try_for_each(|signal| sender.send(signal)));
        Ok(Self { signals, daemons: Vec::new(), exited_log: None, service: None })
    }

    /// Its standard input is a pipe that closes when the sandbox ends, even by SIGKILL.
    pub fn start_daemon(&mut self, command: &mut Command, log: &Path) -> anyhow::Result<()> {
        let daemon = in_background(command, log)?.stdin(Stdio::piped()).spawn();
        let daemon = daemon.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        self.daemons.push((daemon, log.display().to_string()));
        Ok(())
    }

    pub fn start_service(&mut self, mut command: Command, log: &Path) -> io::Result<()> {
        in_background(&mut command, log)?.stdin(Stdio::null());
        self.service = Some(Service { command, running: None, due: Instant::now() });
        Ok(())
    }

    /// Runs a command to its end, passing on any request to stop.
    pub fn run(&mut self, command: &mut Command) -> io::Result<u8> {
        let child = Pid::from_child(&command.spawn()?);
        loop {
            let (signal, exits) = self.poll(RESTART);
            if let Some((_, status)) = exits.into_iter().find(|(pid, _)| *pid == child) {
                return Ok(status
                    .exit_status()
                    .or(status.terminating_signal().map(|signal| 128 + signal))
                    .unwrap_or(1) as u8);
            }
            if let Some(signal) = signal {
                kill_process(child, signal)?;
            }
        }
    }

    /// With a limit, it is waiting for daemons to come up, and gives up if one has exited.
    pub fn wait_until(
        &mut self,
        limit: Option<Duration>,
        mut condition: impl FnMut() -> bool,
    ) -> anyhow::Result<()> {
        let began = Instant::now();
        while !condition() {
            // The condition's own children end, and each would cut the pause short.
            std::thread::sleep(POLL);
            anyhow::ensure!(self.poll(Duration::ZERO).0.is_none(), "interrupted");
            if let Some((log, _)) = self.exited_log.take().zip(limit) {
                let text = fs::read_to_string(&log).unwrap_or_default();
                anyhow::bail!(
                    "a daemon exited, and {log} ends:\n{}",
                    text.lines().rev().take(5).collect::<Vec<_>>().join("\n")
                );
            }
            anyhow::ensure!(
                limit.is_none_or(|limit| began.elapsed() < limit),
                "the scheduler did not come up in time"
            );
        }
        Ok(())
    }

    /// Waits for a signal, collects whatever has exited, and restarts the service. The signal is a request to stop.
    fn poll(&mut self, timeout: Duration) -> (Option<Signal>, Vec<(Pid, WaitStatus)>) {
        let signals: Vec<_> =
            self.signals.recv_timeout(timeout).into_iter().chain(self.signals.try_iter()).collect();
        let exits: Vec<_> = std::iter::from_fn(|| wait(WaitOptions::NOHANG).ok().flatten()).collect();
        let has_exited = |pid: Pid| exits.iter().any(|(exited, _)| *exited == pid);
        let dead = self.daemons.iter().find(|(daemon, _)| has_exited(Pid::from_child(daemon)));
        self.exited_log = dead.map(|(_, log)| log.clone()).or(self.exited_log.take());
        if let Some(service) = &mut self.service {
            service.running.take_if(|pid| has_exited(*pid));
            if service.running.is_none() && Instant::now() >= service.due {
                service.running = service.command.spawn().ok().map(|child| Pid::from_child(&child));
                service.due = Instant::now() + RESTART;
            }
        }
        (signals.into_iter().find(|signal| *signal != SIGCHLD).and_then(Signal::from_named_raw), exits)
    }

    /// Closes each daemon's standard input, and waits until it has ended of its own accord.
    pub fn await_daemons(&mut self) {
        self.daemons.iter_mut().for_each(|(daemon, _)| _ = daemon.wait());
    }

    /// Kills the children, adopts their children, and so on until there are none.
    pub fn end_all(&mut self) {
        self.service = None;
        while {
            children().for_each(|child| _ = kill_process(child, Signal::KILL));
            wait(WaitOptions::empty()).is_ok()
        } {}
        self.daemons.clear();
        self.exited_log = None;
    }
}

/// In a process group of its own, out of the way of the terminal's Ctrl-C.
fn in_background<'a>(command: &'a mut Command, log: &Path) -> io::Result<&'a mut Command> {
    let log = File::options().create(true).append(true).open(log)?;
    Ok(command.process_group(0).stdout(log.try_clone()?).stderr(log))
}

fn children() -> impl Iterator<Item = Pid> {
    let child = |entry: io::Result<fs::DirEntry>| {
        let entry = entry.ok()?;
        let status = fs::read_to_string(entry.path().join("status")).ok()?;
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()?;
        Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)
            .filter(|_| Pid::from_raw(parent) == Some(getpid()))
    };
    fs::read_dir("/proc").into_iter().flatten().filter_map(child)
}
