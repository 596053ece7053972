//! Logs that are rotated.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::support::*;

fn start_keeping(node: &mut Node, size: &str, files: u32) {
    node.configure(&format!(
        "node: {{containerLogMaxSize: {size}, containerLogMaxFiles: {files}}}"
    ));
    node.start();
}

fn directory(node: &Node, name: &str, id: &str) -> PathBuf {
    node.root.join(format!("logs/default_{name}_{id}/main"))
}

/// The name and size of each file.
fn files(directory: &Path) -> Vec<(String, u64)> {
    let entries = fs::read_dir(directory).unwrap().flatten();
    entries
        .filter_map(|it| Some((it.file_name().into_string().ok()?, it.metadata().ok()?.len())))
        .collect()
}

fn numbers(first: u32, last: u32) -> String {
    (first..=last).map(|number| format!("{number}\n")).collect()
}

#[test]
fn logs_reads_across_rotated_and_gzipped_files() {
    on_host(|node| {
        start_keeping(node, "64Ki", 50);
        let id = node.sh(
            "run -d --name talker host",
            "seq 10000; until [ -e /go ]; do sleep 0.05; done; seq 10001 20000",
        );
        node.until_logged("talker", "\n10000\n");
        node.attempt("exec talker -- touch /go");
        node.ok("wait talker --for exited");
        let directory = directory(node, "talker", &id);
        let gzipped = || files(&directory).iter().filter(|file| file.0.ends_with(".gz")).count();
        eventually("compression", || gzipped() > 10);

        assert!(node.attempt("logs talker").stdout() == numbers(1, 20_000));
        assert!(node.attempt("logs --tail 15000 talker").stdout() == numbers(5001, 20_000));
        let stamped = node.ok("logs --timestamps talker");
        let lines: Vec<_> = stamped.lines().map(|line| line.split_once(' ').unwrap()).collect();
        assert!(lines.len() == 20_000 && lines.is_sorted_by_key(|(time, _)| time));
        let since = node.attempt(&format!("logs --since {} talker", lines[10_000].0));
        assert!(since.stdout() == numbers(10_001, 20_000));
        assert_eq!(node.ok("logs --since 2999-01-01T00:00:00Z talker"), "");
    });
}

#[test]
fn a_follower_loses_and_repeats_no_line_though_the_files_that_it_read_are_removed() {
    on_host(|node| {
        start_keeping(node, "16Ki", 5);
        // Each burst fills about three files.
        let script = "for n in $(seq 0 9); do
                        seq $((n * 1000 + 1)) $((n * 1000 + 1000))
                        until [ -e /go$n ]; do sleep 0.01; done
                      done; echo end";
        let id = node.sh("run -d --name talker host", script);
        let mut follower = node.command("logs -f talker").background();
        for burst in 0..10 {
            for number in 1..=1000 {
                assert_eq!(follower.line(), (burst * 1000 + number).to_string());
            }
            node.attempt(&format!("exec talker -- touch /go{burst}"));
        }
        assert_eq!(follower.wait(), (Some(0), "end\n".to_owned()));
        eventually("five files", || files(&directory(node, "talker", &id)).len() == 5);
    });
}

#[test]
fn the_bound_holds_against_the_fastest_writer_while_the_daemon_is_down() {
    on_host(|node| {
        start_keeping(node, "256Ki", 3);
        let id = node.ok("run -d --name flood host seq 1000000000000");
        let directory = directory(node, "flood", &id);
        node.crash();

        let mut seen = std::collections::BTreeSet::new();
        eventually("many rotations", || {
            for _ in 0..100 {
                let files = files(&directory);
                // Besides the three: one that is rotated or compressed at this moment.
                assert!(
                    files.len() <= 4 && files.iter().all(|file| file.1 <= 256 << 10),
                    "{files:?}"
                );
                seen.extend(files.into_iter().map(|file| file.0).filter(|name| name.len() == 21));
            }
            seen.len() > 30
        });

        node.start();
        let kept = node.attempt("logs flood").stdout();
        // The first and the last line may be cut.
        let lines: Vec<_> = kept.lines().collect();
        let whole =
            Vec::from_iter(lines[1..lines.len() - 1].iter().map(|it| it.parse::<u64>().unwrap()));
        assert!(whole.len() > 4000 && whole[0] > 100_000, "{} from {}", whole.len(), whole[0]);
        assert!(whole.windows(2).all(|pair| pair[1] == pair[0] + 1));
    });
}

#[test]
fn the_rotated_files_of_earlier_runs_go_with_them() {
    on_host(|node| {
        start_keeping(node, "16Ki", 5);
        let count = node.write("count/runs", "");
        let flags = format!("run -d --name crasher --restart always -v {count}:/runs host");
        let script = "seq 1000; echo >>/runs; [ $(wc -l </runs) -lt 3 ] || exec sleep 100000";
        let directory = directory(node, "crasher", &node.sh(&flags, script));
        eventually("the third run", || node.read("count/runs").len() == 3);
        node.until("crasher", "/status/containerStatuses/0/restartCount", 2);
        node.until_logged("crasher", "\n1000\n");
        node.ok("gc");
        assert!(node.attempt("logs --previous crasher").stdout() == numbers(1, 1000));
        let has_run = |run: &str| files(&directory).iter().any(|file| file.0.starts_with(run));
        eventually("the first run's files to go", || !has_run("0.log"));
        assert!(has_run("1.log."));
    });
}

#[test]
fn a_setting_that_cannot_hold_stops_the_start_and_is_named() {
    on_host(|node| {
        node.attempt("serve --container-log-max-size 10MB").refused(&["container-log-max-size"]);
        node.attempt("serve --container-log-max-files 1").refused(&["container-log-max-files"]);
        let both = "serve --container-log-max-size 1Mi --container-log-max-total-size 2Mi";
        node.attempt(both).refused(&["containerLogMaxTotalSize", "three times"]);
    });
}

#[test]
fn rotations_and_removals_are_events_and_metrics() {
    on_host(|node| {
        node.start_with(
            "--metrics-listen 127.0.0.1:9100 --container-log-max-size 1Ki --container-log-max-files 2",
        );
        // No two of these lines fit in one file.
        let say =
            |step| format!("until [ -e /{step} ]; do sleep 0.05; done; printf '%0600d\\n' {step}");
        node.sh(
            "run -d --name talker host",
            &format!("{}; {}; {}; sleep 1000", say(1), say(2), say(3)),
        );
        node.ok("gc");
        for step in 1..=3 {
            node.ok(&format!("exec talker -- touch /{step}"));
            node.until_logged("talker", &format!("00{step}\n"));
            node.ok("gc");
        }
        let events = node.ok("events");
        let told: Vec<_> = events.lines().filter(|line| line.contains("LogRotated")).collect();
        assert_eq!(told.len(), 2, "{events}");
        assert!(
            told[1].contains("talker/main") && told[1].contains("rotated: 1, old ones removed: 1")
        );
        let metrics = sh("curl -sf --noproxy '*' 127.0.0.1:9100/metrics");
        assert!(metrics.contains("cubelet_log_rotations_total 2\n"), "{metrics}");
        assert!(metrics.contains("removed_total{kind=\"log\",reason=\"limit\"} 1\n"), "{metrics}");
    });
}
