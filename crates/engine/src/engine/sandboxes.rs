//! The [`Sandboxes`] and [`SandboxEdits`] traits.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use cubelet_sandbox_core::{
    Context, Error, Event, Metadata, Result, Sandbox, Source, State,
    adapter::{BoxStream, Feature, Process},
    machine::{Admission, Input, Machine},
    object::{Kind, ObjectKey},
    spec::SandboxSpec,
    status::{ContainerState, ContainerStatus},
};
use cubelet_service::{
    Change, Changes, CreateRequest, Created, Destroyed, EventsRequest, Filter, ListRequest, Page,
    SandboxEdit, SandboxEdits, SandboxRef, Sandboxes, Stats, WaitFor,
};
use tokio::sync::oneshot;

use super::{
    Engine,
    audit::{changed_fields, main_command},
};
use crate::{Operation, View, if_supported, now, stopped, workflow::CreateOptions};

#[async_trait]
impl Sandboxes for Engine {
    async fn create(&self, request: CreateRequest) -> Result<Created> {
        if request.warm_start().is_some() {
            return Box::pin(self.create_warm(request)).await;
        }
        self.launch(request, false).await.map(|(created, _)| created)
    }

    async fn run(&self, request: CreateRequest) -> Result<(Created, Process)> {
        let (created, process) = self.launch(request, true).await?;
        let process = process.ok_or_else(|| Error::internal("the runtime did not attach"))?;
        let Process { id, input, output, .. } = process;
        let command = main_command(&created.sandbox);
        let mut entry = self.command_entry(&created.sandbox, "", &command);
        // A short program can be over before the create is.
        match created.sandbox.status.container_statuses.first().map(|first| &first.state) {
            Some(ContainerState::Running(run)) => entry.edit(|it| it.time = run.started_at),
            Some(ContainerState::Terminated(run)) => entry.edit(|it| it.time = run.started_at),
            _ => {}
        }
        let output = entry.with_command(id, output);
        Ok((created, Process::new(id, input, output)))
    }

    async fn get(&self, target: &SandboxRef) -> Result<Arc<Sandbox>> {
        self.sandbox(target)
    }

    async fn list(&self, request: &ListRequest) -> Result<Page> {
        self.parts.sandboxes.list(request)
    }

    async fn watch(
        &self,
        filter: Filter,
        from_revision: Option<u64>,
    ) -> Result<BoxStream<Result<Change>>> {
        self.parts.sandboxes.watch(filter, from_revision)
    }

    async fn wait(&self, target: &SandboxRef, until: WaitFor) -> Result<Option<Arc<Sandbox>>> {
        let owner = match self.owner(target) {
            Err(_) if until == WaitFor::Deleted => return Ok(None),
            found => found?,
        };
        let reached = |view: &View| match until {
            WaitFor::Ready => view.sandbox.status.is_ready() || view.is_over(),
            WaitFor::Exited => view.is_over(),
            WaitFor::Deleted => view.gone,
        };
        let sandbox = owner.until(reached).await?.sandbox;
        if until == WaitFor::Ready && !sandbox.status.is_ready() {
            let (name, phase) = (&sandbox.metadata.name, sandbox.status.phase);
            let message =
                format_args!("sandbox {name} has ended ({phase:?}), so it will not be ready");
            return Err(Error::precondition(message));
        }
        Ok(Some(sandbox))
    }

    async fn destroy(&self, target: &SandboxRef, grace: Option<Duration>) -> Result<Destroyed> {
        let Ok(owner) = self.owner(target) else { return Ok(Destroyed::default()) };
        let began = Instant::now();
        drop(self.sandbox_change("delete", &owner.sandbox()));
        owner.end(Input::Delete { grace }, grace).await;
        let gone = owner.until(|view| view.gone).await;
        self.count(Operation::DeleteCall, &owner.sandbox().metadata.namespace, began, gone.is_ok());
        Ok(Destroyed::new(gone?.sandbox, owner.workflows.timer.timings()))
    }

    async fn stop(&self, target: &SandboxRef, grace: Option<Duration>) -> Result<Arc<Sandbox>> {
        let owner = self.owner(target)?;
        drop(self.sandbox_change("stop", &owner.sandbox()));
        owner.end(Input::Stop { grace }, grace).await;
        Ok(owner.until(View::is_over).await?.sandbox)
    }

