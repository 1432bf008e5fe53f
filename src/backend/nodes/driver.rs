//! Keeps the work of each workflow's current state running, and that of each leftover and orphan.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::site::Site;
use super::work::{self, Attempt};
use super::{leftovers, shared};
use crate::backend::records::{Revisions, Storage, Stored};
use crate::model::WorkflowName;

pub struct Driver {
    site: Arc<Site>,
    runtime: Handle,
    /// Of two processes that have the records open, only the one that holds this gives the agents tasks.
    lock: Option<File>,
    announced: Option<Revisions>,
    driven: Option<Revisions>,
    workflows: HashMap<WorkflowName, (Attempt, JoinHandle<()>)>,
    /// Orphans too, whose ids are as random.
    leftovers: HashMap<String, JoinHandle<()>>,
}

impl Driver {
    pub fn new(site: Arc<Site>, runtime: Handle) -> Self {
        let (workflows, leftovers) = Default::default();
        Self { site, runtime, lock: None, announced: None, driven: None, workflows, leftovers }
    }

    /// Called whenever the records may have changed.
    pub fn look(&mut self) {
        let current = self.site.records().read(|tables| tables.revisions()).ok();
        if std::mem::replace(&mut self.announced, current) != current {
            (self.site.opening().wake)();
        }
        if self.lock.is_none() {
            self.lock = File::create(self.site.directory().join("driver"))
                .ok()
                .filter(|file| file.try_lock().is_ok());
        }
        if self.lock.is_some()
            && self.driven != current
            && let Err(error) = self.drive()
        {
            tracing::warn!("cannot give the agents their tasks yet: {error}");
        }
    }

    fn drive(&mut self) -> Stored<()> {
        let (scheduler, since) =
            (self.site.opening().scheduler, self.driven.map_or(0, |driven| driven.latest));
        let (revisions, changes, leftovers, orphans) = self.site.records().read(|tables| {
            Ok((
                tables.revisions()?,
                tables.changes(scheduler, since)?,
                leftovers::all(tables)?,
                tables.orphans()?,
            ))
        })?;
        for (name, record) in changes {
            let record = record.filter(|record| record.is_pending());
            let running = self.workflows.get(&name).filter(|(_, work)| !work.is_finished());
            if record.is_some() && record.as_ref().map(Attempt::of) == running.map(|(attempt, _)| *attempt) {
                continue;
            }
            self.workflows.remove(&name).inspect(|(_, overtaken)| overtaken.abort());
            if let Some(record) = record {
                let attempt = Attempt::of(&record);
                self.workflows
                    .insert(name, (attempt, self.runtime.spawn(work::run(self.site.clone(), record))));
            }
        }
        self.leftovers.retain(|_, work| !work.is_finished());
        for leftover in leftovers {
            let id = leftover.id.clone();
            self.leftovers
                .entry(id)
                .or_insert_with(|| self.runtime.spawn(work::clean(self.site.clone(), leftover)));
        }
        for orphan in orphans {
            let id = orphan.id.clone();
            self.leftovers
                .entry(id)
                .or_insert_with(|| self.runtime.spawn(shared::dispose(self.site.clone(), orphan)));
        }
        self.driven = Some(revisions);
        Ok(())
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.workflows.values().for_each(|(_, work)| work.abort());
        self.leftovers.values().for_each(JoinHandle::abort);
        // Closing alone would leave it locked in any child that another thread has just forked.
        self.lock.iter().for_each(|lock| _ = lock.unlock());
    }
}
