//! The orders that get a workflow past a failure: going on without some nodes, and copying again.

use std::collections::{BTreeSet, HashSet};

use futures::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use serde_json::{Value, json};

use super::api::{ApiError, found};
use super::client::{Client, set, test};
use super::movement::DataMovement;
use super::objects::LOST_SLICES;
use super::servers::Servers;
use super::store::{Cached, Wire};
use super::workflow::DwsWorkflow;
use crate::backend::Fault;
use crate::lifecycle::State;
use crate::model::{NodeName, hostlist};

/// Leaves room for other jobs' requests while a large copy is retried.
const RETRIES_AT_ONCE: usize = 8;

impl Client<'_> {
    pub async fn force(&self, name: &str, workflow: &DwsWorkflow, nodes: &[NodeName]) -> Result<(), Fault> {
        match workflow.state() {
            _ if workflow.is_ready() => Ok(()),
            // Calling Setup ready would leave the failed rabbit in NNF's storage, where it blocks every
            // later copy. Once the rabbit is out of the Servers, NNF finishes by itself.
            State::Setup => {
                self.drop_rabbits(name, workflow, nodes).await?;
                self.record_lost_slices(name, workflow, nodes).await?;
                self.fill_computes(name, nodes).await
            }
            // Slices are dealt out by position, so a shorter Computes would move them under mounted nodes.
            State::PreRun => {
                let mounts = self.mounts(workflow).await?;
                let late = hostlist::encode(mounts.not_mounted(workflow, nodes));
                if !late.is_empty() {
                    return Err(Fault::Transient(format!("{late} has not mounted")));
                }
                self.record_lost_slices(name, workflow, nodes).await?;
                // NNF has set the variables only as far as the volume that it is waiting for.
                let variables = mounts.variables(workflow).into_iter();
                let patch = variables.map(|(variable, path)| set(&format!("/status/env/{variable}"), path));
                self.force_ready(name, workflow, patch.collect()).await
            }
            State::PostRun => {
                let machine = self.shared.cache().machine();
                let unmounted = self.mounts(workflow).await?.check_unmounted(workflow, &machine);
                unmounted.map_err(|mounted| Fault::Transient(mounted.to_string()))?;
                if self.shared.cache().copies(name, workflow).is_offloading() {
                    return Err(Fault::Transient("a copy that the job asked for is still running".into()));
                }
                self.force_ready(name, workflow, Vec::new()).await
            }
            _ => Ok(()),
        }
    }

    async fn force_ready(&self, name: &str, workflow: &DwsWorkflow, more: Vec<Value>) -> Result<(), Fault> {
        let state = workflow.state();
        // DWS clears the flag as it takes up a state, so it must have done that first.
        let mut patch = vec![
            test("/metadata/uid", &workflow.uid),
            test("/spec/desiredState", state),
            test("/status/state", state),
            set("/spec/forceReady", true),
        ];
        patch.extend(more);
        match self.patch_workflow(name, workflow, patch).await? {
            Some(now) if now.state() == state => Err(Fault::Transient(format!("DWS has not begun {state}"))),
            _ => Ok(()),
        }
    }

    /// Takes out of the job's Servers each rabbit that has not made its slices and serves none of `nodes`.
    async fn drop_rabbits(
        &self,
        name: &str,
        workflow: &DwsWorkflow,
        nodes: &[NodeName],
    ) -> Result<(), Fault> {
        let topology = self.shared.cache().machine().topology;
        let needed: HashSet<_> =
            nodes.iter().filter_map(|node| Some(&topology.rabbit_for(node)?.name)).collect();
        for (_, storage) in self.storage_of(name, workflow) {
            // Only a job's own sliced volume, which has one allocation set, can do without a rabbit.
            let ([set], false) = (&*storage.allocation_sets, storage.is_persistent()) else { continue };
            let url = self.url("servers", &storage.reference.name);
            let object: Wire<Servers> = self.api.get(&url).await?;
            let size = object.spec.allocation_sets.first().map(|set| set.allocation_size);
            let shares = Servers::condense(object).map(|servers| servers.shares).unwrap_or_default();
            let kept = shares.iter().filter(|share| share.is_made || needed.contains(&share.rabbit));
            let kept: Vec<_> =
                kept.map(|it| json!({ "name": it.rabbit, "allocationCount": it.count })).collect();
            if kept.len() < shares.len() {
                let sets = json!([{ "label": set.label, "allocationSize": size, "storage": kept }]);
                let patch = json!({ "spec": { "allocationSets": sets } });
                self.write_through::<Servers>(self.api.patch(&url, &patch).await?);
            }
        }
        Ok(())
    }

    /// Changing the Workflow also makes NNF look at its Servers again, which it does not watch.
    async fn record_lost_slices(
        &self,
        name: &str,
        workflow: &DwsWorkflow,
        nodes: &[NodeName],
    ) -> Result<(), Fault> {
        let (all, kept): (HashSet<_>, HashSet<_>) =
            (self.computes(name).await?.into_iter().collect(), nodes.iter().collect());
        let mut lost: BTreeSet<String> = workflow.lost_slices.iter().map(|slice| slice.to_string()).collect();
        let topology = self.shared.cache().machine().topology;
        for rabbit in topology.rabbits() {
            let slices = rabbit.nodes.iter().filter(|node| all.contains(*node)).enumerate();
            let unused = slices.filter(|(_, node)| !kept.contains(node));
            lost.extend(unused.map(|(index, _)| format!("{}-{index}", rabbit.name)));
        }
        let annotations = json!({ LOST_SLICES: Vec::from_iter(lost).join(",") });
        let patch = json!({ "metadata": { "uid": workflow.uid, "annotations": annotations } });
        let patched = found(self.api.patch(&self.url("workflows", name), &patch).await)?;
        self.write_through::<DwsWorkflow>(patched.ok_or_else(|| Fault::no_workflow(name))?);
        Ok(())
    }

    /// NNF retries everything by itself but a copy that has failed.
    pub async fn retry(&self, name: &str, workflow: &DwsWorkflow) -> Result<(), Fault> {
        let (failed, has_failed_offload) = {
            let cache = self.shared.cache();
            let copies = cache.copies(name, workflow);
            (Vec::from_iter(copies.failed().cloned()), copies.failed_offloads().next().is_some())
        };
        if failed.is_empty() && has_failed_offload && workflow.state() == State::DataOut {
            return Err(Fault::Refused("only the job could repeat a copy that it asked for itself".into()));
        }
        let restarts = stream::iter(&failed).map(|copy| self.restart(copy));
        match restarts.buffer_unordered(RETRIES_AT_ONCE).try_collect().await {
            Err(error) if error.is(StatusCode::FORBIDDEN) => Err(Fault::Refused(
                "the stock role does not let Warren start a copy again; ask an administrator to grant it \
                 `patch` on nnfdatamovements/status"
                    .into(),
            )),
            outcome => Ok(outcome?),
        }
    }

    /// nnf-dm runs any movement that has no status. Deleting it instead would let NNF call the directive
    /// done on the strength of the others, and then perhaps never make it again.
    async fn restart(&self, copy: &DataMovement) -> Result<(), ApiError> {
        let url = self.api.data_movements(Some(&copy.namespace)).join(&copy.name).join("status");
        let patch = json!({ "metadata": { "uid": copy.uid }, "status": null });
        self.write_through::<DataMovement>(self.api.patch(&url, &patch).await?);
        Ok(())
    }
}
