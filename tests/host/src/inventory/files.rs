//! Files, and cgroups, which look like them.

use std::fs;
use std::path::{Path, PathBuf};

pub(super) fn cgroups() -> Vec<String> {
    let entries = walk(Path::new("/sys/fs/cgroup"), &|_| true).into_iter();
    entries.filter(|it| it.is_dir).map(|it| format!("cgroup: {}", it.path.display())).collect()
}

pub(super) fn in_run() -> Vec<String> {
    files(Path::new("/run")).filter(|entry| !entry.may_stay()).map(Entry::describe).collect()
}

pub(super) fn below(dir: &Path) -> Vec<String> {
    files(dir).map(Entry::describe).collect()
}

struct Entry {
    path: PathBuf,
    is_dir: bool,
}

impl Entry {
    /// A directory in `/run/cubelet` that is not empty shows through what it holds.
    fn may_stay(&self) -> bool {
        let path = &self.path;
        let is_lock = path.ends_with("lock") || path.extension().is_some_and(|it| it == "lock");
        (path.starts_with("/run/cubelet") && (self.is_dir || is_lock))
            || path.starts_with("/run/mount")
            || path == Path::new("/run/xtables.lock")
    }

    fn describe(self) -> String {
        format!("{}: {}", if self.is_dir { "directory" } else { "file" }, self.path.display())
    }
}

/// Skips what containers mount: a whole root filesystem would bury the leak, which is the mount.
fn files(dir: &Path) -> impl Iterator<Item = Entry> {
    use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, PROC_SUPER_MAGIC, SYSFS_MAGIC, statfs};
    let kind = |dir: &Path| statfs(dir).ok().map(|it| it.filesystem_type());
    let own = kind(dir);
    let foreign = [OVERLAYFS_SUPER_MAGIC, PROC_SUPER_MAGIC, SYSFS_MAGIC].map(Some);
    walk(dir, &|dir| kind(dir) == own || !foreign.contains(&kind(dir))).into_iter()
}

/// Follows no symlink. Entries may vanish meanwhile.
fn walk(dir: &Path, enters: &dyn Fn(&Path) -> bool) -> Vec<Entry> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let (path, is_dir) = (entry.path(), entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let below = if is_dir && enters(&path) { walk(&path, enters) } else { Vec::new() };
        found.push(Entry { path, is_dir });
        found.extend(below);
    }
    found
}
