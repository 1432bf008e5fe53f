//! The directories around a slice. They belong to whoever makes slices, never to a job's owner.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

use rustix::fs::{XattrFlags, setxattr};
use rustix::io::Errno;
use rustix::process::geteuid;

use crate::sys::context::{Context, done_if};
use crate::sys::daemon::run_tool;

/// Makes a directory, or checks that the one which is there is ours, and gives it this mode.
pub fn make_own_directory(path: &Path, mode: u32) -> io::Result<()> {
    make_directory(path)?;
    let found = fs::metadata(path).cannot("examine", path)?;
    if found.uid() != geteuid().as_raw() {
        let cause =
            format!("it belongs to uid {}; run as that user, or configure another directory", found.uid());
        return Err(io::Error::other(cause)).cannot("use", path);
    }
    if found.mode() & 0o777 != mode {
        fs::set_permissions(path, Permissions::from_mode(mode)).cannot("set the mode of", path)?;
    }
    Ok(())
}

pub fn make_directory(path: &Path) -> io::Result<()> {
    done_if(ErrorKind::AlreadyExists, DirBuilder::new().mode(0o700).create(path)).cannot("make", path)
}

/// Makes a directory that `uid` can enter and cannot change, and that is closed to everyone else.
pub fn make_directory_for(path: &Path, uid: u32) -> io::Result<()> {
    make_directory(path)?;
    if uid == geteuid().as_raw() {
        return Ok(());
    }
    // An access list as the kernel stores it: a version, then a tag, rights and an id for each of the
    // owner, one named user, the group, the mask and the others.
    let entries: [(u16, u16, u32); 5] = [(1, 7, 0), (2, 5, uid), (4, 0, 0), (0x10, 5, 0), (0x20, 0, 0)];
    let mut list = 2u32.to_le_bytes().to_vec();
    for (tag, rights, id) in entries {
        list.extend([tag.to_le_bytes(), rights.to_le_bytes()].concat());
        list.extend(id.to_le_bytes());
    }
    match setxattr(path, "system.posix_acl_access", &list, XattrFlags::empty()) {
        // What is inside starts with mode 700, which then has to do.
        Err(Errno::OPNOTSUPP) => fs::set_permissions(path, Permissions::from_mode(0o755)),
        result => result.map_err(Into::into),
    }
    .cannot("give the job's owner access to", path)
}

/// Whether a name can stand as one part of a path.
pub fn is_plain(name: &str) -> bool {
    (1..=200).contains(&name.len()) && !name.starts_with('.') && !name.contains(['/', '\0'])
}

/// Removes a file, a link or an empty directory, if it is there.
pub fn remove_entry(path: &Path) -> io::Result<()> {
    let removed = match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::IsADirectory => fs::remove_dir(path),
        removed => removed,
    };
    done_if(ErrorKind::NotFound, removed).cannot("remove", path)
}

/// `rm` and `chmod` cope with any depth, and follow no link.
pub(super) fn remove_own_tree(path: &Path) -> io::Result<()> {
    let remove = || run_tool(Command::new("rm").args(["-rf", "--one-file-system"]).arg(path));
    remove().or_else(|_| {
        // Whatever this cannot open up, the second removal reports.
        run_tool(Command::new("chmod").args(["-R", "u+rwX"]).arg(path)).ok();
        remove()
    })
}
