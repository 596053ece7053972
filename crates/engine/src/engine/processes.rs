//! Commands, output and files of containers.

use std::sync::Arc;

use async_trait::async_trait;
use cubelet_sandbox_core::{
    Error, ErrorKind, Result, Sandbox, Signal,
    adapter::{
        Attempt, BackgroundCommand, BackgroundProcess, BoxStream, ByteStream, Command, Feature,
        FileCall, FileOperation, Guest, Input, Output, Process, ProcessId, TerminalSize,
    },
    log::Entry,
    spec::SandboxSpec,
    status::{ContainerState, ContainerStatus},
};
use cubelet_service::{
    BackgroundProcesses, FileOperations, Files, LogsRequest, Processes, SandboxRef,
};
use futures_util::FutureExt;

use super::Engine;
use crate::{View, activity::OpenCall, if_supported, logs, workflow::trust_variables};

/// The container of that name, or the first if the name is empty.
fn select<'a>(sandbox: &'a Sandbox, name: &str) -> Result<&'a ContainerStatus> {
    let found = match name {
        "" => sandbox.status.container_statuses.first(),
        name => sandbox.status.container(name),
    };
    found.ok_or_else(|| {
        let known: Vec<_> = sandbox.spec.all_containers().map(|each| each.name.as_str()).collect();
        let (owner, known) = (&sandbox.metadata.name, known.join(", "));
        let message = format_args!("sandbox {owner} has no container {name:.64}; it has {known}");
        Error::new(ErrorKind::NotFound, message)
    })
}

/// Whether the container has a process, even one that is still in its `postStart` hook.
fn has_process(status: &ContainerStatus) -> bool {
    match &status.state {
        ContainerState::Running(_) => true,
        ContainerState::Waiting(waiting) => waiting.reason == "PostStartHook",
        ContainerState::Terminated(_) => false,
    }
}

fn is_between_runs(status: &ContainerStatus) -> bool {
    matches!(status.state, ContainerState::Waiting(_)) && !has_process(status)
}

fn not_running(sandbox: &Sandbox, status: &ContainerStatus) -> Error {
    let why = match &status.state {
        ContainerState::Waiting(waiting) => format!("is waiting ({})", waiting.reason),
        ContainerState::Terminated(end) => format!("has exited with code {}", end.exit_code),
        ContainerState::Running(_) => "is running".to_owned(),
    };
    let (container, name) = (&status.name, &sandbox.metadata.name);
    Error::precondition(format_args!("container {container} of sandbox {name} {why}"))
}

/// The variables that a command gets besides its container's, which may have started before the
/// sandbox came to trust the proxy.
fn command_env(spec: &SandboxSpec, container: &str) -> Vec<(String, String)> {
    let own = spec.all_containers().find(|it| it.name == container).unwrap_or(&spec.containers[0]);
    let trust = trust_variables(own).filter(|_| spec.network.trust_proxy);
    trust.chain(spec.command_env.clone()).collect()
}

pub(super) fn require_not_paused(sandbox: &Sandbox) -> Result<()> {
    let name = &sandbox.metadata.name;
    match sandbox.status.paused {
        true => Err(Error::precondition(format_args!("sandbox {name} is paused; resume it first"))),
        false => Ok(()),
    }
}

/// The current run of a container, or else its last.
fn latest_run(sandbox: &Sandbox, status: &ContainerStatus) -> Result<Attempt> {
    if is_between_runs(status) && status.last_state.is_none() {
        return Err(not_running(sandbox, status));
    }
    let (container, number) = (status.name.clone(), status.restart_count);
    Ok(Attempt { sandbox: sandbox.metadata.uid, container, number })
}

#[async_trait]
impl Processes for Engine {
    async fn exec(
        &self,
        target: &SandboxRef,
        container: &str,
        command: &Command,
    ) -> Result<Process> {
        command.validate()?;
        if command.terminal.is_some() {
            self.require(target, Feature::Terminals)?;
        }
        let (sandbox, mut command) = (self.sandbox(target)?, command.clone());
        let mut entry = self.command_entry(&sandbox, container, &command);
        command.env.splice(..0, command_env(&sandbox.spec, container));
        let (guest, command) = (&self.guest(target)?, &command);
        let start = |run| async move { guest.exec(&run, command).await };
        let call = entry.watch(self.wake(target)).await?;
        let Process { id, input, output, .. } =
            entry.watch(self.start_in(target, container, start)).await?;
        Ok(call.with_process(Process::new(id, input, entry.with_command(id, output))))
    }

