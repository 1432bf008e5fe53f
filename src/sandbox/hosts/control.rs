//! Acting on one host of a running sandbox, through the files that `run.sh` keeps for it.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, ensure};
use backon::{BlockingRetryable, ConstantBuilder};
use rustix::process::{Pid, Signal, kill_process};

use crate::sys::daemon::run_tool;

/// The variable that names the sandbox's directory.
pub(super) const SANDBOX: &str = "WARREN_SANDBOX";

pub struct Host {
    name: String,
    directory: PathBuf,
}

impl Host {
    pub(super) fn new(sandbox: &Path, name: &str) -> Self {
        Self { name: name.into(), directory: sandbox.join(name) }
    }

    /// In the sandbox that this process is in.
    pub fn find(name: &str) -> anyhow::Result<Self> {
        let sandbox = env::var_os(SANDBOX).context("this works only inside `warren sandbox --hosts`")?;
        ensure!(rustix::process::geteuid().is_root(), "only root may act on the sandbox's hosts");
        let host = Self::new(sandbox.as_ref(), name);
        ensure!(host.pid("host").is_some(), "the sandbox has no host {name}; /etc/hosts lists them");
        Ok(host)
    }

    fn pid(&self, file: &str) -> Option<Pid> {
        Pid::from_raw(fs::read_to_string(self.directory.join(file)).ok()?.trim().parse().ok()?)
    }

    /// The directory of the namespaces that outlast a crash. `None` until the host is set up.
    pub(super) fn namespaces(&self) -> Option<PathBuf> {
        self.pid("host").map(|pid| format!("/proc/{pid}/ns").into())
    }

    fn running(&self) -> anyhow::Result<Pid> {
        let name = &self.name;
        self.pid("boot").with_context(|| format!("{name} is down; `warren sandbox --boot {name}` starts it"))
    }

    /// Give it a program to run among the host's processes.
    fn nsenter(&self) -> anyhow::Result<Command> {
        let (boot, mut nsenter) = (self.running()?, Command::new("nsenter"));
        // The first process in its namespace is its init, and the host would end with that one.
        let has_init =
            fs::read_to_string(format!("/proc/{boot}/task/{boot}/children")).is_ok_and(|it| !it.is_empty());
        ensure!(has_init, "{} is still starting", self.name);
        nsenter.args([format!("--target={boot}"), format!("--pid=/proc/{boot}/ns/pid_for_children")]);
        nsenter.args(["--mount", "--net", "--uts", "--ipc", "--"]);
        Ok(nsenter)
    }

    /// Returns only if it fails.
    pub fn enter(&self, mut command: Vec<OsString>) -> anyhow::Result<()> {
        if command.is_empty() {
            command.push(env::var_os("SHELL").unwrap_or_else(|| "sh".into()));
        }
        let mut nsenter = self.nsenter()?;
        Err(nsenter.args(["env", "-C"]).arg(env::current_dir()?).args(command).exec())
            .context("cannot run nsenter")
    }

    /// The link goes first, so that no other host hears its connections close.
    pub fn crash(&self) -> anyhow::Result<()> {
        run_tool(self.nsenter()?.args(["ip", "link", "set", "eth0", "down"]))?;
        kill_process(self.running()?, Signal::KILL)?;
        eventually(|| self.pid("boot").is_none()).with_context(|| format!("{} does not stop", self.name))
    }

    /// Returns once its services have been started.
    pub fn boot(&self) -> anyhow::Result<()> {
        ensure!(self.pid("boot").is_none(), "{} is already up", self.name);
        fs::remove_file(self.directory.join("off"))?;
        eventually(|| self.has_booted()).with_context(|| format!("{} does not boot", self.name))
    }

    fn has_booted(&self) -> bool {
        let is_active = ["systemctl", "is-active", "multi-user.target"];
        self.nsenter().is_ok_and(|mut nsenter| run_tool(nsenter.args(is_active)).is_ok())
    }
}

fn eventually(condition: impl Fn() -> bool) -> Option<()> {
    let for_two_minutes = ConstantBuilder::new().with_delay(Duration::from_millis(100)).with_max_times(1200);
    (|| condition().then_some(()).ok_or(())).retry(for_two_minutes).call().ok()
}
