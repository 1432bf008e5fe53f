//! A sandbox with separate hosts, and what its tests share.

use std::process::Command;

use crate::sandbox::{Outcome, Sandbox, Setup, WARREN};

pub const MANAGEMENT: &str = "management";
/// `user1` and `user2`.
pub const USERS: [u32; 2] = [64901, 64902];

impl Setup {
    /// `compute0` and `compute1` are on one rabbit, and `compute2` and `compute3` on the other.
    fn with_hosts(self) -> Self {
        let mut setup = self.with_faults().options("--hosts --nodes-per-rabbit=2");
        setup.hosts = true;
        setup
    }

    pub fn flux_nodes() -> Self {
        Self::fluxion().with_hosts()
    }

    pub fn slurm_nodes() -> Self {
        Self::slurm().with_hosts()
    }

    pub fn flux_hosts() -> Self {
        Self::flux_nodes().keys("backend = 'local'")
    }

    pub fn slurm_hosts() -> Self {
        Self::slurm_nodes().keys("backend = 'local'")
    }

    pub fn flux_hosts_on_dws() -> Self {
        Self::fluxion_on_dws().with_hosts()
    }

    pub fn slurm_hosts_on_dws() -> Self {
        Self::slurm_on_dws().with_hosts()
    }

    /// Why this machine cannot have such a sandbox.
    pub fn obstacle_to_hosts(&self) -> Option<&'static str> {
        let has_imp = || {
            let find = r#"test -x "$(flux config builtin libexecdir)/flux-imp""#;
            Command::new("sh").args(["-c", find]).status().unwrap().success()
        };
        if !crate::sandbox::is_root() {
            Some("separate hosts need root")
        } else {
            (self.flux && !has_imp()).then_some("flux-imp is not installed")
        }
    }
}

impl Sandbox {
    pub fn has_agents(&self) -> bool {
        self.path("state/disks").exists()
    }

    pub fn command_on(&self, host: &str, uid: Option<u32>, script: &str) -> Command {
        let (mut command, uid) = (Command::new(WARREN), uid.unwrap_or(0).to_string());
        command.args([
            "sandbox",
            "--enter",
            host,
            "--",
            "setpriv",
            "--clear-groups",
            "--reuid",
            &uid,
            "--regid",
            &uid,
        ]);
        command
            .args(["sh", "-ec", script])
            .env_clear()
            .envs(self.environment.iter().cloned())
            .current_dir(self.path(""));
        command
    }

    pub fn try_on(&self, host: &str, uid: Option<u32>, script: &str) -> Outcome {
        Outcome::of(self.command_on(host, uid, script))
    }

    #[track_caller]
    pub fn admin_on(&self, host: &str, script: &str) -> String {
        let Outcome { ok, text } = self.try_on(host, None, script);
        assert!(ok, "`{script}` failed on {host}: {text}");
        text
    }

    /// `action` is `--crash` or `--boot`.
    #[track_caller]
    pub fn power(&self, action: &str, host: &str) {
        let mut command = Command::new(WARREN);
        command.args(["sandbox", action, host]).envs(self.environment.iter().cloned());
        let Outcome { ok, text } = Outcome::of(command);
        assert!(ok, "{text}");
    }

    /// The stand-in only says that it has mounted a volume, which the node hooks would find out.
    pub fn mount_for_the_stand_in(&self) {
        let sandbox = self.variable("WARREN_SANDBOX").to_owned();
        self.cluster().on_mount(move |node, path, mounted| {
            let script = if mounted {
                r#"mkdir -p "$0"; mountpoint -q "$0" || mount -t tmpfs volume "$0""#
            } else {
                r#"umount --lazy "$0""#
            };
            let mut enter = Command::new(WARREN);
            enter
                .args(["sandbox", "--enter", node, "--", "sh", "-c", script, path])
                .env("WARREN_SANDBOX", &sandbox);
            enter.current_dir("/").output().unwrap();
        });
    }
}
