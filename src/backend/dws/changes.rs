//! The orders that take a workflow through its states, and those that change the machine.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use http::StatusCode;
use serde_json::{Value, json};

use super::api::found;
use super::breakdown::BreakdownStorage;
use super::client::{Client, Lookup, label, set, test};
use super::machine::{Storage, SystemStatus};
use super::objects::{
    Bare, DEFAULT, DISABLE_DATE, DISABLE_REASON, EXCLUSIVE, EXTERNAL_NODES, FILLED_FOR, MANAGED_BY, SITE,
    site,
};
use super::servers::Servers;
use super::store::Wire;
use super::workflow::{DwsWorkflow, WorkflowSpec};
use crate::backend::{Fault, check_symbols};
use crate::lifecycle::{Proposal, State, Status};
use crate::model::{Allotment, Claim, NodeName};

impl Client<'_> {
    pub async fn create(&self, name: &str, proposal: &Proposal) -> Result<(), Fault> {
        let opening = &self.shared.opening;
        check_symbols(proposal, &opening.config, true)?;
        let expand = |path: &str| {
            proposal.symbols.as_ref().map_or(path.into(), |symbols| symbols.expand(path).concat())
        };
        let spec = WorkflowSpec {
            desired_state: Some(State::Proposal),
            wlm: opening.scheduler.name().into(),
            job: proposal.job.clone().into(),
            user: proposal.owner.uid,
            group: proposal.owner.gid,
            directives: proposal
                .directives
                .iter()
                .map(|directive| directive.for_dws(expand).into())
                .collect(),
        };
        let labels = json!({ MANAGED_BY: "warren", SITE: site(opening) });
        let metadata = json!({ "name": name, "labels": labels });
        let object = json!({ "apiVersion": self.api.dws_version(), "kind": "Workflow", "metadata": metadata, "spec": spec });
        match self.api.post(&self.api.dws(Some(self.namespace()), "workflows"), &object).await {
            Err(error) if error.is(StatusCode::CONFLICT) => {}
            created => return Ok(created.map(|object| self.write_through::<DwsWorkflow>(object))?),
        }
        let taken = format!("the workflow {}/{name} exists", self.namespace());
        match self.fetch(name).await? {
            Lookup::Ours(ours) if !ours.deleting => {
                let is_same = WorkflowSpec { desired_state: spec.desired_state, ..ours.spec } == spec;
                is_same.then_some(()).ok_or_else(|| Fault::Refused(format!("{taken}, and is another job's")))
            }
            Lookup::Foreign { wlm } => Err(Fault::Refused(format!(
                "{taken}, and is not this site's (its wlmID is {wlm:?}); delete it, or change rabbit.namespace"
            ))),
            _ => Err(Fault::Transient(format!("an earlier workflow named {name} is being deleted"))),
        }
    }

    pub async fn set_up(&self, name: &str, workflow: &DwsWorkflow, claim: &Claim) -> Result<(), Fault> {
        if workflow.state() > State::Proposal {
            return Ok(());
        }
        if self.shared.cache().workflow(name).is_none_or(|seen| seen.status != Status::Ready) {
            return Err(Fault::Transient(format!("the Proposal of {name} is not ready")));
        }
        // Submission refuses these, but the job may have been queued by a release that did not.
        if let Some(character) = workflow.directives().find_map(|(_, directive)| directive.shell_character())
        {
            return Err(Fault::Refused(format!(
                "a directive holds `{character}`, which NNF would pass to a shell"
            )));
        }
        let mut layouts = Vec::new();
        for (directive, storage) in self.storage_of(name, workflow) {
            let sets: Vec<&Allotment> =
                claim.allotments.iter().filter(|set| set.directive == directive).collect();
            if !sets.iter().map(|set| &*set.label).eq(storage.allocation_sets.iter().map(|set| &*set.label)) {
                return Err(Fault::Refused(format!(
                    "the layout of directive {directive} is not what DWS asks for"
                )));
            }
            layouts.push((storage, sets));
        }
        let servers = layouts.iter().map(|(storage, sets)| self.fill_servers(workflow, storage, sets));
        tokio::try_join!(try_join_all(servers), self.fill_computes(name, &claim.nodes))?;
        let topology = self.shared.cache().machine().topology;
        let is_external = claim.nodes.iter().any(|node| topology.rabbit_for(node).is_none());
        self.enter(name, workflow, State::Setup, is_external.then(|| label(EXTERNAL_NODES, "true"))).await
    }

    async fn fill_servers(
        &self,
        workflow: &DwsWorkflow,
        storage: &BreakdownStorage,
        sets: &[&Allotment],
    ) -> Result<(), Fault> {
        let url = self.url("servers", &storage.reference.name);
        let exclusive = json!(sets.iter().map(|set| &set.exclusive).collect::<Vec<_>>()).to_string();
        let mut patch = json!({
            "metadata": { "annotations": { EXCLUSIVE: exclusive, FILLED_FOR: workflow.uid } },
            "spec": { "allocationSets": sets.iter().copied().map(allocation_set).collect::<Vec<_>>() },
        });
        // Asked to create a name that exists, NNF hands back the Servers of the live volume.
        if storage.is_persistent() {
            let Wire::<Servers> { metadata, spec, .. } = self.api.get(&url).await?;
            if !spec.allocation_sets.is_empty() && metadata.annotation(FILLED_FOR) != Some(&workflow.uid) {
                return Err(Fault::Refused(format!(
                    "the persistent volume {} already exists",
                    metadata.name
                )));
            }
            patch["metadata"]["resourceVersion"] = metadata.resource_version.into();
        }
        self.write_through::<Servers>(self.api.patch(&url, &patch).await?);
        Ok(())
    }

    pub async fn fill_computes(&self, name: &str, nodes: &[NodeName]) -> Result<(), Fault> {
        let data: Vec<Value> = nodes.iter().map(|node| json!({ "name": node })).collect();
        self.api.patch::<Bare>(&self.url("computes", name), &json!({ "data": data })).await?;
        Ok(())
    }

    pub async fn advance(&self, name: &str, workflow: &DwsWorkflow, state: State) -> Result<(), Fault> {
        match state {
            _ if workflow.state() >= state => Ok(()),
            State::Setup => Err(Fault::Refused("Setup needs a layout".into())),
            _ => self.enter(name, workflow, state, None).await,
        }
    }

    /// DWS would let a late request overwrite a Teardown that it has not yet taken up, so each request
    /// holds only in the state that it follows.
    async fn enter(
        &self,
        name: &str,
        workflow: &DwsWorkflow,
        state: State,
        more: Option<Value>,
    ) -> Result<(), Fault> {
        let mut patch = vec![test("/metadata/uid", &workflow.uid)];
        let before = State::ALL.into_iter().find(|before| before.next() == Some(state));
        if state != State::Teardown {
            patch.push(test("/spec/desiredState", before));
        }
        patch.push(set("/spec/desiredState", state));
        patch.extend(more);
        match self.patch_workflow(name, workflow, patch).await? {
            Some(now) if now.state() < state => {
                let fault = if Some(now.state()) == before { Fault::Transient } else { Fault::Refused };
                Err(fault(format!("{name} cannot go from {} to {state}", now.state())))
            }
            _ => Ok(()),
        }
    }

    pub async fn delete(&self, name: &str, workflow: &DwsWorkflow) -> Result<(), Fault> {
        if !workflow.deleting && !self.shared.cache().is_deleted(name) {
            self.api.delete(&self.url("workflows", name), &workflow.uid).await?;
            self.shared
                .update(|cache| cache.remember(name, workflow, |memory| memory.is_deleted = true).is_some());
        }
        Ok(())
    }

    pub async fn disable(&self, rabbit: &str, reason: Option<&str>) -> Result<(), Fault> {
        let date = reason.map(|_| jiff::Timestamp::now().strftime("%F %TZ").to_string());
        let patch = json!({
            "metadata": { "annotations": { DISABLE_REASON: reason, DISABLE_DATE: date } },
            "spec": { "state": if reason.is_some() { "Disabled" } else { "Enabled" } },
        });
        let storage =
            found(self.api.patch(&self.api.dws(Some(DEFAULT), "storages").join(rabbit), &patch).await)?;
        let storage = storage.ok_or_else(|| Fault::Refused(format!("DWS has no rabbit named {rabbit:?}")))?;
        self.write_through::<Storage>(storage);
        Ok(())
    }

    pub async fn mark_absent(&self, nodes: &BTreeMap<NodeName, bool>) -> Result<(), Fault> {
        let states: BTreeMap<&NodeName, &str> =
            nodes.iter().map(|(node, absent)| (node, if *absent { "Disabled" } else { "Enabled" })).collect();
        let url = self.api.dws(Some(DEFAULT), "systemstatuses").join(DEFAULT);
        let status = found(self.api.patch(&url, &json!({ "data": { "nodes": states } })).await)?;
        let missing =
            || Fault::Refused(format!("DWS has no SystemStatus {DEFAULT}/{DEFAULT} to mark nodes in"));
        self.write_through::<SystemStatus>(status.ok_or_else(missing)?);
        Ok(())
    }
}

fn allocation_set(allotment: &Allotment) -> Value {
    let counts = allotment.counts.iter().filter(|(_, count)| **count > 0);
    let storage: Vec<Value> =
        counts.map(|(rabbit, count)| json!({ "name": rabbit, "allocationCount": count })).collect();
    json!({ "label": allotment.label, "allocationSize": allotment.bytes, "storage": storage })
}
