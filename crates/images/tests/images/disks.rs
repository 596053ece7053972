//! The filesystems that make an ephemeral-storage limit hard.

use std::{fs, sync::Arc};

use cubelet_images::ImageStore;
use cubelet_sandbox_core::{
    ErrorKind::*,
    SandboxId,
    adapter::{Disk, HostResourceKind},
};
use cubelet_test_host::{eventually, require, sh};
use futures_util::future::try_join_all;

use crate::support::{
    sandbox::{CHANGES, Mounted, assert_same, base_image, describe},
    *,
};

async fn disk_of(store: &ImageStore, sandbox: SandboxId, bytes: u64) -> Arc<dyn Disk> {
    store.open_disk(sandbox, Some(bytes)).await.unwrap().unwrap()
}

/// Mounts a disk as a container does.
fn mount(disk: &dyn Disk) {
    cubelet_disk::mount_at(disk.dir(), &disk.mount_point()).unwrap();
}

#[test]
fn root_filesystems_and_volumes_share_one_hard_limit() {
    require("mke2fs", "e2fsprogs");
    on_host(async || {
        let (store, attempt) = (open().await, container());
        let (sandbox, disk) = (attempt.sandbox, disk_of(&store, attempt.sandbox, 32 << 20).await);
        mount(&*disk);
        let user = Mounted::new(&store, attempt, &base_image(&store).await).await;
        user.sh(CHANGES);
        let clone = Mounted::clone_of(&store, user.snapshot(&store).await).await;
        assert_same(&describe(&clone.root), &describe(&user.root));

        fs::write(disk.local_path().join("volumes/data"), vec![1; 20 << 20]).unwrap();
        let full = fs::write(user.root.join("data"), vec![1; 20 << 20]).unwrap_err();
        assert_eq!(full.kind(), std::io::ErrorKind::StorageFull);
        let used = store.rootfs_usage(sandbox).await.unwrap().bytes;
        assert!((28 << 20..32 << 20).contains(&used), "{used}");
        let resources = store.host_resources().await.unwrap();
        assert!(
            resources
                .iter()
                .any(|it| (it.kind, it.owner) == (HostResourceKind::Mount, Some(sandbox)))
        );

        sh(&format!("umount {}", user.root.display()));
        store.remove_rootfs(&user.attempt).await.unwrap();
        assert!(store.rootfs_usage(sandbox).await.unwrap().bytes < 21 << 20);
        drop(disk);
        for _ in 0..2 {
            store.remove_sandbox_files(sandbox).await.unwrap();
        }
        eventually("the loop device is gone", || loop_devices("store/disks") == 0);
        assert_eq!(listing("store/disks"), "");
    });
}

#[test]
fn a_limit_below_the_size_stops_writes_until_it_is_lifted() {
    on_host(async || {
        let store = open().await;
        let disk = disk_of(&store, container().sandbox, 64 << 20).await;
        let write = || fs::write(disk.local_path().join("volumes/file"), vec![1; 16 << 20]);
        disk.set_limit(8 << 20).unwrap();
        assert_eq!(write().unwrap_err().kind(), std::io::ErrorKind::StorageFull);
        let used = disk.measure().unwrap().used.bytes;
        assert!((4 << 20..=8 << 20).contains(&used), "{used}");
        disk.set_limit(u64::MAX).unwrap();
        write().unwrap();
    });
}

#[test]
fn a_disk_outlasts_a_restart_and_a_reboot_and_never_has_two_devices() {
    on_host(async || {
        let sandbox = container().sandbox;
        sh(&format!("mkdir -p store/disks/{sandbox}; echo half > store/disks/{sandbox}/.tmp1"));
        let again = async || disk_of(&open().await, sandbox, 16 << 20).await;
        let kept = |disk: &dyn Disk| read(disk.local_path().join("volumes/file"));
        fs::write(again().await.local_path().join("volumes/file"), "kept").unwrap();
        eventually("it is as after a reboot", || loop_devices("store") == 0);
        mount(&*again().await);

        for link in ["true", "rm store/disks/*/device", "ln -sf /dev/null store/disks/*/device"] {
            sh(link);
            assert_eq!((kept(&*again().await), loop_devices("store")), ("kept".into(), 1));
        }
        open().await.remove_sandbox_files(sandbox).await.unwrap();
        eventually("the loop device is gone", || loop_devices("store") == 0);
        assert_store_is_empty();
    });
}

#[test]
fn a_disk_that_a_power_cut_gave_its_last_tenants_files_back_is_emptied() {
    on_host(async || {
        let (earlier, later) = (container().sandbox, container().sandbox);
        let file = |disk: &dyn Disk| disk.local_path().join("volumes/file");
        let disk = disk_of(&open().await, earlier, 16 << 20).await;
        fs::write(file(&*disk), "secret").unwrap();
        drop(disk);
        sh(&format!("mv store/disks/{earlier} store/disks/{later}"));
        let disk = disk_of(&open().await, later, 16 << 20).await;
        assert!(!file(&*disk).exists());
    });
}

#[test]
fn a_disk_of_which_a_file_is_still_open_goes_to_no_other_sandbox() {
    on_host(async || {
        let (store, sandbox) = (open().await, container().sandbox);
        let disk = disk_of(&store, sandbox, 16 << 20).await;
        let device = cubelet_disk::device_number(disk.dir()).unwrap();
        let _open = fs::File::create(disk.local_path().join("volumes/file")).unwrap();
        drop(disk);
        store.remove_sandbox_files(sandbox).await.unwrap();
        for _ in 0..4 {
            let next = disk_of(&store, container().sandbox, 16 << 20).await;
            assert_ne!(cubelet_disk::device_number(next.dir()).unwrap(), device);
        }
    });
}

#[test]
fn disks_of_any_size_are_made_side_by_side_and_take_little_room() {
    on_host(async || {
        let store = open().await;
        let sizes = [1 << 20, 5_000_001, 8 << 20, 127 << 20, 128 << 20, 1 << 30, 100 << 30];
        let sandboxes = sizes.map(|bytes| (container().sandbox, bytes));
        let twice = sandboxes.iter().chain(&sandboxes);
        let disks = try_join_all(twice.map(|(id, bytes)| store.open_disk(*id, Some(*bytes)))).await;
        for (disk, bytes) in disks.unwrap().into_iter().flatten().zip(sizes) {
            let free = disk.measure().unwrap().capacity_bytes;
            assert!((bytes / 4 * 3..bytes).contains(&free), "{free} of {bytes}");
        }
        let taken: u64 = sh("du -xsm store/disks | cut -f1").trim().parse().unwrap();
        assert!(taken < 16 && loop_devices("store/disks") == sizes.len(), "{taken}");
        let open = async |bytes| store.open_disk(container().sandbox, Some(bytes)).await.map(drop);
        assert_fails(open(1000).await, InvalidArgument, "1Mi");
        assert!(open(u64::MAX).await.unwrap_err().message().contains("cannot make a disk"));
        try_join_all(sandboxes.map(|(id, _)| store.remove_sandbox_files(id))).await.unwrap();
        drop(store);
        eventually("the loop devices are gone", || loop_devices("store") == 0);
        assert_store_is_empty();
    });
}
