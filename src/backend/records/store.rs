//! The SQLite database that every process shares.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, Params, Row, TransactionBehavior, params};
use rusqlite_migration::{M, Migrations};
use serde::de::DeserializeOwned;

use super::record::{Use, VolumeRecord, WorkflowRecord};
use crate::backend::Fault;
use crate::model::{NodeName, RabbitName, Scheduler, WorkflowName};
use crate::sys::context::Context;

/// A back end lists one migration for each of its formats, this first. A released one never changes.
pub const FORMAT_1: M<'static> = M::up(include_str!("format-1.sql"));
/// For how many revisions the database remembers that a workflow has gone.
pub const TOMBSTONE_REVISIONS: i64 = 100_000;
const BUSY_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{} has format {found}, and this Warren reads up to format {known}; upgrade Warren", path.display())]
    Newer { path: PathBuf, found: u32, known: usize },
    #[error("the back end's database: {0}")]
    Database(#[from] rusqlite::Error),
    #[error("the back end's database: {0}")]
    Migration(#[from] rusqlite_migration::Error),
    #[error("the back end's database holds an unreadable record: {0}")]
    Record(#[from] serde_json::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<StoreError> for Fault {
    fn from(error: StoreError) -> Self {
        Self::Transient(error.to_string())
    }
}

impl From<StoreError> for io::Error {
    fn from(error: StoreError) -> Self {
        Self::other(error)
    }
}

pub type Stored<T> = Result<T, StoreError>;

pub struct Store {
    connection: Connection,
    commit_signal: File,
}

impl Store {
    pub fn open(directory: &Path, formats: &[M<'_>]) -> Stored<Self> {
        // SQLite does not wait its turn to switch to WAL, and two processes must not both migrate.
        let lock = File::open(directory).cannot("open", directory)?;
        lock.lock()?;
        let connection = connect(Self::database(directory), formats);
        lock.unlock()?;
        let path = Self::commit_signal(directory);
        let commit_signal = File::options().create(true).write(true).truncate(false).open(&path);
        Ok(Self { connection: connection?, commit_signal: commit_signal.cannot("open", &path)? })
    }

    pub fn database(directory: &Path) -> PathBuf {
        directory.join("state.db")
    }

    /// Written to after every change.
    pub fn commit_signal(directory: &Path) -> PathBuf {
        directory.join("committed")
    }

    /// For the results of work. They may be lost to a power cut, since the work would only be done again.
    pub fn unsynced(self) -> Stored<Self> {
        self.connection.pragma_update(None, "synchronous", "NORMAL")?;
        Ok(self)
    }

    /// Looks at one moment's state, without waiting for writers.
    pub fn read<T>(&mut self, look: impl FnOnce(Tables<'_>) -> Stored<T>) -> Stored<T> {
        look(Tables(&*self.connection.transaction()?))
    }

    /// Makes a change whole or not at all, while no other process can.
    pub fn write<T, E: From<StoreError>>(
        &mut self,
        change: impl FnOnce(Tables<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let before = self.connection.total_changes();
        let begun = self.connection.transaction_with_behavior(TransactionBehavior::Immediate);
        let transaction = begun.map_err(StoreError::from)?;
        let answer = change(Tables(&transaction))?;
        transaction.commit().map_err(StoreError::from)?;
        if self.connection.total_changes() != before {
            // A watcher that misses this sees the change at its next poll.
            self.commit_signal.write_at(b"\n", 0).ok();
        }
        Ok(answer)
    }
}

fn connect(path: PathBuf, formats: &[M<'_>]) -> Stored<Connection> {
    let mut connection = Connection::open(&path)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.set_prepared_statement_cache_capacity(32);
    let found: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if found as usize > formats.len() {
        return Err(StoreError::Newer { path, found, known: formats.len() });
    }
    connection.pragma_update(None, "journal_mode", "WAL")?;
    if (found as usize) < formats.len() {
        Migrations::from_slice(formats).to_latest(&mut connection)?;
    }
    Ok(connection)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Revisions {
    pub latest: i64,
    pub machine: i64,
}

/// The tables, within a transaction.
#[derive(Clone, Copy)]
pub struct Tables<'a>(&'a Connection);

impl Tables<'_> {
    pub fn revisions(self) -> Stored<Revisions> {
        let read = |row: &Row<'_>| Ok(Revisions { latest: row.get(0)?, machine: row.get(1)? });
        Ok(self.0.prepare_cached("SELECT latest, machine FROM clock")?.query_row([], read)?)
    }

    pub fn workflow(self, name: &str) -> Stored<Option<WorkflowRecord>> {
        Ok(self.records("SELECT record FROM workflows WHERE name = ? AND record IS NOT NULL", [name])?.pop())
    }

    pub fn workflows(self) -> Stored<Vec<WorkflowRecord>> {
        self.records("SELECT record FROM workflows WHERE record IS NOT NULL", [])
    }

    /// One scheduler's workflows that have changed or gone since `revision`.
    pub fn changes(
        self,
        scheduler: Scheduler,
        revision: i64,
    ) -> Stored<BTreeMap<WorkflowName, Option<WorkflowRecord>>> {
        let sql = "SELECT name, record FROM workflows WHERE revision > ? AND scheduler = ?";
        self.rows(sql, params![revision, scheduler.name()], |row| {
            let record = row.get::<_, Option<String>>(1)?.map(|text| serde_json::from_str(&text));
            Ok((name(row)?, record.transpose()?))
        })
    }

    pub fn pending(self) -> Stored<Vec<WorkflowName>> {
        self.rows("SELECT name FROM workflows WHERE pending", [], name)
    }

    pub fn save_workflow(self, record: &WorkflowRecord) -> Stored<()> {
        self.run("UPDATE clock SET latest = latest + 1", [])?;
        self.run(
            "REPLACE INTO workflows VALUES (?, ?, (SELECT latest FROM clock), ?, ?)",
            params![
                &*record.name,
                record.scheduler.name(),
                record.is_pending(),
                serde_json::to_string(record)?
            ],
        )
    }

    pub fn remove_workflow(self, name: &str) -> Stored<()> {
        self.run("UPDATE clock SET latest = latest + 1", [])?;
        self.run(
            "UPDATE workflows SET record = NULL, pending = 0, revision = (SELECT latest FROM clock) WHERE name = ?",
            [name],
        )?;
        self.run(
            "DELETE FROM workflows WHERE record IS NULL AND revision < (SELECT latest FROM clock) - ?",
            [TOMBSTONE_REVISIONS],
        )
    }

    pub fn volumes(self) -> Stored<Vec<VolumeRecord>> {
        self.records("SELECT record FROM volumes ORDER BY id", [])
    }

    pub fn volume(self, id: &str) -> Stored<Option<VolumeRecord>> {
        Ok(self.records("SELECT record FROM volumes WHERE id = ?", [id])?.pop())
    }

    /// The volumes that are left only to be deleted.
    pub fn orphans(self) -> Stored<Vec<VolumeRecord>> {
        self.records("SELECT record FROM volumes WHERE workflow IS NULL AND name IS NULL", [])
    }

    /// The one way to find a persistent volume.
    pub fn volume_named(self, namespace: &str, name: &str) -> Stored<Option<VolumeRecord>> {
        Ok(self
            .records("SELECT record FROM volumes WHERE namespace = ? AND name = ?", [namespace, name])?
            .pop())
    }

    /// The volumes that go when the workflow does.
    pub fn volumes_of(self, workflow: &str) -> Stored<Vec<VolumeRecord>> {
        self.records("SELECT record FROM volumes WHERE workflow = ?", [workflow])
    }

    pub fn new_volume_id(self) -> Stored<String> {
        Ok(self.0.query_row("SELECT lower(hex(randomblob(8)))", [], |row| row.get(0))?)
    }

    pub fn save_volume(self, volume: &VolumeRecord) -> Stored<()> {
        let VolumeRecord { id, namespace, name, workflow, .. } = volume;
        self.change_machine(
            "INSERT INTO volumes VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (id) DO UPDATE SET workflow = ?4, record = ?5",
            params![id, namespace, name.as_deref(), workflow.as_deref(), serde_json::to_string(volume)?],
        )
    }

    pub fn remove_volume(self, id: &str) -> Stored<()> {
        self.change_machine("DELETE FROM volumes WHERE id = ?", [id])
    }

    pub fn uses(self, workflow: &str) -> Stored<Vec<Use>> {
        let sql = "SELECT record, directive FROM uses JOIN volumes ON id = volume WHERE uses.workflow = ? ORDER BY 2";
        self.rows(sql, [workflow], |row| {
            Ok(Use { volume: record(row)?, directive: row.get::<_, u32>(1)? as usize })
        })
    }

    pub fn users(self, volume: &str, except: Option<&str>) -> Stored<Vec<WorkflowName>> {
        self.rows(
            "SELECT workflow FROM uses WHERE volume = ? AND workflow IS NOT ?",
            params![volume, except],
            name,
        )
    }

    pub fn begin_use(self, workflow: &str, directive: usize, volume: &str) -> Stored<()> {
        self.run("INSERT INTO uses VALUES (?, ?, ?)", params![workflow, directive as i64, volume])
    }

    pub fn end_use(self, workflow: &str, volume: &str) -> Stored<()> {
        self.run("DELETE FROM uses WHERE workflow = ? AND volume = ?", [workflow, volume])
    }

    pub fn disabled(self) -> Stored<BTreeMap<RabbitName, String>> {
        self.rows("SELECT rabbit, reason FROM disabled", [], |row| Ok((name(row)?, row.get(1)?)))
    }

    pub fn set_disabled(self, rabbit: &str, reason: Option<&str>) -> Stored<()> {
        match reason {
            Some(reason) => self.change_machine("REPLACE INTO disabled VALUES (?, ?)", [rabbit, reason]),
            None => self.change_machine("DELETE FROM disabled WHERE rabbit = ?", [rabbit]),
        }
    }

    pub fn absent(self) -> Stored<BTreeSet<NodeName>> {
        self.rows("SELECT node FROM absent", [], name)
    }

    pub fn set_absent(self, node: &str, absent: bool) -> Stored<()> {
        let sql = if absent { "REPLACE INTO absent VALUES (?)" } else { "DELETE FROM absent WHERE node = ?" };
        self.change_machine(sql, [node])
    }

    pub fn change_machine(self, sql: &str, values: impl Params) -> Stored<()> {
        self.run(sql, values)?;
        self.run("UPDATE clock SET latest = latest + 1, machine = latest + 1", [])
    }

    fn run(self, sql: &str, values: impl Params) -> Stored<()> {
        self.0.prepare_cached(sql)?.execute(values)?;
        Ok(())
    }

    pub fn records<T: DeserializeOwned>(self, sql: &str, values: impl Params) -> Stored<Vec<T>> {
        self.rows(sql, values, record)
    }

    fn rows<T, C: FromIterator<T>>(
        self,
        sql: &str,
        values: impl Params,
        read: impl Fn(&Row<'_>) -> Stored<T>,
    ) -> Stored<C> {
        self.0.prepare_cached(sql)?.query_and_then(values, read)?.collect()
    }
}

fn name<T: From<String>>(row: &Row<'_>) -> Stored<T> {
    Ok(row.get::<_, String>(0)?.into())
}

fn record<T: DeserializeOwned>(row: &Row<'_>) -> Stored<T> {
    Ok(serde_json::from_str(&row.get::<_, String>(0)?)?)
}
