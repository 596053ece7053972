//! The writable directories of containers: `SANDBOX/CONTAINER.ATTEMPT/{upper,work,image}`.
//!
//! `image` is a symlink whose text says what the directory rests on. It is how holds survive a
//! restart.

use std::{
    fs, io,
    os::unix::fs::{MetadataExt, chown, symlink},
    path::{Path, PathBuf},
};

use cubelet_sandbox_core::{
    Context, Error, Result, SandboxId,
    adapter::{Attempt, Overlay, RootFs},
};
use rustix::fs::{CWD, FileType, Mode, mknodat};

use crate::excerpt;

const BASE_LINK: &str = "image";

/// The read-only side of one overlay.
pub(crate) struct Lower {
    pub(crate) target: String,
    /// Topmost first.
    pub(crate) dirs: Vec<PathBuf>,
    pub(crate) may_be_unmapped: bool,
    /// Paths in the top directory that start out deleted.
    pub(crate) hidden: Vec<&'static Path>,
}

impl Lower {
    /// Our own layers, at `/`.
    pub(crate) fn root(dirs: Vec<PathBuf>) -> Self {
        Self { target: "/".to_owned(), dirs, may_be_unmapped: false, hidden: Vec::new() }
    }
}

/// A root filesystem that was found on disk.
pub(crate) struct Existing {
    pub(crate) sandbox: SandboxId,
    pub(crate) name: String,
    pub(crate) base: String,
}

pub(crate) struct RootFilesystems {
    pub(crate) dir: PathBuf,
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

impl RootFilesystems {
    fn sandbox_dir(&self, sandbox: SandboxId) -> PathBuf {
        self.dir.join(sandbox.to_string())
    }

    /// Those that still hold what they rest on.
    pub(crate) fn holding(&self) -> Result<Vec<Existing>> {
        let mut found = Vec::new();
        for (sandbox, dir) in children(&self.dir)? {
            let Ok(sandbox) = sandbox.parse() else { continue };
            for (name, dir) in children(&dir)? {
                let link = dir.join(BASE_LINK);
                match fs::read_link(&link) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    base => {
                        let base = base.context(|| format!("cannot read {}", link.display()))?;
                        found.push(Existing { sandbox, name, base: base.display().to_string() });
                    }
                }
            }
        }
        Ok(found)
    }

    pub(crate) fn create(
        &self,
        sandbox: SandboxId,
        name: &str,
        base: &str,
        lowers: Vec<Lower>,
    ) -> Result<RootFs> {
        let dir = self.sandbox_dir(sandbox).join(name);
        let making = || format!("cannot make the root filesystem {}", dir.display());
        match fs::create_dir(self.sandbox_dir(sandbox)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                cubelet_tree::remove(&dir)?
            }
            made => made.context(making)?,
        }
        populate(&dir, base, lowers).context(making).inspect_err(|_| {
            // The caller's undo tries again, and reports.
            let _ = cubelet_tree::remove(&dir);
        })
    }

    pub(crate) fn remove(&self, sandbox: SandboxId, name: &str) -> Result<()> {
        cubelet_tree::remove(&self.sandbox_dir(sandbox).join(name))
    }

    /// Makes a sandbox's directories hold nothing at the next start.
    pub(crate) fn release(&self, sandbox: SandboxId) -> Result<()> {
        children(&self.sandbox_dir(sandbox))?
            .iter()
            .try_for_each(|(_, dir)| cubelet_tree::remove(&dir.join(BASE_LINK)))
    }

    pub(crate) fn purge(&self, sandbox: SandboxId) -> Result<()> {
        cubelet_tree::remove(&self.sandbox_dir(sandbox))
    }
}

fn populate(dir: &Path, base: &str, lowers: Vec<Lower>) -> io::Result<RootFs> {
    fs::create_dir(dir)?;
    symlink(base, dir.join(BASE_LINK))?;
    let mut rootfs = RootFs::default();
    for lower in lowers {
        let suffix = lower.target.trim_end_matches('/').replace('/', "-");
        let mut overlay = Overlay::default();
        overlay.upper = dir.join(format!("upper{suffix}"));
        overlay.work = dir.join(format!("work{suffix}"));
        fs::create_dir(&overlay.upper)?;
        fs::create_dir(&overlay.work)?;
        if let Some(top) = lower.dirs.first() {
            copy_owner_and_mode(top, &overlay.upper)?;
            lower.hidden.iter().try_for_each(|path| hide(path, top, &overlay.upper))?;
        }
        overlay.target = lower.target;
        overlay.lower = lower.dirs;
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

/// The names and paths in one of our directories. One that is missing is empty.
pub(crate) fn children(dir: &Path) -> Result<Vec<(String, PathBuf)>> {
    let named = |entry: fs::DirEntry| (entry.file_name().display().to_string(), entry.path());
    match fs::read_dir(dir).and_then(|entries| entries.map(|entry| entry.map(named)).collect()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        listed => listed.context(|| format!("cannot list {}", dir.display())),
    }
}
