//! The ledger of disk space: each namespace's usage, and the limit of each disk that follows from
//! it.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc, time::Duration};

use cubelet_gc_policy::{
    Allowance, QuotaPolicy, SharedFilesystem, Space, equal_share, writer_room,
};
use cubelet_sandbox_core::{
    Namespace, Result, SandboxId,
    adapter::{Disk, DiskReading},
};
use tokio::time::Instant;

/// The assumed top speed at which all sandboxes write together.
const BYTES_PER_MILLISECOND: u64 = 4 << 20;
const MIN_PERIOD: Duration = Duration::from_millis(10);
/// The time between two readings where nothing more can be written, and only deletions matter.
const FULL_PERIOD: Duration = Duration::from_millis(100);
const MAX_PERIOD: Duration = Duration::from_secs(2);
/// Reading all disks takes at most this fraction of a core.
const DUTY_DIVISOR: u32 = 20;
/// Less room than this counts as none.
const SLACK_BYTES: u64 = 1 << 20;
/// A writer is about to be stopped if, at its pace, the room lasts fewer readings than this.
const READINGS_AHEAD: u64 = 2;
/// The space that a start may take beyond the limit, for overlayfs's directories and `/etc/hosts`.
const START_BYTES: u64 = 256 << 10;
/// The operator's work leaves one part in this many of a filesystem, above the eviction threshold.
const OPERATOR_MARGIN: u64 = 50;
const MAX_OPERATOR_MARGIN_BYTES: u64 = 64 << 20;

/// One of the node's two filesystems, which are mostly the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FsKind {
    Node,
    Images,
}

impl FsKind {
    const BOTH: [Self; 2] = [Self::Node, Self::Images];
}

/// The room of each namespace, on each [`FsKind`].
type Rooms = BTreeMap<Namespace, [Allowance; 2]>;

/// The owner of a disk.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DiskKey {
    Sandbox(SandboxId),
    /// An `emptyDir` that has a `sizeLimit`.
    EmptyDir(SandboxId, String),
    /// A persistent volume.
    Volume(String),
}

impl DiskKey {
    pub(super) fn side(&self) -> FsKind {
        if let Self::Sandbox(_) = self { FsKind::Images } else { FsKind::Node }
    }

    fn sandbox(&self) -> Option<SandboxId> {
        match self {
            Self::Sandbox(id) | Self::EmptyDir(id, _) => Some(*id),
            Self::Volume(_) => None,
        }
    }
}

struct Entry {
    namespace: Namespace,
    disk: Arc<dyn Disk>,
    stated_bytes: u64,
    reading: DiskReading,
    /// How much the disk's charge rose between the last two readings.
    grown: u64,
    /// The limit that was last set on the disk.
    limit: Option<u64>,
    starts: u32,
    /// The disk was used since the last search for idle disks.
    is_in_demand: bool,
    /// The disk's sandbox is being evicted, so its unwritten data will never be written.
    is_overdrawn: bool,
}

impl Entry {
    /// The bytes that count against the namespace. The backing file can be larger than what is
    /// used: it has the journal, and blocks that were only just freed.
    fn charge(&self) -> u64 {
        self.reading.used.bytes.max(self.reading.allocated_bytes)
    }

    fn read(&mut self) {
        let before = self.charge();
        self.reading = self.disk.measure().unwrap_or(self.reading);
        self.grown = self.charge().saturating_sub(before);
    }

    fn allow(&mut self, room: u64) {
        let used = self.reading.used.bytes;
        // Space that was just freed is still charged, and the disk may write to it again.
        let kept = self.limit.unwrap_or(0).min(self.charge());
        let most = self.stated_bytes.min(self.reading.capacity_bytes);
        let least = if self.starts > 0 { used + START_BYTES } else { 0 };
        let limit = used.saturating_add(room).max(kept).min(most).max(least);
        if self.limit.is_some_and(|old| old.abs_diff(limit) <= limit.saturating_sub(used) / 16) {
            return;
        }
        if let (Err(error), None) = (self.disk.set_limit(limit), self.limit) {
            tracing::warn!(%error, "a disk is held to its size, but not to its namespace's room");
        }
        self.limit = Some(limit);
    }
}

