//! Having root's rights, and giving them up.

use std::ffi::CString;
use std::io;

use nix::unistd::{Gid, Uid, User, geteuid, initgroups, setgroups, setresgid, setresuid};

use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use crate::model::Owner;

/// Whether this process is root's, or has been given the right to mount.
pub fn is_privileged() -> bool {
    geteuid().is_root()
        || capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::SYS_ADMIN))
}

/// Makes this process `owner`'s, with their groups and no way back. It must have only one thread.
pub fn assume(owner: Owner) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(owner.uid), Gid::from_raw(owner.gid));
    if is_privileged() {
        match User::from_uid(uid)? {
            Some(user) => initgroups(&CString::new(user.name)?, gid)?,
            None => setgroups(&[gid])?,
        }
        setresgid(gid, gid, gid)?;
        setresuid(uid, uid, uid)?;
    }
    // A change between two ordinary users leaves the capabilities as they were.
    if !uid.is_root() {
        let none = CapabilitySet::empty();
        set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    }
    // To `setresuid`, the largest uid means "leave it as it is".
    if geteuid() != uid {
        return Err(io::Error::other(format!("uid {} cannot act as uid {uid}", geteuid())));
    }
    Ok(())
}
