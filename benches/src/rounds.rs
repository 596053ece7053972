//! Gives every runtime a turn, round after round, so that drift affects all alike.

use crate::{
    Result,
    connection::Connection,
    residue::{self, Baseline},
    runtime::Runtime,
    sample::Sample,
};

/// The idle container, of each runtime, that commands are executed in.
pub(crate) const EXEC_TARGET: &str = "exec-target";
pub(crate) const OPEN_CONNECTION: &str = "cubelet, open gRPC connection";

/// What came before a sample. After a rest, caches are cold, and the first process that is moved
/// into a cgroup waits for the kernel's RCU, which can take longer than all the rest of crun's run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    Rested,
    BackToBack,
}

impl Pace {
    pub(crate) const BOTH: [Self; 2] = [Self::Rested, Self::BackToBack];

    pub(crate) fn title(self, what: &str) -> String {
        format!("{what}{}", if self == Self::Rested { "" } else { ", back to back" })
    }

    pub(crate) async fn sample<T>(self, take: impl AsyncFn() -> Result<T>) -> Result<T> {
        if self == Self::BackToBack {
            take().await?;
        }
        take().await
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Job {
    Run,
    Exec,
}

/// A way to ask a runtime for something.
#[derive(Clone, Copy)]
pub(crate) enum Door<'a> {
    Command(&'a Runtime),
    Connection(&'a Runtime, &'a Connection),
}

impl Door<'_> {
    fn name(self) -> &'static str {
        match self {
            Self::Command(runtime) => runtime.name,
            Self::Connection(..) => OPEN_CONNECTION,
        }
    }

    async fn turn(self, job: Job, pace: Pace, round: usize) -> Result<Sample> {
        let (Self::Command(runtime) | Self::Connection(runtime, _)) = self;
        let baseline = Baseline::take(runtime);
        let take = async || match (self, job) {
            (Self::Command(_), Job::Run) => runtime.run(&format!("round-{round}")).await,
            (Self::Command(_), Job::Exec) => runtime.exec(&runtime.exec_target()).await,
            (Self::Connection(_, connection), Job::Run) => connection.run().await,
            (Self::Connection(_, connection), Job::Exec) => {
                connection.exec(&runtime.exec_target()).await
            }
        };
        let mut sample = pace.sample(take).await?;
        // gVisor keeps the processes that it made for one command, for the next.
        if !(matches!(job, Job::Exec) && runtime.has_own_kernel()) {
            sample.deferred =
                baseline.regain().map_err(|error| format!("{}: {error}", self.name()))?;
        }
        residue::rest()?;
        Ok(sample)
    }
}

/// The samples of one door.
pub(crate) struct Series {
    pub(crate) name: &'static str,
    pub(crate) pace: Pace,
    pub(crate) samples: Vec<Sample>,
}

pub(crate) struct Rounds {
    pub(crate) warm_up: usize,
    pub(crate) counted: usize,
}

impl Rounds {
    pub(crate) async fn play(&self, job: Job, doors: &[(Door<'_>, Pace)]) -> Result<Vec<Series>> {
        let series =
            |&(door, pace): &(Door, _)| Series { name: door.name(), pace, samples: Vec::new() };
        let mut all: Vec<_> = doors.iter().map(series).collect();
        residue::long_rest()?;
        let total = self.warm_up + self.counted;
        for round in 0..total {
            if round % 10 == 0 {
                eprintln!("{job:?}: round {} of {total}", round + 1);
            }
            for index in order(round, doors.len()) {
                let (door, pace) = doors[index];
                let sample = door.turn(job, pace, round).await?;
                if round >= self.warm_up {
                    all[index].samples.push(sample);
                }
            }
        }
        Ok(all)
    }
}

/// Rotates, and reverses every other round, so that nobody always follows the same neighbour.
pub(crate) fn order(round: usize, count: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..count).map(|place| (place + round / 2) % count).collect();
    if round % 2 == 1 {
        order[1..].reverse();
    }
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_round_gives_each_door_one_turn_in_a_new_order() {
        for round in 0..20 {
            let mut turns = order(round, 5);
            assert_ne!(turns, order(round + 1, 5));
            turns.sort();
            assert_eq!(turns, [0, 1, 2, 3, 4]);
        }
    }
}
