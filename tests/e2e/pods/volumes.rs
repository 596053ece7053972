//! Each kind of volume.

use std::{fs, os::unix::fs::symlink, path::Path};

use serde_json::{Value, json};

use super::{FIRST, IDLE, assert_contains, exec, gate, object, shell, with, with_daemon};
use crate::support::{Node, eventually, sh};

/// A spec whose one container has a volume at `/data`.
fn mounting(source: Value, mount: Value, script: &str) -> Value {
    let mount = with(json!({ "name": "data", "mountPath": "/data" }), mount);
    json!({
        "containers": [shell("main", script, json!({ "volumeMounts": [mount] }))],
        "volumes": [with(json!({ "name": "data" }), source)],
    })
}

fn on_claim(claim: &str, script: &str) -> Value {
    mounting(json!({ "persistentVolumeClaim": { "claimName": claim } }), json!({}), script)
}

fn claim(node: &Node, name: &str, volume: &str) {
    let spec = json!({ "volumeName": volume, "resources": { "requests": { "storage": "1Mi" } } });
    node.apply(object("PersistentVolumeClaim", name, json!({ "spec": spec })));
}

#[test]
fn an_empty_dir_is_shared_by_containers_and_outlives_their_restarts() {
    with_daemon(|node| {
        for (name, medium) in [("disk", ""), ("memory", "Memory")] {
            let script = "[ -e /data/first ] || { touch /data/first; exit 1; }; stat -fc %T /data >/data/second";
            let mut spec = mounting(json!({ "emptyDir": { "medium": medium } }), json!({}), script);
            let reader = json!({ "volumeMounts": [{ "name": "data", "mountPath": "/in", "readOnly": true }] });
            let read =
                "until [ -s /in/second ]; do sleep 0.05; done; cat /in/second; ! touch /in/x";
            spec["containers"].as_array_mut().unwrap().push(shell("reader", read, reader));
            node.pod(name, with(spec, json!({ "restartPolicy": "OnFailure" })));
            assert_eq!(node.ended(name)["status"]["phase"], "Succeeded");
            assert_eq!(node.ok(&format!("logs -c reader {name}")) == "tmpfs", name == "memory");
        }
    });
}

#[test]
fn a_size_limit_refuses_writes_in_memory_and_on_disk() {
    with_daemon(|node| {
        let script = "! head -c 2M /dev/zero 2>&1 >/data/big && head -c 2M /dev/zero >/beside";
        for (name, medium) in [("memory", "Memory"), ("disk", "")] {
            let volume = json!({ "emptyDir": { "medium": medium, "sizeLimit": "1Mi" } });
            assert_contains(
                &node.job(name, mounting(volume, json!({}), script)),
                &["No space left"],
            );
        }
        node.ok("cp disk:/data/big big");
        assert!((700 << 10..1 << 20).contains(&node.read("big").len()));
    });
}

#[test]
fn a_host_path_is_made_on_request_and_only_in_an_allowed_directory() {
    with_daemon(|node| {
        let at = |path: &str, kind: &str, script: &str| {
            mounting(
                json!({ "hostPath": { "path": node.path(path), "type": kind } }),
                json!({}),
                script,
            )
        };
        node.job("directory", at("host/new/deep", "DirectoryOrCreate", "echo one >/data/file"));
        node.job("file", at("host/new/file", "FileOrCreate", "echo two >/data"));
        assert_eq!(node.read("host/new/deep/file") + &node.read("host/new/file"), "one\ntwo\n");

        node.write("private/file", "");
        symlink(node.path("private"), node.path("host/link")).unwrap();
        for path in ["private", "host/../private", "host/link"] {
            let pod = object("Pod", "refused", json!({ "spec": at(path, "", IDLE) }));
            node.try_apply("", &pod).refused(&["hostPath.path"]);
        }
        node.pod("early", at("host/later", "Directory", IDLE));
        node.until_described("early", "does not exist");
        symlink(node.path("private"), node.path("host/later")).unwrap();
        node.until_described("early", "allowedHostPaths");
        fs::remove_file(node.path("host/later")).unwrap();
        fs::create_dir(node.path("host/later")).unwrap();
        node.ready("early");
    });
}

