//! Disks: ext4 filesystems in sparse files, on loop devices.
//!
//! Each sandbox and each volume has a disk of its own. That makes its size a hard limit, gives it a
//! journal that no other tenant's `fsync` waits for, and keeps all its files in one file.
//!
//! | in a disk's directory | |
//! | --- | --- |
//! | `ext4` | the filesystem; it has this name only once it is whole |
//! | `device` | a link to the loop device that it last had, which is checked before any use |
//! | `mount` | an empty directory, on which containers mount it |
//!
//! No disk is in the host's mount table, which every new mount namespace would have to copy. When
//! the last descriptor and the last container are gone, the kernel unmounts it and frees its device.
//!
//! This crate is plumbing between Cubelet's own crates. Any release may change it.

mod checks;
mod format;
mod ioctl;
mod loop_device;
mod superblock;

use std::{
    fs::{self, DirBuilder, File, FileTimes},
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{
            ffi::OsStrExt,
            fs::{DirBuilderExt, MetadataExt},
        },
    },
    path::{Path, PathBuf},
};

use cubelet_sandbox_core::{
    Context, Error, ErrorKind, Result,
    adapter::{Disk, DiskReading, DiskUsage},
};
use rustix::{
    fs::{CWD, ioctl_ficlone},
    mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags},
};

pub use self::checks::checks;
use self::{loop_device::LoopDevice, superblock::Superblock};

/// The size of the smallest disk.
pub const MIN_BYTES: u64 = 1 << 20;
/// The size of the smallest disk that has a journal.
pub const MIN_JOURNALLED_BYTES: u64 = 8 << 20;
const FILE: &str = "ext4";
const DEVICE: &str = "device";
const MOUNT: &str = "mount";

/// A mounted disk. Dropping it may wait for its unflushed writes.
#[derive(Debug)]
pub struct LoopDisk {
    dir: PathBuf,
    top: OwnedFd,
    file: File,
    /// The file in `/sys` that says how many blocks no writer may take.
    reserve: PathBuf,
    blocks: u64,
    block_bytes: u64,
}

impl LoopDisk {
    /// Whether `dir` holds a disk.
    pub fn exists(dir: &Path) -> bool {
        dir.join(FILE).exists()
    }

    /// The size that the disk in `dir` was made with.
    pub fn size_of(dir: &Path) -> Option<u64> {
        Some(dir.join(FILE).metadata().ok()?.len())
    }

    /// The space that the backing file of the disk in `dir` takes. The disk need not be mounted.
    pub fn allocated_bytes(dir: &Path) -> Option<u64> {
        Some(dir.join(FILE).metadata().ok()?.blocks() * 512)
    }

    /// Makes an empty disk in `dir`, in place of whatever is there. [`sync_dirs`] makes its name
    /// durable.
    pub fn create(dir: &Path, bytes: u64) -> Result<Self> {
        let create = || -> Result<Self> {
            cubelet_tree::remove(dir)?;
            DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
            format::write(&dir.join(FILE), bytes)?;
            let disk = Self::open(dir)?;
            // e2fsck makes it again when it needs it.
            fs::remove_dir(disk.local_path().join("lost+found"))?;
            Ok(disk)
        };
        create()
            .context(|| format!("cannot make a disk of {bytes} bytes"))
            .inspect_err(|_| drop(cubelet_tree::remove(dir)))
    }

    /// Mounts the disk in `dir`. If containers have it mounted, that is the same filesystem.
    pub fn open(dir: &Path) -> Result<Self> {
        Self::open_with(dir, MountAttrFlags::MOUNT_ATTR_RELATIME, |_| Ok(()))
    }

