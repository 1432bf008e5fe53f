//! Hosts that crash, reboot or are cut off.

use warren::internals::lifecycle::State;

use crate::cluster::{EVERY, Fault};
use crate::hosts::MANAGEMENT;
use crate::job::Job;
use crate::sandbox::{Sandbox, Setup};

on!([] + [slurm_hosts, flux_hosts, slurm_hosts_on_dws, flux_hosts_on_dws]: a_job_loses_a_node_and_keeps_its_results);
on!([] + [slurm_nodes, flux_nodes]: results_on_a_dead_nodes_disk_are_kept_until_it_is_back);
on!([] + [slurm_hosts, flux_hosts, slurm_nodes, flux_nodes]: the_management_host_crashes_under_running_and_waiting_jobs);
on!([] + [slurm_hosts_on_dws, flux_hosts_on_dws]: the_management_host_crashes_in_each_state);

impl Sandbox {
    /// On the first rabbit's nodes. It writes a result, keeps its volume busy, and runs until the gate `name` opens.
    fn start_writer(&self, name: &str) -> Job<'_> {
        let to = if self.dws.is_some() { "/lus/global".into() } else { self.path(&format!("out-{name}")) };
        let directives = format!(
            "jobdw type=xfs capacity=1GiB name=work; copy_out source=$DW_JOB_work/ destination={}",
            to.display()
        );
        let task = format!(
            r#"exec 3>"${{DW_JOB_work:?}}/result"; hostname >&3; touch {name}-$(hostname); until [ -e {name} ]; do sleep 0.2; done"#
        );
        let script = self.either(task.clone(), format!("srun sh -ec '{task}'"));
        let job =
            self.job(&directives).on("compute[0-1]").option("", "--no-requeue").script(&script).submit();
        self.until("it has written", || {
            [0, 1].iter().all(|n| self.path(&format!("{name}-compute{n}")).exists())
        });
        job
    }

    #[track_caller]
    fn await_results(&self, job: &Job, name: &str) {
        self.until("Warren is done with the job", || job.why()["at_rest"] == true);
        assert!(job.why()["timings"].to_string().contains("DataOut") && !job.is_in("Kept"), "{}", job.why());
        if self.dws.is_none() {
            assert_eq!(self.sh(&format!("cat out-{name}/*/result")), "compute0\ncompute1");
        }
    }

    /// The nodes that are down or drained.
    pub fn unavailable(&self) -> String {
        let listing = self
            .either("flux resource list -s down -no {nodelist}", "sinfo -h -t down,drain,no_respond -o %N");
        self.try_as(None, listing).text
    }

    /// As an administrator does for the one node that was at fault.
    pub fn return_to_service(&self, node: &str) {
        self.until(&format!("{node} is back"), || {
            let resume = self.either(
                format!("flux resource undrain {node}"),
                format!("scontrol update NodeName={node} State=RESUME"),
            );
            self.try_as(None, &resume);
            self.unavailable().is_empty()
        });
    }

    fn runs_a_job_on_every_node(&self) {
        let job = self.job("jobdw type=xfs capacity=1GiB name=work").nodes(4).submit();
        job.succeeds();
    }

    fn crash_and_boot_management(&self) {
        self.power("--crash", MANAGEMENT);
        self.power("--boot", MANAGEMENT);
        self.until("Warren is back", || self.json("rabbits").is_array());
        // Slurm may have saved it before it was cancelled.
        self.until("no mark is queued", || self.try_as(None, self.either("true", "scancel --name=mark")).ok);
    }

    /// After a crash, Slurm may show a job as staging out for this long.
    fn shorten_a_lost_stage_out(&self) {
        self.admin(self.either("true", "echo MinJobAge=20 >>/etc/slurm/slurm.conf"));
    }

    /// Waits until the scheduler has the queue on disk. It would forget a job that it had not saved.
    pub fn save_the_queue(&self) {
        if self.setup.flux {
            return drop(self.admin("flux kvs put --sync saved=1"));
        }
        let name = format!("mark{}", fastrand::u32(..));
        self.job("").held().option("", &format!("--job-name=mark --comment={name}")).submit().cancel();
        self.until("the queue is saved", || {
            self.try_as(None, &format!("grep -q {name} \"$(sed -n s/^StateSaveLocation=//p \"${{SLURM_CONF:-/etc/slurm/slurm.conf}}\")/job_state\"")).ok
        });
    }
}

fn a_job_loses_a_node_and_keeps_its_results(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    let bystander =
        sandbox.job("jobdw type=xfs capacity=1GiB name=work").on("compute2").until("end").submit();
    bystander.starts();
    let link = |state| drop(sandbox.admin_on("compute1", &format!("ip link set eth0 {state}")));
    // The stand-in does not see the hosts, so it is told which one answers no more.
    let is_lost = |node: &str| {
        for (dws, state) in sandbox.dws.iter().flat_map(|dws| [(dws, State::PostRun), (dws, State::Teardown)])
        {
            dws.cluster.inject(EVERY, state, Fault::Node(node.into()));
        }
    };
    let is_back = |node| {
        sandbox.dws.iter().for_each(|dws| dws.cluster.heal());
        sandbox.return_to_service(node);
    };

    // The first node has the batch script, or the first shell.
    for node in ["compute1", "compute0"] {
        let job = sandbox.start_writer(&format!("crash-{node}"));
        is_lost(node);
        sandbox.power("--crash", node);
        sandbox.await_results(&job, &format!("crash-{node}"));
        assert_eq!(sandbox.unavailable(), node);
        sandbox.power("--boot", node);
        is_back(node);
    }

    let job = sandbox.start_writer("reboot");
    sandbox.power("--crash", "compute1");
    sandbox.power("--boot", "compute1");
    // Slurm does not notice so quick a reboot, and srun may wait for the lost task until the owner gives up.
    if !sandbox.setup.flux {
        job.cancel();
    }
    sandbox.await_results(&job, "reboot");
    assert!(["", "compute1"].contains(&sandbox.unavailable().as_str()));
    is_back("compute1");

    // The job's task lives on, with its volume busy.
    let job = sandbox.start_writer("cut");
    is_lost("compute1");
    link("down");
    sandbox.await_results(&job, "cut");
    assert_eq!(sandbox.unavailable(), "compute1");
    link("up");
    sandbox.open("cut");
    is_back("compute1");

    // The job ends while the node is away, and the node is back before anyone gives up on it.
    let job = sandbox.start_writer("brief");
    link("down");
    sandbox.open("brief");
    sandbox.until("its task has ended", || !sandbox.try_on("compute1", None, "pgrep -f 'e brie[f]'").ok);
    link("up");
    sandbox.await_results(&job, "brief");
    assert!(["", "compute1"].contains(&sandbox.unavailable().as_str()));
    is_back("compute1");

    assert!(bystander.is_in("Running"));
    sandbox.open("end");
    bystander.succeeds();
    sandbox.runs_a_job_on_every_node();
    sandbox.finish();
}

