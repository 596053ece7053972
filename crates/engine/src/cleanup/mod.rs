//! Garbage collection and eviction. Each collector lists what exists, asks `gc-policy` for a plan,
//! and removes what that names. [`Cleanup`] schedules them.

pub(crate) mod accounting;
pub(crate) mod build_cache;
pub(crate) mod containers;
pub(crate) mod eviction;
pub(crate) mod idle;
pub(crate) mod images;
pub(crate) mod memory;
pub(crate) mod orphans;
pub(crate) mod quota;
mod removal;
pub(crate) mod rotations;
pub(crate) mod round;
pub(crate) mod space;

use std::{sync::Arc, time::Duration};

use cubelet_sandbox_core::{DEFAULT_NAMESPACE, Result};
use cubelet_service::CleanupReport;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::{
    accounting::SpaceAccountant, build_cache::BuildCacheCollector, containers::ContainerCollector,
    eviction::Evictor, idle::IdleHibernator, images::ImageCollector, memory::MemoryWatcher,
    orphans::OrphanCollector, quota::QuotaEnforcer, rotations::RotationReporter, round::Mode,
};
use crate::{NodeStats, Settings, Storage, Tasks, stopped};

/// How long a create waits for space to be collected.
const CREATE_WAIT_TIMEOUT: Duration = Duration::from_secs(10);
/// While nothing can be freed, the pressure check sleeps this many times as long as it ran.
const IDLE_FACTOR: u32 = 10;

pub(crate) struct Cleanup {
    pub(crate) settings: Arc<Settings>,
    pub(crate) stats: Arc<NodeStats>,
    pub(crate) storage: Arc<Storage>,
    pub(crate) tasks: Tasks,
    pub(crate) images: Arc<ImageCollector>,
    pub(crate) build_cache: Arc<BuildCacheCollector>,
    pub(crate) containers: Arc<ContainerCollector>,
    pub(crate) orphans: Arc<OrphanCollector>,
    pub(crate) evictor: Arc<Evictor>,
    pub(crate) idle: Arc<IdleHibernator>,
    pub(crate) quota: Arc<QuotaEnforcer>,
    /// `None` if sandboxes have no common limit, or nothing is evicted for memory.
    pub(crate) memory: Option<Arc<MemoryWatcher>>,
    pub(crate) rotations: Arc<RotationReporter>,
    pub(crate) accountant: Arc<SpaceAccountant>,
    /// Is cancelled once the next check for pressure has freed what it can without evicting.
    pub(crate) next_collection: Mutex<CancellationToken>,
}

impl Cleanup {
    /// Starts the collectors. Every stored sandbox has to be in the sandbox index by now.
    pub(crate) fn start(self: &Arc<Self>) {
        let policy = &self.settings.node;
        self.accountant.start();
        self.tasks.every(policy.container_period, self, |this| async move {
            this.rotations.scan().await;
            this.containers.collect(Mode::Periodic, &mut CleanupReport::default()).await;
            this.accountant.recount().await;
        });
        self.tasks.every(policy.orphan_period, &self.orphans, |orphans| async move {
            orphans.collect(Mode::Periodic, &mut CleanupReport::default()).await;
        });
        self.tasks.every(policy.image_period, &self.images, |images| async move {
            images.collect(Mode::Periodic, &mut CleanupReport::default()).await;
        });
        self.tasks.every(policy.pressure_period, &self.idle, |idle| async move {
            idle.run_round().await;
        });
        self.tasks.spawn(self.clone().watch_pressure());
        if let Some(watcher) = self.memory.clone() {
            let tasks = self.tasks.clone();
            self.tasks.spawn(async move { tasks.unless_stopped(watcher.run()).await });
        }
    }

    /// Runs every collector now, or only reports what each would do.
    pub(crate) async fn run_now(self: Arc<Self>, dry_run: bool) -> Result<CleanupReport> {
        let mode = if dry_run { Mode::DryRun } else { Mode::Requested };
        let mut report = CleanupReport::default();
        self.rotations.scan().await;
        self.collect(mode, &mut report).await;
        self.evictor.evict_as_needed(mode, &mut report, None).await;
        if self.tasks.is_stopping() { Err(stopped()) } else { Ok(report) }
    }

    /// Containers, orphans and the build cache come first, since they hold images.
    async fn collect(&self, mode: Mode, report: &mut CleanupReport) {
        self.containers.collect(mode, report).await;
        self.orphans.collect(mode, report).await;
        self.build_cache.relieve_pressure(mode, report).await;
        self.images.collect(mode, report).await;
    }

    async fn watch_pressure(self: Arc<Self>) {
        while !self.tasks.is_stopping() {
            let collection_done = std::mem::take(&mut *self.next_collection.lock()).drop_guard();
            let (began, mut report) = (Instant::now(), CleanupReport::default());
            if self.stats.has_disk_pressure() {
                self.collect(Mode::Periodic, &mut report).await;
            }
            self.quota.enforce(&mut report).await;
            self.evictor.evict_as_needed(Mode::Periodic, &mut report, Some(collection_done)).await;
            let freed_nothing = report.removals.is_empty() && !report.warnings.is_empty();
            let rest = async {
                sleep(if freed_nothing { began.elapsed() * IDLE_FACTOR } else { Duration::ZERO })
                    .await;
                let wanted = self.storage.cleanup_wanted.notified();
                timeout(self.settings.node.pressure_period, wanted).await
            };
            self.tasks.unless_stopped(rest).await;
        }
    }

    /// If the node or the namespace is short of disk space, waits for a collection, so that a
    /// create is not refused needlessly.
    pub(crate) async fn free_space_for_create(&self, namespace: &str) {
        let namespace = if namespace.is_empty() { DEFAULT_NAMESPACE } else { namespace };
        if self.stats.has_disk_pressure() || self.storage.admit_sandbox(namespace).is_err() {
            let collection_done = self.next_collection.lock().clone();
            self.storage.cleanup_wanted.notify_one();
            let _ = timeout(CREATE_WAIT_TIMEOUT, collection_done.cancelled()).await;
        }
    }
}
