//! containerd's images, and root filesystems on them.
//!
//! containerd keeps the names, the blobs and the unpacked layers. An [`ImageStore`] links to those
//! layers, and keeps the sandboxes' own files: writable layers, disks and snapshots.

mod catalog;
mod content;
mod layers;
mod leases;
mod upload;

use std::{path::Path, sync::Arc};

use async_trait::async_trait;
use cubelet_images::{
    ImageStore,
    external::{Lookup, PackedImage, full_name, is_found_by_id},
};
use cubelet_runtime_oci::KeyedMutex;
use cubelet_sandbox_core::{
    Context, Digest, ErrorKind, ImageRef, InstanceId, Result, SandboxId,
    adapter::{
        Attempt, ByteStream, Disk, DiskUsage, Disks, HostResource, HostResourceKind, Image,
        ImageConfig, ImageInventory, Images, Progress, PullContext, Reservation, RootFilesystems,
        RootFs, Snapshots, StorageGc,
    },
    spec::PullPolicy,
};
use tokio::sync::RwLock;

pub(crate) use self::layers::probe;
use self::{catalog::Catalog, leases::Leases};
use crate::{
    Settings,
    client::{Client, unless},
};

const HOST: [&str; 2] = ["host", "host:latest"];

/// The images in one namespace of containerd, as a
/// [`StorageDriver`](cubelet_sandbox_core::adapter::StorageDriver).
#[derive(derive_more::Debug)]
#[debug("ContainerdImages {{ .. }}")]
pub struct ContainerdImages {
    catalog: Catalog,
    store: ImageStore,
    /// Shared while an image is found and held, and exclusive while one is removed.
    removals: RwLock<()>,
    pulls: KeyedMutex<String>,
}

impl ContainerdImages {
    /// `store` must serve nothing else. Its settings say how registries are reached. containerd
    /// need not be up yet.
    pub fn new(store: ImageStore, instance: InstanceId, settings: &Settings) -> Result<Self> {
        settings.validate()?;
        let client = Client::new(settings);
        let catalog = Catalog::new(store.clone(), Leases::new(client.clone(), instance), client);
        Ok(Self { catalog, store, removals: RwLock::new(()), pulls: KeyedMutex::default() })
    }

    /// Ends this instance's leases, for good: its store is about to be deleted. The images stay in
    /// containerd.
    pub async fn end_leases(&self) -> Result<()> {
        for lease in self.catalog.leases.idle().await? {
            self.catalog.leases.end(&lease).await?;
        }
        Ok(())
    }

    /// Holds an image that the store has, with the operator's rights.
    async fn hold(&self, reference: &str, holder: Option<SandboxId>) -> Result<Image> {
        let (reference, operator) = (reference.into(), PullContext::default());
        self.store.acquire(&reference, PullPolicy::Never, holder, Arc::new(drop), &operator).await
    }

    /// Updates the store with containerd's image of a reference. Returns the image's ID if
    /// containerd has the full name.
    async fn sync_reference(&self, reference: &str) -> Result<Option<String>> {
        if let Some(name) = full_name(reference)?
            && let Some(image) = self.catalog.find(&name).await?
        {
            return Ok(Some(image.id.into()));
        }
        // The reference may be an ID, or have a short name in containerd.
        if !HOST.contains(&reference) {
            self.catalog.refresh().await?;
        }
        Ok(None)
    }

    /// Finds and holds an image with no registry, and with the operator's rights.
    async fn find(&self, reference: &str, holder: Option<SandboxId>) -> Result<Image> {
        self.find_as(reference, holder, &PullContext::default()).await
    }

    async fn find_as(
        &self,
        reference: &str,
        holder: Option<SandboxId>,
        context: &PullContext,
    ) -> Result<Image> {
        let _no_removal = self.removals.read().await;
        let id = self.sync_reference(reference).await?.filter(|_| !context.is_tenant);
        let reference = id.as_deref().unwrap_or(reference).into();
        self.store.acquire(&reference, PullPolicy::Never, holder, Arc::new(drop), context).await
    }

