//! The orders that only ask: who is late, what is worth keeping, and the token.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures::future::try_join_all;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::api::{ApiError, Url, found};
use super::changes::Errand;
use super::movement::DataMovement;
use super::objects::{Bare, Named, Object, Page, WORKFLOW_UID, children_of};
use super::servers::{Servers, Share};
use super::store::Cached;
use super::workflow::DwsWorkflow;
use crate::backend::Fault;
use crate::directive::Command;
use crate::lifecycle::{Blockers, State};
use crate::model::{Bytes, NodeName, hostlist};

/// As much of the end of a container's log as flux-coral2 keeps.
const LOG_CHARACTERS: usize = 50_000;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Mounts {
    mounts: Vec<Mount>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Mount {
    state: String,
    ready: bool,
}

impl Errand<'_> {
    pub async fn survey(&self, name: &str, workflow: &DwsWorkflow) -> Result<Blockers, Fault> {
        let (nodes, shares) = tokio::try_join!(self.late_nodes(name, workflow), self.shares(name, workflow))?;
        let holds = |share: &Share| share.held > Bytes::ZERO;
        let late = shares.iter().filter(|(share, is_persistent)| match workflow.state() {
            State::Setup => !share.is_made,
            State::Teardown => holds(share) && !is_persistent,
            _ => false,
        });
        let hosts = shares.iter().map(|(share, _)| share).filter(|share| holds(share));
        let data_location = match hostlist::encode(hosts.map(|share| &share.rabbit)).as_str() {
            "" if workflow.has(uses_volume) => "in its persistent volumes".into(),
            "" => String::new(),
            rabbits => {
                format!("on {rabbits}, in the storage of the DWS workflow {}/{name}", self.namespace())
            }
        };
        Ok(Blockers { nodes, rabbits: late.map(|(share, _)| share.rabbit.clone()).collect(), data_location })
    }

    /// What the workflow allocates, each with whether it outlives the job.
    async fn shares(&self, name: &str, workflow: &DwsWorkflow) -> Result<Vec<(Share, bool)>, ApiError> {
        let mut shares = Vec::new();
        for (_, storage) in self.storage_of(name, workflow) {
            let servers = found(self.api.get(&self.url("servers", &storage.reference.name)).await)?;
            let made = servers.and_then(Servers::condense).into_iter().flat_map(|servers| servers.shares);
            shares.extend(made.map(|share| (share, storage.is_persistent())));
        }
        Ok(shares)
    }

    async fn late_nodes(&self, name: &str, workflow: &DwsWorkflow) -> Result<BTreeSet<NodeName>, ApiError> {
        let goal = match workflow.state() {
            State::PreRun => "mounted",
            State::PostRun | State::Teardown => "unmounted",
            _ => return Ok(BTreeSet::new()),
        };
        let url = self.api.dws(None, "clientmounts").labelled(&format!("{WORKFLOW_UID}={}", workflow.uid));
        let listed: Page<Object<IgnoredAny, Mounts>> = self.api.get(&url).await?;
        let (mut late, mut served) = (BTreeSet::new(), BTreeSet::new());
        // Rabbits mount too, under names that end in `-servers`. Each node has a namespace of its name.
        for Object { metadata, status: Mounts { mounts }, .. } in listed.items {
            if metadata.name.ends_with("-computes") {
                let is_done =
                    !mounts.is_empty() && mounts.iter().all(|mount| mount.ready && mount.state == goal);
                if is_done { &mut served } else { &mut late }.insert(NodeName::from(metadata.namespace));
            }
        }
        // A node that cannot reach its storage gets no ClientMount at all.
        let mounts = |command: &Command| matches!(command, Command::JobDw { .. }) || uses_volume(command);
        if workflow.state() == State::PreRun && workflow.has(mounts) {
            let computes: Object<Vec<Named>, IgnoredAny> = self.api.get(&self.url("computes", name)).await?;
            let nodes = computes.spec.iter().map(|node| NodeName::from(&*node.name));
            late.extend(nodes.filter(|node| !served.contains(node)));
        }
        Ok(late)
    }

    /// A record that cannot be had is left out, since Teardown waits for this.
    pub async fn collect(&self, name: &str, workflow: &DwsWorkflow) -> BTreeMap<String, Value> {
        let object = json!({
            "apiVersion": self.api.dws_version(),
            "kind": "Workflow",
            "metadata": { "name": name, "namespace": self.namespace(), "uid": workflow.uid },
            "spec": workflow.spec,
            "status": workflow.status,
        });
        let (copies, log) =
            tokio::join!(self.saved_copies(name, workflow), self.container_log(name, workflow));
        let records = [
            ("rabbit_workflow", Ok(Some(object))),
            ("rabbit_datamovements", copies),
            ("rabbit_container_log", log),
        ];
        let kept = records.into_iter().filter_map(|(key, record)| {
            let record =
                record.inspect_err(|error| tracing::warn!("cannot save the {key} of {name}: {error}"));
            Some((key.to_owned(), record.ok()??))
        });
        kept.collect()
    }

    /// Up to `save_datamovements` of them, failures first.
    async fn saved_copies(&self, name: &str, workflow: &DwsWorkflow) -> Result<Option<Value>, ApiError> {
        let is_its = |copy: &&DataMovement| copy.workflow_uid == workflow.uid;
        let mut copies: Vec<DataMovement> =
            self.shared.cache().data_movements.under(name).filter(is_its).cloned().collect();
        copies.sort_by_key(|copy| !copy.has_failed);
        copies.truncate(self.shared.opening.config.save_datamovements);
        let objects = copies.iter().map(|copy| async {
            let mut object: Value =
                self.api.get(&self.api.data_movements(Some(&copy.namespace)).join(&copy.name)).await?;
            object.get_mut("metadata").and_then(Value::as_object_mut).map(|it| it.remove("managedFields"));
            Ok(object)
        });
        Ok(Some(try_join_all(objects).await?.into()))
    }

    async fn container_log(&self, name: &str, workflow: &DwsWorkflow) -> Result<Option<Value>, ApiError> {
        if !workflow.has(|command| matches!(command, Command::Container { .. })) {
            return Ok(None);
        }
        let pods = Url::core(self.namespace(), "pods");
        let first = pods.clone().labelled(&children_of(self.namespace(), name)).with("limit", "1");
        let listed: Page<Bare> = self.api.get(&first).await?;
        let Some(pod) = listed.items.first() else { return Ok(None) };
        let tail = pods.join(&pod.metadata.name).join("log").with("tailLines", &LOG_CHARACTERS.to_string());
        let log = self.api.read(&tail).await?;
        let log = String::from_utf8_lossy(&log);
        let start = log.char_indices().nth_back(LOG_CHARACTERS - 1).map_or(0, |(start, _)| start);
        Ok(Some(log[start..].into()))
    }

    pub async fn token(&self, workflow: &DwsWorkflow) -> Result<Option<String>, Fault> {
        let Some(place) = &workflow.status.workflow_token else { return Ok(None) };
        // Untyped, because the error from a typed reading could quote the token.
        let secret: Value =
            self.api.get(&Url::core(&place.secret_namespace, "secrets").join(&place.secret_name)).await?;
        let token = secret["data"]["token"].as_str().and_then(|encoded| BASE64_STANDARD.decode(encoded).ok());
        let missing = || Fault::Transient(format!("the Secret {} holds no token", place.secret_name));
        token.and_then(|bytes| String::from_utf8(bytes).ok()).map(Some).ok_or_else(missing)
    }
}

fn uses_volume(command: &Command) -> bool {
    matches!(command, Command::PersistentDw { .. })
}
