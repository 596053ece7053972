//! The hardware and the versions that a result belongs to.

use std::{fs, path::Path, thread};

use crate::{Options, Result, command::Line};

/// The value in a line `name: value`, as files in `/proc` have them.
pub(crate) fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}

/// The CPUs' time since the boot, and how much of it the hypervisor gave to others.
pub(crate) fn stolen_time() -> Result<[f64; 2]> {
    let stat = fs::read_to_string("/proc/stat")?;
    let ticks = stat.split_whitespace().skip(1).take(8).map(str::parse);
    let ticks: Vec<f64> = ticks.collect::<Result<_, _>>()?;
    Ok([ticks.iter().sum(), ticks.last().copied().unwrap_or_default()])
}

/// One line for each item of a list.
pub(crate) async fn describe(options: &Options) -> Result<Vec<String>> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let model = field(&cpus, "model name").unwrap_or(std::env::consts::ARCH);
    let cores = thread::available_parallelism()?;
    let gibibytes = nix::sys::sysinfo::sysinfo()?.ram_total() as f64 / f64::from(1 << 30);
    let load = fs::read_to_string("/proc/loadavg")?;
    let load = load.split(' ').next().unwrap_or_default();
    let kernel = Line::new("uname").arg("-sr").output().await?;
    let cgroups = if Path::new("/sys/fs/cgroup/cgroup.controllers").exists() { 2 } else { 1 };
    let disk = Line::new("findmnt").args(["-fno", "FSTYPE", "-T", "."]).output().await?;

    let mut versions = Vec::new();
    let packaged = ["containerd", "runc", "podman"].map(Line::new);
    for program in [Line::new(&options.cubelet), Line::new(&options.crun)].iter().chain(&packaged) {
        let output = program.arg("--version").output().await?;
        let mut words = output.split_whitespace();
        let name = words.next().unwrap_or_default();
        let number = words.find(|word| word.contains('.') && !word.contains('/'));
        versions.push(format!("{name} `{}`", number.unwrap_or("unknown")));
    }
    Ok(vec![
        format!("Hardware: {cores} CPUs ({model}), {gibibytes:.1} GiB; load {load} at the start."),
        format!("System: {kernel}, cgroup v{cgroups}, roots on {disk}."),
        format!("Versions: {}.", versions.join(", ")),
    ])
}
