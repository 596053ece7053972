//! Calls of the `Sandboxes` service.

use std::{future::ready, sync::Arc, time::Duration};

use cubelet_engine::{
    Change, CreateRequest, Created, Destroyed, EventsRequest, Filter, ListRequest, LogsRequest,
    Page, SandboxRef, WaitFor,
};
use cubelet_sandbox_core::{
    Error, Event, Result, Sandbox, Signal,
    adapter::{BoxStream, ByteStream, Command, Output, Process, ProcessId, TerminalSize},
    log::{Channel, Entry},
};
use futures_util::{StreamExt, stream};

use super::{
    Client,
    connection::Connection,
    names, read,
    streams::{self, answer, answers, next},
};
use crate::{
    Changes,
    convert::Wire,
    wire::{
        self, exec_request, exec_response::Event as ExecEvent, run_request,
        run_response::Event as RunEvent, sandboxes_client::SandboxesClient,
    },
};

impl Client {
    fn sandboxes(&self) -> SandboxesClient<Connection> {
        stub!(self, SandboxesClient)
    }

    /// Makes a sandbox, and returns once its containers have started.
    pub async fn create(&self, request: CreateRequest) -> Result<Created> {
        if request.progress.is_some() {
            return Ok(self.start(request, true).await?.0);
        }
        let request: wire::CreateRequest = request.to_wire();
        read(answer(self.sandboxes().create(request).await)?)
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
        let wire::CreateRequest { metadata, spec, terminal_size, ready_within } = request.to_wire();
        let start = wire::RunStart { metadata, spec, terminal_size, detach, ready_within };
        let (requests, stdin, call) = streams::requests(
            wire::RunRequest { message: Some(run_request::Message::Start(start)) },
            |data| wire::RunRequest { message: Some(run_request::Message::Stdin(data)) },
        );
        let mut answers = answer(self.sandboxes().run(requests).await)?;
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
        read(answer(self.sandboxes().get(wire::GetRequest { namespace, name }).await)?)
    }

    /// Reads one page of sandboxes.
    pub async fn list(&self, request: &ListRequest) -> Result<Page> {
        let request: wire::ListRequest = request.to_wire();
        read(answer(self.sandboxes().list(request).await)?)
    }

    /// Reports what changes after a revision. `None` starts by adding all that exist.
    pub async fn watch(
        &self,
        filter: Filter,
        from_revision: Option<u64>,
    ) -> Result<BoxStream<Result<Change>>> {
        let request = wire::WatchRequest { filter: filter.to_wire(), from_revision };
        answers(self.sandboxes().watch(request).await, read)
    }

    /// Waits until a sandbox is ready, has ended, or is gone.
    pub async fn wait(&self, target: &SandboxRef, until: WaitFor) -> Result<Option<Arc<Sandbox>>> {
        let (namespace, name) = names(target);
        let request = wire::WaitRequest { namespace, name, until: until.to_wire() };
        read(answer(self.sandboxes().wait(request).await)?.sandbox)
    }

    /// Stops and deletes a sandbox, and returns once it is gone. A `grace` of zero kills at once.
    /// An unknown name is no error.
    pub async fn destroy(&self, target: &SandboxRef, grace: Option<Duration>) -> Result<Destroyed> {
        let (namespace, name) = names(target);
        let request = wire::DestroyRequest { namespace, name, grace: grace.to_wire() };
        read(answer(self.sandboxes().destroy(request).await)?)
    }

    /// Ends a sandbox for good, but keeps its record and logs.
    pub async fn stop(&self, target: &SandboxRef, grace: Option<Duration>) -> Result<Arc<Sandbox>> {
        let (namespace, name) = names(target);
        let request = wire::StopRequest { namespace, name, grace: grace.to_wire() };
        read(answer(self.sandboxes().stop(request).await)?)
    }

    /// Ends the processes of every sandbox, and returns how many sandboxes had some. Nothing starts
    /// until [`Client::undrain`] or a reboot.
    pub async fn drain(&self, grace: Option<Duration>) -> Result<usize> {
        let request = wire::DrainRequest { grace: grace.to_wire() };
        Ok(answer(self.sandboxes().drain(request).await)?.ended as usize)
    }

    /// Lets sandboxes run again after a drain.
    pub async fn undrain(&self) -> Result<()> {
        answer(self.sandboxes().undrain(wire::UndrainRequest {}).await).map(drop)
    }

    /// Freezes a sandbox's processes.
    pub async fn pause(&self, target: &SandboxRef) -> Result<Arc<Sandbox>> {
        let (namespace, name) = names(target);
        read(answer(self.sandboxes().pause(wire::PauseRequest { namespace, name }).await)?)
    }

    /// Thaws a sandbox's processes.
    pub async fn resume(&self, target: &SandboxRef) -> Result<Arc<Sandbox>> {
        let (namespace, name) = names(target);
        read(answer(self.sandboxes().resume(wire::ResumeRequest { namespace, name }).await)?)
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
        let mut answers = answer(self.sandboxes().exec(requests).await)?;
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
        answer(self.sandboxes().signal(request).await).map(drop)
    }

    /// Changes a sandbox in place, wholly or not at all, and answers once that is done and durable.
    pub async fn update(&self, target: &SandboxRef, changes: &Changes) -> Result<Arc<Sandbox>> {
        let (namespace, name) = names(target);
        let request = wire::UpdateRequest { namespace, name, changes: changes.to_wire() };
        read(answer(self.sandboxes().update(request).await)?)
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
        answer(self.sandboxes().resize(request).await).map(drop)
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
        answers(self.sandboxes().logs(request).await, |batch| read(batch.entries))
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
        answers(self.sandboxes().copy_out(request).await, |part| Ok(part.data))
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
        let mut sandboxes = self.sandboxes();
        let copied = streams::upload(archive, |parts| {
            let parts =
                parts.map(move |(data, last)| wire::CopyInRequest { data, last, ..blank() });
            sandboxes.copy_in(streams::Outgoing::new(stream::once(ready(first)).chain(parts)))
        });
        copied.await.map(drop)
    }

    /// Reads recent events and, if asked, new ones.
    pub async fn events(&self, request: &EventsRequest) -> Result<BoxStream<Result<Event>>> {
        let request: wire::EventsRequest = request.to_wire();
        answers(self.sandboxes().events(request).await, read)
    }
}
