//! One round of waiting for file descriptors.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};

#[derive(Default)]
pub(super) struct Poller<'a>(Vec<PollFd<'a>>);

impl<'a> Poller<'a> {
    /// A hang-up is always reported, also with no flags.
    pub(super) fn watch(&mut self, fd: BorrowedFd<'a>, flags: PollFlags) {
        self.0.push(PollFd::from_borrowed_fd(fd, flags));
    }

    pub(super) fn wait(mut self, limit: Option<Duration>) -> io::Result<Ready> {
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        match poll(&mut self.0, limit.as_ref()) {
            Ok(_) | Err(Errno::INTR | Errno::NOMEM) => {}
            Err(errno) => return Err(errno.into()),
        }
        let ready = self.0.iter().filter(|fd| !fd.revents().is_empty());
        Ok(Ready(ready.map(|fd| fd.as_fd().as_raw_fd()).collect()))
    }
}

/// The descriptors that something happened to. A number may have been reused since, so this is a
/// hint to try an operation that does not block.
pub(super) struct Ready(Vec<RawFd>);

impl Ready {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn has(&self, fd: impl AsFd) -> bool {
        self.0.contains(&fd.as_fd().as_raw_fd())
    }
}
