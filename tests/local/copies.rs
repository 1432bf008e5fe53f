//! `copy_in` and `copy_out`.

use std::fs;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};
use warren::internals::config::Config;
use warren::internals::lifecycle::*;

use crate::site::*;

#[test]
fn every_slice_gets_the_input_and_the_output_keeps_them_apart() {
    let site = Site::new();
    let host = site.host();
    sh(r#"cd "$1"; mkdir in; echo data > in/file"#, &site.home()).unwrap();
    let directives = "jobdw type=gfs2 capacity=1GiB name=aa; jobdw type=lustre capacity=1GiB name=bb;
        copy_in source=~/in destination=$DW_JOB_aa; copy_in source=~/in/ destination=$DW_JOB_bb;
        copy_out source=$DW_JOB_aa/in/file destination=~/out/result; copy_out source=$DW_JOB_bb destination=~/out/all";
    host.run(directives, &[1, 2, 4]);
    let found = sh(r#"cd "$1/out"; find . -type f -user "$(id -u)" | sort | xargs"#, &site.home()).unwrap();
    assert_eq!(found, "./all/file ./rabbit0-0/result ./rabbit0-1/result ./rabbit1-0/result");
    site.assert_holds_only(0);
}

#[test]
fn a_copy_between_volumes_goes_slice_by_slice() {
    let site = Site::new();
    let host = site.host();
    host.run("create_persistent type=xfs capacity=1GiB name=db", &[0, 1]);
    let directives = "jobdw type=xfs capacity=1GiB name=aa; persistentdw name=db;
        copy_out source=$DW_JOB_aa destination=$DW_PERSISTENT_db";
    host.start("job", directives, &[0, 1]);
    sh(r#"touch "$1/second""#, &host.path("job", "DW_JOB_aa", "n1")).unwrap();
    host.finish("job");
    host.start("reader", "persistentdw name=db", &[0, 1]);
    let listing = |node| sh(r#"ls "$1/""#, &host.path("reader", "DW_PERSISTENT_db", node)).unwrap();
    assert_eq!(["n0", "n1"].map(listing), ["", "second"]);
}

#[test]
fn each_slice_has_a_directory_of_its_own_in_a_lustre_volume() {
    let site = Site::new();
    let host = site.host();
    host.run("create_persistent type=lustre capacity=1GiB name=db", &[0]);
    let volumes = "jobdw type=xfs capacity=1GiB name=aa; persistentdw name=db";
    host.start(
        "out",
        &format!("{volumes}; copy_out source=$DW_JOB_aa/ destination=$DW_PERSISTENT_db/kept"),
        &[0],
    );
    sh(r#"echo 42 >"$1/result""#, &host.path("out", "DW_JOB_aa", "n0")).unwrap();
    host.finish("out");
    host.start(
        "in",
        &format!("{volumes}; copy_in source=$DW_PERSISTENT_db/kept/ destination=$DW_JOB_aa"),
        &[0],
    );
    let files = |variable| sh(r#"cd "$1"; find . -type f"#, &host.path("in", variable, "n0")).unwrap();
    assert_eq!(files("DW_PERSISTENT_db"), "./rabbit0-0/kept/rabbit0-0/result");
    assert_eq!(files("DW_JOB_aa"), "./rabbit0-0/result");
}

#[track_caller]
fn assert_copy_in_fails(site: &Site, host: &Host, source: &str, cause: &str) {
    let directives =
        format!("jobdw type=xfs capacity=1MiB name=aa; copy_in source=~/{source} destination=$DW_JOB_aa");
    host.begin("job", &directives, &[0], State::DataIn);
    let Trouble { directive, message } = host.failure("job");
    assert_eq!(directive, Some(1));
    assert!(
        message.contains(site.home().join(source).to_str().unwrap()) && message.contains(cause),
        "{message}"
    );
    host.cancel("job");
    site.assert_holds_only(0);
}

#[test]
fn a_missing_source_and_a_refused_permission_fail_with_the_path_and_the_cause() {
    let site = Site::new();
    let host = site.host();
    assert_copy_in_fails(&site, &host, "missing", "No such file");
    // Under root, this file is open to the worker's user and group, which the copy must have left.
    fs::write(site.home().join("closed"), "").unwrap();
    let mode = std::os::unix::fs::PermissionsExt::from_mode(if is_root() { 0o660 } else { 0 });
    fs::set_permissions(site.home().join("closed"), mode).unwrap();
    assert_copy_in_fails(&site, &host, "closed", "Permission denied");
}

#[test]
fn a_full_disk_fails_with_the_path_and_the_cause() {
    needs_root!();
    let site = Site::new();
    sh(r#"fallocate -l 240MiB "$1/big""#, &site.home()).unwrap();
    assert_copy_in_fails(&site, &site.host(), "big", "No space left on device");
}

#[test]
fn a_copy_keeps_to_global_roots() {
    let site = Site::new();
    sh(r#"touch "$1/outside""#, &site.home()).unwrap();
    let config = Config { global_roots: Some(vec![site.home().join("root")]), ..site.config.clone() };
    assert_copy_in_fails(&site, &site.host_with(config, warren()), "outside", "global_roots");
}

#[test]
fn a_failed_copy_out_keeps_the_data_within_reach_and_can_be_retried() {
    let site = Site::new();
    let host = site.host();
    sh(r#"mkdir -m 500 "$1/out""#, &site.home()).unwrap();
    let directives = "jobdw type=xfs capacity=1GiB name=aa;
        copy_out source=$DW_JOB_aa destination=~/out; copy_out source=$DW_JOB_aa destination=~/spare";
    host.start("job", directives, &[0]);
    sh(r#"echo 42 > "$1/result""#, &host.path("job", "DW_JOB_aa", "n0")).unwrap();
    host.ask_for("job", State::DataOut);
    assert_eq!(host.failure("job").directive, Some(1));
    let result = |directory: &Path| sh(r#"cat "$1/rabbit0-0/result""#, directory).unwrap();
    assert_eq!(result(&site.home().join("spare")), "42");
    assert_eq!(result(host.blockers("job").data_location.strip_prefix("aa is in ").unwrap().as_ref()), "42");

    sh(r#"chmod 700 "$1/out""#, &site.home()).unwrap();
    host.act("job", Action::Retry).unwrap();
    host.finish("job");
    assert_eq!(result(&site.home().join("out")), "42");
}

/// Starts a copy that would outlast any test, and waits until it reports progress.
fn copy_endlessly(site: &Site, host: &Host) {
    sh(r#"fallocate -l 64MiB "$1/big""#, &site.home()).unwrap();
    let endless = ";copy_in source=~/big destination=$DW_JOB_aa".repeat(999);
    host.begin("job", &format!("jobdw type=xfs capacity=1GiB name=aa{endless}"), &[0], State::DataIn);
    host.until(|| host.workflow("job")?.progress.filter(|progress| progress.bytes > 0));
}

/// The process that copies for a worker.
fn copier(worker: Pid) -> Pid {
    let child_of_worker = |process: fs::DirEntry| {
        let status = fs::read_to_string(process.path().join("status")).ok()?;
        let pid = Pid::from_raw(process.file_name().to_str()?.parse().ok()?)?;
        status.contains(&format!("PPid:\t{}\n", worker.as_raw_nonzero())).then_some(pid)
    };
    eventually("a copier", || fs::read_dir("/proc").unwrap().flatten().find_map(child_of_worker))
}

#[test]
fn teardown_stops_a_running_copy() {
    let site = Site::new();
    let host = site.host();
    copy_endlessly(&site, &host);
    let copier = copier(site.worker("job", None));
    host.cancel("job");
    eventually("the copier's end", || has_ended(copier));
    site.assert_holds_only(0);
}

#[test]
fn a_copy_starts_again_if_it_or_its_worker_is_killed() {
    let site = Site::new();
    let host = site.host();
    copy_endlessly(&site, &host);
    let first = site.worker("job", None);
    kill_process(copier(first), Signal::KILL).unwrap();
    let second = site.worker("job", Some(first));
    let orphan = copier(second);
    assert_eq!(host.workflow("job").unwrap().status, Status::Working(String::new()));
    kill_process(second, Signal::KILL).unwrap();
    eventually("the copier's end", || has_ended(orphan));
    assert_ne!(copier(site.worker("job", Some(second))), orphan);
}