fn results_on_a_dead_nodes_disk_are_kept_until_it_is_back(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    let bystander =
        sandbox.job("jobdw type=xfs capacity=1GiB name=work").on("compute2").until("end").submit();
    bystander.starts();
    // The first node has the batch script, or the first shell.
    for node in ["compute1", "compute0"] {
        let job = sandbox.start_writer(node);
        sandbox.power("--crash", node);
        job.reaches("Kept");
        assert_eq!(sandbox.unavailable(), node);
        sandbox.power("--boot", node);
        sandbox.return_to_service(node);
        sandbox.until("the copy is tried again", || {
            sandbox.attempt(&format!("warren copy-out retry {}", job.id));
            job.why()["at_rest"] == true && !job.is_in("Kept")
        });
        sandbox.await_results(&job, node);
    }
    assert!(bystander.is_in("Running"));
    sandbox.open("end");
    bystander.succeeds();
    sandbox.runs_a_job_on_every_node();
    sandbox.finish();
}

/// Cuts short the minutes for which Slurm holds a job back after a restart, as an administrator may.
fn await_rest(sandbox: &Sandbox, job: &Job) {
    let id = &job.id;
    let hurry = format!(
        "squeue -ho '%r %S' -j {id} | grep 'BeginTime [0-9]' && scontrol update JobId={id} StartTime=now"
    );
    sandbox.until(&format!("job {id} is at rest"), || {
        sandbox.try_as(None, sandbox.either("true", &hurry));
        job.why()["at_rest"] == true
    });
}

fn the_management_host_crashes_under_running_and_waiting_jobs(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    sandbox.shorten_a_lost_stage_out();
    sandbox.create("data", "xfs", "compute2");
    let script =
        r#"echo kept >"${DW_PERSISTENT_data:?}/note"; touch noted; until [ -e gate ]; do sleep 0.2; done"#;
    let holder = sandbox.job("persistentdw name=data").script(script).submit();
    let waiter =
        sandbox.job("persistentdw name=data").script(r#"cat "${DW_PERSISTENT_data:?}/note""#).submit();
    let writer = sandbox.start_writer("gate");
    sandbox.until("the note is written", || sandbox.path("noted").exists());
    waiter.waits_for("behind job");
    sandbox.save_the_queue();

    sandbox.crash_and_boot_management();
    sandbox.open("gate");
    sandbox.await_results(&writer, "gate");
    [&holder, &waiter].into_iter().for_each(|job| await_rest(&sandbox, job));
    assert_eq!(waiter.output(), "kept\n");
    sandbox.until("every node is up", || sandbox.unavailable().is_empty());

    // Slurm would otherwise come back with those jobs still running, and their nodes taken.
    sandbox.drain();
    sandbox.save_the_queue();

    // The scheduler may forget this job, but it ran.
    let writer = sandbox.start_writer("unsaved");
    sandbox.crash_and_boot_management();
    sandbox.open("unsaved");
    sandbox.await_results(&writer, "unsaved");
    // This takes the forgotten job's id, for which Slurm would drain a node that still has it.
    sandbox.save_the_queue();
    sandbox.until("every node is up", || sandbox.unavailable().is_empty());
    sandbox.runs_a_job_on_every_node();
    sandbox.finish();
}

fn the_management_host_crashes_in_each_state(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    let directives = "jobdw type=xfs capacity=1GiB name=work; copy_in source=/lus/global/in destination=$DW_JOB_work/; \
                      copy_out source=$DW_JOB_work/ destination=/lus/global/out";
    sandbox.shorten_a_lost_stage_out();
    for state in State::ALL {
        sandbox.cluster().inject(EVERY, state, Fault::Hang);
        let job = sandbox.job(directives).nodes(2).script("echo ran").submit();
        job.reaches(&state.to_string());
        sandbox.save_the_queue();
        sandbox.crash_and_boot_management();
        sandbox.cluster().heal();
        await_rest(&sandbox, &job);
        let (ran, copied) =
            (job.output().contains("ran"), job.why()["timings"].to_string().contains("DataOut"));
        // Flux gives up on a job whose nodes' prolog was cut short.
        let may_fail = sandbox.setup.flux && (State::Setup..=State::PreRun).contains(&state);
        assert!((ran && copied) || (!ran && may_fail), "after a crash in {state}: {}", job.why());
        sandbox.assert_nothing_is_left();
        sandbox.until("every node is up", || sandbox.unavailable().is_empty());
    }
    sandbox.runs_a_job_on_every_node();
    sandbox.finish();
}
