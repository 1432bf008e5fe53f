//! PreRun and PostRun: who can mount what, the ClientMounts, and the job's variables.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::super::client::{Error, dws_path, items, text};
use super::job::{Outcome, Step, Stop};
use super::{Directive, Fault};

impl Step<'_> {
    pub fn mount(&mut self) -> Outcome {
        let mounted = self.job.directives(&["jobdw", "persistentdw"]);
        self.export_variables(&mounted);
        if mounted.is_empty() {
            return Ok(());
        }
        let computes = self.world.client.get(&self.job.path("computes", &self.job.name))?;
        let nodes: Vec<&str> = items(&computes["data"]).iter().map(|node| text(&node["name"])).collect();
        mounted.iter().try_for_each(|(index, directive)| self.mount_one(*index, directive, &nodes))
    }

    fn mount_one(&mut self, index: usize, directive: &Directive, nodes: &[&str]) -> Outcome {
        let pending = || Stop::waiting(index, "pending mount");
        let (kind, slices) = self.job.layouts.get(&index).cloned().ok_or_else(pending)?;
        if directive.command == "persistentdw" && kind == "xfs" {
            let mut locks = self.world.locks.lock().unwrap();
            let volume = self.job.path("servers", directive.get("name"));
            let holder = format!("{}/{index}", self.job.uid);
            if *locks.entry(volume).or_insert(holder.clone()) != holder {
                return Err(pending());
            }
        }
        let rabbit_of = |node: &str| self.world.rabbit_of(node).unwrap_or_default();
        let mut clients = HashMap::<String, u64>::new();
        nodes.iter().for_each(|node| *clients.entry(rabbit_of(node)).or_default() += 1);
        let is_crowded =
            slices.iter().any(|(rabbit, slices)| clients.get(rabbit).is_some_and(|count| count > slices));
        if kind != "lustre" && is_crowded {
            return Err(pending());
        }
        let reaching: Vec<&str> = nodes
            .iter()
            .copied()
            .filter(|node| kind == "lustre" || slices.contains_key(&rabbit_of(node)))
            .collect();
        for node in &reaching {
            self.create_mount(index, &kind, node)?;
        }
        if reaching.len() < nodes.len() {
            return Err(Stop::waiting(index, "Internal error: unable to mount file system on client nodes"));
        }
        if nodes.iter().any(|node| self.is_hung(node)) { Err(pending()) } else { Ok(()) }
    }

    fn is_hung(&self, node: &str) -> bool {
        self.faults.contains(&Fault::Node(node.into()))
    }

    fn mount_path(&self, index: usize) -> String {
        format!("/mnt/nnf/{}-{index}", self.job.uid)
    }

    fn create_mount(&mut self, index: usize, kind: &str, node: &str) -> Result<(), Error> {
        let name = format!("{}-{}-{index}-computes", self.job.namespace, self.job.name);
        let path = dws_path(node, &format!("clientmounts/{name}"));
        if !self.job.mounts.contains_key(&path) {
            let mount = json!({
                "mountPath": self.mount_path(index), "options": "", "setPermissions": false, "targetType": "directory",
                "type": if kind == "raw" { "none" } else { kind }, "device": { "type": "reference" },
            });
            let mut object = self.job.child("ClientMount", &name);
            object["spec"] = json!({ "node": node, "desiredState": "mounted", "mounts": [mount] });
            self.world.client.ensure(&dws_path(node, "clientmounts"), &object)?;
            self.job.mounts.insert(path.clone(), (node.into(), Value::Null));
        }
        self.report_mount(&path, "mounted", !self.is_hung(node))
    }

    fn report_mount(&mut self, path: &str, state: &str, ready: bool) -> Result<(), Error> {
        let status = json!({ "allReady": ready, "mounts": [{ "state": state, "ready": ready }] });
        let (_, reported) = self.job.mounts.get_mut(path).unwrap();
        if *reported != status {
            self.world.client.patch(&format!("{path}/status"), &json!({ "status": status }))?;
            *reported = status;
        }
        Ok(())
    }

    pub fn unmount(&mut self) -> Outcome {
        let mut is_done = true;
        for (path, (node, _)) in self.job.mounts.clone() {
            self.report_mount(&path, "unmounted", !self.is_hung(&node))?;
            is_done &= !self.holds_up(&node)?;
        }
        self.unlock_if(is_done)
    }

    pub fn remove_mounts(&mut self) -> Outcome {
        for (path, (node, _)) in self.job.mounts.clone() {
            if self.holds_up(&node)? {
                self.report_mount(&path, "unmounted", false)?;
            } else {
                self.world.client.delete(&path)?;
                self.job.mounts.remove(&path);
            }
        }
        self.unlock_if(self.job.mounts.is_empty())
    }

    fn unlock_if(&self, is_unmounted: bool) -> Outcome {
        if !is_unmounted {
            return Err(Stop::waiting(0, "pending unmount"));
        }
        self.world.locks.lock().unwrap().retain(|_, holder| !holder.starts_with(&self.job.uid));
        Ok(())
    }

    fn holds_up(&self, node: &str) -> Result<bool, Error> {
        if !self.is_hung(node) {
            return Ok(false);
        }
        let find =
            |rest: &str| self.world.client.find(&dws_path("default", rest)).map(Option::unwrap_or_default);
        let storage = find(&format!("storages/{}", self.world.rabbit_of(node).unwrap_or_default()))?;
        let links = items(&storage["status"]["access"]["computes"]);
        let is_unlinked = links.iter().any(|link| link["name"] == node && link["status"] != "Ready");
        Ok(!is_unlinked && find("systemstatuses/default")?["data"]["nodes"][node] != "Disabled")
    }

    fn export_variables(&mut self, mounted: &[(usize, Directive)]) {
        let mut env = HashMap::<String, String>::new();
        for (index, directive) in mounted {
            let prefix = if directive.command == "jobdw" { "DW_JOB" } else { "DW_PERSISTENT" };
            let (name, path) = (directive.get("name"), self.mount_path(*index));
            env.insert(format!("{prefix}_{}", name.replace('-', "_")), path.clone());
            // `persistentdw` has no type, whence NNF's stray `DW_PERSISTENT_`.
            env.entry(format!("{prefix}_{}", directive.get("type").to_uppercase())).or_insert(path.clone());
            let list = env.entry(format!("{prefix}S")).or_default();
            *list += &format!("{}{name}:{path}", if list.is_empty() { "" } else { "," });
        }
        self.job.status["env"] = json!(env);
    }
}
