//! Packing and unpacking real files, and unpacking archives that mean harm.

use std::{
    fs::{self, Permissions},
    io::{self, Read},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use cubelet_guest::{pack, unpack};
use tar::{EntryType, Header};
use tempfile::TempDir;

/// A directory with `tree/{file,sub/deep}`, an empty `into`, and `outside/secret`.
fn files() -> (TempDir, impl Fn(&str) -> PathBuf) {
    let dir = tempfile::tempdir().unwrap();
    let top = dir.path().to_owned();
    let at = move |path: &str| top.join(path);
    ["tree/sub", "into", "outside"].iter().for_each(|dir| fs::create_dir_all(at(dir)).unwrap());
    for file in ["tree/file", "tree/sub/deep", "outside/secret"] {
        fs::write(at(file), file).unwrap();
    }
    (dir, at)
}

fn packed(path: &Path) -> Vec<u8> {
    let mut archive = Vec::new();
    pack(path, &mut archive).unwrap();
    archive
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    unpack(&packed(from)[..], to)
}

fn names(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).unwrap();
    let mut names: Vec<_> =
        entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// An archive of empty entries: kind, name and link, unchecked.
fn forged(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut archive = Vec::new();
    for (kind, name, link) in entries {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(link).unwrap();
        header.set_entry_type(*kind);
        header.set_size(0);
        header.set_mode(0o6755);
        header.set_uid(4242);
        header.set_cksum();
        archive.extend(header.as_bytes());
    }
    archive.extend([0; 1024]);
    archive
}

#[test]
fn a_copy_lands_where_cp_would_put_it() {
    for (from, to, expected) in [
        ("tree/file", "into", "into/file"),
        ("tree/file", "into/new", "into/new"),
        ("tree/file", "outside/secret", "outside/secret"),
        ("tree", "into", "into/tree/file"),
        ("tree/", "into/", "into/tree/file"),
        ("tree", "into/new", "into/new/file"),
        ("tree", "into/new/", "into/new/file"),
        ("tree/.", "into", "into/file"),
        ("tree/.", "into/new", "into/new/file"),
        ("tree/sub/..", "into", "into/file"),
    ] {
        let (_dir, at) = files();
        copy(&at(from), &at(to)).unwrap();
        assert_eq!(fs::read_to_string(at(expected)).unwrap(), "tree/file", "{from} to {to}");
    }
}

#[test]
fn a_copy_that_cp_would_refuse_names_its_destination() {
    let (_dir, at) = files();
    for (from, to) in [("tree", "outside/secret"), ("tree/file", "into/no/"), ("tree", "no/such")] {
        let error = copy(&at(from), &at(to)).unwrap_err().to_string();
        assert!(error.contains(to) && !error.contains("os error"), "{error}");
    }
    assert_eq!(pack(&at("gone"), io::sink()).unwrap_err().kind(), io::ErrorKind::NotFound);
}

#[test]
fn modes_times_links_and_long_names_are_kept_and_special_files_are_not() {
    let (_dir, at) = files();
    let (long, far) = (format!("tree/{}", "é".repeat(120)), "../".repeat(60) + "x");
    fs::write(at(&long), "").unwrap();
    symlink(&far, at("tree/far")).unwrap();
    symlink("./sub//", at("tree/near")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, at("tree/fifo"), rustix::fs::Mode::RWXU).unwrap();
    fs::set_permissions(at("tree/file"), Permissions::from_mode(0o4750)).unwrap();
    fs::set_permissions(at("tree/sub"), Permissions::from_mode(0o1750)).unwrap();
    fs::File::open(at("tree/sub")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();

    copy(&at("tree"), &at("into")).unwrap();
    let stat = |path| fs::metadata(at(path)).unwrap();
    assert_eq!(stat("into/tree/file").mode() & 0o7777, 0o750);
    assert_eq!((stat("into/tree/sub").mode() & 0o7777, stat("into/tree/sub").mtime()), (0o1750, 0));
    assert_eq!(fs::read_link(at("into/tree/far")).unwrap().as_os_str(), &*far);
    assert_eq!(fs::read_link(at("into/tree/near")).unwrap().as_os_str(), "./sub//");
    assert!(at("into").join(long).exists() && !at("into/tree/fifo").exists());
}

#[test]
fn no_entry_writes_outside_the_destination() {
    use EntryType::{Directory, Link, Regular, Symlink};

    let top = (Directory, "top", "");
    let refused: [&[_]; 9] = [
        &[(Regular, "../outside/secret", "")],
        &[top, (Regular, "top/../../outside/secret", "")],
        &[(Regular, "/absolute", "")],
        &[top, (Regular, "second", "")],
        &[top, (Symlink, "top/l", "../../outside"), (Regular, "top/l/secret", "")],
        &[(Symlink, "top", "../outside"), (Regular, "top/secret", "")],
        &[(Symlink, "top", "../outside"), (Directory, "top", "")],
        &[top, (Link, "top/h", "../outside/secret")],
        &[top, (Symlink, "top/l", "../../outside"), (Link, "top/h", "top/l/secret")],
    ];
    let replaced: [&[_]; 1] =
        [&[top, (Symlink, "top/l", "../../outside/secret"), (Regular, "top/l", "")]];
    let cases =
        refused.iter().map(|case| (case, false)).chain(replaced.iter().map(|case| (case, true)));
    for (entries, succeeds) in cases {
        let (_dir, at) = files();
        assert_eq!(unpack(&forged(entries)[..], &at("into")).is_ok(), succeeds, "{entries:?}");
        assert_eq!(names(&at("outside")), ["secret"]);
        assert_eq!(fs::read_to_string(at("outside/secret")).unwrap(), "outside/secret");
        assert_eq!(fs::metadata(at("outside/secret")).unwrap().nlink(), 1);
        assert!(names(&at("into")).iter().all(|name| name == "top"), "{entries:?}");
    }
}

#[test]
fn a_link_that_one_copy_left_does_not_redirect_the_next() {
    let (_dir, at) = files();
    unpack(&forged(&[(EntryType::Symlink, "top", "../outside")])[..], &at("into/out")).unwrap();
    copy(&at("tree/file"), &at("into/out")).unwrap_err();
    assert_eq!(names(&at("outside")), ["secret"]);
    copy(&at("tree/file"), &at("into/out/")).unwrap();
    assert_eq!(names(&at("outside")), ["file", "secret"]);
}

#[test]
fn files_belong_to_the_caller_with_no_set_id_bit_and_no_device() {
    let (_dir, at) = files();
    let entries = [
        (EntryType::Regular, "./a", ""),
        (EntryType::Char, "./c", ""),
        (EntryType::Link, "./b", "./a"),
    ];
    unpack(&forged(&entries)[..], &at("into")).unwrap();
    assert_eq!(names(&at("into")), ["a", "b"]);
    let made = fs::metadata(at("into/b")).unwrap();
    let caller = rustix::process::geteuid().as_raw();
    assert_eq!((made.uid(), made.mode() & 0o7777, made.nlink()), (caller, 0o755, 2));
}

#[test]
fn an_archive_that_is_cut_short_fails_and_spoils_no_file() {
    let (_dir, at) = files();
    let archive = packed(&at("tree/file"));
    for length in [0, 100, 512, 515] {
        unpack(&archive[..length], &at("outside/secret")).unwrap_err();
        assert_eq!(fs::read_to_string(at("outside/secret")).unwrap(), "outside/secret");
        assert_eq!(names(&at("outside")), ["secret"]);
    }
    unpack(&archive[..1024], &at("into")).unwrap_err();
}

#[test]
fn an_endless_name_is_refused() {
    let (_dir, at) = files();
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::GNULongName);
    header.set_size(1 << 40);
    header.set_cksum();
    let error = unpack(header.as_bytes().chain(io::repeat(b'a')), &at("into")).unwrap_err();
    assert!(error.to_string().contains("1 MiB"), "{error}");
}

#[test]
fn a_pack_that_fails_halfway_cannot_be_unpacked_as_if_whole() {
    let (_dir, at) = files();
    fs::create_dir_all(at("tree").join("d/".repeat(300))).unwrap();
    let mut archive = Vec::new();
    assert!(pack(&at("tree"), &mut archive).unwrap_err().to_string().contains("256"));
    assert!(unpack(&archive[..], &at("into")).unwrap_err().to_string().contains("cut short"));
}

#[test]
fn an_entry_that_is_too_deep_is_refused() {
    let (_dir, at) = files();
    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), Header::new_gnu());
    header.set_size(0);
    archive.append_data(&mut header, "d/".repeat(257) + "file", io::empty()).unwrap();
    let error = unpack(&archive.into_inner().unwrap()[..], &at("into")).unwrap_err();
    assert!(error.to_string().contains("directories deep"), "{error}");
    assert!(names(&at("into")).is_empty());
}
