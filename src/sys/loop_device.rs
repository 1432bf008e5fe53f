//! Loop devices. The kernel is the only record of which device serves which file.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use backon::{BlockingRetryable, ConstantBuilder, ExponentialBuilder};
use loopdev::{LoopControl, LoopDevice};

use super::context::Context;

const DEVICES: &str = "/sys/block";
const SECTOR: u64 = 512;

/// An open device, which keeps its file for as long as it is open.
pub struct Loop {
    device: LoopDevice,
    path: PathBuf,
}

impl Loop {
    /// The device that serves `image`, a canonical path, attached now if there is none. An image never
    /// gets a second device, since two file systems on one image would corrupt it.
    pub fn serving(image: &Path) -> io::Result<Self> {
        let device = match Self::those(|file| file == image)?.pop() {
            Some(device) => device,
            None => Self::attach(&File::options().read(true).write(true).open(image).cannot("open", image)?)
                .cannot("get a loop device for", image)?,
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
        if Self::those(|file| file == self.path)?.is_empty() {
            File::open(&self.path).and_then(|device| Self::attach(&device)).cannot("pin", &self.path)?;
        }
        Ok(())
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

/// Detaches the devices that serve `path` or any file below it, and waits a moment for them to go. One that
/// outlasts the wait is held by a lazy unmount, and the kernel detaches it when that ends.
pub fn detach_below(path: &Path) -> io::Result<()> {
    let mut leaving = Vec::new();
    for found in Loop::those(|file| file.starts_with(path))? {
        // Detaching drops any writes that are still in the device's cache.
        File::open(&found.path).and_then(|device| device.sync_all()).cannot("flush", &found.path)?;
        detach_below(&found.path)?;
        found.device.detach().cannot("detach", &found.path)?;
        leaving.push(found.path);
    }
    let lingers = |device: &PathBuf| backing_file(device).is_some_and(|file| file.starts_with(path));
    let gone = || if leaving.iter().any(lingers) { Err(()) } else { Ok(()) };
    gone.retry(briefly()).call().ok();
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
