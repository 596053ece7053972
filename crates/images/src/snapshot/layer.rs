//! A layer of what a sandbox wrote. Later snapshots of a chain share it.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, OnceLock, Weak},
};

use cubelet_sandbox_core::{
    Result,
    adapter::{Disk, DiskUsage, Reservation},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{
    copy::copy_layer,
    disk::{DiskRecord, SnapshotDisk},
};
use crate::layers::{LayerDir, LayerStack, Layers, is_dir_name};

pub(crate) struct SnapshotLayer {
    /// The directory of the files, or of the disk that they are on.
    pub(super) dir: Arc<LayerDir>,
    storage: Storage,
}

enum Storage {
    Directory {
        usage: OnceLock<DiskUsage>,
    },
    Disk {
        disk: Arc<SnapshotDisk>,
        path: PathBuf,
        /// The plain directory that images have in its place.
        copy: Mutex<Weak<LayerDir>>,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum LayerRecord {
    Directory { dir: String, usage: DiskUsage },
    Disk { disk: DiskRecord, path: PathBuf },
}

impl LayerRecord {
    pub(super) fn is_intact(&self) -> bool {
        match self {
            Self::Directory { dir, .. } => is_dir_name(dir),
            Self::Disk { disk, path } => {
                let is_inside =
                    |path: &PathBuf| path.is_relative() && path.iter().all(|name| name != "..");
                is_dir_name(&disk.dir)
                    && disk.layers.contains(path)
                    && disk.layers.iter().all(is_inside)
            }
        }
    }
}

impl SnapshotLayer {
    pub(super) fn new(dir: LayerDir) -> Arc<Self> {
        Arc::new(Self { dir: dir.into(), storage: Storage::Directory { usage: OnceLock::new() } })
    }

    pub(super) fn on_disk(disk: Arc<SnapshotDisk>, path: PathBuf) -> Arc<Self> {
        let dir = disk.dir.clone();
        Arc::new(Self { dir, storage: Storage::Disk { disk, path, copy: Mutex::default() } })
    }

    /// `disks` has those that earlier records named.
    pub(super) fn restore(
        record: LayerRecord,
        layers: &Layers,
        disks: &mut HashMap<String, Arc<SnapshotDisk>>,
    ) -> Arc<Self> {
        match record {
            LayerRecord::Directory { dir, usage } => {
                let storage = Storage::Directory { usage: usage.into() };
                Arc::new(Self { dir: layers.restore(&dir), storage })
            }
            LayerRecord::Disk { disk, path } => {
                let known = disks.entry(disk.dir.clone());
                let disk =
                    known.or_insert_with(|| SnapshotDisk::new(layers.restore(&disk.dir), disk));
                Self::on_disk(disk.clone(), path)
            }
        }
    }

    pub(super) fn record(&self) -> LayerRecord {
        match &self.storage {
            Storage::Directory { .. } => {
                LayerRecord::Directory { dir: self.dir.name(), usage: self.usage() }
            }
            Storage::Disk { disk, path, .. } => {
                LayerRecord::Disk { disk: disk.record(), path: path.clone() }
            }
        }
    }

    pub(super) fn disk(&self) -> Option<&Arc<SnapshotDisk>> {
        if let Storage::Disk { disk, .. } = &self.storage { Some(disk) } else { None }
    }

    /// The usage of [`Self::dir`], which the layers on one disk have in common.
    pub(super) fn usage(&self) -> DiskUsage {
        match &self.storage {
            Storage::Directory { usage } => {
                *usage.get_or_init(|| cubelet_tree::usage(self.dir.path()))
            }
            Storage::Disk { disk, .. } => disk.usage(),
        }
    }

    /// The layer as a plain directory, which is a flushed copy if it is on a disk.
    pub(super) fn to_directory(
        &self,
        layers: &Layers,
        space: &dyn Reservation,
    ) -> Result<(Arc<LayerDir>, DiskUsage)> {
        let Storage::Disk { disk, path, copy } = &self.storage else {
            return Ok((self.dir.clone(), self.usage()));
        };
        let mut copy = copy.lock();
        let dir = match copy.upgrade() {
            Some(dir) => dir,
            None => {
                let mounted = disk.mount()?;
                let dir = copy_layer(layers, &mounted.local_path().join(path), space)?;
                layers.flush().map(|()| Arc::new(dir))?
            }
        };
        *copy = Arc::downgrade(&dir);
        let usage = cubelet_tree::usage(dir.path());
        Ok((dir, usage))
    }
}

/// Mounts the disks that any of these layers are on.
pub(super) fn open(layers: &[Arc<SnapshotLayer>]) -> Result<LayerStack> {
    let mut stack = LayerStack::default();
    for layer in layers {
        match &layer.storage {
            Storage::Directory { .. } => stack.push(layer.dir.path().to_owned(), None),
            Storage::Disk { disk, path, .. } => {
                let mounted = disk.mount()?;
                stack.push(mounted.local_path().join(path), Some(mounted));
            }
        }
    }
    Ok(stack)
}

/// The space that these layers take together.
pub(super) fn usage<'a>(layers: impl Iterator<Item = &'a Arc<SnapshotLayer>>) -> DiskUsage {
    let by_dir: HashMap<_, _> = layers.map(|layer| (layer.dir.path(), layer.usage())).collect();
    by_dir.into_values().fold(DiskUsage::default(), |sum, usage| sum + usage)
}
