//! Runtime classes, side by side in one daemon.

use serde_json::json;

use crate::support::{manifests::*, on_host, on_node, require, sh};

const CLASSES: [&str; 4] = ["builtin", "runc", "crun", "runsc"];

fn require_runtimes() {
    CLASSES[1..].iter().for_each(|class| drop(require(class, class)));
}

#[test]
fn every_class_runs_beside_the_others_and_is_adopted() {
    require_runtimes();
    on_node(|node| {
        for class in CLASSES {
            let run = format!("run -d --name {class} --runtime {class} --network none --init host");
            node.sh(&run, "echo up; sleep 1000");
            node.until_logged(class, "up");
        }
        node.crash();
        node.start();
        for class in CLASSES {
            assert_eq!(node.inspect(class)["spec"]["runtimeClassName"], class);
            let kernel = node.sh(&format!("exec {class} --"), "echo $(hostname) >/tmp/a; uname -r");
            assert_eq!(kernel.trim() == sh("uname -r").trim(), class != "runsc", "{kernel}");
            node.ok(&format!("snapshot {class} of-{class}"));
            node.ok(&format!("clone of-{class} --name clone"));
            assert_eq!(node.inspect("clone")["spec"]["runtimeClassName"], class);
            assert_eq!(node.ok("exec clone -- cat /tmp/a"), class);
            assert!(node.ok(&format!("stats {class}")).contains(class));
            node.ok(&format!("rm clone {class}"));
            node.ok(&format!("rm snapshot/of-{class}"));
        }
        node.assert_nothing_is_left();
    });
}

#[test]
fn runc_and_crun_have_the_sandboxs_network() {
    require_runtimes();
    on_node(|node| {
        for (class, port) in [("runc", 8080), ("crun", 8081)] {
            let serve = "echo served >/tmp/page; busybox httpd -p 80 -h /tmp; echo up; sleep 1000";
            node.sh(&format!("run -d --name {class} --runtime {class} -p {port}:80 host"), serve);
            node.until_logged(class, "up");
            assert_eq!(sh(&format!("curl -sS http://127.0.0.1:{port}/page")).trim(), "served");
        }
    });
}

#[test]
fn what_a_class_cannot_do_is_refused_by_name() {
    on_node(|node| {
        let cases: [(&str, &[&str]); 4] = [
            (
                "--runtime kata",
                &["spec.runtimeClassName", "no runtime class kata", "builtin, crun"],
            ),
            ("--runtime ../up", &["runtimeClassName"]),
            ("--runtime runsc", &["spec.network.mode", "runsc does not support networking"]),
            ("--runtime runsc --network none --pids-limit 9", &["limits.pids", "process limits"]),
        ];
        for (flags, words) in cases {
            assert_eq!(node.attempt(&format!("run {flags} host true")).refused(words), 125);
        }
        node.attempt("image ls --runtime kata").refused(&["no runtime class kata"]);
        assert_eq!(node.ok("image --runtime runc ls"), node.ok("image ls"));

        let containers = ["a", "b"].map(|name| shell(name, IDLE, json!({})));
        let spec = json!({
            "runtimeClassName": "runsc", "network": { "mode": "None" }, "containers": containers,
        });
        let file =
            node.write("pod.json", object("Pod", "two", json!({ "spec": spec })).to_string());
        node.attempt(&format!("apply -f {file}")).refused(&["spec.containers", "several"]);
        node.assert_nothing_is_left();
    });
}

