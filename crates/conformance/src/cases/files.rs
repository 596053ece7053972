//! Copies, operations on single files, volumes and snapshots.

use std::{
    fs,
    io::Read,
    os::unix::fs::{MetadataExt, chown},
    path::Path,
    sync::Arc,
};

use cubelet_sandbox_core::{
    ErrorKind, Result, SandboxId, Signal,
    adapter::{Attempt, FileOperation, FileReply, Mount, MountSource, Unlimited},
};
use futures_util::{TryStreamExt, stream};

use crate::{image, rig::*};

/// Copies in an archive of these files and, where they have no content, directories.
async fn put(
    rig: &Rig<'_>,
    container: &Attempt,
    target: &str,
    entries: &[(&str, Option<&str>)],
) -> Result<()> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, content) in entries {
        image::add(&mut archive, path, 0o755, content.map(str::as_bytes))?;
    }
    let archive = stream::iter([Ok(archive.into_inner()?)]);
    rig.runtime.copy_in(container, target, Box::pin(archive)).await
}

async fn get(rig: &Rig<'_>, container: &Attempt, path: &str) -> Result<String> {
    let bytes = rig.runtime.copy_out(container, path).await?.try_concat().await?;
    let (mut archive, mut text) = (tar::Archive::new(&bytes[..]), String::new());
    archive.entries()?.next().expect("an archive has its top entry")?.read_to_string(&mut text)?;
    Ok(text)
}

pub(crate) async fn a_tree_goes_in_for_the_containers_user_and_comes_out_again(rig: &Rig<'_>) {
    let large = "0123456789".repeat(500_000);
    let mut config = rig.script(FOREVER).await;
    config.command.user = "ann".into();
    let container = rig.detach(config).await;

    let tree = [("tree", None), ("tree/sub", None), ("tree/sub/large", Some(&*large))];
    put(rig, &container, "/etc", &tree).await.unwrap();
    let owners = rig.sh(&container, "cd /etc; stat -c %U:%G . tree tree/sub/large").await;
    assert_eq!(owners, "root:root\nann:users\nann:users\n");
    assert!(get(rig, &container, "/etc/tree/sub/large").await.unwrap() == large);
    assert_eq!(get(rig, &container, "/absent").await.unwrap_err().kind(), ErrorKind::NotFound);
}

pub(crate) async fn what_a_container_writes_can_be_copied_while_it_runs_and_after_its_end(
    rig: &Rig<'_>,
) {
    let container = rig.idle().await;
    rig.sh(&container, "for dir in / /tmp /dev/shm; do echo $dir >$dir/out; done").await;
    for dir in ["/", "/tmp", "/dev/shm"] {
        assert_eq!(get(rig, &container, &format!("{dir}/out")).await.unwrap().trim(), dir);
    }
    rig.runtime.signal_container(&container, Signal::KILL).await.unwrap();
    rig.exit_code(&container).await;
    assert_eq!(get(rig, &container, "/tmp/out").await.unwrap(), "/tmp\n");
}

pub(crate) async fn a_copy_writes_to_a_mounted_file_and_respects_read_only(rig: &Rig<'_>) {
    let hosts = rig.dir.join("hosts");
    fs::write(&hosts, "old and longer").unwrap();
    let mut config = rig.script(FOREVER).await;
    config.mounts.push(Mount::new(MountSource::Host(hosts.clone()), "/etc/hosts", false));
    config.read_only_root = true;
    let (container, file) = (rig.detach(config).await, [("file", Some("new"))]);

    put(rig, &container, "/etc/hosts", &file).await.unwrap();
    assert_eq!(fs::read_to_string(&hosts).unwrap(), "new");
    let error = put(rig, &container, "/etc", &file).await.unwrap_err();
    assert!(error.message().contains("read-only"), "{error}");
    assert_eq!(
        rig.sh(&container, "cat /etc/hosts; touch /x 2>&1 | grep -o Read-only").await,
        "newRead-only\n"
    );
}

