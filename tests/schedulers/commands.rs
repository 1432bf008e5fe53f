//! The reporting commands, inside each scheduler, and the manual's examples.

use std::path::Path;

use serde_json::{Value, json};

use crate::manual::examples;
use crate::sandbox::Setup;

on!([fluxion, slurm]: the_commands_explain_the_machine);
on!([slurm] + [fluxion]: the_users_guide_runs);
// tests/install.rs runs it on Flux.
on!([] + [slurm]: the_demo_runs);

fn the_commands_explain_the_machine(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    assert!(
        sandbox
            .sh(sandbox.either("flux alloc -N1 warren doctor", "srun warren doctor"))
            .contains("ok: Warren")
    );
    sandbox.create("data", "gfs2", "compute[4-5]");
    let plan = |nodes| {
        let shown = sandbox.attempt(&format!("warren plan --json -N{nodes} --dw 'persistentdw name=data'"));
        serde_json::from_str::<Value>(&shown.text).unwrap()
    };
    assert_eq!(
        (&plan(2)["verdict"], &plan(2)["nodes"]),
        (&json!("run"), &json!(["compute4", "compute5", "compute6", "compute7"]))
    );
    assert_eq!(plan(2)["excluded"][0]["nodes"], json!(["compute0", "compute1", "compute2", "compute3"]));
    let refusal = sandbox.job("persistentdw name=data").nodes(3).refusal();
    assert!(
        plan(3)["verdict"] == "refuse" && refusal.contains(plan(3)["reason"].as_str().unwrap()),
        "{refusal}"
    );

    let job = sandbox
        .job("persistentdw name=data; jobdw type=xfs capacity=1TiB name=work")
        .nodes(2)
        .until("gate")
        .submit();
    job.starts();
    assert_eq!(plan(2)["reason"], format!("waiting for volume data, behind job {}", job.id));
    let volumes = sandbox.json("volumes");
    assert_eq!((&volumes[0]["slices"], &volumes[0]["users"]), (&json!({ "rabbit1": 2 }), &json!([job.id])));
    assert_eq!((&volumes[1]["name"], &volumes[1]["persistent"]), (&json!("work"), &json!(false)));
    assert!(sandbox.sh("warren rabbits").contains("[##..................]  2TiB of 30TiB"));
    assert!(sandbox.sh("warren metrics").contains("warren_jobs{state=\"Running\"} 1"));
    assert!(sandbox.try_as(None, &format!("warren release {}", job.id)).text.contains("is running"));
    assert!(sandbox.admin("warren destroy data").contains(&format!("job {} (Running): goes first", job.id)));
    assert_eq!(
        sandbox.sh("warren jobs | true; warren why 0 2>&1 | grep -c \"$(printf '\\033')\" || true"),
        "0"
    );

    sandbox.open("gate");
    let progress = sandbox.sh(&format!("warren why --watch {}", job.id));
    assert!(["Done", "Proposal 0", "Teardown "].iter().all(|words| progress.contains(words)), "{progress}");
    sandbox.drain();
    assert_eq!(sandbox.volumes(), [""; 0]);
    assert!(sandbox.sh("warren metrics").contains("warren_state_passes_total{state=\"Teardown\"} 3"));
    sandbox.finish();
}

fn repository(path: &str) -> String {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path).display().to_string()
}

fn the_demo_runs(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    sandbox.admin(&format!("cp -R '{}' . && chmod -R a+rX examples", repository("examples")));
    let shown = sandbox.sh("examples/demo");
    assert!(shown.contains("ran on compute") && shown.contains("Hello from the second rabbit"), "{shown}");
    sandbox.finish();
}

/// Its `sh` blocks, in order, but for those of the other scheduler.
fn the_users_guide_runs(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    let mut ours = examples("docs/users.md", "sh");
    ours.retain(|block| !block.starts_with(sandbox.either("# Slurm", "# Flux")));
    assert!(ours.len() > 3);
    sandbox.sh(&ours.concat());
    sandbox.until("the volume has gone", || sandbox.volumes().is_empty());
    sandbox.drain();
    assert_eq!(sandbox.sh("sort sweep/*/*/found"), "apple\npear");
    assert_eq!(sandbox.sh("cat 'my checkpoints'/[01]/log"), ["step"; 4].join("\n"));
    assert_eq!(sandbox.sh("cat pipeline/*/final"), "APPLE\nPEAR\nAPPLE\nPEAR");
    assert_eq!(sandbox.sh("cat results/*/sorted"), "apple\npear\napple\npear");
    assert_eq!(
        sandbox.json("jobs --all").as_array().unwrap().iter().filter(|job| job["state"] != "Done").count(),
        0
    );
    assert_eq!(sandbox.volumes(), [""; 0]);
}
