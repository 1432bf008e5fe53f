//! Letting go of other hooks' pipes.
//!
//! Up to 24.05, slurmscriptd forks each hook from one of many threads, and takes a hook to have ended
//! when its pipe closes. A hook that is forked just after another's pipe was made inherits that pipe,
//! and keeps the other "running" for as long as it runs itself. If the other is `get_status`, slurmctld
//! stops answering, and a hook that needs `squeue` never ends.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

/// Call it first, in a hook's own process.
pub(super) fn release_those_of_other_hooks() {
    let Ok(null) = File::open("/dev/null") else { return };
    for descriptor in whole_pipes() {
        // SAFETY: Warren has opened no pipe yet, and nothing that a hook runs uses slurmscriptd's. The
        // descriptor stays open, so its number is not given to anything else.
        unsafe { libc::dup2(null.as_raw_fd(), descriptor) };
    }
}

/// The pipes of which this process has both ends. Slurm has closed the read end of the hook's own.
fn whole_pipes() -> Vec<RawFd> {
    const OWNER_WRITES: u32 = 0o200;
    let mut ends: HashMap<u64, [Vec<RawFd>; 2]> = HashMap::new();
    for entry in fs::read_dir("/proc/self/fd").into_iter().flatten().flatten() {
        let descriptor = entry.file_name().to_str().and_then(|number| number.parse::<RawFd>().ok());
        if let (Some(descriptor), Ok(link), Ok(file)) =
            (descriptor, entry.metadata(), fs::metadata(entry.path()))
            && file.file_type().is_fifo()
        {
            ends.entry(file.ino()).or_default()[usize::from(link.mode() & OWNER_WRITES != 0)]
                .push(descriptor);
        }
    }
    ends.into_values()
        .filter(|[read, write]| !read.is_empty() && !write.is_empty())
        .flatten()
        .flatten()
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_hooks_pipe_is_told_from_this_hooks_own() {
        let (their_reader, their_writer) = std::io::pipe().unwrap();
        let (our_reader, our_writer) = std::io::pipe().unwrap();
        drop(our_reader);
        let found = whole_pipes();
        assert!(found.contains(&their_reader.as_raw_fd()) && found.contains(&their_writer.as_raw_fd()));
        assert!(!found.contains(&our_writer.as_raw_fd()));
    }
}
