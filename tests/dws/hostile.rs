//! An API server that is late, down, overloaded or wrong.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};
use std::time::{Duration, Instant};

use serde_json::json;
use warren::internals::backend::{Backend, Fault, Order};
use warren::internals::config::Config;
use warren::internals::lifecycle::{Action, State, Status};
use warren::internals::model::Health;

use crate::cluster::{self, Meddling, OWNER, Proxy, Request, proposal, wait_for};
use crate::{Site, XFS, open, until_available, until_not_ready};

/// Meddles with the first `count` requests that match.
fn first(
    count: usize,
    matches: impl Fn(&Request) -> bool + Send + Sync,
    meddling: Meddling,
) -> impl Fn(&Request) -> Meddling + Send + Sync {
    let seen = AtomicUsize::new(0);
    move |request| {
        if matches(request) && seen.fetch_add(1, SeqCst) < count { meddling } else { Meddling::Pass }
    }
}

fn watches_workflows(request: &Request) -> bool {
    request.is_watch() && request.target.contains("/workflows?")
}

fn create_xfs() -> Action {
    Action::Create(proposal(OWNER, &[XFS]))
}

/// Stops all watches from delivering until the result is dropped, without their failing.
fn stall_watches(proxy: &Proxy) -> impl Sized + use<> {
    let (release, released) = std::sync::mpsc::channel::<()>();
    let released = Mutex::new(released);
    proxy.intercept(move |request| {
        if request.is_watch() {
            let _ = released.lock().unwrap().recv();
        }
        Meddling::Pass
    });
    proxy.drop_watches();
    release
}

#[test]
fn a_missing_or_half_written_kubeconfig_is_waited_for() {
    let Some(site) = Site::anywhere() else { return };
    let path = site.state_dir.path().join("kubeconfig");
    let mut dws = open(cluster::opening(Config { kubeconfig: Some(path.clone()), ..site.config() }));
    until_not_ready(&mut dws, &format!("a usable kubeconfig at {}: No such file", path.display()));
    assert!(
        matches!(dws.try_to("early", create_xfs()), Err(Fault::Transient(why)) if why.contains("kubeconfig"))
    );

    let missing = dws.not_ready.clone();
    std::fs::write(&path, "apiVersion: v1\nusers:\n- name: x\n  user: {token: \"hunter2").unwrap();
    dws.until("the file to be read again", |seen| seen.not_ready != missing);
    until_not_ready(&mut dws, "a usable kubeconfig");
    assert!(!format!("{:?}", dws.not_ready).contains("hunter2"));

    std::fs::copy(site.cluster.kubeconfig(), &path).unwrap();
    until_available(&mut dws);
    assert!(dws.machine.topology.position("rabbit0").is_some());
}

#[test]
fn a_server_that_goes_down_is_reported_and_jobs_carry_on_when_it_is_back() {
    let Some(site) = Site::alone() else { return };
    let mut dws = site.open();
    dws.run("survivor", &[XFS], &["compute0"], State::Setup);
    site.cluster.stop_api();
    let refusal = dws.try_to("survivor", Action::Advance(State::DataIn));
    until_not_ready(&mut dws, "the Kubernetes API at https://127.0.0.1:");
    site.cluster.restart_api();
    assert!(matches!(refusal, Err(Fault::Transient(_))));
    until_available(&mut dws);
    dws.enter("survivor", &[], State::Teardown);
    dws.finish("survivor");
    assert_eq!(site.cluster.leftovers(), [""; 0]);
}

#[test]
fn a_server_that_never_answers_is_reported_and_does_not_hold_up_closing() {
    let Some(site) = Site::anywhere() else { return };
    let proxy = Proxy::to(&site.cluster);
    let closed = Arc::new(Barrier::new(2));
    let waiter = closed.clone();
    proxy.intercept(move |_| {
        waiter.wait();
        Meddling::Refuse(503)
    });
    let mut dws = site.open_through(&proxy);
    until_not_ready(&mut dws, "slow to answer");
    drop(dws);
    closed.wait();
}

#[test]
fn a_long_first_look_is_not_an_outage_while_pages_keep_coming() {
    let Some(site) = Site::anywhere() else { return };
    let proxy = Proxy::to(&site.cluster);
    let one_at_a_time = Mutex::new(());
    // The eight lists then outlast the five seconds of silence that Warren allows.
    proxy.intercept(move |request| {
        if request.target.contains("limit=") {
            let _turn = one_at_a_time.lock().unwrap();
            std::thread::sleep(Duration::from_millis(750));
        }
        Meddling::Pass
    });
    assert!(!site.open_through(&proxy).was_not_ready);
}

