//! What each step does on this node.
//!
//! All that must outlast the agent is in the kernel's mounts or in files, and what is below [`RUN`] goes with the
//! mounts at a reboot:
//!
//! - `jobs/WORKFLOW/DIRECTIVE` is the job's view of a volume. A copy reaches a CSI pool's volume there too.
//! - `volumes/ID/SLICE` is where a slice is staged.
//! - `users/ID/WORKFLOW` says that the workflow uses the volume, and holds the error if a write was lost.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::disk::{self, DiskError};
use super::drivers;
use super::protocol::{Control, Description, FailureKind, Part, Reply, Step, Task};
use super::settings::Node;
use crate::config::PoolKind;
use crate::csi::{self, Handle};
use crate::lifecycle::{Listing, Progress};
use crate::model::{Bytes, PoolName};
use crate::slice::{self, Copies, Locked, Slices, Space, Staged, StateError, in_directive};
use crate::slice::{make_directory, make_directory_for, make_own_directory, remove_entry};
use crate::sys::context::{Context, done_if};
use crate::sys::mount::{is_read_only, make_read_only};

const RUN: &str = "/run/warren";

/// The same on every node.
pub fn view(workflow: &str, directive: usize) -> PathBuf {
    format!("{RUN}/jobs/{workflow}/{directive}").into()
}

pub fn staging() -> PathBuf {
    format!("{RUN}/volumes").into()
}

fn users(part: &Part) -> PathBuf {
    format!("{RUN}/users/{}", part.volume.id).into()
}

/// Why a task is outside what the configuration allows.
#[derive(Debug, thiserror::Error)]
pub enum Forbidden {
    #[error("this node's configuration has no pool {0:.80} of that kind")]
    Pool(PoolName),
    #[error("{asked} is more than this node's configuration gives pool {pool}")]
    Size { asked: Bytes, pool: PoolName },
    #[error("it would act as root, and the scheduler is not root")]
    Root,
}

impl Node {
    pub fn describe(&self) -> Description {
        let disks = self.config.pools.iter().filter_map(|(name, pool)| match &pool.kind {
            PoolKind::Disk(path) => {
                Some((name.clone(), disk::describe(path, pool.capacity).map_err(|error| error.to_string())))
            }
            PoolKind::Csi(_) => None,
        });
        let driver = |name: &PoolName| Some((name.clone(), drivers::describe(self.csi_pool(name)?)));
        let drivers = self.config.pools.keys().filter_map(driver).collect();
        Description { version: env!("CARGO_PKG_VERSION").into(), disks: disks.collect(), drivers }
    }

    pub fn check(&self, task: &Task) -> Result<(), Forbidden> {
        let allow = |pool: &PoolName, is_disk, asked: Bytes| {
            let config = self.config.pools.get(pool).filter(|pool| pool.is_disk() == is_disk);
            match config.ok_or_else(|| Forbidden::Pool(pool.clone()))?.capacity {
                Some(most) if asked > most => Err(Forbidden::Size { asked, pool: pool.clone() }),
                _ => Ok(()),
            }
        };
        for Part { pool, volume, csi, .. } in &task.parts {
            let made = if task.step == Step::Make { volume.slices.len() as u64 } else { 0 };
            allow(pool, csi.is_none(), volume.bytes * made)?;
        }
        if let Step::Control { pool, control } = &task.step {
            allow(
                pool,
                false,
                if let Control::Create(wanted) = control { wanted.bytes } else { Bytes::ZERO },
            )?;
        }
        let is_root = task.owner.uid == 0 || task.owner.gid == 0;
        match task.step {
            Step::Copy { .. } if is_root && self.runtime_user != 0 => Err(Forbidden::Root),
            _ => Ok(()),
        }
    }

