//! A filesystem of a sandbox's own, which is its hard limit: `SANDBOX/{ext4,mount}`.

mod loop_device;

use std::{
    collections::HashSet,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{Condvar, Mutex, PoisonError},
};

use cubelet_sandbox_core::{Context, Error, ErrorKind, Result, SandboxId, adapter::DiskUsage};
use nix::{
    errno::Errno,
    mount::{MntFlags, MsFlags, mount, umount2},
};

use self::loop_device::LoopDevice;
use crate::{excerpt, lock, records};

const MIN_BYTES: u64 = 1 << 20;
const FILE: &str = "ext4";
const MOUNT: &str = "mount";
const ROOTFS: &str = "rootfs";
const VOLUMES: &str = "volumes";

pub(crate) struct Disks {
    dir: PathBuf,
    /// The disks that are being worked on.
    busy: Mutex<HashSet<SandboxId>>,
    freed: Condvar,
}

/// The right to work on one disk.
struct Turn<'a>(&'a Disks, SandboxId);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        lock(&self.0.busy).remove(&self.1);
        self.0.freed.notify_all();
    }
}

impl Disks {
    pub(crate) fn new(dir: PathBuf) -> Self {
        Self { dir, busy: Mutex::default(), freed: Condvar::new() }
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    fn dir_of(&self, sandbox: SandboxId) -> PathBuf {
        self.dir.join(sandbox.to_string())
    }

    fn turn(&self, sandbox: SandboxId) -> Turn<'_> {
        let mut busy = lock(&self.busy);
        while !busy.insert(sandbox) {
            busy = self.freed.wait(busy).unwrap_or_else(PoisonError::into_inner);
        }
        Turn(self, sandbox)
    }

    pub(crate) fn is_mounted(&self, sandbox: SandboxId) -> bool {
        is_mounted(&self.dir_of(sandbox))
    }

    /// Makes a disk unless there is one, and mounts it. Answers with its directory for volumes.
    pub(crate) fn create(&self, sandbox: SandboxId, bytes: u64) -> Result<PathBuf> {
        if bytes < MIN_BYTES {
            return Err(Error::invalid(format_args!(
                "an ephemeral-storage limit of {bytes} bytes is too small: give 1Mi or more"
            )));
        }
        let (_turn, dir) = (self.turn(sandbox), self.dir_of(sandbox));
        if !dir.join(FILE).exists() {
            format(&dir, bytes)
                .context(|| format!("cannot make a disk of {bytes} bytes for ephemeral-storage"))
                .inspect_err(|_| drop(cubelet_tree::remove(&dir)))?;
        }
        Ok(ensure_mounted(&dir)?.join(VOLUMES))
    }

    /// Where a sandbox's root filesystems go if it has a disk, which is mounted if need be.
    pub(crate) fn rootfs_dir(&self, sandbox: SandboxId) -> Result<Option<PathBuf>> {
        let (_turn, dir) = (self.turn(sandbox), self.dir_of(sandbox));
        dir.join(FILE).exists().then(|| Ok(ensure_mounted(&dir)?.join(ROOTFS))).transpose()
    }

    pub(crate) fn usage(&self, sandbox: SandboxId) -> Result<Option<DiskUsage>> {
        let (_turn, dir) = (self.turn(sandbox), self.dir_of(sandbox));
        if !is_mounted(&dir) {
            return Ok(dir.join(FILE).exists().then(|| cubelet_tree::usage(&dir)));
        }
        let disk = rustix::fs::statvfs(dir.join(MOUNT)).map_err(io::Error::from);
        let disk = disk.context(|| format!("cannot measure {}", dir.display()))?;
        Ok(Some(DiskUsage {
            bytes: disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
            inodes: disk.f_files.saturating_sub(disk.f_ffree),
        }))
    }

    /// Removing the mount point also ends the copies of the mount in other namespaces. The loop
    /// device goes with the last of them.
    pub(crate) fn remove(&self, sandbox: SandboxId) -> Result<()> {
        let (_turn, dir) = (self.turn(sandbox), self.dir_of(sandbox));
        if dir.symlink_metadata().is_ok_and(|dir| dir.is_dir()) {
            let point = dir.join(MOUNT);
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

fn is_mounted(dir: &Path) -> bool {
    let device = |path: &Path| path.symlink_metadata().map(|it| it.dev());
    matches!((device(dir), device(&dir.join(MOUNT))), (Ok(outer), Ok(inner)) if outer != inner)
}

fn ensure_mounted(dir: &Path) -> Result<PathBuf> {
    let point = dir.join(MOUNT);
    let attach = || -> Result<()> {
        if !is_mounted(dir) {
            fs::create_dir_all(&point)?;
            let device = LoopDevice::of(&dir.join(FILE))?;
            // The file is sparse: its holes need no zeroing, and freed blocks become holes again.
            let options = Some("discard,noinit_itable,errors=remount-ro");
            let flags = MsFlags::MS_NODEV | MsFlags::MS_NOATIME;
            mount(Some(&device.path), &point, Some("ext4"), flags, options)
                .map_err(io::Error::from)?;
        }
        Ok([ROOTFS, VOLUMES].iter().try_for_each(|name| fs::create_dir_all(point.join(name)))?)
    };
    attach().context(|| format!("cannot mount the disk {}", dir.display()))?;
    Ok(point)
}

/// The file gets its name only once it holds a whole filesystem.
fn format(dir: &Path, bytes: u64) -> Result<()> {
    // A formatter that outlived a crash may still write to an earlier file.
    cubelet_tree::remove(dir)?;
    fs::create_dir(dir)?;
    let unfinished = tempfile::NamedTempFile::new_in(dir)?;
    unfinished.as_file().set_len(bytes)?;

    let mut mke2fs = Command::new(formatter()?);
    mke2fs.args(["-q", "-F", "-t", "ext4", "-m", "0", "-I", "256", "-i", "8192"]);
    mke2fs.args(["-O", "^resize_inode", "-E", "nodiscard,lazy_itable_init,lazy_journal_init"]);
    // The smallest journal has 1,024 blocks, and it comes out of the limit.
    match bytes >> 20 {
        0..8 => mke2fs.args(["-b", "1024", "-O", "^has_journal"]),
        8..128 => mke2fs.args(["-b", "1024", "-J", "size=1"]),
        128..1024 => mke2fs.args(["-b", "4096", "-J", "size=4"]),
        _ => mke2fs.args(["-b", "4096"]),
    };
    let output = mke2fs.arg(unfinished.path()).env("LC_ALL", "C").stdin(Stdio::null()).output()?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        let is_full = said.contains("No space left");
        let kind = if is_full { ErrorKind::ResourceExhausted } else { ErrorKind::Internal };
        return Err(Error::new(kind, format_args!("mke2fs failed: {}", excerpt(said.trim()))));
    }
    unfinished.as_file().sync_all()?;
    unfinished.persist(dir.join(FILE)).map_err(io::Error::from)?;
    Ok(dir.ancestors().take(2).try_for_each(records::sync)?)
}

fn formatter() -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let dirs = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    let mut programs = dirs.filter(|dir| dir.is_absolute()).map(|dir| dir.join("mke2fs"));
    programs.find(|program| program.is_file()).ok_or_else(|| {
        Error::new(ErrorKind::FailedPrecondition, "there is no mke2fs: install e2fsprogs")
    })
}
