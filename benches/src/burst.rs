//! Many creates at once.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;

use crate::{
    Result,
    connection::Connection,
    goal::Goal,
    report::Findings,
    residue::{self, Baseline},
    rounds::{Rounds, order},
    runtime::Runtime,
    sample::Times,
};

const AT_ONCE: usize = 50;
const MOST_ROUNDS: usize = 10;

/// The slowest of each burst: Cubelet's, and crun's.
pub(crate) struct Bursts([Times; 2]);

pub(crate) async fn measure(
    cubelet: &Runtime,
    connection: &Connection,
    crun: &Runtime,
    rounds: &Rounds,
) -> Result<Bursts> {
    eprintln!("bursts");
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..=rounds.counted.min(MOST_ROUNDS) {
        for turn in order(round, times.len()) {
            let baseline = Baseline::take(cubelet);
            let slowest = if turn == 0 { creates(connection).await } else { runs(crun).await }?;
            times[turn].extend((round > 0).then_some(slowest));
            baseline.regain()?;
            residue::long_rest()?;
        }
    }
    Ok(Bursts(times.map(Times::from_iter)))
}

async fn creates(connection: &Connection) -> Result<Duration> {
    let began = Instant::now();
    let made = try_join_all((0..AT_ONCE).map(|_| connection.start_idle())).await?;
    let slowest = began.elapsed();
    try_join_all(made.into_iter().map(|id| connection.destroy(id))).await?;
    Ok(slowest)
}

async fn runs(crun: &Runtime) -> Result<Duration> {
    let names: Vec<_> = (0..AT_ONCE).map(|number| format!("burst-{number}")).collect();
    let began = Instant::now();
    try_join_all(names.iter().map(|name| crun.run(name))).await?;
    Ok(began.elapsed())
}

impl Findings for Bursts {
    fn goals(&self) -> Vec<Goal> {
        let [ours, theirs] = &self.0;
        let what = format!("the slowest of {AT_ONCE} creates at once");
        vec![Goal::of_times(&what, ours, ("as many crun runs", theirs), 1.5)]
    }
}
