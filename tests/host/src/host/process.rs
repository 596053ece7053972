//! Entering the supervisor, forking and process descriptors: all the unsafe code of this crate.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::path::Path;

use nix::errno::Errno;
use nix::unistd::ForkResult;

use super::supervisor;

/// The first argument of a supervisor; the second is the path of its request.
pub(super) const SUPERVISE: &str = "--supervise-throw-away-host";

/// A test binary's `main` belongs to the harness, which starts threads. So the supervisor, which
/// forks, takes over before `main`.
#[used]
// SAFETY: the section holds pointers to C functions, which the loader calls before `main`.
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = supervise_if_asked;

extern "C" fn supervise_if_asked() {
    let mut args = std::env::args_os().skip(1);
    if args.next().is_some_and(|arg| arg == SUPERVISE)
        && let Some(request) = args.next()
    {
        std::process::exit(supervisor::run(Path::new(&request), SingleThreaded(())));
    }
}

/// Proof that `main` has not begun, so that there is only one thread.
pub(super) struct SingleThreaded(());

impl SingleThreaded {
    pub(super) fn fork(self) -> nix::Result<ForkResult> {
        // SAFETY: no other thread exists, so none can hold a lock that the child needs.
        unsafe { nix::unistd::fork() }
    }
}

/// A descriptor that becomes readable when the process ends.
pub(super) fn pidfd(pid: i32) -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointer.
    let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}
