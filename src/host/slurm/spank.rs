//! The SPANK plugin, which gives each task its variables. slurmstepd, `srun`, `sbatch` and `salloc` load it.
//!
//! Every callback reports success, since Slurm drains a node for most failures, and ignores those of an
//! `optional` plugin. A task that cannot have its variables ends itself instead.

use std::borrow::Cow;
use std::ffi::{c_char, c_int, c_long, c_void};
use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;
use std::{env, io, process, ptr};

use anyhow::{Context, ensure};
use libloading::os::unix::Library;
use nix::sys::signal::{SigHandler, SigSet, Signal};

use super::client;
use super::interactive::{self, Invocation, Remark};
use super::task::Task;
use crate::backend::local;
use crate::directive::printable;
use crate::engine::Query;
use crate::engine::report::TaskEnvironment;
use crate::host::c_text::{c_string, text};
use crate::lifecycle::Variables;
use crate::runtime::guard;

type Spank = *mut c_void;

/// From `spank.h`.
const S_JOB_ENV: c_int = 10;
const S_CTX_LOCAL: c_int = 1;
const S_CTX_ALLOCATOR: c_int = 3;

/// A step cannot be cancelled until its tasks exist, so slurmstepd leaves any longer wait to them.
const LONGEST_PREFETCH: Duration = Duration::from_secs(15);

/// What slurmstepd has fetched, for the tasks that it forks.
static PREFETCHED: OnceLock<TaskEnvironment> = OnceLock::new();

/// With the id of its process, since a forked one runs the same exit handlers.
static INVOCATION: OnceLock<(u32, Invocation)> = OnceLock::new();

unsafe extern "C" {
    /// Where getopt stopped, which is between Slurm's options and the user's command.
    static optind: c_int;
}

#[unsafe(export_name = "plugin_name")]
static NAME: [u8; 7] = *b"warren\0";
#[unsafe(export_name = "plugin_type")]
static TYPE: [u8; 6] = *b"spank\0";
/// Slurm loads only a plugin of its own release. The few calls made here are alike in all of them.
#[unsafe(export_name = "plugin_version")]
static VERSION: AtomicU32 = AtomicU32::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = adopt_slurms_version;

extern "C" fn adopt_slurms_version() {
    // SAFETY: the type is that of slurm.h.
    if let Ok(api) = unsafe { function::<extern "C" fn() -> c_long>("slurm_api_version") } {
        VERSION.store(release((api() >> 16) as u32), Ordering::Relaxed);
    }
}

/// Each release has the next API number, and from 24.05 there is one every six months.
fn release(api: u32) -> u32 {
    let (year, month) = match api {
        ..=38 => (22, 5),
        39 => (23, 2),
        _ => (23 + (api - 39) / 2, if api.is_multiple_of(2) { 11 } else { 5 }),
    };
    year << 16 | month << 8
}

/// # Safety
/// `T` is the type of the function with this name in the program that loaded the library.
unsafe fn function<T: Copy>(name: &str) -> Result<T, libloading::Error> {
    // SAFETY: as the caller promises, and the program's own functions are never unloaded.
    unsafe { Library::this().get::<T>(name.as_bytes()).map(|symbol| *symbol) }
}

/// In slurmstepd, with the owner's uid, before it forks a step's tasks. So a node asks once for them all.
///
/// # Safety
/// `spank` is Slurm's handle.
#[unsafe(no_mangle)]
unsafe extern "C" fn slurm_spank_user_init(spank: Spank, _: c_int, _: *const *const c_char) -> c_int {
    let _ = guard(|| {
        // SAFETY: as the caller promises.
        let job = unsafe { step_task(spank) }.ok()??.job?;
        let response = client::ask_within(&Query::Environment { job }, LONGEST_PREFETCH).ok()?;
        PREFETCHED.set(response.read().ok()?).ok()
    });
    0
}

/// In each task's own process, which another plugin may have put in a container by now.
///
/// # Safety
/// `spank` is Slurm's handle.
#[unsafe(no_mangle)]
unsafe extern "C" fn slurm_spank_task_init(spank: Spank, _: c_int, _: *const *const c_char) -> c_int {
    type Set = unsafe extern "C" fn(Spank, *const c_char, *const c_char, c_int) -> c_int;
    type Unset = unsafe extern "C" fn(Spank, *const c_char) -> c_int;
    // SAFETY: the handle is Slurm's, the types are those of spank.h, and Slurm copies the texts.
    or_exit(|| unsafe {
        let Some(task) = step_task(spank)? else { return Ok(()) };
        let (set, unset) = (function::<Set>("spank_setenv")?, function::<Unset>("spank_unsetenv")?);
        task.stale.iter().for_each(|name| _ = unset(spank, c_string(name).as_ptr()));
        for (name, value) in variables(task)? {
            let status = set(spank, c_string(&name).as_ptr(), c_string(&value).as_ptr(), 1);
            ensure!(status == 0, "Slurm cannot set {name}");
        }
        Ok(())
    });
    0
}

