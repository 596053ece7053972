//! The daemon's end of a connection to a monitor.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    time::Duration,
};

use cubelet_sandbox_core::{Error, ErrorKind, Result};
use rustix::{
    io::Errno,
    net::{RecvFlags, recv},
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{io::Interest, net::UnixStream};

use crate::{
    protocol::{Reply, Request},
    records::{SandboxDir, Socket},
    step::Step,
    wire::{self, Frame, Inbox},
};

/// How long a monitor, the launcher or the kernel has for one step.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);

/// Gives `work` [`PATIENCE`]. Running out of it proves nothing about what was asked.
pub(super) async fn in_time<T>(who: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(PATIENCE, work).await.unwrap_or_else(|_| Err(too_slow(who)))
}

pub(super) fn too_slow(who: &str) -> Error {
    Error::new(
        ErrorKind::DeadlineExceeded,
        format_args!("{who} did not answer in {} s: try again", PATIENCE.as_secs()),
    )
}

pub(super) const MONITOR: &str = "the sandbox's monitor";

pub(super) fn unexpected(reply: &Reply) -> Error {
    Error::internal(format_args!("{MONITOR} gave an answer out of turn: {reply:?}"))
}

pub(super) struct Link {
    socket: UnixStream,
    inbox: Inbox,
}

impl Link {
    /// A link, and its other end for a process that blocks on it.
    pub(super) fn pair() -> Result<(Self, OwnedFd)> {
        let make = || {
            let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
            ours.set_nonblocking(true)?;
            io::Result::Ok((UnixStream::from_std(ours)?, theirs))
        };
        let (socket, theirs) = make().step(|| "cannot make a socket")?;
        Ok((Self { socket, inbox: Inbox::default() }, theirs.into()))
    }

    /// A link on a socket that came with a reply.
    pub(super) fn adopt(socket: OwnedFd) -> Result<Self> {
        Ok(Self { socket: adopt_socket(socket)?, inbox: Inbox::default() })
    }

    /// `None` if there is no monitor: its socket listens exactly while one exists or is about to.
    pub(super) async fn connect(dir: &SandboxDir, socket: Socket) -> Result<Option<Self>> {
        let connected = async {
            let (_dir, path) = dir.socket_path(socket)?;
            UnixStream::connect(path).await
        };
        match connected.await {
            Ok(socket) => Ok(Some(Self { socket, inbox: Inbox::default() })),
            Err(error) if is_gone(&error) => Ok(None),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(too_slow(MONITOR)),
            Err(error) => Err(error).step(|| format!("cannot reach {MONITOR}")),
        }
    }

    /// Sends a request and awaits its first reply. `None` if there is no monitor, or it has ended.
    pub(super) async fn call(
        dir: &SandboxDir,
        socket: Socket,
        request: &Request,
    ) -> Result<Option<(Reply, Self)>> {
        in_time(MONITOR, async {
            let Some(mut link) = Self::connect(dir, socket).await? else { return Ok(None) };
            link.send(request, &[]).await?;
            Ok(link.reply().await?.map(|reply| (reply, link)))
        })
        .await
    }

    /// A peer that has gone is no error here: the next read finds that out.
    pub(super) async fn send(&self, message: &impl Serialize, fds: &[OwnedFd]) -> Result<()> {
        self.send_frame(&wire::message(message)?, fds).await.map(drop)
    }

    /// Returns false if the peer has gone.
    pub(super) async fn send_frame(&self, mut rest: &[u8], fds: &[OwnedFd]) -> Result<bool> {
        let mut fds: Vec<_> = fds.iter().map(OwnedFd::as_fd).collect();
        while !rest.is_empty() {
            let send = || wire::send(&self.socket, rest, &fds);
            match self.socket.async_io(Interest::WRITABLE, send).await {
                Ok(sent) => rest = &rest[sent..],
                Err(error) if is_gone(&error) => return Ok(false),
                Err(error) => return Err(error).step(|| "cannot send a request"),
            }
            fds.clear();
        }
        Ok(true)
    }

    /// `None` at the end. This can be dropped and called again.
    pub(super) async fn frame<T: DeserializeOwned>(&mut self) -> Result<Option<Frame<T>>> {
        loop {
            if let Some(frame) = self.inbox.take()? {
                return Ok(Some(frame));
            }
            let filled = self.socket.async_io(Interest::READABLE, || self.inbox.fill(&self.socket));
            if !filled.await.step(|| "cannot receive an answer")? {
                return Ok(None);
            }
        }
    }

    /// The next reply, with a failure as an error. `None` at the end.
    pub(super) async fn reply(&mut self) -> Result<Option<Reply>> {
        match self.frame().await? {
            Some(Frame::Message(Reply::Failed(error))) => Err(error),
            Some(Frame::Message(reply)) => Ok(Some(reply)),
            Some(Frame::Output(..)) => Err(Error::internal("output came out of turn")),
            None => Ok(None),
        }
    }

    /// Whether a peer that has nothing to say has gone.
    pub(super) fn has_hung_up(&self) -> bool {
        !matches!(recv(&self.socket, &mut [0], RecvFlags::PEEK), Err(Errno::AGAIN))
    }

    /// The descriptor that came with the last reply.
    pub(super) fn take_fd(&mut self) -> Option<OwnedFd> {
        self.inbox.take_fds().pop()
    }
}

pub(super) fn adopt_socket(socket: OwnedFd) -> Result<UnixStream> {
    let socket = std::os::unix::net::UnixStream::from(socket);
    (socket.set_nonblocking(true).and_then(|()| UnixStream::from_std(socket)))
        .step(|| "cannot take over a socket")
}

fn is_gone(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(error.kind(), NotFound | ConnectionRefused | ConnectionReset | BrokenPipe)
}
