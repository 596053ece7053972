//! Bridges streams of bytes and files, or code that blocks on `Read` or `Write`.

use std::{
    fs::{self, File},
    io::{self, Cursor, IsTerminal, Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

pub(crate) use cubelet_build_context::from_writer;
use cubelet_sandbox_core::{Context, Error, Result, adapter::ByteStream, log::Channel};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::task;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::{Outcome, attach, output};

/// The mode of an exported image, before the umask.
pub(crate) const IMAGE_MODE: u32 = 0o666;

/// Runs `read` over a stream on another thread. The stream's own error takes precedence.
pub(crate) async fn to_reader(
    bytes: ByteStream,
    read: impl FnOnce(&mut dyn Read) -> Result<()> + Send + 'static,
) -> Result<()> {
    let (fail, failure) = std::sync::mpsc::channel();
    let chunks = bytes.map_ok(Cursor::new).map_err(move |error| {
        let _ = fail.send(error.clone());
        io::Error::other(error)
    });
    let mut reader = SyncIoBridge::new(StreamReader::new(chunks));
    let done = task::spawn_blocking(move || {
        read(&mut reader)?;
        // An error can follow the archive's end.
        Ok(io::copy(&mut reader, &mut io::sink()).map(drop)?)
    });
    let done = done.await.map_err(Error::internal)?;
    failure.try_recv().map_or(done, Err)
}

pub(crate) fn from_stdin() -> Result<ByteStream> {
    if io::stdin().is_terminal() {
        return Err(Error::invalid("standard input is a terminal; pipe an archive in"));
    }
    Ok(attach::stdin())
}

/// Reads what is to be imported from a file or, for `-`, from standard input.
pub(crate) fn read_from(file: PathBuf) -> Result<ByteStream> {
    if file == Path::new("-") {
        return from_stdin();
    }
    Ok(from_writer(move |to| {
        let sent = File::open(&file).and_then(|mut file| io::copy(&mut file, to));
        sent.map(drop).context(|| format!("cannot import {}", file.display()))
    }))
}

pub(crate) async fn to_stdout(mut bytes: ByteStream) -> Outcome {
    while let Some(data) = bytes.try_next().await? {
        output::write(Channel::Stdout, &data)?;
    }
    Ok(())
}

/// Fails now if the stream's first item is an error, before the other side is touched.
pub(crate) async fn fail_early(mut bytes: ByteStream) -> Result<ByteStream> {
    let Some(first) = bytes.try_next().await? else { return Ok(stream::empty().boxed()) };
    Ok(stream::iter([Ok(first)]).chain(bytes).boxed())
}

/// Writes an export to a file or, for `-`, to standard output. A new file gets `mode`.
pub(crate) async fn write_to(
    file: &Path,
    mode: u32,
    start: impl Future<Output = Result<ByteStream>>,
) -> Outcome {
    if file != Path::new("-") {
        return Ok(save(start, file, mode).await?);
    } else if io::stdout().is_terminal() {
        return Err(Error::invalid("standard output is a terminal; name a file").into());
    }
    to_stdout(start.await?).await
}

/// Writes an export to a file. A bad path fails before the packing begins, and a refused export
/// leaves the file as it was.
async fn save(
    start: impl Future<Output = Result<ByteStream>>,
    path: &Path,
    mode: u32,
) -> Result<()> {
    let writing = || format!("cannot write {}", path.display());
    let is_new = path.symlink_metadata().is_err();
    let file = File::options().write(true).create(true).truncate(false).mode(mode).open(path);
    let mut file = file.context(writing)?;
    let copy = async {
        let mut archive = start.await?;
        if file.metadata().is_ok_and(|file| file.is_file()) {
            file.set_len(0).context(writing)?;
        }
        while let Some(data) = archive.try_next().await? {
            file.write_all(&data).context(writing)?;
        }
        Ok(())
    };
    copy.await.inspect_err(|_| {
        if is_new {
            let _ = fs::remove_file(path);
        }
    })
}
