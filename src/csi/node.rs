//! Mounting a volume on this node, and undoing that. The caller holds the volume's lock.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::mount::{MountFlags, mount_remount};

use super::controller;
use super::driver::Driver;
use super::error::{Error, done_if_gone};
use super::holding::{Holding, Place};
use super::lock::Lock;
use super::messages::{self as csi, Capabilities, Empty, Map, VolumeCapability};
use super::volume::Handle;
use crate::model::Owner;
use crate::sys::context::{Context, done_if};
use crate::sys::mount::{is_mounted, unmount};

pub struct Node<'a> {
    pub driver: &'a Driver,
    pub directory: &'a Path,
    pub timeout: Duration,
}

impl Node<'_> {
    pub fn mount(&self, volume: &Handle, target: &Path, owner: Owner) -> Result<(), Error> {
        let place = Place::of(self.directory, &volume.name);
        let mut holding = match place.load()? {
            Some(holding) => holding,
            None => self.first_use(volume)?,
        };
        if holding.volume.id != volume.id {
            return Err(Error::Node(format!("an earlier volume called {} is still mounted", volume.name)));
        }
        // The record cannot tell: the node may have rebooted, or the driver's FUSE process died.
        let is_in_use = holding.targets.iter().any(|target| is_mounted(target));
        if holding.targets.insert(target.into()) {
            place.save(&holding)?;
        }
        if !is_in_use {
            self.attach(&place, &mut holding)?;
            self.stage(&place, &holding)?;
        }
        self.publish(&place, &holding, target)?;
        if !is_mounted(target) {
            return Err(Error::Unsuitable(format!(
                "the CSI driver says that it mounted {}, but nothing is there; if it runs in a container, \
                 share that path and {} with it as rshared mounts",
                target.display(),
                self.directory.display()
            )));
        }
        restrict(target).cannot("set nosuid and nodev on", target)?;
        Ok(hand_over(target, owner).cannot("give its owner", target)?)
    }

    /// `lazily`, it succeeds even while files there are open.
    pub fn unmount(&self, mut holding: Holding, target: &Path, lazily: bool) -> Result<(), Error> {
        let place = Place::of(self.directory, &holding.volume.name);
        holding.targets.remove(target);
        if lazily {
            unmount(target, true)?;
        }
        self.undo("Node/NodeUnpublishVolume", &holding, target)?;
        done_if(ErrorKind::NotFound, fs::remove_dir(target)).cannot("remove", target)?;
        if !holding.targets.is_empty() {
            return Ok(place.save(&holding)?);
        }
        if holding.staged {
            self.undo("Node/NodeUnstageVolume", &holding, &place.staging())?;
        }
        if let Some(node_id) = &holding.attached_to {
            let _turn = self.turn_to_attach()?;
            controller::detach(self.driver, &holding.volume, node_id)?;
        }
        Ok(place.remove()?)
    }

    fn first_use(&self, volume: &Handle) -> Result<Holding, Error> {
        let node: Capabilities = self.driver.ask("Node/NodeGetCapabilities")?;
        Ok(Holding {
            volume: volume.clone(),
            attached_to: controller::node_to_attach_to(self.driver)?,
            publish_context: Map::new(),
            staged: node.has(csi::STAGE_UNSTAGE_VOLUME),
            targets: Default::default(),
        })
    }

    /// Volumes that are attached to one node at once can race for a device's name.
    fn turn_to_attach(&self) -> Result<Lock, Error> {
        Lock::take(self.directory.join("attach.turn"), self.timeout)
    }

    fn attach(&self, place: &Place, holding: &mut Holding) -> Result<(), Error> {
        let Some(node_id) = &holding.attached_to else { return Ok(()) };
        let _turn = self.turn_to_attach()?;
        let context = controller::attach(self.driver, &holding.volume, node_id)?;
        if context != holding.publish_context {
            holding.publish_context = context;
            place.save(holding)?;
        }
        Ok(())
    }

    fn stage(&self, place: &Place, holding: &Holding) -> Result<(), Error> {
        if !holding.staged {
            return Ok(());
        }
        let (secrets, staging) = (&self.driver.secrets, place.staging());
        // It is not examined, since it may be a dead FUSE mount, which the driver is about to replace.
        done_if(ErrorKind::AlreadyExists, fs::create_dir(&staging)).cannot("make", &staging)?;
        let request = csi::NodeStageVolume {
            volume_id: holding.volume.id.clone(),
            publish_context: secrets.restore(&holding.publish_context),
            staging_target_path: staging.display().to_string(),
            volume_capability: Some(VolumeCapability::shared()),
            secrets: secrets.for_driver(),
            volume_context: secrets.restore(&holding.volume.context),
        };
        self.driver.call("Node/NodeStageVolume", request).map(|Empty {}| ())
    }

    fn publish(&self, place: &Place, holding: &Holding, target: &Path) -> Result<(), Error> {
        let secrets = &self.driver.secrets;
        let request = csi::NodePublishVolume {
            volume_id: holding.volume.id.clone(),
            publish_context: secrets.restore(&holding.publish_context),
            staging_target_path: if holding.staged {
                place.staging().display().to_string()
            } else {
                String::new()
            },
            target_path: target.display().to_string(),
            volume_capability: Some(VolumeCapability::shared()),
            secrets: secrets.for_driver(),
            volume_context: secrets.restore(&holding.volume.context),
        };
        self.driver.call("Node/NodePublishVolume", request).map(|Empty {}| ())
    }

    fn undo(&self, method: &str, holding: &Holding, path: &Path) -> Result<(), Error> {
        let request = csi::Undo { volume_id: holding.volume.id.clone(), path: path.display().to_string() };
        done_if_gone::<Empty>(self.driver.call(method, request))?;
        // A driver that was killed between mounting and noting it down reports success, and leaves the mount.
        Ok(unmount(path, false)?)
    }
}

/// Drivers are free to ignore mount flags, so these are set afterwards.
fn restrict(target: &Path) -> io::Result<()> {
    let present = statvfs(target)?.f_flag;
    let mut flags = MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV;
    flags.set(MountFlags::RDONLY, present.contains(StatVfsMountFlags::RDONLY));
    flags.set(MountFlags::NOEXEC, present.contains(StatVfsMountFlags::NOEXEC));
    Ok(mount_remount(target, flags, "")?)
}

/// Closes a new volume to all but its owner. One that is theirs already keeps the mode that they gave it.
fn hand_over(target: &Path, owner: Owner) -> io::Result<()> {
    let root = File::open(target)?;
    // A new volume is root's as it is, so that says nothing about root's own.
    if root.metadata()?.uid() == owner.uid && owner.uid != 0 {
        return Ok(());
    }
    // The change of owner comes last, since it marks the work as done.
    root.set_permissions(Permissions::from_mode(0o700))?;
    fchown(&root, Some(owner.uid), Some(owner.gid))
}
