//! The embeddable engine that owns sandboxes for their whole life.
//!
//! An [`Engine`] is made of a [`Root`] directory and [`Adapters`]. Each sandbox has one task that
//! feeds its state machine and carries out what that decides, so a caller who hangs up cancels
//! nothing halfway. The `cubelet` crate has the default wiring.
//!
//! The engine is built of parts. Each holds its own state and the parts that it needs, which are in
//! its own layer or below. `engine/parts.rs` wires them.
//!
//! | layer | modules |
//! | --- | --- |
//! | facade | `engine`: the service traits |
//! | controllers and collectors | `controllers`, `cleanup` |
//! | sandboxes | `owner`, `admission`, `validator`, `drain`, `egress`, `runtime_events`, `sandbox_index`, `usage` |
//! | workflows | `workflow`, with `controllers::volumes` and `cleanup::images` |
//! | state | `objects`, `volumes`, `storage`, `store`, `activity`, `audit`, `event_recorder`, `metrics`, `keyring`, `checkpoint_files` |
//! | the machine | `adapters`, `host`, `node_stats`, `capacity`, `clock`, `tasks` |

#![forbid(unsafe_code)]

// This is tokio, except on the thread of a simulation.
#[cfg(test)]
extern crate cubelet_virtual_tokio as tokio;

mod activity;
mod adapters;
mod admission;
mod audit;
mod capacity;
mod checkpoint_files;
mod cleanup;
mod clock;
mod controllers;
mod crash_point;
mod drain;
mod egress;
mod engine;
mod event_recorder;
mod faults;
mod history;
mod host;
mod ids;
mod keyring;
mod layout;
mod logs;
mod metrics;
mod node_stats;
mod objects;
mod owner;
mod probes;
mod root;
mod runtime_events;
mod sandbox_index;
mod settings;
#[cfg(test)]
mod simulation;
mod spool;
mod storage;
mod store;
mod tasks;
mod throttle;
mod usage;
mod validator;
mod volumes;
mod workflow;

pub use cubelet_gc_policy as gc_policy;
pub use cubelet_service::*;

#[doc(hidden)]
pub use self::faults::{FaultInjector, Moment, Step};
pub use self::{
    adapters::{Adapters, RuntimeClass, RuntimeEvent},
    audit::AuditSettings,
    engine::Engine,
    root::Root,
    settings::{NodePolicy, Settings},
};
use self::{
    adapters::{if_reachable, if_supported},
    admission::AdmissionControl,
    capacity::Capacity,
    cleanup::images::ImageCollector,
    clock::{now, since_epoch, wait_for_deadline},
    drain::Drain,
    event_recorder::EventRecorder,
    metrics::{Metrics, Operation},
    node_stats::NodeStats,
    objects::{Edit, ObjectRegistry},
    owner::{Handle, Supervisor, View},
    sandbox_index::SandboxIndex,
    storage::Storage,
    store::Store,
    tasks::{Tasks, blocking, stopped},
    validator::Validator,
};
