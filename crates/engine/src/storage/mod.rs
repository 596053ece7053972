//! Disk quotas: usage by namespace, admission of new usage, and the limit of each disk. A
//! namespace's *room* is the space that it may still take, by its quota or its share of the node.
//!
//! Disks are sparse, and together larger than the machine's. So each is limited, below its size, to
//! what its namespace may still take, and is measured the more often the less that is.

mod ledger;
mod reservation;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use cubelet_gc_policy::{Allowance, ByteSize, SharedFilesystem, Space};
use cubelet_sandbox_core::{
    Error, ErrorKind, Namespace, Result, SandboxId,
    adapter::{Disk, DiskUsage},
};
use parking_lot::Mutex;
use tokio::{sync::Notify, task::spawn_blocking, time::sleep};

use self::ledger::Ledger;
pub(crate) use self::ledger::{DiskKey, FsKind, Unmounted};
use crate::{NodeStats, Settings, blocking};

/// The room that a namespace needs for one more sandbox.
const MIN_SANDBOX_ROOM: Space = Space::new(1 << 20, 32);
/// With this much room at the last reading, a create does not take a new one.
const AMPLE_ROOM: Space = Space::new(4 << 30, 10_000);
/// Reading a disk waits for no I/O, and takes a few microseconds.
const MAX_DISKS_READ_IN_PLACE: usize = 128;

pub(crate) struct Storage {
    settings: Arc<Settings>,
    stats: Arc<NodeStats>,
    ledger: Mutex<Ledger>,
    /// The first disk has been added.
    wake: Notify,
    /// Images or snapshots were added or removed.
    pub(crate) recount_wanted: Notify,
    /// A create or a writer is short of space, so the evictor should not wait for its next period.
    pub(crate) cleanup_wanted: Notify,
    /// Held while images and snapshots are counted, so that no count replaces a later one.
    counting: tokio::sync::Mutex<()>,
}

/// Lets a sandbox's disk take the few blocks that a start needs, also when it is at its limit.
pub(crate) struct StartAllowance<'a>(&'a Storage, DiskKey);

impl Drop for StartAllowance<'_> {
    fn drop(&mut self) {
        self.0.ledger.lock().end_start(&self.1);
    }
}

impl Storage {
    pub(crate) fn new(settings: Arc<Settings>, stats: Arc<NodeStats>) -> Arc<Self> {
        Arc::new(Self {
            ledger: Mutex::new(Ledger::new(settings.node.quota.clone(), stats.imagefs.is_some())),
            settings,
            stats,
            wake: Notify::new(),
            recount_wanted: Notify::new(),
            cleanup_wanted: Notify::new(),
            counting: Default::default(),
        })
    }

    /// The two filesystems, with nothing counted as used yet.
    fn pools(&self) -> Result<[SharedFilesystem; 2]> {
        let readings = self.stats.disk_readings(Space::ZERO)?;
        let [node, images] = self.settings.node.pressure.spare(&readings);
        Ok([(readings.nodefs, node), (readings.imagefs.unwrap_or(readings.nodefs), images)]
            .map(|(disk, spare)| SharedFilesystem::new(disk.capacity.bytes, spare, Space::ZERO)))
    }

    pub(crate) fn capacity(&self, side: FsKind) -> Result<u64> {
        Ok(self.pools()?[side as usize].capacity_bytes)
    }

    /// The size of the disk of a sandbox that asks for none.
    pub(crate) fn default_disk_bytes(&self) -> Result<Option<u64>> {
        Ok(self.settings.node.quota.sandbox_limit(self.capacity(FsKind::Images)?))
    }

    fn room(&self, ledger: &mut Ledger, namespace: &str, side: FsKind) -> Result<Allowance> {
        let known = ledger.recent_room(namespace, side);
        if let Some(ample) = known.filter(|room| AMPLE_ROOM.minus(room.space) == Space::ZERO) {
            return Ok(ample);
        }
        ledger.update(|| self.pools())?;
        Ok(ledger.room(namespace, side))
    }

