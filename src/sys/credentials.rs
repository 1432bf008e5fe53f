//! Giving up root.

use std::ffi::CString;
use std::io;

use nix::unistd::{Gid, Uid, User, geteuid, initgroups, setgroups, setresgid, setresuid};

use crate::model::Owner;

/// Makes this process `owner`'s, with their groups and no way back.
pub fn assume(owner: Owner) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(owner.uid), Gid::from_raw(owner.gid));
    if geteuid().is_root() {
        match User::from_uid(uid)? {
            Some(user) => initgroups(&CString::new(user.name)?, gid)?,
            None => setgroups(&[gid])?,
        }
        setresgid(gid, gid, gid)?;
        setresuid(uid, uid, uid)?;
    }
    // To `setresuid`, the largest uid means "leave it as it is".
    if geteuid() != uid {
        return Err(io::Error::other(format!("uid {} cannot act as uid {uid}", geteuid())));
    }
    Ok(())
}
