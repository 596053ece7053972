//! Hibernates idle sandboxes: after their time, and when memory is short.

use std::{
    cmp::Reverse,
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use cubelet_gc_policy::Signal;
use cubelet_sandbox_core::{
    Error, Origin, Result, Sandbox, SandboxId, Source,
    adapter::{Attempt, Feature},
};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    Adapters, EventRecorder, Handle, NodeStats, SandboxIndex, Settings, activity::Reading,
    if_supported,
};

/// How long a sandbox has to be unused before it hibernates for others' sake.
const UNUSED_UNDER_PRESSURE: Duration = Duration::from_secs(10);
/// The least time between two readings, from which work can be told.
const MIN_READING_INTERVAL: Duration = Duration::from_millis(250);
const READINGS_PER_TIMEOUT: u32 = 4;
const CONCURRENT_HIBERNATIONS: usize = 2;
const MAX_WAKES_PER_ROUND: usize = 16;
/// The wait after a failed try, which doubles up to this many times. Each try freezes the sandbox.
const FIRST_BACKOFF: Duration = Duration::from_secs(60);
const MAX_DOUBLINGS: u32 = 6;

pub(crate) struct IdleHibernator {
    pub(crate) settings: Arc<Settings>,
    pub(crate) adapters: Arc<Adapters>,
    pub(crate) sandboxes: Arc<SandboxIndex>,
    pub(crate) stats: Arc<NodeStats>,
    pub(crate) events: Arc<EventRecorder>,
    /// How much more memory sandboxes can take together before it is low.
    pub(crate) spare_memory: AtomicU64,
    /// For a sandbox whose last tries failed, their number, and the time of the next.
    pub(crate) failures: Mutex<HashMap<SandboxId, (u32, Instant)>>,
}

fn is_idle(sandbox: &Sandbox) -> bool {
    sandbox.status.hibernated && !sandbox.status.paused
}

fn may_hibernate(sandbox: &Sandbox) -> bool {
    let Sandbox { metadata, spec, status, .. } = sandbox;
    status.is_ready()
        && !status.hibernated
        && metadata.source != Source::K8s
        && spec.hibernate_after_idle_seconds != Some(0)
        && spec.obstacle_to_idling().is_none()
}

impl IdleHibernator {
    fn timeout(&self, sandbox: &Sandbox) -> Option<Duration> {
        let own = sandbox.spec.hibernate_after_idle_seconds;
        let seconds = own.unwrap_or(self.settings.hibernate_after_idle_seconds);
        (seconds > 0).then(|| Duration::from_secs(seconds))
    }

    /// Hibernates the sandboxes whose time has come, and wakes those that only memory pressure had
    /// hibernated: they may be waiting for a timer, and no call may ever come.
    pub(super) async fn run_round(&self) {
        self.failures.lock().retain(|id, _| self.sandboxes.owner(*id).is_some());
        let (mut timed, mut displaced) = (Vec::new(), Vec::new());
        for owner in self.sandboxes.owners() {
            let sandbox = owner.sandbox();
            match self.timeout(&sandbox) {
                Some(timeout) if may_hibernate(&sandbox) => timed.push((owner, timeout)),
                None if is_idle(&sandbox) => displaced.push(owner),
                _ => {}
            }
        }
        displaced.retain(|owner| !self.is_backing_off(owner));
        for owner in displaced.iter().take(MAX_WAKES_PER_ROUND) {
            self.wake_if_room(owner).await;
        }
        let check = |(owner, timeout)| async move { self.check_timeout(&owner, timeout).await };
        stream::iter(timed).for_each_concurrent(CONCURRENT_HIBERNATIONS, check).await;
    }

    async fn check_timeout(&self, owner: &Handle, timeout: Duration) {
        let (sandbox, activity) = (owner.sandbox(), &owner.workflows.activity);
        if self.is_backing_off(owner) {
            return;
        }
        if let Err(error) = can_save(owner) {
            if sandbox.spec.hibernate_after_idle_seconds.is_some() {
                self.events.warning(&sandbox.metadata, "NotHibernated", error.message());
            }
            return self.back_off(owner);
        }
        let age = activity.last_reading().map(|last| last.at.elapsed());
        // A warm set is there to spare its claims a wait.
        let is_kept_ready =
            sandbox.metadata.claimable || matches!(sandbox.metadata.origin, Origin::Template(_));
        if is_kept_ready || age.is_none() {
            activity.note_use();
        }
        let interval = match activity.has_been_unused_for(timeout) {
            true => MIN_READING_INTERVAL,
            false => MIN_READING_INTERVAL.max(timeout / READINGS_PER_TIMEOUT),
        };
        if age.is_none_or(|age| age >= interval) {
            self.take_reading(owner).await;
            let why = format!("it was not used for {}s", timeout.as_secs());
            self.hibernate(owner, timeout, why).await;
        }
    }

