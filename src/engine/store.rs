//! Warren's own records, in SQLite: `state_dir/records/jobs.db`.
//!
//! One write transaction covers a whole turn, which is what keeps the decisions of Slurm's many
//! processes in one order. Each write has a higher revision, so a process reads only what is new to it.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, OptionalExtension, params};
use rusqlite_migration::{M, Migrations};

use crate::lifecycle::Job;
use crate::model::{JobId, Moment};

/// Released formats are never edited; a change is a further migration.
const FORMATS: &[M] = &[M::up(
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
)];

/// How long `warren why` can still answer for a finished job.
const RETENTION: Duration = Duration::from_secs(30 * 86_400);

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("its state_dir: cannot use {}: {cause}", path.display())]
    Directory { path: PathBuf, cause: std::io::Error },
    #[error("its records: {0}")]
    Database(#[from] rusqlite::Error),
    #[error("a release that can read its records, which are in format {0}")]
    TooNew(u32),
    #[error("its records, which cannot be migrated: {0}")]
    Migration(#[from] rusqlite_migration::Error),
    #[error("its records, one of which cannot be written: {0}")]
    Encoding(#[from] serde_json::Error),
}

pub struct Store {
    connection: Connection,
    /// The newest revision that this process has read or written; `None` before its first read.
    seen: Option<i64>,
}

/// A record, or why it cannot be read.
pub(super) type Row = (JobId, Result<Job, String>);

impl Store {
    /// Where the records are, open to the scheduler's user alone. Makes it if need be.
    pub fn directory(state_dir: &Path) -> Result<PathBuf, StoreError> {
        let directory = state_dir.join("records");
        for (path, mode) in [(state_dir, 0o755), (&directory, 0o700)] {
            let created = DirBuilder::new().recursive(true).mode(mode).create(path);
            created.map_err(|cause| StoreError::Directory { path: path.into(), cause })?;
        }
        Ok(directory)
    }

    pub fn open(state_dir: &Path) -> Result<Self, StoreError> {
        let directory = Self::directory(state_dir)?;
        // Two processes that both find the database empty must not both set it up.
        let turn = File::open(&directory).and_then(|directory| directory.lock().map(|()| directory));
        let _turn = turn.map_err(|cause| StoreError::Directory { path: directory.clone(), cause })?;
        Self::over(Connection::open(directory.join("jobs.db"))?)
    }

    pub fn over(mut connection: Connection) -> Result<Self, StoreError> {
        // SQLite's own handler sleeps ever longer, and lets a steady stream of hooks starve one of them.
        connection.busy_handler(Some(|attempts| {
            std::thread::sleep(Duration::from_millis(2));
            attempts < 30_000
        }))?;
        let format: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if format as usize > FORMATS.len() {
            return Err(StoreError::TooNew(format));
        }
        if (format as usize) < FORMATS.len() {
            connection.pragma_update(None, "journal_mode", "wal")?;
            Migrations::from_slice(FORMATS).to_latest(&mut connection)?;
        }
        // Safe against any process dying. What must also survive a power cut is flushed.
        connection.pragma_update(None, "synchronous", "normal")?;
        Ok(Self { connection, seen: None })
    }

    /// Marks this installation's workflows.
    pub fn site(&self) -> Result<String, StoreError> {
        Ok(self.connection.query_row("SELECT id FROM site", [], |row| row.get(0))?)
    }

    /// Takes the write lock, and returns what other processes have written since this one last held it.
    pub(super) fn begin(&mut self, only: Option<JobId>) -> Result<Vec<Row>, StoreError> {
        if !self.connection.is_autocommit() {
            self.connection.execute_batch("ROLLBACK")?;
        }
        self.connection.prepare_cached("BEGIN IMMEDIATE")?.execute([])?;
        let newest =
            self.connection.prepare_cached("SELECT revision FROM site")?.query_row([], |row| row.get(0))?;
        let rows = match (self.seen, only) {
            (Some(seen), _) if seen == newest => Vec::new(),
            (seen, Some(id)) => {
                self.select("revision > ?1 AND id = ?2", params![seen.unwrap_or(0), key(id)])?
            }
            (Some(seen), None) => self.select("revision > ?1", [seen])?,
            (None, None) => self.select("finished IS NULL", [])?,
        };
        self.seen = Some(newest);
        Ok(rows)
    }

    pub(super) fn commit<'a>(
        &mut self,
        jobs: impl Iterator<Item = &'a Job>,
        now: Moment,
    ) -> Result<(), StoreError> {
        let revision = self.seen.unwrap_or(0) + 1;
        let (mut wrote, mut finished_any) = (false, false);
        for job in jobs {
            let finished = job.is_over().then_some(now.0 as i64);
            let row = params![key(job.spec().id), job.spec().label, revision, finished, job.to_record()?];
            let upsert = "INSERT INTO jobs VALUES (?1, ?2, ?3, ?4, ?5)
                          ON CONFLICT DO UPDATE SET label = ?2, revision = ?3, finished = ?4, record = ?5";
            self.connection.prepare_cached(upsert)?.execute(row)?;
            (wrote, finished_any) = (true, finished_any || finished.is_some());
        }
        if finished_any {
            let oldest = now.0.saturating_sub(RETENTION.as_millis() as u64) as i64;
            self.connection.prepare_cached("DELETE FROM jobs WHERE finished < ?1")?.execute([oldest])?;
        }
        if wrote {
            self.connection.prepare_cached("UPDATE site SET revision = ?1")?.execute([revision])?;
        }
        self.connection.prepare_cached("COMMIT")?.execute([])?;
        self.seen = if wrote { Some(revision) } else { self.seen };
        Ok(())
    }

    /// Puts everything committed so far on the disk itself.
    pub(super) fn flush(&self) -> Result<(), StoreError> {
        Ok(self.connection.query_row("PRAGMA wal_checkpoint(FULL)", [], |_| Ok(()))?)
    }

    pub(super) fn job(&self, id: JobId) -> Result<Option<Job>, StoreError> {
        Ok(self.select("id = ?1", [key(id)])?.pop().and_then(|(_, job)| job.ok()))
    }

    pub(super) fn id_of(&self, label: &str) -> Result<Option<JobId>, StoreError> {
        let id = self
            .connection
            .query_row("SELECT id FROM jobs WHERE label = ?1", [label], |row| row.get(0))
            .optional()?;
        Ok(id.map(|id: i64| JobId(id as u64)))
    }

    pub(super) fn recently_finished(&self, most: u32) -> Result<Vec<Job>, StoreError> {
        let rows = self.select("finished IS NOT NULL ORDER BY finished DESC LIMIT ?1", [most])?;
        Ok(rows.into_iter().filter_map(|(_, job)| job.ok()).collect())
    }

    /// The highest id on record that is no higher than `most`.
    pub fn last_job(&self, most: u32) -> Result<u32, StoreError> {
        let query = "SELECT coalesce(max(id), 0) FROM jobs WHERE id BETWEEN 1 AND ?1";
        Ok(self.connection.query_row(query, [most], |row| row.get(0))?)
    }

    fn select(&self, condition: &'static str, values: impl rusqlite::Params) -> Result<Vec<Row>, StoreError> {
        let mut statement =
            self.connection.prepare_cached(&format!("SELECT id, record FROM jobs WHERE {condition}"))?;
        let rows = statement.query_map(values, |row| {
            let job = Job::from_record(row.get_ref(1)?.as_str()?).map_err(|error| error.to_string());
            Ok((JobId(row.get::<_, i64>(0)? as u64), job))
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    /// Adds to a running total and returns it.
    pub(super) fn add(&self, name: &str, amount: u64) -> Result<u64, StoreError> {
        let query = "INSERT INTO tallies VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = value + ?2 RETURNING value";
        let total: i64 = self
            .connection
            .prepare_cached(query)?
            .query_row(params![name, amount as i64], |row| row.get(0))?;
        Ok(total as u64)
    }

    pub(super) fn set(&self, name: &str, value: Option<u64>) -> Result<(), StoreError> {
        match value {
            Some(value) => self
                .connection
                .execute("REPLACE INTO tallies VALUES (?1, ?2)", params![name, value as i64])?,
            None => self.connection.execute("DELETE FROM tallies WHERE name = ?1", [name])?,
        };
        Ok(())
    }

    /// The tallies whose names begin with `prefix`, by the rest of their names.
    pub(super) fn tallies(&self, prefix: &str) -> Result<BTreeMap<String, u64>, StoreError> {
        let query =
            "SELECT substr(name, length(?1) + 1), value FROM tallies WHERE substr(name, 1, length(?1)) = ?1";
        let mut statement = self.connection.prepare_cached(query)?;
        let rows = statement.query_map([prefix], |row| Ok((row.get(0)?, row.get::<_, i64>(1)? as u64)))?;
        Ok(rows.collect::<Result<_, _>>()?)
    }
}

/// SQLite's integers are signed; the bits are what matter.
fn key(id: JobId) -> i64 {
    id.0 as i64
}