    /// `report` hears of a copy's progress, and answers whether to go on.
    pub fn perform(&self, task: &Task, mut report: impl FnMut(Progress) -> bool) -> Reply {
        if let Step::Control { pool, control } = &task.step {
            let forbidden = || Reply::failed(FailureKind::Error, Forbidden::Pool(pool.clone()));
            return self.csi_pool(pool).map_or_else(forbidden, |pool| drivers::control(&pool, control));
        }
        let (work, mut progress) = (Work { node: self, task }, None);
        let result = work.perform(|now| report(*progress.insert(now)));
        let lost = |part: &Part| Some((part.volume.id.clone(), fs::read_to_string(work.mark(part)).ok()?));
        let lost_writes = task.parts.iter().filter_map(lost).filter(|(_, error)| !error.is_empty()).collect();
        let measured =
            task.parts.iter().filter(|_| matches!(task.step, Step::Copy { .. } | Step::Unmount { .. }));
        let used =
            measured.filter_map(|part| Some((part.directive, work.slices(part).ok()?.used()))).collect();
        let (listing, failure) =
            result.map_or_else(|error| (None, Some(error.into())), |listing| (listing.map(Box::new), None));
        Reply { failure, lost_writes, progress, created: None, used, listing }
    }
}

struct Work<'a> {
    node: &'a Node,
    task: &'a Task,
}

