//! A sandbox that was hibernated on another root.

use super::{
    Admission, Machine,
    container::Role,
    hibernation::Checkpoint,
    slot::{ContainerSlot, Run},
};
use crate::{
    Error, Result, Sandbox, Signal, Timestamp,
    status::{ContainerState, Terminated},
};

fn end_of(state: Option<&ContainerState>) -> Option<Terminated> {
    let Some(ContainerState::Terminated(end)) = state else { return None };
    Some(end.clone())
}

impl Machine {
    /// Like [`Machine::new`], for a sandbox that is hibernated with this status. `stop_signal` is its
    /// image's. Its files and its checkpoint have to be in place before the first input, which
    /// acknowledges it: until then a restart removes it.
    pub fn imported(sandbox: Sandbox, stop_signal: Option<Signal>, now: Timestamp) -> Result<Self> {
        let Sandbox { metadata, spec, status } = sandbox;
        let created_at = metadata.creation_timestamp.min(now);
        let mut machine = Self::new(metadata, spec, Admission::OnceStarted, now);
        for index in 0..machine.record.slots.len() {
            let name = machine.name(index);
            let unfit = || Error::invalid(format_args!("container {name} was not hibernated"));
            let shown = status.container(&name).ok_or_else(unfit)?;
            let mut slot = ContainerSlot {
                runs: shown.restart_count.checked_add(1).ok_or_else(unfit)?,
                image_id: shown.image_id.clone(),
                ..ContainerSlot::default()
            };
            let (last, before) = (end_of(Some(&shown.state)), end_of(shown.last_state.as_ref()));
            match (machine.role(index), &shown.state) {
                (Role::Init, ContainerState::Terminated(_)) => {
                    (slot.complete, slot.succeeded, slot.passed) = (true, true, true);
                    slot.last_exits = [last, before];
                }
                (Role::Main, ContainerState::Running(running)) if !machine.any_running() => {
                    slot.run = Some(Run {
                        started_at: running.started_at,
                        post_start_done: true,
                        started: shown.started,
                        ready: shown.ready,
                        ..Run::default()
                    });
                    (slot.stop_signal, slot.last_exits) = (stop_signal, [before, None]);
                }
                _ => return Err(unfit()),
            }
            machine.record.slots[index] = slot;
        }
        let record = &mut machine.record;
        (record.checkpoint, record.paused_since) = (Checkpoint::Saved, Some(now));
        record.idle = !status.paused;
        record.sandbox.metadata.creation_timestamp = created_at;
        machine.update_status();
        Ok(machine)
    }
}
