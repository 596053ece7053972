//! A container's whole tree of mounts.

use std::{
    io::ErrorKind::{InvalidInput, NotADirectory},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::{Path, PathBuf},
};

use cubelet_disk::LoopDisk;
use cubelet_sandbox_core::{
    Context, Error, Result,
    adapter::{ContainerConfig, Mount, MountSource, RootFs},
};
use rustix::{
    fs::{CWD, ResolveFlags},
    mount::{MountPropagationFlags, UnmountFlags, mount_change, unmount},
    process::{chdir, fchdir, pivot_root},
};
use serde::{Deserialize, Serialize};

use super::{
    Sandbox, kernel_files,
    mounts::{self, Detached, Kind, NO_DEVICES, NO_SET_ID, NONE, READ_ONLY, Root},
    overlay::Stage,
    progress::OpenNamespaces,
    sub_path,
};
use crate::{cgroup::Cgroup, step::Step, sys};

/// The name of the sandbox's `/dev/shm` in the stage.
pub(crate) const SHM: &str = "shm";

/// The mount point of a memory volume in the stage.
pub(crate) fn memory_volume_path(stage: &Path, name: &str) -> PathBuf {
    stage.join(format!("volume-{name}"))
}

/// The description of a container's mounts, by which they can be made again after it has ended.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Filesystem {
    pub(super) rootfs: RootFs,
    pub(crate) mounts: Vec<Mount>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) disks: Vec<PathBuf>,
    read_only: bool,
    #[serde(default)]
    writable_dirs: Vec<String>,
    /// The user who gets the files that are copied in.
    pub(crate) user: String,
}

impl Filesystem {
    pub(crate) fn of(config: &ContainerConfig) -> Self {
        Self {
            rootfs: config.rootfs.clone(),
            mounts: config.mounts.clone(),
            disks: config.disks.clone(),
            read_only: config.read_only_root,
            writable_dirs: config.writable_dirs.clone(),
            user: config.command.user.clone(),
        }
    }

    /// Mounts all for a container, in the caller's new mount namespace.
    pub(super) fn mount(
        &self,
        sandbox: &Sandbox,
        cgroup: &Cgroup,
        working_dir: &str,
        boot_id: Option<&str>,
    ) -> Result<Root> {
        self.mount_with(sandbox, working_dir, |root, shm| {
            kernel_files::mount(root, shm, (cgroup, sandbox), boot_id)
        })
    }

    /// Like [`Self::mount`], but leaves the kernel's filesystems to an external runtime.
    pub(super) fn mount_for_runtime(&self, sandbox: &Sandbox, working_dir: &str) -> Result<Root> {
        self.mount_with(sandbox, working_dir, kernel_files::mount_placeholders)
    }

    fn mount_with(
        &self,
        sandbox: &Sandbox,
        working_dir: &str,
        mount_kernel_files: impl FnOnce(&Root, Detached) -> Result<()>,
    ) -> Result<Root> {
        self.disks.iter().chain(&self.rootfs.disks).try_for_each(|disk| mount_disk(disk))?;
        let shm = Detached::bind(CWD, sandbox.stage.join(SHM)).step(|| "cannot mount /dev/shm")?;
        let volumes = open_volumes(self.mounts.iter(), sandbox)?;
        let (root, inner) = self.mount_rootfs(sandbox)?;
        mount_kernel_files(&root, shm)?;
        link_mount_table(&root);
        attach_volumes(volumes, &root)?;
        root.make(Path::new(working_dir), Kind::Directory)
            .user_step(|| format!("cannot make the working directory {working_dir}"))?;
        self.apply_read_only(root, &inner)
    }

    /// Mounts what holds files of a container that has ended. A volume that is gone is left out.
    pub(super) fn mount_again(&self, sandbox: &Sandbox) -> Result<Root> {
        // Records of format 1 list no disk. Theirs is above the writable layer, if there is one.
        let upper = self.rootfs.overlays.first().filter(|_| self.disks.is_empty());
        let unlisted = upper.and_then(|overlay| overlay.upper.ancestors().nth(4));
        let disks =
            self.disks.iter().chain(&self.rootfs.disks).map(PathBuf::as_path).chain(unlisted);
        disks.filter(|disk| LoopDisk::exists(disk)).try_for_each(mount_disk)?;
        let remaining = self.mounts.iter().filter(|mount| match &mount.source {
            MountSource::Host(path) => path.exists(),
            MountSource::Memory { name, .. } => memory_volume_path(&sandbox.stage, name).exists(),
            _ => false,
        });
        let volumes = open_volumes(remaining, sandbox)?;
        let (root, inner) = self.mount_rootfs(sandbox)?;
        attach_volumes(volumes, &root)?;
        self.apply_read_only(root, &inner)
    }

    /// Returns the root, and the other mounts of the root filesystem.
    fn mount_rootfs(&self, sandbox: &Sandbox) -> Result<(Root, Vec<OwnedFd>)> {
        let parts = self.rootfs.mounts();
        let Some((first, others)) = parts.split_first().filter(|(first, _)| first.target() == "/")
        else {
            return Err(Error::invalid("the container has no root filesystem"));
        };
        let stage = mounts::open_dir(CWD, &sandbox.stage).step(|| "cannot open the stage")?;
        let mut stage = Stage::new(stage.as_fd());
        sandbox.users.create_files_as_root()?;
        let root = Root(stage.mount_part(*first, &sandbox.users)?);
        let mut inner = Vec::new();
        for part in others {
            let mount = stage.mount_part(*part, &sandbox.users)?;
            (root.mount_point(part.target(), Kind::Directory))
                .and_then(|point| mounts::move_mount(&mount, point, Path::new("")))
                .step(|| format!("cannot mount {} in the container", part.target()))?;
            inner.push(mount);
        }
        self.make_writable_dirs(&root)?;
        Ok((root, inner))
    }

