//! What an administrator or another tool does to a cluster. All of it works on real controllers too.

use serde_json::{Value, json};
use warren::internals::lifecycle::State;

use super::client::{DWS, GROUP, items, text};
use super::{TestCluster, wait_for};

impl TestCluster {
    /// Makes a persistent volume of 1 GiB a slice, as HPE's own command would, with so many slices (or
    /// OSTs) on each rabbit. Lustre's metadata goes on the first.
    pub fn plant_volume(&self, name: &str, kind: &str, owner: u32, slices: &[(&str, u32)]) {
        let directive = format!("#DW create_persistent type={kind} capacity=1GiB name={name}");
        self.run_foreign(&format!("plant-{name}"), owner, &directive, slices, State::Teardown);
    }

    pub fn destroy_volume(&self, name: &str, owner: u32) {
        let directive = format!("#DW destroy_persistent name={name}");
        self.run_foreign(&format!("destroy-{name}"), owner, &directive, &[], State::Teardown);
    }

    /// Lets every user use the volume.
    pub fn share_volume(&self, name: &str) {
        let patch = json!({ "metadata": { "annotations": { format!("{GROUP}/ignore-uid"): "true" } } });
        self.admin.patch(&self.path(&format!("persistentstorageinstances/{name}")), &patch).unwrap();
    }

    /// Takes another tool's workflow, which has no nodes, as far as `last`. After Teardown it is deleted.
    pub fn run_foreign(&self, name: &str, user: u32, directive: &str, slices: &[(&str, u32)], last: State) {
        let spec = json!({
            "desiredState": "Proposal", "wlmID": "by-hand", "jobID": "some word",
            "userID": user, "groupID": user, "dwDirectives": [directive],
        });
        let workflow =
            json!({ "apiVersion": DWS, "kind": "Workflow", "metadata": { "name": name }, "spec": spec });
        self.admin.post(&self.path("workflows"), &workflow).unwrap();
        let path = self.path(&format!("workflows/{name}"));
        let states = [State::Proposal, State::Setup, State::Teardown];
        for state in states.into_iter().filter(|state| *state <= last) {
            if state == State::Setup && !slices.is_empty() {
                self.lay_out(name, slices);
            }
            self.admin.patch(&path, &json!({ "spec": { "desiredState": state } })).unwrap();
            wait_for(&format!("{name} to finish {state}"), || {
                let status = &self.admin.get(&path).ok()?["status"];
                (status["state"] == json!(state) && status["ready"] == true).then_some(())
            });
        }
        if last == State::Teardown {
            self.delete_workflow(name);
        }
    }

    fn lay_out(&self, workflow: &str, slices: &[(&str, u32)]) {
        let breakdown = self.admin.get(&self.path(&format!("directivebreakdowns/{workflow}-0"))).unwrap();
        let storage = &breakdown["status"]["storage"];
        let sets = items(&storage["allocationSets"]).iter().map(|set| {
            let metadata = [(slices[0].0, 1)];
            let counts = if text(&set["label"]).starts_with('m') { &metadata } else { slices };
            let counts = counts.iter().map(|(rabbit, count)| json!({ "name": rabbit, "allocationCount": count }));
            json!({ "label": set["label"], "allocationSize": set["minimumCapacity"], "storage": Value::from_iter(counts) })
        });
        let servers = self.path(&format!("servers/{}", text(&storage["reference"]["name"])));
        self.admin.patch(&servers, &json!({ "spec": { "allocationSets": Value::from_iter(sets) } })).unwrap();
    }

    /// Deletes it in whatever state it is, and waits until it has gone.
    pub fn delete_workflow(&self, name: &str) {
        let path = self.path(&format!("workflows/{name}"));
        let uid = |workflow: Option<Value>| Some(workflow?["metadata"]["uid"].clone());
        let deleted = uid(self.admin.find(&path).unwrap());
        self.admin.delete(&path).unwrap();
        wait_for("the workflow to go", || {
            let present = uid(self.admin.find(&path).ok()?);
            (present.is_none() || present != deleted).then_some(())
        });
    }

    /// What jobs have left in this namespace, each as `plural/name`. Persistent volumes count.
    pub fn leftovers(&self) -> Vec<String> {
        let kinds = ["workflows", "directivebreakdowns", "computes", "servers", "persistentstorageinstances"];
        let mounts =
            format!("/apis/{DWS}/clientmounts?labelSelector={GROUP}/workflow.namespace%3D{}", self.namespace);
        let lists = kinds.map(|kind| (kind, self.path(kind))).into_iter().chain([("clientmounts", mounts)]);
        let names = lists.flat_map(|(kind, path)| {
            let list = self.admin.get(&path).unwrap();
            let name = |object: &Value| format!("{kind}/{}", text(&object["metadata"]["name"]));
            items(&list["items"]).iter().map(name).collect::<Vec<_>>()
        });
        names.collect()
    }
}
