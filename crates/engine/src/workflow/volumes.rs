//! Makes a sandbox's volumes, and says how a container mounts them.

use std::{
    os::{fd::AsRawFd, unix::fs::symlink},
    path::PathBuf,
    sync::Arc,
};

use cubelet_sandbox_core::{
    Context, Error, ErrorKind, Origin, Quantity, Result, Sandbox,
    adapter::{Mount, MountSource},
    machine::Outcome,
    spec::{Container, Medium, Volume, VolumeSource},
};

use super::Workflows;
use crate::{
    blocking,
    layout::make_private_dir,
    lock,
    volumes::{
        generated::{self, Ownership},
        give_to_group, host_path, make_shared_dir,
    },
};

/// The size of a volume that is kept in memory, if it is one. Secrets so never touch a disk.
fn in_memory(volume: &Volume) -> Option<Option<u64>> {
    match &volume.source {
        VolumeSource::EmptyDir(dir) if dir.medium == Medium::Memory => {
            Some(dir.size_limit.as_ref().map(Quantity::units).filter(|bytes| *bytes > 0))
        }
        source => source.is_generated().then_some(None),
    }
}

fn about(volume: &Volume) -> impl FnOnce() -> String {
    || format!("volume {}", volume.name)
}

impl Workflows {
    /// Makes the volumes that are on a disk, and checks that the others can be made.
    pub(super) async fn make_disk_volumes(&self, sandbox: &Sandbox) -> Result<()> {
        lock(&self.notes).disk = None;
        self.empty_dirs(sandbox).await?;
        for volume in &sandbox.spec.volumes {
            self.source(sandbox, volume).await?;
        }
        Ok(())
    }

    /// The directory of its `emptyDir` volumes. With a limit on its storage, that is on a disk of its
    /// own, which is made if it is missing.
    pub(crate) async fn empty_dirs(&self, sandbox: &Sandbox) -> Result<PathBuf> {
        let Some(bytes) = sandbox.spec.storage_limit() else { return Ok(self.layout.volumes()) };
        if let Some(known) = lock(&self.notes).disk.clone() {
            return Ok(known);
        }
        let made = self.class()?.images.create_disk(self.id, bytes).await;
        let made = made.context(|| "limits.ephemeral-storage")?;
        Ok(lock(&self.notes).disk.insert(made).clone())
    }

    /// Makes [`Layout::single_files`](crate::layout::Layout::single_files), and answers with a path
    /// of it that can be mounted.
    pub(super) async fn make_single_files(&self, sandbox: &Sandbox) -> Result<PathBuf> {
        let mut on_disk = None;
        if sandbox.spec.storage_limit().is_some() {
            // No volume's name has a dot.
            on_disk = Some(self.empty_dirs(sandbox).await?.join(".files"));
        }
        let layout = self.layout.clone();
        blocking(move || {
            make_private_dir(&layout.files)?;
            let Some(on_disk) = on_disk else { return Ok(layout.files) };
            make_private_dir(&on_disk)?;
            let link = layout.single_files(true);
            if !link.is_symlink() {
                symlink(&on_disk, &link).context(|| format!("cannot make {}", link.display()))?;
            }
            Ok(on_disk)
        })
        .await
    }

    /// Where [`Self::make_single_files`] has put them.
    pub(super) fn single_files(&self, sandbox: &Sandbox) -> PathBuf {
        let path = self.layout.single_files(sandbox.spec.storage_limit().is_some());
        path.read_link().unwrap_or(path)
    }

    /// Writes the volumes that are in the sandbox's own memory. One that fails holds up no other.
    pub(super) async fn fill_memory_volumes(&self, sandbox: &Sandbox) -> Result<()> {
        let mut outcome = Ok(());
        for volume in &sandbox.spec.volumes {
            outcome = outcome.and(self.fill(sandbox, volume).await.context(about(volume)));
        }
        outcome
    }

