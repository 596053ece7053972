//! The one task that owns a sandbox.

use std::{collections::HashMap, sync::Arc, time::Duration};

use cubelet_events::EventKind;
use cubelet_sandbox_core::{
    Error, ErrorKind, Origin, Result, Sandbox, SandboxId, State,
    adapter::Process,
    machine::{Effect, Input, Machine, Outcome, Record, Task},
};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::{self, AbortHandle, JoinError, JoinSet},
};
use tracing::Instrument;

use crate::{
    Created,
    engine::Shared,
    now, stopped,
    store::Transaction,
    workflow::{Wishes, Workflows},
};

pub(crate) const KEY_PREFIX: &str = "sandbox/";
const INBOX: usize = 32;
/// Deadlines are wall-clock times, and the wall clock can be set.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

pub(crate) type Reply<T> = oneshot::Sender<Result<T>>;
pub(crate) type Creator = Reply<(Created, Option<Process>)>;

enum Message {
    /// The reply, if any, follows once the input has had its immediate effects.
    Input(Input, Option<Reply<()>>),
    SetPaused(bool, Reply<()>),
}

/// What an owner shows of its sandbox.
#[derive(Clone)]
pub(crate) struct View {
    pub(crate) sandbox: Arc<Sandbox>,
    pub(crate) gone: bool,
    pub(crate) settling: bool,
    generation: u64,
}

/// The way to an owner.
#[derive(Clone)]
pub(crate) struct Handle {
    inbox: mpsc::Sender<Message>,
    view: watch::Receiver<View>,
    pub(crate) workflows: Arc<Workflows>,
}

impl Handle {
    pub(crate) fn sandbox(&self) -> Arc<Sandbox> {
        self.view.borrow().sandbox.clone()
    }

    pub(crate) fn id(&self) -> SandboxId {
        self.workflows.id
    }

    /// An owner that has ended takes no input, and needs none.
    pub(crate) async fn send(&self, input: Input) {
        let _ = self.inbox.send(Message::Input(input, None)).await;
    }

    /// Returns once the input is durable and shows in the view.
    pub(crate) async fn submit(&self, input: Input) -> Result<()> {
        self.ask(|reply| Message::Input(input, Some(reply))).await
    }

    pub(crate) async fn set_paused(&self, paused: bool) -> Result<()> {
        self.ask(|reply| Message::SetPaused(paused, reply)).await
    }

    async fn ask(&self, message: impl FnOnce(Reply<()>) -> Message) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        let _ = self.inbox.send(message(reply)).await;
        answer.await.unwrap_or_else(|_| match self.view.borrow().gone {
            true => Err(Error::new(ErrorKind::Aborted, "the sandbox was deleted meanwhile")),
            false => Err(stopped()),
        })
    }

    pub(crate) async fn until(&self, holds: impl Fn(&View) -> bool) -> Result<View> {
        let mut view = self.view.clone();
        view.wait_for(holds).await.map(|view| view.clone()).map_err(|_| stopped())
    }

    /// Asks the runtime about the sandbox, and tells the owner. Returns whether it answered.
    pub(crate) async fn look(&self) -> bool {
        let View { sandbox, generation, .. } = self.view.borrow().clone();
        let report = self.workflows.inspect(&sandbox).await;
        let answered = report.is_ok();
        self.send(Input::Observed { generation, report }).await;
        answered
    }
}

pub(crate) struct Owner {
    shared: Arc<Shared>,
    machine: Machine,
    workflows: Arc<Workflows>,
    /// The record as it was last shown.
    shown: Option<Record>,
    inbox: mpsc::Receiver<Message>,
    view: watch::Sender<View>,
    tasks: JoinSet<Result<Outcome>>,
    running: HashMap<task::Id, (Task, AbortHandle)>,
    creator: Option<Creator>,
    pausers: Vec<(bool, Reply<()>)>,
}