    /// Hibernates idle sandboxes, the largest first, until about `wanted` bytes are free. Returns
    /// whether any was.
    pub(super) async fn free_memory(&self, wanted: u64) -> bool {
        let mut candidates = self.sandboxes.owners();
        candidates.retain(|owner| {
            owner.workflows.activity.has_been_unused_for(UNUSED_UNDER_PRESSURE)
                && may_hibernate(&owner.sandbox())
                && can_save(owner).is_ok()
                && !self.is_backing_off(owner)
        });
        if candidates.is_empty() {
            return false;
        }
        for wait in [Duration::ZERO, MIN_READING_INTERVAL] {
            sleep(wait).await;
            for owner in &candidates {
                self.take_reading(owner).await;
            }
        }
        candidates.sort_by_cached_key(|owner| Reverse(memory_of(owner)));
        let mut freed = 0;
        for owner in &candidates {
            let (why, held) = ("memory is short".to_owned(), memory_of(owner).unwrap_or(0));
            if freed < wanted && self.hibernate(owner, UNUSED_UNDER_PRESSURE, why).await {
                freed += held.max(1);
            }
        }
        freed > 0
    }

    /// A sandbox that cannot be measured counts as in use.
    async fn take_reading(&self, owner: &Handle) {
        let read = async {
            let usage = owner.workflows.class()?.runtime.usage(owner.id()).await?;
            let traffic = if_supported(self.adapters.network.traffic(owner.id()).await)?;
            Ok::<_, Error>(Reading {
                at: Instant::now(),
                cpu: Duration::from_nanos(usage.cpu_nanos),
                traffic_bytes: traffic.received_bytes.saturating_add(traffic.sent_bytes),
                memory_bytes: usage.memory_bytes,
            })
        };
        match read.await {
            Ok(reading) => owner.workflows.activity.note_reading(reading),
            Err(_) => owner.workflows.activity.note_use(),
        }
    }

    /// Returns whether the sandbox was unused for this long, and is hibernated.
    async fn hibernate(&self, owner: &Handle, unused_for: Duration, why: String) -> bool {
        let activity = &owner.workflows.activity;
        if !activity.has_been_unused_for(unused_for) {
            return false;
        }
        // It may be waiting for an answer, which a hibernation would lose.
        if is_connected(owner).await.unwrap_or(true) {
            activity.note_use();
            return false;
        }
        let hibernated = owner.hibernate_idle(unused_for, why).await;
        self.note_outcome(owner, hibernated.is_ok());
        hibernated.unwrap_or(false)
    }

    async fn wake_if_room(&self, owner: &Handle) {
        let spare = self.spare_memory.load(Relaxed);
        let Ok(mut readings) = self.stats.readings(Default::default()) else { return };
        // After a restart of the engine, its size is not known.
        let (size, taken) = memory_of(owner).map_or((0, spare), |size| (size, size));
        readings.memory_available = readings.memory_available.saturating_sub(size * 2);
        let shortages = self.settings.node.pressure.shortages(&readings);
        if size < spare && shortages.iter().all(|it| it.signal != Signal::Memory) {
            self.spare_memory.store(spare - taken, Relaxed);
            self.note_outcome(owner, owner.wake().await.is_ok());
        }
    }

    fn note_outcome(&self, owner: &Handle, succeeded: bool) {
        match succeeded {
            true => drop(self.failures.lock().remove(&owner.id())),
            false => self.back_off(owner),
        }
    }

    fn back_off(&self, owner: &Handle) {
        let mut failures = self.failures.lock();
        let (count, next) = failures.entry(owner.id()).or_insert((0, Instant::now()));
        *next = Instant::now() + FIRST_BACKOFF * (1 << MAX_DOUBLINGS.min(*count));
        *count = count.saturating_add(1);
    }

    fn is_backing_off(&self, owner: &Handle) -> bool {
        self.failures.lock().get(&owner.id()).is_some_and(|(_, next)| Instant::now() < *next)
    }
}

fn can_save(owner: &Handle) -> Result<()> {
    owner.workflows.class()?.require(Feature::Checkpoints)
}

fn memory_of(owner: &Handle) -> Option<u64> {
    owner.workflows.activity.last_reading().map(|reading| reading.memory_bytes)
}

async fn is_connected(owner: &Handle) -> Result<bool> {
    let sandbox = owner.sandbox();
    let Some(first) = sandbox.status.container_statuses.first() else { return Ok(false) };
    let (container, number) = (first.name.clone(), first.restart_count);
    let run = Attempt { sandbox: owner.id(), container, number };
    if_supported(owner.workflows.class()?.runtime.has_outside_connection(&run).await)
}