#[test]
fn files_from_a_config_map_have_their_modes_and_follow_its_changes() {
    with_daemon(|node| {
        let settings = |data: Value| {
            object("ConfigMap", "app", json!({ "data": data, "binaryData": { "raw": "/wA=" } }))
        };
        node.apply(settings(json!({ "mode": "old", "gone": "soon" })));
        node.pod("all", mounting(json!({ "configMap": { "name": "app" } }), json!({}), IDLE));
        let items = json!({ "name": "app", "items": [{ "key": "mode", "path": "etc/mode", "mode": 0o400 }] });
        let facts =
            json!({ "items": [{ "path": "name", "fieldRef": { "fieldPath": "metadata.name" } }] });
        let projected = json!({ "projected": { "sources": [{ "configMap": items }, { "downwardAPI": facts }] } });
        let script = "cd /data; ls; stat -Lc %a etc/mode; cat etc/mode name; ! touch new";
        assert_eq!(
            node.job("some", mounting(projected, json!({}), script)),
            "etc\nname\n400\noldsome"
        );
        let one = mounting(
            json!({ "configMap": { "name": "app" } }),
            json!({ "subPath": "mode" }),
            "cat /data",
        );
        assert_eq!(node.job("one", one), "old");

        node.ready("all");
        assert_eq!(node.attempt("exec all -- cat /data/raw").bytes, [0xff, 0]);
        node.crash_and_start();
        assert_eq!(node.apply(settings(json!({ "mode": "new" }))), "configmap/app configured");
        eventually("the files change", || {
            node.sh("exec all --", "cd /data; echo * `cat mode`") == "mode raw new"
        });
    });
}

#[test]
fn a_config_map_that_is_gone_holds_up_no_other() {
    with_daemon(|node| {
        let settings = |name, value| object("ConfigMap", name, json!({ "data": { "key": value } }));
        node.apply(settings("first", "old"));
        node.apply(settings("second", "old"));
        let mut pod = mounting(json!({ "configMap": { "name": "second" } }), json!({}), IDLE);
        let first = json!({ "name": "first", "configMap": { "name": "first" } });
        pod["volumes"].as_array_mut().unwrap().insert(0, first);
        node.pod("reader", pod);
        node.ready("reader");
        node.ok("rm configmap/first");
        node.apply(settings("second", "new"));
        eventually("the file changes", || node.ok("exec reader -- cat /data/key") == "new");
    });
}

#[test]
fn a_secret_reaches_its_container_and_no_log_event_or_readable_file() {
    with_daemon(|node| {
        let (value, encoded) = ("correct-horse-battery", "Y29ycmVjdC1ob3JzZS1iYXR0ZXJ5");
        node.apply(object("Secret", "key", json!({ "stringData": { "key": value } })));
        let source = json!({ "secret": { "secretName": "key", "defaultMode": 0o400 } });
        let mut spec = mounting(source, json!({}), IDLE);
        let main = &mut spec["containers"][0];
        main["env"] = json!([{ "name": "KEY", "valueFrom": { "secretKeyRef": { "name": "key", "key": "key" } } }]);
        main["readinessProbe"] = exec("echo $KEY; false");
        let typo = with(main.clone(), json!({ "name": "typo", "command": ["/missing/$(KEY)"] }));
        spec["containers"].as_array_mut().unwrap().push(typo);
        node.pod("user", spec);
        node.until_described("user", "Readiness probe of container main failed");
        node.until_described("user", "StartError");
        assert_eq!(
            node.sh(
                "exec user --",
                "echo $KEY `cat /data/key; echo; stat -Lc %a /data/key; stat -fc %T /data`"
            ),
            format!("{value} {value} 400 tmpfs")
        );

        let bad = node.try_apply("", &object("Secret", "bad", json!({ "data": { "key": value } })));
        bad.refused(&["data.key"]);
        let shown = [
            "events",
            "inspect user",
            "inspect user -o json",
            "inspect secret/key",
            "ls secrets -o json",
        ];
        for text in shown
            .map(|words| node.ok(words))
            .into_iter()
            .chain([node.read("daemon.log"), bad.stderr])
        {
            assert!(!text.contains(value) && !text.contains(encoded), "{text}");
        }
        let holders = sh(&format!(
            "grep -rlF -D skip -e {value} -e {encoded} {} /run | xargs -r stat -c '%a %n'",
            node.root.display()
        ));
        assert!(holders.lines().all(|line| line.starts_with("600 ")), "{holders}");
    });
}

