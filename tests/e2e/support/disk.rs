//! Filesystems that can really fill up.

use std::path::Path;

use super::{Node, on_host, require, sh};

/// Mounts a new ext4 filesystem of 8,000 inodes, which is kept in a sparse file.
fn mount_disk(file: &Path, at: &Path, size: &str) {
    require("mkfs.ext4", "e2fsprogs");
    let (file, at) = (file.display(), at.display());
    sh(&format!(
        "truncate -s {size} {file} && mkfs.ext4 -q -m 0 -b 4096 -N 8000 -J size=16 {file} &&
         mkdir -p {at} && mount -o loop {file} {at}"
    ));
}

/// Runs a test whose root is a filesystem of about 200 MiB and 8,000 inodes.
pub(crate) fn on_small_disk(test: impl FnOnce(&mut Node)) {
    on_disk("root", "216M", test);
}

/// Runs a test with a filesystem of its own at this path.
pub(crate) fn on_disk(path: &str, size: &str, test: impl FnOnce(&mut Node)) {
    on_host(|node| {
        mount_disk(&node.scratch.join("disk"), &node.scratch.join(path), size);
        node.accept_host_as_it_is();
        test(node);
    });
}