#[test]
fn cut_and_expired_watches_miss_nothing_and_are_no_outage() {
    let Some(site) = Site::anywhere() else { return };
    let proxy = Proxy::to(&site.cluster);
    let (mut dws, mut other) = (site.open_through(&proxy), site.open());
    let troubles =
        [Meddling::CutShort, Meddling::FailWatch(410), Meddling::Refuse(410), Meddling::FailWatch(504)];
    for trouble in troubles {
        dws.run("leaves", &[], &[], State::Proposal);
        let (gap, intercept) = (Arc::new(Barrier::new(2)), first(1, watches_workflows, trouble));
        let waiter = gap.clone();
        proxy.intercept(move |request| {
            let meddling = intercept(request);
            if !matches!(meddling, Meddling::Pass) {
                waiter.wait();
            }
            meddling
        });
        proxy.drop_watches();
        other.delete("leaves");
        other.run("arrives", &[], &[], State::Proposal);
        gap.wait();
        dws.until_ready("arrives");
        dws.until("the deletion in the gap", |seen| !seen.workflows.contains_key("leaves"));
        dws.delete("arrives");
    }
    assert!(!dws.was_not_ready);
}

#[test]
fn a_list_that_breaks_off_loses_no_workflow() {
    let Some(site) = Site::anywhere() else { return };
    let proxy = Proxy::to(&site.cluster);
    let mut dws = site.open_through(&proxy);
    dws.run("steady", &[], &[], State::Proposal);
    let empty_first_page = || {
        json!({ "metadata": { "resourceVersion": "999999999", "continue": "more" }, "items": [] }).to_string()
    };
    proxy.intercept(move |request| match request.target.contains("/workflows?") {
        true if request.is_watch() => Meddling::Refuse(410),
        true if request.target.contains("continue=more") => Meddling::Refuse(500),
        true => Meddling::Answer(empty_first_page),
        false => Meddling::Pass,
    });
    proxy.drop_watches();
    until_not_ready(&mut dws, "injected 500");
    proxy.behave();
    wait_for("a view", || {
        let seen = dws.backend.observe().ok()?;
        assert_eq!(seen.workflows, []);
        Some(())
    });
    dws.delete("steady");
}

#[test]
fn conflicts_and_server_errors_pass() {
    let Some(site) = Site::anywhere() else { return };
    let proxy = Proxy::to(&site.cluster);
    let mut dws = site.open_through(&proxy);
    dws.run("tried", &[XFS], &["compute0"], State::Proposal);
    let set_up = Action::SetUp(dws.claim("tried", &["compute0"]));
    for (code, plural) in [(409, "servers"), (500, "computes"), (503, "workflows"), (504, "workflows")] {
        let path = format!("/{plural}/");
        let patches = move |request: &Request| request.method == "PATCH" && request.target.contains(&path);
        // Not just the first: the order before may have left a request on its way.
        proxy.intercept(first(usize::MAX, patches, Meddling::Refuse(code)));
        assert_eq!(
            dws.try_to("tried", set_up.clone()),
            Err(Fault::Transient(format!("Kubernetes: injected {code}")))
        );
    }
    proxy.behave();
    dws.act("tried", set_up);
    assert_eq!(dws.until_ready("tried").state, State::Setup);
    dws.finish("tried");
}

#[test]
fn an_order_whose_answer_was_lost_can_be_given_again() {
    let Some(site) = Site::anywhere() else { return };
    let proxy = Proxy::to(&site.cluster);
    let mut dws = site.open_through(&proxy);
    for action in [create_xfs(), Action::Advance(State::Teardown), Action::Delete] {
        proxy.intercept(first(1, |request| request.method != "GET", Meddling::LoseAnswer));
        assert!(matches!(dws.try_to("lossy", action.clone()), Err(Fault::Transient(_))));
        dws.act("lossy", action);
    }
    dws.until("the workflow to go", |seen| seen.workflows.is_empty());
}

#[test]
fn retry_after_is_honoured() {
    let Some(site) = Site::anywhere() else { return };
    let proxy = Proxy::to(&site.cluster);
    let mut dws = site.open_through(&proxy);
    let times = Arc::new(Mutex::new(Vec::new()));
    let (noted, refuse_once) =
        (times.clone(), first(1, |request| request.method == "POST", Meddling::Refuse(429)));
    proxy.intercept(move |request| {
        noted.lock().unwrap().extend((request.method == "POST").then(Instant::now));
        refuse_once(request)
    });
    dws.create("patient", &[]);
    let [refused, accepted] = times.lock().unwrap()[..] else { panic!("two requests were expected") };
    assert!(accepted - refused >= Duration::from_secs(1));
    dws.delete("patient");
}