    /// Like [`Self::open`], for a [duplicate](Self::duplicate). Its UUID becomes the first 16 bytes of
    /// the name of `dir`, since overlayfs breaks hard links if two lower layers have the same UUID.
    pub fn open_duplicate(dir: &Path) -> Result<Self> {
        let name = dir.file_name().unwrap_or_default().as_bytes();
        let uuid = std::array::from_fn(|byte| name.get(byte).copied().unwrap_or(0));
        // At each mount, since a replay of the journal can bring the old UUID back.
        let set_uuid = |file: &File| Superblock::read(file)?.write_uuid(file, uuid);
        Self::open_with(dir, MountAttrFlags::MOUNT_ATTR_NOATIME, set_uuid)
    }

    fn open_with(
        dir: &Path,
        access_times: MountAttrFlags,
        prepare: impl Fn(&File) -> io::Result<()>,
    ) -> Result<Self> {
        let open = || -> Result<Self> {
            fs::create_dir_all(dir.join(MOUNT))?;
            let device = LoopDevice::of(&dir.join(FILE), &dir.join(DEVICE), prepare)?;
            let top = mount_device(&device, access_times)?;
            let size = rustix::fs::fstatvfs(&top).map_err(io::Error::from)?;
            Ok(Self {
                dir: dir.to_owned(),
                top,
                file: File::open(dir.join(FILE))?,
                reserve: Path::new("/sys/fs/ext4").join(device.name()).join("reserved_clusters"),
                blocks: size.f_blocks,
                block_bytes: size.f_frsize,
            })
        };
        open().context(|| format!("cannot mount the disk {}", dir.display()))
    }

    /// Moves the disk's directory. The disk stays mounted.
    pub fn rename(&mut self, dir: PathBuf) -> Result<()> {
        fs::rename(&self.dir, &dir)
            .context(|| format!("cannot move a disk to {}", dir.display()))?;
        self.dir = dir;
        Ok(())
    }

    /// Makes a disk in the empty directory `dir` that shares this one's blocks, in a time that does
    /// not grow with its flushed files. Nothing may write meanwhile. See [`can_share_blocks`].
    pub fn duplicate(&self, dir: &Path) -> Result<()> {
        self.flush()?;
        let share = || -> io::Result<()> {
            // This also refuses a disk that has no journal, and so no state that is always whole.
            ioctl::checkpoint(&cubelet_tree::open(&self.local_path())?)?;
            let copy =
                File::options().read(true).write(true).create_new(true).open(dir.join(FILE))?;
            ioctl_ficlone(&copy, &self.file)?;
            Superblock::read(&copy).map(drop)
        };
        share().context(|| format!("cannot duplicate the disk {}", self.dir.display()))
    }

    /// Flushes the disk, and frees every block of its backing file that holds nothing.
    pub fn shrink(&self) -> Result<()> {
        self.flush()?;
        (cubelet_tree::open(&self.local_path()).and_then(|top| ioctl::discard_unused(&top)))
            .context(|| format!("cannot shrink the disk {}", self.dir.display()))
    }

    /// Flushes all writes to the disk.
    pub fn flush(&self) -> Result<()> {
        (cubelet_tree::open(&self.local_path()).and_then(|top| Ok(rustix::fs::syncfs(top)?)))
            .context(|| format!("cannot flush the disk {}", self.dir.display()))
    }

    /// The blocks that ext4 reserves by default for its delayed allocations.
    fn own_reserve(&self) -> u64 {
        (self.blocks / 50).min(4096)
    }
}

impl Disk for LoopDisk {
    fn dir(&self) -> &Path {
        &self.dir
    }

    fn mount_point(&self) -> PathBuf {
        mount_point(&self.dir)
    }