    /// Refuses a new sandbox in a namespace that has no room left.
    pub(crate) fn admit_sandbox(&self, namespace: &str) -> Result<()> {
        let mut ledger = self.ledger.lock();
        let room = self.room(&mut ledger, namespace, FsKind::Images)?;
        let missing = MIN_SANDBOX_ROOM.minus(room.space);
        if missing == Space::ZERO {
            return Ok(());
        }
        ledger.note_shortage(namespace, room, missing, true);
        Err(refusal(namespace, ledger.held_by(namespace), MIN_SANDBOX_ROOM, room))
    }

    /// Charges a disk to a namespace, and limits it to that namespace's room and to `stated_bytes`.
    pub(crate) fn add_disk(
        &self,
        key: DiskKey,
        namespace: &str,
        disk: Arc<dyn Disk>,
        stated_bytes: Option<u64>,
    ) -> Result<()> {
        let mut ledger = self.ledger.lock();
        let room = self.room(&mut ledger, namespace, key.side())?;
        let is_first = ledger.disk_count() == 0;
        let replaced = ledger.add(key, namespace, disk, stated_bytes, room)?;
        drop(ledger);
        drop(replaced);
        if is_first {
            self.wake.notify_one();
        }
        Ok(())
    }

    pub(crate) fn disk(&self, key: &DiskKey) -> Option<Arc<dyn Disk>> {
        self.ledger.lock().use_disk(key)
    }

    /// The mounted disks of a sandbox, without its persistent volumes.
    pub(crate) fn disks_of(&self, sandbox: SandboxId) -> Vec<Arc<dyn Disk>> {
        let mut ledger = self.ledger.lock();
        ledger.keys_of(sandbox).iter().filter_map(|key| ledger.use_disk(key)).collect()
    }

    /// Stops counting a disk. Dropping the result may wait for its writes.
    pub(crate) fn remove_disk(&self, key: &DiskKey) -> Option<Arc<dyn Disk>> {
        self.ledger.lock().remove(key)
    }

    /// Stops counting a sandbox's files and logs, and unmounts its disks.
    pub(crate) async fn forget(&self, sandbox: SandboxId) {
        let mut disks = self.ledger.lock().forget(sandbox);
        disks.retain(|disk| Arc::strong_count(disk) == 1);
        if !disks.is_empty() {
            // Dropping a disk may wait for its writes.
            let _ = spawn_blocking(move || drop(disks)).await;
        }
    }

