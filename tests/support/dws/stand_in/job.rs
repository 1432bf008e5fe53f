//! One workflow's way through its states. Every step can be repeated, so a lost request costs a retry.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Instant;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use warren::internals::lifecycle::State;

use super::super::client::{DWS, Error, GROUP, dws_path, items, text};
use super::{Directive, Fault, World};

pub struct Job {
    object: Value,
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub directives: Vec<Directive>,
    /// The state being worked on, and since when.
    entered: (State, Instant),
    /// What the states so far add to the status.
    pub status: Value,
    /// The paths of the objects that go when the workflow does.
    pub children: BTreeSet<String>,
    pub is_set_up: bool,
    /// The volume that it is creating, until Teardown lets that outlive it.
    pub unfinished_volume: Option<String>,
    /// By directive: its type, and its slices on each rabbit.
    pub layouts: BTreeMap<usize, (String, HashMap<String, u64>)>,
    /// The rabbits that have not made their slices.
    pub unmade: BTreeSet<String>,
    /// The copy directives that count as done, which is never taken back.
    pub finished_copies: BTreeSet<usize>,
    /// By directive and node: each ClientMount's desired state, and the status last given to it.
    pub mounts: BTreeMap<(usize, String), (&'static str, Value)>,
}

/// Why a state is not finished.
pub enum Stop {
    /// A status and a message for the Workflow.
    Report(&'static str, String),
    Request(Error),
}

impl Stop {
    pub fn waiting(directive: usize, text: &str) -> Self {
        Self::Report("DriverWait", format!("DW Directive {directive}: {text}"))
    }

    pub fn transient(directive: usize, text: &str) -> Self {
        Self::Report("TransientCondition", format!("DW Directive {directive}: {text}"))
    }

    pub fn error(directive: usize, text: &str) -> Self {
        Self::Report("Error", format!("DW Directive {directive}: {text}"))
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Request(error)
    }
}

pub type Outcome = Result<(), Stop>;

/// One attempt at a state.
pub struct Step<'a> {
    pub world: &'a World,
    pub job: &'a mut Job,
    pub faults: Vec<Fault>,
}

fn version(object: &Value) -> u64 {
    text(&object["metadata"]["resourceVersion"]).parse().unwrap()
}

impl Job {
    pub fn new(object: Value) -> Self {
        let field = |key: &str| text(&object["metadata"][key]).to_owned();
        let lines = items(&object["spec"]["dwDirectives"]);
        Self {
            name: field("name"),
            namespace: field("namespace"),
            uid: field("uid"),
            directives: lines.iter().flat_map(|line| Directive::parse(text(line))).collect(),
            entered: (State::Proposal, Instant::now()),
            status: json!({}),
            children: BTreeSet::new(),
            is_set_up: false,
            unfinished_volume: None,
            layouts: BTreeMap::new(),
            unmade: BTreeSet::new(),
            finished_copies: BTreeSet::new(),
            mounts: BTreeMap::new(),
            object,
        }
    }

    pub fn user(&self) -> &Value {
        &self.object["spec"]["userID"]
    }

    pub fn path(&self, plural: &str, name: &str) -> String {
        dws_path(&self.namespace, &format!("{plural}/{name}"))
    }

    pub fn reference(&self, kind: &str, name: &str) -> Value {
        json!({ "kind": kind, "name": name, "namespace": self.namespace })
    }

    /// An object with the labels that tie it to this workflow.
    pub fn child(&self, kind: &str, name: &str) -> Value {
        let labels = [("name", &self.name), ("namespace", &self.namespace), ("uid", &self.uid)];
        let labels =
            Value::from_iter(labels.map(|(key, value)| (format!("{GROUP}/workflow.{key}"), value.as_str())));
        json!({ "apiVersion": DWS, "kind": kind, "metadata": { "name": name, "labels": labels } })
    }

    /// Those with one of these commands, each with its position.
    pub fn directives(&self, commands: &[&str]) -> Vec<(usize, Directive)> {
        self.directives
            .iter()
            .cloned()
            .enumerate()
            .filter(|(_, it)| commands.contains(&&*it.command))
            .collect()
    }

    /// Does what can be done now, and says whether there is more to do.
    pub fn reconcile(&mut self, world: &World, news: Option<Value>) -> bool {
        if let Some(news) = news.filter(|news| version(news) > version(&self.object)) {
            self.object = news;
        }
        self.advance(world).unwrap_or_else(|error| {
            // The stand-in's own mistakes must not pass for a hang.
            if [400, 422].contains(&error.code) {
                eprintln!("stand-in: {}", error.message);
            }
            true
        })
    }

