//! The child of the monitor that saves a frozen container.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::unix::{
        fs::{DirBuilderExt, PermissionsExt, chown},
        net::UnixStream,
    },
    path::Path,
};

use cubelet_sandbox_core::{Context, Error, Result};
use cubelet_tree::Durability;
use nix::{
    sched::{CloneFlags, unshare},
    sys::signal::Signal,
};
use rustix::process::{Pid, getpid};

use super::{
    FORMAT, IMAGES, MANIFEST, Manifest, checksums::Checksums, criu::Scratch, images, machine_files,
    mapped_files, memory_volumes, own_addresses, processes_inside, rpc::Dump, size_limit,
};
use crate::{
    container::{
        Sandbox, SavedContainer, filesystem::mount_disk, kernel_files, progress::announce_ready,
    },
    procfs,
    step::Step,
    sys,
};

/// The seccomp filters that every process of a container has.
const OWN_FILTERS: u32 = 2;
/// The most entries of a container's root that are searched for watched files.
const MAX_TOPS: usize = 256;

pub(in crate::container) fn save(
    sandbox: &Sandbox,
    saved: &SavedContainer<'_>,
    monitor: &UnixStream,
) -> Result<i32> {
    sys::ignore_signal(Signal::SIGXFSZ).step(|| "cannot ignore a signal")?;
    let written = write_checkpoint(sandbox, saved);
    size_limit::check(saved.dirs).and(written)?;
    announce_ready(monitor, Vec::new()).map(|()| 0)
}

fn write_checkpoint(sandbox: &Sandbox, saved: &SavedContainer<'_>) -> Result<()> {
    let SavedContainer { criu, dirs, filesystem, .. } = *saved;
    let dir = &dirs.state;
    filesystem.disks.iter().try_for_each(|disk| mount_disk(disk))?;
    let processes = processes_inside(saved.cgroup);
    let first = *processes.get(&1).ok_or_else(|| Error::precondition("the container has ended"))?;
    require_only_own_filters(&processes)?;
    kernel_files::require_unchanged(&procfs::path(first, "root"))?;
    let pipes = find_pipes(&processes);
    let boot_id = fs::read_to_string(procfs::path(first, "root/proc").join(kernel_files::BOOT_ID));
    let boot_id = Some(boot_id.step(|| "cannot read the container's boot ID")?);
    let (images, addresses) = (dir.join(IMAGES), own_addresses()?);
    for own in [dir, &dirs.links] {
        cubelet_tree::remove(own)?;
        DirBuilder::new()
            .mode(0o700)
            .create(own)
            .step(|| format!("cannot make {}", own.display()))?;
    }
    fs::create_dir(&images).step(|| format!("cannot make {}", images.display()))?;

    let mounts = fs::read(procfs::path(first, "mountinfo"));
    let mounts = procfs::parse_mounts(&mounts.step(|| "cannot list the container's mounts")?);
    let mapped = mapped_files::find(first, processes.values().copied(), &mounts);
    let mapped = mapped.step(|| "cannot list the files in the container's memory")?;
    let others = mounts.iter().filter(|mount| mount.point.parent().is_some());
    let others = others.map(|mount| format!("mnt[{}]:{}", mount.point.display(), mount.id));
    let dump = Dump {
        first,
        frozen: saved.frozen.freezer_dir(),
        external: others.chain(mapped.keys().cloned()).collect(),
        watched: places_to_search(first, &processes),
    };
    // CRIU saves the IPC objects only of a namespace other than its own.
    unshare(CloneFlags::CLONE_NEWIPC).step(|| "cannot make an IPC namespace")?;
    let dumped = Scratch::new(sandbox, criu)?.dump(sandbox, criu, dirs, dump);
    dumped.context(|| "cannot save the processes")?;

    images::adapt(&images, &addresses, &mapped, &sandbox.filter.allow_list_bytes())
        .step(|| "cannot edit CRIU's images")?;
    memory_volumes::save(sandbox, &filesystem.mounts, dirs)?;
    let machine_files =
        machine_files::keep(&filesystem.rootfs, processes.into_values(), &mapped, dirs);
    let machine_files =
        machine_files.step(|| "cannot keep the machine's files that the processes use")?;
    let files = seal(dir).step(|| "cannot write the checkpoint")?;
    let mut durability = Durability::Crash;
    if !dirs.unflushed {
        // The files must not be older than the memory after a power cut.
        let upper = filesystem.rootfs.overlays.first().map(|overlay| overlay.upper.clone());
        let disks = filesystem.disks.iter().map(|disk| cubelet_disk::mount_point(disk));
        for top in disks.chain(upper).chain([dir.clone()]) {
            let flushed = File::open(top).and_then(|top| Ok(rustix::fs::syncfs(top)?));
            flushed.step(|| "cannot flush the container's files and the checkpoint")?;
        }
        cubelet_disk::sync_dirs([&*dirs.links])?;
        durability = Durability::PowerCut;
    }
    let state = saved.state.clone();
    let manifest = Manifest {
        format: FORMAT,
        monitor: state,
        pipes,
        addresses,
        boot_id,
        machine_files,
        files,
    };
    let manifest = serde_json::to_vec(&manifest).map_err(Error::internal)?;
    cubelet_tree::write_atomic(&dir.join(MANIFEST), &manifest, 0o600, durability)
}

