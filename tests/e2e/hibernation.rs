//! Saving a sandbox with its memory: hibernation, forks and rollbacks.

use std::{
    collections::BTreeSet,
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
};

use cubelet_test_host::criu;
use serde_json::json;

use crate::support::{
    Node, Run, eventually,
    manifests::{FIRST, assert_contains},
    on_disk, on_host, sh,
};

/// Answers each line on the sandbox's own address with a value that only its memory has, and a count.
pub(crate) const SERVER: &str = r#"exec python3 -c '
import os, socket, threading
secret, count, held = os.urandom(8).hex(), 0, os.urandom(20 << 20)
def serve(peer):
    global count
    try:
        for _ in peer.makefile():
            count += 1
            peer.send(f"{secret} {count}\n".encode())
    finally:
        open("/tmp/closed", "w")
listener = socket.create_server((socket.gethostbyname(socket.gethostname()), 80))
print("ready", flush=True)
while True:
    threading.Thread(target=serve, args=listener.accept()[:1]).start()
'"#;

pub(crate) fn settings() -> String {
    format!("runtime: {{criu: {}}}\n", criu().display())
}

pub(crate) fn with_criu(more: &str, test: impl FnOnce(&mut Node)) {
    on_host(|node| {
        node.configure(&(settings() + more));
        node.start();
        test(node);
    });
}

pub(crate) fn start_server(node: &Node, flags: &str) {
    node.sh(&format!("run -d --name one -p 8080:80 {flags} host"), SERVER);
    node.until_logged("one", "ready");
}

pub(crate) fn servers() -> usize {
    sh("pgrep -x python3 || true").lines().count()
}

pub(crate) fn ask_on(mut stream: &TcpStream) -> String {
    stream.write_all(b"\n").unwrap();
    BufReader::new(stream).lines().next().unwrap().unwrap()
}

pub(crate) fn ask() -> String {
    ask_on(&TcpStream::connect("127.0.0.1:8080").unwrap())
}

/// Asks a sandbox whose server is on another address than the first.
pub(crate) fn ask_inside(node: &Node, name: &str) -> String {
    let script = "exec 3<>/dev/tcp/$(hostname)/80; echo >&3; head -n1 <&3";
    node.command(&format!("exec {name} -- bash -c")).arg(script).finish().ok()
}

pub(crate) fn next(answer: &str) -> String {
    let (secret, count) = answer.split_once(' ').unwrap();
    format!("{secret} {}", count.parse::<u32>().unwrap() + 1)
}

#[test]
fn a_hibernated_sandbox_holds_nothing_and_goes_on_under_another_address_and_daemon() {
    with_criu("engine: {maxSandboxes: 1}", |node| {
        start_server(node, "--init");
        let connection = TcpStream::connect("127.0.0.1:8080").unwrap();
        let before = (ask_on(&connection), node.inspect("one")["status"]["podIP"].clone());
        node.ok("pause --hibernate one");
        assert_contains(&node.ok("ls"), &["Paused(Hibernated)"]);
        assert_eq!(node.inspect("one")["status"]["podIP"], json!(null));
        assert_eq!(servers(), 0);
        drop(TcpListener::bind("0.0.0.0:8080").unwrap());

        // Its place is free, and it has to wait for one.
        node.ok("run -d --name two host sleep 1000");
        assert_contains(&node.attempt("resume one").stderr, &["raise maxSandboxes"]);
        node.ok("pause --hibernate two");
        node.stop();
        node.assert_host_is_clean();
        // As after a reboot, CRIU has to probe the kernel again.
        std::fs::remove_dir_all(node.root.join("runtime/criu")).unwrap();
        node.configure(&(settings() + "network: {subnet: 10.77.0.0/16}"));
        node.start();

        node.ok("resume one");
        assert_ne!(node.inspect("one")["status"]["podIP"], before.1);
        // The old connection was to the outside, and its thread has seen it end.
        eventually("it is closed", || {
            node.attempt("exec one -- test -e /tmp/closed").code == Some(0)
        });
        assert_eq!(ask(), next(&before.0));
        node.until("one", &format!("{FIRST}/restartCount"), 0);
        assert_eq!(node.ok("logs one"), "ready");
    });
}

#[test]
fn rounds_of_hibernation_clones_and_rollbacks_keep_the_memory_and_leak_nothing() {
    with_criu("", |node| {
        start_server(node, "--init -m 128m");
        let rounds: u32 = std::env::var("CUBELET_TEST_ROUNDS").map_or(3, |it| it.parse().unwrap());
        let mut last = ask();
        for round in 0..rounds {
            node.ok("pause --hibernate one");
            node.ok("resume one");
            assert_eq!(next(&std::mem::replace(&mut last, ask())), last);
            node.ok(&format!("snapshot --memory one s{round}"));
            node.ok(&format!("clone s{round} --name copy"));
            assert_eq!(ask_inside(node, "copy"), next(&last));
            ask();
            node.ok(&format!("rollback one s{round}"));
            if round > 0 {
                node.ok(&format!("rm snapshot/s{}", round - 1));
            }
            assert_eq!(next(&std::mem::replace(&mut last, ask())), last);
            node.ok("rm --force copy");
        }
        let used = || node.json("stats -o json one")[0]["disk"]["bytes"].as_u64().unwrap();
        eventually("the checkpoint is removed", || used() < 10 << 20);
        node.ok("rm --force one");
        node.ok(&format!("rm snapshot/s{}", rounds - 1));
    });
}

