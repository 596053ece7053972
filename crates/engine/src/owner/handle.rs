//! How others reach a sandbox's owner.

use std::sync::Arc;

use cubelet_sandbox_core::{
    Error, ErrorKind, Result, Sandbox, SandboxId, Timestamp,
    adapter::{Attempt, Process},
    machine::Input,
};
use tokio::sync::{mpsc, oneshot, watch};
use tracing::Span;

use super::changes::Revision;
use crate::{Created, stopped, workflow::Workflows};

pub(crate) type Reply<T> = oneshot::Sender<Result<T>>;
pub(crate) type Creator = Reply<(Created, Option<Process>)>;

pub(super) enum Message {
    /// The reply, if any, follows once the input has had its immediate effects.
    Input(Input, Option<Reply<()>>),
    SetPaused(bool, Reply<()>),
    Update(Revision, Reply<()>),
    Capture(SandboxId, Reply<Arc<Sandbox>>),
}

/// What an owner shows of its sandbox.
#[derive(Clone)]
pub(crate) struct View {
    pub(crate) sandbox: Arc<Sandbox>,
    pub(crate) dead_runs: Arc<[(Attempt, Timestamp)]>,
    pub(crate) finished_at: Option<Timestamp>,
    pub(crate) gone: bool,
    pub(crate) settling: bool,
    pub(crate) draining: bool,
    /// It may be frozen for a snapshot.
    pub(crate) capturing: bool,
    pub(super) generation: u64,
}

impl View {
    /// Whether it has ended for good, or is gone.
    pub(crate) fn is_over(&self) -> bool {
        self.gone || self.sandbox.status.phase.is_terminal()
    }
}

/// The way to an owner.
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

    pub(crate) fn id(&self) -> SandboxId {
        self.workflows.id
    }

    /// An owner that has ended takes no input, and needs none.
    pub(crate) async fn send(&self, input: Input) {
        let _ = self.inbox.send((Message::Input(input, None), Span::current())).await;
    }

    /// Returns once the input is durable and shows in the view.
    pub(crate) async fn submit(&self, input: Input) -> Result<()> {
        self.ask(|reply| Message::Input(input, Some(reply))).await
    }

    pub(crate) async fn set_paused(&self, paused: bool) -> Result<()> {
        self.ask(|reply| Message::SetPaused(paused, reply)).await
    }

    pub(crate) async fn update(&self, revision: Revision) -> Result<()> {
        self.ask(|reply| Message::Update(revision, reply)).await
    }

    /// Copies its root filesystems into a snapshot, and returns the sandbox as it was then.
    pub(crate) async fn capture(&self, snapshot: SandboxId) -> Result<Arc<Sandbox>> {
        self.ask(|reply| Message::Capture(snapshot, reply)).await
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

    /// Asks the runtime about the sandbox, and tells the owner. Returns whether it answered.
    pub(crate) async fn look(&self) -> bool {
        let View { sandbox, generation, .. } = self.view();
        let report = self.workflows.inspect(&sandbox).await;
        let answered = report.is_ok();
        self.send(Input::Observed { generation, report }).await;
        answered
    }
}
