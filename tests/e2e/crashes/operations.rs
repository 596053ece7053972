//! The operations that a fault interrupts, and the state that each must leave.

use std::{fs, process::Command};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{
    Outcome, daemon_of,
    invariants::{
        WORKLOAD, assert_nothing_ran_twice, container, is_backing_off, is_hibernated, is_running,
        sandboxes, until_status_is_true, workloads,
    },
};
use crate::pools::Freezer;
use crate::support::{
    Background, Finished, Node, Run, busybox_layout, eventually,
    manifests::{FIRST, exec, object, shell, with},
    require, sh, signal,
};

pub(super) trait Operation {
    /// Keys for the section `node` of the config.
    fn node_settings(&self) -> &str {
        ""
    }

    /// Other sections of the config.
    fn other_settings(&self) -> String {
        String::new()
    }

    /// Runs once, with no daemon.
    fn stage(&mut self, _: &mut Node) {}

    /// Runs before each try.
    fn prepare(&mut self, node: &Node) {
        start(node, "victim", "host");
    }

    fn perform(&self, node: &Node) -> Finished;

    /// Runs after recovery, and removes what it made other than sandboxes.
    fn check(&mut self, node: &Node, outcome: &Outcome);
}

fn run(node: &Node, name: &str, image: &str) -> Finished {
    let flags = "-d --init --restart always -m 64m -p 8080:80 -v ./host:/host";
    node.script(&format!("run --name {name} {flags} {image}"), WORKLOAD).finish()
}

fn start(node: &Node, name: &str, image: &str) {
    run(node, name, image).ok();
    eventually("it runs", || workloads().len() == 1);
}

fn pod_spec(node: &Node, container: Value, more: Value) -> Value {
    let mounts = json!([{ "name": "data", "mountPath": "/data" }]);
    let main =
        shell("main", WORKLOAD, with(json!({ "init": true, "volumeMounts": mounts }), container));
    let spec = json!({ "containers": [main], "volumes": [{ "name": "data", "emptyDir": {} }] });
    node.with_host_volume(with(spec, more))
}

fn victim(node: &Node) -> Option<Value> {
    sandboxes(node).into_iter().find(|each| each["metadata"]["name"] == "victim")
}

/// The victim takes commands, and has restarted only if the fault has killed it.
#[track_caller]
fn assert_victim_lives(node: &Node, outcome: &Outcome) {
    let victim = victim(node).expect("the sandbox is lost");
    if outcome.spared_containers() {
        assert_eq!(container(&victim)["restartCount"], 0, "{victim:#}");
    } else if is_backing_off(&victim) {
        return;
    }
    node.ok("exec victim -- true");
}

/// `run`, which is undone unless it was acknowledged.
pub(super) struct Create;

impl Operation for Create {
    fn prepare(&mut self, _: &Node) {}

    fn perform(&self, node: &Node) -> Finished {
        run(node, "victim", "host")
    }

    fn check(&mut self, node: &Node, outcome: &Outcome) {
        if outcome.is_acknowledged() {
            assert_eq!(node.inspect("victim")["metadata"]["uid"], outcome.answer.ok());
        }
        if victim(node).is_some() {
            return assert_victim_lives(node, outcome);
        }
        assert_nothing_ran_twice(node, outcome);
        node.write("host/starts", "");
        // Its name and its port are free.
        start(node, "victim", "host");
    }
}

/// A pod, which is finished once it is stored. It must not run again, whatever happens.
pub(super) struct Apply;

impl Operation for Apply {
    fn prepare(&mut self, _: &Node) {}

    fn perform(&self, node: &Node) -> Finished {
        let spec = pod_spec(node, json!({}), json!({ "restartPolicy": "Never" }));
        node.try_apply("", &object("Pod", "victim", json!({ "spec": spec })))
    }

    fn check(&mut self, node: &Node, outcome: &Outcome) {
        match victim(node) {
            Some(pod) if outcome.spared_containers() => assert!(is_running(&pod), "{pod:#}"),
            Some(pod) => assert_eq!(container(&pod)["restartCount"], 0, "{pod:#}"),
            None => assert!(!outcome.is_acknowledged(), "the pod is lost"),
        }
    }
}

pub(super) struct Destroy;

