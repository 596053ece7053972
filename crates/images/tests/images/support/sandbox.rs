//! Mounted root filesystems, and snapshots of them.

use std::path::{Path, PathBuf};

use cubelet_images::ImageStore;
use cubelet_sandbox_core::{
    SandboxId,
    adapter::{Attempt, Disks, Image, Images, RootFilesystems, RootFs, Snapshots},
};
use cubelet_test_host::{require, sh};
use nix::mount::{MntFlags, umount2};

use super::{
    capture, container,
    image::{TestImage, tar},
    import, mount_rootfs,
};

/// Makes one of everything that a snapshot has to keep, on [`base_image`].
pub(crate) const CHANGES: &str = r#"
    rm gone; rm -r emptied replaced; mkdir emptied; echo new > emptied/new; echo file > replaced
    rm became-dir; mkdir became-dir; echo more >> kept/edited; chmod 775 .; chmod 751 kept
    echo 1 > first; mkdir -p a/b; ln first a/b/second; ln first third
    ln -s /etc/shadow absolute; ln -s ../../.. a/up; chown -h 7:8 absolute; mkfifo -m 640 pipe
    echo x > setid; chown 1000:1001 setid; chmod 6755 setid; echo x > capable; mkdir -m 1777 acl
    long=$(printf 'n%.0s' $(seq 200)); mkdir $long; ln -s $long/$long $long/$long
    touch "$(printf 'line\nbreak')" "$(printf 'not\377utf8')"
    truncate -s 8M sparse; echo middle >> sparse; truncate -s 16M sparse
    python3 -c '
import os, struct
os.setxattr("first", "user.note", b"two\nlines\0")
os.setxattr("a", "user.long", b"1" * 300)
os.setxattr("capable", "security.capability", struct.pack("<5I", 0x2000001, 1 << 10, 0, 0, 0))
open("acl/before", "w").close()
entries = [(1, 7, -1), (2, 5, 1234), (4, 5, -1), (16, 5, -1), (32, 0, -1)]
acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
os.setxattr("acl", "system.posix_acl_default", acl)
open("acl/after", "w").close()
'
    touch -d '2001-02-03 04:05:06.789' first a"#;

const DESCRIBE: &str = r#"
import hashlib, os, stat
paths = [b"."] + [os.path.join(top, name) for top, dirs, files in os.walk(b".") for name in dirs + files]
first = {}
for path in sorted(paths):
    it = os.lstat(path)
    line = [path, stat.filemode(it.st_mode), it.st_uid, it.st_gid, it.st_mtime_ns * (path != b".")]
    if stat.S_ISREG(it.st_mode):
        content = hashlib.sha1(open(path, "rb").read()).hexdigest()
        line += [content, it.st_nlink, first.setdefault((it.st_dev, it.st_ino), path)]
    if stat.S_ISLNK(it.st_mode):
        line.append(os.readlink(path))
    else:
        names = [name for name in os.listxattr(path) if not name.startswith("trusted.")]
        line += [(name, os.getxattr(path, name)) for name in sorted(names)]
    print(*line)
"#;

pub(crate) async fn base_image(store: &ImageStore) -> Image {
    let busybox = std::fs::read(require("busybox", "busybox-static")).unwrap();
    let lower = tar().file("busybox", busybox).file("gone", "hunter2").file("became-dir", "");
    let upper = (tar().file("emptied/old", "").file("replaced/old", ""))
        .file("kept/edited", "old")
        .file("kept/same", "old");
    import(store, &TestImage::new(&[lower, upper]), "base").await.unwrap()
}

/// All that can be seen of a tree, a line for each name.
pub(crate) fn describe(root: &Path) -> Vec<String> {
    let lines = sh(&format!("cd {}; python3 -c '{DESCRIBE}'", root.display()));
    lines.lines().map(str::to_owned).collect()
}

#[track_caller]
pub(crate) fn assert_same(seen: &[String], expected: &[String]) {
    seen.iter().zip(expected).for_each(|(seen, expected)| assert_eq!(seen, expected));
    assert_eq!(seen.len(), expected.len());
}

/// The first container of a new sandbox that has a disk.
pub(crate) async fn container_on_disk(store: &ImageStore) -> Attempt {
    let attempt = container();
    store.open_disk(attempt.sandbox, Some(256 << 20)).await.unwrap();
    attempt
}

pub(crate) struct Mounted {
    pub(crate) attempt: Attempt,
    pub(crate) rootfs: RootFs,
    pub(crate) root: PathBuf,
    disks: Vec<PathBuf>,
}

impl Mounted {
    pub(crate) async fn image(store: &ImageStore, image: &Image) -> Self {
        Self::new(store, container(), image).await
    }

    pub(crate) async fn clone_of(store: &ImageStore, snapshot: SandboxId) -> Self {
        let attempt = container();
        let image = store.acquire_snapshot(snapshot, "main", attempt.sandbox).await.unwrap();
        Self::new(store, attempt, &image).await
    }

    pub(crate) async fn new(store: &ImageStore, attempt: Attempt, image: &Image) -> Self {
        let rootfs = store.create_rootfs(&attempt, image).await.unwrap();
        let own = store.open_disk(attempt.sandbox, None).await.unwrap();
        let disks = rootfs.disks.iter().cloned().chain(own.map(|it| it.dir().to_owned())).collect();
        let mut mounted = Self { attempt, rootfs, root: PathBuf::new(), disks };
        mounted.root = mounted.with_disks(|| mount_rootfs(&mounted.rootfs));
        mounted
    }

    /// Has the disks in the mount table during `work`, as a runtime does until it enters the root.
    pub(crate) fn with_disks<T>(&self, work: impl FnOnce() -> T) -> T {
        for dir in &self.disks {
            cubelet_disk::mount_at(dir, &cubelet_disk::mount_point(dir)).unwrap();
        }
        let done = work();
        for dir in &self.disks {
            umount2(&cubelet_disk::mount_point(dir), MntFlags::MNT_DETACH).unwrap();
        }
        done
    }

    /// Like [`Self::clone_of`], for a sandbox that has a disk.
    pub(crate) async fn clone_on_disk(store: &ImageStore, snapshot: SandboxId) -> Self {
        let attempt = container_on_disk(store).await;
        let image = store.acquire_snapshot(snapshot, "main", attempt.sandbox).await.unwrap();
        Self::new(store, attempt, &image).await
    }

    pub(crate) fn sh(&self, script: &str) -> String {
        sh(&format!("cd {}\n{script}", self.root.display())).trim().to_owned()
    }

    pub(crate) async fn snapshot(&self, store: &ImageStore) -> SandboxId {
        let snapshot = container().sandbox;
        capture(store, &self.attempt, snapshot).await.unwrap();
        store.commit_snapshot(snapshot).await.unwrap();
        snapshot
    }

    pub(crate) async fn remove(self, store: &ImageStore) {
        umount2(&self.root, MntFlags::MNT_DETACH).unwrap();
        store.release_images(self.attempt.sandbox).await.unwrap();
        store.remove_sandbox_files(self.attempt.sandbox).await.unwrap();
    }
}
