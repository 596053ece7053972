//! Templates whose program starts once, and goes on in each sandbox.

use serde_json::{Value, json};

use crate::{
    hibernation::with_criu,
    support::{
        Node, eventually,
        manifests::{assert_contains, object, with},
        on_host,
    },
};

/// Each start adds a line of its own, and so does each probe that passes.
fn template(more: Value) -> Value {
    let spec = json!({
        "image": "host",
        "start": "cat /proc/sys/kernel/random/uuid >>/tmp/starts; exec sleep 1000",
        "ready": "pgrep -x sleep && echo >>/tmp/probes",
        "warmStart": true,
    });
    declared("web", with(spec, more))
}

fn declared(name: &str, spec: Value) -> Value {
    let object = object("SandboxTemplate", name, json!({ "spec": spec }));
    with(object, json!({"apiVersion": "cubelet.dev/v1alpha1"}))
}

fn start_of_clone(node: &Node, name: &str) -> String {
    node.ok(&format!("clone template/web --name {name}"));
    node.ok(&format!("exec {name} -- pgrep -x sleep"));
    let starts = node.ok(&format!("exec {name} -- cat /tmp/starts"));
    assert_eq!(starts.lines().count(), 1);
    starts
}

fn warm_snapshots(node: &Node) -> Vec<String> {
    node.names("snapshots -l cubelet.dev/warm-start")
}

fn remove_all(node: &Node) {
    node.ok(&format!("rm --force {} template/web", node.names("").join(" ")));
    eventually("no snapshot is left", || node.names("snapshots").is_empty());
}

#[test]
fn the_program_starts_once_for_each_version_of_the_template_and_outlasts_the_daemon() {
    with_criu("", |node| {
        node.apply(template(json!({"setup": ["echo built >/built"]})));
        node.ok("wait template/web --for ready");
        let starts = std::thread::scope(|scope| {
            let node = &*node;
            ["a", "b", "c"]
                .map(|name| scope.spawn(move || start_of_clone(node, name)))
                .map(|it| it.join().unwrap())
        });
        assert!(starts.iter().all(|each| *each == starts[0]), "{starts:?}");
        assert_eq!(node.names(""), ["a", "b", "c"]);
        assert_eq!(node.sh("exec a --", "cat /built; wc -l </tmp/probes"), "built\n1");
        node.crash_and_start();
        assert_eq!(start_of_clone(node, "d"), starts[0]);

        // Another command gets nothing of the start.
        node.ok("clone template/web --name other --ready-timeout 0 -- sleep 1000");
        assert_eq!(node.attempt("exec other -- test -e /tmp/starts").code, Some(1));

        let old = warm_snapshots(node);
        node.apply(template(json!({"setup": ["echo built >/built"], "ready": "pgrep -x sleep"})));
        assert_ne!(start_of_clone(node, "new"), starts[0]);
        node.ok("rm --force a b c d");
        eventually("the old one has gone", || !warm_snapshots(node).contains(&old[0]));
        remove_all(node);
    });
}

#[test]
fn a_new_value_of_a_secret_starts_the_program_anew() {
    with_criu("", |node| {
        let container = json!({
            "name": "main",
            "image": "host",
            "command": ["sh", "-c", "echo $WORD >/tmp/starts; exec sleep 1000"],
            "envFrom": [{"secretRef": {"name": "words"}}],
            "readinessProbe": {"exec": {"command": ["pgrep", "-x", "sleep"]}},
        });
        node.apply(declared(
            "web",
            json!({"podTemplate": {"spec": {"containers": [container]}}, "warmStart": true}),
        ));
        for word in ["old", "new"] {
            node.apply(object("Secret", "words", json!({"stringData": {"WORD": word}})));
            assert_eq!(start_of_clone(node, word), word);
            node.ok(&format!("rm --force {word}"));
            eventually("there is one snapshot", || warm_snapshots(node).len() == 1);
        }
        node.ok("rm secret/words");
        remove_all(node);
    });
}

#[test]
fn sandboxes_start_cold_if_the_program_cannot_be_saved_or_restored() {
    with_criu("", |node| {
        node.apply(template(json!({})));
        let first = start_of_clone(node, "a");
        let id = node.json("ls snapshots -o json")[0]["metadata"]["uid"].clone();
        std::fs::remove_dir_all(node.root.join("checkpoints").join(id.as_str().unwrap())).unwrap();
        assert_ne!(start_of_clone(node, "b"), first);
        assert_contains(&node.ok("inspect template/web"), &["WarmStartFailed", "checkpoint"]);

        let start =
            "cat /proc/sys/kernel/random/uuid >>/tmp/starts; touch /dev/own; exec sleep 1000";
        node.apply(template(json!({ "start": start })));
        assert_ne!(start_of_clone(node, "c"), start_of_clone(node, "d"));
        assert_eq!(node.ok("inspect template/web").matches("cannot be saved").count(), 1);
        remove_all(node);
    });
}

#[test]
fn without_criu_each_sandbox_starts_its_own_program_and_a_probe_is_required() {
    on_host(|node| {
        node.configure("runtime: {criu: ''}");
        node.start();
        let refused = node.try_apply("", &template(json!({"ready": null})));
        assert_contains(&refused.stderr, &["spec.warmStart", "probe"]);
        node.apply(template(json!({})));
        assert_ne!(start_of_clone(node, "a"), start_of_clone(node, "b"));
        remove_all(node);
    });
}
