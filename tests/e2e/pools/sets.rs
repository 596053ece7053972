//! Warm sets.

use std::time::Duration;

use serde_json::{Value, json};

use super::text;
use crate::support::{
    Node, eventually,
    manifests::{condition, exec, time, with, with_daemon},
    pid_of, signal,
};

/// Members that note their start, and are ready once the test has opened the gate of their version.
fn gated(node: &Node, replicas: u32, version: &str) -> Value {
    let probe = with(exec(&format!("test -e /host/{version}")), json!({ "periodSeconds": 1 }));
    let env = [json!({ "name": "VERSION", "value": version })];
    let script = format!("echo >>/host/{version}.starts; exec sleep 1000");
    node.pool(replicas, &script, json!({ "readinessProbe": probe, "env": env }), json!({}))
}

/// Waits until each member that is not ready has been probed a few times more.
fn let_time_pass(node: &Node) {
    node.ok("run --rm host sleep 2");
}

#[test]
fn slow_members_count_and_a_restart_makes_no_more() {
    with_daemon(|node| {
        node.apply(gated(node, 4, "v1"));
        eventually("all have started", || node.lines_written("v1.starts") == 4);
        let members = node.members();
        node.crash_and_start();
        let_time_pass(node);
        node.open("v1");
        node.ready("set/pool");
        assert_eq!((node.members(), node.lines_written("v1.starts")), (members, 4));
        assert!(node.ok("ls sets").contains("4/4"));

        node.ok("scale pool --replicas 1");
        node.until_stocked(1);
        let member = node.members().remove(0);
        node.attempt(&format!("update {member} -m 64m")).refused(&["pool"]);
    });
}

#[test]
fn a_set_refills_at_a_bounded_rate() {
    with_daemon(|node| {
        node.apply(node.pool(8, "exec sleep 1000", json!({}), json!({ "refillPerSecond": 2 })));
        node.ready("set/pool");
        let all = node.json("ls -o json");
        let born = |each: &Value| time(&each["metadata"]["creationTimestamp"]);
        let mut times: Vec<_> = all.as_array().unwrap().iter().map(born).collect();
        times.sort();
        // Two come at once, and the other six take three seconds. A manifest's times are cut short.
        assert!(times[7].since(times[0]) >= Duration::from_secs(2), "{times:?}");
    });
}

#[test]
fn a_changed_template_rolls_out_and_leaves_claimed_sandboxes_alone() {
    with_daemon(|node| {
        node.open("v1");
        node.apply(gated(node, 5, "v1"));
        node.ready("set/pool");
        let old = node.ok("claim pool");
        node.until_stocked(5);

        node.apply(gated(node, 5, "v2"));
        eventually("a new member starts", || node.lines_written("v2.starts") == 1);
        let_time_pass(node);
        let status = &node.inspect("set/pool")["status"];
        assert_eq!((&status["availableReplicas"], node.lines_written("v2.starts")), (&json!(4), 1));
        node.attempt("claim pool --no-create --timeout 0").refused(&["0 ready"]);

        node.open("v2");
        assert_eq!(node.exec(&node.ok("claim pool"), "echo $VERSION"), "v2");
        node.ready("set/pool");
        for member in node.until_stocked(5) {
            assert_eq!(node.exec(&member, "echo $VERSION"), "v2");
        }
        assert_eq!(node.exec(&old, "echo $VERSION"), "v1");
    });
}

#[test]
fn a_member_that_died_or_was_paused_is_never_handed_out() {
    with_daemon(|node| {
        node.apply(node.pool(1, "exec sleep 1001", json!({}), json!({})));
        for while_down in [false, true] {
            let dead = node.until_stocked(1).remove(0);
            eventually("it runs", || pid_of("sleep 1001").is_some());
            if while_down {
                node.crash();
            }
            signal(pid_of("sleep 1001").unwrap(), nix::sys::signal::Signal::SIGKILL);
            eventually("its container has ended", || {
                let procs = format!(
                    "cat $(find /sys/fs/cgroup -path '*{dead}/main.0/cgroup.procs') </dev/null"
                );
                crate::support::sh(&format!("{procs} 2>/dev/null || true")).trim().is_empty()
            });
            if while_down {
                node.start();
            }
            let claimed = node.ok("claim pool --no-create");
            assert_ne!(claimed, dead);
            node.ok(&format!("rm --force {claimed}"));
            eventually("the dead one is gone", || !node.members().contains(&dead));
        }
        let paused = node.until_stocked(1).remove(0);
        node.ok(&format!("pause {paused}"));
        assert_eq!(node.exec(&node.ok("claim pool --no-create"), "echo up"), "up");
        eventually("the paused one is gone", || !node.members().contains(&paused));
        assert_eq!(node.until_stocked(1), node.owned_by("kind", "SandboxSet"));
    });
}

#[test]
fn a_template_that_cannot_start_backs_off_and_says_why() {
    with_daemon(|node| {
        let probe = with(exec("false"), json!({ "periodSeconds": 1 }));
        let script = "echo >>/host/starts; exit 7";
        node.apply(node.pool(5, script, json!({ "readinessProbe": probe }), json!({})));
        let mut failure = Value::Null;
        eventually("the set says so", || {
            failure = condition(&node.inspect("set/pool"), "ReplicaFailure").clone();
            failure["status"] == "True"
        });
        assert!(text(&failure["message"]).contains("code 7"), "{failure}");
        let_time_pass(node);
        node.attempt("claim pool --ready-timeout 1").refused(&["pool-"]);
        assert!(node.lines_written("starts") <= 30, "{} starts", node.lines_written("starts"));
        assert!(node.claimed().is_empty());

        node.apply(node.pool(5, "exec sleep 1000", json!({}), json!({})));
        assert!(condition(&node.ready("set/pool"), "ReplicaFailure").is_null());
    });
}

#[test]
fn a_deleted_set_takes_its_members_and_not_what_was_claimed() {
    with_daemon(|node| {
        node.apply(node.pool(3, "exec sleep 1000", json!({}), json!({})));
        node.ready("set/pool");
        let claimed = node.ok("claim pool");
        node.ok("rm set/pool");
        assert_eq!(node.ok("ls -q"), claimed);
        node.crash_and_start();
        node.attempt("claim pool").refused(&["pool"]);

        node.apply(node.pool(1, "exec sleep 1000", json!({}), json!({})));
        assert_ne!(node.until_stocked(1)[0], claimed);
        assert_eq!(node.exec(&claimed, "echo mine"), "mine");
    });
}
