//! The run of one seed: engines come and go on one world.

use std::{
    cell::Cell,
    fs, panic,
    sync::{Arc, Once},
    time::Duration,
};

use cubelet_sandbox_core::{
    Event, Result,
    adapter::BoxStream,
    object::{Body, Kind},
};
use futures_util::{FutureExt, StreamExt};
use tokio::{
    simulation::{self, Scheduler, elapsed},
    task::JoinHandle,
};

use super::{
    promises::TTL,
    specs::{one_in, pick, up_to},
    world::{Counts, Fake, WORLD, World, at_once, objects_of, require, sandboxes_of, world},
};
use crate::{Adapters, Engine, EventsRequest, Root, RuntimeClass, Settings, layout};

/// Longer than any back-off.
const LONG: Duration = Duration::from_secs(400);

pub(super) struct Report {
    pub(super) violation: Option<String>,
    pub(super) counts: Counts,
    pub(super) trace: Vec<String>,
}

thread_local! {
    static HAS_PANICKED: Cell<bool> = const { Cell::new(false) };
}

/// Tokio catches the panic of a task, and the engine goes on.
fn notice_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            HAS_PANICKED.set(true);
            report(panic);
        }));
    });
    HAS_PANICKED.set(false);
}

/// Starts an engine, plays a script on it, and checks that it comes to rest and leaks nothing.
pub(super) fn play(seed: u64, is_traced: bool, script: fn(&mut Run)) -> Report {
    // The engine's own directories are real, and in memory they are quick.
    let root = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    notice_panics();
    simulation::begin(seed);
    let trace = is_traced.then(Vec::new);
    WORLD.set(World { root: root.path().to_owned(), trace, ..World::default() });
    let finished = panic::catch_unwind(|| {
        let mut run = Run::default();
        run.start();
        script(&mut run);
        run.settle();
        run.remove_everything();
        run.end_process();
    });
    let World { violation, counts, trace, .. } = WORLD.take();
    let panicked =
        (finished.is_err() || HAS_PANICKED.get()).then(|| "something panicked".to_owned());
    Report { violation: violation.or(panicked), counts, trace: trace.unwrap_or_default() }
}

fn settings() -> Settings {
    let mut settings =
        Settings { max_concurrent_workflows: pick(&[1, 100]), ..Settings::default() };
    let node = &mut settings.node;
    node.containers = node.containers.with_ages(Duration::ZERO, Some(TTL)).unwrap();
    node.images = node.images.with_ages(Duration::ZERO, Some(TTL)).unwrap();
    (node.container_period, node.pressure_period) =
        (Duration::from_secs(30), Duration::from_secs(5));
    (node.image_period, node.orphan_period) = (TTL, TTL);
    node.default_memory_bytes = Some(0);
    // The store has no files.
    node.discard_unrecorded = true;
    settings
}

/// One engine's process, and its callers.
#[derive(Default)]
pub(super) struct Run {
    pub(super) scheduler: Scheduler,
    pub(super) engine: Option<Engine>,
    events: Option<BoxStream<Result<Event>>>,
    pub(super) calls: Vec<(u64, JoinHandle<()>)>,
}

pub(super) fn has_failed() -> bool {
    world(|world| world.violation.is_some())
}

impl Run {
    /// Lets time pass until `done`, or for `longest`. Returns whether it is done.
    pub(super) fn wait(&mut self, longest: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let limit = elapsed() + longest;
        loop {
            self.scheduler.run_until_idle();
            while let Some(Some(Ok(event))) =
                self.events.as_mut().and_then(|it| it.next().now_or_never())
            {
                let Event { uid, reason, message, .. } = event;
                world(|world| world.note(format_args!("    {uid} {reason}: {message}")));
            }
            let Some(next) = world(World::turn) else { continue };
            if done(self) || elapsed() >= limit || has_failed() {
                return done(self);
            }
            simulation::advance_towards(next.min(limit));
        }
    }

