//! The state machine of one sandbox.
//!
//! [`Machine::handle`] takes an [`Input`] and the time, and returns [`Effect`]s. The caller carries
//! them out, stores [`Machine::record`] when it has changed, and sends [`Input::Tick`] at
//! [`Machine::deadline`]. The machine works out afresh after every input which [`Task`]s should be
//! running, so the order of inputs does not matter, and a restart is only a lost list of tasks.

mod advance;
mod container;
mod drain;
mod freeze;
mod hibernation;
mod idle;
mod import;
mod messages;
mod observe;
mod outcome;
mod probe;
mod record;
mod request;
mod rollback;
mod rootfs;
mod slot;
mod state;
mod status;
mod stop;
mod tasks;
mod teardown;
mod update;

pub use self::{
    hibernation::Memory,
    messages::{ActionPurpose, Effect, Input, Outcome, Task},
    record::{Admission, Record},
    rootfs::RootFsPlan,
    state::Machine,
};
