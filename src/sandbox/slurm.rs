//! The sandbox's Slurm cluster: private munged and slurmctld, and one slurmd for each node.

use std::fmt::Write;
use std::fs::{self, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use nix::unistd::{Uid, User};

use super::family::Family;
use super::site::{CORES, Site};
use crate::engine::Store;
use crate::model::NodeName;

const START_UP: Duration = Duration::from_secs(180);
/// `nobody`, and its group.
const UNPRIVILEGED: u32 = 65534;

/// Daemons are in an sbin directory, which an ordinary user's PATH lacks.
fn daemon(name: &str) -> anyhow::Result<PathBuf> {
    let path = format!("{}:/usr/local/sbin:/usr/sbin", std::env::var("PATH").unwrap_or_default());
    which::which_in(name, Some(path), ".").with_context(|| {
        format!("{name} is not installed; on Debian: apt-get install slurmctld slurmd slurm-client munge")
    })
}

pub(super) fn start(site: &mut Site, family: &mut Family) -> anyhow::Result<()> {
    site.set("SLURM_CONF", site.path("slurm/slurm.conf"));
    // Another program may take a port between the choosing and the binding.
    launch(site, family).or_else(|_| {
        family.end_all();
        launch(site, family)
    })?;
    let mut service = site.command("warren");
    service.arg("serve");
    family.start_service(service, &site.path("slurm/warren.log"))?;
    let has_begun = || fs::metadata(site.path("slurm/warren.log")).is_ok_and(|log| log.len() > 0);
    family.wait_until(Some(START_UP), has_begun)
}

fn launch(site: &Site, family: &mut Family) -> anyhow::Result<()> {
    configure(site)?;
    let path = |name: &str| site.path(&format!("slurm/{name}"));
    let mut munged = site.command(daemon("munged")?);
    munged.args(["--foreground", "--force"]);
    for (option, file) in
        [("socket", "socket"), ("key-file", "key"), ("pid-file", "pid"), ("seed-file", "seed")]
    {
        munged.arg(format!("--{option}")).arg(path(&format!("munge.{file}")));
    }
    let _ = fs::remove_file(path("munge.socket"));
    family.start_daemon(&mut munged, &path("munged.log"))?;
    family.wait_until(Some(START_UP), || path("munge.socket").exists())?;

    // A node that misses the controller's first ping stays unresponsive for minutes.
    for node in &site.nodes {
        let mut slurmd = site.command(daemon("slurmd")?);
        family.start_daemon(slurmd.args(["-D", "-N", node]), &path(&format!("{node}.log")))?;
    }
    let is_listening = |node: &NodeName| {
        fs::read_to_string(path(&format!("{node}.log"))).is_ok_and(|log| log.contains("slurmd started on"))
    };
    family.wait_until(Some(START_UP), || site.nodes.iter().all(is_listening))?;
    family.start_daemon(site.command(daemon("slurmctld")?).arg("-D"), &path("slurmctld.log"))?;
    let idle = || site.output("sinfo", &["--noheader", "--Node", "--format=%T"]).unwrap_or_default();
    family.wait_until(Some(START_UP), || {
        idle().lines().filter(|state| *state == "idle").count() == site.nodes.len()
    })
}

/// A run of free ports, below the range from which the kernel gives them out.
fn free_ports(count: u16) -> anyhow::Result<u16> {
    let candidates = (0..100).map(|attempt| 10_000 + (RandomState::new().hash_one(attempt) % 18_000) as u16);
    let is_free = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
    candidates.into_iter().find(|first| (*first..first + count).all(is_free)).context("found no free ports")
}

fn configure(site: &Site) -> anyhow::Result<()> {
    let write = |name: &str, contents: &[u8], mode| {
        let path = site.write(&format!("slurm/{name}"), contents)?;
        fs::set_permissions(path, Permissions::from_mode(mode))
    };
    let mut key = [0; 128];
    rustix::rand::getrandom(&mut key, rustix::rand::GetRandomFlags::empty())?;
    write("munge.key", &[], 0o600)?;
    write("munge.key", &key, 0o600)?;
    write("burst_buffer.conf", include_bytes!("../../etc/slurm/burst_buffer.conf"), 0o644)?;
    write("burst_buffer.lua", include_bytes!("../../lua/burst_buffer.lua"), 0o644)?;
    write("job_submit.lua", include_bytes!("../../lua/job_submit.lua"), 0o644)?;
    let task_prolog = include_str!("../../etc/slurm/task-prolog").replace(
        "PATH=/usr/bin",
        &format!(
            "export WARREN_CONFIG='{}'\nPATH='{}':/usr/bin",
            site.path("warren.toml").display(),
            site.path("bin").display()
        ),
    );
    write("task-prolog", task_prolog.as_bytes(), 0o755)?;
    write("slurm.conf", slurm_conf(site)?.as_bytes(), 0o644)?;
    // Slurm 24.11 waits a minute for a missing slurm.conf, even to print its version.
    if site.output("sinfo", &["--version"]).is_ok_and(|version| !version.contains(" 22.")) {
        write("cgroup.conf", b"CgroupPlugin=disabled\n", 0o644)?;
    }
    let _ = fs::remove_dir_all(site.path("slurm/state"));
    Ok(fs::create_dir(site.path("slurm/state"))?)
}

/// Slurm can listen on every address or on the host name's, and on no other. MUNGE guards it either way.
fn host_name_is_loopback() -> bool {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let first_address =
        (name, 0).to_socket_addrs().ok().and_then(|mut addresses| addresses.find(SocketAddr::is_ipv4));
    first_address.is_some_and(|address| address.ip() == Ipv4Addr::LOCALHOST)
}

fn slurm_conf(site: &Site) -> anyhow::Result<String> {
    let user =
        User::from_uid(Uid::current())?.context("Slurm needs this user to be in the password database")?.name;
    let (home, port) = (site.path("slurm").display().to_string(), free_ports(site.nodes.len() as u16 + 1)?);
    // A kept directory has the records of earlier runs' jobs.
    let first_job =
        Store::open(&site.state_dir).and_then(|store| store.last_job(10_000_000)).unwrap_or(0) + 1;
    let bind =
        if host_name_is_loopback() { "CommunicationParameters=NoCtldInAddrAny,NoInAddrAny\n" } else { "" };
    let mut conf = format!(
        "ClusterName=warren
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={port}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmctldPidFile={home}/slurmctld.pid
SlurmdSpoolDir={home}/spool.%n
SlurmdPidFile={home}/%n.pid
FirstJobId={first_job}
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1
BurstBufferType=burst_buffer/lua
JobSubmitPlugins=lua
{bind}TaskProlog={home}/task-prolog
"
    );
    for (node, port) in site.nodes.iter().zip(port + 1..) {
        writeln!(conf, "NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} CPUs={CORES}")?;
    }
    Ok(conf + "PartitionName=batch Nodes=ALL Default=YES\n")
}

/// Slurm refuses root's burst-buffer jobs.
pub(super) fn drop_privileges(command: &mut Command) {
    if Uid::effective().is_root() {
        command.uid(UNPRIVILEGED).gid(UNPRIVILEGED);
    }
}

/// What root needs to know about its shell, once that has been given to another user.
pub(super) fn demotion(site: &Site) -> Option<String> {
    Uid::effective().is_root().then(|| {
        format!(
            "Slurm refuses root's #DW jobs, so you are `nobody` here; `cd $(mktemp -d)` gives you room to write. \
             To administer it, run `SLURM_CONF={} {} ...` as root",
            site.path("slurm/slurm.conf").display(),
            site.path("bin/warren").display()
        )
    })
}

pub(super) fn cancel_all(site: &Site) -> std::io::Result<()> {
    let jobs = site.output("squeue", &["--noheader", "--format=%F"]).unwrap_or_default();
    site.command("scancel").args(jobs.lines()).output().map(drop)
}