/// A restore runs under a process's filter, and a stricter one would stop it.
fn require_only_own_filters(processes: &BTreeMap<u32, Pid>) -> Result<()> {
    let count = |status: &Path| procfs::last_number(status, "Seccomp_filters").ok().flatten();
    let expected = count(&procfs::path(getpid(), "status")).unwrap_or(0) + OWN_FILTERS;
    for (inner, pid) in processes {
        let mut threads = fs::read_dir(procfs::path(*pid, "task")).into_iter().flatten().flatten();
        if threads.any(|thread| count(&thread.path().join("status")) > Some(expected)) {
            let why =
                format!("process {inner} has a seccomp filter of its own, and cannot be saved");
            return Err(Error::precondition(why));
        }
    }
    Ok(())
}

fn find_pipes(processes: &BTreeMap<u32, Pid>) -> BTreeMap<u64, (u32, u32)> {
    let mut pipes = BTreeMap::new();
    for (inner, pid) in processes {
        let open = fs::read_dir(procfs::path(*pid, "fd")).into_iter().flatten().flatten();
        pipes.extend(open.filter_map(|fd| {
            let target = fs::read_link(fd.path()).ok()?;
            let inode = target.to_str()?.strip_prefix("pipe:[")?.strip_suffix(']')?;
            Some((inode.parse::<u64>().ok()?, (*inner, fd.file_name().to_str()?.parse().ok()?)))
        }));
    }
    pipes
}

/// An overlay does not tell the path of a file that is watched, so CRIU searches for its inode: first
/// where the processes work, and last among the programs.
fn places_to_search(first: Pid, processes: &BTreeMap<u32, Pid>) -> Vec<String> {
    let tops = fs::read_dir(procfs::path(first, "root")).into_iter().flatten().flatten();
    let mut tops = Vec::from_iter(tops.map(|entry| Path::new("/").join(entry.file_name())));
    tops.sort_by_key(|top| top.ends_with("usr"));
    let working =
        processes.values().filter_map(|pid| fs::read_link(procfs::path(*pid, "cwd")).ok());
    let places = BTreeSet::from_iter(working).into_iter().chain(tops.into_iter().take(MAX_TOPS));
    let is_kernels = |place: &Path| ["/proc", "/sys"].iter().any(|it| place.starts_with(it));
    let places = places.filter(|place| place.parent().is_some() && !is_kernels(place));
    places.filter_map(|place| place.into_os_string().into_string().ok()).collect()
}

/// Sets the files' modes, and returns their checksums. A restore reads CRIU's as another sandbox's
/// root, so only the directory above keeps others out.
fn seal(dir: &Path) -> io::Result<Checksums> {
    let mut names = Vec::new();
    fs::set_permissions(dir.join(IMAGES), Permissions::from_mode(0o755))?;
    for below in [IMAGES, ""] {
        for entry in fs::read_dir(dir.join(below))? {
            let name = Path::new(below).join(entry?.file_name());
            let path = dir.join(&name);
            if below == IMAGES {
                chown(&path, Some(0), Some(0))?;
                fs::set_permissions(&path, Permissions::from_mode(0o644))?;
            }
            if path.metadata()?.is_file() {
                // The disk works while the sums are computed.
                sys::start_writeback(&File::open(path)?)?;
                names.push(name);
            }
        }
    }
    Checksums::of(dir, names)
}
