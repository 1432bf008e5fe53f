//! The two ends of a copy: where each is, and what it may not leave.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags, mkdirat, openat, openat2};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::model::Owner;
use crate::sys::context::{Context, done_if};

/// Opens a directory for use as a starting point, which needs no right to read it.
pub const DIRECTORY: OFlags = OFlags::PATH.union(OFlags::DIRECTORY);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
    /// `path` is empty or begins with `/`, and stays below `root`.
    Volume { root: Root, path: String },
    /// `path` is absolute, and stays below one of `roots` if they are given.
    Global { path: String, roots: Option<Vec<PathBuf>> },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Root {
    pub path: PathBuf,
    pub owner: Owner,
    /// Another way in, for a user with whom it is shared.
    pub entrance: Option<PathBuf>,
}

impl End {
    /// The last part of the path as written. One that has none stands for a directory's contents.
    pub(super) fn name(&self) -> Option<&OsStr> {
        let (Self::Volume { path, .. } | Self::Global { path, .. }) = self;
        path.rsplit('/').next().filter(|name| !["", ".", ".."].contains(name)).map(OsStr::new)
    }

    /// Adds to a file. One that it makes is private, since its owner's umask is not known here.
    pub fn append(&self, text: &str, may_create: bool) -> io::Result<()> {
        let mut place = self.locate()?;
        let name = place.pop().ok_or(ErrorKind::IsADirectory)?;
        let mut flags = OFlags::WRONLY
            | OFlags::APPEND
            | OFlags::NOFOLLOW
            | OFlags::NONBLOCK
            | OFlags::NOCTTY
            | OFlags::CLOEXEC;
        flags.set(OFlags::CREATE, may_create);
        let file = openat(place.open(DIRECTORY)?, name, flags, Mode::RUSR | Mode::WUSR)?;
        File::from(file).write_all(text.as_bytes())
    }

    pub(super) fn locate(&self) -> io::Result<Place> {
        match self {
            Self::Volume { root, path } => {
                let entrance = root.entrance.as_ref().unwrap_or(&root.path);
                let place = Place::new(entrance.clone(), path.trim_start_matches('/').into(), "the volume")?;
                Ok(Place { root_path: root.path.clone(), ..place })
            }
            Self::Global { path, roots } => {
                let refuse = |why: &str| Err(io::Error::other(why)).cannot("use", path.as_ref());
                if !path.starts_with('/') {
                    return refuse("it is not an absolute path");
                }
                let real = resolve(path.as_ref());
                let anywhere = [PathBuf::from("/")];
                for root in roots.as_deref().unwrap_or(&anywhere).iter().map(|root| resolve(root)) {
                    if let Ok(path) = real.strip_prefix(&root) {
                        return Place::new(root, path.into(), "global_roots");
                    }
                }
                refuse("it leads out of global_roots")
            }
        }
    }
}

/// Follows the links in as much of `path` as exists.
fn resolve(path: &Path) -> PathBuf {
    let through = |ancestor: &Path| {
        let mut real = ancestor.canonicalize().ok()?;
        real.extend(path.strip_prefix(ancestor).ok()?);
        Some(real)
    };
    path.ancestors().find_map(through).unwrap_or_else(|| path.into())
}

/// A path that the kernel keeps below its root, whatever links are swapped into it meanwhile.
pub(super) struct Place {
    root: OwnedFd,
    root_path: PathBuf,
    path: PathBuf,
    bounds: &'static str,
}

impl Place {
    fn new(root_path: PathBuf, path: PathBuf, bounds: &'static str) -> io::Result<Self> {
        let root = rustix::fs::open(&root_path, DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        Ok(Self { root: root.cannot("open", &root_path)?, root_path, path, bounds })
    }

    pub fn shown(&self) -> PathBuf {
        self.root_path.iter().chain(&self.path).collect()
    }

    pub fn push(&mut self, name: &str) {
        self.path.push(name);
    }

    pub fn pop(&mut self) -> Option<OsString> {
        let name = self.path.file_name()?.to_owned();
        self.path.pop();
        Some(name)
    }

    pub fn open(&self, flags: OFlags) -> io::Result<OwnedFd> {
        self.open_part(&self.path, flags).cannot("open", &self.shown())
    }

    /// Opens the place as a directory, making it and its parents if need be.
    pub fn make_directory(&self) -> io::Result<OwnedFd> {
        let mut reached = PathBuf::new();
        let mut directory = self.root.try_clone()?;
        for name in &self.path {
            reached.push(name);
            let opened = match self.open_part(&reached, DIRECTORY) {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    done_if(ErrorKind::AlreadyExists, mkdirat(&directory, name, Mode::from_raw_mode(0o777)))
                        .and_then(|()| self.open_part(&reached, DIRECTORY))
                }
                opened => opened,
            };
            directory = opened.cannot("make the directory", &self.root_path.join(&reached))?;
        }
        Ok(directory)
    }

    fn open_part(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        open_beneath(&self.root, path, flags).map_err(|errno| match errno {
            Errno::XDEV => io::Error::other(format!("it leads out of {}", self.bounds)),
            errno => errno.into(),
        })
    }
}

pub(super) fn open_beneath(root: impl AsFd, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
    let (path, bounds) = (Path::new(".").join(path), ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS);
    let open = || openat2(&root, &path, flags | OFlags::CLOEXEC, Mode::empty(), bounds);
    // The kernel gives up on `..` if anything on the machine is renamed or mounted at the same moment.
    let mut tries = std::iter::repeat_with(open).take(1000);
    tries.find(|opened| !matches!(opened, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))
}
