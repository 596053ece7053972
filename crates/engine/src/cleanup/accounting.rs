//! Keeps the ledger of disk space up to date.

use std::{collections::BTreeMap, sync::Arc};

use cubelet_gc_policy::Space;
use cubelet_sandbox_core::{
    Namespace,
    object::{Body, Kind},
};

use super::images::ImageCollector;
use crate::{
    Handle, ObjectRegistry, SandboxIndex, Storage, Tasks,
    storage::{Unmounted, space, usage_of},
    volumes::PersistentVolumes,
};

pub(crate) struct SpaceAccountant {
    pub(crate) storage: Arc<Storage>,
    pub(crate) images: Arc<ImageCollector>,
    pub(crate) sandboxes: Arc<SandboxIndex>,
    pub(crate) objects: Arc<ObjectRegistry>,
    pub(crate) persistent: Arc<PersistentVolumes>,
    pub(crate) tasks: Tasks,
}

impl SpaceAccountant {
    /// Starts to watch the disks. Every stored sandbox has to be in the sandbox index by now.
    pub(crate) fn start(self: &Arc<Self>) {
        let this = self.clone();
        self.tasks.spawn(async move { this.tasks.unless_stopped(this.storage.poll_disks()).await });
        let this = self.clone();
        self.tasks.spawn(async move {
            while this.tasks.unless_stopped(this.storage.recount_wanted.notified()).await.is_some()
            {
                this.images.count_stored().await;
            }
        });
    }

    /// Unmounts every disk. Containers keep their own mounts.
    pub(crate) async fn close(&self) {
        for sandbox in self.storage.sandboxes() {
            self.storage.forget(sandbox).await;
        }
        let volumes = self.persistent.clone();
        let _ = tokio::task::spawn_blocking(move || volumes.close_all()).await;
    }

    /// Measures images, logs and plain directories, and unmounts the idle disks of ended and hibernated
    /// sandboxes.
    pub(crate) async fn recount(&self) {
        self.images.count_stored().await;
        self.storage.set_plain_volumes(self.measure_plain_volumes().await);
        for owner in self.sandboxes.owners() {
            self.count_unmounted(&owner).await;
        }
        let known = self.storage.sandboxes();
        for sandbox in known.into_iter().filter(|id| self.sandboxes.owner(*id).is_none()) {
            self.storage.forget(sandbox).await;
        }
    }

    /// The usage of the persistent volumes that have no disk, by namespace.
    async fn measure_plain_volumes(&self) -> BTreeMap<Namespace, Space> {
        let mut held = BTreeMap::<Namespace, Space>::new();
        for object in self.objects.of_kind(Kind::Volume) {
            if let Body::Volume(volume) = &object.body
                && let (Some(claim), None) = (&volume.claim_ref, &volume.host_path)
                && let Some(directory) = self.persistent.plain_directory(&object.metadata.name)
            {
                let used = space(usage_of(vec![directory]).await);
                let sum = held.entry(claim.namespace.clone()).or_default();
                *sum = sum.plus(used);
            }
        }
        held
    }

    async fn count_unmounted(&self, owner: &Handle) {
        let (id, view) = (owner.id(), owner.view());
        let is_dormant =
            view.dormant && !(view.hibernating || view.taking_snapshot || view.settling);
        let is_idle = (view.sandbox.status.phase.is_terminal() || is_dormant) && !view.gone;
        let (demand, mut files) = self.storage.take_demand(id);
        if is_idle && demand != Some(true) {
            if demand.is_some() {
                self.storage.forget(id).await;
            }
            if let Ok(class) = owner.workflows.class() {
                let _ = class.images.close_disk(id).await;
            }
            // A disk is quick to measure, and plain directories no longer change.
            if files.is_none() || !owner.workflows.layout.is_diskless() {
                let on_disk = owner.footprint().await;
                files = Some(space(on_disk.layers + on_disk.volumes));
            }
        }
        // A sandbox that has been resumed is counted by its disk again.
        let files = files.filter(|_| is_idle);
        let logs = space(usage_of(vec![owner.workflows.layout.logs.clone()]).await);
        if !owner.view().gone {
            let namespace = view.sandbox.metadata.namespace.clone();
            self.storage.set_unmounted(id, Unmounted { namespace, logs, files });
        }
    }
}
