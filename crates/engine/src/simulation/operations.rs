//! What can happen next, and how often it does.

use cubelet_events::EventKind;
use cubelet_sandbox_core::SandboxId;
use futures_util::{FutureExt, future::BoxFuture};
use tokio::simulation::elapsed;

use super::{
    World,
    calls::Call,
    machine::Pressure,
    run::Run,
    world::{one_in, pick, up_to},
};

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Request(fn(Call) -> BoxFuture<'static, ()>),
    /// A request whose caller may hang up.
    Fickle(fn(Call) -> BoxFuture<'static, ()>),
    /// Something befalls the machine, or a sandbox on it.
    Mishap(fn(&mut World, SandboxId)),
    /// Something befalls the engine.
    Outage(fn(&mut Run)),
}

use Operation::{Fickle, Mishap, Outage, Request};

pub(super) const DESTROY: (&str, Operation) = ("destroy", Fickle(|call| call.destroy().boxed()));

/// Each with its weight.
const OPERATIONS: &[(u32, (&str, Operation))] = &[
    (24, ("create", Fickle(|call| call.create().boxed()))),
    (6, ("clone", Fickle(|call| call.create_clone().boxed()))),
    (4, ("apply a pod", Request(|call| call.apply_pod().boxed()))),
    (8, ("claim", Fickle(|call| call.claim().boxed()))),
    (14, DESTROY),
    (4, ("stop", Fickle(|call| call.stop().boxed()))),
    (4, ("restart", Fickle(|call| call.restart().boxed()))),
    (20, ("pause or resume", Fickle(|call| call.pause_or_resume().boxed()))),
    (14, ("update", Fickle(|call| call.update().boxed()))),
    (30, ("exec", Fickle(|call| call.exec().boxed()))),
    (15, ("stats", Fickle(|call| call.stats().boxed()))),
    (8, ("snapshot", Request(|call| call.snapshot().boxed()))),
    (8, ("apply", Request(|call| call.apply().boxed()))),
    (3, ("scale", Fickle(|call| call.scale().boxed()))),
    (8, ("delete", Request(|call| call.delete().boxed()))),
    (3, ("clean up", Fickle(|call| call.clean_up().boxed()))),
    (6, ("exit", Mishap(exit))),
    (3, ("kill a monitor", Mishap(kill_monitor))),
    (6, ("false hint", Mishap(|world, id| world.machine.hint(id, EventKind::Lost)))),
    (1, ("orphan", Mishap(leave_orphan))),
    (1, ("pressure", Mishap(press))),
    (
        1,
        (
            "failing disk",
            Mishap(|world, _| world.disk.fails_until = elapsed() + up_to(pick(&[20, 3000]))),
        ),
    ),
    (6, ("crash", Outage(Run::crash))),
    (1, ("reboot", Outage(Run::reboot))),
    (1, ("shutdown", Outage(Run::shut_down))),
];

pub(super) fn choose() -> (&'static str, Operation) {
    let mut lot = fastrand::u32(..OPERATIONS.iter().map(|(weight, _)| weight).sum::<u32>());
    let is_drawn =
        |(weight, _): &&(u32, _)| lot.checked_sub(*weight).map(|rest| lot = rest).is_none();
    OPERATIONS.iter().find(is_drawn).unwrap().1
}

fn exit(world: &mut World, id: SandboxId) {
    if let Some(process) = fastrand::choice(world.machine.of(id).processes.values_mut()) {
        process.fate = Some((elapsed(), pick(&[0, 1, 137])));
    }
}

fn kill_monitor(world: &mut World, id: SandboxId) {
    world.promises.disturb(id);
    world.machine.kill_monitor(id);
}

fn leave_orphan(world: &mut World, _: SandboxId) {
    let held = world.machine.of(crate::new_id());
    (held.cgroup, held.monitor, held.directory, held.link) = (true, true, true, true);
}

fn press(world: &mut World, _: SandboxId) {
    let on_disk = one_in(2);
    let left_bytes = world.machine.used_bytes(on_disk);
    world.machine.pressure =
        Some(Pressure { until: elapsed() + up_to(pick(&[100, 8000])), on_disk, left_bytes });
    world.disturb_all();
}

impl World {
    pub(super) fn disturb_all(&mut self) {
        let known =
            self.engine.iter().flat_map(|engine| engine.registry.owners()).map(|it| it.id());
        for id in known.chain(self.machine.sandboxes.keys().copied()) {
            self.promises.disturb(id);
        }
    }
}
