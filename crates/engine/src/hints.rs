//! Turns the runtime's events into a fresh look at each sandbox.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use cubelet_events::{EventKind, Policy, Queue};
use cubelet_sandbox_core::{SandboxId, adapter::BoxStream};
use futures_util::StreamExt;
use tokio::{
    sync::Notify,
    task::JoinSet,
    time::{Instant, sleep_until},
};

use crate::{RuntimeEvent, engine::Shared, lock};

const MAX_CONCURRENT_LOOKS: usize = 256;
const IDLE: Duration = Duration::from_secs(3600);

pub(crate) struct Hints {
    queue: Mutex<Queue<SandboxId, EventKind>>,
    pushed: Notify,
}

impl Hints {
    pub(crate) fn new() -> Self {
        Self { queue: Mutex::new(Queue::new(Policy::default())), pushed: Notify::new() }
    }

    /// A hint that does not fit is not missed: any that waits makes the engine look at everything.
    pub(crate) fn push(&self, sandbox: SandboxId, kind: EventKind) {
        let _ = lock(&self.queue).push(sandbox, kind);
        self.pushed.notify_one();
    }

    pub(crate) fn depth(&self) -> usize {
        lock(&self.queue).len()
    }

    pub(crate) fn forget(&self, sandbox: SandboxId) {
        lock(&self.queue).forget(&sandbox);
    }
}

pub(crate) async fn dispatch(shared: Arc<Shared>, mut events: BoxStream<RuntimeEvent>) {
    let (hints, origin) = (&shared.hints, Instant::now());
    let mut looks = JoinSet::new();
    loop {
        while looks.len() < MAX_CONCURRENT_LOOKS
            && let Some((id, _)) = lock(&hints.queue).pop(origin.elapsed())
        {
            let owner = shared.registry.owner(id);
            looks.spawn(async move {
                match owner {
                    Some(owner) => (id, owner.look().await),
                    None => (id, true),
                }
            });
        }
        let retry =
            lock(&hints.queue).next_deadline().filter(|_| looks.len() < MAX_CONCURRENT_LOOKS);
        tokio::select! {
            () = shared.stopping.cancelled() => return looks.shutdown().await,
            Some(event) = events.next() => hints.push(event.sandbox, event.kind),
            Some(Ok((id, answered))) = looks.join_next() => match answered {
                true => lock(&hints.queue).succeeded(&id),
                false => {
                    shared.metrics.event_retries.inc();
                    lock(&hints.queue).failed(&id, origin.elapsed());
                }
            },
            () = hints.pushed.notified() => {}
            () = sleep_until(retry.map_or(Instant::now() + IDLE, |retry| origin + retry)) => {}
        }
    }
}