#[test]
fn a_sandbox_that_cannot_hibernate_stays_paused_shows_why_and_goes_on() {
    with_criu("engine: {maxHibernated: 1}", |node| {
        start_server(node, "--ephemeral-storage 16m");
        let before = ask();
        let stays_paused = |cause: &str| {
            assert_contains(
                &node.attempt("pause --hibernate one").stderr,
                &["stays paused", cause],
            );
            assert_contains(&node.ok("ls"), &["Paused(NotHibernated)"]);
            assert_contains(&node.inspect("one")["status"]["message"].to_string(), &[cause]);
            node.ok("resume one");
        };
        stays_paused("No space left");
        node.ok("run -d --name two host sleep 1000");
        node.ok("pause --hibernate two");
        stays_paused("raise maxHibernated");
        assert_eq!(ask(), next(&before));
        // The half that was saved has gone.
        eventually("there is room", || {
            node.script("exec one --", "head -c 8000000 /dev/zero >/tmp/file")
                .status()
                .unwrap()
                .success()
        });
    });
}

#[test]
fn without_criu_a_hibernation_is_a_pause_that_says_so() {
    on_host(|node| {
        node.configure("runtime: {criu: ''}");
        node.start();
        node.ok("run -d --name one host sleep 1000");
        node.ok("update one --shutdown-after 0 --shutdown-policy hibernate");
        node.until("one", "/status/reason", "NotHibernated");
        assert_contains(&node.inspect("one")["status"]["message"].to_string(), &["CRIU 4.2"]);
        node.ok("resume one");
        node.ok("exec one -- true");
    });
}

#[test]
fn a_failed_resume_keeps_the_memory_and_the_files_can_start_alone() {
    with_criu("", |node| {
        start_server(node, "");
        let before = ask();
        node.sh("exec one --", "echo kept >/tmp/file");
        node.ok("pause --hibernate one");
        let port = TcpListener::bind("0.0.0.0:8080").unwrap();
        assert_contains(&node.attempt("resume one").stderr, &["8080"]);
        assert_contains(&node.ok("ls"), &["Paused(FailedResume)"]);
        drop(port);
        node.ok("resume one");
        assert_eq!(ask(), next(&before));

        node.ok("pause --hibernate one");
        node.stop();
        node.configure("runtime: {criu: ''}");
        node.start();
        assert_contains(&node.attempt("resume one").stderr, &["CRIU", "--discard-memory"]);
        node.ok("resume --discard-memory one");
        assert_eq!(node.ok("exec one -- cat /tmp/file"), "kept");
        node.until("one", &format!("{FIRST}/restartCount"), 1);
    });
}

#[test]
fn a_hibernated_sandbox_outlasts_a_drain_and_can_be_snapshotted_and_removed() {
    with_criu("", |node| {
        start_server(node, "");
        let before = ask();
        node.sh("exec one --", "echo kept >/tmp/file");
        node.ok("update one --shutdown-after 0 --shutdown-policy hibernate");
        node.until("one", "/status/hibernated", true);
        node.ok("drain");
        node.ok("drain --undo");
        node.ok("snapshot one saved");
        node.ok("clone saved --name copy -- sleep 1000");
        assert_eq!(node.ok("exec copy -- cat /tmp/file"), "kept");
        node.ok("resume one");
        assert_eq!(ask(), next(&before));
        node.ok("pause --hibernate one");
        node.ok("rm --force one copy");
        node.ok("rm snapshot/saved");
    });
}

#[test]
fn each_fork_goes_on_alone_with_its_own_address_and_user_ids() {
    with_criu("", |node| {
        start_server(node, "");
        let connection = TcpStream::connect("127.0.0.1:8080").unwrap();
        let before = ask_on(&connection);
        node.sh("exec one --", "echo old >/dev/shm/file");
        let forks = node.ok("fork one --count 3");
        assert_eq!(ask_on(&connection), next(&before));
        let mut identities = BTreeSet::new();
        for name in forks.lines().chain(["one"]) {
            identities.insert(node.sh(&format!("exec {name} --"), "hostname -i"));
            identities.insert(node.sh(&format!("exec {name} --"), "cat /proc/1/uid_map"));
            assert_eq!(
                node.sh(&format!("exec {name} --"), "cat /dev/shm/file; echo new >/dev/shm/file"),
                "old"
            );
        }
        assert_eq!(identities.len(), 8);
        forks.lines().for_each(|name| assert_eq!(ask_inside(node, name), next(&before)));
        node.ok(&format!("rm --force {}", forks.replace('\n', " ")));
        node.ok(&format!("rm snapshot/{}", node.names("snapshots").concat()));
    });
}

