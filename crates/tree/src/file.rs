//! Atomic replacement of a file.

use std::{
    fs::{File, Permissions},
    io::{self, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::Path,
};

use cubelet_sandbox_core::{Context, Result};
use tempfile::{NamedTempFile, TempPath};

/// What a write has to survive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// The death of this process. Nothing is flushed.
    Crash,
    /// A power cut. The file and its directory are flushed.
    PowerCut,
}

/// Replaces the file at `path`, so that a reader finds the old content or the new.
///
/// The temporary file is `PATH.new`, so crashes leave at most one. Two writers of one path must
/// take turns.
pub fn write_atomic(path: &Path, content: &[u8], mode: u32, durability: Durability) -> Result<()> {
    let write = || -> io::Result<()> {
        let temporary = TempPath::try_from_path(path.with_added_extension("new"))?;
        let file =
            File::options().write(true).create(true).truncate(true).mode(mode).open(&temporary)?;
        // The umask, or a file left by a crash, may have given another mode.
        file.set_permissions(Permissions::from_mode(mode))?;
        let mut file = NamedTempFile::from_parts(file, temporary);
        file.as_file_mut().write_all(content)?;
        if durability == Durability::PowerCut {
            file.as_file().sync_all()?;
        }
        file.persist(path)?;
        match (durability, std::path::absolute(path)?.parent()) {
            (Durability::PowerCut, Some(directory)) => File::open(directory)?.sync_all(),
            _ => Ok(()),
        }
    };
    write().context(|| format!("cannot write {}", path.display()))
}

/// Reads a file. If there is none, first writes the result of `content` to it, durably and for
/// this user alone. Two callers with one path must take turns.
pub fn read_or_create(path: &Path, content: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let read = if_exists(std::fs::read(path));
    if let Some(found) = read.context(|| format!("cannot read {}", path.display()))? {
        return Ok(found);
    }
    let content = content()?;
    write_atomic(path, &content, 0o600, Durability::PowerCut).map(|()| content)
}

/// Turns "no such file or directory" into `None`.
pub fn if_exists<T>(result: Result<T, impl Into<io::Error>>) -> io::Result<Option<T>> {
    match result.map_err(Into::into) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_write_replaces_the_file_and_what_a_crash_left() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("keys.json");
        fs::write(&path, "old").unwrap();
        fs::write(scratch.path().join("keys.json.new"), "left by a crash").unwrap();
        write_atomic(&path, b"new", 0o600, Durability::PowerCut).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "new");
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_failed_write_leaves_no_temporary_file() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("directory");
        fs::create_dir(&path).unwrap();
        let error = write_atomic(&path, b"new", 0o600, Durability::Crash).unwrap_err();
        assert!(error.to_string().contains("directory"), "{error}");
        assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 1);
    }
}
