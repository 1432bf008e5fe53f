//! The file that holds a slice.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;

use rustix::fs::{FallocateFlags, fallocate};

use super::directory::remove_entry;
use crate::model::{Bytes, Owner};
use crate::sys::context::Context;
use crate::sys::daemon::run_tool;
use crate::sys::loop_device::Loop;
use crate::sys::mount::xfs_reserved_blocks;

const MIB: u64 = 1 << 20;
const SMALLEST_XFS: Bytes = Bytes(300 * MIB);
/// The log, the 32 MiB that XFS holds in reserve, and room for the first inodes.
const XFS_OVERHEAD: Bytes = Bytes(104 * MIB);
/// The most by which an image is larger than its slice.
pub const OVERHEAD: Bytes = SMALLEST_XFS;
/// Without `-K`, mkfs gives a reserved image's space back. Each of the last three features would take a share
/// of the volume, so that the overhead grew with its size.
const MKFS_OPTIONS: [&str; 6] = ["-q", "-K", "-l", "size=64m", "-m", "reflink=0,rmapbt=0,finobt=0"];

/// What a user's files take of the XFS that is mounted at `path`.
pub(super) fn used(path: &Path) -> io::Result<Bytes> {
    let found = rustix::fs::statvfs(path)?;
    // XFS counts its reserve as used.
    Ok(Bytes(found.f_frsize) * found.f_blocks.saturating_sub(found.f_bfree + xfs_reserved_blocks(path)?))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    /// An image takes only the space that has been written.
    Sparse,
    /// An image takes all its space at once and keeps it. It bypasses the page cache.
    Reserved,
}

impl Space {
    /// An image that reads as zeros.
    pub(super) fn make_blank(self, path: &Path, size: Bytes) -> io::Result<()> {
        remove_entry(path)?;
        let file =
            File::options().write(true).create_new(true).mode(0o600).open(path).cannot("make", path)?;
        // A failure may keep all the space that there was.
        self.extend(&file, path, size).inspect_err(|_| _ = file.set_len(0))
    }

    /// Makes room for `capacity` in an image that has less.
    pub(super) fn grow(self, path: &Path, capacity: Bytes, is_xfs: bool) -> io::Result<()> {
        let file = File::options().write(true).open(path).cannot("open", path)?;
        let size = if is_xfs { capacity + XFS_OVERHEAD } else { capacity };
        if file.metadata()?.len() < size.0 { self.extend(&file, path, size) } else { Ok(()) }
    }

    fn extend(self, file: &File, path: &Path, size: Bytes) -> io::Result<()> {
        let whole = size.0.div_ceil(MIB).saturating_mul(MIB);
        match self {
            Self::Sparse => file.set_len(whole).cannot(&format!("make a sparse file of {size} at"), path),
            Self::Reserved => fallocate(file, FallocateFlags::empty(), 0, whole)
                .cannot(&format!("reserve {size} for"), path),
        }
    }

    /// An image with an empty XFS that holds `capacity` and belongs to `owner`.
    pub(super) fn make_xfs(self, path: &Path, capacity: Bytes, owner: Owner) -> io::Result<()> {
        self.make_blank(path, (capacity + XFS_OVERHEAD).max(SMALLEST_XFS))?;
        // A prototype gives the root directory to its owner from the start.
        let prototype = path.with_extension("root");
        let root = format!("-\n0 0\nd--700 {} {}\n$\n", owner.uid, owner.gid);
        fs::write(&prototype, root).cannot("write", &prototype)?;
        let mut mkfs = Command::new("mkfs.xfs");
        // Direct I/O needs sectors at least as large as the disk's.
        mkfs.args(MKFS_OPTIONS).args((self == Self::Reserved).then_some("-ssize=4096"));
        run_tool(mkfs.arg("-p").args([&prototype, path])).cannot("run mkfs.xfs (from xfsprogs) on", path)?;
        fs::remove_file(&prototype).cannot("remove", &prototype)
    }

    pub(super) fn device(self, image: &Path) -> io::Result<Loop> {
        let device = Loop::serving(image, self == Self::Reserved)?;
        if self == Self::Reserved {
            // fstrim would punch holes in the image.
            device.refuse_discards()?;
        }
        Ok(device)
    }
}
