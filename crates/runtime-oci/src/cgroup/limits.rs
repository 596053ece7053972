//! Limits, as each version of cgroups writes them.

use std::{io, path::Path};

use cubelet_sandbox_core::{Error, Result, adapter::Limits};

use super::{Cgroup, write};
use crate::step::unless_missing;

const MIN_MEMORY_BYTES: u64 = 1 << 20;
const MAX_CPU_MILLIS: u64 = 1_000_000_000;
/// The kernel has no more PIDs than this, and takes no higher limit.
const MAX_PIDS: u64 = 4 << 20;

pub(super) fn validate(limits: &Limits) -> Result<()> {
    if let Some(bytes) = limits.memory_bytes.filter(|bytes| *bytes < MIN_MEMORY_BYTES) {
        return Err(Error::invalid(format_args!(
            "no program can start in a memory limit of {bytes} bytes: give at least 1Mi"
        )));
    }
    if limits.cpu_millis.is_some_and(|millis| !(1..=MAX_CPU_MILLIS).contains(&millis)) {
        return Err(Error::invalid("the CPU limit must be between 0.001 and 1000000 cores"));
    }
    if limits.pids == Some(0) {
        return Err(Error::invalid("the process limit must be at least 1"));
    }
    Ok(())
}

pub(super) fn apply(cgroup: &Cgroup, limits: &Limits) -> Result<()> {
    if let Some(bytes) = limits.memory_bytes {
        limit_memory(cgroup, bytes).map_err(|error| refused("memory", bytes, error))?;
    }
    if let Some(millis) = limits.cpu_millis {
        limit_cpu(cgroup, millis).map_err(|error| refused("CPU", format!("{millis}m"), error))?;
    }
    if let Some(millis) = limits.cpu_request_millis {
        weigh_cpu(cgroup, millis).map_err(|error| refused("CPU", format!("{millis}m"), error))?;
    }
    if let Some(count) = limits.pids {
        let (Cgroup::V1 { pids: dir, .. } | Cgroup::V2(dir)) = cgroup;
        write(dir, "pids.max", count.min(MAX_PIDS)).map_err(|e| refused("process", count, e))?;
    }
    Ok(())
}

fn refused(what: &str, value: impl std::fmt::Display, error: io::Error) -> Error {
    if error.kind() == io::ErrorKind::InvalidInput {
        return Error::invalid(format_args!(
            "the kernel refuses a {what} limit of {value}: ask for no more than the cgroups above allow"
        ));
    }
    Error::from(error).context(format_args!("cannot set a {what} limit of {value}"))
}

/// The files for swap are missing where the kernel does not count it.
fn limit_memory(cgroup: &Cgroup, bytes: u64) -> io::Result<()> {
    match cgroup {
        Cgroup::V1 { memory, .. } => {
            write(memory, "memory.limit_in_bytes", bytes)?;
            write(memory, "memory.memsw.limit_in_bytes", bytes).or_else(|error| {
                unless_missing(Err(error)).and_then(|()| write(memory, "memory.swappiness", 0))
            })
        }
        Cgroup::V2(dir) => {
            write(dir, "memory.max", bytes)?;
            unless_missing(write(dir, "memory.swap.max", 0))
        }
    }
}

fn limit_cpu(cgroup: &Cgroup, millis: u64) -> io::Result<()> {
    // The kernel's least quota is a millisecond, so small shares need a longer period.
    let period: u64 = if millis < 10 { 1_000_000 } else { 100_000 };
    let quota = millis * period / 1000;
    let v1 = |dir: &Path| {
        write(dir, "cpu.cfs_period_us", period).and_then(|()| write(dir, "cpu.cfs_quota_us", quota))
    };
    match cgroup {
        Cgroup::V1 { cpu, .. } => v1(cpu),
        Cgroup::V2(dir) => write(dir, "cpu.max", format!("{quota} {period}")),
    }
}

/// A request for one core gets the weight that a cgroup has by default.
fn weigh_cpu(cgroup: &Cgroup, millis: u64) -> io::Result<()> {
    let millis = millis.min(MAX_CPU_MILLIS);
    match cgroup {
        Cgroup::V1 { cpu, .. } => {
            write(cpu, "cpu.shares", (millis * 1024 / 1000).clamp(2, 262_144))
        }
        Cgroup::V2(dir) => write(dir, "cpu.weight", (millis / 10).clamp(1, 10_000)),
    }
}
