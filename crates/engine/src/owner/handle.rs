//! The handle through which other parts send to a sandbox's owner, and read its state.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use cubelet_events::pacing::CpuBudget;
use cubelet_sandbox_core::{
    Error, ErrorKind, Metadata, Name, Result, Sandbox, SandboxId, Timestamp,
    adapter::{Attempt, Process},
    machine::Input,
    spec::SandboxSpec,
};
use cubelet_service::Created;
use futures_util::{FutureExt, future::join_all};
use tokio::{
    net::TcpStream,
    sync::{mpsc, oneshot, watch},
};
use tracing::Span;

use crate::{
    activity::OpenCall,
    stopped,
    throttle::{Purpose, Throttled},
    workflow::{Footprint, Workflows},
};

pub(crate) type Reply<T> = oneshot::Sender<Result<T>>;
/// Edits a sandbox's labels, annotations and spec.
pub(crate) type SpecEdit =
    Box<dyn FnOnce(&mut Metadata, &mut SandboxSpec) -> Result<()> + Send + Sync>;
pub(crate) type Creator = Reply<(Created, Option<Process>)>;

pub(super) enum Message {
    /// The reply, if any, follows once the input has had its immediate effects.
    Input(Input, Option<Reply<()>>),
    SetPaused(bool, Reply<()>),
    Hibernate(Reply<()>),
    /// For a sandbox that has been unused this long, with the reason.
    HibernateIdle(Duration, String, Reply<bool>),
    Wake(Reply<()>),
    DiscardMemory(Reply<()>),
    Update(SpecEdit, Reply<()>),
    /// The flag asks for the memory too.
    Snapshot(SandboxId, bool, Reply<Arc<Sandbox>>),
    Rollback(Name, Reply<()>),
    RootFilesystems(Reply<Vec<Attempt>>),
}

/// The state of a sandbox as its owner last published it.
#[derive(Clone, Default)]
pub(crate) struct View {
    pub(crate) sandbox: Arc<Sandbox>,
    pub(crate) dead_runs: Arc<[(Attempt, Timestamp)]>,
    pub(crate) finished_at: Option<Timestamp>,
    /// The sandbox is deleted, its processes are dead, and its name and ports are free.
    pub(crate) gone: bool,
    /// The owner is busy with short work: catching up with the runtime, or a teardown.
    pub(crate) settling: bool,
    pub(crate) draining: bool,
    /// The sandbox is hibernated, and is not being resumed.
    pub(crate) dormant: bool,
    pub(crate) hibernating: bool,
    /// A snapshot is being taken, so the sandbox may be frozen.
    pub(crate) taking_snapshot: bool,
    /// How the last rollback went, or `None` while it is under way.
    pub(crate) rollback: Option<Result<()>>,
    pub(super) generation: u64,
}

impl View {
    /// Whether the sandbox has ended for good, or is gone.
    pub(crate) fn is_over(&self) -> bool {
        self.gone || self.sandbox.status.phase.is_terminal()
    }
}

/// A sandbox's inbox, published state and workflows.
#[derive(Clone)]
pub(crate) struct Handle {
    pub(super) inbox: mpsc::Sender<(Message, Span)>,
    pub(super) view: watch::Receiver<View>,
    pub(crate) workflows: Arc<Workflows>,
}

impl Handle {
    pub(crate) fn sandbox(&self) -> Arc<Sandbox> {
        self.view.borrow().sandbox.clone()
    }

    pub(crate) fn view(&self) -> View {
        self.view.borrow().clone()
    }

    pub(crate) async fn footprint(&self) -> Footprint {
        self.workflows.disks.footprint(&self.sandbox().spec).await
    }

    pub(crate) fn id(&self) -> SandboxId {
        self.workflows.id
    }

    /// Paces a connection by the sandbox's CPU limit. `call` stays open with it.
    pub(crate) fn throttle(
        &self,
        stream: TcpStream,
        purpose: Purpose,
        call: Option<OpenCall>,
    ) -> Throttled {
        let (throttle, owner) = (self.workflows.throttles[purpose as usize].clone(), self.clone());
        throttle.wrap(stream, Arc::new(move || cpu_budget(owner.clone()).boxed()), call)
    }

    /// Sends an input without waiting for its effects. An owner that has ended ignores it.
    pub(crate) async fn send(&self, input: Input) {
        let _ = self.inbox.send((Message::Input(input, None), Span::current())).await;
    }

    /// Sends a stop or a delete. An idle sandbox is woken first if it is owed a grace period.
    pub(crate) async fn end(&self, input: Input, grace: Option<Duration>) {
        let own = self.sandbox().spec.termination_grace_period_seconds.map(Duration::from_secs);
        let _call =
            if grace.or(own) == Some(Duration::ZERO) { None } else { self.wake().await.ok() };
        self.send(input).await;
    }

