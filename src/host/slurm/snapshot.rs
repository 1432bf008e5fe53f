//! What submission may know of the machine: files in `state_dir/records`, since it runs inside slurmctld.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::marker::{decode, encode};
use crate::model::{Abilities, Cluster, JobId, Moment, Node, NodeState, Topology, VolumeName};
use crate::placement::{NodeMap, Policy, Registry, Snapshot};

/// An older snapshot is not trusted.
const STALE: Duration = Duration::from_secs(60);

/// How long a job may take from `job_submit` into the queue. Slurm may also refuse it on the way.
pub(super) const ARRIVAL: Duration = Duration::from_secs(2);

/// A cache and not a stored format: one that does not parse is as good as none.
#[derive(Serialize, Deserialize)]
struct Stored {
    topology: Arc<Topology>,
    cluster: Cluster,
    registry: Registry,
    abilities: Abilities,
    policy: Policy,
}

/// The last snapshot parsed, since slurmctld keeps the library loaded and a large machine's takes a while.
static PARSED: Mutex<Option<(PathBuf, SystemTime, Arc<Snapshot>)>> = Mutex::new(None);

pub struct SnapshotFile(PathBuf);

impl SnapshotFile {
    pub fn in_state_dir(state_dir: &Path) -> Self {
        Self(state_dir.join("records"))
    }

    pub fn write(&self, snapshot: &Snapshot) -> io::Result<()> {
        // "Never" does not depend on which nodes are up, so the file seldom changes.
        let nodes = snapshot
            .node_map
            .cluster
            .nodes()
            .iter()
            .map(|node| Node { state: NodeState::Up, ..node.clone() });
        let text = serde_json::to_vec(&Stored {
            topology: snapshot.node_map.topology.clone(),
            cluster: nodes.collect::<Vec<_>>().into(),
            registry: snapshot.registry.clone(),
            abilities: snapshot.abilities.clone(),
            policy: snapshot.policy.clone(),
        })?;
        if !fs::read(self.0.join("snapshot.json")).is_ok_and(|old| old == text) {
            self.replace("snapshot.json", &text)?;
        }
        Ok(())
    }

    /// Says that `snapshot` takes in every job that was in the queue when it was read, at `looked`.
    pub fn confirm(&self, snapshot: &Snapshot, looked: Moment) -> io::Result<()> {
        for note in fs::read_dir(self.0.join("announced")).into_iter().flatten().flatten() {
            // A job enters the queue a little after it is announced, or never.
            let volume = decode::<VolumeName>(&note.file_name().to_string_lossy());
            let has_arrived = volume.is_some_and(|volume| snapshot.changers(&volume).next().is_some());
            let wait = if has_arrived { Duration::ZERO } else { ARRIVAL };
            if read_moment(&note.path()).is_some_and(|announced| looked > announced + wait) {
                fs::remove_file(note.path())?;
            }
        }
        self.stamp("looked", looked)
    }

    pub fn read(&self, now: Moment) -> Option<Arc<Snapshot>> {
        self.stamped("looked").filter(|looked| now.since(*looked) < STALE)?;
        let path = self.0.join("snapshot.json");
        let modified = fs::metadata(&path).ok()?.modified().ok()?;
        let mut parsed = PARSED.lock().unwrap_or_else(PoisonError::into_inner);
        if parsed.as_ref().is_none_or(|(known, at, _)| (known, *at) != (&path, modified)) {
            let Stored { topology, cluster, registry, abilities, policy } =
                serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
            let node_map = Arc::new(NodeMap::new(topology, Arc::new(cluster)));
            *parsed = Some((path, modified, Arc::new(Snapshot { node_map, registry, abilities, policy })));
        }
        parsed.as_ref().map(|(.., snapshot)| snapshot.clone())
    }

    /// Notes that a job which creates or destroys `volume` is on its way into the queue.
    pub fn announce(&self, volume: &VolumeName, now: Moment) -> io::Result<()> {
        fs::create_dir_all(self.0.join("announced"))?;
        self.stamp(&note_name(volume), now)
    }

    /// Whether such a job may be missing from the snapshot. Ask before reading that, since a note outlasts the need for it.
    pub fn is_announced(&self, volume: &VolumeName) -> bool {
        self.0.join(note_name(volume)).exists()
    }

    /// The jobs that Slurm still remembers whose copy-out failed, and their arrays.
    pub(super) fn uncopied(&self) -> Vec<JobId> {
        fs::read_to_string(self.0.join("uncopied")).ok().and_then(|list| decode(&list)).unwrap_or_default()
    }

    fn stamp(&self, name: &str, moment: Moment) -> io::Result<()> {
        self.replace(name, moment.0.to_string().as_bytes())
    }

    fn stamped(&self, name: &str) -> Option<Moment> {
        read_moment(&self.0.join(name))
    }

    fn replace(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(&self.0)?;
        io::Write::write_all(&mut draft, contents)?;
        Ok(draft.persist(self.0.join(name)).map(drop)?)
    }
}

/// The service's side, which writes only what has changed.
pub(super) struct SnapshotWriter {
    file: SnapshotFile,
    written: Option<Arc<Snapshot>>,
    uncopied: Option<BTreeSet<JobId>>,
    /// The batch that reported the last read of the queue, and when that read began.
    unconfirmed: Option<(u64, Moment)>,
}

impl SnapshotWriter {
    pub fn new(state_dir: &Path) -> Self {
        Self { file: SnapshotFile::in_state_dir(state_dir), written: None, uncopied: None, unconfirmed: None }
    }

    pub fn write_uncopied(&mut self, jobs: &BTreeMap<JobId, JobId>) {
        let jobs = BTreeSet::from_iter(jobs.iter().flat_map(|(job, array)| [*job, *array]));
        if self.uncopied.as_ref() != Some(&jobs)
            && self.file.replace("uncopied", encode(&jobs).as_bytes()).is_ok()
        {
            self.uncopied = Some(jobs);
        }
    }

    pub fn queue_read(&mut self, batch: u64, began: Moment) {
        self.unconfirmed = Some((batch, began));
    }

    /// `planned` is how many batches the snapshot has taken in. With none, submission accepts what is valid.
    pub fn write(&mut self, snapshot: Option<Arc<Snapshot>>, planned: Option<u64>) {
        let is_same = |old: &Snapshot, new: &Snapshot| {
            Arc::ptr_eq(&old.node_map, &new.node_map)
                && (&old.registry, &old.abilities, &old.policy)
                    == (&new.registry, &new.abilities, &new.policy)
        };
        let written = match (self.written.take(), &snapshot) {
            (None, None) => return,
            (Some(_), None) => self.file.stamp("looked", Moment(0)),
            (Some(old), Some(new)) if is_same(&old, new) => Ok(()),
            (_, Some(new)) => self.file.write(new),
        };
        let looked = self.unconfirmed.take_if(|(batch, _)| snapshot.is_some() && planned >= Some(*batch));
        match written.and_then(|()| {
            looked.zip(snapshot.as_ref()).map_or(Ok(()), |((_, looked), new)| self.file.confirm(new, looked))
        }) {
            Ok(()) => self.written = snapshot,
            Err(error) => tracing::warn!("cannot write the snapshot for submission: {error}"),
        }
    }
}

/// A site's ruleset may allow any character in a name.
fn note_name(volume: &VolumeName) -> String {
    format!("announced/{}", encode(volume))
}

fn read_moment(path: &Path) -> Option<Moment> {
    fs::read_to_string(path).ok()?.parse().ok().map(Moment)
}
