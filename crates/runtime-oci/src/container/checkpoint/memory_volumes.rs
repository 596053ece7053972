//! Saving and restoring the files in a sandbox's `/dev/shm` and its volumes in memory.

use std::{
    fs::{self, File},
    io::{self, BufReader, BufWriter, Write},
    path::{Path, PathBuf},
};

use cubelet_sandbox_core::{
    Result,
    adapter::{CheckpointDirs, Mount, MountSource},
};
use nix::sched::CloneFlags;

use super::size_limit;
use crate::{
    container::{
        SHM, Sandbox, memory_volume_path, privileges::enter_user_namespace, progress::in_child,
    },
    step::Step,
};

/// Each tmpfs in the stage that a container with these mounts uses, and its archive in `dir`.
fn all(sandbox: &Sandbox, mounts: &[Mount], dir: &Path) -> Vec<(PathBuf, PathBuf)> {
    // The engine fills those that are read-only.
    let volumes =
        mounts.iter().filter(|mount| !mount.read_only).filter_map(|mount| match &mount.source {
            MountSource::Memory { name, .. } => Some(memory_volume_path(&sandbox.stage, name)),
            _ => None,
        });
    let mut tops = Vec::from_iter(volumes.chain([sandbox.stage.join(SHM)]));
    tops.sort();
    tops.dedup();
    let archive = |top: &Path| dir.join(top.file_name().unwrap_or_default()).with_extension("tar");
    tops.into_iter().map(|top| (top.clone(), archive(&top))).collect()
}

pub(super) fn save(sandbox: &Sandbox, mounts: &[Mount], dirs: &CheckpointDirs) -> Result<()> {
    for (top, path) in all(sandbox, mounts, &dirs.state) {
        let doing = || "cannot save the files in memory";
        if fs::read_dir(&top).step(doing)?.next().is_none() {
            continue;
        }
        let file = File::create(path).step(doing)?;
        let left = dirs.max_bytes.map(|_| size_limit::left(dirs));
        confined(sandbox, &top, doing, || {
            left.into_iter().try_for_each(|bytes| size_limit::limit_files(None, bytes))?;
            let mut archive = tar::Builder::new(BufWriter::with_capacity(1 << 20, &file));
            archive.follow_symlinks(false);
            archive.append_dir_all("", "/")?;
            archive.into_inner()?.flush()
        })?;
    }
    Ok(())
}

pub(super) fn restore(sandbox: &Sandbox, mounts: &[Mount], dir: &Path) -> Result<()> {
    for (top, path) in all(sandbox, mounts, dir) {
        let doing = || "cannot restore the files in memory";
        // After a rollback, the files of the last run are still there.
        cubelet_tree::list_dir(&top)?.iter().try_for_each(|(_, old)| cubelet_tree::remove(old))?;
        let Some(file) = cubelet_tree::if_exists(File::open(path)).step(doing)? else { continue };
        confined(sandbox, &top, doing, || {
            let mut archive = tar::Archive::new(BufReader::with_capacity(1 << 20, &file));
            archive.set_preserve_ownerships(true);
            archive.set_preserve_permissions(true);
            archive.unpack("/")
        })?;
    }
    Ok(())
}

/// Does `work` as the sandbox's root, with `top` as the root directory.
fn confined(
    sandbox: &Sandbox,
    top: &Path,
    doing: impl Fn() -> &'static str,
    work: impl FnOnce() -> io::Result<()>,
) -> Result<()> {
    in_child(CloneFlags::empty(), || {
        (rustix::process::chroot(top).and_then(|()| rustix::process::chdir("/"))).step(&doing)?;
        enter_user_namespace(&sandbox.users)?;
        work().user_step(&doing)
    })
}