/// The reservation of a pull or a snapshot that is being written, or is not counted in `stored`
/// yet.
pub(super) struct Work {
    pub(super) namespace: Namespace,
    pub(super) side: FsKind,
    pub(super) reserved: Space,
    pub(super) written: Space,
    pub(super) has_ended: bool,
}

/// A sandbox's usage outside mounted disks, as it was last measured.
pub(crate) struct Unmounted {
    pub(crate) namespace: Namespace,
    pub(crate) logs: Space,
    pub(crate) files: Option<Space>,
}

/// The space that the collectors are asked to free.
#[derive(Default)]
pub(super) struct Shortages {
    /// The spare space to reach on the filesystem of images.
    pub(super) spare_target: Space,
    /// The room that a namespace should have, even at the cost of its finished sandboxes' files.
    pub(super) wanted: BTreeMap<Namespace, Space>,
}

/// The target that makes up for `missing`. It asks nothing of what is not missing, since that
/// changes with every write to the filesystem, and a collector would remove all to keep it up.
fn raised(space: Space, missing: Space) -> Space {
    let raise = |has: u64, lacks| if lacks > 0 { has.saturating_add(lacks) } else { 0 };
    Space::new(raise(space.bytes, missing.bytes), raise(space.inodes, missing.inodes))
}

#[derive(Clone, Copy, Default)]
struct Account {
    used: Space,
    grown: u64,
    has_disk: bool,
}

#[derive(Default)]
pub(super) struct Ledger {
    quota: QuotaPolicy,
    has_two_filesystems: bool,
    disks: BTreeMap<DiskKey, Entry>,
    pub(super) work: BTreeMap<u64, Work>,
    pub(super) last_work: u64,
    /// Images and snapshots, by namespace.
    pub(super) stored: BTreeMap<Namespace, Space>,
    /// The memory of snapshots, which is on the root's filesystem, by namespace.
    pub(super) snapshot_memory: BTreeMap<Namespace, Space>,
    /// The bytes that each sandbox's disk shares with snapshots. They are counted twice and stored
    /// once, and the sandbox may overwrite them at any time, so the difference is not free.
    pub(super) shared: BTreeMap<SandboxId, u64>,
    /// The persistent volumes that have no disk, by namespace.
    pub(super) plain_volumes: BTreeMap<Namespace, Space>,
    pub(super) unmounted: BTreeMap<SandboxId, Unmounted>,
    pub(super) shortages: Shortages,
    pub(super) overdrawn: Vec<SandboxId>,
    /// The result of the last update.
    accounts: BTreeMap<Namespace, [Account; 2]>,
    pools: [SharedFilesystem; 2],
    volume_rooms: BTreeMap<Namespace, u64>,
    spare: Space,
    /// When the disks were last read, and how long that took.
    last_reading: Option<(Instant, Duration)>,
}

impl Ledger {
    pub(super) fn new(quota: QuotaPolicy, has_two_filesystems: bool) -> Self {
        Self { quota, has_two_filesystems, ..Self::default() }
    }

    fn index(&self, side: FsKind) -> usize {
        if self.has_two_filesystems { side as usize } else { 0 }
    }

    pub(super) fn disk_count(&self) -> usize {
        self.disks.len()
    }

    /// Returns the disk that had this key before.
    pub(super) fn add(
        &mut self,
        key: DiskKey,
        namespace: &str,
        disk: Arc<dyn Disk>,
        stated_bytes: Option<u64>,
        room: Allowance,
    ) -> Result<Option<Arc<dyn Disk>>> {
        let mut entry = Entry {
            namespace: namespace.into(),
            reading: disk.measure()?,
            disk,
            stated_bytes: stated_bytes.unwrap_or(u64::MAX),
            grown: 0,
            limit: None,
            starts: self.disks.get(&key).map_or(0, |old| old.starts),
            is_in_demand: true,
            is_overdrawn: false,
        };
        entry.allow(room.space.bytes);
        if let Some(unmounted) = key.sandbox().and_then(|id| self.unmounted.get_mut(&id)) {
            unmounted.files = None;
        }
        Ok(self.disks.insert(key, entry).map(|old| old.disk))
    }

