//! Empty disks that are mounted ahead, so that a create only renames one.
//!
//! Making and unmounting a disk costs several flushes. So one that was little used is emptied and
//! becomes a spare again, and a thread makes new ones only when too few come back.

use std::{
    collections::VecDeque,
    fs,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use cubelet_disk::{LoopDisk, MIN_JOURNALLED_BYTES};
use cubelet_sandbox_core::{Context, Result, adapter::Disk};
use cubelet_tree::list_dir;
use parking_lot::{Condvar, Mutex, MutexGuard};

/// The directories that every disk has, also an empty one.
pub(crate) const ROOTFS: &str = "rootfs";
pub(super) const VOLUMES: &str = "volumes";

/// The number of spares that are kept of the size that was last asked for.
const MIN_SPARES: usize = 2;
const MAX_SPARES: usize = 64;
/// How long spares above the minimum are kept unused.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// Refilling waits this long, so that it does not slow the create that took a spare.
const REFILL_DELAY: Duration = Duration::from_millis(20);
/// A disk whose file has grown past this is not used again: its next tenant would be charged that.
const MAX_ALLOCATED_BYTES: u64 = 4 << 20;

/// The size of a disk, and its number of inodes when empty.
#[derive(Clone, Copy)]
pub(super) struct EmptyState {
    bytes: u64,
    inodes: u64,
}

#[derive(Default)]
struct Pool {
    /// The oldest is first.
    disks: VecDeque<(LoopDisk, EmptyState, Instant)>,
    wanted: Option<(u64, Instant)>,
    last_bytes: Option<u64>,
    is_closed: bool,
}

struct Shared {
    dir: PathBuf,
    last_name: AtomicU64,
    pool: Mutex<Pool>,
    changed: Condvar,
}

pub(super) struct Spares {
    shared: Arc<Shared>,
    refiller: Option<JoinHandle<()>>,
}

impl Spares {
    /// Removes the spares that an earlier process left in `dir`, and starts the refill thread.
    pub(super) fn new(dir: PathBuf) -> Result<Self> {
        for (_, left) in list_dir(&dir)? {
            cubelet_tree::remove(&left)?;
        }
        let (pool, changed) = (Mutex::default(), Condvar::new());
        let shared = Arc::new(Shared { dir, last_name: 0.into(), pool, changed });
        let own = shared.clone();
        let refiller =
            thread::Builder::new().name("spare-disks".into()).spawn(move || own.refill());
        Ok(Self { shared, refiller: Some(refiller.context(|| "cannot start a thread")?) })
    }

    /// An empty disk of this size, which is made now if there is no spare.
    pub(super) fn take(&self, bytes: u64) -> Result<(LoopDisk, EmptyState)> {
        let mut pool = self.shared.pool.lock();
        let newest = pool.disks.iter().rposition(|(_, empty_state, _)| empty_state.bytes == bytes);
        let spare = newest.and_then(|position| pool.disks.remove(position));
        // A size that is asked for only once is not worth spares.
        let recurs = pool.last_bytes.replace(bytes) == Some(bytes) || spare.is_some();
        if recurs && pool.count(bytes) < MIN_SPARES {
            pool.wanted.get_or_insert((bytes, Instant::now() + REFILL_DELAY));
            self.shared.changed.notify_one();
        }
        drop(pool);
        spare.map_or_else(
            || self.shared.make(bytes),
            |(disk, empty_state, _)| Ok((disk, empty_state)),
        )
    }

    /// Keeps an emptied disk, if it is as good as new. An inode more means that somebody still has a
    /// file of it open. Otherwise the disk is unmounted, and its directory stays.
    pub(super) fn put_back(&self, mut disk: LoopDisk, empty_state: EmptyState) {
        let is_as_new = disk.measure().is_ok_and(|reading| {
            reading.used.inodes == empty_state.inodes
                && reading.allocated_bytes <= MAX_ALLOCATED_BYTES
        });
        // Only a journal keeps the emptying and the next tenant's writes in order.
        if is_as_new
            && empty_state.bytes >= MIN_JOURNALLED_BYTES
            && disk.rename(self.shared.next_dir()).is_ok()
        {
            let mut pool = self.shared.pool.lock();
            pool.disks.push_back((disk, empty_state, Instant::now()));
            if pool.disks.len() == MIN_SPARES + 1 || pool.disks.len() > MAX_SPARES {
                self.shared.changed.notify_one();
            }
        }
    }
}

impl Drop for Spares {
    fn drop(&mut self) {
        self.shared.pool.lock().is_closed = true;
        self.shared.changed.notify_one();
        let _ = self.refiller.take().map(JoinHandle::join);
        self.shared.pool.lock().disks.drain(..).for_each(|(disk, ..)| destroy(disk));
        let _ = fs::remove_dir(&self.shared.dir);
    }
}

impl Pool {
    fn count(&self, bytes: u64) -> usize {
        self.disks.iter().filter(|(_, empty_state, _)| empty_state.bytes == bytes).count()
    }

    fn next_expiry(&self) -> Option<Instant> {
        let (.., since) = self.disks.front().filter(|_| self.disks.len() > MIN_SPARES)?;
        Some(if self.disks.len() > MAX_SPARES { *since } else { *since + IDLE_TIMEOUT })
    }
}

impl Shared {
    fn next_dir(&self) -> PathBuf {
        self.dir.join(self.last_name.fetch_add(1, Ordering::Relaxed).to_string())
    }

    fn make(&self, bytes: u64) -> Result<(LoopDisk, EmptyState)> {
        let disk = LoopDisk::create(&self.next_dir(), bytes)?;
        let prepare = || -> Result<EmptyState> {
            for name in [ROOTFS, VOLUMES] {
                fs::create_dir(disk.local_path().join(name))?;
            }
            Ok(EmptyState { bytes, inodes: disk.measure()?.used.inodes })
        };
        match prepare() {
            Ok(empty_state) => Ok((disk, empty_state)),
            Err(error) => {
                destroy(disk);
                Err(error)
            }
        }
    }

    fn refill(&self) {
        let mut pool = self.pool.lock();
        while !pool.is_closed {
            let now = Instant::now();
            let (wanted, expiry) = (pool.wanted, pool.next_expiry());
            if let Some((bytes, _)) = wanted.filter(|(_, due)| *due <= now) {
                if pool.count(bytes) >= MIN_SPARES {
                    pool.wanted = None;
                    continue;
                }
                match MutexGuard::unlocked(&mut pool, || self.make(bytes)) {
                    Ok((disk, empty_state)) => {
                        pool.disks.push_back((disk, empty_state, Instant::now()))
                    }
                    // The next create meets the same error, and reports it.
                    Err(_) => pool.wanted = None,
                }
            } else if expiry.is_some_and(|expiry| expiry <= now) {
                let oldest = pool.disks.pop_front();
                MutexGuard::unlocked(&mut pool, || oldest.map(|(disk, ..)| destroy(disk)));
            } else if let Some(next) = wanted.map(|(_, due)| due).into_iter().chain(expiry).min() {
                self.changed.wait_until(&mut pool, next);
            } else {
                self.changed.wait(&mut pool);
            }
        }
    }
}

/// Unmounts and removes a disk. If that fails, the next start removes it.
pub(super) fn destroy(disk: LoopDisk) {
    let dir = disk.dir().to_owned();
    drop(disk);
    let _ = cubelet_tree::remove(&dir);
}
