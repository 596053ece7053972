//! The directory that holds all of one engine's state.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use cubelet_sandbox_core::{Context, Error, ErrorKind, InstanceId, Result};
use cubelet_tree::{Durability, write_atomic};

use crate::{
    ids::random_bits,
    layout::{FILES, make_private_dir},
};

/// An engine's directory, locked against every other engine.
#[derive(Debug)]
pub struct Root {
    path: PathBuf,
    instance: InstanceId,
    lock: File,
}

impl Root {
    /// Opens the directory, and makes it if it is missing. Fails with
    /// [`ErrorKind::AlreadyExists`] while another engine has it open, and with
    /// [`ErrorKind::FailedPrecondition`] if a later version has given it another format.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let doing = || format!("cannot open the root directory {}", path.display());
        make_private_dir(path).context(doing)?;
        let path = path.canonicalize().context(doing)?;
        let Some(lock) = cubelet_tree::try_lock(&path.join("lock")).context(doing)? else {
            let message = "another Cubelet is using it; stop that one, or choose another root";
            return Err(Error::new(ErrorKind::AlreadyExists, message)).context(doing);
        };
        // This is checked before any adapter can mistake a later version's files for orphans.
        crate::store::check_format(&path.join("store")).context(doing)?;
        let file = path.join("instance");
        let instance =
            read_or_make_instance(&file).context(|| format!("cannot load {}", file.display()))?;
        Ok(Self { path, instance, lock })
    }

    /// The directory's absolute path. The engine uses the names `lock`, `instance`, `store`,
    /// `sandboxes`, `checkpoints`, `volumes`, `logs`, `audit`, `spool`, `signing-key` and `drained` in
    /// it, and leaves others to adapters.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The ID that marks links, firewall rules and cgroups as this root's.
    pub fn instance(&self) -> InstanceId {
        self.instance
    }

    /// A second handle on the lock. Until it is dropped, the directory stays locked even after its
    /// engine has shut down, which covers the time that the adapters take to close.
    pub fn keep_locked(&self) -> Result<File> {
        self.lock.try_clone().context(|| format!("cannot keep {} locked", self.path.display()))
    }
}

fn lost_instance() -> Error {
    let message = "it is missing or damaged; write into it the six hex digits of this root's \
                   cgroup cubelet-XXXXXX or, if no sandbox runs, any six";
    Error::precondition(message)
}

fn read_or_make_instance(file: &Path) -> Result<InstanceId> {
    let has_sandboxes =
        || fs::read_dir(file.with_file_name(FILES)).is_ok_and(|mut all| all.next().is_some());
    match fs::read_to_string(file) {
        Ok(text) => text.trim().parse().map_err(|_| lost_instance()),
        // Under a new ID, the cgroups, links and rules of those sandboxes would be lost.
        Err(error) if error.kind() == io::ErrorKind::NotFound && has_sandboxes() => {
            Err(lost_instance())
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let instance = InstanceId::from_bits(random_bits());
            write_atomic(file, format!("{instance}\n").as_bytes(), 0o600, Durability::PowerCut)?;
            Ok(instance)
        }
        Err(error) => Err(error.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_root_admits_one_engine_and_keeps_its_instance() {
        let directory = tempfile::tempdir().unwrap();
        let first = Root::open(directory.path()).unwrap();
        assert_eq!(Root::open(directory.path()).unwrap_err().kind(), ErrorKind::AlreadyExists);
        let instance = first.instance();
        drop(first);
        assert_eq!(Root::open(directory.path()).unwrap().instance(), instance);
    }
}
