//! What a crowd of idle sandboxes costs, on a daemon of its own.

use std::{
    collections::BTreeSet,
    fmt::{self, Formatter},
    fs,
    path::Path,
    time::{Duration, Instant},
};

use cubelet_sandbox_core::SandboxId;
use futures_util::{StreamExt, TryStreamExt, stream};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{
    Result,
    command::Line,
    connection::Connection,
    goal::{Bound, Goal},
    image::{self, Image},
    markdown::{cell, table},
    memory,
    report::Findings,
    residue,
    rounds::{Rounds, order},
    sample::Times,
};

const SOCKET: &str = "/run/cubelet/crowd.sock";
const FEW: usize = 10;
const AT_ONCE: usize = 8;
const RESTARTS: usize = 3;
const CALLS: [&str; 3] = ["create to first output", "exec", "get"];

pub(crate) struct Density {
    crowd: usize,
    /// Of each of [`CALLS`].
    among_few: [Times; 3],
    among_many: [Times; 3],
    idle_share_of_core: f64,
    kibibytes_each: f64,
    adoptions: Vec<(usize, Times)>,
}

struct Node {
    program: Line,
    daemon: Pid,
    connection: Connection,
    idle: Vec<SandboxId>,
}

impl Node {
    async fn start(program: Line, idle: Vec<SandboxId>) -> Result<Self> {
        let daemon = program.args(["serve", "--root", "crowd"]).serve(SOCKET, "crowd.log").await?;
        let (daemon, connection) = (Pid::from_raw(daemon as i32), Connection::open(SOCKET).await?);
        Ok(Self { program, daemon, connection, idle })
    }

    async fn keep(&mut self, count: usize) -> Result<()> {
        let (connection, surplus) =
            (&self.connection, self.idle.split_off(count.min(self.idle.len())));
        let ends = stream::iter(surplus).map(|id| connection.destroy(id));
        ends.buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        let starts = stream::iter(self.idle.len()..count).map(|_| connection.start_idle());
        self.idle.extend(starts.buffer_unordered(AT_ONCE).try_collect::<Vec<_>>().await?);
        (0..3).try_for_each(|_| residue::long_rest())
    }

    async fn time_calls(&self, rounds: usize, times: &mut [Vec<Duration>; 3]) -> Result<()> {
        for round in 0..rounds {
            let target = self.idle[round * 37 % self.idle.len()].to_string();
            for turn in order(round, CALLS.len()) {
                times[turn].push(match turn {
                    0 => self.connection.run().await?.first_output,
                    1 => self.connection.exec(&target).await?.returned,
                    _ => self.connection.get(&target).await?,
                });
                residue::rest()?;
            }
        }
        Ok(())
    }

    /// Kills the daemon, and times the next from its start until a command has run through it.
    async fn replace(self) -> Result<(Self, Duration)> {
        kill(self.daemon, Signal::SIGKILL)?;
        residue::long_rest()?;
        let began = Instant::now();
        let next = Self::start(self.program, self.idle).await?;
        next.connection.exec(&next.idle[next.idle.len() - 1].to_string()).await?;
        let took = began.elapsed();
        match next.connection.count_running().await? {
            running if running == next.idle.len() => Ok((next, took)),
            running => Err(format!("{running} of {} were adopted", next.idle.len()).into()),
        }
    }

    async fn share_of_core(&self, time: Duration) -> Result<f64> {
        let before = self.cpu_time()?;
        tokio::time::sleep(time).await;
        Ok((self.cpu_time()? - before).div_duration_f64(time))
    }

    fn cpu_time(&self) -> Result<Duration> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.daemon))?;
        let after_name = stat.rsplit(") ").next().unwrap_or_default().split(' ');
        let hundredths: Result<u64, _> = after_name.skip(11).take(2).map(str::parse::<u64>).sum();
        Ok(Duration::from_millis(10 * hundredths?))
    }

    /// The PSS of all processes that are not in `others`, but for the sandboxes' programs.
    fn kibibytes(others: &BTreeSet<u32>) -> Result<f64> {
        let all = residue::processes();
        let ours = all.difference(others).filter(|pid| memory::name(**pid) != "sleep");
        ours.map(|pid| memory::pss(*pid)).sum()
    }
}

