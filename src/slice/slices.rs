//! A volume's slices on this machine. Every step can be cut short and done again.
//!
//! A slice is *made* once, *staged* while any job uses its volume, and *published* to each node that mounts it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use rayon::prelude::*;
use rustix::fs::{CWD, FileType, Mode, mknodat, syncfs};
use rustix::mount::{MountFlags, mount, mount_bind};

use super::directory::{make_directory, make_directory_for, remove_entry, remove_own_tree};
use super::image::{self, Space};
use super::volume::Volume;
use crate::model::{Bytes, FsType, Owner};
use crate::sys::context::{Context, done_if};
use crate::sys::credentials::is_privileged;
use crate::sys::daemon::run_tool;
use crate::sys::loop_device::detach;
use crate::sys::mount::{is_mounted, unmount};
use crate::sys::mount_view;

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

/// What serves a type of volume for this process.
pub fn backing(kind: FsType) -> &'static str {
    match Backing::of(kind) {
        Backing::Xfs => "XFS on a loop device",
        Backing::Device => "loop device",
        Backing::Directory => "directory",
        Backing::File => "file",
    }
}

pub struct Slices {
    volume: Volume,
    backing: Backing,
    space: Space,
    images: PathBuf,
    staging: PathBuf,
}

impl Slices {
    /// The volume gets a directory of its own in each of `images` and `staging`.
    pub fn new(volume: Volume, space: Space, images: &Path, staging: &Path) -> Self {
        let (images, staging) = (images.join(&volume.id), staging.join(&volume.id));
        Self { backing: Backing::of(volume.kind), volume, space, images, staging }
    }

    /// Waits until nobody else is working on the volume.
    pub fn lock(self) -> io::Result<Locked> {
        make_directory(&self.images)?;
        let lock = File::open(&self.images).and_then(|lock| lock.lock().map(|()| lock));
        Ok(Locked { lock: lock.cannot("lock", &self.images)?, slices: self })
    }

    pub fn is_made(&self, slice: &str) -> bool {
        self.data(slice).exists()
    }

    /// Opens each slice that is staged on a loop device.
    pub fn open_staged(&self) -> Staged {
        let points = self.volume.slices.iter().map(|slice| self.staging.join(slice));
        let open = |point: PathBuf| {
            File::open(if self.backing == Backing::Device { point.join(DEVICE) } else { point })
        };
        Staged(self.backing, points.filter(|point| is_mounted(point)).map(open).collect())
    }

    /// How much each staged slice holds, where that can be told.
    pub fn used(&self) -> BTreeMap<String, Bytes> {
        let used = |slice: &String| {
            let point = Some(self.staging.join(slice))
                .filter(|point| self.backing == Backing::Xfs && is_mounted(point))?;
            Some((slice.clone(), image::used(&point).ok()?))
        };
        self.volume.slices.iter().filter_map(used).collect()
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
    /// Fails if anything written to a slice did not reach its image, as happens when a sparse one's disk is full.
    pub fn flush(self) -> io::Result<()> {
        let flush = |file: File| if self.0 == Backing::Device { file.sync_all() } else { Ok(syncfs(file)?) };
        // Every slice is asked, so that no error is left to be charged to a later job.
        match self.1.len() {
            0 | 1 => self.1.into_iter().try_for_each(|file| flush(file?)),
            _ => self.1.into_par_iter().map(|file| flush(file?)).reduce(|| Ok(()), Result::and),
        }
    }
}

/// The right to work on a volume.
pub struct Locked {
    slices: Slices,
    lock: File,
}

impl Drop for Locked {
    fn drop(&mut self) {
        // Closing alone would leave it locked in any child that another thread has just forked.
        self.lock.unlock().ok();
    }
}

impl Locked {
    pub fn volume(&self) -> &Volume {
        &self.slices.volume
    }

    /// The volume, with each slice's name and where it is staged.
    pub fn staged(&self) -> (Volume, Vec<(String, PathBuf)>) {
        let slices =
            self.volume().slices.iter().map(|slice| (slice.clone(), self.slices.staging.join(slice)));
        (self.volume().clone(), slices.collect())
    }

    pub fn make(&self) -> io::Result<()> {
        make_directory_for(&self.slices.staging, self.volume().owner.uid)?;
        self.for_each(|slice| if self.slices.is_made(slice) { Ok(()) } else { self.make_one(slice) })
    }

