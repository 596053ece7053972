//! Directory trees whose content is hostile.

use std::{
    ffi::{OsStr, OsString},
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use cubelet_sandbox_core::{Context, Error, ErrorKind, Result};
use rustix::{
    fs::{self, AtFlags, Dir, Mode, OFlags, ResolveFlags},
    io::Errno,
};

const DIRECTORY: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// Opens a directory of our own.
pub(crate) fn open(path: &Path) -> io::Result<OwnedFd> {
    Ok(fs::open(path, DIRECTORY, Mode::empty())?)
}

/// Opens a directory below `root`, through no symlink and no mount point.
pub(crate) fn open_below(root: impl AsFd, path: impl AsRef<Path>) -> Result<OwnedFd, Errno> {
    let path = Some(path.as_ref()).filter(|path| !path.as_os_str().is_empty());
    let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    fs::openat2(root, path.unwrap_or(Path::new(".")), DIRECTORY, Mode::empty(), confined)
}

/// The names in a directory.
pub(crate) fn names(dir: impl AsFd) -> io::Result<impl Iterator<Item = io::Result<OsString>>> {
    Ok(Dir::read_from(dir)?.filter_map(|entry| match entry {
        Ok(entry) => match entry.file_name().to_bytes() {
            b"." | b".." => None,
            name => Some(Ok(OsStr::from_bytes(name).to_owned())),
        },
        Err(error) => Some(Err(error.into())),
    }))
}

/// Removes whatever is at `path`, if anything.
pub(crate) fn remove(path: &Path) -> Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(Error::internal(format_args!("cannot remove {}", path.display())));
    };
    match open(parent).and_then(|parent| remove_at(&parent, name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::XDEV | Errno::BUSY)) => {
            Err(Error::new(
                ErrorKind::FailedPrecondition,
                format_args!(
                    "cannot remove {}: something is mounted in it; unmount that first",
                    path.display()
                ),
            ))
        }
        outcome => outcome.context(|| format!("cannot remove {}", path.display())),
    }
}

/// A directory on the way down, and its subdirectories that are still to be removed.
struct Level {
    identity: (u64, u64),
    pending: Vec<OsString>,
}

/// Removes `name` in `parent`. However deep the tree, this needs three descriptors, no recursion,
/// no long path and no space on the disk.
pub(crate) fn remove_at(parent: &OwnedFd, name: &OsStr) -> io::Result<()> {
    if !unlink_unless_directory(parent, name)? {
        return Ok(());
    }
    let mut current = parent.try_clone()?;
    let mut levels = vec![Level { identity: identity(parent)?, pending: vec![name.to_owned()] }];
    while let Some(level) = levels.last_mut() {
        if let Some(name) = level.pending.last() {
            match open_below(&current, name) {
                Ok(child) => {
                    levels.push(unlink_files(&child)?);
                    current = child;
                }
                Err(Errno::NOENT) => drop(level.pending.pop()),
                Err(error) => return Err(error.into()),
            }
            continue;
        }
        levels.pop();
        let Some(above) = levels.last_mut() else { break };
        current = fs::openat(&current, "..", DIRECTORY, Mode::empty())?;
        if identity(&current)? != above.identity {
            return Err(io::Error::other("a directory in it was moved meanwhile; try again"));
        }
        match above.pending.pop().map(|name| fs::unlinkat(&current, name, AtFlags::REMOVEDIR)) {
            None | Some(Ok(()) | Err(Errno::NOENT)) => {}
            Some(Err(error)) => return Err(error.into()),
        }
    }
    Ok(())
}

fn unlink_files(dir: &OwnedFd) -> io::Result<Level> {
    let mut pending = Vec::new();
    for name in names(dir)? {
        let name = name?;
        if unlink_unless_directory(dir, &name)? {
            pending.push(name);
        }
    }
    Ok(Level { identity: identity(dir)?, pending })
}

/// Answers whether it is a directory.
fn unlink_unless_directory(dir: &OwnedFd, name: &OsStr) -> io::Result<bool> {
    match fs::unlinkat(dir, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(false),
        Err(Errno::ISDIR) => Ok(true),
        Err(error) => Err(error.into()),
    }
}

fn identity(dir: &OwnedFd) -> io::Result<(u64, u64)> {
    let stat = fs::fstat(dir)?;
    Ok((stat.st_dev, stat.st_ino))
}
