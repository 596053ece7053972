//! Containers as containerd's tasks.

use nix::sys::signal::Signal;

use super::{beside_containerd, config, on_containerd, task_of};
use crate::support::{Run, eventually, manifests::FIRST, parent_of, pid_of, sh, signal};

#[test]
fn the_flag_adds_a_class_whose_sandboxes_are_tasks_with_the_usual_walls() {
    beside_containerd(|node, containerd| {
        node.configure("");
        node.start_with(&format!("--containerd {}", containerd.socket().display()));
        node.ok("run -d --name plain host sleep 1001");
        node.ok("run -d --name web --runtime containerd --memory 64Mi host sleep 1002");
        assert_eq!(containerd.ctr("cubelet", "tasks ls -q"), task_of(node, "web"));
        assert_eq!(containerd.ctr("cubelet", "namespaces ls -q"), "cubelet");

        let walls = "grep -E '^(CapBnd|CapEff|Seccomp):' /proc/1/status; awk '{print $1, $3}' /proc/1/uid_map
                     stat -c %u /usr/bin/env; cat /proc/1/oom_score_adj; ls /sys/class/net";
        assert_eq!(node.sh("exec web --", walls), node.sh("exec plain --", walls));
        let user = sh(&format!("stat -c %u /proc/{}", pid_of("sleep 1002").unwrap()));
        assert!(user.trim().parse::<u32>().unwrap() >= 0x7000_0000, "{user}");
        assert_eq!(sh("grep -c /run/cubelet- /proc/self/mounts || true").trim(), "0");

        let echo = "cat >/dev/stdout; echo oops >/dev/stderr; exit 7";
        let ended = node.script("run --rm -i -u 1234 --runtime containerd host", echo).feed(b"in");
        assert_eq!((ended.code, &*ended.stdout(), &*ended.stderr), (Some(7), "in", "oops\n"));
    });
}

#[test]
fn what_is_done_to_a_task_behind_the_daemons_back_shows() {
    on_containerd(|node, containerd| {
        node.ok("run -d --name web host sleep 1000");
        let task = task_of(node, "web");
        let is_paused = || node.names("--state paused") == ["web"];
        containerd.ctr("cubelet", &format!("tasks pause {task}"));
        eventually("it is paused", is_paused);
        containerd.ctr("cubelet", &format!("tasks resume {task}"));
        eventually("it runs", || !is_paused());

        node.ok("pause web");
        assert!(containerd.ctr("cubelet", "tasks ls").contains("PAUSED"));
        node.ok("resume web");
        containerd.ctr("cubelet", &format!("tasks kill --signal SIGKILL {task}"));
        node.until("web", &format!("{FIRST}/state/terminated/exitCode"), 137);
    });
}

#[test]
fn a_container_whose_shim_or_monitor_is_killed_ends() {
    on_containerd(|node, _| {
        node.ok("run -d --name a host sleep 1001");
        signal(parent_of(pid_of("sleep 1001").unwrap()), Signal::SIGKILL);
        node.until("a", &format!("{FIRST}/state/terminated/exitCode"), 137);
        assert_eq!(pid_of("sleep 1001"), None);
        node.ok("rm a");
        // A killed shim leaves its socket.
        sh("rm -f /run/containerd/s/*");

        node.ok("run -d --name b host sleep 1002");
        let monitor = sh("pgrep --newest -x cubelet-monitor");
        signal(monitor.trim().parse().unwrap(), Signal::SIGKILL);
        node.until("b", "/status/phase", "Failed");
        eventually("its program is gone", || pid_of("sleep 1002").is_none());
    });
}

#[test]
fn a_sweep_removes_our_orphans_and_nobody_elses_containers() {
    on_containerd(|node, containerd| {
        node.ok("run -d --name web host sleep 1000");
        let info = containerd.ctr("cubelet", &format!("containers info {}", task_of(node, "web")));
        let info: serde_json::Value = serde_json::from_str(&info).unwrap();
        let owner = info["Labels"]["cubelet.dev/owner"].as_str().unwrap();
        let create = |namespace: &str, owner: &str, sandbox: &str| {
            let labels =
                format!("--label cubelet.dev/owner={owner} --label cubelet.dev/run={sandbox}.a.0");
            let root = node.path("");
            containerd.ctr(
                namespace,
                &format!("containers create {labels} --rootfs {root} {sandbox}.a.0"),
            );
        };
        create("cubelet", owner, "00000000000000aa");
        create("cubelet", "ffffff.containerd", "00000000000000bb");
        create("other", owner, "00000000000000aa");
        let lease = format!("cubelet-{}-work-1", &owner[..6]);
        for namespace in ["cubelet", "other"] {
            containerd.ctr(namespace, &format!("leases create --id {lease}"));
        }

        let listed = |namespace| containerd.ctr(namespace, "containers ls -q");
        assert!(node.ok("gc --dry-run").contains("00000000000000aa"));
        assert_eq!(listed("cubelet").lines().count(), 3);
        node.ok("gc");
        assert_eq!(listed("cubelet"), format!("00000000000000bb.a.0\n{}", task_of(node, "web")));
        assert_eq!(containerd.ctr("cubelet", "leases ls -q"), "");
        assert_eq!(listed("other"), "00000000000000aa.a.0");
        assert_eq!(containerd.ctr("other", "leases ls -q"), lease);
        containerd.ctr("cubelet", "containers rm 00000000000000bb.a.0");
    });
}

#[test]
fn a_class_names_its_shim_and_one_that_is_unknown_needs_consent() {
    beside_containerd(|node, containerd| {
        let shim = containerd.install_unknown_shim();
        node.configure(&format!(
            "{}runtimeClasses:\n  wary: {{shim: {shim}}}\n  vm: {{shim: {shim}, allowHostUsers: true}}
  absent: {{shim: io.containerd.absent.v2, allowHostUsers: true}}",
            config(containerd, "", "")
        ));
        node.start();
        node.attempt("run --rm --runtime wary host true").refused(&["wary", "allowHostUsers"]);
        node.attempt("run --rm --runtime absent host true").refused(&["containerd-shim-absent-v2"]);

        node.ok("run -d --name web --runtime vm host sleep 1000");
        assert!(containerd.ctr("cubelet", "containers ls").contains(shim));
        assert_eq!(node.sh("exec -u nobody web --", "id -un"), "nobody");
        node.attempt("snapshot web copy").refused(&["vm", "snapshots"]);

        let doctor = node.attempt(&format!("doctor --config {}", node.path("config.yaml")));
        let said = doctor.stdout();
        let line = |class: &str| said.lines().find(|line| line.contains(class)).unwrap();
        assert!(line("class containerd").contains("io.containerd.runc.v2"), "{said}");
        assert!(line("class absent").contains("containerd-shim-absent-v2 is not in"), "{said}");
        assert_ne!(doctor.code, Some(0));
    });
}
