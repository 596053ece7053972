//! One run, and one command, at a time.

use std::{
    fmt::{self, Formatter},
    time::Duration,
};

use crate::{
    chart::Bar,
    goal::Goal,
    markdown::{cell, table},
    report::Findings,
    rounds::{
        OPEN_CONNECTION,
        Pace::{self, BackToBack, Rested},
        Series,
    },
    runtime::{CRUN, CTR, CUBELET, ON_CONTAINERD, PODMAN},
    sample::{Sample, Times},
};

type Measure = fn(&Sample) -> Duration;
const FIRST_OUTPUT: Measure = |sample| sample.first_output;
const RETURNED: Measure = |sample| sample.returned;

pub(crate) struct Latencies {
    pub(crate) runs: Vec<Series>,
    pub(crate) execs: Vec<Series>,
}

fn times(all: &[Series], name: &str, pace: Pace, measure: Measure) -> Option<Times> {
    let series = all.iter().find(|series| (series.name, series.pace) == (name, pace))?;
    Some(series.samples.iter().map(measure).collect())
}

impl Findings for Latencies {
    /// Each goal is judged at every pace that both sides were measured at.
    fn goals(&self) -> Vec<Goal> {
        let (runs, execs) = (&self.runs, &self.execs);
        let (cold, run) = ("cold create to first output, open connection", "`cubelet run --rm`");
        let (crun, ctr) = (("bare crun", CRUN), ("ctr", CTR));
        let (podman, exec) = (("podman", PODMAN), ("`podman exec`", PODMAN));
        let goals = [
            (cold, runs, OPEN_CONNECTION, FIRST_OUTPUT, crun, 1.0),
            (run, runs, CUBELET, RETURNED, crun, 2.5),
            (run, runs, CUBELET, RETURNED, podman, 0.1),
            (run, runs, CUBELET, RETURNED, ctr, 0.2),
            ("`cubelet run --rm` on containerd", runs, ON_CONTAINERD, RETURNED, ctr, 1.0),
            ("exec round trip, open connection", execs, OPEN_CONNECTION, RETURNED, exec, 0.05),
            ("`cubelet exec`", execs, CUBELET, RETURNED, exec, 0.05),
        ];
        let paced = goals.into_iter().flat_map(|goal| Pace::BOTH.map(|pace| (goal, pace)));
        let judged =
            paced.filter_map(|((what, all, ours, measure, (title, peer), limit), pace)| {
                let (ours, theirs) =
                    (times(all, ours, pace, measure)?, times(all, peer, pace, RETURNED)?);
                Some(Goal::of_times(&pace.title(what), &ours, (title, &theirs), limit))
            });
        judged.collect()
    }

    fn details(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write_series(f, "Run and remove", &self.runs)?;
        write_series(f, "Exec", &self.execs)?;
        write_steps(f, &self.runs)
    }

    fn bars(&self) -> Vec<Bar> {
        let bars = [
            ("Cubelet, create over gRPC, to first output", OPEN_CONNECTION, Rested, FIRST_OUTPUT),
            ("cubelet run --rm", CUBELET, Rested, RETURNED),
            ("crun run: no image or network; back to back", CRUN, BackToBack, RETURNED),
            ("crun run: no image or network", CRUN, Rested, RETURNED),
            ("ctr run --rm: no network", CTR, Rested, RETURNED),
            ("podman run --rm", PODMAN, Rested, RETURNED),
        ];
        let bar = |(title, name, pace, measure): (_, &str, _, _)| {
            let times = times(&self.runs, name, pace, measure)?;
            Some(Bar { title, times, is_ours: name.starts_with(CUBELET) })
        };
        bars.into_iter().filter_map(bar).collect()
    }
}

fn write_series(f: &mut Formatter<'_>, title: &str, all: &[Series]) -> fmt::Result {
    table(f, title, &["", "first output", "returned", "deferred clean-up"])?;
    all.iter().try_for_each(|Series { name, pace, samples }| {
        let measures: [Measure; 3] = [FIRST_OUTPUT, RETURNED, |sample| sample.deferred];
        let cells = measures.map(|measure| cell(&samples.iter().map(measure).collect()));
        writeln!(f, "| {} | {} |", pace.title(name), cells.join(" | "))
    })
}

fn write_steps(f: &mut Formatter<'_>, runs: &[Series]) -> fmt::Result {
    table(f, "Cubelet's steps", &["step", "time", "samples"])?;
    let mut steps = Vec::<(&str, Vec<Duration>)>::new();
    let rested = runs.iter().filter(|series| series.pace == Rested);
    for (name, time) in rested.flat_map(|series| &series.samples).flat_map(|s| &s.steps) {
        match steps.iter_mut().find(|(known, _)| known == name) {
            Some((_, times)) => times.push(*time),
            None => steps.push((name, vec![*time])),
        }
    }
    steps.into_iter().try_for_each(|(name, times)| {
        let count = times.len();
        writeln!(f, "| {name} | {} | {count} |", cell(&times.into_iter().collect()))
    })
}
