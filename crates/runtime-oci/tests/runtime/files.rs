//! Operations on single files.

use std::{fs, thread, time::Duration};

use cubelet_sandbox_core::{
    ErrorKind, Result,
    adapter::{Attempt, ChangeKind, Command, FileCall, FileOperation, FileReply, Guest},
};
use cubelet_test_host::eventually;

use crate::rig::{Driver, Rig, pids_of, with_rig};

fn write(path: &str) -> FileOperation {
    FileOperation::Write { path: path.into(), metadata: Default::default(), gzip: false }
}

fn read(path: &str) -> FileOperation {
    FileOperation::Read { path: path.into(), offset: 0, gzip: false }
}

async fn perform(
    rig: &Rig,
    container: &Attempt,
    user: &str,
    operation: FileOperation,
) -> Result<Vec<FileReply>> {
    let mut call = rig.runtime.files(container, user, &operation).await?;
    if let FileOperation::Write { .. } = operation {
        call.send(b"new").await?;
        call.flush().await?;
    }
    let mut replies = Vec::new();
    while let Some(reply) = call.next().await? {
        replies.push(reply);
    }
    Ok(replies)
}

#[test]
fn an_operation_has_its_users_permissions_and_sees_only_the_container() {
    with_rig(async |rig| {
        let container = rig.idle().await;
        let outside = rig.dir.join("outside");
        fs::write(&outside, "of the host").unwrap();
        let prepare = "chown ann /home/ann; cd /tmp; touch secret; chmod 600 secret; mkfifo pipe";
        rig.sh(&container, &format!("{prepare}; ln -s '{}' link", outside.display())).await;

        perform(rig, &container, "ann", write("a/b")).await.unwrap();
        let owners = rig.sh(&container, "cd /home/ann; stat -c '%U:%G %a' a a/b; cat a/b").await;
        assert_eq!(owners, "ann:users 755\nann:users 644\nnew");
        rig.sh(&container, "chmod 1777 /tmp; ln -s /tmp/target /home/dangling").await;
        for (user, path) in
            [("ann", "/tmp/hers"), ("root", "/tmp/hers"), ("root", "/home/dangling")]
        {
            perform(rig, &container, user, write(path)).await.unwrap();
        }
        assert_eq!(rig.sh(&container, "cat /tmp/target; stat -c %U /tmp/hers").await, "newann\n");
        for (user, operation, kind) in [
            ("ann", read("/tmp/secret"), ErrorKind::PermissionDenied),
            ("ann", write("/etc/new"), ErrorKind::PermissionDenied),
            ("ann", FileOperation::Remove("/tmp/secret".into()), ErrorKind::PermissionDenied),
            ("root", read("/tmp/link"), ErrorKind::NotFound),
            ("root", read("/proc/self/exe"), ErrorKind::NotFound),
            ("root", read("/tmp/pipe"), ErrorKind::InvalidArgument),
            ("root", write("/tmp/pipe"), ErrorKind::InvalidArgument),
            ("root", read("/dev/zero"), ErrorKind::InvalidArgument),
            ("zed", read("/etc/passwd"), ErrorKind::UnknownUser),
        ] {
            let error = perform(rig, &container, user, operation.clone()).await.unwrap_err();
            assert_eq!(error.kind(), kind, "{operation:?}: {error}");
        }
    });
}

#[test]
fn a_write_that_is_cut_short_leaves_the_old_file_and_no_new_one() {
    with_rig(async |rig| {
        let container = rig.idle().await;
        rig.sh(&container, "echo old > /tmp/old").await;
        for path in ["/tmp/old", "/tmp/new"] {
            let mut call = rig.runtime.files(&container, "", &write(path)).await.unwrap();
            call.send(&vec![7; 9 << 20]).await.unwrap();
        }
        eventually("the workers have ended", || pids_of("cubelet-files").is_empty());
        assert_eq!(rig.sh(&container, "ls -A /tmp; cat /tmp/old").await, "old\nold\n");
    });
}

#[test]
fn a_directory_of_the_image_moves_with_all_that_it_holds() {
    with_rig(async |rig| {
        fs::create_dir_all(rig.image.join("opt/app/sub")).unwrap();
        fs::write(rig.image.join("opt/app/sub/file"), "kept\n").unwrap();
        let container = rig.idle().await;
        rig.sh(&container, "cd /opt/app; ln -s sub/file link; chown ann sub; chmod 750 sub").await;
        let moving = |to: &str| FileOperation::Move { from: "/opt/app".into(), to: to.into() };
        perform(rig, &container, "", moving("/opt/app/sub/in")).await.unwrap_err();
        perform(rig, &container, "", moving("/srv/app")).await.unwrap();
        let script = "ls -A /opt; ls -A /srv; cat /srv/app/link; stat -c '%U %a' /srv/app/sub";
        assert_eq!(rig.sh(&container, script).await, "app\nkept\nann 750\n");
    });
}

async fn changes(watch: &mut dyn FileCall) -> Vec<(ChangeKind, String)> {
    watch.flush().await.unwrap();
    let mut changes = Vec::new();
    while let Some(FileReply::Change(change)) = watch.next().await.unwrap() {
        changes.push((change.kind, change.name));
    }
    changes
}

#[test]
fn a_recursive_watch_follows_directories_that_come_move_and_go() {
    use ChangeKind::*;

    with_rig(async |rig| {
        let container = rig.idle().await;
        rig.sh(&container, "mkdir /w").await;
        let (path, recursive) = ("/w".into(), true);
        let operation =
            FileOperation::Watch { path, recursive, with_entries: false, allow_network: false };
        let mut watch = rig.runtime.files(&container, "", &operation).await.unwrap();
        assert_eq!(watch.next().await.unwrap(), Some(FileReply::CaughtUp));
        for (script, expected) in [
            (
                "mkdir -p a/b; : > a/b/f",
                &[(Created, "a"), (Created, "a/b"), (Created, "a/b/f")][..],
            ),
            ("mv a c", &[(Moved, "a"), (Created, "c")]),
            ("echo >> c/b/f; chmod 600 c/b/f", &[(Written, "c/b/f"), (Attributes, "c/b/f")]),
            ("mv c /tmp/c", &[(Moved, "c")]),
            ("rm /tmp/c/b/f; cd /; rmdir w", &[(Removed, ".")]),
        ] {
            rig.sh(&container, &format!("cd /w; {script}")).await;
            let expected: Vec<_> =
                expected.iter().map(|(kind, name)| (*kind, (*name).into())).collect();
            assert_eq!(changes(&mut *watch).await, expected, "{script}");
        }
        eventually("the worker has ended", || pids_of("cubelet-files").is_empty());
    });
}

#[test]
fn a_caller_who_hangs_up_at_any_moment_of_a_start_leaves_nothing_waiting_for_input() {
    with_rig(async |rig| {
        let (container, operation) = (rig.idle().await, write("/tmp/new"));
        let mut cat = Command::new(["cat"]);
        cat.stdin = true;
        for pause in (0..300).map(|step| Duration::from_micros(step * 25)) {
            let hang_up = || tokio::task::spawn_blocking(move || thread::sleep(pause));
            tokio::select! {
                _ = rig.runtime.files(&container, "", &operation) => {}
                _ = hang_up() => {}
            }
            tokio::select! {
                _ = rig.runtime.exec(&container, &cat) => {}
                _ = hang_up() => {}
            }
        }
        rig.sh(&container, "true").await;
        eventually("all have ended", || ["cubelet-files", "cat"].map(pids_of).concat().is_empty());
    });
}
