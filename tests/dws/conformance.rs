//! Scenarios that run unchanged on the stand-in and on HPE's controllers, and expect the same of both.
//! They are what the stand-in is proved by. `docs/dws.md` says how to run them on HPE's.

use std::path::Path;

use serde_json::{Value, json};
use warren::internals::backend::{Backend, Fault, Order};
use warren::internals::config::Config;
use warren::internals::lifecycle::{Action, Progress, Reply, State, Status};
use warren::internals::model::NodeName;

use crate::cluster::{self, DWS, Driver, EXTERNAL_NODE, Meddling, Mover, NNF, Proxy, wait_for};
use crate::{Dws, Site, XFS, blockers, open, until_troubled, until_waiting};

/// They have the slices `rabbit0-0`, `rabbit0-1` and `rabbit1-0`.
const NODES: &[&str] = &["compute0", "compute1", "compute4"];
const SECOND: &str = "jobdw type=xfs capacity=10GiB name=second";
const GFS2: &str = "jobdw type=gfs2 capacity=10GiB name=scratch";
const LUSTRE: &str = "jobdw type=lustre capacity=10GiB name=wide";
const ONE_COPY: u64 = 100 << 20;

/// One workflow, and a directory on the global file system that holds `in/mesh`.
struct Job {
    dws: Driver<Dws>,
    site: Site,
    name: &'static str,
}

impl Job {
    /// In a directive, `@` stands for the global directory.
    fn new(name: &'static str, directives: &[&str]) -> Option<Self> {
        // A rabbit runs one Lustre management server at a time.
        Some(Self::on(Site::conforming(directives.contains(&LUSTRE))?, Site::open, name, directives))
    }

    fn on(
        site: Site,
        open: impl FnOnce(&Site) -> Driver<Dws>,
        name: &'static str,
        directives: &[&str],
    ) -> Self {
        let mut job = Self { dws: open(&site), site, name };
        std::fs::create_dir(job.global().join("in")).unwrap();
        std::fs::write(job.global().join("in/mesh"), "vertices").unwrap();
        let directives: Vec<_> =
            directives.iter().map(|it| it.replace('@', job.global().to_str().unwrap())).collect();
        job.dws.create(name, &Vec::from_iter(directives.iter().map(String::as_str)));
        job
    }

    fn global(&self) -> &Path {
        self.site.state_dir.path()
    }

    fn enter(&mut self, nodes: &[&str], state: State) {
        self.dws.enter(self.name, nodes, state);
    }

    fn complete(&mut self, nodes: &[&str], state: State) {
        self.enter(nodes, state);
        self.dws.until_ready(self.name);
    }

    fn set_mover(&self, directive: usize, slice: &str, mover: Mover) {
        self.site.cluster.set_mover(self.name, directive, slice, mover);
    }

    fn hang(&self, state: State, host: &str) {
        self.site.cluster.hang(self.name, state, host);
    }

    /// Waits until these nodes and rabbits, and no others, hold the state up.
    fn until_blocked_by(&mut self, hosts: &[&str]) {
        wait_for(&format!("{hosts:?} to be named"), || {
            blockers(&mut self.dws, self.name).names().eq(hosts.iter().copied()).then_some(())
        });
    }

    /// Asks, as the engine does, until the back end accepts.
    fn force(&mut self, nodes: &[&str]) {
        let nodes: Vec<NodeName> = nodes.iter().map(|node| (*node).into()).collect();
        wait_for("the state to be forced", || self.dws.try_to(self.name, Action::Force(nodes.clone())).ok());
        self.dws.until_ready(self.name);
    }

    fn stored(&self, plural: &str, name: &str) -> Value {
        self.site.cluster.admin().get(&self.site.cluster.path(&format!("{plural}/{name}"))).unwrap()
    }

