//! Snapshots on a root whose files can share blocks.

use serde_json::json;

use super::{MI, container, fill, pod};
use crate::support::{Node, eventually, on_xfs, require, sh};

impl Node {
    /// The number of snapshots' disks that are on a loop device.
    fn mounted_layers(&self) -> usize {
        let layers = self.root.join("images/layers");
        let files = sh("cat /sys/block/loop*/loop/backing_file 2>/dev/null || true");
        files.lines().filter(|file| file.contains(layers.to_str().unwrap())).count()
    }

    fn used_mebibytes(&self) -> u64 {
        let root = self.root.display();
        sh(&format!("sync -f {root}; df -m --output=used {root} | tail -1")).trim().parse().unwrap()
    }

    fn start_clone(&self, snapshot: &str, name: &str, script: &str) {
        let containers = [container("main", script)];
        let spec =
            json!({ "snapshotName": snapshot, "containers": containers, "restartPolicy": "Never" });
        self.declare(&pod(name, spec));
    }
}

#[test]
fn a_snapshot_is_of_one_instant_and_serves_clones_diffs_and_rollbacks_with_no_copy() {
    on_xfs(|node| {
        node.start();
        assert!(node.attempt("doctor").stdout().contains("they copy nothing"));
        // At any instant, `later` has the number that `earlier` has, or one less.
        let count =
            "n=0; while :; do n=$((n + 1)); echo $n >>/earlier; echo $n >>/later; sleep 0.01; done";
        let write = format!("{}; sync /file; rm /usr/bin/yes; ln /file /twin", fill("/file", 64));
        node.sh("run -d --name box host", &format!("{write}; echo up; {count}"));
        node.until_logged("box", "up");
        let before = node.used_mebibytes();
        node.ok("snapshot box saved");
        let sum = node.ok("exec box -- sha256sum /file");
        node.ok("rm --force box");
        eventually("nothing is mounted", || node.mounted_layers() == 0);

        node.start_clone("saved", "copy", "exec sleep 1000");
        node.ready("copy");
        assert!(node.used_mebibytes() < before + 20);
        assert_eq!(node.sh("exec copy --", "test ! -e /usr/bin/yes && sha256sum /file"), sum);
        let behind =
            node.sh("exec copy --", "echo $(($(cat /earlier | wc -l) - $(cat /later | wc -l)))");
        assert!(["0", "1"].contains(&behind.as_str()), "{behind}");
        assert_eq!(
            sh(&format!("grep -c {}/ /proc/self/mountinfo || true", node.root.display())).trim(),
            "0"
        );

        // Both layers are then duplicates of disks, and hard links have to hold across them.
        node.sh("exec copy --", "echo >/file; head -c 20M /dev/zero >/second; ln /second /other");
        node.ok("snapshot copy again");
        node.crash_and_start();
        node.ok("exec copy -- rm /second");
        node.ok("rollback copy again");
        assert_eq!(node.mounted_layers(), 2);
        assert_eq!(
            node.sh("exec copy --", "echo 1 >/second; cat /other; stat -c %s:%h /twin"),
            "1\n1:2"
        );
        assert_eq!(node.ok("diff copy again"), "C /other\nC /second");
        node.ok("rollback copy saved");
        assert_eq!(node.ok("exec copy -- sha256sum /file"), sum);
        node.ok("rm --force copy");
        eventually("nothing is mounted", || node.mounted_layers() == 0);
        node.ok("rm snapshot/again snapshot/saved");
    });
}

#[test]
fn an_ended_clone_keeps_no_disk_mounted_and_its_files_can_still_be_read() {
    on_xfs(|node| {
        node.start_with("--container-gc-period 100ms");
        node.ok("run -d --name box --user 100000 host sleep 1000");
        node.sh("exec box --", &format!("{}; echo kept >/tmp/small", fill("/tmp/file", 20)));
        node.ok("snapshot box saved");
        node.start_clone("saved", "copy", "stat -c %u /tmp/file");
        node.ended("copy");
        assert_eq!(node.ok("logs copy"), "100000");
        eventually("nothing is mounted", || node.mounted_layers() == 0);
        node.ok("cp copy:/tmp/small small");
        assert_eq!(node.read("small"), "kept\n");
        node.ok("rm --force box copy");
        node.ok("rm snapshot/saved");
    });
}

#[test]
fn forks_share_their_files_and_hibernate_on_them() {
    on_xfs(|node| {
        node.configure(&crate::hibernation::settings());
        node.start();
        let script =
            format!("{}; sync /file; cp /bin/sleep /; exec /sleep 1000 </file", fill("/file", 100));
        node.sh("run -d --name box host", &script);
        eventually("it sleeps", || crate::support::pid_of("/sleep 1000").is_some());
        let before = node.used_mebibytes();
        let forks = node.ok("fork box --count 3");
        assert!(node.used_mebibytes() < before + 40);
        assert_eq!(node.mounted_layers(), 1);
        for fork in forks.lines() {
            node.ok(&format!("pause --hibernate {fork}"));
        }
        node.crash_and_start();
        for fork in forks.lines() {
            node.ok(&format!("resume {fork}"));
            assert_eq!(
                node.ok(&format!("exec {fork} -- stat -Lc %s /proc/1/fd/0")),
                (100 * MI).to_string()
            );
            node.ok(&format!("rm --force {fork}"));
        }
        node.ok("rm --force box");
        node.ok(&format!("rm {}", node.ok("ls snapshots -q")));
    });
}

#[test]
fn the_space_to_overwrite_shared_blocks_is_kept_from_others() {
    on_xfs(|node| {
        node.start_with("--eviction-monitoring-period 100ms");
        node.idle("quiet", "box");
        node.sh("exec -n quiet box --", &format!("{}; sync /file", fill("/file", 250)));
        node.ok("snapshot -n quiet box saved");
        node.attempt("snapshot -n quiet box more").refused(&["not enough disk space", "quiet"]);
        for namespace in ["a", "b"] {
            node.idle(namespace, "hog");
            node.fill_up(namespace, "hog");
        }
        node.sh(
            "exec -n quiet box --",
            "dd if=/dev/zero of=/file bs=1M count=250 conv=notrunc,fsync 2>&1",
        );
        node.ok("gc");
        node.assert_nobody_was_hurt();
        node.ok("rm -n quiet snapshot/saved");
    });
}

#[test]
fn every_class_mounts_a_duplicate() {
    on_xfs(|node| {
        node.start();
        for class in ["runc", "crun", "runsc"] {
            require(class, class);
            node.ok(&format!(
                "run -d --name box --runtime {class} --network none --init host sleep 1000"
            ));
            let sum = node.sh("exec box --", &format!("{}; sha256sum /file", fill("/file", 20)));
            node.ok("snapshot box saved");
            node.ok("clone saved --name copy");
            assert_eq!(node.ok("exec copy -- sha256sum /file"), sum);
            assert_eq!(node.mounted_layers(), 1);
            node.ok("rm --force box copy");
            node.ok("rm snapshot/saved");
            eventually("nothing is mounted", || node.mounted_layers() == 0);
        }
    });
}
