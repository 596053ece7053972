//! containerd's events. It replays none, so after a break every sandbox is looked at again.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use cubelet_events::{Event, EventKind};
use cubelet_sandbox_core::{Error, ErrorKind, Result, SandboxId};
use prost::Message;
use tokio::{sync::mpsc, task::JoinSet, time::sleep};

use super::{task::container_id, tasks::Tasks};
use crate::{
    client::methods::{SUBSCRIBE, VERSION},
    wire::{Envelope, Filters, TaskEvent},
};

const TOPICS: [&str; 4] = ["/tasks/exit", "/tasks/oom", "/tasks/paused", "/tasks/resumed"];
const RETRY: Duration = Duration::from_millis(250);
/// containerd does not confirm a subscription. A second look covers the time that it took.
const SECOND_LOOK: Duration = Duration::from_secs(1);

pub(super) struct Listener {
    tasks: Arc<Tasks>,
    hints: mpsc::Sender<Event<SandboxId>>,
    looks: JoinSet<()>,
}

impl Listener {
    pub(super) fn new(tasks: Arc<Tasks>, hints: mpsc::Sender<Event<SandboxId>>) -> Self {
        Self { tasks, hints, looks: JoinSet::new() }
    }

    pub(super) async fn run(mut self) {
        let client = self.tasks.client.clone();
        loop {
            while client.call(VERSION, ()).await.is_err() {
                sleep(RETRY).await;
            }
            if let Err(error) = client.while_responsive(self.follow()).await {
                tracing::warn!(%error, "containerd's sandboxes are out of sight until it is back");
            }
            self.look_at_all(Duration::ZERO);
            sleep(RETRY).await;
        }
    }

    async fn follow(&mut self) -> Result<()> {
        let namespace = self.tasks.client.namespace();
        let filters =
            TOPICS.map(|topic| format!("namespace=={namespace:?},topic=={topic:?}")).into();
        self.look_at_all(Duration::ZERO);
        self.look_at_all(SECOND_LOOK);
        let mut events = self.tasks.client.listen(SUBSCRIBE, Filters { filters }).await?;
        while let Some(envelope) = events.next().await? {
            self.hear(envelope);
        }
        Err(Error::new(ErrorKind::Unavailable, "containerd ended its events"))
    }

    fn hear(&mut self, envelope: Envelope) -> Option<()> {
        let event = TaskEvent::decode(&envelope.event?.value[..]).ok()?;
        let (ledger, sandbox) = (&self.tasks.ledger, event.container.get(..16)?.parse().ok()?);
        // An inspection may have found it ended first, and then it is still to be deleted.
        let mut runs = ledger.of(sandbox).into_iter().chain(ledger.ended(sandbox));
        let (run, _) = runs.find(|(run, _)| container_id(run) == event.container)?;
        let (container, attempt) = (run.container.clone(), run.number);
        let kind = match envelope.topic.as_str() {
            "/tasks/exit" if event.process == event.container => {
                EventKind::Exited { container, attempt }
            }
            "/tasks/oom" => {
                self.tasks.ledger.note(&run, |notes| notes.oom_kills += 1);
                EventKind::OutOfMemory { container, attempt }
            }
            "/tasks/paused" => EventKind::Paused,
            "/tasks/resumed" => EventKind::Resumed,
            _ => return None,
        };
        self.look(run.sandbox, kind, Duration::ZERO);
        Some(())
    }

    fn look_at_all(&mut self, delay: Duration) {
        for sandbox in BTreeSet::from_iter(self.tasks.ledger.all().iter().map(|run| run.sandbox)) {
            self.look(sandbox, EventKind::Lost, delay);
        }
    }

    /// An attached caller must learn of an exit even if nobody follows up the hint.
    fn look(&mut self, sandbox: SandboxId, kind: EventKind, delay: Duration) {
        while self.looks.try_join_next().is_some() {}
        let (tasks, hints) = (self.tasks.clone(), self.hints.clone());
        self.looks.spawn(async move {
            if !delay.is_zero() {
                sleep(delay).await;
            }
            if matches!(kind, EventKind::Exited { .. } | EventKind::Lost) {
                // The inspection that the hint causes meets the same failure, and reports it.
                let _ = tasks.settle(sandbox).await;
            }
            let _ = hints.send(Event::new(sandbox, kind)).await;
            // What fails here is tried again before the next start, and when the sandbox goes.
            let _ = tasks.delete_ended(sandbox).await;
        });
    }
}
