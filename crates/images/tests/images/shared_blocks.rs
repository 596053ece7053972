//! Snapshots on filesystems whose files can share blocks, where a layer is a duplicate of a disk.

use std::sync::Arc;

use cubelet_images::ImageStore;
use cubelet_sandbox_core::{
    SandboxId,
    adapter::{Attempt, ImageConfig, StoredImage, Unlimited},
};
use cubelet_test_host::{eventually, sh};

use crate::support::{
    sandbox::{CHANGES, Mounted, assert_same, base_image, container_on_disk, describe},
    *,
};

const MI: u64 = 1 << 20;
const LARGE: &str = "head -c 40M /dev/urandom >large";

async fn source_on(filesystem: &str) -> (ImageStore, Mounted) {
    mount_store(filesystem);
    let store = open().await;
    let image = base_image(&store).await;
    let source = Mounted::new(&store, container_on_disk(&store).await, &image).await;
    (store, source)
}

/// The bytes in use on the store's filesystem.
fn used() -> u64 {
    sh("sync -f store; df -B1 --output=used store | tail -1").trim().parse().unwrap()
}

fn await_trimmed() {
    eventually("the disk is trimmed", || !sh("find store/layers -name trimmed.json").is_empty());
}

async fn stored(store: &ImageStore, snapshot: SandboxId) -> StoredImage {
    let mut images = store.inventory().await.unwrap().images.into_iter();
    images.find(|image| image.snapshot == Some(snapshot)).unwrap()
}

fn copies_nothing(filesystem: &str) {
    on_host(async || {
        let (store, source) = source_on(filesystem).await;
        source.sh(&format!("{CHANGES}\n{LARGE}; mkdir many; cd many; seq 300 | xargs touch"));
        source.with_disks(|| sh("sync -f store/disks/*/mount"));
        let (expected, before) = (describe(&source.root), used());
        let snapshot = source.snapshot(&store).await;
        source.sh("echo later | tee first later; rm kept/same");
        assert_eq!(loop_devices("store/layers"), 0);

        let one = Mounted::clone_on_disk(&store, snapshot).await;
        let two = Mounted::clone_of(&store, snapshot).await;
        assert_same(&describe(&one.root), &expected);
        one.sh("rm -r kept a large; echo mine > first");
        assert_same(&describe(&two.root), &expected);
        assert_eq!(loop_devices("store/layers"), 1);
        await_trimmed();
        assert!(used() < before + 10 * MI, "{} after {before}", used());
        assert_same(&describe(&two.root), &expected);

        for sandbox in [one, two, source] {
            sandbox.remove(&store).await;
        }
        eventually("the disk is unmounted", || loop_devices("store/layers") == 0);
        sh("e2fsck -fn store/layers/*/ext4");
        store.remove_snapshot(snapshot).await.unwrap();
        assert_eq!(layer_count(), 2);
    });
}

#[test]
fn on_xfs_a_snapshot_copies_nothing_and_is_mounted_only_for_its_clones() {
    copies_nothing("xfs");
}

#[test]
fn on_btrfs_a_snapshot_copies_nothing_and_is_mounted_only_for_its_clones() {
    copies_nothing("btrfs");
}

#[test]
fn a_committed_snapshot_survives_a_power_cut_and_is_trimmed_after_it() {
    on_host(async || {
        let (store, source) = source_on("xfs").await;
        source.sh(&format!("{CHANGES}\n{LARGE}"));
        let (expected, snapshot) = (describe(&source.root), source.snapshot(&store).await);
        // The copy has only what has reached the device.
        sh("mkdir after; cp --sparse=always disk after/disk");
        std::env::set_current_dir("after").unwrap();
        sh("mkdir store; mount -o loop,nouuid disk store");
        let store = open().await;
        assert_same(&describe(&Mounted::clone_of(&store, snapshot).await.root), &expected);
        await_trimmed();
    });
}

