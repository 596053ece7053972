//! The `Builds` service. The context stays with the caller, who is asked for its files.

use std::{future::ready, sync::Arc};

use cubelet_sandbox_core::{Error, ErrorKind, Result, adapter::ByteStream};
use cubelet_service::{BuildContext, BuildEvent, BuildLog, Caller, ContextArchive, FileSelection};
use futures_util::{TryStreamExt, stream};
use tokio::sync::{Mutex, OwnedMutexGuard, mpsc};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Streaming};
use tracing::Instrument;

use super::{
    handler::{Answers, Handler, Reply},
    streams,
};
use crate::{
    convert::{Wire, field},
    status::to_status,
    wire::{self, build_request::Request as Sent, build_response::Response, builds_server::Builds},
};

#[async_trait::async_trait]
impl Builds for Handler {
    type BuildStream = Answers<wire::BuildResponse>;

    async fn build(
        &self,
        request: Request<Streaming<wire::BuildRequest>>,
    ) -> Reply<Self::BuildStream> {
        let none = || to_status(Error::new(ErrorKind::Unimplemented, "this server has no builder"));
        let (builds, mut requests) = (self.builds.clone().ok_or_else(none)?, request.into_inner());
        let Some(Sent::Start(start)) = streams::first(&mut requests).await?.request else {
            return Err(to_status(Error::invalid("the first message has to be `start`")));
        };
        let request = field("start", start)?;

        // The builder limits a build's log, and so what waits here for a slow reader.
        let (outbox, responses) = mpsc::unbounded_channel();
        let inbox = Arc::new(Mutex::new(Inbox { requests, is_mid_answer: false }));
        let context = Arc::new(RemoteContext { outbox: outbox.clone(), inbox });
        let events = outbox.clone();
        let log: BuildLog = Arc::new(move |event: BuildEvent| {
            let _ = events.send(Ok(Response::Event(event.to_wire())));
        });
        let build = async move {
            let image = builds.build(request, context, log).await;
            let _ = outbox.send(image.map(|image| Response::Image(image.to_wire())));
        };
        let build = AbortOnDropHandle::new(tokio::spawn(Caller::inherit(build).in_current_span()));
        self.reply_stream(stream::try_unfold(Some((responses, build)), |state| async move {
            let Some((mut responses, build)) = state else { return Ok(None) };
            let lost = || Err(Error::internal("the build has ended with no result"));
            let response = responses.recv().await.unwrap_or_else(lost)?;
            let rest = (!matches!(response, Response::Image(_))).then_some((responses, build));
            Ok(Some((wire::BuildResponse { response: Some(response) }, rest)))
        }))
    }
}

/// The caller's answers.
struct Inbox {
    requests: Streaming<wire::BuildRequest>,
    is_mid_answer: bool,
}

impl Inbox {
    async fn next(&mut self) -> Result<wire::ContextAnswer> {
        let request = self.requests.message().await.map_err(streams::unreadable)?;
        let Some(Sent::Answer(answer)) = request.and_then(|it| it.request) else {
            return Err(Error::invalid("the client has not answered for the build's context"));
        };
        self.is_mid_answer = !answer.last && answer.error.is_empty();
        if answer.error.is_empty() { Ok(answer) } else { Err(Error::precondition(answer.error)) }
    }
}

#[derive(Clone)]
struct RemoteContext {
    outbox: mpsc::UnboundedSender<Result<Response>>,
    inbox: Arc<Mutex<Inbox>>,
}

impl RemoteContext {
    /// Asks once the last question has had all of its answer, which its asker may have left unread.
    async fn ask(&self, question: Response) -> Result<OwnedMutexGuard<Inbox>> {
        let mut inbox = self.inbox.clone().lock_owned().await;
        while inbox.is_mid_answer {
            inbox.next().await?;
        }
        inbox.is_mid_answer = true;
        let _ = self.outbox.send(Ok(question));
        Ok(inbox)
    }
}

#[async_trait::async_trait]
impl BuildContext for RemoteContext {
    async fn select(&self, selection: FileSelection) -> Result<Vec<ContextArchive>> {
        let mut inbox = self.ask(Response::Select(selection.to_wire())).await?;
        let answer = inbox.next().await?;
        if !answer.last {
            return Err(Error::invalid("answer a `select` in one message, with `last` set"));
        }
        Ok(field("archives", answer.archives)?)
    }

    async fn open(&self, key: &str) -> Result<ByteStream> {
        let (context, question) = (self.clone(), Response::Read(key.to_owned()));
        // Asked at the first read, since a step may open several archives before it reads any.
        let parts = stream::once(async move {
            let inbox = context.ask(question).await?;
            Ok::<_, Error>(stream::try_unfold(Some(inbox), |inbox| async move {
                let Some(mut inbox) = inbox else { return Ok::<_, Error>(None) };
                let answer = inbox.next().await?;
                Ok(Some((answer.data, (!answer.last).then_some(inbox))))
            }))
        });
        Ok(Box::pin(parts.try_flatten().try_filter(|data| ready(!data.is_empty()))))
    }
}
