//! A duplicate of a sandbox's disk, whose upper directories are layers of a snapshot.
//!
//! It is a [disk's directory](cubelet_disk) among those of the layers, and is mounted only while
//! something reads it. It starts out with all else that was on the disk, until it is trimmed.

use std::{
    fs,
    path::PathBuf,
    sync::{Arc, OnceLock, Weak},
};

use cubelet_disk::LoopDisk;
use cubelet_sandbox_core::{Error, Result, SandboxId, adapter::DiskUsage};
use cubelet_tree::{Durability, write_atomic};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::layers::LayerDir;

/// The file that holds the [`Contents`] of a disk that is trimmed.
const TRIMMED: &str = "trimmed.json";
/// What a disk takes of the machine's inodes.
pub(super) const INODES: u64 = 5;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Contents {
    pub(super) bytes: u64,
    /// The high IDs that own files.
    pub(super) high_ids: Vec<u32>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct DiskRecord {
    pub(super) dir: String,
    /// The sandbox with whose disk it shares blocks.
    pub(super) source: SandboxId,
    /// The paths of all layers on the disk.
    pub(super) layers: Vec<PathBuf>,
    /// What is known without reading the files. It errs on the side of more.
    pub(super) estimate: Contents,
}

pub(crate) struct SnapshotDisk {
    pub(super) dir: Arc<LayerDir>,
    record: Mutex<DiskRecord>,
    trimmed: OnceLock<Contents>,
    mounted: Mutex<Weak<LoopDisk>>,
}

impl SnapshotDisk {
    pub(super) fn new(dir: Arc<LayerDir>, record: DiskRecord) -> Arc<Self> {
        let trimmed = fs::read(dir.path().join(TRIMMED)).ok();
        let trimmed = trimmed.and_then(|json| serde_json::from_slice::<Contents>(&json).ok());
        let trimmed = trimmed.map(OnceLock::from).unwrap_or_default();
        Arc::new(Self { dir, record: record.into(), trimmed, mounted: Mutex::default() })
    }

    pub(super) fn record(&self) -> DiskRecord {
        self.record.lock().clone()
    }

    pub(super) fn source(&self) -> SandboxId {
        self.record.lock().source
    }

    /// Spares a directory from trimming.
    pub(super) fn add_layer(&self, path: PathBuf) {
        self.record.lock().layers.push(path);
    }

    pub(super) fn contents(&self) -> Contents {
        self.trimmed.get().cloned().unwrap_or_else(|| self.record.lock().estimate.clone())
    }

    pub(super) fn usage(&self) -> DiskUsage {
        DiskUsage { bytes: self.contents().bytes, inodes: INODES }
    }

    /// Mounts the disk for as long as the result lives.
    pub(super) fn mount(&self) -> Result<Arc<LoopDisk>> {
        let mut mounted = self.mounted.lock();
        if let Some(disk) = mounted.upgrade() {
            return Ok(disk);
        }
        let disk = Arc::new(LoopDisk::open_duplicate(self.dir.path())?);
        *mounted = Arc::downgrade(&disk);
        Ok(disk)
    }

    pub(super) fn is_trimmed(&self) -> bool {
        self.trimmed.get().is_some()
    }

    pub(super) fn set_trimmed(&self, contents: Contents) -> Result<()> {
        let json = serde_json::to_vec(&contents).map_err(Error::internal)?;
        write_atomic(&self.dir.path().join(TRIMMED), &json, 0o600, Durability::PowerCut)?;
        self.trimmed.get_or_init(|| contents);
        Ok(())
    }
}
