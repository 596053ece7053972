//! All that outlives an engine in a simulation.

use std::{
    cell::RefCell, collections::BTreeMap, fmt::Display, path::PathBuf, sync::Arc, time::Duration,
};

use cubelet_sandbox_core::{Error, ErrorKind, Result, SandboxId, Timestamp};
use tokio::simulation::{elapsed, is_on, jitter};

use super::{machine::Machine, promises::Promises};
use crate::{engine::Shared, store::simulated::Disk};

/// How often each thing has happened.
pub(super) type Counts = BTreeMap<&'static str, u64>;

#[derive(Default)]
pub(crate) struct World {
    pub(crate) disk: Disk,
    pub(crate) machine: Machine,
    /// The engine that runs, from before its start has returned.
    pub(crate) engine: Option<Arc<Shared>>,
    pub(super) root: PathBuf,
    pub(super) promises: Promises,
    /// How many of a thousand calls to adapters fail, and how many are slow.
    pub(super) fault_rate: u32,
    pub(super) counts: Counts,
    pub(super) trace: Option<Vec<String>>,
    /// The first thing that went wrong.
    pub(super) violation: Option<String>,
}

thread_local! {
    pub(super) static WORLD: RefCell<World> = RefCell::default();
}

pub(super) fn world<T>(use_it: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(use_it)
}

/// How the engine asks a simulation for what it would otherwise ask the machine.
pub(crate) fn if_simulated<T>(ask: impl FnOnce(&mut World) -> T) -> Option<T> {
    is_on().then(|| world(ask))
}

pub(super) fn one_in(times: u32) -> bool {
    fastrand::u32(..times) == 0
}

pub(super) fn pick<T: Copy>(choices: &[T]) -> T {
    choices[fastrand::usize(..choices.len())]
}

/// A time of up to this many milliseconds.
pub(super) fn up_to(millis: u64) -> Duration {
    Duration::from_millis(fastrand::u64(..=millis))
}

impl World {
    pub(crate) fn now() -> Timestamp {
        Timestamp::from_unix_nanos(1_900_000_000 * 1_000_000_000) + elapsed()
    }

    pub(super) fn note(&mut self, what: impl Display) {
        if let Some(trace) = &mut self.trace {
            trace.push(format!("{:>9.3} {what}", elapsed().as_secs_f64()));
        }
    }

    pub(super) fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    /// A panic would be caught by the task that it is in, and pass for an adapter's error.
    pub(super) fn require(&mut self, holds: bool, otherwise: impl Display) {
        if !holds && self.violation.is_none() {
            self.note(format_args!("VIOLATION: {otherwise}"));
            self.violation = Some(otherwise.to_string());
        }
    }
}

/// Every adapter. Its state is the [`World`]'s.
pub(super) struct Fake;

/// A call to an adapter, about a sandbox or a snapshot. It takes time on both sides of its effect,
/// and may fail before that, or lose its answer after.
pub(super) async fn call<T>(
    name: &'static str,
    about: SandboxId,
    effect: impl FnOnce(&mut World) -> Result<T>,
) -> Result<T> {
    let rate = world(|world| world.fault_rate);
    let strikes = || fastrand::u32(..1000) < rate;
    match strikes() {
        true => tokio::time::sleep(up_to(pick(&[50, 2000, 20_000]))).await,
        false => jitter().await,
    }
    let result = world(|world| {
        let result = if strikes() { Err(fail(world, name, about, effect)) } else { effect(world) };
        world.note(format_args!("  {name} {about}: {:?}", result.as_ref().map(drop)));
        result
    });
    jitter().await;
    result
}

fn fail<T>(
    world: &mut World,
    name: &str,
    about: SandboxId,
    effect: impl FnOnce(&mut World) -> Result<T>,
) -> Error {
    world.count("failed call");
    // The machine takes these for failures of the container, and may end the sandbox for them.
    if ["start_container", "create_rootfs", "reopen_rootfs", "remove_rootfs", "exec"]
        .contains(&name)
    {
        world.promises.disturb(about);
    }
    match fastrand::u8(..3) {
        0 => {
            drop(effect(world));
            Error::new(ErrorKind::DeadlineExceeded, "the answer was lost")
        }
        // An update whose undo is refused for good is given up, with an event.
        1 if name != "resize_container" => Error::internal("it was refused"),
        _ => Error::new(ErrorKind::Unavailable, "it cannot be reached"),
    }
}
