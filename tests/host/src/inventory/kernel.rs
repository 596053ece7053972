//! Processes, mounts and the network.

use std::fs;

use super::output_of;

const PF_KTHREAD: u32 = 0x0020_0000;

/// A process is its PID and its start time; its command line may change.
pub(super) fn processes() -> Vec<String> {
    let entries = fs::read_dir("/proc").expect("cannot list /proc").flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    let living = pids.filter(|pid| *pid != std::process::id()).filter_map(|pid| {
        let stat = read(&format!("/proc/{pid}/stat"))?;
        let (before, after) = stat.rsplit_once(") ")?;
        let (name, fields) = (before.split_once('(')?.1, Vec::from_iter(after.split(' ')));
        let (state, threads, start) = (*fields.first()?, *fields.get(17)?, fields.get(19)?);
        // A zombie that has other threads is alive.
        let is_dead = state == "X" || (state == "Z" && threads == "1");
        let is_kernel_thread = fields.get(6)?.parse::<u32>().ok()? & PF_KTHREAD != 0;
        (!is_dead && !is_kernel_thread)
            .then(|| (name.to_owned(), format!("process: {pid} (started at tick {start})")))
    });
    let (spares, others): (Vec<_>, Vec<_>) = living.partition(|(name, _)| name == "cubelet-spare");
    let launchers = others.iter().filter(|(name, _)| name == "cubelet-launch").count();
    others.into_iter().chain(spares.into_iter().skip(launchers)).map(|(_, item)| item).collect()
}

/// Adds the command line to an item that is a process.
pub(super) fn with_command_line(item: String) -> String {
    let pid = item.strip_prefix("process: ").and_then(|rest| rest.split(' ').next());
    match pid.and_then(|pid| read(&format!("/proc/{pid}/cmdline"))) {
        Some(words) => format!("{item} {}", words.replace('\0', " ").trim_end().escape_debug()),
        None => item,
    }
}

pub(super) fn mounts() -> Vec<String> {
    let table = read("/proc/self/mountinfo").expect("cannot read /proc/self/mountinfo");
    let describe = |line: &str| {
        let kind = line.split_once(" - ")?.1.split(' ').next()?;
        Some(format!("mount: {} ({kind})", line.split(' ').nth(4)?))
    };
    table.lines().filter_map(describe).collect()
}

pub(super) fn network() -> Vec<String> {
    let mut items = Vec::new();
    for words in ip(&["link"]) {
        items.push(format!("link: {}", words[1].split(['@', ':']).next().unwrap_or_default()));
    }
    for words in ip(&["address"]).filter(|words| !words[3].starts_with("fe80:")) {
        items.push(format!("address: {} on {}", words[3], words[1]));
    }
    let has_ipv6 = fs::exists("/proc/net/if_inet6").unwrap_or(false);
    for family in ["-4"].into_iter().chain(has_ipv6.then_some("-6")) {
        let routes = ip(&[family, "route", "show", "table", "all"]);
        for route in routes.map(|words| words.join(" ")).filter(|route| !is_automatic(route)) {
            items.push(format!("route: {}", route.replace(" linkdown", "")));
        }
        let rules = ip(&[family, "rule"]);
        items.extend(rules.map(|words| format!("routing rule: {family} {}", words.join(" "))));
    }
    items
}

/// The kernel adds these a moment after a link comes up, which may be after an inventory.
fn is_automatic(route: &str) -> bool {
    route.contains("proto kernel") && (route.contains("fe80:") || route.contains("ff00::/8"))
}

/// The words of each line.
fn ip(args: &[&str]) -> impl Iterator<Item = Vec<String>> + use<> {
    let output = output_of("ip", "iproute2", &[&["-oneline"], args].concat());
    let words = |line: &str| line.split_whitespace().map(str::to_owned).collect();
    output.lines().map(words).collect::<Vec<_>>().into_iter()
}

fn read(path: &str) -> Option<String> {
    fs::read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}
