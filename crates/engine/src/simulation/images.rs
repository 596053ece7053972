//! The fake store of images.

use std::{path::Path, sync::Arc};

use async_trait::async_trait;
use cubelet_sandbox_core::{
    Digest, Error, ErrorKind, ImageRef, Result, SandboxId,
    adapter::{
        Attempt, DiskUsage, Disks, HostResource, HostResourceKind, Image, ImageInventory, Images,
        Overlay, Progress, PullContext, Reservation, RootFilesystems, RootFs, Snapshots, StorageGc,
        StoredImage,
    },
    spec::PullPolicy,
};

use super::{
    machine::{Machine, ROOTFS_BYTES},
    runtime::not_simulated,
    specs::MISSING_IMAGE,
    world::{Fake, World, call, require},
};
use crate::now;

const OF_SNAPSHOT: &str = "snapshot";

fn not_found(what: &str) -> Error {
    Error::new(ErrorKind::NotFound, format_args!("there is no such {what}"))
}

fn image(id: &str) -> Image {
    let mut image = Image::default();
    image.id = id.into();
    image
}

/// A root filesystem whose one mount identifies it to the fake runtime.
fn mounts(rootfs: &Attempt) -> RootFs {
    let (mut mounts, mut overlay) = (RootFs::default(), Overlay::default());
    overlay.target = rootfs.number.to_string();
    mounts.overlays.push(overlay);
    mounts
}

impl Machine {
    fn uses(&self, image: &str) -> bool {
        (self.sandboxes.values())
            .any(|held| held.images.contains(image) || held.rootfs.values().any(|own| own == image))
    }

    fn runs_on(&mut self, rootfs: &Attempt) -> bool {
        let process = self.of(rootfs.sandbox).processes.get(&rootfs.container);
        process.is_some_and(|process| process.rootfs == rootfs.number)
    }
}

impl World {
    fn remove_rootfs(&mut self, rootfs: &Attempt) {
        let is_used = self.machine.runs_on(rootfs);
        require!(self, !is_used, "the files of {rootfs:?} are removed while it runs");
        self.machine.of(rootfs.sandbox).rootfs.remove(rootfs);
    }
}

#[async_trait]
impl Images for Fake {
    fn check_reference(&self, _: &ImageRef) -> Result<()> {
        Ok(())
    }

    async fn acquire(
        &self,
        reference: &ImageRef,
        _: PullPolicy,
        holder: Option<SandboxId>,
        _: Progress,
        _: &PullContext,
    ) -> Result<Image> {
        call("acquire", holder.unwrap_or_default(), |world| {
            if reference == MISSING_IMAGE {
                return Err(not_found("image"));
            }
            world.machine.images.entry(reference.to_string()).or_insert_with(now);
            holder.map(|holder| world.machine.of(holder).images.insert(reference.to_string()));
            Ok(image(reference))
        })
        .await
    }

    async fn import(
        &self,
        _: &Path,
        _: Option<&ImageRef>,
        _: Arc<dyn Reservation>,
    ) -> Result<Vec<Image>> {
        not_simulated()
    }

    async fn list(&self) -> Result<Vec<Image>> {
        not_simulated()
    }

    async fn remove(&self, _: &ImageRef) -> Result<()> {
        not_simulated()
    }

    async fn release_images(&self, id: SandboxId) -> Result<()> {
        call("release", id, |world| {
            world.machine.of(id).images.clear();
            Ok(())
        })
        .await
    }
}

impl Disks for Fake {}

#[async_trait]
impl RootFilesystems for Fake {
    async fn create_rootfs(&self, rootfs: &Attempt, image: &Image) -> Result<RootFs> {
        call("create_rootfs", rootfs.sandbox, |world| {
            world.require_record(rootfs.sandbox);
            let is_there = image.id == OF_SNAPSHOT || world.machine.images.contains_key(&*image.id);
            require!(world, is_there, "the image of {rootfs:?} was collected");
            world.remove_rootfs(rootfs);
            world.machine.of(rootfs.sandbox).rootfs.insert(rootfs.clone(), image.id.to_string());
            Ok(mounts(rootfs))
        })
        .await
    }

    async fn reopen_rootfs(&self, rootfs: &Attempt) -> Result<RootFs> {
        call("reopen_rootfs", rootfs.sandbox, |world| {
            let found = world.machine.of(rootfs.sandbox).rootfs.get(rootfs);
            found.map(|_| mounts(rootfs)).ok_or_else(|| not_found("root filesystem"))
        })
        .await
    }

