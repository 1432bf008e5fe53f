//! PreRun and PostRun: who can mount what, the ClientMounts, and the job's variables.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use super::super::client::{Error, dws_path, items, text};
use super::job::{Outcome, Step, Stop};
use super::{Directive, Fault};

impl Step<'_> {
    pub fn mount(&mut self) -> Outcome {
        let mounted = self.job.directives(&["jobdw", "persistentdw"]);
        if mounted.is_empty() {
            return Ok(());
        }
        let computes = self.world.client.get(&self.job.path("computes", &self.job.name))?;
        let nodes: Vec<&str> = items(&computes["data"]).iter().map(|node| text(&node["name"])).collect();
        // Every volume is begun before any is waited for. The variables go only as far as the wait.
        let outcomes: Vec<_> = mounted.iter().map(|(index, it)| self.mount_one(*index, it, &nodes)).collect();
        let reached = outcomes.iter().position(Result::is_err).map_or(mounted.len(), |late| late + 1);
        self.export_variables(&mounted[..reached]);
        outcomes.into_iter().collect()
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

    pub fn mount_path(&self, index: usize) -> String {
        format!("/mnt/nnf/{}-{index}", self.job.uid)
    }

    fn mount_name(&self, index: usize) -> String {
        format!("{}-{}-{index}-computes", self.job.namespace, self.job.name)
    }

    fn client_mount(&self, index: usize, node: &str) -> String {
        dws_path(node, &format!("clientmounts/{}", self.mount_name(index)))
    }

    fn create_mount(&mut self, index: usize, kind: &str, node: &str) -> Result<(), Error> {
        if !self.job.mounts.contains_key(&(index, node.into())) {
            let mount = json!({
                "mountPath": self.mount_path(index), "options": "", "setPermissions": false, "targetType": "directory",
                "type": if kind == "raw" { "none" } else { kind }, "device": { "type": "reference" },
            });
            let mut object = self.job.child("ClientMount", &self.mount_name(index));
            object["spec"] = json!({ "node": node, "desiredState": "mounted", "mounts": [mount] });
            self.world.client.ensure(&dws_path(node, "clientmounts"), &object)?;
            self.job.mounts.insert((index, node.into()), ("mounted", Value::Null));
        }
        self.ask(index, node, "mounted")
    }

    /// Asks a node for a state, which it then reports unless it is hung.
    fn ask(&mut self, index: usize, node: &str, state: &'static str) -> Result<(), Error> {
        let (path, is_hung) = (self.client_mount(index, node), self.is_hung(node));
        let mount_path = self.mount_path(index);
        let (desired, reported) = self.job.mounts.get_mut(&(index, node.into())).unwrap();
        if *desired != state {
            self.world.client.patch(&path, &json!({ "spec": { "desiredState": state } }))?;
            *desired = state;
        }
        let status = json!({ "allReady": true, "mounts": [{ "state": state, "ready": true }] });
        if *reported != status && !is_hung {
            self.world.mounter.get().inspect(|mount| mount(node, &mount_path, state == "mounted"));
            self.world.client.patch(&format!("{path}/status"), &json!({ "status": status }))?;
            *reported = status;
        }
        Ok(())
    }

    /// Each volume's nodes, in the order in which NNF lets go of the volumes, one after another.
    fn nodes_by_volume(&self) -> BTreeMap<usize, Vec<String>> {
        let mut volumes = BTreeMap::<_, Vec<_>>::new();
        self.job
            .mounts
            .keys()
            .for_each(|(index, node)| volumes.entry(*index).or_default().push(node.clone()));
        volumes
    }

    /// An unmount never counts as done for a node that is fenced or has no rabbit.
    pub fn unmount(&mut self) -> Outcome {
        for (index, nodes) in self.nodes_by_volume() {
            let mut is_done = true;
            for node in &nodes {
                self.ask(index, node, "unmounted")?;
                is_done &= !self.holds_up(node)? && self.world.rabbit_of(node).is_some();
                is_done &= !self.world.fenced.lock().unwrap().contains(node);
            }
            if !is_done {
                return Err(Stop::waiting(index, "pending unmount"));
            }
        }
        self.unlock();
        Ok(())
    }

    /// A hung node does not take its finalizer off.
    pub fn remove_mounts(&mut self) -> Outcome {
        for (index, nodes) in self.nodes_by_volume() {
            for node in nodes {
                let (client, path, is_held) =
                    (&self.world.client, self.client_mount(index, &node), self.holds_up(&node)?);
                let (desired, _) = self.job.mounts.get_mut(&(index, node.clone())).unwrap();
                if is_held != (*desired == "deleted") {
                    let finalizers = Vec::from_iter(is_held.then_some("nnf.cray.hpe.com/nnf_clientmount"));
                    client.patch(&path, &json!({ "metadata": { "finalizers": finalizers } }))?;
                    *desired = if is_held { "deleted" } else { "gone" };
                }
                client.delete(&path)?;
                if !is_held {
                    self.job.mounts.remove(&(index, node));
                }
            }
            if self.job.mounts.keys().any(|(volume, _)| *volume == index) {
                return Err(Stop::waiting(index, "delete"));
            }
        }
        self.unlock();
        Ok(())
    }

    fn unlock(&self) {
        self.world.locks.lock().unwrap().retain(|_, holder| !holder.starts_with(&self.job.uid));
    }

    /// The mock mount daemon keeps its finalizer for good, so that NNF gives up on an absent node in
    /// Teardown is from `removeOfflineClientMounts` in nnf-sos's `nnf_access_controller.go`.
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