pub(crate) async fn a_single_file_is_written_with_its_users_permissions(rig: &Rig<'_>) {
    let container = rig.idle().await;
    let write = async |path: &str| {
        let operation =
            FileOperation::Write { path: path.into(), metadata: Default::default(), gzip: false };
        let mut call = rig.runtime.files(&container, "ann", &operation).await?;
        call.send(b"new").await?;
        call.flush().await?;
        call.next().await
    };
    let written = write("/tmp/a/b").await.unwrap();
    assert!(matches!(&written, Some(FileReply::Entry(entry)) if entry.size == 3), "{written:?}");
    assert_eq!(rig.sh(&container, "stat -c %U /tmp/a/b; cat /tmp/a/b").await, "ann\nnew");
    assert_eq!(write("/etc/new").await.unwrap_err().kind(), ErrorKind::PermissionDenied);
}

pub(crate) async fn volumes_keep_their_owners_and_are_read_only_if_asked(rig: &Rig<'_>) {
    let (shared, message) = (rig.dir.join("shared"), rig.dir.join("message"));
    fs::create_dir(&shared).and_then(|()| fs::write(&message, "")).unwrap();
    [&shared, &message].iter().try_for_each(|path| chown(path, Some(1000), Some(100))).unwrap();
    let script = "stat -c %U /a/b; echo hi >/a/b/note; cat /ro/note; ! touch /ro/more; echo bye >/dev/termination-log";
    let mut config = rig.script(&script.replace(';', " &&")).await;
    let mount =
        |path: &Path, to, read_only| Mount::new(MountSource::Host(path.into()), to, read_only);
    config.mounts = vec![
        mount(&shared, "/ro", true),
        mount(&shared, "/a/b", false),
        mount(&message, "/dev/termination-log", false),
    ];
    config.command.user = "ann".into();
    assert_eq!(rig.run(&config).await.success(), "ann\nhi\n");
    assert_eq!(fs::metadata(shared.join("note")).unwrap().uid(), 1000);
    assert_eq!(fs::read_to_string(message).unwrap(), "bye\n");
}

pub(crate) async fn a_volume_in_memory_is_shared_by_name_and_has_its_size(rig: &Rig<'_>) {
    let sandbox = rig.sandbox().await;
    let scripts =
        [("a", "head -c 99999 /dev/zero >/v/f; echo", "\n"), ("b", "wc -c </v/f", "8192\n")];
    for (name, script, expected) in scripts {
        let mut config = rig.container(sandbox, name, 0, script).await;
        let source = MountSource::Memory { name: "cache".into(), bytes: Some(8192) };
        config.mounts.push(Mount::new(source, "/v", false));
        assert_eq!(rig.run(&config).await.success(), expected);
    }
}

pub(crate) async fn a_clone_has_the_files_of_its_snapshot_and_no_later_ones(rig: &Rig<'_>) {
    let (source, snapshot) = (rig.idle().await, SandboxId::from_bits(1000));
    rig.sh(&source, "echo early >/a; chown ann /a; rm /bin/yes").await;
    rig.runtime.set_paused(source.sandbox, true).await.unwrap();
    rig.images.capture_snapshot(&source, snapshot, &[], Arc::new(Unlimited)).await.unwrap();
    rig.runtime.set_paused(source.sandbox, false).await.unwrap();
    rig.sh(&source, "echo late >/a").await;
    assert!(rig.images.commit_snapshot(snapshot).await.unwrap().bytes > 0);
    rig.destroy(source.sandbox).await;

    let clone = Attempt { sandbox: rig.sandbox().await, ..source };
    let image = rig.images.acquire_snapshot(snapshot, "main", clone.sandbox).await.unwrap();
    let script = "cat /a; stat -c %U /a; [ ! -e /bin/yes ]";
    let config = rig.container_on(&image, clone, script).await;
    assert_eq!(rig.run(&config).await.success(), "early\nann\n");
    rig.destroy(config.attempt.sandbox).await;
    rig.images.remove_snapshot(snapshot).await.unwrap();
}