    /// Each movement of a state, as `namespace/name source destination status`, with `@` for the global
    /// directory and `VOLUME-<directive>` for where a volume is mounted.
    fn movements(&self, state: State) -> Vec<String> {
        let uid = self.stored("workflows", self.name)["metadata"]["uid"].as_str().unwrap().to_owned();
        let all = self.site.cluster.children(NNF, "nnfdatamovements", self.name);
        let its = all
            .iter()
            .filter(|it| it["metadata"]["labels"]["nnf.cray.hpe.com/teardown_state"] == json!(state));
        let describe = |it: &Value| {
            let fields = [
                "metadata/namespace",
                "metadata/name",
                "spec/source/path",
                "spec/destination/path",
                "status/status",
            ];
            let [namespace, name, source, destination, status] =
                fields.map(|field| it.pointer(&format!("/{field}")).and_then(Value::as_str).unwrap_or("-"));
            let line = format!("{namespace}/{name} {source} {destination} {status}");
            line.replace(self.global().to_str().unwrap(), "@").replace(&format!("/mnt/nnf/{uid}"), "VOLUME")
        };
        its.map(describe).collect()
    }

    fn outcomes(&self) -> Vec<String> {
        self.movements(State::DataOut).iter().map(|line| line.rsplit(' ').next().unwrap().into()).collect()
    }

    /// The nodes' ClientMounts, as `node directive desired-state`.
    fn mounts(&self) -> Vec<String> {
        let all = self.site.cluster.children(DWS, "clientmounts", self.name);
        let describe = |it: &Value| {
            let name = it["metadata"]["name"].as_str()?.strip_suffix("-computes")?;
            let directive = name.strip_prefix(&format!("default-{}-", self.name))?;
            Some(format!(
                "{} {directive} {}",
                it["spec"]["node"].as_str()?,
                it["spec"]["desiredState"].as_str()?
            ))
        };
        all.iter().filter_map(describe).collect()
    }

    /// The stand-in moves no data, so only HPE's mover can be held to this.
    fn check_landed(&self, paths: &[&str]) {
        for path in paths.iter().filter(|_| self.site.cluster.is_existing()) {
            assert_eq!(
                std::fs::read_to_string(self.global().join(path)).ok().as_deref(),
                Some("vertices"),
                "{path}"
            );
        }
    }

    fn finish(mut self) {
        self.site.cluster.mend(self.name);
        self.dws.finish(self.name);
        assert_eq!(
            (self.mounts(), self.site.cluster.children(NNF, "nnfdatamovements", self.name)),
            (vec![], vec![])
        );
    }
}

const COPY_IN: &str = "copy_in source=@/in/ destination=$DW_JOB_scratch/";
const COPY_OUT: &str = "copy_out source=$DW_JOB_scratch/ destination=@/out";

#[test]
fn each_slice_is_copied_in_and_out() {
    let Some(mut job) = Job::new("sliced", &[XFS, COPY_IN, COPY_OUT]) else { return };
    job.complete(NODES, State::DataOut);
    let copied_in = [
        "rabbit0/sliced-1-0 @/in/ VOLUME-0/rabbit0-0/ Success",
        "rabbit0/sliced-1-1 @/in/ VOLUME-0/rabbit0-1/ Success",
        "rabbit1/sliced-1-0 @/in/ VOLUME-0/rabbit1-0/ Success",
    ];
    assert_eq!(job.movements(State::DataIn), copied_in);
    assert_eq!(job.movements(State::DataOut)[2], "rabbit1/sliced-2-0 VOLUME-0/rabbit1-0/ @/out Success");
    let progress =
        Progress { bytes: 3 * ONE_COPY, files: 300, percent: Some(100), unmeasured: false, missing: 0 };
    assert_eq!(job.dws.workflows["sliced"].progress, Some(progress));
    job.check_landed(&["out/rabbit0-0/mesh", "out/rabbit0-1/mesh", "out/rabbit1-0/mesh"]);
    job.finish();
}