    async fn pause(&self, target: &SandboxRef) -> Result<Arc<Sandbox>> {
        self.set_paused(target, true).await
    }

    async fn resume(&self, target: &SandboxRef) -> Result<Arc<Sandbox>> {
        self.set_paused(target, false).await
    }

    async fn hibernate(&self, target: &SandboxRef) -> Result<Arc<Sandbox>> {
        let owner = self.owner(target)?;
        owner.workflows.class()?.require(Feature::Pause)?;
        if owner.sandbox().metadata.source == Source::K8s {
            return Err(Error::precondition(
                "a cluster's pod cannot hibernate: it has to keep its address",
            ));
        }
        let hibernated =
            self.sandbox_change("hibernate", &owner.sandbox()).watch(owner.hibernate()).await;
        let sandbox = owner.sandbox();
        let outcome = if sandbox.status.paused { ", which stays paused" } else { "" };
        hibernated
            .context(|| format!("cannot hibernate sandbox {}{outcome}", sandbox.metadata.name))?;
        Ok(sandbox)
    }

    async fn resume_without_memory(&self, target: &SandboxRef) -> Result<Arc<Sandbox>> {
        let owner = self.owner(target)?;
        let name = &owner.sandbox().metadata.name;
        self.sandbox_change("discard-memory", &owner.sandbox())
            .watch(owner.discard_memory())
            .await
            .context(|| format!("cannot discard the memory of sandbox {name}"))?;
        let is_starting = |it: &ContainerStatus| matches!(&it.state, ContainerState::Waiting(why) if why.reason == "ContainerCreating");
        let has_tried = |view: &View| {
            let status = &view.sandbox.status;
            let is_held_up = view.is_over() || status.paused || !status.reason.is_empty();
            is_held_up || !status.container_statuses.iter().any(is_starting)
        };
        Ok(owner.until(has_tried).await?.sandbox)
    }

    async fn update(&self, target: &SandboxRef, changes: &Changes) -> Result<Arc<Sandbox>> {
        let changes = changes.clone();
        let _call = if changes.image.is_some() { Some(self.wake(target).await?) } else { None };
        self.edit(target, Box::new(move |metadata, spec| changes.clone().apply(metadata, spec)))
            .await
    }

    async fn stats(&self, target: &SandboxRef) -> Result<Stats> {
        let (sandbox, adapters) = (self.sandbox(target)?, &self.parts.adapters);
        let id = sandbox.metadata.uid;
        let class = adapters.recorded_class(&sandbox.spec.runtime_class_name)?;
        let mut stats = Stats::default();
        stats.disk = if_supported(class.images.rootfs_usage(id).await)?;
        stats.traffic = if_supported(adapters.network.traffic(id).await)?;
        stats.processes = if_supported(class.runtime.usage(id).await)?;
        (stats.sandbox, stats.time) = (sandbox, now());
        Ok(stats)
    }

    async fn events(&self, request: &EventsRequest) -> Result<BoxStream<Result<Event>>> {
        self.parts.events.read(request).await
    }
}

#[async_trait]
impl SandboxEdits for Engine {
    async fn edit(&self, target: &SandboxRef, edit: SandboxEdit) -> Result<Arc<Sandbox>> {
        let owner = self.owner(target)?;
        let sandbox = owner.sandbox();
        let mut change = self.sandbox_change("update", &sandbox);
        let updated = match sandbox.state() {
            state @ (State::Terminating | State::Succeeded | State::Failed) => {
                let refusal = Error::precondition(format_args!("it is {state}"));
                change.fail(&refusal);
                Err(refusal)
            }
            _ => change.watch(owner.update(Box::new(edit))).await,
        };
        updated.context(|| format!("cannot update sandbox {}", sandbox.metadata.name))?;
        let updated = owner.sandbox();
        change.edit(|entry| entry.message = changed_fields(&sandbox, &updated));
        Ok(updated)
    }

