//! The daemon's resource use.

use std::{fmt, fs, thread, time::Duration};

use cubelet_test_host::scaled;
use tokio::runtime::Runtime;

use super::e2b;
use crate::support::{Node, sh};

/// Spare disks go after ten seconds.
const IDLE_TIMEOUT: Duration = Duration::from_secs(11);

#[derive(Debug)]
pub(super) struct Reading {
    memory_bytes: u64,
    descriptors: u64,
    threads: u64,
    series: u64,
    store_bytes: u64,
    /// The size of the root, less the store and the files of disks, whose journals fill as they are reused.
    disk_bytes: u64,
    files: u64,
}

impl Reading {
    pub(super) const HEADING: &str = "| lives | memory, KiB | descriptors | threads | metric series | store, KiB | disk, KiB | files |";

    pub(super) fn at_rest(node: &Node, runtime: &Runtime) -> Self {
        thread::sleep(IDLE_TIMEOUT);
        Self::take(node, runtime)
    }

    pub(super) fn take(node: &Node, runtime: &Runtime) -> Self {
        let pid = node.daemon_pid();
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let first_number = |text: &str| text.split_whitespace().next().unwrap().parse().unwrap();
        let field = |name| first_number(status.split_once(name).unwrap().1);
        // The audit record is meant to grow, up to limits of its own.
        let du = |unit| {
            first_number(&sh(&format!(
                "du -sx {unit} --exclude=store --exclude=ext4 --exclude=audit {} || true",
                node.root.display()
            )))
        };
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() as u64;
        let metrics = runtime.block_on(e2b::metrics(node.read("root/api-key").trim())).unwrap();
        Self {
            memory_bytes: (field("RssAnon:") + field("VmSwap:")) << 10,
            descriptors,
            threads: field("Threads:"),
            series: metrics.lines().filter(|line| !line.starts_with('#')).count() as u64,
            store_bytes: fs::metadata(node.root.join("store/records.redb")).unwrap().len(),
            disk_bytes: du("-B1"),
            files: du("--inodes"),
        }
    }

    /// What is larger in `now` than this reading allows: its name, its value and its bound.
    pub(super) fn outgrown_by(&self, now: &Self, memory_slack: u64) -> Vec<(&str, u64, u64)> {
        let bounds = [
            ("memory", now.memory_bytes, self.memory_bytes + memory_slack),
            ("descriptors", now.descriptors, self.descriptors),
            // The collectors' periodic work keeps a thread or two.
            ("threads", now.threads, self.threads + 2),
            // A rare outcome gets its series when it first happens.
            ("metric series", now.series, self.series + 75),
            // The file grows by doubling.
            ("store", now.store_bytes, self.store_bytes * 2),
            ("disk", now.disk_bytes, self.disk_bytes + (64 << 10)),
            ("files", now.files, self.files),
        ];
        bounds.into_iter().filter(|(_, now, most)| now > most).collect()
    }

    /// Fails unless the daemon comes down to this reading.
    pub(super) fn assert_not_outgrown(&self, node: &Node, runtime: &Runtime, memory_slack: u64) {
        let began = std::time::Instant::now();
        while let grown @ [_, ..] = &self.outgrown_by(&Self::take(node, runtime), memory_slack)[..]
        {
            assert!(
                began.elapsed() < scaled(IDLE_TIMEOUT * 3),
                "these are above their bounds: {grown:?}"
            );
            thread::sleep(Duration::from_secs(1));
        }
    }
}

impl fmt::Display for Reading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { descriptors, threads, series, files, .. } = self;
        let [memory, store, disk] =
            [self.memory_bytes, self.store_bytes, self.disk_bytes].map(|bytes| bytes >> 10);
        write!(
            f,
            "| {memory} | {descriptors} | {threads} | {series} | {store} | {disk} | {files} |"
        )
    }
}
