//! Jobs, in words that both schedulers understand.

use std::fmt::Write;

use serde_json::Value;
use warren::internals::model::hostlist;

use crate::sandbox::Sandbox;

pub struct Draft<'a> {
    sandbox: &'a Sandbox,
    directives: String,
    options: String,
    nodes: u32,
    script: String,
}

pub struct Job<'a> {
    pub sandbox: &'a Sandbox,
    pub id: String,
}

pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// How many of the nodes in a host list are on each of the two rabbits.
pub fn per_rabbit(nodes: &str) -> [usize; 2] {
    let nodes = hostlist::expand(nodes).unwrap();
    let on_first = nodes.iter().filter(|node| node.as_str() < "compute4").count();
    [on_first, nodes.len() - on_first]
}

impl Sandbox {
    /// A one-node job that does nothing. `;` separates directives, which need no `#DW`.
    pub fn job(&self, directives: &str) -> Draft<'_> {
        let directives = directives
            .split(';')
            .filter(|text| !text.is_empty())
            .map(|text| format!("#DW {}\n", text.trim()));
        Draft {
            sandbox: self,
            directives: directives.collect(),
            options: String::new(),
            nodes: 1,
            script: "true".into(),
        }
    }

    /// Makes a persistent volume of 1 GiB a slice from these nodes, and waits until it is there.
    pub fn create(&self, name: &str, kind: &str, nodes: &str) {
        self.job(&format!("create_persistent type={kind} capacity=1GiB name={name}"))
            .on(nodes)
            .submit()
            .succeeds();
    }

    /// A job on compute0 that writes `result`, for copying out to `out-NAME`, and runs until the gate NAME opens.
    pub fn job_with_results(&self, name: &str) -> Draft<'_> {
        let destination = self.path(&format!("out-{name}")).display().to_string();
        let directives = format!(
            "jobdw type=xfs capacity=1GiB name=work; copy_out source=$DW_JOB_work/ destination={destination}"
        );
        let script = format!(
            r#"echo kept >"${{DW_JOB_work:?}}/result"; touch begun-{name}; until [ -e {name} ]; do sleep 0.2; done"#
        );
        self.job(&directives).on("compute0").script(&script)
    }

    #[track_caller]
    pub fn until_exists(&self, name: &str) {
        self.until(&format!("{name} exists"), || self.path(name).exists());
    }

    #[track_caller]
    pub fn assert_results_were_copied(&self, name: &str) {
        assert_eq!(self.read(&format!("out-{name}/rabbit0-0/result")), "kept\n");
    }

    /// Lets the jobs that wait at the gate of this name finish.
    pub fn open(&self, gate: &str) {
        std::fs::write(self.path(gate), "").unwrap();
    }

    pub fn known_job(&self, id: &str) -> Job<'_> {
        Job { sandbox: self, id: id.into() }
    }
}

impl<'a> Draft<'a> {
    pub fn option(mut self, flux: &str, slurm: &str) -> Self {
        let _ = write!(self.options, " {}", self.sandbox.either(flux, slurm));
        self
    }

    pub fn nodes(self, nodes: u32) -> Self {
        Self { nodes, ..self }
    }

    /// Exactly these nodes.
    pub fn on(self, nodes: &str) -> Self {
        let count = hostlist::expand(nodes).unwrap().len() as u32;
        self.nodes(count).option(&format!("--requires=host:{nodes}"), &format!("-w {nodes}"))
    }

    /// One core of a node, which other jobs may share.
    pub fn sharing(self) -> Self {
        self.option("-n1", "-n1")
    }

    pub fn held(self) -> Self {
        self.option("--urgency=hold", "--hold")
    }

    pub fn after(self, other: &Job) -> Self {
        let option = format!("--dependency=afterany:{}", other.id);
        self.option(&option, &option)
    }

    /// Under Flux it runs on each node, and under Slurm on the first.
    pub fn script(self, script: &str) -> Self {
        Self { script: script.into(), ..self }
    }

    /// It runs until [`Sandbox::open`].
    pub fn until(self, gate: &str) -> Self {
        self.script(&format!("until [ -e {gate} ]; do sleep 0.2; done"))
    }

    /// The command line that submits it.
    pub fn command(&self) -> String {
        let Self { directives, options, nodes, script, .. } = self;
        if self.sandbox.setup.flux {
            let dw =
                if directives.is_empty() { String::new() } else { format!("-S dw={}", quoted(directives)) };
            format!(
                "flux submit -N{nodes} --output='{{{{id}}}}.out' {options} {dw} sh -ec {}",
                quoted(script)
            )
        } else {
            let exclusive = if options.contains("-n1") { "" } else { "--exclusive" };
            let script = quoted(&format!("#!/bin/sh -e\n{directives}{script}\n"));
            format!("printf %s {script} | sbatch --parsable -N{nodes} {exclusive} --output=%j.out {options}")
        }
    }