    async fn restart(&self, target: &SandboxRef) -> Result<Arc<Sandbox>> {
        let owner = self.owner(target)?;
        let (_call, sandbox) = (owner.wake().await?, owner.sandbox());
        if sandbox.state() != State::Running {
            let (name, state) = (&sandbox.metadata.name, sandbox.state());
            let message = format_args!("cannot restart sandbox {name}: it is {state}");
            return Err(Error::precondition(message));
        }
        // A container that is being stopped is not ready.
        self.sandbox_change("restart", &sandbox).watch(owner.submit(Input::Restart)).await?;
        self.wait(&owner.id().into(), WaitFor::Ready).await.map(|_| owner.sandbox())
    }
}

impl Engine {
    pub(super) fn sandbox(&self, target: &SandboxRef) -> Result<Arc<Sandbox>> {
        Ok(self.owner(target)?.sandbox())
    }

    /// Gives a requested sandbox its ID and its defaults, and validates it.
    pub(super) fn normalize(
        &self,
        requested: Metadata,
        mut spec: SandboxSpec,
    ) -> Result<(Metadata, SandboxSpec)> {
        let mut metadata = self.new_metadata("sandbox", requested.name, &requested.namespace);
        (metadata.labels, metadata.annotations) = (requested.labels, requested.annotations);
        metadata.validate()?;
        spec.fill_defaults();
        self.parts.validator.fill_class(&mut spec);
        spec.validate().map(|()| (metadata, spec))
    }

    pub(super) async fn launch(
        &self,
        request: CreateRequest,
        attach: bool,
    ) -> Result<(Created, Option<Process>)> {
        let (namespace, is_clone) =
            (request.metadata.namespace.clone(), !request.spec.snapshot_name.is_empty());
        let key = ObjectKey::new(Kind::Sandbox, &namespace, &request.metadata.name);
        let answer = self.admit(request, attach).await.inspect_err(|error| {
            self.object_change("create", &key).fail(error);
            // Once the sandbox has an owner, the owner counts the result.
            self.count(Operation::Creation, &namespace, Instant::now(), false);
            if is_clone {
                self.count(Operation::Clone, &namespace, Instant::now(), false);
            }
        });
        answer?.await.map_err(|_| stopped())?
    }

    async fn admit(
        &self,
        request: CreateRequest,
        attach: bool,
    ) -> Result<oneshot::Receiver<Result<(Created, Option<Process>)>>> {
        let parts = &self.parts;
        let CreateRequest { metadata, spec, terminal_size, ready_within, progress, .. } = request;
        let (metadata, spec) = self.normalize(metadata, spec)?;
        parts.validator.check_spec(&spec)?;
        parts.admission.check_limits(&spec)?;
        parts.cleanup.free_space_for_create(&metadata.namespace).await;
        parts.admission.check_available()?;
        // The snapshot must not be deleted between this check and the clone's registration.
        let _gate = match spec.snapshot_name.is_empty() {
            true => None,
            false => Some(parts.objects.gate.read().await),
        };
        parts.validator.check_snapshot(&metadata.namespace, &spec)?;

        let admission =
            ready_within.map_or(Admission::OnceStarted, |time| Admission::OnceReady(now() + time));
        let machine = Machine::new(metadata, spec, admission, now());
        let options = CreateOptions {
            attach,
            terminal_size,
            progress,
            waits_for_ready: ready_within.is_some(),
            pod_resources: None,
        };
        let (creator, answer) = oneshot::channel();
        let owner = parts.supervisor.create(machine, options, Some(creator))?;
        self.record_ownership("create", &owner.sandbox());
        Ok(answer)
    }

    async fn set_paused(&self, target: &SandboxRef, paused: bool) -> Result<Arc<Sandbox>> {
        let (began, mut namespace) = (Instant::now(), target.namespace.clone());
        let change = async {
            let owner = self.owner(target)?;
            namespace.clone_from(&owner.sandbox().metadata.namespace);
            owner.workflows.class()?.require(Feature::Pause)?;
            let action = if paused { "pause" } else { "resume" };
            let mut change = self.sandbox_change(action, &owner.sandbox());
            change.watch(owner.set_paused(paused)).await.map(|()| owner.sandbox())
        };
        let changed = change.await;
        let call = if paused { Operation::PauseCall } else { Operation::ResumeCall };
        self.count(call, &namespace, began, changed.is_ok());
        changed
    }
}