impl Owner {
    pub(crate) fn new(shared: Arc<Shared>, machine: Machine, wishes: Wishes) -> (Self, Handle) {
        let (sender, inbox) = mpsc::channel(INBOX);
        let sandbox = Arc::new(machine.sandbox().clone());
        let workflows = Arc::new(Workflows::new(shared.clone(), &sandbox.metadata, wishes));
        let gone = machine.record().is_gone();
        let view = watch::Sender::new(View {
            sandbox,
            gone,
            settling: true,
            generation: machine.generation(),
        });
        let handle = Handle { inbox: sender, view: view.subscribe(), workflows: workflows.clone() };
        let owner = Self {
            shared,
            machine,
            workflows,
            shown: None,
            inbox,
            view,
            tasks: JoinSet::new(),
            running: HashMap::new(),
            creator: None,
            pausers: Vec::new(),
        };
        (owner, handle)
    }

    /// The changes that store a new sandbox.
    pub(crate) fn record(&self) -> Transaction {
        let mut changes = Transaction::default();
        changes.put(self.key(), self.machine.record());
        changes
    }

    /// Lists the sandbox, and starts its task. It does nothing before `intent` says that its record
    /// is durable.
    pub(crate) fn spawn(
        mut self,
        intent: impl Future<Output = Result<()>> + Send + 'static,
        creator: Option<Creator>,
    ) {
        self.creator = creator;
        self.show();
        let metadata = &self.machine.sandbox().metadata;
        let (namespace, name, id) = (&metadata.namespace, &metadata.name, metadata.uid);
        let span = tracing::info_span!(parent: None, "sandbox", namespace, name, %id);
        span.follows_from(tracing::Span::current());
        let tracker = self.shared.tracker.clone();
        tracker.spawn(self.live(intent).instrument(span));
    }

    async fn live(mut self, intent: impl Future<Output = Result<()>>) {
        if let Err(error) = self.workflows.timed("store", intent).await {
            self.forget();
            return self.refuse(error);
        }
        let mut forgotten = self.step(Input::Tick).await;
        while !forgotten {
            let wait =
                self.machine.deadline().map(|deadline| deadline.since(now()).min(LONGEST_SLEEP));
            forgotten = tokio::select! {
                () = self.shared.stopping.cancelled() => return self.tasks.shutdown().await,
                Some(message) = self.inbox.recv() => self.receive(message).await,
                Some(joined) = self.tasks.join_next_with_id() => self.conclude(joined).await,
                () = tokio::time::sleep(wait.unwrap_or_default()), if wait.is_some() => {
                    self.step(Input::Tick).await
                }
            };
        }
    }

    async fn receive(&mut self, message: Message) -> bool {
        match message {
            Message::Input(input, reply) => {
                if matches!(input, Input::Delete { .. })
                    && self.machine.sandbox().state() != State::Terminating
                {
                    self.workflows.restart_timings();
                }
                let forgotten = self.step(input).await;
                reply.map(|reply| reply.send(Ok(())));
                forgotten
            }
            Message::SetPaused(paused, reply) => {
                let state = self.machine.sandbox().state();
                if !matches!(state, State::Running | State::Paused) {
                    let _ = reply.send(Err(self.not_running()));
                    return false;
                }
                self.pausers.retain(|(_, reply)| !reply.is_closed());
                self.pausers.push((paused, reply));
                self.step(Input::SetPaused(paused)).await
            }
        }
    }

    async fn conclude(&mut self, joined: Result<(task::Id, Result<Outcome>), JoinError>) -> bool {
        let (id, result) = joined.unwrap_or_else(|error| (error.id(), Err(Error::internal(error))));
        let Some((task, _)) = self.running.remove(&id) else { return false };
        if let (Task::SetPaused(_), Err(error)) = (task, &result) {
            self.pausers.drain(..).for_each(|(_, reply)| drop(reply.send(Err(error.clone()))));
        }
        self.step(Input::Done(task, result)).await
    }

