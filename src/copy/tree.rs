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
use super::file::{self, Identity, identity, kind};
use super::task::{Failure, Meter, Task};
use crate::sys::context::{Context, done_if};

pub(super) const DEEPEST: usize = 2000;
/// How many files of one directory a thread takes at a time.
const BATCH: usize = 256;
/// Not blocking, in case a named pipe takes a file's place.
pub(super) const READ: OFlags =
    OFlags::RDONLY.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);
pub(super) const READ_DIRECTORY: OFlags = READ.union(OFlags::DIRECTORY).union(OFlags::NOFOLLOW);

/// Carries out tasks that have one source. What cannot be copied to one destination is copied to none after it.
pub fn copy(tasks: &[Task], meter: &Meter) -> Result<(), Failure> {
    let Some(first) = tasks.first() else { return Ok(()) };
    let source = first.source.locate()?;
    let fd = match source.open(READ) {
        Err(error) if error.kind() == ErrorKind::NotFound && first.may_be_missing => {
            meter.missing.fetch_add(tasks.len() as u64, Relaxed);
            return Ok(());
        }
        opened => opened?,
    };
    let from = Folder { fd, path: source.shown() };
    let stat = fs::fstat(&from.fd).cannot("examine", &from.path)?;
    if ![FileType::Directory, FileType::RegularFile].contains(&kind(&stat)) {
        Err(io::Error::other("it is neither a file nor a directory")).cannot("copy", &from.path)?;
    }
    let landings = tasks.iter().map(|task| Landing::make(task, kind(&stat))).collect::<io::Result<_>>()?;
    let walk = Walk { landings, meter, linked: Mutex::default(), failure: Mutex::default() };
    walk.note(walk.start(from, &stat, first.source.name()));
    if first.flush {
        walk.landings.iter().for_each(|landing| walk.note(landing.flush()));
    }
    walk.failure.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(()), Err)
}

/// The directory that everything for one destination lands in or below.
struct Landing {
    folder: Folder,
    identity: Identity,
    /// What a lone file is to be called there, if not by its own name.
    new_name: Option<OsString>,
}

impl Landing {
    fn make(task: &Task, source: FileType) -> io::Result<Self> {
        let mut destination = task.destination.locate()?;
        let is_directory = || task.destination.name().is_none() || destination.open(DIRECTORY).is_ok();
        let new_name = if source == FileType::Directory || is_directory() { None } else { destination.pop() };
        if let Some(subdirectory) = &task.subdirectory {
            destination.push(subdirectory);
        }
        let folder = Folder { fd: destination.make_directory()?, path: destination.shown() };
        Ok(Self {
            identity: identity(&fs::fstat(&folder.fd).cannot("examine", &folder.path)?),
            folder,
            new_name,
        })
    }

    fn flush(&self) -> io::Result<()> {
        match fs::openat(&self.folder.fd, ".", READ_DIRECTORY, Mode::empty()) {
            // A directory that can be written but not read gives no handle on its file system.
            Err(Errno::ACCESS) => fs::sync(),
            opened => opened.and_then(fs::syncfs).cannot("flush", &self.folder.path)?,
        }
        Ok(())
    }
}

struct Walk<'a> {
    landings: Vec<Landing>,
    meter: &'a Meter,
    /// Where, below a landing, each file with several names was first copied to.
    linked: Mutex<HashMap<(Identity, usize), PathBuf>>,
    failure: Mutex<Option<Failure>>,
}

/// An open directory, with its path for messages.
struct Folder {
    fd: OwnedFd,
    path: PathBuf,
}

/// Where one copy of a file goes.
type Target<'a> = (&'a Folder, &'a OsStr);

/// A directory and its copies, shared by the work that remains to be done directly in it.
struct Pair<'a> {
    walk: &'a Walk<'a>,
    from: Folder,
    /// One for each landing.
    to: Vec<Folder>,
    depth: usize,
    /// What the copies are to look like. `None` if only the contents were asked for.
    stat: Option<Stat>,
}

