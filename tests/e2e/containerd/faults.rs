//! A containerd that restarts, is absent or hangs.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use super::{beside_containerd, config, on_containerd};
use crate::support::{
    Node, Run, eventually,
    manifests::{FIRST, serving_manifests, shell},
    pid_of, require, signal,
};

/// Starts a sandbox that runs `script` once the test has made the file `gate/open`.
fn gated(node: &Node, name: &str, script: &str) {
    node.write("gate/shut", "");
    node.sh(
        &format!("run -d --name {name} -v {}:/gate host", node.path("gate")),
        &format!("until [ -e /gate/open ]; do sleep 0.05; done; {script}"),
    );
}

#[test]
fn sandboxes_go_on_while_containerd_is_away_and_nothing_is_released_on_a_guess() {
    on_containerd(|node, containerd| {
        node.ok("run -d --name stays host sleep 1001");
        node.ok("run -d --name doomed host sleep 1002");
        gated(node, "ends", "echo last words; exit 3");
        let (first, address) =
            (pid_of("sleep 1001"), node.inspect("doomed")["status"]["podIP"].clone());

        containerd.kill();
        for name in ["stays", "doomed", "ends"] {
            node.until(name, "/status/phase", "Unknown");
        }
        node.write("gate/open", "");
        node.until_logged("ends", "last words");
        let mut removal = node.command("rm --force doomed").background();
        eventually("its delete is accepted", || {
            node.inspect("doomed")["metadata"]["deletionTimestamp"].is_string()
        });
        node.ok("gc");
        assert!(removal.is_running() && pid_of("sleep 1002").is_some());
        assert!(address.is_string() && node.inspect("doomed")["status"]["podIP"] == address);

        containerd.start_again();
        node.until("stays", "/status/phase", "Running");
        node.until("ends", &format!("{FIRST}/state/terminated/exitCode"), 3);
        assert_eq!(removal.wait().0, Some(0));
        assert_eq!((pid_of("sleep 1001"), pid_of("sleep 1002")), (first, None));
        assert_eq!(node.attempt("run --rm host false").code, Some(1));
    });
}

#[test]
fn no_output_is_lost_while_both_daemons_are_down() {
    on_containerd(|node, containerd| {
        gated(node, "chatty", "seq 200000; touch /gate/done; exit 5");
        node.crash();
        containerd.kill();
        node.write("gate/open", "");
        eventually("it has written all", || fs::exists(node.path("gate/done")).unwrap());

        node.start();
        node.until("chatty", "/status/phase", "Unknown");
        containerd.start_again();
        node.until("chatty", &format!("{FIRST}/state/terminated/exitCode"), 5);
        assert!(node.ok("logs chatty").lines().eq((1..=200_000).map(|number| number.to_string())));
    });
}

/// Kills the daemon while containerd's runtime is at `verb`.
fn crash_during(verb: &str) {
    beside_containerd(|node, containerd| {
        let (runc, gate) = (require("runc", "runc"), node.path("host/gate"));
        containerd.install(
            "runc",
            &format!(
                "case \"$*\" in *' {verb} '*) echo here >{gate}; until [ -e {gate}-open ]; do sleep 0.05; done;; esac
                 exec {} \"$@\"",
                runc.display()
            ),
        );
        serving_manifests(
            node,
            |engine| config(containerd, "", engine),
            |node| {
                let containers = [shell("main", "echo ran | tee -a /host/runs", json!({}))];
                node.pod("job", json!({ "restartPolicy": "Never", "containers": containers }));
                node.until_written("gate", "here");
                node.crash();
                node.open("gate-open");
                node.start();
                assert_eq!(node.ended("job")["status"]["phase"], "Succeeded");
                assert_eq!((&*node.read("host/runs"), &*node.ok("logs job")), ("ran\n", "ran"));
            },
        );
    });
}

#[test]
fn a_program_runs_once_if_the_daemon_dies_while_its_task_is_created() {
    crash_during("create");
}

#[test]
fn a_program_runs_once_if_the_daemon_dies_while_its_task_is_started() {
    crash_during("start");
}

#[test]
fn a_dead_socket_is_named_and_other_classes_work() {
    beside_containerd(|node, containerd| {
        containerd.kill();
        node.start();
        let socket = containerd.socket().display().to_string();
        for words in ["run --rm host true", "run --rm busybox", "image ls"] {
            node.attempt(words).refused(&[&socket, "nothing listens there"]);
        }
        let doctor = node.attempt(&format!("doctor --config {}", node.path("config.yaml")));
        assert!(doctor.code != Some(0) && doctor.stdout().contains(&socket), "{doctor:?}");
        assert_eq!(node.ok("run --rm --runtime builtin host echo fine"), "fine");
        node.ok("gc");
        node.assert_nothing_is_left();

        containerd.start_again();
        assert_eq!(node.ok("run --rm host echo back"), "back");
    });
}

#[test]
fn a_containerd_that_hangs_gets_an_error_in_the_stated_time() {
    beside_containerd(|node, containerd| {
        node.start();
        node.ok("run -d --name web host sleep 1000");
        node.stop();
        node.configure(&config(containerd, "timeoutSeconds: 3", ""));
        node.start();

        let pid = containerd.pid().unwrap().cast_signed();
        signal(pid, Signal::SIGSTOP);
        node.attempt("run --rm host true").refused(&["containerd", "did not answer in 3 s"]);
        node.until("web", "/status/phase", "Unknown");
        assert_eq!(node.ok("run --rm --runtime builtin host echo fine"), "fine");
        signal(pid, Signal::SIGCONT);
        node.until("web", "/status/phase", "Running");
    });
}

#[test]
fn a_runtime_that_fails_is_quoted_and_one_that_hangs_is_given_up() {
    beside_containerd(|node, containerd| {
        let runc = require("runc", "runc").display().to_string();
        let on_create = |action: &str| {
            containerd.install(
                "runc",
                &format!("case \"$*\" in *' create '*) {action};; esac; exec {runc} \"$@\""),
            );
        };
        node.start();
        on_create(r#"echo '{"level":"error","msg":"out of luck"}' >"$4"; exit 1"#);
        node.attempt("run --rm host true").refused(&["out of luck"]);

        node.stop();
        node.configure(&config(containerd, "timeoutSeconds: 3", ""));
        node.start();
        on_create("exec sleep 1000");
        node.attempt("run --rm host true").refused(&["did not answer in 3 s"]);
        eventually("the sandbox is gone", || node.names("").is_empty());
    });
}
