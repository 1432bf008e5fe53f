//! Where everything is below `state_dir`, and the variables that lead a job there.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use super::views::Views;
use crate::backend::records::{self, FORMAT_1, Store, Stored, VolumeRecord};
use crate::config::Config;
use crate::directive::Directive;
use crate::lifecycle::Variables;
use crate::model::WorkflowName;
use crate::slice::{Slices, Space, make_own_directory};
use crate::sys::context::Context;

/// Every directory here belongs to the daemon's user. A job's owner owns only what is mounted on them.
#[derive(Clone, Debug)]
pub struct Layout {
    pub state_dir: PathBuf,
    pub views: Views,
}

impl Layout {
    pub fn new(state_dir: &Path) -> Self {
        let root = state_dir.join("local");
        let views = fs::canonicalize(by_node_directory(state_dir));
        Self {
            state_dir: state_dir.into(),
            views: views.map_or(Views::ByJob(root.join("jobs")), Views::ByNode),
        }
    }

    /// With the paths that the kernel reports for mounts.
    pub fn canonical(state_dir: &Path) -> io::Result<Self> {
        Ok(Self::new(&state_dir.canonicalize().cannot("find", state_dir)?))
    }

    pub fn root(&self) -> PathBuf {
        self.state_dir.join("local")
    }

    pub fn private(&self) -> PathBuf {
        self.root().join("private")
    }

    pub fn lease(&self, workflow: &str) -> PathBuf {
        self.private().join("workers").join(workflow)
    }

    pub fn images(&self) -> PathBuf {
        self.private().join("images")
    }

    /// Holds each volume's slices, as its rabbits would see them.
    pub fn staging(&self) -> PathBuf {
        self.root().join("volumes")
    }

    pub fn slices(&self, volume: &VolumeRecord) -> Slices {
        self.some_slices(volume, volume.slices())
    }

    pub fn some_slices(&self, volume: &VolumeRecord, slices: Vec<String>) -> Slices {
        Slices::new(volume.part(slices), Space::Sparse, &self.images(), &self.staging())
    }

    pub fn open_store(&self) -> Stored<Store> {
        let state_dir = DirBuilder::new().recursive(true).mode(0o755).create(&self.state_dir);
        state_dir.cannot("make", &self.state_dir)?;
        let passable = [self.root(), self.staging(), self.root().join("jobs")].map(|path| (path, 0o711));
        let closed =
            [self.private(), self.private().join("workers"), self.images()].map(|path| (path, 0o700));
        passable.into_iter().chain(closed).try_for_each(|(path, mode)| make_own_directory(&path, mode))?;
        Store::open(&self.private(), &[FORMAT_1])
    }
}

/// Where it exists, it holds [`Views::ByNode`].
pub fn by_node_directory(state_dir: &Path) -> PathBuf {
    state_dir.join("local/nodes")
}

pub fn variables(config: &Config, workflow: &WorkflowName, directives: &[Directive]) -> Variables {
    let views = Layout::new(&config.state_dir).views;
    records::variables(&config.namespace, workflow, directives, |directive| {
        views.variable(workflow, directive)
    })
}
