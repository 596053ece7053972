//! Measures Cubelet beside crun, ctr and podman. `benches/run` starts it on a throw-away host.

mod command;
mod connection;
mod e2b;
mod image;
mod logs;
mod machine;
mod memory;
mod pools;
mod report;
mod residue;
mod rounds;
mod runtime;
mod sample;

use std::{
    env,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::Parser;

use crate::{
    connection::Connection,
    image::Image,
    report::Report,
    rounds::{Door, Job, Rounds},
    runtime::Runtime,
};

type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

#[derive(Parser)]
struct Options {
    /// The binary to measure
    #[arg(long)]
    cubelet: PathBuf,
    /// The crun to run, bare, under podman and as a class
    #[arg(long)]
    crun: PathBuf,
    /// Samples of each measurement
    #[arg(long, default_value = "100")]
    rounds: NonZeroUsize,
    /// Rounds before those, which do not count
    #[arg(long, default_value = "3")]
    warm_up: NonZeroUsize,
    /// Sandboxes over which memory is averaged
    #[arg(long, default_value = "20")]
    idle: NonZeroUsize,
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
    let machine = machine::describe(options).await?;

    eprintln!("starting the runtimes");
    let image = Image::build(scratch).await?;
    let ctr = Runtime::ctr(scratch, &image).await?;
    let cubelet = Runtime::cubelet(&options.cubelet, &options.crun, scratch, &image).await?;
    let crun = Runtime::crun(&options.crun, &image).await?;
    let podman = Runtime::podman(&options.crun, scratch, &image).await?;
    let classes = cubelet.classes();
    let runtimes: Vec<_> = [&cubelet, &crun, &ctr, &podman].into_iter().chain(&classes).collect();
    for runtime in &runtimes {
        // What a first run makes for good, such as a bridge, must not pass for residue later.
        runtime.run("first").await?;
    }
    residue::long_rest()?;

    let connection = Connection::open().await?;
    let mut doors: Vec<_> = runtimes.iter().copied().map(Door::Command).collect();
    doors.insert(1, Door::Connection(&cubelet, &connection));
    let rounds = Rounds { warm_up: options.warm_up.get(), counted: options.rounds.get() };

    // Before the rounds, whose freed memory would hide a daemon's growth.
    let mut footprints = Vec::new();
    for runtime in &runtimes {
        eprintln!("memory: {}", runtime.name);
        footprints.push(memory::measure(runtime, options.idle.get()).await?);
    }
    let runs = rounds.play(Job::Run, &doors).await?;
    for runtime in &runtimes {
        runtime.start_idle(&runtime.exec_target()).await?;
    }
    let execs = rounds.play(Job::Exec, &doors).await?;
    let pools = pools::measure([&cubelet, &crun, &podman], &rounds).await?;
    residue::long_rest()?;
    let e2b = e2b::measure(&options.cubelet, &podman, &rounds).await?;
    let logs = logs::measure(&[&cubelet, &podman], options.rounds.get()).await?;
    Ok(Report {
        machine,
        rounds,
        idle: options.idle.get(),
        runs,
        execs,
        footprints,
        pools,
        e2b,
        logs,
    })
}
