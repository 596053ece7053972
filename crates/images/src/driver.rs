//! The store's implementation of the storage traits.

use std::{path::Path, sync::Arc};

use async_trait::async_trait;
use cubelet_sandbox_core::{
    Context, Digest, Error, ErrorKind, ImageRef, Namespace, Result, SandboxId,
    adapter::{
        Attempt, ByteStream, DiffEntry, Disk, DiskUsage, Disks, HostResource, Image, ImageConfig,
        ImageInventory, Images, OpenArchive, PackedFiles, Progress, PullContext, Reservation,
        RootFilesystems, RootFs, Snapshots, StorageGc, StoredImage,
    },
    spec::PullPolicy,
};

use crate::{
    ImageStore,
    catalog::no_such_image,
    digest, excerpt, host, import, orphans,
    reference::Selector,
    rootfs::{self, Base},
    snapshot::{self, SnapshotImage},
    state::State,
};

#[async_trait]
impl Images for ImageStore {
    fn check_reference(&self, reference: &ImageRef) -> Result<()> {
        Selector::parse(reference).map(drop)
    }

    async fn acquire(
        &self,
        reference: &ImageRef,
        policy: PullPolicy,
        holder: Option<SandboxId>,
        progress: Progress,
        context: &PullContext,
    ) -> Result<Image> {
        self.find_or_pull(reference, policy, holder, &progress, context).await
    }

    async fn release_images(&self, sandbox: SandboxId) -> Result<()> {
        self.blocking(move |state| {
            state.release(sandbox, None);
            state.rootfs.release(sandbox)
        })
        .await
    }

    async fn import(
        &self,
        source: &Path,
        name: Option<&ImageRef>,
        space: Arc<dyn Reservation>,
    ) -> Result<Vec<Image>> {
        let (path, name) = (source.to_owned(), name.map(|it| import::check_name(it)).transpose()?);
        let images = self
            .cancellable(move |state, cancel| import::import(state, &path, name, &space, cancel));
        self.tidy_on_failure(images).await.context(|| format!("cannot import {}", source.display()))
    }

    async fn list(&self) -> Result<Vec<Image>> {
        let mut images =
            Vec::from_iter(self.state.catalog.inventory().into_iter().map(|it| it.image));
        images.sort_by_key(|image| std::cmp::Reverse(image.added_at));
        images.push(host::image(self.state.created_at));
        Ok(images)
    }

    async fn remove(&self, reference: &ImageRef) -> Result<()> {
        let selector = Selector::parse(reference)?;
        if selector == Selector::Host {
            return Err(Error::precondition("the image host is built in, and cannot be removed"));
        }
        let found = self.blocking(move |state| state.catalog.remove(&selector)).await;
        if !found.context(|| format!("cannot remove image {reference}"))? {
            return Err(no_such_image(reference));
        }
        self.state.layers.remover.wait_for_current().await;
        Ok(())
    }

    async fn set_pinned(&self, reference: &ImageRef, pinned: bool) -> Result<Image> {
        match Selector::parse(reference)? {
            Selector::Host if pinned => Ok(host::image(self.state.created_at)),
            Selector::Host => {
                Err(Error::precondition("the image host is built in, and cannot be unpinned"))
            }
            selector => (self.blocking(move |state| state.catalog.set_pinned(&selector, pinned)))
                .await?
                .ok_or_else(|| no_such_image(reference)),
        }
    }

    async fn import_rootfs(
        &self,
        source: &Path,
        name: &ImageRef,
        space: Arc<dyn Reservation>,
    ) -> Result<Image> {
        let (path, name) = (source.to_owned(), import::check_tagged_name(name)?);
        let image = self.cancellable(move |state, cancel| {
            import::import_rootfs(state, &path, name, &space, cancel)
        });
        self.tidy_on_failure(image).await.context(|| format!("cannot import {}", source.display()))
    }

    async fn tag(&self, source: &ImageRef, name: &ImageRef) -> Result<Image> {
        self.add_name(source, name).await
    }

    async fn export(&self, reference: &ImageRef) -> Result<ByteStream> {
        self.to_archive(reference).await
    }