    pub(super) fn finish<T: Send + 'static>(
        &mut self,
        what: &str,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        let task = self.scheduler.spawn(work);
        let is_done = self.wait(3 * LONG, |_| task.is_finished());
        world(|world| require!(world, is_done, "{what} does not return"));
        task.now_or_never()?.ok()
    }

    fn start(&mut self) {
        while self.engine.is_none() && !has_failed() {
            let root = Root::open(world(|world| world.root.clone())).unwrap();
            let adapters =
                Adapters::new(RuntimeClass::new("fake", Arc::new(Fake), Arc::new(Fake)), Fake);
            let wired = |engine: &Engine| world(|world| world.engine = Some(engine.internals()));
            let start = Engine::start_on(Arc::new(Fake), root, adapters, settings(), wired);
            if one_in(6) {
                let _engine = self.scheduler.spawn(start);
                self.wait(up_to(30), |_| false);
                world(|world| world.count("crash during recovery"));
            } else if let Some(Ok(engine)) = self.finish("a start", start) {
                let mut follow = EventsRequest::default();
                follow.follow = true;
                self.events = world(|world| world.trace.is_some())
                    .then(|| at_once(engine.events(&follow)).unwrap().fuse().boxed());
                self.engine = Some(engine);
                return world(|world| world.note("the engine has started"));
            }
            self.end_process();
        }
    }

    /// SIGKILL: no task takes another step, and a write that is under way may or may not land.
    fn end_process(&mut self) {
        *self = Self::default();
        let engine = world(|world| {
            world.note("the engine's process ends");
            if one_in(2) {
                world.finish_write();
            }
            world.disk.crash();
            world.machine.lose_engine();
            world.promises.objects.values_mut().for_each(|account| account.calls_under_way = 0);
            world.engine.take()
        });
        engine.inspect(|engine| engine.sandboxes.close());
    }

    fn start_again(&mut self) {
        self.wait(up_to(pick(&[0, 100, 20_000])), |_| false);
        self.start();
    }

    pub(super) fn crash(&mut self) {
        self.end_process();
        self.start_again();
    }

    pub(super) fn reboot(&mut self) {
        world(World::disturb_all);
        self.end_process();
        world(|world| world.machine.reboot());
        self.start_again();
    }

    pub(super) fn shut_down(&mut self) {
        let engine = self.engine.clone().unwrap();
        self.finish("a shutdown", async move { engine.shutdown().await });
        self.crash();
    }

    /// With no more faults, every call is answered, and the engine and the machine agree.
    fn settle(&mut self) {
        let Some(engine) = self.engine.clone() else { return };
        world(|world| world.fault_rate = 0);
        self.wait(LONG, |_| false);
        let sandboxes = sandboxes_of(&engine);
        world(|world| {
            for (number, call) in &self.calls {
                require!(world, call.is_finished(), "#{number} is never answered");
            }
            world.engine.clone().inspect(|engine| world.check_promises(engine));
            sandboxes.iter().for_each(|sandbox| world.check_settled(sandbox));
            for object in objects_of(&engine, Kind::Set) {
                let Body::Set(set) = &object.body else { continue };
                let (wanted, status) = (set.spec.replicas, &set.status);
                let is_failing =
                    status.conditions.iter().any(|it| !it.status || it.kind == "ReplicaFailure");
                let is_filled =
                    object.metadata.deletion_timestamp.is_none() && status.replicas >= wanted;
                let is_settled = is_filled || is_failing;
                require!(world, is_settled, "once settled, a set has {status:?}, not {wanted}");
            }
        });
    }

    fn remove_everything(&mut self) {
        let Some(engine) = self.engine.clone().filter(|_| !has_failed()) else { return };
        let internals = world(|world| {
            world.promises = Default::default();
            world.engine.clone().unwrap()
        });
        let removal = async move {
            let keys_of = |kind| objects_of(&engine, kind).iter().map(|it| it.key()).collect();
            for kind in [Kind::SandboxClaim, Kind::Set, Kind::Template] {
                engine.delete_objects(keys_of(kind), None, false).await?;
            }
            for sandbox in sandboxes_of(&engine) {
                engine.destroy(&sandbox.metadata.uid.into(), None).await?;
            }
            for kind in [Kind::Snapshot, Kind::VolumeClaim, Kind::Volume, Kind::ConfigMap] {
                engine.delete_objects(keys_of(kind), None, false).await?;
            }
            Result::<()>::Ok(())
        };
        let removed = self.finish("the removal of everything", removal);
        self.wait(2 * TTL, |_| false);
        world(|world| {
            require!(world, removed == Some(Ok(())), "not everything can be removed: {removed:?}");
            world.machine.drop_empty_entries();
            let parents = layout::PER_SANDBOX.into_iter().chain(["volumes"]);
            let files =
                parents.flat_map(|name| fs::read_dir(world.root.join(name))).flatten().flatten();
            let mut left: Vec<_> =
                files.map(|entry| format!("the directory {:?}", entry.file_name())).collect();
            let held = world.machine.sandboxes.iter();
            left.extend(held.map(|(id, held)| format!("{held:?} of {id}")));
            left.extend(world.machine.snapshots.keys().map(|id| format!("the snapshot {id}")));
            left.extend(world.machine.images.keys().map(|id| format!("the image {id}")));
            left.extend(world.disk.records.keys().map(|key| format!("the record {key}")));
            let owners = internals.sandboxes.owners();
            left.extend(owners.iter().map(|it| format!("the owner of {}", it.id())));
            left.extend(
                internals.events.audit.subjects().iter().map(|id| format!("the events of {id}")),
            );
            left.extend((internals.runtime_events.depth() > 0).then(|| "hints".to_owned()));
            require!(world, left.is_empty(), "leaked: {}", left.join(", "));
        });
    }
}

impl World {
    /// Performs the due write or exit. If none was due, returns the time of the next.
    fn turn(&mut self) -> Option<Duration> {
        if self.disk.begin_write() {
            return None;
        }
        let write = self.disk.due().unwrap_or(Duration::MAX);
        if write <= elapsed() {
            self.finish_write();
            return None;
        }
        let Some((time, id, container, code)) = self.machine.next_exit() else {
            return Some(write);
        };
        if time > elapsed() {
            return Some(time.min(write));
        }
        let container = container.to_owned();
        self.note(format_args!("  {container} of {id} exits with {code}"));
        if container != "init" || code != 0 {
            self.promises.disturb(id);
        }
        self.machine.end_process(id, &container, code);
        None
    }

    pub(super) fn finish_write(&mut self) {
        let outcome = if elapsed() < self.disk.fails_until { "failed write" } else { "write" };
        self.count(outcome);
        self.note(format_args!("  {outcome}"));
        self.disk.finish_write().iter().for_each(|key| self.check_removal(key));
    }
}
