//! Whole lives, side by side and without a break.

use std::{
    fmt::{self, Formatter},
    fs,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;

use crate::{
    Result,
    goal::{Bound, Goal},
    markdown::table,
    report::Findings,
    residue::{self, Baseline},
    runtime::Runtime,
};

const AT_ONCE: usize = 16;
const LOOK_EVERY: Duration = Duration::from_millis(250);

struct Stretch {
    name: &'static str,
    lives: usize,
    /// Until the last command had returned, and from then until nothing was left.
    running: Duration,
    cleaning: Duration,
    /// How many sandboxes had a link or files, at each look.
    unfinished: Vec<usize>,
}

impl Stretch {
    fn rate(&self) -> f64 {
        self.lives as f64 / (self.running + self.cleaning).as_secs_f64()
    }

    /// The mean in each quarter of the time.
    fn backlog(&self) -> Vec<f64> {
        let quarters = self.unfinished.chunks(self.unfinished.len().div_ceil(4));
        quarters.map(|looks| looks.iter().sum::<usize>() as f64 / looks.len() as f64).collect()
    }
}

/// Cubelet's, and podman's.
pub(crate) struct Sustained([Stretch; 2]);

pub(crate) async fn measure(runtimes: [&Runtime; 2], time: Duration) -> Result<Sustained> {
    Ok(Sustained([stretch(runtimes[0], time).await?, stretch(runtimes[1], time).await?]))
}

async fn stretch(runtime: &Runtime, time: Duration) -> Result<Stretch> {
    eprintln!("sustained: {}", runtime.name);
    residue::long_rest()?;
    let (baseline, at_rest, began) = (Baseline::take(runtime), held(runtime), Instant::now());
    let worker = async |number| {
        let mut lives = 0;
        while began.elapsed() < time {
            runtime.run(&format!("life-{number}-{lives}")).await?;
            lives += 1;
        }
        Result::<usize>::Ok(lives)
    };
    let watch = async {
        let mut looks = Vec::new();
        while began.elapsed() < time {
            tokio::time::sleep(LOOK_EVERY).await;
            let more = held(runtime).into_iter().zip(at_rest).map(|(n, was)| n.saturating_sub(was));
            looks.extend(more.max());
        }
        looks
    };
    let (lives, unfinished) = tokio::join!(try_join_all((0..AT_ONCE).map(worker)), watch);
    let (lives, running) = (lives?.into_iter().sum(), began.elapsed());
    Ok(Stretch { name: runtime.name, lives, running, cleaning: baseline.regain()?, unfinished })
}

/// The host's links, and the sandboxes' directories, which go last.
fn held(runtime: &Runtime) -> [usize; 2] {
    let directories = runtime.swept.as_ref().map(|root| root.join("sandboxes"));
    [residue::LINKS.into(), directories.unwrap_or_default()]
        .map(|directory| fs::read_dir(directory).map_or(0, Iterator::count))
}

impl Findings for Sustained {
    fn goals(&self) -> Vec<Goal> {
        let [ours, theirs] = &self.0;
        let what = format!("`run --rm`, {AT_ONCE} at a time, clean-up included");
        let backlog = ours.backlog();
        let (first, last) = (("the first", backlog[0]), backlog[backlog.len() - 1]);
        let unfinished = "unfinished sandboxes in the last quarter of that";
        let peer = (theirs.name, theirs.rate());
        vec![
            Goal::of_amounts(&what, ours.rate(), peer, "/s", Bound::AtLeast(10.0)),
            Goal::of_amounts(unfinished, last, first, "", Bound::AtMost(1.25)),
        ]
    }

    fn details(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let columns = ["", "lives", "seconds", "then clean after", "unfinished, by quarter"];
        table(f, "Sustained", &columns)?;
        self.0.iter().try_for_each(|stretch @ Stretch { name, lives, .. }| {
            let backlog: Vec<_> = stretch.backlog().iter().map(|it| format!("{it:.0}")).collect();
            let (running, cleaning) = (stretch.running.as_secs_f64(), stretch.cleaning.as_millis());
            writeln!(f, "| {name} | {lives} | {running:.1} | {cleaning} | {} |", backlog.join(", "))
        })
    }
}