#[test]
fn copies_between_volumes_add_the_slices_name_to_both_ends() {
    let directives = [
        LUSTRE,
        GFS2,
        SECOND,
        "copy_in source=@/in/ destination=$DW_JOB_scratch/",
        "copy_out source=$DW_JOB_scratch/mesh destination=$DW_JOB_wide/kept/",
        "copy_out source=$DW_JOB_scratch/mesh destination=$DW_JOB_second/kept/",
        "copy_out source=$DW_JOB_wide/ destination=@/out",
    ];
    let Some(mut job) = Job::new("crossing", &directives) else { return };
    job.complete(&["compute0"], State::DataOut);
    let expected = [
        "nnf-dm-system/crossing-6 VOLUME-0/ @/out Success",
        "rabbit0/crossing-4-0 VOLUME-1/rabbit0-0/mesh VOLUME-0/rabbit0-0/kept/ Success",
        "rabbit0/crossing-5-0 VOLUME-1/rabbit0-0/mesh VOLUME-2/rabbit0-0/kept/ Success",
    ];
    assert_eq!(job.movements(State::DataOut), expected);
    job.finish();
}

#[test]
fn a_slice_is_filled_from_its_own_directory_of_a_lustre_volume() {
    let directives = [LUSTRE, XFS, "copy_in source=$DW_JOB_wide/data destination=$DW_JOB_scratch/"];
    let Some(mut job) = Job::new("filled", &directives) else { return };
    job.enter(&["compute0"], State::DataIn);
    let movement = wait_for("the movement", || job.movements(State::DataIn).pop());
    assert!(
        movement.starts_with("rabbit0/filled-2-0 VOLUME-0/rabbit0-0/data VOLUME-1/rabbit0-0/ "),
        "{movement}"
    );
    job.finish();
}

/// Takes a job as far as a copy-out of which `rabbit0-1` has failed.
fn fail_in_part(job: &mut Job) {
    job.set_mover(2, "rabbit0-1", Mover::Fails);
    job.enter(NODES, State::DataOut);
    let trouble = until_troubled(&mut job.dws, job.name);
    assert_eq!(trouble.message, "the copy of slice rabbit0-1 failed: exit status 1: no space left");
    assert_eq!(trouble.directive, Some(2));
    // The failure shows while the other slices may still be copying.
    wait_for("the other copies", || (job.outcomes() == ["Success", "Failed", "Success"]).then_some(()));
    wait_for("DWS's error", || {
        (job.stored("workflows", job.name)["status"]["status"] == "Error").then_some(())
    });
}

/// Retries, and sees that the copy-out is not called done while its last slice is held back.
fn retry_slowly(job: &mut Job) {
    job.set_mover(2, "rabbit0-1", Mover::Stalls);
    job.dws.act(job.name, Action::Retry);
    job.dws.until_workflow(job.name, |workflow| {
        assert!(matches!(workflow.status, Status::Working(_)), "{workflow:?}");
        workflow.progress.is_some_and(|progress| progress.percent == Some(80))
    });
}

#[test]
fn a_copy_that_fails_in_part_is_saved_and_retried() {
    let Some(site) = Site::conforming(false) else { return };
    site.cluster.grant("nnf.cray.hpe.com", "nnfdatamovements/status", "patch");
    let saving = |site: &Site| open(cluster::opening(Config { save_datamovements: 1, ..site.config() }));
    let mut job = Job::on(site, saving, "retried", &[XFS, COPY_IN, COPY_OUT]);
    fail_in_part(&mut job);
    let Reply::Records(records) = job.dws.act("retried", Action::Collect) else { panic!("no records") };
    let saved = records["rabbit_datamovements"].as_array().unwrap();
    assert_eq!(Vec::from_iter(saved.iter().map(|copy| &copy["status"]["status"])), ["Failed"]);

    job.dws.act("retried", Action::Retry);
    assert!(until_troubled(&mut job.dws, "retried").message.contains("rabbit0-1"));
    retry_slowly(&mut job);
    job.set_mover(2, "rabbit0-1", Mover::Works);
    job.dws.until_ready("retried");
    assert_eq!(job.outcomes(), ["Success"; 3]);
    job.check_landed(&["out/rabbit0-1/mesh"]);
    job.finish();
}

