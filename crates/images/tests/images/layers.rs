//! What layers unpack to, as overlayfs shows it.

use std::{
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use cubelet_sandbox_core::ErrorKind::*;
use cubelet_test_host::sh;
use tar::EntryType::{Char, Directory, Fifo, Link, Regular};

use crate::support::{
    image::{MTIME, Tar, TestImage, tar},
    *,
};

async fn mounted(layers: &[Tar]) -> PathBuf {
    let store = open().await;
    let image = import(&store, &TestImage::new(layers), "app").await.unwrap();
    mount_image(&store, &image).await
}

fn mode_and_owner(path: impl AsRef<Path>) -> (u32, u32, u32) {
    let metadata = fs::symlink_metadata(path).unwrap();
    (metadata.mode() & 0o7777, metadata.uid(), metadata.gid())
}

fn xattr(path: impl AsRef<Path>, name: &str) -> Option<Vec<u8>> {
    let mut value = [0; 64];
    let length = rustix::fs::lgetxattr(path.as_ref(), name, &mut value[..]).ok()?;
    Some(value[..length].to_vec())
}

#[test]
fn whiteouts_hide_only_what_is_below() {
    on_host(async || {
        let names = ["gone", "kept", "tree/a", "opaque/old", "again/old", "same"];
        let lower = names.iter().fold(tar(), |tar, name| tar.file(name, "lower"));
        let upper = (tar().file(".wh.gone", "").file(".wh.tree", ""))
            .file("opaque/early", "")
            .file("opaque/.wh..wh..opq", "")
            .file("opaque/.wh.old", "")
            .file(".wh.again", "")
            .file("again/new", "")
            .file("same", "upper")
            .file(".wh.same", "")
            .file("fresh/.wh.nothing", "");
        let root = mounted(&[lower.clone(), upper]).await;
        assert_eq!(listing(&root), "again again/new fresh kept opaque opaque/early same");
        assert_eq!(read(root.join("same")), "upper");

        let wiped = mounted(&[lower, tar().file(".wh..wh..opq", "").file("tree/b", "")]).await;
        assert_eq!(listing(wiped), "tree tree/b");
    });
}

#[test]
fn owners_modes_times_links_and_capabilities_are_kept() {
    on_host(async || {
        // CAP_DAC_OVERRIDE and CAP_FOWNER make a newline, on which simple PAX parsers trip.
        let capability = [&[1, 0, 0, 2, b'\n'][..], &[0; 15]].concat();
        let layer = (tar().owned(Directory, "./", 0o750, 5).owned(Directory, "d", 0o2770, 6))
            .pax_all(&[
                ("SCHILY.xattr.security.capability", &capability),
                ("SCHILY.xattr.user.note", b"hi"),
                ("mtime", b"12.5"),
            ])
            .owned(Regular, "d/tool", 0o6755, 1000)
            .pax("linkpath", "d/tool")
            .owned(Link, "twin", 0o6755, 1000)
            .symlink("link", "/d/tool")
            .owned(Fifo, "pipe", 0o640, 7)
            .owned(Regular, "far", 0o6755, 1_000_000)
            .owned(Regular, "too-far", 0o6755, 1 << 32)
            .owned(Char, "device", 0o666, 0)
            .hard_link("device-too", "device")
            .pax("path", "n".repeat(200))
            .file("long", "");
        let root = mounted(&[layer, tar().hard_link("later", "twin")]).await;

        let long = "n".repeat(200);
        assert_eq!(listing(&root), format!("d d/tool far later link {long} pipe too-far twin"));
        assert_eq!(mode_and_owner(&root), (0o755, 5, 5));
        assert_eq!(mode_and_owner(root.join("d")), (0o2770, 6, 6));
        assert_eq!(mode_and_owner(root.join("pipe")), (0o640, 7, 7));
        assert_eq!(mode_and_owner(root.join("far")), (0o6755, 1_000_000, 1_000_000));
        assert_eq!(mode_and_owner(root.join("too-far")), (0o755, 65534, 65534));
        let metadata = |name| fs::symlink_metadata(root.join(name)).unwrap();
        for name in ["d/tool", "twin", "later"] {
            assert_eq!(mode_and_owner(root.join(name)), (0o6755, 1000, 1000));
            assert_eq!(xattr(root.join(name), "security.capability").unwrap(), capability);
            assert_eq!(xattr(root.join(name), "user.note").unwrap(), b"hi");
            assert_eq!((metadata(name).mtime(), metadata(name).mtime_nsec()), (12, 500_000_000));
        }
        assert_eq!(metadata("twin").ino(), metadata("d/tool").ino());
        assert_eq!([metadata("d").mtime(), metadata("link").mtime()], [MTIME as i64; 2]);
        assert!(metadata("pipe").file_type().is_fifo());
        assert_eq!(fs::read_link(root.join("link")).unwrap(), Path::new("/d/tool"));
    });
}

#[test]
fn an_unlisted_directory_keeps_what_it_had_below() {
    on_host(async || {
        let lower = tar().owned(Directory, "tmp", 0o1777, 0).owned(Directory, "home/ann", 0o700, 9);
        let upper = tar().file("tmp/a", "").file("home/ann/b", "").file("new/c", "");
        let root = mounted(&[lower, tar().file("between", ""), upper]).await;
        assert_eq!(mode_and_owner(root.join("tmp")), (0o1777, 0, 0));
        assert_eq!(mode_and_owner(root.join("home/ann")), (0o700, 9, 9));
        assert_eq!(mode_and_owner(root.join("new")), (0o755, 0, 0));
    });
}

#[test]
fn a_link_to_a_link_changes_no_file_of_a_lower_layer() {
    on_host(async || {
        let upper = tar().hard_link("first", "shared").pax("linkpath", "first");
        let layers = [tar().file("shared", ""), upper.owned(Link, "second", 0o6777, 9)];
        assert_eq!(mode_and_owner(mounted(&layers).await.join("shared")), (0o755, 0, 0));
    });
}

#[test]
fn the_last_entry_of_a_name_wins() {
    on_host(async || {
        let layer = (tar().file("a", "first").hard_link("old", "a").file("a", "second"))
            .file("b/inner/file", "")
            .file("b", "now a file")
            .file("c", "")
            .dir("c")
            .file("c/kept", "")
            .owned(Directory, "c", 0o700, 3);
        let root = mounted(&[layer]).await;
        assert_eq!(listing(&root), "a b c c/kept old");
        assert_eq!([read(root.join("a")), read(root.join("old"))], ["second", "first"]);
        assert_eq!(mode_and_owner(root.join("c")), (0o700, 3, 3));
    });
}

#[test]
fn images_with_no_layer_repeated_layers_or_127_layers_mount() {
    on_host(async || {
        assert_eq!(listing(mounted(&[]).await), "");
        let (add, delete) = (tar().file("a", ""), tar().file(".wh.a", ""));
        assert_eq!(listing(mounted(&[add.clone(), delete, add, tar(), tar()]).await), "a");
        let many: Vec<_> = (0..127).map(|index| tar().file(&format!("{index}"), "")).collect();
        assert_eq!(fs::read_dir(mounted(&many).await).unwrap().count(), 127);
    });
}

#[test]
fn layers_as_gnu_tar_and_careless_tools_write_them_unpack() {
    on_host(async || {
        let long = "n".repeat(200);
        sh(&format!(
            "mkdir files && truncate -s 3M files/sparse && echo end >> files/sparse
             ln -s {long} files/{long}.link && tar --format=gnu --sparse -C files -cf gnu.tar ."
        ));
        let mut unpadded = tar().file("short", "abc");
        unpadded.0.truncate(512 + 3);
        let root = mounted(&[Tar(fs::read("gnu.tar").unwrap()), unpadded]).await;
        assert_eq!(read(root.join("sparse")), read("files/sparse"));
        assert_eq!(fs::read_link(root.join(format!("{long}.link"))).unwrap(), Path::new(&long));
        assert_eq!(read(root.join("short")), "abc");
    });
}

#[test]
fn sparse_files_keep_their_holes() {
    on_host(async || {
        for format in ["gnu", "pax --sparse-version=0.0", "pax --sparse-version=0.1", "pax"] {
            sh(&format!(
                "rm -rf files; mkdir files; cd files; truncate -s 9M hole
                 for at in $(seq 1 70); do echo $at | dd of=sparse bs=100k seek=$at status=none; done
                 truncate -s 9M sparse; tar --format={format} --sparse -cf ../layer.tar ."
            ));
            let root = mounted(&[Tar(fs::read("layer.tar").unwrap())]).await;
            assert_eq!(listing(&root), "hole sparse");
            for name in ["hole", "sparse"] {
                assert!(read(root.join(name)) == read(Path::new("files").join(name)), "{format}");
                assert!(fs::metadata(root.join(name)).unwrap().blocks() < 2000, "{format}");
            }
        }
    });
}

#[test]
fn an_image_has_only_as_many_high_owners_as_a_sandbox_can() {
    on_host(async || {
        let owned = |ids: std::ops::Range<u64>| {
            ids.fold(tar(), |tar, id| tar.owned(Regular, &id.to_string(), 0o644, id))
        };
        let layers = [owned(70_000..70_090), tar().file("between", ""), owned(70_080..70_100)];
        let store = open().await;
        let image = import(&store, &TestImage::new(&layers), "app").await.unwrap();
        assert_eq!(image.config.high_ids, Vec::from_iter(70_000..70_096));
        let root = mount_image(&store, &image).await;
        assert_eq!(mode_and_owner(root.join("70095")), (0o644, 70_095, 70_095));
        assert_eq!(mode_and_owner(root.join("70096")), (0o644, 65_534, 65_534));
    });
}

#[test]
fn a_layer_cannot_set_overlayfs_attributes() {
    on_host(async || {
        let names = ["trusted.overlay.opaque", "trusted.overlay.redirect", "user.overlay.opaque"];
        let keys = names.map(|name| format!("SCHILY.xattr.{name}"));
        let records: Vec<_> = keys.iter().map(|key| (key.as_str(), &b"y"[..])).collect();
        let root = mounted(&[tar().file("d/a", ""), tar().pax_all(&records).dir("d")]).await;
        assert_eq!(listing(root), "d d/a");
        for layer in fs::read_dir("store/layers").unwrap() {
            let dir = layer.unwrap().path().join("d");
            assert!(names.iter().all(|name| xattr(&dir, name).is_none()));
        }
    });
}

#[test]
fn no_entry_reaches_outside_its_layer() {
    on_host(async || {
        sh("mkdir outside && echo secret > outside/victim");
        let state = || sh("find outside -printf '%p %m %U %s %n %T@ %C@\\n'; ls . store");
        let absolute = fs::canonicalize("outside").unwrap().display().to_string();
        let (victim, relative) = (format!("{absolute}/victim"), "../../../outside");
        let store = open().await;
        let before = state();

        for refused in [
            tar().file("../../../outside/victim", "x"),
            tar().file("a/../../escaped", "x"),
            tar().hard_link("a", "../../../outside/victim"),
            tar().hard_link("a", &victim),
            tar().symlink("s", &absolute).hard_link("a", "s/victim"),
            tar().file(".wh...", ""),
            tar().file("d/.wh.", ""),
            tar().symlink(".", &absolute),
            tar().symlink("loop", "loop").file("loop/a", ""),
            tar().pax("comment", vec![b'x'; 2 << 20]).file("a", ""),
            tar().pax("path", "a/".repeat(3000)).file("a", ""),
            Tar(tar().file("cut", [0; 2000]).0[..1000].into()),
        ] {
            let error = import(&store, &TestImage::new(&[refused]), "app").await.unwrap_err();
            assert_eq!(error.kind(), InvalidArgument, "{error}");
            assert_store_is_empty();
            assert_eq!(state(), before);
        }
        for confined in [
            vec![tar().pax("path", &victim).file("a", "x")],
            vec![tar().symlink("s", &absolute).file("s/victim", "x")],
            vec![tar().symlink("s", relative).file("s/victim", "x").file("s/.wh.victim", "")],
            vec![tar().symlink("s", relative).file("s/.wh..wh..opq", "")],
            vec![tar().symlink("s", &victim).file("s", "x")],
            vec![tar().symlink("s", &victim).hard_link("h", "s").file("h", "x")],
            vec![tar().symlink("s", &absolute).owned(Directory, "s", 0o777, 5)],
            vec![tar().owned(Directory, "d/victim", 0o777, 5).symlink("d", &absolute)],
            vec![tar().file("d/.wh.victim", "").symlink("d", &absolute).file("d/new", "")],
            vec![tar().symlink("s", &absolute), tar().file("s/victim", "x")],
        ] {
            import(&store, &TestImage::new(&confined), "app").await.unwrap();
            assert_eq!(state(), before);
        }
        let through_lower = [tar().symlink("s", &absolute), tar().hard_link("h", "s/victim")];
        let outcome = import(&store, &TestImage::new(&through_lower), "app").await;
        assert_fails(outcome, InvalidArgument, "no such file");
        assert_eq!(state(), before);
    });
}