#[test]
fn a_sub_path_is_made_if_missing_and_cannot_lead_out_of_its_volume() {
    with_daemon(|node| {
        node.write("private/file", "private");
        let volume = json!({ "hostPath": { "path": node.path("host") } });
        let below =
            |path: &str, script: &str| mounting(volume.clone(), json!({ "subPath": path }), script);
        node.job("inside", below("a/b", "echo inside >/data/file"));
        assert_eq!(node.read("host/a/b/file"), "inside\n");

        for path in ["../private", "a/../../private", "/etc"] {
            node.try_apply("", &object("Pod", "up", json!({ "spec": below(path, IDLE) })))
                .refused(&["subPath"]);
        }
        for (name, target) in
            [("absolute", node.path("private")), ("relative", "../private".to_owned())]
        {
            symlink(target, node.path(&format!("host/{name}"))).unwrap();
            node.pod(
                name,
                with(below(name, "cat /data/file"), json!({ "restartPolicy": "Never" })),
            );
            let end =
                node.ended(name).pointer(&format!("{FIRST}/state/terminated")).unwrap().clone();
            assert_eq!(end["reason"], "StartError", "{end}");
        }
    });
}

#[test]
fn retained_data_outlives_sandbox_claim_volume_and_daemon() {
    with_daemon(|node| {
        let volume = object(
            "PersistentVolume",
            "notes",
            json!({ "spec": { "persistentVolumeReclaimPolicy": "Retain" } }),
        );
        node.apply(volume.clone());
        claim(node, "first", "notes");
        let write =
            format!("umask 077; echo kept >/data/file; echo >/host/written; {}", gate("go"));
        node.pod(
            "writer",
            with(
                on_claim("first", &write),
                json!({ "securityContext": { "runAsUser": 1000 }, "restartPolicy": "Never" }),
            ),
        );
        node.until_written("written", "\n");
        node.attempt("rm pvc/first").refused(&["in use by sandbox writer"]);
        node.attempt("rm pv/notes").refused(&["bound to claim first"]);
        node.ok("rm --force pvc/first writer");
        assert_eq!(node.inspect("pv/notes")["status"]["phase"], "Released");

        // A stranger's claim gets a volume of its own.
        claim(node, "stranger", "");
        assert_eq!(node.job("stranger", on_claim("stranger", "ls /data")), "");
        node.ok("rm pv/notes");
        node.crash_and_start();
        node.apply(volume);
        claim(node, "second", "notes");
        let read = on_claim("second", "cat /data/file; stat -c %u /data/file");
        assert_eq!(
            node.job("reader", with(read, json!({ "securityContext": { "runAsUser": 1000 } }))),
            "kept\n1000"
        );
    });
}

#[test]
fn the_policy_delete_removes_what_cubelet_made_and_nothing_else() {
    with_daemon(|node| {
        node.write("host/theirs/old", "");
        for name in ["ours", "theirs"] {
            let path = node.path(&format!("host/{name}"));
            let spec =
                json!({ "hostPath": { "path": path }, "persistentVolumeReclaimPolicy": "Delete" });
            node.apply(object("PersistentVolume", name, json!({ "spec": spec })));
        }
        for (name, volume) in [("ours", "ours"), ("theirs", "theirs"), ("managed", "")] {
            node.pod(
                name,
                with(on_claim(name, "touch /data/new"), json!({ "restartPolicy": "Never" })),
            );
            node.until_described(name, "no PersistentVolumeClaim");
            claim(node, name, volume);
            assert_eq!(node.ended(name)["status"]["phase"], "Succeeded");
        }
        let count = |dir| {
            let names =
                fs::read_dir(node.root.join(dir)).unwrap().map(|it| it.unwrap().file_name());
            names.filter(|name| name.to_str().unwrap().starts_with("pvc-")).count()
        };
        let managed = || [count("volumes"), count("volumes/.disks")];
        assert_eq!((node.names("pv").len(), managed()), (3, [1, 1]));

        node.ok("rm pvc/ours pvc/theirs pvc/managed");
        assert_eq!((node.names("pv").len(), managed()), (0, [0, 0]));
        assert!(!Path::new(&node.path("host/ours")).exists());
        assert!(Path::new(&node.path("host/theirs/old")).exists());
    });
}

