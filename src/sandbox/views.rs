//! Giving a local volume the same path on each of the nodes that share this machine. That takes root, and a mount
//! namespace for each node, in which the node's own views cover those of the job's first node.

use std::os::unix::fs::symlink;
use std::process::Command;
use std::{fs, io};

use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};

use super::site::Site;
use crate::backend::local::{FIRST_NODE, by_node_directory};
use crate::config::BackendKind;
use crate::slice::remove_entry;
use crate::sys::context::{Context, done_if};
use crate::sys::mount::unmount;

/// A Flux broker is known by its rank. The first one runs the back end, whose mounts every node
/// must see, so it stays in the machine's namespace. That is right for it, since it is first in any job.
const ON_NODE: &str = r#"#!/bin/sh
node=${SANDBOX_NODE:-compute$PMI_RANK} views=${0%/*}/nodes
[ -d "$views/$node" ] && [ "${PMI_RANK:-}" != 0 ] || exec "$@"
unset SANDBOX_NODE
exec unshare --mount --propagation slave sh -c 'mount --bind "$0/$1" "$0/first" && shift && exec "$@"' "$views" "$node" "$@"
"#;

/// The wrapper of each node's daemon.
pub(super) const WRAPPER: &str = "on-node";

pub(super) fn set_up(site: &Site, hosts: bool) -> io::Result<()> {
    site.write(WRAPPER, ON_NODE)?;
    let (link, own) = (by_node_directory(&site.config.state_dir), site.path("nodes"));
    if site.config.backend != BackendKind::Local {
        return Ok(());
    }
    // Separate hosts already share the mounts below `state_dir`.
    if !hosts {
        fs::create_dir(&own)?;
        if mount("warren", &own, "tmpfs", MountFlags::NOSUID, c"mode=755").is_err() {
            // Each job is then told that its paths differ.
            return Ok(());
        }
        mount_change(&own, MountPropagationFlags::SHARED).cannot("share the mounts below", &own)?;
        link.parent().map_or(Ok(()), fs::create_dir_all)?;
        symlink(&own, &link).cannot("make", &link)?;
    }
    site.nodes
        .iter()
        .map(|node| &**node)
        .chain([FIRST_NODE])
        .try_for_each(|node| fs::create_dir_all(link.join(node)))
}

/// Call it once no workflow is left.
pub(super) fn remove(site: &Site) -> io::Result<()> {
    let link = by_node_directory(&site.config.state_dir);
    match fs::read_link(&link) {
        Ok(own) if rustix::process::geteuid().is_root() => unmount(&own, true)?,
        Ok(_) => {}
        Err(_) => done_if(
            io::ErrorKind::NotFound,
            fs::read_dir(&link).and_then(|mut nodes| nodes.try_for_each(|node| remove_entry(&node?.path()))),
        )?,
    }
    remove_entry(&link)
}

/// Give it the program that is to run as `node`.
pub(super) fn on_node(site: &Site, node: &str) -> Command {
    let mut command = site.command(site.path(WRAPPER));
    command.env("SANDBOX_NODE", node);
    command
}
