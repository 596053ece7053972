//! Snapshots, clones and exports.

use std::fs;

use serde_json::json;

use super::{Freezer, own, text};
use crate::support::{
    Node, Run, eventually,
    manifests::{IDLE, assert_contains, shell, with_daemon},
    require, sh,
};

const CHANGES: &str = r#"set -e; rm /usr/bin/awk /etc/shells; rm -r /etc/ssl; mkdir /etc/ssl /work; cd /work
    echo 1 >first; ln first second; ln -s /etc/passwd link; chown -h 7:8 link; mkfifo pipe
    cp /bin/true setid; chown 1000:1001 setid; chmod 6750 setid; cp /bin/true capable
    python3 -c 'import os, struct
os.setxattr("first", "user.note", b"kept")
os.setxattr("capable", "security.capability", struct.pack("<5I", 0x2000001, 1 << 10, 0, 0, 0))'"#;

const DESCRIBE: &str = r#"ls /usr/bin/awk /etc/shells /etc/ssl 2>&1; cd /work
    stat -c '%N %A %u:%g %h %s %y' *; python3 -c 'import os
print([(name, os.getxattr(it, name)) for it in ("first", "capable") for name in os.listxattr(it)])'"#;

fn disk_used(node: &Node) -> u64 {
    sh(&format!("du -sxm {}/images | cut -f1", node.root.display())).trim().parse().unwrap()
}

#[test]
fn clones_have_the_files_of_that_moment_and_are_independent() {
    with_daemon(|node| {
        node.ok(&format!(
            "run -d --name source -l app=a -p 8080:80 -v {}:/host host sleep 1000",
            node.path("host")
        ));
        node.exec("source", CHANGES);
        node.exec("source", "echo memory >/dev/shm/file; echo volume >/host/file");
        let expected = node.exec("source", DESCRIBE);
        assert_contains(
            &expected,
            &["No such file", "-rwsr-s--- 1000:1001", "user.note", "security.capability"],
        );
        assert_eq!(node.ok("snapshot source saved"), "saved");
        node.exec("source", "echo later >>/work/first; rm /host/file");

        node.crash_and_start();
        let one = node.ok("clone saved");
        let two = node.json("clone snapshot/saved --name two -l copy=2 -o json");
        assert_eq!(node.exec(&one, DESCRIBE), expected);
        node.exec(&one, "test ! -e /dev/shm/file -a ! -e /host/file && rm -r /work");
        node.ok("rm --force source");
        assert_eq!(node.exec("two", DESCRIBE), expected);
        assert_eq!(node.exec("two", "hostname; cat /etc/hostname"), "two\ntwo");
        assert_eq!(node.names("-l app=a,copy=2"), ["two"]);
        assert_ne!(two["ports"][0]["hostPort"], 8080);
        assert_ne!(two["ip"], node.inspect(&one)["status"]["podIP"]);
    });
}

#[test]
fn a_snapshot_is_of_one_instant_in_all_containers() {
    with_daemon(|node| {
        // Each writes a number, and then has the other write the same.
        let put = "echo $n >/tmp/n; mv /tmp/n /count";
        let leader = format!(
            "mkfifo /p/go /p/done; exec 3<>/p/go 4<>/p/done; n=0
             while :; do n=$((n + 1)); {put}; echo $n >&3; read _ <&4; done"
        );
        let follower = format!(
            "until [ -p /p/done ]; do sleep 0.02; done; exec 3<>/p/go 4<>/p/done
             while read n <&3; do {put}; echo >&4; done"
        );
        let busy = |name, script: &str| {
            let script = format!(
                "[ -e /count ] && exec sleep 1000; head -c 32M /dev/zero >/large; {script}"
            );
            shell(name, &script, json!({ "volumeMounts": [{ "name": "p", "mountPath": "/p" }] }))
        };
        let containers = [busy("leader", &leader), busy("follower", &follower)];
        node.pod(
            "busy",
            json!({ "containers": containers, "volumes": [{ "name": "p", "emptyDir": {} }] }),
        );
        node.ready("busy");
        let count = |name: &str, container: &str| -> u64 {
            node.attempt(&format!("exec -c {container} {name} -- cat /count"))
                .stdout()
                .trim()
                .parse()
                .unwrap_or(0)
        };
        let mut last = 0;
        for _ in 0..4 {
            eventually("it goes on", || count("busy", "follower") > last + 5);
            let clone = node.ok(&format!("clone {}", node.ok("snapshot busy")));
            let (leader, follower) = (count(&clone, "leader"), count(&clone, "follower"));
            assert!(
                follower > last && (follower..=follower + 1).contains(&leader),
                "{leader} {follower}"
            );
            last = leader;
        }
    });
}

