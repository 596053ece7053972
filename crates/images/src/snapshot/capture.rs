//! Captures a container's files at one instant.
//!
//! Where files can share blocks, the sandbox's disk is duplicated, and its upper directories become
//! layers where they lie. Elsewhere they are copied.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use cubelet_disk::LoopDisk;
use cubelet_sandbox_core::{
    Error, ErrorKind, Result, SandboxId,
    adapter::{Attempt, Disk, DiskUsage, Overlay, Reservation},
};
use cubelet_tree::{
    list_dir,
    overlay::{Index, materialize_index},
    usage_up_to,
};

use super::{
    base::{dirs_at, files_below, lowers_of},
    catalog::{ContainerFiles, SnapshotImage},
    copy::copy_upper,
    disk::{self, Contents, DiskRecord, SnapshotDisk},
    layer::SnapshotLayer,
};
use crate::{disk::ROOTFS, rootfs, state::State};

/// Up to this much is copied even where it could be shared: that is quick, and spares each clone a
/// disk to mount.
const QUICK_TO_COPY: DiskUsage = DiskUsage { bytes: 8 << 20, inodes: 200 };

pub(crate) fn capture(
    store: &State,
    attempt: &Attempt,
    snapshot: SandboxId,
    high_ids: Vec<u32>,
    space: Arc<dyn Reservation>,
) -> Result<()> {
    let (base, writable) = store.rootfs.open(attempt.sandbox, &rootfs::name(attempt)?)?;
    let mut files = files_below(store, base, attempt.sandbox)?;
    files.taken_at = SystemTime::now().into();
    let uppers = writable.uppers()?;
    // All containers share the disk, so the first that needs it asks for all.
    let earlier = store.captures.lock().get(&snapshot).map(|it| it.duplicate.clone());
    let is_first = earlier.is_none();
    store.snapshots.begin(snapshot)?;

    let mut duplicate = earlier.flatten();
    if let Some(disk) = writable.disk().filter(|_| duplicate.is_none()) {
        if can_share(store, disk) && !is_quick_to_copy(&uppers) {
            duplicate = duplicate_disk(store, disk, attempt.sandbox, high_ids, &*space)?;
        }
        if duplicate.is_none() && is_first {
            admit(disk, |usage| space.reserve(usage))?;
        }
    }
    let mut indexed = Vec::new();
    for (target, upper) in uppers {
        let Some((disk, duplicate)) = writable.disk().zip(duplicate.as_ref()) else {
            add_copy(store, &mut files, target, &upper, &*space)?;
            continue;
        };
        if Index::open(&rootfs::work_dir(&upper))?.is_some() {
            indexed.push((attempt.container.clone(), target.clone()));
        }
        let path = upper.strip_prefix(disk.local_path()).map_err(Error::internal)?;
        duplicate.add_layer(path.to_owned());
        files.push(target, SnapshotLayer::on_disk(duplicate.clone(), path.to_owned()));
    }
    let image = SnapshotImage { snapshot, container: attempt.container.clone() };
    store.snapshots.add(image, files, &store.catalog)?;
    let mut pending = store.captures.lock();
    let capture = pending.entry(snapshot).or_default();
    capture.space = Some(space);
    capture.duplicate = duplicate;
    capture.indexed.extend(indexed);
    Ok(())
}

fn can_share(store: &State, disk: &LoopDisk) -> bool {
    // A disk in the host's mount table is of format 1, whose monitor mounts none for a rollback.
    let device = |path: &Path| path.metadata().map(|it| it.dev()).ok();
    *store.can_share_blocks.get_or_init(|| cubelet_disk::can_share_blocks(store.layers.dir()))
        && device(&disk.mount_point()) == device(disk.dir())
}

fn is_quick_to_copy(uppers: &[(String, PathBuf)]) -> bool {
    uppers.iter().all(|(_, upper)| {
        let (usage, is_whole) = usage_up_to(upper, QUICK_TO_COPY.inodes);
        is_whole && usage.bytes <= QUICK_TO_COPY.bytes
    })
}

/// Asks for the space of a disk's root filesystems, and returns how much that is. Volumes of many
/// files are measured whole only if the snapshot does not fit otherwise.
fn admit(disk: &LoopDisk, ask: impl Fn(DiskUsage) -> Result<()>) -> Result<DiskUsage> {
    let (used, mut others) = (disk.measure()?.used, list_dir(&disk.local_path())?);
    others.retain(|(name, _)| name != ROOTFS);
    let ask_without = |most_names| {
        let left_out = others.iter().map(|(_, path)| usage_up_to(path, most_names).0);
        let usage = left_out.fold(used, |rest, part| DiskUsage {
            bytes: rest.bytes.saturating_sub(part.bytes),
            inodes: rest.inodes.saturating_sub(part.inodes),
        });
        ask(usage).map(|()| usage)
    };
    ask_without(QUICK_TO_COPY.inodes).or_else(|_| ask_without(u64::MAX))
}

/// Returns `None` for a disk that can only be copied from, such as one that has turned read-only.
fn duplicate_disk(
    store: &State,
    disk: &LoopDisk,
    source: SandboxId,
    high_ids: Vec<u32>,
    space: &dyn Reservation,
) -> Result<Option<Arc<SnapshotDisk>>> {
    let dir = store.layers.create_dir("s")?;
    if let Err(error) = disk.duplicate(dir.path()) {
        tracing::info!(%error, "a snapshot copies its files");
        return Ok(None);
    }
    // Shared blocks count in full, since the sandbox may overwrite each of them.
    let usage = admit(disk, |usage| space.write(DiskUsage { inodes: disk::INODES, ..usage }))?;
    let estimate = Contents { bytes: usage.bytes, high_ids };
    let record = DiskRecord { dir: dir.name(), source, layers: Vec::new(), estimate };
    Ok(Some(SnapshotDisk::new(dir.into(), record)))
}

/// Copies an overlay's upper directory into a new top layer of `files`.
fn add_copy(
    store: &State,
    files: &mut ContainerFiles,
    target: String,
    upper: &Path,
    space: &dyn Reservation,
) -> Result<()> {
    let (_skeleton, lowers) = lowers_of(store, files)?;
    let (work, below) =
        (rootfs::work_dir(upper), files.open_at(&target)?.on(dirs_at(&lowers, &target)));
    let (dir, owners) = copy_upper(&store.layers, upper, &work, below.dirs(), space)?;
    files.add_owners(owners);
    files.push(target, SnapshotLayer::new(dir));
    Ok(())
}

/// Makes the top layer at `target`, which is on a duplicate, do without its overlay's index.
pub(super) fn resolve_index(
    store: &State,
    files: &mut ContainerFiles,
    target: &str,
    space: &dyn Reservation,
) -> Result<()> {
    let (_skeleton, lowers) = lowers_of(store, files)?;
    let stack = files.open_at(target)?.on(dirs_at(&lowers, target));
    let (Some((upper, below)), Some(disk)) = (stack.dirs().split_first(), stack.disks().first())
    else {
        return Err(Error::internal("its layer is missing"));
    };
    let mut overlay = Overlay::default();
    (overlay.upper, overlay.work) = (upper.clone(), rootfs::work_dir(upper));
    overlay.lower = below.to_vec();
    match materialize_index(&overlay) {
        // The disk has no room for the links.
        Err(error) if error.kind() == ErrorKind::ResourceExhausted => {
            files.changes.entry(target.to_owned()).and_modify(|stack| drop(stack.remove(0)));
            add_copy(store, files, target.to_owned(), upper, space)
        }
        linked => linked.and_then(|()| disk.flush()),
    }
}