    pub(super) fn use_disk(&mut self, key: &DiskKey) -> Option<Arc<dyn Disk>> {
        let entry = self.disks.get_mut(key)?;
        entry.is_in_demand = true;
        Some(entry.disk.clone())
    }

    /// Whether a sandbox's disk was used since the last call. `None` if it is not mounted.
    pub(super) fn take_demand(&mut self, sandbox: SandboxId) -> Option<bool> {
        Some(std::mem::take(&mut self.disks.get_mut(&DiskKey::Sandbox(sandbox))?.is_in_demand))
    }

    pub(super) fn remove(&mut self, key: &DiskKey) -> Option<Arc<dyn Disk>> {
        self.disks.remove(key).map(|entry| entry.disk)
    }

    /// The keys that a sandbox's disks can have.
    pub(super) fn keys_of(&self, sandbox: SandboxId) -> Vec<DiskKey> {
        let from_first = self.disks.range(DiskKey::EmptyDir(sandbox, String::new())..);
        let own = from_first.map(|(key, _)| key).take_while(|key| key.sandbox() == Some(sandbox));
        own.cloned().chain([DiskKey::Sandbox(sandbox)]).collect()
    }

    pub(super) fn forget(&mut self, sandbox: SandboxId) -> Vec<Arc<dyn Disk>> {
        self.unmounted.remove(&sandbox);
        self.keys_of(sandbox).iter().filter_map(|key| self.remove(key)).collect()
    }

    /// Every sandbox that something is counted for.
    pub(super) fn sandboxes(&self) -> Vec<SandboxId> {
        let with_disks = self.disks.keys().filter_map(DiskKey::sandbox);
        with_disks.chain(self.unmounted.keys().copied()).collect()
    }

    pub(super) fn begin_start(&mut self, key: &DiskKey) {
        let Some(entry) = self.disks.get_mut(key) else { return };
        entry.starts += 1;
        let used = entry.disk.measure().unwrap_or(entry.reading).used.bytes;
        if entry.limit.is_some_and(|limit| limit < used + START_BYTES) {
            entry.reading.used.bytes = used;
            entry.allow(0);
        }
    }

    pub(super) fn end_start(&mut self, key: &DiskKey) {
        if let Some(entry) = self.disks.get_mut(key) {
            entry.starts = entry.starts.saturating_sub(1);
        }
    }

    /// The operator's work, which has no namespace, may take nearly all that is spare. With all of
    /// it, a write that is under way or a line of a log would cause pressure.
    pub(super) fn room(&self, namespace: &str, side: FsKind) -> Allowance {
        let index = self.index(side);
        if namespace.is_empty() {
            let (mut room, pool) = (Allowance::default(), &self.pools[index]);
            let margin = (pool.capacity_bytes / OPERATOR_MARGIN).min(MAX_OPERATOR_MARGIN_BYTES);
            room.space = pool.free.minus(Space::new(margin, 0));
            return room;
        }
        let accounts = self.accounts.get(namespace).copied().unwrap_or_default();
        let (used, elsewhere) = (accounts[index].used, accounts[1 - index].used.bytes);
        self.quota.room(namespace, &self.pools[index], used, elsewhere)
    }

    /// The room that a namespace would have where the images are, once it had freed this much.
    pub(super) fn room_after(&self, namespace: &str, freed: Space) -> Space {
        let (index, accounts) = (self.index(FsKind::Images), self.accounts.get(namespace));
        let (accounts, mut pool) = (accounts.copied().unwrap_or_default(), self.pools[index]);
        (pool.free, pool.used) = (pool.free.plus(freed), pool.used.minus(freed));
        let (used, elsewhere) = (accounts[index].used.minus(freed), accounts[1 - index].used.bytes);
        self.quota.room(namespace, &pool, used, elsewhere).space
    }