#[test]
fn a_clone_copies_nothing_and_a_long_chain_still_mounts() {
    with_daemon(|node| {
        let mut link = node.ok("run -d --network none host sleep 1000");
        node.exec(&link, "head -c 64M /dev/urandom >/large; mkdir /steps; touch /steps/0");
        let sum = node.exec(&link, "cksum </large");
        for step in 1..=40 {
            node.exec(&link, &format!("mv /steps/* /steps/{step}; echo {step} >>/usr/log"));
            node.ok(&format!("snapshot {link} step-{step}"));
            let next = node.ok(&format!("clone step-{step}"));
            node.ok(&format!("rm --force {}", std::mem::replace(&mut link, next)));
            if step > 1 {
                node.ok(&format!("rm snapshot/step-{}", step - 1));
            }
        }
        assert_eq!(
            node.exec(&link, "cksum </large; ls /steps; wc -l </usr/log"),
            format!("{sum}\n40\n40")
        );
        eventually("the large file is stored once", || disk_used(node) < 90);
        node.ok(&format!("rm --force {link} snapshot/step-40"));
        eventually("the chain is gone", || node.snapshot_layers() == 0);
    });
}

#[test]
fn what_clones_rest_on_is_not_deleted_and_expires_after_them() {
    with_daemon(|node| {
        node.import_busybox("base");
        node.ok("run -d --name source base sleep 1000");
        node.exec("source", "head -c 1048576 /dev/urandom >/file");
        node.ok("snapshot source kept -l keep=yes");
        node.ok("snapshot source brief --ttl 1h");
        node.ok("rm --force source");
        assert_contains(
            &node.ok("ls snapshots"),
            &["kept", "brief", "Ready", "source", "1.0", "MiB", "1h"],
        );
        assert_eq!(node.names("snapshots -l keep"), ["kept"]);
        node.attempt("image rm base").refused(&["snapshot", "is based on it"]);

        node.ok("clone kept --name one");
        node.attempt("rm snapshot/kept").refused(&["sandbox one is based on snapshot/kept"]);
        node.ok("clone kept --name two");
        node.ok("clone brief --name three");
        let expired = json!({ "sandboxName": "source", "ttlSeconds": 0 });
        node.apply(own("SandboxSnapshot", "brief", expired));
        node.attempt("clone brief").refused(&["brief", "expired"]);
        node.crash_and_start();
        assert_eq!(node.exec("three", "wc -c </file"), "1048576");
        assert_eq!(node.names("snapshots"), ["brief", "kept"]);
        node.ok("rm --force three");
        eventually("the expired one goes", || node.names("snapshots") == ["kept"]);

        node.ok("rm --force one two snapshot/kept");
        eventually("their files go", || node.snapshot_layers() == 0);
        eventually("the image is free", || node.attempt("image rm base").code == Some(0));
    });
}

#[test]
fn collection_spares_what_a_snapshot_rests_on() {
    with_daemon(|node| {
        node.stop();
        node.configure("node: {imageMaximumGCAge: 1ms, imageMinimumGCAge: 0s}");
        node.start();
        for name in ["base", "unused"] {
            node.import_busybox(name);
        }
        node.ok("run -d --name source --ephemeral-storage 32m base sleep 1000");
        node.exec("source", "echo kept >/file");
        node.ok("snapshot source saved");
        node.ok("rm --force source");
        node.ok("image unpin base unused");
        node.crash_and_start();
        node.ok("gc");
        let images = node.ok("image ls");
        assert!(images.contains("base") && !images.contains("unused"), "{images}");
        assert_eq!(node.exec(&node.ok("clone saved --name copy"), "cat /file"), "kept");

        node.ok("rm --force copy snapshot/saved");
        eventually("the image is collected", || {
            node.ok("gc");
            !node.ok("image ls").contains("base")
        });
    });
}

