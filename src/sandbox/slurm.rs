//! The sandbox's Slurm cluster: private munged and slurmctld, and one slurmd for each node.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Context;
use nix::unistd::{Uid, User};

use super::processes::{Processes, START_UP};
use super::site::Site;
use super::views;
use crate::engine::Store;
use crate::model::NodeName;

/// `nobody`, and its group.
const UNPRIVILEGED: u32 = 65534;

/// Daemons are in an sbin directory, which an ordinary user's PATH lacks.
pub(super) fn daemon(name: &str) -> anyhow::Result<PathBuf> {
    let path = format!("{}:/usr/local/sbin:/usr/sbin", std::env::var("PATH").unwrap_or_default());
    which::which_in(name, Some(path), ".").with_context(|| {
        format!("{name} is not installed; on Debian: apt-get install slurmctld slurmd slurm-client munge")
    })
}

pub(super) fn start(site: &mut Site, processes: &mut Processes) -> anyhow::Result<()> {
    site.set("SLURM_CONF", site.path("slurm/slurm.conf"));
    // Another program may take a port between the choosing and the binding.
    launch(site, processes).or_else(|_| {
        processes.end_all();
        launch(site, processes)
    })?;
    let mut service = site.command("warren");
    service.arg("serve");
    processes.start_service(service, &site.path("slurm/warren.log"))?;
    let has_begun = || fs::metadata(site.path("slurm/warren.log")).is_ok_and(|log| log.len() > 0);
    processes.wait_until(Some(START_UP), has_begun)
}

fn launch(site: &Site, processes: &mut Processes) -> anyhow::Result<()> {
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
    processes.start_daemon(&mut munged, &path("munged.log"))?;
    processes.wait_until(Some(START_UP), || path("munge.socket").exists())?;

    // A node that misses the controller's first ping stays unresponsive for minutes.
    for node in &site.nodes {
        let mut slurmd = views::on_node(site, node);
        processes.start_daemon(
            slurmd.arg(daemon("slurmd")?).args(["-D", "-N", node]),
            &path(&format!("{node}.log")),
        )?;
    }
    let is_listening = |node: &NodeName| {
        fs::read_to_string(path(&format!("{node}.log"))).is_ok_and(|log| log.contains("slurmd started on"))
    };
    processes.wait_until(Some(START_UP), || site.nodes.iter().all(is_listening))?;
    processes.start_daemon(site.command(daemon("slurmctld")?).arg("-D"), &path("slurmctld.log"))?;
    processes.wait_until(Some(START_UP), || is_up(site))
}

pub(super) fn is_up(site: &Site) -> bool {
    let states = site.output("sinfo", &["--noheader", "--Node", "--format=%T"]).unwrap_or_default();
    states.lines().filter(|state| *state == "idle").count() == site.nodes.len()
}

/// A run of free ports, below the range from which the kernel gives them out.
fn free_ports(count: u16) -> anyhow::Result<u16> {
    let candidates = (0..100).map(|attempt| 10_000 + (RandomState::new().hash_one(attempt) % 18_000) as u16);
    let is_free = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
    candidates.into_iter().find(|first| (*first..first + count).all(is_free)).context("found no free ports")
}

pub(super) fn write_munge_key(path: &Path) -> std::io::Result<()> {
    let mut key = [0; 128];
    rustix::rand::getrandom(&mut key, rustix::rand::GetRandomFlags::empty())?;
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?.write_all(&key)
}

fn configure(site: &Site) -> anyhow::Result<()> {
    site.write("slurm/burst_buffer.conf", include_str!("../../etc/slurm/burst_buffer.conf"))?;
    site.write("slurm/burst_buffer.lua", include_str!("../../lua/burst_buffer.lua"))?;
    site.write("slurm/job_submit.lua", include_str!("../../lua/job_submit.lua"))?;
    site.write("slurm/plugstack.conf", format!("optional {}\n", site.library.display()))?;
    write_munge_key(&site.path("slurm/munge.key"))?;
    write_conf(site, &one_host_conf(site)?)?;
    let _ = fs::remove_dir_all(site.path("slurm/state"));
    Ok(fs::create_dir(site.path("slurm/state"))?)
}

/// `particular` is the part of slurm.conf that says where the daemons and their files are.
pub(super) fn write_conf(site: &Site, particular: &str) -> anyhow::Result<()> {
    // A kept directory has the records of earlier runs' jobs.
    let first_job =
        Store::open(&site.config.state_dir).and_then(|store| store.last_job(10_000_000)).unwrap_or(0) + 1;
    let conf = format!(
        "ClusterName=warren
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
{particular}PartitionName=batch Nodes=ALL Default=YES
"
    );
    let path = site.write("slurm/slurm.conf", conf)?;
    // Slurm 24.11 waits a minute for a missing slurm.conf, even to print its version.
    let version = site.command("sinfo").arg("--version").env("SLURM_CONF", path).output();
    // 22.05 cannot do without a plugin, but leaves cgroups alone with this one.
    let is_old = String::from_utf8_lossy(&version.context("cannot run sinfo")?.stdout).contains(" 22.");
    site.write(
        "slurm/cgroup.conf",
        format!("CgroupPlugin={}\n", if is_old { "cgroup/v1" } else { "disabled" }),
    )?;
    Ok(())
}

/// Slurm can listen on every address or on the host name's, and on no other. MUNGE guards it either way.
fn host_name_is_loopback() -> bool {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let first_address =
        (name, 0).to_socket_addrs().ok().and_then(|mut addresses| addresses.find(SocketAddr::is_ipv4));
    first_address.is_some_and(|address| address.ip() == Ipv4Addr::LOCALHOST)
}

fn one_host_conf(site: &Site) -> anyhow::Result<String> {
    let user =
        User::from_uid(Uid::current())?.context("Slurm needs this user to be in the password database")?.name;
    let (home, port) = (site.path("slurm").display().to_string(), free_ports(site.nodes.len() as u16 + 1)?);
    let bind =
        if host_name_is_loopback() { "CommunicationParameters=NoCtldInAddrAny,NoInAddrAny\n" } else { "" };
    let mut conf = format!(
        "SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={port}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmctldPidFile={home}/slurmctld.pid
SlurmdSpoolDir={home}/spool.%n
SlurmdPidFile={home}/%n.pid
{bind}"
    );
    for (node, port) in site.nodes.iter().zip(port + 1..) {
        writeln!(
            conf,
            "NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} CPUs={}",
            site.cores
        )?;
    }
    Ok(conf)
}

/// Slurm refuses root's burst-buffer jobs.
pub(super) fn drop_privileges(command: &mut Command) {
    if Uid::effective().is_root() {
        command.uid(UNPRIVILEGED).gid(UNPRIVILEGED);
    }
}

/// What root needs to know about its shell, once that has been given to another user.
pub(super) fn unprivileged_notice(site: &Site) -> Option<String> {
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
