//! Files as tar archives, for copies into and out of a container.
//!
//! Both directions walk by file descriptor and follow no link on the way, so a tree that changes
//! under them cannot lead them elsewhere. Memory grows with a tree's depth alone.

mod destination;
#[cfg(test)]
mod fuzzed;
mod pack;
mod unpack;

use rustix::fs::OFlags;

pub use self::{
    pack::pack,
    unpack::{unpack, unpack_for},
};

/// The most levels of directories. Each holds a file descriptor.
const MAX_DEPTH: usize = 256;
/// The permissions that a copy keeps: all but the set-ID bits.
const KEPT_MODE: u32 = 0o1777;
const BUFFER_BYTES: usize = 64 * 1024;

const OPEN_DIRECTORY: OFlags =
    OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