#[test]
fn a_paused_or_ended_sandbox_is_saved_as_it_is() {
    with_daemon(|node| {
        node.ok("run -d --name nap host sleep 1001");
        let freezer = Freezer::of("sleep 1001");
        node.exec("nap", "echo paused >/file");
        node.ok("pause nap");
        node.ok("snapshot nap napping");
        assert!(freezer.is_frozen() && node.names("--state paused") == ["nap"]);
        assert_eq!(node.exec(&node.ok("clone napping"), "cat /file"), "paused");

        node.sh("run --name job host", "echo built >>/file");
        node.ended("job");
        node.crash_and_start();
        node.ok("snapshot job built");
        node.ok("clone built --name reader -- cat /file");
        node.ended("reader");
        assert_eq!(node.ok("logs reader"), "built");
    });
}

#[test]
fn a_manifest_declares_a_snapshot_and_a_pod_that_restarts_from_it() {
    with_daemon(|node| {
        let probe = json!({ "exec": { "command": ["test", "-e", "/file"] }, "periodSeconds": 1 });
        let first =
            shell("main", &format!("echo 1 >/file; {IDLE}"), json!({ "readinessProbe": probe }));
        node.pod("source", json!({ "containers": [first] }));
        node.apply(own("SandboxSnapshot", "saved", json!({ "sandboxName": "source" })));
        let second = shell("main", "cat /file >>/host/seen; echo 2 >/file", json!({}));
        node.pod("copy", json!({ "containers": [second], "snapshotName": "saved" }));
        assert_eq!(node.ready("snapshot/saved")["status"]["phase"], "Ready");
        node.until_written("seen", "1\n1\n");
    });
}

#[test]
fn a_crash_in_the_middle_leaves_no_half_snapshot_and_nothing_frozen() {
    with_daemon(|node| {
        node.ok("run -d --name source host sleep 1001");
        let freezer = Freezer::of("sleep 1001");
        node.exec("source", "mkdir /many; cd /many; seq 20000 | xargs touch");
        let caller = node.spawn_cubelet("snapshot source cut");
        while !(freezer.is_frozen() && node.snapshot_layers() > 0) {
            assert!(!caller.is_finished(), "the snapshot was not seen being taken");
        }
        node.crash();
        caller.join().unwrap().refused(&["daemon"]);
        assert!(freezer.is_frozen());

        node.start();
        eventually("it is thawed", || {
            !freezer.is_frozen() && node.names("--state running") == ["source"]
        });
        eventually("the half is gone", || {
            node.names("snapshots").is_empty() && node.snapshot_layers() == 0
        });
        node.ok("snapshot source cut");
        node.crash_and_start();
        assert_eq!(node.exec(&node.ok("clone cut"), "ls /many | wc -l"), "20000");
    });
}

#[test]
fn requests_that_come_while_it_is_frozen_wait_their_turn() {
    with_daemon(|node| {
        node.ok("run -d --name source -m 256m host sleep 1001");
        let freezer = Freezer::of("sleep 1001");
        node.exec("source", "mkdir /many; cd /many; seq 5000 | xargs touch");
        let during_a_snapshot = |name: &str, requests: &[&str]| {
            let taker = node.spawn_cubelet(&format!("snapshot source {name}"));
            while !freezer.is_frozen() && !taker.is_finished() {}
            let callers: Vec<_> = requests.iter().map(|words| node.spawn_cubelet(words)).collect();
            callers.into_iter().for_each(|caller| drop(caller.join().unwrap().ok()));
            taker.join().unwrap()
        };
        let requests = [
            "exec source -- true",
            "update source -m 128m",
            "snapshot source twin",
            "resume source",
        ];
        during_a_snapshot("first", &requests).ok();
        assert!(!freezer.is_frozen());
        during_a_snapshot("second", &["pause source"]).ok();
        assert!(freezer.is_frozen() && node.names("--state paused") == ["source"]);
        node.ok("resume source");

        // A delete may win, but then no half of the snapshot stays.
        let was_taken = during_a_snapshot("last", &["rm --force source"]).code == Some(0);
        let names = node.names("snapshots");
        assert_eq!(names.len(), 3 + usize::from(was_taken), "{names:?}");
        for name in names {
            assert_eq!(node.exec(&node.ok(&format!("clone {name}")), "ls /many | wc -l"), "5000");
        }
    });
}