    async fn fill(&self, sandbox: &Sandbox, volume: &Volume) -> Result<()> {
        let Some(bytes) = in_memory(volume) else { return Ok(()) };
        let group = sandbox.spec.security_context.fs_group;
        let files = self.shared.in_scope(sandbox, |scope| scope.files(&volume.source))?;
        if files.is_none() && group.is_none() {
            return Ok(());
        }
        let opened = self.class()?.runtime.open_memory_volume(self.id, &volume.name, bytes).await?;
        blocking(move || {
            let path = PathBuf::from(format!("/proc/self/fd/{}", opened.directory.as_raw_fd()));
            let owner = Ownership {
                user: opened.first_id,
                group: opened.first_id + group.unwrap_or_default(),
                group_reads: group.is_some(),
            };
            let filled = match files {
                Some(files) => generated::write(&path, &files, owner).map_err(Error::from),
                None => give_to_group(&path, owner.group),
            };
            drop(opened);
            filled
        })
        .await
    }

    /// What backs a volume, made if it is on a disk and missing. A host path is checked each time,
    /// since a symlink in it can change.
    async fn source(&self, sandbox: &Sandbox, volume: &Volume) -> Result<MountSource> {
        if let Some(bytes) = in_memory(volume) {
            return Ok(MountSource::Memory { name: volume.name.clone(), bytes });
        }
        let group = sandbox.spec.security_context.fs_group;
        let (path, is_ours) = match &volume.source {
            VolumeSource::HostPath(host) => {
                let (host, shared) = (host.clone(), self.shared.clone());
                let is_confined = sandbox.metadata.origin != Origin::Create;
                let provide = move || {
                    let allowed = is_confined.then_some(&shared.settings.allowed_host_paths[..]);
                    let path = host_path::resolve(&host.path, allowed)?;
                    host_path::provide(&path, host.kind, 0o755).map(|()| (path, false))
                };
                blocking(provide).await?
            }
            VolumeSource::PersistentVolumeClaim(claim) => {
                let found =
                    self.shared.claimed_directory(&sandbox.metadata.namespace, &claim.claim_name);
                found.await.context(about(volume))?
            }
            _ => {
                let path = self.empty_dirs(sandbox).await?.join(&volume.name);
                blocking(move || make_shared_dir(&path).map(|()| (path, true))).await?
            }
        };
        if let Some(group) = group.filter(|_| is_ours) {
            give_to_group(&path, group)?;
        }
        Ok(MountSource::Host(path))
    }

    pub(super) async fn volume_mounts(
        &self,
        sandbox: &Sandbox,
        container: &Container,
    ) -> Result<Vec<Mount>> {
        let mut mounts = Vec::new();
        for wanted in &container.volume_mounts {
            let Some(volume) =
                sandbox.spec.volumes.iter().find(|volume| volume.name == wanted.name)
            else {
                continue;
            };
            let read_only = wanted.read_only
                || volume.source.is_generated()
                || matches!(&volume.source, VolumeSource::PersistentVolumeClaim(claim) if claim.read_only);
            let mut mount =
                Mount::new(self.source(sandbox, volume).await?, &wanted.mount_path, read_only);
            mount.sub_path.clone_from(&wanted.sub_path);
            mounts.push(mount);
        }
        Ok(mounts)
    }

    pub(super) async fn measure(&self, sandbox: &Arc<Sandbox>) -> Result<Outcome> {
        let (directory, sandbox) = (self.empty_dirs(sandbox).await?, sandbox.clone());
        let (shared, deleted) = (self.shared.clone(), self.deleted_files(&sandbox.spec).await);
        blocking(move || {
            let overfull = sandbox.spec.volumes.iter().find_map(|volume| {
                let VolumeSource::EmptyDir(dir) = &volume.source else { return None };
                let limit = dir
                    .size_limit
                    .as_ref()
                    .filter(|limit| dir.medium == Medium::Disk && limit.units() > 0)?;
                let message =
                    format_args!("volume {} holds more than its sizeLimit, {limit}", volume.name);
                let held = deleted.empty_dirs.get(&volume.name).map_or(0, |held| held.bytes);
                let exceeds = (limit.units().checked_sub(held))
                    .is_none_or(|left| cubelet_tree::exceeds(&directory.join(&volume.name), left));
                exceeds.then(|| Error::new(ErrorKind::ResourceExhausted, message))
            });
            if overfull.is_some() {
                shared.cleanup.metrics.count_removal("eviction", "sizeLimit", 0);
            }
            Ok(overfull.map_or(Outcome::Done, Outcome::Unmet))
        })
        .await
    }
}
