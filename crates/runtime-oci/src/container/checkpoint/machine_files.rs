//! Keeps the machine's own files that saved processes use, so that an upgrade of its packages does not
//! strand them.
//!
//! A package manager replaces a file by a rename, so a hard link keeps the old one at no cost. If the
//! machine's file has changed by the time of a restore, the processes get a deleted copy of the old
//! one, as they would have had if they had run through the upgrade.

use std::{
    collections::BTreeMap,
    fs::{self, File, FileTimes},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use cubelet_sandbox_core::{
    Error, Result,
    adapter::{CheckpointDirs, RootFs},
};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::{
    mapped_files::{MappedFile, Version},
    size_limit,
};
use crate::{procfs, step::Step};

#[derive(Serialize, Deserialize)]
pub(super) struct MachineFile {
    /// The path in the container.
    path: PathBuf,
    version: Version,
}

/// A file that the machine no longer has.
pub(super) struct Replaced {
    pub(super) path: PathBuf,
    /// Where the container has the old version until its processes go on.
    pub(super) stand_in: PathBuf,
    old: File,
}

/// The path on the machine that shows at `path` in a container, unless the container covers it.
fn on_machine(rootfs: &RootFs, path: &Path) -> Option<PathBuf> {
    let mut overlays = rootfs.overlays.iter().filter(|overlay| overlay.may_be_unmapped);
    overlays.find_map(|it| Some(it.lower.last()?.join(path.strip_prefix(&it.target).ok()?)))
}

/// `None` for a file that not every user may read. A container could else put a look-alike at its
/// path, and be given the real one after an upgrade.
fn version_on_machine(rootfs: &RootFs, path: &Path) -> Option<Version> {
    let source = on_machine(rootfs, path)?;
    let is_open =
        |dir: &Path| dir.symlink_metadata().is_ok_and(|it| it.is_dir() && it.mode() & 0o001 != 0);
    // The last two ancestors in the container are its root and the overlay's top.
    let depth = path.ancestors().count().saturating_sub(3);
    let found =
        source.symlink_metadata().ok().filter(|it| it.is_file() && it.mode() & 0o004 != 0)?;
    source.ancestors().skip(1).take(depth).all(is_open).then(|| Version::of(&found))
}

/// A link to the file with that index, and the copy that is made where no link can be.
fn places(dirs: &CheckpointDirs, index: usize) -> [PathBuf; 2] {
    [&dirs.links, &dirs.state].map(|dir| dir.join(format!("file-{index}")))
}

pub(super) fn keep(
    rootfs: &RootFs,
    processes: impl Iterator<Item = Pid>,
    mapped: &BTreeMap<String, MappedFile>,
    dirs: &CheckpointDirs,
) -> io::Result<Vec<MachineFile>> {
    let mut used = BTreeMap::from_iter(mapped.values().map(|it| (it.path.clone(), it.version)));
    for pid in processes {
        let listed = ["fd", "map_files"].map(|name| fs::read_dir(procfs::path(pid, name)));
        let links = listed.into_iter().flatten().flatten().flatten().map(|entry| entry.path());
        used.extend(links.chain([procfs::path(pid, "exe")]).filter_map(|link| {
            let path = fs::read_link(&link).ok().filter(|it| on_machine(rootfs, it).is_some())?;
            Some((path, Version::of(&link.metadata().ok()?)))
        }));
    }
    used.retain(|path, version| version_on_machine(rootfs, path) == Some(*version));
    let mut left = size_limit::left(dirs);
    for (index, source) in used.keys().filter_map(|path| on_machine(rootfs, path)).enumerate() {
        let [link, copy] = places(dirs, index);
        if fs::hard_link(&source, link).is_err() {
            left = left.checked_sub(source.metadata()?.len()).ok_or(io::ErrorKind::StorageFull)?;
            fs::copy(&source, &copy)?;
            File::open(copy)?
                .set_times(FileTimes::new().set_modified(source.metadata()?.modified()?))?;
        }
    }
    Ok(used.into_iter().map(|(path, version)| MachineFile { path, version }).collect())
}

pub(super) fn replaced(
    files: &[MachineFile],
    rootfs: &RootFs,
    dirs: &CheckpointDirs,
) -> Result<Vec<Replaced>> {
    let has_changed =
        |file: &MachineFile| version_on_machine(rootfs, &file.path) != Some(file.version);
    let open = |(index, file): (usize, &MachineFile)| {
        let is_it = |old: &File| old.metadata().is_ok_and(|it| Version::of(&it) == file.version);
        let old = places(dirs, index).into_iter().flat_map(File::open).find(is_it);
        let lost = || {
            let path = &file.path;
            Error::precondition(format_args!(
                "the machine's {path:?}, which a process uses, was overwritten"
            ))
        };
        let stand_in = format!("/.replaced-{index}").into();
        Ok(Replaced { path: file.path.clone(), stand_in, old: old.ok_or_else(lost)? })
    };
    files.iter().enumerate().filter(|(_, file)| has_changed(file)).map(open).collect()
}

impl Replaced {
    /// The caller is the container's root.
    pub(super) fn put_back(&self) -> Result<()> {
        let copy = || {
            io::copy(&mut &self.old, &mut File::create(&self.stand_in)?).and_then(|_| {
                fs::set_permissions(&self.stand_in, self.old.metadata()?.permissions())
            })
        };
        copy().user_step(|| format!("cannot give the processes the old version of {:?}", self.path))
    }
}
