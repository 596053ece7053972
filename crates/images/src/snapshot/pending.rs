//! The snapshots that are captured and not yet committed.

use std::{collections::HashMap, sync::Arc};

use cubelet_sandbox_core::{SandboxId, adapter::Reservation};
use parking_lot::Mutex;

use super::disk::SnapshotDisk;

pub(crate) type Captures = Mutex<HashMap<SandboxId, Capture>>;

#[derive(Default)]
pub(crate) struct Capture {
    pub(super) space: Option<Arc<dyn Reservation>>,
    /// The duplicate of the sandbox's disk, which serves all its containers.
    pub(super) duplicate: Option<Arc<SnapshotDisk>>,
    /// The container and the target of each layer on the duplicate that still needs its index.
    pub(super) indexed: Vec<(String, String)>,
}
