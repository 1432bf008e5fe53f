//! Locks whose files exist only while they are held, or were when their holder was killed.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use backon::{BlockingRetryable, ConstantBuilder};

use super::error::Error;
use crate::sys::context::Context;

const STEP: Duration = Duration::from_millis(3);

pub struct Lock {
    file: File,
    path: PathBuf,
}

impl Lock {
    pub fn take(path: PathBuf, patience: Duration) -> Result<Self, Error> {
        let attempt = || {
            let file = File::options().create(true).append(true).open(&path)?;
            file.try_lock().map_err(|error: TryLockError| io::Error::from(error))?;
            // The last holder may have removed the file since we opened it.
            if file.metadata()?.nlink() == 0 { Err(io::Error::from(ErrorKind::WouldBlock)) } else { Ok(file) }
        };
        let is_held = |error: &io::Error| error.kind() == ErrorKind::WouldBlock;
        let steps =
            ConstantBuilder::new().with_delay(STEP).with_max_times(patience.div_duration_f32(STEP) as usize);
        match attempt.retry(steps).when(is_held).call() {
            Err(error) if is_held(&error) => Err(Error::Busy),
            taken => Ok(Self { file: taken.cannot("lock", &path)?, path }),
        }
    }

    /// A process that inherits this holds the lock even if we are killed.
    pub fn share(&self) -> io::Result<File> {
        self.file.try_clone()
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // One that stays is only an empty file, which the next holder removes.
        fs::remove_file(&self.path).ok();
    }
}
