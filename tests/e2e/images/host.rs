//! Which of the machine's files a sandbox on the `host` image can see.

use std::fs;

use cubelet_test_host::fixture;
use serde_json::json;

use crate::support::{
    Node,
    manifests::{serving_manifests, shell, with_daemon},
    on_host, require, sh,
};

/// Makes `usr` with busybox, and a set-ID `sudo` that prints its effective user and cannot be read.
/// It replaces `/usr`, with the real programs mounted below it, where no sandbox sees them.
fn replace_usr(node: &mut Node) {
    let busybox = require("busybox", "busybox-static");
    node.write("euid.c", "int main() { printf(\"%d\\n\", geteuid()); }");
    sh(&format!(
        "cd {}; umask 022; mkdir -p usr/bin usr/local
         cp {} usr/bin/busybox; for it in sh cat ls mv ln chmod chown mkdir id; do ln usr/bin/busybox usr/bin/$it; done
         cc -static -include stdio.h -include unistd.h -o usr/bin/sudo euid.c; chmod 4111 usr/bin/sudo
         cp usr/bin/sudo usr/local/euid; chmod 4755 usr/local/euid; ln usr/bin/sudo sudo
         mount --bind usr usr; mount --make-private usr
         for it in /usr/bin /usr/sbin /usr/lib* /usr/share; do mkdir -p .$it; mount --bind $it .$it; mount --make-private .$it; done
         mount --bind sudo usr/bin/sudo; mount --rbind usr /usr",
        node.scratch.display(),
        busybox.display()
    ));
    node.reset_leak_baseline();
}

/// Lets a test change `/usr`.
pub(crate) fn overlay_usr(node: &mut Node) {
    let (upper, work) = (node.path("upper"), node.path("work"));
    sh(&format!(
        "mkdir -m 755 {upper} {work}
         mount -t overlay -o lowerdir=/usr,upperdir={upper},workdir={work} usr /usr"
    ));
    node.reset_leak_baseline();
}