    /// Side by side. For one slice, rayon's threads are not started.
    fn for_each(&self, work: impl Fn(&str) -> io::Result<()> + Sync) -> io::Result<()> {
        match self.volume().slices.as_slice() {
            [only] => work(only),
            slices => slices.par_iter().try_for_each(|slice| work(slice)),
        }
    }

    fn make_one(&self, slice: &str) -> io::Result<()> {
        let Slices { volume, backing, space, images, .. } = &self.slices;
        let (data, unfinished) = (self.slices.data(slice), images.join(format!("{slice}.new")));
        match backing {
            Backing::Directory => return make_directory(&data),
            Backing::Device | Backing::File => space.make_blank(&unfinished, volume.bytes)?,
            Backing::Xfs => space.make_xfs(&unfinished, volume.bytes, volume.owner)?,
        }
        fs::rename(&unfinished, &data).cannot("make", &data)?;
        if volume.name.is_some() {
            File::open(images).and_then(|directory| directory.sync_all()).cannot("flush", images)?;
        }
        Ok(())
    }

    pub fn stage(&self) -> io::Result<()> {
        make_directory_for(&self.slices.staging, self.volume().owner.uid)?;
        self.for_each(
            |slice| if self.volume().has_grown { self.stage_grown(slice) } else { self.stage_one(slice) },
        )
    }

    fn stage_grown(&self, slice: &str) -> io::Result<()> {
        let (Slices { volume, backing, space, staging, .. }, data) = (&self.slices, self.slices.data(slice));
        if *backing != Backing::Directory {
            space.grow(&data, volume.bytes, *backing == Backing::Xfs)?;
        }
        self.stage_one(slice)?;
        if *backing == Backing::Xfs {
            // A device that was attached already learns its new size here.
            space.device(&data)?;
            run_tool(Command::new("xfs_growfs").arg(staging.join(slice)))
                .cannot("run xfs_growfs on", &data)?;
        }
        Ok(())
    }

    fn stage_one(&self, slice: &str) -> io::Result<()> {
        let (data, point) = (self.slices.data(slice), self.slices.staging.join(slice));
        match self.slices.backing {
            Backing::Directory | Backing::File => fs::metadata(&data).map(drop).cannot("find", &data),
            Backing::Xfs if is_mounted(&point) => Ok(()),
            Backing::Xfs => {
                make_directory(&point)?;
                let device = self.slices.space.device(&data)?;
                mount(device.path(), &point, "xfs", MountFlags::NOSUID | MountFlags::NODEV, None)
                    .cannot("mount", &data)
            }
            Backing::Device => {
                make_directory(&point)?;
                // On a file system of its own, the node works even if the staging directory is `nodev`, and its
                // owner cannot keep a hard link to it.
                if !is_mounted(&point) {
                    mount("warren", &point, "tmpfs", MountFlags::NOSUID, c"size=4k,mode=755")
                        .cannot("mount", &point)?;
                }
                let device = self.slices.space.device(&data)?;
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

    /// Makes a staged slice appear at `view`, as the files of `user`. Only root can make it read-only.
    pub fn publish(&self, slice: &str, view: &Path, user: Owner, read_only: bool) -> io::Result<()> {
        let staged = self.slices.staging.join(slice);
        match self.slices.backing {
            _ if is_published(view) => Ok(()),
            Backing::Directory | Backing::File => symlink(staged, view),
            Backing::Xfs if read_only || user.uid != self.volume().owner.uid => make_directory(view)
                .and_then(|()| mount_view::detached(&staged, read_only, self.volume().owner, user))
                .and_then(|tree| mount_view::attach(tree, view)),
            Backing::Xfs => make_directory(view).and_then(|()| Ok(mount_bind(staged, view)?)),
            Backing::Device => File::create(view).and_then(|_| Ok(mount_bind(staged.join(DEVICE), view)?)),
        }
        .cannot("mount", view)
    }

    pub fn unstage(&self) -> io::Result<()> {
        if let Backing::Directory | Backing::File = self.slices.backing {
            return Ok(());
        }
        self.for_each(|slice| {
            // Removing the mount point also unmounts it in any mount namespace that has a copy.
            unpublish(&self.slices.staging.join(slice), false)?;
            detach(&self.slices.data(slice))
        })
    }

    pub fn remove(self) -> io::Result<()> {
        self.unstage()?;
        let Slices { volume, backing, images, staging, .. } = &self.slices;
        if *backing == Backing::Directory {
            remove_own_tree(staging).cannot("remove", staging)?;
        } else {
            // Only plain files are left, so root never walks what a user wrote.
            volume.slices.iter().try_for_each(|slice| remove_entry(&staging.join(slice)))?;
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
