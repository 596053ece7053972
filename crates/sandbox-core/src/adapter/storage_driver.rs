//! The traits for root filesystems, disks, snapshots and their garbage collection.

use std::sync::Arc;

use async_trait::async_trait;

use super::{
    Attempt, ByteStream, DiffEntry, Disk, DiskUsage, HostResource, Image, ImageConfig,
    ImageInventory, Images, OpenArchive, PackedFiles, Reservation, RootFs, unsupported,
};
use crate::{Digest, ImageRef, Namespace, Result, SandboxId};

/// All storage of a runtime class. Every type that has the five traits is a `StorageDriver`. The
/// last three have no required method.
pub trait StorageDriver: Images + RootFilesystems + Disks + Snapshots + StorageGc {}

impl<T: Images + RootFilesystems + Disks + Snapshots + StorageGc> StorageDriver for T {}

/// Creates and removes the writable root filesystems of containers.
#[async_trait]
pub trait RootFilesystems: Send + Sync + 'static {
    /// Creates a root filesystem from an image, which it holds, also across restarts.
    async fn create_rootfs(&self, container: &Attempt, image: &Image) -> Result<RootFs>;

    /// Prepares an idle root filesystem for another run, with its files and its original image.
    /// Fails with `NotFound` if there is none.
    async fn reopen_rootfs(&self, _container: &Attempt) -> Result<RootFs> {
        unsupported("keep a container's files across restarts")
    }

    /// Makes sure that [`Self::reopen_rootfs`] finds a root filesystem after a power cut. Flushing
    /// the files in it is up to the container.
    async fn sync_rootfs(&self, _container: &Attempt) -> Result<()> {
        Ok(())
    }

    /// Measures a sandbox's root filesystems without their images, and all else on its disk.
    async fn rootfs_usage(&self, _sandbox: SandboxId) -> Result<DiskUsage> {
        unsupported("measure root filesystems")
    }

    /// Removes one idle root filesystem.
    async fn remove_rootfs(&self, container: &Attempt) -> Result<()>;

    /// Removes all of a sandbox's root filesystems, and its disk.
    async fn remove_sandbox_files(&self, sandbox: SandboxId) -> Result<()>;
}

/// Gives each sandbox a [`Disk`], which enforces its storage limit.
#[async_trait]
pub trait Disks: Send + Sync + 'static {
    /// Mounts a sandbox's disk, or creates one of `new_bytes` if that is given and there is none.
    /// Root filesystems that are created later go on the disk. Its directory `volumes` is the
    /// caller's.
    async fn open_disk(
        &self,
        _sandbox: SandboxId,
        new_bytes: Option<u64>,
    ) -> Result<Option<Arc<dyn Disk>>> {
        new_bytes.map_or(Ok(None), |_| unsupported("limit ephemeral storage"))
    }

    /// Unmounts a sandbox's disk until it is next needed. The files stay.
    async fn close_disk(&self, _sandbox: SandboxId) -> Result<()> {
        Ok(())
    }
}

/// Saves root filesystems as snapshots, and serves those as images.
#[async_trait]
pub trait Snapshots: Send + Sync + 'static {
    /// Copies a root filesystem into a snapshot, under its container's name. The sandbox is frozen
    /// meanwhile, so work that can wait belongs in [`Self::commit_snapshot`]. `space` admits the
    /// copy, and is kept until the snapshot is committed or removed. `high_ids` are the
    /// [high IDs](crate::launch::IdMap::is_high) that the sandbox was made for, which may own files.
    async fn capture_snapshot(
        &self,
        _container: &Attempt,
        _snapshot: SandboxId,
        _high_ids: &[u32],
        _space: Arc<dyn Reservation>,
    ) -> Result<()> {
        unsupported("take snapshots")
    }

    /// Makes a captured snapshot durable and usable. Returns the space that it adds to its base.
    async fn commit_snapshot(&self, _snapshot: SandboxId) -> Result<DiskUsage> {
        unsupported("take snapshots")
    }

    /// Like [`Images::acquire`], for one container of a committed snapshot. The image has its base
    /// image's configuration and no name, and [`Images::list`] leaves it out.
    async fn acquire_snapshot(
        &self,
        _snapshot: SandboxId,
        _container: &str,
        _holder: SandboxId,
    ) -> Result<Image> {
        unsupported("take snapshots")
    }

    /// Streams one container of a committed snapshot as a tar archive of an OCI layout, which has
    /// one image with this name and configuration.
    async fn export_snapshot(
        &self,
        _snapshot: SandboxId,
        _container: &str,
        _name: &ImageRef,
        _config: &ImageConfig,
    ) -> Result<ByteStream> {
        unsupported("take snapshots")
    }

    /// Packs one container of a committed snapshot, with its image, for another store. Each archive
    /// is packed as its stream is read.
    async fn pack_snapshot(
        &self,
        _snapshot: SandboxId,
        _container: &str,
    ) -> Result<(PackedFiles, Vec<ByteStream>)> {
        unsupported("export snapshots")
    }

    /// Like [`Self::capture_snapshot`], from what [`Self::pack_snapshot`] gave, which is hostile. The
    /// image gets no name, and is charged to `namespace`. Returns its ID, unless it is `host`.
    async fn unpack_snapshot(
        &self,
        _snapshot: SandboxId,
        _container: &str,
        _files: PackedFiles,
        _archives: Vec<OpenArchive>,
        _namespace: &Namespace,
        _space: Arc<dyn Reservation>,
    ) -> Result<Option<Digest>> {
        unsupported("import snapshots")
    }

    /// Makes one container of a committed snapshot a pinned image with these names and this
    /// configuration. An image that loses its last name by that is unpinned. `space` admits the
    /// layers that have to be copied.
    async fn snapshot_to_image(
        &self,
        _snapshot: SandboxId,
        _container: &str,
        _names: &[ImageRef],
        _config: &ImageConfig,
        _space: Arc<dyn Reservation>,
    ) -> Result<Image> {
        unsupported("make an image of a snapshot")
    }

    /// Lists, by path, how a root filesystem differs from the same container's in a committed
    /// snapshot or, with `None`, from what it was made of. The container may be running.
    async fn diff(
        &self,
        _container: &Attempt,
        _snapshot: Option<SandboxId>,
    ) -> Result<Vec<DiffEntry>> {
        unsupported("compare files")
    }

    /// Removes a snapshot, committed or not. Layers that clones or later snapshots use stay.
    async fn remove_snapshot(&self, _snapshot: SandboxId) -> Result<()> {
        Ok(())
    }
}

/// Lets the garbage collector find and remove unused images and orphaned files.
#[async_trait]
pub trait StorageGc: Send + Sync + 'static {
    /// Lists every image and snapshot, with its layers.
    async fn inventory(&self) -> Result<ImageInventory> {
        unsupported("collect images")
    }

    /// Removes an image with all its names. Refuses one that has come into use, or been pinned,
    /// since [`Self::inventory`].
    async fn collect(&self, _id: &Digest) -> Result<()> {
        unsupported("collect images")
    }

    /// Lists root filesystems, disks, snapshots and abandoned pulls.
    async fn host_resources(&self) -> Result<Vec<HostResource>> {
        unsupported("find orphans")
    }

    /// Removes a resource that has no owner.
    async fn remove_orphan(&self, _resource: &HostResource) -> Result<()> {
        unsupported("find orphans")
    }
}
