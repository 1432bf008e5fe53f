//! What the watching thread shares with the threads that give orders.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use tokio::sync::{Notify, watch};

use super::api::Api;
use super::cache::Cache;
use crate::backend::{Fault, NotReady, Opening};

pub struct Shared {
    pub opening: Opening,
    cache: Mutex<Cache>,
    /// The connection, for as long as the cache is complete and current.
    pub link: watch::Sender<Result<Arc<Api>, NotReady>>,
    /// When `observe` will have news although no object has changed.
    pub alarm: watch::Sender<Option<Instant>>,
    /// A page of a list has arrived.
    pub progress: Notify,
}

impl Shared {
    pub fn new(opening: Opening) -> Self {
        Self {
            cache: Mutex::new(Cache::new(&opening)),
            link: watch::Sender::new(Err(NotReady::Starting)),
            alarm: watch::Sender::new(None),
            progress: Notify::new(),
            opening,
        }
    }

    pub fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the cache, and wakes the engine if `change` says that there is news.
    pub fn update(&self, change: impl FnOnce(&mut Cache) -> bool) {
        let is_news = change(&mut self.cache());
        if is_news && self.link.borrow().is_ok() {
            (self.opening.wake)();
        }
    }

    pub fn set_unavailable(&self, reason: String) {
        let not_ready = NotReady::Unavailable(reason.clone());
        if self.link.send_replace(Err(not_ready.clone())).err() != Some(not_ready) {
            tracing::warn!("waiting for {reason}");
            (self.opening.wake)();
        }
    }

    pub fn set_connected(&self, api: Arc<Api>) {
        if let Err(NotReady::Unavailable(_)) = self.link.send_replace(Ok(api)) {
            tracing::info!("DWS is available again");
        }
        (self.opening.wake)();
    }

    /// Waits for the first lists, so that an order may be given straight after opening.
    pub async fn connection(&self) -> Result<Arc<Api>, Fault> {
        let mut link = self.link.subscribe();
        match link.wait_for(|link| !matches!(link, Err(NotReady::Starting))).await.as_deref() {
            Ok(Ok(api)) => Ok(api.clone()),
            Ok(Err(NotReady::Unavailable(reason))) => Err(Fault::Transient(format!("waiting for {reason}"))),
            _ => Err(Fault::Transient("waiting for DWS".into())),
        }
    }
}