#[test]
fn a_hibernated_sandboxs_snapshot_has_its_memory_unless_a_clone_has_another_command() {
    with_criu("", |node| {
        start_server(node, "");
        let before = ask();
        node.ok("pause --hibernate one");
        node.ok("snapshot --memory one saved");
        node.ok("rm one");
        let size = node.json("ls snapshots -o json")[0]["status"]["sizeBytes"].as_u64().unwrap();
        assert!(size > 20 << 20, "{size}");
        node.ok("clone saved --name whole");
        assert_eq!(ask_inside(node, "whole"), next(&before));
        node.ok("clone saved --name files -- sleep 1000");
        assert_eq!(servers(), 1);
        node.ok("rm --force whole files");
        node.ok("rm snapshot/saved");
    });
}

#[test]
fn a_snapshots_memory_needs_no_room_on_the_sandboxs_disk_or_beside_the_images() {
    on_disk("root/images", "216M", |node| {
        node.configure(&settings());
        node.start();
        let script = "python3 -c 'import os, time
held = os.urandom(220 << 20); print(\"ready\", flush=True); time.sleep(1000)'";
        node.sh("run -d --name one --ephemeral-storage 16m host", script);
        node.until_logged("one", "ready");
        node.ok("snapshot --memory one saved");
        node.ok("clone saved --name copy");
        assert_eq!(servers(), 2);
        let space = node.json("df -o json");
        let mut totals = space["totals"].as_array().unwrap().iter();
        let memory = totals.find(|it| it["name"] == "snapshotMemory").unwrap();
        assert!(memory["bytes"].as_u64().unwrap() > 220 << 20, "{memory}");
        node.ok("rm --force one copy");
        node.ok("rm snapshot/saved");
    });
}

#[test]
fn a_checkpoint_far_larger_than_the_memory_in_use_is_bounded_by_the_sandboxs_disk() {
    let shared_pages = "python3 -c 'import os, time
held = os.urandom(20 << 20)
if all(os.fork() for _ in range(20)): print(\"ready\", flush=True)
time.sleep(1000)'";
    let linked_files = "cd /dev/shm; head -c 20000000 /dev/urandom >file
                        for it in $(seq 20); do ln file $it; done; echo ready; sleep 1000";
    with_criu("", |node| {
        for script in [shared_pages, linked_files] {
            node.sh("run -d --name one --ephemeral-storage 16m host", script);
            node.until_logged("one", "ready");
            node.attempt("snapshot --memory one saved").refused(&["space left"]);
            node.ok("exec one -- true");
            node.ok("rm --force one");
        }
        node.sh("run -d --name one host", shared_pages);
        node.until_logged("one", "ready");
        node.ok("snapshot --memory one saved");
        node.ok("clone saved --name copy");
        assert_eq!(servers(), 42);
        node.ok("rm --force one copy");
        node.ok("rm snapshot/saved");
    });
}

#[test]
fn a_checkpoint_with_one_changed_byte_is_refused() {
    with_criu("", |node| {
        start_server(node, "");
        let before = ask();
        node.ok("snapshot --memory one saved");
        for name in ["pages-1.img", "files.img"] {
            let path = sh(&format!("echo {}/checkpoints/*/state/criu/{name}", node.root.display()));
            let whole = std::fs::read(path.trim()).unwrap();
            let mut changed = whole.clone();
            changed[whole.len() / 2] ^= 1;
            std::fs::write(path.trim(), changed).unwrap();
            node.attempt("clone saved").refused(&["damaged", name, "checksum"]);
            assert_eq!(servers(), 1);
            std::fs::write(path.trim(), whole).unwrap();
        }
        node.ok("clone saved --name copy");
        assert_eq!(ask_inside(node, "copy"), next(&before));
        node.ok("rm --force copy");
        node.ok("rm snapshot/saved");
    });
}

#[test]
fn a_hibernated_sandboxs_disk_is_unmounted_until_its_resume() {
    with_criu("node: {containerGCPeriod: 100ms}", |node| {
        start_server(node, "");
        let (before, id) = (ask(), node.inspect("one")["metadata"]["uid"].clone());
        let is_attached = || sh("losetup --list --output BACK-FILE").contains(id.as_str().unwrap());
        assert!(is_attached());
        node.ok("pause --hibernate one");
        eventually("its loop device is free", || !is_attached());
        node.ok("resume one");
        assert_eq!(ask(), next(&before));
    });
}

#[test]
fn the_doctor_tries_a_round_trip() {
    on_host(|node| {
        node.configure(&settings());
        assert_contains(
            &node.attempt("doctor --config config.yaml").stdout(),
            &["hibernates and resumes"],
        );
    });
}
