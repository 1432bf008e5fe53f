//! One file's contents and attributes.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, AtFlags, FileType, Mode, SeekFrom, Stat, Timespec, Timestamps};
use rustix::io::Errno;

use super::Meter;

/// How much is copied between two counts of progress.
const STRIDE: u64 = 16 << 20;

pub fn kind(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

pub fn identity(stat: &Stat) -> (u64, u64) {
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

/// Fills the empty file `to`, leaving holes where `from` has them.
pub fn fill(from: &File, stat: &Stat, to: &File, meter: &Meter) -> io::Result<()> {
    let size = stat.st_size.unsigned_abs();
    if stat.st_blocks.saturating_mul(512) >= stat.st_size {
        return pour(from, to, size, meter);
    }
    let mut end = 0;
    while end < size {
        let start = match fs::seek(from, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        end = fs::seek(from, SeekFrom::Hole(start))?;
        fs::seek(from, SeekFrom::Start(start))?;
        fs::seek(to, SeekFrom::Start(start))?;
        pour(from, to, end.saturating_sub(start), meter)?;
    }
    to.set_len(size)
}

fn pour(from: &File, mut to: &File, mut left: u64, meter: &Meter) -> io::Result<()> {
    while left > 0 {
        let copied = io::copy(&mut from.take(left.min(STRIDE)), &mut to)?;
        if copied == 0 {
            break;
        }
        meter.bytes.fetch_add(copied, Relaxed);
        left -= copied;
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

pub fn times(stat: &Stat) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: stat.st_atime, tv_nsec: stat.st_atime_nsec as _ },
        last_modification: Timespec { tv_sec: stat.st_mtime, tv_nsec: stat.st_mtime_nsec as _ },
    }
}