#[test]
fn a_template_is_set_up_and_run_by_its_class() {
    require_runtimes();
    with_daemon(|node| {
        let template = json!({
            "apiVersion": "cubelet.dev/v1alpha1", "kind": "SandboxTemplate",
            "metadata": { "name": "walled" },
            "spec": {
                "runtimeClassName": "runsc",
                "podTemplate": { "spec": {
                    "network": { "mode": "None" }, "containers": [shell("main", IDLE, json!({}))],
                } },
                "setup": ["uname -r >/built-on"],
            },
        });
        let set = json!({
            "apiVersion": "cubelet.dev/v1alpha1", "kind": "SandboxSet",
            "metadata": { "name": "pool" }, "spec": { "templateName": "walled" },
        });
        node.ok(&format!("apply -f {}", node.write("all.yaml", format!("{template}\n---\n{set}"))));
        node.ok("wait set/pool --for ready");
        let claimed = node.ok("claim pool");
        let kernels = node.sh(&format!("exec {claimed} --"), "uname -r | cat - /built-on | uniq");
        assert!(
            kernels.lines().count() == 1 && kernels.trim() != sh("uname -r").trim(),
            "{kernels}"
        );
    });
}

#[test]
fn a_broken_class_is_explained_and_the_others_go_on() {
    require_runtimes();
    on_host(|node| {
        let boaster = node.write(
            "boaster",
            "#!/bin/sh\ncase $* in *--version) echo 9.9;; *) echo all talk >&2; exit 1; esac",
        );
        sh(&format!("chmod +x {boaster}"));
        node.configure(&format!(
            "runtimeClasses:
               gone: {{path: /opt/gone/crun}}
               odd: {{kind: runc, args: [--odd-flag]}}
               idle: {{kind: runc, path: {boaster}}}"
        ));
        node.start();
        node.attempt("run --runtime gone host true").refused(&["class gone", "/opt/gone/crun"]);
        node.attempt("run --runtime odd host true").refused(&["runc create failed", "odd-flag"]);
        assert_eq!(node.ok("run --rm --runtime runc host echo fine"), "fine");
        node.assert_nothing_is_left();

        let report = node.attempt("doctor --config config.yaml").stdout();
        for (class, verdict, words) in [
            ("gone", "failed", "is missing"),
            ("odd", "failed", "odd-flag"),
            ("idle", "failed", "all talk"),
            ("runsc", "ok", "it runs a sandbox"),
        ] {
            let line = report.lines().find(|line| line.contains(&format!("class {class} ")));
            assert!(
                line.is_some_and(|line| line.starts_with(verdict) && line.contains(words)),
                "{report}"
            );
        }
        assert!(!sh(&format!("ls -A {}", node.root.display())).contains("check"));
    });
}

#[test]
fn a_class_that_makes_no_sense_stops_the_daemons_start() {
    on_host(|node| {
        for (config, word) in [
            ("runtimeClasses: {mine: {path: /bin/mine}}", "runtimeClasses.mine: kind"),
            ("runtimeClasses: {builtin: {kind: runc}}", "Cubelet's own"),
            ("runtimeClasses: {Mine: {kind: runc}}", "lower-case"),
            ("engine: {defaultRuntimeClass: mine}", "no runtime class mine"),
        ] {
            node.configure(config);
            node.attempt("serve --config config.yaml").refused(&[word]);
            assert!(
                node.attempt("doctor --config config.yaml").stdout().contains(word),
                "{config}"
            );
        }
        node.configure("");
    });
}

#[test]
fn a_sandbox_keeps_its_class_and_is_left_alone_while_that_is_out_of_the_config() {
    require_runtimes();
    on_host(|node| {
        let classes = "runtimeClasses: {quick: {kind: crun}}";
        node.configure(&format!("{classes}\nengine: {{defaultRuntimeClass: quick}}"));
        node.start();
        node.ok("run -d --name old host sleep 1000");
        node.sh("exec old --", "echo kept >/dev/shm/note");
        node.stop();

        node.configure("");
        node.start();
        node.attempt("exec old -- true").refused(&["runtime class quick has left the config"]);
        assert_eq!(node.ok("run --rm host echo fine"), "fine");
        node.ok("gc");
        node.stop();

        node.configure(classes);
        node.start();
        assert_eq!(node.inspect("old")["spec"]["runtimeClassName"], "quick");
        assert_eq!(node.ok("exec old -- cat /dev/shm/note"), "kept");
    });
}
