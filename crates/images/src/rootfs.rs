//! The writable directories of containers: `SANDBOX/CONTAINER.ATTEMPT/{upper,work,image}`.
//!
//! `image` and, for a clone, `snapshot` are symlinks whose targets name the base. They make holds
//! survive a restart. If the sandbox has a disk, everything except the links is on that disk.

use std::{
    collections::BTreeSet,
    fs, io,
    os::unix::fs::{MetadataExt, chown, symlink},
    path::{Path, PathBuf},
    sync::Arc,
};

use cubelet_disk::LoopDisk;
use cubelet_sandbox_core::{
    Context, Error, Result, SandboxId,
    adapter::{Attempt, Disk, DiskUsage, Overlay, RootFs},
};
use cubelet_tree::list_dir;
use rustix::fs::{CWD, FileType, Mode, mknodat};

use crate::{
    disk::{ROOTFS, SandboxDisks},
    excerpt,
    layers::LayerStack,
};

const BASE_LINK: &str = "image";
const SNAPSHOT_LINK: &str = "snapshot";
const UPPER: &str = "upper";

/// The read-only side of one overlay.
pub(crate) struct Lower {
    pub(crate) target: String,
    /// The layers of a snapshot, topmost first.
    pub(crate) changes: LayerStack,
    /// The layers of the image below those.
    pub(crate) dirs: Vec<PathBuf>,
    pub(crate) may_be_unmapped: bool,
    /// Paths in the last of `dirs` that start out deleted.
    pub(crate) hidden: Vec<&'static Path>,
}

impl Lower {
    /// The layers of an image, at `/`.
    pub(crate) fn root(dirs: Vec<PathBuf>) -> Self {
        let (changes, hidden) = Default::default();
        Self { target: "/".to_owned(), changes, dirs, may_be_unmapped: false, hidden }
    }

    /// Puts a whiteout for each hidden path into a layer.
    pub(crate) fn hide_in(&self, layer: &Path) -> io::Result<()> {
        let Some(base) = self.dirs.last() else { return Ok(()) };
        self.hidden.iter().try_for_each(|path| hide(path, base, layer))
    }
}

/// The image and snapshot below a root filesystem.
pub(crate) struct Base {
    /// An image's ID, or the name of a skeleton of `host`.
    pub(crate) image: String,
    /// The image ID of a snapshot's container, which lies on top of that.
    pub(crate) snapshot: Option<String>,
}

/// A root filesystem that was found on disk.
pub(crate) struct Existing {
    pub(crate) sandbox: SandboxId,
    pub(crate) name: String,
    pub(crate) base: Base,
}

/// The directory that holds a root filesystem's files.
pub(crate) struct Writable {
    /// On a disk, the path is valid only while this value lives.
    path: PathBuf,
    disk: Option<Arc<LoopDisk>>,
}

impl Writable {
    /// The writable directory of each overlay, by its target.
    pub(crate) fn uppers(&self) -> Result<Vec<(String, PathBuf)>> {
        let by_target = |(name, path): (String, PathBuf)| {
            Some((format!("/{}", name.strip_prefix(UPPER)?.trim_start_matches('-')), path))
        };
        Ok(list_dir(&self.path)?.into_iter().filter_map(by_target).collect())
    }

    pub(crate) fn disk(&self) -> Option<&LoopDisk> {
        self.disk.as_deref()
    }

    /// Like [`populate`], but returns the paths under which a runtime mounts the disks.
    fn populate(&self, lowers: Vec<Lower>) -> io::Result<RootFs> {
        if self.disk.is_some() {
            fs::create_dir_all(&self.path)?;
        }
        let mut rootfs = populate(&self.path, &lowers)?;
        let of_layers = || lowers.iter().flat_map(|lower| lower.changes.disks());
        for disk in self.disk.iter().chain(of_layers()) {
            let (local, mounted) = (disk.local_path(), disk.mount_point());
            for Overlay { lower, upper, work, .. } in &mut rootfs.overlays {
                for path in lower.iter_mut().chain([upper, work]) {
                    if let Ok(on_disk) = path.strip_prefix(&local) {
                        *path = mounted.join(on_disk);
                    }
                }
            }
        }
        rootfs.disks.extend(BTreeSet::from_iter(of_layers().map(|disk| disk.dir().to_owned())));
        Ok(rootfs)
    }
}