    pub(super) fn recent_room(&self, namespace: &str, side: FsKind) -> Option<Allowance> {
        let is_recent = self.last_reading.is_some_and(|(at, _)| at.elapsed() <= MAX_PERIOD * 2);
        is_recent.then(|| self.room(namespace, side))
    }

    pub(super) fn held_by(&self, namespace: &str) -> u64 {
        self.accounts.get(namespace).into_iter().flatten().map(|account| account.used.bytes).sum()
    }

    pub(super) fn held_apart_from_sandboxes(&self) -> BTreeMap<Namespace, Space> {
        let volumes = self.disks.iter().filter(|(key, _)| key.sandbox().is_none());
        let volumes = volumes.map(|(_, entry)| (&entry.namespace, Space::new(entry.charge(), 0)));
        let work = self.work.values().map(|work| (&work.namespace, work.written));
        let mut held = self.stored.clone();
        let plain = self
            .plain_volumes
            .iter()
            .chain(&self.snapshot_memory)
            .map(|(namespace, used)| (namespace, *used));
        for (namespace, space) in volumes.chain(plain).chain(work) {
            let sum = held.entry(namespace.clone()).or_default();
            *sum = sum.plus(space);
        }
        held
    }

    /// Records the space that a namespace lacks, for the collectors to free.
    pub(super) fn note_shortage(
        &mut self,
        namespace: &str,
        room: Allowance,
        missing: Space,
        may_lose_finished: bool,
    ) {
        let Shortages { spare_target, wanted } = &mut self.shortages;
        if room.limit.is_none() {
            // A namespace gets only a share of what is freed.
            let target = raised(self.spare, missing.plus(missing));
            *spare_target = spare_target.plus(target.minus(*spare_target));
        }
        if may_lose_finished {
            wanted.insert(namespace.into(), raised(room.space, missing));
        }
    }

    pub(super) fn needs_cleanup(&self) -> bool {
        !self.overdrawn.is_empty() || !self.shortages.wanted.is_empty()
    }

    /// Reads the disks, unless that was just done, and brings every room and limit up to date.
    pub(super) fn update(
        &mut self,
        pools: impl FnOnce() -> Result<[SharedFilesystem; 2]>,
    ) -> Result<()> {
        let began = Instant::now();
        let is_due = self.last_reading.is_none_or(|(at, took)| at.elapsed() >= took * DUTY_DIVISOR)
            || self.disks.len() <= DUTY_DIVISOR as usize;
        if !is_due {
            self.count(pools()?);
            return Ok(());
        }
        self.disks.values_mut().for_each(Entry::read);
        let (offered, pools) = (self.rooms(), pools()?);
        self.count(pools);
        if self.mark_overdrawn(&offered) {
            self.count(pools);
        }
        self.set_limits();
        self.last_reading = Some((Instant::now(), began.elapsed()));
        Ok(())
    }

