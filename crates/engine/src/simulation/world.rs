//! The state that outlives an engine in a simulation.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    fmt::Display,
    path::{Path, PathBuf},
    sync::Arc,
};

use cubelet_gc_policy::{Filesystem, Space};
use cubelet_sandbox_core::{
    Error, ErrorKind, Result, Sandbox, SandboxId, Selector,
    object::{Kind, Object},
};
use tokio::simulation::{elapsed, jitter};

use super::{
    machine::Machine,
    promises::Promises,
    specs::{pick, up_to},
};
use crate::{
    Engine, ListRequest, Store,
    engine::parts::Internals,
    host::Host,
    store::{Contents, simulated::Disk},
};

/// How often each thing has happened.
pub(super) type Counts = BTreeMap<&'static str, u64>;

#[derive(Default)]
pub(super) struct World {
    pub(super) disk: Disk,
    pub(super) machine: Machine,
    /// The engine that runs, from before its start has returned.
    pub(super) engine: Option<Arc<Internals>>,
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

/// Like `assert!`, but notes the violation in a [`World`]. A panic would be caught by the task that
/// it is in, and pass for an adapter's error.
macro_rules! require {
    ($world:expr, $holds:expr, $($message:tt)+) => {
        if !$holds {
            $world.note_violation(format!($($message)+));
        }
    };
}
pub(super) use require;

impl World {
    pub(super) fn note(&mut self, what: impl Display) {
        if let Some(trace) = &mut self.trace {
            trace.push(format!("{:>9.3} {what}", elapsed().as_secs_f64()));
        }
    }

    pub(super) fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    pub(super) fn note_violation(&mut self, what: String) {
        if self.violation.is_none() {
            self.note(format_args!("VIOLATION: {what}"));
            self.violation = Some(what);
        }
    }
}

/// Every adapter. Its state is the [`World`]'s.
pub(super) struct Fake;

impl Host for Fake {
    fn open_store(&self, _: &Path) -> Result<(Store, Contents)> {
        Ok(world(|world| world.disk.open()))
    }

    fn audit_directory(&self, _: &Path) -> Option<std::path::PathBuf> {
        None
    }

    fn filesystem(&self, _: &Path) -> Result<(Filesystem, Space)> {
        Ok(world(|world| world.machine.filesystem()))
    }

    fn available_memory(&self) -> Option<u64> {
        Some(world(|world| world.machine.available_memory()))
    }
}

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

pub(super) fn sandboxes_of(engine: &Engine) -> Vec<Arc<Sandbox>> {
    at_once(engine.list(&ListRequest::default())).unwrap().sandboxes
}

pub(super) fn objects_of(engine: &Engine, kind: Kind) -> Vec<Arc<Object>> {
    at_once(engine.objects(kind, &"".into(), &Selector::default())).unwrap()
}

/// The result of a call that never waits.
pub(super) fn at_once<T>(call: impl Future<Output = T>) -> T {
    futures_util::FutureExt::now_or_never(call).expect("the call waited")
}
