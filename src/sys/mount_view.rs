//! Mounts that are read-only, or that show one user's files as another's. They need Linux 5.12.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};

use crate::model::Owner;

/// A mount of `source` that is nowhere yet. In it, the files of `owner` are those of `user`, and the reverse.
pub fn detached(source: &Path, read_only: bool, owner: Owner, user: Owner) -> io::Result<OwnedFd> {
    let tree = open_tree(CWD, source, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    let namespace = (owner.uid != user.uid).then(|| swapping_namespace(owner, user)).transpose()?;
    let attributes = libc::mount_attr {
        attr_set: if read_only { libc::MOUNT_ATTR_RDONLY } else { 0 }
            | namespace.as_ref().map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        propagation: 0,
        userns_fd: namespace.as_ref().map_or(0, |namespace| namespace.as_raw_fd() as u64),
    };
    let (fd, size) = (tree.as_raw_fd(), size_of_val(&attributes));
    // SAFETY: the call only reads the empty path and `attributes`, whose size it is given, and both descriptors are open.
    match unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), libc::AT_EMPTY_PATH, &attributes, size)
    } {
        0 => Ok(tree),
        _ => Err(io::Error::last_os_error()),
    }
}

pub fn attach(tree: OwnedFd, target: &Path) -> io::Result<()> {
    Ok(move_mount(tree, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// The kernel takes a mount's mapping from a user namespace, and only a process can make one.
fn swapping_namespace(one: Owner, other: Owner) -> io::Result<File> {
    let mut command = Command::new("cat");
    // SAFETY: the closure makes one system call, which changes nothing that Rust relies on.
    unsafe {
        command.pre_exec(|| {
            nix::errno::Errno::result(libc::unshare(libc::CLONE_NEWUSER)).map(drop).map_err(Into::into)
        })
    };
    let mut holder = command.stdin(Stdio::piped()).spawn()?;
    let process = Path::new("/proc").join(holder.id().to_string());
    let namespace = fs::write(process.join("uid_map"), swapping_map(one.uid, other.uid))
        .and_then(|()| fs::write(process.join("gid_map"), swapping_map(one.gid, other.gid)))
        .and_then(|()| File::open(process.join("ns/user")));
    holder.kill().and_then(|()| holder.wait()).and(namespace)
}

/// Every other id stays as it is, since a file whose group has no mapping cannot be written. Root's is left
/// out: it owns nothing there, and to map it takes one more capability.
fn swapping_map(one: u32, other: u32) -> String {
    let (low, high) = (u64::from(one.min(other)), u64::from(one.max(other)));
    let same = |from: u64, to: u64| (from, from, to.saturating_sub(from));
    let ranges = [
        same(1, low),
        (low, high, 1),
        same(low + 1, high),
        (high, low, u64::from(low != high)),
        same(high + 1, u32::MAX.into()),
    ];
    ranges
        .iter()
        .filter(|(.., count)| *count > 0)
        .map(|(from, to, count)| format!("{from} {to} {count}\n"))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_swaps_two_ids_and_has_no_empty_range() {
        assert_eq!(swapping_map(9, 5), "1 1 4\n5 9 1\n6 6 3\n9 5 1\n10 10 4294967285\n");
        assert_eq!(swapping_map(0, 1), "0 1 1\n1 0 1\n2 2 4294967293\n");
        assert_eq!(swapping_map(7, 7), "1 1 6\n7 7 1\n8 8 4294967287\n");
    }
}
