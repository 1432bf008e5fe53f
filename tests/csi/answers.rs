//! What Warren makes of each thing that a driver can say.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::thread;
use std::time::Duration;

use tonic::Code;
use warren::internals::csi::{Error, Pool, Refusal, Wanted};
use warren::internals::model::Bytes;

use crate::agents::eventually;
use crate::csi::{Abilities, FAKE, KEY, Kind};
use crate::driver::OWNER;
use crate::site::Site;

on!(Site::start, [ours, host_path]: an_incompatible_volume_is_neither_used_nor_deleted);

#[test]
fn the_calls_follow_the_drivers_capabilities_in_the_specs_order() {
    let (attach, stage) = ("ControllerPublish", "NodeStage");
    let (detach, unstage) = ("ControllerUnpublish", "NodeUnstage");
    for (attaches, stages, expected) in [
        (
            true,
            true,
            vec!["Create", attach, stage, "NodePublish", "NodeUnpublish", unstage, detach, "Delete"],
        ),
        (true, false, vec!["Create", attach, "NodePublish", "NodeUnpublish", detach, "Delete"]),
        (false, true, vec!["Create", stage, "NodePublish", "NodeUnpublish", unstage, "Delete"]),
        (false, false, vec!["Create", "NodePublish", "NodeUnpublish", "Delete"]),
    ] {
        let Some(site) = Site::start(Kind::Fake(Abilities { attaches, stages })) else { return };
        let volume = site.create("v");
        site.mount(&volume, 1);
        site.unmount(&volume, 1);
        site.finish(&[&volume]);
        assert_eq!(
            Vec::from_iter(site.relay().calls().iter().map(|call| call.name.replace("Volume", ""))),
            expected
        );
    }
}

#[test]
fn the_host_path_driver_attaches_and_has_a_topology() {
    let Some(site) = Site::start(crate::host_path()) else { return };
    let volume = site.create("v");
    let plugin = site.pool.probe().unwrap();
    assert_eq!((&*plugin.name, plugin.creates, plugin.attaches), ("hostpath.csi.k8s.io", true, true));
    assert_eq!(volume.topology, [[("topology.hostpath.csi/node".into(), "node".into())].into()]);
    assert_eq!(volume.topology, [plugin.topology]);
}

#[test]
fn ceph_csi_has_no_attachments_topology_or_capacity() {
    let Some(site) = Site::start(crate::cephfs()) else { return };
    let plugin = site.pool.probe().unwrap();
    assert_eq!((&*plugin.name, plugin.creates, plugin.attaches), ("cephfs.csi.ceph.com", true, false));
    assert_eq!((&*plugin.node_id, plugin.topology.len(), plugin.available), ("node", 0, None));
}

#[test]
fn a_driver_that_runs_without_its_controller_only_mounts() {
    let Some(site) = Site::start(FAKE) else { return };
    site.relay().fail("ControllerGetCapabilities", Code::Unimplemented, "");
    assert!(!site.pool.probe().unwrap().creates);
}

#[test]
fn aborted_and_unavailable_are_retried_and_nothing_else_is() {
    let Some(site) = Site::start(FAKE) else { return };
    let wanted = site.wanted("v");
    for (code, is_transient) in [
        (Code::Internal, true),
        (Code::DeadlineExceeded, true),
        (Code::ResourceExhausted, true),
        (Code::InvalidArgument, false),
        (Code::OutOfRange, false),
        (Code::PermissionDenied, false),
    ] {
        site.relay().fail("CreateVolume", code, "no");
        assert_eq!(site.pool.create(&wanted).unwrap_err().is_transient(), is_transient, "{code:?}");
    }
    [Code::Aborted, Code::Unavailable]
        .into_iter()
        .for_each(|code| site.relay().fail("CreateVolume", code, "later"));
    site.pool.create(&wanted).unwrap();
    assert_eq!(site.relay().count("CreateVolume"), 9);
}

fn an_incompatible_volume_is_neither_used_nor_deleted(site: Site) {
    let theirs = site.create("v");
    let larger = Wanted { bytes: Bytes(128 << 20), ..site.wanted("v") };
    let error = site.pool.create(&larger).unwrap_err();
    assert_eq!((error.refusal(), error.is_transient()), (Some(Refusal::Incompatible), false));
    site.pool.discard(&larger).unwrap();
    site.finish(&[&theirs]);
}

#[test]
fn already_exists_is_no_success_for_a_mount_either() {
    let Some(site) = Site::start(FAKE) else { return };
    let volume = site.create("v");
    for call in ["ControllerPublishVolume", "NodeStageVolume", "NodePublishVolume"] {
        site.relay().fail(call, Code::AlreadyExists, "with other options");
        let error = site.pool.mount(&volume, &site.target(1), OWNER).unwrap_err();
        assert_eq!(error.refusal(), Some(Refusal::Incompatible));
        site.unmount(&volume, 1);
    }
    site.finish(&[&volume]);
}

#[test]
fn a_refused_create_is_no_evidence_that_an_earlier_one_made_nothing() {
    let Some(site) = Site::start(FAKE) else { return };
    site.relay().fail("CreateVolume", Code::InvalidArgument, "cannot log in");
    assert_eq!(site.pool.discard(&site.wanted("v")).unwrap_err().refusal(), Some(Refusal::Invalid));
}

