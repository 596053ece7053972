//! What the Node says of the machine.

use std::{env::consts, fs};

use cubelet_engine::{Amounts, NodeReport};
use cubelet_sandbox_core::Error;
use serde_json::{Value, json};

use crate::{Shared, json::condition, now};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The release whose Pod this node knows.
const KUBERNETES: &str = "v1.34.0";

/// By Go's name.
fn architecture() -> &'static str {
    match consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

pub(super) fn labels(shared: &Shared) -> Value {
    let mut labels = json!({
        "kubernetes.io/hostname": shared.name,
        "kubernetes.io/os": consts::OS,
        "kubernetes.io/arch": architecture(),
        "cubelet.dev/sandbox": "true",
    });
    for (key, value) in &shared.settings.labels {
        labels[key] = value.as_str().into();
    }
    labels
}

/// It blocks.
pub(super) fn node_info() -> Value {
    let read = |path| fs::read_to_string(path).unwrap_or_default().trim().to_owned();
    let release = read("/etc/os-release");
    let system = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
    json!({
        "architecture": architecture(),
        "operatingSystem": consts::OS,
        "osImage": system.unwrap_or_default().trim_matches('"'),
        "kernelVersion": read("/proc/sys/kernel/osrelease"),
        "bootID": read("/proc/sys/kernel/random/boot_id"),
        "machineID": read("/etc/machine-id"),
        "kubeletVersion": format!("{KUBERNETES}+cubelet.{VERSION}"),
        "containerRuntimeVersion": format!("cubelet://{VERSION}"),
    })
}

/// Says so if the machine is about to run out of process IDs. It blocks.
pub(super) fn pid_pressure() -> Option<String> {
    let read = |path| fs::read_to_string(path).ok();
    let limits = ["/proc/sys/kernel/pid_max", "/proc/sys/kernel/threads-max"].map(read);
    let limit = limits.iter().flatten().filter_map(|text| text.trim().parse().ok()).min()?;
    pid_shortage(&read("/proc/loadavg")?, limit)
}

fn pid_shortage(load_average: &str, limit: u64) -> Option<String> {
    let (_, rest) = load_average.split_once('/')?;
    let tasks: u64 = rest.split(' ').next()?.parse().ok()?;
    (tasks > limit - limit / 20).then(|| format!("less than 5% of {limit} process IDs are free"))
}

/// In the API server's own spelling, so that what it holds can be compared with what was sent.
fn quantity(mut amount: u64, base: u64, suffixes: &[&str]) -> String {
    let mut step = 0;
    while amount != 0 && amount.is_multiple_of(base) && step + 1 < suffixes.len() {
        (amount, step) = (amount / base, step + 1);
    }
    if amount == 0 { "0".to_owned() } else { format!("{amount}{}", suffixes[step]) }
}

fn resources(amounts: Amounts, pods: usize) -> Value {
    let bytes = |bytes: u64| quantity(bytes >> 10, 1024, &["Ki", "Mi", "Gi", "Ti", "Pi"]);
    json!({
        "cpu": quantity(amounts.cpu_millis, 1000, &["m", "", "k"]),
        "memory": bytes(amounts.memory_bytes),
        "ephemeral-storage": bytes(amounts.storage_bytes),
        "pods": quantity(pods as u64, 1000, &["", "k", "M"]),
    })
}

pub(super) fn status(
    shared: &Shared,
    report: &NodeReport,
    network_fault: Option<Error>,
    pid_pressure: Option<String>,
    node_info: Value,
    before: &Value,
) -> Value {
    let pressure = |kind, shortage: &Option<String>, short, enough| {
        let why = shortage.as_deref().map_or((enough, ""), |shortage| (short, shortage));
        condition(before, (kind, shortage.is_some()), why, now())
    };
    let why = match &network_fault {
        Some(fault) => ("NetworkPluginNotReady", fault.message()),
        None if report.drained => ("KubeletNotReady", "the node is drained"),
        None => ("KubeletReady", "cubelet is running"),
    };
    let pods = shared.settings.max_pods.min(report.max_sandboxes);
    json!({
        "capacity": resources(report.capacity, pods),
        "allocatable": resources(report.allocatable, pods),
        "conditions": [
            pressure(
                "MemoryPressure",
                &report.memory_pressure,
                "KubeletHasInsufficientMemory",
                "KubeletHasSufficientMemory",
            ),
            pressure(
                "DiskPressure",
                &report.disk_pressure,
                "KubeletHasDiskPressure",
                "KubeletHasNoDiskPressure",
            ),
            pressure("PIDPressure", &pid_pressure, "KubeletHasInsufficientPID", "KubeletHasSufficientPID"),
            condition(before, ("Ready", network_fault.is_none() && !report.drained), why, now()),
        ],
        // With no host name among them, the API server does not try to resolve one.
        "addresses": [{ "type": "InternalIP", "address": shared.ip }],
        "daemonEndpoints": { "kubeletEndpoint": { "Port": shared.port } },
        "nodeInfo": node_info,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_twentieth_of_the_process_ids_is_pressure() {
        let short = |tasks| pid_shortage(&format!("0.10 0.20 0.30 2/{tasks} 77\n"), 1000).is_some();
        assert_eq!([10, 950, 951].map(short), [false, false, true]);
    }

    #[test]
    fn amounts_are_spelt_as_the_server_does() {
        let mut amounts = Amounts::default();
        (amounts.cpu_millis, amounts.memory_bytes) = (1500, (3 << 30) + 5);
        let spelt =
            json!({ "cpu": "1500m", "memory": "3Gi", "ephemeral-storage": "0", "pods": "1k" });
        assert_eq!(resources(amounts, 1000), spelt);
    }
}
