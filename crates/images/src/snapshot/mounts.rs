//! Keeps the disks of snapshots mounted for the sandboxes that are based on them, since a runtime
//! can mount only a disk that is open. They are opened and closed along with the sandbox's own.

use std::{collections::HashMap, sync::Arc};

use cubelet_disk::LoopDisk;
use cubelet_sandbox_core::{Result, SandboxId, adapter::Disk};
use parking_lot::Mutex;

use super::catalog::SnapshotCatalog;

/// No disk is dropped under the lock, since that may wait for its unmount.
#[derive(Default)]
pub(crate) struct SnapshotMounts(Mutex<HashMap<SandboxId, Vec<Arc<LoopDisk>>>>);

impl SnapshotMounts {
    /// Mounts the disks below a sandbox's root filesystems.
    pub(crate) fn open(&self, sandbox: SandboxId, snapshots: &SnapshotCatalog) -> Result<()> {
        for disk in snapshots.disks_below(sandbox) {
            let disk = disk.mount()?;
            let mut all = self.0.lock();
            let own = all.entry(sandbox).or_default();
            if !own.iter().any(|known| Arc::ptr_eq(known, &disk)) {
                own.push(disk);
            }
        }
        // A hold may have ended meanwhile.
        self.close_unused(sandbox, snapshots);
        Ok(())
    }

    /// Closes the disks that are no longer below a sandbox's root filesystems.
    pub(crate) fn close_unused(&self, sandbox: SandboxId, snapshots: &SnapshotCatalog) {
        let mut all = self.0.lock();
        let Some(own) = all.remove(&sandbox) else { return };
        let below = snapshots.disks_below(sandbox);
        let (used, unused): (Vec<_>, Vec<_>) =
            own.into_iter().partition(|disk| below.iter().any(|it| it.dir.path() == disk.dir()));
        all.extend((!used.is_empty()).then_some((sandbox, used)));
        drop(all);
        drop(unused);
    }

    pub(crate) fn close(&self, sandbox: SandboxId) {
        let closed = self.0.lock().remove(&sandbox);
        drop(closed);
    }
}
