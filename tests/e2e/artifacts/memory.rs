//! Processes that go on at another root.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::json;

use super::{assert_is_empty, export, restart, trusting, with_two_roots};
use crate::{
    hibernation::{SERVER, ask, ask_inside, next, start_server},
    support::{
        Node, Run, eventually,
        manifests::{FIRST, assert_contains, object, shell},
        sh,
    },
};

fn id(node: &Node, name: &str) -> String {
    node.inspect(name)["metadata"]["uid"].as_str().unwrap().to_owned()
}

#[test]
fn a_hibernated_sandbox_moves_with_its_id_and_its_processes_and_moves_back() {
    with_two_roots(|near, far| {
        start_server(near, "--init -l team=a");
        let (before, own_id) = (ask(), id(near, "one"));
        near.exec("one", "echo file >/usr/local/file; echo shared >/dev/shm/file");
        near.attempt("export --artifact one never").refused(&["not hibernated", "--files-only"]);
        near.ok("pause --hibernate one");
        let file = export(near, "one");
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
        near.ok("rm one");
        assert_is_empty(near);

        // It needs no place until it is resumed.
        restart(far, &trusting(near, "maxSandboxes: 1"));
        far.ok("run -d --name other host sleep 1000");
        assert_eq!(far.ok(&format!("import {file}")), "sandbox/one");
        far.ok("rm --force other");
        far.crash();
        far.start();
        assert_contains(&far.ok("ls -l team=a"), &["Paused(Hibernated)"]);
        far.ok(&format!("resume {own_id}"));
        assert_eq!(ask(), next(&before));
        assert_eq!(far.exec("one", "cat /usr/local/file /dev/shm/file"), "file\nshared");
        far.until("one", &format!("{FIRST}/restartCount"), 0);

        far.ok("pause --hibernate one");
        let artifact = far.attempt("export --artifact one -").bytes;
        far.ok("rm one");
        assert_is_empty(far);
        near.stop();
        near.configure(&(crate::hibernation::settings() + &trusting(far, "")));
        near.start();
        near.command("import - -n team").feed(&artifact).ok();
        near.ok(&format!("resume -n team {own_id}"));
        assert_eq!(ask(), next(&next(&before)));
    });
}

#[test]
fn a_root_trusts_its_own_key_and_gives_a_second_copy_another_id() {
    with_two_roots(|near, _| {
        start_server(near, "");
        let (before, own_id) = (ask(), id(near, "one"));
        near.ok("pause --hibernate one");
        let file = export(near, "one");
        near.attempt(&format!("import {file}")).refused(&["sandbox/one already exists"]);
        near.ok(&format!("import {file} --name two"));
        assert_ne!(id(near, "two"), own_id);
        near.ok("resume two");
        assert_eq!(ask(), next(&before));
        near.ok("rm --force one two");
        near.ok(&format!("import {file}"));
        assert_eq!(id(near, "one"), own_id);
    });
}

#[test]
fn an_idle_sandbox_is_exported_asleep_and_its_first_use_wakes_it_at_the_other_root() {
    with_two_roots(|near, far| {
        near.sh("run -d --name one host", SERVER);
        near.until_logged("one", "ready");
        let before = ask_inside(near, "one");
        near.ok("update one --hibernate-after-idle 1");
        near.until("one", "/status/hibernated", true);
        let file = export(near, "one");
        assert_eq!(near.inspect("one")["status"]["hibernated"], true);
        near.ok("rm --force one");
        restart(far, &trusting(near, ""));
        assert_eq!(far.json(&format!("import {file} -o json"))["status"]["hibernated"], true);
        assert_eq!(ask_inside(far, "one"), next(&before));
    });
}