#[test]
fn a_volume_that_cannot_be_reclaimed_fails_only_its_own_delete() {
    with_daemon(|node| {
        let (path, aside) = (node.path("host/stuck"), node.path("host/aside"));
        let spec =
            json!({ "hostPath": { "path": path }, "persistentVolumeReclaimPolicy": "Delete" });
        node.apply(object("PersistentVolume", "stuck", json!({ "spec": spec })));
        claim(node, "stuck", "stuck");
        node.job("writer", on_claim("stuck", "true"));
        fs::rename(&path, &aside).unwrap();
        symlink(node.path("elsewhere"), &path).unwrap();
        fs::create_dir(node.path("elsewhere")).unwrap();
        node.attempt("rm pvc/stuck").refused(&["host/stuck"]);

        node.apply(object("ConfigMap", "other", json!({})));
        node.ok("rm configmap/other");
        node.attempt("rm pv/stuck").refused(&["host/stuck"]);
        fs::remove_file(&path).unwrap();
        node.ok("rm pv/stuck");
    });
}

fn sized_volume(node: &Node, size: &str) {
    node.apply(object(
        "PersistentVolume",
        "sized",
        json!({ "spec": { "capacity": { "storage": size } } }),
    ));
    claim(node, "sized", "sized");
}

/// Fills the volume, and prints how many MiB more it took.
const FILL: &str = "! cat /dev/zero 2>/dev/null >/data/more; echo $(($(stat -c %s /data/more) >> 20)); rm /data/more";

#[test]
fn a_persistent_volume_is_held_to_its_capacity_and_grows_with_it() {
    with_daemon(|node| {
        sized_volume(node, "16Mi");
        let first = node.job("first", on_claim("sized", &format!("echo kept >/data/file; {FILL}")));
        assert!((11..16).contains(&first.parse().unwrap()), "{first}");
        assert_eq!(node.read("root/volumes/sized/file"), "kept\n");

        sized_volume(node, "48Mi");
        let second = node.job("second", on_claim("sized", FILL));
        assert!((39..48).contains(&second.parse().unwrap()), "{second}");
        node.crash_and_start();
        assert_eq!(node.read("root/volumes/sized/file"), "kept\n");
        node.stop();
        assert!(!node.root.join("volumes/sized").exists(), "it must not pass for an empty volume");
        node.start();
    });
}

#[test]
fn a_directory_that_is_larger_than_its_volumes_capacity_keeps_its_files_and_takes_no_more() {
    with_daemon(|node| {
        let describe = "find . -printf '%p %m %U %n %s %l\\n' -type f -exec sha256sum {} + | grep -v '^. ' | sort";
        let before = sh(&format!(
            "mkdir -p {0} && cd {0} && head -c 20M /dev/urandom >large && ln large twin && mkfifo pipe &&
             ln -s /etc/shadow link && chown 1234 twin && chmod 640 twin && {describe}",
            node.path("root/volumes/sized")
        ));
        sized_volume(node, "8Mi");
        let after = node.job("first", on_claim("sized", &format!("cd /data; {describe}")));
        assert_eq!(after, before.trim_end());
        let full = node.job("second", on_claim("sized", "! head -c 1M /dev/zero 2>&1 >/data/more"));
        assert_contains(&full, &["No space left"]);
        let freed =
            node.job("third", on_claim("sized", &format!("rm /data/large /data/twin; {FILL}")));
        assert!((5..=8).contains(&freed.parse().unwrap()), "{freed}");
    });
}