#[test]
fn a_drivers_word_is_checked_against_the_mounts() {
    let Some(site) = Site::start(FAKE) else { return };
    let volume = site.create("v");
    site.relay().fail("NodePublishVolume", Code::Ok, "");
    let error = site.pool.mount(&volume, &site.target(1), OWNER).unwrap_err();
    assert!(error.to_string().contains("nothing is there"), "{error}");

    site.mount(&volume, 1);
    for call in ["NodeUnpublishVolume", "NodeUnstageVolume", "ControllerUnpublishVolume"] {
        site.relay().fail(call, Code::NotFound, "");
    }
    site.unmount(&volume, 1);
    assert!(!site.is_holding_anything() && !site.target(1).exists());
}

#[test]
fn volumes_are_attached_to_a_node_one_at_a_time() {
    let Some(site) = Site::start(FAKE) else { return };
    let (first, second) = (site.create("first"), site.create("second"));
    thread::scope(|scope| {
        let _held = site.relay().hold("ControllerPublishVolume");
        scope.spawn(|| site.mount(&first, 1));
        eventually("the first attachment", || site.relay().is_holding("ControllerPublishVolume"));
        let impatient = Pool { timeout: Duration::from_millis(100), ..site.pool.clone() };
        eventually("the second wait", || {
            impatient.mount(&second, &site.target(2), OWNER) == Err(Error::Busy)
        });
        assert_eq!(site.relay().count("ControllerPublishVolume"), 1);
    });
}

#[test]
fn a_dead_nodes_claim_is_released_but_never_every_nodes() {
    let Some(site) = Site::start(Kind::Fake(Abilities { attaches: true, stages: false })) else { return };
    let volume = site.create("v");
    site.relay().fail("NodePublishVolume", Code::Internal, "dying");
    site.pool.mount(&volume, &site.target(1), OWNER).unwrap_err();
    let survivor = Pool { directory: site.path("survivor"), ..site.pool.clone() };
    survivor.detach(&volume, "").unwrap_err();
    survivor.delete(&volume).unwrap_err();
    survivor.detach(&volume, "node").unwrap();
    survivor.delete(&volume).unwrap();
    site.unmount(&volume, 1);
    site.finish(&[]);
}

#[test]
fn what_the_first_release_recorded_on_a_node_is_undone() {
    let Some(site) = Site::start(FAKE) else { return };
    let record = include_str!("holding-1.json").replace("JOBS", site.path("jobs").to_str().unwrap());
    fs::create_dir_all(site.path("pool/warren-1/staging")).unwrap();
    fs::write(site.path("pool/warren-1/holding.json"), record).unwrap();
    site.pool.unmount(&"warren-1".to_owned().try_into().unwrap(), &site.target(1), false).unwrap();
    site.finish(&[]);
    assert_eq!(site.relay().calls().len(), 3);
}

#[test]
fn a_driver_that_is_not_there_yet_is_named() {
    let Some(mut site) = Site::start(FAKE) else { return };
    site.pool.settings.endpoint += ".later";
    let error = site.pool.probe().unwrap_err();
    assert!(error.is_transient() && error.to_string().contains("relay.sock.later: No such file"), "{error}");
}

#[test]
fn a_secret_that_the_driver_echoes_reaches_no_answer_and_no_record() {
    let Some(site) = Site::start(FAKE) else { return };
    let volume = site.create("v");
    assert!(!format!("{volume:?}").contains(KEY));
    let target = site.mount(&volume, 1);
    let search = Command::new("grep").args(["-rlF", KEY]).arg(site.path("pool")).status().unwrap();
    assert_eq!(search.code(), Some(1));
    site.relay().fail("NodeUnpublishVolume", Code::Internal, &format!("umount --key={KEY}\nfailed"));
    assert_eq!(
        site.pool.unmount(&volume.name, &target, false).unwrap_err().to_string(),
        "the CSI driver failed NodeUnpublishVolume (Internal): umount --key=*** failed"
    );
}

#[test]
fn a_bad_secrets_file_is_named_and_never_quoted() {
    let Some(site) = Site::start(FAKE) else { return };
    let file = site.path("secrets.json");
    let complaint = || site.pool.probe().unwrap_err().to_string();
    fs::write(&file, format!("\u{feff}{{\r\n\"key\": \"{KEY}\"\r\n}}\r\n")).unwrap();
    site.create("v");
    for text in [format!("{KEY:?}"), r#"{"key": 4711}"#.into(), String::new()] {
        fs::write(&file, text).unwrap();
        let complaint = complaint();
        assert!(complaint.contains("secrets.json: write one JSON object"), "{complaint}");
        assert!(!complaint.contains(KEY) && !complaint.contains("4711"), "{complaint}");
    }
    fs::set_permissions(&file, Permissions::from_mode(0o644)).unwrap();
    assert!(complaint().contains("chmod 600"));
    fs::remove_file(&file).unwrap();
    assert!(complaint().contains("secrets.json: No such file"));
}
