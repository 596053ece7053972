//! Reads containers' log files.

mod file;
mod watcher;

use std::path::{Path, PathBuf};

use cubelet_sandbox_core::{Context, Result, adapter::BoxStream, log::Entry};
use futures_util::{FutureExt, future::BoxFuture, stream};

pub(crate) use self::watcher::Watcher;
use self::{file::LogFile, watcher::Subscription};
use crate::{LogsRequest, blocking};

/// What keeps a reader going past the end of the file.
struct Follow {
    growth: Subscription,
    ended: BoxFuture<'static, Result<()>>,
}

/// The entries of a log. With `ended`, the stream goes on until that resolves.
pub(crate) async fn read(
    path: PathBuf,
    request: &LogsRequest,
    watcher: &Watcher,
    ended: Option<BoxFuture<'static, Result<()>>>,
) -> Result<BoxStream<Result<Vec<Entry>>>> {
    let doing = format!("cannot read {}", path.display());
    let (opened, tail, since) = (path.clone(), request.tail, request.since);
    let Some(mut file) = blocking(move || LogFile::open(&opened, tail)).await.context(|| &doing)?
    else {
        return Ok(Box::pin(stream::empty()));
    };
    let follow = match ended {
        Some(ended) => {
            watcher.subscribe(&path).context(|| &doing)?.map(|growth| Follow { growth, ended })
        }
        None => None,
    };
    if follow.is_none() {
        file.stop_at_current_end().context(|| &doing)?;
    }
    Ok(Box::pin(stream::try_unfold((file, follow), move |(mut file, mut follow)| async move {
        loop {
            let entries;
            (file, entries) =
                blocking(move || Ok((file.next_entries()?, file))).await.map(|(a, b)| (b, a))?;
            match (entries, &mut follow) {
                (Some(mut entries), _) => {
                    entries.retain(|entry| since.is_none_or(|since| entry.time >= since));
                    if !entries.is_empty() {
                        return Ok(Some((entries, (file, follow))));
                    }
                }
                (None, None) => return Ok(None),
                // All output is in the file before the end is known, so one more pass has it all.
                (None, Some(Follow { growth, ended })) => tokio::select! {
                    () = growth.next() => {}
                    ended = ended.map(|ended| ended.map(|()| None)) => follow = ended?,
                },
            }
        }
    })))
}

/// The text of a log's last lines, cut to its last `max_bytes`.
pub(crate) fn last_bytes(path: &Path, lines: u64, max_bytes: usize) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    let Some(mut file) = LogFile::open(path, Some(lines))? else { return Ok(text) };
    file.skip_to_last(max_bytes as u64 + 2 * file::MAX_LINE as u64)?;
    while let Some(entries) = file.next_entries()? {
        text.extend(entries.into_iter().flat_map(|entry| entry.data));
    }
    Ok(text.split_off(text.len().saturating_sub(max_bytes)))
}
