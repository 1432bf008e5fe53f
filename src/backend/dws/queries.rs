//! The orders that only ask: who holds a state up, what is worth keeping, and the token.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures::future::try_join_all;
use serde_json::{Value, json};

use super::api::{ApiError, Url, found};
use super::client::Client;
use super::movement::{DataMovement, Outcome};
use super::objects::{Bare, Page, children_of};
use super::servers::{Servers, Share};
use super::store::Cached;
use super::workflow::DwsWorkflow;
use crate::backend::Fault;
use crate::directive::Command;
use crate::lifecycle::{Blockers, State};
use crate::model::{Bytes, RabbitName, hostlist};

/// As much of the end of a container's log as flux-coral2 keeps.
const LOG_CHARACTERS: usize = 50_000;

/// What one directive allocates.
struct Allocated {
    shares: Vec<Share>,
    is_persistent: bool,
}

impl Allocated {
    fn holders(&self) -> impl Iterator<Item = &RabbitName> {
        self.shares.iter().filter(|share| share.held > Bytes::ZERO).map(|share| &share.rabbit)
    }
}

impl Client<'_> {
    pub async fn blockers(&self, name: &str, workflow: &DwsWorkflow) -> Result<Blockers, Fault> {
        let volumes = self.allocated(name, workflow).await?;
        let mut blockers = Blockers::default();
        match if workflow.deleting { State::Teardown } else { workflow.state() } {
            State::Setup => {
                let unmade = volumes.iter().flat_map(|volume| &volume.shares).filter(|share| !share.is_made);
                blockers.rabbits = unmade.map(|share| share.rabbit.clone()).collect();
            }
            State::PreRun if workflow.volumes().next().is_some() => {
                let (mounts, nodes) = tokio::try_join!(self.mounts(workflow), self.computes(name))?;
                blockers.nodes = mounts.not_mounted(workflow, &nodes);
            }
            State::PostRun => blockers.nodes = self.mounts(workflow).await?.unmounting(),
            State::Teardown => {
                let mounts = self.mounts(workflow).await?;
                blockers.nodes = mounts.nodes_deleting;
                blockers.rabbits = mounts.rabbits_deleting;
                blockers.rabbits.extend(self.stopping_copies(name));
                // NNF frees nothing until every mount has gone.
                if mounts.count == 0
                    && blockers.rabbits.is_empty()
                    && (workflow.deleting || !workflow.is_ready())
                {
                    blockers.rabbits = not_freeing(workflow, &volumes);
                }
            }
            _ => {}
        }
        blockers.data_location = match hostlist::encode(volumes.iter().flat_map(Allocated::holders)).as_str()
        {
            "" if workflow.has(|command| matches!(command, Command::PersistentDw { .. })) => {
                "in its persistent volumes".into()
            }
            "" => String::new(),
            rabbits => {
                format!("on {rabbits}, in the storage of the DWS workflow {}/{name}", self.namespace())
            }
        };
        Ok(blockers)
    }

    /// In the order of the directives.
    async fn allocated(&self, name: &str, workflow: &DwsWorkflow) -> Result<Vec<Allocated>, ApiError> {
        let mut volumes = Vec::new();
        for (_, storage) in self.storage_of(name, workflow) {
            let servers = found(self.api.get(&self.url("servers", &storage.reference.name)).await)?;
            let shares =
                servers.and_then(Servers::condense).map(|servers| servers.shares).unwrap_or_default();
            volumes.push(Allocated { shares, is_persistent: storage.is_persistent() });
        }
        Ok(volumes)
    }

    /// The rabbits whose mover has not let a deleted copy go. A job's own copies are not the mover's.
    fn stopping_copies(&self, name: &str) -> Vec<RabbitName> {
        let cache = self.shared.cache();
        let stopping = cache
            .data_movements
            .under(name)
            .filter(|copy| copy.deleting && copy.slice.is_some() && copy.state != Some(State::PostRun));
        stopping.map(|copy| copy.namespace.as_str().into()).collect()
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
        copies.sort_by_key(|copy| !matches!(copy.outcome, Outcome::Failed(_)));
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

    /// Every node of a job asks for it, so it is fetched once and kept in memory with the workflow.
    pub async fn token(&self, name: &str, workflow: &DwsWorkflow) -> Result<Option<String>, Fault> {
        let Some(place) = &workflow.status.workflow_token else { return Ok(None) };
        let fetch = || async {
            // Untyped, because the error from a typed reading could quote the token.
            let secret: Value =
                self.api.get(&Url::core(&place.secret_namespace, "secrets").join(&place.secret_name)).await?;
            let token = secret["data"]["token"].as_str().and_then(|text| BASE64_STANDARD.decode(text).ok());
            let missing = || Fault::Transient(format!("the Secret {} holds no token", place.secret_name));
            token.and_then(|bytes| String::from_utf8(bytes).ok()).ok_or_else(missing)
        };
        let token = self.shared.cache().remember(name, workflow, |memory| memory.token.clone());
        token.unwrap_or_default().get_or_try_init(fetch).await.cloned().map(Some)
    }
}

/// NNF frees one volume after another, so only the first that holds space has been asked to free it.
fn not_freeing(workflow: &DwsWorkflow, volumes: &[Allocated]) -> BTreeSet<RabbitName> {
    let scratch = || volumes.iter().filter(|volume| !volume.is_persistent);
    if let Some(first) = scratch().find(|volume| volume.holders().next().is_some()) {
        return first.holders().cloned().collect();
    }
    // A rabbit that was dropped in Setup is in no Servers, and NNF still waits for it.
    let lost = workflow.lost_slices.iter().filter_map(|slice| Some(slice.rsplit_once('-')?.0));
    let is_dropped =
        |rabbit: &&str| scratch().any(|it| it.shares.iter().all(|share| *share.rabbit != **rabbit));
    lost.filter(is_dropped).map(RabbitName::from).collect()
}
