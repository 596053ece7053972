//! The daemon's side of a process that it is attached to.

use async_trait::async_trait;
use cubelet_sandbox_core::{
    Error, ErrorKind, Result,
    adapter::{BoxStream, Input, Output, Process, ProcessId},
};
use futures_util::stream;
use tokio::{io::Interest, net::UnixStream, runtime::Handle};

use super::link::{Link, MONITOR, adopt_socket, unexpected};
use crate::{
    protocol::{Reply, Request},
    records::{SandboxDir, Socket},
    step::Step,
    wire::{self, Frame},
};

/// Makes a process of a monitor's [`Reply::Started`]. A container's first process comes with its
/// sandbox's directory: its input ends only on request, so that it outlasts a daemon that dies.
pub(super) fn attach(
    reply: Reply,
    mut link: Link,
    container_in: Option<SandboxDir>,
) -> Result<Process> {
    let Reply::Started(id) = reply else { return Err(unexpected(&reply)) };
    let socket = link.take_fd().map(adopt_socket).transpose()?;
    let farewell =
        container_in.filter(|_| socket.is_some()).map(|dir| (Handle::current(), dir, id));
    Ok(Process::new(id, Box::new(SocketInput { socket, farewell }), output_of(link)))
}

/// The input whose socket came with `reply`.
pub(super) fn input_of(reply: &Reply, mut link: Link) -> Result<Box<dyn Input>> {
    let socket = adopt_socket(link.take_fd().ok_or_else(|| unexpected(reply))?)?;
    Ok(Box::new(SocketInput { socket: Some(socket), farewell: None }))
}

/// The output and the exit code that follow a monitor's first reply.
pub(super) fn output_of(link: Link) -> BoxStream<Result<Output>> {
    let output = stream::unfold(Some(link), |link| async {
        let mut link = link?;
        let last = match link.frame().await {
            Ok(Some(Frame::Output(channel, data))) => {
                return Some((Ok(Output::Data(channel, data)), Some(link)));
            }
            Ok(Some(Frame::Message(Reply::Exit(code)))) => Ok(Output::Exit(code)),
            Ok(Some(Frame::Message(Reply::Failed(error)))) => Err(error),
            Ok(Some(Frame::Message(other))) => Err(unexpected(&other)),
            Ok(None) => Err(Error::new(ErrorKind::Unavailable, format_args!("{MONITOR} has died"))),
            Err(error) => Err(error),
        };
        Some((last, None))
    });
    Box::pin(futures_util::StreamExt::fuse(output))
}

struct SocketInput {
    /// `None` if the process takes no input, or no more.
    socket: Option<UnixStream>,
    farewell: Option<(Handle, SandboxDir, ProcessId)>,
}

#[async_trait]
impl Input for SocketInput {
    async fn write(&mut self, mut data: &[u8]) -> Result<()> {
        while let Some(socket) = self.socket.as_ref().filter(|_| !data.is_empty()) {
            match socket.async_io(Interest::WRITABLE, || wire::send(socket, data, &[])).await {
                Ok(sent) => data = &data[sent..],
                Err(error)
                    if matches!(error.raw_os_error(), Some(libc::EPIPE | libc::ECONNRESET)) =>
                {
                    self.socket = None;
                }
                Err(error) => return Err(error).step(|| "cannot write to the process"),
            }
        }
        Ok(())
    }
}

impl Drop for SocketInput {
    fn drop(&mut self) {
        let Some((runtime, dir, id)) = self.farewell.take() else { return };
        runtime.spawn(async move {
            let request = Request::EndInput(id);
            while let Err(error) = Link::call(&dir, Socket::Monitor, &request).await {
                tracing::warn!(%error, "cannot end a container's input");
                if error.kind() != ErrorKind::DeadlineExceeded {
                    break;
                }
                tokio::time::sleep(super::link::PATIENCE).await;
            }
        });
    }
}
