//! What submission may know of the machine: files in `state_dir/records`, since it runs inside slurmctld.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::model::{Abilities, Cluster, Moment, Node, NodeState, Topology, VolumeName};
use crate::placement::{NodeMap, Policy, Registry, Snapshot};

/// An older snapshot is not trusted, and `doctor` reports a timer that has been quiet for as long.
pub(super) const STALE: Duration = Duration::from_secs(60);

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

    /// `looked` is when the queue was read. With no snapshot, submission accepts everything.
    pub fn write(&self, snapshot: Option<&Snapshot>, looked: Moment) -> io::Result<()> {
        let Some(snapshot) = snapshot else { return self.stamp("looked", Moment(0)) };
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
        if !self.contents("snapshot.json").is_ok_and(|old| old == text) {
            self.replace("snapshot.json", &text)?;
        }
        for note in fs::read_dir(self.0.join("announced")).into_iter().flatten().flatten() {
            if read_moment(&note.path()).is_some_and(|announced| looked.since(announced) > STALE) {
                fs::remove_file(note.path())?;
            }
        }
        self.stamp("looked", looked)
    }

    /// The snapshot, and when the queue was read for it.
    pub fn read(&self, now: Moment) -> Option<(Arc<Snapshot>, Moment)> {
        let looked = self.stamped("looked").filter(|looked| now.since(*looked) < STALE)?;
        let path = self.0.join("snapshot.json");
        let modified = fs::metadata(&path).ok()?.modified().ok()?;
        let mut parsed = PARSED.lock().unwrap_or_else(PoisonError::into_inner);
        if parsed.as_ref().is_none_or(|(known, at, _)| (known, *at) != (&path, modified)) {
            let Stored { topology, cluster, registry, abilities, policy } =
                serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
            let node_map = Arc::new(NodeMap::new(topology, Arc::new(cluster)));
            *parsed = Some((path, modified, Arc::new(Snapshot { node_map, registry, abilities, policy })));
        }
        parsed.as_ref().map(|(.., snapshot)| (snapshot.clone(), looked))
    }

    /// Notes that a job which creates or destroys `volume` is on its way into the queue.
    pub fn announce(&self, volume: &VolumeName, now: Moment) -> io::Result<()> {
        fs::create_dir_all(self.0.join("announced"))?;
        self.stamp(&note_name(volume), now)
    }

    pub fn was_announced_since(&self, volume: &VolumeName, looked: Moment) -> bool {
        self.stamped(&note_name(volume)).is_some_and(|announced| announced >= looked)
    }

    pub fn stamp(&self, name: &str, moment: Moment) -> io::Result<()> {
        self.replace(name, moment.0.to_string().as_bytes())
    }

    pub fn stamped(&self, name: &str) -> Option<Moment> {
        read_moment(&self.0.join(name))
    }

    pub fn contents(&self, name: &str) -> io::Result<Vec<u8>> {
        fs::read(self.0.join(name))
    }

    pub fn replace(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(&self.0)?;
        io::Write::write_all(&mut draft, contents)?;
        Ok(draft.persist(self.0.join(name)).map(drop)?)
    }
}

/// A site's ruleset may allow any character in a name.
fn note_name(volume: &VolumeName) -> String {
    format!("announced/{}", super::marker::encode(volume))
}

fn read_moment(path: &Path) -> Option<Moment> {
    fs::read_to_string(path).ok()?.parse().ok().map(Moment)
}
