//! What holds with any driver.

use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use tonic::Code;

use warren::internals::csi::{Error, Handle, Pool};
use warren::internals::model::{Owner, is_within};

use crate::agents::eventually;
use crate::driver::OWNER;
use crate::site::{Site, mount_options, sh};

on!(Site::start, [ours, host_path, cephfs]:
    a_new_volume_is_its_owners_alone_and_keeps_its_data,
    every_operation_can_be_repeated,
    ten_jobs_at_once_stage_a_volume_once,
    the_last_user_leaves_as_a_new_one_arrives,
    different_volumes_overlap,
    a_mount_that_timed_out_at_any_call_is_repeated_or_undone,
    an_unmount_that_timed_out_at_any_call_is_repeated_or_overtaken,
    a_create_that_timed_out_is_discarded,
    a_call_outlives_its_killed_caller_and_keeps_the_volume_to_itself,
    mounts_outlast_the_driver,
    what_a_reboot_left_is_mounted_again_or_undone,
    a_busy_mount_is_kept_unless_it_is_unmounted_lazily,
);
on!(Site::start, [cephfs]: a_volume_whose_fuse_process_has_died_is_staged_again);

fn a_new_volume_is_its_owners_alone_and_keeps_its_data(site: Site) {
    let (volume, other) = (site.create("v"), Owner { uid: 65533, gid: OWNER.gid });
    assert!(is_within(&site.pool.probe().unwrap().topology, &volume.topology));
    let target = site.mount(&volume, 1);
    let root = target.metadata().unwrap();
    assert_eq!((root.uid(), root.gid(), root.mode() & 0o7777), (OWNER.uid, OWNER.gid, 0o700));
    assert!(mount_options(&target).unwrap().contains("nosuid,nodev"));
    sh(OWNER, "echo kept > $1/file", &target).unwrap();
    assert!(sh(other, "cat $1/file", &target).unwrap_err().contains("Permission denied"));
    sh(OWNER, "chmod 750 $1", &target).unwrap();
    site.unmount(&volume, 1);

    assert_eq!(sh(other, "cat $1/file", &site.mount(&volume, 2)).unwrap(), "kept");
    site.unmount(&volume, 2);
    site.finish(&[&volume]);
}

fn every_operation_can_be_repeated(site: Site) {
    let volume = site.create("v");
    assert_eq!(site.create("v"), volume);
    let target = site.mount(&volume, 1);
    site.mount(&volume, 1);
    site.unmount(&volume, "never-mounted");
    assert!(mount_options(&target).is_some());
    site.unmount(&volume, 1);
    site.unmount(&volume, 1);
    site.finish(&[&volume]);
    site.pool.delete(&volume).unwrap();
}

fn assert_calls_took_turns(site: &Site) {
    assert!(site.relay().calls().iter().all(|call| !call.overlapped && call.code == Some(Code::Ok)));
}

fn ten_jobs_at_once_stage_a_volume_once(site: Site) {
    let (site, volume) = (&site, &site.create("v"));
    let ten_at_once = |job: &(dyn Fn(u32) + Sync)| {
        thread::scope(|scope| (0..10).for_each(|number| drop(scope.spawn(move || job(number)))));
    };
    ten_at_once(&|job| drop(sh(OWNER, &format!("touch $1/{job}"), &site.mount(volume, job)).unwrap()));
    ten_at_once(&|job| assert_eq!(fs::read_dir(site.target(job)).unwrap().count(), 10));
    ten_at_once(&|job| site.unmount(volume, job));
    let counts = ["Stage", "Publish", "Unpublish", "Unstage"]
        .map(|call| site.relay().count(&format!("Node{call}Volume")));
    assert_eq!(counts, [1, 10, 10, 1]);
    site.finish(&[volume]);
    assert_calls_took_turns(site);
}

