//! Filesystems that can really fill up.

use std::path::Path;

use super::{require, sh};

/// Mounts a new ext4 filesystem of 8,000 inodes, which is kept in a sparse file.
pub(crate) fn mount_disk(file: &Path, at: &Path, size: &str) {
    require("mkfs.ext4", "e2fsprogs");
    let (file, at) = (file.display(), at.display());
    sh(&format!(
        "truncate -s {size} {file} && mkfs.ext4 -q -m 0 -b 4096 -N 8000 -J size=16 {file} &&
         mkdir -p {at} && mount -o loop {file} {at}"
    ));
}