/// Calls among few are timed before and after those among many, so that drift affects both alike.
pub(crate) async fn measure(
    binary: &Path,
    image: &Image,
    crowd: usize,
    rounds: &Rounds,
    idle_time: Duration,
) -> Result<Density> {
    let others = residue::processes();
    let mut node = Node::start(Line::new(binary).env("CUBELET_SOCKET", SOCKET), Vec::new()).await?;
    let import = node.program.args(["image", "import", "--name", image::NAME]);
    import.arg(&image.archive).output().await?;
    let [mut among_few, mut among_many]: [[Vec<_>; 3]; 2] = Default::default();
    node.keep(FEW).await?;
    node.time_calls(rounds.warm_up, &mut Default::default()).await?;
    node.time_calls(rounds.counted.div_ceil(2), &mut among_few).await?;

    eprintln!("density: {crowd} sandboxes");
    node.keep(crowd).await?;
    node.time_calls(rounds.counted, &mut among_many).await?;
    let idle_share_of_core = node.share_of_core(idle_time).await?;
    let kibibytes_each = Node::kibibytes(&others)? / crowd as f64;
    let mut adoptions = Vec::new();
    for count in [crowd, crowd.div_ceil(2), crowd.div_ceil(4)] {
        node.keep(count).await?;
        let mut times = Vec::new();
        for _ in 0..RESTARTS {
            let took;
            (node, took) = node.replace().await?;
            times.push(took);
        }
        adoptions.insert(0, (count, Times::from_iter(times)));
    }

    node.keep(FEW).await?;
    node.time_calls(rounds.counted / 2, &mut among_few).await?;
    node.keep(0).await?;
    kill(node.daemon, Signal::SIGTERM)?;
    Ok(Density {
        crowd,
        among_few: among_few.map(Times::from_iter),
        among_many: among_many.map(Times::from_iter),
        idle_share_of_core,
        kibibytes_each,
        adoptions,
    })
}

impl Findings for Density {
    fn goals(&self) -> Vec<Goal> {
        let (crowd, few) = (self.crowd, format!("among {FEW}"));
        let calls = CALLS.iter().zip(self.among_many.iter().zip(&self.among_few));
        let mut goals = Vec::from_iter(calls.map(|(call, (many, among_few))| {
            Goal::of_times(&format!("{call}, among {crowd} idle"), many, (&few, among_few), 1.5)
        }));
        let each = |(count, times): &(usize, Times)| times.median() / *count as f64;
        let (least, most) = (&self.adoptions[0], &self.adoptions[self.adoptions.len() - 1]);
        let (core, megabyte) = (("a core", 100.0), ("1 MB", 1e6 / 1024.0));
        let of_fewer = format!("of {}", least.0);
        let amounts = [
            ("the idle daemon's CPU", self.idle_share_of_core * 100.0, core, "%", 0.01),
            (
                "memory for each, all of the daemon's included",
                self.kibibytes_each,
                megabyte,
                " KiB",
                1.0,
            ),
            ("adoption, for each", each(most), (&of_fewer, each(least)), "", 1.25),
        ];
        goals.extend(amounts.map(|(what, ours, against, unit, limit)| {
            let what = format!("{crowd} idle: {what}");
            Goal::of_amounts(&what, ours, against, unit, Bound::AtMost(limit))
        }));
        goals
    }

    fn details(&self, f: &mut Formatter<'_>) -> fmt::Result {
        table(f, "Adoption after `kill -9`", &["sandboxes", "time"])?;
        self.adoptions
            .iter()
            .try_for_each(|(count, times)| writeln!(f, "| {count} | {} |", cell(times)))
    }
}
