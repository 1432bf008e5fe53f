//! Dead workers, busy mounts, stale devices and restarts.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::SigSet;
use rustix::process::{Signal, getsid, kill_process};
use warren::internals::backend::{Backend, Order, local};
use warren::internals::lifecycle::*;

use crate::site::*;

const CREATE: &str = "create_persistent type=xfs capacity=1GiB name=db";
const USE: &str = "persistentdw name=db";
const JOB: &str = "jobdw type=xfs capacity=1GiB name=aa";

fn run(program: &str, arguments: &[&Path]) {
    assert!(Command::new(program).args(arguments).status().unwrap().success(), "{program}");
}

/// Leaves a word in the first slice of a new volume.
fn fill(host: &Host) {
    host.run(CREATE, &[0]);
    host.start("writer", USE, &[0]);
    sh(r#"echo kept > "$1/word""#, &host.path("writer", "DW_PERSISTENT_db", "n0")).unwrap();
}

#[track_caller]
fn assert_filled(host: &Host) {
    host.start("reader", USE, &[0]);
    assert_eq!(sh(r#"cat "$1/word""#, &host.path("reader", "DW_PERSISTENT_db", "n0")).unwrap(), "kept");
    host.finish("reader");
}

#[test]
fn a_worker_takes_nothing_from_its_host_and_outlives_it() {
    let site = Site::new();
    let host = site.host();
    host.run(CREATE, &[0]);
    let operation = site.occupy(&host, "db");
    let _inheritable = rustix::io::dup(fs::File::open(site.home()).unwrap()).unwrap();
    SigSet::all().thread_block().unwrap();
    host.begin("job", USE, &[0], State::PreRun);
    drop(host);

    let worker = site.worker("job", None);
    let status = fs::read_to_string(process_file(worker, "status")).unwrap();
    assert!(!status.contains(&format!("PPid:\t{}\n", std::process::id())), "{status}");
    assert_eq!(getsid(Some(worker)), Ok(worker));
    let open =
        fs::read_dir(process_file(worker, "fd")).unwrap().flat_map(|fd| fs::read_link(fd.unwrap().path()));
    let orphans: Vec<_> =
        open.filter(|path| !path.starts_with(&site.config.state_dir) && !path.starts_with("/dev")).collect();
    assert!(orphans.is_empty(), "{orphans:?}");
    kill_process(worker, Signal::TERM).unwrap();
    eventually("the worker's end", || has_ended(worker));
    drop(operation);
    assert_eq!(site.host().settled("job"), Status::Ready);
}

#[test]
fn a_worker_that_keeps_dying_fails_its_state_and_can_be_retried() {
    let site = Site::new();
    let host = site.host();
    host.run(CREATE, &[0]);
    let operation = site.occupy(&host, "db");
    host.begin("job", USE, &[0], State::PreRun);
    let mut worker = None;
    for _ in 0..8 {
        let next = site.worker("job", worker);
        kill_process(next, Signal::KILL).unwrap();
        eventually("the worker's end", || has_ended(next));
        site.host().machine();
        worker = Some(next);
    }
    assert!(host.failure("job").message.contains("died 8 times"));
    drop(operation);
    host.act("job", Action::Retry).unwrap();
    assert_eq!(host.settled("job"), Status::Ready);
}

#[test]
fn a_missing_command_is_named() {
    let site = Site::new();
    let host = site.host_with(site.config.clone(), "no-such-warren".into());
    host.begin("job", JOB, &[0], State::Setup);
    // The first try says nothing if the lease is still held, as it is while another thread forks.
    let trouble = host.until(|| match host.workflow("job")?.status {
        Status::Troubled(trouble) => Some(trouble),
        _ => None,
    });
    assert!(trouble.message.contains("cannot start no-such-warren"), "{trouble:?}");
}

#[test]
fn a_job_survives_its_workers_being_killed_at_any_moment() {
    let site = Site::new();
    sh(r#"echo data > "$1/in""#, &site.home()).unwrap();
    let directives = format!(
        "{JOB}; jobdw type=raw capacity=1MiB name=bb;
        copy_in source=~/in destination=$DW_JOB_aa; copy_out source=$DW_JOB_aa/in destination=~/out/"
    );
    let mut random = fastrand::Rng::with_seed(1);
    let host = site.host();
    for _ in 0..3 {
        for state in &State::ALL[1..] {
            match state {
                State::Setup => host.begin("job", &directives, &[0, 4], *state),
                _ => host.ask_for("job", *state),
            }
            let worker = site.worker("job", None);
            let handle = rustix::process::pidfd_open(worker, rustix::process::PidfdFlags::empty());
            std::thread::sleep(Duration::from_micros(random.u64(..20_000)));
            handle.and_then(|handle| rustix::process::pidfd_send_signal(handle, Signal::KILL)).ok();
            eventually("the worker's end", || has_ended(worker));
            assert_eq!(site.host().settled("job"), Status::Ready);
        }
        host.delete("job");
        site.assert_holds_only(0);
        assert_eq!(sh(r#"cat "$1"/out/*/in; rm -r "$1/out""#, &site.home()).unwrap(), "data\ndata");
    }
}

#[test]
fn cancelling_at_any_moment_leaves_nothing() {
    let site = Site::new();
    let host = site.host();
    let mut random = fastrand::Rng::with_seed(2);
    let directives =
        format!("{JOB}; jobdw type=raw capacity=1MiB name=bb; copy_in source=~ destination=$DW_JOB_aa");
    for state in &State::ALL[1..] {
        for end in [Host::cancel, Host::delete] {
            host.begin("job", &directives, &[0, 4], *state);
            std::thread::sleep(Duration::from_micros(random.u64(..20_000)));
            end(&host, "job");
            site.assert_holds_only(0);
        }
    }
}

#[test]
fn a_busy_node_is_named_and_waited_for_while_the_others_are_freed() {
    needs_root!();
    let site = Site::new();
    let host = site.host();
    host.start("job", JOB, &[0, 1]);
    let user = MountUser::at(&host.path("job", "DW_JOB_aa", "n1"));
    for state in [State::PostRun, State::Teardown] {
        host.act("job", Action::Advance(state)).unwrap();
        let names_it = |status: &Status| matches!(status, Status::Working(reason) if reason.starts_with("n1 to unmount"));
        host.until(|| Some(host.workflow("job")?.status).filter(names_it));
        let blockers = host.blockers("job");
        assert_eq!((blockers.nodes, blockers.rabbits.len()), (["n1".into()].into(), 0));
    }
    assert_eq!(host.machine().allocations.len(), 1);
    drop(user);
    host.finish("job");
    site.assert_holds_only(0);
}

#[test]
fn an_absent_node_is_not_waited_for_and_its_volume_stays_whole() {
    needs_root!();
    let site = Site::new();
    let host = site.host();
    fill(&host);
    let user = MountUser::at(&host.path("writer", "DW_PERSISTENT_db", "n0"));
    host.ask_for("writer", State::PostRun);
    host.backend.apply(&Order::MarkAbsent([("n0".into(), true)].into())).unwrap();
    host.finish("writer");
    assert_filled(&host);
    drop(user);
    eventually("the device's end", || (site.loop_devices() == 0).then_some(()));
    site.assert_holds_only(1);
}

#[test]
fn a_loop_device_with_a_stale_size_is_refreshed() {
    needs_root!();
    let site = Site::new();
    let host = site.host();
    fill(&host);
    host.finish("writer");
    let image = site.private("images").join(&host.machine().volumes["db"].identity).join("rabbit0-0.img");
    let saved = site.dir.path().join("saved");
    fs::rename(&image, &saved).unwrap();
    fs::write(&image, "").unwrap();
    let device = Command::new("losetup").args(["--find", "--show"]).arg(&image).output().unwrap().stdout;
    run("cp", &[&saved, &image]);
    let size = String::from_utf8(device).unwrap().trim().replace("/dev", "/sys/block") + "/size";
    assert_eq!(fs::read_to_string(size).unwrap(), "0\n");
    assert_filled(&host);
    site.assert_holds_only(1);
}

#[test]
fn after_a_reboot_a_persistent_volume_works_again() {
    needs_root!();
    let site = Site::new();
    let host = site.host();
    fill(&host);
    let staged = site
        .config
        .state_dir
        .join("local/volumes")
        .join(&host.machine().volumes["db"].identity)
        .join("rabbit0-0");
    run("umount", &[&host.path("writer", "DW_PERSISTENT_db", "n0")]);
    run("umount", &["--detach-loop".as_ref(), &staged]);
    drop(host);
    let host = site.host();
    assert_filled(&host);
    host.finish("writer");
    site.assert_holds_only(1);
}

#[test]
fn quiescing_ends_every_job_and_keeps_persistent_volumes() {
    let site = Site::new();
    local::quiesce(&site.config.state_dir).unwrap();
    let host = site.host();
    fill(&host);
    host.start("running", &format!("{JOB}; jobdw type=raw capacity=1MiB name=bb"), &[4, 5]);
    host.propose("queued", "create_persistent type=xfs capacity=1GiB name=later").unwrap();
    let operation = site.occupy(&host, "db");
    host.begin("mounting", USE, &[1], State::PreRun);
    let worker = site.worker("mounting", None);
    drop(host);

    local::quiesce(&site.config.state_dir).unwrap();
    drop(operation);
    assert!(has_ended(worker).is_some());
    site.assert_holds_only(1);
    let host = site.host();
    assert_eq!((host.workflow("running"), host.machine().volumes.len()), (None, 1));
    assert_filled(&host);
}
