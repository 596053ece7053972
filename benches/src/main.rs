//! Measures Cubelet beside crun, ctr and podman. `benches/run` starts it on a throw-away host.

mod builds;
mod burst;
mod chart;
mod command;
mod connection;
mod density;
mod e2b;
mod goal;
mod hibernation;
mod image;
mod latency;
mod logs;
mod machine;
mod markdown;
mod memory;
mod pools;
mod report;
mod residue;
mod rounds;
mod runtime;
mod sample;
mod shared_blocks;
mod snapshots;
mod sustained;

use std::{
    env, fs,
    num::{NonZeroU64, NonZeroUsize},
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use clap::{Parser, ValueEnum};

use crate::{
    connection::Connection,
    image::Image,
    latency::Latencies,
    report::{Findings, Report},
    rounds::{Door, Job, Pace, Rounds},
    runtime::{CUBELET_SOCKET, Runtime},
};

type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    Latency,
    /// Cubelet's other runtime classes, in `latency` and `memory`
    Classes,
    Memory,
    Pools,
    Burst,
    Sustained,
    E2b,
    Logs,
    Builds,
    Snapshots,
    /// Snapshots with the root on XFS
    Xfs,
    /// Only with `--criu`
    Hibernation,
    Density,
}

#[derive(Parser)]
struct Options {
    /// The binary to measure
    #[arg(long)]
    cubelet: PathBuf,
    /// The crun to run, bare, under podman and as a class
    #[arg(long)]
    crun: PathBuf,
    /// The CRIU to run, bare and under Cubelet
    #[arg(long)]
    criu: Option<PathBuf>,
    /// Samples of each measurement
    #[arg(long, default_value = "100")]
    rounds: NonZeroUsize,
    /// Rounds before those, which do not count
    #[arg(long, default_value = "3")]
    warm_up: NonZeroUsize,
    /// Sandboxes over which memory is averaged
    #[arg(long, default_value = "20")]
    idle: NonZeroUsize,
    /// Idle sandboxes in the part `density`
    #[arg(long, default_value = "1000")]
    crowd: NonZeroUsize,
    /// How long the sustained load, and the watch on the idle daemon, last
    #[arg(long, default_value = "60")]
    seconds: NonZeroU64,
    /// The parts to run, rather than all
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// Where to draw the start times, as SVG
    #[arg(long)]
    chart: Option<PathBuf>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match measure(&Options::parse()).await {
        Ok(report) => {
            print!("{report}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("cubelet-bench: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Daemons and idle sandboxes are left for the throw-away host to end.
async fn measure(options: &Options) -> Result<Report> {
    let scratch = env::var_os("CUBELET_TEST_SCRATCH")
        .ok_or("this must run on a throw-away host: use benches/run")?;
    let scratch = Path::new(&scratch);
    env::set_current_dir(scratch)?;
    let (mut machine, before) = (machine::describe(options).await?, machine::stolen_time()?);

    eprintln!("starting the runtimes");
    let image = Image::build(scratch).await?;
    let ctr = Runtime::ctr(scratch, &image).await?;
    let cubelet =
        Runtime::cubelet(&options.cubelet, &options.crun, options.criu.as_deref(), scratch, &image)
            .await?;
    let crun = Runtime::crun(&options.crun, &image).await?;
    let podman = Runtime::podman(&options.crun, scratch, &image).await?;
    let wants = |part| options.only.is_empty() || options.only.contains(&part);
    let classes = if wants(Part::Classes) { cubelet.classes() } else { Vec::new() };
    let runtimes: Vec<_> = [&cubelet, &crun, &ctr, &podman].into_iter().chain(&classes).collect();
    for runtime in &runtimes {
        // What a first run makes for good, such as a bridge, must not pass for residue later.
        runtime.run("first").await?;
    }
    residue::long_rest()?;

    let connection = Connection::open(CUBELET_SOCKET).await?;
    let rounds = Rounds { warm_up: options.warm_up.get(), counted: options.rounds.get() };
    let time = Duration::from_secs(options.seconds.get());
    let mut parts: Vec<Box<dyn Findings>> = Vec::new();

    // Before the rounds, whose freed memory would hide a daemon's growth.
    if wants(Part::Memory) {
        parts.push(Box::new(memory::measure(&runtimes, options.idle.get()).await?));
    }
    for runtime in &runtimes {
        runtime.start_idle(&runtime.exec_target()).await?;
    }
    if wants(Part::Latency) {
        let mut doors: Vec<_> = runtimes.iter().copied().map(Door::Command).collect();
        doors.insert(0, Door::Connection(&cubelet, &connection));
        let rested = Vec::from_iter(doors.iter().map(|door| (*door, Pace::Rested)));
        let quick = doors[..3].iter().map(|door| (*door, Pace::BackToBack));
        let runs = rounds.play(Job::Run, &Vec::from_iter(quick.chain(rested.clone()))).await?;
        parts
            .insert(0, Box::new(Latencies { runs, execs: rounds.play(Job::Exec, &rested).await? }));
    }
    if wants(Part::Pools) {
        parts.push(Box::new(pools::measure([&cubelet, &crun, &podman], &rounds).await?));
        residue::long_rest()?;
    }
    if wants(Part::Burst) {
        parts.push(Box::new(burst::measure(&cubelet, &connection, &crun, &rounds).await?));
    }
    if wants(Part::Sustained) {
        parts.push(Box::new(sustained::measure([&cubelet, &podman], time).await?));
    }
    if wants(Part::Density) {
        let crowd = options.crowd.get();
        parts.push(Box::new(
            density::measure(&options.cubelet, &image, crowd, &rounds, time).await?,
        ));
    }
    if wants(Part::E2b) {
        parts.push(Box::new(e2b::measure(&options.cubelet, &podman, &rounds).await?));
    }
    if wants(Part::Logs) {
        parts.push(Box::new(logs::measure([&cubelet, &podman], options.rounds.get()).await?));
    }
    if wants(Part::Builds) {
        parts.push(Box::new(builds::measure([&cubelet, &podman], options.rounds.get()).await?));
    }
    if wants(Part::Snapshots) {
        parts.push(Box::new(snapshots::measure([&cubelet, &podman], options.rounds.get()).await?));
    }
    if wants(Part::Xfs) {
        let rounds = options.rounds.get();
        parts.push(Box::new(shared_blocks::measure(&options.cubelet, &image, rounds).await?));
    }
    if let Some(criu) = options.criu.as_ref().filter(|_| wants(Part::Hibernation)) {
        parts.push(Box::new(hibernation::measure(&cubelet, criu, options.rounds.get()).await?));
    }
    if let Some(path) = &options.chart {
        fs::write(path, chart::draw(parts.iter().flat_map(|part| part.bars()).collect()))
            .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    }
    let after = machine::stolen_time()?;
    let stolen = 100.0 * (after[1] - before[1]) / (after[0] - before[0]);
    machine.push(format!("Other guests of the hypervisor took {stolen:.1}% of the CPUs' time."));
    Ok(Report { machine, rounds, parts })
}