impl Operation for Destroy {
    fn prepare(&mut self, node: &Node) {
        let hook = json!({ "lifecycle": { "preStop": exec("true") } });
        node.apply(object("Pod", "victim", json!({ "spec": pod_spec(node, hook, json!({})) })));
        node.ready("victim");
        eventually("it runs", || workloads().len() == 1);
    }

    fn perform(&self, node: &Node) -> Finished {
        node.attempt("rm victim")
    }

    fn check(&mut self, node: &Node, outcome: &Outcome) {
        if victim(node).is_some() {
            assert!(!outcome.is_acknowledged(), "the sandbox is back");
            assert_victim_lives(node, outcome);
        }
    }
}

/// A container ends, and its policy starts it again.
pub(super) struct Restart;

impl Operation for Restart {
    fn perform(&self, node: &Node) -> Finished {
        signal(workloads()[0], Signal::SIGKILL);
        let mut answer = node.attempt("inspect -o json victim");
        eventually("it restarts, or cannot", || {
            answer = node.attempt("inspect -o json victim");
            let shown = serde_json::from_slice(&answer.bytes);
            shown.map_or(true, |it| container(&it)["restartCount"] != 0 || is_backing_off(&it))
        });
        answer
    }

    fn check(&mut self, node: &Node, outcome: &Outcome) {
        assert!(victim(node).is_some(), "the sandbox is lost");
        if outcome.spared_containers() {
            node.until("victim", &format!("{FIRST}/restartCount"), 1);
            node.until("victim", &format!("{FIRST}/lastState/terminated/exitCode"), 137);
            node.ok("exec victim -- true");
        }
    }
}

pub(super) struct SetPaused(pub(super) bool);

impl Operation for SetPaused {
    fn prepare(&mut self, node: &Node) {
        start(node, "victim", "host");
        if !self.0 {
            node.ok("pause victim");
        }
    }

    fn perform(&self, node: &Node) -> Finished {
        node.attempt(if self.0 { "pause victim" } else { "resume victim" })
    }

    fn check(&mut self, node: &Node, outcome: &Outcome) {
        if outcome.spared_containers() {
            let is_frozen = Freezer::of("sleep 1000").is_frozen();
            assert!(is_frozen == self.0 || !outcome.is_acknowledged());
            eventually("the status agrees with the kernel", || {
                node.names("--state paused").is_empty() != is_frozen
            });
        }
        node.attempt("resume victim");
        until_status_is_true(node);
        assert_victim_lives(node, outcome);
    }
}

/// The workload records each start, so one that is restored shows none.
pub(super) struct SetHibernated(pub(super) bool);

impl Operation for SetHibernated {
    fn other_settings(&self) -> String {
        crate::hibernation::settings()
    }

    fn prepare(&mut self, node: &Node) {
        start(node, "victim", "host");
        if !self.0 {
            node.ok("pause --hibernate victim");
            eventually("its cgroup is gone", || {
                sh("find /sys/fs/cgroup -ignore_readdir_race -path '*/sandboxes/*' -type d")
                    .is_empty()
            });
        }
    }

    fn perform(&self, node: &Node) -> Finished {
        node.attempt(if self.0 { "pause --hibernate victim" } else { "resume victim" })
    }

    fn check(&mut self, node: &Node, outcome: &Outcome) {
        let was_hibernated = is_hibernated(&victim(node).expect("the sandbox is lost"));
        assert!(was_hibernated == self.0 || !outcome.is_acknowledged());
        let resumed = node.attempt("resume victim");
        until_status_is_true(node);
        if was_hibernated {
            resumed.ok();
            assert_eq!(container(&node.inspect("victim"))["restartCount"], 0);
        }
        assert_victim_lives(node, outcome);
    }
}

/// A snapshot with memory, whose source goes on.
pub(super) struct SnapshotMemory;

impl Operation for SnapshotMemory {
    fn other_settings(&self) -> String {
        crate::hibernation::settings()
    }

    fn perform(&self, node: &Node) -> Finished {
        node.attempt("snapshot --memory victim saved")
    }