    #[track_caller]
    pub fn submit(&self) -> Job<'a> {
        self.sandbox.known_job(self.sandbox.sh(&self.command()).lines().next().unwrap())
    }

    /// So many copies at once.
    pub fn submit_many(self, count: usize) -> Vec<Job<'a>> {
        let sandbox = self.sandbox;
        let command = if sandbox.setup.flux {
            // With `--cc`, Flux substitutes for braces in the command, so the script goes in a file.
            let file = format!("script-{}", fastrand::u64(..));
            std::fs::write(sandbox.path(&file), &self.script).unwrap();
            self.script(&format!(". ./{file}")).option(&format!("--cc=1-{count}"), "").command()
        } else {
            format!("for _ in $(seq {count}); do {} 2>/dev/null; done", self.command())
        };
        sandbox.sh(&command).lines().take(count).map(|id| sandbox.known_job(id)).collect()
    }

    #[track_caller]
    pub fn refusal(&self) -> String {
        self.sandbox.refusal(&self.command())
    }

    /// Why it never runs, whether that is known at submission or only afterwards.
    pub fn failure_summary(&self) -> String {
        let submitted = self.sandbox.attempt(&self.command());
        if submitted.ok {
            self.sandbox.known_job(submitted.text.lines().next().unwrap()).fails()
        } else {
            submitted.text
        }
    }
}

impl Job<'_> {
    pub fn why(&self) -> Value {
        self.sandbox.json(&format!("why {}", self.id))
    }

    pub fn is_in(&self, state: &str) -> bool {
        self.why()["state"] == state
    }

    #[track_caller]
    pub fn reaches(&self, state: &str) -> &Self {
        self.sandbox.until(&format!("job {} is in {state}", self.id), || self.is_in(state));
        self
    }

    /// Waits until it has really started.
    #[track_caller]
    pub fn starts(&self) -> &Self {
        self.sandbox.until(&format!("job {} starts", self.id), || {
            self.sandbox.path(&format!("{}.out", self.id)).exists()
        });
        self
    }

    /// Waits until both Warren and the scheduler's own listing give a reason that has these words.
    #[track_caller]
    pub fn waits_for(&self, words: &str) -> &Self {
        let id = &self.id;
        let listing = self.sandbox.either(
            format!("flux jobs -no '{{dependencies}} {{user.rabbit_reason}}' {id}"),
            format!("squeue -ho %k -j {id}"),
        );
        self.sandbox.until(&format!("job {id} waits for {words:?}"), || {
            self.sandbox.attempt(&listing).text.contains(words)
                && self.why()["reason"].as_str().is_some_and(|reason| reason.contains(words))
        });
        assert_eq!(self.nodes(), "", "a waiting job holds no nodes");
        self
    }

    /// What the scheduler gave it.
    pub fn nodes(&self) -> String {
        if !self.sandbox.setup.flux {
            return self.sandbox.sh(&format!("squeue -t all -ho %N -j {}", self.id));
        }
        let granted = self.sandbox.attempt(&format!("flux job info {} R", self.id)).text;
        let granted: Value = serde_json::from_str(&granted).unwrap_or_default();
        granted["execution"]["nodelist"][0].as_str().unwrap_or_default().into()
    }

    /// Waits until the scheduler is done with it, and says whether it succeeded.
    pub fn ends(&self) -> bool {
        let id = &self.id;
        if self.sandbox.setup.flux {
            return self
                .sandbox
                .attempt(&format!("flux job wait-event -t 300 {id} clean && flux job status {id}"))
                .ok;
        }
        let state = || self.sandbox.attempt(&format!("squeue -t all -ho %T -j {id}")).text;
        self.sandbox.until(&format!("job {id} ends"), || {
            ["COMPLETED", "FAILED", "CANCELLED"].contains(&state().as_str())
        });
        state() == "COMPLETED"
    }

    #[track_caller]
    pub fn succeeds(&self) -> &Self {
        assert!(self.ends(), "job {} failed: {} {}", self.id, self.output(), self.why());
        self.sandbox.until("Warren is done with it", || self.why()["at_rest"] != false);
        assert_eq!(self.why()["error"], Value::Null);
        self
    }

    /// Warren's reason for failing it.
    #[track_caller]
    pub fn fails(&self) -> String {
        assert!(!self.ends(), "job {} succeeded", self.id);
        self.reaches("Failed").why()["error"].as_str().unwrap().into()
    }

    pub fn output(&self) -> String {
        self.sandbox.read(&format!("{}.out", self.id))
    }

    pub fn cancel(&self) {
        self.sandbox.attempt(&format!("{} {}", self.sandbox.either("flux cancel", "scancel"), self.id));
    }

    pub fn hold(&self, held: bool) {
        let (id, urgency) = (&self.id, if held { "hold" } else { "default" });
        let slurm = format!("scontrol {} {id}", if held { "hold" } else { "release" });
        self.sandbox.sh(&self.sandbox.either(format!("flux job urgency {id} {urgency}"), slurm));
    }
}