    async fn signal(&self, target: &SandboxRef, process: ProcessId, signal: Signal) -> Result<()> {
        let _call = self.wake(target).await?;
        self.guest(target)?.signal(self.owner(target)?.id(), process, signal).await
    }

    async fn resize(
        &self,
        target: &SandboxRef,
        process: ProcessId,
        size: TerminalSize,
    ) -> Result<()> {
        let _call = self.wake(target).await?;
        self.guest(target)?.resize(self.owner(target)?.id(), process, size).await
    }

    async fn logs(
        &self,
        target: &SandboxRef,
        request: &LogsRequest,
    ) -> Result<BoxStream<Result<Vec<Entry>>>> {
        let owner = self.owner(target)?;
        let mut sandbox = owner.sandbox();
        let name = select(&sandbox, &request.container)?.name.clone();
        if request.follow && !request.previous {
            let has_output = |view: &View| {
                let status = view.sandbox.status.container(&name);
                view.is_over()
                    || status.is_some_and(|status| latest_run(&view.sandbox, status).is_ok())
            };
            sandbox = owner.until(has_output).await?.sandbox;
        }
        let status = select(&sandbox, &name)?;
        let mut number = latest_run(&sandbox, status)?.number;
        // Between two runs, the run that ended is also the previous one.
        if request.previous && !is_between_runs(status) {
            let why =
                format_args!("container {name} has not been restarted, so it has no previous log");
            number = number.checked_sub(1).ok_or_else(|| Error::precondition(why))?;
        }

        let path = owner.workflows.layout.log(&name, number);
        let has_ended = number != status.restart_count || !has_process(status);
        let is_it = |run: &Attempt| run.container == name && run.number == number;
        if has_ended && !owner.view().dead_runs.iter().any(|(run, _)| is_it(run)) && !path.exists()
        {
            return Err(Error::precondition(format_args!(
                "run {number} of container {name} was collected with its log; 'cubelet events' says why"
            )));
        }
        let follow = request.follow.then(|| {
            let has_ended = move |view: &View| {
                let status = view.sandbox.status.container(&name);
                !status.is_some_and(|status| status.restart_count == number && has_process(status))
            };
            let paced = owner.clone();
            logs::Follow {
                ended: async move { owner.until(has_ended).await.map(drop) }.boxed(),
                delay: Box::new(move |took| paced.workflows.log_delay(&paced.sandbox(), took)),
            }
        });
        logs::read(path, request, &self.parts.log_watcher, follow).await
    }
}

#[async_trait]
impl BackgroundProcesses for Engine {
    async fn start_background(
        &self,
        target: &SandboxRef,
        container: &str,
        mut background: BackgroundCommand,
    ) -> Result<(BackgroundProcess, BoxStream<Result<Output>>)> {
        background.validate()?;
        self.require(target, Feature::BackgroundProcesses)?;
        let sandbox = self.sandbox(target)?;
        let mut entry = self.command_entry(&sandbox, container, &background.command);
        background.command.env.splice(..0, command_env(&sandbox.spec, container));
        let (guest, background) = (&self.guest(target)?, &background);
        let start = |run| async move { guest.background()?.start(&run, background).await };
        let call = entry.watch(self.wake(target)).await?;
        let (process, output) = entry.watch(self.start_in(target, container, start)).await?;
        let output = entry.with_command(process.id, output);
        Ok((process, call.with_stream(output)))
    }

    async fn list_background(&self, target: &SandboxRef) -> Result<Vec<BackgroundProcess>> {
        let _call = self.wake(target).await?;
        let (guest, id) = (self.guest(target)?, self.owner(target)?.id());
        if_supported(async { guest.background()?.list(id).await }.await)
    }

    async fn background_note(&self, target: &SandboxRef, process: ProcessId) -> Result<String> {
        let _call = self.wake(target).await?;
        self.guest(target)?.background()?.note(self.owner(target)?.id(), process).await
    }

