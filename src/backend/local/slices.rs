//! A volume's slices on this machine. Every step can be cut short and done again.
//!
//! A slice is *made* once, *staged* while any job uses its volume, and *published* to each node that mounts it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use rayon::prelude::*;
use rustix::fs::{CWD, FileType, Mode, mknodat, syncfs};
use rustix::mount::{MountFlags, mount, mount_bind};

use super::layout::{Layout, make_directory, make_directory_for};
use super::record::VolumeRecord;
use crate::model::{Abilities, Bytes, FsType};
use crate::sys::context::{Context, done_if};
use crate::sys::credentials::is_privileged;
use crate::sys::daemon::run_tool;
use crate::sys::loop_device::{Loop, detach_below};
use crate::sys::mount::{is_mounted, unmount};

const MIB: u64 = 1 << 20;
const SMALLEST_XFS: u64 = 300 * MIB;
/// The log, the 32 MiB that XFS holds in reserve, and room for the first inodes.
const XFS_OVERHEAD: u64 = 104 * MIB;
/// Each of these three features would reserve a share of the volume, so that the overhead grew with its size.
const MKFS_OPTIONS: [&str; 6] = ["-q", "-K", "-l", "size=64m", "-m", "reflink=0,rmapbt=0,finobt=0"];
/// A raw slice's device node, in a small file system of its own.
const DEVICE: &str = "device";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Backing {
    Xfs,
    Device,
    Directory,
    File,
}

impl Backing {
    fn of(kind: FsType) -> Self {
        match (is_privileged(), kind) {
            (true, FsType::Raw) => Self::Device,
            (true, _) => Self::Xfs,
            (false, FsType::Raw) => Self::File,
            (false, _) => Self::Directory,
        }
    }
}

pub fn abilities() -> Abilities {
    let only_user = (!is_privileged()).then(|| rustix::process::geteuid().as_raw());
    Abilities { only_user, ..Abilities::default() }
}

/// What serves a type of volume for this process.
pub fn backing(kind: FsType) -> &'static str {
    match Backing::of(kind) {
        Backing::Xfs => "XFS on a loop device",
        Backing::Device => "loop device",
        Backing::Directory => "directory",
        Backing::File => "file",
    }
}

pub struct Slices<'a> {
    volume: &'a VolumeRecord,
    backing: Backing,
    images: PathBuf,
    staging: PathBuf,
}

impl<'a> Slices<'a> {
    pub fn of(layout: &Layout, volume: &'a VolumeRecord) -> Self {
        let (images, staging) = (layout.images(&volume.id), layout.staging(&volume.id));
        Self { volume, backing: Backing::of(volume.kind), images, staging }
    }

    /// Waits until no other process is working on the volume.
    pub fn lock(self) -> io::Result<Locked<'a>> {
        make_directory(&self.images)?;
        let lock = File::open(&self.images).and_then(|lock| lock.lock().map(|()| lock));
        Ok(Locked { _lock: lock.cannot("lock", &self.images)?, slices: self })
    }

    pub fn is_made(&self, slice: &str) -> bool {
        self.data(slice).exists()
    }

    /// Opens each slice that is staged on a loop device.
    pub fn open_staged(&self) -> Staged {
        let points = self.volume.slices().into_iter().map(|slice| self.staging.join(slice));
        let open = |point: PathBuf| {
            File::open(if self.backing == Backing::Device { point.join(DEVICE) } else { point })
        };
        Staged(self.backing, points.filter(|point| is_mounted(point)).map(open).collect())
    }

    /// The file or directory that holds a slice's data.
    fn data(&self, slice: &str) -> PathBuf {
        match self.backing {
            Backing::Xfs | Backing::Device => self.images.join(format!("{slice}.img")),
            Backing::Directory | Backing::File => self.staging.join(slice),
        }
    }
}

/// Open slices. The kernel reports a failed write-back to whoever had the slice open at the time, and to
/// the first who asks afterwards.
pub struct Staged(Backing, Vec<io::Result<File>>);

impl Staged {
    /// Fails if anything written to a slice did not reach its image, as happens when `state_dir` is full.
    pub fn flush(self) -> io::Result<()> {
        let flush = |file: File| if self.0 == Backing::Device { file.sync_all() } else { Ok(syncfs(file)?) };
        // Every slice is asked, so that no error is left to be charged to a later job.
        self.1.into_par_iter().map(|file| flush(file?)).reduce(|| Ok(()), Result::and)
    }
}

/// The right to work on a volume.
pub struct Locked<'a> {
    slices: Slices<'a>,
    _lock: File,
}

