//! The results, as Markdown.

use std::{
    fmt::{self, Display, Formatter},
    time::Duration,
};

use crate::{
    e2b::E2b,
    logs::{LINE_BYTES, MEGABYTES, Throughput},
    memory::Footprint,
    pools::Pools,
    rounds::{Rounds, Series},
    runtime::{CRUN, CTR, CUBELET, ON_CONTAINERD, PODMAN},
    sample::{Sample, Times},
};

const PEERS: [&str; 3] = [CRUN, CTR, PODMAN];
/// The largest share of a peer's time that `cubelet run --rm` may take.
const GOALS: [(&str, &str, &str, f64); 3] = [
    (CUBELET, PODMAN, "at most a fifth of", 0.2),
    (CUBELET, CTR, "at most half of", 0.5),
    (ON_CONTAINERD, CTR, "on containerd, at most", 1.0),
];

pub(crate) struct Report {
    pub(crate) machine: Vec<String>,
    pub(crate) rounds: Rounds,
    pub(crate) idle: usize,
    pub(crate) runs: Vec<Series>,
    pub(crate) execs: Vec<Series>,
    pub(crate) footprints: Vec<Footprint>,
    pub(crate) pools: Pools,
    pub(crate) e2b: E2b,
    pub(crate) logs: Vec<Throughput>,
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Rounds { warm_up, counted } = self.rounds;
        self.machine.iter().try_for_each(|line| writeln!(f, "- {line}"))?;
        writeln!(f, "- Rounds: {counted}, after {warm_up} of warm-up.")?;
        let tail = Times::name_of_tail(counted);
        writeln!(f, "- Times are milliseconds: median ({tail}). Ratios are of medians to return.")?;
        goals(f, &self.runs)?;
        latencies(f, "Run and remove", &self.runs)?;
        latencies(f, "Exec", &self.execs)?;
        self.pools.write(f)?;
        self.e2b.fmt(f)?;
        memory(f, self.idle, &self.footprints)?;
        logs(f, &self.logs)?;
        steps(f, &self.runs)
    }
}

pub(crate) fn table(f: &mut Formatter<'_>, title: &str, columns: &[&str]) -> fmt::Result {
    writeln!(f, "\n### {title}\n\n| {} |\n|{}", columns.join(" | "), " --- |".repeat(columns.len()))
}

/// A ratio of times, and whether it is within its goal.
pub(crate) fn verdict(ratio: f64, goal: f64) -> String {
    format!("{ratio:.3}, {}", if ratio <= goal { "met" } else { "missed" })
}

pub(crate) fn cell(times: Times) -> String {
    format!("{:.1} ({:.1})", times.median(), times.tail())
}

fn times(all: &[Series], name: &str, time: fn(&Sample) -> Duration) -> Times {
    let named = all.iter().filter(|series| series.name == name);
    named.flat_map(|series| &series.samples).map(time).collect()
}

fn ratio(all: &[Series], name: &str, peer: &str, time: fn(&Sample) -> Duration) -> f64 {
    times(all, name, time).median() / times(all, peer, time).median()
}

fn goals(f: &mut Formatter<'_>, runs: &[Series]) -> fmt::Result {
    table(f, "Goals", &["`cubelet run --rm` takes", "to return", "with deferred clean-up too"])?;
    for (ours, peer, share, limit) in GOALS {
        let judge = |time| verdict(ratio(runs, ours, peer, time), limit);
        let (returned, clean) = (judge(|s| s.returned), judge(|s| s.returned + s.deferred));
        writeln!(f, "| {share} {peer}'s time | **{returned}** | {clean} |")?;
    }
    Ok(())
}

