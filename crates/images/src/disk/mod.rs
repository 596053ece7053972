//! The disk of each sandbox, which holds all that it writes outside volumes.
//!
//! | on a disk | |
//! | --- | --- |
//! | `rootfs/` | the writable directories of its containers |
//! | `volumes/` | the engine's: `emptyDir` volumes, `/etc/hosts` and the like |
//! | `owner` | a link whose text is the sandbox's ID |

mod spares;

use std::{
    collections::{HashMap, HashSet},
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::Arc,
};

use cubelet_disk::{LoopDisk, MIN_BYTES};
use cubelet_sandbox_core::{
    Context, Error, Result, SandboxId,
    adapter::{Disk, DiskUsage},
};
use cubelet_tree::list_dir;
use nix::{
    errno::Errno,
    mount::{MntFlags, umount2},
};
use parking_lot::{Condvar, Mutex};

pub(crate) use self::spares::ROOTFS;
use self::spares::{EmptyState, Spares, VOLUMES};

const OWNER: &str = "owner";
/// With more files than this, unmounting a disk is quicker than emptying it.
const MAX_INODES_TO_EMPTY: u64 = 2000;

/// A disk that is mounted. One that this process made can become a spare again.
type Mounted = (Arc<LoopDisk>, Option<EmptyState>);

pub(crate) struct SandboxDisks {
    dir: PathBuf,
    open: Mutex<HashMap<SandboxId, Mounted>>,
    spares: Spares,
    /// The disks that are being worked on.
    busy: Mutex<HashSet<SandboxId>>,
    freed: Condvar,
}

/// Exclusive access to one sandbox's disk.
struct DiskLock<'a>(&'a SandboxDisks, SandboxId);

impl Drop for DiskLock<'_> {
    fn drop(&mut self) {
        self.0.busy.lock().remove(&self.1);
        self.0.freed.notify_all();
    }
}

impl SandboxDisks {
    pub(crate) fn new(dir: PathBuf, spares: PathBuf) -> Result<Self> {
        let (open, busy, freed) = Default::default();
        Ok(Self { dir, open, spares: Spares::new(spares)?, busy, freed })
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    fn dir_of(&self, sandbox: SandboxId) -> PathBuf {
        self.dir.join(sandbox.to_string())
    }

    fn lock_disk(&self, sandbox: SandboxId) -> DiskLock<'_> {
        let mut busy = self.busy.lock();
        while !busy.insert(sandbox) {
            self.freed.wait(&mut busy);
        }
        DiskLock(self, sandbox)
    }

    pub(crate) fn mounted(&self, sandbox: SandboxId) -> Option<Arc<LoopDisk>> {
        self.open.lock().get(&sandbox).map(|(disk, _)| disk.clone())
    }

    /// Mounts a sandbox's disk. If it has none, it gets one of `new_bytes`, if that is given.
    pub(crate) fn open(
        &self,
        sandbox: SandboxId,
        new_bytes: Option<u64>,
    ) -> Result<Option<Arc<LoopDisk>>> {
        let (_lock, dir) = (self.lock_disk(sandbox), self.dir_of(sandbox));
        if let Some(disk) = self.mounted(sandbox) {
            return Ok(Some(disk));
        }
        let (disk, empty_state) = match new_bytes {
            _ if LoopDisk::exists(&dir) => (LoopDisk::open(&dir)?, None),
            Some(bytes) => {
                self.create(dir, bytes).map(|(disk, empty_state)| (disk, Some(empty_state)))?
            }
            None => return Ok(None),
        };
        claim(&disk, sandbox).context(|| format!("cannot use {}", disk.dir().display()))?;
        let disk = Arc::new(disk);
        self.open.lock().insert(sandbox, (disk.clone(), empty_state));
        Ok(Some(disk))
    }