    fn check(&mut self, node: &Node, outcome: &Outcome) {
        let phases = || {
            Vec::from_iter(
                node.json("ls snapshots -o json")
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|it| it["status"]["phase"].clone()),
            )
        };
        eventually("it is whole or gone", || phases().iter().all(|phase| phase == "Ready"));
        eventually("the source is thawed", || node.names("--state paused").is_empty());
        assert_victim_lives(node, outcome);
        if phases().is_empty() {
            return assert!(!outcome.is_acknowledged(), "the snapshot is lost");
        }
        let starts = node.read("host/starts");
        node.ok("clone saved --name copy");
        node.ok("exec copy -- pgrep -x sleep");
        node.ok("rm --force copy");
        node.ok("rm snapshot/saved");
        assert!(!node.read("host/starts")[starts.len()..].contains("copy"), "it started anew");
    }
}

/// The export of a hibernated sandbox, which goes by way of a snapshot.
pub(super) struct Export;

impl Operation for Export {
    fn other_settings(&self) -> String {
        crate::hibernation::settings()
    }

    fn prepare(&mut self, node: &Node) {
        SetHibernated(false).prepare(node);
    }

    fn perform(&self, node: &Node) -> Finished {
        node.attempt("export --artifact victim artifact")
    }

    fn check(&mut self, node: &Node, _: &Outcome) {
        eventually("its snapshot is gone", || node.names("snapshots").is_empty());
        node.ok("resume victim");
        assert_eq!(container(&node.inspect("victim"))["restartCount"], 0);
    }
}

/// The import of a hibernated sandbox, with its image.
pub(super) struct Import;

impl Operation for Import {
    fn node_settings(&self) -> &str {
        "imageMinimumGCAge: 0s, imageMaximumGCAge: 1ms"
    }

    fn other_settings(&self) -> String {
        crate::hibernation::settings()
    }

    fn prepare(&mut self, node: &Node) {
        if !node.scratch.join("artifact").exists() {
            node.import_busybox("base");
            start(node, "victim", "base");
            node.exec("victim", "echo saved >/state");
            node.ok("pause --hibernate victim");
            node.ok("export --artifact victim artifact");
            node.ok("rm victim");
            eventually("the image is unused", || node.attempt("image rm base").code == Some(0));
            crate::artifacts::assert_is_empty(node);
        }
    }

    fn perform(&self, node: &Node) -> Finished {
        node.attempt("import artifact")
    }

    fn check(&mut self, node: &Node, outcome: &Outcome) {
        if victim(node).is_some() {
            let starts = node.read("host/starts");
            node.ok("resume victim");
            assert_eq!(node.exec("victim", "cat /state"), "saved");
            assert_eq!(
                (workloads().len(), node.read("host/starts")),
                (1, starts),
                "it started anew"
            );
            node.ok("rm --force victim");
        } else {
            assert!(!outcome.is_acknowledged(), "the sandbox is lost");
        }
        eventually("its snapshot is gone, and its image can be collected", || {
            node.ok("gc");
            node.json("image ls -o json").as_array().unwrap().len() == 1
        });
        crate::artifacts::assert_is_empty(node);
    }
}

/// A new image, limit and label, all or none.
pub(super) struct Update;

impl Operation for Update {
    fn stage(&mut self, node: &mut Node) {
        node.start();
        ["old", "new"].into_iter().for_each(|name| node.import_busybox(name));
        node.stop();
    }

    fn prepare(&mut self, node: &Node) {
        start(node, "victim", "-l edition=old old");
    }

    fn perform(&self, node: &Node) -> Finished {
        node.attempt("update victim --image new -m 128m -l edition=new")
    }

    fn check(&mut self, node: &Node, outcome: &Outcome) {
        // Updates take turns, so the one that was cut short is over after this one.
        node.ok("update victim -l checked=yes");
        until_status_is_true(node);
        let victim = victim(node).expect("the sandbox is lost");
        let edition = victim["metadata"]["labels"]["edition"].as_str().unwrap();
        assert!(edition == "new" || !outcome.is_acknowledged(), "the update is lost");
        let (spec, mebibytes) =
            (&victim["spec"]["containers"][0], if edition == "new" { 128 } else { 64 });
        assert_eq!(spec["image"], edition);
        assert_eq!(spec["resources"]["limits"]["memory"], format!("{mebibytes}Mi"));
        if outcome.spared_containers() {
            assert_eq!(container(&victim)["restartCount"], u32::from(edition == "new"));
        } else if is_backing_off(&victim) {
            return;
        }
        let inside =
            "cd /sys/fs/cgroup; echo $IMAGE $(cat memory.max memory/memory.limit_in_bytes 2>&-)";
        assert_eq!(node.exec("victim", inside), format!("{edition} {}", mebibytes << 20));
    }
}

