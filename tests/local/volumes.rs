//! What a job gets.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::process::Command;

use warren::internals::backend::local;
use warren::internals::lifecycle::*;
use warren::internals::model::*;

use crate::site::*;

#[test]
fn each_node_sees_its_own_slice_and_nothing_is_left() {
    let site = Site::new();
    let host = site.host();
    host.start("job", "jobdw type=xfs capacity=1GiB name=my-data", &[5, 0, 1]);
    let at = |node| host.path("job", "DW_JOB_my_data", node);
    for node in ["n0", "n1", "n5"] {
        sh(&format!(r#"touch "$1/{node}""#), &at(node)).unwrap();
    }
    let listings = ["n0", "n1", "n5", local::FIRST_NODE].map(|node| sh(r#"ls "$1/""#, &at(node)).unwrap());
    assert_eq!(listings, ["n0", "n1", "n5", "n5"]);
    host.finish("job");
    site.assert_holds_only(0);
}

#[test]
fn variables_are_nnfs_and_known_before_the_nodes_are() {
    let site = Site::new();
    let texts = [
        "jobdw type=xfs capacity=1GiB name=a-b",
        "jobdw type=xfs capacity=1GiB name=cc",
        "persistentdw name=dd",
    ];
    let directives = texts.map(|text| format!("#DW {text}").parse().unwrap());
    let variables = local::variables(&site.config, &"job".into(), &directives);
    let names = "DW_JOBS DW_JOB_XFS DW_JOB_a_b DW_JOB_cc DW_PERSISTENTS DW_PERSISTENT_dd DW_WORKFLOW_NAME DW_WORKFLOW_NAMESPACE";
    assert_eq!(Vec::from_iter(variables.keys().cloned()).join(" "), names);
    assert_eq!(
        variables["DW_JOBS"],
        format!("a-b:{},cc:{}", variables["DW_JOB_XFS"], variables["DW_JOB_cc"])
    );

    let host = site.host();
    host.run("create_persistent type=lustre capacity=1GiB name=dd", &[0]);
    host.start("job", &texts.join(";"), &[0]);
    assert_eq!(host.workflow("job").unwrap().variables, variables);
    let Ok(Reply::Records(records)) = host.act("job", Action::Collect) else { panic!("no records") };
    assert_eq!(records["rabbit_workflow"]["metadata"]["name"], "job");
    assert_eq!(records["rabbit_workflow"]["status"]["env"]["DW_JOBS"], variables["DW_JOBS"]);
    assert_eq!(host.act("job", Action::Token), Ok(Reply::Token(None)));
}

#[test]
fn the_requested_capacity_is_usable_and_little_more() {
    needs_root!();
    let site = Site::new();
    let host = site.host();
    for mebibytes in [1u64, 196, 600, 10 << 10, 1 << 20] {
        host.start("job", &format!("jobdw type=xfs capacity={mebibytes}MiB name=aa"), &[0]);
        let allocate = |size| {
            sh(&format!(r#"fallocate -l {size}MiB "$1/{size}""#), &host.path("job", "DW_JOB_aa", "n0"))
        };
        allocate(mebibytes.max(196)).unwrap();
        assert!(allocate(32).unwrap_err().contains("No space left on device"), "{mebibytes}MiB");
        host.finish("job");
    }
    site.assert_holds_only(0);
}

#[test]
fn raw_is_a_device_that_its_owner_can_use_and_that_keeps_its_data() {
    let site = Site::new();
    let host = site.host();
    host.run("create_persistent type=raw capacity=8MiB name=disk", &[0]);
    host.start("writer", "persistentdw name=disk", &[1]);
    let device = host.path("writer", "DW_PERSISTENT_disk", "n1");
    assert_eq!(fs::metadata(&device).unwrap().file_type().is_block_device(), is_root());
    sh(r#"printf hello | dd of="$1" conv=notrunc"#, &device).unwrap();
    host.finish("writer");
    site.assert_holds_only(1);
    host.start("reader", "persistentdw name=disk", &[2]);
    let read =
        sh(r#"head -c 5 "$1"; echo; cat "$1" | wc -c"#, &host.path("reader", "DW_PERSISTENT_disk", "n2"));
    assert_eq!(read.unwrap(), "hello\n8388608");
}

#[test]
fn a_raw_device_stays_attached_while_its_job_runs() {
    needs_root!();
    let site = Site::new();
    let host = site.host();
    host.start("job", "jobdw type=raw capacity=8MiB name=disk", &[0]);
    let device = host.path("job", "DW_JOB_disk", "n0");
    assert!(Command::new("losetup").arg("--detach").arg(&device).status().unwrap().success());
    assert_eq!(site.loop_devices(), 1);
    host.finish("job");
    site.assert_holds_only(0);
}

#[test]
fn only_the_owner_can_reach_a_volume() {
    needs_root!();
    let site = Site::new();
    let host = site.host();
    host.start("job", "jobdw type=gfs2 capacity=1GiB name=aa", &[0]);
    let path = host.path("job", "DW_JOB_aa", "n0");
    let same_group = Owner { uid: 65533, ..owner() };
    assert!(!shell_as(same_group, r#"ls "$1/""#, &path).output().unwrap().status.success());
    assert!(sh(r#"touch "$1/../mine""#, &path).unwrap_err().contains("Permission denied"));
    assert!(sh(r#"cat "$1""#, &site.private("state.db")).unwrap_err().contains("Permission denied"));
}

#[test]
fn the_kth_node_on_a_rabbit_gets_slice_k() {
    let site = Site::new();
    let host = site.host();
    host.run("create_persistent type=gfs2 capacity=1GiB name=db", &[0, 1]);
    host.start("writer", "persistentdw name=db", &[1, 2]);
    for node in ["n1", "n2"] {
        sh(&format!(r#"touch "$1/by-{node}""#), &host.path("writer", "DW_PERSISTENT_db", node)).unwrap();
    }
    host.finish("writer");
    host.start("reader", "persistentdw name=db", &[3, 2]);
    let listing = |node| sh(r#"ls "$1/""#, &host.path("reader", "DW_PERSISTENT_db", node)).unwrap();
    assert_eq!(["n2", "n3"].map(listing), ["by-n1", "by-n2"]);
}

#[test]
fn jobs_that_arrive_together_share_one_staging_and_the_last_one_out_ends_it() {
    let site = Site::new();
    let host = site.host();
    host.run("create_persistent type=lustre capacity=1GiB name=shared", &[0]);
    let jobs: Vec<_> = (0..10).map(|number| format!("job{number}")).collect();
    let all_at_once = |jobs: &[String], each: &(dyn Fn(Host, &str) + Sync)| {
        std::thread::scope(|scope| jobs.iter().for_each(|job| drop(scope.spawn(|| each(site.host(), job)))));
    };
    all_at_once(&jobs, &|host, job| {
        host.start(job, "persistentdw name=shared", &[7]);
        sh(&format!(r#"touch "$1/{job}""#), &host.path(job, "DW_PERSISTENT_shared", "n7")).unwrap();
    });
    if is_root() {
        assert_eq!((site.loop_devices(), site.mounts()), (1, 11));
    }
    all_at_once(&jobs[2..], &|host, job| host.finish(job));
    assert_eq!(sh(r#"ls "$1/" | wc -l"#, &host.path("job0", "DW_PERSISTENT_shared", "n7")).unwrap(), "10");
    all_at_once(&jobs[..2], &|host, job| host.finish(job));
    site.assert_holds_only(1);
}

#[test]
fn an_operation_waits_for_its_own_volume_and_for_no_other() {
    let site = Site::new();
    let host = site.host();
    host.run("create_persistent type=lustre capacity=1GiB name=busy", &[0]);
    let operation = site.occupy(&host, "busy");
    host.begin("waiter", "persistentdw name=busy", &[0], State::PreRun);
    host.run("jobdw type=xfs capacity=1GiB name=aa", &[0]);
    assert_eq!(host.workflow("waiter").unwrap().status, Status::Working(String::new()));
    assert_eq!(host.blockers("waiter").nodes, ["n0".into()].into());
    drop(operation);
    assert_eq!(host.settled("waiter"), Status::Ready);
}

#[test]
fn removal_copes_with_whatever_a_job_leaves_and_follows_no_link() {
    let site = Site::new();
    let host = site.host();
    host.start("job", "jobdw type=xfs capacity=1GiB name=aa", &[0]);
    sh(r#"touch "$1/precious"; chmod 500 "$1""#, &site.home()).unwrap();
    let home = site.home().display().to_string();
    let leftovers = format!(
        r#"cd "$1"; ln -s {home} link; mkdir -p shut/in $(printf 'd/%.0s' $(seq 1500)); chmod 0 shut/in shut ."#
    );
    sh(&leftovers, &host.path("job", "DW_JOB_aa", "n0")).unwrap();
    host.finish("job");
    site.assert_holds_only(0);
    assert_eq!(sh(r#"stat -c %a "$1"; chmod 700 "$1"; ls "$1""#, &site.home()).unwrap(), "500\nprecious");
}
