//! Rabbits, volumes and space, as Kubernetes describes them.

use std::sync::Arc;

use serde_json::json;
use warren::internals::backend::{Backend, Order};
use warren::internals::lifecycle::{Action, State};
use warren::internals::model::{Bytes, FsType, Health, Holder, Machine, VolumeState};

use crate::cluster::{Meddling, Proxy, dws_path};
use crate::{Site, XFS, XFS_SLICE, until_available, until_not_ready};

fn held(machine: &Machine, rabbit: &str, by: &Holder) -> u64 {
    let allocations = machine.allocations.iter().filter(|it| &*it.rabbit == rabbit && it.holder == *by);
    allocations.map(|allocation| allocation.bytes.0).sum()
}

#[test]
fn health_and_links_are_kept_current() {
    let Some(site) = Site::alone() else { return };
    let mut dws = site.open();
    let healthy = dws.machine.topology.clone();
    site.cluster.set_health("rabbit1", "Offline");
    site.cluster.set_link("compute2", false);
    dws.until("the lost link", |seen| {
        seen.machine.topology.rabbits()[0].unlinked == ["compute2".into()].into()
    });
    let offline = Health::Unfit { state: "offline".into(), reason: String::new() };
    assert_eq!(dws.machine.topology.rabbits()[1].health, offline);
    site.cluster.set_health("rabbit1", "Ready");
    site.cluster.set_link("compute2", true);
    dws.until("recovery", |seen| seen.machine.topology == healthy);
}

#[test]
fn disabling_leaves_flux_coral2s_annotations() {
    let Some(site) = Site::alone() else { return };
    let mut dws = site.open();
    let stored = || site.cluster.admin().get(&dws_path("default", "storages/rabbit1")).unwrap();
    dws.backend.apply(&Order::Disable("rabbit1".into(), Some("bad \"fan\"".into()))).unwrap();
    let disabled = stored();
    dws.backend.apply(&Order::Disable("rabbit1".into(), None)).unwrap();
    assert_eq!(disabled["spec"]["state"], "Disabled");
    assert_eq!(disabled["metadata"]["annotations"]["disable_reason"], "bad \"fan\"");
    assert!(disabled["metadata"]["annotations"]["disable_date"].is_string());
    assert!(stored()["metadata"]["annotations"].is_null());
    dws.until("recovery", |seen| seen.machine.topology.rabbits()[1].health == Health::Ready);
    assert!(dws.backend.apply(&Order::Disable("rabbit1/../rabbit0?".into(), Some("typo".into()))).is_err());
}

#[test]
fn nodes_come_in_wiring_order_whatever_order_they_are_listed_in() {
    let Some(site) = Site::anywhere() else { return };
    let proxy = Proxy::to(&site.cluster);
    proxy.intercept(|_| Meddling::Rewrite(|line| line.replace("\"index\":0,", "\"index\":9,")));
    let dws = site.open_through(&proxy);
    assert_eq!(dws.machine.topology.rabbits()[0].nodes.join(" "), "compute1 compute2 compute3 compute0");
}

#[test]
fn the_wiring_is_waited_for_and_the_optional_kinds_are_not() {
    let Some(site) = Site::alone() else { return };
    let (admin, path) = (site.cluster.admin(), dws_path("default", "systemconfigurations"));
    let mut wiring = admin.get(&format!("{path}/default")).unwrap();
    admin.delete(&format!("{path}/default")).unwrap();
    let proxy = Proxy::to(&site.cluster);
    proxy.intercept(|request| match &request.target {
        target if target.contains("systemstatuses") => Meddling::Refuse(403),
        target if target.contains("nnfdatamovements") => Meddling::Refuse(404),
        _ => Meddling::Pass,
    });
    let mut dws = site.open_through(&proxy);
    until_not_ready(&mut dws, "SystemConfiguration default/default");
    wiring["metadata"] = json!({ "name": "default" });
    admin.post(&path, &wiring).unwrap();
    until_available(&mut dws);
    assert_eq!(dws.machine.topology.rabbits().len(), 2);
}

