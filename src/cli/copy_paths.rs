//! A look at what a job would copy, with the caller's own rights.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use rustix::fs::{Access, access};

use crate::directive::{Command, Directive, Location};
use crate::model::{Bytes, VolumeName};

/// For all of the looking, since a tree may be vast or its file system hung.
const LONGEST: Duration = Duration::from_secs(5);

#[derive(Debug, derive_more::Display)]
pub enum Finding {
    #[display("the copy_in would fail: you cannot read {}: {_1}; correct the path, or put it there before the job starts", _0.display())]
    Unreadable(PathBuf, io::Error),
    #[display("the copy_out would fail: you cannot write in {}: {_1}; choose another destination", _0.display())]
    Unwritable(PathBuf, io::Error),
    #[display(
        "the copy_in would fail: volume {volume} holds {capacity}, and its input is at least {input}; ask for more capacity"
    )]
    TooLarge { volume: VolumeName, capacity: Bytes, input: Bytes },
    #[display("the copies' paths are not all checked, because that took more than {} s; look at the others yourself", LONGEST.as_secs())]
    Unfinished,
}

/// `persistent` has what each persistent volume holds on one node.
pub fn look(directives: Vec<Directive>, persistent: BTreeMap<VolumeName, Bytes>) -> Vec<Finding> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || examine(&directives, &persistent, |finding| drop(sender.send(finding))));
    let (deadline, mut findings) = (Instant::now() + LONGEST, Vec::new());
    loop {
        match receiver.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(finding) => findings.push(finding),
            Err(RecvTimeoutError::Disconnected) => return findings,
            Err(RecvTimeoutError::Timeout) => {
                return findings.into_iter().chain([Finding::Unfinished]).collect();
            }
        }
    }
}

/// The quick checks come first, so that one large tree hides no other finding.
fn examine(directives: &[Directive], persistent: &BTreeMap<VolumeName, Bytes>, tell: impl Fn(Finding)) {
    let capacity = |end: &Location| match end {
        Location::Persistent { volume, .. } => Some((volume.clone(), *persistent.get(volume)?)),
        Location::Job { volume, .. } => directives.iter().find_map(|directive| match directive.command() {
            Command::JobDw { name, capacity, .. } if name == volume => Some((name.clone(), *capacity)),
            _ => None,
        }),
        Location::Global(_) => None,
    };
    let mut inputs: BTreeMap<_, Vec<PathBuf>> = BTreeMap::new();
    for directive in directives {
        match directive.command() {
            // What a placeholder stands for is known only once there is a job.
            Command::CopyIn { source: Location::Global(path), destination, .. } if !path.contains('%') => {
                match access(path, Access::READ_OK).map_err(io::Error::from) {
                    Ok(()) => inputs.entry(capacity(destination)).or_default().push(path.into()),
                    Err(error) if error.kind() == io::ErrorKind::NotFound && directive.may_be_missing() => {}
                    Err(error) => tell(Finding::Unreadable(path.into(), error)),
                }
            }
            Command::CopyOut { source, destination: Location::Global(path), .. } => {
                check_destination(source, path).unwrap_or_else(&tell)
            }
            _ => {}
        }
    }
    for ((volume, capacity), sources) in
        inputs.into_iter().filter_map(|(volume, sources)| Some((volume?, sources)))
    {
        match measure(sources) {
            (input, _) if input > capacity => tell(Finding::TooLarge { volume, capacity, input }),
            (_, unreadable) => unreadable.into_iter().for_each(&tell),
        }
    }
}

/// A copy makes the directories that are missing, so the nearest one that exists decides.
fn check_destination(source: &Location, destination: &str) -> Result<(), Finding> {
    let path = source.path();
    let may_replace_a_file = !destination.ends_with('/') && !path.is_empty() && !path.ends_with('/');
    let destination = Path::new(destination).components().as_path();
    let mut places = destination.ancestors().skip(usize::from(may_replace_a_file && destination.is_file()));
    let Some(place) = places.find(|place| place.exists()) else { return Ok(()) };
    // What a placeholder stands for may be there already, as in /home/%u.
    if destination
        .iter()
        .nth(place.iter().count())
        .is_some_and(|next| next.as_encoded_bytes().contains(&b'%'))
    {
        return Ok(());
    }
    let allowed = access(place.join("."), Access::WRITE_OK | Access::EXEC_OK);
    allowed.map_err(|errno| Finding::Unwritable(place.into(), errno.into()))
}

/// The space that copies of these would take, with holes and hard links kept, and the first thing that cannot be read.
fn measure(sources: Vec<PathBuf>) -> (Bytes, Option<Finding>) {
    let (mut total, mut unreadable, mut linked) = (0_u64, None, HashSet::new());
    let mut pending = Vec::from_iter(sources.into_iter().map(|path| (fs::metadata(&path), path)));
    while let Some((metadata, path)) = pending.pop() {
        let visit = |metadata: Metadata| -> io::Result<()> {
            if metadata.is_dir() {
                for entry in fs::read_dir(&path)? {
                    pending.push(entry.map(|entry| (entry.metadata(), entry.path()))?);
                }
            } else if metadata.is_file()
                && (metadata.nlink() < 2 || linked.insert((metadata.dev(), metadata.ino())))
            {
                total = total.saturating_add(metadata.len().min(metadata.blocks().saturating_mul(512)));
                access(&path, Access::READ_OK)?;
            }
            Ok(())
        };
        if let Err(error) = metadata.and_then(visit) {
            unreadable.get_or_insert(Finding::Unreadable(path, error));
        }
    }
    (Bytes(total), unreadable)
}
