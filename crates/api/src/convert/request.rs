//! Requests and responses.

use cubelet_sandbox_core::adapter::{Command, TerminalSize};
use cubelet_service::{
    Change, CreateRequest, Created, Destroyed, EventsRequest, Filter, ListRequest, Page, Timing,
    WaitFor,
};

use super::{Invalid, Wire, field};
use crate::wire;

message!(CreateRequest);
message!(Destroyed, DestroyResponse);
message!(Filter);
message!(ListRequest);
message!(Page, ListResponse);
enumeration!(WaitFor, WaitFor { Ready, Exited, Deleted });
message!(EventsRequest, EventsRequest { namespace, sandbox as sandbox_id, name, since, follow });
message!(Command);

/// Protobuf cannot tell 0 from unset, so 0 is the default.
impl Wire<wire::TerminalSize> for TerminalSize {
    fn to_wire(&self) -> wire::TerminalSize {
        wire::TerminalSize { rows: self.rows.into(), columns: self.columns.into() }
    }

    fn from_wire(wire: wire::TerminalSize) -> Result<Self, Invalid> {
        let or = |given: u16, default: u16| if given == 0 { default } else { given };
        Ok(Self {
            rows: or(field("rows", wire.rows)?, Self::default().rows),
            columns: or(field("columns", wire.columns)?, Self::default().columns),
        })
    }
}

optional!(TerminalSize, wire::TerminalSize);

impl Wire<wire::CreateResponse> for Created {
    fn to_wire(&self) -> wire::CreateResponse {
        wire::CreateResponse {
            id: self.sandbox.metadata.uid.to_wire(),
            ip: self.sandbox.status.ip.to_wire(),
            ports: self.sandbox.status.ports.to_wire(),
            timings: self.timings.to_wire(),
            sandbox: self.sandbox.to_wire(),
        }
    }

    fn from_wire(wire: wire::CreateResponse) -> Result<Self, Invalid> {
        let mut created = Self::default();
        created.sandbox = field("sandbox", wire.sandbox)?;
        created.timings = field("timings", wire.timings)?;
        Ok(created)
    }
}

optional!(Created, wire::CreateResponse);

impl Wire<wire::Timing> for Timing {
    fn to_wire(&self) -> wire::Timing {
        wire::Timing { step: self.step.clone(), duration: self.duration.to_wire() }
    }

    fn from_wire(wire: wire::Timing) -> Result<Self, Invalid> {
        Ok(Self::new(wire.step, field("duration", wire.duration)?))
    }
}

one_of!(
    Change, wire::watch_response::Change, "added, modified, deleted" { Added, Modified, Deleted }
);
one_of_message!(Change, WatchResponse { change });
