//! The orders that change something, as requests.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use http::StatusCode;
use serde_json::{Value, json};

use super::Shared;
use super::api::{Api, Url, found};
use super::breakdown::BreakdownStorage;
use super::machine::{Absences, Storage};
use super::movement::DataMovement;
use super::objects::{
    ATTACHED, Bare, DEFAULT, DISABLE_DATE, DISABLE_REASON, EXCLUSIVE, FILLED_FOR, MANAGED_BY, SITE, site,
};
use super::servers::Servers;
use super::store::{Cached, Change, Wire};
use super::workflow::{DwsWorkflow, WorkflowSpec};
use crate::backend::{Fault, Order, Scope};
use crate::directive::Command;
use crate::lifecycle::{Action, Proposal, Reply, State, Status};
use crate::model::{Allotment, Claim, NodeName};

/// One order being carried out.
pub struct Errand<'a> {
    pub shared: &'a Shared,
    pub api: &'a Api,
}

impl Errand<'_> {
    pub async fn carry_out(&self, order: &Order) -> Result<Reply, Fault> {
        match order {
            Order::Workflow(name, action) => return self.act(name, action).await,
            Order::Disable(rabbit, reason) => self.disable(rabbit, reason.as_deref()).await?,
            Order::MarkAbsent(nodes) => self.mark_absent(nodes).await?,
        }
        Ok(Reply::Done)
    }

    async fn act(&self, name: &str, action: &Action) -> Result<Reply, Fault> {
        let workflow = if matches!(action, Action::Create(_)) { None } else { self.find(name).await? };
        match (action, &workflow) {
            (Action::Create(proposal), _) => self.create(name, proposal).await?,
            (Action::SetUp(claim), Some(workflow)) => self.set_up(name, workflow, claim).await?,
            (Action::Advance(state), Some(workflow)) => self.advance(name, workflow, *state).await?,
            (Action::Force(nodes), Some(workflow)) => self.force(name, workflow, nodes).await?,
            (Action::Retry, Some(workflow)) => self.retry(name, workflow).await?,
            (Action::Delete, Some(workflow)) => self.delete(name, workflow).await?,
            (Action::FindBlockers, Some(workflow)) => {
                return self.survey(name, workflow).await.map(Reply::Blockers);
            }
            (Action::Collect, Some(workflow)) => {
                return Ok(Reply::Records(self.collect(name, workflow).await));
            }
            (Action::Token, Some(workflow)) => return self.token(workflow).await.map(Reply::Token),
            // Cleaning up after a workflow that is gone succeeds.
            (Action::FindBlockers, None) => return Ok(Reply::Blockers(Default::default())),
            (Action::Collect, None) => return Ok(Reply::Records(BTreeMap::new())),
            (Action::Advance(State::Teardown) | Action::Delete, None) => {}
            (_, None) => return Err(gone(name)),
        }
        Ok(Reply::Done)
    }

    pub fn namespace(&self) -> &str {
        &self.shared.opening.config.namespace
    }

    pub fn url(&self, plural: &str, name: &str) -> Url {
        self.api.dws(Some(self.namespace()), plural).join(name)
    }

    fn write_through<T: Cached>(&self, object: Wire<T>) {
        self.shared.update(|cache| T::store(cache).answered(Change::to(object)));
    }

    /// This site's workflow of that name. The watch may not have delivered it yet.
    async fn find(&self, name: &str) -> Result<Option<DwsWorkflow>, Fault> {
        let cached = self.shared.cache().workflows.get(name).cloned();
        if cached.is_some() {
            return Ok(cached);
        }
        Ok(self.fetch(name).await?.and_then(Result::ok))
    }

    /// The workflow as it is now, or as an error the `wlmID` of one that is not this site's.
    async fn fetch(&self, name: &str) -> Result<Option<Result<DwsWorkflow, String>>, Fault> {
        let Some(object) = found(self.api.get::<Wire<DwsWorkflow>>(&self.url("workflows", name)).await)?
        else {
            return Ok(None);
        };
        if object.metadata.label(SITE) != Some(site(&self.shared.opening)) {
            return Ok(Some(Err(object.spec.wlm.into())));
        }
        self.remember(object.clone());
        Ok(DwsWorkflow::condense(object).map(Ok))
    }

    /// A workflow that no watch covers would stay in the cache for good.
    fn remember(&self, workflow: Wire<DwsWorkflow>) {
        match &self.shared.opening.scope {
            Scope::Workflow(name) | Scope::WorkflowAndMachine(name) if **name != workflow.metadata.name => {}
            _ => self.write_through::<DwsWorkflow>(workflow),
        }
    }

    async fn create(&self, name: &str, proposal: &Proposal) -> Result<(), Fault> {
        let opening = &self.shared.opening;
        let spec = WorkflowSpec {
            desired_state: Some(State::Proposal),
            wlm: opening.scheduler.name().into(),
            job: proposal.job.clone().into(),
            user: proposal.owner.uid,
            group: proposal.owner.gid,
            directives: proposal.directives.iter().map(|directive| directive.text().into()).collect(),
        };
        let labels = json!({ MANAGED_BY: "warren", SITE: site(opening) });
        let metadata = json!({ "name": name, "labels": labels });
        let object = json!({ "apiVersion": self.api.dws_version(), "kind": "Workflow", "metadata": metadata, "spec": spec });
        match self.api.post(&self.api.dws(Some(self.namespace()), "workflows"), &object).await {
            Err(error) if error.is(StatusCode::CONFLICT) => {}
            created => return Ok(created.map(|object| self.remember(object))?),
        }
        let taken = format!("the workflow {}/{name} exists", self.namespace());
        match self.fetch(name).await? {
            Some(Ok(ours)) if !ours.deleting => {
                let is_same = WorkflowSpec { desired_state: spec.desired_state, ..ours.spec } == spec;
                is_same.then_some(()).ok_or_else(|| Fault::Refused(format!("{taken}, and is another job's")))
            }
            Some(Err(wlm)) => Err(Fault::Refused(format!(
                "{taken}, and is not this site's (its wlmID is {wlm:?}); delete it, or change rabbit.namespace"
            ))),
            _ => Err(Fault::Transient(format!("an earlier workflow named {name} is being deleted"))),
        }
    }

    async fn set_up(&self, name: &str, workflow: &DwsWorkflow, claim: &Claim) -> Result<(), Fault> {
        if workflow.state() > State::Proposal {
            return Ok(());
        }
        if self.shared.cache().workflow(name).is_none_or(|seen| seen.status != Status::Ready) {
            return Err(Fault::Transient(format!("the Proposal of {name} is not ready")));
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
        self.enter(name, workflow, State::Setup).await
    }

    /// The storage that each directive makes, by the directive's position.
    pub fn storage_of(&self, name: &str, workflow: &DwsWorkflow) -> Vec<(usize, BreakdownStorage)> {
        let cache = self.shared.cache();
        let breakdowns =
            cache.breakdowns.under(name).filter(|breakdown| breakdown.workflow_uid == workflow.uid);
        breakdowns.filter_map(|breakdown| Some((breakdown.directive, breakdown.storage.clone()?))).collect()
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

    async fn fill_computes(&self, name: &str, nodes: &[NodeName]) -> Result<(), Fault> {
        let data: Vec<Value> = nodes.iter().map(|node| json!({ "name": node })).collect();
        self.api.patch::<Bare>(&self.url("computes", name), &json!({ "data": data })).await?;
        Ok(())
    }

    async fn advance(&self, name: &str, workflow: &DwsWorkflow, state: State) -> Result<(), Fault> {
        match state {
            _ if workflow.state() >= state => Ok(()),
            State::Setup => Err(Fault::Refused("Setup needs a layout".into())),
            _ => self.enter(name, workflow, state).await,
        }
    }

    /// DWS would let a late request overwrite a Teardown that it has not yet taken up, so each request
    /// holds only in the state that it follows.
    async fn enter(&self, name: &str, workflow: &DwsWorkflow, state: State) -> Result<(), Fault> {
        let mut patch = vec![test("/metadata/uid", &workflow.uid)];
        let before = State::ALL.into_iter().find(|before| before.next() == Some(state));
        if state != State::Teardown {
            patch.push(test("/spec/desiredState", before));
        }
        patch.push(set("/spec/desiredState", state));
        if state == State::Setup && workflow.has(|command| matches!(command, Command::PersistentDw { .. })) {
            patch.push(set(&format!("/metadata/labels/{}", ATTACHED.replace('/', "~1")), "true"));
        }
        match self.amend(name, workflow, patch).await? {
            Some(now) if now.state() < state => {
                let fault = if Some(now.state()) == before { Fault::Transient } else { Fault::Refused };
                Err(fault(format!("{name} cannot go from {} to {state}", now.state())))
            }
            _ => Ok(()),
        }
    }

    async fn force(&self, name: &str, workflow: &DwsWorkflow, nodes: &[NodeName]) -> Result<(), Fault> {
        let state = workflow.state();
        match state {
            State::Setup => self.fill_computes(name, nodes).await?,
            // Slices are dealt out by position, so a shorter list would move them under mounted nodes.
            State::PreRun => {}
            _ => return Ok(()),
        }
        // DWS clears the flag as it takes up a state, so it must have done that first.
        let patch = vec![
            test("/metadata/uid", &workflow.uid),
            test("/spec/desiredState", state),
            test("/status/state", state),
            set("/spec/forceReady", true),
        ];
        match self.amend(name, workflow, patch).await? {
            Some(now) if now.state() == state => Err(Fault::Transient(format!("DWS has not begun {state}"))),
            _ => Ok(()),
        }
    }

    /// Sends a JSON patch. If one of its tests fails, gives the workflow as it is instead.
    async fn amend(
        &self,
        name: &str,
        old: &DwsWorkflow,
        patch: Vec<Value>,
    ) -> Result<Option<DwsWorkflow>, Fault> {
        match self.api.patch(&self.url("workflows", name), &patch.into()).await {
            Ok(object) => self.remember(object),
            // The order of states is tested above, so DWS can only mean "not yet".
            Err(error) if error.denial().is_some() => {
                return Err(Fault::Transient(Fault::from(error).to_string()));
            }
            Err(error) if error.is(StatusCode::UNPROCESSABLE_ENTITY) || error.is(StatusCode::NOT_FOUND) => {
                let now = self.fetch(name).await?.and_then(Result::ok).filter(|now| now.uid == old.uid);
                return now.map(Some).ok_or_else(|| gone(name));
            }
            Err(error) => return Err(error.into()),
        }
        Ok(None)
    }

    /// NNF retries everything by itself but a copy that has failed, which it starts again only once the
    /// record of the failure is deleted.
    async fn retry(&self, name: &str, workflow: &DwsWorkflow) -> Result<(), Fault> {
        let is_owed = |copy: &&DataMovement| copy.has_failed && copy.belongs_to(workflow, workflow.state());
        let failed: Vec<DataMovement> =
            self.shared.cache().data_movements.under(name).filter(is_owed).cloned().collect();
        let deletions = failed.iter().map(|copy| async {
            self.api.delete(&self.api.data_movements(Some(&copy.namespace)).join(&copy.name), &copy.uid).await
        });
        match try_join_all(deletions).await {
            Err(error) if error.is(StatusCode::FORBIDDEN) => Err(Fault::Refused(
                "NNF tries a copy again only once its NnfDataMovement is deleted, which the stock role does not \
                 allow; ask an administrator to grant Warren `delete` on nnfdatamovements.nnf.cray.hpe.com"
                    .into(),
            )),
            deleted => Ok(deleted.map(drop)?),
        }
    }

    async fn delete(&self, name: &str, workflow: &DwsWorkflow) -> Result<(), Fault> {
        if !workflow.deleting && !self.shared.cache().is_doomed(name) {
            self.api.delete(&self.url("workflows", name), &workflow.uid).await?;
            self.shared.update(|cache| cache.doom(name, &workflow.uid));
        }
        Ok(())
    }

    async fn disable(&self, rabbit: &str, reason: Option<&str>) -> Result<(), Fault> {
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

    async fn mark_absent(&self, nodes: &BTreeMap<NodeName, bool>) -> Result<(), Fault> {
        let states: BTreeMap<&NodeName, &str> =
            nodes.iter().map(|(node, absent)| (node, if *absent { "Disabled" } else { "Enabled" })).collect();
        let url = self.api.dws(Some(DEFAULT), "systemstatuses").join(DEFAULT);
        let status = found(self.api.patch(&url, &json!({ "data": { "nodes": states } })).await)?;
        let missing =
            || Fault::Refused(format!("DWS has no SystemStatus {DEFAULT}/{DEFAULT} to mark nodes in"));
        self.write_through::<Absences>(status.ok_or_else(missing)?);
        Ok(())
    }
}

/// Passing, because the watch is about to say so, and the lifecycle decides what follows.
fn gone(name: &str) -> Fault {
    Fault::Transient(format!("the workflow {name} is gone"))
}

fn test(path: &str, value: impl serde::Serialize) -> Value {
    json!({ "op": "test", "path": path, "value": value })
}

fn set(path: &str, value: impl serde::Serialize) -> Value {
    json!({ "op": "add", "path": path, "value": value })
}

fn allocation_set(allotment: &Allotment) -> Value {
    let counts = allotment.counts.iter().filter(|(_, count)| **count > 0);
    let storage: Vec<Value> =
        counts.map(|(rabbit, count)| json!({ "name": rabbit, "allocationCount": count })).collect();
    json!({ "label": allotment.label, "allocationSize": allotment.bytes, "storage": storage })
}
