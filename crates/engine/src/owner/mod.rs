//! The owner of a sandbox: the one task that feeds its state machine, stores its record, publishes
//! its state and starts its workflows.

mod changes;
mod handle;
mod supervisor;

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use cubelet_events::EventKind;
use cubelet_sandbox_core::{
    Error, ErrorKind, Origin, Result, State,
    machine::{Effect, Input, Machine, Outcome, Record, Task},
    status::Phase,
};
use cubelet_service::Created;
use futures_util::FutureExt;
use tokio::{
    sync::{mpsc, watch},
    task::{self, AbortHandle, JoinError, JoinSet},
};
use tracing::{Instrument, Span};

use self::handle::{Callers, Message};
pub(crate) use self::{
    handle::{Creator, Handle, View, delete_all},
    supervisor::Supervisor,
};
use crate::{
    AdmissionControl, EventRecorder, Metrics, ObjectRegistry, Operation, SandboxIndex, Store,
    Tasks, Validator,
    audit::lifecycle,
    now,
    runtime_events::RuntimeEvents,
    store::Transaction,
    usage::UsageMeter,
    wait_for_deadline,
    workflow::{CreateOptions, WorkflowContext, Workflows},
};

pub(crate) const KEY_PREFIX: &str = "sandbox/";
const INBOX_CAPACITY: usize = 32;

/// The parts of the engine that every owner uses.
pub(crate) struct OwnerContext {
    pub(crate) store: Arc<Store>,
    pub(crate) sandboxes: Arc<SandboxIndex>,
    pub(crate) objects: Arc<ObjectRegistry>,
    pub(crate) admission: Arc<AdmissionControl>,
    pub(crate) validator: Arc<Validator>,
    pub(crate) runtime_events: Arc<RuntimeEvents>,
    pub(crate) events: Arc<EventRecorder>,
    pub(crate) usage: Arc<UsageMeter>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) tasks: Tasks,
    pub(crate) workflows: Arc<WorkflowContext>,
}

/// Whether a task must not begin if the record that announces it is not durable.
fn needs_commit(task: Task, machine: &Machine) -> bool {
    use Task::{KillProcesses, Prepare, RemoveCheckpoint, Restore, Save, Start, TakeSnapshot};
    matches!(task, Prepare | Start { .. } | TakeSnapshot { .. } | Save { .. } | Restore { .. })
        || task == RemoveCheckpoint
        || (task == KillProcesses && machine.is_hibernated())
}

struct Owner {
    context: Arc<OwnerContext>,
    machine: Machine,
    workflows: Arc<Workflows>,
    /// The record as it was last published.
    published: Option<Record>,
    inbox: mpsc::Receiver<(Message, Span)>,
    view: watch::Sender<View>,
    tasks: JoinSet<Result<Outcome>>,
    running: HashMap<task::Id, (Task, AbortHandle, Instant)>,
    creator: Option<Creator>,
    callers: Callers,
    /// The span of the request that caused the current work, while there is such work.
    cause: Span,
    /// When the creation began, until it has been counted, and when the deletion began.
    creation: Option<Instant>,
    deletion: Option<Instant>,
    /// Whether the audit record has the sandbox's start, and not yet its end.
    has_started: bool,
    forgotten: bool,
}

impl Owner {
    fn new(context: Arc<OwnerContext>, machine: Machine, options: CreateOptions) -> (Self, Handle) {
        let (sender, inbox) = mpsc::channel(INBOX_CAPACITY);
        let sandbox = Arc::new(machine.sandbox().clone());
        let workflows = Arc::new(Workflows::new(context.workflows.clone(), &sandbox, options));
        let (gone, generation) = (machine.record().is_gone(), machine.generation());
        let view = View { sandbox, gone, generation, settling: true, ..View::default() };
        let view = watch::Sender::new(view);
        let handle = Handle { inbox: sender, view: view.subscribe(), workflows: workflows.clone() };
        let owner = Self {
            context,
            machine,
            workflows,
            published: None,
            inbox,
            view,
            tasks: JoinSet::new(),
            running: HashMap::new(),
            creator: None,
            callers: Callers::default(),
            cause: Span::current(),
            creation: Some(Instant::now()),
            deletion: None,
            has_started: false,
            forgotten: false,
        };
        (owner, handle)
    }

    /// The transaction that stores the current record.
    fn record(&self) -> Transaction {
        let mut changes = Transaction::default();
        changes.put(self.key(), self.machine.record());
        changes
    }