/// Writes a secret into files below `/usr/local/NAME`, each of which is closed in another way.
fn write_secrets(name: &str) {
    sh(&format!(
        r#"umask 022; mkdir /usr/local/{name}; cd /usr/local/{name}; mkdir closed
           for it in root group other acl closed/open; do echo hunter2 >$it; done; echo public >public
           chmod 600 root other acl; chmod 640 group; chown 1000:1000 other; chmod 700 closed
           python3 -c 'import os, struct
entries = [(1, 6, -1), (2, 4, 1000), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
os.setxattr("acl", "system.posix_acl_access", acl)'"#
    ));
}

/// Root tries first to make each file its own, since a change copies a file.
fn assert_secrets_are_closed(node: &Node, sandbox: &str, name: &str) {
    let script = format!(
        "cd /usr/local/{name}; exec 2>/dev/null
         for it in root group other acl closed/open; do
             chmod 644 $it; chown 0:0 $it; ln $it /usr/link; mv $it moved; cat $it moved /usr/link
         done
         chmod 755 closed; ls closed; cat closed/open public; true"
    );
    for user in ["1000", "0"] {
        assert_eq!(node.sh(&format!("exec -u {user} {sandbox} --"), &script), "public", "{user}");
    }
}

#[test]
fn of_usr_a_sandbox_reads_only_what_every_user_may_and_root_can_still_change_it() {
    on_host(|node| {
        replace_usr(node);
        write_secrets("before");
        sh("echo public >/usr/local/retracted; mkdir /usr/local/etc; touch /usr/local/etc/npmrc");
        node.start();
        node.sh("run -d --name a host", "busybox sleep 1000");
        assert_secrets_are_closed(node, "a", "before");
        assert_eq!(node.ok("exec a -- cat /usr/local/retracted"), "public");
        write_secrets("after");
        sh("chmod 600 /usr/local/retracted");
        assert_secrets_are_closed(node, "a", "after");
        node.attempt("exec a -- cat /usr/local/retracted").refused(&["Permission denied"]);

        assert_eq!(node.sh("exec -u 1000 a --", "/usr/local/euid; sudo"), "0\n0");
        let change =
            "cd /usr/local; mkdir own; echo own >own/file; chmod 600 own/file; chmod 700 own
                      echo more >>before/public";
        node.sh("exec a --", change);
        node.ok("snapshot a saved");
        let read =
            "cd /usr/local; cat own/file before/public; cat before/root etc/* 2>/dev/null; true";
        node.ok("clone saved --name b");
        for sandbox in ["a", "b"] {
            assert_eq!(node.sh(&format!("exec {sandbox} --"), read), "own\npublic\nmore");
        }
        assert_eq!(sh("cat /usr/local/before/public").trim(), "public");
        node.ok("rm --force a b");
        node.ok("rm snapshot/saved");
    });
}

#[test]
fn a_usr_that_is_itself_an_overlay_keeps_its_secrets_too_and_has_sudo() {
    require("sudo", "sudo");
    on_host(|node| {
        overlay_usr(node);
        serving_manifests(
            node,
            |engine| format!("engine: {{{engine}}}"),
            |node| {
                let container = shell("main", "sleep 1000", json!({}));
                let security = json!({ "supplementalGroups": [27] });
                node.pod("a", json!({ "securityContext": security, "containers": [container] }));
                node.ready("a");
                write_secrets("after");
                assert_secrets_are_closed(node, "a", "after");
                assert_eq!(node.ok("exec -u user a -- sudo id -u"), "0");
                node.attempt("exec -u user a -- sudo cat /usr/local/after/root")
                    .refused(&["denied"]);
            },
        );
    });
}

#[test]
fn a_machine_with_no_sudo_gets_a_stand_in_that_only_the_group_can_use() {
    on_host(|node| {
        overlay_usr(node);
        sh("rm -f /usr/bin/sudo");
        let test = |node: &mut Node| {
            let container = shell("main", "sleep 1000", json!({}));
            let security = json!({ "supplementalGroups": [27] });
            node.pod("a", json!({ "securityContext": security, "containers": [container] }));
            node.pod("b", json!({ "containers": [container] }));
            node.ready("a");
            node.ready("b");
            for (script, expected) in [
                (
                    "A=1 sudo -nE B='2 $C' sh -c 'echo $(id -u) $USER $SUDO_USER $HOME $A $B'",
                    "0 root user /home/user 1 2 $C",
                ),
                ("echo piped | sudo tee /etc/own >/dev/null; sudo -v && cat /etc/own", "piped"),
                ("sudo --user=nobody -g tty -- id -un; sudo -u '#1000' id -G", "nobody\n1000"),
                ("sudo -i pwd; echo 'echo $HOME' | sudo -Hs", "/root\n/root"),
                ("sudo sh -c 'exit 3'; echo $?; sudo absent 2>/dev/null; echo $?", "3\n127"),
                ("sudo -u nobody grep CapEff /proc/self/status | tr -d '\t0'", "CapEff:"),
            ] {
                assert_eq!(node.sh("exec -u user a --", script), expected, "{script}");
            }
            for (words, why) in [
                ("a -- sudo -u absent id", "unknown user absent"),
                ("a -- sudo -b id", "lacks the option -b"),
                ("b -- sudo id", "not in the group sudo"),
                ("b -- sudo-setpriv --reuid 0 id", "denied"),
            ] {
                node.attempt(&format!("exec -u user {words}")).refused(&[why]);
            }
        };
        serving_manifests(node, |engine| format!("engine: {{{engine}}}"), test);
    });
}

#[test]
fn sudo_and_sudo_rs_both_keep_the_callers_variables() {
    require("sudo", "sudo");
    with_daemon(|node| {
        fs::copy(fixture("sudo-rs/bin/sudo"), node.path("host/sudo")).unwrap();
        let container = shell("main", "sleep 1000", json!({}));
        let security = json!({ "supplementalGroups": [27] });
        node.pod("a", json!({ "securityContext": security, "containers": [container] }));
        node.ready("a");
        node.ok("exec a -- install -m 4755 /host/sudo /usr/bin/sudo-rs");
        for sudo in ["sudo", "sudo-rs"] {
            let script = format!(
                "export http_proxy=http://p:1/ USE=a USERS=b L=c PATH=/own:$PATH USER=user LOGNAME=user
                 {sudo} sh -c 'echo $(id -u) $USER $LOGNAME $HOME $http_proxy $USE$USERS$L ${{PATH%%:*}}' 2>&1"
            );
            let said = node.sh("exec -u user a --", &script);
            assert_eq!(said, "0 root root /home/user http://p:1/ abc /own", "{sudo}");
        }
    });
}
