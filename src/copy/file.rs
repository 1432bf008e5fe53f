//! One file's contents and attributes.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

use rayon::iter::{ParallelBridge, ParallelIterator};
use rustix::fs::{self, AtFlags, FallocateFlags, FileType, Mode, SeekFrom, Stat, Timespec, Timestamps};
use rustix::io::Errno;

use super::task::Meter;

/// How much is copied at a time. Larger writes need larger runs of free memory, which can be slow to get.
const STRIDE: u64 = 128 << 10;
/// How much of one file a thread takes at a time.
const SHARE: u64 = 16 << 20;

pub fn kind(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// A file's device and inode.
pub type Identity = (u64, u64);

pub fn identity(stat: &Stat) -> Identity {
    (stat.st_dev, stat.st_ino)
}

/// Calls `make`, which must fail if `name` exists, and if it does exist replaces it. Nothing is ever
/// written through a link that was there.
pub fn create<T>(
    directory: BorrowedFd<'_>,
    name: &OsStr,
    source: &Stat,
    make: impl Fn() -> Result<T, Errno>,
) -> io::Result<T> {
    match make() {
        Err(Errno::EXIST) => {}
        made => return Ok(made?),
    }
    let existing = fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
    if identity(&existing) == identity(source) {
        return Err(io::Error::other("it is the source itself"));
    }
    if ![FileType::RegularFile, FileType::Symlink, kind(source)].contains(&kind(&existing)) {
        return Err(io::Error::other("a directory or a special file has that name"));
    }
    fs::unlinkat(directory, name, AtFlags::empty())?;
    Ok(make()?)
}

/// Fills each of the empty `copies`, reading `from` once and leaving holes where it has them.
pub fn fill(from: &File, stat: &Stat, copies: &[File], meter: &Meter) -> io::Result<()> {
    let size = stat.st_size.unsigned_abs();
    let (cloned, to): (Vec<_>, Vec<_>) =
        copies.iter().partition(|to| size > STRIDE && fs::ioctl_ficlone(to, from).is_ok());
    meter.bytes.fetch_add(size * cloned.len() as u64, Relaxed);
    if to.is_empty() {
        return Ok(());
    }
    if stat.st_blocks.saturating_mul(512) >= stat.st_size {
        return copy_extent(from, &to, 0..size, meter);
    }
    let mut end = 0;
    while end < size {
        let start = match fs::seek(from, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        end = fs::seek(from, SeekFrom::Hole(start))?;
        copy_extent(from, &to, start..end, meter)?;
    }
    to.iter().try_for_each(|to| to.set_len(size))
}

/// A long one is shared among the threads, so that one reads while another writes.
fn copy_extent(from: &File, to: &[&File], extent: Range<u64>, meter: &Meter) -> io::Result<()> {
    let length = extent.end - extent.start;
    if length <= SHARE {
        return copy_range(from, to, extent, meter);
    }
    // Only a hint, which saves each write finding its own blocks. The writes report a full disk.
    to.iter().for_each(|to| _ = fs::fallocate(to, FallocateFlags::KEEP_SIZE, extent.start, length));
    let share = |start: u64| copy_range(from, to, start..extent.end.min(start + SHARE), meter);
    extent.clone().step_by(SHARE as usize).par_bridge().try_for_each(share)
}

/// Between two file systems `io::copy` uses `sendfile`, whose small writes take a third longer.
fn copy_range(from: &File, to: &[&File], part: Range<u64>, meter: &Meter) -> io::Result<()> {
    let length_at = |offset: u64| part.end.saturating_sub(offset).min(STRIDE) as usize;
    let (mut buffer, mut offset) = (vec![0; length_at(part.start)], part.start);
    while offset < part.end {
        let read = from.read_at(&mut buffer[..length_at(offset)], offset)?;
        if read == 0 {
            break;
        }
        to.iter().try_for_each(|to| to.write_all_at(&buffer[..read], offset))?;
        meter.bytes.fetch_add((read * to.len()) as u64, Relaxed);
        offset += read as u64;
    }
    Ok(())
}

/// Gives `copy` the mode and the times of its source.
pub fn stamp(copy: impl AsFd, source: &Stat) -> Result<(), Errno> {
    let mut mode = Mode::from_raw_mode(source.st_mode);
    if kind(source) == FileType::RegularFile && mode.intersects(Mode::SUID | Mode::SGID) {
        // Someone else's set-id program must not become one that runs as our user.
        let made = fs::fstat(&copy)?;
        if (made.st_uid, made.st_gid) != (source.st_uid, source.st_gid) {
            mode -= Mode::SUID | Mode::SGID;
        }
    }
    fs::fchmod(&copy, mode)?;
    fs::futimens(&copy, &times(source))
}

/// A program that could not run as its owner where it was must not gain that by a copy. In a shared volume,
/// someone else may have written it.
pub fn without_dormant_set_id(source: impl AsFd, stat: &Stat) -> Result<Stat, Errno> {
    let (mut stat, set_id) = (*stat, (Mode::SUID | Mode::SGID).as_raw_mode());
    if stat.st_mode & set_id != 0 && fs::fstatvfs(source)?.f_flag.contains(fs::StatVfsMountFlags::NOSUID) {
        stat.st_mode &= !set_id;
    }
    Ok(stat)
}

pub fn times(stat: &Stat) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: stat.st_atime, tv_nsec: stat.st_atime_nsec as _ },
        last_modification: Timespec { tv_sec: stat.st_mtime, tv_nsec: stat.st_mtime_nsec as _ },
    }
}