    /// Lists the sandbox, and starts its task. The task does nothing before `intent` says that the
    /// record is durable.
    fn spawn(
        mut self,
        intent: impl Future<Output = Result<()>> + Send + 'static,
        creator: Option<Creator>,
    ) {
        self.creator = creator;
        self.publish();
        let metadata = &self.machine.sandbox().metadata;
        let (namespace, name, id) = (&*metadata.namespace, &*metadata.name, metadata.uid);
        let span = tracing::info_span!(parent: None, "sandbox", namespace, sandbox = name, %id);
        span.follows_from(Span::current());
        self.context.tasks.clone().spawn(self.run(intent).instrument(span));
    }

    async fn run(mut self, intent: impl Future<Output = Result<()>>) {
        let stored = self.workflows.timer.timed("store", intent).instrument(self.cause.clone());
        if let Err(error) = stored.await {
            self.forget();
            return self.fail_create(error);
        }
        let is_drained = self.context.admission.is_drained();
        self.feed(if is_drained { Input::Drain { grace: None } } else { Input::Tick }).await;
        while !self.forgotten {
            tokio::select! {
                () = self.context.tasks.stopped() => return self.tasks.shutdown().await,
                Some((message, span)) = self.inbox.recv() => self.receive(message, span).await,
                Some(joined) = self.tasks.join_next_with_id() => self.finish_task(joined).await,
                () = wait_for_deadline(self.machine.deadline()) => drop(self.feed(Input::Tick).await),
            }
        }
    }

    async fn receive(&mut self, message: Message, span: Span) {
        if !span.is_none() {
            self.cause = span;
        }
        let (input, reply) = match message {
            Message::Input(input, reply) => (Some(input), reply),
            Message::SetPaused(paused, reply) => (self.ask_pause(paused, reply), None),
            Message::Hibernate(reply) => (self.ask_hibernation(reply), None),
            Message::HibernateIdle(unused_for, why, reply) => {
                let activity = &self.workflows.activity;
                if !(self.machine.may_hibernate_idle() && activity.try_set_idle(unused_for)) {
                    return drop(reply.send(Ok(false)));
                }
                self.callers.idle_hibernator = Some(reply);
                (Some(Input::HibernateIdle(why)), None)
            }
            Message::Wake(reply) if self.machine.is_idle() => (self.ask_pause(false, reply), None),
            Message::Wake(reply) => return drop(reply.send(Ok(()))),
            Message::DiscardMemory(reply) => {
                match self.machine.check_discard_memory().and_then(|()| self.admit_resume()) {
                    Ok(()) => (Some(Input::DiscardMemory), Some(reply)),
                    refused => return drop(reply.send(refused)),
                }
            }
            Message::Update(edit, reply) => {
                self.queue_update(edit, reply);
                (None, None)
            }
            Message::Snapshot(snapshot, memory, reply) => {
                self.callers.snapshots.insert(snapshot, reply);
                let input =
                    if memory { Input::TakeSnapshotWithMemory } else { Input::TakeSnapshot };
                (Some(input(snapshot)), None)
            }
            Message::Rollback(snapshot, reply) => match self.machine.check_rollback() {
                Ok(()) => (Some(Input::Rollback(snapshot)), Some(reply)),
                refused => return drop(reply.send(refused)),
            },
            Message::RootFilesystems(reply) => {
                return drop(reply.send(self.machine.runs_to_snapshot()));
            }
        };
        let is_deleted = self.machine.sandbox().state() == State::Terminating;
        if matches!(input, Some(Input::Delete { .. })) && !is_deleted {
            self.workflows.timer.restart();
        }
        let store_error = self.feed(input.unwrap_or(Input::Tick)).await;
        reply.map(|reply| reply.send(store_error.map_or(Ok(()), Err)));
    }

    async fn finish_task(&mut self, joined: Result<(task::Id, Result<Outcome>), JoinError>) {
        let (id, result) = joined.unwrap_or_else(|error| (error.id(), Err(Error::internal(error))));
        let Some((task, _, began)) = self.running.remove(&id) else { return };
        let mut failed_pausers = Vec::new();
        if let Task::SetPaused(paused) = task {
            let operation = if paused { Operation::Pause } else { Operation::Resume };
            self.count(operation, began, result.is_ok());
            if let Err(error) = &result {
                let verb = if paused { "pause" } else { "resume" };
                let name = &self.machine.sandbox().metadata.name;
                let error = error.clone().context(format_args!("cannot {verb} sandbox {name}"));
                let pausers = self.callers.pausers.drain(..);
                failed_pausers.extend(pausers.map(|(_, reply)| (reply, error.clone())));
            }
        }
        self.feed(Input::Done(task, result)).await;
        failed_pausers.into_iter().for_each(|(reply, error)| drop(reply.send(Err(error))));
    }

