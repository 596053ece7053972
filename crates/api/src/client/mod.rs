//! Calls a daemon.

mod connection;
mod streams;

use std::{future::ready, path::Path, sync::Arc, time::Duration};

use cubelet_engine::{
    Change, CreateRequest, Created, Destroyed, EventsRequest, Filter, ListRequest, LogsRequest,
    Page, SandboxRef, WaitFor,
};
use cubelet_sandbox_core::{
    Error, Event, Result, Sandbox, Signal,
    adapter::{
        BoxStream, ByteStream, Command, Image, Output, Process, ProcessId, Progress, TerminalSize,
    },
    log::{Channel, Entry},
};
use futures_util::{StreamExt, stream};
use http::Uri;

use self::{
    connection::Connection,
    streams::{answer, answers, next},
};
use crate::{
    convert::Wire,
    limits::MAX_MESSAGE,
    wire::{
        self, exec_request, exec_response::Event as ExecEvent, images_client::ImagesClient,
        pull_image_response::Event as PullEvent, run_request, run_response::Event as RunEvent,
        sandboxes_client::SandboxesClient,
    },
};

/// An answer can be larger than the request that it repeats.
const MAX_ANSWER: usize = 4 * MAX_MESSAGE;

/// A connection to a daemon. Its methods are those of [`cubelet_engine::Engine`], and fail with
/// the same errors, or with `Unavailable` if the daemon cannot be reached.
///
/// Clones share the connection. If it is lost, the next call makes a new one; no call is repeated.
#[derive(Clone, Debug)]
pub struct Client {
    sandboxes: SandboxesClient<Connection>,
    images: ImagesClient<Connection>,
}

fn read<M: Wire<W>, W>(wire: W) -> Result<M> {
    M::from_wire(wire).map_err(|invalid| {
        Error::internal(format_args!("cannot read the daemon's answer: {}", Error::from(invalid)))
    })
}

fn names(target: &SandboxRef) -> (String, String) {
    (target.namespace.clone(), target.name.clone())
}

impl Client {
    /// Connects to the daemon on a Unix socket. Fails with `Unavailable` if there is none.
    pub async fn connect(socket: impl AsRef<Path>) -> Result<Self> {
        let connection = Connection::open(socket.as_ref()).await?;
        let origin = Uri::from_static("http://localhost");
        Ok(Self {
            sandboxes: SandboxesClient::with_origin(connection.clone(), origin.clone())
                .max_decoding_message_size(MAX_ANSWER),
            images: ImagesClient::with_origin(connection, origin)
                .max_decoding_message_size(MAX_ANSWER),
        })
    }

    /// Makes a sandbox, and returns once its containers have started.
    pub async fn create(&self, request: CreateRequest) -> Result<Created> {
        if request.progress.is_some() {
            return Ok(self.start(request, true).await?.0);
        }
        let request: wire::CreateRequest = request.to_wire();
        read(answer(self.sandboxes.clone().create(request).await)?)
    }

    /// Makes a sandbox, attached to its first container from the first byte.
    pub async fn run(&self, request: CreateRequest) -> Result<(Created, Process)> {
        let (created, process) = self.start(request, false).await?;
        Ok((created, process.ok_or_else(|| Error::internal("the daemon did not attach"))?))
    }

    async fn start(
        &self,
        request: CreateRequest,
        detach: bool,
    ) -> Result<(Created, Option<Process>)> {
        let wire::CreateRequest { metadata, spec, terminal_size } = request.to_wire();
        let start = wire::RunStart { metadata, spec, terminal_size, detach };
        let (requests, stdin, call) = streams::requests(
            wire::RunRequest { message: Some(run_request::Message::Start(start)) },
            |data| wire::RunRequest { message: Some(run_request::Message::Stdin(data)) },
        );
        let mut answers = answer(self.sandboxes.clone().run(requests).await)?;
        let started = loop {
            match (next(&mut answers).await?.event, &request.progress) {
                (Some(RunEvent::Started(started)), _) => break started,
                (Some(RunEvent::Progress(report)), Some(progress)) => progress(read(report)?),
                _ => {}
            }
        };
        let created = read(started.created)?;
        let Some(id) = started.process_id else {
            // Read to the end, or the server would see a cancelled call.
            let _ = answers.message().await;
            return Ok((created, None));
        };
        let output = streams::output(answers, call, |answer| match answer.event? {
            RunEvent::Stdout(data) => Some(Output::Data(Channel::Stdout, data)),
            RunEvent::Stderr(data) => Some(Output::Data(Channel::Stderr, data)),
            RunEvent::ExitCode(code) => Some(Output::Exit(code)),
            RunEvent::Progress(_) | RunEvent::Started(_) => None,
        });
        Ok((created, Some(Process::new(ProcessId(id), Box::new(stdin), output))))
    }