    pub(crate) fn allow_start(&self, sandbox: SandboxId) -> StartAllowance<'_> {
        let key = DiskKey::Sandbox(sandbox);
        self.ledger.lock().begin_start(&key);
        StartAllowance(self, key)
    }

    /// The bytes that each namespace holds besides its sandboxes: snapshots, images and volumes.
    pub(crate) fn held_apart_from_sandboxes(&self) -> BTreeMap<Namespace, Space> {
        self.ledger.lock().held_apart_from_sandboxes()
    }

    /// The space that image collection has to free, for the namespaces that have run out of room.
    pub(crate) fn wanted_of_images(&self) -> Space {
        let target = self.ledger.lock().shortages.spare_target;
        let spare = self.pools().map_or(target, |pools| pools[FsKind::Images as usize].free);
        target.minus(spare)
    }

    /// Resets [`Self::wanted_of_images`]. Returns the room that each namespace needs, at the cost
    /// of its finished sandboxes' files.
    pub(crate) fn take_shortages(&self) -> BTreeMap<Namespace, Space> {
        std::mem::take(&mut self.ledger.lock().shortages).wanted
    }

    /// Whether a namespace would have the room `wanted` once it had freed this much.
    pub(crate) fn would_have(&self, namespace: &str, wanted: Space, freed: Space) -> bool {
        let mut ledger = self.ledger.lock();
        ledger.update(|| self.pools()).is_ok()
            && wanted.minus(ledger.room_after(namespace, freed)) == Space::ZERO
    }

    /// Measures the disks again and again, and brings their limits up to date.
    pub(crate) async fn poll_disks(self: &Arc<Self>) {
        loop {
            if self.ledger.lock().disk_count() == 0 {
                self.wake.notified().await;
            }
            let storage = self.clone();
            let read = move || {
                let mut ledger = storage.ledger.lock();
                // A failure to measure is reported by the evictor.
                let _ = ledger.update(|| storage.pools());
                Ok((ledger.period(), ledger.needs_cleanup()))
            };
            // Frequent blocking work would keep every idle thread of that pool alive.
            let is_quick = self.ledger.lock().disk_count() <= MAX_DISKS_READ_IN_PLACE;
            let read = if is_quick { read() } else { blocking(read).await };
            let Ok((period, needs_cleanup)) = read else { return };
            if needs_cleanup {
                self.cleanup_wanted.notify_one();
            }
            sleep(period).await;
        }
    }

    /// Replaces the count of images and snapshots, and that of their memory, and drops the
    /// reservations that they include.
    pub(crate) async fn recount_stored(
        &self,
        count: impl Future<Output = Result<[BTreeMap<Namespace, Space>; 2]>>,
    ) {
        let _turn = self.counting.lock().await;
        let ended: Vec<_> = {
            let ledger = self.ledger.lock();
            ledger.work.iter().filter(|(_, work)| work.has_ended).map(|(key, _)| *key).collect()
        };
        let Ok(stored) = count.await else { return };
        let mut ledger = self.ledger.lock();
        [ledger.stored, ledger.snapshot_memory] = stored;
        ledger.work.retain(|key, _| !ended.contains(key));
    }

    pub(crate) fn set_shared(&self, bytes: BTreeMap<SandboxId, u64>) {
        self.ledger.lock().shared = bytes;
    }

    /// Frees the space that was held back for a disk that is now removed.
    pub(crate) fn forget_shared(&self, sandbox: SandboxId) {
        self.ledger.lock().shared.remove(&sandbox);
    }

    pub(crate) fn set_plain_volumes(&self, held: BTreeMap<Namespace, Space>) {
        self.ledger.lock().plain_volumes = held;
    }

    pub(crate) fn set_unmounted(&self, sandbox: SandboxId, held: Unmounted) {
        self.ledger.lock().unmounted.insert(sandbox, held);
    }

    /// [`Ledger::take_demand`], and the sandbox's unmounted files as they were last measured.
    pub(crate) fn take_demand(&self, sandbox: SandboxId) -> (Option<bool>, Option<Space>) {
        let mut ledger = self.ledger.lock();
        (ledger.take_demand(sandbox), ledger.unmounted.get(&sandbox).and_then(|it| it.files))
    }

    /// Every sandbox that something is counted for.
    pub(crate) fn sandboxes(&self) -> Vec<SandboxId> {
        self.ledger.lock().sandboxes()
    }

    /// The sandboxes that have taken far more than their namespace's room between two readings.
    pub(crate) fn take_overdrawn(&self) -> Vec<SandboxId> {
        std::mem::take(&mut self.ledger.lock().overdrawn)
    }
}

fn refusal(namespace: &str, held: u64, needed: Space, room: Allowance) -> Error {
    let (what, left) = match needed.bytes > room.space.bytes {
        true => (ByteSize(needed.bytes).to_string(), ByteSize(room.space.bytes).to_string()),
        false => (format!("{} inodes", needed.inodes), room.space.inodes.to_string()),
    };
    let is_node_full =
        namespace.is_empty() || (room.limit.is_none() && held < MIN_SANDBOX_ROOM.bytes);
    let (held, advice) = (ByteSize(held), "remove some of its sandboxes, snapshots or volumes");
    let why = match room.limit {
        _ if is_node_full => {
            format!("the node has {left} to spare for it; 'cubelet df' shows where the space is")
        }
        Some(limit) => format!(
            "namespace {namespace} holds {held}, and has {left} left of its limit of {}; {advice}",
            ByteSize(limit)
        ),
        None => format!(
            "namespace {namespace} holds {held}, and has {left} left of its share of the node's \
             disk; {advice}"
        ),
    };
    let message = format_args!("not enough disk space: it needs {what}, but {why}");
    Error::new(ErrorKind::ResourceExhausted, message)
}

pub(crate) fn space(usage: DiskUsage) -> Space {
    Space::new(usage.bytes, usage.inodes)
}

pub(crate) fn disk_usage(space: Space) -> DiskUsage {
    DiskUsage { bytes: space.bytes, inodes: space.inodes }
}

/// The total usage of some directory trees.
pub(crate) async fn usage_of(paths: Vec<PathBuf>) -> DiskUsage {
    let sum = move || {
        Ok(paths.iter().fold(DiskUsage::default(), |sum, path| sum + cubelet_tree::usage(path)))
    };
    blocking(sum).await.unwrap_or_default()
}