    /// Feeds the state machine, and performs its effects. Returns the error of a failed commit.
    async fn feed(&mut self, input: Input) -> Option<Error> {
        let (mut inputs, mut failure) = (VecDeque::from([input]), None);
        while let Some(input) = inputs.pop_front().or_else(|| self.next_update()) {
            let is_update = matches!(input, Input::Update(_));
            let is_revocable = is_update || matches!(input, Input::Rollback(_));
            let before = is_revocable.then(|| self.machine.clone());
            let effects = self.machine.handle(input, now());
            let store_error =
                self.store(effects.contains(&Effect::Commit), is_revocable).await.err();
            // An update or a rollback that a restart would not know of must not begin.
            if let (Some(machine), Some(error)) = (before, &store_error) {
                self.machine = machine;
                match is_update {
                    true => self.answer_update(Err(error.clone())),
                    false => failure = store_error,
                }
                continue;
            }
            self.publish();
            for effect in effects {
                inputs.extend(self.perform_effect(effect, store_error.as_ref()));
            }
            failure = failure.or(store_error);
        }
        self.answer_pausers();
        let is_awaited =
            self.creator.is_some() || self.deletion.is_some() || self.machine.is_updating();
        if self.running.is_empty() && !is_awaited {
            self.cause = Span::none();
        }
        failure
    }

    async fn store(&mut self, must_commit: bool, is_revocable: bool) -> Result<()> {
        let record = self.machine.record();
        if record.is_provisional() || (!must_commit && self.published.as_ref() == Some(record)) {
            return Ok(());
        }
        let saved = match must_commit && is_revocable {
            true => self.context.store.commit(self.record()).left_future(),
            false => self.context.store.save(self.record()).right_future(),
        };
        match must_commit {
            true => self.workflows.timer.timed("store", saved).instrument(self.cause.clone()).await,
            false => Ok(()),
        }
    }

    /// Performs one effect. A failed commit stops whatever creates something, but not a delete,
    /// which may be what frees the space. Returns the input that tells the machine of such a stop.
    fn perform_effect(&mut self, effect: Effect, store_error: Option<&Error>) -> Option<Input> {
        match (effect, store_error) {
            (Effect::Perform(task), Some(error)) if needs_commit(task, &self.machine) => {
                return Some(Input::Done(task, Err(Error::new(ErrorKind::Unavailable, error))));
            }
            (Effect::Acknowledge, Some(error)) => {
                self.fail_create(error.clone());
                return Some(Input::Delete { grace: Some(Duration::ZERO) });
            }
            (Effect::Commit, _) => {}
            (Effect::Perform(task @ Task::Save { .. }), _) => {
                match self.context.admission.admit_hibernation(&self.machine.sandbox().metadata) {
                    Ok(()) => self.perform(task),
                    Err(error) => return Some(Input::Done(task, Err(error))),
                }
            }
            (Effect::Perform(task), _) => self.perform(task),
            (Effect::Cancel(task), _) => {
                let found = self.running.values().find(|(running, ..)| *running == task);
                found.into_iter().for_each(|(_, abort, _)| abort.abort());
            }
            (Effect::Updated(result), _) => {
                self.answer_update(store_error.cloned().map_or(result, Err))
            }
            (Effect::SnapshotTaken(snapshot, result), _) => {
                let sandbox = self.view.borrow().sandbox.clone();
                if result.is_ok() {
                    self.context.events.audit.record(lifecycle::entry("snapshotted", &sandbox));
                }
                let reply = self.callers.snapshots.remove(&snapshot);
                reply.map(|reply| reply.send(result.map(|()| sandbox)));
            }
            (Effect::Inspect, _) => {
                self.context.runtime_events.push(self.workflows.id, EventKind::Lost)
            }
            (Effect::EmitEvent(event), _) => {
                if event.reason == "ProgressDeadlineExceeded" {
                    self.context.metrics.stalled(&self.machine.sandbox().metadata);
                }
                self.context.events.record(event);
            }
            (Effect::Acknowledge, None) => {
                self.count_creation(true);
                let (timings, process) = self.workflows.finish_create();
                let created = Created::new(self.view.borrow().sandbox.clone(), timings);
                self.creator.take().map(|creator| creator.send(Ok((created, process))));
            }
            (Effect::FailCreate(error), _) => self.fail_create(error),
            (Effect::DeleteRecord, _) => self.forget(),
        }
        None
    }

    fn perform(&mut self, task: Task) {
        let published = self.view.borrow().sandbox.clone();
        let span = if self.cause.is_none() { Span::current() } else { self.cause.clone() };
        let work = self.workflows.clone().perform(task, &self.machine, published.clone());
        let work = self.context.usage.around(task, published, work);
        let abort = self.tasks.spawn(work.instrument(span));
        self.running.insert(abort.id(), (task, abort, Instant::now()));
    }

    fn count(&self, operation: Operation, began: Instant, succeeded: bool) {
        let sandbox = &self.machine.sandbox().metadata;
        self.context.metrics.count(operation, sandbox, began, succeeded);
    }