/// A directory gets its mode and times once nothing more will be made in it.
impl Drop for Pair<'_> {
    fn drop(&mut self) {
        for to in &self.to {
            match self.stat.map(|stat| file::stamp(&to.fd, &stat)) {
                // A directory that was already there may be someone else's.
                None | Some(Err(Errno::PERM)) => {}
                Some(stamped) => self.walk.note(stamped.cannot("set the mode and times of", &to.path)),
            }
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

    fn start(&'a self, from: Folder, stat: &Stat, name: Option<&OsStr>) -> io::Result<()> {
        let duplicate = |Landing { folder, .. }: &Landing| {
            Ok(Folder { fd: folder.fd.try_clone()?, path: folder.path.clone() })
        };
        let to = self.landings.iter().map(duplicate).collect::<io::Result<Vec<_>>>()?;
        let pair = match name {
            Some(name) if kind(stat) == FileType::RegularFile => {
                let names = self.landings.iter().map(|landing| landing.new_name.as_deref().unwrap_or(name));
                return self.copy_file(&from.fd.into(), &from.path, &Vec::from_iter(to.iter().zip(names)));
            }
            Some(name) => self.descend(from, &to, name, 1)?,
            None => Pair { walk: self, from, to, depth: 0, stat: None },
        };
        rayon::scope(|scope| self.spread(scope, pair))
    }

    /// Makes the copies of the directory `from`, empty, as `name` in `parents`.
    fn descend(
        &'a self,
        from: Folder,
        parents: &[Folder],
        name: &OsStr,
        depth: usize,
    ) -> io::Result<Pair<'a>> {
        let stat = fs::fstat(&from.fd).cannot("examine", &from.path)?;
        if self.landings.iter().any(|landing| landing.identity == identity(&stat)) {
            return Err(io::Error::other("the destination is inside the source")).cannot("copy", &from.path);
        }
        if depth > DEEPEST {
            let beginning: PathBuf = from.path.iter().take(12).collect();
            let cause = io::Error::other(format!("directories are nested more than {DEEPEST} deep"));
            return Err(cause).cannot("copy all that is below", &beginning);
        }
        let to =
            parents.iter().map(|parent| make_directory(parent, name, &stat)).collect::<io::Result<_>>()?;
        Ok(Pair { walk: self, from, to, depth, stat: Some(stat) })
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

    fn copy_entry(&self, Pair { from, to, .. }: &Pair<'_>, name: &OsStr, listed: FileType) -> io::Result<()> {
        let (path, targets) = (from.path.join(name), Vec::from_iter(to.iter().map(|to| (to, name))));
        if listed == FileType::RegularFile {
            let source = fs::openat(&from.fd, name, READ | OFlags::NOFOLLOW, Mode::empty());
            return self.copy_file(&source.map_err(uncopied(&path, &targets))?.into(), &path, &targets);
        }
        for target @ (to, _) in &targets {
            copy_special(from, to, name).map_err(uncopied(&path, &[*target]))?;
            self.meter.files.fetch_add(1, Relaxed);
        }
        Ok(())
    }

    fn copy_file(&self, source: &File, path: &Path, targets: &[Target]) -> io::Result<()> {
        let copy = || {
            let stat = fs::fstat(source)?;
            if kind(&stat) != FileType::RegularFile {
                return Err(io::Error::other("it was replaced during the copy"));
            }
            let made = targets
                .iter()
                .enumerate()
                .map(|(landing, target)| self.create_or_link(&stat, landing, *target));
            let copies = made.filter_map(Result::transpose).collect::<io::Result<Vec<_>>>()?;
            file::fill(source, &stat, &copies, self.meter)?;
            let stat = file::without_dormant_set_id(source, &stat)?;
            Ok(copies.iter().try_for_each(|copy| file::stamp(copy, &stat))?)
        };
        copy().map_err(uncopied(path, targets))?;
        self.meter.files.fetch_add(targets.len() as u64, Relaxed);
        Ok(())
    }

    /// An empty file to fill, or `None` if a hard link to an earlier copy has done instead.
    fn create_or_link(&self, stat: &Stat, landing: usize, (to, name): Target) -> io::Result<Option<File>> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let open = || fs::openat(&to.fd, name, flags, Mode::RUSR | Mode::WUSR).map(File::from);
        let create = || file::create(to.fd.as_fd(), name, stat, open).map(Some);
        if stat.st_nlink < 2 {
            return create();
        }
        let (top, key) = (&self.landings[landing].folder, (identity(stat), landing));
        let link_to = |first: &Path| {
            let directory = open_beneath(&top.fd, first.parent()?, DIRECTORY).ok()?;
            let first = first.file_name()?;
            let link = || fs::linkat(&directory, first, &to.fd, name, AtFlags::empty());
            file::create(to.fd.as_fd(), name, stat, link).ok()
        };
        let mut linked = self.linked.lock().unwrap_or_else(PoisonError::into_inner);
        if linked.get(&key).and_then(|first| link_to(first)).is_some() {
            return Ok(None);
        }
        let copy = create()?;
        linked.insert(key, to.path.strip_prefix(&top.path).unwrap_or(&to.path).join(name));
        Ok(copy)
    }
}

fn make_directory(parent: &Folder, name: &OsStr, source: &Stat) -> io::Result<Folder> {
    let (path, made) = (parent.path.join(name), fs::mkdirat(&parent.fd, name, Mode::RWXU));
    let fd = done_if(ErrorKind::AlreadyExists, made)
        .and_then(|()| Ok(fs::openat(&parent.fd, name, READ_DIRECTORY, Mode::empty())?))
        .cannot("make the directory", &path)?;
    if made.is_err() {
        // An earlier copy may have left it read-only. If it is not ours to change, writing will tell.
        fs::fchmod(&fd, Mode::from_raw_mode(source.st_mode) | Mode::RWXU).ok();
    }
    Ok(Folder { fd, path })
}

/// A symbolic link, a named pipe, a socket or a device. Only root can make the last.
fn copy_special(from: &Folder, to: &Folder, name: &OsStr) -> io::Result<()> {
    let stat = fs::statat(&from.fd, name, AtFlags::SYMLINK_NOFOLLOW)?;
    if kind(&stat) == FileType::Symlink {
        let target = fs::readlinkat(&from.fd, name, Vec::new())?;
        file::create(to.fd.as_fd(), name, &stat, || fs::symlinkat(&target, &to.fd, name))?;
    } else {
        let mode = Mode::from_raw_mode(stat.st_mode & 0o777);
        let make = || fs::mknodat(&to.fd, name, kind(&stat), mode, stat.st_rdev);
        file::create(to.fd.as_fd(), name, &stat, make)?;
    }
    Ok(fs::utimensat(&to.fd, name, &file::times(&stat), AtFlags::SYMLINK_NOFOLLOW)?)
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

fn uncopied<E: Into<io::Error>>(from: &Path, targets: &[Target]) -> impl FnOnce(E) -> io::Error {
    move |cause| {
        let (cause, from) = (cause.into(), from.display());
        let to = targets.first().map(|(to, name)| to.path.join(name)).unwrap_or_default();
        let others = if targets.len() > 1 { " and the other slices" } else { "" };
        io::Error::new(cause.kind(), format!("cannot copy {from} to {}{others}: {cause}", to.display()))
    }
}
