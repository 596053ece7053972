//! Collects what builds leave: their cache, and the sandboxes of steps that a crash cut off.

use std::{collections::HashSet, sync::Arc, time::Duration};

use cubelet_gc_policy::{Signal, Space};
use cubelet_sandbox_core::{
    Digest, Error, ErrorKind, Result,
    adapter::DiskUsage,
    object::{Kind, Object, ObjectKey, Snapshot},
    spec::VolumeSource,
};
use cubelet_service::{BUILD_CACHE, BUILD_STEP, CleanupReport, WARM_START};
use tokio::time::timeout;

use super::round::{BY_QUOTA, Item, ItemKind, Mode, Round, Rounds, label};
use crate::{
    NodeStats, ObjectRegistry, SandboxIndex, Settings, Storage, Tasks,
    controllers::{
        delete::{ClaimedSandboxes, Deleter},
        snapshots::SnapshotController,
    },
    now,
    objects::as_snapshot,
    owner::delete_all,
};

/// A removal that fails is retried for ever, and the other collectors must not wait for that.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct BuildCacheCollector {
    pub(crate) settings: Arc<Settings>,
    pub(crate) sandboxes: Arc<SandboxIndex>,
    pub(crate) objects: Arc<ObjectRegistry>,
    pub(crate) snapshots: Arc<SnapshotController>,
    pub(crate) deleter: Arc<Deleter>,
    pub(crate) storage: Arc<Storage>,
    pub(crate) stats: Arc<NodeStats>,
    pub(crate) tasks: Tasks,
    pub(crate) rounds: Arc<Rounds>,
}

impl BuildCacheCollector {
    /// Deletes the sandboxes of an earlier engine's builds. No build of this one has begun yet.
    pub(crate) fn remove_interrupted_steps(&self) {
        let mut steps = self.sandboxes.owners();
        steps.retain(|owner| owner.sandbox().metadata.annotations.contains_key(BUILD_STEP));
        if !steps.is_empty() {
            self.tasks.spawn(async move { delete_all(&steps, Some(Duration::ZERO)).await });
        }
    }

    /// Removes the cached steps on an image, which would keep it from being removed.
    pub(crate) async fn remove_steps_on(&self, image: &Digest) -> Result<()> {
        let is_on_image = |object: &&Arc<Object>| {
            let mut containers = as_snapshot(object).into_iter().flat_map(Snapshot::containers);
            containers.any(|container| container.image == image.as_str())
        };
        let keys = Vec::from_iter(self.unused().iter().filter(is_on_image).map(|it| it.key()));
        if keys.is_empty() { Ok(()) } else { self.delete(keys).await }
    }

    /// Removes cached objects of any namespace while the node is short of disk space.
    pub(super) async fn relieve_pressure(&self, mode: Mode, report: &mut CleanupReport) {
        let is_short = |round: &Round<'_>| {
            self.stats.readings(round.simulated_gain()).is_ok_and(|readings| {
                let shortages = self.settings.node.pressure.shortages(&readings);
                shortages.iter().any(|shortage| shortage.signal != Signal::Memory)
            })
        };
        let unused = self.unused();
        self.remove_while(is_short, unused, ("pressure", "the node"), mode, report).await;
    }

    /// Removes a namespace's cached objects until it has the room `wanted`.
    pub(super) async fn make_room(
        &self,
        namespace: &str,
        wanted: Space,
        report: &mut CleanupReport,
    ) {
        let is_short = |_: &Round<'_>| !self.storage.would_have(namespace, wanted, Space::ZERO);
        let mut own = self.unused();
        own.retain(|object| object.metadata.namespace == namespace);
        self.remove_while(is_short, own, (BY_QUOTA, "its namespace"), Mode::Periodic, report).await;
    }

    /// The cached objects that nothing uses: the steps by their last use, and then the volumes and
    /// the snapshots of warm starts.
    fn unused(&self) -> Vec<Arc<Object>> {
        let mut cached =
            [self.objects.of_kind(Kind::Snapshot), self.objects.of_kind(Kind::VolumeClaim)]
                .concat();
        cached.retain(|object| {
            let own = &object.metadata;
            [BUILD_CACHE, WARM_START].iter().any(|it| own.labels.contains_key(*it))
                && own.deletion_timestamp.is_none()
        });
        if cached.is_empty() {
            return cached;
        }
        let mut used: HashSet<_> = self.snapshots.snapshot_users().into_keys().collect();
        for view in self.sandboxes.views() {
            for volume in &view.sandbox.spec.volumes {
                if let VolumeSource::PersistentVolumeClaim(claim) = &volume.source {
                    let namespace = &view.sandbox.metadata.namespace;
                    used.insert(ObjectKey::new(Kind::VolumeClaim, namespace, &claim.claim_name));
                }
            }
        }
        cached.retain(|object| !used.contains(&object.key()));
        // Each use of a step puts off its expiry.
        cached.sort_by_key(|object| {
            let expiry = as_snapshot(object).and_then(Snapshot::expires_at);
            (expiry.is_none(), expiry, object.metadata.creation_timestamp)
        });
        cached
    }

    /// New objects are spared as new images are, since a running build is about to use them.
    async fn remove_while(
        &self,
        is_short: impl Fn(&Round<'_>) -> bool,
        mut candidates: Vec<Arc<Object>>,
        (cause, who): (&str, &str),
        mode: Mode,
        report: &mut CleanupReport,
    ) {
        let min_age = self.settings.node.images.ages().0;
        candidates.retain(|object| now().since(object.metadata.creation_timestamp) >= min_age);
        let mut round = self.rounds.begin(mode, report).await;
        for object in candidates {
            if !is_short(&round) {
                return;
            }
            let why = format!("{who} is short of disk space");
            let item = Item::new(ItemKind::BuildCache, label(&object.metadata), cause, why);
            let bytes = as_snapshot(&object).map_or(0, |snapshot| snapshot.status.size_bytes);
            let frees = DiskUsage { bytes, inodes: 0 };
            if !round.remove(item, frees, self.delete(vec![object.key()])).await {
                return;
            }
        }
    }

    async fn delete(&self, keys: Vec<ObjectKey>) -> Result<()> {
        let deletion = self.deleter.clone().delete(keys, None, false, ClaimedSandboxes::Keep);
        match timeout(REMOVAL_TIMEOUT, self.tasks.spawn(deletion)).await {
            Ok(joined) => joined.map_err(Error::internal)?.map(drop),
            Err(_) => Err(Error::new(ErrorKind::DeadlineExceeded, "its files are still there")),
        }
    }
}
