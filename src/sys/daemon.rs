//! Leaving the process that started us, and not outliving the one that we serve.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};

use nix::sys::signal::SigSet;
use nix::unistd::{ForkResult, fork};
use rustix::fs::Mode;
use rustix::process::{Pid, Signal, getpid, getppid, set_parent_process_death_signal, setsid, umask};

/// Carries on as an orphan in a session of its own, with nothing of the parent's but descriptors 0 to 2.
/// The original process exits with status 0. It fails in a program that has started a thread or opened a file.
pub fn detach() -> io::Result<()> {
    let names = |directory| fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name())).collect();
    let (threads, descriptors): (io::Result<Vec<_>>, io::Result<Vec<_>>) =
        (names("/proc/self/task"), names("/proc/self/fd"));
    // Rust opens everything close-on-exec, and what was inherited cannot be.
    // SAFETY: this only reads a descriptor's flags, and gives -1 for one that is not open.
    let is_ours = |descriptor| unsafe { libc::fcntl(descriptor, libc::F_GETFD) } == libc::FD_CLOEXEC;
    if threads?.len() > 1 || descriptors?.iter().filter_map(|name| name.to_str()?.parse().ok()).any(is_ours) {
        return Err(io::Error::other("cannot detach a process that has started a thread or opened a file"));
    }
    // SAFETY: as checked above, no Rust value owns any of these descriptors.
    if unsafe { libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, 0) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: as checked above there is one thread, so the child inherits no lock that another holds.
    if let ForkResult::Parent { .. } = unsafe { fork() }? {
        std::process::exit(0);
    }
    setsid()?;
    for signal in (1..libc::SIGRTMIN()).filter(|signal| *signal != libc::SIGPIPE) {
        // SAFETY: the default action runs none of our code. A signal that cannot be set is left alone.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    SigSet::empty().thread_set_mask()?;
    umask(Mode::from_raw_mode(0o022));
    std::env::set_current_dir("/")
}

/// Has the kernel kill this process when `parent` dies. A change of user undoes it.
pub fn die_with(parent: Option<Pid>) -> io::Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    if getppid() == parent { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
}

/// Has the kernel kill the command's process when the thread that starts it ends.
pub fn ends_with_us(command: &mut Command) -> &mut Command {
    let us = getpid();
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(move || die_with(Some(us))) }
}

/// Runs a tool that dies if we do.
pub fn run_tool(command: &mut Command) -> io::Result<()> {
    check_output(&ends_with_us(command).stdin(Stdio::null()).output()?)
}

/// A child that failed gives the first line of its message, and one that was killed `Interrupted`.
pub fn check_output(Output { status, stderr, .. }: &Output) -> io::Result<()> {
    if status.success() {
        return Ok(());
    }
    let kind = if status.code().is_some() { ErrorKind::Other } else { ErrorKind::Interrupted };
    let message = String::from_utf8_lossy(stderr).lines().next().map(str::to_owned);
    Err(io::Error::new(kind, message.unwrap_or_else(|| status.to_string())))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_process_that_owns_a_descriptor_is_not_detached() {
        let file = tempfile::tempfile().unwrap();
        assert!(super::detach().unwrap_err().to_string().contains("opened a file"));
        file.metadata().unwrap();
    }
}
