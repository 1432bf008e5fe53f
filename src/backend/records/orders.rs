//! Carrying out an order on the records.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::connections::Records;
use super::record::{Outcome, VolumeRecord, WorkflowRecord};
use super::store::{Stored, Tables};
use super::{transitions, volumes};
use crate::backend::{Fault, NotReady, Opening, Order, check_symbols};
use crate::directive::Directive;
use crate::lifecycle::{Action, Blockers, LISTING_KEY, Reply, State, USAGE_KEY, Variables};
use crate::model::{Abilities, NodeName, RabbitName, Topology, WorkflowName};

/// What differs between the back ends that keep these records.
pub trait Storage {
    fn opening(&self) -> &Opening;
    fn records(&self) -> &Records;
    /// An unchanged one keeps its `Arc`.
    fn topology(&self) -> Result<Arc<Topology>, NotReady>;
    fn abilities(&self) -> Abilities;
    fn variables(&self, record: &WorkflowRecord) -> Variables;
    fn blockers(&self, tables: Tables<'_>, record: &WorkflowRecord) -> Stored<Blockers>;
    /// A node that can reach a volume which has no slices.
    fn client(&self, volume: &VolumeRecord) -> Option<NodeName>;
    fn give_up(&self, rabbit: &RabbitName) -> Result<(), Fault>;

    /// Edits a record, and sees to the work that then remains. Says whether there was such a record.
    fn change(
        &self,
        name: &WorkflowName,
        edit: impl FnOnce(Tables<'_>, &mut WorkflowRecord) -> Result<(), Fault>,
    ) -> Result<bool, Fault>;
}

pub fn apply(storage: &impl Storage, order: &Order) -> Result<Reply, Fault> {
    match order {
        Order::Workflow(name, action) => return act(storage, name, action),
        Order::Disable(rabbit, reason) => {
            storage.records().write(|tables| tables.set_disabled(rabbit, reason.as_deref()))?
        }
        Order::MarkAbsent(nodes) => storage
            .records()
            .write(|tables| nodes.iter().try_for_each(|(node, absent)| tables.set_absent(node, *absent)))?,
        Order::GiveUp(rabbit) => storage.give_up(rabbit)?,
        Order::Volume(name, change) => storage
            .records()
            .write(|tables| volumes::change(tables, &storage.opening().config.namespace, name, change))?,
    }
    Ok(Reply::Done)
}

fn act(storage: &impl Storage, name: &WorkflowName, action: &Action) -> Result<Reply, Fault> {
    let records = storage.records();
    let stored = || records.read(|tables| tables.workflow(name));
    let groups = |uid, directives: &[Directive]| {
        volumes::groups_that_matter(records, &storage.opening().config.namespace, uid, directives)
    };
    let found = match action {
        Action::Create(proposal) => {
            check_symbols(proposal, &storage.opening().config, false)?;
            let groups = groups(proposal.owner.uid, &proposal.directives)?;
            records
                .write(|tables| {
                    transitions::create(
                        tables,
                        storage.opening(),
                        &storage.abilities(),
                        name,
                        proposal,
                        &groups,
                    )
                })
                .map(|()| true)
        }
        Action::SetUp(claim) => {
            let topology =
                storage.topology().map_err(|error| Fault::Transient(format!("waiting for {error}")))?;
            let groups =
                stored()?.map_or(Ok(Vec::new()), |record| groups(record.owner.uid, &record.directives))?;
            storage.change(name, |tables, record| {
                transitions::set_up(tables, record, claim, &topology, &groups, |volume| {
                    storage.client(volume)
                })
            })
        }
        Action::Advance(state) => {
            storage.change(name, |tables, record| transitions::advance(tables, record, *state))
        }
        Action::Force(nodes) => storage.change(name, |_, record| transitions::force(record, nodes)),
        Action::Retry => storage.change(name, |tables, record| transitions::retry(tables, record, None)),
        Action::RetryTo(directory) => {
            storage.change(name, |tables, record| transitions::retry(tables, record, Some(directory)))
        }
        Action::Delete => storage.change(name, transitions::delete),
        Action::FindBlockers => {
            let find = |tables: Tables<'_>| {
                tables.workflow(name)?.map(|record| storage.blockers(tables, &record)).transpose()
            };
            return Ok(Reply::Blockers(records.read(find)?.unwrap_or_default()));
        }
        Action::Collect => {
            let collect = |record: WorkflowRecord| as_on_dws(&record, &storage.variables(&record));
            return Ok(Reply::Records(stored()?.map(collect).unwrap_or_default()));
        }
        Action::Token => {
            return stored()?.map(|_| Reply::Token(None)).ok_or_else(|| Fault::no_workflow(name));
        }
    }?;
    if found || matches!(action, Action::Delete | Action::Advance(State::Teardown)) {
        Ok(Reply::Done)
    } else {
        Err(Fault::no_workflow(name))
    }
}

/// The workflow in the shape of DWS's, for the tools that read it from the job's records, and what was found out.
fn as_on_dws(record: &WorkflowRecord, variables: &Variables) -> BTreeMap<String, Value> {
    let workflow = json!({
        "kind": "Workflow",
        "metadata": { "name": record.name, "namespace": record.namespace },
        "spec": {
            "desiredState": record.state,
            "wlmID": record.scheduler,
            "jobID": record.job,
            "userID": record.owner.uid,
            "groupID": record.owner.gid,
            "dwDirectives": record.directives,
        },
        "status": { "state": record.state, "ready": record.outcome == Outcome::Ready, "env": variables },
    });
    let usage = (!record.usage.is_empty()).then(|| (USAGE_KEY, json!(Vec::from_iter(record.usage.values()))));
    let listing = record.listing.as_ref().map(|listing| (LISTING_KEY, json!(listing)));
    [("rabbit_workflow", workflow)]
        .into_iter()
        .chain(usage)
        .chain(listing)
        .map(|(key, value)| (key.into(), value))
        .collect()
}
