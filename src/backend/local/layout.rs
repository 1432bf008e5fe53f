//! Where everything is below `state_dir`, and the variables that lead a job there.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{XattrFlags, setxattr};
use rustix::io::Errno;
use rustix::process::geteuid;

use crate::config::Config;
use crate::directive::{Command, Directive};
use crate::lifecycle::{NODE_PLACEHOLDER, Variables};
use crate::model::WorkflowName;
use crate::sys::context::{Context, done_if};

/// In a variable, this stands in for the name of the job's first node.
pub const FIRST_NODE: &str = "first";

/// Every directory here belongs to the daemon's user. A job's owner owns only what is mounted on them.
#[derive(Clone, Debug)]
pub struct Layout {
    pub state_dir: PathBuf,
}

impl Layout {
    pub fn new(state_dir: &Path) -> Self {
        Self { state_dir: state_dir.into() }
    }

    /// With the paths that the kernel reports for mounts and loop devices.
    pub fn canonical(state_dir: &Path) -> io::Result<Self> {
        Ok(Self { state_dir: state_dir.canonicalize().cannot("find", state_dir)? })
    }

    pub fn root(&self) -> PathBuf {
        self.state_dir.join("local")
    }

    pub fn private(&self) -> PathBuf {
        self.root().join("private")
    }

    pub fn database(&self) -> PathBuf {
        self.private().join("state.db")
    }

    /// Written to after every change to the database.
    pub fn commit_signal(&self) -> PathBuf {
        self.private().join("committed")
    }

    pub fn lease(&self, workflow: &str) -> PathBuf {
        self.private().join("workers").join(workflow)
    }

    pub fn images(&self, volume: &str) -> PathBuf {
        self.private().join("images").join(volume)
    }

    /// Holds a volume's slices, as its rabbits would see them.
    pub fn staging(&self, volume: &str) -> PathBuf {
        self.root().join("volumes").join(volume)
    }

    pub fn job(&self, workflow: &str) -> PathBuf {
        self.root().join("jobs").join(workflow)
    }

    /// Holds each node's view of one directive's volume, under the node's name.
    pub fn views(&self, workflow: &str, directive: usize) -> PathBuf {
        self.job(workflow).join(directive.to_string())
    }

    pub fn prepare(&self) -> io::Result<()> {
        let state_dir = DirBuilder::new().recursive(true).mode(0o755).create(&self.state_dir);
        state_dir.cannot("make", &self.state_dir)?;
        let (root, private) = (self.root(), self.private());
        let passable = [root.clone(), root.join("volumes"), root.join("jobs")].map(|path| (path, 0o711));
        let closed =
            [private.clone(), private.join("workers"), private.join("images")].map(|path| (path, 0o700));
        for (path, mode) in passable.into_iter().chain(closed) {
            make_directory(&path)?;
            let found = fs::metadata(&path).cannot("examine", &path)?;
            if found.uid() != geteuid().as_raw() {
                let cause =
                    format!("it belongs to uid {}; run as that user, or set another state_dir", found.uid());
                return Err(io::Error::other(cause)).cannot("use", &path);
            }
            if found.mode() & 0o777 != mode {
                fs::set_permissions(&path, Permissions::from_mode(mode)).cannot("set the mode of", &path)?;
            }
        }
        Ok(())
    }
}

pub fn make_directory(path: &Path) -> io::Result<()> {
    done_if(ErrorKind::AlreadyExists, DirBuilder::new().mode(0o700).create(path)).cannot("make", path)
}

/// Makes a directory that `uid` can enter and cannot change, and that is closed to everyone else.
pub fn make_directory_for(path: &Path, uid: u32) -> io::Result<()> {
    make_directory(path)?;
    if uid == geteuid().as_raw() {
        return Ok(());
    }
    // An access list as the kernel stores it: a version, then a tag, rights and an id for each of the
    // owner, one named user, the group, the mask and the others.
    let entries: [(u16, u16, u32); 5] = [(1, 7, 0), (2, 5, uid), (4, 0, 0), (0x10, 5, 0), (0x20, 0, 0)];
    let mut list = 2u32.to_le_bytes().to_vec();
    for (tag, rights, id) in entries {
        list.extend([tag.to_le_bytes(), rights.to_le_bytes()].concat());
        list.extend(id.to_le_bytes());
    }
    match setxattr(path, "system.posix_acl_access", &list, XattrFlags::empty()) {
        // What is inside starts with mode 700, which then has to do.
        Err(Errno::OPNOTSUPP) => fs::set_permissions(path, Permissions::from_mode(0o755)),
        result => result.map_err(Into::into),
    }
    .cannot("give the job's owner access to", path)
}

/// Whether a name can stand as one part of a path.
pub fn is_plain(name: &str) -> bool {
    (1..=200).contains(&name.len()) && !name.starts_with('.') && !name.contains(['/', '\0'])
}

/// NNF's variables for a job, with [`NODE_PLACEHOLDER`] in each path.
pub fn variables(config: &Config, workflow: &WorkflowName, directives: &[Directive]) -> Variables {
    let layout = Layout::new(&config.state_dir);
    let mut variables = Variables::from([
        ("DW_WORKFLOW_NAME".into(), workflow.to_string()),
        ("DW_WORKFLOW_NAMESPACE".into(), config.namespace.clone()),
    ]);
    for (position, directive) in directives.iter().enumerate() {
        let path = layout.views(workflow, position).join(NODE_PLACEHOLDER).display().to_string();
        let (prefix, name) = match directive.command() {
            Command::JobDw { name, kind, .. } => {
                variables.entry(format!("DW_JOB_{}", kind.name().to_uppercase())).or_insert(path.clone());
                ("DW_JOB", name)
            }
            Command::PersistentDw { name } => ("DW_PERSISTENT", name),
            _ => continue,
        };
        let list = variables.entry(format!("{prefix}S")).or_default();
        list.push_str(&format!("{}{name}:{path}", if list.is_empty() { "" } else { "," }));
        variables.insert(format!("{prefix}_{}", name.replace('-', "_")), path);
    }
    variables
}
