//! Where each of the nodes that share this machine finds its slice of a volume.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::lifecycle::NODE_PLACEHOLDER;
use crate::slice::{make_directory_for, remove_entry};
use crate::sys::context::{Context, done_if};

/// In a path, this stands in for the name of the job's first node.
pub const FIRST_NODE: &str = "first";

#[derive(Clone, Debug)]
pub enum Views {
    /// `WORKFLOW/DIRECTIVE/NODE` in this directory, so each node is given a path of its own.
    ByJob(PathBuf),
    /// `NODE/WORKFLOW/DIRECTIVE` in this directory. Each node has a mount namespace in which its own directory
    /// covers `first`, so all are given the same path.
    ByNode(PathBuf),
}

impl Views {
    pub fn path(&self, workflow: &str, directive: usize, node: &str) -> PathBuf {
        match self {
            Self::ByJob(jobs) => jobs.join(format!("{workflow}/{directive}/{node}")),
            Self::ByNode(nodes) => nodes.join(format!("{node}/{workflow}/{directive}")),
        }
    }

    pub fn variable(&self, workflow: &str, directive: usize) -> PathBuf {
        self.path(workflow, directive, if let Self::ByJob(_) = self { NODE_PLACEHOLDER } else { FIRST_NODE })
    }

    /// Makes the directories that lead `uid` to a view, and gives its path.
    pub fn prepare(&self, workflow: &str, directive: usize, node: &str, uid: u32) -> io::Result<PathBuf> {
        let view = self.path(workflow, directive, node);
        let own =
            Vec::from_iter(view.ancestors().skip(1).take(if let Self::ByJob(_) = self { 2 } else { 1 }));
        own.into_iter().rev().try_for_each(|directory| make_directory_for(directory, uid)).map(|()| view)
    }

    pub fn link_first(&self, workflow: &str, directive: usize, node: &str) -> io::Result<()> {
        let (target, link) = match self {
            Self::ByJob(_) => (node.into(), self.path(workflow, directive, FIRST_NODE)),
            Self::ByNode(nodes) => (format!("../{node}/{workflow}"), nodes.join(FIRST_NODE).join(workflow)),
        };
        done_if(ErrorKind::AlreadyExists, symlink(target, &link)).cannot("make", &link)
    }

    /// Each view that a workflow has, with its node.
    pub fn existing(&self, workflow: &str) -> io::Result<Vec<(String, PathBuf)>> {
        let mut views = Vec::new();
        for (name, directory) in
            self.directories(workflow)?.into_iter().filter(|(name, _)| name != FIRST_NODE)
        {
            let node = |entry: String| if let Self::ByJob(_) = self { entry } else { name.clone() };
            views.extend(entries(&directory)?.into_iter().map(|(entry, view)| (node(entry), view)));
        }
        Ok(views)
    }

    /// Removes a workflow's directories, once its views are gone.
    pub fn remove(&self, workflow: &str) -> io::Result<()> {
        self.directories(workflow)?.iter().try_for_each(|(_, directory)| remove_entry(directory))?;
        if let Self::ByJob(jobs) = self { remove_entry(&jobs.join(workflow)) } else { Ok(()) }
    }

    /// Those that may hold the workflow's views, each with its directive or node.
    fn directories(&self, workflow: &str) -> io::Result<Vec<(String, PathBuf)>> {
        match self {
            Self::ByJob(jobs) => entries(&jobs.join(workflow)),
            Self::ByNode(nodes) => {
                Ok(entries(nodes)?.into_iter().map(|(node, path)| (node, path.join(workflow))).collect())
            }
        }
    }
}

/// A directory that is not there has none.
fn entries(directory: &Path) -> io::Result<Vec<(String, PathBuf)>> {
    let named = |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into_owned(), entry.path());
    match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        listing => listing.cannot("list", directory)?.map(|entry| entry.map(named)).collect(),
    }
}
