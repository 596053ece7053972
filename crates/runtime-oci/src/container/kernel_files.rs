//! `/proc`, `/sys` and `/dev`.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use cubelet_sandbox_core::{Error, Result};
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags};

use super::Sandbox;
use super::mounts::{
    DATA_ONLY, Detached, NO_PROGRAMS, NO_SET_ID, READ_ONLY, Root, make_dir, open_dir,
};
use crate::{cgroup::Cgroup, step::Step, sys};

pub(crate) const MASKED_IN_PROC: &[&str] = &[
    "acpi",
    "asound",
    "interrupts",
    "kcore",
    "keys",
    "latency_stats",
    "sched_debug",
    "scsi",
    "timer_list",
    "timer_stats",
];
pub(crate) const READ_ONLY_IN_PROC: &[&str] = &["bus", "fs", "irq", "sys", "sysrq-trigger"];
pub(crate) const MASKED_IN_SYS: &[&str] = &["firmware", "devices/virtual/powercap", "fs/selinux"];

const DEVICES: &[(&str, u32, u32)] = &[
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
];
const DEVICE_LINKS: &[(&str, &str)] = &[
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];
pub(crate) const TTY_GROUP: u32 = 5;
/// Below `/proc`. Programs take a new value to mean that every process has ended.
pub(super) const BOOT_ID: &str = "sys/kernel/random/boot_id";

/// Mounts `/proc`, `/sys` and `/dev`. The caller is in the container's namespaces, but for the user namespace.
/// A container that is not restored has no `boot_id` yet.
pub(super) fn mount(
    root: &Root,
    shm: Detached,
    (cgroup, sandbox): (&Cgroup, &Sandbox),
    boot_id: Option<&str>,
) -> Result<()> {
    let (dev, boot_id) =
        mount_dev(root, shm, sandbox, boot_id).step(|| "cannot mount /dev in the container")?;
    let mut masks = Masks { dev, empty: None };
    mount_proc(root, &mut masks, boot_id).step(|| "cannot mount /proc in the container")?;
    mount_sys(root, &mut masks, cgroup).step(|| "cannot mount /sys in the container")
}

/// Mounts placeholders for `/proc` and `/sys`, and a `/dev` with no devices, for an OCI runtime.
pub(super) fn mount_placeholders(root: &Root, shm: Detached) -> Result<()> {
    // Read-only, so that a volume there is refused, and not hidden.
    for name in ["proc", "sys"] {
        (Detached::new("tmpfs", &[], DATA_ONLY | READ_ONLY))
            .and_then(|cover| cover.attach(root.make_real_dir(name)?, ""))
            .step(|| format!("cannot mount /{name} in the container"))?;
    }
    let mount = || {
        let dev = Detached::new("tmpfs", &[("mode", "755"), ("size", "64m")], DATA_ONLY)?
            .attach(root.make_real_dir("dev")?, "")?;
        make_dir(&dev, "shm")?;
        shm.attach(&dev, "shm").map(drop)
    };
    mount().step(|| "cannot mount /dev in the container")
}

/// Also returns a file with the boot ID, which lies hidden below `/dev/shm`.
fn mount_dev(
    root: &Root,
    shm: Detached,
    sandbox: &Sandbox,
    boot_id: Option<&str>,
) -> io::Result<(OwnedFd, Detached)> {
    let dev = Detached::new("tmpfs", &[("mode", "755"), ("size", "64m")], NO_SET_ID)?
        .attach(root.make_real_dir("dev")?, "")?;
    for (name, major, minor) in DEVICES {
        let (mode, number) = (Mode::from_raw_mode(0o666), fs::makedev(*major, *minor));
        fs::mknodat(&dev, *name, FileType::CharacterDevice, mode, number)?;
    }
    for (name, target) in DEVICE_LINKS {
        fs::symlinkat(*target, &dev, *name)?;
    }
    let (group, max) =
        ((sandbox.users.first_id + TTY_GROUP).to_string(), sandbox.terminals.to_string());
    let options = [("ptmxmode", "0666"), ("mode", "0620"), ("gid", &group), ("max", &max)];
    let terminals = Detached::new("devpts", &options, NO_PROGRAMS)?;
    let queues = Detached::new("mqueue", &[], DATA_ONLY)?;
    ["pts", "mqueue", "shm"].iter().try_for_each(|name| make_dir(&dev, name))?;
    let new_id = || std::fs::read_to_string("/proc/sys/kernel/random/uuid");
    let boot_id = boot_id.map_or_else(new_id, |kept| Ok(kept.to_owned()))?;
    let flags = OFlags::CREATE | OFlags::WRONLY | OFlags::CLOEXEC;
    File::from(fs::openat(&dev, "shm/boot_id", flags, Mode::from_raw_mode(0o444))?)
        .write_all(boot_id.as_bytes())?;
    let boot_id = Detached::bind(&dev, "shm/boot_id")?;
    for (name, mount) in [("pts", terminals), ("mqueue", queues), ("shm", shm)] {
        mount.attach(&dev, name)?;
    }
    Ok((dev, boot_id))
}