    /// Reads one sandbox.
    pub async fn get(&self, target: &SandboxRef) -> Result<Arc<Sandbox>> {
        let (namespace, name) = names(target);
        read(answer(self.sandboxes.clone().get(wire::GetRequest { namespace, name }).await)?)
    }

    /// Reads one page of sandboxes.
    pub async fn list(&self, request: &ListRequest) -> Result<Page> {
        let request: wire::ListRequest = request.to_wire();
        read(answer(self.sandboxes.clone().list(request).await)?)
    }

    /// Reports what changes after a revision. `None` starts by adding all that exist.
    pub async fn watch(
        &self,
        filter: Filter,
        from_revision: Option<u64>,
    ) -> Result<BoxStream<Result<Change>>> {
        let request = wire::WatchRequest { filter: filter.to_wire(), from_revision };
        answers(self.sandboxes.clone().watch(request).await, read)
    }

    /// Waits until a sandbox is ready, has ended, or is gone.
    pub async fn wait(&self, target: &SandboxRef, until: WaitFor) -> Result<Option<Arc<Sandbox>>> {
        let (namespace, name) = names(target);
        let request = wire::WaitRequest { namespace, name, until: until.to_wire() };
        read(answer(self.sandboxes.clone().wait(request).await)?.sandbox)
    }

    /// Stops and deletes a sandbox, and returns once it is gone. A `grace` of zero kills at once.
    /// An unknown name is no error.
    pub async fn destroy(&self, target: &SandboxRef, grace: Option<Duration>) -> Result<Destroyed> {
        let (namespace, name) = names(target);
        let request = wire::DestroyRequest { namespace, name, grace: grace.to_wire() };
        read(answer(self.sandboxes.clone().destroy(request).await)?)
    }

    /// Ends a sandbox for good, but keeps its record and logs.
    pub async fn stop(&self, target: &SandboxRef, grace: Option<Duration>) -> Result<Arc<Sandbox>> {
        let (namespace, name) = names(target);
        let request = wire::StopRequest { namespace, name, grace: grace.to_wire() };
        read(answer(self.sandboxes.clone().stop(request).await)?)
    }

    /// Freezes a sandbox's processes.
    pub async fn pause(&self, target: &SandboxRef) -> Result<Arc<Sandbox>> {
        let (namespace, name) = names(target);
        read(answer(self.sandboxes.clone().pause(wire::PauseRequest { namespace, name }).await)?)
    }

    /// Thaws a sandbox's processes.
    pub async fn resume(&self, target: &SandboxRef) -> Result<Arc<Sandbox>> {
        let (namespace, name) = names(target);
        read(answer(self.sandboxes.clone().resume(wire::ResumeRequest { namespace, name }).await)?)
    }

    /// Starts a command in a container, or in the first one if `container` is empty.
    pub async fn exec(
        &self,
        target: &SandboxRef,
        container: &str,
        command: &Command,
    ) -> Result<Process> {
        let ((namespace, name), container) = (names(target), container.to_owned());
        let start = wire::ExecStart { namespace, name, container, command: command.to_wire() };
        let (requests, stdin, call) = streams::requests(
            wire::ExecRequest { message: Some(exec_request::Message::Start(start)) },
            |data| wire::ExecRequest { message: Some(exec_request::Message::Stdin(data)) },
        );
        let mut answers = answer(self.sandboxes.clone().exec(requests).await)?;
        let started = loop {
            if let Some(ExecEvent::Started(started)) = next(&mut answers).await?.event {
                break started;
            }
        };
        let output = streams::output(answers, call, |answer| match answer.event? {
            ExecEvent::Stdout(data) => Some(Output::Data(Channel::Stdout, data)),
            ExecEvent::Stderr(data) => Some(Output::Data(Channel::Stderr, data)),
            ExecEvent::ExitCode(code) => Some(Output::Exit(code)),
            ExecEvent::Started(_) => None,
        });
        Ok(Process::new(ProcessId(started.process_id), Box::new(stdin), output))
    }

