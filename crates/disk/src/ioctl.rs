//! Requests to a mounted ext4 filesystem.

#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
};

const CHECKPOINT_FLAG_DISCARD: u32 = 1;

// The kernel's `fstrim_range` is a start, a length, and the least length that is worth a discard.
nix::ioctl_readwrite!(fitrim, b'X', 121, [u64; 3]);
nix::ioctl_write_ptr!(ext4_checkpoint, b'f', 43, u32);

/// Empties the journal, so that a mount has nothing to replay.
pub(crate) fn checkpoint(top: &OwnedFd) -> io::Result<()> {
    // SAFETY: the request reads one `u32`.
    Ok(unsafe { ext4_checkpoint(top.as_raw_fd(), &0) }.map(drop)?)
}

/// Discards the free blocks, and those of the journal.
pub(crate) fn discard_unused(top: &OwnedFd) -> io::Result<()> {
    // SAFETY: the argument has the layout that the request reads and writes.
    unsafe { fitrim(top.as_raw_fd(), &mut [0, u64::MAX, 0]) }?;
    // SAFETY: the request reads one `u32`.
    Ok(unsafe { ext4_checkpoint(top.as_raw_fd(), &CHECKPOINT_FLAG_DISCARD) }.map(drop)?)
}