/// Fails if the container with this root has files in `/dev` that a new one would lack.
pub(super) fn require_unchanged(root: &Path) -> Result<()> {
    let devices = DEVICES.iter().map(|(name, ..)| *name);
    let ours = devices.chain(DEVICE_LINKS.iter().map(|(name, _)| *name));
    let ours = Vec::from_iter(ours.chain(["pts", "mqueue", "shm"]));
    for (dir, ours) in [("dev", &ours[..]), ("dev/mqueue", &[])] {
        let top = open_dir(CWD, root.join(dir)).step(|| "cannot read /dev")?;
        for entry in std::fs::read_dir(root.join(dir)).step(|| "cannot read /dev")?.flatten() {
            let name = entry.file_name();
            let is_volume = || {
                let mount_of =
                    |name| fs::statx(&top, name, AtFlags::SYMLINK_NOFOLLOW, fs::StatxFlags::MNT_ID);
                mount_of(&*name).ok().map(|it| it.stx_mnt_id)
                    != mount_of(".".as_ref()).ok().map(|it| it.stx_mnt_id)
            };
            if !ours.iter().any(|known| name == *known) && !is_volume() {
                let path = Path::new("/").join(dir).join(&name);
                return Err(Error::precondition(format_args!(
                    "{path:?} cannot be saved: remove it"
                )));
            }
        }
    }
    Ok(())
}

fn mount_proc(root: &Root, masks: &mut Masks, boot_id: Detached) -> io::Result<()> {
    let proc = Detached::new("proc", &[], DATA_ONLY)?.attach(root.make_real_dir("proc")?, "")?;
    for name in READ_ONLY_IN_PROC {
        match Detached::bind(&proc, name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            other => drop(other?.restricted(READ_ONLY)?.attach(&proc, name)?),
        }
    }
    boot_id.restricted(DATA_ONLY | READ_ONLY)?.attach(&proc, BOOT_ID)?;
    masks.mask(&proc, MASKED_IN_PROC)
}

fn mount_sys(root: &Root, masks: &mut Masks, cgroup: &Cgroup) -> io::Result<()> {
    let sys = Detached::new("sysfs", &[], DATA_ONLY | READ_ONLY)?
        .attach(root.make_real_dir("sys")?, "")?;
    masks.mask(&sys, MASKED_IN_SYS)?;
    mount_cgroups(&sys, Path::new("fs/cgroup"), cgroup)
}

/// Language runtimes size their heaps and thread pools by the limits that they read here.
pub(super) fn mount_cgroups(parent: &OwnedFd, place: &Path, cgroup: &Cgroup) -> io::Result<()> {
    if let Cgroup::V1 { .. } = cgroup {
        Detached::new("tmpfs", &[("mode", "755")], DATA_ONLY)?.attach(parent, place)?;
    }
    for (name, dir) in cgroup.dirs() {
        let point = place.join(name);
        make_dir(parent, &point)?;
        Detached::bind(CWD, dir)?.attach(parent, point)?;
    }
    let view = open_dir(parent, place)?;
    sys::restrict_mount(view.as_fd(), DATA_ONLY | READ_ONLY, None, true)
}

/// The mounts that mask files and directories. Each filesystem costs time and kernel memory, so a
/// container has one for all directories.
struct Masks {
    dev: OwnedFd,
    empty: Option<OwnedFd>,
}

impl Masks {
    /// Hides each of `names` that exists behind `/dev/null` or an empty directory.
    fn mask(&mut self, dir: &OwnedFd, names: &[&str]) -> io::Result<()> {
        for name in names {
            let is_dir = match fs::statat(dir, *name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(rustix::io::Errno::NOENT) => continue,
                stat => FileType::from_raw_mode(stat?.st_mode) == FileType::Directory,
            };
            let cover = match &self.empty {
                _ if !is_dir => Detached::bind(&self.dev, "null"),
                Some(empty) => Detached::bind(empty, "."),
                None => Detached::new("tmpfs", &[("mode", "555")], DATA_ONLY | READ_ONLY),
            };
            let attached = cover?.attach(dir, name)?;
            if is_dir {
                self.empty = Some(attached);
            }
        }
        Ok(())
    }
}