    /// Makes each writable directory. In a root that is to be read-only it also gets a mount of its
    /// own, which stays as it is.
    fn make_writable_dirs(&self, root: &Root) -> Result<()> {
        for dir in &self.writable_dirs {
            let point = match root.mount_point(dir, Kind::Directory) {
                // The image has a file there, or a link to its root.
                Err(error) if matches!(error.kind(), InvalidInput | NotADirectory) => continue,
                point => point,
            };
            let bind = |point: OwnedFd| match self.read_only {
                true => Detached::bind_tree(&point)?.attach(&point, "").map(drop),
                false => Ok(()),
            };
            point.and_then(bind).user_step(|| format!("cannot make the image's volume {dir}"))?;
        }
        Ok(())
    }

    /// Makes the root read-only if so configured. This comes last, after all mount points are made.
    fn apply_read_only(&self, root: Root, inner: &[OwnedFd]) -> Result<Root> {
        for mount in inner.iter().chain([&root.0]).filter(|_| self.read_only) {
            sys::restrict_mount(mount.as_fd(), READ_ONLY, None, false)
                .step(|| "cannot make the root filesystem read-only")?;
        }
        Ok(root)
    }
}

/// The caller has a mount namespace of its own, which drops the disk when it enters its root.
pub(super) fn mount_disk(dir: &Path) -> Result<()> {
    cubelet_disk::mount_at(dir, &cubelet_disk::mount_point(dir))
}

/// Older programs look for the mounts in `/etc/mtab`, which Docker and podman provide. An image that
/// has its own, or has no room for one, runs all the same.
fn link_mount_table(root: &Root) {
    if let Ok(etc) = root.open(Path::new("/etc")) {
        let _ = rustix::fs::symlinkat("/proc/mounts", etc, "mtab");
    }
}

fn open_volumes<'a>(
    mounts: impl Iterator<Item = &'a Mount>,
    sandbox: &Sandbox,
) -> Result<Vec<(&'a Mount, Detached)>> {
    // A volume that holds Cubelet's root must not bring the stage along.
    mount_change(&sandbox.stage, MountPropagationFlags::UNBINDABLE)
        .step(|| "cannot hide the stage")?;
    mounts.map(|mount| Ok((mount, open_volume(mount, sandbox)?))).collect()
}

fn open_volume(mount: &Mount, sandbox: &Sandbox) -> Result<Detached> {
    let doing = || format!("cannot mount {}", mount.target);
    let bind = |top: OwnedFd, owner| {
        Detached::bind_tree(sub_path::open(top, &mount.sub_path, owner).context(doing)?).step(doing)
    };
    let source = match &mount.source {
        MountSource::Host(path) => {
            let top = mounts::open_resolving(CWD, path, ResolveFlags::NO_SYMLINKS)
                .user_step(|| format!("cannot mount {}", path.display()))?;
            let source = bind(top, 0)?;
            if !source.map_ids(&sandbox.users.namespace).step(doing)? && !mount.read_only {
                return Err(Error::precondition(format_args!(
                    "cannot mount {}: its filesystem, or one mounted below it, has no ID-mapped \
                         mounts; mount it read-only, or move it to ext4, XFS or Btrfs",
                    path.display()
                )));
            }
            source
        }
        MountSource::Memory { name, .. } => {
            let top =
                mounts::open_dir(CWD, memory_volume_path(&sandbox.stage, name)).step(doing)?;
            bind(top, sandbox.users.first_id)?
        }
        _ => return Err(Error::invalid("this runtime has no such kind of volume").context(doing())),
    };
    let flags = match (mount.read_only, mount.shared) {
        (true, _) => READ_ONLY,
        // By this flag the monitor knows a volume that has to be guarded.
        (false, true) => NO_SET_ID,
        (false, false) => NONE,
    };
    source.restricted(NO_DEVICES | flags).step(doing)
}

fn attach_volumes(volumes: Vec<(&Mount, Detached)>, root: &Root) -> Result<()> {
    for (mount, source) in volumes {
        (source.kind().and_then(|kind| root.mount_point(&mount.target, kind)))
            .and_then(|point| source.attach(point, ""))
            .user_step(|| format!("cannot mount {}", mount.target))?;
    }
    Ok(())
}

/// Makes `root` the root of the caller's mount namespace, and drops every mount of the host.
pub(super) fn pivot(root: OwnedFd) -> Result<()> {
    fchdir(root)
        .and_then(|()| pivot_root(".", "."))
        .and_then(|()| unmount(".", UnmountFlags::DETACH))
        .and_then(|()| chdir("/"))
        .step(|| "cannot enter the root filesystem (the host's own must not be an initramfs)")
}

/// Like [`pivot`], and hands the caller's namespaces to the monitor.
pub(super) fn pivot_and_report(root: OwnedFd, monitor: &UnixStream) -> Result<()> {
    let namespaces = OpenNamespaces::of("self")?;
    pivot(root)?;
    namespaces.hand_over(monitor)
}
