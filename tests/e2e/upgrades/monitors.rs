//! Monitors outlive the program that they came from.

use std::{
    env, fs,
    io::{Read, Write},
    os::unix::net::{UnixListener, UnixStream},
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use nix::sys::signal::Signal;

use crate::support::{
    Node, eventually, manifests::FIRST, on_host, on_node, parent_of, pid_of, program, require, sh,
    signal,
};

/// Names an earlier `cubelet` to upgrade from, in place of a copy of this one.
const EARLIER: &str = "CUBELET_TEST_UPGRADE_FROM";
const CLASSES: [&str; 3] = ["builtin", "runc", "runsc"];

/// As a package manager does it: the name gets a new file, and the old one lives on unnamed.
fn install(node: &Node, binary: &Path) {
    fs::copy(binary, node.path("cubelet.new")).unwrap();
    fs::rename(node.path("cubelet.new"), node.path("cubelet")).unwrap();
}

fn start_installed(node: &mut Node) {
    let mut serve = Command::new(node.path("cubelet"));
    serve.arg("serve").arg("--root").arg(&node.root);
    node.start_as(serve);
}

#[test]
fn the_binary_is_replaced_under_running_sandboxes() {
    CLASSES[1..].iter().for_each(|class| drop(require(class, class)));
    on_host(|node| {
        install(node, &env::var_os(EARLIER).map_or_else(|| program("cubelet"), PathBuf::from));
        start_installed(node);
        for class in CLASSES {
            let flags = format!("--name {class} --runtime {class} --network none");
            let script = "echo up; until [ -e /tmp/end ]; do sleep 0.05; done; exit 7";
            node.sh(&format!("run -d {flags} --init --restart always host"), script);
            node.until_logged(class, "up");
        }
        node.write("gate/page", "served");
        let counter = "busybox httpd -p 80 -h /gate; i=0
            until [ -e /gate/open ]; do echo $((i += 1)); sleep 0.01; done; echo last $i; exit 23";
        node.sh("run -d --name counter -p 8080:80 -v ./gate:/gate host", counter);
        node.until_logged("counter", "1");
        node.ok("run -d --name frozen -m 64m host sleep 1000");
        node.ok("pause frozen");
        let (before, frozen) = (node.json("ls -o json"), pid_of("sleep 1000").unwrap());

        install(node, &program("cubelet"));
        assert_eq!(node.ok("run --rm host echo the old daemon goes on"), "the old daemon goes on");
        node.stop();
        assert_eq!(sh("curl -sS --noproxy '*' http://127.0.0.1:8080/page").trim(), "served");
        start_installed(node);

        let monitor = fs::read_link(format!("/proc/{}/exe", parent_of(frozen))).unwrap();
        assert_eq!(monitor, Path::new(&node.path("cubelet (deleted)")));
        let states = |all: serde_json::Value| -> Vec<_> {
            let all = all.as_array().unwrap().iter();
            all.map(|each| each.pointer(&format!("{FIRST}/state")).cloned()).collect()
        };
        assert_eq!(states(node.json("ls -o json")), states(before));
        assert_eq!(node.names("--state paused"), ["frozen"]);
        node.ok("resume frozen");
        node.ok("update frozen -m 128m");
        node.ok("cp gate/page frozen:/page");
        node.ok("snapshot frozen base");
        node.ok("clone base --name clone -- sleep 1001");
        assert_eq!(node.ok("exec clone -- cat /page"), "served");
        node.ok("rm --force clone");
        node.ok("rm snapshot/base");
        assert_eq!(pid_of("sleep 1000"), Some(frozen));

        // An old monitor starts the next run, too.
        for class in CLASSES {
            node.attempt(&format!("exec {class} -- touch /tmp/end"));
            node.until(class, &format!("{FIRST}/restartCount"), 1);
            node.until(class, &format!("{FIRST}/lastState/terminated/exitCode"), 7);
            assert_eq!(node.ok(&format!("exec {class} -- echo again")), "again");
        }
        node.write("gate/open", "");
        assert_eq!(node.ok("wait counter"), "23");
        let logs = node.ok("logs counter");
        let (numbers, last) = logs.rsplit_once("last ").unwrap();
        assert!(numbers.lines().eq(sh(&format!("seq {last}")).lines()), "output was lost");
    });
}

/// The path is too long for a socket's address.
fn monitor_socket(node: &Node, id: &str) -> PathBuf {
    let link = node.scratch.join("m");
    std::os::unix::fs::symlink(node.root.join("runtime/sandboxes").join(id), &link).unwrap();
    link.join("monitor.sock")
}

fn frame(version: u8, json: &str) -> Vec<u8> {
    [&[version, 0], &(json.len() as u32).to_le_bytes()[..], json.as_bytes()].concat()
}

#[test]
fn a_monitor_refuses_what_only_a_later_one_knows_and_goes_on() {
    on_node(|node| {
        let socket = monitor_socket(node, &node.ok("run -d --name old host sleep 1000"));
        for (request, words) in [
            (frame(2, r#""Shutdown""#), "protocol versions 1 and 2"),
            (frame(1, r#"{"Migrate":{}}"#), "older than the daemon"),
        ] {
            let (mut monitor, mut answer) = (UnixStream::connect(&socket).unwrap(), Vec::new());
            monitor.write_all(&request).unwrap();
            // It hangs up with the request unread, which ends the answer with a reset.
            let _ = monitor.read_to_end(&mut answer);
            let answer = String::from_utf8_lossy(&answer);
            assert!(answer.contains(words), "{answer}");
        }
        assert_eq!(node.ok("exec old -- echo alive"), "alive");
    });
}

#[test]
fn a_sandbox_with_a_monitor_of_a_later_protocol_is_left_alone() {
    on_node(|node| {
        let socket = monitor_socket(node, &node.ok("run -d --name new host sleep 1000"));
        let (pid, aside) = (pid_of("sleep 1000").unwrap(), socket.with_extension("aside"));
        node.stop();
        fs::rename(&socket, &aside).unwrap();
        let later = UnixListener::bind(&socket).unwrap();
        thread::spawn(move || {
            for mut daemon in later.incoming().flatten() {
                let _ = daemon.write_all(&frame(2, r#""Done""#));
                let _ = daemon.read_to_end(&mut Vec::new());
            }
        });

        node.start();
        node.until("new", "/status/phase", "Unknown");
        assert!(node.ok("events new").contains("protocol versions 1 and 2"));
        node.ok("gc");
        assert_eq!(pid_of("sleep 1000"), Some(pid));

        fs::rename(&aside, &socket).unwrap();
        eventually("it is adopted", || node.attempt("exec new -- true").code == Some(0));
        signal(pid, Signal::SIGKILL);
        assert_eq!(node.ok("wait new"), "137");
    });
}
