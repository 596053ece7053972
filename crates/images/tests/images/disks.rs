//! The filesystems that make an ephemeral-storage limit hard.

use std::{fs, process::Command};

use cubelet_sandbox_core::{
    ErrorKind::*,
    adapter::{HoldingKind, Images},
};
use cubelet_test_host::{eventually, require, sh};
use futures_util::future::try_join_all;

use crate::support::{
    sandbox::{CHANGES, Mounted, assert_same, base_image, describe},
    *,
};

fn loop_devices() -> usize {
    let here = std::env::current_dir().unwrap();
    let files = sh("cat /sys/block/loop*/loop/backing_file 2>/dev/null || true");
    files.lines().filter(|file| file.contains(here.to_str().unwrap())).count()
}

/// A process with a copy of all mounts, as each monitor has. It ends with the host.
fn keep_mounts_elsewhere() {
    let mut keeper = Command::new(require("unshare", "util-linux"));
    keeper.args(["-m", "--propagation", "private", "sh", "-c", "touch kept; exec sleep 1000"]);
    let mut keeper = keeper.spawn().unwrap();
    std::thread::spawn(move || keeper.wait());
    eventually("it has its namespace", || fs::exists("kept").unwrap());
}

#[test]
fn root_filesystems_and_volumes_share_one_hard_limit() {
    require("mke2fs", "e2fsprogs");
    on_host(async || {
        let (store, attempt) = (open().await, container());
        let sandbox = attempt.sandbox;
        let volumes = store.create_disk(sandbox, 32 << 20).await.unwrap();
        let user = Mounted::new(&store, attempt, &base_image(&store).await).await;
        user.sh(CHANGES);
        let clone = Mounted::clone_of(&store, user.snapshot(&store).await).await;
        assert_same(&describe(&clone.root), &describe(&user.root));

        fs::write(volumes.join("data"), vec![1; 20 << 20]).unwrap();
        let full = fs::write(user.root.join("data"), vec![1; 20 << 20]).unwrap_err();
        assert_eq!(full.kind(), std::io::ErrorKind::StorageFull);
        let used = store.rootfs_usage(sandbox).await.unwrap().bytes;
        assert!((28 << 20..32 << 20).contains(&used), "{used}");
        let holdings = store.holdings().await.unwrap();
        assert!(
            holdings.iter().any(|it| (it.kind, it.owner) == (HoldingKind::Mount, Some(sandbox)))
        );

        sh(&format!("umount {}", user.root.display()));
        keep_mounts_elsewhere();
        store.remove_rootfs(&user.attempt).await.unwrap();
        assert!(store.rootfs_usage(sandbox).await.unwrap().bytes < 21 << 20);
        for _ in 0..2 {
            store.purge(sandbox).await.unwrap();
        }
        eventually("the loop device is gone", || loop_devices() == 0);
        assert_eq!(listing("store/disks"), "");
    });
}

#[test]
fn a_disk_outlasts_a_restart_a_new_mount_namespace_and_a_reboot() {
    on_host(async || {
        let sandbox = container().sandbox;
        sh(&format!("mkdir -p store/disks/{sandbox}; echo half > store/disks/{sandbox}/.tmp1"));
        let again = async || open().await.create_disk(sandbox, 16 << 20).await.unwrap();
        let file = again().await.join("file");
        fs::write(&file, "kept").unwrap();
        assert_eq!((read(again().await.join("file")), loop_devices()), ("kept".into(), 1));

        sh("umount store/disks/*/mount");
        eventually("it is as after a reboot", || loop_devices() == 0);
        assert_eq!(read(again().await.join("file")), "kept");

        keep_mounts_elsewhere();
        sh("mount --make-rprivate /; umount store/disks/*/mount");
        assert_eq!((read(again().await.join("file")), loop_devices()), ("kept".into(), 1));
        open().await.purge(sandbox).await.unwrap();
        eventually("the loop device is gone", || loop_devices() == 0);
        assert_store_is_empty();
    });
}

#[test]
fn disks_of_any_size_are_made_side_by_side_and_take_little_room() {
    on_host(async || {
        let store = open().await;
        let sizes = [1 << 20, 5_000_001, 8 << 20, 127 << 20, 128 << 20, 1 << 30, 100 << 30];
        let sandboxes = sizes.map(|bytes| (container().sandbox, bytes));
        let twice = sandboxes.iter().chain(&sandboxes);
        let dirs = try_join_all(twice.map(|(id, bytes)| store.create_disk(*id, *bytes))).await;
        for (dir, bytes) in dirs.unwrap().iter().zip(sizes) {
            let disk = rustix::fs::statvfs(dir).unwrap();
            let free = disk.f_bavail * disk.f_frsize;
            assert!((bytes / 4 * 3..bytes).contains(&free), "{free} of {bytes}");
        }
        let taken: u64 = sh("du -xsm store/disks | cut -f1").trim().parse().unwrap();
        assert!(taken < 64 && loop_devices() == sizes.len(), "{taken}");
        assert_fails(store.create_disk(container().sandbox, 1000).await, InvalidArgument, "1Mi");
        let absurd = store.create_disk(container().sandbox, u64::MAX).await.unwrap_err();
        assert!(absurd.message().contains("ephemeral-storage"), "{absurd}");
        try_join_all(sandboxes.map(|(id, _)| store.purge(id))).await.unwrap();
        eventually("the loop devices are gone", || loop_devices() == 0);
        assert_store_is_empty();
    });
}
