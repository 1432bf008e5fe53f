//! The two requests that Warren makes of an NVMe controller. Neither writes to a device.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

/// The answer to any Identify command.
pub type Page = [u8; 4096];

/// What an Identify command asks about.
#[derive(Clone, Copy, Debug)]
pub enum Identify {
    Controller,
    /// Up to 1024 attached namespaces, in order, with ids above this one.
    NamespacesAfter(u32),
    Namespace(u32),
    /// A namespace's list of identifiers.
    Identifiers(u32),
}

/// The kernel's `struct nvme_passthru_cmd`.
#[derive(Default)]
#[repr(C)]
struct Passthrough {
    opcode: u8,
    flags: u8,
    reserved: u16,
    nsid: u32,
    dwords_2_and_3: [u32; 2],
    metadata: u64,
    data: u64,
    metadata_len: u32,
    data_len: u32,
    dwords_10_to_15: [u32; 6],
    /// Left at 0, the kernel's own limit: it resets a controller whose command times out.
    timeout_ms: u32,
    result: u32,
}

const _: () = assert!(size_of::<Passthrough>() == 72);

const ADMIN_COMMAND: libc::Ioctl = libc::_IOWR::<Passthrough>(b'N' as u32, 0x41);
const RESCAN: libc::Ioctl = libc::_IO(b'N' as u32, 0x46);
const IDENTIFY_OPCODE: u8 = 0x06;

/// A controller's character device, such as `/dev/nvme0`, opened for reading.
pub struct AdminQueue(File);

impl AdminQueue {
    pub fn open(device: &Path) -> io::Result<Self> {
        File::open(device).map(Self)
    }

    /// Asks the controller itself. The kernel learns nothing from the answer.
    pub fn identify(&self, subject: Identify) -> io::Result<Page> {
        let (selector, nsid) = match subject {
            Identify::Namespace(nsid) => (0, nsid),
            Identify::Controller => (1, 0),
            Identify::NamespacesAfter(nsid) => (2, nsid),
            Identify::Identifiers(nsid) => (3, nsid),
        };
        let mut page: Page = [0; _];
        let mut command = Passthrough {
            opcode: IDENTIFY_OPCODE,
            nsid,
            data: page.as_mut_ptr().expose_provenance() as u64,
            data_len: size_of::<Page>() as u32,
            dwords_10_to_15: [selector, 0, 0, 0, 0, 0],
            ..Passthrough::default()
        };
        // SAFETY: `command` has the layout that this request reads and writes, and points to `data_len`
        // writable bytes. Both outlive the call, which returns only once the command has completed.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), ADMIN_COMMAND, &raw mut command) } {
            0 => Ok(page),
            ..0 => Err(io::Error::last_os_error()),
            status => Err(io::Error::other(format!("NVMe status {status:#x}"))),
        }
    }

    /// Has the kernel scan the controller's namespaces. Returns before the scan has run.
    pub fn rescan(&self) -> io::Result<()> {
        // SAFETY: this request takes no argument, so it touches none of our memory.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), RESCAN, 0) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
