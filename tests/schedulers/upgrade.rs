//! From the last release, with jobs queued and running. `WARREN_LAST_RELEASE` is the directory of its build.

use crate::cluster::skip;
use crate::sandbox::{Setup, WARREN, library};

on!([fluxion, slurm]: queued_and_running_jobs_carry_over);

fn queued_and_running_jobs_carry_over(mut setup: Setup) {
    let Some(programs) = std::env::var_os("WARREN_LAST_RELEASE") else {
        return skip("WARREN_LAST_RELEASE does not name a build of the last release");
    };
    setup.programs = Some(programs.into());
    let Some(sandbox) = setup.start() else { return };
    sandbox.create("data", "xfs", "compute4");
    let running = sandbox.job_with_results("gate").submit();
    let holder = sandbox.job("persistentdw name=data").until("gate").submit();
    holder.starts();
    let waiter = sandbox.job("persistentdw name=data").submit();
    waiter.waits_for("job");
    let held = sandbox.job("jobdw type=xfs capacity=1GiB name=work").held().submit();
    sandbox.until_exists("begun-gate");

    // A package replaces files by renaming. Slurm's set-up is left as it was, with only the timer.
    let replace = r#"replace() { install "$1" "$2.new"; mv "$2.new" "$2"; }"#;
    let load = sandbox.either(
        r#"new=$(dirname "$WARREN_LIBRARY")/new; install -D "$WARREN_LIBRARY" "$new/libwarren.so"
           flux jobtap load --remove=libwarren.so "$new/libwarren.so""#,
        "",
    );
    let library = library();
    sandbox.admin(&format!(
        "{replace}; replace {library:?} \"$WARREN_LIBRARY\"; replace {WARREN:?} \"$WARREN_COMMAND\"; {load}"
    ));
    sandbox.until("the new release answers", || {
        sandbox.json("doctor")["advice"].is_array() && running.is_in("Running")
    });

    let later = sandbox.job("persistentdw name=data").submit();
    held.hold(false);
    sandbox.open("gate");
    for job in [&running, &holder, &waiter, &held, &later] {
        assert_eq!(job.succeeds().why()["notes"], serde_json::json!([]));
    }
    assert_eq!([waiter.nodes(), later.nodes()].map(|nodes| crate::job::per_rabbit(&nodes)), [[0, 1]; 2]);
    sandbox.assert_results_were_copied("gate");
    sandbox.finish();
}