#[test]
fn requests_in_flight_are_bounded() {
    let Some(site) = Site::anywhere() else { return };
    let proxy = Proxy::to(&site.cluster);
    let dws = site.open_through(&proxy);
    let (inside, most) = (AtomicUsize::new(0), Arc::new(AtomicUsize::new(0)));
    let peak = most.clone();
    proxy.intercept(move |request| {
        if request.method != "POST" {
            return Meddling::Pass;
        }
        peak.fetch_max(inside.fetch_add(1, SeqCst) + 1, SeqCst);
        wait_for("the limit to be reached", || (peak.load(SeqCst) >= 16).then_some(()));
        // A slow server, which gives any request beyond the limit time to arrive.
        std::thread::sleep(Duration::from_millis(100));
        inside.fetch_sub(1, SeqCst);
        Meddling::Refuse(503)
    });
    std::thread::scope(|scope| {
        for job in 0..48 {
            let (backend, order) =
                (&*dws.backend, Order::Workflow(format!("crowd{job}").into(), create_xfs()));
            scope.spawn(move || backend.apply(&order).unwrap_err());
        }
    });
    assert_eq!(most.load(SeqCst), 16);
}

#[test]
fn orders_show_at_once_however_far_the_watch_lags() {
    let Some(site) = Site::anywhere() else { return };
    let proxy = Proxy::to(&site.cluster);
    let mut dws = site.open_through(&proxy);
    let stall = stall_watches(&proxy);
    dws.create("ahead", &[]);
    assert_eq!(dws.workflows["ahead"].state, State::Proposal);
    dws.act("ahead", Action::Advance(State::Teardown));
    dws.act("ahead", Action::Delete);
    drop(stall);
    dws.until("the workflow to go", |seen| {
        let workflow = seen.workflows.get("ahead");
        assert!(workflow.is_none_or(|workflow| workflow.state == State::Teardown && workflow.deleting));
        workflow.is_none()
    });
}

#[test]
fn a_late_request_for_the_next_state_does_not_overwrite_teardown() {
    let Some(site) = Site::anywhere() else { return };
    let proxy = Proxy::to(&site.cluster);
    let mut dws = site.open_through(&proxy);
    dws.run("raced", &[], &[], State::Setup);
    let stall = stall_watches(&proxy);
    // As if DWS had not yet taken up the Teardown, when its webhook would still allow DataIn.
    let path = site.cluster.path("workflows/raced");
    site.cluster.admin().patch(&path, &json!({ "spec": { "desiredState": "Teardown" } })).unwrap();
    dws.act("raced", Action::Advance(State::DataIn));
    assert_eq!(dws.workflows["raced"].state, State::Teardown);
    assert_eq!(site.cluster.admin().get(&path).unwrap()["spec"]["desiredState"], "Teardown");
    drop(stall);
    dws.finish("raced");
}

#[test]
fn a_webhook_that_is_down_passes_and_one_that_objects_refuses() {
    let Some(site) = Site::with_faults() else { return };
    let mut dws = site.open();
    site.cluster.set_webhook_up(false);
    assert!(
        matches!(dws.try_to("hooked", create_xfs()), Err(Fault::Transient(why)) if why.contains("failed calling webhook"))
    );
    site.cluster.set_webhook_up(true);
    dws.create("hooked", &[XFS]);
    dws.delete("hooked");
}

#[test]
fn a_missing_permission_is_named_and_waited_for() {
    let Some(site) = Site::anywhere() else { return };
    let path = site.state_dir.path().join("kubeconfig");
    let read = std::fs::read_to_string(site.cluster.admin_kubeconfig()).unwrap();
    let mut kubeconfig: serde_json::Value = serde_yaml_ng::from_str(&read).unwrap();
    kubeconfig["users"][0]["user"]["as"] = "newcomer".into();
    std::fs::write(&path, kubeconfig.to_string()).unwrap();
    let mut dws = open(cluster::opening(Config { kubeconfig: Some(path), ..site.config() }));
    until_not_ready(&mut dws, "User \"newcomer\" cannot list resource");
    assert!(
        dws.backend
            .diagnose()
            .iter()
            .any(|problem| problem.contains("may not get, patch computes in the namespace"))
    );

    let rbac = "/apis/rbac.authorization.k8s.io/v1";
    let rule = json!({ "apiGroups": ["*"], "resources": ["*"], "verbs": ["list", "watch"] });
    let role = json!({ "metadata": { "name": "reader" }, "rules": [rule] });
    let binding = json!({
        "metadata": { "name": "reader" }, "roleRef": { "kind": "ClusterRole", "name": "reader" },
        "subjects": [{ "kind": "User", "name": "newcomer" }],
    });
    site.cluster.admin().post(&format!("{rbac}/clusterroles"), &role).unwrap();
    site.cluster.admin().post(&format!("{rbac}/clusterrolebindings"), &binding).unwrap();
    until_available(&mut dws);
    let refusal = dws.try_to("job", create_xfs());
    assert!(
        matches!(refusal, Err(Fault::Transient(why)) if why.contains("cannot create resource \"workflows\""))
    );
}