impl Work<'_> {
    fn perform(&self, report: impl FnMut(Progress) -> bool) -> Result<Option<Listing>, StateError> {
        let directories = [("", 0o755), ("jobs", 0o711), ("volumes", 0o711), ("users", 0o700)];
        directories
            .into_iter()
            .try_for_each(|(name, mode)| make_own_directory(&Path::new(RUN).join(name), mode))?;
        match &self.task.step {
            Step::Control { .. } => Ok(()),
            Step::Make => self.for_each_on_disk(|part| self.make(part)),
            Step::Copy { copies, .. } => return self.copy(copies, report),
            Step::Mount => self.for_each(|part| self.mount(part)),
            Step::Unmount { lazily } => {
                self.unmount(*lazily)?;
                self.for_each_on_disk(|part| self.flush(part, self.slices(part)?.open_staged()))
            }
            Step::Release { remove } => {
                self.unmount(true)?;
                self.for_each_on_disk(|part| self.release(part, remove.contains(&part.volume.id)))
            }
        }
        .map(|()| None)
    }

    fn for_each(&self, work: impl Fn(&Part) -> io::Result<()>) -> Result<(), StateError> {
        self.task.parts.iter().try_for_each(|part| work(part).map_err(in_directive(part.directive)))
    }

    fn for_each_on_disk(&self, work: impl Fn(&Part) -> io::Result<()>) -> Result<(), StateError> {
        self.for_each(|part| if part.csi.is_none() { work(part) } else { Ok(()) })
    }

    fn csi_pool(&self, part: &Part) -> io::Result<csi::Pool> {
        self.node.csi_pool(&part.pool).ok_or_else(|| io::Error::other(Forbidden::Pool(part.pool.clone())))
    }

    fn view(&self, part: &Part) -> PathBuf {
        view(&self.task.workflow, part.directive)
    }

    fn images(&self, part: &Part) -> io::Result<PathBuf> {
        match self.node.config.pools.get(&part.pool).map(|pool| &pool.kind) {
            Some(PoolKind::Disk(path)) => disk::images(path).map_err(|error| match error {
                DiskError::Unusable(cause) => cause,
                awaited => io::Error::new(ErrorKind::ResourceBusy, format!("it is waiting for {awaited}")),
            }),
            _ => Err(io::Error::other(Forbidden::Pool(part.pool.clone()))),
        }
    }

    fn slices(&self, part: &Part) -> io::Result<Slices> {
        Ok(Slices::new(part.volume.clone(), Space::Reserved, &self.images(part)?, &staging()))
    }

    fn mark(&self, part: &Part) -> PathBuf {
        users(part).join(&self.task.workflow)
    }

    fn job_directory(&self) -> PathBuf {
        format!("{RUN}/jobs/{}", self.task.workflow).into()
    }

    fn make(&self, part: &Part) -> io::Result<()> {
        let locked = self.slices(part)?.lock()?;
        disk::label(&self.images(part)?, &part.volume)?;
        locked.make()
    }

    fn stage(&self, part: &Part) -> io::Result<Locked> {
        let (locked, mark) = (self.slices(part)?.lock()?, self.mark(part));
        make_directory(&users(part))?;
        done_if(ErrorKind::AlreadyExists, File::create_new(&mark).map(drop)).cannot("make", &mark)?;
        locked.stage().map(|()| locked)
    }

    fn mount_shared(&self, part: &Part, volume: &Handle) -> io::Result<()> {
        make_directory_for(&self.job_directory(), self.task.owner.uid)?;
        let view = self.view(part);
        if part.read_only && is_read_only(&view) {
            return Ok(());
        }
        self.csi_pool(part)?.mount(volume, &view, part.volume.owner).map_err(drivers::while_mounting)?;
        // Drivers are free to ignore such a request, so it is not left to them.
        if part.read_only { make_read_only(&view) } else { Ok(()) }
    }

    fn mount(&self, part: &Part) -> io::Result<()> {
        if let Some(volume) = &part.csi {
            return self.mount_shared(part, volume);
        }
        let locked = self.stage(part)?;
        make_directory_for(&self.job_directory(), self.task.owner.uid)?;
        part.volume
            .slices
            .iter()
            .try_for_each(|slice| locked.publish(slice, &self.view(part), self.task.owner, part.read_only))
    }

    /// It frees every volume that it can before it reports one that it cannot.
    fn unmount(&self, lazily: bool) -> Result<(), StateError> {
        let unmount = |part: &Part| match &part.csi {
            Some(volume) => self
                .csi_pool(part)?
                .unmount(&volume.name, &self.view(part), lazily)
                .map_err(drivers::while_unmounting),
            None => slice::unpublish(&self.view(part), lazily).map_err(|error| match error.kind() {
                ErrorKind::ResourceBusy => {
                    io::Error::new(error.kind(), "the job's storage is still in use there")
                }
                _ => error,
            }),
        };
        self.task.parts.iter().map(unmount).fold(Ok(()), Result::and)?;
        // A task that names only some of the job's volumes leaves the others.
        Ok(done_if(ErrorKind::DirectoryNotEmpty, remove_entry(&self.job_directory()))?)
    }

    fn copy(
        &self,
        copies: &Copies,
        mut report: impl FnMut(Progress) -> bool,
    ) -> Result<Option<Listing>, StateError> {
        let stage = |directive| {
            let part =
                self.task.parts.iter().find(|part| part.directive == directive).ok_or(ErrorKind::NotFound)?;
            if let Some(volume) = &part.csi {
                self.mount_shared(part, volume)?;
                return Ok((part.volume.clone(), vec![(String::new(), self.view(part))]));
            }
            Ok(self.stage(part)?.staged())
        };
        let request = copies.prepare(self.task.owner, self.node.config.global_roots.as_deref(), stage)?;
        // A copy-out flushes what it writes, and so would be the only one to hear of an error.
        let watched = self.task.parts.iter().filter(|part| copies.is_outward && part.csi.is_none());
        let staged = watched
            .map(|part| Ok((part, self.slices(part)?.open_staged())))
            .collect::<io::Result<Vec<_>>>()?;
        let copied = slice::supervise(&request, |progress| Ok(report(progress)));
        staged.into_iter().try_for_each(|(part, staged)| self.flush(part, staged))?;
        copied
    }

    /// The kernel tells of a lost write only once, so it is written down for every later reply.
    fn flush(&self, part: &Part, staged: Staged) -> io::Result<()> {
        staged
            .flush()
            .or_else(|cause| fs::write(self.mark(part), cause.to_string()).cannot("write", &self.mark(part)))
    }

    fn release(&self, part: &Part, remove: bool) -> io::Result<()> {
        let locked = self.slices(part)?.lock()?;
        remove_entry(&self.mark(part))?;
        match remove_entry(&users(part)) {
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty && !remove => Ok(()),
            _ if remove => locked.remove(),
            removed => removed.and_then(|()| locked.unstage()),
        }
    }
}