pub(super) struct Snapshot;

impl Operation for Snapshot {
    fn prepare(&mut self, node: &Node) {
        start(node, "victim", "host");
        node.exec("victim", "echo saved >/state");
    }

    fn perform(&self, node: &Node) -> Finished {
        node.attempt("snapshot victim base")
    }

    fn check(&mut self, node: &Node, outcome: &Outcome) {
        eventually("the sandbox is thawed", || node.names("--state paused").is_empty());
        assert_victim_lives(node, outcome);
        if node.attempt("wait snapshot/base --for ready").code == Some(0) {
            node.ok("clone base --name clone -- sleep 1001");
            assert_eq!(node.ok("exec clone -- cat /state"), "saved");
            node.ok("rm --force clone");
            node.ok("rm snapshot/base");
        } else {
            assert!(!outcome.is_acknowledged(), "the snapshot is lost");
        }
        eventually("no snapshot is left", || {
            node.names("snapshots").is_empty() && node.snapshot_layers() == 0
        });
    }
}

/// A sandbox that keeps its files has all the old ones or all the snapshot's.
pub(super) struct Rollback;

impl Operation for Rollback {
    fn prepare(&mut self, node: &Node) {
        let spec = pod_spec(node, json!({ "keepFiles": true }), json!({}));
        node.apply(object("Pod", "victim", json!({ "spec": spec })));
        node.ready("victim");
        eventually("it runs", || workloads().len() == 1);
        node.exec("victim", "echo saved >/one; echo saved >/two");
        node.ok("snapshot victim base");
        node.exec("victim", "echo later >/one; echo later >/two; sync /one /two");
    }

    fn perform(&self, node: &Node) -> Finished {
        node.attempt("rollback victim base")
    }

    fn check(&mut self, node: &Node, outcome: &Outcome) {
        let is_begun = victim(node).expect("the sandbox is lost")["spec"]["snapshotName"] == "base";
        assert!(is_begun || !outcome.is_acknowledged(), "the rollback is lost");
        let expected = if is_begun { "saved\nsaved" } else { "later\nlater" };
        eventually("it has the files of one moment", || {
            node.attempt("exec victim -- cat /one /two").stdout().trim() == expected
                || is_backing_off(&victim(node).unwrap())
        });
        assert_nothing_ran_twice(node, outcome);
        node.ok("rm --force victim");
        node.ok("rm snapshot/base");
        node.write("host/starts", "");
    }
}

/// Takes a set's one member, and has a second sandbox made. The set refills meanwhile.
pub(super) struct Claim;

impl Operation for Claim {
    fn prepare(&mut self, node: &Node) {
        node.apply(node.pool(1, WORKLOAD, json!({}), json!({})));
        node.ok("wait set/pool --for ready");
        eventually("it runs", || workloads().len() == 1);
    }

    fn perform(&self, node: &Node) -> Finished {
        node.attempt("claim pool --replicas 2")
    }

    fn check(&mut self, node: &Node, outcome: &Outcome) {
        let mut held = Vec::new();
        let claims = node.ok("ls claims -q");
        if !claims.is_empty() && node.attempt(&format!("wait {claims}")).code == Some(0) {
            held = node.claimed();
            assert_eq!(held.len(), 2, "a claim has all or none");
        }
        assert_eq!(node.claimed(), held);
        if outcome.is_acknowledged() {
            let mut told: Vec<_> = outcome.answer.ok().lines().map(str::to_owned).collect();
            told.sort();
            assert_eq!(held, told);
        }
        // The next claim gets another.
        let next = node.ok("claim pool");
        assert!(!held.contains(&next), "{next} has two owners");
        node.ok(&format!("rm --force set/pool {}", node.ok("ls claims -q")));
    }
}

const PULLED: &str = "127.0.0.1:5000/team/app:1";

#[derive(Default)]
pub(super) struct Pull {
    registries: Vec<Background>,
}