    fn count(&mut self, mut pools: [SharedFilesystem; 2]) {
        self.spare = pools[FsKind::Images as usize].free;
        let images = &mut pools[self.index(FsKind::Images)];
        images.free = images.free.minus(Space::new(self.shared.values().sum(), 0));
        let mut accounts = BTreeMap::<&Namespace, [Account; 2]>::new();
        let of_disks = self.disks.iter().map(|(key, entry)| {
            let unwritten = entry.reading.used.bytes.saturating_sub(entry.reading.allocated_bytes);
            let unwritten = Space::new(if entry.is_overdrawn { 0 } else { unwritten }, 0);
            let used = Space::new(entry.charge(), 0);
            (&entry.namespace, key.side(), used, unwritten, Some(entry.grown))
        });
        let of_work = (self.work.values())
            .map(|it| (&it.namespace, it.side, it.reserved.plus(it.written), it.reserved, None));
        let of_sandboxes = self.unmounted.values().flat_map(|it| {
            [(FsKind::Node, it.logs), (FsKind::Images, it.files.unwrap_or_default())]
                .map(|(side, used)| (&it.namespace, side, used, Space::ZERO, None))
        });
        let sides = [
            (&self.stored, FsKind::Images),
            (&self.plain_volumes, FsKind::Node),
            (&self.snapshot_memory, FsKind::Node),
        ];
        let stored = sides.into_iter().flat_map(|(held, side)| {
            held.iter().map(move |(namespace, used)| (namespace, side, *used, Space::ZERO, None))
        });
        for (namespace, side, used, unwritten, grown) in
            of_disks.chain(of_work).chain(of_sandboxes).chain(stored)
        {
            let (index, accounts) = (self.index(side), accounts.entry(namespace).or_default());
            let (pool, account) = (&mut pools[index], &mut accounts[index]);
            (pool.free, pool.used) = (pool.free.minus(unwritten), pool.used.plus(used));
            account.used = account.used.plus(used);
            account.grown += grown.unwrap_or(0);
            account.has_disk |= grown.is_some();
        }
        self.accounts = accounts.into_iter().map(|(name, it)| (name.clone(), it)).collect();
        self.pools = pools;
    }

    fn rooms(&self) -> Rooms {
        let both = |namespace: &str| FsKind::BOTH.map(|it| self.room(namespace, it));
        self.accounts.keys().map(|namespace| (namespace.clone(), both(namespace))).collect()
    }

    /// Each disk is offered its namespace's whole room, and `fallocate` takes that at once. If
    /// several have done so, and used up the reserve for other namespaces, those past the room are
    /// evicted.
    fn mark_overdrawn(&mut self, offered: &Rooms) -> bool {
        let known = self.overdrawn.len();
        for (namespace, rooms) in offered {
            for side in FsKind::BOTH {
                let (index, room) = (self.index(side), rooms[side as usize].space.bytes);
                let grown = self.accounts.get(namespace).map_or(0, |both| both[index].grown);
                let half_of_kept = self.quota.kept_bytes(&self.pools[index]) / 2;
                if self.pools[index].free.bytes < half_of_kept && grown > room + half_of_kept {
                    self.mark_those_past(namespace, index, room);
                }
            }
        }
        self.overdrawn.len() > known
    }

    fn mark_those_past(&mut self, namespace: &str, index: usize, room: u64) {
        let indexes = FsKind::BOTH.map(|side| self.index(side));
        let mut grown: Vec<_> = (self.disks.iter_mut())
            .filter(|(key, _)| indexes[key.side() as usize] == index)
            .filter(|(_, entry)| entry.namespace == namespace && entry.grown > SLACK_BYTES)
            .collect();
        // A volume cannot be evicted, so it is the first to count as within the room.
        grown.sort_by_key(|(key, entry)| (key.sandbox().is_some(), Reverse(entry.grown)));
        let mut taken = 0;
        for (key, entry) in grown {
            let is_past = taken > 0 && taken + entry.grown > room && !entry.is_overdrawn;
            taken += entry.grown;
            if let Some(sandbox) = key.sandbox().filter(|_| is_past) {
                entry.is_overdrawn = true;
                self.overdrawn.push(sandbox);
            }
        }
    }

    /// The room that each volume of a namespace is offered. A volume that takes too much cannot be
    /// evicted, so together they are offered no more than the namespace's room.
    fn volume_rooms(&self, rooms: &Rooms) -> BTreeMap<Namespace, u64> {
        let mut wants = BTreeMap::<&Namespace, Vec<u64>>::new();
        for (_, entry) in self.disks.iter().filter(|(key, _)| key.sandbox().is_none()) {
            let most = entry.stated_bytes.min(entry.reading.capacity_bytes);
            let left = most.saturating_sub(entry.reading.used.bytes);
            wants.entry(&entry.namespace).or_default().push(left);
        }
        let each = |(namespace, wants): (&Namespace, Vec<u64>)| {
            let room =
                rooms.get(namespace).map_or(0, |both| both[FsKind::Node as usize].space.bytes);
            (namespace.clone(), equal_share(room, wants))
        };
        wants.into_iter().map(each).collect()
    }

