//! Loop devices. The kernel is the only record of which device serves which file.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use backon::{BlockingRetryable, ConstantBuilder, ExponentialBuilder};
use loopdev::{LoopControl, LoopDevice};

use super::context::Context;

const DEVICES: &str = "/sys/block";
const SECTOR: u64 = 512;
const GET_STATUS: libc::Ioctl = 0x4C05;
const MOST_DISCARDED: &str = "queue/discard_max_bytes";

/// An open device, which keeps its file for as long as it is open.
pub struct Loop {
    device: LoopDevice,
    path: PathBuf,
}

impl Loop {
    /// The device that serves `image`, attached now if there is none. An image never gets a second device,
    /// since two file systems on one image would corrupt it.
    pub fn serving(image: &Path, direct_io: bool) -> io::Result<Self> {
        let device = match Self::of(image)?.pop() {
            Some(device) => device,
            None => {
                // The device takes the flag from the file.
                let flags = if direct_io { libc::O_DIRECT } else { 0 };
                let file = File::options().read(true).write(true).custom_flags(flags).open(image);
                Self::attach(&file.cannot("open", image)?).cannot("get a loop device for", image)?
            }
        };
        device.refresh(image)?;
        Ok(device)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Holds the device open with a second one on top. Whoever may open a loop device may also detach
    /// it, and their device node would then lead to the next file that is given its number.
    pub fn pin(&self) -> io::Result<()> {
        if Self::of(&self.path)?.is_empty() {
            File::open(&self.path).and_then(|device| Self::attach(&device)).cannot("pin", &self.path)?;
        }
        Ok(())
    }

    /// Lasts until [`detach`].
    pub fn refuse_discards(&self) -> io::Result<()> {
        fs::write(attribute(&self.path, MOST_DISCARDED), "0").cannot("switch discards off on", &self.path)
    }

    /// The kernel keeps the limit for the device's next file.
    fn allow_discards(&self) -> Option<()> {
        let number = |name| fs::read_to_string(attribute(&self.path, name)).ok()?.trim().parse::<u64>().ok();
        number(MOST_DISCARDED).filter(|most| *most == 0)?;
        let most = number("queue/discard_max_hw_bytes")?;
        let most = most - most.checked_rem(number("queue/discard_granularity")?)?;
        fs::write(attribute(&self.path, MOST_DISCARDED), most.to_string()).ok()
    }

    fn attach(file: &File) -> io::Result<Self> {
        let control = LoopControl::open()?;
        let take_free = || {
            let device = control.next_free()?;
            device.attach_fd(file.as_raw_fd())?;
            Ok(Self { path: device.path().ok_or(ErrorKind::NotFound)?, device })
        };
        // Another process may take the free device first.
        let again = ConstantBuilder::new().with_delay(Duration::from_millis(1)).with_max_times(5000);
        take_free.retry(again).when(|error: &io::Error| error.kind() == ErrorKind::ResourceBusy).call()
    }

    /// A device keeps the size that its file had when it was attached, until it is told to look again.
    fn refresh(&self, image: &Path) -> io::Result<()> {
        let wanted = fs::metadata(image).cannot("examine", image)?.len() / SECTOR;
        let check = || {
            let shown = fs::read_to_string(attribute(&self.path, "size"))?;
            if shown.trim().parse() == Ok(wanted) {
                return Ok(());
            }
            self.device.set_capacity()?;
            Err(io::Error::other(format!("it has {} sectors, and its image has {wanted}", shown.trim())))
        };
        check.retry(briefly()).call().cannot("refresh the size of", &self.path)
    }

    /// The devices that serve `file`. The start of the path that the kernel shows depends on the mount through
    /// which the file was opened, so it only narrows the search.
    fn of(file: &Path) -> io::Result<Vec<Self>> {
        let found = match fs::metadata(file) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            found => found.cannot("examine", file)?,
        };
        let is_device = found.file_type().is_block_device();
        let end: PathBuf =
            file.iter().skip(file.iter().count().saturating_sub(if is_device { 1 } else { 2 })).collect();
        let mut devices = Self::those(|shown| shown.ends_with(&end))?;
        devices.retain(|Self { device, .. }| {
            // The kernel's `loop_info64`, which begins with the file's device, inode and own device number.
            let mut status = [0u64; 29];
            // SAFETY: the descriptor is open, and the kernel writes 232 bytes.
            let is_attached =
                unsafe { libc::ioctl(device.as_raw_fd(), GET_STATUS, status.as_mut_ptr()) } == 0;
            is_attached
                && if is_device {
                    status[2] == found.rdev()
                } else {
                    status[..2] == [found.dev(), found.ino()]
                }
        });
        Ok(devices)
    }

    fn those(wanted: impl Fn(&Path) -> bool) -> io::Result<Vec<Self>> {
        let serves = |path: &Path| backing_file(path).is_some_and(|file| wanted(&file));
        let mut found = Vec::new();
        for entry in fs::read_dir(DEVICES).cannot("list", DEVICES.as_ref())? {
            let path = Path::new("/dev").join(entry?.file_name());
            if serves(&path) {
                let device = LoopDevice::open(&path);
                // It may have been detached, or changed hands, before it was open.
                if serves(&path) {
                    found.push(Self { device: device.cannot("open", &path)?, path });
                }
            }
        }
        Ok(found)
    }
}

/// Detaches the devices that serve `file`, and waits a moment for them to go. One that outlasts the wait is
/// held by a lazy unmount, and the kernel detaches it when that ends.
pub fn detach(file: &Path) -> io::Result<()> {
    let mut leaving = Vec::new();
    for found in Loop::of(file)? {
        // Detaching drops any writes that are still in the device's cache.
        File::open(&found.path).and_then(|device| device.sync_all()).cannot("flush", &found.path)?;
        detach(&found.path)?;
        found.allow_discards();
        leaving.push((backing_file(&found.path), found.path.clone()));
        found.device.detach().cannot("detach", &found.path)?;
    }
    let gone =
        || if leaving.iter().any(|(was, device)| backing_file(device) == *was) { Err(()) } else { Ok(()) };
    gone.retry(briefly()).call().ok();
    Ok(())
}

/// Detaches the devices of the files in each directory of `images`.
pub fn detach_images(images: &Path) -> io::Result<()> {
    for volume in fs::read_dir(images).cannot("list", images)? {
        fs::read_dir(volume?.path())?.try_for_each(|image| detach(&image?.path()))?;
    }
    Ok(())
}

/// About a second in all.
fn briefly() -> ExponentialBuilder {
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(1)).with_max_times(10)
}

fn attribute(device: &Path, name: &str) -> PathBuf {
    Path::new(DEVICES).join(device.file_name().unwrap_or_default()).join(name)
}

fn backing_file(device: &Path) -> Option<PathBuf> {
    let line = fs::read(attribute(device, "loop/backing_file")).ok()?;
    Some(OsStr::from_bytes(line.strip_suffix(b"\n")?).into())
}
