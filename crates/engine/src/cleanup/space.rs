//! The report of `cubelet df`.

use std::{cmp::Reverse, collections::HashMap};

use cubelet_sandbox_core::{
    Result,
    adapter::{DiskUsage, StoredImage},
};
use cubelet_service::{FilesystemUsage, SpaceReport, SpaceUse};

use super::{
    images::{image_name, is_protected},
    round::label,
};
use crate::{
    Adapters, NodeStats, SandboxIndex,
    layout::CHECKPOINTS,
    storage::{disk_usage, space, usage_of},
};

/// Adds the images and snapshots, with each layer counted once.
fn add_images(report: &mut SpaceReport, stored: &[StoredImage]) {
    let mut layers = HashMap::<_, (DiskUsage, Vec<&StoredImage>)>::new();
    for image in stored {
        for (name, size) in &image.layers {
            layers.entry(name).or_insert((*size, Vec::new())).1.push(image);
        }
    }
    let [mut images, mut snapshots] = ["images", "snapshots"].map(SpaceUse::named);
    for (size, holders) in layers.values() {
        let is_an_images = holders.iter().any(|holder| holder.snapshot.is_none());
        let total = if is_an_images { &mut images } else { &mut snapshots };
        total.add(*size, !holders.iter().copied().any(is_protected));
    }
    report.totals.extend([images, snapshots]);
    for image in stored.iter().filter(|image| image.snapshot.is_none()) {
        let mut own = SpaceUse::named(image_name(image));
        for (name, size) in &image.layers {
            own.add(*size, !is_protected(image) && layers[name].1.len() == 1);
        }
        report.images.push(own);
    }
}

pub(crate) async fn space_report(
    stats: &NodeStats,
    adapters: &Adapters,
    sandboxes: &SandboxIndex,
) -> Result<SpaceReport> {
    let mut report = SpaceReport::default();
    add_images(&mut report, &adapters.stored_images().await?);
    add_sandboxes(sandboxes, &mut report).await;
    for (name, dir) in [("snapshotMemory", CHECKPOINTS), ("volumes", "volumes"), ("store", "store")]
    {
        let mut total = SpaceUse::named(name);
        total.add(usage_of(vec![stats.root.join(dir)]).await, false);
        report.totals.push(total);
    }

    let mut other = SpaceUse::named("other");
    for (name, path) in stats.filesystems() {
        let (disk, taken) = stats.host.filesystem(path)?;
        other.add(disk_usage(taken), false);
        let mut usage = FilesystemUsage::default();
        (usage.name, usage.path) = (name.to_owned(), path.to_owned());
        (usage.bytes, usage.available_bytes) = (disk.capacity.bytes, disk.available.bytes);
        (usage.inodes, usage.available_inodes) = (disk.capacity.inodes, disk.available.inodes);
        report.filesystems.push(usage);
    }
    for ours in &report.totals {
        other.bytes = other.bytes.saturating_sub(ours.bytes);
        other.inodes = other.inodes.saturating_sub(ours.inodes);
    }
    report.totals.push(other);
    for list in [&mut report.sandboxes, &mut report.images] {
        list.sort_by_cached_key(|each| (Reverse(each.bytes), each.name.clone()));
    }
    report.shortages = stats.shortages().iter().map(ToString::to_string).collect();
    Ok(report)
}

async fn add_sandboxes(sandboxes: &SandboxIndex, report: &mut SpaceReport) {
    let mut totals = ["containers", "emptyDirs", "logs"].map(SpaceUse::named);
    for owner in sandboxes.owners() {
        let (sandbox, on_disk) = (owner.sandbox(), owner.footprint().await);
        let finished = sandbox.status.phase.is_terminal();
        let mut own = SpaceUse::named(label(&sandbox.metadata));
        own.add(on_disk.total(), finished);
        report.sandboxes.push(own);
        let layers = space(on_disk.layers).minus(space(on_disk.empty_dirs_on_disk));
        let layers = disk_usage(layers);
        let parts = [layers, on_disk.volumes + on_disk.empty_dirs_on_disk, on_disk.logs];
        for (total, part) in totals.iter_mut().zip(parts) {
            total.add(part, finished);
        }
    }
    report.totals.extend(totals);
}
