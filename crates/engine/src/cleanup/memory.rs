//! Keeps sandboxes from running out of memory together: idle ones hibernate, and then those of the
//! tenant that holds most are evicted.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use cubelet_gc_policy::{ByteSize, MemoryHolder, MemoryLevel, SharedMemory, Signal};
use cubelet_sandbox_core::{Result, SandboxId, adapter::HeldMemory, launch::Node, machine::Input};
use cubelet_service::CleanupReport;
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep},
};

use super::{
    idle::IdleHibernator,
    removal::evict,
    round::{Item, ItemKind, Mode, Rounds, label},
};
use crate::{Adapters, Handle, SandboxIndex, Settings, Tasks, capacity::request_of, if_supported};

/// The kernel frees a sandbox's shared memory a little after its processes.
const FREEING_TIME: Duration = Duration::from_secs(1);
/// The least time between two searches for idle sandboxes.
const SEARCH_INTERVAL: Duration = Duration::from_secs(1);
const BASELINE_AGE: Duration = Duration::from_secs(5);

pub(crate) struct MemoryWatcher {
    pub(crate) policy: SharedMemory,
    pub(crate) settings: Arc<Settings>,
    pub(crate) node: Arc<Node>,
    pub(crate) adapters: Arc<Adapters>,
    pub(crate) sandboxes: Arc<SandboxIndex>,
    pub(crate) tasks: Tasks,
    pub(crate) idle: Arc<IdleHibernator>,
    pub(crate) rounds: Arc<Rounds>,
}

/// What earlier readings have found.
#[derive(Default)]
struct Past {
    /// The memory of each sandbox shortly before the shortage, to tell which have caused it.
    baseline: Option<(Instant, HashMap<SandboxId, u64>)>,
    /// The sandboxes that were evicted, and have not ended yet.
    evicted: HashSet<SandboxId>,
    /// When the last eviction began, and the total then.
    last_eviction: Option<(Instant, u64)>,
    /// The last search for idle sandboxes to hibernate, and when it began.
    hibernation: Option<(Instant, JoinHandle<()>)>,
}

impl MemoryWatcher {
    pub(super) async fn run(&self) {
        let (period, mut past) = (self.settings.node.pressure_period, Past::default());
        loop {
            let interval = match self.check(&mut past).await {
                Ok(Some(held)) => self.policy.reading_interval(held, self.node.cores).min(period),
                Ok(None) => return,
                Err(error) => {
                    tracing::warn!(%error, "cannot measure the memory of sandboxes");
                    period
                }
            };
            sleep(interval).await;
        }
    }

    /// `None` if no runtime can tell. Runtimes share one parent cgroup, so the first answer counts.
    async fn measure(&self, each: &[SandboxId]) -> Result<Option<HeldMemory>> {
        for runtime in self.adapters.runtimes() {
            if let Some(held) = if_supported(runtime.held_memory(each).await.map(Some))? {
                return Ok(Some(held));
            }
        }
        Ok(None)
    }

    /// Begins the evictions that are due, and returns the memory that all sandboxes hold.
    async fn check(&self, past: &mut Past) -> Result<Option<u64>> {
        let Some(HeldMemory { total, .. }) = self.measure(&[]).await? else { return Ok(None) };
        let level = self.policy.level(total);
        let is_hibernating = self.hibernate_idle(past, total);
        let is_recent = |at: Instant, time| at.elapsed() < time;
        let is_due = match level {
            MemoryLevel::Ample => {
                past.baseline = None;
                false
            }
            MemoryLevel::Low => {
                !past.baseline.as_ref().is_some_and(|it| is_recent(it.0, BASELINE_AGE))
            }
            MemoryLevel::Short if is_hibernating => false,
            // Until an eviction has had its effect, only further growth calls for another.
            MemoryLevel::Short => !past
                .last_eviction
                .is_some_and(|(at, then)| is_recent(at, FREEING_TIME) && total <= then),
            MemoryLevel::Critical => true,
        };
        if !is_due {
            return Ok(Some(total));
        }
        let mut owners = self.sandboxes.owners();
        owners.retain(|owner| !owner.view().is_over() && !owner.view().dormant);
        let ids = Vec::from_iter(owners.iter().map(Handle::id));
        let Some(HeldMemory { total, each, .. }) = self.measure(&ids).await? else {
            return Ok(None);
        };
        let held: HashMap<_, _> = ids.iter().copied().zip(each).collect();
        past.evicted.retain(|id| held.contains_key(id));
        let baseline = match &mut past.baseline {
            Some((_, baseline)) if level != MemoryLevel::Low => baseline,
            stale => &mut stale.insert((Instant::now(), held.clone())).1,
        };
        let holders = owners.iter().map(|owner| {
            let (id, sandbox) = (owner.id(), owner.sandbox());
            MemoryHolder::new(sandbox.metadata.namespace.clone(), held[&id])
                .requesting(request_of(&sandbox.spec).memory_bytes)
                .grown(held[&id].saturating_sub(baseline.get(&id).copied().unwrap_or(0)))
                .ending(past.evicted.contains(&id))
        });
        if is_hibernating && self.policy.level(total) != MemoryLevel::Critical {
            return Ok(Some(total));
        }
        for index in self.policy.plan(total, &Vec::from_iter(holders)) {
            past.evicted.insert(ids[index]);
            past.last_eviction = Some((Instant::now(), total));
            self.begin_eviction(owners[index].clone(), held[&ids[index]], total);
        }
        Ok(Some(total))
    }

    /// Has idle sandboxes hibernate until memory is ample. Returns whether that is under way.
    fn hibernate_idle(&self, past: &mut Past, total: u64) -> bool {
        self.idle.spare_memory.store(self.policy.ample().saturating_sub(total), Relaxed);
        let (idle, missing) = (self.idle.clone(), total.saturating_sub(self.policy.ample()));
        match &past.hibernation {
            Some((_, task)) if !task.is_finished() => return true,
            Some((began, _)) if began.elapsed() < SEARCH_INTERVAL => return false,
            _ if missing == 0 => return false,
            _ => {}
        }
        let task = self.tasks.spawn(async move { _ = idle.free_memory(missing).await });
        past.hibernation = Some((Instant::now(), task));
        true
    }

    /// Does not wait for the sandbox's end, since others may go on growing meanwhile.
    fn begin_eviction(&self, owner: Handle, own: u64, total: u64) {
        let sandbox = owner.sandbox();
        let why = format!(
            "sandboxes together held {} of memory, more than {}; namespace {} held most, and this \
             sandbox {}",
            ByteSize(total),
            ByteSize(self.policy.threshold()),
            sandbox.metadata.namespace,
            ByteSize(own),
        );
        let item = Item::new(ItemKind::Eviction, label(&sandbox.metadata), Signal::Memory, why);
        let rounds = self.rounds.clone();
        self.tasks.spawn(async move {
            // Before the round, which waits for the evictions before this one.
            owner.send(Input::Evict(item.reason.clone())).await;
            let mut report = CleanupReport::default();
            evict(&mut rounds.begin(Mode::Periodic, &mut report).await, &owner, item, None).await;
        });
    }
}
