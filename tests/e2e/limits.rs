//! The limits that the daemon holds requests to. Those of one spec or file are tested where it is read.

use serde_json::{Value, json};

use crate::support::{
    Run,
    manifests::{object, shell},
    on_host, on_node,
};

fn pod(container: Value, volumes: Value) -> Value {
    let spec = json!({ "containers": [shell("main", "true", container)], "volumes": volumes });
    object("Pod", "box", json!({ "spec": spec }))
}

#[test]
fn a_request_past_a_limit_is_refused_by_it_and_leaves_nothing() {
    on_host(|node| {
        node.configure("engine: {maxSandboxes: 1}");
        node.start();
        let large = pod(json!({ "args": vec!["x".repeat(120_000); 9] }), json!([]));
        node.try_apply("", &large).refused(&["1 MiB"]);

        for number in 0..5 {
            node.write(&format!("large/{number}.yaml"), "#".repeat(4 << 20));
        }
        node.attempt("apply -f large").refused(&["16 MiB"]);
        (0..=10_000).for_each(|number| drop(node.write(&format!("many/{number}.yaml"), "")));
        node.attempt("apply -f many").refused(&["10000 files"]);

        for file in 0..11 {
            let name = |number| json!({ "metadata": { "name": format!("s{file}-{number}") } });
            let items = Vec::from_iter((0..1000).map(name));
            let list = json!({ "apiVersion": "v1", "kind": "SecretList", "items": items });
            node.write(&format!("objects/{file}.json"), list.to_string());
        }
        node.attempt("apply -f objects").refused(&["10000 objects"]);
        assert_eq!(node.names("secrets"), [""; 0]);

        node.ok("run -d --name only host sleep 1000");
        node.attempt("run host true").refused(&["maxSandboxes"]);
        let mut exec = node.command("exec only");
        for file in 0..5 {
            let line = |number| format!("V{file}_{number}={}\n", "x".repeat(100_000));
            exec.args([
                "--env-file",
                &node.write(&format!("{file}.env"), String::from_iter((0..10).map(line))),
            ]);
        }
        exec.arg("true").finish().refused(&["large"]);
    });
}

#[test]
fn a_volume_that_repeats_a_value_past_its_limit_holds_up_only_its_pod() {
    on_node(|node| {
        node.apply(object("ConfigMap", "map", json!({ "data": { "a": "x".repeat(1 << 20) } })));
        let items = Vec::from_iter(
            (0..16).map(|number| json!({ "key": "a", "path": format!("{number}") })),
        );
        node.apply(pod(
            json!({}),
            json!([{ "name": "v", "configMap": { "name": "map", "items": items } }]),
        ));
        node.until_described("box", "over 8 MiB");
    });
}

#[test]
fn a_sandbox_runs_out_of_terminals_and_of_room_in_dev() {
    on_node(|node| {
        let terminals =
            "import os\ntry:\n for n in range(999): os.openpty()\nexcept OSError: print(n)";
        assert_eq!(node.command("run --rm host python3 -c").arg(terminals).finish().ok(), "256");
        let fill = "for dir in /dev /dev/shm; do fallocate -l 63M $dir/a && ! fallocate -l 2M $dir/b && echo full; done";
        assert_eq!(node.sh("run --rm host", fill), "full\nfull");
    });
}
