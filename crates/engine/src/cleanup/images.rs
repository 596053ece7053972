//! Collects images.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::PathBuf,
    sync::Arc,
};

use cubelet_gc_policy::{
    ByteSize, Image, ImagePlan, ImagePolicy, ImageReason, Layer, Signal, Space,
};
use cubelet_sandbox_core::{
    Digest, ErrorKind, ImageRef, Namespace, Result,
    adapter::{DiskUsage, ImageInventory, Reservation, StorageGc, StoredImage},
    object,
};
use cubelet_service::CleanupReport;

use super::round::{Item, ItemKind, Mode, Round, Rounds};
use crate::{
    Adapters, NodeStats, ObjectRegistry, Settings, Storage, Tasks, if_supported,
    layout::snapshot_checkpoint,
    now,
    objects::as_snapshot,
    since_epoch,
    storage::{FsKind, disk_usage, space, usage_of},
};

/// How often one round measures the disk, and plans anew.
const MAX_PLANS: usize = 8;

pub(super) fn image_name(stored: &StoredImage) -> String {
    stored.image.names.first().map_or(&*stored.image.id, ImageRef::as_str).to_owned()
}

pub(crate) fn is_protected(stored: &StoredImage) -> bool {
    stored.in_use || stored.image.pinned || stored.snapshot.is_some()
}

pub(crate) struct ImageCollector {
    pub(crate) root: PathBuf,
    pub(crate) settings: Arc<Settings>,
    pub(crate) adapters: Arc<Adapters>,
    pub(crate) objects: Arc<ObjectRegistry>,
    pub(crate) storage: Arc<Storage>,
    pub(crate) stats: Arc<NodeStats>,
    pub(crate) tasks: Tasks,
    pub(crate) rounds: Arc<Rounds>,
}

impl ImageCollector {
    /// Runs work with a reservation on the filesystem of images. If that is refused, and collecting
    /// images then frees space, the work runs once more. The operator's work has an empty
    /// namespace.
    pub(crate) async fn with_reservation<T, F: Future<Output = Result<T>>>(
        &self,
        namespace: &str,
        work: impl Fn(Arc<dyn Reservation>) -> F,
    ) -> Result<T> {
        let reservation = Arc::new(self.storage.reservation(namespace, FsKind::Images));
        let done = work(reservation.clone()).await;
        if done.is_ok() || !reservation.was_refused() {
            return done;
        }
        drop(reservation);
        if !self.collect_for_reservation().await {
            return done;
        }
        work(Arc::new(self.storage.reservation(namespace, FsKind::Images))).await
    }

    /// Collects images to make space for a refused reservation. Returns whether any was removed.
    pub(crate) async fn collect_for_reservation(&self) -> bool {
        let mut report = CleanupReport::default();
        if self.storage.wanted_of_images() != Space::ZERO {
            self.collect(Mode::Periodic, &mut report).await;
        }
        !report.removals.is_empty()
    }

    /// Like [`Self::collect_for_reservation`], for the root's filesystem, which images may not be on.
    pub(crate) async fn collect_for_node(&self) -> bool {
        self.stats.imagefs.is_none() && self.collect_for_reservation().await
    }

    /// Admits a write to the root's filesystem. Keep the result until the write is done.
    pub(crate) async fn admit_on_node(
        &self,
        namespace: &str,
        usage: DiskUsage,
    ) -> Result<impl Reservation + use<>> {
        let room = self.storage.reservation(namespace, FsKind::Node);
        match room.write(usage) {
            Err(_) if self.collect_for_node().await => room.write(usage),
            admitted => admitted,
        }
        .map(|()| room)
    }

    /// Counts images and snapshots to their namespaces, each layer once.
    pub(crate) async fn count_stored(&self) {
        self.storage.recount_stored(self.measure_stored()).await;
    }

    async fn measure_stored(&self) -> Result<[BTreeMap<Namespace, Space>; 2]> {
        let mut images = self.adapters.stored_images().await?;
        self.storage.set_shared(images.iter().flat_map(|it| &it.shared_bytes).copied().collect());
        let snapshots = self.objects.of_kind(object::Kind::Snapshot);
        let namespaces: HashMap<_, _> =
            snapshots.iter().map(|it| (it.metadata.uid, it.metadata.namespace.as_str())).collect();
        // A snapshot lists the layers of its image too, and those of the snapshots before it.
        images.sort_by_key(|stored| (stored.snapshot.is_some(), stored.image.added_at));
        let (mut stored, mut seen) = (BTreeMap::<Namespace, Space>::new(), HashSet::new());
        for image in images.iter().filter(|image| !self.is_collectable(image)) {
            let namespace = match image.snapshot {
                Some(snapshot) => namespaces.get(&snapshot).copied().unwrap_or_default(),
                None => &image.namespace,
            };
            let own = image.layers.iter().filter(|(name, _)| seen.insert(name));
            let own = own.fold(Space::ZERO, |sum, (_, usage)| sum.plus(space(*usage)));
            if !namespace.is_empty() {
                let sum = stored.entry(namespace.into()).or_default();
                *sum = sum.plus(own);
            }
        }
        let mut memory = BTreeMap::<Namespace, Space>::new();
        for (object, dir) in snapshots.iter().filter_map(|it| Some((it, self.checkpoint_of(it)?))) {
            let sum = memory.entry(object.metadata.namespace.clone()).or_default();
            *sum = sum.plus(space(usage_of(vec![dir]).await));
        }
        Ok([stored, memory])
    }