#[test]
fn what_else_was_on_the_disk_is_neither_kept_nor_counted() {
    on_host(async || {
        let (store, source) = source_on("xfs").await;
        let sandbox = source.attempt.sandbox;
        source.with_disks(|| {
            sh("cd store/disks/*/mount; mkdir rootfs/earlier.0 volumes/many
             yes hidden-in-volume | head -c 20M | split -b 20K - volumes/many/
             yes hidden-in-run | head -c 20M >rootfs/earlier.0/file")
        });
        source.sh(&format!("{LARGE}; yes hidden-when-open | head -c 20M >deleted"));
        let deleted = std::fs::File::open(source.root.join("deleted")).unwrap();
        source.sh("rm deleted");
        let snapshot = source.snapshot(&store).await;
        drop(deleted);

        await_trimmed();
        assert_eq!(sh("grep -acE 'hidden-(in|when)' store/layers/*/ext4 || true").trim(), "0");
        drop(store);
        let store = open().await;
        let listed = stored(&store, snapshot).await;
        let own = listed.layers.iter().map(|(_, usage)| usage.bytes).max().unwrap();
        assert!((40 * MI..43 * MI).contains(&own), "{own}");
        assert_eq!(listed.shared_bytes, [(sandbox, own)]);
        source.remove(&store).await;
        assert_eq!(stored(&store, snapshot).await.shared_bytes, []);
    });
}

#[test]
fn the_containers_of_a_sandbox_share_one_duplicate() {
    on_host(async || {
        let (store, main) = source_on("xfs").await;
        let attempt = Attempt { container: "side".into(), ..main.attempt.clone() };
        let side = Mounted::new(&store, attempt, &find(&store, "host").await.unwrap()).await;
        main.sh(LARGE);
        side.sh("echo 1 >own; echo 2 >usr/own");
        let snapshot = container().sandbox;
        for source in [&main, &side] {
            capture(&store, &source.attempt, snapshot).await.unwrap();
        }
        let added = store.commit_snapshot(snapshot).await.unwrap().bytes;
        assert!((40 * MI..43 * MI).contains(&added), "{added}");
        await_trimmed();
        assert_eq!(sh("ls store/layers/*/ext4").lines().count(), 1);

        let attempt = container();
        let image = store.acquire_snapshot(snapshot, "side", attempt.sandbox).await.unwrap();
        let clone = Mounted::new(&store, attempt, &image).await;
        assert_eq!(clone.sh("test ! -e large; cat own usr/own | xargs"), "1 2");
        let clone = Mounted::clone_of(&store, snapshot).await;
        assert_same(&describe(&clone.root), &describe(&main.root));
    });
}

#[test]
fn a_clone_gets_the_high_ids_of_its_source_until_the_true_owners_are_known() {
    on_host(async || {
        let (store, source) = source_on("xfs").await;
        source.sh(&format!("{LARGE}; chown 70000:60900 large"));
        let (snapshot, space) = (container().sandbox, Arc::new(Unlimited));
        store.capture_snapshot(&source.attempt, snapshot, &[70_000, 80_000], space).await.unwrap();
        store.commit_snapshot(snapshot).await.unwrap();
        assert!(stored(&store, snapshot).await.image.config.high_ids.contains(&70_000));
        await_trimmed();
        drop(store);
        assert_eq!(stored(&open().await, snapshot).await.image.config.high_ids, [60_900, 70_000]);
    });
}

#[test]
fn images_of_a_snapshot_share_one_copy_and_outlast_it() {
    on_host(async || {
        let (store, source) = source_on("xfs").await;
        source.sh(&format!("{CHANGES}\n{LARGE}"));
        let first = source.snapshot(&store).await;
        let clone = Mounted::clone_of(&store, first).await;
        let (expected, second) = (describe(&source.root), clone.snapshot(&store).await);
        let mut images = Vec::new();
        for (snapshot, name) in [(first, "one"), (second, "two")] {
            let (names, config) = ([name.into()], ImageConfig::default());
            let made =
                store.snapshot_to_image(snapshot, "main", &names, &config, Arc::new(Unlimited));
            images.push(made.await.unwrap());
            store.remove_snapshot(snapshot).await.unwrap();
        }
        clone.remove(&store).await;
        eventually("the disk is gone", || sh("find store/layers -name ext4 || true").is_empty());
        assert_eq!(sh("find store/layers -name large").lines().count(), 1);
        for image in &images {
            assert_same(&describe(&mount_image(&store, image).await), &expected);
        }
    });
}

#[test]
fn a_changed_hard_link_of_the_image_is_kept_even_if_the_disk_is_full() {
    on_host(async || {
        mount_store("xfs");
        let store = open().await;
        let names = (0..600).map(|number| format!("{number}/name"));
        let layer =
            names.fold(image::tar().file("file", "1"), |it, name| it.hard_link(&name, "file"));
        let image = import(&store, &image::TestImage::new(&[layer]), "base").await.unwrap();
        // It has too few inodes left for the directories of those names.
        let attempt = container();
        store.open_disk(attempt.sandbox, Some(16 * MI)).await.unwrap();
        let source = Mounted::new(&store, attempt, &image).await;
        source.sh("printf 2 >>file; seq 1000 4000 | xargs touch 2>/dev/null || true");
        let clone = Mounted::clone_of(&store, source.snapshot(&store).await).await;
        assert_eq!(clone.sh("cat 599/name; stat -c ' %h' file"), "12 601");
    });
}
