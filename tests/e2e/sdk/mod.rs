//! The E2B API, as the published SDKs use it.

mod agents;
mod builds;
mod daemon;
mod egress;
mod events;
mod harness;
mod interpreter;
mod outside;

use self::harness::{
    NEWEST, YEAR_OLD, drive_suite, node_test, on_sdk_host, pytest, python_suite, serve,
    serve_with_tls,
};
use crate::{
    containerd::{config, start_containerd},
    hibernation,
};

/// Makes a module of two tests, which run a suite with the newest SDK and with the year-old one.
macro_rules! suites {
    ($($name:ident: $runner:ident $file:literal,)*) => {$(
        mod $name {
            use super::*;

            fn run(age: &str) {
                on_sdk_host(|node| {
                    serve(node, "");
                    $runner(node, age, $file);
                });
            }

            #[test]
            fn newest() {
                run(NEWEST);
            }

            #[test]
            fn year_old() {
                run(YEAR_OLD);
            }
        }
    )*};
}

#[test]
fn python_snapshots() {
    on_sdk_host(|node| {
        serve(node, &hibernation::settings());
        pytest(node, NEWEST, "test_snapshots.py");
    });
}

#[test]
fn no_snapshot_waits_for_another_or_for_a_deletion() {
    on_sdk_host(|node| {
        node.configure("listen: 127.0.0.1:8787\ne2b: {maxSnapshots: 3}");
        let (mut daemon, points) = (node.serve(""), node.path("points.sock"));
        daemon.env("CUBELET_CRASH_POINTS", &points);
        node.start_as(daemon);
        let mut suite = python_suite(node, NEWEST, "test_snapshot_queues.py");
        drive_suite(node, suite.env("CUBELET_CRASH_POINTS", points));
    });
}

#[test]
fn a_pause_hibernates() {
    on_sdk_host(|node| {
        let more = "e2b: {maxSandboxes: 2}\nnode: {evictionMonitoringPeriod: 200ms}";
        serve(node, &(hibernation::settings() + more));
        pytest(node, NEWEST, "test_hibernation.py");
        builds::remove_cached_steps(node);
    });
}

#[test]
#[ignore = "needs the programs that scripts/test-hibernation installs"]
fn real_programs_outlast_hibernation() {
    on_sdk_host(|node| {
        serve(node, &hibernation::settings());
        pytest(node, NEWEST, "test_hibernation_programs.py");
    });
}

#[test]
fn python_behaviour() {
    on_sdk_host(|node| {
        serve(node, "e2b: {maxUnreadOutput: 512Mi}");
        pytest(node, NEWEST, "test_behaviour.py");
    });
}

#[test]
fn volumes_work_through_both_sdks() {
    on_sdk_host(|node| {
        serve(node, "e2b: {volumeSize: 32Mi, maxVolumes: 2}");
        pytest(node, NEWEST, "test_volumes.py");
        node_test(node, NEWEST, "volumes.test.mjs");
    });
}

suites! {
    python_sandboxes: pytest "test_sandboxes.py",
    python_access: pytest "test_access.py",
    python_commands: pytest "test_commands.py",
    python_terminals: pytest "test_terminals.py",
    python_files: pytest "test_files.py",
    js_commands: node_test "commands.test.mjs",
    js_files: node_test "files.test.mjs",
    python_ports: pytest "test_ports.py",
    js_traffic: node_test "traffic.test.mjs",
    js_sandboxes: node_test "sandboxes.test.mjs",
}

#[test]
fn commands_files_and_pausing_work_on_containerd() {
    // It has to outlive the sandboxes, which the harness removes last.
    let mut containerd = None;
    on_sdk_host(|node| {
        let containerd = containerd.insert(start_containerd(node));
        serve(node, &config(containerd, "", ""));
        pytest(node, NEWEST, "test_containerd.py");
    });
}

/// The SDKs speak HTTP/2 only over TLS.
#[test]
fn commands_and_files_work_over_http2() {
    on_sdk_host(|node| {
        let env = serve_with_tls(node);
        for file in ["test_commands.py", "test_files.py"] {
            let mut suite = python_suite(node, NEWEST, file);
            drive_suite(node, suite.args(["-k", "not async"]).envs(env.clone()));
        }
    });
}

#[test]
fn git_works_through_the_sdk() {
    on_sdk_host(|node| {
        serve(node, "");
        pytest(node, NEWEST, "test_git.py");
    });
}

#[test]
fn stalled_requests_take_little_memory_and_starve_nobody() {
    on_sdk_host(|node| {
        serve(node, "e2b: {maxBufferMemory: 512Mi}");
        pytest(node, NEWEST, "test_buffers.py");
    });
}

#[test]
fn much_data_takes_little_memory() {
    on_sdk_host(|node| {
        serve(node, "");
        pytest(node, NEWEST, "test_bulk.py");
    });
}
