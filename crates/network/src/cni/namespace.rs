//! Gives a pod's network namespace a path, which plugins need until they have undone their work.

use std::{
    fs::{self, File},
    io,
    os::fd::{AsFd, AsRawFd},
    path::Path,
    thread,
};

use cubelet_sandbox_core::{
    Context, Error, Result,
    adapter::{NetworkNamespace, Traffic},
};
use nix::{
    errno::Errno,
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, setns},
    sys::statfs::{NSFS_MAGIC, statfs},
};

pub(super) fn pin(namespace: &NetworkNamespace, path: &Path) -> Result<()> {
    let source = format!("/proc/self/fd/{}", namespace.as_fd().as_raw_fd());
    let bind = |_| Ok(mount(Some(&*source), path, None::<&str>, MsFlags::MS_BIND, None::<&str>)?);
    File::create(path).and_then(bind).context(|| format!("cannot mount {}", path.display()))
}

pub(super) fn is_pinned(path: &Path) -> bool {
    statfs(path).is_ok_and(|found| found.filesystem_type() == NSFS_MAGIC)
}

pub(super) fn unpin(path: &Path) -> Result<()> {
    match umount2(path, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW) {
        Ok(()) | Err(Errno::EINVAL | Errno::ENOENT) => Ok(()),
        Err(errno) => {
            Err(io::Error::from(errno)).context(|| format!("cannot unmount {}", path.display()))
        }
    }
}

pub(super) fn traffic(path: &Path, link: &str) -> Result<Traffic> {
    let mut traffic = Traffic::default();
    if !is_pinned(path) {
        return Ok(traffic);
    }
    let read = || -> io::Result<String> {
        setns(File::open(path)?, CloneFlags::CLONE_NEWNET)?;
        fs::read_to_string("/proc/thread-self/net/dev")
    };
    // A thread of its own, since it stays in the pod's namespace.
    let table = thread::scope(|scope| scope.spawn(read).join())
        .map_err(|_| Error::internal("the reader of a pod's counters has panicked"))?
        .context(|| "cannot read a pod's counters")?;
    let row = table.lines().find_map(|line| line.trim().strip_prefix(link)?.strip_prefix(':'));
    let column = |index| row?.split_whitespace().nth(index)?.parse().ok();
    traffic.received_bytes = column(0).unwrap_or_default();
    traffic.sent_bytes = column(8).unwrap_or_default();
    Ok(traffic)
}
