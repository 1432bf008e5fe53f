//! A disk pool's directory on this node: `images/VOLUME/SLICE.img`, with a `volume.json` that says whose it is.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::protocol::{Disk, Held};
use crate::model::Bytes;
use crate::slice::{OVERHEAD, Volume, make_own_directory};
use crate::sys::context::Context;

const LABEL: &str = "volume.json";

/// Each completes "waiting for ...".
#[derive(Debug, thiserror::Error)]
pub enum DiskError {
    /// It is never made here, since it would hide a disk that has not been mounted.
    #[error("the directory {}; mount the disk, and make that directory on it", .0.display())]
    Missing(PathBuf),
    #[error("{} to belong to root, with nobody else able to write in it", .0.display())]
    NotPrivate(PathBuf),
    #[error("mkfs.xfs; install xfsprogs")]
    NoMkfs,
    #[error("its disk: {0}")]
    Unusable(#[from] io::Error),
}

/// The directory that holds the pool's volumes.
pub fn images(pool: &Path) -> Result<PathBuf, DiskError> {
    let found = match fs::metadata(pool) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(DiskError::Missing(pool.into())),
        found => found.cannot("examine", pool)?,
    };
    if found.uid() != 0 || found.mode() & 0o022 != 0 {
        return Err(DiskError::NotPrivate(pool.into()));
    }
    let images = pool.join("images");
    make_own_directory(&images, 0o700)?;
    Ok(images)
}

pub fn label(images: &Path, volume: &Volume) -> io::Result<()> {
    let path = images.join(&volume.id).join(LABEL);
    fs::write(&path, serde_json::to_vec(volume)?).cannot("write", &path)
}

pub fn describe(pool: &Path, most: Option<Bytes>) -> Result<Disk, DiskError> {
    const MIB: u64 = 1 << 20;
    let images = images(pool)?;
    which::which("mkfs.xfs").map_err(|_| DiskError::NoMkfs)?;
    let mut volumes = BTreeMap::new();
    for entry in fs::read_dir(&images).cannot("list", &images)? {
        let entry = entry?;
        match held(&entry.path()) {
            // It was removed just now.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            held => {
                volumes.extend(held?.map(|held| (entry.file_name().to_string_lossy().into_owned(), held)))
            }
        }
    }
    let disk = rustix::fs::statvfs(&images).cannot("examine", &images)?;
    let all = Bytes(disk.f_frsize) * disk.f_bavail + volumes.values().map(|held| held.bytes).sum();
    // The ledger counts what jobs ask for, and each image is a little larger.
    let usable = all - Bytes(all.0 / 100).max(OVERHEAD);
    Ok(Disk { capacity: Bytes(usable.0 / MIB * MIB).min(most.unwrap_or(usable)), volumes })
}

/// `None` if the directory has no finished image.
fn held(directory: &Path) -> io::Result<Option<Held>> {
    let mut images = Vec::new();
    for entry in fs::read_dir(directory).cannot("list", directory)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "img") {
            images.push(Bytes(512) * fs::metadata(&path).cannot("examine", &path)?.blocks());
        }
    }
    let volume = fs::read(directory.join(LABEL)).ok().and_then(|label| serde_json::from_slice(&label).ok());
    Ok((!images.is_empty()).then(|| Held { bytes: images.into_iter().sum(), volume }))
}