    /// The directory of a snapshot's memory, if it has any.
    pub(crate) fn checkpoint_of(&self, snapshot: &object::Object) -> Option<PathBuf> {
        let has_memory = as_snapshot(snapshot)?.spec.memory;
        has_memory.then(|| snapshot_checkpoint(&self.root, snapshot.metadata.uid))
    }

    /// A collectable image is not charged: it is only a cache, and a tenant cannot remove it.
    fn is_collectable(&self, image: &StoredImage) -> bool {
        let is_old = now().since(image.image.added_at) >= self.settings.node.images.ages().0;
        is_old && !is_protected(image)
    }

    pub(super) async fn collect(&self, mode: Mode, report: &mut CleanupReport) {
        let earlier = report.removals.len();
        let mut round = self.rounds.begin(mode, report).await;
        for store in self.adapters.stores() {
            self.collect_images_of(&**store, &mut round).await;
        }
        if !round.is_dry() && round.report.removals.len() > earlier {
            self.count_stored().await;
        }
    }

    async fn collect_images_of(&self, store: &dyn StorageGc, round: &mut Round<'_>) {
        match if_supported(self.remove_images(store, round).await) {
            Ok(Space::ZERO) => {}
            Ok(Space { bytes, inodes, .. }) => {
                let missing = match bytes {
                    0 => format!("{inodes} inodes"),
                    _ => ByteSize(bytes).to_string(),
                };
                let message = format!(
                    "the filesystem of images should have {missing} more free, and every image that \
                     is left is in use, pinned or new"
                );
                round.warn("shortfall".to_owned(), "FreeDiskSpaceFailed", message);
            }
            Err(error) => round.report_error(&error.context("cannot collect images")),
        }
    }

    /// Returns the space that is still missing.
    async fn remove_images(&self, store: &dyn StorageGc, round: &mut Round<'_>) -> Result<Space> {
        let (mut policy, mut tried) = (self.settings.node.images, HashSet::new());
        let mut shortfall = Space::ZERO;
        for _ in 0..MAX_PLANS {
            let inventory = store.inventory().await?;
            let plan = self.plan_images(&policy, &inventory, &tried, round.simulated_gain())?;
            shortfall = plan.shortfall;
            for removal in &plan.removals {
                let stored = &inventory.images[removal.id];
                let cause = match removal.reason {
                    ImageReason::Expired { .. } => "age",
                    ImageReason::Inodes { .. } => "inodes",
                    _ => "bytes",
                };
                if let (high, low) = policy.thresholds()
                    && cause != "age"
                    && high < 100
                {
                    // Once begun, collection goes on to the low threshold.
                    policy = policy.with_thresholds(low, low).unwrap_or(policy);
                }
                tried.insert(stored.image.id.clone());
                let item = Item::new(ItemKind::Image, image_name(stored), cause, removal.reason);
                let id = &stored.image.id;
                let removed = if round.is_dry() { Ok(()) } else { store.collect(id).await };
                let is_removed = match removed.as_ref().map_err(|error| error.kind()) {
                    // Somebody took it into use, pinned it or removed it meanwhile.
                    Err(ErrorKind::FailedPrecondition | ErrorKind::NotFound) => false,
                    _ => round.report_removal(item, removed.map(|()| disk_usage(removal.frees))),
                };
                // The space that later images free depends on this removal.
                if !is_removed {
                    break;
                }
            }
            if plan.removals.is_empty() || round.is_dry() || self.tasks.is_stopping() {
                break;
            }
            self.stats.flush().await;
        }
        Ok(shortfall)
    }

    fn plan_images(
        &self,
        policy: &ImagePolicy,
        inventory: &ImageInventory,
        tried: &HashSet<Digest>,
        simulated_gain: Space,
    ) -> Result<ImagePlan<usize>> {
        let images = inventory.images.iter().enumerate().map(|(index, stored)| {
            let layers = stored.layers.iter().map(|(name, size)| Layer::new(name, space(*size)));
            Image::new(index, layers, since_epoch(stored.image.added_at))
                .last_used_at(since_epoch(stored.last_used_at.unwrap_or_default()))
                .in_use(is_protected(stored) || tried.contains(&stored.image.id))
        });
        let ceiling = self.settings.node.images_ceiling;
        let disk = self.stats.filesystem(&inventory.directory, ceiling, simulated_gain)?;
        let (needed, images) = (self.needed_of_images(simulated_gain)?, images.collect::<Vec<_>>());
        Ok(policy.plan_to_free(needed, &images, disk, since_epoch(now())))
    }

    /// The space to free on the filesystem of images, to end the pressure there and to give room to
    /// the namespaces that have run out.
    fn needed_of_images(&self, simulated_gain: Space) -> Result<Space> {
        let readings = self.stats.readings(simulated_gain)?;
        let mut needed = self.storage.wanted_of_images().minus(simulated_gain);
        for shortage in self.settings.node.pressure.shortages(&readings) {
            let amount = match shortage.signal {
                Signal::Memory => continue,
                Signal::NodeBytes | Signal::NodeInodes if readings.imagefs.is_some() => continue,
                signal if signal.counts_inodes() => &mut needed.inodes,
                _ => &mut needed.bytes,
            };
            *amount = shortage.missing().max(*amount);
        }
        Ok(needed)
    }
}
