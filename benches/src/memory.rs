//! What a runtime's own processes take for idle sandboxes.

use std::{collections::BTreeMap, fs};

use crate::{
    Result,
    machine::field,
    residue::{self, Baseline},
    runtime::Runtime,
};

/// Proportional set sizes, in KiB.
pub(crate) struct Footprint {
    pub(crate) name: &'static str,
    /// For each sandbox, by the name of the process.
    pub(crate) shares: BTreeMap<String, f64>,
    /// With no sandbox.
    pub(crate) daemon_at_rest: Option<f64>,
}

pub(crate) async fn measure(runtime: &Runtime, count: usize) -> Result<Footprint> {
    let (baseline, earlier) = (Baseline::take(runtime), residue::processes());
    let daemon_at_rest = runtime.daemon.map(pss).transpose()?;
    let names: Vec<_> = (0..count).map(|number| format!("idle-{number}")).collect();
    for name in &names {
        runtime.start_idle(name).await?;
    }
    residue::long_rest()?;

    let (mut shares, mut sleeping) = (BTreeMap::new(), 0);
    for pid in residue::processes() {
        let status = read(pid, "status")?;
        let parent = field(&status, "PPid").and_then(|parent| parent.parse().ok());
        let serves_daemon = runtime.daemon.is_some() && parent == runtime.daemon;
        if earlier.contains(&pid) && !serves_daemon {
            continue;
        }
        match field(&status, "Name").unwrap_or_default() {
            "sleep" => sleeping += 1,
            name => *shares.entry(name.to_owned()).or_default() += pss(pid)? / count as f64,
        }
    }
    if sleeping != count && !runtime.has_own_kernel() {
        return Err(format!("{}: {sleeping} of {count} idle sandboxes run", runtime.name).into());
    }
    if let Some((daemon, at_rest)) = runtime.daemon.zip(daemon_at_rest) {
        shares.insert("the daemon's growth".into(), (pss(daemon)? - at_rest) / count as f64);
    }

    for name in &names {
        runtime.remove(name).await?;
    }
    baseline.regain()?;
    residue::rest()?;
    Ok(Footprint { name: runtime.name, shares, daemon_at_rest })
}

fn pss(pid: u32) -> Result<f64> {
    let rollup = read(pid, "smaps_rollup")?;
    let size = field(&rollup, "Pss").and_then(|size| size.strip_suffix(" kB")?.parse().ok());
    Ok(size.ok_or_else(|| format!("/proc/{pid}/smaps_rollup has no Pss"))?)
}

fn read(pid: u32, file: &str) -> Result<String> {
    let path = format!("/proc/{pid}/{file}");
    Ok(fs::read_to_string(&path).map_err(|error| format!("cannot read {path}: {error}"))?)
}
