//! Warren's own records, in SQLite: `state_dir/records/jobs.db`.
//!
//! One process has it open at a time, and one transaction covers a whole turn.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::types::FromSql;
use rusqlite::{Connection, ErrorCode, Params, params};
use rusqlite_migration::{M, Migrations};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::lifecycle::{Job, RecordError};
use crate::model::{JobId, Moment};
use crate::sys::context::done_if;

/// Released formats are never edited; a change is a further migration. The revisions are no longer used.
const FORMATS: &[M] = &[
    M::up(
        "CREATE TABLE jobs (
         id INTEGER PRIMARY KEY,
         label TEXT NOT NULL,
         revision INTEGER NOT NULL,
         finished INTEGER,
         record TEXT NOT NULL
     );
     CREATE INDEX jobs_by_revision ON jobs (revision);
     CREATE INDEX jobs_by_label ON jobs (label);
     CREATE INDEX jobs_by_finish ON jobs (finished);
     CREATE TABLE tallies (name TEXT PRIMARY KEY, value INTEGER NOT NULL);
     CREATE TABLE site (id TEXT NOT NULL, revision INTEGER NOT NULL);
     INSERT INTO site VALUES (lower(hex(randomblob(8))), 0);",
    ),
    // The tables are the same, but the first release cannot read the records that are written from now on.
    M::up(""),
    M::up("CREATE TABLE volumes (identity TEXT PRIMARY KEY, record TEXT NOT NULL)"),
];

/// How long `warren why` can still answer for a finished job.
const RETENTION: Duration = Duration::from_secs(30 * 86_400);

/// Each completes "waiting for ...".
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("its state_dir: cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("its records, {}: {cause}{}", path.display(), remedy(cause))]
    Database { path: PathBuf, cause: rusqlite::Error },
    #[error("a release that can read its records, which are in format {0}")]
    TooNew(u32),
    #[error("its records, which cannot be migrated: {0}")]
    Migration(#[from] rusqlite_migration::Error),
    #[error("its records, one of which cannot be written: {0}")]
    Encoding(#[from] serde_json::Error),
}

fn remedy(error: &rusqlite::Error) -> &'static str {
    match error.sqlite_error_code() {
        Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) => {
            "; move that file and its -wal file aside. Warren then adopts the storage of the jobs that the \
             scheduler still knows, and leaves the rest alone"
        }
        Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure) => "; see that its file system has free space",
        Some(ErrorCode::DatabaseBusy) => "; another Warren has them open, and a state_dir serves only one",
        _ => "",
    }
}

fn file_error(path: &Path) -> impl FnOnce(io::Error) -> StoreError {
    move |cause| StoreError::File { path: path.into(), cause }
}

pub struct Store {
    connection: Connection,
    /// Empty for a database in memory.
    path: PathBuf,
}

/// A record, or why it cannot be read.
pub(super) type Row = (JobId, Result<Job, RecordError>);

impl Store {
    /// Where the records are, open to the scheduler's user alone. Makes it if need be.
    pub fn directory(state_dir: &Path) -> Result<PathBuf, StoreError> {
        let directory = state_dir.join("records");
        for (path, mode) in [(state_dir, 0o755), (&directory, 0o700)] {
            DirBuilder::new().recursive(true).mode(mode).create(path).map_err(file_error(path))?;
        }
        Ok(directory)
    }

    pub fn open(state_dir: &Path) -> Result<Self, StoreError> {
        let path = Self::directory(state_dir)?.join("jobs.db");
        let is_new = !path.try_exists().map_err(file_error(&path))?;
        let store = Self::at(path)?;
        // Workflows are labelled with the id, so a store that replaces a lost one must have the same.
        let copy = store.path.with_file_name("site");
        match fs::read_to_string(&copy) {
            Ok(site) if is_new && !site.is_empty() => store.execute("UPDATE site SET id = ?1", [site])?,
            Ok(site) if site == store.site()? => {}
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(file_error(&copy)(cause)),
            _ => fs::write(&copy, store.site()?).map_err(file_error(&copy))?,
        }
        Ok(store)
    }

