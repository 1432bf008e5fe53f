//! The reads and writes that the orders share.

use http::StatusCode;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::api::{Api, ApiError, Url, found};
use super::breakdown::BreakdownStorage;
use super::cache::Stored;
use super::mounts::Mounts;
use super::objects::{Named, Object, SITE, WORKFLOW_UID, site};
use super::shared::Shared;
use super::store::{Cached, Change, Wire};
use super::workflow::DwsWorkflow;
use crate::backend::Fault;
use crate::model::NodeName;

/// Carries out one order.
pub struct Client<'a> {
    pub shared: &'a Shared,
    pub api: &'a Api,
}

/// What the API server has under a workflow's name.
pub enum Lookup {
    Ours(Box<DwsWorkflow>),
    /// Another site's or another tool's, with its `wlmID`.
    Foreign {
        wlm: Box<str>,
    },
    Missing,
}

impl Lookup {
    fn ours(self) -> Option<DwsWorkflow> {
        if let Self::Ours(workflow) = self { Some(*workflow) } else { None }
    }
}

impl Client<'_> {
    pub fn namespace(&self) -> &str {
        &self.shared.opening.config.namespace
    }

    pub fn url(&self, plural: &str, name: &str) -> Url {
        self.api.dws(Some(self.namespace()), plural).join(name)
    }

    pub fn write_through<T: Stored>(&self, object: Wire<T>) {
        self.shared.update(|cache| T::store(cache).answered(Change::to(object)));
    }

    /// This site's workflow of that name. The watch may not have delivered it yet.
    pub async fn find(&self, name: &str) -> Result<Option<DwsWorkflow>, ApiError> {
        let cached = self.shared.cache().workflows.get(name).cloned();
        if cached.is_some() { Ok(cached) } else { Ok(self.fetch(name).await?.ours()) }
    }

    pub async fn fetch(&self, name: &str) -> Result<Lookup, ApiError> {
        Ok(match found(self.api.get::<Wire<DwsWorkflow>>(&self.url("workflows", name)).await)? {
            Some(object) if object.metadata.label(SITE) == Some(site(&self.shared.opening)) => {
                self.write_through::<DwsWorkflow>(object.clone());
                DwsWorkflow::condense(object).map_or(Lookup::Missing, |ours| Lookup::Ours(ours.into()))
            }
            Some(object) => Lookup::Foreign { wlm: object.spec.wlm },
            None => Lookup::Missing,
        })
    }

    /// Sends a JSON patch. If one of its tests fails, gives the workflow as it is instead.
    pub async fn patch_workflow(
        &self,
        name: &str,
        old: &DwsWorkflow,
        patch: Vec<Value>,
    ) -> Result<Option<DwsWorkflow>, Fault> {
        match self.api.patch(&self.url("workflows", name), &patch.into()).await {
            Ok(object) => self.write_through::<DwsWorkflow>(object),
            // Each patch tests the order of states itself, so DWS can only mean "not yet".
            Err(error) if error.denial().is_some() => {
                return Err(Fault::Transient(Fault::from(error).to_string()));
            }
            Err(error) if error.is(StatusCode::UNPROCESSABLE_ENTITY) || error.is(StatusCode::NOT_FOUND) => {
                let now = self.fetch(name).await?.ours().filter(|now| now.uid == old.uid);
                return now.map(Some).ok_or_else(|| Fault::no_workflow(name));
            }
            Err(error) => return Err(error.into()),
        }
        Ok(None)
    }

    /// The storage that each directive makes, with the directive's position, in that order.
    pub fn storage_of(&self, name: &str, workflow: &DwsWorkflow) -> Vec<(usize, BreakdownStorage)> {
        let cache = self.shared.cache();
        let breakdowns = cache.breakdowns_of(name, workflow).into_iter();
        breakdowns.filter_map(|breakdown| Some((breakdown.directive, breakdown.storage.clone()?))).collect()
    }

    /// The nodes that DWS has been given for a workflow.
    pub async fn computes(&self, name: &str) -> Result<Vec<NodeName>, ApiError> {
        let computes: Object<Vec<Named>, IgnoredAny> = self.api.get(&self.url("computes", name)).await?;
        Ok(computes.spec.iter().map(|node| NodeName::from(&*node.name)).collect())
    }

    pub async fn mounts(&self, workflow: &DwsWorkflow) -> Result<Mounts, ApiError> {
        let url = self.api.dws(None, "clientmounts").labelled(&format!("{WORKFLOW_UID}={}", workflow.uid));
        let mut mounts = Mounts::default();
        self.api.list(&url, |mount| mounts.add(mount)).await?;
        Ok(mounts)
    }
}

pub fn test(path: &str, value: impl serde::Serialize) -> Value {
    json!({ "op": "test", "path": path, "value": value })
}

pub fn set(path: &str, value: impl serde::Serialize) -> Value {
    json!({ "op": "add", "path": path, "value": value })
}

/// Sets a label, which a JSON patch can do because Warren's workflows always have some.
pub fn label(key: &str, value: &str) -> Value {
    set(&format!("/metadata/labels/{}", key.replace('/', "~1")), value)
}