    async fn remove_rootfs(&self, rootfs: &Attempt) -> Result<()> {
        call("remove_rootfs", rootfs.sandbox, |world| {
            world.remove_rootfs(rootfs);
            Ok(())
        })
        .await
    }

    async fn remove_sandbox_files(&self, id: SandboxId) -> Result<()> {
        call("remove files", id, |world| {
            world.machine.of(id).checkpoint = None;
            let all = world.machine.of(id).rootfs.clone();
            all.keys().for_each(|rootfs| world.remove_rootfs(rootfs));
            Ok(())
        })
        .await
    }

    async fn rootfs_usage(&self, id: SandboxId) -> Result<DiskUsage> {
        call("rootfs_usage", id, |world| {
            let bytes = world.machine.of(id).rootfs.len() as u64 * ROOTFS_BYTES;
            Ok(DiskUsage { bytes, inodes: 0 })
        })
        .await
    }
}

#[async_trait]
impl StorageGc for Fake {
    async fn inventory(&self) -> Result<ImageInventory> {
        call("inventory", SandboxId::default(), |world| {
            let mut inventory = ImageInventory::default();
            inventory.directory.clone_from(&world.root);
            inventory.images.extend(world.machine.images.iter().map(|(id, added_at)| {
                let mut stored = StoredImage::default();
                (stored.image, stored.in_use) = (image(id), world.machine.uses(id));
                stored.image.added_at = *added_at;
                stored
            }));
            Ok(inventory)
        })
        .await
    }

    async fn collect(&self, id: &Digest) -> Result<()> {
        call("collect", SandboxId::default(), |world| {
            if world.machine.uses(id) {
                return Err(Error::precondition("it is in use"));
            }
            world.machine.images.remove(id.as_str()).map(drop).ok_or_else(|| not_found("image"))
        })
        .await
    }

    async fn host_resources(&self) -> Result<Vec<HostResource>> {
        call("image resources", SandboxId::default(), |world| {
            let machine = &world.machine;
            let mounts =
                machine.host_resources(HostResourceKind::Mount, |it| !it.rootfs.is_empty());
            let snapshot =
                |id: &_| HostResource::new(HostResourceKind::Snapshot, "fake", Some(*id));
            Ok(mounts.into_iter().chain(machine.snapshots.keys().map(snapshot)).collect())
        })
        .await
    }
}

#[async_trait]
impl Snapshots for Fake {
    async fn capture_snapshot(
        &self,
        rootfs: &Attempt,
        snapshot: SandboxId,
        _: &[u32],
        _: Arc<dyn Reservation>,
    ) -> Result<()> {
        call("capture", rootfs.sandbox, |world| {
            let is_still =
                world.machine.of(rootfs.sandbox).frozen || !world.machine.runs_on(rootfs);
            require!(world, is_still, "{rootfs:?} is captured while it writes");
            let found = world.machine.of(rootfs.sandbox).rootfs.get(rootfs);
            found.ok_or_else(|| not_found("root filesystem"))?;
            world.machine.snapshots.insert(snapshot, false);
            Ok(())
        })
        .await
    }

    async fn commit_snapshot(&self, snapshot: SandboxId) -> Result<DiskUsage> {
        call("commit_snapshot", snapshot, |world| {
            *world.machine.snapshots.get_mut(&snapshot).ok_or_else(|| not_found("snapshot"))? =
                true;
            Ok(DiskUsage::default())
        })
        .await
    }

    async fn acquire_snapshot(
        &self,
        snapshot: SandboxId,
        _: &str,
        holder: SandboxId,
    ) -> Result<Image> {
        call("acquire_snapshot", holder, |world| {
            let is_sealed = world.machine.snapshots.get(&snapshot) == Some(&true);
            require!(
                world,
                is_sealed,
                "{holder} is based on snapshot {snapshot}, which has no files"
            );
            Ok(image(OF_SNAPSHOT))
        })
        .await
    }

    async fn remove_snapshot(&self, snapshot: SandboxId) -> Result<()> {
        call("remove_snapshot", snapshot, |world| {
            world.machine.snapshots.remove(&snapshot);
            Ok(())
        })
        .await
    }
}
