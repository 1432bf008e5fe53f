//! What a directory holds, for `warren volume ls` and `du`.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, Stat};
use rustix::io::Errno;

use super::end::End;
use super::file::kind;
use super::task::Meter;
use super::tree::{DEEPEST, READ, READ_DIRECTORY};
use crate::lifecycle::{Entry, Listing};
use crate::model::{Bytes, Moment};
use crate::sys::context::Context;

/// A file is listed by itself. With `is_deep`, an entry's size is the space that it and all below it take.
pub fn list(slice: &str, end: &End, is_deep: bool, meter: &Meter) -> io::Result<Listing> {
    let place = end.locate()?;
    let opened = match place.open(READ) {
        // The slices of a volume need not hold the same files.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Listing::default()),
        opened => opened?,
    };
    let entry = |name: &OsStr, stat: &Stat, (bytes, files)| Entry {
        slice: slice.into(),
        name: name.to_string_lossy().into_owned(),
        is_directory: kind(stat) == FileType::Directory,
        bytes: Bytes(if is_deep { space(stat) + bytes } else { stat.st_size as u64 }),
        files: files + u64::from(kind(stat) != FileType::Directory),
        modified: Moment(stat.st_mtime.max(0) as u64 * 1000),
    };
    let mut listing = Listing { is_found: true, ..Listing::default() };
    let stat = fs::fstat(&opened).cannot("examine", &place.shown())?;
    if kind(&stat) != FileType::Directory {
        listing.entries.push(entry(end.name().unwrap_or_default(), &stat, (0, 0)));
        return Ok(listing);
    }
    let listed = for_each(&opened, meter, |name, stat| {
        let below = if is_deep { total_below(&opened, name, stat, 1, meter)? } else { (0, 0) };
        listing.push(entry(name, stat, below));
        Ok(())
    });
    listed.cannot("read all of", &place.shown()).map(|()| listing)
}

fn space(stat: &Stat) -> u64 {
    stat.st_blocks as u64 * 512
}

/// Bytes and files.
fn total_below(
    parent: &OwnedFd,
    name: &OsStr,
    stat: &Stat,
    depth: usize,
    meter: &Meter,
) -> Result<(u64, u64), Errno> {
    let (mut bytes, mut files) = (0, 0);
    if depth > DEEPEST {
        return Err(Errno::NAMETOOLONG);
    }
    if kind(stat) == FileType::Directory {
        let directory = fs::openat(parent, name, READ_DIRECTORY, Mode::empty())?;
        for_each(&directory, meter, |name, stat| {
            let below = total_below(&directory, name, stat, depth + 1, meter)?;
            bytes += space(stat) + below.0;
            files += u64::from(kind(stat) != FileType::Directory) + below.1;
            Ok(())
        })?;
    }
    Ok((bytes, files))
}

fn for_each(
    directory: &OwnedFd,
    meter: &Meter,
    mut visit: impl FnMut(&OsStr, &Stat) -> Result<(), Errno>,
) -> Result<(), Errno> {
    for entry in Dir::read_from(directory)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name != "." && name != ".." {
            meter.files.fetch_add(1, Relaxed);
            visit(name, &fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?)?;
        }
    }
    Ok(())
}