    /// With an exclusive lock, the write-ahead log needs no shared memory and so works on a network file system.
    fn at(path: PathBuf) -> Result<Self, StoreError> {
        let connection = Connection::open(&path).and_then(|connection| {
            connection.busy_timeout(Duration::ZERO)?;
            connection.pragma_update(None, "locking_mode", "exclusive").map(|()| connection)
        });
        Self::over(connection.map_err(|cause| StoreError::Database { path: path.clone(), cause })?, path)
    }

    pub fn over(connection: Connection, path: PathBuf) -> Result<Self, StoreError> {
        let mut store = Self { connection, path };
        let format: u32 = store.value("PRAGMA user_version", [])?;
        if format as usize > FORMATS.len() {
            return Err(StoreError::TooNew(format));
        }
        store.value::<String>("PRAGMA journal_mode = wal", [])?;
        Migrations::from_slice(FORMATS).to_latest(&mut store.connection)?;
        // Safe against the process dying. What must also survive a power cut is flushed.
        store.execute("PRAGMA synchronous = normal", [])?;
        Ok(store)
    }

    fn run<T>(&self, work: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T, StoreError> {
        work(&self.connection).map_err(|cause| StoreError::Database { path: self.path.clone(), cause })
    }

    fn execute(&self, sql: &str, values: impl Params) -> Result<(), StoreError> {
        self.run(|connection| connection.prepare_cached(sql)?.execute(values).map(drop))
    }

    fn value<T: FromSql>(&self, sql: &str, values: impl Params) -> Result<T, StoreError> {
        self.run(|connection| connection.prepare_cached(sql)?.query_row(values, |row| row.get(0)))
    }

    /// Marks this installation's workflows.
    pub fn site(&self) -> Result<String, StoreError> {
        self.value("SELECT id FROM site", [])
    }

    pub(super) fn begin(&mut self) -> Result<(), StoreError> {
        if !self.path.as_os_str().is_empty() && matches!(self.path.try_exists(), Ok(false)) {
            self.restore()?;
        }
        self.execute("BEGIN", [])
    }

    /// Writes a deleted database again, from the connection that still has it open.
    fn restore(&mut self) -> Result<(), StoreError> {
        let (path, log) = (self.path.clone(), self.path.with_extension("db-wal"));
        tracing::warn!("{} was deleted, and is written again", path.display());
        done_if(io::ErrorKind::NotFound, fs::remove_file(&log)).map_err(file_error(&log))?;
        self.execute("VACUUM INTO ?1", [path.to_string_lossy()])?;
        *self = Self::at(path)?;
        Ok(())
    }

    pub(super) fn commit<'a>(
        &self,
        jobs: impl Iterator<Item = &'a Job>,
        now: Moment,
    ) -> Result<(), StoreError> {
        let mut finished_any = false;
        for job in jobs {
            let finished = job.is_over().then_some(now.0 as i64);
            let upsert = "INSERT INTO jobs VALUES (?1, ?2, 0, ?3, ?4)
                          ON CONFLICT DO UPDATE SET label = ?2, finished = ?3, record = ?4";
            self.execute(upsert, params![key(job.spec().id), job.spec().label, finished, job.to_record()?])?;
            finished_any |= finished.is_some();
        }
        if finished_any {
            let oldest = now.0.saturating_sub(RETENTION.as_millis() as u64) as i64;
            self.execute("DELETE FROM jobs WHERE finished < ?1", [oldest])?;
        }
        self.execute("COMMIT", [])
    }

    /// Puts everything committed so far on the disk itself.
    pub(super) fn flush(&self) -> Result<(), StoreError> {
        self.value::<i64>("PRAGMA wal_checkpoint(FULL)", []).map(drop)
    }

    pub(super) fn discard(&self, id: JobId) -> Result<(), StoreError> {
        self.execute("DELETE FROM jobs WHERE id = ?1", [key(id)])
    }

    pub(super) fn unfinished(&self) -> Result<Vec<Row>, StoreError> {
        self.select("finished IS NULL", [])
    }

    pub(super) fn job(&self, id: JobId) -> Result<Option<Job>, StoreError> {
        Ok(self.select("id = ?1", [key(id)])?.pop().and_then(|(_, job)| job.ok()))
    }

    pub(super) fn id_of(&self, label: &str) -> Result<Option<JobId>, StoreError> {
        let id: Option<i64> = self.value("SELECT max(id) FROM jobs WHERE label = ?1", [label])?;
        Ok(id.map(|id| JobId(id as u64)))
    }

