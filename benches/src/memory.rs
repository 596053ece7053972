//! What a runtime's own processes take for idle sandboxes.

use std::{
    collections::BTreeMap,
    fmt::{self, Formatter},
    fs,
};

use crate::{
    Result,
    goal::{Bound, Goal},
    machine::field,
    markdown::table,
    report::Findings,
    residue::{self, Baseline},
    runtime::{CTR, CUBELET, PODMAN, Runtime},
};

/// Proportional set sizes, in KiB.
struct Footprint {
    name: &'static str,
    /// For each sandbox, by the name of the process.
    shares: BTreeMap<String, f64>,
    /// With no sandbox.
    daemon_at_rest: Option<f64>,
}

pub(crate) struct Memory {
    count: usize,
    footprints: Vec<Footprint>,
}

pub(crate) async fn measure(runtimes: &[&Runtime], count: usize) -> Result<Memory> {
    let mut footprints = Vec::new();
    for runtime in runtimes {
        eprintln!("memory: {}", runtime.name);
        footprints.push(footprint(runtime, count).await?);
    }
    Ok(Memory { count, footprints })
}

impl Memory {
    fn total(&self, name: &str) -> f64 {
        let named = self.footprints.iter().filter(|footprint| footprint.name == name);
        named.flat_map(|footprint| footprint.shares.values()).fold(0.0, |sum, size| sum + size)
    }
}

impl Findings for Memory {
    fn goals(&self) -> Vec<Goal> {
        let (what, peer) = ("memory for each idle sandbox", ("conmon", self.total(PODMAN)));
        vec![Goal::of_amounts(what, self.total(CUBELET), peer, " KiB", Bound::AtMost(1.0))]
    }

    fn details(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let title = format!("Memory per idle sandbox (PSS in KiB, mean of {})", self.count);
        table(f, &title, &["", "each", "made of", "÷ ctr", "÷ podman", "daemon with no sandbox"])?;
        for Footprint { name, shares, daemon_at_rest } in &self.footprints {
            let parts: Vec<_> =
                shares.iter().map(|(part, size)| format!("{part} {size:.0}")).collect();
            let parts = if parts.is_empty() { "no process stays".into() } else { parts.join(", ") };
            let each = self.total(name);
            let (ctr, podman) = (each / self.total(CTR), each / self.total(PODMAN));
            let daemon = daemon_at_rest.map_or("no daemon".into(), |size| format!("{size:.0}"));
            writeln!(f, "| {name} | {each:.0} | {parts} | {ctr:.2} | {podman:.2} | {daemon} |")?;
        }
        Ok(())
    }
}

async fn footprint(runtime: &Runtime, count: usize) -> Result<Footprint> {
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

pub(crate) fn name(pid: u32) -> String {
    read(pid, "comm").unwrap_or_default().trim().to_owned()
}

pub(crate) fn pss(pid: u32) -> Result<f64> {
    let rollup = read(pid, "smaps_rollup")?;
    let size = field(&rollup, "Pss").and_then(|size| size.strip_suffix(" kB")?.parse().ok());
    Ok(size.ok_or_else(|| format!("/proc/{pid}/smaps_rollup has no Pss"))?)
}

fn read(pid: u32, file: &str) -> Result<String> {
    let path = format!("/proc/{pid}/{file}");
    Ok(fs::read_to_string(&path).map_err(|error| format!("cannot read {path}: {error}"))?)
}