    /// Feeds the machine, and does what it says. Returns whether nothing is left of the sandbox.
    async fn step(&mut self, input: Input) -> bool {
        let effects = self.machine.handle(input, now());
        let record = self.machine.record();
        let must_commit = effects.contains(&Effect::Commit) && !record.is_provisional();
        let mut stored = Ok(());
        if must_commit {
            let saved = self.shared.store.save(self.record());
            stored = self.workflows.timed("store", saved).await;
        } else if !record.is_provisional() && self.shown.as_ref() != Some(record) {
            drop(self.shared.store.save(self.record()));
        }
        self.show();

        // A store that cannot be written stops a create. It must not stop a delete, which may be
        // what frees the space.
        let (mut unstored, mut forgotten) = (false, false);
        for effect in effects {
            match effect {
                Effect::Commit => {}
                Effect::Perform(task) => {
                    let work =
                        self.workflows.clone().perform(task, self.view.borrow().sandbox.clone());
                    let abort = self.tasks.spawn(work.in_current_span());
                    self.running.insert(abort.id(), (task, abort));
                }
                Effect::Cancel(task) => {
                    let found = self.running.values().find(|(running, _)| *running == task);
                    found.into_iter().for_each(|(_, abort)| abort.abort());
                }
                Effect::Inspect => self.shared.hints.push(self.workflows.id, EventKind::Lost),
                Effect::Report(event) => self.shared.journal.report(event),
                Effect::Acknowledge if stored.is_err() => unstored = true,
                Effect::Acknowledge => {
                    let (timings, process) = self.workflows.finish_create();
                    let created = Created { sandbox: self.view.borrow().sandbox.clone(), timings };
                    self.creator.take().map(|creator| creator.send(Ok((created, process))));
                }
                Effect::Refuse(error) => self.refuse(error),
                Effect::Forget => {
                    self.forget();
                    forgotten = true;
                }
            }
        }
        self.answer_pausers();
        match stored {
            Err(error) if unstored => {
                self.refuse(error);
                Box::pin(self.step(Input::Delete { grace: Some(Duration::ZERO) })).await
            }
            _ => forgotten,
        }
    }

    fn show(&mut self) {
        let record = self.machine.record();
        let gone = record.is_gone();
        let changed =
            |shown: &Record| shown.sandbox() != record.sandbox() || shown.is_gone() != gone;
        let sandbox = self.shown.as_ref().is_none_or(changed).then(|| {
            // What cannot be cleaned up is listed again, so that someone sees why.
            let stuck = record.sandbox().status.reason == "CleanupFailed";
            self.shared.registry.publish(record.sandbox().clone(), !gone, !gone || stuck)
        });
        if sandbox.is_some() && matches!(record.sandbox().metadata.origin, Origin::Set(_)) {
            self.shared.objects.sets_changed.notify_one();
        }
        let settling = self.shown.is_none() || self.machine.is_settling();
        if self.shown.as_ref() != Some(record) {
            self.shown = Some(record.clone());
        }
        self.view.send_modify(|view| {
            let sandbox = sandbox.unwrap_or_else(|| view.sandbox.clone());
            *view = View { sandbox, gone, settling, generation: self.machine.generation() };
        });
    }

    fn answer_pausers(&mut self) {
        if self.machine.is_changing_pause() {
            return;
        }
        for (paused, reply) in std::mem::take(&mut self.pausers) {
            let wanted = if paused { State::Paused } else { State::Running };
            let reached = self.machine.sandbox().state() == wanted;
            let _ = reply.send(if reached { Ok(()) } else { Err(self.not_running()) });
        }
    }

    fn not_running(&self) -> Error {
        let sandbox = self.machine.sandbox();
        let message = format_args!("sandbox {} is {}", sandbox.metadata.name, sandbox.state());
        Error::new(ErrorKind::FailedPrecondition, message)
    }

    fn refuse(&mut self, error: Error) {
        self.creator.take().map(|creator| creator.send(Err(error)));
    }

    fn forget(&mut self) {
        let mut removal = Transaction::default();
        removal.delete(self.key());
        drop(self.shared.store.save(removal));
        let sandbox = self.machine.sandbox();
        self.shared.registry.publish(sandbox.clone(), false, false);
        self.shared.registry.forget(&sandbox.metadata);
        self.shared.hints.forget(self.workflows.id);
        self.shared.journal.forget(self.workflows.id);
        self.view.send_modify(|view| (view.gone, view.settling) = (true, false));
    }

    fn key(&self) -> String {
        format!("{KEY_PREFIX}{}", self.workflows.id)
    }
}
