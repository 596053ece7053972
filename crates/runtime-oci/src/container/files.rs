//! The worker that carries out one file operation, and speaks of it with the daemon directly.

use std::{
    io::{self, Cursor, Read, Write},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::net::UnixStream,
    },
};

use cubelet_guest::FileCaller;
use cubelet_sandbox_core::{
    Error, ErrorKind, Result,
    adapter::{FileOperation, FileReply},
    log::Channel,
};

use super::{
    announce_ready,
    privileges::{self, Privileges},
};
use crate::{
    protocol::{FileMessage, Flush},
    step::{Step, from_user_io},
    sys,
    wire::{self, Frame, Inbox},
};

/// Like a copy's worker, it stays outside the PID namespace, out of the container's reach.
pub(super) fn serve(
    user: &str,
    operation: &FileOperation,
    privileges: &Privileges,
    monitor: &UnixStream,
) -> Result<i32> {
    let account = privileges::log_in(user)?;
    privileges::become_user(&account, privileges)?;
    rustix::thread::set_no_new_privs(true).step(|| "cannot set no_new_privs")?;
    let _ = rustix::thread::set_name(c"cubelet-files");
    let (socket, theirs) = UnixStream::pair().step(|| "cannot make a socket")?;
    announce_ready(monitor, vec![theirs.into()])?;
    sys::close_all_but(&[socket.as_raw_fd()]).step(|| "cannot close files")?;

    let mut daemon =
        Daemon { socket, inbox: Inbox::default(), content: Cursor::default(), is_flushed: false };
    let outcome = cubelet_guest::serve_files(&account, operation, &mut daemon).map_err(classify);
    Ok(i32::from(wire::send_message(&daemon.socket, &FileMessage::End(outcome), &[]).is_err()))
}

fn classify(error: io::Error) -> Error {
    use io::ErrorKind::*;

    let kind = match error.kind() {
        AlreadyExists => ErrorKind::AlreadyExists,
        InvalidFilename | DirectoryNotEmpty => ErrorKind::InvalidArgument,
        FileTooLarge => ErrorKind::ResourceExhausted,
        _ => return from_user_io(error),
    };
    Error::new(kind, error)
}

struct Daemon {
    socket: UnixStream,
    inbox: Inbox,
    content: Cursor<Vec<u8>>,
    is_flushed: bool,
}

impl Daemon {
    fn receive(&mut self) -> io::Result<Frame<Flush>> {
        loop {
            if let Some(frame) = self.inbox.take().map_err(io::Error::other)? {
                return Ok(frame);
            }
            if !self.inbox.fill(&self.socket)? {
                return Err(io::Error::new(io::ErrorKind::BrokenPipe, "the caller hung up"));
            }
        }
    }
}

impl Read for Daemon {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.is_flushed && self.content.position() == self.content.get_ref().len() as u64 {
            match self.receive()? {
                Frame::Output(_, data) => self.content = Cursor::new(data),
                Frame::Message(Flush) => self.is_flushed = true,
            }
        }
        self.content.read(buffer)
    }
}

impl AsFd for Daemon {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl FileCaller for Daemon {
    fn reply(&mut self, reply: FileReply) -> io::Result<()> {
        self.socket.write_all(&match reply {
            FileReply::Data(data) => wire::output(Channel::Stdout, &data),
            other => wire::message(&FileMessage::Reply(other)).map_err(io::Error::other)?,
        })
    }

    fn await_flush(&mut self) -> io::Result<()> {
        self.receive().map(drop)
    }
}