    fn count_creation(&mut self, succeeded: bool) {
        let Some(began) = self.creation.take() else { return };
        self.count(Operation::Creation, began, succeeded);
        let sandbox = self.machine.sandbox();
        if succeeded {
            self.context.events.audit.record(lifecycle::entry("started", sandbox));
            self.has_started = true;
        }
        if sandbox.metadata.origin == Origin::Create && !sandbox.spec.snapshot_name.is_empty() {
            self.count(Operation::Clone, began, succeeded);
        }
    }

    /// Counts the sandbox's creation, and notes the start of its deletion.
    fn update_metrics(&mut self) {
        let sandbox = self.machine.sandbox();
        if sandbox.metadata.deletion_timestamp.is_some() {
            self.deletion.get_or_insert_with(Instant::now);
        }
        match sandbox.status.phase {
            _ if self.creator.is_some() => {}
            Phase::Running | Phase::Succeeded => self.count_creation(true),
            Phase::Failed if self.deletion.is_none() => self.count_creation(false),
            _ => {}
        }
    }

    /// Records how the sandbox differs from its published state.
    fn record_lifecycle(&mut self) {
        let (record, audit) = (self.machine.record(), &self.context.events.audit);
        let sandbox = record.sandbox();
        self.context.usage.observe(sandbox);
        if !self.has_started {
            return;
        }
        if record.is_gone() || sandbox.status.phase.is_terminal() {
            self.has_started = false;
            audit.record(lifecycle::ended(sandbox));
        } else if let Some(entry) = lifecycle::changed(&self.view.borrow().sandbox, sandbox) {
            audit.record(entry);
        }
    }

    fn publish(&mut self) {
        self.update_metrics();
        self.record_lifecycle();
        self.workflows.activity.set_idle(self.machine.is_idle());
        let record = self.machine.record();
        let gone = record.is_gone();
        let changed = |published: &Record| {
            published.sandbox() != record.sandbox() || published.is_gone() != gone
        };
        let (sandbox, is_changed) = (record.sandbox(), self.published.as_ref().is_none_or(changed));
        let frees_snapshot = is_changed && {
            let old = &self.view.borrow().sandbox.spec.snapshot_name;
            !old.is_empty() && (gone || *old != sandbox.spec.snapshot_name)
        };
        let settling = self.published.is_none() || self.machine.is_settling();
        let differs = self.published.as_ref() != Some(record);
        if differs {
            self.published = Some(record.clone());
        }
        if self.view.borrow().dormant != self.machine.is_dormant() {
            self.context.sandboxes.set_dormant(self.workflows.id, self.machine.is_dormant());
        }
        let show = |new: Option<_>| {
            self.view.send_modify(|view| {
                if let Some(new) = new {
                    view.sandbox = new;
                }
                if differs {
                    view.dead_runs = record.dead_runs().collect();
                    view.finished_at = record.finished_at();
                }
                (view.gone, view.settling) = (gone, settling);
                view.generation = self.machine.generation();
                (view.dormant, view.hibernating) =
                    (self.machine.is_dormant(), self.machine.is_hibernating());
                view.draining = self.machine.is_draining();
                view.taking_snapshot = self.machine.is_taking_snapshot();
                view.rollback = self.machine.rollback_result();
            });
        };
        if !is_changed {
            return show(None);
        }
        // A sandbox whose teardown is stuck is listed again, so that the user sees why.
        let listed = !gone || sandbox.status.reason == "CleanupFailed";
        self.context.sandboxes.publish(sandbox.clone(), !gone, listed, |new| show(Some(new)));
        if matches!(sandbox.metadata.origin, Origin::Set(_) | Origin::Template(_)) {
            self.context.objects.sets_changed.notify_one();
        }
        if frees_snapshot {
            self.context.objects.snapshots_changed.notify_one();
        }
    }

    fn fail_create(&mut self, error: Error) {
        self.count_creation(false);
        self.creator.take().map(|creator| creator.send(Err(error)));
    }

    fn forget(&mut self) {
        self.forgotten = true;
        if let Some(began) = self.deletion {
            self.count(Operation::Deletion, began, true);
        }
        let mut removal = Transaction::default();
        removal.delete(self.key());
        drop(self.context.store.save(removal));
        let sandbox = self.machine.sandbox();
        self.context.sandboxes.publish(sandbox.clone(), false, false, drop);
        self.context.sandboxes.forget(&sandbox.metadata);
        self.context.runtime_events.forget(self.workflows.id);
        self.context.events.forget(self.workflows.id);
        self.context.usage.forget(self.workflows.id);
        self.view.send_modify(|view| (view.gone, view.settling) = (true, false));
    }

    fn key(&self) -> String {
        format!("{KEY_PREFIX}{}", self.workflows.id)
    }
}
