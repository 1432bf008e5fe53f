//! Two users at a site of separate hosts, where the scheduler is not root.

use std::fs;

use crate::hosts::{MANAGEMENT, USERS};
use crate::job::Job;
use crate::sandbox::{Sandbox, Setup};

on!([slurm_hosts] + [flux_hosts, slurm_nodes, flux_nodes, slurm_hosts_on_dws, flux_hosts_on_dws]: two_users_run_at_once_and_are_kept_apart);

/// One user's things. `secret` is in their directives, their paths and their data, and nowhere else.
struct Tenant<'a> {
    uid: u32,
    secret: String,
    volume: String,
    running: Job<'a>,
    /// Its copy-out has failed. There is none on DWS, whose stand-in copies nothing.
    kept: Option<Job<'a>>,
}

fn two_users_run_at_once_and_are_kept_apart(setup: Setup) {
    let machine = machine_state();
    let Some(sandbox) = setup.start() else { return };
    let root = sandbox.variable("WARREN_SANDBOX").to_owned();
    let owners = sandbox.admin(sandbox.either("ps -o user= -C flux-broker-0", "ps -o user= -C slurmctld"));
    assert_eq!(owners, sandbox.either("flux", "slurm"));
    assert_eq!(sandbox.admin_on("compute3", "hostname; id -un 64902"), "compute3\nuser2");

    let tenants = USERS.map(|uid| Tenant::start(&sandbox, uid));
    for tenant in &tenants {
        sandbox.until("its job has written", || sandbox.path(&format!("written-{}", tenant.uid)).exists());
        tenant.kept.iter().for_each(|kept| _ = kept.reaches("Kept"));
    }
    for (tenant, other, host) in
        [(&tenants[0], &tenants[1], MANAGEMENT), (&tenants[1], &tenants[0], "compute0")]
    {
        tenant.cannot_read(&sandbox, host, other);
        tenant.cannot_change(&sandbox, host, other);
    }
    for tenant in &tenants {
        tenant.finishes(&sandbox);
    }
    sandbox.finish();
    assert_eq!(machine_state(), machine);
    let name = root.rsplit('/').next().unwrap();
    let cgroups =
        std::process::Command::new("find").args(["/sys/fs/cgroup", "-name", name]).output().unwrap();
    assert_eq!(cgroups.stdout, b"");
}

/// What the hosts change for themselves.
fn machine_state() -> [Option<String>; 6] {
    [
        "/etc/passwd",
        "/etc/hosts",
        "/etc/warren.toml",
        "/etc/slurm/slurm.conf",
        "/proc/sys/kernel/hostname",
        "/proc/sys/fs/nr_open",
    ]
    .map(|path| fs::read_to_string(path).ok())
}

impl<'a> Tenant<'a> {
    fn start(sandbox: &'a Sandbox, uid: u32) -> Self {
        sandbox.act_as(uid);
        let (secret, volume) = (format!("secret{}", fastrand::u32(..)), format!("data{uid}"));
        // The scripts must not hold the secret, since `ps` shows them.
        sandbox.sh(&format!("umask 077; mkdir {uid}; cd {uid}; echo {secret} >word; touch {secret}-blocked"));
        let directory = sandbox.path(&uid.to_string()).display().to_string();
        let offload = if sandbox.dws.is_some() { "requires=copy-offload" } else { "" };
        let scratch = format!("jobdw type=gfs2 capacity=1GiB name={secret} {offload}");
        let copy =
            |to: &str| format!("copy_out source=$DW_JOB_{secret}/ destination={directory}/{secret}{to}");
        let write = format!(
            r#"word=$(cat {uid}/word); for path in $(printenv DW_JOB_$word DW_PERSISTENT_{volume}); do echo $word >$path/result; done"#
        );
        sandbox
            .job(&format!("create_persistent type=xfs capacity=1GiB name={volume}"))
            .on("compute0")
            .sharing()
            .submit();
        let (more, kept) = match sandbox.dws {
            Some(_) => (format!("container name=side profile=any DW_JOB_local_storage={secret}"), None),
            None => {
                (copy(""), Some(sandbox.job(&format!("{scratch}; {}", copy("-blocked/x"))).script(&write)))
            }
        };
        let running = sandbox
            .job(&format!("persistentdw name={volume}; {scratch}; {more}"))
            .on("compute0")
            .sharing()
            .script(&format!("{write}; touch written-{uid}; until [ -e gate-{uid} ]; do sleep 0.2; done"))
            .submit();
        let kept = kept.map(|draft| draft.on("compute2").submit());
        Self { uid, secret, volume, running, kept }
    }

    fn jobs(&self) -> impl Iterator<Item = &str> {
        self.kept.iter().chain([&self.running]).map(|job| job.id.as_str())
    }

