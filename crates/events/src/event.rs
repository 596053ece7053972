//! What a container runtime tells its owner.

/// A hint that a sandbox changed. `Id` is the caller's own name for a sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Event<Id> {
    /// The sandbox.
    pub sandbox: Id,
    /// What happened.
    pub kind: EventKind,
}

impl<Id> Event<Id> {
    /// Makes an event.
    pub fn new(sandbox: Id, kind: EventKind) -> Self {
        Self { sandbox, kind }
    }
}

/// What happened to a sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EventKind {
    /// A container's first process ended.
    Exited {
        /// The container's name.
        container: String,
        /// Which run of it.
        attempt: u32,
    },
    /// The kernel killed a process of a container for lack of memory.
    OutOfMemory {
        /// The container's name.
        container: String,
        /// Which run of it.
        attempt: u32,
    },
    /// Its processes were frozen.
    Paused,
    /// Its processes were thawed.
    Resumed,
    /// Its stream of events broke, so anything may have happened.
    Lost,
}
