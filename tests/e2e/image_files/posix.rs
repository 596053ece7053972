//! Files that come from an image or a snapshot, under the operations that overlayfs gets wrong
//! unless it is told otherwise.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::{
    Node, Run, eventually, layout_of,
    manifests::{FIRST, shell, with_daemon},
    on_xfs, parent_of, pid_of, sh, signal,
};

const SCRIPT: &str = include_str!("posix.py");

impl Node {
    fn posix(&self, sandbox: &str, arguments: &str) -> String {
        self.command(&format!("exec -i {sandbox} -- python3 - {arguments}"))
            .feed(SCRIPT.as_bytes())
            .ok()
    }

    fn clone_of(&self, source: &str, name: &str) {
        self.ok(&format!("snapshot {source} {name}"));
        self.ok(&format!("clone {name} --name {name}"));
    }
}

#[test]
fn files_of_an_image_behave_and_a_clone_shows_the_result() {
    with_daemon(|node| {
        let (script, tree) = (node.write("posix.py", SCRIPT), node.path("tree"));
        sh(&format!(
            "python3 {script} make {tree}/t && cd {tree} &&
             for dir in bin lib lib64; do ln -s usr/$dir $dir; done && tar -cf {tree}.tar ."
        ));
        let layout = layout_of(node, "app", &format!("{tree}.tar"), "--config.cmd sh");
        node.ok(&format!("image import {layout} --name app"));
        node.ok("run -d --name source -v /usr:/usr:ro app sleep 1000");
        node.posix("source", "check /t");
        node.clone_of("source", "copy");
        assert_eq!(node.posix("copy", "show /t"), node.posix("source", "show /t"));
    });
}

#[test]
fn files_of_a_snapshot_on_the_host_image_behave() {
    with_daemon(|node| {
        node.ok("run -d --name maker host sleep 1000");
        node.posix("maker", "make /t");
        node.clone_of("maker", "source");
        node.posix("source", "check /t");
        node.clone_of("source", "copy");
        assert_eq!(node.posix("copy", "show /t"), node.posix("source", "show /t"));
    });
}

#[test]
fn files_on_a_duplicate_of_a_disk_behave() {
    on_xfs(|node| {
        node.start();
        node.ok("run -d --name maker host sleep 1000");
        node.posix("maker", "make /t");
        let too_large_to_copy = "head -c 9M /dev/zero >/large";
        node.exec("maker", too_large_to_copy);
        node.clone_of("maker", "source");
        node.posix("source", "check /t");
        node.exec("source", too_large_to_copy);
        node.clone_of("source", "copy");
        assert_eq!(node.posix("copy", "show /t"), node.posix("source", "show /t"));
        assert_eq!(
            sh(&format!("ls {}/images/layers/*/ext4", node.path("root"))).lines().count(),
            2
        );
        node.ok("rm --force maker source copy");
        node.ok("rm snapshot/copy snapshot/source");
    });
}

#[test]
fn the_machines_own_directories_are_renamed_in_place() {
    with_daemon(|node| {
        node.ok("run -d --name source host sleep 1000");
        let before = node.exec("source", "stat -c '%d %i' /usr/share; ls /usr/share");
        node.exec("source", r#"python3 -c 'import os; os.rename("/usr/share", "/usr/lib/moved")'"#);
        let show = "stat -c '%d %i' /usr/lib/moved; ls /usr/lib/moved; test ! -e /usr/share";
        assert_eq!(node.exec("source", show), before);
        node.clone_of("source", "copy");
        assert!(node.exec("copy", show).lines().skip(1).eq(before.lines().skip(1)));
    });
}

#[test]
fn kept_files_outlast_a_lost_monitor_and_a_copy_of_their_layers() {
    with_daemon(|node| {
        node.ok("run -d --name maker host sleep 999");
        node.posix("maker", "make /t");
        node.ok("snapshot maker made");
        node.ok("rm --force maker");
        let container = shell("main", "exec sleep 1000", json!({ "keepFiles": true }));
        node.pod("kept", json!({ "snapshotName": "made", "containers": [container] }));
        node.ready("kept");
        node.posix("kept", "check /t");
        let expected = node.posix("kept", "show /t");

        let layers = node.root.join("images/layers").display().to_string();
        node.stop();
        signal(parent_of(pid_of("sleep 1000").unwrap()), Signal::SIGKILL);
        eventually("it has ended", || pid_of("sleep 1000").is_none());
        // Every file handle changes, as on another disk. So does the skeleton of `host`.
        sh(&format!(
            "cp -a {layers} {layers}.new; rm -r {layers}; mv {layers}.new {layers}
             echo changed >/etc/protocols"
        ));
        node.start();
        node.until("kept", &format!("{FIRST}/restartCount"), 1);
        node.ready("kept");
        assert_eq!(node.exec("kept", "cat /etc/protocols"), "changed");
        assert_eq!(node.posix("kept", "show /t"), expected);
    });
}