/// The work directory of the overlay that has this upper directory.
pub(crate) fn work_dir(upper: &Path) -> PathBuf {
    let name = upper.file_name().unwrap_or_default().to_string_lossy();
    upper.with_file_name(name.replacen(UPPER, "work", 1))
}

pub(crate) struct RootFsDirs {
    pub(crate) dir: PathBuf,
    pub(crate) disks: SandboxDisks,
}

/// The name of a container's directory within its sandbox's.
pub(crate) fn name(attempt: &Attempt) -> Result<String> {
    let Attempt { container, number, .. } = attempt;
    let is_label = (1..=63).contains(&container.len())
        && container.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    if !is_label {
        return Err(Error::invalid(format_args!(
            "{} is not a container's name: use up to 63 letters, digits and dashes",
            excerpt(container)
        )));
    }
    Ok(format!("{container}.{number}"))
}

impl RootFsDirs {
    fn sandbox_dir(&self, sandbox: SandboxId) -> PathBuf {
        self.dir.join(sandbox.to_string())
    }

    /// The root filesystems that still hold their base.
    pub(crate) fn list_unreleased(&self) -> Result<Vec<Existing>> {
        let mut found = Vec::new();
        for (sandbox, dir) in list_dir(&self.dir)? {
            let Ok(sandbox) = sandbox.parse() else { continue };
            for (name, dir) in list_dir(&dir)? {
                found.extend(base_of(&dir)?.map(|base| Existing { sandbox, name, base }));
            }
        }
        Ok(found)
    }

    fn writable_dir(&self, sandbox: SandboxId, name: &str) -> Result<Writable> {
        let disk = self.disks.open(sandbox, None)?;
        let on_disk = disk.as_ref().map(|disk| disk.local_path().join(ROOTFS));
        Ok(Writable { path: on_disk.unwrap_or_else(|| self.sandbox_dir(sandbox)).join(name), disk })
    }

    pub(crate) fn create(
        &self,
        sandbox: SandboxId,
        name: &str,
        base: &Base,
        lowers: Vec<Lower>,
    ) -> Result<RootFs> {
        let dir = self.sandbox_dir(sandbox).join(name);
        let making = || format!("cannot make the root filesystem {}", dir.display());
        let writable = self.writable_dir(sandbox, name)?;
        match fs::create_dir(self.sandbox_dir(sandbox)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                self.remove(sandbox, name)?
            }
            made => made.context(making)?,
        }
        let made = link(&dir, base).and_then(|()| writable.populate(lowers));
        made.context(making).inspect_err(|_| {
            // The caller's undo tries again, and reports.
            let _ = self.remove(sandbox, name);
        })
    }

    pub(crate) fn base(&self, sandbox: SandboxId, name: &str) -> Result<Option<Base>> {
        base_of(&self.sandbox_dir(sandbox).join(name))
    }

    /// Keeps the files of an existing root filesystem. Its base can change only to a newer skeleton
    /// of `host`.
    pub(crate) fn reopen(
        &self,
        sandbox: SandboxId,
        name: &str,
        base: &Base,
        lowers: Vec<Lower>,
    ) -> Result<RootFs> {
        let (dir, writable) =
            (self.sandbox_dir(sandbox).join(name), self.writable_dir(sandbox, name)?);
        let link = dir.join(BASE_LINK).with_extension("new");
        cubelet_tree::remove(&link)?;
        let reopen = || {
            symlink(&base.image, &link)?;
            fs::rename(&link, dir.join(BASE_LINK))?;
            writable.populate(lowers)
        };
        reopen().context(|| format!("cannot reopen the root filesystem {}", dir.display()))
    }

    /// Makes the links of a root filesystem, and the name of its disk, survive a power cut.
    pub(crate) fn sync(&self, sandbox: SandboxId, name: &str) -> Result<()> {
        let dir = self.sandbox_dir(sandbox).join(name);
        let disk = self.disks.mounted(sandbox);
        let of_disk = disk.iter().flat_map(|disk| disk.dir().ancestors().take(2));
        cubelet_disk::sync_dirs(dir.ancestors().take(3).chain(of_disk))
    }

    /// A root filesystem's base and files.
    pub(crate) fn open(&self, sandbox: SandboxId, name: &str) -> Result<(Base, Writable)> {
        let base = self.base(sandbox, name)?.ok_or_else(|| {
            let why = "it has no root filesystem: it has not started, or it has ended for good";
            Error::precondition(why)
        })?;
        Ok((base, self.writable_dir(sandbox, name)?))
    }

    pub(crate) fn usage(&self, sandbox: SandboxId) -> Result<DiskUsage> {
        let of_disk = self.disks.usage(sandbox)?;
        Ok(of_disk.unwrap_or_else(|| cubelet_tree::usage(&self.sandbox_dir(sandbox))))
    }

    pub(crate) fn remove(&self, sandbox: SandboxId, name: &str) -> Result<()> {
        let writable = self.writable_dir(sandbox, name)?;
        let is_on_disk = writable.disk.is_some() && writable.path.exists();
        cubelet_tree::remove(&writable.path)?;
        // A rollback reuses the name, and a power cut must not bring the old files back under it.
        cubelet_disk::sync_dirs(writable.path.parent().filter(|_| is_on_disk))?;
        cubelet_tree::remove(&self.sandbox_dir(sandbox).join(name))
    }

    /// Removes a sandbox's `image` links, so that the next start restores no hold.
    pub(crate) fn release(&self, sandbox: SandboxId) -> Result<()> {
        list_dir(&self.sandbox_dir(sandbox))?
            .iter()
            .try_for_each(|(_, dir)| cubelet_tree::remove(&dir.join(BASE_LINK)))
    }

    pub(crate) fn remove_all(&self, sandbox: SandboxId) -> Result<()> {
        self.disks.remove(sandbox).and(cubelet_tree::remove(&self.sandbox_dir(sandbox)))
    }
}

