//! Disk limits of sandboxes and namespaces: the writer is stopped and lives, and nobody else is hurt.

use serde_json::json;

use super::{METRICS, MI, container, fill, metric, on_disk, on_small_disk, pod};
use crate::support::{Node, Run, eventually, on_host, pid_of, sh, signal};

impl Node {
    pub(super) fn idle(&self, namespace: &str, name: &str) {
        self.ok(&format!("run -d -n {namespace} --name {name} host sleep 1000"));
    }

    /// Writes until there is no space, and returns the MiB that were written.
    #[track_caller]
    pub(super) fn fill_up(&self, namespace: &str, name: &str) -> u64 {
        let exec = format!("exec -n {namespace} {name} --");
        let written = self.script(&exec, "cat /dev/zero >/file; stat -c %s /file").finish();
        assert!(written.stderr.contains("No space left"), "{written:?}");
        written.ok().parse::<u64>().unwrap() / MI
    }

    #[track_caller]
    pub(super) fn assert_nobody_was_hurt(&self) {
        assert_eq!(
            [self.event_messages("Evicted"), self.event_messages("NodeHasDiskPressure")].concat(),
            [""; 0]
        );
        assert_eq!(self.names("-A --state running").len(), self.names("-A").len());
    }
}

#[test]
fn a_sandbox_that_writes_without_end_is_stopped_by_default_and_lives() {
    on_small_disk(|node| {
        node.start();
        node.idle("quiet", "modest");
        node.idle("loud", "hog");
        let written = node.fill_up("loud", "hog");
        assert!((95..=118).contains(&written), "{written}");
        let script = "seq 30000 | xargs touch; rm /file [0-9]*";
        assert!(node.script("exec -n loud hog --", script).finish().stderr.contains("No space"));

        node.sh("exec -n loud hog --", &format!("{} && sync /again", fill("/again", 80)));
        node.sh("exec -n quiet modest --", &format!("{} && sync /file", fill("/file", 10)));
        node.ok("run --rm -n quiet host true");
        node.assert_nobody_was_hurt();
    });
}

