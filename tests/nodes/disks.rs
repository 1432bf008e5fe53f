//! What a slice of a disk pool is.

use std::fs;
use std::os::unix::fs::MetadataExt;

use warren::internals::backend::Backend;
use warren::internals::lifecycle::{Action, State};
use warren::internals::model::Bytes;

use crate::agents::Agents;
use crate::driver::OWNER;
use crate::{NODES, SCRATCH, USE, VIEW, runtime};

#[test]
fn a_slice_is_xfs_with_direct_io_whose_size_is_enforced_and_whose_space_is_kept() {
    let Some(agents) = Agents::start(NODES) else { return };
    let mut runtime = runtime(&agents);
    assert_eq!(runtime.run("job", &[SCRATCH], NODES, State::PreRun).variables["DW_JOB_work"], VIEW);
    let as_root = |script: &str| agents.sh("compute0", 0, script);
    let mount = as_root(&format!("findmnt -no FSTYPE,OPTIONS {VIEW}")).unwrap();
    assert!(mount.starts_with("xfs") && mount.contains("nosuid,nodev"), "{mount}");
    assert_eq!(as_root(&format!("cat /sys/dev/block/$(mountpoint -d {VIEW})/loop/dio")).unwrap(), "1");

    agents.in_view("compute0", "fallocate -l 256M all").unwrap();
    assert!(agents.in_view("compute0", "fallocate -l 64M more").unwrap_err().contains("No space left"));
    assert_eq!(agents.in_view("compute1", "ls").unwrap(), "");
    assert!(agents.sh("compute0", OWNER.uid + 1, &format!("ls {VIEW}")).unwrap_err().contains("denied"));

    assert!(
        as_root(&format!("rm {VIEW}/*; sync -f {VIEW}; fstrim {VIEW}"))
            .unwrap_err()
            .contains("not supported")
    );
    let image = fs::metadata(agents.images("compute0")[0].join("compute0-0.img")).unwrap();
    assert!(image.blocks() * 512 >= image.len() && image.len() > 256 << 20, "{image:?}");
    runtime.finish("job");
    agents.assert_nothing_is_left();
}

#[test]
fn a_raw_slice_is_its_owners_alone_and_shows_nothing_of_the_last_one() {
    let Some(agents) = Agents::start(&NODES[..1]) else { return };
    let mut runtime = runtime(&agents);
    for _ in 0..2 {
        runtime.run("job", &["jobdw type=raw capacity=8MiB name=work"], &NODES[..1], State::PreRun);
        let script = format!("blockdev --getsize64 {VIEW}; tr -d '\\0' <{VIEW} | wc -c; echo secret >{VIEW}");
        assert_eq!(agents.sh("compute0", OWNER.uid, &script).unwrap(), "8388608\n0");
        assert!(agents.sh("compute0", OWNER.uid, &format!("blkdiscard {VIEW}")).is_err());
        assert!(agents.sh("compute0", OWNER.uid + 1, &format!("cat {VIEW}")).unwrap_err().contains("denied"));
        runtime.finish("job");
    }
    agents.assert_nothing_is_left();
}

#[test]
fn a_persistent_volume_outlives_a_reboot() {
    let Some(mut agents) = Agents::start(NODES) else { return };
    let mut runtime = runtime(&agents);
    agents.make_volume(&mut runtime);
    runtime.run("job", &[USE], NODES, State::PreRun);
    agents.crash("compute1");
    agents.boot("compute1");
    runtime.finish("job");
    runtime.run("job", &[USE], NODES, State::PreRun);
    NODES.iter().for_each(|node| assert_eq!(agents.in_view(node, "cat note").unwrap(), *node));
    runtime.finish("job");
    runtime.destroy_volume();
    agents.assert_nothing_is_left();
}

#[test]
fn a_disk_offers_what_it_has_and_a_slice_that_does_not_fit_takes_none_of_it() {
    let Some(agents) = Agents::start(NODES) else { return };
    let mount = format!("mount -t tmpfs -o size=700m,mode=755 disk {}", agents.path("pool").display());
    agents.sh("compute1", 0, &mount).unwrap();
    let mut runtime = runtime(&agents);
    let capacities = Vec::from_iter(runtime.machine.topology.rabbits().iter().map(|disk| disk.capacity));
    assert_eq!(capacities, [Bytes::gib(4), Bytes(400 << 20)]);

    runtime.create("job", &["jobdw type=xfs capacity=1GiB name=work"]);
    runtime.enter("job", NODES, State::Setup);
    let failure = runtime.until_failed("job");
    assert!(
        failure.starts_with("compute1: cannot reserve 1.1GiB") && failure.contains("No space left"),
        "{failure}"
    );
    runtime.act("job", Action::Force(vec!["compute0".into()]));
    runtime.enter("job", NODES, State::PreRun);
    runtime.until_ready("job");
    agents.in_view("compute0", "touch file").unwrap();
    runtime.finish("job");
    assert_eq!(
        agents.sh("compute1", 0, &format!("ls {}/images", agents.path("pool").display())).unwrap(),
        ""
    );
    agents.assert_nothing_is_left();
}

#[test]
fn slices_that_the_records_do_not_know_are_named_and_left_alone() {
    let Some(agents) = Agents::start(NODES) else { return };
    agents.make_volume(&mut runtime(&agents));
    fs::rename(agents.path("state"), agents.path("lost")).unwrap();
    let forgetful = runtime(&agents);
    let [problem] = forgetful.backend.problems().try_into().unwrap();
    assert!(
        problem.contains("on compute[0-1] holds a volume (kept, of uid 1000) that is not in the records")
    );
    assert!(forgetful.machine.topology.rabbits()[0].capacity < Bytes::gib(4) - Bytes(256 << 20));
    drop(forgetful);

    fs::remove_dir_all(agents.path("state")).unwrap();
    fs::rename(agents.path("lost"), agents.path("state")).unwrap();
    let mut runtime = runtime(&agents);
    assert_eq!(runtime.backend.problems(), [""; 0]);
    runtime.run("job", &[USE], NODES, State::PreRun);
    assert_eq!(agents.in_view("compute1", "cat note").unwrap(), "compute1");
}

#[test]
fn an_agent_waits_for_its_configuration_and_then_for_its_disk() {
    let Some(mut agents) = Agents::without_hosts(&NODES[..1]) else { return };
    agents.edit_config("/pool'", "/pool/warren'");
    let mut runtime = runtime(&agents);
    runtime.until_health("compute0", "unreachable (its agent: Connection refused");
    fs::rename(agents.path("warren.toml"), agents.path("late.toml")).unwrap();
    agents.boot("compute0");
    agents.await_log("compute0", "waiting for its configuration: cannot read");
    fs::rename(agents.path("late.toml"), agents.path("warren.toml")).unwrap();
    runtime.until_health("compute0", "mount the disk, and make that directory on it");
    fs::create_dir(agents.path("disks/compute0/warren")).unwrap();
    runtime.until_health("compute0", "ready");
    runtime.run("job", &[SCRATCH], &NODES[..1], State::PreRun);
    runtime.finish("job");
}
