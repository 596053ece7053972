//! The one task that owns a sandbox.

mod handle;

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use cubelet_events::EventKind;
use cubelet_sandbox_core::{
    Error, ErrorKind, Origin, Result, State,
    machine::{Effect, Input, Machine, Outcome, Record, Task},
};
use tokio::{
    sync::{mpsc, watch},
    task::{self, AbortHandle, JoinError, JoinSet},
};
use tracing::Instrument;

use self::handle::{Creator, Message, Reply};
pub(crate) use self::handle::{Handle, View};
use crate::{
    Created,
    engine::Shared,
    now,
    store::Transaction,
    workflow::{Wishes, Workflows},
};

pub(crate) const KEY_PREFIX: &str = "sandbox/";
const INBOX: usize = 32;
/// Deadlines are wall-clock times, and the wall clock can be set.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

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
    forgotten: bool,
}

impl Owner {
    pub(crate) fn new(shared: Arc<Shared>, machine: Machine, wishes: Wishes) -> (Self, Handle) {
        let (sender, inbox) = mpsc::channel(INBOX);
        let sandbox = Arc::new(machine.sandbox().clone());
        let workflows = Arc::new(Workflows::new(shared.clone(), &sandbox.metadata, wishes));
        let gone = machine.record().is_gone();
        let view = watch::Sender::new(View {
            sandbox,
            dead_runs: Arc::default(),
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
            forgotten: false,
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
        let span = tracing::info_span!(parent: None, "sandbox", namespace, sandbox = name, %id);
        span.follows_from(tracing::Span::current());
        let tracker = self.shared.tracker.clone();
        tracker.spawn(self.live(intent).instrument(span));
    }

    async fn live(mut self, intent: impl Future<Output = Result<()>>) {
        if let Err(error) = self.workflows.timed("store", intent).await {
            self.forget();
            return self.refuse(error);
        }
        self.feed(Input::Tick).await;
        while !self.forgotten {
            let wait =
                self.machine.deadline().map(|deadline| deadline.since(now()).min(LONGEST_SLEEP));
            tokio::select! {
                () = self.shared.stopping.cancelled() => return self.tasks.shutdown().await,
                Some(message) = self.inbox.recv() => self.receive(message).await,
                Some(joined) = self.tasks.join_next_with_id() => self.conclude(joined).await,
                () = tokio::time::sleep(wait.unwrap_or_default()), if wait.is_some() => {
                    self.feed(Input::Tick).await;
                }
            }
        }
    }

    async fn receive(&mut self, message: Message) {
        let state = self.machine.sandbox().state();
        match message {
            Message::Input(input, reply) => {
                if matches!(input, Input::Delete { .. }) && state != State::Terminating {
                    self.workflows.restart_timings();
                }
                let unstored = self.feed(input).await;
                reply.map(|reply| reply.send(unstored.map_or(Ok(()), Err)));
            }
            Message::SetPaused(paused, reply)
                if matches!(state, State::Running | State::Paused) =>
            {
                self.pausers.retain(|(_, reply)| !reply.is_closed());
                self.pausers.push((paused, reply));
                self.feed(Input::SetPaused(paused)).await;
            }
            Message::SetPaused(paused, reply) => drop(reply.send(Err(self.cannot_pause(paused)))),
        }
    }

    async fn conclude(&mut self, joined: Result<(task::Id, Result<Outcome>), JoinError>) {
        let (id, result) = joined.unwrap_or_else(|error| (error.id(), Err(Error::internal(error))));
        let Some((task, _)) = self.running.remove(&id) else { return };
        if let (Task::SetPaused(_), Err(error)) = (task, &result) {
            self.pausers.drain(..).for_each(|(_, reply)| drop(reply.send(Err(error.clone()))));
        }
        self.feed(Input::Done(task, result)).await;
    }

    /// Feeds the machine, and does what it says. Returns the store's failure, if that mattered.
    async fn feed(&mut self, input: Input) -> Option<Error> {
        let (mut inputs, mut failure) = (VecDeque::from([input]), None);
        while let Some(input) = inputs.pop_front() {
            let effects = self.machine.handle(input, now());
            let unstored = self.store(effects.contains(&Effect::Commit)).await.err();
            self.show();
            inputs.extend(
                effects.into_iter().filter_map(|effect| self.carry_out(effect, unstored.as_ref())),
            );
            failure = failure.or(unstored);
        }
        self.answer_pausers();
        failure
    }

    async fn store(&mut self, must_commit: bool) -> Result<()> {
        let record = self.machine.record();
        if record.is_provisional() || (!must_commit && self.shown.as_ref() == Some(record)) {
            return Ok(());
        }
        let saved = self.shared.store.save(self.record());
        if must_commit { self.workflows.timed("store", saved).await } else { Ok(()) }
    }

    /// A store that cannot be written stops whatever makes something. It must not stop a delete,
    /// which may be what frees the space. Returns what the machine has to be told of that.
    fn carry_out(&mut self, effect: Effect, unstored: Option<&Error>) -> Option<Input> {
        match (effect, unstored) {
            (Effect::Perform(task @ (Task::Prepare | Task::Start { .. })), Some(error)) => {
                return Some(Input::Done(task, Err(Error::new(ErrorKind::Unavailable, error))));
            }
            (Effect::Acknowledge, Some(error)) => {
                self.refuse(error.clone());
                return Some(Input::Delete { grace: Some(Duration::ZERO) });
            }
            (Effect::Commit, _) => {}
            (Effect::Perform(task), _) => {
                let work = self.workflows.clone().perform(task, self.view.borrow().sandbox.clone());
                let abort = self.tasks.spawn(work.in_current_span());
                self.running.insert(abort.id(), (task, abort));
            }
            (Effect::Cancel(task), _) => {
                let found = self.running.values().find(|(running, _)| *running == task);
                found.into_iter().for_each(|(_, abort)| abort.abort());
            }
            (Effect::Inspect, _) => self.shared.hints.push(self.workflows.id, EventKind::Lost),
            (Effect::Report(event), _) => self.shared.journal.report(event),
            (Effect::Acknowledge, None) => {
                let (timings, process) = self.workflows.finish_create();
                let created = Created { sandbox: self.view.borrow().sandbox.clone(), timings };
                self.creator.take().map(|creator| creator.send(Ok((created, process))));
            }
            (Effect::Refuse(error), _) => self.refuse(error),
            (Effect::Forget, _) => self.forget(),
        }
        None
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
        let differs = self.shown.as_ref() != Some(record);
        if differs {
            self.shown = Some(record.clone());
        }
        self.view.send_modify(|view| {
            if let Some(sandbox) = sandbox {
                view.sandbox = sandbox;
            }
            if differs {
                view.dead_runs = record.dead_runs().collect();
            }
            (view.gone, view.settling) = (gone, settling);
            view.generation = self.machine.generation();
        });
    }

    fn answer_pausers(&mut self) {
        if self.machine.is_changing_pause() {
            return;
        }
        for (paused, reply) in std::mem::take(&mut self.pausers) {
            let wanted = if paused { State::Paused } else { State::Running };
            let reached = self.machine.sandbox().state() == wanted;
            let _ = reply.send(if reached { Ok(()) } else { Err(self.cannot_pause(paused)) });
        }
    }

    fn cannot_pause(&self, paused: bool) -> Error {
        let (sandbox, verb) = (self.machine.sandbox(), if paused { "pause" } else { "resume" });
        let why = match sandbox.state() {
            State::Running | State::Paused => "another request came between".to_owned(),
            state => format!("it is {state}"),
        };
        let message = format_args!("cannot {verb} sandbox {}: {why}", sandbox.metadata.name);
        Error::new(ErrorKind::FailedPrecondition, message)
    }

    fn refuse(&mut self, error: Error) {
        self.creator.take().map(|creator| creator.send(Err(error)));
    }

    fn forget(&mut self) {
        self.forgotten = true;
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
