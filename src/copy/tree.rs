//! Walking a tree by directory descriptor, without recursion and without following a link.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use rayon::Scope;
use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use super::end::{DIRECTORY, open_beneath};
use super::file::{self, identity, kind};
use super::task::{Failure, Meter, Task};
use crate::sys::context::{Context, done_if};

pub(super) const DEEPEST: usize = 2000;
/// How many files of one directory a thread takes at a time.
const BATCH: usize = 256;
/// Not blocking, in case a named pipe takes a file's place.
pub(super) const READ: OFlags =
    OFlags::RDONLY.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);
pub(super) const READ_DIRECTORY: OFlags = READ.union(OFlags::DIRECTORY).union(OFlags::NOFOLLOW);

pub fn copy(task: &Task, meter: &Meter) -> Result<(), Failure> {
    let source = task.source.locate()?;
    let from = match source.open(READ) {
        Err(error) if error.kind() == ErrorKind::NotFound && task.may_be_missing => {
            meter.missing.fetch_add(1, Relaxed);
            return Ok(());
        }
        opened => opened?,
    };
    let stat = fs::fstat(&from).cannot("examine", &source.shown())?;
    let mut destination = task.destination.locate()?;
    let is_directory = || task.destination.name().is_none() || destination.open(DIRECTORY).is_ok();
    let new_name = match kind(&stat) {
        FileType::Directory => None,
        FileType::RegularFile if is_directory() => None,
        FileType::RegularFile => destination.pop(),
        _ => Err(io::Error::other("it is neither a file nor a directory")).cannot("copy", &source.shown())?,
    };
    if let Some(subdirectory) = &task.subdirectory {
        destination.push(subdirectory);
    }
    let landing = destination.make_directory()?;
    let walk = Walk {
        landing_identity: identity(&fs::fstat(&landing).cannot("examine", &destination.shown())?),
        landing_path: destination.shown(),
        landing,
        meter,
        linked: Mutex::default(),
        failure: Mutex::default(),
    };
    walk.note(walk.start(from, &stat, source.shown(), new_name.as_deref().or(task.source.name())));
    if task.flush {
        walk.note(walk.flush());
    }
    walk.failure.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(()), Err)
}

struct Walk<'a> {
    /// The directory that everything lands in or below.
    landing: OwnedFd,
    landing_path: PathBuf,
    landing_identity: (u64, u64),
    meter: &'a Meter,
    /// Where, below `landing`, each file with several names was first copied to.
    linked: Mutex<HashMap<(u64, u64), PathBuf>>,
    failure: Mutex<Option<Failure>>,
}

/// An open directory, with its path for messages.
struct Folder {
    fd: OwnedFd,
    path: PathBuf,
}

/// A directory and its copy, shared by the work that remains to be done directly in it.
struct Pair<'a> {
    walk: &'a Walk<'a>,
    from: Folder,
    to: Folder,
    depth: usize,
    /// What the copy is to look like. `None` if only the contents were asked for.
    stat: Option<Stat>,
}

/// A directory gets its mode and times once nothing more will be made in it.
impl Drop for Pair<'_> {
    fn drop(&mut self) {
        match self.stat.map(|stat| file::stamp(&self.to.fd, &stat)) {
            // A directory that was already there may be someone else's.
            None | Some(Err(Errno::PERM)) => {}
            Some(stamped) => self.walk.note(stamped.cannot("set the mode and times of", &self.to.path)),
        }
    }
}

