//! A process's connections to the database.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::store::{Store, StoreError, Stored, Tables};

/// Two connections, so that a read never waits for a write. Each is opened when first needed.
pub struct Records {
    open: Box<dyn Fn() -> Stored<Store> + Send + Sync>,
    reader: Mutex<Option<Store>>,
    writer: Mutex<Option<Store>>,
}

impl Records {
    pub fn new(open: impl Fn() -> Stored<Store> + Send + Sync + 'static) -> Self {
        Self { open: Box::new(open), reader: Mutex::default(), writer: Mutex::default() }
    }

    pub fn read<T>(&self, look: impl FnOnce(Tables<'_>) -> Stored<T>) -> Stored<T> {
        self.connected(&mut locked(&self.reader))?.read(look)
    }

    pub fn write<T, E: From<StoreError>>(
        &self,
        change: impl FnOnce(Tables<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        self.connected(&mut locked(&self.writer))?.write(change)
    }

    /// What `warren doctor` should say of the volumes.
    pub fn problems(&self) -> Vec<String> {
        let volumes = self.read(|tables| tables.volumes()).unwrap_or_default();
        let damaged = volumes.into_iter().filter(|volume| volume.damaged).filter_map(|volume| volume.name);
        damaged
            .map(|name| format!("volume {name} has lost data; copy out what is sound, and destroy it"))
            .collect()
    }

    fn connected<'a>(&self, slot: &'a mut Option<Store>) -> Stored<&'a mut Store> {
        match slot {
            Some(store) => Ok(store),
            None => Ok(slot.insert((self.open)()?)),
        }
    }
}

/// A panic elsewhere leaves nothing half done here: a transaction rolls back as it unwinds.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