    async fn read_background(
        &self,
        target: &SandboxRef,
        process: ProcessId,
    ) -> Result<BoxStream<Result<Output>>> {
        let (call, id) = (self.wake(target).await?, self.owner(target)?.id());
        let output = self.guest(target)?.background()?.read(id, process).await?;
        Ok(call.with_stream(self.parts.audit.reattach((id, process), output)))
    }

    async fn write_background(
        &self,
        target: &SandboxRef,
        process: ProcessId,
    ) -> Result<Box<dyn Input>> {
        let (call, id) = (self.wake(target).await?, self.owner(target)?.id());
        Ok(call.with_input(self.guest(target)?.background()?.write(id, process).await?))
    }

    async fn end_background_input(&self, target: &SandboxRef, process: ProcessId) -> Result<()> {
        let _call = self.wake(target).await?;
        self.guest(target)?.background()?.end_input(self.owner(target)?.id(), process).await
    }
}

#[async_trait]
impl FileOperations for Engine {
    async fn files(
        &self,
        target: &SandboxRef,
        container: &str,
        user: &str,
        operation: &FileOperation,
    ) -> Result<Box<dyn FileCall>> {
        self.require(target, Feature::FileOperations)?;
        let guest = &self.guest(target)?;
        let start = |run| async move { guest.files(&run, user, operation).await };
        let call = self.wake(target).await?;
        let mut entry = self.operation_entry(target, operation, user)?;
        let started = entry.watch(self.start_in(target, container, start)).await?;
        Ok(call.with_file_call(entry.with_file_call(started)))
    }
}

#[async_trait]
impl Files for Engine {
    async fn copy_out(
        &self,
        target: &SandboxRef,
        container: &str,
        path: &str,
    ) -> Result<ByteStream> {
        let call = self.wake(target).await?;
        let run = self.reachable_run(target, container, false).await?;
        let (guest, mut entry) =
            (self.guest(target)?, self.file_entry(target, "download", path, "")?);
        let archive = entry.watch(guest.copy_out(&run, path)).await?;
        Ok(call.with_stream(entry.with_download(archive)))
    }

    async fn copy_in(
        &self,
        target: &SandboxRef,
        container: &str,
        path: &str,
        archive: ByteStream,
    ) -> Result<()> {
        let _call = self.wake(target).await?;
        let run = self.reachable_run(target, container, false).await?;
        let (guest, entry) = (self.guest(target)?, self.file_entry(target, "upload", path, "")?);
        entry.with_upload(archive, |archive| guest.copy_in(&run, path, archive)).await
    }
}

impl Engine {
    pub(super) async fn wake(&self, target: &SandboxRef) -> Result<OpenCall> {
        self.owner(target)?.wake().await
    }

    pub(super) fn require(&self, target: &SandboxRef, feature: Feature) -> Result<()> {
        self.owner(target)?.workflows.class()?.require(feature)
    }

    pub(super) fn guest(&self, target: &SandboxRef) -> Result<Arc<dyn Guest>> {
        Ok(self.owner(target)?.workflows.class()?.guest.clone())
    }

    /// Starts a command or a file operation in a running container. A snapshot can freeze the
    /// container just before that. The runtime then refuses, having started nothing, and is asked
    /// again.
    async fn start_in<T, Started: Future<Output = Result<T>>>(
        &self,
        target: &SandboxRef,
        container: &str,
        start: impl Fn(Attempt) -> Started,
    ) -> Result<T> {
        let mut tries_left = 3;
        loop {
            tries_left -= 1;
            match start(self.reachable_run(target, container, true).await?).await {
                Err(error) if error.kind() == ErrorKind::FailedPrecondition && tries_left > 0 => {}
                started => return started,
            }
        }
    }

    /// The latest run of a container, once no snapshot has it frozen.
    async fn reachable_run(
        &self,
        target: &SandboxRef,
        container: &str,
        must_run: bool,
    ) -> Result<Attempt> {
        let owner = self.owner(target)?;
        let View { sandbox, dead_runs, gone, .. } =
            owner.until(|view| !view.taking_snapshot || view.gone).await?;
        let status = select(&sandbox, container)?;
        require_not_paused(&sandbox)?;
        if must_run && !has_process(status) {
            return Err(not_running(&sandbox, status));
        }
        if sandbox.status.phase.is_terminal() && !dead_runs.is_empty() && !gone {
            owner.workflows.disks.open_all(&sandbox).await?;
        }
        latest_run(&sandbox, status)
    }
}