fn latencies(f: &mut Formatter<'_>, title: &str, all: &[Series]) -> fmt::Result {
    let columns =
        ["", "first output", "returned", "deferred clean-up", "÷ crun", "÷ ctr", "÷ podman"];
    table(f, title, &columns)?;
    let measures: [fn(&Sample) -> Duration; 3] =
        [|s| s.first_output, |s| s.returned, |s| s.deferred];
    for Series { name, .. } in all {
        let cells = measures.map(|time| cell(times(all, name, time)));
        let ratios = PEERS.map(|peer| format!("{:.2}", ratio(all, name, peer, |s| s.returned)));
        writeln!(f, "| {name} | {} | {} |", cells.join(" | "), ratios.join(" | "))?;
    }
    Ok(())
}

fn memory(f: &mut Formatter<'_>, idle: usize, footprints: &[Footprint]) -> fmt::Result {
    let title = format!("Memory per idle sandbox (PSS in KiB, mean of {idle})");
    table(f, &title, &["", "each", "made of", "÷ ctr", "÷ podman", "daemon with no sandbox"])?;
    let total = |name| {
        let named = footprints.iter().filter(|footprint| footprint.name == name);
        named.flat_map(|footprint| footprint.shares.values()).fold(0.0, |sum, size| sum + size)
    };
    for Footprint { name, shares, daemon_at_rest } in footprints {
        let parts: Vec<_> = shares.iter().map(|(part, size)| format!("{part} {size:.0}")).collect();
        let parts = if parts.is_empty() { "no process stays".into() } else { parts.join(", ") };
        let each = total(*name);
        let (ctr, podman) = (each / total(CTR), each / total(PODMAN));
        let daemon = daemon_at_rest.map_or("no daemon".into(), |size| format!("{size:.0}"));
        writeln!(f, "| {name} | {each:.0} | {parts} | {ctr:.2} | {podman:.2} | {daemon} |")?;
    }
    Ok(())
}

fn logs(f: &mut Formatter<'_>, all: &[Throughput]) -> fmt::Result {
    let title = format!("Logging {MEGABYTES} MB in lines of {LINE_BYTES} bytes");
    table(f, &title, &["", "MB/s", "÷ podman"])?;
    let podman = all.iter().find(|each| each.name == PODMAN).ok_or(fmt::Error)?;
    all.iter().try_for_each(|Throughput { name, megabytes_per_second: speed }| {
        let ratio = speed / podman.megabytes_per_second;
        let verdict = match *name {
            CUBELET if ratio >= 1.0 => ", goal of 1 met",
            CUBELET => ", goal of 1 missed",
            _ => "",
        };
        writeln!(f, "| {name} | {speed:.0} | {ratio:.2}{verdict} |")
    })
}

fn steps(f: &mut Formatter<'_>, runs: &[Series]) -> fmt::Result {
    table(f, "Cubelet's steps", &["step", "time", "samples"])?;
    let mut steps = Vec::<(&str, Vec<Duration>)>::new();
    for (name, time) in runs.iter().flat_map(|series| &series.samples).flat_map(|s| &s.steps) {
        match steps.iter_mut().find(|(known, _)| known == name) {
            Some((_, times)) => times.push(*time),
            None => steps.push((name, vec![*time])),
        }
    }
    steps.into_iter().try_for_each(|(name, times)| {
        let count = times.len();
        writeln!(f, "| {name} | {} | {count} |", cell(times.into_iter().collect()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn goals_are_judged_with_and_without_deferred_clean_up() {
        let series = |name, returned, deferred| {
            let [returned, deferred] = [returned, deferred].map(Duration::from_secs);
            Series { name, samples: vec![Sample { returned, deferred, ..Sample::default() }] }
        };
        let runs = [
            series(CUBELET, 20, 10),
            series(CTR, 25, 35),
            series(PODMAN, 100, 0),
            series(ON_CONTAINERD, 25, 5),
        ];
        let text = fmt::from_fn(|f| goals(f, &runs)).to_string();
        assert!(text.contains("podman's time | **0.200, met** | 0.300, missed |"), "{text}");
        assert!(text.contains("ctr's time | **0.800, missed** | 0.500, met |"), "{text}");
        assert!(text.contains("on containerd, at most ctr's time | **1.000, met**"), "{text}");
    }
}
