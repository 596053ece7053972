//! Archives that are mutated, or grow, unpacked into real directories.

use std::{fs, os::unix::fs::symlink, path::Path};

use cubelet_fuzz::{assert_linear, fuzz, with_tar_checksums};

use super::{pack, unpack};

fn packed(fill: impl FnOnce(&Path)) -> Vec<u8> {
    let (tree, mut archive) = (tempfile::tempdir().unwrap(), Vec::new());
    fill(tree.path());
    pack(&tree.path().join("."), &mut archive).unwrap();
    archive
}

/// Whether the archive is accepted. Either way, nothing is made beside its destination.
fn unpacks(archive: &[u8]) -> bool {
    let scratch = tempfile::tempdir().unwrap();
    let into = scratch.path().join("into");
    fs::create_dir(&into).unwrap();
    let is_accepted = unpack(archive, &into).is_ok();
    assert_eq!(fs::read_dir(&scratch).unwrap().count(), 1);
    is_accepted
}

#[test]
fn fuzzed_archives_stay_in_their_destination() {
    let with_a_link = packed(|tree| {
        symlink("..", tree.join("a")).unwrap();
        fs::create_dir(tree.join("c")).unwrap();
        fs::write(tree.join("c/file"), "text").unwrap();
    });
    let with_a_long_name = packed(|tree| fs::write(tree.join("n".repeat(120)), "").unwrap());
    fuzz(&[with_a_link, with_a_long_name], |input| unpacks(&with_tar_checksums(input)));
}

#[test]
fn archives_scale_linearly() {
    let fill = |tree: &Path, count| {
        (0..count).for_each(|number| fs::write(tree.join(format!("{number}")), "text").unwrap());
    };
    assert_linear(50, |count| packed(|tree| fill(tree, count)), |archive| unpacks(archive));
}