    async fn push(&self, name: &ImageRef) -> Result<Digest> {
        Ok(self.to_registry(name).await?.to_string().into())
    }
}

#[async_trait]
impl RootFilesystems for ImageStore {
    async fn create_rootfs(&self, container: &Attempt, image: &Image) -> Result<RootFs> {
        let (sandbox, name, id) = (container.sandbox, rootfs::name(container)?, image.id.clone());
        self.blocking(move |state| {
            (state.hold(sandbox, &name, id.into()))
                .and_then(|(base, lowers)| state.rootfs.create(sandbox, &name, &base, lowers))
                .inspect_err(|_| state.release(sandbox, Some(&name)))
        })
        .await
    }

    async fn reopen_rootfs(&self, container: &Attempt) -> Result<RootFs> {
        let (sandbox, name) = (container.sandbox, rootfs::name(container)?);
        self.blocking(move |state| {
            let none = || Error::new(ErrorKind::NotFound, "the container has no root filesystem");
            let Base { image, snapshot } = state.rootfs.base(sandbox, &name)?.ok_or_else(none)?;
            let image = if host::is_skeleton(&image) { host::ID.to_owned() } else { image };
            let (base, lowers) = state.hold(sandbox, &name, snapshot.unwrap_or(image))?;
            state.rootfs.reopen(sandbox, &name, &base, lowers)
        })
        .await
    }

    async fn sync_rootfs(&self, container: &Attempt) -> Result<()> {
        let (sandbox, name) = (container.sandbox, rootfs::name(container)?);
        self.blocking(move |state| state.rootfs.sync(sandbox, &name)).await
    }

    async fn rootfs_usage(&self, sandbox: SandboxId) -> Result<DiskUsage> {
        self.blocking(move |state| state.rootfs.usage(sandbox)).await
    }

    async fn remove_rootfs(&self, container: &Attempt) -> Result<()> {
        let (sandbox, name) = (container.sandbox, rootfs::name(container)?);
        self.blocking(move |state| {
            state.rootfs.remove(sandbox, &name).map(|()| state.release(sandbox, Some(&name)))
        })
        .await
    }

    async fn remove_sandbox_files(&self, sandbox: SandboxId) -> Result<()> {
        self.blocking(move |it| it.rootfs.remove_all(sandbox).map(|()| it.release(sandbox, None)))
            .await
    }
}

#[async_trait]
impl Disks for ImageStore {
    async fn open_disk(
        &self,
        sandbox: SandboxId,
        new_bytes: Option<u64>,
    ) -> Result<Option<Arc<dyn Disk>>> {
        let open = move |state: &State| {
            // The runtime reports a layer that is missing, and a removal needs none.
            if let Err(error) = state.snapshot_mounts.open(sandbox, &state.snapshots) {
                tracing::warn!(%error, %sandbox, "the files of a snapshot cannot be read");
            }
            state.rootfs.disks.open(sandbox, new_bytes)
        };
        Ok(self.blocking(open).await?.map(|disk| disk as _))
    }

    async fn close_disk(&self, sandbox: SandboxId) -> Result<()> {
        self.blocking(move |state| {
            if state.rootfs.disks.close(sandbox) {
                state.snapshot_mounts.close(sandbox);
            }
            Ok(())
        })
        .await
    }
}

#[async_trait]
impl Snapshots for ImageStore {
    async fn capture_snapshot(
        &self,
        container: &Attempt,
        snapshot: SandboxId,
        high_ids: &[u32],
        space: Arc<dyn Reservation>,
    ) -> Result<()> {
        let (attempt, ids) = (container.clone(), high_ids.to_vec());
        (self.blocking(move |state| snapshot::capture(state, &attempt, snapshot, ids, space)).await)
            .context(|| format!("cannot copy the files of container {}", container.container))
    }

    async fn commit_snapshot(&self, snapshot: SandboxId) -> Result<DiskUsage> {
        self.blocking(move |state| snapshot::commit(state, snapshot)).await
    }

    async fn acquire_snapshot(
        &self,
        snapshot: SandboxId,
        container: &str,
        holder: SandboxId,
    ) -> Result<Image> {
        let id = SnapshotImage { snapshot, container: container.into() };
        snapshot::acquire(&self.state, &id, holder)
    }