#[test]
fn podman_runs_an_export() {
    require("podman", "podman");
    require("runc", "runc");
    with_daemon(|node| {
        node.import_busybox("base");
        let script = "if [ -e file ]; then echo $WORD $(cat file) $(stat -c %u file); ls /bin/vi; \
                      else exec sleep 1000; fi 2>&1; true";
        node.sh("run -d --name source -e WORD=hello -w /tmp -u app base", script);
        eventually("it sleeps", || crate::support::pid_of("sleep 1000").is_some());
        node.exec("source", "echo there >file");
        node.ok("exec -u 0 source -- rm /bin/vi");
        node.ok("snapshot source saved");
        node.ok("export saved saved.tar");
        let expected = "hello there 1234\nls: /bin/vi: No such file or directory";

        let piped = node.attempt("export saved - --name copy:1").bytes;
        node.command("image import -").feed(&piped).ok();
        assert_eq!(node.ok("run --rm copy:1"), expected);

        // Podman's mounts and files under /run stay in a namespace of its own.
        let (config, root) =
            (node.write("containers.conf", cubelet_test_host::PODMAN_CONFIG), node.path("podman"));
        let podman = format!("podman --root {root} --runroot /run/podman --storage-driver overlay");
        let said = sh(&format!(
            "CONTAINERS_CONF={config} unshare -m sh -ec 'mount -t tmpfs run /run
             {podman} load -q -i {} >/dev/null
             {podman} run --rm --pull never --network none --cgroup-parent /podman saved'
             find /sys/fs/cgroup -depth -type d -path '*/podman*' -exec rmdir {{}} + || true",
            node.path("saved.tar")
        ));
        assert_eq!(said.trim(), expected);
    });
}

#[test]
fn bad_requests_get_a_clear_answer_and_lose_nothing() {
    with_daemon(|node| {
        node.ok("run -d --name source host sleep 1000");
        let id = text(&node.json("snapshot source saved -o json")["metadata"]["uid"]);
        node.pod("waiting", json!({ "containers": [shell("main", IDLE, json!({ "image": "absent", "imagePullPolicy": "Never" }))] }));
        node.write("precious", "old");
        for (words, said) in [
            ("snapshot ghost other", "ghost"),
            ("snapshot source saved", "already exists"),
            ("snapshot source no/name", "no/name"),
            ("snapshot source other --ttl soon", "--ttl"),
            ("snapshot waiting other", "has not started"),
            ("clone ghost", "ghost"),
            ("clone saved -n elsewhere", "saved"),
            ("clone saved --name source", "source"),
            ("clone pod/source", "neither a snapshot nor a template"),
            ("clone saved -- /no/such/program", "/no/such/program"),
            ("export ghost new.tar", "ghost"),
            ("export saved precious", "host cannot be exported"),
            ("export saved new.tar -c other", "it has main"),
            ("export saved no/such/file", "cannot write no/such/file"),
        ] {
            node.attempt(words).refused(&[said]);
        }
        assert_eq!(node.names(""), ["source", "waiting"]);
        assert_eq!(node.ok("ls snapshots -q"), "snapshot/saved");
        assert_eq!(node.inspect("snapshot/saved")["metadata"]["uid"], id);
        assert!(node.read("precious") == "old" && !fs::exists(node.path("new.tar")).unwrap());
    });
}
