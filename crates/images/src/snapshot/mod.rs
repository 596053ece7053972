//! Snapshots: copies of what containers wrote, as layers on top of their images.

mod base;
mod capture;
mod catalog;
mod copy;
mod diff;
mod export;
mod pack;
mod pending;
mod to_image;
mod transfer;

use std::{collections::HashSet, path::PathBuf, sync::Arc};

use cubelet_sandbox_core::{
    Context, Result, SandboxId,
    adapter::{DiskUsage, Image, Reservation, StoredImage, Unlimited},
    launch::IdMap,
};

use self::{
    base::{base, dirs_at, lowers_of},
    capture::copy_uppers,
    catalog::{ContainerFiles, SnapshotLayer},
    copy::merge,
};
pub(crate) use self::{
    capture::capture,
    catalog::{SnapshotCatalog, SnapshotImage},
    copy::copy_file,
    diff::diff,
    export::{PackedImage, export},
    pending::Captures,
    to_image::to_image,
    transfer::{pack_files, unpack_files},
};
use crate::{between_crash_points, state::State};

/// The most layers that a chain of snapshots adds to one overlay. Each slows mounts and look-ups.
const MAX_LAYERS: usize = 32;

pub(crate) fn commit(store: &State, snapshot: SandboxId) -> Result<DiskUsage> {
    let (mut containers, is_committed) = store.snapshots.captured(snapshot)?;
    if !is_committed {
        let capture = store.captures.lock().remove(&snapshot).unwrap_or_default();
        let space = capture.space.as_deref().unwrap_or(&Unlimited);
        for (container, files) in &mut containers {
            if let Some((duplicate, _)) = capture.duplicates.get(container) {
                copy_uppers(store, duplicate, Arc::make_mut(files), space)?;
            }
            if files.changes.values().any(|stack| stack.len() > MAX_LAYERS) {
                squash(store, Arc::make_mut(files), space)
                    .context(|| "cannot merge earlier snapshots")?;
            }
        }
        between_crash_points("flush snapshot", || store.layers.flush())?;
        store.snapshots.commit(snapshot, containers.clone())?;
    }
    let stacks = containers.values().flat_map(|files| files.changes.values());
    let own = stacks.filter_map(|stack| stack.first());
    Ok(own.fold(DiskUsage::default(), |sum, change| sum + change.usage()))
}

/// Returns [`SnapshotCatalog::dirs`]. Those that nothing else uses are now being removed.
pub(crate) fn remove(store: &State, snapshot: SandboxId) -> Result<Option<HashSet<PathBuf>>> {
    let dirs = store.snapshots.dirs(snapshot);
    // The lock is released first, since dropping a duplicate unmounts a disk.
    let capture = store.captures.lock().remove(&snapshot);
    drop(capture);
    store.snapshots.remove(snapshot, &store.catalog).map(|()| dirs)
}

/// Replaces the top of each stack that is too tall with one layer.
fn squash(store: &State, files: &mut ContainerFiles, space: &dyn Reservation) -> Result<()> {
    let (_skeleton, lowers) = lowers_of(store, files)?;
    for (target, stack) in files.changes.iter_mut().filter(|(_, it)| it.len() > MAX_LAYERS) {
        let sizes: Vec<_> = stack.iter().map(|change| change.usage().bytes).collect();
        let count = squash_count(&sizes);
        let mut dirs: Vec<_> = stack.iter().map(|change| change.dir.path().to_owned()).collect();
        dirs.extend(dirs_at(&lowers, target));
        let merged = merge(&store.layers, &dirs[..count], &dirs[count..], space)?;
        stack.splice(..count, [SnapshotLayer::new(merged)]);
    }
    Ok(())
}

/// How many layers to merge, from the top: half, and then each that at most doubles the copying.
/// So a large early snapshot stays shared, however long the chain on it grows.
fn squash_count(sizes: &[u64]) -> usize {
    let mut count = sizes.len().div_ceil(2);
    let mut merged: u64 = sizes[..count].iter().sum();
    while let Some(next) = sizes.get(count).filter(|next| **next <= merged) {
        merged += next;
        count += 1;
    }
    count
}

fn describe(id: &SnapshotImage, files: &ContainerFiles, mut image: Image) -> Image {
    image.id = id.to_string().into();
    image.names.clear();
    image.pinned = false;
    image.config.high_ids = IdMap::select([&image.config.high_ids[..], &files.high_ids].concat());
    image.added_at = files.taken_at;
    image.size_bytes += files.all_changes().map(|change| change.usage().bytes).sum::<u64>();
    image
}

/// Holds a snapshot, and describes it as an image. This touches only memory.
pub(crate) fn acquire(store: &State, id: &SnapshotImage, holder: SandboxId) -> Result<Image> {
    let files = store.snapshots.hold(id, holder, None)?;
    Ok(describe(id, &files, base(store, &files)?.0))
}

pub(crate) fn inventory(store: &State) -> Vec<StoredImage> {
    let mut all = Vec::new();
    for (snapshot, containers) in store.snapshots.stored() {
        for (container, files) in containers {
            let (image, top) = base(store, &files).unwrap_or_default();
            let own = files.all_changes().map(|change| (change.dir.name(), change.usage()));
            let below = top.iter().flat_map(|top| top.stack()).map(|it| (it.dir.name(), it.usage));
            let mut stored = StoredImage::default();
            stored.image = describe(&SnapshotImage { snapshot, container }, &files, image);
            stored.snapshot = Some(snapshot);
            stored.layers = own.chain(below).collect();
            stored.in_use = true;
            all.push(stored);
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(cubelet_fuzz::seeded())]

        #[test]
        fn a_chain_stays_short_and_shares_its_large_start(
            sizes in prop::collection::vec(0_u64..1000, 0..500),
        ) {
            let mut stack = vec![1 << 30];
            for size in sizes {
                stack.insert(0, size);
                if stack.len() > MAX_LAYERS {
                    let count = squash_count(&stack);
                    let merged = stack.drain(..count).sum();
                    stack.insert(0, merged);
                }
                prop_assert!(stack.len() <= MAX_LAYERS);
                prop_assert_eq!(stack.last(), Some(&(1 << 30)));
            }
        }
    }
}