#[test]
fn the_sandboxes_of_a_namespace_share_its_limit() {
    on_host(|node| {
        node.start_with(&format!("--namespace-disk-limits team=64Mi {METRICS}"));
        for (namespace, name) in [("team", "first"), ("team", "second"), ("other", "third")] {
            node.idle(namespace, name);
        }
        node.sh("exec -n team first --", &fill("/file", 40));
        eventually("the second is shown what is left", || {
            let free = node.sh("exec -n team second --", "df -m --output=avail / | tail -1");
            free.trim().parse::<u64>().unwrap() <= 26
        });
        let written = node.fill_up("team", "second");
        assert!((18..=26).contains(&written), "{written}");
        let words = ["not enough disk space", "namespace team", "limit of 64Mi"];
        node.attempt("run --rm -n team host true").refused(&words);
        assert_eq!(metric(r#"cubelet_admission_refusals_total{reason="quota"}"#), 1);
        node.sh("exec -n other third --", &fill("/file", 100));

        // The limits are the kernel's, and the next daemon counts what is there.
        node.crash();
        node.start_with("--namespace-disk-limits team=64Mi");
        node.attempt("run --rm -n team host true").refused(&words);
        node.ok("rm --force -n team first");
        eventually("the room is back", || {
            node.script("exec -n team second --", &fill("/more", 30)).finish().code == Some(0)
        });
        node.assert_nobody_was_hurt();
    });
}

#[test]
fn a_limit_holds_while_no_daemon_runs() {
    on_host(|node| {
        node.start_with("--namespace-disk-limit 32Mi");
        let script = "until [ -e /gate/open ]; do sleep 0.05; done
                      head -c 100M /dev/zero 2>/gate/said >/file; echo ended >>/gate/said; sleep 1000";
        node.write("gate/said", "");
        node.sh(&format!("run -d -v {}:/gate host", node.path("gate")), script);
        node.crash();
        node.write("gate/open", "");
        eventually("the write ends", || node.read("gate/said").contains("ended"));
        assert!(node.read("gate/said").contains("No space left"));
        node.start();
    });
}

#[test]
fn hogs_in_several_namespaces_leave_room_for_a_newcomer() {
    on_disk("root", "600M", |node| {
        node.start();
        for namespace in ["a", "b", "c", "d"] {
            node.idle(namespace, "hog");
            node.fill_up(namespace, "hog");
        }
        node.sh("run --rm -n quiet host", &format!("{} && sync /file", fill("/file", 5)));
        node.assert_nobody_was_hurt();
    });
}

#[test]
fn of_sandboxes_that_each_take_the_whole_room_at_once_those_past_it_are_evicted() {
    on_small_disk(|node| {
        node.start();
        node.idle("quiet", "modest");
        let script = "until [ -e /gate/open ]; do sleep 0.05; done
                      fallocate -l 90M /file && echo taken >>/gate/said; sleep 1000";
        node.write("gate/said", "");
        for _ in 0..3 {
            node.sh(&format!("run -d -n loud -v {}:/gate host", node.path("gate")), script);
        }
        // Stopping the daemon simulates writes that fall between two of its measurements.
        signal(node.daemon_pid() as i32, nix::sys::signal::Signal::SIGSTOP);
        node.write("gate/open", "");
        eventually("all have taken it", || node.read("gate/said").lines().count() == 3);
        signal(node.daemon_pid() as i32, nix::sys::signal::Signal::SIGCONT);
        eventually("two are evicted", || node.event_messages("Evicted").len() == 2);
        assert!(node.event_messages("Evicted").iter().all(|told| told.starts_with("loud/")));
        node.sh("exec -n quiet modest --", &fill("/file", 10));
        assert_eq!(node.names("-n loud --state running").len(), 1);
    });
}

#[test]
fn a_container_that_keeps_its_files_starts_again_on_a_full_disk() {
    on_host(|node| {
        node.start_with("--namespace-disk-limit 16Mi");
        let mut main = container("main", "exec sleep 1001");
        main["keepFiles"] = json!(true);
        node.declare(&pod("box", json!({ "containers": [main] })));
        node.ready("box");
        let written = node.fill_up("default", "box");
        signal(pid_of("sleep 1001").unwrap(), nix::sys::signal::Signal::SIGKILL);
        node.until("box", "/status/containerStatuses/0/restartCount", 1);
        node.ready("box");
        assert_eq!(node.ok("exec box -- stat -c %s /file").parse::<u64>().unwrap() / MI, written);
        node.sh("exec box --", &format!("rm /file && {}", fill("/other", 8)));
    });
}

#[test]
fn a_namespace_that_is_full_of_finished_sandboxes_loses_their_files_and_no_other_does() {
    on_host(|node| {
        node.start_with("--namespace-disk-limit 32Mi");
        node.sh("run -n other --name kept host", &fill("/file", 20));
        node.script("run --name full host", "cat /dev/zero >/file").finish();
        node.sh("run --rm host", "true");
        assert!(node.await_event("FilesCollected").starts_with("default/full: namespace default"));
        node.ok("cp -n other kept:/file copy");
        assert_eq!(node.event_messages("FilesCollected").len(), 1);
    });
}

#[test]
fn when_others_fill_the_disk_only_the_namespace_that_holds_most_can_lose_files() {
    on_small_disk(|node| {
        node.start_with(super::ONLY_ON_REQUEST);
        for (namespace, name, mebibytes) in [("a", "one", 25), ("a", "two", 25), ("b", "large", 30)]
        {
            node.idle(namespace, name);
            let script = format!("{} && sync /file", fill("/file", mebibytes));
            node.sh(&format!("exec -n {namespace} {name} --"), &script);
        }
        node.leave_bytes(10);
        let evicted = super::removed(&node.json("gc -o json"));
        assert!(evicted.len() == 1 && evicted[0].starts_with("eviction a/"), "{evicted:?}");
    });
}

#[test]
fn disks_and_volumes_work_where_the_hosts_mounts_are_private() {
    on_host(|node| {
        sh("mount --make-rprivate /");
        node.start();
        for _ in 0..3 {
            let size =
                node.sh("run --rm --ephemeral-storage 1Gi host", "df -m --output=size / | tail -1");
            assert!((900..1024).contains(&size.trim().parse().unwrap()), "{size}");
        }
        let mut main = container("main", "echo kept >/data/file && cat /data/file");
        main["volumeMounts"] = json!([{ "name": "data", "mountPath": "/data" }]);
        let volumes = json!([{ "name": "data", "persistentVolumeClaim": { "claimName": "data" } }]);
        node.declare(&crate::support::manifests::object(
            "PersistentVolumeClaim",
            "data",
            json!({}),
        ));
        node.declare(&pod(
            "box",
            json!({ "containers": [main], "volumes": volumes, "restartPolicy": "Never" }),
        ));
        node.ended("box");
        assert_eq!(node.ok("logs box"), "kept");
        node.ok("rm box pvc/data");
        assert!(node.attempt("doctor").stdout().contains("ext4 disk of its own"));
    });
}

#[test]
fn no_disk_is_in_the_hosts_mount_table_and_a_reused_one_is_empty() {
    on_host(|node| {
        node.start();
        let device = "findmnt -no MAJ:MIN /etc/hosts";
        let mut seen = Vec::new();
        eventually("a disk is used again", || {
            let script = format!("test ! -e /secret && echo mine >/secret && {device}");
            let own = node.sh("run --rm host", &script);
            let is_reused = seen.contains(&own);
            seen.push(own);
            is_reused
        });
        node.idle("default", "box");
        assert_eq!(cubelet_mounts(node), "");
    });
}

fn cubelet_mounts(node: &Node) -> String {
    sh(&format!("grep {} /proc/self/mountinfo || true", node.root.display()))
}

#[test]
fn a_snapshot_that_does_not_fit_is_refused_and_its_source_loses_nothing() {
    on_disk("root", "2G", |node| {
        node.start_with("--eviction-monitoring-period 100ms");
        node.idle("default", "box");
        node.sh("exec box --", &fill("/file", 1000));
        let words = ["not enough disk space", "it needs 1000", "namespace default"];
        node.attempt("snapshot box saved").refused(&words);
        assert_eq!(node.names("snapshots"), [""; 0]);
        assert_eq!(node.ok("exec box -- stat -c %s /file"), (1000 * MI).to_string());
        node.ok("exec box -- truncate -s 20M /file");
        eventually("it fits", || node.attempt("snapshot box saved").code == Some(0));
        node.assert_nobody_was_hurt();
        node.ok("rm snapshot/saved");
    });
}

#[test]
fn an_endless_image_upload_is_refused_before_it_fills_the_disk() {
    on_small_disk(|node| {
        node.start_with("--eviction-monitoring-period 100ms");
        node.idle("default", "box");
        let refusal = tokio::runtime::Runtime::new().unwrap().block_on(async {
            let endless = futures_util::stream::repeat_with(|| Ok(vec![7; MI as usize]));
            let client = cubelet_api::Client::connect(&node.socket).await.unwrap();
            client.import_image("", Box::pin(endless), None).await.unwrap_err()
        });
        assert!(refusal.message().contains("not enough disk space"), "{refusal}");
        let spool = node.root.join("spool");
        eventually("the upload is removed", || spool.read_dir().unwrap().count() == 0);
        eventually("its space is free", || node.attempt("run --rm host true").code == Some(0));
        node.assert_nobody_was_hurt();
    });
}

#[test]
fn one_namespaces_snapshots_are_refused_before_another_is_hurt() {
    on_small_disk(|node| {
        node.start_with("--eviction-monitoring-period 100ms");
        for (namespace, mebibytes) in [("quiet", 20), ("loud", 15)] {
            node.idle(namespace, "box");
            node.sh(&format!("exec -n {namespace} box --"), &fill("/file", mebibytes));
        }
        node.ok("pause -n quiet box");
        let taken = (0..12).map(|number| node.attempt(&format!("snapshot -n loud box s{number}")));
        let (kept, refused): (Vec<_>, Vec<_>) = taken.partition(|taken| taken.code == Some(0));
        assert!((4..=6).contains(&kept.len()), "{refused:?}");
        refused.iter().for_each(|taken| _ = taken.refused(&["namespace loud", "its share"]));

        node.crash_and_start();
        eventually("they are counted again", || {
            node.inspect("-n loud box")["status"]["phase"] == "Running"
        });
        node.attempt("snapshot -n loud box more").refused(&["namespace loud"]);
        node.ok("rm -n loud snapshot/s0 snapshot/s1");
        node.ok("snapshot -n loud box more");
        node.ok("resume -n quiet box");
        node.sh("exec -n quiet box --", &fill("/more", 5));
        node.assert_nobody_was_hurt();
        node.ok(&format!("rm -n loud {}", node.ok("ls -n loud snapshots -q")));
    });
}

#[test]
fn the_volumes_of_a_namespace_cannot_take_more_than_its_room_even_at_once() {
    on_small_disk(|node| {
        node.start();
        let names = ["a", "b", "c"];
        let mut main = container("main", "exec sleep 1000");
        main["volumeMounts"] =
            names.map(|it| json!({ "name": it, "mountPath": format!("/{it}") })).into();
        let volumes =
            names.map(|it| json!({ "name": it, "persistentVolumeClaim": { "claimName": it } }));
        for name in names {
            node.declare(&crate::support::manifests::object(
                "PersistentVolumeClaim",
                name,
                json!({}),
            ));
        }
        node.declare(&pod("hog", json!({ "containers": [main], "volumes": volumes })));
        node.ready("hog");
        eventually("each is offered a third", || {
            let free = node.sh("exec hog --", "df -m --output=avail /a /b /c | tail -3");
            (100..=125)
                .contains(&free.lines().map(|it| it.trim().parse::<u64>().unwrap()).sum::<u64>())
        });
        node.sh("exec hog --", "for it in a b c; do fallocate -l 100M /$it/file & done; wait");
        node.sh("run --rm -n quiet host", &fill("/file", 15));
        node.assert_nobody_was_hurt();
        node.ok("rm --force hog pvc/a pvc/b pvc/c");
    });
}