    /// Signals a process of [`Client::run`] or [`Client::exec`].
    pub async fn signal(
        &self,
        target: &SandboxRef,
        process: ProcessId,
        signal: Signal,
    ) -> Result<()> {
        let ((namespace, name), signal) = (names(target), signal.to_wire());
        let request = wire::SignalRequest { namespace, name, process_id: process.0, signal };
        answer(self.sandboxes.clone().signal(request).await).map(drop)
    }

    /// Resizes a process's terminal.
    pub async fn resize(
        &self,
        target: &SandboxRef,
        process: ProcessId,
        size: TerminalSize,
    ) -> Result<()> {
        let ((namespace, name), size) = (names(target), size.to_wire());
        let request = wire::ResizeRequest { namespace, name, process_id: process.0, size };
        answer(self.sandboxes.clone().resize(request).await).map(drop)
    }

    /// Reads a container's output, in batches.
    pub async fn logs(
        &self,
        target: &SandboxRef,
        request: &LogsRequest,
    ) -> Result<BoxStream<Result<Vec<Entry>>>> {
        let (namespace, name) = names(target);
        let request = wire::LogsRequest {
            namespace,
            name,
            container: request.container.clone(),
            follow: request.follow,
            previous: request.previous,
            tail: request.tail,
            since: request.since.to_wire(),
        };
        answers(self.sandboxes.clone().logs(request).await, |batch| read(batch.entries))
    }

    /// Packs a path of a container as a tar archive.
    pub async fn copy_out(
        &self,
        target: &SandboxRef,
        container: &str,
        path: &str,
    ) -> Result<ByteStream> {
        let ((namespace, name), container) = (names(target), container.to_owned());
        let request = wire::CopyOutRequest { namespace, name, container, path: path.to_owned() };
        answers(self.sandboxes.clone().copy_out(request).await, |part| Ok(part.data))
    }

    /// Unpacks a tar archive in a container, as `cp -r` would.
    pub async fn copy_in(
        &self,
        target: &SandboxRef,
        container: &str,
        path: &str,
        archive: ByteStream,
    ) -> Result<()> {
        let ((namespace, name), container) = (names(target), container.to_owned());
        let blank = wire::CopyInRequest::default;
        let first =
            wire::CopyInRequest { namespace, name, container, path: path.into(), ..blank() };
        let mut sandboxes = self.sandboxes.clone();
        let copied = streams::upload(archive, |parts| {
            let parts =
                parts.map(move |(data, last)| wire::CopyInRequest { data, last, ..blank() });
            sandboxes.copy_in(stream::once(ready(first)).chain(parts).boxed())
        });
        copied.await.map(drop)
    }

    /// Reads recent events and, if asked, new ones.
    pub async fn events(&self, request: &EventsRequest) -> Result<BoxStream<Result<Event>>> {
        let request: wire::EventsRequest = request.to_wire();
        answers(self.sandboxes.clone().events(request).await, read)
    }

    /// Asks the registry for an image.
    pub async fn pull_image(&self, reference: &str, progress: Progress) -> Result<Image> {
        let request = wire::PullImageRequest { reference: reference.to_owned() };
        let mut answers = answer(self.images.clone().pull_image(request).await)?;
        loop {
            match next(&mut answers).await?.event {
                Some(PullEvent::Progress(report)) => progress(read(report)?),
                Some(PullEvent::Image(image)) => {
                    let _ = answers.message().await;
                    return read(image);
                }
                None => {}
            }
        }
    }

    /// Imports a tar archive, which may be compressed, of an OCI layout or from `docker save`.
    /// `name` replaces the name that is in it.
    pub async fn import_image(
        &self,
        archive: ByteStream,
        name: Option<&str>,
    ) -> Result<Vec<Image>> {
        let mut name = name.map(str::to_owned);
        let mut images = self.images.clone();
        let imported = streams::upload(archive, |parts| {
            let part =
                move |(data, last)| wire::ImportImageRequest { name: name.take(), data, last };
            images.import_image(parts.map(part).boxed())
        });
        read(imported.await?.images)
    }

    /// Every image.
    pub async fn images(&self) -> Result<Vec<Image>> {
        read(answer(self.images.clone().list_images(wire::ListImagesRequest {}).await)?.images)
    }

    /// Removes a name or, given an ID, every name of that image.
    pub async fn remove_image(&self, reference: &str) -> Result<()> {
        let request = wire::RemoveImageRequest { reference: reference.to_owned() };
        answer(self.images.clone().remove_image(request).await).map(drop)
    }
}