/// `salloc` calls no plugin between getting its nodes and starting its shell, so this waits for that fork.
#[unsafe(no_mangle)]
extern "C" fn slurm_spank_init_post_opt(_: Spank, _: c_int, _: *const *const c_char) -> c_int {
    // SAFETY: the type is that of spank.h.
    let context = unsafe { function::<extern "C" fn() -> c_int>("spank_context") }.map(|it| it()).ok();
    if context == Some(S_CTX_ALLOCATOR) {
        // SAFETY: the handler stays loaded, since the library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(before_the_shell)) };
    }
    if matches!(context, Some(S_CTX_LOCAL | S_CTX_ALLOCATOR)) && INVOCATION.get().is_none() {
        let _ = guard(|| look_at_command_line(context == Some(S_CTX_LOCAL)));
    }
    0
}

fn look_at_command_line(is_srun: bool) {
    let mut options = Vec::from_iter(env::args_os().map(|word| word.to_string_lossy().into_owned()));
    // SAFETY: only this thread reads options.
    let command = options.split_off(usize::try_from(unsafe { optind }).unwrap_or(0).min(options.len()));
    let (_, invocation) = INVOCATION.get_or_init(|| (process::id(), Invocation::new(options, command)));
    if let Some(remark) = is_srun.then(|| invocation.remark()).flatten() {
        interactive::say(&remark);
        // Slurm would ignore an optional plugin's failure.
        if matches!(remark, Remark::NoStorage(_)) {
            process::exit(1);
        }
    }
    // SAFETY: the handler stays loaded, since the library is never unloaded.
    unsafe { libc::atexit(after_the_job) };
}

extern "C" fn after_the_job() {
    let _ = guard(|| {
        let (_, invocation) = INVOCATION.get().filter(|(id, _)| *id == process::id())?;
        if invocation.is_sbatch_wait() {
            return interactive::mention_uncopied().ok();
        }
        let job = invocation.ended_job()?;
        for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
            // SAFETY: this installs no handler, and Slurm has finished with its own.
            unsafe { nix::sys::signal::signal(signal, SigHandler::SigDfl) }.ok()?;
            SigSet::from(signal).thread_unblock().ok()?;
        }
        interactive::await_copy_out(&job);
        Some(())
    });
}

extern "C" fn before_the_shell() {
    // Asking may fork again, and a heterogeneous `salloc` registers this more than once.
    static HAS_RUN: AtomicBool = AtomicBool::new(false);
    if HAS_RUN.swap(true, Ordering::Relaxed) {
        return;
    }
    or_exit(|| {
        let entry = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Cow::from(format!("{}={}", name.display(), value.display()))
        };
        let Some(mut task) = Task::of(&Vec::from_iter(env::vars_os().map(entry))) else { return Ok(()) };
        task.recipient.node = local::FIRST_NODE.into();
        // SAFETY: a process that has just been forked has one thread.
        unsafe {
            task.stale.iter().for_each(|name| env::remove_var(name));
            variables(task)?.iter().for_each(|(name, value)| env::set_var(name, value));
        }
        Ok(())
    });
}

/// # Safety
/// `spank` is Slurm's handle, in slurmstepd.
unsafe fn step_task(spank: Spank) -> anyhow::Result<Option<Task>> {
    let mut entries: *const *const c_char = ptr::null();
    // SAFETY: the type is that of spank.h, and the list is of C strings and ends with NULL.
    unsafe {
        let get = function::<unsafe extern "C" fn(Spank, c_int, ...) -> c_int>("spank_get_item")?;
        if get(spank, S_JOB_ENV, &raw mut entries) != 0 || entries.is_null() {
            return Ok(None);
        }
        let entries = (0..).map(|at| *entries.add(at)).take_while(|entry| !entry.is_null());
        Ok(Task::of(&Vec::from_iter(entries.map(|entry| text(entry)))))
    }
}

/// Shows the job's notices too.
fn variables(task: Task) -> anyhow::Result<Variables> {
    let Some(job) = task.job else { return Ok(Variables::new()) };
    let TaskEnvironment { variables, notices } = task.recipient.share(match PREFETCHED.get() {
        Some(environment) => environment.clone(),
        None => client::ask_patiently(&Query::Environment { job })?.read()?,
    });
    notices.iter().for_each(|notice| tell(notice));
    Ok(variables)
}

fn tell(message: &str) {
    let _ = writeln!(io::stderr(), "warren: {}", printable(message));
}

/// Without its variables, a task would take `$DW_JOB_work/x` for `/x`.
fn or_exit(work: impl FnOnce() -> anyhow::Result<()>) {
    let outcome = guard(work).unwrap_or_else(|bug| Err(bug.into()));
    if let Err(error) = outcome.context("cannot give this task its variables") {
        tell(&format!("{error:#}"));
        // SAFETY: this is a forked process, which must not run its parent's exit handlers.
        unsafe { libc::_exit(1) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_api_number_gives_the_release_that_has_it() {
        let releases = (38..=45).map(release).map(|it| format!("{}.{:02}", it >> 16, it >> 8 & 255));
        assert_eq!(Vec::from_iter(releases).join(" "), "22.05 23.02 23.11 24.05 24.11 25.05 25.11 26.05");
    }
}
