//! Pressure, eviction, and limits on a sandbox's files.

use serde_json::json;

use super::{
    METRICS, MI, ONLY_ON_REQUEST, assert_about, container, fill, metric, on_disk, on_small_disk,
    pod, removed,
};
use crate::support::{Node, Run, eventually, on_host, sh};

const FAST_EVICTION: &str = "--eviction-monitoring-period 100ms";
/// Sandboxes get no disks of their own, so nothing stops a writer before the thresholds.
const UNLIMITED: &str = "--sandbox-disk-limit 0";

/// Starts a sandbox that runs a script, and then stays up.
fn start_idle_after(node: &Node, name: &str, script: &str) {
    node.sh(&format!("run -d --name {name} host"), &format!("{script}; echo up; exec sleep 1000"));
    node.until_logged(name, "up");
}

fn evicts_the_one_that_fills_the_disk(script: &str, signal: &str) {
    on_small_disk(|node| {
        node.start_with(&format!("{FAST_EVICTION} {METRICS} {UNLIMITED}"));
        start_idle_after(node, "modest", &fill("/file", 5));
        node.sh("run -d --name hog host", &format!("echo why; {script} 2>/dev/null; sleep 1000"));
        let told = node.await_event("Evicted");
        assert!(told.starts_with("default/hog: ") && told.contains(signal), "{told}");

        let status = &node.inspect("hog")["status"];
        assert_eq!([&status["phase"], &status["reason"]], ["Failed", "Evicted"]);
        assert_eq!(node.ok("logs hog"), "why");
        assert!(metric(r#"cubelet_gc_freed_bytes_total{kind="eviction"}"#) > 0);
        node.await_event("NodeHasNoDiskPressure");
        assert!(node.free().0 > 80 && node.free().1 > 50, "{:?}", node.free());
        assert_eq!(node.names("--state running"), ["modest"]);
        node.ok("run --rm host true");
    });
}

#[test]
fn with_no_disk_limit_the_sandbox_that_takes_all_bytes_is_evicted_and_no_other() {
    evicts_the_one_that_fills_the_disk("cat /dev/zero >/file", "fs.available is");
}

#[test]
fn with_no_disk_limit_the_sandbox_that_takes_all_inodes_is_evicted_and_no_other() {
    evicts_the_one_that_fills_the_disk("seq 9000 | xargs touch", "fs.inodesFree is");
}

#[test]
fn when_the_space_is_not_ours_sandboxes_are_refused_and_none_is_evicted() {
    on_small_disk(|node| {
        node.start_with(&format!("{FAST_EVICTION} {METRICS}"));
        start_idle_after(node, "modest", &fill("/file", 4));
        node.leave_bytes(5);
        assert!(node.await_event("EvictionCannotHelp").contains("not ours"));
        let words = ["short of disk space", "nodefs.available is", "cubelet df"];
        assert_eq!(node.attempt("run --rm host true").refused(&words), 125);
        let manifest = pod("new", json!({ "containers": [container("main", "true")] }));
        node.command("apply -f -").feed(manifest.to_string().as_bytes()).refused(&words);
        assert_eq!(node.ok("gc"), "nothing to remove");
        assert_eq!(node.names("--state running"), ["modest"]);
        assert_eq!(node.event_messages("NodeHasDiskPressure").len(), 1);
        assert_eq!(metric(r#"cubelet_node_pressure{signal="nodefs.available"}"#), 1);
        assert_eq!(metric(r#"cubelet_node_pressure{signal="nodefs.inodesFree"}"#), 0);
        assert_eq!(metric(r#"cubelet_admission_refusals_total{reason="nodefs.available"}"#), 2);

        let space = node.json("df -o json");
        assert_eq!(
            [&space["sandboxes"][0]["name"], &space["totals"][8]["name"]],
            ["default/modest", "other"]
        );
        assert_about(&space["sandboxes"][0]["bytes"], 4);
        assert!(space["totals"][8]["bytes"].as_u64() > Some(150 * MI), "{space}");
        let shown = node.attempt("df");
        assert!(shown.ok().contains("default/modest") && shown.stderr.contains("refused"));

        sh(&format!("rm {}/foreign.*", node.root.display()));
        node.ok("run --rm host true");
    });
}

#[test]
fn a_create_under_pressure_collects_images_and_finished_sandboxes_before_anything_is_evicted() {
    on_small_disk(|node| {
        let images = "--minimum-image-ttl-duration 0 --image-gc-high-threshold 100";
        node.start_with(&format!("{ONLY_ON_REQUEST} {images}"));
        node.add_image("unused", &fill("file", 8));
        start_idle_after(node, "large", &format!("{} && sync /file", fill("/file", 40)));
        node.sh("run --name done host", &fill("/file", 20));
        node.leave_bytes(5);
        let plan = ["image example.test/unused:latest", "files default/done"];
        assert_eq!(removed(&node.json("gc --dry-run -o json")), plan);

        node.ok("run --rm -n newcomer host true");
        assert!(
            !node.has_image("unused") && node.await_event("FilesCollected").contains("freed 20")
        );
        assert_eq!(node.names("--state running"), ["large"]);
        assert_eq!(node.names("--state succeeded"), ["done"]);

        node.leave_bytes(5);
        assert_eq!(removed(&node.collect()), ["eviction default/large"]);
    });
}

#[test]
fn a_large_disk_that_others_have_mostly_filled_is_short_only_by_thresholds_that_were_set() {
    on_disk("root", "200G", |node| {
        node.start_with("--minimum-image-ttl-duration 0");
        node.add_image("unused", "true");
        node.leave_bytes(5);
        node.ok("run --rm host true");
        let collected = node.attempt("gc");
        assert_eq!([collected.ok().as_str(), &collected.stderr], ["nothing to remove", ""]);

        node.stop();
        node.start_with("--eviction-hard nodefs.available<10%");
        node.attempt("run --rm host true").refused(&["nodefs.available is 10Gi, below 20Gi"]);
    });
}

#[test]
fn with_images_on_a_disk_of_their_own_only_what_is_there_counts() {
    on_disk("root/images", "216M", |node| {
        node.start_with(&format!("{FAST_EVICTION} {UNLIMITED}"));
        let mut main = container("main", &format!("{}; echo up; sleep 1000", fill("/work/f", 250)));
        main["volumeMounts"] = json!([{ "name": "work", "mountPath": "/work" }]);
        let volumes = json!([{ "name": "work", "emptyDir": {} }]);
        node.declare(&pod("elsewhere", json!({ "containers": [main], "volumes": volumes })));
        node.until_logged("elsewhere", "up");
        node.sh("run -d --name hog host", "cat /dev/zero >/file; sleep 1000");
        assert!(node.await_event("Evicted").starts_with("default/hog: imagefs.available"));
        assert_eq!(node.names("--state running"), ["elsewhere"]);

        let space = node.json("df -o json");
        assert_eq!(
            [&space["filesystems"][1]["name"], &space["totals"][3]["name"]],
            ["imagefs", "emptyDirs"]
        );
        assert_about(&space["totals"][3]["bytes"], 250);
    });
}

#[test]
fn with_no_disk_limit_an_empty_dir_is_held_to_its_size_limit_by_eviction() {
    on_host(|node| {
        node.start_with(&format!("{METRICS} {UNLIMITED}"));
        let mut main = container("main", &format!("{}; sleep 1000", fill("/work/file", 3)));
        main["volumeMounts"] = json!([{ "name": "work", "mountPath": "/work" }]);
        let volumes = json!([{ "name": "work", "emptyDir": { "sizeLimit": "2Mi" } }]);
        let spec = json!({ "containers": [main], "volumes": volumes, "terminationGracePeriodSeconds": 900 });
        node.declare(&pod("box", spec));
        node.until("box", "/status/phase", "Failed");
        assert_eq!(node.inspect("box")["status"]["reason"], "Evicted");
        assert_eq!(metric(r#"cubelet_gc_removed_total{kind="eviction",reason="sizeLimit"}"#), 1);
    });
}

#[test]
fn when_memory_is_short_the_sandbox_furthest_above_its_request_is_evicted() {
    on_host(|node| {
        node.start_with(ONLY_ON_REQUEST);
        let holding =
            |mebibytes| format!("{}; echo up; sleep 1000", fill("/dev/shm/file", mebibytes));
        let mut entitled = container("main", &holding(50));
        entitled["resources"] = json!({ "requests": { "memory": "100Mi" } });
        node.declare(&pod("entitled", json!({ "containers": [entitled] })));
        node.until_logged("entitled", "up");
        start_idle_after(node, "hog", &fill("/dev/shm/file", 30));

        // The machine is shared, so only this host is told that 20 MiB are missing.
        let reading = node.write("meminfo", "MemAvailable: 81920 kB\n");
        sh(&format!("mount --bind {reading} /proc/meminfo"));
        let plan = node.json("gc --dry-run -o json");
        assert_eq!(removed(&plan), ["eviction default/hog"]);
        node.attempt("run --rm host true").refused(&["memory.available is 80Mi, below 100Mi"]);
        node.ok("rm --force entitled");
        assert_eq!(removed(&node.json("gc -o json")), removed(&plan));
        sh("umount /proc/meminfo");
        assert_eq!(node.inspect("hog")["status"]["reason"], "Evicted");
    });
}

#[test]
fn an_ephemeral_storage_limit_is_hard_and_covers_empty_dirs_across_restarts() {
    on_small_disk(|node| {
        node.start_with(FAST_EVICTION);
        let mut main = container("main", "echo run >>/work/runs; exec sleep 1000");
        main["resources"] = json!({ "limits": { "ephemeral-storage": "32Mi" } });
        main["volumeMounts"] = json!([{ "name": "work", "mountPath": "/work" }]);
        let volumes = json!([{ "name": "work", "emptyDir": {} }]);
        node.declare(&pod("box", json!({ "containers": [main], "volumes": volumes })));
        node.until("box", "/status/containerStatuses/0/ready", true);

        let script = format!("{}; cat /dev/zero >/file; stat -c %s /file", fill("/work/file", 16));
        let written = node.script("exec box --", &script).finish();
        assert!(written.stderr.contains("No space left"), "{written:?}");
        assert!((8 * MI..=16 * MI).contains(&written.ok().parse().unwrap()), "{written:?}");
        assert!(node.free().0 > 70);

        node.crash();
        node.start_with(FAST_EVICTION);
        let pid = crate::support::pid_of("sleep 1000").unwrap();
        crate::support::signal(pid, nix::sys::signal::Signal::SIGKILL);
        eventually("the container runs again, with its volume", || {
            node.attempt("exec box -- cat /work/runs").stdout() == "run\nrun\n"
        });
        node.sh("exec box --", &fill("/file", 8));
        node.attempt("run --ephemeral-storage 1k host true").refused(&["ephemeral-storage"]);
    });
}