#[test]
fn a_malformed_object_spoils_neither_a_list_nor_a_watch() {
    let Some(site) = Site::anywhere() else { return };
    let mut plain = site.open();
    plain.owner.uid = 4242;
    plain.run("spoilt", &[], &[], State::Proposal);
    let proxy = Proxy::to(&site.cluster);
    proxy.intercept(|_| Meddling::Rewrite(|line| line.replace("\"userID\":4242", "\"userID\":[]")));
    let mut dws = site.open_through(&proxy);
    plain.finish("spoilt");
    dws.run("sound", &[], &[], State::Proposal);
    assert!(!dws.was_not_ready && dws.workflows.len() == 1);
    dws.delete("sound");
}

#[test]
fn objects_with_no_status_are_not_ready_and_harm_nothing() {
    let Some(site) = Site::anywhere() else { return };
    let proxy = Proxy::to(&site.cluster);
    proxy.intercept(|_| Meddling::Rewrite(|line| line.replace("\"status\":{", "\"absent\":{")));
    let mut dws = site.open_through(&proxy);
    let rabbit = &dws.machine.topology.rabbits()[0];
    assert!(
        matches!(&rabbit.health, Health::Unfit { state, .. } if state == "unknown") && rabbit.capacity.0 == 0
    );
    dws.create("silent", &[XFS]);
    dws.act("silent", Action::Advance(State::Teardown));
    assert_eq!(dws.workflows["silent"].status, Status::Working(String::new()));
    dws.delete("silent");
}

#[test]
fn proposal_waits_for_its_breakdowns_and_fails_on_an_unknown_strategy() {
    let Some(site) = Site::anywhere() else { return };
    let proxy = Proxy::to(&site.cluster);
    proxy.intercept(|request| match request.target.contains("directivebreakdowns") {
        true => Meddling::Rewrite(|line| line.replace("\"ready\":true", "\"ready\":false")),
        false => Meddling::Pass,
    });
    let mut early = site.open_through(&proxy);
    early.create("novel", &["jobdw type=lustre capacity=1TiB name=first", XFS]);
    early.until_workflow(
        "novel",
        |it| matches!(&it.status, Status::Working(text) if text.contains("breakdown")),
    );

    proxy.intercept(|_| Meddling::Rewrite(|line| line.replace("AllocatePerCompute", "AllocateByMood")));
    let mut dws = site.open_through(&proxy);
    let Status::Failed(trouble) = &dws.workflows["novel"].status else { panic!("{:?}", dws.workflows) };
    assert!(trouble.directive == Some(1) && trouble.message.contains("\"AllocateByMood\""));
    dws.delete("novel");
}

#[test]
fn the_configured_version_is_tried_first_and_then_the_known_ones() {
    let Some(site) = Site::anywhere() else { return };
    let version_used = |configured: Option<&str>, discovery: fn(String) -> String| {
        let proxy = Proxy::to(&site.cluster);
        proxy.intercept(move |request| {
            if request.target == "/apis" { Meddling::Rewrite(discovery) } else { Meddling::Pass }
        });
        let (kubeconfig, dws_api_version) = (Some(proxy.kubeconfig()), configured.map(str::to_owned));
        let mut dws = open(cluster::opening(Config { kubeconfig, dws_api_version, ..site.config() }));
        if let Some(not_ready) = dws.not_ready {
            return format!("{not_ready:?}");
        }
        dws.create("versioned", &[]);
        dws.delete("versioned");
        let created = proxy.requests().into_iter().find(|request| request.method == "POST").unwrap();
        created.target.split('/').nth(3).unwrap().to_owned()
    };
    assert_eq!(version_used(Some("v1alpha6"), |line| line), "v1alpha6");
    assert_eq!(version_used(Some("v1alpha2"), |line| line), "v1alpha7");
    assert_eq!(version_used(None, |line| line.replace("v1alpha7", "v9")), "v1alpha6");
    assert!(version_used(None, |line| line.replace("v1alpha", "v9alpha")).contains("rabbit.dws_api_version"));
}