    fn advance(&mut self, world: &World) -> Result<bool, Error> {
        let is_deleting = !self.object["metadata"]["deletionTimestamp"].is_null();
        let desired = serde_json::from_value(self.object["spec"]["desiredState"].clone()).unwrap();
        let state = if is_deleting { State::Teardown } else { desired };
        let is_taken_up = self.object["status"]["state"] == json!(state);
        if !is_deleting && is_taken_up && self.object["status"]["ready"] == true {
            return Ok(false);
        }
        if self.entered.0 != state {
            self.entered = (state, Instant::now());
        }
        let is_forced = is_taken_up && self.object["spec"]["forceReady"] == true;
        let faults = world.faults(&self.namespace, &self.name, state, self.entered.1.elapsed());
        let mut step = Step { world, job: self, faults };
        let (ready, status, message) = match () {
            () if is_deleting => return step.finalize(),
            () if is_forced => (true, "Completed", Some("Forced Ready".to_owned())),
            () => match step.run(state) {
                Ok(()) => (true, "Completed", None),
                Err(Stop::Report(status, message)) => (false, status, Some(message)),
                Err(Stop::Request(error)) => return Err(error),
            },
        };
        let report = json!({ "state": state, "ready": ready, "status": status, "message": message });
        let report = report.as_object().unwrap();
        if report.iter().any(|(key, value)| self.object["status"][key] != *value) {
            let mut patch = json!({ "metadata": { "uid": self.uid }, "status": self.status });
            // The workload manager may have added to the variables before it forced the state.
            if is_forced || state != State::PreRun {
                patch["status"].as_object_mut().unwrap().remove("env");
            }
            patch["status"].as_object_mut().unwrap().extend(report.clone());
            if !is_taken_up {
                patch["spec"] = json!({ "forceReady": false });
            }
            self.object = world.client.patch(&self.path("workflows", &self.name), &patch)?;
        }
        // The answer may bring the next request, or the deletion, and then no newer event follows.
        Ok(!ready || self.advance(world)?)
    }
}

impl Step<'_> {
    fn run(&mut self, state: State) -> Outcome {
        for fault in &self.faults {
            match fault {
                Fault::Hang => return Err(Stop::waiting(0, "pending")),
                Fault::Transient(text) => return Err(Stop::transient(0, text)),
                Fault::Error(text) => return Err(Stop::error(0, text)),
                _ => {}
            }
        }
        match state {
            State::Proposal => self.propose(),
            State::Setup => {
                self.issue_token()?;
                self.set_up()
            }
            State::DataIn => self.copy("copy_in", state),
            State::PreRun => self.mount(),
            State::PostRun => {
                self.unmount()?;
                self.check_offloaded_copies()?;
                let failed = self
                    .job
                    .directives(&["container"])
                    .pop()
                    .filter(|_| self.faults.contains(&Fault::Container));
                failed.map_or(Ok(()), |(index, _)| {
                    Err(Stop::error(index, "Internal error: container job failed"))
                })
            }
            State::DataOut => self.copy("copy_out", state),
            State::Teardown => {
                self.let_go()?;
                self.settle_volumes()
            }
        }
    }

    fn let_go(&mut self) -> Outcome {
        self.remove_mounts()?;
        self.release_storage()
    }

    /// Deletion destroys nothing that Teardown would have, and keeps nothing that it would have kept.
    fn finalize(&mut self) -> Result<bool, Error> {
        if items(&self.job.object["metadata"]["finalizers"]).is_empty() {
            return Ok(false);
        }
        match self.let_go() {
            Ok(()) => {}
            Err(Stop::Report(..)) => return Ok(true),
            Err(Stop::Request(error)) => return Err(error),
        }
        if let Some(volume) = self.job.unfinished_volume.clone() {
            self.remove_volume(&volume)?;
        }
        for child in &self.job.children {
            self.world.client.delete(child)?;
        }
        let patch = json!({ "metadata": { "uid": self.job.uid, "finalizers": null } });
        self.world.client.patch(&self.job.path("workflows", &self.job.name), &patch)?;
        self.job.object["metadata"]["finalizers"].take();
        Ok(false)
    }

    /// Creates an object that goes when the workflow does.
    pub fn create_child(&mut self, collection: &str, object: &Value) -> Result<(), Error> {
        let path = format!("{collection}/{}", text(&object["metadata"]["name"]));
        if !self.job.children.contains(&path) {
            self.world.client.ensure(collection, object)?;
            self.job.children.insert(path);
        }
        Ok(())
    }

    /// The token is `token-of-` and the workflow's name.
    fn issue_token(&mut self) -> Result<(), Error> {
        let is_required = self.job.directives.iter().any(|directive| !directive.get("requires").is_empty());
        if is_required && !self.job.directives(&["container"]).is_empty() {
            let name = format!("{}-token", self.job.name);
            let token = BASE64_STANDARD.encode(format!("token-of-{}", self.job.name));
            let secret = json!({ "metadata": { "name": name }, "data": { "token": token } });
            self.create_child(&format!("/api/v1/namespaces/{}/secrets", self.job.namespace), &secret)?;
            self.job.status["workflowToken"] =
                json!({ "secretName": name, "secretNamespace": self.job.namespace });
        }
        Ok(())
    }
}