#[test]
fn a_copy_out_is_not_done_until_every_slice_is_whatever_nnf_says() {
    let Some(site) = Site::conforming(false) else { return };
    let proxy = Proxy::to(&site.cluster);
    proxy.intercept(|request| match request.target.contains("/nnfdatamovements/") {
        true => Meddling::Refuse(403),
        false => Meddling::Pass,
    });
    let mut job = Job::on(site, |site| site.open_through(&proxy), "replaced", &[XFS, COPY_IN, COPY_OUT]);
    fail_in_part(&mut job);
    let refusal = job.dws.try_to("replaced", Action::Retry);
    assert!(
        matches!(&refusal, Err(Fault::Refused(why)) if why.contains("`patch` on nnfdatamovements/status"))
    );

    // As the last release retried. NNF's verdict is then a race, so the test settles it.
    let admin = job.site.cluster.admin();
    admin
        .patch(&job.site.cluster.path("workflows/replaced"), &json!({ "spec": { "forceReady": true } }))
        .unwrap();
    wait_for("DWS to be ready", || {
        (job.stored("workflows", "replaced")["status"]["ready"] == true).then_some(())
    });
    assert!(matches!(job.site.open().workflows["replaced"].status, Status::Troubled(_)));
    admin.delete(&format!("/apis/{NNF}/namespaces/rabbit0/nnfdatamovements/replaced-2-1")).unwrap();
    wait_for("the movement to go", || (job.outcomes() == ["Success"; 2]).then_some(()));
    assert_eq!(
        job.site.open().workflows["replaced"].status,
        Status::Working("DWS has no record of 1 transfer".into())
    );
    job.finish();
}

#[test]
fn a_running_copy_shows_what_its_mover_prints() {
    let Some(mut job) = Job::new("watched", &[XFS, COPY_IN]) else { return };
    job.set_mover(1, "rabbit0-0", Mover::Silent);
    job.enter(&["compute0"], State::DataIn);
    job.dws.until_workflow("watched", |it| {
        it.progress == Some(Progress { bytes: 0, files: 0, percent: Some(0), unmeasured: true, missing: 0 })
    });
    job.set_mover(1, "rabbit0-0", Mover::Stalls);
    job.dws.until_workflow("watched", |it| {
        it.progress
            == Some(Progress { bytes: 40 << 20, files: 0, percent: Some(40), unmeasured: false, missing: 0 })
    });
    job.finish();
}

#[test]
fn a_node_that_is_stuck_on_the_first_volume_is_the_only_one_named() {
    let Some(mut job) = Job::new("stuck", &[XFS, SECOND]) else { return };
    job.hang(State::PostRun, "compute3");
    job.enter(&["compute2", "compute3"], State::PostRun);
    job.until_blocked_by(&["compute3"]);
    let asked = ["compute2 0 unmounted", "compute2 1 mounted", "compute3 0 unmounted", "compute3 1 mounted"];
    wait_for("both nodes to be asked", || (job.mounts() == asked).then_some(()));
    job.until_blocked_by(&["compute3"]);
    let refusal = job.dws.try_to("stuck", Action::Force(vec!["compute2".into()]));
    assert_eq!(refusal, Err(Fault::Transient("compute3 has not unmounted".into())));

    let mark =
        |job: &Job, absent| job.dws.backend.apply(&Order::MarkAbsent([("compute3".into(), absent)].into()));
    mark(&job, true).unwrap();
    job.dws.until_ready("stuck");
    mark(&job, false).unwrap();
    job.finish();
}