    async fn pull(
        &self,
        name: &str,
        holder: Option<SandboxId>,
        progress: &Progress,
        context: &PullContext,
    ) -> Result<Image> {
        let image = match self.store.packed_in_registry(name, context).await? {
            Lookup::Unchanged(id) => return self.find(id.as_ref(), holder).await,
            Lookup::Image(image) => image,
        };
        let id: &str = image.configuration.id.as_ref();
        let known = unless(ErrorKind::NotFound, self.find(name, None).await)?;
        if known.is_some_and(|known| known.id == id)
            && (0..image.configuration.diff_ids.len()).all(|index| image.may_reuse(index))
        {
            image.record_pull().await?;
            return self.find(id, holder).await;
        }
        let work = self.catalog.leases.begin_work().await?;
        let manifest = upload::unpack(&work, &image, progress).await?;
        let held = {
            let _no_removal = self.removals.read().await;
            upload::name(&work, &image, &manifest).await?;
            self.catalog.lease_and_add(&image.configuration, image.names.clone(), false).await?;
            image.record_pull().await?;
            self.hold(id, holder).await
        };
        work.finish().await;
        tracing::info!(image = name, "pulled into containerd");
        held
    }

    /// Adds imported images. None gets a name until all are unpacked.
    async fn add(&self, images: Vec<PackedImage>) -> Result<Vec<Image>> {
        let (work, silent) = (self.catalog.leases.begin_work().await?, Arc::new(drop) as Progress);
        let mut manifests = Vec::new();
        for image in &images {
            manifests.push(upload::unpack(&work, image, &silent).await?);
        }
        let _no_removal = self.removals.read().await;
        let mut added = Vec::new();
        for (image, manifest) in images.iter().zip(&manifests) {
            upload::name(&work, image, manifest).await?;
            let names = image.names.clone();
            added.push(self.catalog.lease_and_add(&image.configuration, names, true).await?);
        }
        work.finish().await;
        Ok(added)
    }

    async fn refresh(&self) -> Result<()> {
        let _no_removal = self.removals.read().await;
        self.catalog.refresh().await.map(drop)
    }
}

#[async_trait]
impl Images for ContainerdImages {
    fn check_reference(&self, reference: &ImageRef) -> Result<()> {
        self.store.check_reference(reference)
    }

    async fn acquire(
        &self,
        reference: &ImageRef,
        policy: PullPolicy,
        holder: Option<SandboxId>,
        progress: Progress,
        context: &PullContext,
    ) -> Result<Image> {
        let Some(name) = full_name(reference)?.filter(|_| policy != PullPolicy::Never) else {
            return self.find_as(reference, holder, context).await;
        };
        let suffices =
            |image: &Image| policy != PullPolicy::Always || is_found_by_id(image, reference, &name);
        let local = async || {
            let holder = holder.filter(|_| policy != PullPolicy::Always);
            unless(ErrorKind::NotFound, self.find_as(reference, holder, context).await)
        };
        match local().await?.filter(suffices) {
            Some(image) if policy == PullPolicy::Always => {
                return self.find(&image.id, holder).await;
            }
            Some(image) => return Ok(image),
            None => {}
        }
        // One namespace's slow pull holds up no other's.
        let _pulling = self.pulls.lock(format!("{} {name}", context.namespace)).await;
        if policy != PullPolicy::Always
            && let Some(image) = local().await?
        {
            return Ok(image);
        }
        (self.pull(&name, holder, &progress, context).await)
            .or_else(|error| self.store.already_held_image(reference, holder, context).ok_or(error))
            .context(|| format!("cannot pull {name}"))
    }

    async fn import(
        &self,
        source: &Path,
        name: Option<&ImageRef>,
        space: Arc<dyn Reservation>,
    ) -> Result<Vec<Image>> {
        let import =
            async { self.add(self.store.packed_in_archive(source, name, &space).await?).await };
        import.await.context(|| format!("cannot import {}", source.display()))
    }

