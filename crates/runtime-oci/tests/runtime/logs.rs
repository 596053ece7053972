//! Rotation of logs, by the monitor.

use std::{fs, io::Read, time::Duration};

use cubelet_gc_policy::LogPolicy;
use cubelet_sandbox_core::{
    adapter::{ContainerConfig, Runtime},
    log::Entry,
};
use cubelet_test_host::{eventually, sh};
use flate2::read::GzDecoder;

use crate::rig::*;

async fn logging(rig: &mut Rig, policy: LogPolicy, script: &str) -> ContainerConfig {
    let mut settings = settings();
    settings.logs = policy;
    rig.restart(settings).await;
    let mut config = rig.script(script).await;
    config.log_path = rig.dir.join("logs/0.log");
    fs::create_dir(rig.dir.join("logs")).unwrap();
    config
}

fn keeping(size: u64, files: usize) -> LogPolicy {
    LogPolicy::default().with_files(size, files).unwrap()
}

/// The names of the log's files, oldest first.
fn names(rig: &Rig) -> Vec<String> {
    let entries = fs::read_dir(rig.dir.join("logs")).unwrap();
    let mut names: Vec<_> =
        entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort_by_key(|name| (name == "0.log", name.clone()));
    names
}

/// What the program wrote. No file may be larger than `size`, or hold a damaged line.
fn output(rig: &Rig, size: usize) -> String {
    let mut output = Vec::new();
    for name in names(rig) {
        let mut content = fs::read(rig.dir.join("logs").join(&name)).unwrap();
        if name.ends_with(".gz") {
            let packed = std::mem::take(&mut content);
            GzDecoder::new(&packed[..]).read_to_end(&mut content).unwrap();
        }
        assert!(content.len() <= size, "{name} has {} bytes", content.len());
        let lines = content.strip_suffix(b"\n").unwrap().split(|byte| *byte == b'\n');
        output.extend(lines.flat_map(|line| Entry::decode(line).unwrap().data));
    }
    String::from_utf8(output).unwrap()
}

fn numbers(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

#[test]
fn the_newest_files_are_kept_under_the_kubelets_names_and_all_but_one_are_gzipped() {
    with_rig(async |rig| {
        let config = logging(rig, keeping(64 << 10, 4), "seq 20000").await;
        rig.run(&config).await.success();
        rig.runtime.stop_sandbox(config.attempt.sandbox).await.unwrap();
        let shapes = names(rig).join(" ").replace(|c: char| c.is_ascii_digit(), "9");
        let rotated = "9.log.99999999-999999";
        assert_eq!(shapes, format!("{rotated}.gz {rotated}.gz {rotated} 9.log"));
        let kept = output(rig, 64 << 10);
        assert!(kept.lines().count() > 4000 && numbers(20_000).ends_with(&kept));
        sh(&format!("gzip --test '{}'/logs/*.gz", rig.dir.display()));
    });
}

#[test]
fn a_line_that_is_longer_than_a_file_is_kept_whole() {
    with_rig(async |rig| {
        let config = logging(rig, keeping(1024, 100), "seq 5000 | tr '\\n' ' '; echo").await;
        let written = rig.run(&config).await.success();
        rig.runtime.stop_sandbox(config.attempt.sandbox).await.unwrap();
        assert_eq!(output(rig, 1024), written);
    });
}

#[test]
fn retained_files_outnumber_the_limit_and_are_compressed_in_time_to_fit_the_cap() {
    with_rig(async |rig| {
        let hour = Duration::from_secs(3600);
        let policy = keeping(64 << 10, 2).with_retention(hour, Some(1 << 20)).unwrap();
        let config = logging(rig, policy, "seq 50000").await;
        rig.run(&config).await.success();
        rig.runtime.stop_sandbox(config.attempt.sandbox).await.unwrap();
        assert!(output(rig, 64 << 10) == numbers(50_000));
    });
}

#[test]
fn retained_files_go_when_their_time_is_over_though_nothing_more_is_written() {
    with_rig(async |rig| {
        let policy = keeping(64 << 10, 2).with_retention(Duration::from_secs(1), None).unwrap();
        let config = logging(rig, policy, &format!("seq 5000; {FOREVER}")).await;
        read_until(&mut rig.start(&config).await, "\n5000\n").await;
        eventually("the older files to go", || names(rig).len() == 2);
    });
}

/// The filesystem holds the cap and no more, so a log that passed it would lose lines.
#[test]
fn the_hard_cap_holds_against_the_fastest_writer() {
    with_rig(async |rig| {
        let hour = Duration::from_secs(3600);
        let policy = keeping(1 << 20, 2).with_retention(hour, Some(4 << 20)).unwrap();
        let config = logging(rig, policy, "head -c 20000000 /dev/urandom | base64 -w 1000").await;
        let dir = format!("'{}/logs'", rig.dir.display());
        sh(&format!("mount -t tmpfs -o size=4120k x {dir}"));
        let written = rig.run(&config).await.success();
        rig.runtime.stop_sandbox(config.attempt.sandbox).await.unwrap();
        let kept = output(rig, 1 << 20);
        assert!(kept.len() > 1 << 20 && written.ends_with(&kept));
        sh(&format!("umount {dir}"));
    });
}
