//! `cubelet run`, and the end of a sandbox.

use std::{fs, os::unix::fs::MetadataExt, process::Command, thread};

use nix::sys::signal::Signal;

use crate::support::{Run, eventually, on_host, on_node, pid_of, program, signal};

const END: &str = "/status/containerStatuses/0/state/terminated";

#[test]
fn the_first_command_needs_no_daemon_and_leaves_none() {
    on_host(|node| {
        let runs: Vec<_> = (0..4)
            .map(|n| node.command(&format!("run --rm host echo hi {n}")).background())
            .collect();
        for (n, mut run) in runs.into_iter().enumerate() {
            assert_eq!(run.wait(), (Some(0), format!("hi {n}\n")));
        }
        eventually("the daemon leaves", || !node.socket.exists());
    });
}

#[test]
fn serve_takes_over_from_a_daemon_on_demand_and_is_then_never_guessed_at() {
    on_host(|node| {
        node.ok("run -d --name kept host sleep 1000");
        let pid = pid_of("sleep 1000");
        let mut serve = node.command("serve").background();
        eventually("a client gets no daemon on demand", || {
            let parent = crate::support::sh("ss -Hxlp src /run/cubelet/cubelet.sock");
            parent.contains(&format!("pid={},", serve.pid()))
        });
        assert_eq!(node.inspect("kept")["status"]["phase"], "Running");
        assert_eq!(pid_of("sleep 1000"), pid);
        signal(serve.pid(), Signal::SIGTERM);
        assert_eq!(serve.wait().0, Some(0));
        node.attempt("ls").refused(&["serve"]);
        node.start();
    });
}

#[test]
fn the_host_image_runs_sh_bash_and_python_and_keeps_writes_to_itself() {
    on_node(|node| {
        let script = r#"bash -c 'echo ${BASH_VERSION:+bash}'; python3 -c 'import ssl; print(6 * 7)'
                        touch /usr/bin/from-a-sandbox && test ! -s /etc/shadow && echo done"#;
        assert_eq!(node.sh("run --rm host", script), "bash\n42\ndone");
        assert!(!fs::exists("/usr/bin/from-a-sandbox").unwrap());
        assert_eq!(node.attempt("run --rm host test -e /usr/bin/from-a-sandbox").code, Some(1));
    });
}

#[test]
fn output_and_exit_codes_are_passed_on() {
    on_node(|node| {
        let run = node.script("run --rm host", "printf out; printf 'err $$' >&2; exit 42").finish();
        assert_eq!(
            (run.code, run.stdout().as_str(), run.stderr.as_str()),
            (Some(42), "out", "err $$")
        );
        assert_eq!(node.script("run --rm --init host", "kill -USR1 $$").finish().code, Some(138));
    });
}

#[test]
fn any_bytes_go_in_and_come_out_and_stand_in_the_log() {
    on_node(|node| {
        let bytes: Vec<u8> =
            (0..3_000_000_u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 13) as u8).collect();
        let run = node.command("run -i --name pipe host cat").feed(&bytes);
        assert!(run.code == Some(0) && run.bytes == bytes, "{}", run.stderr);
        assert!(node.attempt("logs pipe").bytes == bytes);
    });
}

#[test]
fn the_log_is_in_the_cri_format_and_can_be_followed_and_tailed() {
    on_node(|node| {
        let script = "echo one; until [ -e /tmp/go ]; do sleep 0.05; done; echo two; echo three";
        let id = node.sh("run -d --name talker host", script);
        let mut follower = node.command("logs -f talker").background();
        assert_eq!(follower.line(), "one");
        node.attempt("exec talker -- touch /tmp/go");
        assert_eq!(follower.wait(), (Some(0), "two\nthree\n".to_owned()));
        assert_eq!(node.ok("logs --tail 1 talker"), "three");

        let log = node.read(&format!("root/logs/default_talker_{id}/main/0.log"));
        let (time, rest) = log.lines().next().unwrap().split_once(' ').unwrap();
        assert_eq!((time.len(), &time[10..11], &time[29..], rest), (30, "T", "Z", "stdout F one"));
    });
}