fn base_of(dir: &Path) -> Result<Option<Base>> {
    let text = |name| match fs::read_link(dir.join(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        text => (text.map(|text| Some(text.display().to_string())))
            .context(|| format!("cannot read {}", dir.join(name).display())),
    };
    let Some(image) = text(BASE_LINK)? else { return Ok(None) };
    Ok(Some(Base { image, snapshot: text(SNAPSHOT_LINK)? }))
}

fn link(dir: &Path, base: &Base) -> io::Result<()> {
    fs::create_dir(dir)?;
    base.snapshot.iter().try_for_each(|snapshot| symlink(snapshot, dir.join(SNAPSHOT_LINK)))?;
    symlink(&base.image, dir.join(BASE_LINK))
}

/// Makes the directories of each overlay. Those that are there stay as they are.
fn populate(dir: &Path, lowers: &[Lower]) -> io::Result<RootFs> {
    let mut rootfs = RootFs::default();
    for lower in lowers {
        let suffix = lower.target.trim_end_matches('/').replace('/', "-");
        let make = |name| {
            let path = dir.join(format!("{name}{suffix}"));
            match fs::create_dir(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok((path, false)),
                made => made.map(|()| (path, true)),
            }
        };
        let (mut overlay, (upper, is_new)) = (Overlay::default(), make(UPPER)?);
        overlay.upper = upper;
        overlay.work = make("work")?.0;
        overlay.lower = lower.changes.dirs().to_vec();
        if !lower.hidden.is_empty() {
            // A snapshot's files at a hidden path are the sandbox's own, and stay visible.
            let mut whiteout_layer = (overlay.upper.clone(), is_new);
            if !overlay.lower.is_empty() {
                whiteout_layer = make("hidden")?;
                overlay.lower.push(whiteout_layer.0.clone());
            }
            if let (whiteout_layer, true) = whiteout_layer {
                lower.hide_in(&whiteout_layer)?;
            }
        }
        overlay.lower.extend_from_slice(&lower.dirs);
        if let Some(top) = overlay.lower.first().filter(|_| is_new) {
            copy_owner_and_mode(top, &overlay.upper)?;
        }
        overlay.target.clone_from(&lower.target);
        overlay.may_be_unmapped = lower.may_be_unmapped;
        rootfs.overlays.push(overlay);
    }
    Ok(rootfs)
}

/// An overlay shows the owner and mode of the upper one of two directories.
fn copy_owner_and_mode(lower: &Path, upper: &Path) -> io::Result<()> {
    let lower = fs::metadata(lower)?;
    chown(upper, Some(lower.uid()), Some(lower.gid()))?;
    fs::set_permissions(upper, lower.permissions())
}

fn hide(path: &Path, lower: &Path, upper: &Path) -> io::Result<()> {
    for parent in path.ancestors().skip(1) {
        fs::create_dir_all(upper.join(parent))?;
        copy_owner_and_mode(&lower.join(parent), &upper.join(parent))?;
    }
    Ok(mknodat(CWD, upper.join(path), FileType::CharacterDevice, Mode::empty(), 0)?)
}
