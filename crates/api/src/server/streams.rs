//! The service's streams as gRPC streams, and the other way round.
//!
//! Nothing is read ahead: each is polled only while HTTP/2 has room for what it gives.

use std::{future::ready, sync::Arc};

use cubelet_sandbox_core::{
    Error, Result,
    adapter::{ByteStream, Input, Output, Process, Progress, PullProgress},
};
use cubelet_service::Caller;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, Streaming};
use tracing::Instrument;

use crate::status::to_status;

/// Reads the message that says what a stream of requests is about.
pub(super) async fn first<T>(requests: &mut Streaming<T>) -> Result<T, Status> {
    requests.message().await?.ok_or_else(|| to_status(Error::invalid("send at least one message")))
}

pub(super) fn no_start() -> Status {
    to_status(Error::invalid("the first message must be `start`"))
}

pub(super) enum Step<T> {
    Progress(PullProgress),
    Done(T),
}

/// Reports the progress of some work, then its result. Only the latest report on each layer is
/// kept, so the work never waits for the reader.
pub(super) fn with_progress<T: Send + 'static, F>(
    work: impl FnOnce(Progress) -> F,
) -> impl Stream<Item = Result<Step<T>>> + Send + 'static
where
    F: Future<Output = Result<T>> + Send + 'static,
{
    let unsent = watch::Sender::new(Vec::<PullProgress>::new());
    let reporter = unsent.clone();
    let work = work(Arc::new(move |report: PullProgress| {
        reporter.send_modify(|unsent| {
            match unsent.iter_mut().find(|earlier| earlier.layer == report.layer) {
                Some(earlier) => *earlier = report,
                None => unsent.push(report),
            }
        });
    }));
    let work = AbortOnDropHandle::new(tokio::spawn(Caller::inherit(work).in_current_span()));
    let batches = stream::unfold(Some((work, unsent)), |state| async move {
        let (mut work, unsent) = state?;
        let mut changes = unsent.subscribe();
        let done = tokio::select! {
            done = &mut work => Some(done.map_err(Error::internal).flatten().map(Step::Done)),
            _ = changes.wait_for(|unsent| !unsent.is_empty()) => None,
        };
        let next = done.is_none().then_some((work, unsent.clone()));
        let reports = unsent.send_replace(Vec::new()).into_iter().map(Step::Progress).map(Ok);
        Some((stream::iter(reports.chain(done)), next))
    });
    batches.flatten()
}

/// Feeds a process from `stdin` for as long as its output is held.
pub(super) fn attach(
    process: Process,
    stdin: impl Stream<Item = Result<Option<Vec<u8>>, Status>> + Send + Unpin + 'static,
) -> impl Stream<Item = Result<Output>> + Send {
    // A task of its own, so that input flows while output is held back.
    let feeding = tokio::spawn(feed(process.input, stdin).in_current_span());
    let failure = stream::once(AbortOnDropHandle::new(feeding))
        .filter_map(|fed| ready(fed.ok().and_then(Result::err).map(Err)));
    let output = process.output.map(Some).chain(stream::once(ready(None)));
    stream::select(output, failure.map(Some))
        .take_while(|item| ready(item.is_some()))
        .filter_map(ready)
}

async fn feed(
    mut input: Box<dyn Input>,
    mut stdin: impl Stream<Item = Result<Option<Vec<u8>>, Status>> + Unpin,
) -> Result<()> {
    while let Some(data) = stdin.try_next().await.map_err(unreadable)? {
        let data = data.ok_or_else(|| Error::invalid("after the start, send only stdin"))?;
        if let Err(error) = input.write(&data).await {
            // The output tells how the process ended, and must not be cut short by this.
            tracing::debug!(%error, "cannot write to a process");
            break;
        }
    }
    Ok(())
}

pub(super) fn unreadable(status: Status) -> Error {
    Error::invalid(format_args!("cannot read the request: {}", status.message()))
}

/// The bytes of an upload, given each part with its mark for the last one. A caller that hangs up
/// can look like one that has finished, so only the mark ends it well.
pub(super) fn upload(
    parts: impl Stream<Item = Result<(Vec<u8>, bool), Status>> + Send + 'static,
) -> ByteStream {
    let chunks = stream::try_unfold(Some(Box::pin(parts)), |parts| async move {
        let Some(mut parts) = parts else { return Ok(None) };
        match parts.try_next().await.map_err(unreadable)? {
            Some((data, last)) => Ok(Some((data, (!last).then_some(parts)))),
            None => Err(Error::invalid("the archive is cut short: no message had `last` set")),
        }
    });
    Box::pin(chunks.try_filter(|data| ready(!data.is_empty())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_upload_without_its_last_part_is_an_error() {
        let part = |last| Ok((b"ab".to_vec(), last));
        let whole = upload(stream::iter([part(false), part(true)]));
        assert_eq!(whole.try_concat().await.unwrap(), b"abab");
        let cut = upload(stream::iter([part(false), part(false)]));
        assert!(cut.try_concat().await.unwrap_err().message().contains("cut short"));
    }

    #[tokio::test]
    async fn unread_progress_is_merged_and_comes_before_the_result() {
        let steps = with_progress(|progress| async move {
            for done_bytes in 1..=1000 {
                let mut report = PullProgress::default();
                report.done_bytes = done_bytes;
                progress(report);
            }
            Ok("image")
        });
        let steps: Vec<_> = steps.try_collect().await.unwrap();
        assert!(matches!(
            &steps[..],
            [Step::Progress(PullProgress { done_bytes: 1000, .. }), Step::Done("image")]
        ));
    }
}