    fn cannot_read(&self, sandbox: &Sandbox, host: &str, other: &Self) {
        let of_each = |tenant: &Self| {
            let of_job = |id| {
                let schedulers = sandbox.either(
                    format!("flux job eventlog {id}; flux job info {id} jobspec; flux jobs --json {id}"),
                    format!(
                        "scontrol show job {id}; scontrol show bbstat workflow {id}; squeue -j {id} -o %all"
                    ),
                );
                format!("warren why {id}; warren task-environment --job {id} --node compute0; {schedulers};")
            };
            tenant.jobs().map(of_job).collect::<String>()
        };
        let listings = sandbox.either(
            "flux dmesg; flux kvs dir -R; flux jobs -A -o '{dependencies} {annotations}'",
            "scontrol show bbstat; scontrol show burst; squeue -ho %k; squeue -hO BurstBuffer:9999",
        );
        let look = format!(
            "set +e; warren jobs --all --json; warren volumes --json; warren doctor; warren metrics; {listings}; {} {} \
             warren plan -N1 --dw 'persistentdw name={}'; \
             grep -rahos -D skip -E '(secret|token-of-)[-a-z0-9]+' state /var/spool/slurm /var/lib/flux /var/lib/warren /run /proc/[0-9]*/environ",
            of_each(self),
            of_each(other),
            other.volume,
        );
        let seen = sandbox.try_on(host, Some(self.uid), &look).text;
        assert!(seen.contains(&self.secret) && seen.contains("belongs to another user"), "{seen}");
        let listing = sandbox
            .try_on(host, Some(self.uid), sandbox.either("flux jobs -Aano {id}", "scontrol show bbstat"))
            .text;
        assert!(
            !listing.lines().any(|line| other.jobs().any(|id| line.split(' ').next() == Some(id))),
            "{listing}"
        );
        let workflow = other.running.why()["workflow"].as_str().unwrap().to_owned();
        let leaks =
            |line: &&str| line.contains(&other.secret) || line.contains(&format!("token-of-{workflow}"));
        assert_eq!(Vec::from_iter(seen.lines().filter(leaks)), [""; 0]);
        assert_eq!(seen.contains("token-of-"), sandbox.dws.is_some(), "each gets their own token");
        let markers = seen.lines().filter(|line| line.starts_with("#WARREN")).count();
        assert!(markers <= self.jobs().count(), "the other's directives are in squeue");

        // Not even with the very path in hand. On DWS, keeping volumes apart is NNF's work.
        let ask = format!("warren task-environment --job {} --node compute0 --json", other.running.id);
        let variables: serde_json::Value = serde_json::from_str(&sandbox.admin(&ask)).unwrap();
        for name in [format!("DW_JOB_{}", other.secret), format!("DW_PERSISTENT_{}", other.volume)] {
            let read = format!("cat {}/result", variables["variables"][name].as_str().unwrap());
            assert_eq!(sandbox.try_on("compute0", Some(other.uid), &read).text, other.secret);
            let ours = sandbox.try_on("compute0", Some(self.uid), &read).text;
            assert!(ours.contains("Permission denied") || sandbox.dws.is_some(), "{ours}");
        }
    }

    fn cannot_change(&self, sandbox: &Sandbox, host: &str, other: &Self) {
        let is_refused = |script: &str, words: &str| {
            let outcome = sandbox.try_on(host, Some(self.uid), script);
            assert!(!outcome.ok && outcome.text.contains(words), "`{script}` gave {}", outcome.text);
        };
        let (id, volume) = (other.jobs().next().unwrap(), &other.volume);
        for verb in ["retry", "abandon"] {
            is_refused(&format!("warren copy-out {verb} {id}"), "belongs to another user");
        }
        for command in [&format!("release {id}"), &format!("destroy {volume}"), "disable rabbit0 --reason x"]
        {
            is_refused(&format!("warren {command}"), "only an administrator");
        }
        for directive in ["persistentdw", "destroy_persistent"] {
            is_refused(&sandbox.job(&format!("{directive} name={volume}")).command(), "belongs to uid");
        }
        let destroy = format!(r#"{{"query":"destroy","volume":"{volume}","dry_run":false,"caller":0}}"#);
        let by_hand = sandbox.either(
            vec![format!(r#"flux python -c 'import flux, sys; print(flux.Flux().rpc("job-manager.warren.query", sys.argv[1]).get())' '{destroy}'"#)],
            vec![
                format!(r#"bash -c 'exec 3<>/dev/tcp/management/6820; echo "$0" >&3; cat <&3' '{{"query":{destroy}}}'"#),
                format!(r#"bash -c 'exec 3<>/dev/tcp/management/6820; echo "$0" >&3; cat <&3' '{{"hook":{{"hook":"teardown","job":{id}}}}}'"#),
            ],
        );
        by_hand.iter().for_each(|request| is_refused(&format!("{request}; false"), "only an administrator"));
        if !sandbox.setup.flux {
            let words = format!("0 0 warren-plain $(printf '{destroy}' | base64 -w0 | tr -d =)");
            is_refused(
                &format!("until scontrol show bbstat {words} | grep error; do :; done; false"),
                "a MUNGE credential is needed",
            );
        }
    }

    /// Nothing that the other tried has had any effect, and copies are made as their owner.
    fn finishes(&self, sandbox: &Sandbox) {
        let Self { uid, secret, .. } = self;
        sandbox.act_as(*uid);
        assert!(self.running.is_in("Running") && sandbox.volumes().contains(&self.volume));
        sandbox.open(&format!("gate-{uid}"));
        if let Some(Job { id, .. }) = &self.kept {
            sandbox.sh(&format!(
                "rm {uid}/{secret}-blocked; warren copy-out retry {id}; warren why --watch {id}"
            ));
            self.running.succeeds();
            let results = sandbox.sh(&format!("find {uid} -name result -user {uid} -exec cat {{}} +"));
            assert_eq!(results, format!("{secret}\n{secret}"));
        }
        self.running.succeeds();
    }
}
