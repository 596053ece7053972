//! The built-in init.

use std::{io, os::unix::process::ExitStatusExt, process::ExitStatus};

use nix::sys::{
    signal::{SigSet, Signal},
    signalfd::{SfdFlags, SignalFd},
};
use rustix::process::{WaitOptions, wait};

/// The exit code of a process as a shell has it: 128+N for death by signal N.
pub fn shell_exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default())
}

/// Does the work of PID 1 until `child` ends, and returns its [`shell_exit_code`].
///
/// Orphans are reaped, and signals go on to `child`. The caller has one thread, and has blocked
/// all signals since before it forked.
pub fn supervise(child: i32) -> io::Result<i32> {
    let signals = SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_CLOEXEC)?;
    loop {
        while let Some((pid, status)) = wait(WaitOptions::NOHANG)? {
            if pid.as_raw_pid() == child {
                return Ok(shell_exit_code(ExitStatus::from_raw(status.as_raw())));
            }
        }
        match signals.read_signal() {
            Ok(Some(info)) if info.ssi_signo != Signal::SIGCHLD as u32 => {
                forward(child, info.ssi_signo.cast_signed());
            }
            Ok(_) | Err(nix::Error::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

/// The safe wrappers of `kill` have no real-time signals.
#[allow(unsafe_code)]
fn forward(child: i32, signal: i32) {
    // SAFETY: `kill` takes no pointer.
    unsafe { nix::libc::kill(child, signal) };
}
