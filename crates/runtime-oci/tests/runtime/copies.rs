//! Copying files into and out of containers.

use std::{fs, os::unix::fs::symlink, path::Path};

use cubelet_sandbox_core::{
    Error, ErrorKind, Result,
    adapter::{Attempt, ByteStream, Command, Guest, Runtime},
};
use cubelet_test_host::eventually;
use futures_util::{TryStreamExt, stream};

use crate::rig::*;

fn packed(path: &Path) -> Vec<u8> {
    let mut archive = Vec::new();
    cubelet_guest::pack(path, &mut archive).unwrap();
    archive
}

async fn put(rig: &Rig, container: &Attempt, source: &Path, target: &str) -> Result<()> {
    rig.runtime.copy_in(container, target, Box::pin(stream::iter([Ok(packed(source))]))).await
}

async fn unpacked(archive: ByteStream) -> String {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("file");
    cubelet_guest::unpack(&archive.try_concat().await.unwrap()[..], &file).unwrap();
    fs::read_to_string(file).unwrap()
}

async fn get(rig: &Rig, container: &Attempt, path: &str) -> String {
    unpacked(rig.runtime.copy_out(container, path).await.unwrap()).await
}

#[test]
fn commands_and_copies_need_nothing_of_the_image() {
    with_rig(async |rig| {
        let lone = rig.dir.join("lone");
        fs::create_dir(&lone).unwrap();
        fs::copy(rig.image.join("bin/busybox"), lone.join("busybox")).unwrap();
        let mut config = rig.script("").await;
        config.rootfs.overlays[0].lower = vec![lone];
        (config.command, config.init) = (Command::new(["/busybox", "sleep", "100000"]), true);
        let container = rig.detach(config).await;

        put(rig, &container, &rig.image.join("etc/group"), "/copy").await.unwrap();
        let read =
            rig.exec(&container, &Command::new(["/busybox", "cat", "/copy"])).await.success();
        assert!(read.starts_with("root:x:0:"));
        assert_eq!(get(rig, &container, "/copy").await, read);
    });
}

#[test]
fn links_in_a_container_lead_a_copy_nowhere_else() {
    with_rig(async |rig| {
        let outside = rig.image.with_file_name("outside");
        fs::create_dir(&outside).unwrap();
        fs::write(outside.join("secret"), "host").unwrap();
        symlink(&outside, rig.image.join("link")).unwrap();
        symlink("/tmp", rig.image.join("inner")).unwrap();
        let container = rig.idle().await;

        let error = rig.runtime.copy_out(&container, "/link/secret").await.err().unwrap();
        assert!(
            error.kind() == ErrorKind::NotFound && error.message().contains("/link/secret"),
            "{error}"
        );
        let source = rig.image.join("etc/group");
        put(rig, &container, &source, "/link/new").await.unwrap_err();
        assert!(!outside.join("new").exists());
        put(rig, &container, &source, "/inner").await.unwrap();
        rig.sh(&container, "test -f /tmp/group").await;
    });
}

#[test]
fn files_can_be_copied_while_paused_after_the_exit_and_after_the_stop() {
    with_rig(async |rig| {
        let container = rig.idle().await;
        let id = container.sandbox;
        rig.sh(&container, "echo result >/out; seq 500000 >/long").await;
        rig.runtime.set_paused(id, true).await.unwrap();
        assert_eq!(get(rig, &container, "/out").await, "result\n");
        rig.runtime.signal_container(&container, cubelet_sandbox_core::Signal::KILL).await.unwrap();
        rig.exit_code(&container).await;
        assert_eq!(get(rig, &container, "/out").await, "result\n");

        rig.runtime.stop_sandbox(id).await.unwrap();
        rig.runtime.remove_cgroup(id).await.unwrap();
        let unread = rig.runtime.copy_out(&container, "/long").await.unwrap();
        put(rig, &container, &rig.image.join("etc/group"), "/late").await.unwrap();
        assert!(get(rig, &container, "/late").await.starts_with("root"));
        assert!(!rig.runtime.inspect(id).await.unwrap().alive);
        assert_eq!(unpacked(unread).await.lines().count(), 500_000);
        eventually("the end of the idle monitor", || pids_of("cubelet-monitor").is_empty());

        let unread = rig.runtime.copy_out(&container, "/long").await.unwrap();
        rig.runtime.remove_sandbox(id).await.unwrap();
        assert_eq!(unread.try_concat().await.unwrap_err().kind(), ErrorKind::Aborted);
        assert_eq!(
            rig.runtime.copy_out(&container, "/out").await.err().unwrap().kind(),
            ErrorKind::NotFound
        );
    });
}

#[test]
fn a_copy_that_is_broken_off_leaves_no_worker_and_no_half_file() {
    with_rig(async |rig| {
        let container = rig.idle().await;
        drop(rig.runtime.copy_out(&container, "/bin").await.unwrap());
        eventually("the worker's end", || pids_of("cubelet-monitor").len() == 1);

        let half = packed(&rig.image.join("bin/busybox"))[..500_000].to_vec();
        let broken = stream::iter([Ok(half), Err(Error::internal("the client left"))]);
        let error = rig.runtime.copy_in(&container, "/tmp", Box::pin(broken)).await.unwrap_err();
        assert_eq!(error.message(), "the client left");
        assert_eq!(rig.sh(&container, "ls -A /tmp").await, "");
    });
}
