//! What `/proc` tells of a process.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use rustix::process::Pid;

pub(crate) fn path(pid: Pid, name: &str) -> PathBuf {
    format!("/proc/{}/{name}", pid.as_raw_pid()).into()
}

/// The numbers in a field of a file like `status`.
fn numbers(file: &Path, field: &str) -> io::Result<Vec<u32>> {
    let text = fs::read(file)?;
    let text = String::from_utf8_lossy(&text);
    let line = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    Ok(line.unwrap_or_default().split_whitespace().filter_map(|word| word.parse().ok()).collect())
}

pub(crate) fn last_number(file: &Path, field: &str) -> io::Result<Option<u32>> {
    Ok(numbers(file, field)?.pop())
}

/// The PID that a process has in its own PID namespace. `None` if that is the caller's.
pub(crate) fn inner_pid(pid: Pid) -> io::Result<Option<u32>> {
    Ok(numbers(&path(pid, "status"), "NSpid")?.into_iter().skip(1).next_back())
}

/// Whether the network of a process has a TCP connection to another host, or is making one.
pub(crate) fn has_outside_connection(pid: Pid) -> io::Result<bool> {
    const ESTABLISHED: &str = "01";
    const SYN_SENT: &str = "02";
    let is_outside = |line: &str| {
        let words = Vec::from_iter(line.split([' ', ':']).filter(|it| !it.is_empty()).take(6));
        // An address is in hexadecimal words of the machine's byte order, so 127.0.0.0/8 ends in 7F.
        matches!(words[..], [_, local, _, remote, _, ESTABLISHED | SYN_SENT] if remote != local && !remote.ends_with("7F"))
    };
    // A kernel can lack IPv6.
    let ipv6 = fs::read_to_string(path(pid, "net/tcp6")).unwrap_or_default();
    Ok(fs::read_to_string(path(pid, "net/tcp"))?.lines().chain(ipv6.lines()).any(is_outside))
}

/// A line of `mountinfo`.
pub(crate) struct MountEntry {
    pub(crate) id: u64,
    pub(crate) parent: u64,
    pub(crate) point: PathBuf,
    pub(crate) options: Vec<u8>,
}

pub(crate) fn parse_mounts(table: &[u8]) -> Vec<MountEntry> {
    let entry = |line: &[u8]| {
        let fields = Vec::from_iter(line.split(|byte| *byte == b' ').take(6));
        let [id, parent, _, _, point, options] = fields[..] else { return None };
        let number = |field| str::from_utf8(field).ok()?.parse().ok();
        Some(MountEntry {
            id: number(id)?,
            parent: number(parent)?,
            point: cubelet_tree::unescape_mount_path(point),
            options: options.to_vec(),
        })
    };
    table.split(|byte| *byte == b'\n').filter_map(entry).collect()
}
