//! What a node may have attached, staged and published, kept on its disk.
//!
//! A call is recorded before it is made, and forgotten only once it has been undone. So the record covers every
//! outcome of a call that was cut short. Each volume has `NAME/holding.json` and `NAME/staging`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::messages::Map;
use super::volume::{Handle, Name};
use crate::sys::context::{Context, done_if};

const RECORD: &str = "holding.json";
const UNFINISHED: &str = "holding.new";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holding {
    pub volume: Handle,
    /// What the driver called this node when the volume was attached to it.
    pub attached_to: Option<String>,
    pub publish_context: Map,
    pub staged: bool,
    /// The last of these stays until the volume is unstaged and detached.
    pub targets: BTreeSet<PathBuf>,
}

/// One volume's directory.
pub struct Place(PathBuf);

impl Place {
    pub fn of(directory: &Path, name: &Name) -> Self {
        Self(directory.join(name.to_string()))
    }

    pub fn staging(&self) -> PathBuf {
        self.0.join("staging")
    }

    pub fn load(&self) -> io::Result<Option<Holding>> {
        let path = self.0.join(RECORD);
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            text => serde_json::from_slice(&text.cannot("read", &path)?).cannot("read", &path),
        }
    }

    /// It is durable, since an attachment outlasts a power cut.
    pub fn save(&self, holding: &Holding) -> io::Result<()> {
        let (path, unfinished) = (self.0.join(RECORD), self.0.join(UNFINISHED));
        let write = || {
            fs::create_dir_all(&self.0)?;
            let mut file = File::create(&unfinished)?;
            file.write_all(&serde_json::to_vec(holding)?)?;
            file.sync_all()?;
            fs::rename(&unfinished, &path)?;
            self.0.ancestors().take(2).try_for_each(|directory| File::open(directory)?.sync_all())
        };
        write().cannot("write", &path)
    }

    /// Nothing here descends into a directory, so a mount that was missed loses no data.
    pub fn remove(&self) -> io::Result<()> {
        let gone = |removed| done_if(ErrorKind::NotFound, removed).cannot("remove", &self.0);
        gone(fs::remove_dir(self.staging()))?;
        [UNFINISHED, RECORD].iter().try_for_each(|file| gone(fs::remove_file(self.0.join(file))))?;
        gone(fs::remove_dir(&self.0))
    }
}
