//! File snapshots where files can share blocks, on a daemon of its own.

use std::{
    fmt::{self, Formatter},
    fs::{self, File},
    path::Path,
    time::Duration,
};

use cubelet_api::Client;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{
    Result,
    command::Line,
    goal::Goal,
    image::{self, Image},
    markdown::{cell, table},
    report::Findings,
    residue,
    rounds::order,
    runtime::SLEEP,
    sample::Times,
    snapshots::{SIZES, timed, write_script},
};

const SOCKET: &str = "/run/cubelet/xfs.sock";
const ROOT_BYTES: u64 = 8 << 30;
const MAX_ROUNDS: usize = 9;
const COLUMNS: [&str; 4] =
    ["", "snapshot", "then a clone, to a command's end", "then a rollback, to a command's end"];

/// For each size, the times of the [`COLUMNS`].
pub(crate) struct SharedBlocks([[Times; 3]; 3]);

pub(crate) async fn measure(binary: &Path, image: &Image, rounds: usize) -> Result<SharedBlocks> {
    File::create("xfs.disk")?.set_len(ROOT_BYTES)?;
    fs::create_dir("xfs")?;
    Line::new("mkfs.xfs").args(["-q", "xfs.disk"]).output().await?;
    Line::new("mount").args(["-o", "loop", "xfs.disk", "xfs"]).output().await?;
    let program = Line::new(binary).env("CUBELET_SOCKET", SOCKET);
    let daemon = program.args(["serve", "--root", "xfs"]).serve(SOCKET, "xfs.log").await?;
    let run = async |words: &[&str]| program.args(words).output().await;
    program.args(["image", "import", "--name", image::NAME]).arg(&image.archive).output().await?;
    let client = Client::connect(SOCKET).await?;

    let mut times: [[Vec<Duration>; 3]; 3] = Default::default();
    for round in 0..rounds.min(MAX_ROUNDS) {
        eprintln!("snapshots on XFS: round {}", round + 1);
        for size in order(round, SIZES.len()) {
            let (_, script, files) = SIZES[size];
            run(&[&["run", "-d", "--name", "source", image::NAME], &SLEEP[..]].concat()).await?;
            run(&["exec", "source", "sh", "-c", &write_script(script)]).await?;
            residue::long_rest()?;
            let take = async { Ok(client.snapshot(&"source".into(), Default::default()).await?) };
            let (snapshot, taken) = timed(take).await?;
            times[size][0].push(snapshot);
            let saved = &*taken.key.name;
            let uses: [(&str, &[&str]); 2] = [
                ("clone", &["clone", saved, "--name", "clone"]),
                ("source", &["rollback", "source", saved]),
            ];
            for ((name, words), all) in uses.into_iter().zip(&mut times[size][1..]) {
                let start =
                    async { run(words).await.and(run(&["exec", name, "busybox", "true"]).await) };
                all.push(timed(start).await?.0);
                let kept = run(&["exec", name, "busybox", "ls", "/work"]).await?.lines().count();
                if kept != files {
                    return Err(format!("on XFS, {name} has {kept} of {files} files").into());
                }
                run(&["rm", "--force", name]).await?;
                residue::long_rest()?;
            }
            client.delete_objects(vec![taken.key], None, false).await?;
        }
    }
    kill(Pid::from_raw(daemon as i32), Signal::SIGTERM)?;
    Line::new("umount").args(["--lazy", "xfs"]).output().await?;
    fs::remove_file("xfs.disk")?;
    Ok(SharedBlocks(times.map(|jobs| jobs.map(Times::from_iter))))
}

impl Findings for SharedBlocks {
    fn goals(&self) -> Vec<Goal> {
        let [small, large @ ..] = self.0.each_ref().map(|[snapshot, ..]| snapshot);
        let goal = |((size, ..), ours): (&(&str, _, _), _)| {
            Goal::of_times(&format!("snapshot on XFS, {size}"), ours, (SIZES[0].0, small), 2.0)
        };
        SIZES[1..].iter().zip(large).map(goal).collect()
    }

    fn details(&self, f: &mut Formatter<'_>) -> fmt::Result {
        table(f, "Snapshots on XFS, in a loop file", &COLUMNS)?;
        SIZES.iter().zip(&self.0).try_for_each(|((size, ..), times)| {
            writeln!(f, "| {size} | {} |", times.each_ref().map(cell).join(" | "))
        })
    }
}
