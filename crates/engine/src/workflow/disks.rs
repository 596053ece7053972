//! A sandbox's disks, the paths of its files with or without them, and the space that they take.

use std::{
    collections::HashMap,
    fs::{self, Permissions},
    ops::Add,
    os::unix::fs::PermissionsExt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use cubelet_disk::{LoopDisk, MIN_BYTES, has_failed, sync_dirs};
use cubelet_sandbox_core::{
    Context, Error, ErrorKind, Metadata, Namespace, Quantity, Result, Sandbox, SandboxId,
    adapter::{DeletedFile, Disk, DiskUsage, Feature},
    spec::{Medium, SandboxSpec, Volume, VolumeSource},
};

use crate::{
    RuntimeClass, Storage, blocking,
    layout::{Layout, make_private_dir},
    storage::{DiskKey, FsKind, usage_of},
    volumes::{VolumePath, make_shared_dir},
};

/// The `sizeLimit` of an `emptyDir` that is not in memory.
pub(super) fn size_limit(volume: &Volume) -> Option<&Quantity> {
    let VolumeSource::EmptyDir(dir) = &volume.source else { return None };
    dir.size_limit.as_ref().filter(|limit| dir.medium == Medium::Disk && limit.units() > 0)
}

pub(crate) struct SandboxDisks {
    id: SandboxId,
    pub(super) namespace: Namespace,
    layout: Layout,
    class: Result<RuntimeClass>,
    storage: Arc<Storage>,
    /// Whether the sandbox is known to have no disk.
    is_diskless: AtomicBool,
}

impl SandboxDisks {
    pub(super) fn new(
        sandbox: &Metadata,
        layout: Layout,
        class: Result<RuntimeClass>,
        storage: Arc<Storage>,
    ) -> Self {
        let namespace = sandbox.namespace.clone();
        Self { id: sandbox.uid, namespace, layout, class, storage, is_diskless: false.into() }
    }

    pub(super) fn class(&self) -> Result<&RuntimeClass> {
        self.class.as_ref().map_err(Error::clone)
    }

    /// Gives the sandbox a disk, unless it has one or was set up without one.
    pub(super) async fn make_disk(&self, spec: &SandboxSpec) -> Result<()> {
        self.is_diskless.store(false, Ordering::SeqCst);
        self.close_failed_disks().await?;
        // Also with a disk, this directory shows that the root has sandboxes.
        make_private_dir(&self.layout.files)?;
        let most = || self.storage.capacity(FsKind::Images);
        if let Some(bytes) = spec.storage_limit() {
            let made = self.open_disk(Some(bytes.min(most()?))).await;
            return made.map(drop).context(|| "limits.ephemeral-storage");
        }
        let wants_one =
            self.class()?.require(Feature::EphemeralStorage).is_ok() && !self.layout.is_diskless();
        let default = self.storage.default_disk_bytes()?.filter(|_| wants_one);
        let request = match spec.storage_request() {
            0 => 0,
            bytes => bytes.min(most()?),
        };
        match self.open_disk(default.map(|bytes| bytes.max(request))).await {
            Err(error) if error.kind() == ErrorKind::Unimplemented => Ok(()),
            opened => opened.map(drop),
        }
    }

    /// Closes the disks if one has turned read-only, so that their next use mounts them again.
    pub(super) async fn close_failed_disks(&self) -> Result<()> {
        let disks = self.storage.disks_of(self.id);
        if !disks.is_empty()
            && blocking(move || Ok(disks.iter().any(|it| has_failed(&**it)))).await?
        {
            self.storage.forget(self.id).await;
            self.class()?.images.close_disk(self.id).await?;
        }
        Ok(())
    }

    /// The sandbox's own disk, which is mounted if need be.
    pub(crate) async fn disk(&self) -> Result<Option<Arc<dyn Disk>>> {
        self.open_disk(None).await
    }

    async fn open_disk(&self, new_bytes: Option<u64>) -> Result<Option<Arc<dyn Disk>>> {
        let (key, storage) = (DiskKey::Sandbox(self.id), &self.storage);
        let known = storage.disk(&key);
        if known.is_some() || self.is_diskless.load(Ordering::SeqCst) {
            return Ok(known);
        }
        let disk = self.class()?.images.open_disk(self.id, new_bytes).await?;
        match &disk {
            Some(disk) => storage.add_disk(key, &self.namespace, disk.clone(), None)?,
            None if self.layout.is_diskless() => self.is_diskless.store(true, Ordering::SeqCst),
            None => {}
        }
        Ok(disk)
    }

    /// Mounts the sandbox's disks, so that they are counted and limited, and can be copied from.
    pub(crate) async fn open_all(&self, sandbox: &Sandbox) -> Result<()> {
        self.disk().await?;
        for volume in &sandbox.spec.volumes {
            if LoopDisk::exists(&self.layout.volume_disk(&volume.name)) {
                self.empty_dir(volume).await?;
            }
        }
        Ok(())
    }

    /// The directory of the `emptyDir` volumes, except those that have disks of their own.
    pub(crate) async fn empty_dirs(&self) -> Result<VolumePath> {
        Ok(match self.disk().await? {
            Some(disk) => VolumePath::on_disk(disk).join("volumes"),
            None => VolumePath::on_host(self.layout.volumes()),
        })
    }

    /// The directory of the writable files that containers mount one by one, such as `/etc/hosts`.
    pub(super) async fn single_files(&self) -> Result<VolumePath> {
        Ok(match self.disk().await? {
            // No volume's name has a dot.
            Some(disk) => VolumePath::on_disk(disk).join("volumes/.files"),
            None => VolumePath::on_host(self.layout.files.clone()),
        })
    }

    /// Makes an `emptyDir` if it is missing. One with a `sizeLimit` is a disk of that size.
    pub(super) async fn empty_dir(&self, volume: &Volume) -> Result<VolumePath> {
        let key = DiskKey::EmptyDir(self.id, volume.name.clone());
        if let Some(disk) = self.storage.disk(&key) {
            return Ok(VolumePath::on_disk(disk));
        }
        let plain = self.empty_dirs().await?.join(&volume.name);
        let (dir, limit) = (self.layout.volume_disk(&volume.name), size_limit(volume));
        let (limit, own_disk) = (limit.map(Quantity::units), self.disk().await?);
        let (storage, namespace) = (self.storage.clone(), self.namespace.clone());
        blocking(move || {
            let own_bytes =
                own_disk.map(|disk| disk.measure()).transpose()?.map(|it| it.capacity_bytes);
            let size = limit.filter(|limit| own_bytes.is_some_and(|own| *limit < own));
            let disk = match size.filter(|_| !plain.local().exists()) {
                _ if LoopDisk::exists(&dir) => LoopDisk::open(&dir)?,
                Some(bytes) => {
                    let disk = LoopDisk::create(&dir, bytes.max(MIN_BYTES))?;
                    fs::set_permissions(disk.local_path(), Permissions::from_mode(0o777))?;
                    disk.flush().and_then(|()| sync_dirs(dir.ancestors().take(4)))?;
                    disk
                }
                None => return make_shared_dir(&plain.local()).map(|()| plain),
            };
            let disk: Arc<dyn Disk> = Arc::new(disk);
            storage.add_disk(key, &namespace, disk.clone(), limit)?;
            Ok(VolumePath::on_disk(disk))
        })
        .await
    }

    /// Removes the writable layers, `emptyDir` volumes and single files. No container may be
    /// running.
    pub(crate) async fn remove_files(&self) -> Result<()> {
        self.storage.forget(self.id).await;
        let (images, files) = (&self.class()?.images, self.layout.files.clone());
        // A removal that is stuck must not hold up the other.
        let (rootfs, files) = tokio::join!(
            images.remove_sandbox_files(self.id),
            blocking(move || cubelet_tree::remove(&files))
        );
        rootfs.map(|()| self.storage.forget_shared(self.id)).and(files)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Footprint {
    /// The writable layers and, if the sandbox has a disk of its own, all else on that disk.
    pub(crate) layers: DiskUsage,
    /// The part of `layers` that is `emptyDir` volumes.
    pub(crate) empty_dirs_on_disk: DiskUsage,
    /// The other `emptyDir` volumes, and the files that are mounted one by one.
    pub(crate) volumes: DiskUsage,
    pub(crate) logs: DiskUsage,
}

impl Footprint {
    pub(crate) fn total(self) -> DiskUsage {
        self.layers + self.volumes + self.logs
    }
}

/// The space in files that are deleted but still open, which no walk of a directory finds.
#[derive(Default)]
pub(crate) struct DeletedFiles {
    pub(crate) layers: DiskUsage,
    /// By the volume's name.
    pub(crate) empty_dirs: HashMap<String, DiskUsage>,
}

/// The volume that a deleted file was in. `None` is the root filesystem.
fn volume_of<'a>(spec: &'a SandboxSpec, file: &DeletedFile) -> Option<&'a Volume> {
    let container = spec.all_containers().find(|each| each.name == file.container)?;
    let above = container.volume_mounts.iter().filter(|it| file.path.starts_with(&it.mount_path));
    let innermost = above.max_by_key(|mount| mount.mount_path.len())?;
    // Nothing can be written to a generated volume, so the sandbox has moved its mount point.
    spec.volumes.iter().find(|it| it.name == innermost.name && !it.source.is_generated())
}

impl SandboxDisks {
    pub(crate) async fn footprint(&self, spec: &SandboxSpec) -> Footprint {
        let layout = &self.layout;
        let mut footprint = Footprint {
            layers: self.layers().await,
            volumes: usage_of(vec![layout.files.clone()]).await,
            logs: usage_of(vec![layout.logs.clone()]).await,
            empty_dirs_on_disk: DiskUsage::default(),
        };
        if layout.is_diskless() {
            // A disk is measured as a whole, with its deleted files.
            let deleted = self.deleted_files(spec).await;
            footprint.layers = footprint.layers + deleted.layers;
            footprint.volumes = deleted.empty_dirs.into_values().fold(footprint.volumes, Add::add);
        } else if !spec.volumes.is_empty()
            && self.storage.disk(&DiskKey::Sandbox(self.id)).is_some()
            && let Ok(empty_dirs) = self.empty_dirs().await
        {
            footprint.empty_dirs_on_disk =
                blocking(move || empty_dirs.usage()).await.unwrap_or_default();
        }
        footprint
    }

    /// The writable layers. What cannot be measured counts as nothing, so nobody is evicted for it.
    pub(crate) async fn layers(&self) -> DiskUsage {
        let Ok(class) = self.class() else { return DiskUsage::default() };
        class.images.rootfs_usage(self.id).await.unwrap_or_default()
    }

    /// Sums the deleted files. Host paths, persistent volumes and failures to measure count as
    /// nothing.
    pub(crate) async fn deleted_files(&self, spec: &SandboxSpec) -> DeletedFiles {
        let mut sums = DeletedFiles::default();
        let Ok(class) = self.class() else { return sums };
        for file in class.runtime.deleted_files(self.id).await.unwrap_or_default() {
            let sum = match volume_of(spec, &file) {
                None => &mut sums.layers,
                Some(Volume { name, source: VolumeSource::EmptyDir(_), .. }) => {
                    sums.empty_dirs.entry(name.clone()).or_default()
                }
                Some(_) => continue,
            };
            *sum = *sum + file.usage;
        }
        sums
    }
}