    pub(super) fn recently_finished(&self, most: u32) -> Result<Vec<Job>, StoreError> {
        let rows = self.select("finished IS NOT NULL ORDER BY finished DESC LIMIT ?1", [most])?;
        Ok(rows.into_iter().filter_map(|(_, job)| job.ok()).collect())
    }

    /// The highest id on record that is no higher than `most`.
    pub fn last_job(&self, most: u32) -> Result<u32, StoreError> {
        self.value("SELECT coalesce(max(id), 0) FROM jobs WHERE id BETWEEN 1 AND ?1", [most])
    }

    fn select(&self, condition: &'static str, values: impl Params) -> Result<Vec<Row>, StoreError> {
        let read = |row: &rusqlite::Row| {
            Ok((
                JobId(row.get::<_, i64>(0)? as u64),
                Job::from_record(&String::from_utf8_lossy(row.get_ref(1)?.as_bytes()?)),
            ))
        };
        let query = format!("SELECT id, record FROM jobs WHERE {condition}");
        self.run(|connection| connection.prepare_cached(&query)?.query_map(values, read)?.collect())
    }

    /// The tasks of a Slurm array that are over.
    pub(super) fn finished_tasks(&self, array: &str) -> Result<Vec<Job>, StoreError> {
        // A backquote is the character after the underscore.
        let rows =
            self.select("label > ?1 || '_' AND label < ?1 || '`' AND finished IS NOT NULL", [array])?;
        Ok(rows.into_iter().filter_map(|(_, job)| job.ok()).collect())
    }

    /// What is kept of each persistent volume, by its identity.
    pub(super) fn volumes<T: DeserializeOwned>(&self) -> Result<BTreeMap<String, T>, StoreError> {
        let read = |row: &rusqlite::Row| Ok((row.get(0)?, row.get::<_, String>(1)?));
        let rows: Vec<(String, String)> = self
            .run(|connection| connection.prepare("SELECT * FROM volumes")?.query_map([], read)?.collect())?;
        let parse = |(identity, text): (String, String)| {
            // To begin a lifetime again destroys nothing.
            let warn = |error: &_| {
                tracing::warn!(
                    "the record of volume {identity} is unreadable, so its lifetime begins again: {error}"
                )
            };
            let record = serde_json::from_str(&text).inspect_err(warn).ok()?;
            Some((identity, record))
        };
        Ok(rows.into_iter().filter_map(parse).collect())
    }

    pub(super) fn set_volume(
        &self,
        identity: &str,
        record: Option<&impl Serialize>,
    ) -> Result<(), StoreError> {
        match record {
            Some(record) => self
                .execute("REPLACE INTO volumes VALUES (?1, ?2)", [identity, &serde_json::to_string(record)?]),
            None => self.execute("DELETE FROM volumes WHERE identity = ?1", [identity]),
        }
    }

    /// Adds to a running total and returns it.
    pub(super) fn add(&self, name: &str, amount: u64) -> Result<u64, StoreError> {
        let query = "INSERT INTO tallies VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = value + ?2 RETURNING value";
        Ok(self.value::<i64>(query, params![name, amount as i64])? as u64)
    }

    pub(super) fn set(&self, name: &str, value: Option<u64>) -> Result<(), StoreError> {
        match value {
            Some(value) => self.execute("REPLACE INTO tallies VALUES (?1, ?2)", params![name, value as i64]),
            None => self.execute("DELETE FROM tallies WHERE name = ?1", [name]),
        }
    }

    /// The tallies whose names begin with `prefix`, by the rest of their names.
    pub(super) fn tallies(&self, prefix: &str) -> Result<BTreeMap<String, u64>, StoreError> {
        let query =
            "SELECT substr(name, length(?1) + 1), value FROM tallies WHERE substr(name, 1, length(?1)) = ?1";
        let read = |row: &rusqlite::Row| Ok((row.get(0)?, row.get::<_, i64>(1)? as u64));
        self.run(|connection| connection.prepare_cached(query)?.query_map([prefix], read)?.collect())
    }
}

/// SQLite's integers are signed; the bits are what matter.
fn key(id: JobId) -> i64 {
    id.0 as i64
}