impl Operation for Pull {
    fn stage(&mut self, node: &mut Node) {
        self.registries.push(node.registry());
        let layout = busybox_layout(node, "app", "--config.cmd true");
        node.write("second/note", "on top");
        let (second, skopeo) = (node.path("second"), require("skopeo", "skopeo"));
        sh(&format!(
            "tar -cf {second}.tar -C {second} note && umoci raw add-layer --image {layout}:latest {second}.tar &&
             {} --insecure-policy copy -q --dest-tls-verify=false oci:{layout}:latest docker://{PULLED}",
            skopeo.display()
        ));
    }

    fn prepare(&mut self, node: &Node) {
        // A daemon on a boot of its own has another loopback.
        let network = format!("/proc/{}/ns/net", daemon_of(node));
        if fs::read_link(&network).unwrap() != fs::read_link("/proc/self/ns/net").unwrap() {
            let mut registry = Command::new(require("nsenter", "util-linux"));
            registry.args([&format!("--net={network}"), "docker-registry", "serve"]);
            let registry = registry.arg(node.path("registry.yaml")).background();
            let sockets = format!("/proc/{}/net/tcp", daemon_of(node));
            eventually("the registry listens", || {
                fs::read_to_string(&sockets).unwrap().contains(&format!(":{:04X} ", 5000))
            });
            self.registries.push(registry);
        }
    }

    fn perform(&self, node: &Node) -> Finished {
        node.attempt(&format!("image pull {PULLED}"))
    }

    fn check(&mut self, node: &Node, outcome: &Outcome) {
        self.registries.truncate(1);
        let policy = if outcome.is_acknowledged() { "never" } else { "missing" };
        assert_eq!(node.ok(&format!("run --rm --pull {policy} {PULLED} cat /note")), "on top");
        node.ok(&format!("image rm {PULLED}"));
        until_no_image_is_left(node);
    }
}

fn until_no_image_is_left(node: &Node) {
    assert_eq!(node.json("image ls -o json").as_array().unwrap().len(), 1, "only `host` stays");
    // The names of `host`'s own layers begin with a letter that is no hex digit.
    let find = format!(
        "cd {}/images; find images names tmp -mindepth 1; find layers -mindepth 1 -maxdepth 1 -name '[0-9a-f]*'",
        node.root.display()
    );
    eventually("no file of an image is left", || sh(&find).is_empty());
}

/// Collects a live sandbox's dead run, a finished sandbox, an orphan and an image.
pub(super) struct Collect;

impl Operation for Collect {
    fn node_settings(&self) -> &str {
        "maximumDeadContainersPerContainer: 0, deadContainerTTL: 1ms, containerGCPeriod: 1h,
         imageMinimumGCAge: 0s, imageMaximumGCAge: 1ms, imageGCHighThresholdPercent: 100"
    }

    fn stage(&mut self, node: &mut Node) {
        busybox_layout(node, "app", "--config.cmd true");
    }

    fn prepare(&mut self, node: &Node) {
        start(node, "victim", "host");
        node.ok(&format!("image import {} --name app", node.path("app.oci")));
        node.ok("run --name done app");
        node.ok("image unpin app");
        Restart.perform(node);
        until_status_is_true(node);
        node.write("root/sandboxes/0123456789abcdef/file", "");
    }

    fn perform(&self, node: &Node) -> Finished {
        node.attempt("gc")
    }

    fn check(&mut self, node: &Node, outcome: &Outcome) {
        if outcome.is_acknowledged() {
            for kind in ["container", "sandbox", "orphan", "image"] {
                let removed = outcome.answer.ok();
                assert!(removed.lines().any(|line| line.starts_with(kind)), "{removed}");
            }
        }
        // An image that is listed is whole.
        let run = node.attempt("run --rm --pull never app");
        assert!(run.code == Some(0) || run.stderr.contains("not on this machine"), "{run:?}");
        eventually("the next collections finish the work", || {
            let collected = node.attempt("gc");
            assert_eq!((collected.code, &*collected.stderr), (Some(0), ""));
            node.names("") == ["victim"] && !node.ok("image ls").contains("app")
        });
        until_no_image_is_left(node);
        if outcome.spared_containers() {
            node.attempt("logs --previous victim").refused(&["collected"]);
            assert_eq!(container(&victim(node).unwrap())["restartCount"], 1);
            node.ok("exec victim -- true");
        }
    }
}