#[test]
fn a_teardown_that_waits_for_a_nodes_finalizer_blames_that_node_alone() {
    let Some(mut job) = Job::new("final", &[XFS, SECOND]) else { return };
    job.hang(State::Teardown, "compute4");
    job.enter(NODES, State::Teardown);
    job.until_blocked_by(&["compute4"]);
    assert!(blockers(&mut job.dws, "final").data_location.starts_with("on rabbit[0-1], "));
    job.finish();
}

#[test]
fn a_rabbit_that_does_not_free_the_first_volume_is_the_only_one_named() {
    let Some(mut job) = Job::new("unfreed", &[XFS, SECOND]) else { return };
    job.hang(State::Teardown, "rabbit1");
    job.enter(NODES, State::Teardown);
    job.until_blocked_by(&["rabbit1"]);
    job.finish();
}

#[test]
fn a_job_that_loses_a_rabbit_in_setup_copies_its_other_slices() {
    let Some(mut job) = Job::new("shrunk", &[GFS2, COPY_IN, COPY_OUT]) else { return };
    job.hang(State::Setup, "rabbit1");
    job.enter(NODES, State::Setup);
    job.until_blocked_by(&["rabbit1"]);
    job.force(&NODES[..2]);
    assert_eq!(
        job.stored("computes", "shrunk")["data"],
        json!([{ "name": "compute0" }, { "name": "compute1" }])
    );
    job.complete(&[], State::DataOut);
    assert_eq!(job.outcomes(), ["Success"; 2]);
    job.check_landed(&["out/rabbit0-0/mesh", "out/rabbit0-1/mesh"]);
    job.finish();
}

#[test]
fn a_job_that_loses_a_node_in_prerun_has_all_its_variables_and_owes_no_copy_for_it() {
    let Some(mut job) = Job::new("spared", &[GFS2, COPY_IN, COPY_OUT, SECOND]) else { return };
    job.hang(State::PreRun, "compute1");
    job.set_mover(2, "rabbit0-1", Mover::Fails);
    job.enter(NODES, State::PreRun);
    job.until_blocked_by(&["compute1"]);
    job.force(&["compute0", "compute4"]);
    let variables = &job.dws.workflows["spared"].variables;
    let (first, second) = (&variables["DW_JOB_scratch"], &variables["DW_JOB_second"]);
    assert_eq!(*second, format!("{}-3", first.strip_suffix("-0").unwrap()));
    assert_eq!(
        (&variables["DW_JOB_XFS"], &variables["DW_JOBS"]),
        (second, &format!("scratch:{first},second:{second}"))
    );
    job.site.cluster.mend("spared");
    job.complete(&[], State::DataOut);
    job.check_landed(&["out/rabbit0-0/mesh", "out/rabbit1-0/mesh"]);
    job.finish();
}

#[test]
fn a_failed_container_does_not_keep_the_copy_out_from_running() {
    let Some(mut job) = Job::new("boxed", &[GFS2, COPY_IN, COPY_OUT, "container name=box profile=pods"])
    else {
        return;
    };
    job.enter(&["compute0"], State::PreRun);
    job.site.cluster.fail_container("boxed");
    job.enter(&[], State::PostRun);
    assert_eq!(until_troubled(&mut job.dws, "boxed").directive, Some(3));
    job.force(&["compute0"]);
    job.complete(&[], State::DataOut);
    job.check_landed(&["out/rabbit0-0/mesh"]);
    job.finish();
}

#[test]
fn a_fenced_node_does_not_keep_the_copy_out_from_running() {
    let Some(site) = Site::conforming(true) else { return };
    let mut job = Job::on(site, Site::open, "fenced", &[GFS2, COPY_IN, COPY_OUT]);
    job.complete(&["compute0", "compute1"], State::PreRun);
    job.site.cluster.set_link_status("compute1", "Fenced");
    job.dws.until("the fence", |seen| seen.machine.topology.rabbits()[0].unlinked.len() == 1);
    job.enter(&[], State::PostRun);
    wait_for("the unmounts", || {
        (job.mounts() == ["compute0 0 unmounted", "compute1 0 unmounted"]).then_some(())
    });
    until_waiting(&mut job.dws, "fenced", "pending unmount");
    job.force(&["compute0"]);
    job.complete(&[], State::DataOut);
    assert_eq!(job.outcomes(), ["Success"; 2]);
    job.site.cluster.set_link_status("compute1", "Ready");
    job.finish();
}

