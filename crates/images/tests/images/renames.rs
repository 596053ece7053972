//! Renamed directories and hard links, through chains of snapshots, merges, diffs, exports and
//! copies of the store. A plain directory that gets the same operations says what is right.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs,
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use cubelet_sandbox_core::adapter::{DiffEntry, DiffKind, ImageConfig};
use cubelet_test_host::sh;
use futures_util::TryStreamExt;
use nix::mount::umount;

use crate::support::{
    image::{TestImage, tar},
    sandbox::{Mounted, assert_same},
    *,
};

fn paths(root: &Path) -> Vec<PathBuf> {
    let (mut all, mut next) = (vec![PathBuf::new()], 0);
    while let Some(dir) = all.get(next).cloned() {
        let entries = fs::read_dir(root.join(&dir)).into_iter().flatten();
        all.extend(entries.map(|entry| dir.join(entry.unwrap().file_name())));
        next += 1;
    }
    all.sort();
    all
}

/// Each name, with its file's content, its link count and its first name.
fn shape(root: &Path) -> Vec<String> {
    let mut first_names = HashMap::new();
    let line = |path: PathBuf| {
        let found = fs::symlink_metadata(root.join(&path)).unwrap();
        let first = first_names.entry((found.dev(), found.ino())).or_insert(path.clone());
        let content = found.is_file().then(|| (read(root.join(&path)), found.nlink()));
        format!("{path:?} {content:?} {first:?}")
    };
    paths(root).into_iter().map(line).collect()
}

/// Each name with its content, which a directory lacks.
type Contents = BTreeMap<PathBuf, Option<Vec<u8>>>;

fn contents(root: &Path) -> Contents {
    paths(root).into_iter().map(|path| (path.clone(), fs::read(root.join(path)).ok())).collect()
}

fn differences(before: &Contents, after: &Contents) -> Vec<DiffEntry> {
    let entry = |path: &PathBuf| {
        let kind = match (before.get(path), after.get(path)) {
            (old, new) if old == new => return None,
            (None, _) => DiffKind::Added,
            (_, None) if after.get(path.parent()?) != Some(&None) => return None,
            (_, None) => DiffKind::Deleted,
            _ => DiffKind::Changed,
        };
        Some(DiffEntry::new(kind, format!("/{}", path.display())))
    };
    BTreeSet::from_iter(before.keys().chain(after.keys())).into_iter().filter_map(entry).collect()
}

/// Does the same random operations in both trees.
fn scramble(model: &Path, root: &Path, state: &mut u64) {
    let mut pick = |count: usize| {
        *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (*state >> 33) as usize % count
    };
    for _ in 0..8 {
        let all = paths(model);
        let dirs = Vec::from_iter(all.iter().filter(|path| model.join(path).is_dir()));
        let to = dirs[pick(dirs.len())].join(["a", "b", "c", "d"][pick(4)]);
        let (from, operation) = (all[1..].get(pick(all.len())).unwrap_or(&to), pick(12));
        let apply = |top: &Path| -> io::Result<()> {
            let (from, to) = (top.join(from), top.join(&to));
            match operation {
                0..4 => fs::rename(from, to),
                4..6 => fs::hard_link(from, to),
                6..8 => fs::File::options().append(true).open(from)?.write_all(b"+"),
                8 => fs::remove_file(&from).or_else(|_| fs::remove_dir(&from)),
                9 => fs::write(to, "new"),
                _ => fs::create_dir(to),
            }
        };
        let [expected, seen] = [model, root].map(|top| apply(top).map_err(|error| error.kind()));
        assert_eq!(seen, expected, "operation {operation} from {from:?} to {to:?}");
    }
}

#[test]
fn a_chain_shows_what_a_plain_directory_does() {
    check_chain("ext4", 120);
}

#[test]
fn a_chain_of_duplicated_disks_shows_what_a_plain_directory_does() {
    check_chain("xfs", 90);
}

fn check_chain(filesystem: &str, rounds: usize) {
    let has_disks = filesystem != "ext4";
    on_host(async || {
        // Each commit flushes the store's filesystem, which the machine's other work would slow.
        mount_store(filesystem);
        sh("mkdir -p model/a/a model/b; cd model; echo -n 1 >a/a/a; ln a/a/a b/b; ln a/a/a c");
        let (store, model) = (open().await, Path::new("model"));
        let lower = (tar().file("a/a/a", "1").hard_link("b/b", "a/a/a"))
            .hard_link("c", "a/a/a")
            .hard_link("deleted", "a/a/a");
        let layers = TestImage::new(&[lower, tar().file(".wh.deleted", "")]);
        let mut link =
            Mounted::image(&store, &import(&store, &layers, "base").await.unwrap()).await;
        let (mut state, mut earlier, mut most_disks) = (1, None, 0);
        for round in 0..rounds {
            assert_same(&shape(&link.root), &shape(model));
            let start = contents(model);
            scramble(model, &link.root, &mut state);
            if round % 5 == 0 {
                umount(&link.root).unwrap();
                let overlay = &link.rootfs.overlays[0];
                link.root = link.with_disks(|| {
                    sh(&format!("rm -r {}/work/incompat", overlay.work.display()));
                    let plain =
                        overlay.lower.iter().filter(|it| it.parent().unwrap().ends_with("layers"));
                    for layer in plain.map(|layer| layer.display()) {
                        sh(&format!(
                            "cp -a {layer} store/moved; rm -r {layer}; mv store/moved {layer}"
                        ));
                    }
                    cubelet_tree::overlay::materialize_index(overlay).unwrap();
                    mount_rootfs(&link.rootfs)
                });
                assert_same(&shape(&link.root), &shape(model));
                scramble(model, &link.root, &mut state);
            }
            if has_disks && round % 3 > 0 {
                // Too large to copy, with nothing in it to compare.
                link.sh("touch ballast; fallocate --keep-size -l 9M ballast");
                sh("touch model/ballast");
            }
            let (now, rootfs) = (contents(model), &link.attempt);
            assert_eq!(store.diff(rootfs, None).await.unwrap(), differences(&start, &now));
            if let Some((snapshot, then)) = &earlier {
                let listed = store.diff(rootfs, Some(*snapshot)).await.unwrap();
                assert_eq!(listed, differences(then, &now));
            }
            if round % 10 == 0 {
                earlier = Some((link.snapshot(&store).await, now));
            }
            let snapshot = link.snapshot(&store).await;
            if round % 30 == 29 {
                let config = ImageConfig::default();
                let export = store.export_snapshot(snapshot, "main", &"copy".into(), &config).await;
                fs::write("export.tar", export.unwrap().try_concat().await.unwrap()).unwrap();
                let image = import_path(&store, "export.tar", None).await.unwrap().remove(0);
                assert_same(&shape(&mount_image(&store, &image).await), &shape(model));
            }
            let next = match has_disks {
                true => Mounted::clone_on_disk(&store, snapshot).await,
                false => Mounted::clone_of(&store, snapshot).await,
            };
            most_disks = most_disks.max(next.rootfs.disks.len());
            store.remove_snapshot(snapshot).await.unwrap();
            std::mem::replace(&mut link, next).remove(&store).await;
        }
        assert!(paths(model).len() > 50);
        assert_eq!(most_disks > 15, has_disks, "{most_disks}");
    });
}