    fn create(&self, dir: PathBuf, bytes: u64) -> Result<(LoopDisk, EmptyState)> {
        if bytes < MIN_BYTES {
            return Err(Error::invalid(format_args!(
                "an ephemeral-storage limit of {bytes} bytes is too small: give 1Mi or more"
            )));
        }
        cubelet_tree::remove(&dir)?;
        let (mut disk, empty_state) = self.spares.take(bytes)?;
        match disk.rename(dir) {
            Ok(()) => Ok((disk, empty_state)),
            Err(error) => {
                spares::destroy(disk);
                Err(error)
            }
        }
    }

    /// Closes a disk, which is unmounted once no container uses it either. Returns whether the
    /// sandbox has a disk that must be opened before its next use.
    pub(crate) fn close(&self, sandbox: SandboxId) -> bool {
        let _lock = self.lock_disk(sandbox);
        let closed = self.open.lock().remove(&sandbox);
        closed.is_none_or(|(disk, _)| Arc::into_inner(disk).is_some())
            && LoopDisk::exists(&self.dir_of(sandbox))
    }

    pub(crate) fn allocated_bytes(&self, sandbox: SandboxId) -> Option<u64> {
        LoopDisk::allocated_bytes(&self.dir_of(sandbox))
    }

    pub(crate) fn usage(&self, sandbox: SandboxId) -> Result<Option<DiskUsage>> {
        if let Some(disk) = self.mounted(sandbox) {
            return Ok(Some(disk.measure()?.used));
        }
        Ok(self.allocated_bytes(sandbox).map(|bytes| DiskUsage { bytes, inodes: 1 }))
    }

    pub(crate) fn remove(&self, sandbox: SandboxId) -> Result<()> {
        let (_lock, dir) = (self.lock_disk(sandbox), self.dir_of(sandbox));
        let open = self.open.lock().remove(&sandbox);
        if let Some((disk, empty_state)) = open {
            // Emptying it also drops unflushed writes, which an unmount would wait for.
            let is_small = disk.measure().is_ok_and(|it| it.used.inodes <= MAX_INODES_TO_EMPTY);
            if is_small
                && empty(&disk).is_ok()
                && let Some((disk, empty_state)) = Arc::into_inner(disk).zip(empty_state)
            {
                self.spares.put_back(disk, empty_state);
            }
        }
        // Format 1 had disks in the host's mount table.
        if dir.symlink_metadata().is_ok_and(|dir| dir.is_dir()) {
            let point = cubelet_disk::mount_point(&dir);
            match umount2(&point, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW) {
                Ok(()) | Err(Errno::EINVAL | Errno::ENOENT) => {}
                Err(error) => {
                    return Err(io::Error::from(error))
                        .context(|| format!("cannot unmount {}", point.display()));
                }
            }
        }
        cubelet_tree::remove(&dir)
    }
}

/// Marks a disk as this sandbox's, and empties it if another's mark is on it. The earlier emptying
/// was not flushed, so a power cut can bring the last tenant's files back. The journal keeps
/// changes in order: as long as any of those files is left, so is that tenant's mark.
fn claim(disk: &LoopDisk, sandbox: SandboxId) -> Result<()> {
    let (link, id) = (disk.local_path().join(OWNER), sandbox.to_string());
    match link.read_link() {
        Ok(owner) if owner == Path::new(&id) => return Ok(()),
        Ok(_) => empty(disk)?,
        Err(_) => {}
    }
    // An earlier tenant's limit may still be on it.
    let _ = disk.set_limit(u64::MAX);
    for name in [ROOTFS, VOLUMES] {
        fs::create_dir_all(disk.local_path().join(name))?;
    }
    Ok(symlink(id, link)?)
}

fn empty(disk: &LoopDisk) -> Result<()> {
    for name in [ROOTFS, VOLUMES] {
        let contents = list_dir(&disk.local_path().join(name))?;
        contents.iter().try_for_each(|(_, path)| cubelet_tree::remove(path))?;
    }
    cubelet_tree::remove(&disk.local_path().join(OWNER))
}
