//! Snapshots: what containers wrote, as layers on top of their images.

mod base;
mod capture;
mod catalog;
mod copy;
mod diff;
mod disk;
mod export;
mod layer;
mod mounts;
mod pack;
mod pending;
mod to_image;
mod transfer;
mod trim;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    path::PathBuf,
    sync::Arc,
};

use cubelet_sandbox_core::{
    Context, Result, SandboxId,
    adapter::{DiskUsage, Image, Reservation, StoredImage, Unlimited},
    launch::IdMap,
};

use self::{
    base::{base, dirs_at, lowers_of},
    capture::resolve_index,
    catalog::ContainerFiles,
    copy::merge,
    layer::SnapshotLayer,
};
pub(crate) use self::{
    capture::capture,
    catalog::{SnapshotCatalog, SnapshotImage},
    copy::copy_file,
    diff::diff,
    export::{PackedImage, export},
    mounts::SnapshotMounts,
    pending::Captures,
    to_image::to_image,
    transfer::{pack_files, unpack_files},
    trim::trim_later,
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
            for (_, target) in capture.indexed.iter().filter(|(name, _)| name == container) {
                resolve_index(store, Arc::make_mut(files), target, space)?;
            }
            if files.changes.values().any(|stack| stack.len() > MAX_LAYERS) {
                squash(store, Arc::make_mut(files), space)
                    .context(|| "cannot merge earlier snapshots")?;
            }
        }
        let mut new_layers = containers.values().flat_map(|files| files.top_layers());
        let has_copies = new_layers.any(|layer| layer.disk().is_none());
        between_crash_points("flush snapshot", || match &capture.duplicate {
            Some(disk) if !has_copies => cubelet_disk::sync_duplicate(disk.dir.path()),
            _ => store.layers.flush(),
        })?;
        store.snapshots.commit(snapshot, containers.clone())?;
        capture.duplicate.iter().for_each(trim_later);
    }
    Ok(layer::usage(containers.values().flat_map(|files| files.top_layers())))
}

/// Returns [`SnapshotCatalog::dirs`]. Those that nothing else uses are now being removed.
pub(crate) fn remove(store: &State, snapshot: SandboxId) -> Result<Option<HashSet<PathBuf>>> {
    let dirs = store.snapshots.dirs(snapshot);
    store.captures.lock().remove(&snapshot);
    store.snapshots.remove(snapshot, &store.catalog).map(|()| dirs)
}

/// Replaces the top of each stack that is too tall with one layer.
fn squash(store: &State, files: &mut ContainerFiles, space: &dyn Reservation) -> Result<()> {
    let (_skeleton, lowers) = lowers_of(store, files)?;
    let mut owners = BTreeSet::new();
    for (target, stack) in files.changes.iter_mut().filter(|(_, it)| it.len() > MAX_LAYERS) {
        let sizes: Vec<_> = stack.iter().map(|change| change.usage().bytes).collect();
        let count = squash_count(&sizes);
        let all = layer::open(stack)?.on(dirs_at(&lowers, target));
        let (top, below) = all.dirs().split_at(count);
        let (merged, its_owners) = merge(&store.layers, top, below, space)?;
        owners.extend(its_owners);
        stack.splice(..count, [SnapshotLayer::new(merged)]);
    }
    files.add_owners(owners);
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
    image.config.high_ids = IdMap::select(image.config.high_ids.drain(..).chain(files.owners()));
    image.added_at = files.taken_at;
    image.size_bytes += layer::usage(files.all_changes()).bytes;
    image
}

/// Holds a snapshot, and describes it as an image. This touches only memory.
pub(crate) fn acquire(store: &State, id: &SnapshotImage, holder: SandboxId) -> Result<Image> {
    let files = store.snapshots.hold(id, holder, None)?;
    Ok(describe(id, &files, base(store, &files)?.0))
}

pub(crate) fn inventory(store: &State) -> Vec<StoredImage> {
    let (mut all, shared) = (Vec::new(), shared_bytes(store));
    for (snapshot, containers) in store.snapshots.stored() {
        for (container, files) in containers {
            let (image, top) = base(store, &files).unwrap_or_default();
            let own = files.all_changes().map(|change| (change.dir.name(), change.usage()));
            let below = top.iter().flat_map(|top| top.stack()).map(|it| (it.dir.name(), it.usage));
            let mut stored = StoredImage::default();
            stored.image = describe(&SnapshotImage { snapshot, container }, &files, image);
            stored.snapshot = Some(snapshot);
            stored.layers = own.chain(below).collect();
            stored.layers.sort_by(|(one, _), (other, _)| one.cmp(other));
            stored.layers.dedup_by(|(one, _), (other, _)| one == other);
            let sources = files.disks().map(|disk| disk.source());
            stored.shared_bytes = sources.filter_map(|id| Some((id, *shared.get(&id)?))).collect();
            stored.in_use = true;
            all.push(stored);
        }
    }
    all
}

/// The most bytes that each sandbox's disk can share with its duplicates.
fn shared_bytes(store: &State) -> HashMap<SandboxId, u64> {
    let mut sums = HashMap::<_, u64>::new();
    for disk in store.snapshots.disks() {
        *sums.entry(disk.source()).or_default() += disk.usage().bytes;
    }
    let limit = |(id, sum): (_, u64)| Some((id, sum.min(store.rootfs.disks.allocated_bytes(id)?)));
    sums.into_iter().filter_map(limit).collect()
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
