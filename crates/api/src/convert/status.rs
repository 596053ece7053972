//! What is so of a sandbox, and what it wrote and did.

use cubelet_sandbox_core::{
    Event, Severity, State,
    log::{Channel, Entry},
    status::{
        Condition, ContainerState, ContainerStatus, Phase, Running, SandboxStatus, Terminated,
        Waiting,
    },
};

use super::{Invalid, Wire, field};
use crate::wire::{self, container_state::State as Doing};

message!(
    SandboxStatus,
    SandboxStatus {
        phase,
        reason,
        message,
        conditions,
        ip,
        ports,
        paused,
        init_container_statuses,
        container_statuses
    }
);
enumeration!(Phase, Phase { Pending, Running, Succeeded, Failed, Unknown } default Pending);
enumeration!(State, State { Pending, Running, Paused, Terminating, Succeeded, Failed, Unknown });
message!(Condition, Condition { kind as r#type, status, last_transition_time, reason, message });
message!(
    ContainerStatus,
    ContainerStatus { name, image, image_id, state, last_state, ready, started, restart_count }
);
message!(Waiting, Waiting { reason, message });
message!(Running, Running { started_at });
message!(Terminated, Terminated { exit_code, reason, message, started_at, finished_at });

impl Wire<wire::ContainerState> for ContainerState {
    fn to_wire(&self) -> wire::ContainerState {
        let state = match self {
            Self::Waiting(state) => Doing::Waiting(state.to_wire()),
            Self::Running(state) => Doing::Running(state.to_wire()),
            Self::Terminated(state) => Doing::Terminated(state.to_wire()),
        };
        wire::ContainerState { state: Some(state) }
    }

    fn from_wire(wire: wire::ContainerState) -> Result<Self, Invalid> {
        match wire.state {
            Some(Doing::Waiting(state)) => field("waiting", state).map(Self::Waiting),
            Some(Doing::Running(state)) => field("running", state).map(Self::Running),
            Some(Doing::Terminated(state)) => field("terminated", state).map(Self::Terminated),
            None => Ok(Self::default()),
        }
    }
}

optional!(ContainerState, wire::ContainerState);

message!(Event, Event { time, severity, reason, message, namespace, name, uid });
enumeration!(Severity, Severity { Normal, Warning } default Normal);
enumeration!(Channel, Channel { Stdout, Stderr });

impl Wire<wire::LogEntry> for Entry {
    fn to_wire(&self) -> wire::LogEntry {
        let (time, channel) = (self.time.to_wire(), self.channel.to_wire());
        wire::LogEntry { time, channel, data: self.data.clone() }
    }

    fn from_wire(wire: wire::LogEntry) -> Result<Self, Invalid> {
        Ok(Self::new(field("time", wire.time)?, field("channel", wire.channel)?, wire.data))
    }
}
