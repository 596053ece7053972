//! Starts a process in a cgroup.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, RawFd},
};

use cubelet_sandbox_core::Result;
use nix::sched::CloneFlags;
use rustix::process::Pid;

use super::Cgroup;
use crate::sys;

/// Like [`sys::fork`]. `child` is told whether it has got into `cgroup`, which takes it even at its
/// limit of processes: else a full sandbox could not be looked into, or relieved.
pub(crate) fn fork_into(
    cgroup: Option<&Cgroup>,
    namespaces: CloneFlags,
    keep: &[RawFd],
    mut child: impl FnMut(Result<()>) -> i32,
) -> io::Result<Pid> {
    let door = match cgroup {
        Some(Cgroup::V2(dir)) => {
            match sys::fork(namespaces, Some(File::open(dir)?.as_fd()), keep, || child(Ok(()))) {
                // The limit holds for a birth, and not for a move.
                Err(error) if error.raw_os_error() == Some(libc::EAGAIN) => "cgroup.procs",
                forked => return forked,
            }
        }
        // Unlike moving a process, moving a thread takes no machine-wide lock.
        _ => "tasks",
    };
    sys::fork(namespaces, None, keep, || child(cgroup.map_or(Ok(()), |it| it.join_by(door))))
}
