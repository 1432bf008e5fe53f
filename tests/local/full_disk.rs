//! A `state_dir` that fills. The images are sparse, so a job's writes succeed and are lost afterwards.

use std::fs;
use std::path::Path;

use rustix::mount::{MountFlags, mount};
use warren::internals::lifecycle::*;
use warren::internals::model::VolumeState;

use crate::site::*;

const USE: &str = "persistentdw name=db";

/// Its images have room for one new XFS and 16 MiB or so. Dropping a site unmounts all that is below it.
fn small_site() -> Site {
    let site = Site::new();
    fs::create_dir_all(site.private("images")).unwrap();
    mount("small", site.private("images"), "tmpfs", MountFlags::empty(), c"size=84m").unwrap();
    site
}

/// The writer is told of no error.
fn overfill(file: &Path) {
    sh(r#"head -c 100M /dev/zero >"$1""#, file).unwrap();
}

#[track_caller]
fn assert_lost_data(host: &Host, job: &str) {
    host.ask_for(job, State::PostRun);
    let message = host.failure(job).message;
    assert!(message.contains("was lost") && message.contains("the state is full"), "{message}");
}

#[test]
fn lost_writes_fail_every_job_on_the_volume_and_mark_it_for_later_ones() {
    needs_root!();
    let site = small_site();
    let host = site.host();
    host.run("create_persistent type=lustre capacity=1GiB name=db", &[0]);
    host.start("writer", USE, &[0]);
    host.start("bystander", USE, &[1]);
    overfill(&host.path("writer", "DW_PERSISTENT_db", "n0").join("big"));
    for job in ["bystander", "writer"] {
        assert_lost_data(&host, job);
        host.cancel(job);
    }
    host.run(USE, &[0]);
    assert_eq!(host.machine().volumes["db"].state, VolumeState::Damaged);
    host.run("destroy_persistent name=db", &[0]);
    assert!(host.machine().volumes.is_empty());
}

#[test]
fn what_is_left_after_lost_writes_is_copied_out_only_on_a_retry() {
    needs_root!();
    let site = small_site();
    let host = site.host();
    host.start(
        "job",
        "jobdw type=xfs capacity=1GiB name=aa; copy_out source=$DW_JOB_aa/small destination=~/",
        &[0],
    );
    let root = host.path("job", "DW_JOB_aa", "n0");
    sh(r#"echo kept >"$1/small"; sync "$1/small""#, &root).unwrap();
    overfill(&root.join("big"));
    assert_lost_data(&host, "job");
    host.act("job", Action::Retry).unwrap();
    host.finish("job");
    assert_eq!(sh(r#"cat "$1"/*/small"#, &site.home()).unwrap(), "kept");
}

#[test]
fn lost_writes_to_a_raw_device_fail_the_job() {
    needs_root!();
    let site = small_site();
    let host = site.host();
    host.start("job", "jobdw type=raw capacity=1GiB name=aa", &[0]);
    overfill(&host.path("job", "DW_JOB_aa", "n0"));
    assert_lost_data(&host, "job");
    host.cancel("job");
}

#[test]
fn a_job_that_never_reaches_post_run_still_marks_the_volume() {
    needs_root!();
    let site = small_site();
    let host = site.host();
    host.run("create_persistent type=xfs capacity=1GiB name=db", &[0]);
    host.start("job", USE, &[0]);
    overfill(&host.path("job", "DW_PERSISTENT_db", "n0").join("big"));
    host.cancel("job");
    assert_eq!(host.machine().volumes["db"].state, VolumeState::Damaged);
}
