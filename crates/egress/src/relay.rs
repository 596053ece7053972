//! Copies bytes both ways between a client and a server.

use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{Stream, redact::Redactor};

const FIRST_BUFFER: usize = 2 << 10;
const SMALL_BUFFER: usize = 16 << 10;
const LARGE_BUFFER: usize = 256 << 10;

/// `redactor` is for what the server sends.
pub(crate) async fn relay(
    client: impl Stream,
    server: impl Stream,
    redactor: Option<Redactor>,
    has_large_buffers: bool,
) -> io::Result<()> {
    let ((from_client, to_client), (from_server, to_server)) =
        (io::split(client), io::split(server));
    let max = if has_large_buffers { LARGE_BUFFER } else { SMALL_BUFFER };
    tokio::try_join!(
        copy(from_client, to_server, None, max),
        copy(from_server, to_client, redactor, max)
    )
    .map(drop)
}

/// The buffer grows only while it is filled, so that a quiet stream costs little.
async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut redactor: Option<Redactor>,
    max: usize,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(FIRST_BUFFER);
    while from.read_buf(&mut buffer).await? > 0 {
        match &mut redactor {
            Some(redactor) => to.write_all(&redactor.push(&buffer)).await?,
            None => to.write_all(&buffer).await?,
        }
        to.flush().await?;
        if buffer.len() == buffer.capacity() && buffer.len() < max {
            buffer = Vec::with_capacity(buffer.len() * 2);
        }
        buffer.clear();
    }
    to.write_all(&redactor.map(|mut it| it.finish()).unwrap_or_default()).await?;
    to.shutdown().await
}