#[test]
fn lustre_on_a_node_with_no_rabbit_is_copied_out() {
    let directives = [
        LUSTRE,
        "copy_in source=@/in/ destination=$DW_JOB_wide/",
        "copy_out source=$DW_JOB_wide/ destination=@/out",
    ];
    let Some(mut job) = Job::new("external", &directives) else { return };
    let nodes = ["compute0", EXTERNAL_NODE];
    job.enter(&nodes, State::PostRun);
    job.dws.until_workflow("external", |it| it.status == Status::Unconfirmed);
    let unmounted = ["compute-far 0 unmounted", "compute0 0 unmounted"];
    wait_for("NNF to wait in vain", || {
        let message = job.stored("workflows", "external")["status"]["message"].take();
        (job.mounts() == unmounted && message == "DW Directive 0: pending unmount").then_some(())
    });
    job.force(&nodes);
    job.complete(&[], State::DataOut);
    assert_eq!(job.movements(State::DataOut), ["nnf-dm-system/external-2 VOLUME-0/ @/out Success"]);
    job.check_landed(&["out/mesh"]);
    job.finish();
}

#[test]
fn a_failed_copy_of_the_jobs_own_outlasts_its_copy_out() {
    let directives =
        [&format!("{GFS2} requires=copy-offload"), COPY_IN, COPY_OUT, "container name=box profile=no-pods"];
    let Some(mut job) = Job::new("offload", &directives) else { return };
    job.complete(&["compute0"], State::PreRun);
    assert_eq!(job.dws.workflows["offload"].variables["DW_REQUIRES"], "copy-offload");
    job.site.cluster.fail_offloaded_copy("offload");
    job.enter(&[], State::PostRun);
    until_troubled(&mut job.dws, "offload");
    job.force(&["compute0"]);
    job.enter(&[], State::DataOut);
    assert_eq!(
        until_troubled(&mut job.dws, "offload").message,
        "a copy that the job asked for failed: quota exceeded"
    );
    assert_eq!(job.outcomes(), ["Success"]);
    assert!(
        matches!(job.dws.try_to("offload", Action::Retry), Err(Fault::Refused(why)) if why.starts_with("only the job"))
    );
    job.finish();
}

#[test]
fn the_token_costs_one_request_however_many_ask_and_is_in_no_record() {
    let Some(site) = Site::conforming(false) else { return };
    let proxy = Proxy::to(&site.cluster);
    let directives = [&format!("{GFS2} requires=user-container-auth"), "container name=box profile=no-pods"];
    let mut job = Job::on(site, |site| site.open_through(&proxy), "trusted", &directives);
    job.complete(&["compute0"], State::PreRun);
    let backend = &*job.dws.backend;
    let ask = || backend.apply(&Order::Workflow("trusted".into(), Action::Token)).unwrap();
    let replies = std::thread::scope(|scope| {
        let askers = [(); 20].map(|()| scope.spawn(|| Vec::from_iter(std::iter::repeat_with(ask).take(500))));
        askers.map(|asker| asker.join().unwrap()).concat()
    });
    let Reply::Token(Some(token)) = &replies[0] else { panic!("{:?}", replies[0]) };
    assert!(!token.is_empty() && replies.iter().all(|reply| *reply == replies[0]));
    assert_eq!(proxy.requests().iter().filter(|request| request.target.contains("/secrets/")).count(), 1);
    let records = job.dws.act("trusted", Action::Collect);
    assert!(!format!("{:?} {records:?}", job.dws.workflows).contains(token));
    job.finish();
}