impl<'a> Walk<'a> {
    fn note(&self, result: io::Result<()>) {
        if let Err(error) = result {
            let mut failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner);
            *failure = Some(match failure.take() {
                Some(earlier) => earlier.and(error.into()),
                None => error.into(),
            });
        }
    }

    fn start(&'a self, fd: OwnedFd, stat: &Stat, path: PathBuf, name: Option<&OsStr>) -> io::Result<()> {
        let to = Folder { fd: self.landing.try_clone()?, path: self.landing_path.clone() };
        let pair = match name {
            Some(name) if kind(stat) == FileType::RegularFile => {
                let copied = self.copy_file(&fd.into(), stat, &to, name);
                return copied.map_err(|cause| uncopied(&path, &to.path.join(name), &cause));
            }
            Some(name) => self.descend(Folder { fd, path }, &to, name, 1)?,
            None => Pair { walk: self, from: Folder { fd, path }, to, depth: 0, stat: None },
        };
        rayon::scope(|scope| self.spread(scope, pair))
    }

    /// Makes the copy of the directory `from`, empty, as `name` in `parent`.
    fn descend(&'a self, from: Folder, parent: &Folder, name: &OsStr, depth: usize) -> io::Result<Pair<'a>> {
        let path = parent.path.join(name);
        let stat = fs::fstat(&from.fd).cannot("examine", &from.path)?;
        if identity(&stat) == self.landing_identity {
            return Err(io::Error::other("the destination is inside the source")).cannot("copy", &from.path);
        }
        if depth > DEEPEST {
            let beginning: PathBuf = from.path.iter().take(12).collect();
            let cause = io::Error::other(format!("directories are nested more than {DEEPEST} deep"));
            return Err(cause).cannot("copy all that is below", &beginning);
        }
        let made = fs::mkdirat(&parent.fd, name, Mode::RWXU);
        let fd = done_if(ErrorKind::AlreadyExists, made)
            .and_then(|()| Ok(fs::openat(&parent.fd, name, READ_DIRECTORY, Mode::empty())?))
            .cannot("make the directory", &path)?;
        if made.is_err() {
            // An earlier copy may have left it read-only. If it is not ours to change, writing will tell.
            fs::fchmod(&fd, Mode::from_raw_mode(stat.st_mode) | Mode::RWXU).ok();
        }
        Ok(Pair { walk: self, from, to: Folder { fd, path }, depth, stat: Some(stat) })
    }

    /// Hands out a directory's entries to the pool.
    fn spread(&'a self, scope: &Scope<'a>, pair: Pair<'a>) -> io::Result<()> {
        let pair = Arc::new(pair);
        let mut entries = list(&pair.from).cannot("read", &pair.from.path)?;
        for (_, name, _) in entries.extract_if(.., |(_, _, kind)| *kind == FileType::Directory) {
            let parent = Arc::clone(&pair);
            scope.spawn(move |scope| self.note(self.enter(scope, parent, &name)));
        }
        // In the order of their inodes, which is roughly their order on disk.
        entries.sort_unstable_by_key(|(inode, ..)| *inode);
        while !entries.is_empty() {
            let (pair, batch) = (Arc::clone(&pair), entries.split_off(entries.len().saturating_sub(BATCH)));
            scope.spawn(move |_| {
                batch.iter().for_each(|(_, name, kind)| self.note(self.copy_entry(&pair, name, *kind)));
            });
        }
        Ok(())
    }

    fn enter(&'a self, scope: &Scope<'a>, parent: Arc<Pair<'a>>, name: &OsStr) -> io::Result<()> {
        let path = parent.from.path.join(name);
        let fd = fs::openat(&parent.from.fd, name, READ_DIRECTORY, Mode::empty()).cannot("open", &path)?;
        let pair = self.descend(Folder { fd, path }, &parent.to, name, parent.depth + 1)?;
        drop(parent);
        self.spread(scope, pair)
    }

    fn copy_entry(&self, pair: &Pair<'_>, name: &OsStr, listed: FileType) -> io::Result<()> {
        let Pair { from, to, .. } = pair;
        let copy = || {
            if listed != FileType::RegularFile {
                return self.copy_special(from, to, name);
            }
            let source = fs::openat(&from.fd, name, READ | OFlags::NOFOLLOW, Mode::empty())?;
            let stat = fs::fstat(&source)?;
            self.copy_file(&source.into(), &stat, to, name)
        };
        copy().map_err(|cause| uncopied(&from.path.join(name), &to.path.join(name), &cause))
    }

    fn copy_file(&self, source: &File, stat: &Stat, to: &Folder, name: &OsStr) -> io::Result<()> {
        if kind(stat) != FileType::RegularFile {
            return Err(io::Error::other("it was replaced during the copy"));
        }
        if let Some(copy) = self.create_or_link(stat, to, name)? {
            file::fill(source, stat, &copy, self.meter)?;
            file::stamp(&copy, &file::without_dormant_set_id(source, stat)?)?;
        }
        self.meter.files.fetch_add(1, Relaxed);
        Ok(())
    }

    /// An empty file to fill, or `None` if a hard link to an earlier copy has done instead.
    fn create_or_link(&self, stat: &Stat, to: &Folder, name: &OsStr) -> io::Result<Option<File>> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let open = || fs::openat(&to.fd, name, flags, Mode::RUSR | Mode::WUSR).map(File::from);
        let create = || file::create(to.fd.as_fd(), name, stat, open).map(Some);
        if stat.st_nlink < 2 {
            return create();
        }
        let link_to = |first: &Path| {
            let directory = open_beneath(&self.landing, first.parent()?, DIRECTORY).ok()?;
            let first = first.file_name()?;
            let link = || fs::linkat(&directory, first, &to.fd, name, AtFlags::empty());
            file::create(to.fd.as_fd(), name, stat, link).ok()
        };
        let mut linked = self.linked.lock().unwrap_or_else(PoisonError::into_inner);
        if linked.get(&identity(stat)).and_then(|first| link_to(first)).is_some() {
            return Ok(None);
        }
        let copy = create()?;
        linked
            .insert(identity(stat), to.path.strip_prefix(&self.landing_path).unwrap_or(&to.path).join(name));
        Ok(copy)
    }

    /// A symbolic link, a named pipe, a socket or a device. Only root can make the last.
    fn copy_special(&self, from: &Folder, to: &Folder, name: &OsStr) -> io::Result<()> {
        let stat = fs::statat(&from.fd, name, AtFlags::SYMLINK_NOFOLLOW)?;
        if kind(&stat) == FileType::Symlink {
            let target = fs::readlinkat(&from.fd, name, Vec::new())?;
            file::create(to.fd.as_fd(), name, &stat, || fs::symlinkat(&target, &to.fd, name))?;
        } else {
            let mode = Mode::from_raw_mode(stat.st_mode & 0o777);
            let make = || fs::mknodat(&to.fd, name, kind(&stat), mode, stat.st_rdev);
            file::create(to.fd.as_fd(), name, &stat, make)?;
        }
        fs::utimensat(&to.fd, name, &file::times(&stat), AtFlags::SYMLINK_NOFOLLOW)?;
        self.meter.files.fetch_add(1, Relaxed);
        Ok(())
    }

    fn flush(&self) -> io::Result<()> {
        match fs::openat(&self.landing, ".", READ_DIRECTORY, Mode::empty()) {
            // A directory that can be written but not read gives no handle on its file system.
            Err(Errno::ACCESS) => fs::sync(),
            opened => opened.and_then(fs::syncfs).cannot("flush", &self.landing_path)?,
        }
        Ok(())
    }
}

/// Each entry's inode, name and kind.
fn list(folder: &Folder) -> Result<Vec<(u64, OsString, FileType)>, Errno> {
    let mut entries = Vec::new();
    for entry in Dir::read_from(&folder.fd)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let listed = match entry.file_type() {
            _ if name == "." || name == ".." => continue,
            FileType::Unknown => kind(&fs::statat(&folder.fd, name, AtFlags::SYMLINK_NOFOLLOW)?),
            known => known,
        };
        entries.push((entry.ino(), name.to_owned(), listed));
    }
    Ok(entries)
}

fn uncopied(from: &Path, to: &Path, cause: &io::Error) -> io::Error {
    io::Error::new(cause.kind(), format!("cannot copy {} to {}: {cause}", from.display(), to.display()))
}
