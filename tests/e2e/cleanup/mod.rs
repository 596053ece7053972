//! A node that stays clean, on a small filesystem that really fills up.

mod capacity;
mod containers;
mod images;
mod orphans;
mod pressure;
mod quota;
mod settings;
mod shared_blocks;

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
};

use nix::sys::statvfs::statvfs;
use serde_json::{Value, json};

use crate::support::{Node, Run, eventually, layout_of, on_disk, on_small_disk, require, sh};

const MI: u64 = 1 << 20;
/// Only `gc` and the start of a daemon collect anything.
const ONLY_ON_REQUEST: &str = "--container-gc-period 1h --image-gc-period 1h --orphan-gc-period 1h \
                               --eviction-monitoring-period 1h";

const METRICS: &str = "--metrics-listen 127.0.0.1:9100";

/// The value of a series of a daemon that was started with [`METRICS`].
#[track_caller]
fn metric(series: &str) -> u64 {
    let (mut stream, mut text) = (TcpStream::connect("127.0.0.1:9100").unwrap(), String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut text).unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok());
    value.unwrap_or_else(|| panic!("{series} is not in:\n{text}"))
}

/// A shell command that writes a file of this many MiB.
fn fill(file: &str, mebibytes: u64) -> String {
    format!("yes {file} | head -c {mebibytes}M >{file}")
}

fn pod(name: &str, spec: Value) -> Value {
    json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name }, "spec": spec })
}

fn container(name: &str, script: &str) -> Value {
    json!({ "name": name, "image": "host", "command": ["sh", "-c", script] })
}

/// The `KIND NAME` of each removal in a report.
fn removed(report: &Value) -> Vec<String> {
    let word = |each: &Value, key| each[key].as_str().unwrap().to_owned();
    let removals = report["removals"].as_array().unwrap().iter();
    removals.map(|each| word(each, "kind") + " " + &word(each, "name")).collect()
}

#[track_caller]
fn assert_about(bytes: &Value, mebibytes: u64) {
    let about = mebibytes * MI..(mebibytes + 1) * MI;
    assert!(about.contains(&bytes.as_u64().unwrap()), "{bytes} is not {mebibytes} MiB");
}

impl Node {
    #[track_caller]
    fn declare(&self, manifest: &Value) {
        self.command("apply -f -").feed(manifest.to_string().as_bytes()).ok();
    }

    /// Runs `gc`, and checks that it does what a dry run says, after which nothing is left to do.
    #[track_caller]
    fn collect(&self) -> Value {
        let plan = self.json("gc --dry-run -o json");
        let report = self.json("gc -o json");
        assert_eq!(removed(&report), removed(&plan), "{report:#}");
        assert_eq!(self.ok("gc --dry-run"), "nothing to remove");
        report
    }

    /// The messages of the node's own events with this reason.
    fn event_messages(&self, reason: &str) -> Vec<String> {
        let events = self.ok("events -o json");
        let events = events.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let own = events.filter(|event| event["reason"] == reason && event["namespace"] == "");
        own.map(|event| event["message"].as_str().unwrap().to_owned()).collect()
    }

    /// Waits for a node event with this reason, and returns its message.
    #[track_caller]
    pub(crate) fn await_event(&self, reason: &str) -> String {
        eventually(&format!("the node reports {reason}"), || {
            !self.event_messages(reason).is_empty()
        });
        self.event_messages(reason).remove(0)
    }

    /// The free bytes and inodes of the root's filesystem, each in percent.
    fn free(&self) -> (u64, u64) {
        let disk = statvfs(&self.root).unwrap();
        (disk.blocks_available() * 100 / disk.blocks(), disk.files_available() * 100 / disk.files())
    }

    /// Fills the disk, as another program would, until only this many percent of the bytes are free.
    fn leave_bytes(&self, percent: u64) {
        let disk = statvfs(&self.root).unwrap();
        let bytes =
            (disk.blocks_available() - disk.blocks() * percent / 100) * disk.fragment_size();
        sh(&format!("fallocate -l {bytes} $(mktemp {}/foreign.XXX)", self.root.display()));
    }

    fn leave_inodes(&self, percent: u64) {
        let disk = statvfs(&self.root).unwrap();
        for number in disk.files() * percent / 100..disk.files_available() {
            fs::write(self.root.join(format!("foreign.{number}")), "").unwrap();
        }
    }

    /// Makes an image's layer of what a script writes, with a shell.
    fn layer(&self, name: &str, script: &str) -> String {
        let (busybox, tree) = (require("busybox", "busybox-static"), self.path(name));
        sh(&format!(
            "mkdir -p {tree}/bin && cd {tree} && cp {} bin/sh && touch bin/{name} && {script} && tar -cf {tree}.tar .",
            busybox.display()
        ));
        format!("{tree}.tar")
    }

    /// Imports an image of one layer, which can be collected.
    fn add_image(&self, name: &str, script: &str) {
        let layout = layout_of(self, name, &self.layer(name, script), "--config.cmd sh");
        self.ok(&format!("image import {layout} --name example.test/{name}"));
        self.ok(&format!("image unpin example.test/{name}"));
    }

    fn has_image(&self, name: &str) -> bool {
        self.ok("image ls").contains(&format!("/{name}:"))
    }
}