    async fn list(&self) -> Result<Vec<Image>> {
        self.refresh().await?;
        self.store.list().await
    }

    async fn remove(&self, reference: &ImageRef) -> Result<()> {
        let _exclusive = self.removals.write().await;
        let records = self.catalog.refresh().await?;
        let image = self.hold(reference, None).await;
        self.store.remove(reference).await?;
        self.catalog.mirror_removal(&image?.id, records).await
    }

    async fn set_pinned(&self, reference: &ImageRef, pinned: bool) -> Result<Image> {
        self.refresh().await?;
        self.store.set_pinned(reference, pinned).await
    }

    async fn release_images(&self, sandbox: SandboxId) -> Result<()> {
        self.store.release_images(sandbox).await
    }
}

#[async_trait]
impl StorageGc for ContainerdImages {
    async fn collect(&self, id: &Digest) -> Result<()> {
        let _exclusive = self.removals.write().await;
        let records = self.catalog.refresh().await?;
        self.store.collect(id).await?;
        self.catalog.mirror_removal(id, records).await
    }

    async fn inventory(&self) -> Result<ImageInventory> {
        self.refresh().await?;
        let mut inventory = self.store.inventory().await?;
        if let Some(dir) = self.catalog.layers_dir.get() {
            inventory.directory.clone_from(dir);
        }
        Ok(inventory)
    }

    async fn host_resources(&self) -> Result<Vec<HostResource>> {
        let leases = self.catalog.abandoned_leases().await?.into_iter();
        let mut resources = self.store.host_resources().await?;
        resources.extend(leases.map(|id| HostResource::new(HostResourceKind::Lease, id, None)));
        Ok(resources)
    }

    async fn remove_orphan(&self, resource: &HostResource) -> Result<()> {
        if resource.kind != HostResourceKind::Lease {
            return self.store.remove_orphan(resource).await;
        }
        let _exclusive = self.removals.write().await;
        match self.catalog.abandoned_leases().await?.contains(&resource.name) {
            true => self.catalog.leases.end(&resource.name).await,
            false => Ok(()),
        }
    }
}

/// Implements traits with the local store's methods: containerd has no part in them.
macro_rules! delegate_to_store {
    ($($trait:ident { $(fn $name:ident($($arg:ident: $type:ty),*) -> $out:ty;)* })*) => {$(
        #[async_trait]
        impl $trait for ContainerdImages {$(
            async fn $name(&self, $($arg: $type),*) -> Result<$out> {
                self.store.$name($($arg),*).await
            }
        )*}
    )*};
}

delegate_to_store! {
    RootFilesystems {
        fn create_rootfs(container: &Attempt, image: &Image) -> RootFs;
        fn reopen_rootfs(container: &Attempt) -> RootFs;
        fn sync_rootfs(container: &Attempt) -> ();
        fn rootfs_usage(sandbox: SandboxId) -> DiskUsage;
        fn remove_rootfs(container: &Attempt) -> ();
        fn remove_sandbox_files(sandbox: SandboxId) -> ();
    }
    Disks {
        fn open_disk(sandbox: SandboxId, new_bytes: Option<u64>) -> Option<Arc<dyn Disk>>;
        fn close_disk(sandbox: SandboxId) -> ();
    }
    Snapshots {
        fn capture_snapshot(container: &Attempt, id: SandboxId, high_ids: &[u32],
            space: Arc<dyn Reservation>) -> ();
        fn commit_snapshot(id: SandboxId) -> DiskUsage;
        fn acquire_snapshot(id: SandboxId, container: &str, holder: SandboxId) -> Image;
        fn export_snapshot(id: SandboxId, container: &str, name: &ImageRef, config: &ImageConfig)
            -> ByteStream;
        fn remove_snapshot(id: SandboxId) -> ();
    }
}