    async fn export_snapshot(
        &self,
        snapshot: SandboxId,
        container: &str,
        name: &ImageRef,
        config: &ImageConfig,
    ) -> Result<ByteStream> {
        let id = SnapshotImage { snapshot, container: container.into() };
        let (name, config) = (name.clone(), config.clone());
        self.cancellable(move |state, cancel| snapshot::export(state, &id, &name, &config, cancel))
            .await
    }

    async fn pack_snapshot(
        &self,
        snapshot: SandboxId,
        container: &str,
    ) -> Result<(PackedFiles, Vec<ByteStream>)> {
        let id = SnapshotImage { snapshot, container: container.into() };
        self.blocking(move |state| snapshot::pack_files(state, &id)).await
    }

    async fn unpack_snapshot(
        &self,
        snapshot: SandboxId,
        container: &str,
        files: PackedFiles,
        archives: Vec<OpenArchive>,
        namespace: &Namespace,
        space: Arc<dyn Reservation>,
    ) -> Result<Option<Digest>> {
        let (id, namespace) =
            (SnapshotImage { snapshot, container: container.into() }, namespace.clone());
        let image = self.cancellable(move |state, cancel| {
            snapshot::unpack_files(state, id, (&files, &archives), &namespace, &space, cancel)
        });
        let image = self.tidy_on_failure(image).await;
        let image =
            image.context(|| format!("cannot unpack the files of container {container}"))?;
        Ok(image.map(|id| id.to_string().into()))
    }

    async fn snapshot_to_image(
        &self,
        snapshot: SandboxId,
        container: &str,
        names: &[ImageRef],
        config: &ImageConfig,
        space: Arc<dyn Reservation>,
    ) -> Result<Image> {
        let id = SnapshotImage { snapshot, container: container.into() };
        let names = names.iter().map(|name| import::check_name(name)).collect::<Result<_>>()?;
        let config = config.clone();
        self.blocking(move |state| snapshot::to_image(state, &id, names, config, &*space)).await
    }

    async fn diff(
        &self,
        container: &Attempt,
        snapshot: Option<SandboxId>,
    ) -> Result<Vec<DiffEntry>> {
        let attempt = container.clone();
        self.blocking(move |state| snapshot::diff(state, &attempt, snapshot)).await
    }

    async fn remove_snapshot(&self, snapshot: SandboxId) -> Result<()> {
        let dirs = self.blocking(move |state| snapshot::remove(state, snapshot)).await?;
        match dirs {
            Some(dirs) => self.state.layers.remover.wait_for(&dirs).await,
            None => self.state.layers.remover.wait_for_current().await,
        }
        Ok(())
    }
}

#[async_trait]
impl StorageGc for ImageStore {
    async fn inventory(&self) -> Result<ImageInventory> {
        self.blocking(|state| {
            let mut host = StoredImage::default();
            host.image = host::image(state.created_at);
            host.in_use = state.host.is_held();
            let mut inventory = ImageInventory::default();
            inventory.directory = state.layers.dir().to_owned();
            inventory.images =
                [state.catalog.inventory(), vec![host], snapshot::inventory(state)].concat();
            Ok(inventory)
        })
        .await
    }

    async fn collect(&self, id: &Digest) -> Result<()> {
        let collecting = || format!("cannot collect image {}", excerpt(id));
        if *id == host::ID || SnapshotImage::parse(id).is_some() {
            let why = "it is built in, or belongs to a snapshot";
            return Err(Error::precondition(why)).context(collecting);
        }
        let digest = digest::parse(id)?;
        if !self.blocking(move |state| state.catalog.collect(&digest)).await.context(collecting)? {
            return Err(no_such_image(id));
        }
        self.state.layers.remover.wait_for_current().await;
        Ok(())
    }

    async fn host_resources(&self) -> Result<Vec<HostResource>> {
        self.blocking(orphans::list).await
    }

    async fn remove_orphan(&self, resource: &HostResource) -> Result<()> {
        let resource = resource.clone();
        self.blocking(move |state| orphans::remove(state, &resource)).await
    }
}
