//! Sandboxes that hibernate by themselves, and wake when they are used.

use std::{
    io::{BufRead, BufReader},
    net::TcpStream,
    process::Stdio,
};

use crate::{
    hibernation::{SERVER, ask_inside, ask_on, next, servers, with_criu},
    support::{Node, Run, eventually, manifests::assert_contains},
};

const OFTEN: &str = "node: {evictionMonitoringPeriod: 100ms}\n";

fn start_server(node: &Node, name: &str, flags: &str) {
    node.sh(&format!("run -d --init --name {name} {flags} host"), SERVER);
    node.until_logged(name, "ready");
}

fn until_idle(node: &Node, name: &str) {
    node.until(name, "/status/hibernated", true);
}

fn times_hibernated(node: &Node, name: &str) -> usize {
    node.ok(&format!("events {name}")).matches(" Hibernated ").count()
}

#[test]
fn a_command_a_copy_and_a_connection_each_wake_an_idle_sandbox() {
    with_criu(OFTEN, |node| {
        start_server(node, "one", "--hibernate-after-idle 1");
        let first = ask_inside(node, "one");
        until_idle(node, "one");
        eventually("its memory is free", || servers() == 0);
        assert_contains(&node.ok("ls"), &["1/1", "Running(Hibernated)"]);
        let second = ask_inside(node, "one");
        assert_eq!(second, next(&first));

        until_idle(node, "one");
        node.stop();
        node.start();
        node.ok("cp one:/etc/hostname copied");
        assert_eq!(std::fs::read_to_string(node.path("copied")).unwrap().trim(), "one");

        let mut forward = node.command("port-forward one 8080:80");
        let mut forward = forward.stdout(Stdio::piped()).spawn().unwrap();
        BufReader::new(forward.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        until_idle(node, "one");
        assert_eq!(ask_on(&TcpStream::connect("127.0.0.1:8080").unwrap()), next(&second));
        forward.kill().unwrap();
        forward.wait().unwrap();

        // A pause is not undone by a use.
        until_idle(node, "one");
        node.ok("pause one");
        assert_contains(&node.attempt("exec one -- true").stderr, &["is paused"]);
        node.ok("resume one");
    });
}

#[test]
fn a_sandbox_that_works_waits_or_is_called_stays_awake_while_its_idle_neighbour_hibernates() {
    with_criu(&format!("{OFTEN}engine: {{hibernateAfterIdleSeconds: 2}}"), |node| {
        let listener = std::net::TcpListener::bind("0.0.0.0:7000").unwrap();
        node.sh("run -d --name works --cpus 0.2 host", "while :; do :; done");
        node.ok("run -d --name never --hibernate-after-idle 0 host sleep 1000");
        node.ok("run -d --name published -p 8080:80 host sleep 1000");
        node.ok("run -d --name called host sleep 1000");
        let mut call = node.command("exec called -- sleep 1000").spawn().unwrap();
        let address = node.inspect("works")["status"]["podIP"].as_str().unwrap().to_owned();
        let gateway = format!("{}.1", address.rsplit_once('.').unwrap().0);
        let script = format!("exec 3<>/dev/tcp/{gateway}/7000; read <&3");
        let mut waits =
            node.command(&format!("run -d --name waits --allow {gateway}:7000 host bash -c"));
        waits.arg(script).finish().ok();
        let (connection, _) = listener.accept().unwrap();

        node.ok("run -d --name idle host sleep 1000");
        for _ in 0..2 {
            node.ok("exec idle -- true");
            until_idle(node, "idle");
        }
        for name in ["works", "never", "published", "called", "waits"] {
            assert_eq!(times_hibernated(node, name), 0, "{name}");
        }
        assert!(times_hibernated(node, "idle") >= 2);
        drop(connection);
        call.kill().unwrap();
        call.wait().unwrap();
        let refused = node.attempt("update published --hibernate-after-idle 5");
        assert_contains(&refused.stderr, &["hibernateAfterIdleSeconds", "host port"]);
    });
}

#[test]
fn an_idle_sandbox_that_cannot_be_saved_goes_on_and_one_that_is_stopped_gets_its_signal() {
    with_criu(OFTEN, |node| {
        start_server(node, "full", "--hibernate-after-idle 1 --ephemeral-storage 16m");
        let script = "trap 'echo bye >/out/said; exit 0' TERM; sleep 1000 & wait";
        std::fs::create_dir(node.path("out")).unwrap();
        let flags = format!("--hibernate-after-idle 1 -v {}:/out", node.path("out"));
        node.sh(&format!("run -d --name polite {flags} host"), script);
        eventually("it has tried", || node.ok("events full").contains("No space left"));
        eventually("it is thawed", || node.ok("events full").contains("Resumed"));
        ask_inside(node, "full");

        until_idle(node, "polite");
        node.ok("rm polite");
        assert_eq!(node.read("out/said"), "bye\n");
    });
}

#[test]
fn idle_sandboxes_hibernate_for_memory_before_any_is_evicted_and_wake_once_there_is_room() {
    let total: u64 =
        crate::support::sh("awk '/MemTotal/ {print $2}' /proc/meminfo").trim().parse().unwrap();
    let reserved = total / 1024 - 600;
    let settings = format!(
        "node: {{evictionMonitoringPeriod: 100ms, systemReserved: {{memory: {reserved}Mi}}, defaultLimits: {{memory: 0}}}}"
    );
    with_criu(&settings, |node| {
        let hold = |megabytes: u32| {
            format!(
                "exec python3 -uc 'import time; held = b\"x\" * ({megabytes} << 20); print(\"ready\"); time.sleep(1000)'"
            )
        };
        node.sh("run -d --name idle host", &hold(250));
        node.until_logged("idle", "ready");
        node.sh("run -d --name other --hibernate-after-idle 0 host", &hold(200));
        until_idle(node, "idle");
        assert_contains(&node.ok("events idle"), &["memory is short"]);
        // Together they would be past the limit.
        eventually("its memory is free", || servers() == 1);
        node.sh("run -d --name late --hibernate-after-idle 0 host", &hold(200));
        node.until_logged("late", "ready");
        assert!(!node.ok("events").contains("Evicted"));

        node.ok("rm --force other late");
        eventually("it is back", || servers() == 1 && node.ok("events idle").contains("Resumed"));
        node.until("idle", "/status/containerStatuses/0/restartCount", 0);
    });
}