    fn local_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.top.as_raw_fd()).into()
    }

    fn measure(&self) -> Result<DiskReading> {
        let measure = || -> io::Result<DiskReading> {
            let (inner, mut reading) = (rustix::fs::fstatvfs(&self.top)?, DiskReading::default());
            reading.capacity_bytes = (self.blocks - self.own_reserve()) * self.block_bytes;
            reading.used = DiskUsage {
                bytes: inner.f_blocks.saturating_sub(inner.f_bfree) * self.block_bytes,
                inodes: inner.f_files.saturating_sub(inner.f_ffree),
            };
            reading.allocated_bytes = self.file.metadata()?.blocks() * 512;
            Ok(reading)
        };
        measure().context(|| format!("cannot measure the disk {}", self.dir.display()))
    }

    /// A limit above the capacity gives writers up to half of ext4's own reserve.
    fn set_limit(&self, bytes: u64) -> Result<()> {
        let withheld = self.blocks.saturating_sub(bytes / self.block_bytes);
        fs::write(&self.reserve, withheld.max(self.own_reserve() / 2).to_string())
            .context(|| format!("cannot write {}", self.reserve.display()))
    }
}

/// Whether ext4 has made a disk read-only after an error, as when the host's filesystem is full.
/// The disk is writable again once all users have closed it and it is mounted anew.
pub fn has_failed(disk: &dyn Disk) -> bool {
    let touched = File::open(disk.local_path()).and_then(|top| {
        let accessed = top.metadata()?.accessed()?;
        top.set_times(FileTimes::new().set_accessed(accessed))
    });
    touched.is_err()
}

/// Whether files in `dir` can share blocks, as on XFS and Btrfs.
pub fn can_share_blocks(dir: &Path) -> bool {
    let [from, to] = [(); 2].map(|()| tempfile::tempfile_in(dir));
    from.and_then(|from| Ok(ioctl_ficlone(to?, from)?)).is_ok()
}

/// Where containers mount the disk in `dir`.
pub fn mount_point(dir: &Path) -> PathBuf {
    dir.join(MOUNT)
}

/// Mounts the disk in `dir`, which a [`LoopDisk`] has open, at `point` in the caller's namespace.
pub fn mount_at(dir: &Path, point: &Path) -> Result<()> {
    let mount = || -> Result<()> {
        let top = mount_device(&attached(dir)?, MountAttrFlags::MOUNT_ATTR_RELATIME)?;
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
        Ok(mount::move_mount(top, "", CWD, point, flags).map_err(io::Error::from)?)
    };
    mount().context(|| format!("cannot mount the disk {}", dir.display()))
}

/// The number of the block device of the disk in `dir`, which a [`LoopDisk`] has open.
pub fn device_number(dir: &Path) -> Result<u64> {
    Ok(attached(dir)?.path().metadata()?.rdev())
}

/// Makes the [duplicate](LoopDisk::duplicate) in `dir` durable, without a flush of other files.
pub fn sync_duplicate(dir: &Path) -> Result<()> {
    sync_dirs([&*dir.join(FILE)].into_iter().chain(dir.ancestors().take(2)))
}

/// Makes the entries of these directories durable.
pub fn sync_dirs<'a>(dirs: impl IntoIterator<Item = &'a Path>) -> Result<()> {
    dirs.into_iter().try_for_each(|dir| {
        let synced = File::open(dir).and_then(|dir| dir.sync_all());
        synced.context(|| format!("cannot flush {}", dir.display()))
    })
}

fn attached(dir: &Path) -> Result<LoopDevice> {
    LoopDevice::backed_by(&dir.join(DEVICE), &dir.join(FILE).metadata()?)
        .ok_or_else(|| Error::new(ErrorKind::Unavailable, "it has no loop device: try again"))
}

fn mount_device(device: &LoopDevice, access_times: MountAttrFlags) -> io::Result<OwnedFd> {
    let context = mount::fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_set_string(&context, "source", device.path())?;
    mount::fsconfig_set_string(&context, "errors", "remount-ro")?;
    // The file is sparse: freed blocks become holes again, and holes need no zeroing. Reading the
    // bitmaps ahead would take megabytes of memory for each disk.
    for flag in ["discard", "noinit_itable", "no_prefetch_block_bitmaps"] {
        mount::fsconfig_set_flag(&context, flag)?;
    }
    mount::fsconfig_create(&context)?;
    let flags = MountAttrFlags::MOUNT_ATTR_NODEV | access_times;
    Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?)
}
