//! A long queue under Flux follows the rabbits without being rewritten.

use serde_json::Value;
use warren::internals::model::NodeSet;

use crate::flux::{start_with_chassis, start_with_fluxion};
use crate::job::{Job, per_rabbit};
use crate::sandbox::{Sandbox, Setup};

on!([fluxion]: a_long_queue_follows_the_rabbits_without_being_rewritten, nodes_are_marked_in_a_sites_own_graph);

/// Warren's measure of a long queue.
const LONG: usize = 100;
/// Four of these fill two thirds of a rabbit.
const SCRATCH: &str = "jobdw type=raw capacity=1GiB name=work";

fn a_long_queue_follows_the_rabbits_without_being_rewritten(setup: Setup) {
    let Some(sandbox) = start_with_fluxion(setup.options("--capacity=6GiB")) else { return };
    sandbox.job("create_persistent type=xfs capacity=3GiB name=ballast").on("compute0").submit().succeeds();
    sandbox.admin("flux queue stop");
    sandbox.job(SCRATCH).until("never").submit_many(LONG + 20);
    sandbox.until("all are queued", || sandbox.sh("flux job stats | jq .job_states.sched") == "120");

    let is_let_go = |job: &Job| sandbox.sh(&format!("flux job wait-event {} priority", job.id));
    let urgent = || sandbox.job(SCRATCH).option("--urgency=31", "").until("gate").submit();
    let last = urgent();
    is_let_go(&last);
    let updates =
        |job: &Job| sandbox.sh(&format!("flux job eventlog {}", job.id)).matches("jobspec-update").count();
    assert!(sandbox.sh(&format!("flux job info {} jobspec", last.id)).contains("^warren-closed"));

    // Freed space reaches the front of the queue.
    sandbox.admin("warren destroy ballast");
    sandbox.until("the front has the nodes", || narrowed(&sandbox) <= 21);
    assert_eq!((updates(&last), narrowed(&sandbox)), (1, 21));

    sandbox.admin(r#"flux jobtap load --remove=libwarren.so "$WARREN_LIBRARY""#);
    sandbox.until("the rest have caught up", || narrowed(&sandbox) == 0);
    let later = urgent();
    is_let_go(&later);
    sandbox.admin("warren disable rabbit0 --reason fan");
    sandbox.until("the nodes are marked", || marked(&sandbox) == "0-3");
    assert_eq!(updates(&later), 1);

    last.cancel();
    sandbox.admin("flux queue start");
    sandbox.until("the other rabbit is full", || sandbox.sh("flux job stats | jq .job_states.run") == "4");
    assert_eq!(per_rabbit(&later.starts().nodes()), [0, 1]);
    assert!(sandbox.job("").on("compute0").submit().ends(), "other jobs keep its nodes");

    sandbox.admin("flux queue stop; flux module remove sched-fluxion-qmanager; flux module remove -f sched-fluxion-feasibility");
    sandbox.admin("flux module reload sched-fluxion-resource; flux module load sched-fluxion-qmanager");
    sandbox.until("the nodes are marked again", || marked(&sandbox) == "0-3");
    sandbox.admin("flux queue start; warren enable rabbit0");
    sandbox.until("both rabbits are full", || sandbox.sh("flux job stats | jq .job_states.run") == "8");
    sandbox.until("the marks are gone", || marked(&sandbox).is_empty());

    // With no rabbit left, Fluxion would deny a job that was not parked in time.
    sandbox.admin("warren disable rabbit0 --reason fan; warren disable rabbit1 --reason fan");
    sandbox.until("every node is marked", || marked(&sandbox) == "0-7");
    sandbox.open("gate");
    later.succeeds();
    assert_eq!(sandbox.sh("flux job stats | jq .failed"), "0");
    sandbox.admin("flux cancel --all --quiet");
    sandbox.finish();
}

fn nodes_are_marked_in_a_sites_own_graph(setup: Setup) {
    let Some(sandbox) = start_with_chassis(setup) else { return };
    sandbox.admin("flux queue stop");
    sandbox.job(SCRATCH).submit_many(LONG);
    sandbox.admin("warren disable rabbit1 --reason fan");
    sandbox.until("the nodes are marked", || marked(&sandbox) == "4-7");
    sandbox.admin("warren enable rabbit1");
    sandbox.until("the marks are gone", || marked(&sandbox).is_empty());
    sandbox.admin("flux cancel --all --quiet");
    sandbox.finish();
}

/// How many jobs have a list of ranks in their constraints.
fn narrowed(sandbox: &Sandbox) -> usize {
    let jobspecs = r#"flux python -c 'import flux
handle = flux.Flux()
for job in handle.rpc("job-manager.list", {"max_entries": 0}).get()["jobs"]:
    print(handle.rpc("job-manager.getattr", {"id": job["id"], "attrs": ["jobspec"]}).get_str())'"#;
    sandbox.sh(jobspecs).lines().filter(|jobspec| jobspec.contains(r#""ranks""#)).count()
}

/// The ranks that have Warren's property in Fluxion.
fn marked(sandbox: &Sandbox) -> String {
    let find = r#"flux python -c 'import flux
print(flux.Flux().rpc("sched-fluxion-resource.find", {"criteria": "property=warren-closed", "format": "jgf"}).get_str())'"#;
    let found: Value = serde_json::from_str(&sandbox.sh(find)).unwrap();
    let vertices = found["R"]["graph"]["nodes"].as_array().into_iter().flatten();
    let ranks = vertices.filter_map(|vertex| Some(vertex["metadata"]["rank"].as_u64()? as usize));
    ranks.collect::<NodeSet>().to_string()
}
