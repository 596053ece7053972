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
    serve(Some(child), false)
}

/// Like [`supervise`], but goes on with no child, and after one that exits with code 0.
///
/// A signal from outside the container ends that: it returns as soon as it has no child.
pub fn stay_up(child: Option<i32>) -> io::Result<i32> {
    serve(child, true)
}

fn serve(mut child: Option<i32>, mut stays_up: bool) -> io::Result<i32> {
    let signals = SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_CLOEXEC)?;
    loop {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if child.take_if(|child| *child == pid.as_raw_pid()).is_some() && status.as_raw() != 0 {
                return Ok(shell_exit_code(ExitStatus::from_raw(status.as_raw())));
            }
        }
        if child.is_none() && !stays_up {
            return Ok(0);
        }
        match signals.read_signal() {
            Ok(Some(info)) if info.ssi_signo != Signal::SIGCHLD as u32 => {
                // A sender outside the PID namespace has no PID in it.
                stays_up &= info.ssi_code != nix::libc::SI_USER || info.ssi_pid != 0;
                if let Some(child) = child {
                    forward(child, info.ssi_signo.cast_signed());
                }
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
