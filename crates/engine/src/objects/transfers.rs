//! The snapshots that are being exported or imported. This is not stored: a restart ends both.

use std::sync::Arc;

use cubelet_sandbox_core::{Result, Sandbox, SandboxId};
use futures_util::future::BoxFuture;

use super::ObjectRegistry;

/// Gives a pending snapshot its content. Returns its source, and the bytes that it adds.
pub(crate) type Unpack =
    Arc<dyn Fn() -> BoxFuture<'static, Result<(Arc<Sandbox>, u64)>> + Send + Sync>;

/// Keeps a snapshot from expiring, until it is dropped.
pub(crate) struct Transfer(Arc<ObjectRegistry>, SandboxId);

impl Drop for Transfer {
    fn drop(&mut self) {
        let mut transfers = self.0.transfers.lock();
        transfers.iter().position(|(id, _)| *id == self.1).map(|at| transfers.remove(at));
        self.0.snapshots_changed.notify_one();
    }
}

impl ObjectRegistry {
    /// With `unpack`, the snapshot is imported instead of taken.
    pub(crate) fn transfer(self: &Arc<Self>, id: SandboxId, unpack: Option<Unpack>) -> Transfer {
        self.transfers.lock().push((id, unpack));
        Transfer(self.clone(), id)
    }

    pub(crate) fn is_transferred(&self, snapshot: SandboxId) -> bool {
        self.transfers.lock().iter().any(|(id, _)| *id == snapshot)
    }

    pub(crate) fn import_of(&self, snapshot: SandboxId) -> Option<Unpack> {
        self.transfers.lock().iter().find(|(id, _)| *id == snapshot)?.1.clone()
    }
}