impl Locked<'_> {
    pub fn make(&self, slices: &[String]) -> io::Result<()> {
        make_directory_for(&self.slices.staging, self.slices.volume.owner.uid)?;
        slices
            .par_iter()
            .filter(|slice| !self.slices.is_made(slice))
            .try_for_each(|slice| self.make_one(slice))
    }

    fn make_one(&self, slice: &str) -> io::Result<()> {
        let Slices { volume, backing, images, .. } = &self.slices;
        let (data, capacity) = (self.slices.data(slice), volume.slice_capacity());
        let unfinished = images.join(format!("{slice}.new"));
        match backing {
            Backing::Directory => return make_directory(&data),
            Backing::Device | Backing::File => make_sparse(&unfinished, capacity)?,
            Backing::Xfs => {
                make_sparse(&unfinished, (capacity + Bytes(XFS_OVERHEAD)).max(Bytes(SMALLEST_XFS)))?;
                // A prototype gives the root directory to its owner from the start.
                let prototype = images.join(format!("{slice}.root"));
                let root = format!("-\n0 0\nd--700 {} {}\n$\n", volume.owner.uid, volume.owner.gid);
                fs::write(&prototype, root).cannot("write", &prototype)?;
                run_tool(
                    Command::new("mkfs.xfs").args(MKFS_OPTIONS).arg("-p").args([&prototype, &unfinished]),
                )
                .cannot("run mkfs.xfs (from xfsprogs) on", &unfinished)?;
                fs::remove_file(&prototype).cannot("remove", &prototype)?;
            }
        }
        fs::rename(&unfinished, &data).cannot("make", &data)?;
        if volume.name.is_some() {
            File::open(images).and_then(|directory| directory.sync_all()).cannot("flush", images)?;
        }
        Ok(())
    }

    pub fn stage(&self, slices: &[String]) -> io::Result<()> {
        slices.par_iter().try_for_each(|slice| self.stage_one(slice))
    }

    fn stage_one(&self, slice: &str) -> io::Result<()> {
        let (data, point) = (self.slices.data(slice), self.slices.staging.join(slice));
        match self.slices.backing {
            Backing::Directory | Backing::File => fs::metadata(&data).map(drop).cannot("find", &data),
            Backing::Xfs if is_mounted(&point) => Ok(()),
            Backing::Xfs => {
                make_directory(&point)?;
                let device = Loop::serving(&data)?;
                mount(device.path(), &point, "xfs", MountFlags::NOSUID | MountFlags::NODEV, None)
                    .cannot("mount", &data)
            }
            Backing::Device => {
                make_directory(&point)?;
                // On a file system of its own, the node works even if `state_dir` is mounted `nodev`, and its
                // owner cannot keep a hard link to it.
                if !is_mounted(&point) {
                    mount("warren", &point, "tmpfs", MountFlags::NOSUID, c"size=4k,mode=755")
                        .cannot("mount", &point)?;
                }
                let device = Loop::serving(&data)?;
                device.pin()?;
                let (node, owner) = (point.join(DEVICE), self.slices.volume.owner);
                let number = fs::metadata(device.path()).cannot("examine", device.path())?.rdev();
                let made = mknodat(CWD, &node, FileType::BlockDevice, Mode::RUSR | Mode::WUSR, number);
                done_if(ErrorKind::AlreadyExists, made)
                    .and_then(|()| chown(&node, Some(owner.uid), Some(owner.gid)))
                    .cannot("make", &node)
            }
        }
    }

    /// Makes a staged slice appear at `view`.
    pub fn publish(&self, slice: &str, view: &Path) -> io::Result<()> {
        let staged = self.slices.staging.join(slice);
        match self.slices.backing {
            _ if is_published(view) => Ok(()),
            Backing::Directory | Backing::File => symlink(staged, view),
            Backing::Xfs => make_directory(view).and_then(|()| Ok(mount_bind(staged, view)?)),
            Backing::Device => File::create(view).and_then(|_| Ok(mount_bind(staged.join(DEVICE), view)?)),
        }
        .cannot("mount", view)
    }

    pub fn unstage(&self) -> io::Result<()> {
        let Slices { volume, backing, images, staging } = &self.slices;
        if let Backing::Xfs | Backing::Device = backing {
            volume.slices().par_iter().try_for_each(|slice| unmount(&staging.join(slice), false))?;
            detach_below(images)?;
        }
        Ok(())
    }

    pub fn remove(self) -> io::Result<()> {
        self.unstage()?;
        let Slices { volume, backing, images, staging } = &self.slices;
        if *backing == Backing::Directory {
            remove_own_tree(staging).cannot("remove", staging)?;
        } else {
            // Only bare mount points and plain files are left, so root never walks what a user wrote.
            volume.slices().iter().try_for_each(|slice| remove_entry(&staging.join(slice)))?;
            remove_entry(staging)?;
        }
        fs::remove_dir_all(images).cannot("remove", images)
    }
}

pub fn is_published(view: &Path) -> bool {
    view.is_symlink() || is_mounted(view)
}

/// Takes a slice away from a node.
pub fn unpublish(view: &Path, lazily: bool) -> io::Result<()> {
    if is_privileged() {
        unmount(view, lazily)?;
    }
    remove_entry(view)
}

/// Removes a file, a link or an empty directory, if it is there.
pub fn remove_entry(path: &Path) -> io::Result<()> {
    let removed = match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::IsADirectory => fs::remove_dir(path),
        removed => removed,
    };
    done_if(ErrorKind::NotFound, removed).cannot("remove", path)
}

fn make_sparse(path: &Path, size: Bytes) -> io::Result<()> {
    remove_entry(path)?;
    let file = File::options().write(true).create_new(true).mode(0o600).open(path).cannot("make", path)?;
    let whole = size.0.div_ceil(MIB).saturating_mul(MIB);
    file.set_len(whole).cannot(&format!("make a sparse file of {size} at"), path)
}

/// `rm` and `chmod` cope with any depth, and follow no link.
fn remove_own_tree(path: &Path) -> io::Result<()> {
    let remove = || run_tool(Command::new("rm").args(["-rf", "--one-file-system"]).arg(path));
    remove().or_else(|_| {
        // Whatever this cannot open up, the second removal reports.
        run_tool(Command::new("chmod").args(["-R", "u+rwX"]).arg(path)).ok();
        remove()
    })
}
