//! Mounts, as the kernel has them now.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{AtFlags, CWD, StatVfsMountFlags, StatxAttributes, StatxFlags, statvfs, statx};
use rustix::io::Errno;
use rustix::ioctl::{Getter, ioctl, opcode};
use rustix::mount::{MountFlags, UnmountFlags, mount_remount};

use super::context::Context;

/// Whether anything is mounted at `path`.
pub fn is_mounted(path: &Path) -> bool {
    match statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty()) {
        Ok(found) => found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT),
        // This is how an XFS that has shut down answers.
        Err(errno) => errno == Errno::IO,
    }
}

pub fn is_read_only(path: &Path) -> bool {
    is_mounted(path) && statvfs(path).is_ok_and(|found| found.f_flag.contains(StatVfsMountFlags::RDONLY))
}

/// For this one mount of its file system. It is left nosuid and nodev.
pub fn make_read_only(path: &Path) -> io::Result<()> {
    let flags = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
    mount_remount(path, flags, "").cannot("make read-only", path)
}

/// What the XFS that is mounted at `path` keeps back for emergencies.
pub fn xfs_reserved_blocks(path: &Path) -> io::Result<u64> {
    // SAFETY: this is XFS_IOC_GET_RESBLKS, which fills in two 64-bit counts: the reserve, and what is left of it.
    let [_, unspent] = unsafe {
        ioctl(fs::File::open(path)?, Getter::<{ opcode::read::<[u64; 2]>(b'X', 115) }, [u64; 2]>::new())
    }?;
    Ok(unspent)
}

/// Unmounts whatever is at `path`, if anything. `lazily`, it succeeds even while files there are open.
pub fn unmount(path: &Path, lazily: bool) -> io::Result<()> {
    let flags = UnmountFlags::NOFOLLOW | if lazily { UnmountFlags::DETACH } else { UnmountFlags::empty() };
    loop {
        match rustix::mount::unmount(path, flags) {
            Ok(()) => {}
            Err(Errno::INVAL | Errno::NOENT) => return Ok(()),
            failure => return failure.cannot("unmount", path),
        }
    }
}

/// The mount points below `directory`, which must be canonical, innermost first.
pub fn mounts_below(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let table = Path::new("/proc/self/mounts");
    let text = fs::read(table).cannot("read", table)?;
    let points = text.split(|byte| *byte == b'\n').filter_map(|line| line.split(|byte| *byte == b' ').nth(1));
    let mut points: Vec<_> = points.map(unescape).filter(|point| point.starts_with(directory)).collect();
    points.retain(|point| point != directory);
    points.sort_by(|a, b| b.cmp(a));
    Ok(points)
}

/// The kernel writes white space and backslashes as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|byte| *byte == b'\\');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |byte, digit| (byte << 3) | (digit & 7)));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaped_mount_points_are_read_back() {
        assert_eq!(unescape(br"/a\040b/c\134d"), Path::new(r"/a b/c\d"));
    }
}