#[test]
fn system_job_and_leaked_space_each_count_once() {
    let Some(site) = Site::alone() else { return };
    let system = site.cluster.in_new_namespace();
    let mut dws = site.open();
    let (topology, before) = (dws.machine.topology.clone(), held(&dws.machine, "rabbit0", &Holder::Other));
    let others = |machine: &Machine| held(machine, "rabbit0", &Holder::Other) - before;
    let (planted, leaked) = (2 * ((1 << 30) + (300 << 20)), 7 << 30);
    system.plant_volume("system", "xfs", 0, &[("rabbit0", 2)]);
    dws.run("tenant", &[XFS], &["compute0"], State::Setup);
    site.cluster.report_free_space("rabbit0", leaked);
    dws.until("the leak", |seen| others(&seen.machine) >= planted + leaked);
    assert_eq!(others(&dws.machine), planted + leaked);
    assert_eq!(held(&dws.machine, "rabbit0", &Holder::Workflow("tenant".into())), XFS_SLICE);
    assert!(Arc::ptr_eq(&topology, &dws.machine.topology));
    assert_eq!(topology.rabbits()[0].capacity, Bytes(32 << 40));

    // The rabbit's figure still counts the job, which must not turn into a leak, even for a new process.
    dws.finish("tenant");
    assert_eq!(others(&dws.machine), planted + leaked);
    assert_eq!(others(&site.open().machine), planted + leaked);

    system.destroy_volume("system", 0);
    site.cluster.report_free_space("rabbit0", 0);
    assert_eq!(others(&site.open().machine), 0);
}

#[test]
fn exclusive_keys_outlive_the_process_and_anyones_mgt_holds_one() {
    let Some(site) = Site::anywhere() else { return };
    site.cluster.plant_volume("theirs", "lustre", 7, &[("rabbit1", 1)]);
    let mut dws = site.open();
    dws.run("keyed", &[XFS], &[], State::Proposal);
    let mut claim = dws.claim("keyed", &["compute0"]);
    claim.allotments[0].exclusive = vec![String::new(), "a,b".into()];
    dws.act("keyed", Action::SetUp(claim));
    let allocations = site.open().machine.allocations;
    let keys = |holder: Holder| {
        let its = allocations.iter().filter(|allocation| allocation.holder == holder);
        its.flat_map(|allocation| allocation.exclusive.clone()).collect::<Vec<_>>()
    };
    assert_eq!(keys(Holder::Workflow("keyed".into())), ["", "a,b"]);
    assert_eq!(keys(Holder::Volume("theirs".into())), ["lustre-mgt"]);
    dws.finish("keyed");
    site.cluster.destroy_volume("theirs", 7);
}

#[test]
fn other_tools_volumes_and_users_count_in_the_configured_namespace_only() {
    let Some(site) = Site::anywhere() else { return };
    let decoy = site.cluster.in_new_namespace();
    decoy.plant_volume("data", "xfs", 9, &[("rabbit0", 1)]);
    let mut dws = site.open();
    site.cluster.plant_volume("data", "gfs2", 7, &[("rabbit0", 1), ("rabbit1", 2)]);
    site.cluster.share_volume("data");
    dws.run("insider", &["persistentdw name=data"], &["compute0"], State::Setup);
    site.cluster.run_foreign("outsider", 8, "#DW persistentdw name=data", &[], State::Setup);
    dws.until("the outsider", |seen| {
        seen.machine.volumes.get("data").is_some_and(|volume| volume.outside_users == ["outsider"])
    });
    let volume = &dws.machine.volumes["data"];
    assert_eq!(
        (volume.kind, volume.owner, volume.shared, volume.state),
        (FsType::Gfs2, 7, true, VolumeState::Active)
    );
    assert_eq!(volume.slices, [("rabbit0".into(), 1), ("rabbit1".into(), 2)].into());

    site.cluster.delete_workflow("outsider");
    dws.finish("insider");
    site.cluster.destroy_volume("data", 7);
    dws.until("the volume to go", |seen| seen.machine.volumes.is_empty());
    decoy.destroy_volume("data", 9);
}

#[test]
fn a_queued_job_changes_no_part_of_the_machine() {
    let Some(site) = Site::alone() else { return };
    let mut dws = site.open();
    let before = dws.machine.clone();
    dws.run("queued", &[XFS], &[], State::Proposal);
    assert_eq!(dws.look(), []);
    dws.delete("queued");
    assert!(Arc::ptr_eq(&before.topology, &dws.machine.topology));
    assert!(Arc::ptr_eq(&before.volumes, &dws.machine.volumes));
    assert!(Arc::ptr_eq(&before.allocations, &dws.machine.allocations));
}
