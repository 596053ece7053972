//! Reports of garbage collection and of disk usage.

use std::path::PathBuf;

use cubelet_sandbox_core::adapter::DiskUsage;
use serde::Serialize;

/// What a cleanup removed or, in a dry run, would remove.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CleanupReport {
    /// The removals, in order.
    pub removals: Vec<Removal>,
    /// What could not be removed, and what the node is still short of. One line each.
    pub warnings: Vec<String>,
}

impl CleanupReport {
    /// What the removals free together.
    pub fn freed(&self) -> DiskUsage {
        let sum = |part: fn(&Removal) -> u64| self.removals.iter().map(part).sum();
        DiskUsage { bytes: sum(|each| each.bytes), inodes: sum(|each| each.inodes) }
    }
}

/// One item that a cleanup removes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Removal {
    /// `container`, `sandbox`, `image`, `orphan`, `eviction`, or `files` of a finished sandbox.
    pub kind: String,
    /// The item's name.
    pub name: String,
    /// Why the item is removed, as a phrase.
    pub reason: String,
    /// The bytes of disk that the removal frees.
    pub bytes: u64,
    /// The inodes that the removal frees.
    pub inodes: u64,
}

/// The node's disk usage, as `cubelet df` shows it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SpaceReport {
    /// `nodefs`, and `imagefs` if images are on another.
    pub filesystems: Vec<FilesystemUsage>,
    /// `images`, `snapshots`, `containers`, `emptyDirs`, `logs`, `snapshotMemory`, `volumes`,
    /// `store`, and `other` for the rest of what is taken on those filesystems. No byte is in two of them.
    pub totals: Vec<SpaceUse>,
    /// Each sandbox's writable layers, `emptyDir` volumes and logs, the largest first.
    pub sandboxes: Vec<SpaceUse>,
    /// Each image with all its layers, the largest first.
    pub images: Vec<SpaceUse>,
    /// The eviction thresholds that the node is below. One phrase each.
    pub shortages: Vec<String>,
}

/// How full a filesystem is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct FilesystemUsage {
    /// `nodefs` or `imagefs`.
    pub name: String,
    /// A directory on the filesystem.
    pub path: PathBuf,
    /// The filesystem's size.
    pub bytes: u64,
    /// The free bytes, without those reserved for root.
    pub available_bytes: u64,
    /// The number of inodes. Zero is no limit.
    pub inodes: u64,
    /// The number of free inodes.
    pub available_inodes: u64,
}

/// The disk usage of one sandbox, image or category.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct SpaceUse {
    /// The name of the sandbox, image or category.
    pub name: String,
    /// Bytes in allocated blocks.
    pub bytes: u64,
    /// Files, directories and links.
    pub inodes: u64,
    /// The bytes that can be collected without ending anything: those of finished sandboxes, and
    /// layers that no pinned or used image has. For one image, the layers that it alone has.
    pub reclaimable_bytes: u64,
}

impl SpaceUse {
    /// No usage yet, under a name.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// Counts more usage.
    pub fn add(&mut self, usage: DiskUsage, is_reclaimable: bool) {
        self.bytes += usage.bytes;
        self.inodes += usage.inodes;
        self.reclaimable_bytes += if is_reclaimable { usage.bytes } else { 0 };
    }
}
