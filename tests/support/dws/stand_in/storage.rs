//! Breakdowns, allocations and persistent volumes.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::super::client::{DWS, Error, GROUP, dws_path, items, text};
use super::job::{Outcome, Step, Stop};
use super::{Directive, Fault};

const INSTANCES: &str = "persistentstorageinstances";

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

impl Step<'_> {
    fn instance(&self, name: &str) -> Result<Option<Value>, Error> {
        self.world.client.find(&self.job.path(INSTANCES, name))
    }

    fn here(&self, plural: &str) -> String {
        dws_path(&self.job.namespace, plural)
    }

    fn servers_name(&self, index: usize, directive: &Directive) -> String {
        if directive.command == "jobdw" {
            format!("{}-{index}", self.job.name)
        } else {
            directive.get("name").into()
        }
    }

    pub fn propose(&mut self) -> Outcome {
        let name = self.job.name.clone();
        self.create_child(&self.here("computes"), &self.job.child("Computes", &name))?;
        self.job.status["computes"] = self.job.reference("Computes", &name);
        for (index, directive) in self.job.directives.iter().enumerate() {
            if let Some(objection) = self.objection(directive)? {
                // NNF checks all but the capacity in the name of the first directive.
                let index = if objection.starts_with("'capacity'") { index } else { 0 };
                return Err(Stop::error(index, &format!("User error: {objection}")));
            }
        }
        let mut breakdowns = Vec::new();
        for (index, directive) in self.job.directives(&["jobdw", "create_persistent", "persistentdw"]) {
            let name = format!("{name}-{index}");
            self.break_down(&name, index, &directive)?;
            breakdowns.push(self.job.reference("DirectiveBreakdown", &name));
        }
        self.job.status["directiveBreakdowns"] = breakdowns.into();
        Ok(())
    }

    fn objection(&self, directive: &Directive) -> Result<Option<String>, Error> {
        let name = directive.get("name");
        let is_barred = |instance: &Value| {
            let is_shared =
                text(&instance["metadata"]["annotations"][format!("{GROUP}/ignore-uid")]) == "true";
            instance["spec"]["userID"] != *self.job.user() && !is_shared
        };
        Ok(Some(match directive.command.as_str() {
            "create_persistent" | "destroy_persistent" if self.job.directives.len() > 1 => {
                "only a single create_persistent or destroy_persistent directive is allowed per workflow"
                    .into()
            }
            "jobdw" | "create_persistent" if directive.capacity() == 0 && !directive.is_standalone_mgt() => {
                "'capacity' must be greater than zero".into()
            }
            command @ ("persistentdw" | "create_persistent") => match self.instance(name)? {
                None if command == "persistentdw" => format!("PersistentStorageInstance '{name}' not found"),
                Some(instance) if is_barred(&instance) => {
                    "User ID does not match existing persistent storage".into()
                }
                _ => return Ok(None),
            },
            _ => return Ok(None),
        }))
    }

    fn break_down(&mut self, name: &str, index: usize, directive: &Directive) -> Result<(), Error> {
        let servers = self.servers_name(index, directive);
        let mut reference = self.job.reference("Servers", &servers);
        let storage = |lifetime: &str| json!({ "lifetime": lifetime, "reference": reference, "allocationSets": directive.allocation_sets() });
        let mut status = match directive.command.as_str() {
            "jobdw" => {
                self.create_child(&self.here("servers"), &self.job.child("Servers", &servers))?;
                json!({ "ready": true, "storage": storage("job") })
            }
            "create_persistent" => {
                self.begin_volume(directive)?;
                json!({ "ready": true, "storage": storage("persistent") })
            }
            // NNF says this of every type, Lustre included.
            _ => {
                reference["fieldPath"] = "servers.spec.allocationSets[0]".into();
                let location = json!({ "access": [{ "type": "physical", "priority": "mandatory" }], "reference": reference });
                json!({ "ready": true, "compute": { "constraints": { "location": [location] } } })
            }
        };
        if !directive.get("requires").is_empty() {
            status["requires"] = directive.get("requires").split(',').collect();
        }
        let mut breakdown = self.job.child("DirectiveBreakdown", name);
        breakdown["spec"] = json!({ "directive": directive.text, "userID": self.job.user() });
        self.create_child(&self.here("directivebreakdowns"), &breakdown)?;
        let path = self.job.path("directivebreakdowns", name) + "/status";
        self.world.client.patch(&path, &json!({ "status": status })).map(drop)
    }

    /// A name that exists is no error: the workflow is handed the live volume's Servers.
    fn begin_volume(&mut self, directive: &Directive) -> Result<(), Error> {
        let (client, name) = (&self.world.client, directive.get("name"));
        let spec = json!({
            "name": name, "fsType": directive.get("type"), "dwDirective": directive.text,
            "userID": self.job.user(), "state": "Active",
        });
        let instance = json!({ "apiVersion": DWS, "kind": "PersistentStorageInstance", "metadata": { "name": name }, "spec": spec });
        if client.ensure(&self.here(INSTANCES), &instance)?.is_some() {
            self.job.unfinished_volume = Some(name.into());
        }
        let labels = json!({
            format!("{GROUP}/persistentstorage.name"): name,
            format!("{GROUP}/persistentstorage.namespace"): self.job.namespace,
        });
        let servers =
            json!({ "apiVersion": DWS, "kind": "Servers", "metadata": { "name": name, "labels": labels } });
        client.ensure(&self.here("servers"), &servers)?;
        if self.job.unfinished_volume.is_some() {
            self.set_volume_state(name, "Creating")?;
        }
        Ok(())
    }

    fn set_volume_state(&self, name: &str, state: &str) -> Result<(), Error> {
        let status = json!({ "state": state, "servers": self.job.reference("Servers", name) });
        self.world
            .client
            .patch(&(self.job.path(INSTANCES, name) + "/status"), &json!({ "status": status }))
            .map(drop)
    }

    /// Every volume is begun before any is waited for, and each time from its Servers as it is now.
    pub fn set_up(&mut self) -> Outcome {
        let mut outcome = Ok(());
        self.job.unmade.clear();
        for (index, directive) in self.job.directives(&["jobdw", "create_persistent", "persistentdw"]) {
            let name = directive.get("name");
            let kind = match directive.command.as_str() {
                "persistentdw" => self.attach(index, name)?,
                _ => directive.get("type").to_owned(),
            };
            let path = self.job.path("servers", &self.servers_name(index, &directive));
            let servers = self.world.client.get(&path)?;
            let sets = items(&servers["spec"]["allocationSets"]);
            let mut slices = HashMap::new();
            for share in sets.iter().flat_map(|set| items(&set["storage"])) {
                *slices.entry(text(&share["name"]).to_owned()).or_default() +=
                    number(&share["allocationCount"]);
            }
            let unmade = Vec::from_iter(slices.keys().filter(|rabbit| self.is_stuck(rabbit)).cloned());
            self.job.unmade.extend(unmade);
            self.job.layouts.insert(index, (kind, slices));
            if directive.command != "persistentdw" {
                self.check(&directive, sets)
                    .map_err(|why| Stop::error(index, &format!("WLM error: {why}")))?;
                outcome = outcome.and(self.allocate(index, &path, &servers));
            }
            if directive.command == "create_persistent" && outcome.is_ok() {
                self.set_volume_state(name, "Active")?;
            }
        }
        self.job.is_set_up = outcome.is_ok();
        outcome
    }

    /// All that NNF checks. Constraints, health and wiring are left to the workload manager.
    fn check(&self, directive: &Directive, sets: &[Value]) -> Result<(), String> {
        let asked = directive.allocation_sets();
        if asked.len() != sets.len() {
            return Err("Servers resource does not meet storage requirements for directive".into());
        }
        for asked in asked {
            let label = &asked["label"];
            let set =
                sets.iter().find(|set| set["label"] == *label).ok_or(format!("no allocation set {label}"))?;
            let count: u64 =
                items(&set["storage"]).iter().map(|share| number(&share["allocationCount"])).sum();
            let parts = match text(&asked["allocationStrategy"]) {
                "AllocateAcrossServers" => count,
                "AllocateSingleServer" if count != 1 => {
                    return Err(format!("{label} must be one allocation"));
                }
                _ => count.min(1),
            };
            if number(&set["allocationSize"]) * parts < number(&asked["minimumCapacity"]) {
                return Err(format!("allocation set {label} specified insufficient capacity"));
            }
            let exists =
                |share: &&Value| (0..self.world.size.rabbits).any(|n| share["name"] == format!("rabbit{n}"));
            if let Some(share) = items(&set["storage"]).iter().find(|share| !exists(share)) {
                return Err(format!("could not find storage {}", share["name"]));
            }
        }
        Ok(())
    }

    fn is_stuck(&self, rabbit: &str) -> bool {
        self.faults.contains(&Fault::Rabbit(rabbit.into()))
    }

    fn allocate(&self, index: usize, path: &str, servers: &Value) -> Outcome {
        let mut wanted = HashMap::<String, u64>::new();
        for set in items(&servers["spec"]["allocationSets"]) {
            for share in items(&set["storage"]) {
                *wanted.entry(text(&share["name"]).into()).or_default() += bytes(set, share);
            }
        }
        let is_complete = !wanted.keys().any(|rabbit| self.is_stuck(rabbit));
        wanted.retain(|rabbit, _| !self.is_stuck(rabbit));
        {
            let mut held = self.world.held.lock().unwrap();
            for (rabbit, bytes) in &wanted {
                let others =
                    held.iter().filter(|(other, _)| *other != path).filter_map(|(_, held)| held.get(rabbit));
                if others.sum::<u64>() + bytes > self.world.size.capacity {
                    return Err(Stop::error(
                        index,
                        &format!("Internal error: insufficient capacity on {rabbit}"),
                    ));
                }
            }
            held.insert(path.into(), wanted.clone());
        }
        self.report_held(path, servers, &wanted, is_complete)?;
        if is_complete { Ok(()) } else { Err(Stop::waiting(index, "allocation set not ready")) }
    }

    fn report_held(
        &self,
        path: &str,
        servers: &Value,
        held: &HashMap<String, u64>,
        is_complete: bool,
    ) -> Result<(), Error> {
        let sets = items(&servers["spec"]["allocationSets"]).iter().map(|set| {
            let shares = items(&set["storage"]).iter().map(|share| {
                let ready = held.contains_key(text(&share["name"]));
                (
                    text(&share["name"]),
                    json!({ "allocationSize": if ready { bytes(set, share) } else { 0 }, "ready": ready }),
                )
            });
            json!({ "label": set["label"], "storage": Value::from_iter(shares) })
        });
        let ready = is_complete || servers["status"]["ready"] == true;
        let status = json!({ "ready": ready, "allocationSets": Value::from_iter(sets) });
        if status != servers["status"] {
            self.world.client.patch(&format!("{path}/status"), &json!({ "status": status }))?;
        }
        Ok(())
    }

    /// Signs on as a consumer, and gives the volume's type.
    fn attach(&self, index: usize, name: &str) -> Result<String, Stop> {
        let missing = || Stop::transient(index, &format!("User error: PersistentStorage '{name}' not found"));
        let instance = self.instance(name)?.ok_or_else(missing)?;
        if instance["status"]["state"] != "Active" {
            return Err(Stop::error(index, "User error: PersistentStorage is not active"));
        }
        self.set_consumer(&instance, index, true)?;
        Ok(text(&instance["spec"]["fsType"]).into())
    }

    fn set_consumer(&self, instance: &Value, index: usize, is_consumer: bool) -> Result<(), Error> {
        let signature = self.job.reference("Workflow", &format!("{}-{index}", self.job.name));
        let mut consumers = items(&instance["spec"]["consumerReferences"]).to_vec();
        if consumers.contains(&signature) != is_consumer {
            consumers.retain(|consumer| *consumer != signature);
            consumers.extend(is_consumer.then_some(signature));
            let guard = json!({ "resourceVersion": instance["metadata"]["resourceVersion"] });
            let path = self.job.path(INSTANCES, text(&instance["metadata"]["name"]));
            self.world
                .client
                .patch(&path, &json!({ "metadata": guard, "spec": { "consumerReferences": consumers } }))?;
        }
        Ok(())
    }

    pub fn release_storage(&mut self) -> Outcome {
        for (index, directive) in self.job.directives(&["persistentdw"]) {
            if let Some(instance) = self.instance(directive.get("name"))? {
                self.set_consumer(&instance, index, false)?;
            }
        }
        for (index, directive) in self.job.directives(&["jobdw"]) {
            let path = self.job.path("servers", &self.servers_name(index, &directive));
            let Some(mut held) = self.world.held.lock().unwrap().get(&path).cloned() else { continue };
            held.retain(|rabbit, _| self.is_stuck(rabbit));
            if let Some(servers) = self.world.client.find(&path)? {
                self.report_held(&path, &servers, &held, false)?;
            }
            let mut ledger = self.world.held.lock().unwrap();
            if !held.is_empty() {
                ledger.insert(path, held);
                return Err(Stop::waiting(index, "delete"));
            }
            ledger.remove(&path);
        }
        Ok(())
    }

    /// Teardown does not ask how it was reached.
    pub fn settle_volumes(&mut self) -> Outcome {
        if self.job.is_set_up {
            self.job.unfinished_volume = None;
        }
        for (index, directive) in self.job.directives(&["destroy_persistent"]) {
            let name = directive.get("name");
            if let Some(instance) = self.instance(name)? {
                if instance["spec"]["userID"] != *self.job.user() {
                    return Err(Stop::error(
                        index,
                        "User error: user ID does not match existing persistent storage",
                    ));
                }
                if !items(&instance["spec"]["consumerReferences"]).is_empty() {
                    return Err(Stop::error(
                        index,
                        "User error: persistent storage cannot be deleted while in use",
                    ));
                }
                self.remove_volume(name)?;
            }
        }
        Ok(())
    }

    pub fn remove_volume(&self, name: &str) -> Result<(), Error> {
        let servers = self.job.path("servers", name);
        self.world.held.lock().unwrap().remove(&servers);
        self.world.client.delete(&servers)?;
        self.world.client.delete(&self.job.path(INSTANCES, name))
    }
}

fn bytes(set: &Value, share: &Value) -> u64 {
    number(&set["allocationSize"]) * number(&share["allocationCount"])
}