    /// Returns once the input is durable and shows in the view.
    pub(crate) async fn submit(&self, input: Input) -> Result<()> {
        self.ask(|reply| Message::Input(input, Some(reply))).await
    }

    pub(crate) async fn set_paused(&self, paused: bool) -> Result<()> {
        self.ask(|reply| Message::SetPaused(paused, reply)).await
    }

    pub(crate) async fn hibernate(&self) -> Result<()> {
        self.ask(Message::Hibernate).await
    }

    /// Returns whether it is hibernated: not if it is in use after all.
    pub(crate) async fn hibernate_idle(&self, unused_for: Duration, why: String) -> Result<bool> {
        self.ask(|reply| Message::HibernateIdle(unused_for, why, reply)).await
    }

    /// Wakes the sandbox if it is idle. It stays awake until the result is dropped.
    pub(crate) async fn wake(&self) -> Result<OpenCall> {
        let (call, is_idle) = self.workflows.activity.open_call();
        if is_idle {
            self.ask(Message::Wake).await?;
        }
        Ok(call)
    }

    /// Returns once that is durable. The container starts later.
    pub(crate) async fn discard_memory(&self) -> Result<()> {
        self.until(|view| !view.hibernating).await?;
        self.ask(Message::DiscardMemory).await
    }

    pub(crate) async fn update(&self, edit: SpecEdit) -> Result<()> {
        self.ask(|reply| Message::Update(edit, reply)).await
    }

    /// Copies the root filesystems into a snapshot, and returns the sandbox as it was then.
    pub(crate) async fn snapshot(&self, snapshot: SandboxId, memory: bool) -> Result<Arc<Sandbox>> {
        self.ask(|reply| Message::Snapshot(snapshot, memory, reply)).await
    }

    /// Returns once the rollback is durable and shows in the view. It is finished later.
    pub(crate) async fn rollback(&self, snapshot: Name) -> Result<()> {
        let _call = self.wake().await?;
        self.ask(|reply| Message::Rollback(snapshot, reply)).await
    }

    /// The root filesystem of each container other than an init container.
    pub(crate) async fn root_filesystems(&self) -> Result<Vec<Attempt>> {
        self.ask(Message::RootFilesystems).await
    }

    async fn ask<T>(&self, message: impl FnOnce(Reply<T>) -> Message) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let _ = self.inbox.send((message(reply), Span::current())).await;
        answer.await.unwrap_or_else(|_| match self.view.borrow().gone {
            true => Err(Error::new(ErrorKind::Aborted, "the sandbox was deleted meanwhile")),
            false => Err(stopped()),
        })
    }

    pub(crate) async fn until(&self, holds: impl Fn(&View) -> bool) -> Result<View> {
        let mut view = self.view.clone();
        view.wait_for(holds).await.map(|view| view.clone()).map_err(|_| stopped())
    }

    /// Asks the runtime about the sandbox, and tells the owner. Returns whether the runtime
    /// answered.
    pub(crate) async fn inspect(&self) -> bool {
        let View { sandbox, generation, .. } = self.view();
        let report = self.workflows.inspect(&sandbox).await;
        let answered = report.is_ok();
        self.send(Input::Observed { generation, report }).await;
        answered
    }
}

async fn cpu_budget(owner: Handle) -> Option<CpuBudget> {
    let limit_millis = owner.workflows.cpu_limit_millis(&owner.sandbox())?.try_into().ok()?;
    let usage = owner.workflows.class().ok()?.runtime.usage(owner.id()).await;
    Some(CpuBudget {
        limit_millis,
        used: Duration::from_nanos(usage.unwrap_or_default().cpu_nanos),
    })
}

/// Starts the deletion of sandboxes, and returns once the view of each shows that.
pub(crate) async fn delete_all(owners: &[Handle], grace: Option<Duration>) {
    join_all(owners.iter().map(|owner| owner.submit(Input::Delete { grace }))).await;
}

/// The callers who wait for a pause, an update or a snapshot.
#[derive(Default)]
pub(super) struct Callers {
    pub(super) pausers: Vec<(bool, Reply<()>)>,
    pub(super) hibernators: Vec<Reply<()>>,
    pub(super) idle_hibernator: Option<Reply<bool>>,
    pub(super) updates: VecDeque<(SpecEdit, Reply<()>)>,
    pub(super) updating: Option<(Instant, Reply<()>)>,
    pub(super) snapshots: BTreeMap<SandboxId, Reply<Arc<Sandbox>>>,
}
