//! Keeps a save within [`CheckpointDirs::max_bytes`], where no disk of the sandbox's does.
//!
//! The memory limit does not bound a checkpoint: a page that processes share is saved for each, and
//! so is a file in memory for each of its names. A writer is stopped by its limit on a file's size,
//! which it takes as it would a full disk. To kill CRIU could harm the processes.

use std::{io, os::fd::AsFd, time::Duration};

use cubelet_sandbox_core::{Error, ErrorKind, Result, adapter::CheckpointDirs};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Pid, Resource, Rlimit, Uid, getuid, prlimit},
    thread::set_thread_res_uid,
};

const MEASURE_EVERY: Duration = Duration::from_millis(10);

/// The bytes that may still be written.
pub(super) fn left(dirs: &CheckpointDirs) -> u64 {
    let left = |max: u64| max.saturating_sub(cubelet_tree::usage(&dirs.state).bytes);
    dirs.max_bytes.map_or(u64::MAX, left)
}

pub(super) fn check(dirs: &CheckpointDirs) -> Result<()> {
    match left(dirs) {
        0 => Err(Error::new(ErrorKind::ResourceExhausted, "the checkpoint is over its limit")),
        _ => Ok(()),
    }
}

/// Limits each file that a process, or with `None` this one, writes from now on.
pub(super) fn limit_files(process: Option<Pid>, bytes: u64) -> io::Result<()> {
    let limit = Rlimit { current: Some(bytes), maximum: Some(bytes) };
    Ok(prlimit(process, Resource::Fsize, limit).map(drop)?)
}

/// Waits for the answer of CRIU, which runs as `user`, and stops its writes at the limit.
pub(super) fn watch(
    dirs: &CheckpointDirs,
    criu: Pid,
    user: u32,
    answer: impl AsFd,
) -> io::Result<()> {
    let period = Timespec::try_from(MEASURE_EVERY).map_err(io::Error::other)?;
    while dirs.max_bytes.is_some()
        && rustix::io::retry_on_intr(|| {
            poll(&mut [PollFd::new(&answer, PollFlags::IN)], Some(&period))
        })? == 0
    {
        if left(dirs) == 0 {
            // On a host with no `CAP_SYS_RESOURCE`, only the same real user may change a limit.
            let own = getuid();
            set_thread_res_uid(Uid::from_raw(user), own, own)?;
            let limited = limit_files(Some(criu), 0);
            return set_thread_res_uid(own, own, own).map_err(io::Error::from).and(limited);
        }
    }
    Ok(())
}
