//! File system helpers: removing, measuring and reading directory trees whose content is hostile,
//! atomic writes, locks, and finding programs.
//!
//! No walk follows a symlink or crosses a mount point. However deep a tree is, a walk needs three
//! descriptors, no recursion, no long path and no space on the disk.
//!
//! This crate is plumbing between Cubelet's own crates. Any release may change it.

#[cfg(feature = "compression")]
pub mod compression;
mod cursor;
mod dir;
mod file;
mod lock;
mod mounts;
pub mod overlay;
mod program;
mod sparse;
mod text;
mod walk;

use std::{
    collections::{HashMap, HashSet},
    ffi::OsStr,
    io,
    os::fd::OwnedFd,
    path::Path,
};

use cubelet_sandbox_core::{Context, Error, ErrorKind, Result, adapter::DiskUsage};
use rustix::{
    fs::{self, AtFlags, FileType},
    io::Errno,
};

use self::walk::walk;
pub use self::{
    cursor::Cursor,
    dir::{list_dir, names, open, open_below, open_no_symlinks},
    file::{Durability, if_exists, read_or_create, write_atomic},
    lock::try_lock,
    mounts::{mounts_in, unescape_mount_path},
    program::{SYSTEM_PATH, find_program},
    sparse::data_ranges,
    text::read_text,
};

fn split(path: &Path) -> io::Result<(&Path, &OsStr)> {
    path.parent().zip(path.file_name()).ok_or_else(|| io::ErrorKind::InvalidInput.into())
}

/// Removes whatever is at `path`, if anything.
pub fn remove(path: &Path) -> Result<()> {
    remove_from(path, open)
}

/// Like [`remove`], for a path whose parents are not trusted: none of them may be a symlink.
pub fn remove_no_symlinks(path: &Path) -> Result<()> {
    remove_from(path, open_no_symlinks)
}

/// Like [`remove`], but first unmounts all mounts at or below `path`. Their content stays.
pub fn remove_with_mounts(path: &Path) -> Result<()> {
    match remove(path) {
        Err(error) if error.kind() == ErrorKind::FailedPrecondition => {
            split(path)
                .and_then(|(parent, name)| mounts::detach_all(&parent.canonicalize()?.join(name)))
                .context(|| format!("cannot unmount what is in {}", path.display()))?;
            remove(path)
        }
        outcome => outcome,
    }
}

fn remove_from(path: &Path, open: fn(&Path) -> io::Result<OwnedFd>) -> Result<()> {
    match split(path).and_then(|(parent, name)| remove_at(&open(parent)?, name)) {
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

/// Removes `name` in `parent`.
pub fn remove_at(parent: &OwnedFd, name: &OsStr) -> io::Result<()> {
    let unlink = |dir: &OwnedFd, name: &OsStr| match fs::unlinkat(dir, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => Ok(true),
        unlinked => unlinked.map(|()| false),
    };
    walk(parent, name, unlink, |dir, name| fs::unlinkat(dir, name, AtFlags::REMOVEDIR))
}

/// Whether the tree at `path` takes more than `bytes` of the disk. Files that vanish or move during
/// the walk are not counted.
pub fn exceeds(path: &Path, bytes: u64) -> bool {
    let (mut used, mut linked) = (0, HashSet::new());
    let count = |dir: &OwnedFd, name: &OsStr| {
        let stat = fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let is_directory = FileType::from_raw_mode(stat.st_mode) == FileType::Directory;
        if is_directory || stat.st_nlink == 1 || linked.insert(stat.st_ino) {
            used += stat.st_blocks.unsigned_abs() * 512;
        }
        if used > bytes { Err(Errno::DQUOT) } else { Ok(is_directory) }
    };
    let _ = split(path).and_then(|(parent, name)| walk(&open(parent)?, name, count, |_, _| Ok(())));
    used > bytes
}

/// The space that removing the tree at `path` would free. Files with a hard link elsewhere are not
/// counted, nor are those that vanish or move during the walk.
pub fn usage(path: &Path) -> DiskUsage {
    usage_up_to(path, u64::MAX).0
}

/// Like [`usage`], but stops after `most_names`. Also returns whether that was the whole tree.
pub fn usage_up_to(path: &Path, most_names: u64) -> (DiskUsage, bool) {
    let (mut usage, mut names_seen, mut names) = (DiskUsage::default(), HashMap::new(), 0);
    let count = |dir: &OwnedFd, name: &OsStr| {
        names += 1;
        if names > most_names {
            return Err(Errno::DQUOT);
        }
        let stat = fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let is_directory = FileType::from_raw_mode(stat.st_mode) == FileType::Directory;
        if is_directory && open_below(dir, name).is_err_and(|error| error == Errno::XDEV) {
            return Ok(false);
        }
        let is_last_name = is_directory || stat.st_nlink == 1 || {
            let seen = names_seen.entry(stat.st_ino).or_insert(0);
            *seen += 1;
            *seen == stat.st_nlink
        };
        if is_last_name {
            usage = usage + DiskUsage { bytes: stat.st_blocks.unsigned_abs() * 512, inodes: 1 };
        }
        Ok(is_directory)
    };
    let _ = split(path).and_then(|(parent, name)| walk(&open(parent)?, name, count, |_, _| Ok(())));
    (usage, names <= most_names)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_tree_deeper_than_any_path_goes_and_what_it_links_to_stays() {
        let scratch = tempfile::tempdir().unwrap();
        let (tree, kept) = (scratch.path().join("tree"), scratch.path().join("kept"));
        std::fs::create_dir_all(kept.join("inner")).unwrap();
        std::fs::create_dir(&tree).unwrap();
        symlink(&kept, tree.join("link")).unwrap();
        let mut level = open(&tree).unwrap();
        for _ in 0..3000 {
            fs::mkdirat(&level, "deeper", fs::Mode::RWXU).unwrap();
            level = open_below(&level, "deeper").unwrap();
        }
        assert!(remove_no_symlinks(&tree.join("link/inner")).is_err());
        remove(&tree).unwrap();
        remove(&tree).unwrap();
        assert!(!tree.exists() && kept.join("inner").exists());
    }

    #[test]
    fn a_file_counts_once_and_a_link_to_one_not_at_all() {
        let scratch = tempfile::tempdir().unwrap();
        let tree = scratch.path().join("tree");
        std::fs::create_dir_all(tree.join("below")).unwrap();
        let noise: Vec<u8> =
            (0..1_u32 << 18).flat_map(|n| n.wrapping_mul(2_654_435_761).to_le_bytes()).collect();
        for file in [tree.join("below/file"), scratch.path().join("outside")] {
            std::fs::write(file, &noise).unwrap();
        }
        std::fs::hard_link(tree.join("below/file"), tree.join("twin")).unwrap();
        symlink("../outside", tree.join("link")).unwrap();
        assert!(exceeds(&tree, 1 << 19));
        assert!(!exceeds(&tree, 3 << 19));
        let alone = usage(&tree);
        assert!(alone.inodes == 4 && (1 << 20..3 << 19).contains(&alone.bytes), "{alone:?}");
        std::fs::hard_link(scratch.path().join("outside"), tree.join("shared")).unwrap();
        assert_eq!(usage(&tree).inodes, 4);
        assert_eq!(usage(&tree.join("absent")), DiskUsage::default());
    }
}