    fn set_limits(&mut self) {
        let (rooms, mut grown_by_all) = (self.rooms(), [0; 2]);
        for (index, account) in self.accounts.values().flat_map(|both| both.iter().enumerate()) {
            grown_by_all[index] += account.grown;
        }
        // An `emptyDir` with a disk of its own still counts against its sandbox's limit.
        let mut left_of_sandbox = BTreeMap::new();
        for (key, entry) in &self.disks {
            if let DiskKey::EmptyDir(id, _) = key
                && let Some(own) = self.disks.get(&DiskKey::Sandbox(*id))
            {
                let whole = own.reading.capacity_bytes.saturating_sub(own.reading.used.bytes);
                let left: &mut u64 = left_of_sandbox.entry(*id).or_insert(whole);
                *left = left.saturating_sub(entry.reading.used.bytes);
            }
        }
        let indexes = FsKind::BOTH.map(|side| self.index(side));
        self.volume_rooms = self.volume_rooms(&rooms);
        for (key, entry) in &mut self.disks {
            let (side, index) = (key.side() as usize, indexes[key.side() as usize]);
            let (room, account) =
                (rooms[&entry.namespace][side], self.accounts[&entry.namespace][index]);
            let of_namespace = writer_room(room.space.bytes, entry.grown, account.grown);
            let of_node =
                writer_room(self.pools[index].free.bytes, entry.grown, grown_by_all[index]);
            let of_kind = match key.sandbox() {
                Some(id) => left_of_sandbox.get(&id),
                None => self.volume_rooms.get(&entry.namespace),
            };
            entry.allow(of_namespace.min(of_node).min(of_kind.copied().unwrap_or(u64::MAX)));
        }
        for (namespace, [_, room]) in rooms {
            let account = self.accounts[&namespace][indexes[FsKind::Images as usize]];
            // Images are a cache, and are removed early. Files are removed just before a writer
            // stops.
            let soon = (account.grown * READINGS_AHEAD).max(SLACK_BYTES);
            for (wanted, may_lose_finished) in [(account.used.bytes / 8, false), (soon, true)] {
                let missing = wanted.saturating_sub(room.space.bytes);
                if account.grown > 0 && missing > 0 {
                    self.note_shortage(&namespace, room, Space::new(missing, 0), may_lose_finished);
                }
            }
        }
    }

    /// How long until the disks have to be read again.
    pub(super) fn period(&self) -> Duration {
        let with_disks = self.accounts.iter().flat_map(|(namespace, accounts)| {
            let sides =
                FsKind::BOTH.into_iter().filter(|side| accounts[self.index(*side)].has_disk);
            sides.map(|side| self.room(namespace, side).space.bytes)
        });
        let periods = with_disks.chain(self.volume_rooms.values().copied()).map(|room| {
            match room < SLACK_BYTES {
                true => FULL_PERIOD,
                false => Duration::from_millis(room / BYTES_PER_MILLISECOND),
            }
        });
        let least =
            self.last_reading.map_or(MIN_PERIOD, |(_, took)| MIN_PERIOD.max(took * DUTY_DIVISOR));
        periods.fold(MAX_PERIOD, Duration::min).max(least)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortage_of_bytes_asks_for_no_inodes() {
        let mut ledger = Ledger { spare: Space::new(50, 9000), ..Ledger::default() };
        let mut room = Allowance::default();
        room.space = Space::new(10, 7000);
        ledger.note_shortage("team", room, Space::new(5, 0), true);
        assert_eq!(ledger.shortages.spare_target, Space::new(60, 0));
        assert_eq!(Vec::from_iter(ledger.shortages.wanted.into_values()), [Space::new(15, 0)]);
    }
}