/// The calls of a first mount, or of a last unmount, on this driver.
fn calls_of(site: &Site, calls: [&'static str; 3]) -> Vec<&'static str> {
    let attaches = site.pool.probe().unwrap().attaches;
    calls.into_iter().filter(|call| attaches || call.starts_with("Node")).collect()
}

const MOUNTING: [&str; 3] = ["ControllerPublishVolume", "NodeStageVolume", "NodePublishVolume"];
const UNMOUNTING: [&str; 3] = ["NodeUnpublishVolume", "NodeUnstageVolume", "ControllerUnpublishVolume"];

fn assert_must_wait(site: &Site, volume: &Handle) {
    let impatient = Pool { timeout: Duration::from_millis(30), ..site.pool.clone() };
    assert_eq!(impatient.mount(volume, &site.target("impatient"), OWNER), Err(Error::Busy));
}

fn the_last_user_leaves_as_a_new_one_arrives(site: Site) {
    let volume = site.create("v");
    sh(OWNER, "echo kept > $1/file", &site.mount(&volume, 0)).unwrap();
    let calls = calls_of(&site, UNMOUNTING);
    for (job, call) in calls.iter().enumerate() {
        thread::scope(|scope| {
            let _held = site.relay().hold(call);
            scope.spawn(|| site.unmount(&volume, job));
            eventually(call, || site.relay().is_holding(call));
            scope.spawn(|| site.mount(&volume, job + 1));
            assert_must_wait(&site, &volume);
        });
        assert_eq!(sh(OWNER, "cat $1/file", &site.target(job + 1)).unwrap(), "kept");
    }
    site.unmount(&volume, calls.len());
    site.finish(&[&volume]);
    assert_calls_took_turns(&site);
}

fn different_volumes_overlap(site: Site) {
    let (slow, quick) = (site.create("slow"), site.create("quick"));
    thread::scope(|scope| {
        let _held = site.relay().hold("NodeStageVolume");
        scope.spawn(|| site.mount(&slow, 1));
        eventually("the first staging", || site.relay().is_holding("NodeStageVolume"));
        site.mount(&quick, 2);
        site.unmount(&quick, 2);
    });
    site.unmount(&slow, 1);
    site.finish(&[&slow, &quick]);
}

/// Has the driver carry out `call` and its answer come too late.
fn time_out<T>(site: &Site, call: &str, operation: impl Fn(&Pool) -> Result<T, Error>) {
    let held = site.relay().hold(call);
    let mut hasty = Pool { timeout: Duration::from_millis(400), ..site.pool.clone() };
    // On a busy machine an earlier call may time out first.
    while !matches!(operation(&hasty).err().unwrap(), Error::Unanswered { call: late, .. } if late == call) {
        hasty.timeout *= 2;
    }
    eventually(call, || site.relay().is_holding(call));
    drop(held);
    eventually("every call end", || site.relay().calls().iter().all(|call| !call.in_flight));
}

fn a_mount_that_timed_out_at_any_call_is_repeated_or_undone(site: Site) {
    let volume = site.create("v");
    for (call, repeat) in calls_of(&site, MOUNTING).into_iter().flat_map(|call| [(call, true), (call, false)])
    {
        time_out(&site, call, |pool| pool.mount(&volume, &site.target(1), OWNER));
        if repeat {
            sh(OWNER, "touch $1/file", &site.mount(&volume, 1)).unwrap();
        }
        site.unmount(&volume, 1);
        assert!(!site.is_holding_anything());
    }
    site.finish(&[&volume]);
}

fn an_unmount_that_timed_out_at_any_call_is_repeated_or_overtaken(site: Site) {
    let volume = site.create("v");
    for call in calls_of(&site, UNMOUNTING) {
        let target = site.mount(&volume, 1);
        time_out(&site, call, |pool| pool.unmount(&volume.name, &target, false));
        let newcomer = site.mount(&volume, 2);
        site.unmount(&volume, 1);
        sh(OWNER, "touch $1/file", &newcomer).unwrap();
        time_out(&site, call, |pool| pool.unmount(&volume.name, &newcomer, false));
        site.unmount(&volume, 2);
    }
    site.finish(&[&volume]);
}

fn a_create_that_timed_out_is_discarded(site: Site) {
    let wanted = site.wanted("v");
    time_out(&site, "CreateVolume", |pool| pool.create(&wanted));
    assert_eq!(site.storage.volumes(), 1);
    site.pool.discard(&wanted).unwrap();
    site.finish(&[]);
}

/// Not a test: the caller that the next scenario kills.
#[test]
#[ignore]
fn mount_as_standard_input_says() {
    let mut input = String::new();
    std::io::stdin().read_to_string(&mut input).unwrap();
    let Ok((settings, directory, volume, target)) = serde_json::from_str(&input) else { return };
    let pool = Pool::new(settings, directory);
    let (pool, target): (_, String) = (Pool { program: env!("CARGO_BIN_EXE_warren").into(), ..pool }, target);
    pool.mount(&volume, target.as_ref(), OWNER).unwrap();
}

fn a_call_outlives_its_killed_caller_and_keeps_the_volume_to_itself(site: Site) {
    let (volume, Pool { settings, directory, .. }) = (site.create("v"), &site.pool);
    let held = site.relay().hold("NodeStageVolume");
    let mut caller = Command::new(std::env::current_exe().unwrap());
    caller.args(["--ignored", "mount_as_standard_input_says"]).stdin(Stdio::piped()).stdout(Stdio::null());
    let mut caller = caller.spawn().unwrap();
    let input = (settings, directory, &volume, site.target(1));
    caller.stdin.take().unwrap().write_all(&serde_json::to_vec(&input).unwrap()).unwrap();
    eventually("the staging", || site.relay().is_holding("NodeStageVolume"));
    caller.kill().unwrap();
    caller.wait().unwrap();

    assert_must_wait(&site, &volume);
    drop(held);
    site.unmount(&volume, 1);
    assert_eq!(site.relay().count("NodePublishVolume"), 1);
    site.finish(&[&volume]);
    assert_calls_took_turns(&site);
}

fn mounts_outlast_the_driver(mut site: Site) {
    let volume = site.create("v");
    let first = site.mount(&volume, 1);
    site.plugin.kill();
    sh(OWNER, "echo kept > $1/file", &first).unwrap();
    let (pool, second) = (site.pool.clone(), site.target(2));
    thread::scope(|scope| {
        scope.spawn(|| eventually("the second mount", || pool.mount(&volume, &second, OWNER).is_ok()));
        eventually("a first attempt", || site.relay().count("NodePublishVolume") > 1);
        site.plugin.start();
    });
    assert_eq!(sh(OWNER, "cat $1/file", &second).unwrap(), "kept");
    assert_eq!(site.relay().count("NodeStageVolume"), 1);
    (1..=2).for_each(|job| site.unmount(&volume, job));
    site.finish(&[&volume]);
}

fn what_a_reboot_left_is_mounted_again_or_undone(mut site: Site) {
    let volume = site.create("v");
    sh(OWNER, "echo kept > $1/file; sync $1/file", &site.mount(&volume, 1)).unwrap();
    site.plugin.kill();
    site.drop_mounts();
    site.plugin.start();

    assert_eq!(sh(OWNER, "cat $1/file", &site.mount(&volume, 2)).unwrap(), "kept");
    site.drop_mounts();
    (1..=2).for_each(|job| site.unmount(&volume, job));
    site.finish(&[&volume]);
}

fn a_busy_mount_is_kept_unless_it_is_unmounted_lazily(site: Site) {
    let volume = site.create("v");
    let target = site.mount(&volume, 1);
    let mut user = Command::new("cat").current_dir(&target).stdin(Stdio::piped()).spawn().unwrap();
    assert!(site.pool.unmount(&volume.name, &target, false).unwrap_err().is_transient());
    assert!(mount_options(&target).is_some());
    site.pool.unmount(&volume.name, &target, true).unwrap();
    user.wait().unwrap();
    site.finish(&[&volume]);
}

/// It takes a minute, which is how long Ceph waits for the dead client.
fn a_volume_whose_fuse_process_has_died_is_staged_again(site: Site) {
    let volume = site.create("v");
    let first = site.mount(&volume, 1);
    sh(OWNER, "echo kept > $1/file; sync $1/file", &first).unwrap();
    let staging = site.path(&format!("pool/{}/staging", volume.name));
    let serves = |process: &fs::DirEntry| {
        fs::read_to_string(process.path().join("cmdline"))
            .is_ok_and(|words| words.contains(staging.to_str().unwrap()))
    };
    let fuse = fs::read_dir("/proc").unwrap().flatten().find(serves).unwrap().file_name();
    kill_process(Pid::from_raw(fuse.to_str().unwrap().parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    eventually("the mount is dead", || first.metadata().is_err());

    assert_eq!(sh(OWNER, "cat $1/file", &site.mount(&volume, 2)).unwrap(), "kept");
    (1..=2).for_each(|job| site.unmount(&volume, job));
    site.finish(&[&volume]);
}
