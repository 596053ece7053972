//! The store, the logs and the images, each on a filesystem of its own that somebody else fills.

use serde_json::json;

use crate::support::{
    Node, Run, busybox_layout, eventually,
    manifests::{object, shell},
    on_disk, pid_of, sh, signal,
};

fn fill_up(filler: &str) {
    sh(&format!(
        "cat /dev/zero >{filler} 2>/dev/null || sync -f {filler}
         while head -c 4096 /dev/zero >>{filler} 2>/dev/null; do :; done"
    ));
}

/// Runs a test with the sandbox `old` up, and this directory of the root full until `free` is called.
fn with_full(directory: &str, test: impl FnOnce(&mut Node, &dyn Fn())) {
    let directory = format!("root/{directory}");
    on_disk(&directory, "48M", |node| {
        node.start_with("--eviction-hard=");
        node.ok("run -d --name old host sleep 1000");
        let filler = node.path(&format!("{directory}/filler"));
        fill_up(&filler);
        test(node, &|| drop(sh(&format!("rm {filler}"))));
        eventually("a create works again", || node.attempt("run --rm host true").code == Some(0));
    });
}

#[test]
fn a_full_store_refuses_what_it_cannot_keep_and_loses_nothing_across_a_crash() {
    with_full("store", |node, free| {
        let large =
            |name: &str| object("ConfigMap", name, json!({ "data": { "a": "x".repeat(200_000) } }));
        let mut kept = Vec::new();
        let refusal = loop {
            let name = format!("map-{:02}", kept.len());
            match node.try_apply("", &large(&name)) {
                applied if applied.code == Some(0) => kept.push(name),
                refusal => break refusal,
            }
        };
        refusal.refused(&["space"]);
        node.attempt("run -d --name new host sleep 1000").refused(&["space"]);

        node.crash();
        node.start_with("--eviction-hard=");
        assert_eq!(node.names("configmaps"), kept);
        assert_eq!(node.names(""), ["old"]);
        assert_eq!(node.ok("exec old -- echo alive"), "alive");
        node.ok("rm --force old");
        free();
        eventually("it is applied", || node.try_apply("", &large("later")).code == Some(0));
    });
}

#[test]
fn with_the_audit_record_full_sandboxes_work_and_its_entries_are_stored_later() {
    with_full("audit", |node, free| {
        assert_eq!(node.ok("exec old -- echo while-full"), "while-full");
        eventually("it says so", || node.read("daemon.log").contains("cannot write the audit"));
        assert!(node.ok("audit old").contains("echo while-full"));
        assert!(node.ok("events old").contains("Started"));
        free();
        node.stop();
        node.start_with("--eviction-hard=");
        assert!(node.ok("audit old").contains("echo while-full"));
    });
}

#[test]
fn with_the_logs_full_a_container_goes_on_and_its_log_tells_of_the_gap() {
    with_full("logs", |node, free| {
        node.attempt("run --rm host true").refused(&["logs", "space"]);
        // More than a pipe holds, so most has been dropped when this returns.
        node.sh("exec old --", "seq 100000 >/proc/1/fd/1");
        free();
        node.sh("exec old --", "echo back >/proc/1/fd/1");
        node.until_logged("old", "back");
        assert!(node.attempt("logs old").stderr.contains("output is missing"));
    });
}

#[test]
fn with_the_images_full_imports_creates_and_snapshots_fail_and_leave_nothing() {
    with_full("images", |node, free| {
        let import = format!("image import {} --name app", busybox_layout(node, "app", ""));
        for words in [
            &import,
            "run --rm host true",
            "run --rm --ephemeral-storage 8m host true",
            "snapshot old",
        ] {
            node.attempt(words).refused(&["space"]);
        }
        let written = node.script("exec old --", "head -c 1M /dev/zero >/file").finish();
        let is_refused = ["No space", "Read-only"].iter().any(|why| written.stderr.contains(why));
        assert!(is_refused, "{written:?}");
        assert_eq!([node.names(""), node.names("snapshots")].concat(), ["old"]);
        free();
        node.ok(&import);
        node.ok("run --rm app true");
    });
}

#[test]
fn a_disk_that_failed_for_a_full_filesystem_has_its_flushed_files_at_the_next_start() {
    on_disk("root/images", "48M", |node| {
        node.start_with("--eviction-hard=");
        let main = shell("main", "exec sleep 1001", json!({ "keepFiles": true }));
        node.apply(object("Pod", "box", json!({ "spec": { "containers": [main] } })));
        node.ready("box");
        node.sh("exec box --", "echo kept >/file; sync /file /");
        let filler = node.path("root/images/filler");
        fill_up(&filler);
        eventually("its journal cannot be written", || {
            let touched =
                node.script("exec box --", "touch /file; sync /file; touch /file").finish();
            touched.stderr.contains("Read-only")
        });
        sh(&format!("rm {filler}"));
        signal(pid_of("sleep 1001").unwrap(), nix::sys::signal::Signal::SIGKILL);
        eventually("it runs again, and can write", || {
            node.script("exec box --", "echo more >/more && sync /more").finish().code == Some(0)
        });
        assert_eq!(node.ok("exec box -- cat /file /more"), "kept\nmore");
    });
}
