//! Snapshots, diffs and rollbacks, beside podman's commands for the same jobs.

use std::{
    cell::Cell,
    fmt::{self, Formatter},
    time::{Duration, Instant},
};

use cubelet_api::Client;
use cubelet_sandbox_core::object::ObjectKey;

use crate::{
    Result,
    goal::Goal,
    markdown::{cell, table},
    report::Findings,
    residue,
    rounds::{EXEC_TARGET, order},
    runtime::{CUBELET, CUBELET_SOCKET, Runtime},
    sample::Times,
};

/// A round takes podman half a minute.
const MAX_ROUNDS: usize = 5;
const SOURCE: &str = "source";
const SAVED: &str = "saved";
/// What a sandbox has written, the script that writes it, and how many files that makes.
pub(crate) const SIZES: [(&str, &str, usize); 3] = [
    ("one small file", "echo >0", 1),
    ("1 GiB", "busybox head -c 1073741824 /dev/urandom >0", 1),
    ("50,000 files", "for n in $(busybox seq 50000); do echo $n >$n; done", 50_000),
];
const JOBS: [(&str, &str); 3] = [
    ("diff", "`podman diff`"),
    ("snapshot", "`podman commit`"),
    ("rollback to a command's end", "podman's `rm`, `run`, `exec`"),
];

pub(crate) struct Snapshots {
    /// For each size and job, the times of Cubelet and of podman.
    times: [[[Times; 2]; 3]; 3],
    /// For each size, the times of [`beside_others`].
    beside: [[Times; 4]; 3],
}

/// Runs the script of one of [`SIZES`] in `/work`, and flushes its files.
pub(crate) fn write_script(script: &str) -> String {
    format!("busybox mkdir /work && cd /work && {script} && busybox sync")
}

/// Takes turns between Cubelet and podman. Cubelet has a sandbox [`EXEC_TARGET`].
pub(crate) async fn measure(runtimes: [&Runtime; 2], rounds: usize) -> Result<Snapshots> {
    let client = Client::connect(CUBELET_SOCKET).await?;
    let mut times: [[[Vec<Duration>; 2]; 3]; 3] = Default::default();
    let mut beside: [[Vec<Duration>; 4]; 3] = Default::default();
    for round in 0..rounds.min(MAX_ROUNDS) {
        eprintln!("snapshots: round {}", round + 1);
        for (size, (_, script, files)) in SIZES.into_iter().enumerate() {
            for side in order(round, 2) {
                let runtime = runtimes[side];
                runtime.start_idle(SOURCE).await?;
                runtime.shell(SOURCE, &write_script(script)).await?;
                if runtime.name == CUBELET {
                    let taken = beside_others(&client).await?;
                    beside[size].iter_mut().zip(taken).for_each(|(all, time)| all.push(time));
                }
                let taken = time_jobs(runtime, files).await?;
                times[size].iter_mut().zip(taken).for_each(|(all, time)| all[side].push(time));
            }
        }
    }
    Ok(Snapshots {
        times: times.map(|jobs| jobs.map(|sides| sides.map(Times::from_iter))),
        beside: beside.map(|times| times.map(Times::from_iter)),
    })
}

pub(crate) async fn timed<T>(work: impl Future<Output = Result<T>>) -> Result<(Duration, T)> {
    let began = Instant::now();
    work.await.map(|done| (began.elapsed(), done))
}

/// Times each of [`JOBS`], checks the results, and removes the source.
async fn time_jobs(runtime: &Runtime, files: usize) -> Result<[Duration; 3]> {
    residue::long_rest()?;
    let (diff, listed) = timed(runtime.diff(SOURCE)).await?;
    let (snapshot, ()) = timed(runtime.snapshot(SOURCE, SAVED)).await?;
    runtime.shell(SOURCE, "echo >/work/later").await?;
    residue::long_rest()?;
    let (rollback, _) = timed(async {
        runtime.roll_back(SOURCE, SAVED).await?;
        runtime.exec(SOURCE).await
    })
    .await?;
    let added = listed.lines().filter(|line| line.starts_with("A /work/")).count();
    let kept = runtime.shell(SOURCE, "busybox ls /work").await?.lines().count();
    if [added, kept] != [files; 2] {
        let name = runtime.name;
        return Err(format!("{name}: of {files} files, {added} were listed and {kept} kept").into());
    }
    runtime.remove(SOURCE).await?;
    runtime.remove_snapshot(SAVED).await?;
    Ok([diff, snapshot, rollback])
}

/// Times a snapshot of the source and then its deletion, each followed by the slowest snapshot
/// that an idle sandbox got meanwhile.
async fn beside_others(client: &Client) -> Result<[Duration; 4]> {
    residue::long_rest()?;
    let take = async { Ok(client.snapshot(&SOURCE.into(), Default::default()).await?.key) };
    let (copy, beside_copy, key) = with_idle_snapshots(client, take).await?;
    let (deletion, beside_deletion, ()) =
        with_idle_snapshots(client, delete(client, vec![key])).await?;
    Ok([copy, beside_copy, deletion, beside_deletion])
}

/// Snapshots an idle sandbox again and again during `work`. Returns the time of the work, that of
/// the slowest snapshot, and the work's result.
async fn with_idle_snapshots<T>(
    client: &Client,
    work: impl Future<Output = Result<T>>,
) -> Result<(Duration, Duration, T)> {
    let (is_over, target) = (Cell::new(false), EXEC_TARGET.into());
    let (mut slowest, mut keys) = (Duration::ZERO, Vec::new());
    let idle = async {
        while !is_over.get() {
            let began = Instant::now();
            keys.push(client.snapshot(&target, Default::default()).await?.key);
            slowest = slowest.max(began.elapsed());
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    };
    let work = async { timed(work).await.inspect(|_| is_over.set(true)) };
    let ((time, done), ()) = tokio::try_join!(work, idle)?;
    delete(client, keys).await.map(|()| (time, slowest, done))
}

async fn delete(client: &Client, keys: Vec<ObjectKey>) -> Result<()> {
    Ok(client.delete_objects(keys, None, false).await.map(drop)?)
}

impl Findings for Snapshots {
    fn goals(&self) -> Vec<Goal> {
        let mut goals = Vec::new();
        for (job, (what, peer)) in JOBS.into_iter().enumerate() {
            for ((size, ..), jobs) in SIZES.into_iter().zip(&self.times) {
                let [ours, theirs] = &jobs[job];
                goals.push(Goal::of_times(&format!("{what}, {size}"), ours, (peer, theirs), 1.0));
            }
        }
        goals
    }

    fn details(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let slowest = "the slowest idle one meanwhile";
        table(f, "Snapshots side by side", &["", "snapshot", slowest, "deletion", slowest])?;
        SIZES.iter().zip(&self.beside).try_for_each(|((size, ..), times)| {
            writeln!(f, "| {size} | {} |", times.each_ref().map(cell).join(" | "))
        })
    }
}