#[test]
fn a_pod_resumes_on_a_root_that_lacks_its_image_and_has_no_disks() {
    with_two_roots(|near, far| {
        near.import_busybox("base");
        let script =
            "mkfifo /tmp/ask; exec <>/tmp/ask 3>/tmp/open 4>/tmp/gone; rm /tmp/gone; echo ready
                      while read it; do all=$all$it; echo $IMAGE $all >&3; done";
        let init = shell("init", "true", json!({ "image": "base" }));
        let main = shell("main", script, json!({ "image": "base" }));
        let spec = json!({ "initContainers": [init], "containers": [main] });
        near.apply(object("Pod", "pod", json!({ "spec": spec })));
        near.ready("pod");
        near.until_logged("pod", "ready");
        let tell = |node: &Node, word: &str, expected: &str| {
            node.exec("pod", &format!("echo {word} >/tmp/ask"));
            eventually("it answers", || node.exec("pod", "cat /tmp/open") == expected);
        };
        tell(near, "a", "base a");
        near.ok("pause --hibernate pod");

        restart(far, &(trusting(near, "") + "node: {sandboxDiskLimit: 0}"));
        far.ok(&format!("import {}", export(near, "pod")));
        far.ok("resume pod");
        tell(far, "b", "base a\nbase ab");
        assert_eq!(far.ready("pod")["status"]["initContainerStatuses"][0]["ready"], true);
        far.attempt("run --rm --pull never base true").refused(&["not on this machine"]);
    });
}

#[test]
fn a_bound_unix_socket_and_an_older_version_of_a_program_come_along() {
    crate::support::on_host(|near| {
        crate::images::host::overlay_usr(near);
        sh("cp /usr/bin/python3 /usr/local/bin/snake");
        super::two_roots(near, |near, far| {
            let server = r#"exec /usr/local/bin/snake -c '
import socket
listener = socket.socket(socket.AF_UNIX)
listener.bind("/tmp/socket"), listener.listen(), print("ready", flush=True)
while True: listener.accept()[0].send(b"there")'"#;
            near.sh("run -d --name one host", server);
            near.until_logged("one", "ready");
            near.ok("pause --hibernate one");
            let file = export(near, "one");
            near.ok("rm one");
            sh("rm /usr/local/bin/snake");
            restart(far, &trusting(near, ""));
            far.ok(&format!("import {file}"));
            far.ok("resume one");
            let client = r#"python3 -c 'import socket; it = socket.socket(socket.AF_UNIX)
it.connect("/tmp/socket"); print(it.recv(9).decode())'"#;
            assert_eq!(far.exec("one", client), "there");
        });
    });
}

#[test]
fn memory_comes_only_with_a_trusted_key_and_the_files_come_alone_when_asked() {
    with_two_roots(|near, far| {
        start_server(near, "");
        let (before, key) = (ask(), near.ok("signing-key"));
        near.exec("one", "echo kept >/file");
        near.ok("snapshot --memory one saved");
        near.ok("pause --hibernate one");
        for name in ["one", "saved"] {
            let file = export(near, name);
            far.attempt(&format!("import {file}")).refused(&["--files-only", "trustedKeys", &key]);
            assert_is_empty(far);
            assert_eq!(far.ok(&format!("import {file} --files-only")), format!("snapshot/{name}"));
            far.ok(&format!("clone {name} --name copy"));
            far.until_logged("copy", "ready");
            assert_eq!(far.exec("copy", "cat /file"), "kept");
            assert_ne!(ask_inside(far, "copy"), next(&before));
            super::remove_all(far);
        }
        far.ok(&format!("import {} --name bare", export(near, "saved --files-only")));

        let file = export(near, "snapshot/saved");
        far.stop();
        far.configure(&(trusting(near, "") + "runtime: {criu: ''}"));
        far.start();
        far.attempt(&format!("import {file}")).refused(&["CRIU", "--files-only"]);
        restart(far, &trusting(near, ""));
        far.ok(&format!("import {file}"));
        far.ok("clone saved --name copy");
        assert_eq!(ask_inside(far, "copy"), next(&before));
    });
}