#[test]
fn flags_set_the_user_directory_variables_and_labels() {
    on_node(|node| {
        node.write("vars.env", "\u{feff}# comment\r\nFROM_FILE=a b\r\n");
        let flags =
            "run --name set -l team=red -u 1234:99 -w /tmp -e A=$(B) --env-file vars.env host";
        let said =
            node.sh(flags, r#"echo "$(id -u):$(id -g) $PWD $A $FROM_FILE $(cat /etc/hostname)""#);
        assert_eq!(said, "1234:99 /tmp $(B) a b set");
        assert_eq!(node.names("-l team=red --state succeeded"), ["set"]);
        assert_eq!(node.names("-l team!=red"), [""; 0]);
    });
}

#[test]
fn a_bind_mount_keeps_its_owners_and_can_be_read_only() {
    on_node(|node| {
        node.write("shared/given", "hello");
        let script =
            "cat /data/given; stat -c ' %u' /data/given; touch /data/made; chown 1234 /data/made";
        assert_eq!(node.sh("run --rm -v ./shared:/data host", script), "hello 0");
        assert_eq!(fs::metadata(node.path("shared/made")).unwrap().uid(), 1234);
        let refused = node.attempt("run --rm -v ./shared:/data:ro host touch /data/other");
        assert!(refused.stderr.contains("Read-only file system"), "{refused:?}");
    });
}

#[test]
fn create_answers_with_the_address_ports_and_time_of_each_step() {
    on_node(|node| {
        let created = node.json("run -d -o json --name web -p 8080:80 host sleep 1000").to_string();
        let sandbox = node.inspect("web");
        let (id, ip) = (&sandbox["metadata"]["uid"], &sandbox["status"]["podIP"]);
        let steps = ["image", "rootfs", "network", "volumes", "cgroup", "containers", "total"];
        for word in [id.as_str().unwrap(), ip.as_str().unwrap(), "8080"].iter().chain(&steps) {
            assert!(created.contains(word), "{word} is not in {created}");
        }
        assert_eq!(node.inspect(id.as_str().unwrap()), sandbox);
    });
}

#[test]
fn running_out_of_memory_is_reported_as_that() {
    on_node(|node| {
        let hog = node
            .command("run --name hog --memory 32m host python3 -c")
            .arg("x = b'x' * (1 << 28)")
            .finish();
        assert_eq!(hog.code, Some(137));
        assert_eq!(node.ok("wait hog --for exited"), "137");
        node.until("hog", &format!("{END}/reason"), "OOMKilled");
        assert!(node.ok("events").contains("OOMKilled"));

        node.ok("run -d --name killed --memory 32m host sleep 1000");
        signal(pid_of("sleep 1000").unwrap(), Signal::SIGKILL);
        node.until("killed", &format!("{END}/reason"), "Error");
    });
}

#[test]
fn limits_reach_the_kernel() {
    on_node(|node| {
        let script = "cd /sys/fs/cgroup; cat memory.max pids.max cpu.max 2>/dev/null ||
                      cat memory/memory.limit_in_bytes pids/pids.max cpu*/cpu.cfs_quota_us";
        let said = node.sh("run --rm --memory 64m --pids-limit 50 --cpus 0.5 host", script);
        assert_eq!(
            said.split_whitespace().take(3).collect::<Vec<_>>(),
            ["67108864", "50", "50000"]
        );
    });
}

#[test]
fn ctrl_c_stops_the_sandbox_whether_or_not_its_program_listens() {
    on_node(|node| {
        let polite = "trap 'echo bye; exit 3' TERM; echo up; sleep 1000 & wait";
        let mut run = node.script("run --name polite --stop-timeout 600 host", polite).background();
        assert_eq!(run.line(), "up");
        signal(run.pid(), Signal::SIGINT);
        assert_eq!(run.wait(), (Some(3), "bye\n".to_owned()));
        node.until("polite", "/status/phase", "Failed");

        let mut run = node.script("run --rm host", "echo up; exec sleep 1000").background();
        assert_eq!(run.line(), "up");
        signal(run.pid(), Signal::SIGINT);
        assert_eq!(run.wait().0, Some(137));
        assert_eq!((node.names(""), pid_of("sleep 1000")), (vec!["polite".to_owned()], None));
    });
}

#[test]
fn a_delete_signals_first_and_can_be_shortened_and_repeated() {
    on_node(|node| {
        node.sh(
            "run -d --name deaf host",
            "trap 'echo told' TERM; echo up; while :; do sleep 0.05; done",
        );
        node.until_logged("deaf", "up");
        let mut patient = node.command("rm --grace 600 deaf").background();
        node.until_logged("deaf", "told");
        assert!(patient.is_running());
        assert!(node.ok("ls").contains("Terminating"));
        node.attempt("run --name deaf host true").refused(&["already exists"]);

        node.ok("rm --grace 1 deaf");
        assert_eq!(patient.wait().0, Some(0));
        node.ok("rm deaf");
        node.ok("wait deaf --for deleted");
        node.assert_nothing_is_left();
    });
}

#[test]
fn force_sends_no_stop_signal() {
    on_node(|node| {
        let script = "trap 'touch /out/told' TERM; echo up; sleep 1000 & wait";
        node.write("out/other", "");
        node.sh("run -d --name busy -v ./out:/out host", script);
        node.until_logged("busy", "up");
        node.ok("rm --force busy");
        assert!(pid_of("sleep 1000").is_none() && !fs::exists(node.path("out/told")).unwrap());
    });
}

#[test]
fn a_pause_shows_in_the_store_and_a_paused_sandbox_ends_gracefully() {
    on_node(|node| {
        node.write("out/other", "");
        node.sh(
            "run -d --name nap -v ./out:/out host",
            "trap 'echo told >/out/told; exit' TERM; echo up; sleep 1000 & wait",
        );
        node.until_logged("nap", "up");
        node.ok("pause nap");
        assert_eq!(node.names("--state paused"), ["nap"]);
        node.attempt("exec nap -- true").refused(&["paused"]);
        node.ok("resume nap");
        node.ok("exec nap -- true");

        node.ok("pause nap");
        node.crash();
        node.start();
        assert_eq!(node.names("--state paused"), ["nap"]);
        node.ok("rm --grace 600 nap");
        assert_eq!(node.read("out/told"), "told\n");
    });
}

#[test]
fn many_sandboxes_come_and_go_at_once() {
    on_node(|node| {
        thread::scope(|scope| {
            for worker in 0..8 {
                let node = &*node;
                scope.spawn(move || {
                    for round in 0..5 {
                        let said = node.ok(&format!(
                            "run --rm --name w{worker} -p {}:80 host echo {round}",
                            9000 + worker
                        ));
                        assert_eq!(said, round.to_string());
                    }
                });
            }
        });
        node.assert_nothing_is_left();
    });
}

#[test]
fn the_embedding_example_runs_a_sandbox() {
    on_host(|node| {
        let said =
            Command::new(program("examples/embed")).env("CUBELET_ROOT", &node.root).finish().ok();
        assert!(said.contains("hello"), "{said}");
    });
}

#[test]
fn doctor_passes_and_completions_load() {
    on_host(|node| {
        let report = node.ok("doctor");
        assert!(report.contains("cgroup") && report.contains("seccomp"), "{report}");
        let script = node.ok("completions bash") + "\ncomplete -p cubelet";
        assert!(Command::new("bash").feed(script.as_bytes()).ok().ends_with(" cubelet"));
    });
}
