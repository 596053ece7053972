//! The files of a snapshot at another root.

use serde_json::json;

use super::{assert_is_empty, export, remove_all, restart, trusting, with_two_roots};
use crate::support::{
    Node,
    manifests::{IDLE, assert_contains, object, shell},
};

/// Every file with its attributes and its content.
fn listing(node: &Node, name: &str, dirs: &str) -> String {
    let script = format!(
        "find {dirs} -xdev ! -name 'host*' ! -name resolv.conf | sort | while read it; do
             stat -c '%N %F %a %u:%g' $it; [ -d $it ] || stat -c '%s %h %y' $it
             [ -L $it -o ! -f $it -o $it = /data/holes ] || head -c 99 $it | cksum
         done"
    );
    node.exec(name, &script)
}

#[test]
fn a_chain_of_snapshots_arrives_whole_and_its_image_is_stored_once() {
    with_two_roots(|near, far| {
        near.import_busybox("base");
        near.ok("run -d --name first base sleep 1000");
        near.exec("first", "mkdir -p /data/old/deep; echo deep >/data/old/deep/file; rm /bin/vi");
        near.ok("snapshot first early");
        near.ok("clone early --name second");
        near.exec(
            "second",
            "set -e; cd /data; mv old new; echo more >new/more; ln new/more twin; ln -s new link
             cp -a /tmp /spare; rm -r /tmp; mkdir /tmp; mkfifo /tmp/pipe; chown 1234:99 twin
             chmod 4750 twin; touch -d 2001-01-01 /etc/group; rm /etc/passwd
             mv /bin /programs; /programs/ln -s programs /bin; rm /bin/ed
             echo start >holes; truncate -s 100G holes; echo end >>holes",
        );
        near.ok("snapshot second saved -l kept=yes");
        let file = export(near, "saved");
        assert!(std::fs::metadata(&file).unwrap().len() < 20 << 20);

        assert_eq!(far.ok(&format!("import {file}")), "snapshot/saved");
        far.ok(&format!("import {file} --name again"));
        assert_eq!(far.names("snapshots -l kept=yes"), ["again", "saved"]);
        assert_eq!(far.json("image ls -o json").as_array().unwrap().len(), 2);
        far.crash();
        far.start();
        far.ok("clone saved --name copy");
        let dirs = "/bin /programs /etc /tmp /data /spare";
        assert_eq!(listing(far, "copy", dirs), listing(near, "second", dirs));
        assert_eq!(far.exec("copy", "echo $IMAGE; tail -c 4 /data/holes"), "base\nend");
        assert_eq!(far.exec("copy", "cd /data; echo changed >twin; cat new/more"), "changed");

        remove_all(far);
        restart(far, "node: {imageMinimumGCAge: 0s, imageMaximumGCAge: 1ms}");
        far.ok("gc");
        assert_is_empty(far);
    });
}

#[test]
fn each_container_of_a_running_pod_on_host_brings_its_changes() {
    with_two_roots(|near, far| {
        let containers = ["main", "second"].map(|name| shell(name, IDLE, json!({})));
        near.apply(object("Pod", "pod", json!({ "spec": { "containers": containers } })));
        near.ready("pod");
        near.exec("pod", "rm /usr/bin/tac; rm -r /usr/share/misc; mkdir /usr/share/misc /own");
        near.sh("exec -c second pod --", "echo second >/usr/local/file");
        far.ok(&format!("import {}", export(near, "pod --files-only")));
        far.ok("clone pod --name copy");
        let script = "ls -A /usr/share/misc; ls -d /usr/bin/tac /usr/local/file /own 2>&-; true";
        assert_eq!(far.exec("copy", script), "/own");
        assert_eq!(far.ok("exec -c second copy -- tac /usr/local/file"), "second");

        near.exec("pod", "mv /usr/share/doc /usr/share/moved");
        near.attempt("export --artifact pod --files-only never")
            .refused(&["share/moved", "renamed"]);
        assert!(!near.scratch.join("never").exists());
        near.ok("rm --force pod");
        assert_is_empty(near);
    });
}

#[test]
fn a_snapshot_keeps_its_name_in_e2bs_api_only_with_a_trusted_key() {
    with_two_roots(|near, far| {
        near.ok("run -d --name one host sleep 1000");
        let mut snapshot =
            object("SandboxSnapshot", "s", json!({ "spec": { "sandboxName": "one" } }));
        snapshot["apiVersion"] = json!("cubelet.dev/v1alpha1");
        snapshot["metadata"]["annotations"] =
            json!({ "cubelet.dev/e2b-snapshot": r#"{"name": "site", "tag": "v1"}"# });
        snapshot["metadata"]["labels"] = json!({ "cubelet.dev/own": "yes" });
        near.apply(snapshot);
        near.ok("wait snapshot/s");
        assert_contains(&near.ok("ls snapshots"), &["E2B-NAME", "site:v1"]);
        let file = export(near, "default/site:v1");

        far.ok(&format!("import {file} --name foreign"));
        assert!(!far.ok("ls snapshots").contains("site:v1"));
        restart(far, &trusting(near, ""));
        far.ok(&format!("import {file}"));
        assert_contains(&far.ok("ls snapshots"), &["site:v1"]);
        assert_eq!(far.names("snapshots -l cubelet.dev/own"), ["s"]);
    });
}

#[test]
fn a_snapshot_on_a_duplicate_of_a_disk_moves_to_another_root() {
    crate::support::on_xfs(|near| {
        super::two_roots(near, |near, far| {
            near.ok("run -d --name box host sleep 1000");
            let write = "head -c 20M /dev/urandom >/file; ln /file /twin; rm /usr/bin/yes";
            near.sh("exec box --", write);
            let show = "test ! -e /usr/bin/yes && stat -c %h /twin && sha256sum /file";
            near.ok("snapshot box saved");
            far.ok(&format!("import {}", super::export(near, "snapshot/saved")));
            far.ok("clone saved --name copy");
            assert_eq!(far.sh("exec copy --", show), near.sh("exec box --", show));
        });
    });
}
