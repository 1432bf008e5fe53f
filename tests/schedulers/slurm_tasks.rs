//! How Slurm's tasks get their variables.

use crate::hosts::MANAGEMENT;
use crate::recovery::restart_slurmctld;
use crate::sandbox::{Sandbox, Setup};

on!([slurm] + [slurm_on_dws, slurm_hosts]: every_task_gets_its_own_jobs_variables_from_the_plugin);
on!([] + [slurm]: a_site_with_only_the_task_prolog_works_and_is_told_what_it_would_gain);
on!([] + [slurm_hosts]: tasks_get_their_variables_and_storage_under_job_container_tmpfs);

const SCRATCH: &str = "jobdw type=xfs capacity=1GiB name=work";
const PRINT: &str = "/usr/bin/printenv DW_JOB_work";

impl Sandbox {
    /// Checks the tasks of batch jobs, of `srun --bb`, and of the steps under `salloc`.
    fn assert_tasks_get_their_variables(&self) {
        let script = format!(
            r#"srun --export=HINT {PRINT}
            sbatch -Q --output=plain --wrap='env | grep -c ^DW_ || true'
            sbatch -Q --output=other --bb='#DW jobdw type=xfs capacity=1GiB name=next' --wrap='env | grep -o "^DW_JOB_[a-z]*="'"#
        );
        assert!(self.job(SCRATCH).script(&script).submit().succeeds().output().starts_with('/'));
        for command in [
            format!("srun -Q -N2 --bb='#DW {SCRATCH}' {PRINT}"),
            format!("salloc -Q -N2 --bb='#DW {SCRATCH}' srun --export=HINT {PRINT}"),
        ] {
            assert_eq!(
                self.sh(&command).lines().filter(|line| line.starts_with('/')).count(),
                2,
                "{command}"
            );
        }
        self.drain();
        assert_eq!([self.read("plain"), self.read("other")], ["0\n", "DW_JOB_next=\n"]);
    }
}

fn every_task_gets_its_own_jobs_variables_from_the_plugin(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    sandbox.assert_tasks_get_their_variables();

    // A step that begins with nothing of the job's, as from a login. Then a plain allocation inside this one.
    let shell = format!(
        r#"{PRINT}; env -i SLURM_CONF="${{SLURM_CONF:-/etc/slurm/slurm.conf}}" "$(command -v srun)" --jobid=$SLURM_JOB_ID {PRINT}
           salloc -Q {PRINT} || echo none"#
    );
    let printed = sandbox.sh(&format!("salloc -Q --bb='#DW {SCRATCH}' sh -ec '{shell}'"));
    let lines = Vec::from_iter(printed.lines());
    assert!(lines[0].starts_with('/') && lines[1].starts_with('/') && lines[2] == "none", "{printed}");

    // The variable claims directives for a job that has none.
    let script = format!("SLURM_WARREN_JOB=$SLURM_JOB_ID srun {PRINT}");
    let job = sandbox.job("").script(&script).submit();
    assert!(!job.ends() && job.output().contains("warren: cannot give this task its variables"));
    assert_eq!(sandbox.sh("sinfo -ht drain -o %N"), "");
    sandbox.finish();
}

fn a_site_with_only_the_task_prolog_works_and_is_told_what_it_would_gain(setup: Setup) {
    let Some(sandbox) = setup.start() else { return };
    sandbox.admin(r#"rm "$(dirname "$SLURM_CONF")/plugstack.conf""#);
    assert!(sandbox.refusal("warren doctor").contains("plugstack.conf does not load Warren"));

    let [config, warren] = ["WARREN_CONFIG", "WARREN_COMMAND"].map(|name| sandbox.variable(name));
    let script = include_str!("../../etc/slurm/task-prolog")
        .replace("exec warren", &format!("WARREN_CONFIG={config} exec {warren}"));
    std::fs::write(sandbox.path("script"), script).unwrap();
    sandbox.admin(r#"install script task-prolog; echo "TaskProlog=$PWD/task-prolog" >>"$SLURM_CONF""#);
    let _controller = restart_slurmctld(&sandbox, None);
    sandbox.admin("scontrol reconfigure");
    sandbox.until("the nodes run it", || {
        sandbox.attempt("WARREN_JOB=0 srun -N8 sh -c 'test -z \"$WARREN_JOB\"'").ok
    });
    assert!(sandbox.sh("warren doctor").contains("advice: tasks get their variables from the TaskProlog"));
    sandbox.assert_tasks_get_their_variables();
    assert!(sandbox.sh(&format!("salloc -Q --bb='#DW {SCRATCH}' {PRINT}")).starts_with('/'));
    sandbox.drain();
    sandbox.assert_nothing_is_left();
}

/// Each job has a mount namespace of its own, made when it starts.
fn tasks_get_their_variables_and_storage_under_job_container_tmpfs(setup: Setup) {
    // A job's /tmp is private, and the sandbox's files must not be in it.
    let Some(sandbox) = setup.outside_tmp().start() else { return };
    for host in ["compute0", "compute1", "compute2", "compute3", MANAGEMENT] {
        sandbox.admin_on(
            host,
            r"sed -i 's/^PrologFlags=.*/PrologFlags=Alloc,Contain\nJobContainerType=job_container\/tmpfs/' /etc/slurm/slurm.conf
              printf 'AutoBasePath=true\nBasePath=/run/jobs\n' >/etc/slurm/job_container.conf
              touch /tmp/shared; systemctl restart slurmd || systemctl restart slurmctld",
        );
    }
    sandbox.until("jobs have their own /tmp", || sandbox.attempt("srun -N4 test ! -e /tmp/shared").ok);
    sandbox.assert_tasks_get_their_variables();

    // The later job's namespace has a copy of the earlier one's mount, which must not keep that from going.
    let results = sandbox.job_with_results("first").sharing().submit();
    sandbox.until_exists("begun-first");
    sandbox.job("").on("compute0").sharing().until("second").submit().starts();
    sandbox.open("first");
    results.succeeds();
    sandbox.assert_results_were_copied("first");
    sandbox.until("its device is free", || {
        !sandbox.try_as(None, r#"grep -hF "$PWD/state/" /sys/block/loop*/loop/backing_file"#).ok
    });
    sandbox.open("second");
    sandbox.finish();
}
