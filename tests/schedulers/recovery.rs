//! Restarts, reloads and files that are not there yet.

use std::fs;
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::sandbox::{Sandbox, Setup, crowd};

on!([fluxion] + [slurm, fluxion_on_dws]: a_crowd_survives_reloads_restarts_and_cancels);
on!([slurm] + [fluxion]: jobs_wait_for_a_mapping_that_is_missing_or_half_written, a_bad_configuration_leaves_the_old_one_running);

const SCRATCH: &str = "jobdw type=xfs capacity=1GiB name=work";

fn a_crowd_survives_reloads_restarts_and_cancels(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    sandbox.create("data", "gfs2", "compute5");
    let script = r#"test -n "$DW_JOB_work$DW_PERSISTENT_data"; echo ran"#;
    let mut jobs = sandbox.job(SCRATCH).script(script).submit_many(crowd() * 4 / 5);
    jobs.extend(sandbox.job("persistentdw name=data").script(script).submit_many(crowd() / 5));
    let (mut random, mut cancelled, mut controller) = (fastrand::Rng::with_seed(5), Vec::new(), None);
    for round in 0..crowd() / 8 {
        let finished = || jobs.iter().filter(|job| !job.output().is_empty()).count();
        sandbox.until("more jobs have run", || finished() >= round * 5);
        cancelled.push(random.usize(..jobs.len()));
        jobs[cancelled[round]].cancel();
        match (sandbox.setup.flux, round % 5) {
            (true, _) => drop(sandbox.admin("flux jobtap load --remove=libwarren.so \"$WARREN_LIBRARY\"")),
            (false, 3) if round == 3 || crowd() > 100 => {
                controller = Some(restart_slurmctld(&sandbox, controller.take()))
            }
            // From 23.11 it times out if it has to wait for a late hook.
            (false, _) => {
                sandbox.until("Slurm has reconfigured", || sandbox.try_as(None, "scontrol reconfigure").ok)
            }
        }
    }
    if !sandbox.setup.flux {
        hurry_slurm_through_its_queue(&sandbox);
    }
    sandbox.drain();
    for (position, job) in jobs.iter().enumerate() {
        assert!(
            job.output() == "ran\n" || cancelled.contains(&position),
            "job {} gave {:?}: {}",
            job.id,
            job.output(),
            job.why()
        );
    }
    if sandbox.setup.flux {
        let events = "for id in $(flux jobs -c 0 -ano '{id}'); do flux job eventlog $id | cut -d' ' -f2 | grep -E '^(pro|epi)log-' | sort | xargs; done | sort -u";
        let whole = ["epilog-finish epilog-start", "epilog-finish epilog-start prolog-finish prolog-start"];
        assert!(sandbox.sh(events).lines().all(|job| whole.contains(&job)), "{}", sandbox.sh(events));
    }
    sandbox.admin("warren destroy data");
    sandbox.drain();
    sandbox.assert_nothing_is_left();
    drop(controller);
}

/// Cuts short the waits that Slurm itself imposes after a restart, as an administrator would.
pub fn hurry_slurm_through_its_queue(sandbox: &Sandbox) {
    sandbox.until("the queue is empty", || {
        let queue = sandbox.try_as(None, "squeue -ho '%i %T %r %M %S'").text;
        for job in queue.lines() {
            let remedy = match job.split(' ').collect::<Vec<_>>()[..] {
                // A job that was staged in is delayed by a minute, and one that was requeued by two. Warren's
                // parked jobs have no start time.
                [id, "PENDING", "BeginTime", _, start] if start != "Unknown" => {
                    format!("scontrol update JobId={id} StartTime=now")
                }
                // Slurm finds a launch that it lost only when the node registers, 20 seconds on or later.
                [_, "RUNNING", _, elapsed, ..] if elapsed > "0:20" => "scontrol reconfigure".into(),
                _ => continue,
            };
            sandbox.try_as(None, &remedy);
        }
        queue.is_empty()
    });
}

/// Stops the controller that the sandbox or this test started, and starts another.
pub fn restart_slurmctld(sandbox: &Sandbox, ours: Option<Daemon>) -> Daemon {
    sandbox.admin("pid=$(cat \"$(dirname \"$SLURM_CONF\")/slurmctld.pid\"); scontrol shutdown slurmctld || true; echo $pid >old-pid");
    ours.into_iter().for_each(|mut ours| _ = ours.0.wait());
    sandbox.until("slurmctld has stopped", || !sandbox.try_as(None, "kill -0 $(cat old-pid)").ok);
    let start = "PATH=$PATH:/usr/sbin; exec slurmctld -D >>\"$(dirname \"$SLURM_CONF\")/slurmctld.log\" 2>&1";
    let controller = Daemon(sandbox.command(None, start).stdin(Stdio::null()).spawn().unwrap());
    sandbox.until("slurmctld is back", || sandbox.attempt("squeue").ok);
    controller
}

/// A process that a test started, which ends with the test.
pub struct Daemon(pub Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
            let _ = self.0.wait();
        }
    }
}

fn jobs_wait_for_a_mapping_that_is_missing_or_half_written(setup: Setup) {
    let Some(sandbox) = setup.keys("mapping = '{home}late.json'").start() else { return };
    let job = sandbox.job(SCRATCH).submit();
    job.waits_for("late.json");
    assert!(sandbox.job("").submit().ends());
    assert!(sandbox.refusal("warren doctor").contains("late.json"));

    let whole = sandbox.admin("cat \"$(dirname \"$WARREN_CONFIG\")/mapping.json\"");
    fs::write(sandbox.path("late.json"), &whole[..whole.len() / 2]).unwrap();
    job.waits_for("not a whole rabbit mapping");
    fs::write(sandbox.path("late.json"), whole).unwrap();
    job.succeeds();
    sandbox.finish();
}

fn a_bad_configuration_leaves_the_old_one_running(setup: Setup) {
    let Some(sandbox) =
        setup.keys("tc_timeout = 11\npresets.small = '#DW jobdw type=xfs capacity=1GiB name=small'").start()
    else {
        return;
    };
    let file =
        sandbox.either("\"$(dirname \"$WARREN_CONFIG\")/flux/conf.d/sandbox.toml\"", "\"$WARREN_CONFIG\"");
    let with_preset =
        sandbox.either("flux run -S dw=small printenv DW_JOB_small", "srun --bb=small printenv DW_JOB_small");
    sandbox.admin(&format!("sed -i 's/^tc_timeout.*/tc_timeout = \"soon\"/' {file}"));
    let error = sandbox.refusal(sandbox.either("flux config reload", "warren doctor"));
    assert!(error.contains("rabbit.tc_timeout") && error.contains("soon"), "{error}");
    sandbox.sh(with_preset);

    sandbox.admin(&format!(
        "sed -i 's/^tc_timeout.*/tc_timout = 5/; s/^small =/tiny =/' {file}; {}",
        sandbox.either("flux config reload", "true")
    ));
    sandbox.until("it is in force", || {
        sandbox.attempt("warren doctor").text.contains("the nearest known key is tc_timeout")
    });
    assert!(sandbox.refusal(with_preset).contains("small"));

    if !sandbox.setup.flux {
        sandbox.admin("mv \"$WARREN_CONFIG\" away.toml");
        let job = sandbox.job(SCRATCH).submit();
        job.waits_for("its configuration");
        assert!(sandbox.job("").submit().ends());
        sandbox.admin("mv away.toml \"$WARREN_CONFIG\"");
        job.succeeds();
    }
    sandbox.finish();
}
