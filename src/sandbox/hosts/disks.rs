//! The nodes' disks. Each is a directory below `state_dir`, which `run.sh` shows to its own node alone.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::ensure;

use crate::config::{Config, PoolKind};
use crate::sandbox::site::Site;
use crate::sys::loop_device::detach_images;

/// What a host writes below these does not reach the machine.
const OWN: [&str; 4] = ["/mnt", "/tmp", "/usr", "/var"];

fn directory(config: &Config) -> PathBuf {
    config.state_dir.join("disks")
}

/// Writes each node's `disk` file, which says where its disk is mounted.
pub(super) fn prepare(site: &Site, home: &Path) -> anyhow::Result<()> {
    for (name, pool) in &site.config.pools {
        let PoolKind::Disk(path) = &pool.kind else { continue };
        ensure!(
            OWN.iter()
                .map(Path::new)
                .chain([home])
                .any(|top| path.starts_with(top) && path != top && top.exists()),
            "the sandbox cannot make {} for pool {name} without changing this machine; choose a path below /mnt or /var",
            path.display()
        );
        for node in site.nodes.iter().filter(|node| pool.has(node)) {
            fs::create_dir_all(directory(&site.config).join(&**node))?;
            site.write(&format!("{node}/disk"), path.as_os_str().as_encoded_bytes())?;
        }
    }
    Ok(())
}

/// A host's mounts end with it, but its loop devices are the machine's.
pub fn detach(config: &Config) -> io::Result<()> {
    let disks = fs::read_dir(directory(config)).into_iter().flatten();
    let images = disks.flatten().map(|disk| disk.path().join("images"));
    images.filter(|images| images.exists()).try_for_each(|images| detach_images(&images))
}
